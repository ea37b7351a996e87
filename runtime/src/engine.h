// The generation engine. engine.c has its interface, scheduler.c chooses each step's tokens, step.c runs them through the
// model, cache.c sizes the KV cache, and encoder.c runs an encoder-decoder model's other entry point.
#pragma once

#include <pthread.h>

#include "blocks.h"
#include "runtime.h"

// A list of int32 that grows.
struct numbers {
  int32_t *data, count, capacity;
};

buildsys_status reserve_numbers(struct numbers* numbers, int64_t count);

#define NO_CHOICE (-1)

struct sequence {
  struct sequence* next;
  uint64_t number;
  buildsys_request settings;  // Its pointers are to the sequence's own copies, and neither `max_tokens` nor `repetition_penalty` is 0.
  struct numbers tokens;      // the decoder's prompt, and then what was generated
  int32_t prompt_count;
  // Tokens that are in the cache once the step in flight ends; how many of them it takes; and how many the next one does.
  int32_t computed, in_flight, scheduled;
  int32_t choice;  // its row among the choices of the step in flight, or NO_CHOICE. `tokens` may end with a placeholder for it.
  int32_t last_row, sampled_row;  // among the tokens, and the sampled sequences, of the step that it was last submitted in
  struct numbers table;
  int32_t published;  // blocks
  uint64_t prefix;    // that ends with those
  buildsys_tensor source;
  int32_t source_length;  // of the encoder's output, once that is known
  struct numbers source_table;
  bool is_cancelled;
  bool runs_alone;  // It was in a step that failed, and this shows whether it is at fault.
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

// A step's input or output. Copies between its two sides go beside the device's queue, in which each would leave it idle.
struct step_buffer {
  void *host, *device;  // the same, unless steps are queued ahead
  size_t bytes, capacity;
};

struct step {
  struct step_buffer tables, choices;
  int32_t sequences;  // from when it is submitted until it is finished; otherwise 0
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
  int64_t steps, computed_tokens, shared_tokens, preemptions;
  struct step in_flight, next;  // A device has both in its queue, so it does not wait for the host between them.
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
void fail_sequence(buildsys_engine* engine, struct sequence* sequence, buildsys_status status);
buildsys_event* add_event(buildsys_engine* engine, const struct sequence* sequence);

// Whether the next step can be scheduled before the tokens of the one in flight are known.
bool may_run_ahead(const buildsys_engine* engine);

// Sets `scheduled` in the running sequences, and returns whether any has tokens to compute.
bool schedule(buildsys_engine* engine);
void preempt_youngest(buildsys_engine* engine);
void release_blocks(buildsys_engine* engine, struct sequence* sequence);
void publish_blocks(buildsys_engine* engine, struct sequence* sequence);

// The most that an axis of `sizes` may be.
int64_t size_limit(const buildsys_engine* engine, int axis);
// Binds a step of one token, at the present SIZE_BLOCKS.
buildsys_status bind_least_step(buildsys_engine* engine);
void close_step(buildsys_engine* engine);

buildsys_status open_cache(buildsys_engine* engine);
void close_cache(buildsys_engine* engine);

// Submits the scheduled tokens as the next step. Once no other is in flight, `advance_step` makes it the one that is.
buildsys_status submit_step(buildsys_engine* engine);
void advance_step(buildsys_engine* engine);

// Waits for the step in flight, unless `outcome` is already a failure, and gives its sequences their tokens. A failure
// undoes the next step too.
void finish_step(buildsys_engine* engine, buildsys_status outcome);

buildsys_status open_encoder(buildsys_engine* engine);
void close_encoder(buildsys_engine* engine);
buildsys_status check_source(const buildsys_engine* engine, const buildsys_request* request);

// Sets `source_length`; and with `runs`, also fills `encoded`.
buildsys_status encode(buildsys_engine* engine, struct sequence* sequence, bool runs);

static inline int32_t blocks_for(const buildsys_engine* engine, int64_t tokens) {
  return (int32_t)((tokens + engine->sizes[SIZE_BLOCK_TOKENS] - 1) / engine->sizes[SIZE_BLOCK_TOKENS]);
}

static inline bool has_penalties(const struct sequence* sequence) {
  const buildsys_request* settings = &sequence->settings;
  return settings->repetition_penalty != 1 || settings->presence_penalty != 0 || settings->frequency_penalty != 0;
}

static inline int64_t least_of(int64_t a, int64_t b) { return a < b ? a : b; }

static inline buildsys_memory memory_of(const buildsys_model* model) {
  return model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
}
