// From the inputs' shapes to everything that depends on them: sizes, offsets and the call of each launch.
#include <inttypes.h>
#include <string.h>

#include "runtime.h"

// No machine has this much memory, and sums of such sizes cannot overflow.
#define MOST_BYTES ((size_t)1 << 48)
#define OWN_DIMENSIONS "state:"  // The compiler's own, which mean nothing to a caller, have names that begin so.

static buildsys_status refuse(const buildsys_context* context, const char* why) {
  const struct tables* program = &context->model->program;
  char values[MESSAGE_BYTES] = "";
  for (int64_t i = 0; i < program->dimensions.count; i++) {
    const char* name = text_at(program, program->dimensions.rows[i].name);
    if (context->dimensions[i] >= 0 && strncmp(name, OWN_DIMENSIONS, strlen(OWN_DIMENSIONS)))
      append(values, ", ", "%s = %" PRId64, name, context->dimensions[i]);
  }
  return fail(BUILDSYS_INVALID_INPUT, "the model cannot run%s%s: %s", *values ? " with " : "", values, why);
}

static buildsys_status bind_dimensions(buildsys_context* context) {
  const struct tables* program = &context->model->program;
  const struct ports* inputs = &context->model->inputs;
  for (size_t i = 0; i < inputs->count; i++)
    if (!context->buffers[inputs->buffers[i]].binding.bound)
      return fail(BUILDSYS_INVALID_INPUT, "input '%s' is missing", inputs->info[i].name);
  FOR_ROWS(dimension, program->dimensions) {
    bool is_counter = dimension->buffer == NO_ROW;
    if (is_counter || is_measured(program, dimension - program->dimensions.rows)) {
      if (!context->segment) context->dimensions[dimension - program->dimensions.rows] = is_counter ? 0 : -1;
      continue;
    }
    const struct buffer_record* input = &program->buffers.rows[dimension->buffer];
    int64_t extent = full_extent(context, input->axes.first + dimension->axis);
    if (extent < dimension->low || extent > dimension->high)
      return fail(BUILDSYS_INVALID_INPUT,
                  "input '%s': axis %" PRId64 " (%s) is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                  text_at(program, input->name), dimension->axis, text_at(program, dimension->name), extent,
                  dimension->low, dimension->high);
    context->dimensions[dimension - program->dimensions.rows] = extent;
  }
  bind_carried_dimensions(context);
  return BUILDSYS_OK;
}

// False on overflow. Quotients round down, and a divisor of zero gives zero.
static bool apply(int64_t operation, int64_t left, int64_t right, int64_t* result) {
  switch (operation) {
    case OPERATION_ADD: return !__builtin_add_overflow(left, right, result);
    case OPERATION_MULTIPLY: return !__builtin_mul_overflow(left, right, result);
    case OPERATION_MINIMUM: *result = left < right ? left : right; return true;
    case OPERATION_MAXIMUM: *result = left > right ? left : right; return true;
  }
  if (left == INT64_MIN && right == -1) return false;
  int64_t quotient = right ? left / right : 0, remainder = right ? left % right : 0;
  if (remainder && (remainder < 0) != (right < 0)) quotient--, remainder += right;
  *result = operation == OPERATION_DIVIDE ? quotient : remainder;
  return true;
}

// What is not known yet counts as zero: an empty tensor, and a requirement that holds.
static buildsys_status evaluate(buildsys_context* context) {
  int64_t *values = context->values, *next = values;
  FOR_ROWS(expression, context->model->program.expressions) {
    bool* unknown = &context->unknown[next - values];
    if (expression->operation == OPERATION_DIMENSION) *unknown = context->dimensions[expression->left] < 0;
    else if (expression->operation != OPERATION_CONSTANT)
      *unknown = context->unknown[expression->left] || context->unknown[expression->right];
    if (*unknown) *next = 0;
    else if (expression->operation == OPERATION_CONSTANT) *next = expression->left;
    else if (expression->operation == OPERATION_DIMENSION) *next = context->dimensions[expression->left];
    else if (!apply(expression->operation, values[expression->left], values[expression->right], next))
      return refuse(context, "a size does not fit 64 bits");
    next++;
  }
  return BUILDSYS_OK;
}

