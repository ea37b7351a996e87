// Contexts: bindings, and the way from a call of the API to the driver.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { STATUS_BAD_INDEX = 1, STATUS_FIRST_FAILED_CHECK = 2 };

static buildsys_status bind_defaults(buildsys_context* context) {
  for (size_t i = 0; buildsys_optional_input_info(context->model, i); i++) TRY(bind_default(context, i));
  return BUILDSYS_OK;
}

static buildsys_status fill_context(buildsys_context* context) {
  const struct tables* program = &context->model->program;
  size_t words = 0;
  FOR_ROWS(call, program->calls)
    if (words < words_of(call)) words = words_of(call);
  ALLOCATE(context->arguments, words);
  ALLOCATE(context->dimensions, program->dimensions.count);
  ALLOCATE(context->values, program->expressions.count);
  ALLOCATE(context->unknown, program->expressions.count);
  ALLOCATE(context->extents, program->axes.count);
  ALLOCATE(context->given_extents, program->axes.count);
  ALLOCATE(context->buffers, program->buffers.count);
  ALLOCATE(context->stretched, program->buffers.count);
  ALLOCATE(context->calls, program->launches.count);
  ALLOCATE(context->slots, program->programs.rows->slots);
  ALLOCATE(context->state.dimensions, 2 * program->carries.count);
  TRY(context->model->driver->create(context));
  return bind_defaults(context);
}

buildsys_status buildsys_context_create(buildsys_model* model, buildsys_context** context) {
  if (!model || !context) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_context_create was given NULL");
  ALLOCATE(*context, 1);
  buildsys_model_retain(model);
  (*context)->model = model;
  buildsys_status status = fill_context(*context);
  if (status) {
    buildsys_context_free(*context);
    *context = NULL;
  }
  return status;
}

void buildsys_context_free(buildsys_context* context) {
  if (!context) return;
  if (context->queue) context->model->driver->destroy(context);
  buildsys_deallocate(context->model, context->workspace);
  for (int64_t i = 0; context->slots && i < context->model->program.programs.rows->slots; i++)
    buildsys_deallocate(context->model, context->slots[i].data);
  buildsys_deallocate(context->model, context->trace.tasks);
  free(context->slots);
  free(context->state.dimensions);
  free(context->arguments);
  free(context->dimensions);
  free(context->values);
  free(context->unknown);
  free(context->extents);
  free(context->given_extents);
  for (int64_t i = 0; context->stretched && i < context->model->program.buffers.count; i++) free(context->stretched[i]);
  free(context->stretched);
  free(context->buffers);
  free(context->calls);
  buildsys_model_free(context->model);
  free(context);
}

buildsys_status buildsys_context_reset(buildsys_context* context) {
  if (context->model->driver->wait) TRY(context->model->driver->wait(context));
  memset(context->buffers, 0, (size_t)context->model->program.buffers.count * sizeof *context->buffers);
  context->shapes_ready = context->bindings_checked = false;
  rewind_segments(context);
  forget_state(context);
  context->stream = NULL;
  *context->status = 0;
  return bind_defaults(context);
}

static buildsys_status check_position(const char* noun, size_t position, size_t count) {
  if (position < count) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_ARGUMENT, "there is no %s at position %zu; the model has %zu", noun, position, count);
}

static buildsys_status bind(buildsys_context* context, const struct ports* ports, size_t position,
                            struct binding binding) {
  const buildsys_tensor_info* info = &ports->info[position];
  if (binding.memory != BUILDSYS_HOST &&
      (binding.memory != BUILDSYS_DEVICE || context->model->driver->uses_host_memory))
    return fail(BUILDSYS_INVALID_INPUT, "%s '%s' is in memory that the target %s cannot use", ports->noun, info->name,
                context->model->target);
  if ((uintptr_t)binding.data % buildsys_dtype_bytes(info->dtype))
    return fail(BUILDSYS_INVALID_ARGUMENT, "%s '%s' is not aligned to its elements", ports->noun, info->name);
  context->buffers[ports->buffers[position]].binding = binding;
  return BUILDSYS_OK;
}

static buildsys_status check_type_and_rank(const buildsys_tensor_info* info, const buildsys_tensor* tensor) {
  if (!tensor || (tensor->rank && !tensor->shape))
    return fail(BUILDSYS_INVALID_ARGUMENT, "input '%s' or its shape is NULL", info->name);
  if (tensor->dtype != info->dtype) {
    const char* given = buildsys_dtype_name(tensor->dtype);
    return fail(BUILDSYS_INVALID_INPUT, "input '%s' is %s, but must be %s", info->name,
                given ? given : "of an unknown type", buildsys_dtype_name(info->dtype));
  }
  if (tensor->rank == info->rank) return BUILDSYS_OK;
  char given[MESSAGE_BYTES] = "", expected[MESSAGE_BYTES] = "";
  for (size_t axis = 0; axis < tensor->rank; axis++) append(given, ", ", "%" PRId64, tensor->shape[axis]);
  for (size_t axis = 0; axis < info->rank; axis++) append(expected, ", ", "%s", info->labels[axis]);
  return fail(BUILDSYS_INVALID_INPUT, "input '%s' has rank %zu, [%s], but must have rank %zu, [%s]", info->name,
              tensor->rank, given, info->rank, expected);
}

