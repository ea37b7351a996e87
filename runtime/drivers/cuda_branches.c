// Captures launches with no more order than the plan asks for, so that a graph's independent branches run side by side.
#include <stdlib.h>
#include <string.h>

#include "cuda_device.h"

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

static buildsys_status capture_each(buildsys_context* context, struct branches* branches, void* stream,
                                    buildsys_status (*launch)(buildsys_context*, const struct call_record*)) {
  const struct cuda_device* device = context->model->device;
  const struct tables* program = &context->model->program;
  for (int64_t row = 0; row < program->launches.count; row++) {
    size_t count = list_awaited(program, branches, row);
    if (!context->calls[row]) continue;
    TRY(CUDA(device, cuStreamUpdateCaptureDependencies_v2, stream, branches->awaited, NULL, count,
             CUDA_SET_CAPTURE_DEPENDENCIES));
    TRY(launch(context, context->calls[row]));
    int capture_status;
    void* const* latest;
    const void* edges;
    TRY(CUDA(device, cuStreamGetCaptureInfo_v3, stream, &capture_status, NULL, NULL, &latest, &edges, &count));
    if (count != 1) return fail(BUILDSYS_DEVICE_ERROR, "the driver captured a launch as %zu nodes", count);
    branches->nodes[row] = latest[0];
  }
  return BUILDSYS_OK;
}

buildsys_status cuda_capture_branches(buildsys_context* context, void* stream,
                                      buildsys_status (*launch)(buildsys_context*, const struct call_record*)) {
  struct branches branches = {0};
  buildsys_status status = allocate(&branches, (size_t)context->model->program.launches.count);
  if (!status) status = capture_each(context, &branches, stream, launch);
  free(branches.earlier);
  free(branches.nodes);
  free(branches.awaited);
  return status;
}