static buildsys_status wrong_extent(const buildsys_context* context, const struct buffer_record* input, int64_t axis) {
  const struct tables* program = &context->model->program;
  const struct axis_record* record = &program->axes.rows[input->axes.first + axis];
  const struct expression_record* extent = &program->expressions.rows[record->extent];
  char label[MESSAGE_BYTES] = "", source[MESSAGE_BYTES] = "";
  if (extent->operation != OPERATION_CONSTANT) append(label, "", " (%s)", text_at(program, record->label));
  if (extent->operation == OPERATION_DIMENSION && program->dimensions.rows[extent->left].buffer != NO_ROW) {
    const struct dimension_record* dimension = &program->dimensions.rows[extent->left];
    append(source, "", ", as axis %" PRId64 " of input '%s' is", dimension->axis,
           text_at(program, program->buffers.rows[dimension->buffer].name));
  }
  return fail(BUILDSYS_INVALID_INPUT, "input '%s': axis %" PRId64 "%s is %" PRId64 ", but must be %" PRId64 "%s",
              text_at(program, input->name), axis, label, context->given_extents[input->axes.first + axis],
              context->values[record->extent], source);
}

static buildsys_status check_inputs(const buildsys_context* context) {
  const struct tables* program = &context->model->program;
  FOR_ROWS(buffer, program->buffers) {
    for (int64_t axis = 0; buffer->place == PLACE_INPUT && axis < buffer->axes.count; axis++) {
      int64_t row = buffer->axes.first + axis;
      if (context->given_extents[row] != context->values[program->axes.rows[row].extent] && !may_stretch(context, row))
        return wrong_extent(context, buffer, axis);
    }
  }
  return check_requirements(context);
}

buildsys_status check_requirements(const buildsys_context* context) {
  const struct tables* program = &context->model->program;
  FOR_ROWS(requirement, program->requirements)
    if (context->values[requirement->condition] < 0) return refuse(context, text_at(program, requirement->message));
  return BUILDSYS_OK;
}

static buildsys_status measure_buffer(buildsys_context* context, const struct buffer_record* buffer, size_t* bytes) {
  const struct tables* program = &context->model->program;
  bool empty = false, overflow = false;
  *bytes = buildsys_dtype_bytes((buildsys_dtype)buffer->dtype);
  FOR_SPAN(axis, program->axes, buffer->axes) {
    int64_t extent = context->extents[axis - program->axes.rows] = context->values[axis->extent];
    if (extent < 0) return refuse(context, "a tensor would have a negative extent");
    empty |= !extent;
    overflow |= __builtin_mul_overflow(*bytes, (size_t)extent, bytes);
  }
  return !empty && (overflow || *bytes > MOST_BYTES) ? refuse(context, "a tensor would be too large") : BUILDSYS_OK;
}

// Before the last segment, the arena ends with the last buffer whose place is known.
static buildsys_status measure_arena(buildsys_context* context, size_t* arena_bytes) {
  const struct tables* program = &context->model->program;
  *arena_bytes = (size_t)context->values[program->programs.rows->arena_bytes];
  if (!context->unknown[program->programs.rows->arena_bytes]) return BUILDSYS_OK;
  FOR_ROWS(buffer, program->buffers) {
    if (buffer->place != PLACE_ARENA) continue;
    size_t bytes, offset = (size_t)context->values[buffer->offset];
    TRY(measure_buffer(context, buffer, &bytes));
    if (*arena_bytes < offset + bytes) *arena_bytes = offset + bytes;
  }
  return BUILDSYS_OK;
}

static bool is_in_slot(const struct buffer_record* buffer) {
  return buffer->place == PLACE_LOOP || buffer->place == PLACE_PAST || buffer->place == PLACE_PRESENT;
}

static buildsys_status lay_out_workspace(buildsys_context* context, size_t* total) {
  const struct tables* program = &context->model->program;
  size_t arena_bytes;
  TRY(measure_arena(context, &arena_bytes));
  if (arena_bytes > MOST_BYTES) return refuse(context, "its tensors would be too large");
  *total = align_up(arena_bytes);
  struct buffer_state* state = context->buffers;
  FOR_ROWS(buffer, program->buffers) {
    TRY(measure_buffer(context, buffer, &state->bytes));
    if (buffer->place == PLACE_OUTPUT && !context->in_last_segment) state->bytes = 0;
    bool fits = true;
    state->offset = 0;
    if (buffer->place == PLACE_ARENA) {
      state->offset = (size_t)context->values[buffer->offset];
      fits = state->offset <= arena_bytes && state->bytes <= arena_bytes - state->offset;
    } else if (is_in_slot(buffer)) {
      state->offset = (size_t)context->values[buffer->offset];
      fits = state->offset <= MOST_BYTES;
    } else if (buffer->place == PLACE_WEIGHT) {
      fits = state->bytes == (size_t)program->files.rows[buffer->file].bytes;
    } else if (buffer->place == PLACE_STATUS) {
      fits = state->bytes == sizeof *context->status;
    } else if (buffer->place == PLACE_OUTPUT || !context->model->driver->uses_host_memory) {
      state->offset = *total;
      *total += align_up(state->bytes);
    }
    if (!fits)
      return fail(BUILDSYS_INVALID_BUNDLE, "the buffer '%s' does not fit its place", text_at(program, buffer->name));
    if (*total > MOST_BYTES) return refuse(context, "its tensors would be too large");
    state++;
  }
  return BUILDSYS_OK;
}

