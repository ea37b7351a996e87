// One step of the model: the scheduled tokens as the tables of passes/paging/step.py, and the tokens that come back.
#include <stdlib.h>
#include <string.h>

#include "engine.h"

enum { SEGMENT_COLUMNS = 7, TOKEN_COLUMNS = 4, SAMPLED_COLUMNS = 7, PENALTY_COLUMNS = 4, CHOICES = 1 + BUILDSYS_MOST_LOGPROBS };
enum { SEGMENT_START = 0, SEGMENT_PAST = 2 };
// A tile of a GPU's attention has this many rows: those of a segment's tokens, for each head of a group.
enum { ATTENTION_TILE_ROWS = 64 };
// Below this, a temperature cannot be told from greedy decoding.
#define LEAST_TEMPERATURE 1e-6f

int64_t size_limit(const buildsys_engine* engine, int axis) {
  const struct tables* program = &engine->model->program;
  const struct buffer_record* sizes = &program->buffers.rows[engine->model->inputs.buffers[0]];
  const struct expression_record* extent = &program->expressions.rows[program->axes.rows[sizes->axes.first + axis].extent];
  return least_of(extent->operation == OPERATION_DIMENSION ? program->dimensions.rows[extent->left].high : extent->left, INT32_MAX);
}

static void free_buffer(buildsys_engine* engine, struct step_buffer* buffer) {
  if (buffer->device != buffer->host) buildsys_deallocate(engine->model, buffer->device);
  free(buffer->host);
  *buffer = (struct step_buffer){0};
}

// Unless steps are queued ahead, the driver's own staging of host tensors takes fewer submissions.
static buildsys_memory step_memory(const buildsys_engine* engine) { return engine->model->driver->mark ? BUILDSYS_DEVICE : BUILDSYS_HOST; }

static buildsys_status resize_buffer(buildsys_engine* engine, struct step_buffer* buffer, size_t bytes) {
  enum { LEAST_BYTES = 1 << 16 };
  if (!buffer->capacity || bytes > buffer->capacity) {
    size_t capacity = align_up(LEAST_BYTES + 2 * bytes);
    free_buffer(engine, buffer);
    if (!(buffer->host = aligned_alloc(ALIGNMENT, capacity))) return fail_memory();
    if (step_memory(engine) == BUILDSYS_HOST) buffer->device = buffer->host;
    else TRY(buildsys_allocate(engine->model, capacity, &buffer->device));
    buffer->capacity = capacity;
  }
  buffer->bytes = bytes;
  return BUILDSYS_OK;
}

static buildsys_status upload(const buildsys_engine* engine, const struct step_buffer* buffer) {
  if (buffer->device == buffer->host) return BUILDSYS_OK;
  return buildsys_copy(engine->model, buffer->device, BUILDSYS_DEVICE, buffer->host, BUILDSYS_HOST, buffer->bytes);
}

static buildsys_status download(const buildsys_engine* engine, const struct step_buffer* buffer) {
  if (buffer->device == buffer->host) return BUILDSYS_OK;
  return buildsys_copy(engine->model, buffer->host, BUILDSYS_HOST, buffer->device, BUILDSYS_DEVICE, buffer->bytes);
}

// Where each table of the step goes on.
struct cursors {
  int32_t *segments, *tokens, *sampled, *penalties, *sources, *entries, *first_entry;
};

