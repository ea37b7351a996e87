// The steps that repeat or skip launches. A loop only counts: every address and size follows from its counter.
#include "runtime.h"

// What the body sets is unknown when an iteration starts, and has its lowest value if none ever did.
static void reset_body(buildsys_context* context, const struct step_record* test, bool enters) {
  const struct tables* program = &context->model->program;
  for (const struct step_record* step = test + 1; step < program->steps.rows + program->loops.rows[test->row].end; step++) {
    if (step->kind == STEP_TEST && enters) context->dimensions[program->loops.rows[step->row].counter] = 0;
    if (step->kind == STEP_MEASURE && (enters || context->dimensions[step->row] < 0))
      context->dimensions[step->row] = enters ? -1 : program->dimensions.rows[step->row].low;
  }
}

buildsys_status take_loop_step(buildsys_context* context, int64_t* position) {
  const struct tables* program = &context->model->program;
  const struct step_record* step = step_at(context->model, *position);
  const struct loop_record* loop = &program->loops.rows[step->row];
  int64_t *counter = &context->dimensions[loop->counter], first = program->programs.rows->steps.first;
  if (loop->on_device) return fail(BUILDSYS_INVALID_BUNDLE, "this target cannot drive a loop");
  if (step->kind == STEP_AGAIN) {
    ++*counter;
    *position = loop->head - first;
    return follow_counters(context);
  }
  bool enters = context->values[loop->condition] >= 0;
  // A branch is a loop of at most one iteration, and must leave this as the loop around it has it.
  if (*counter >= (enters ? 1 : 2)) context->is_odd_iteration = enters && *counter % 2;
  *position = enters ? *position + 1 : loop->end + 1 - first;
  if (loop->ends_segments) {
    reset_body(context, step, enters);
    return BUILDSYS_OK;
  }
  if (enters) return check_requirements(context);
  // The segment ends as it began, so a recording of it can stand in for it.
  *counter = 0;
  return follow_counters(context);
}
