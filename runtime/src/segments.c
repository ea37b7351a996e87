// Runs a program that takes dimensions from data. Each segment of it is an ordinary run that ends where one is
// measured, or where a loop whose sizes may change starts an iteration.
#include <inttypes.h>

#include "runtime.h"

const struct step_record* step_at(const buildsys_model* model, int64_t position) {
  const struct program_record* program = model->program.programs.rows;
  return position < program->steps.count ? &model->program.steps.rows[program->steps.first + position] : NULL;
}

static int64_t end_of_segment(const buildsys_model* model, int64_t position) {
  while (step_at(model, position) && !ends_segment(&model->program, step_at(model, position))) position++;
  return position;
}

void begin_segment(buildsys_context* context) {
  const struct tables* program = &context->model->program;
  int64_t row = program->programs.rows->steps.first + context->segment;
  context->segment_end = end_of_segment(context->model, context->segment);
  context->in_last_segment = !step_at(context->model, context->segment_end);
  context->in_loop = false;
  FOR_ROWS(loop, program->loops) context->in_loop |= loop->head < row && row <= loop->end;
}

int buildsys_shapes_depend_on_data(const buildsys_model* model) {
  return step_at(model, end_of_segment(model, 0)) && !model->program.programs.rows->measures_internally;
}

void keep_calls_of_segment(buildsys_context* context) {
  const struct step_record* step;
  for (int64_t position = 0; (step = step_at(context->model, position)); position++)
    if (step->kind == STEP_LAUNCH && (position < context->segment || position >= context->segment_end))
      context->calls[step->row] = NULL;
}

void rewind_segments(buildsys_context* context) {
  bool is_counting = false;  // after a run that failed within a loop
  FOR_ROWS(loop, context->model->program.loops) is_counting |= context->dimensions[loop->counter] != 0;
  if (context->segment || is_counting) context->shapes_ready = context->bindings_checked = false;
  context->segment = 0;
}

static buildsys_status measure(buildsys_context* context, int64_t row) {
  const buildsys_model* model = context->model;
  const struct dimension_record* dimension = &model->program.dimensions.rows[row];
  const struct buffer_state* state = &context->buffers[dimension->buffer];
  int64_t value;
  if (state->bytes != sizeof value) return fail(BUILDSYS_INVALID_BUNDLE, "a measured buffer is not one integer");
  buildsys_memory memory = model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
  TRY(buildsys_copy(model, &value, BUILDSYS_HOST, state->address, memory, sizeof value));
  if (value < dimension->low || value > dimension->high)
    return fail(BUILDSYS_INVALID_INPUT, "the data makes the extent %s %" PRId64 ", but it must be from %" PRId64
                " to %" PRId64, text_at(&model->program, dimension->name), value, dimension->low, dimension->high);
  context->dimensions[row] = value;
  return BUILDSYS_OK;
}

buildsys_status finish_segment(buildsys_context* context) {
  TRY(buildsys_wait(context));
  context->shapes_ready = context->bindings_checked = false;
  int64_t position = context->segment_end;
  const struct step_record* step;
  while ((step = step_at(context->model, position)) && ends_segment(&context->model->program, step)) {
    if (step->kind == STEP_MEASURE) {
      TRY(measure(context, step->row));
      position++;
      continue;
    }
    if (step->kind == STEP_TEST) TRY(follow_counters(context));  // Its condition may just have been measured.
    TRY(take_loop_step(context, &position));
    // An iteration's requirements are checked, and its slots grown, before any loop within it is tested.
    if (step->kind == STEP_TEST) break;
  }
  context->segment = position;
  return BUILDSYS_OK;
}
