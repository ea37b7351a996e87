// For profilers: where and when each task of a run was done.
#include <string.h>

#include "runtime.h"

buildsys_task* claim_tasks(buildsys_context* context, const struct call_record* call, int64_t* launch) {
  struct trace* trace = &context->trace;
  size_t count = (size_t)(context->values[call->blocks] * members_of(call));
  if (!trace->tasks) return NULL;
  *launch = launch_of(context, call);
  trace->claimed += count;
  return trace->claimed <= trace->capacity ? trace->tasks + trace->claimed - count : NULL;
}

int64_t launch_of(const buildsys_context* context, const struct call_record* call) {
  int64_t launch = 0;
  while (context->calls[launch] != call) launch++;
  return launch;
}

// Recorded launches hold the address of their records, so the memory stays until the context is freed.
static buildsys_status make_room(buildsys_context* context, size_t capacity) {
  struct trace* trace = &context->trace;
  // Only some of such a run's segments would be recorded anew, and their records would collide with the others'.
  if (buildsys_shapes_depend_on_data(context->model)) context->workspace_generation++;
  if (capacity == trace->capacity) return BUILDSYS_OK;
  buildsys_deallocate(context->model, trace->tasks);
  *trace = (struct trace){0};
  context->workspace_generation++;
  void* tasks;
  TRY(buildsys_allocate(context->model, capacity * sizeof *trace->tasks, &tasks));
  *trace = (struct trace){.tasks = tasks, .capacity = capacity};
  return BUILDSYS_OK;
}

buildsys_status buildsys_trace(buildsys_context* context, buildsys_task* tasks, size_t capacity, size_t* count) {
  const buildsys_model* model = context->model;
  if (!tasks || !count || !capacity || capacity > SIZE_MAX / sizeof *tasks)
    return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_trace was given no room");
  size_t bytes = capacity * sizeof *tasks;
  buildsys_memory memory = model->driver->uses_host_memory ? BUILDSYS_HOST : BUILDSYS_DEVICE;
  memset(tasks, 0, bytes);
  TRY(buildsys_wait(context));
  TRY(make_room(context, capacity));
  TRY(buildsys_copy(model, context->trace.tasks, memory, tasks, BUILDSYS_HOST, bytes));
  TRY(buildsys_run(context));
  TRY(buildsys_copy(model, tasks, BUILDSYS_HOST, context->trace.tasks, memory, bytes));
  *count = 0;
  for (size_t i = 0; i < capacity; i++)
    if (tasks[i].end) tasks[(*count)++] = tasks[i];
  if (context->trace.claimed > capacity) *count = context->trace.claimed;
  return BUILDSYS_OK;
}

buildsys_status buildsys_launch_work(buildsys_context* context, size_t position, int64_t* operations, int64_t* bytes) {
  const char* kernel;
  TRY(buildsys_launch_kernel(context, position, &kernel));
  const struct tables* program = &context->model->program;
  bool is_known = (int64_t)position < program->works.count;
  *operations = is_known ? context->values[program->works.rows[position].operations] : 0;
  *bytes = is_known ? context->values[program->works.rows[position].bytes] : 0;
  return BUILDSYS_OK;
}
