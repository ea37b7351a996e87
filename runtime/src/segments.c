// Runs a program that takes dimensions from data. Each segment of it is an ordinary run that ends where one is measured.
#include <inttypes.h>

#include "runtime.h"

static const struct step_record* step_at(const buildsys_model* model, int64_t position) {
  const struct program_record* program = model->program.programs.rows;
  return position < program->steps.count ? &model->program.steps.rows[program->steps.first + position] : NULL;
}

static int64_t next_measure(const buildsys_model* model, int64_t position) {
  while (step_at(model, position) && step_at(model, position)->kind != STEP_MEASURE) position++;
  return position;
}

void begin_segment(buildsys_context* context) {
  context->in_last_segment = !step_at(context->model, next_measure(context->model, context->segment));
}

int buildsys_shapes_depend_on_data(const buildsys_model* model) {
  return step_at(model, next_measure(model, 0)) != NULL;
}

void keep_calls_of_segment(buildsys_context* context) {
  int64_t end = next_measure(context->model, context->segment);
  const struct step_record* step;
  for (int64_t position = 0; (step = step_at(context->model, position)); position++)
    if (step->kind == STEP_LAUNCH && (position < context->segment || position >= end)) context->calls[step->row] = NULL;
}

void rewind_segments(buildsys_context* context) {
  if (context->segment) context->shapes_ready = context->bindings_checked = false;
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
  int64_t position = next_measure(context->model, context->segment);
  for (const struct step_record* step; (step = step_at(context->model, position)) && step->kind == STEP_MEASURE;
       position++)
    TRY(measure(context, step->row));
  context->segment = position;
  context->shapes_ready = context->bindings_checked = false;
  return BUILDSYS_OK;
}