// Binds the inputs at the present `sizes`.
static buildsys_status bind_step(buildsys_engine* engine, struct cursors* at) {
  const int64_t* sizes = engine->sizes;
  int64_t counts[] = {sizes[SIZE_SEGMENTS] * SEGMENT_COLUMNS, sizes[SIZE_TOKENS] * TOKEN_COLUMNS, sizes[SIZE_SAMPLED] * SAMPLED_COLUMNS,
                      sizes[SIZE_PENALTIES] * PENALTY_COLUMNS, sizes[SIZE_SOURCES], sizes[SIZE_ENTRIES]};
  int32_t** starts[] = {&at->segments, &at->tokens, &at->sampled, &at->penalties, &at->sources, &at->entries};
  int64_t count = 0;
  for (size_t i = 0; i < COUNT_OF(counts); i++) count += counts[i];
  TRY(resize_buffer(engine, &engine->next.tables, (size_t)count * sizeof(int32_t)));
  TRY(resize_buffer(engine, &engine->next.choices, (size_t)sizes[SIZE_SAMPLED] * CHOICES * sizeof(struct choice)));
  int32_t* next = engine->next.tables.host;
  for (size_t i = 0; i < COUNT_OF(counts); i++) *starts[i] = next, next += counts[i];
  at->first_entry = at->entries;

  buildsys_context* context = engine->context;
  TRY(buildsys_set_input(context, 0, &(buildsys_tensor){NULL, BUILDSYS_HOST, BUILDSYS_INT32, SIZE_COUNT, sizes}));
  TRY(buildsys_set_input(context, 1, &(buildsys_tensor){engine->next.tables.device, step_memory(engine), BUILDSYS_INT32, 1, &count}));
  if (engine->encoder.model) {
    const buildsys_tensor_info* info = buildsys_input_info(engine->model, 2);
    int64_t shape[] = {1, sizes[SIZE_SOURCES], info->shape[2]};
    TRY(buildsys_set_input(context, 2, &(buildsys_tensor){engine->encoder.encoded, memory_of(engine->model), info->dtype, 3, shape}));
  }
  return buildsys_set_output(context, 0, engine->next.choices.device, engine->next.choices.bytes, step_memory(engine));
}

buildsys_status bind_least_step(buildsys_engine* engine) {
  int64_t* sizes = engine->sizes;
  sizes[SIZE_TOKENS] = sizes[SIZE_SEGMENTS] = sizes[SIZE_LONGEST] = sizes[SIZE_ENTRIES] = 1;
  sizes[SIZE_SAMPLED] = sizes[SIZE_PENALTIES] = sizes[SIZE_SOURCES] = 0;
  return bind_step(engine, &(struct cursors){0});
}

void close_step(buildsys_engine* engine) {
  struct step_buffer* all[] = {&engine->in_flight.tables, &engine->in_flight.choices, &engine->next.tables, &engine->next.choices};
  for (size_t i = 0; i < COUNT_OF(all); i++) free_buffer(engine, all[i]);
}

// ---- Submitting ----

static bool is_sampled(const struct sequence* sequence) {
  return sequence->scheduled && sequence->computed + sequence->scheduled == sequence->tokens.count;
}

// The first of the tokens that a penalty applies to.
static int32_t first_penalised(const struct sequence* sequence) {
  if (!has_penalties(sequence)) return sequence->tokens.count;
  return sequence->settings.repetition_penalty != 1 ? 0 : sequence->prompt_count;
}

static int64_t next_power(int64_t count, int64_t first) {
  while (first < count) first *= 4;
  return first;
}

// A device replays a graph for each shape. So where every sequence decodes, the sizes are rounded up to a few, and a
// step with a prompt in it, which is long enough to hide its launches, is not recorded.
static void measure_step(buildsys_engine* engine, int64_t* segment_tokens) {
  int64_t* sizes = engine->sizes;
  bool is_host = engine->model->driver->uses_host_memory;
  *segment_tokens = is_host ? INT32_MAX : sizes[SIZE_GROUP] < ATTENTION_TILE_ROWS ? ATTENTION_TILE_ROWS / sizes[SIZE_GROUP] : 1;
  memset(sizes + SIZE_TOKENS, 0, (SIZE_BLOCKS - SIZE_TOKENS) * sizeof *sizes);
  FOR_SEQUENCES(sequence, engine->running) {
    if (!sequence->scheduled) continue;
    engine->next.sequences++;
    int64_t longest = least_of(sequence->scheduled, *segment_tokens);
    sizes[SIZE_TOKENS] += sequence->scheduled;
    sizes[SIZE_SEGMENTS] += (sequence->scheduled + longest - 1) / longest;
    sizes[SIZE_LONGEST] = longest > sizes[SIZE_LONGEST] ? longest : sizes[SIZE_LONGEST];
    sizes[SIZE_ENTRIES] += sequence->table.count + sequence->source_table.count;
    sizes[SIZE_SAMPLED] += is_sampled(sequence);
    sizes[SIZE_PENALTIES] += is_sampled(sequence) ? sequence->tokens.count - first_penalised(sequence) : 0;
  }
  sizes[SIZE_SOURCES] = engine->encoding ? engine->encoding->source_length : 0;
  engine->context->is_one_off = sizes[SIZE_TOKENS] != sizes[SIZE_SAMPLED] || engine->encoding;
  if (is_host || engine->context->is_one_off) return;
  int64_t count = sizes[SIZE_TOKENS], unit = count <= 2 ? 1 : count <= 4 ? 4 : count <= 64 ? 8 : count <= 256 ? 16 : 32;
  count = least_of((count + unit - 1) / unit * unit, size_limit(engine, SIZE_SAMPLED));
  sizes[SIZE_TOKENS] = sizes[SIZE_SEGMENTS] = sizes[SIZE_SAMPLED] = count;
  sizes[SIZE_ENTRIES] = least_of(next_power(sizes[SIZE_ENTRIES], 64 * count), size_limit(engine, SIZE_ENTRIES));
  if (sizes[SIZE_PENALTIES]) sizes[SIZE_PENALTIES] = least_of(next_power(sizes[SIZE_PENALTIES], 1024), size_limit(engine, SIZE_PENALTIES));
}

