// A Triton backend for bundles. It is linked with a runtime of its own, so each model version brings the one it needs.
#pragma once

#include <pthread.h>

#include "json.h"
#include "support.h"
#include "triton_api.h"

#define TRITON(call) TRY(from_triton(call))

// Room in which the pieces of one input are joined. It grows to fit the largest batch.
struct staging {
  void* data;
  size_t bytes;
};

// The manifest's `padding`. A tensor that has the dimension has it as its second axis.
struct padding {
  bool *in_input, *in_output;  // NULL if no request may be padded
  size_t mask;
  bool takes_padded;
  int64_t most_tokens, most_added;  // in a batch of unequal lengths
};

// The requests of one model version that wait in the backend.
struct queue {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  struct waiting *first, *last;
  size_t count, limit;  // 0 for no limit
  size_t workers;
};

// A request, and when it reached the backend.
struct arrival {
  triton_request* request;
  uint64_t time;
};

enum metric {
  BUNDLE_INFO,
  REQUEST_SECONDS,
  RUN_SECONDS,
  BATCH_SIZE,
  QUEUE_LENGTH,
  INVALID_ERRORS,
  BUSY_ERRORS,
  MEMORY_ERRORS,
  CANCELLED_ERRORS,
  INTERNAL_ERRORS,
  FIRST_TOKEN_SECONDS,  // From here on, only a model that generates has them.
  BETWEEN_TOKENS_SECONDS,
  PROMPT_TOKENS,
  GENERATED_TOKENS,
  RUNNING_SEQUENCES,
  CACHE_BLOCKS,
  CACHE_FREE_BLOCKS,
  PREEMPTIONS,
  SHARED_TOKENS,
  METRIC_COUNT,
};

struct metrics {
  triton_metric* series[METRIC_COUNT];
};

struct instance {
  triton_instance* handle;
  buildsys_model* model;
  buildsys_context* context;
  struct generator* generator;  // in place of the context, for `task: generate`
  const struct metrics* metrics;
  int32_t gpu;  // the CUDA device that it runs on, or -1
  int64_t most_rows;  // 0 unless rows are proved independent
  size_t rows_input;  // the optional input that says how many rows each request has; 0 if there is none
  struct padding padding;
  struct queue* queue;  // NULL where Triton gathers the requests
  pthread_t worker;
  bool is_closing;  // under the queue's lock
  uint64_t most_request_bytes;  // 0 for no limit
  struct staging (*staging)[2];  // by input, then by buildsys_memory
};

struct input {
  triton_input* handle;
  const int64_t* shape;
  uint32_t rank, pieces;
  uint64_t bytes;
};

struct job {
  triton_request* request;
  uint64_t arrival;
  triton_response* response;
  struct input* inputs;
  int64_t rows;  // 0 if it must run alone
  int64_t length;  // of the dimension that may be padded; 0 if it can share a run only with requests of its own shape
  bool may_grow;   // whether padding leaves its results as they are
};

// Memory of Triton's.
struct piece {
  void* data;
  uint64_t bytes;
  int memory;
  int64_t device;
};

// requests.c
buildsys_status piece_of(const struct input* input, uint32_t position, struct piece* piece);
buildsys_status check_request_bytes(const struct instance* instance, uint64_t bytes);
buildsys_status asks_for(triton_request* request, const char* output, bool* is_asked);
void run_requests(const struct instance* instance, const struct arrival* arrivals, size_t count);
void refuse_request(const struct instance* instance, struct arrival arrival, buildsys_status status);

// joining.c. `interface` is the manifest's part for the entry point, and `most_tokens` is 0 for the default.
buildsys_status read_batching(struct instance* instance, struct json interface, int64_t most_tokens);
buildsys_status copy_whole(const struct input* input, char* to);
buildsys_status find_length(const struct instance* instance, struct job* job);
// Moves the jobs that may join the first up behind it, keeping every order, and returns the size of that batch.
size_t gather_batch(const struct instance* instance, struct job* jobs, size_t count);
// The longest of their lengths, or 0 if all are equal.
int64_t padded_length(const struct job* jobs, size_t count);
buildsys_status copy_padded(const struct instance* instance, const struct job* job, size_t position, int64_t length,
                            char* to);

// queue.c
buildsys_status start_worker(struct instance* instance, struct queue* queue);
void stop_worker(struct instance* instance);
void enqueue(const struct instance* instance, const struct arrival* arrivals, size_t count);

// generation.c
buildsys_status start_generator(struct instance* instance, struct json interface, const buildsys_engine_options* options);
void stop_generator(struct generator* generator);
void generate(const struct instance* instance, const struct arrival* arrivals, size_t count);

// metrics.c. Times are in nanoseconds. `measure` observes a histogram, and adds to any other metric.
uint64_t now(void);
buildsys_status hash_bundle(const char* path, char sha256[65]);
void open_metrics(struct metrics* metrics, const char* model, const char* sha256, bool generates);
void close_metrics(const struct metrics* metrics);
void measure(const struct metrics* metrics, enum metric which, double value);
void measure_time(const struct metrics* metrics, enum metric which, uint64_t start, uint64_t end);
void measure_request(const struct metrics* metrics, buildsys_status status, uint64_t arrival);

// Each consumes what it is given: the error, or this thread's message.
buildsys_status from_triton(triton_error* error);
triton_error* to_triton(buildsys_status status);

// For a failure that no caller can be told of.
void log_failure(triton_error* error);
