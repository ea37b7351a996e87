// A bundle with `task: generate`, as a decoupled model: a request is a prompt's token ids, and each token is a response.
// An instance has an engine, and a thread that steps it. buildsys/serving/triton_config.py declares the tensors.
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "backend.h"

struct stream {
  struct stream* next;
  triton_request* request;
  uint64_t number, arrival, latest;  // `latest` is the time of its last token, or 0
  bool is_cancelled;
};

struct tokens {
  int32_t* data;
  size_t count;
};

struct generator {
  const struct instance* instance;
  buildsys_engine* engine;
  const buildsys_tensor_info* source;  // the encoder's ids, if there is an encoder
  struct tokens starts, ends;
  pthread_t thread;
  pthread_mutex_t lock;  // of the rest
  pthread_cond_t changed;
  struct stream* streams;  // the oldest first
  buildsys_engine_statistics shown;
  bool is_closing;
};

// ---- Requests ----

// Copies an input of `bytes` bytes. An optional one that is missing leaves `value` as it is.
static buildsys_status read_input_into(triton_request* request, const char* name, int dtype, void* value, uint64_t bytes) {
  struct input input;
  int found;
  if (from_triton(TRITONBACKEND_RequestInput(request, name, &input.handle))) return BUILDSYS_OK;
  TRITON(TRITONBACKEND_InputProperties(input.handle, NULL, &found, NULL, NULL, &input.bytes, &input.pieces));
  if (found != dtype || input.bytes != bytes) return fail(BUILDSYS_INVALID_INPUT, "input '%s' has the wrong type or size", name);
  for (uint32_t i = 0; i < input.pieces; i++) {
    struct piece piece;
    TRY(piece_of(&input, i, &piece));
    if (piece.memory == TRITON_MEMORY_GPU) return fail(BUILDSYS_INVALID_INPUT, "input '%s' must be in host memory", name);
  }
  return copy_whole(&input, value);
}

#define READ(name, dtype, value) TRY(read_input_into(request, name, dtype, &(value), sizeof(value)))

static buildsys_status read_sampling(const struct generator* generator, triton_request* request, buildsys_request* into) {
  int64_t top_k = 0;
  uint8_t ignores_end = 0;
  into->top_p = 1;
  if (getrandom(&into->seed, sizeof into->seed, 0) < 0) into->seed = now();
  READ("max_tokens", TRITON_INT64, into->max_tokens);
  READ("top_k", TRITON_INT64, top_k);
  READ("seed", TRITON_INT64, into->seed);
  READ("temperature", TRITON_FLOAT32, into->temperature);
  READ("top_p", TRITON_FLOAT32, into->top_p);
  READ("presence_penalty", TRITON_FLOAT32, into->presence_penalty);
  READ("frequency_penalty", TRITON_FLOAT32, into->frequency_penalty);
  READ("repetition_penalty", TRITON_FLOAT32, into->repetition_penalty);
  READ("ignore_eos", TRITON_BOOL, ignores_end);
  // To the engine, a top_p of 0 asks for the default.
  into->top_k = into->top_p == 0 ? 1 : top_k < 0 || top_k > INT32_MAX ? 0 : (int32_t)top_k;
  if (!ignores_end) into->end_tokens = generator->ends.data, into->end_count = generator->ends.count;
  return BUILDSYS_OK;
}

// `wide` and `narrow` have room for `count` ids.
static buildsys_status add_stream(struct generator* generator, struct stream* stream, int64_t* wide, int32_t* narrow,
                                  size_t count) {
  buildsys_request request = {.size = sizeof request, .prompt = narrow, .prompt_count = count};
  TRY(read_sampling(generator, stream->request, &request));
  TRY(read_input_into(stream->request, "input_ids", TRITON_INT64, wide, count * sizeof *wide));
  for (size_t i = 0; i < count; i++)
    if ((narrow[i] = (int32_t)wide[i]) != wide[i]) return fail(BUILDSYS_INVALID_INPUT, "input_ids[%zu] is no token id", i);
  buildsys_tensor source = {wide, BUILDSYS_HOST, BUILDSYS_INT64, 2, (int64_t[]){1, (int64_t)count}};
  if (generator->source) {
    if (generator->source->dtype == BUILDSYS_INT32) source.data = narrow, source.dtype = BUILDSYS_INT32;
    request.source = &source, request.prompt = generator->starts.data, request.prompt_count = generator->starts.count;
  }
  // Under the lock, so that the stream is listed before its first event is looked up.
  pthread_mutex_lock(&generator->lock);
  buildsys_status status = buildsys_engine_add(generator->engine, &request, &stream->number);
  if (!status) {
    struct stream** end = &generator->streams;
    while (*end) end = &(*end)->next;
    *end = stream;
    pthread_cond_signal(&generator->changed);
  }
  pthread_mutex_unlock(&generator->lock);
  return status;
}

