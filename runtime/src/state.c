// What a context carries from one run to the next: tensors in slots, and the dimensions that size and place them.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

int buildsys_has_state(const buildsys_model* model) { return model->program.carries.count != 0; }

void forget_state(buildsys_context* context) {
  context->state.runs = context->state.unwaited = 0;
  context->state.has_moved = true;
}

// The values for this run and for the one before lie in two rows, which take turns.
static int64_t* carried(const buildsys_context* context, uint64_t run) {
  return context->state.dimensions + run % 2 * (uint64_t)context->model->program.carries.count;
}

void bind_carried_dimensions(buildsys_context* context) {
  const struct tables* program = &context->model->program;
  const int64_t* value = carried(context, context->state.runs);
  FOR_ROWS(carry, program->carries) {
    int64_t first = program->dimensions.rows[carry->dimension].low;
    context->dimensions[carry->dimension] = context->state.runs ? *value++ : first;
  }
}

buildsys_status zero_first_state(buildsys_context* context) {
  const buildsys_model* model = context->model;
  if (context->state.runs || context->segment || context->state.needs_no_zeros) return BUILDSYS_OK;
  FOR_ROWS(buffer, model->program.buffers) {
    const struct buffer_state* state = &context->buffers[buffer - model->program.buffers.rows];
    if (buffer->place != PLACE_PAST || !state->bytes) continue;
    char* zeros;
    ALLOCATE(zeros, state->bytes);
    buildsys_memory memory = model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
    buildsys_status status = buildsys_copy(model, state->address, memory, zeros, BUILDSYS_HOST, state->bytes);
    free(zeros);
    TRY(status);
  }
  return BUILDSYS_OK;
}

// The shapes stay as they are until the next run begins, since the caller may still ask for this one's outputs.
void advance_state(buildsys_context* context) {
  if (!buildsys_has_state(context->model)) return;
  int64_t* value = carried(context, ++context->state.runs);
  FOR_ROWS(carry, context->model->program.carries) {
    *value = context->values[carry->next];
    context->state.has_moved |= *value++ != context->dimensions[carry->dimension];
  }
  context->state.unwaited++;
}

void catch_up_with_state(buildsys_context* context) {
  if (!context->state.has_moved) return;
  context->state.has_moved = context->shapes_ready = context->bindings_checked = false;
}

// A run writes over nothing that it read, so one can be undone. A second has written over what the first read.
buildsys_status settle_state(buildsys_context* context, buildsys_status outcome) {
  uint64_t unwaited = context->state.unwaited;
  context->state.unwaited = 0;
  if (!outcome || !unwaited) return outcome;
  context->state.runs--;
  context->state.has_moved = true;
  if (unwaited == 1) return outcome;
  forget_state(context);
  return fail(outcome, "%s; several runs were under way, so the state was reset", buildsys_error_message());
}