buildsys_status buildsys_set_input(buildsys_context* context, size_t position, const buildsys_tensor* tensor) {
  const struct ports* inputs = &context->model->inputs;
  TRY(check_position("input", position, inputs->count));
  size_t required = buildsys_input_count(context->model);
  if (!tensor && position >= required) return bind_default(context, position - required);
  int64_t buffer = inputs->buffers[position];
  rewind_segments(context);
  catch_up_with_state(context);
  bool shapes_were_ready = context->shapes_ready;
  context->shapes_ready = context->bindings_checked = context->buffers[buffer].binding.bound = false;
  TRY(check_type_and_rank(&inputs->info[position], tensor));
  TRY(bind(context, inputs, position, (struct binding){true, tensor->memory, tensor->data, SIZE_MAX}));
  context->shapes_ready = shapes_were_ready;
  context->buffers[buffer].given = context->buffers[buffer].binding;
  int64_t* extents = context->given_extents + context->model->program.buffers.rows[buffer].axes.first;
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    if (extents[axis] != tensor->shape[axis]) context->shapes_ready = false;
    extents[axis] = tensor->shape[axis];
  }
  return BUILDSYS_OK;
}

buildsys_status buildsys_set_output(buildsys_context* context, size_t position, void* data, size_t capacity,
                                    buildsys_memory memory) {
  const struct ports* outputs = &context->model->outputs;
  TRY(check_position("output", position, outputs->count));
  context->bindings_checked = false;
  context->buffers[outputs->buffers[position]].binding = (struct binding){0};
  return data ? bind(context, outputs, position, (struct binding){true, memory, data, capacity}) : BUILDSYS_OK;
}

buildsys_status buildsys_get_output(buildsys_context* context, size_t position, buildsys_tensor* tensor) {
  const buildsys_model* model = context->model;
  TRY(check_position("output", position, model->outputs.count));
  TRY(prepare_shapes(context));
  if (!context->in_last_segment && buildsys_shapes_depend_on_data(model))
    return fail(BUILDSYS_INVALID_ARGUMENT, "this model's shapes depend on its data: ask for outputs after the run");
  int64_t buffer = model->outputs.buffers[position];
  const struct buffer_state* state = &context->buffers[buffer];
  buildsys_memory own_memory = model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
  *tensor = (buildsys_tensor){
      .data = state->binding.bound ? state->binding.data : context->workspace + state->offset,
      .memory = state->binding.bound ? state->binding.memory : own_memory,
      .dtype = model->outputs.info[position].dtype,
      .rank = model->outputs.info[position].rank,
      .shape = context->extents + model->program.buffers.rows[buffer].axes.first,
  };
  drop_vanished_axes(context, tensor);
  return BUILDSYS_OK;
}

buildsys_status buildsys_set_stream(buildsys_context* context, void* stream) {
  context->stream = stream;
  return BUILDSYS_OK;
}

static bool overlap(const struct buffer_state* a, const struct buffer_state* b) {
  uintptr_t a_start = (uintptr_t)a->binding.data, b_start = (uintptr_t)b->binding.data;
  return a != b && a->binding.bound && b->binding.bound && a->bytes && b->bytes &&
         a->binding.memory == b->binding.memory && a_start < b_start + b->bytes && b_start < a_start + a->bytes;
}

static buildsys_status check_bindings(buildsys_context* context, const struct ports* ports) {
  const struct ports* outputs = &context->model->outputs;
  for (size_t i = 0; i < ports->count; i++) {
    struct buffer_state* state = &context->buffers[ports->buffers[i]];
    const char *noun = ports->noun, *name = ports->info[i].name;
    state->address = context->workspace + state->offset;
    if (!state->binding.bound || !state->bytes) continue;
    if (!state->binding.data) return fail(BUILDSYS_INVALID_ARGUMENT, "the data of %s '%s' is NULL", noun, name);
    if (state->binding.capacity < state->bytes)
      return fail(BUILDSYS_INVALID_ARGUMENT, "%s '%s' needs %zu bytes, but was given %zu", noun, name, state->bytes,
                  state->binding.capacity);
    if ((uintptr_t)state->binding.data - (uintptr_t)context->workspace < context->workspace_bytes)
      return fail(BUILDSYS_INVALID_ARGUMENT, "%s '%s' lies in the context's own memory; copy it first", noun, name);
    for (size_t j = 0; j < outputs->count; j++)
      if (overlap(state, &context->buffers[outputs->buffers[j]]))
        return fail(BUILDSYS_INVALID_ARGUMENT, "%s '%s' overlaps output '%s'", noun, name, outputs->info[j].name);
    if (context->model->driver->uses_host_memory) state->address = state->binding.data;
  }
  return BUILDSYS_OK;
}