static buildsys_status start_stream(struct generator* generator, struct arrival arrival) {
  const struct instance* instance = generator->instance;
  triton_input* ids;
  uint64_t bytes;
  TRITON(TRITONBACKEND_RequestInput(arrival.request, "input_ids", &ids));
  TRITON(TRITONBACKEND_InputProperties(ids, NULL, NULL, NULL, NULL, &bytes, NULL));
  TRY(check_request_bytes(instance, bytes));
  size_t count = bytes / sizeof(int64_t);
  int64_t* wide = malloc((count + 1) * (sizeof(int64_t) + sizeof(int32_t)));
  struct stream* stream = wide ? malloc(sizeof *stream) : NULL;
  if (stream) *stream = (struct stream){.request = arrival.request, .arrival = arrival.time};
  buildsys_status status = stream ? add_stream(generator, stream, wide, (int32_t*)(wide + count), count) : fail_memory();
  free(wide);
  if (status) free(stream);
  else measure(instance->metrics, PROMPT_TOKENS, (double)count);
  return status;
}

void generate(const struct instance* instance, const struct arrival* arrivals, size_t count) {
  for (size_t i = 0; i < count; i++) {
    buildsys_status status = start_stream(instance->generator, arrivals[i]);
    if (status) refuse_request(instance, arrivals[i], status);
  }
}

// ---- Responses ----

static buildsys_status add_value(triton_request* request, triton_response* response, const char* name, int dtype,
                                 const void* value, size_t bytes) {
  bool is_asked;
  TRY(asks_for(request, name, &is_asked));
  if (!is_asked) return BUILDSYS_OK;
  triton_output* output;
  struct piece piece = {0};
  TRITON(TRITONBACKEND_ResponseOutput(response, &output, name, dtype, (int64_t[]){1}, 1));
  TRITON(TRITONBACKEND_OutputBuffer(output, &piece.data, bytes, &piece.memory, &piece.device));
  if (piece.memory == TRITON_MEMORY_GPU) return fail(BUILDSYS_INVALID_INPUT, "output '%s' must be in host memory", name);
  memcpy(piece.data, value, bytes);
  return BUILDSYS_OK;
}

static buildsys_status fill_response(triton_request* request, triton_response* response, const buildsys_event* event) {
  if (event->token < 0) return fail(BUILDSYS_SYSTEM_ERROR, "%s", event->message ? event->message : "the request was cancelled");
  struct {
    uint32_t length;  // as Triton lays a string out
    char text[8];
  } reason = {0};
  strcpy(reason.text, event->finish == BUILDSYS_ENDED ? "stop" : event->finish ? "length" : "");
  reason.length = (uint32_t)strlen(reason.text);
  TRY(add_value(request, response, "token", TRITON_INT64, &(int64_t){event->token}, sizeof(int64_t)));
  TRY(add_value(request, response, "logprob", TRITON_FLOAT32, &event->logprob, sizeof event->logprob));
  return add_value(request, response, "finish_reason", TRITON_BYTES, &reason, sizeof reason.length + reason.length);
}

static buildsys_status respond(const struct stream* stream, const buildsys_event* event) {
  triton_response* response;
  TRITON(TRITONBACKEND_ResponseNew(&response, stream->request));
  buildsys_status status = fill_response(stream->request, response, event);
  triton_error* error = to_triton(status);
  log_failure(TRITONBACKEND_ResponseSend(response, event->finish ? TRITON_RESPONSE_FINAL : 0, error));
  if (error) TRITONSERVER_ErrorDelete(error);
  return status;
}

static struct stream* find_stream(struct generator* generator, const buildsys_event* event) {
  pthread_mutex_lock(&generator->lock);
  struct stream** place = &generator->streams;
  while ((*place)->number != event->request) place = &(*place)->next;
  struct stream* stream = *place;
  if (event->finish) *place = stream->next;
  pthread_mutex_unlock(&generator->lock);
  return stream;
}

static void deliver(struct generator* generator, const buildsys_event* event, uint64_t time) {
  const struct instance* instance = generator->instance;
  struct stream* stream = find_stream(generator, event);
  if (event->token >= 0) {
    if (stream->latest) measure_time(instance->metrics, BETWEEN_TOKENS_SECONDS, stream->latest, time);
    else measure_time(instance->metrics, FIRST_TOKEN_SECONDS, stream->arrival, time);
    measure(instance->metrics, GENERATED_TOKENS, 1);
    stream->latest = time;
  }
  buildsys_status status = respond(stream, event);
  if (!event->finish) {
    if (status) buildsys_engine_cancel(generator->engine, stream->number);
    return;
  }
  if (event->finish == BUILDSYS_CANCELLED) measure(instance->metrics, CANCELLED_ERRORS, 1);
  else measure_request(instance->metrics, status, stream->arrival);
  log_failure(TRITONBACKEND_ModelInstanceReportStatistics(instance->handle, stream->request, !status, stream->arrival,
                                                          stream->arrival, time, now()));
  log_failure(TRITONBACKEND_RequestRelease(stream->request, TRITON_RELEASE_ALL));
  free(stream);
}

// ---- Stepping ----

