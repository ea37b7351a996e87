// Captures a run with no more order than the plan asks for, so that its independent branches run side by side. As a
// model's state grows, or its count of tokens changes, it updates the nodes whose arguments have changed.
#include <stdlib.h>
#include <string.h>

#include "cuda_device.h"

struct cuda_node {
  void* handle;
  const struct call_record* call;  // NULL for a launch that has no node
};

struct branches {
  size_t words;       // of one set of launches, which has a bit for each
  uint64_t* earlier;  // by launch: the set of those that have ended when it has, itself among them; then a spare set
  void** nodes;       // by launch: NULL for one that is skipped, or belongs to another graph
  void** awaited;
};

static buildsys_status allocate(struct branches* branches, size_t launches) {
  branches->words = launches / 64 + 1;
  ALLOCATE(branches->earlier, (launches + 1) * branches->words);
  ALLOCATE(branches->nodes, launches);
  ALLOCATE(branches->awaited, launches);
  return BUILDSYS_OK;
}

// Lists the nodes that a launch must wait for, less those that others on the list wait for. Returns how many.
static size_t list_awaited(const struct tables* program, struct branches* branches, int64_t row) {
  size_t words = branches->words, count = 0;
  uint64_t *own = branches->earlier + (size_t)row * words, *left = branches->earlier + (size_t)program->launches.count * words;
  FOR_SPAN(edge, program->edges, program->launches.rows[row].after)
    for (size_t word = 0; word < words; word++) own[word] |= branches->earlier[(size_t)edge->launch * words + word];
  memcpy(left, own, words * sizeof *left);
  own[row / 64] |= UINT64_C(1) << row % 64;
  for (size_t other = (size_t)row; other--;) {
    if (!branches->nodes[other] || !(left[other / 64] >> other % 64 & 1)) continue;
    branches->awaited[count++] = branches->nodes[other];
    for (size_t word = 0; word < words; word++) left[word] &= ~branches->earlier[other * words + word];
  }
  return count;
}

static buildsys_status capture_each(buildsys_context* context, struct branches* branches, void* stream) {
  const struct cuda_device* device = context->model->device;
  const struct tables* program = &context->model->program;
  for (int64_t row = 0; row < program->launches.count; row++) {
    size_t count = list_awaited(program, branches, row);
    if (!context->calls[row]) continue;
    TRY(CUDA(device, cuStreamUpdateCaptureDependencies_v2, stream, branches->awaited, NULL, count,
             CUDA_SET_CAPTURE_DEPENDENCIES));
    TRY(cuda_launch(context, context->calls[row]));
    int capture_status;
    void* const* latest;
    const void* edges;
    TRY(CUDA(device, cuStreamGetCaptureInfo_v3, stream, &capture_status, NULL, NULL, &latest, &edges, &count));
    if (count != 1) return fail(BUILDSYS_DEVICE_ERROR, "the driver captured a launch as %zu nodes", count);
    branches->nodes[row] = latest[0];
  }
  return BUILDSYS_OK;
}

// The plan's edges do not order a loop's iterations, and a launch within one has many nodes.
bool cuda_updates_graphs(const buildsys_model* model) {
  return (buildsys_has_state(model) && !model->program.loops.count) || model->program.programs.rows->measures_internally;
}

// Notes a launch's call and arguments, and returns whether they were others before.
static bool remember(buildsys_context* context, struct cuda_graph* graph, int64_t row) {
  const struct call_record* call = context->calls[row];
  uint64_t *kept = graph->arguments + (size_t)row * graph->words, *current = fill_arguments(context, call);
  bool has_changed = graph->nodes[row].call != call || memcmp(kept, current, words_of(call) * sizeof *kept);
  graph->nodes[row].call = call;
  memcpy(kept, current, words_of(call) * sizeof *kept);
  return has_changed;
}

static buildsys_status keep_nodes(buildsys_context* context, struct cuda_graph* graph, void* const* handles) {
  const struct tables* program = &context->model->program;
  FOR_ROWS(call, program->calls) graph->words = words_of(call) > graph->words ? words_of(call) : graph->words;
  ALLOCATE(graph->nodes, program->launches.count);
  ALLOCATE(graph->arguments, (size_t)program->launches.count * graph->words);
  for (int64_t row = 0; row < program->launches.count; row++)
    if ((graph->nodes[row].handle = handles[row])) remember(context, graph, row);
  return BUILDSYS_OK;
}

static buildsys_status capture_branches(buildsys_context* context, struct cuda_graph* graph, void* stream) {
  struct branches branches = {0};
  buildsys_status status = allocate(&branches, (size_t)context->model->program.launches.count);
  if (!status) status = capture_each(context, &branches, stream);
  if (!status && cuda_updates_graphs(context->model)) status = keep_nodes(context, graph, branches.nodes);
  free(branches.earlier);
  free(branches.nodes);
  free(branches.awaited);
  return status;
}

buildsys_status cuda_capture(buildsys_context* context, struct cuda_graph* graph, void* stream) {
  const struct cuda_device* device = context->model->device;
  cuda_drop_graph(device, graph);
  TRY(CUDA(device, cuStreamBeginCapture_v2, stream, CUDA_CAPTURE_RELAXED));
  buildsys_status status =
      context->model->program.loops.count ? cuda_run_segment(context) : capture_branches(context, graph, stream);
  int ended = device->api.cuStreamEndCapture(stream, &graph->source);
  if (!status) status = cuda_check(device, ended, "cuStreamEndCapture");
  void* executable = NULL;
  if (!status) status = CUDA(device, cuGraphInstantiateWithFlags, &executable, graph->source, 0);
  if (status || !graph->nodes) cuda_drop_graph(device, graph);
  if (!status) graph->executable = executable;
  return status;
}

// An update can change a node's kernel, but not its cluster, nor whether it exists. Nor does it look at where a
// traced launch puts its records.
bool cuda_graph_fits(const buildsys_context* context, const struct cuda_graph* graph) {
  if (graph->nodes && context->trace.tasks) return false;
  for (int64_t row = 0; graph->nodes && row < context->model->program.launches.count; row++) {
    const struct call_record *before = graph->nodes[row].call, *now = context->calls[row];
    if (before && now ? before->cluster != now->cluster : before != now) return false;
  }
  return graph->executable;
}

buildsys_status cuda_update(buildsys_context* context, struct cuda_graph* graph) {
  buildsys_status status = BUILDSYS_OK;
  for (int64_t row = 0; graph->nodes && !status && row < context->model->program.launches.count; row++) {
    if (!context->calls[row] || !remember(context, graph, row)) continue;
    graph->updated_node = graph->nodes[row].handle;
    status = cuda_launch(context, context->calls[row]);
  }
  if (status) cuda_drop_graph(context->model->device, graph);
  return status;
}

// The driver frees a graph that is still running when it ends.
void cuda_drop_graph(const struct cuda_device* device, struct cuda_graph* graph) {
  if (graph->executable) device->api.cuGraphExecDestroy(graph->executable);
  if (graph->source) device->api.cuGraphDestroy(graph->source);
  free(graph->nodes);
  free(graph->arguments);
  *graph = (struct cuda_graph){0};
}
