// The engine's interface: requests in, events out.
#include "engine.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_WAITING = 4096, HOST_STEP_TOKENS = 256, DEVICE_STEP_TOKENS = 4096 };
#define MOST_TEMPERATURE 1e4f

struct cancellation {
  struct cancellation* next;
  uint64_t number;
};

buildsys_status reserve_numbers(struct numbers* numbers, int64_t count) {
  if (count <= numbers->capacity) return BUILDSYS_OK;
  int64_t capacity = least_of(count + count / 2, INT32_MAX);
  int32_t* grown = realloc(numbers->data, (size_t)capacity * sizeof *grown);
  if (!grown) return fail_memory();
  *numbers = (struct numbers){grown, numbers->count, (int32_t)capacity};
  return BUILDSYS_OK;
}

void push_last(struct queue* queue, struct sequence* sequence) {
  sequence->next = NULL;
  *(queue->last ? &queue->last->next : &queue->first) = sequence;
  queue->last = sequence;
  queue->count++;
}

void remove_from(struct queue* queue, struct sequence* sequence) {
  struct sequence* before = NULL;
  for (struct sequence* each = queue->first; each != sequence; each = each->next) before = each;
  *(before ? &before->next : &queue->first) = sequence->next;
  if (queue->last == sequence) queue->last = before;
  queue->count--;
}

static void free_sequence(struct sequence* sequence) {
  free(sequence->tokens.data);
  free(sequence->table.data);
  free(sequence->source_table.data);
  free((void*)sequence->settings.end_tokens);
  free((void*)sequence->source.shape);
  free(sequence->source.data);
  free(sequence);
}

// ---- Events ----

buildsys_event* add_event(buildsys_engine* engine, const struct sequence* sequence) {
  buildsys_event* event = &engine->events[engine->event_count++];
  *event = (buildsys_event){.request = sequence->number, .token = -1};
  return event;
}

buildsys_event* end_sequence(buildsys_engine* engine, struct sequence* sequence, buildsys_finish finish) {
  buildsys_event* event = add_event(engine, sequence);
  event->finish = finish;
  release_blocks(engine, sequence);
  free_sequence(sequence);
  return event;
}

void fail_sequence(buildsys_engine* engine, struct sequence* sequence, buildsys_status status) {
  buildsys_event* event = end_sequence(engine, sequence, BUILDSYS_FAILED);
  event->status = status;
  event->message = strdup(buildsys_error_message());
}

static void clear_events(buildsys_engine* engine) {
  while (engine->event_count) free((void*)engine->events[--engine->event_count].message);
}

// Each sequence can have a token and then its last event.
static buildsys_status reserve_events(buildsys_engine* engine) {
  size_t count = 2 * (size_t)(engine->waiting.count + engine->running.count);
  if (count <= engine->event_capacity) return BUILDSYS_OK;
  buildsys_event* grown = realloc(engine->events, count * sizeof *grown);
  if (!grown) return fail_memory();
  engine->events = grown;
  engine->event_capacity = count;
  return BUILDSYS_OK;
}

// ---- The engine's life ----

static void update_statistics(buildsys_engine* engine) {
  pthread_mutex_lock(&engine->lock);
  engine->statistics = (buildsys_engine_statistics){
      .waiting = engine->waiting.count + engine->arrived.count,
      .running = engine->running.count,
      .blocks = engine->blocks.count + engine->source_blocks.count,
      .free_blocks = engine->blocks.free_count + engine->source_blocks.free_count,
      .block_tokens = engine->sizes[SIZE_BLOCK_TOKENS],
      .max_length = engine->max_length,
      .steps = engine->steps,
      .computed_tokens = engine->computed_tokens,
      .shared_tokens = engine->shared_tokens,
      .preemptions = engine->preemptions,
  };
  pthread_mutex_unlock(&engine->lock);
}