static void show_statistics(struct generator* generator, buildsys_engine_statistics latest) {
  const struct metrics* metrics = generator->instance->metrics;
  const buildsys_engine_statistics* shown = &generator->shown;
  measure(metrics, QUEUE_LENGTH, (double)(latest.waiting - shown->waiting));
  measure(metrics, RUNNING_SEQUENCES, (double)(latest.running - shown->running));
  measure(metrics, CACHE_BLOCKS, (double)(latest.blocks - shown->blocks));
  measure(metrics, CACHE_FREE_BLOCKS, (double)(latest.free_blocks - shown->free_blocks));
  measure(metrics, PREEMPTIONS, (double)(latest.preemptions - shown->preemptions));
  measure(metrics, SHARED_TOKENS, (double)(latest.shared_tokens - shown->shared_tokens));
  generator->shown = latest;
}

// Waits for work. False means that the instance is closing, and that no request is left behind.
static bool prepare_step(struct generator* generator) {
  buildsys_engine_statistics statistics = {.size = sizeof statistics};
  buildsys_engine_measure(generator->engine, &statistics);
  show_statistics(generator, statistics);
  pthread_mutex_lock(&generator->lock);
  while (!generator->streams && !generator->is_closing) pthread_cond_wait(&generator->changed, &generator->lock);
  for (struct stream* each = generator->streams; each; each = each->next) {
    if (each->is_cancelled) continue;
    if (TRITONBACKEND_RequestIsCancelled) log_failure(TRITONBACKEND_RequestIsCancelled(each->request, &each->is_cancelled));
    if (each->is_cancelled) buildsys_engine_cancel(generator->engine, each->number);
  }
  bool has_work = generator->streams;
  pthread_mutex_unlock(&generator->lock);
  return has_work;
}

static void* step(void* argument) {
  struct generator* generator = argument;
  while (prepare_step(generator)) {
    const buildsys_event* events;
    size_t count = 0, tokens = 0;
    log_failure(to_triton(buildsys_engine_step(generator->engine, &events, &count)));
    uint64_t time = now();
    for (size_t i = 0; i < count; i++) tokens += events[i].token >= 0;
    if (tokens) measure(generator->instance->metrics, BATCH_SIZE, (double)tokens);
    for (size_t i = 0; i < count; i++) deliver(generator, &events[i], time);
  }
  show_statistics(generator, (buildsys_engine_statistics){0});
  return NULL;
}

// ---- The generator's life ----

static buildsys_status read_tokens(struct json list, struct tokens* tokens) {
  while (!json_is(json_item(list, tokens->count), "")) tokens->count++;
  ALLOCATE(tokens->data, tokens->count);
  for (size_t i = 0; i < tokens->count; i++) tokens->data[i] = (int32_t)json_integer(json_item(list, i));
  return BUILDSYS_OK;
}

static buildsys_status find_source(struct generator* generator, const buildsys_model* encoder) {
  for (size_t i = 0; i < buildsys_input_count(encoder); i++)
    if (!strstr(buildsys_input_info(encoder, i)->name, "mask")) generator->source = buildsys_input_info(encoder, i);
  buildsys_dtype dtype = generator->source->dtype;
  if ((dtype == BUILDSYS_INT64 || dtype == BUILDSYS_INT32) && generator->starts.count) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_ARGUMENT, "Triton serves an encoder only if it takes token ids, and its decoder has a start token");
}

static void free_generator(struct generator* generator) {
  buildsys_engine_free(generator->engine);
  pthread_mutex_destroy(&generator->lock);
  pthread_cond_destroy(&generator->changed);
  free(generator->starts.data);
  free(generator->ends.data);
  free(generator);
}

static buildsys_status fill_generator(struct generator* generator, struct json text, const buildsys_engine_options* options) {
  TRY(read_tokens(json_member(text, "start_tokens"), &generator->starts));
  TRY(read_tokens(json_member(text, "end_tokens"), &generator->ends));
  TRY(buildsys_engine_create(generator->instance->model, options, &generator->engine));
  if (options->encoder) TRY(find_source(generator, options->encoder));
  int error = pthread_create(&generator->thread, NULL, step, generator);
  return error ? fail(BUILDSYS_UNAVAILABLE, "cannot start a thread: %s", strerror(error)) : BUILDSYS_OK;
}

buildsys_status start_generator(struct instance* instance, struct json interface, const buildsys_engine_options* options) {
  struct generator* generator;
  ALLOCATE(generator, 1);
  generator->instance = instance;
  pthread_mutex_init(&generator->lock, NULL);
  pthread_cond_init(&generator->changed, NULL);
  buildsys_status status = fill_generator(generator, json_member(interface, "text"), options);
  if (status) free_generator(generator);
  else instance->generator = generator;
  return status;
}

void stop_generator(struct generator* generator) {
  pthread_mutex_lock(&generator->lock);
  generator->is_closing = true;
  pthread_cond_signal(&generator->changed);
  pthread_mutex_unlock(&generator->lock);
  pthread_join(generator->thread, NULL);
  free_generator(generator);
}