static buildsys_status prepare(buildsys_context* context) {
  TRY(stretch_inputs(context));
  if (context->bindings_checked) return BUILDSYS_OK;
  TRY(prepare_shapes(context));
  TRY(check_bindings(context, &context->model->inputs));
  TRY(check_bindings(context, &context->model->outputs));
  context->bindings_checked = true;
  return BUILDSYS_OK;
}

buildsys_status buildsys_submit(buildsys_context* context) {
  rewind_segments(context);
  catch_up_with_state(context);
  context->trace.claimed = 0;
  for (;;) {
    TRY(prepare(context));
    if (buildsys_has_state(context->model)) TRY(zero_first_state(context));
    if (context->in_last_segment || context->segment < context->segment_end)
      TRY(context->model->driver->submit(context, NULL));
    if (context->in_last_segment) break;
    TRY(finish_segment(context));
  }
  advance_state(context);
  return BUILDSYS_OK;
}

static buildsys_status wait_for_runs(buildsys_context* context) {
  if (context->model->driver->wait) TRY(context->model->driver->wait(context));
  int32_t code = *context->status;
  if (!code) return BUILDSYS_OK;
  *context->status = 0;
  if (code == STATUS_BAD_INDEX) return fail(BUILDSYS_INVALID_INPUT, "an index taken from the data is out of range");
  const struct tables* program = &context->model->program;
  int64_t row = (int64_t)code - STATUS_FIRST_FAILED_CHECK;
  if (row >= 0 && row < program->failures.count)
    return fail(BUILDSYS_INVALID_INPUT, "%s", text_at(program, program->failures.rows[row].message));
  return fail(BUILDSYS_INVALID_INPUT, "a kernel refused the data, with code %d", code);
}

buildsys_status buildsys_wait(buildsys_context* context) { return settle_state(context, wait_for_runs(context)); }

buildsys_status buildsys_run(buildsys_context* context) {
  buildsys_status status = buildsys_submit(context);
  // Copies may have started before the failure, and the caller will take its memory back.
  if (status && context->model->driver->wait) context->model->driver->wait(context);
  return status ? status : buildsys_wait(context);
}

buildsys_status buildsys_launch_kernel(buildsys_context* context, size_t position, const char** kernel) {
  const struct tables* program = &context->model->program;
  TRY(check_position("launch", position, (size_t)program->launches.count));
  TRY(prepare_shapes(context));
  const struct call_record* call = context->calls[position];
  *kernel = call ? text_at(program, program->kernels.rows[call->kernel].name) : NULL;
  return BUILDSYS_OK;
}

buildsys_status buildsys_find_launch(buildsys_context* context, const char* kernel, size_t* position) {
  if (!kernel || !position) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_find_launch was given NULL");
  for (*position = 0; *position < buildsys_launch_count(context->model); ++*position) {
    const char* name;
    TRY(buildsys_launch_kernel(context, *position, &name));
    if (name && !strcmp(name, kernel)) return BUILDSYS_OK;
  }
  return fail(BUILDSYS_INVALID_ARGUMENT, "no launch runs a kernel '%s' at these shapes", kernel);
}

buildsys_status buildsys_submit_launch(buildsys_context* context, size_t position) {
  TRY(check_position("launch", position, buildsys_launch_count(context->model)));
  TRY(prepare(context));
  return context->calls[position] ? context->model->driver->submit(context, context->calls[position]) : BUILDSYS_OK;
}

uint64_t* fill_arguments(buildsys_context* context, const struct call_record* call) {
  const struct tables* program = &context->model->program;
  uint64_t* word = context->arguments;
  struct span own = {call->pointers.first, call->pointers.count / members_of(call)};
  for (int64_t member = 0; member < members_of(call); member++, own.first += own.count) {
    FOR_SPAN(pointer, program->pointers, own) *word++ = (uintptr_t)context->buffers[pointer->buffer].address;
    FOR_SPAN(size, program->sizes, call->sizes) *word++ = (uint64_t)context->values[size->value];
  }
  return context->arguments;
}

buildsys_status run_steps(buildsys_context* context, launcher* launch) {
  return run_steps_between(context, context->segment, context->segment_end, launch, NULL);
}

buildsys_status run_steps_between(buildsys_context* context, int64_t first, int64_t end, launcher* launch, repeater* repeat) {
  const struct tables* program = &context->model->program;
  for (int64_t position = first; position < end;) {
    const struct step_record* step = step_at(context->model, position);
    if (step->kind == STEP_LAUNCH) {
      if (context->calls[step->row]) TRY(launch(context, context->calls[step->row]));
      position++;
    } else if (repeat && step->kind == STEP_TEST && program->loops.rows[step->row].on_device) {
      int64_t last = program->loops.rows[step->row].end - program->programs.rows->steps.first;
      if (last <= position || last >= end) return fail(BUILDSYS_INVALID_BUNDLE, "two loops overlap");
      TRY(repeat(context, position + 1, last));
      position = last + 1;
    } else {
      TRY(take_loop_step(context, &position));
    }
  }
  return BUILDSYS_OK;
}