static buildsys_status take_options(buildsys_engine* engine, const buildsys_engine_options* given) {
  buildsys_engine_options* options = &engine->options;
  if (given) memcpy(options, given, given->size < sizeof *given ? given->size : sizeof *given);
  if (options->cache_tokens < 0 || options->max_running < 0 || options->max_waiting < 0 || options->step_tokens < 0)
    return fail(BUILDSYS_INVALID_ARGUMENT, "no option of an engine may be negative");
  int64_t sequences = size_limit(engine, SIZE_SAMPLED), tokens = size_limit(engine, SIZE_TOKENS);
  if (options->max_running > sequences || options->step_tokens > tokens)
    return fail(BUILDSYS_INVALID_ARGUMENT,
                "the bundle was built for at most %" PRId64 " sequences and %" PRId64 " tokens in a step", sequences, tokens);
  int32_t usual_tokens = engine->model->driver->uses_host_memory ? HOST_STEP_TOKENS : DEVICE_STEP_TOKENS;
  if (!options->step_tokens)
    options->step_tokens = (int32_t)least_of(tokens, usual_tokens > options->max_running ? usual_tokens : options->max_running);
  options->max_running = (int32_t)least_of(options->max_running ? options->max_running : sequences, options->step_tokens);
  if (!options->max_waiting) options->max_waiting = USUAL_WAITING;
  return BUILDSYS_OK;
}

static buildsys_status fill_engine(buildsys_engine* engine, const buildsys_engine_options* options) {
  const buildsys_tensor_info* sizes = buildsys_input_info(engine->model, 0);
  if (!sizes || strcmp(sizes->name, "sizes") || sizes->rank != SIZE_COUNT || !buildsys_has_state(engine->model))
    return fail(BUILDSYS_INVALID_ARGUMENT, "only a bundle whose recipe has `task: generate` can generate");
  memcpy(engine->sizes, sizes->shape, sizeof engine->sizes);
  for (int axis = SIZE_BLOCK_TOKENS; axis < SIZE_COUNT; axis++)
    if (engine->sizes[axis] < 1 || engine->sizes[axis] > INT32_MAX) return fail_damaged("a step's sizes are out of range");
  TRY(take_options(engine, options));
  ALLOCATE(engine->occurrences, engine->sizes[SIZE_VOCABULARY]);
  TRY(buildsys_context_create(engine->model, &engine->context));
  if (size_limit(engine, SIZE_SOURCES)) TRY(open_encoder(engine));
  TRY(open_cache(engine));
  update_statistics(engine);
  return BUILDSYS_OK;
}

buildsys_status buildsys_engine_create(buildsys_model* model, const buildsys_engine_options* options,
                                       buildsys_engine** engine) {
  if (!model || !engine) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_engine_create was given NULL");
  ALLOCATE(*engine, 1);
  buildsys_model_retain(model);
  (*engine)->model = model;
  pthread_mutex_init(&(*engine)->lock, NULL);
  buildsys_status status = fill_engine(*engine, options);
  if (status) {
    buildsys_engine_free(*engine);
    *engine = NULL;
  }
  return status;
}

static void free_cancellations(struct cancellation* first) {
  for (struct cancellation* next; first; first = next) next = first->next, free(first);
}

void buildsys_engine_free(buildsys_engine* engine) {
  if (!engine) return;
  buildsys_context_free(engine->context);
  close_step(engine);
  close_cache(engine);
  close_encoder(engine);
  struct queue queues[] = {engine->arrived, engine->waiting, engine->running};
  for (size_t i = 0; i < COUNT_OF(queues); i++) FOR_SEQUENCES(sequence, queues[i]) free_sequence(sequence);
  free_cancellations(engine->cancelled);
  clear_events(engine);
  free(engine->events);
  free(engine->occurrences);
  pthread_mutex_destroy(&engine->lock);
  buildsys_model_free(engine->model);
  free(engine);
}

void buildsys_engine_measure(buildsys_engine* engine, buildsys_engine_statistics* statistics) {
  size_t size = statistics->size;
  pthread_mutex_lock(&engine->lock);
  memcpy(statistics, &engine->statistics, size < sizeof *statistics ? size : sizeof *statistics);
  pthread_mutex_unlock(&engine->lock);
  statistics->size = size;
}

// ---- Requests ----

