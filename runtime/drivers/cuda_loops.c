// Loops that the device drives. The first and the last launch of one's body read its flag. In a graph the first goes
// before a conditional node that holds the rest, and both set that node's condition. Outside one the host reads the flag.
#include "cuda_device.h"

static const struct call_record* call_at(const buildsys_context* context, int64_t position) {
  return context->calls[step_at(context->model, position)->row];
}

static buildsys_status steer(buildsys_context* context, int64_t position, uint64_t condition) {
  struct cuda_launching* launching = cuda_launching_of(context);
  const struct call_record* call = call_at(context, position);
  if (!call || !call->pointers.count || !call->sizes.count) return fail(BUILDSYS_INVALID_BUNDLE, "nothing steers a loop");
  launching->condition = condition;
  buildsys_status status = cuda_launch(context, call);
  launching->condition = 0;
  launching->overlaps = false;
  return status;
}

static buildsys_status iterate(buildsys_context* context, int64_t first, int64_t end, uint64_t condition) {
  TRY(run_steps_between(context, first + 1, end - 1, cuda_launch, cuda_repeat));
  return steer(context, end - 1, condition);
}

static buildsys_status repeat_from_host(buildsys_context* context, int64_t first, int64_t end) {
  const struct cuda_device* device = context->model->device;
  void* stream = cuda_launching_of(context)->stream;
  TRY(steer(context, first, 0));
  for (int64_t position = first;; position = end - 1) {
    int64_t flag, buffer = context->model->program.pointers.rows[call_at(context, position)->pointers.first].buffer;
    if (context->buffers[buffer].bytes != sizeof flag) return fail(BUILDSYS_INVALID_BUNDLE, "a flag is not one integer");
    TRY(CUDA(device, cuMemcpyAsync, &flag, context->buffers[buffer].address, sizeof flag, stream));
    TRY(CUDA(device, cuStreamSynchronize, stream));
    if (!flag) return BUILDSYS_OK;
    TRY(iterate(context, first, end, 0));
  }
}

// A stream captures into one graph at a time, so the body has a stream of its own.
static buildsys_status capture_body(buildsys_context* context, int64_t first, int64_t end, void* body, uint64_t condition) {
  const struct cuda_device* device = context->model->device;
  struct cuda_launching* launching = cuda_launching_of(context);
  void *outer = launching->stream, *inner;
  TRY(CUDA(device, cuStreamCreate, &inner, CUDA_STREAM_NON_BLOCKING));
  buildsys_status status = CUDA(device, cuStreamBeginCaptureToGraph, inner, body, NULL, NULL, 0, CUDA_CAPTURE_RELAXED);
  if (!status) {
    launching->stream = inner;
    status = iterate(context, first, end, condition);
    launching->stream = outer;
    int ended = device->api.cuStreamEndCapture(inner, &body);
    if (!status) status = cuda_check(device, ended, "cuStreamEndCapture");
  }
  device->api.cuStreamDestroy_v2(inner);
  return status;
}

buildsys_status cuda_repeat(buildsys_context* context, int64_t first, int64_t end) {
  const struct cuda_device* device = context->model->device;
  if (!cuda_launching_of(context)->captures) return repeat_from_host(context, first, end);
  void *stream = cuda_launching_of(context)->stream, *graph, *node;
  void* const* latest;
  const void* edges;
  size_t count;
  int capture_status;
  struct cuda_conditional_node given = {.type = CUDA_NODE_CONDITIONAL, .kind = CUDA_WHILE, .size = 1, .context = device->context};
  TRY(CUDA(device, cuStreamGetCaptureInfo_v3, stream, &capture_status, NULL, &graph, &latest, &edges, &count));
  TRY(CUDA(device, cuGraphConditionalHandleCreate, &given.handle, graph, device->context, 0, 0));
  TRY(steer(context, first, given.handle + 1));
  TRY(CUDA(device, cuStreamGetCaptureInfo_v3, stream, &capture_status, NULL, NULL, &latest, &edges, &count));
  TRY(CUDA(device, cuGraphAddNode_v2, &node, graph, latest, NULL, count, &given));
  TRY(CUDA(device, cuStreamUpdateCaptureDependencies_v2, stream, &node, NULL, 1, CUDA_SET_CAPTURE_DEPENDENCIES));
  return capture_body(context, first, end, given.bodies[0], given.handle + 1);
}
