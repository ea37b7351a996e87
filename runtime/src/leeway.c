// What a caller may give in place of a tensor of the declared shape: nothing, for an input with a default; and an axis
// of 1 where the model broadcasts it. The kernels are for the declared shape, so such an input is repeated first.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

buildsys_status read_defaults(buildsys_model* model) {
  const struct tables* program = &model->program;
  ALLOCATE(model->defaults, program->defaults.count);
  if ((size_t)program->defaults.count > model->inputs.count) return fail(BUILDSYS_INVALID_BUNDLE, "too many defaults");
  for (int64_t i = 0; i < program->defaults.count; i++) {
    const struct fallback_record* row = &program->defaults.rows[i];
    const buildsys_tensor_info* info = buildsys_optional_input_info(model, (size_t)i);
    TRY(tables_read_file(program, row->file, model->archive, &model->defaults[i]));
    size_t bytes = buildsys_dtype_bytes(info->dtype);
    bool fits = (size_t)row->shape.count == info->rank;
    FOR_SPAN(extent, program->extents, row->shape) fits &= !__builtin_mul_overflow(bytes, (size_t)extent->value, &bytes);
    if (!fits || bytes != model->defaults[i].count)
      return fail(BUILDSYS_INVALID_BUNDLE, "the default of '%s' does not fit it", info->name);
  }
  return BUILDSYS_OK;
}

buildsys_status bind_default(buildsys_context* context, size_t number) {
  const buildsys_model* model = context->model;
  const buildsys_tensor_info* info = buildsys_optional_input_info(model, number);
  const int64_t* shape = &model->program.extents.rows[model->program.defaults.rows[number].shape.first].value;
  buildsys_tensor tensor = {(void*)model->defaults[number].data, BUILDSYS_HOST, info->dtype, info->rank, shape};
  return buildsys_set_input(context, buildsys_input_count(model) + number, &tensor);
}

static const struct stretch_record* stretch_of(const buildsys_context* context, int64_t axis) {
  FOR_ROWS(stretch, context->model->program.stretches)
    if (stretch->axis == axis && context->given_extents[axis] == 1) return stretch;
  return NULL;
}

int64_t full_extent(const buildsys_context* context, int64_t axis) {
  const struct tables* program = &context->model->program;
  if (!stretch_of(context, axis)) return context->given_extents[axis];
  FOR_ROWS(input, program->buffers)
    for (int64_t other = input->axes.first; input->place == PLACE_INPUT && other < input->axes.first + input->axes.count; other++)
      if (program->axes.rows[other].extent == program->axes.rows[axis].extent && context->given_extents[other] != 1)
        return context->given_extents[other];
  return 1;
}

bool may_stretch(const buildsys_context* context, int64_t axis) {
  const struct tables* program = &context->model->program;
  const struct stretch_record* own = stretch_of(context, axis);
  if (!own || !own->group) return own;
  FOR_ROWS(other, program->stretches)
    if (other->group == own->group && context->given_extents[other->axis] == context->values[program->axes.rows[other->axis].extent])
      return true;
  return false;
}

// Returns the end of what it has read.
static const char* repeat(char* to, size_t bytes, const char* from, const int64_t* given, const int64_t* full, size_t rank) {
  if (!rank || !memcmp(given, full, rank * sizeof *full)) return memcpy(to, from, bytes), from + bytes;
  size_t each = bytes / (size_t)*full;
  for (int64_t i = 0; i < *full; i++)
    if (i < *given) from = repeat(to + (size_t)i * each, each, from, given + 1, full + 1, rank - 1);
    else memcpy(to + (size_t)i * each, to, each);
  return from;
}

static buildsys_status stretch_input(buildsys_context* context, const buildsys_tensor_info* info, int64_t buffer) {
  const buildsys_model* model = context->model;
  struct buffer_state* state = &context->buffers[buffer];
  int64_t first = model->program.buffers.rows[buffer].axes.first;
  const int64_t *given = context->given_extents + first, *full = context->extents + first;
  if (!state->bytes || !memcmp(given, full, info->rank * sizeof *full)) return BUILDSYS_OK;
  if (!state->given.data) return fail(BUILDSYS_INVALID_ARGUMENT, "the data of input '%s' is NULL", info->name);
  size_t bytes = buildsys_dtype_bytes(info->dtype);
  for (size_t axis = 0; axis < info->rank; axis++) bytes *= (size_t)given[axis];
  if (model->driver->wait) TRY(model->driver->wait(context));  // An earlier run may be reading the last copy.
  if (model->driver->wait_for_stream) TRY(model->driver->wait_for_stream(context));
  char* room = realloc(context->stretched[buffer], state->bytes + bytes);
  if (!room) return fail_memory();
  context->stretched[buffer] = room;
  state->binding = (struct binding){true, BUILDSYS_HOST, room, SIZE_MAX};
  context->bindings_checked = false;
  TRY(buildsys_copy(model, room + state->bytes, BUILDSYS_HOST, state->given.data, state->given.memory, bytes));
  repeat(room, state->bytes, room + state->bytes, given, full, info->rank);
  return BUILDSYS_OK;
}

buildsys_status stretch_inputs(buildsys_context* context) {
  const struct ports* inputs = &context->model->inputs;
  if (!context->model->program.stretches.count || context->segment) return BUILDSYS_OK;
  TRY(prepare_shapes(context));
  for (size_t i = 0; i < inputs->count; i++) {
    struct buffer_state* state = &context->buffers[inputs->buffers[i]];
    context->bindings_checked &= state->binding.data == state->given.data;
    state->binding = state->given;
    TRY(stretch_input(context, &inputs->info[i], inputs->buffers[i]));
  }
  return BUILDSYS_OK;
}

void drop_vanished_axes(buildsys_context* context, buildsys_tensor* tensor) {
  int64_t first = tensor->shape - context->extents, *kept = context->given_extents + first;
  size_t rank = 0;
  for (int64_t axis = first; axis < first + (int64_t)tensor->rank; axis++) {
    bool vanishes = false;
    FOR_ROWS(squeeze, context->model->program.squeezes) vanishes |= squeeze->axis == axis && context->extents[axis] == 1;
    if (!vanishes) kept[rank++] = context->extents[axis];
  }
  tensor->shape = kept, tensor->rank = rank;
}