static buildsys_status check_tokens(const buildsys_engine* engine, const int32_t* tokens, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (tokens[i] < 0 || tokens[i] >= engine->sizes[SIZE_VOCABULARY])
      return fail(BUILDSYS_INVALID_INPUT, "the token %d is not among the model's %" PRId64, tokens[i], engine->sizes[SIZE_VOCABULARY]);
  return BUILDSYS_OK;
}

// Written so that a NaN fails each test.
static buildsys_status check_sampling(const buildsys_request* request) {
  if (!(request->temperature >= 0 && request->temperature <= MOST_TEMPERATURE))
    return fail(BUILDSYS_INVALID_INPUT, "temperature must be from 0 to %g", (double)MOST_TEMPERATURE);
  if (!(request->top_p >= 0 && request->top_p <= 1)) return fail(BUILDSYS_INVALID_INPUT, "top_p must be from 0 to 1");
  if (request->top_k < 0 || request->max_tokens < 0)
    return fail(BUILDSYS_INVALID_INPUT, "top_k and max_tokens must not be negative");
  if (!__builtin_isfinite(request->presence_penalty) || !__builtin_isfinite(request->frequency_penalty) ||
      !__builtin_isfinite(request->repetition_penalty) || request->repetition_penalty < 0)
    return fail(BUILDSYS_INVALID_INPUT, "penalties must be finite, and repetition_penalty positive");
  if (request->top_logprobs < 0 || request->top_logprobs > BUILDSYS_MOST_LOGPROBS)
    return fail(BUILDSYS_INVALID_INPUT, "top_logprobs must be from 0 to %d", BUILDSYS_MOST_LOGPROBS);
  return BUILDSYS_OK;
}

static buildsys_status check_request(const buildsys_engine* engine, const buildsys_request* request) {
  if ((request->prompt_count && !request->prompt) || (request->end_count && !request->end_tokens))
    return fail(BUILDSYS_INVALID_ARGUMENT, "a request's tokens are NULL");
  if (!request->prompt_count) return fail(BUILDSYS_INVALID_INPUT, "the prompt has no tokens");
  if (request->prompt_count >= (size_t)engine->max_length)
    return fail(BUILDSYS_INVALID_INPUT, "the prompt has %zu tokens, and at most %d leave room for an answer",
                request->prompt_count, engine->max_length - 1);
  TRY(check_tokens(engine, request->prompt, request->prompt_count));
  TRY(check_sampling(request));
  return check_source(engine, request);
}

static buildsys_status duplicate(const void* data, size_t bytes, void* copy) {
  char* made;
  ALLOCATE(made, bytes);
  if (bytes) memcpy(made, data, bytes);
  memcpy(copy, &made, sizeof made);
  return BUILDSYS_OK;
}

static buildsys_status fill_sequence(const buildsys_engine* engine, struct sequence* sequence, const buildsys_request* request) {
  buildsys_request* settings = &sequence->settings;
  *settings = *request;
  settings->prompt = settings->end_tokens = NULL;
  settings->source = NULL;
  int64_t room = engine->max_length - (int64_t)request->prompt_count;
  settings->max_tokens = request->max_tokens ? least_of(request->max_tokens, room) : room;
  if (request->repetition_penalty == 0) settings->repetition_penalty = 1;
  sequence->choice = NO_CHOICE;
  settings->top_logprobs = (int32_t)least_of(request->top_logprobs, engine->sizes[SIZE_VOCABULARY]);
  TRY(duplicate(request->end_tokens, request->end_count * sizeof *request->end_tokens, &settings->end_tokens));
  TRY(reserve_numbers(&sequence->tokens, (int64_t)request->prompt_count + 1));
  memcpy(sequence->tokens.data, request->prompt, request->prompt_count * sizeof *request->prompt);
  sequence->tokens.count = sequence->prompt_count = (int32_t)request->prompt_count;
  const buildsys_tensor* source = request->source;
  if (!source) return BUILDSYS_OK;
  size_t bytes = buildsys_dtype_bytes(source->dtype);
  for (size_t axis = 0; axis < source->rank; axis++) bytes *= (size_t)source->shape[axis];
  sequence->source = (buildsys_tensor){NULL, BUILDSYS_HOST, source->dtype, source->rank, NULL};
  TRY(duplicate(source->shape, source->rank * sizeof *source->shape, &sequence->source.shape));
  return duplicate(source->data, bytes, &sequence->source.data);
}