#define PUT(cursor, ...) \
  do { \
    const int32_t row_[] = {__VA_ARGS__}; \
    memcpy(cursor, row_, sizeof row_); \
    cursor += COUNT_OF(row_); \
  } while (0)

static int32_t bits_of(float number) {
  return (union { float number; int32_t bits; }){number}.bits;
}

// SplitMix64's finaliser.
static uint64_t mixed(uint64_t word) {
  word = (word ^ word >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  word = (word ^ word >> 27) * UINT64_C(0x94D049BB133111EB);
  return word ^ word >> 31;
}

static void put_sampled(struct cursors* at, const struct sequence* sequence, int32_t last_token) {
  const buildsys_request* settings = &sequence->settings;
  // A token's draw depends on the request's seed and the token's place, and so on no other request.
  uint64_t place = (uint64_t)(sequence->tokens.count - sequence->prompt_count + 1);
  uint64_t seed = mixed(mixed(settings->seed) + place * UINT64_C(0x9E3779B97F4A7C15));
  PUT(at->sampled, last_token, bits_of(settings->temperature < LEAST_TEMPERATURE ? 0 : settings->temperature),
      bits_of(settings->top_p > 0 ? settings->top_p : 1), settings->top_k, (int32_t)seed, (int32_t)(seed >> 32), settings->top_logprobs);
}

// A row for each distinct token. `occurrences` counts the generated ones twice, so that its last bit can mark any.
static void put_penalties(buildsys_engine* engine, struct cursors* at, const struct sequence* sequence, int32_t row) {
  const int32_t* tokens = sequence->tokens.data;
  for (int32_t i = first_penalised(sequence); i < sequence->tokens.count; i++)
    engine->occurrences[tokens[i]] = (engine->occurrences[tokens[i]] | 1) + 2 * (i >= sequence->prompt_count);
  for (int32_t i = first_penalised(sequence); i < sequence->tokens.count; i++) {
    if (!engine->occurrences[tokens[i]]) continue;
    int32_t generated = engine->occurrences[tokens[i]] / 2;
    float subtracted = generated ? sequence->settings.presence_penalty + sequence->settings.frequency_penalty * (float)generated : 0;
    PUT(at->penalties, row, tokens[i], bits_of(sequence->settings.repetition_penalty), bits_of(subtracted));
    engine->occurrences[tokens[i]] = 0;
  }
}

static int32_t put_table(struct cursors* at, const struct numbers* table) {
  for (int32_t i = 0; i < table->count; i++) *at->entries++ = table->data[i];
  return (int32_t)(at->entries - at->first_entry) - table->count;
}

static int32_t slot_of(const buildsys_engine* engine, const struct numbers* table, int32_t position) {
  int32_t block_tokens = engine->blocks.block_tokens;
  return table->data[position / block_tokens] * block_tokens + position % block_tokens;
}

// A GPU takes segments in their order. With the longest first, few SMs are left idle at the end; and those of prompts,
// which wait for arithmetic, are spread among those that wait for memory.
static int by_falling_past(const void* left, const void* right) {
  const int32_t *a = left, *b = right;
  return a[SEGMENT_PAST] != b[SEGMENT_PAST] ? b[SEGMENT_PAST] - a[SEGMENT_PAST] : a[SEGMENT_START] - b[SEGMENT_START];
}

buildsys_status submit_step(buildsys_engine* engine) {
  int64_t segment_tokens;
  struct cursors at;
  measure_step(engine, &segment_tokens);
  if (engine->in_flight.sequences) TRY(engine->model->driver->mark(engine->context));
  TRY(bind_step(engine, &at));
  const int32_t* end_of_penalties = at.sources;
  const struct sequence* last = NULL;
  int32_t start = 0, sampled = 0, table = 0, source_table = 0;
  FOR_SEQUENCES(sequence, engine->running) {
    if (!sequence->scheduled) continue;
    last = sequence, table = put_table(&at, &sequence->table), source_table = put_table(&at, &sequence->source_table);
    for (int32_t done = 0, length; done < sequence->scheduled; done += length, start += length) {
      length = (int32_t)least_of(sequence->scheduled - done, segment_tokens);
      PUT(at.segments, start, length, sequence->computed + done, table, sequence->source_length, source_table, sequence->computed);
    }
    int32_t chosen_row = sequence->choice == NO_CHOICE ? -1 : sequence->last_row;
    sequence->last_row = start - 1;
    for (int32_t position = sequence->computed; position < sequence->computed + sequence->scheduled; position++)
      PUT(at.tokens, sequence->tokens.data[position], position, slot_of(engine, &sequence->table, position), chosen_row);
    if (!is_sampled(sequence)) continue;
    put_sampled(&at, sequence, start - 1);
    put_penalties(engine, &at, sequence, sequence->sampled_row = sampled++);
  }
  // Padding repeats a real first token and stores nothing, so it has no value that a check for overflow could trip on.
  for (; start < engine->sizes[SIZE_TOKENS]; start++) {
    PUT(at.segments, start, 1, 0, table, last->source_length, source_table, 0);
    PUT(at.tokens, last->tokens.data[0], 0, -1, -1);
    PUT(at.sampled, start, 0, 0, 0, 0, 0, 0);
  }
  while (at.penalties < end_of_penalties) PUT(at.penalties, -1, -1, bits_of(1), 0);
  for (int32_t position = 0; position < engine->sizes[SIZE_SOURCES]; position++)
    *at.sources++ = slot_of(engine, &engine->encoding->source_table, position);
  qsort(engine->next.tables.host, (size_t)engine->sizes[SIZE_SEGMENTS], SEGMENT_COLUMNS * sizeof(int32_t), by_falling_past);
  TRY(upload(engine, &engine->next.tables));
  return buildsys_submit(engine->context);
}

static bool is_at_length(const struct sequence* sequence) {
  return sequence->tokens.count + 1 - sequence->prompt_count >= sequence->settings.max_tokens;
}

void advance_step(buildsys_engine* engine) {
  FOR_SEQUENCES(sequence, engine->running) {
    sequence->choice = is_sampled(sequence) ? sequence->sampled_row : NO_CHOICE;
    if (is_sampled(sequence) && !is_at_length(sequence)) sequence->tokens.data[sequence->tokens.count++] = 0;
    sequence->computed += sequence->in_flight = sequence->scheduled;
    sequence->scheduled = 0;
  }
  struct step finished = engine->in_flight;
  engine->in_flight = engine->next;
  engine->next = finished;
  engine->context->turn = engine->context->turn == FIRST_TURN ? SECOND_TURN : FIRST_TURN;
}

// ---- Finishing ----

static void drop_placeholder(struct sequence* sequence) {
  if (sequence->choice != NO_CHOICE) sequence->tokens.count = sequence->computed;
  sequence->choice = NO_CHOICE;
}

// A token can be at fault, as by overflowing fp16, and must not fail the requests beside it. Both steps report to one
// status word, so either may be the cause.
static void fail_step(buildsys_engine* engine, buildsys_status outcome) {
  bool is_alone = engine->in_flight.sequences + engine->next.sequences == 1;
  engine->next.sequences = 0;
  FOR_SEQUENCES(sequence, engine->running) {
    if (!sequence->in_flight && !sequence->scheduled) continue;
    drop_placeholder(sequence);
    sequence->computed -= sequence->in_flight;
    sequence->in_flight = sequence->scheduled = 0;
    sequence->runs_alone = true;
    if (is_alone || outcome != BUILDSYS_INVALID_INPUT) {
      remove_from(&engine->running, sequence);
      fail_sequence(engine, sequence, outcome);
    } else if (sequence == engine->encoding) {
      preempt_youngest(engine);  // Its source is not in the cache.
    }
  }
}

static buildsys_finish finish_by(const struct sequence* sequence, int32_t token) {
  for (size_t i = 0; i < sequence->settings.end_count; i++)
    if (sequence->settings.end_tokens[i] == token) return BUILDSYS_ENDED;
  return is_at_length(sequence) ? BUILDSYS_AT_LENGTH : BUILDSYS_GOES_ON;
}

static void take_choice(buildsys_engine* engine, struct sequence* sequence, const struct choice* choices) {
  drop_placeholder(sequence);
  buildsys_status status = reserve_numbers(&sequence->tokens, sequence->tokens.count + 2);  // with the next placeholder
  if (__builtin_isnan(choices->logprob) || choices->token < 0 || choices->token >= engine->sizes[SIZE_VOCABULARY])
    status = fail(BUILDSYS_INVALID_INPUT, "the model's logits after %d tokens have a NaN or an infinity", sequence->tokens.count);
  if (status) {
    remove_from(&engine->running, sequence);
    fail_sequence(engine, sequence, status);
    return;
  }
  // Only now is it known that no NaN is among its keys and values.
  publish_blocks(engine, sequence);
  buildsys_finish finish = finish_by(sequence, choices->token);
  int32_t listed = sequence->settings.top_logprobs;
  sequence->tokens.data[sequence->tokens.count++] = choices->token;
  if (finish) remove_from(&engine->running, sequence);
  buildsys_event* event = finish ? end_sequence(engine, sequence, finish) : add_event(engine, sequence);
  event->token = choices->token;
  event->logprob = choices->logprob;
  // Tokens that the model rules out are not listed.
  for (const struct choice* each = choices + 1; each <= choices + listed && __builtin_isfinite(each->logprob); each++) {
    event->top_tokens[event->top_count] = each->token;
    event->top_logprobs[event->top_count++] = each->logprob;
  }
}

static buildsys_status wait_for_step(buildsys_engine* engine, buildsys_status outcome) {
  buildsys_context* context = engine->context;
  context->state.unwaited = 0;  // A step that fails leaves the cache as good as it was.
  if (!outcome && engine->next.sequences) outcome = engine->model->driver->wait_for_mark(context);
  if (!outcome && (!engine->next.sequences || *context->status)) outcome = buildsys_wait(context);
  if (!outcome) outcome = download(engine, &engine->in_flight.choices);
  if (!outcome) return BUILDSYS_OK;
  // Kernels may have started before a failure, and the next step reuses their memory.
  if (engine->model->driver->wait) engine->model->driver->wait(context);
  *context->status = 0;
  return outcome;
}

void finish_step(buildsys_engine* engine, buildsys_status outcome) {
  if ((outcome = wait_for_step(engine, outcome))) fail_step(engine, outcome);
  const struct choice* choices = engine->in_flight.choices.host;
  FOR_SEQUENCES(sequence, engine->running) {
    if (!sequence->in_flight) continue;
    engine->computed_tokens += sequence->in_flight;
    sequence->in_flight = 0;
    sequence->runs_alone = false;
    if (sequence->choice != NO_CHOICE) take_choice(engine, sequence, choices + sequence->choice * CHOICES);
  }
  engine->steps++;
  engine->in_flight.sequences = 0;
  engine->encoding = NULL;
}
