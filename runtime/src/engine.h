// The generation engine. engine.c has its interface, scheduler.c chooses each step's tokens, step.c runs them through the
// model, and encoder.c runs an encoder-decoder model's other entry point.
#pragma once

#include <pthread.h>

#include "blocks.h"
#include "runtime.h"

// A list of int32 that grows.
struct numbers {
  int32_t *data, count, capacity;
};

buildsys_status reserve_numbers(struct numbers* numbers, int64_t count);

struct sequence {
  struct sequence* next;
  uint64_t number;
  buildsys_request settings;  // Its pointers are to the sequence's own copies, and `max_tokens` is never 0.
  struct numbers tokens;      // the decoder's prompt, and then what was generated
  int32_t prompt_count;
  int32_t computed, scheduled;  // tokens that are in the cache; and those after them that the current step takes
  struct numbers table;
  int32_t published;  // blocks
  uint64_t prefix;    // that ends with those
  buildsys_tensor source;
  int32_t source_length;  // of the encoder's output, once that is known
  struct numbers source_table;
  bool is_cancelled;
  bool is_suspect;  // It was in a step that failed, and runs alone to show whether it is at fault.
};

struct queue {
  struct sequence *first, *last;
  int32_t count;
};

// The axes of the input `sizes`, as passes/paging/step.py lists them.
enum {
  SIZE_TOKENS = 1, SIZE_SEGMENTS, SIZE_LONGEST, SIZE_SAMPLED, SIZE_PENALTIES, SIZE_SOURCES, SIZE_ENTRIES, SIZE_BLOCKS,
  SIZE_BLOCK_TOKENS, SIZE_VOCABULARY, SIZE_LENGTH, SIZE_GROUP, SIZE_COUNT
};

struct choice {
  int32_t token;
  float logprob;
};

// Host memory that the device can copy from or to while the host goes on.
struct pinned {
  void* data;
  size_t bytes;
};

struct encoder {
  buildsys_model* model;
  buildsys_context* context;
  size_t source_input;
  void* encoded;  // on the device: its output, for the next step to read
};

struct buildsys_engine {
  buildsys_model* model;
  buildsys_context* context;
  buildsys_engine_options options;
  int64_t sizes[SIZE_COUNT];
  int32_t max_length;
  struct encoder encoder;

  pthread_mutex_t lock;  // of these four, which any thread may touch
  struct queue arrived;
  struct cancellation* cancelled;
  uint64_t requests;
  buildsys_engine_statistics statistics;

  struct queue waiting, running;  // oldest first
  struct blocks blocks, source_blocks;
  struct sequence* encoding;  // whose source the current step puts in the cache
  bool is_in_flight;
  int64_t steps, computed_tokens, shared_tokens, preemptions;
  struct pinned step, choices;
  int32_t* occurrences;  // by token; zero between uses

  buildsys_event* events;
  size_t event_count, event_capacity;
};

#define FOR_SEQUENCES(name, queue) \
  for (struct sequence *name = (queue).first, *name##_next; name && (name##_next = name->next, true); name = name##_next)

void push_last(struct queue* queue, struct sequence* sequence);
void remove_from(struct queue* queue, struct sequence* sequence);

// Gives the sequence its last event, which it returns, and frees it. It must be in no queue.
buildsys_event* end_sequence(buildsys_engine* engine, struct sequence* sequence, buildsys_finish finish);
void fail_sequence(buildsys_engine* engine, struct sequence* sequence, const char* message);
buildsys_event* add_event(buildsys_engine* engine, const struct sequence* sequence);

// Sets `scheduled` in the running sequences, and returns whether any has tokens to compute.
bool schedule(buildsys_engine* engine);
void preempt_youngest(buildsys_engine* engine);
void release_blocks(buildsys_engine* engine, struct sequence* sequence);
void publish_blocks(buildsys_engine* engine, struct sequence* sequence);

// The most that an axis of `sizes` may be.
int64_t size_limit(const buildsys_engine* engine, int axis);
buildsys_status open_cache(buildsys_engine* engine);
void close_step(buildsys_engine* engine);
buildsys_status submit_step(buildsys_engine* engine);

// Waits for the step, unless `outcome` is already a failure, and gives its sequences their tokens.
void finish_step(buildsys_engine* engine, buildsys_status outcome);

buildsys_status open_encoder(buildsys_engine* engine);
void close_encoder(buildsys_engine* engine);
buildsys_status check_source(const buildsys_engine* engine, const buildsys_request* request);

// Sets `source_length`; and with `runs`, also fills `encoded`.
buildsys_status encode(buildsys_engine* engine, struct sequence* sequence, bool runs);

static inline int32_t blocks_for(const buildsys_engine* engine, int64_t tokens) {
  return (int32_t)((tokens + engine->sizes[SIZE_BLOCK_TOKENS] - 1) / engine->sizes[SIZE_BLOCK_TOKENS]);
}

static inline int64_t least_of(int64_t a, int64_t b) { return a < b ? a : b; }

static inline buildsys_memory memory_of(const buildsys_model* model) {
  return model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
}