static buildsys_status enqueue(buildsys_engine* engine, struct sequence* sequence, uint64_t* number) {
  pthread_mutex_lock(&engine->lock);
  bool is_full = engine->statistics.waiting >= engine->options.max_waiting;
  if (!is_full) {
    *number = sequence->number = ++engine->requests;
    push_last(&engine->arrived, sequence);
    engine->statistics.waiting++;
  }
  pthread_mutex_unlock(&engine->lock);
  return is_full ? fail(BUILDSYS_BUSY, "%d requests are waiting already", engine->options.max_waiting) : BUILDSYS_OK;
}

buildsys_status buildsys_engine_add(buildsys_engine* engine, const buildsys_request* given, uint64_t* number) {
  if (!engine || !given || !number) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_engine_add was given NULL");
  buildsys_request request = {0};
  memcpy(&request, given, given->size < sizeof request ? given->size : sizeof request);
  TRY(check_request(engine, &request));
  struct sequence* sequence;
  ALLOCATE(sequence, 1);
  buildsys_status status = fill_sequence(engine, sequence, &request);
  if (!status) status = enqueue(engine, sequence, number);
  if (status) free_sequence(sequence);
  return status;
}

buildsys_status buildsys_engine_cancel(buildsys_engine* engine, uint64_t number) {
  struct cancellation* cancellation;
  ALLOCATE(cancellation, 1);
  pthread_mutex_lock(&engine->lock);
  *cancellation = (struct cancellation){engine->cancelled, number};
  engine->cancelled = cancellation;
  pthread_mutex_unlock(&engine->lock);
  return BUILDSYS_OK;
}

// ---- Stepping ----

static void take_arrivals(buildsys_engine* engine) {
  pthread_mutex_lock(&engine->lock);
  FOR_SEQUENCES(sequence, engine->arrived) push_last(&engine->waiting, sequence);
  struct cancellation* cancelled = engine->cancelled;
  engine->arrived = (struct queue){0};
  engine->cancelled = NULL;
  pthread_mutex_unlock(&engine->lock);
  for (const struct cancellation* each = cancelled; each; each = each->next) {
    FOR_SEQUENCES(sequence, engine->waiting) sequence->is_cancelled |= sequence->number == each->number;
    FOR_SEQUENCES(sequence, engine->running) sequence->is_cancelled |= sequence->number == each->number;
  }
  free_cancellations(cancelled);
}

static void end_cancelled(buildsys_engine* engine, struct queue* queue) {
  struct queue left = {0};
  FOR_SEQUENCES(sequence, *queue) {
    if (sequence->is_cancelled) end_sequence(engine, sequence, BUILDSYS_CANCELLED);
    else push_last(&left, sequence);
  }
  *queue = left;
}

// A device gets the next step before the last one's tokens are read, and runs it while the caller handles those.
buildsys_status buildsys_engine_step(buildsys_engine* engine, const buildsys_event** events, size_t* count) {
  clear_events(engine);
  take_arrivals(engine);
  TRY(reserve_events(engine));
  if (engine->in_flight.sequences && !may_run_ahead(engine)) finish_step(engine, BUILDSYS_OK);
  end_cancelled(engine, &engine->waiting);
  end_cancelled(engine, &engine->running);
  buildsys_status status = BUILDSYS_OK;
  if (schedule(engine)) {
    update_statistics(engine);
    status = submit_step(engine);
  }
  if (engine->in_flight.sequences) finish_step(engine, status);
  if (engine->next.sequences) {
    advance_step(engine);
    if (status || !engine->model->driver->wait) finish_step(engine, status);
  }
  update_statistics(engine);
  *events = engine->events;
  *count = engine->event_count;
  return BUILDSYS_OK;
}