// Memory grows by half at least, so that slowly growing shapes move it seldom.
static buildsys_status grow(buildsys_context* context, char** data, size_t* capacity, size_t needed, bool keeps) {
  const buildsys_model* model = context->model;
  if (*data && needed <= *capacity) return BUILDSYS_OK;
  if (model->driver->wait) TRY(model->driver->wait(context));
  size_t bytes = *capacity + *capacity / 2;
  context->workspace_generation++;
  if (!keeps) {
    buildsys_deallocate(model, *data);
    *data = NULL;
    *capacity = 0;
  }
  void* grown = NULL;
  if (bytes <= needed || buildsys_allocate(model, bytes, &grown)) TRY(buildsys_allocate(model, bytes = needed, &grown));
  buildsys_memory memory = model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
  buildsys_status status = buildsys_copy(model, grown, memory, *data, memory, *capacity);
  buildsys_deallocate(model, *data);
  *data = grown;
  *capacity = bytes;
  return status;
}

static buildsys_status place_in_slots(buildsys_context* context, bool grows) {
  const struct tables* program = &context->model->program;
  if (!program->programs.rows->slots) return BUILDSYS_OK;
  FOR_ROWS(buffer, program->buffers) {
    if (!is_in_slot(buffer)) continue;
    int64_t number = context->values[buffer->slot];
    if (number < 0 || number >= program->programs.rows->slots)
      return fail(BUILDSYS_INVALID_BUNDLE, "the buffer '%s' has no slot", text_at(program, buffer->name));
    struct buffer_state* state = &context->buffers[buffer - program->buffers.rows];
    struct slot* slot = &context->slots[number];
    bool keeps = context->segment || buffer->place != PLACE_LOOP;
    if (grows) TRY(grow(context, &slot->data, &slot->bytes, align_up(state->offset + state->bytes), keeps));
    state->address = (void*)((uintptr_t)slot->data + (uintptr_t)context->values[buffer->offset]);
  }
  return grows ? place_in_slots(context, false) : BUILDSYS_OK;  // Growing moves what was placed before.
}

buildsys_status follow_counters(buildsys_context* context) {
  TRY(evaluate(context));
  return place_in_slots(context, false);
}

static buildsys_status choose_calls(buildsys_context* context) {
  const struct tables* program = &context->model->program;
  FOR_ROWS(launch, program->launches) {
    const struct call_record* chosen = NULL;
    FOR_SPAN(call, program->calls, launch->calls)
      if (!chosen && context->values[call->guard] >= 0) chosen = call;
    if (!chosen || context->values[chosen->blocks] > (int64_t)MOST_BYTES)
      return fail(BUILDSYS_INVALID_BUNDLE, "the launch '%s' has no call for these shapes",
                  text_at(program, launch->name));
    context->calls[launch - program->launches.rows] = context->values[chosen->blocks] > 0 ? chosen : NULL;
  }
  return BUILDSYS_OK;
}

buildsys_status prepare_shapes(buildsys_context* context) {
  if (context->shapes_ready) return BUILDSYS_OK;
  size_t workspace_bytes = 0;
  begin_segment(context);
  TRY(bind_dimensions(context));
  TRY(evaluate(context));
  TRY(check_inputs(context));
  TRY(lay_out_workspace(context, &workspace_bytes));
  TRY(choose_calls(context));
  keep_calls_of_segment(context);
  TRY(grow(context, &context->workspace, &context->workspace_bytes, workspace_bytes, context->segment));
  const buildsys_model* model = context->model;
  for (int64_t i = 0; i < model->program.buffers.count; i++) {
    int64_t place = model->program.buffers.rows[i].place;
    context->buffers[i].address = place == PLACE_WEIGHT   ? (void*)model->weights[i]
                                  : place == PLACE_STATUS ? (context->device_status ? context->device_status : (void*)context->status)
                                                          : context->workspace + context->buffers[i].offset;
  }
  TRY(place_in_slots(context, true));
  context->shapes_ready = true;
  return BUILDSYS_OK;
}
