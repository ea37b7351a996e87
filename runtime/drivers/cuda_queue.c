// Runs a model on a CUDA stream, as one graph for each shape.
//
// A graph fixes every address. So a shape's first graph works on the context's own copies of the inputs and outputs,
// and serves whatever pointers come. Once the caller's device pointers have stayed the same for a few runs, a second
// graph works on them directly, and a run is one launch with no copy. The state's own dimensions make no new shape.
// Where the data gives a size, as a count of tokens, a shape seldom comes twice, and one graph is updated for them all.
#include <stdlib.h>
#include <string.h>

#include "cuda_device.h"

#define CACHED_SHAPES 128
#define FIRST_PATIENCE 2

struct shape {
  uint64_t last_used;  // 0 for a free slot
  int64_t segment, *dimensions;
  enum turn turn;
  struct cuda_graph staged_graph, direct_graph;
  void** direct_pointers;  // by port: what `direct_graph` works on
  void** latest_pointers;  // by port: what the latest run was given
  // How often in a row those came, and how often they must before a capture. Each capture doubles it, so a caller whose
  // pointers keep changing pays for few.
  uint64_t repeats, patience;
};

struct cuda_queue {
  void *own_stream, *event;
  void* busy_stream;  // has work that was not waited for, or is NULL
  struct cuda_launching launching;
  int64_t* key;  // the dimensions that tell this run's shape from others
  size_t port_count;
  int64_t* ports;   // the buffer of each input, then of each output
  void** pointers;  // by port: the caller's pointer if kernels can work on it, or NULL
  uint64_t runs, workspace_generation;
  struct shape shapes[CACHED_SHAPES];
};

static int map_dtype(buildsys_dtype dtype) {
  if (dtype == BUILDSYS_FLOAT16) return CUDA_MAP_FLOAT16;
  if (dtype == BUILDSYS_BFLOAT16) return CUDA_MAP_BFLOAT16;
  if (dtype == BUILDSYS_FLOAT32) return CUDA_MAP_FLOAT32;
  if (dtype == BUILDSYS_FLOAT64) return CUDA_MAP_FLOAT64;
  size_t bytes = buildsys_dtype_bytes(dtype);
  return bytes == 1 ? CUDA_MAP_UINT8 : bytes == 2 ? CUDA_MAP_UINT16 : bytes == 4 ? CUDA_MAP_UINT32 : CUDA_MAP_UINT64;
}

static int map_swizzle(int64_t bytes) {
  return bytes == 128  ? CUDA_MAP_SWIZZLE_128
         : bytes == 64 ? CUDA_MAP_SWIZZLE_64
         : bytes == 32 ? CUDA_MAP_SWIZZLE_32
                       : CUDA_MAP_SWIZZLE_NONE;
}

static buildsys_status encode_map(const buildsys_context* context, const struct tensor_map_record* record,
                                  struct cuda_tensor_map* map) {
  const struct tables* program = &context->model->program;
  const struct cuda_device* device = context->model->device;
  buildsys_dtype dtype = (buildsys_dtype)program->buffers.rows[record->buffer].dtype;
  uint64_t element_bytes = buildsys_dtype_bytes(dtype), extents[MOST_MAP_AXES] = {0}, strides[MOST_MAP_AXES] = {0};
  uint32_t box[MOST_MAP_AXES] = {0}, steps[MOST_MAP_AXES] = {0}, rank = 0;
  int lower[MOST_MAP_AXES] = {0}, upper[MOST_MAP_AXES] = {0};
  *map = (struct cuda_tensor_map){0};
  FOR_SPAN(axis, program->map_axes, record->axes) {
    extents[rank] = (uint64_t)context->values[axis->extent];
    if (!extents[rank]) return BUILDSYS_OK;  // An empty tensor has no descriptor, and no kernel reads it.
    strides[rank] = (uint64_t)context->values[axis->stride] * element_bytes;
    box[rank] = (uint32_t)axis->box;
    steps[rank] = (uint32_t)axis->step;
    lower[rank] = (int)axis->lower_corner;
    upper[rank++] = (int)axis->upper_corner;
  }
  uint64_t base_bytes = (uint64_t)context->values[record->base] * element_bytes;
  void* address = (void*)((uintptr_t)context->buffers[record->buffer].address + base_bytes);
  int swizzle = map_swizzle(record->swizzle_bytes);
  if (record->kind == MAP_TILED)
    return CUDA(device, cuTensorMapEncodeTiled, map, map_dtype(dtype), rank, address, extents, strides + 1, box, steps,
                CUDA_MAP_NOT_INTERLEAVED, swizzle, CUDA_MAP_PROMOTE_128, CUDA_MAP_FILL_ZERO);
  return CUDA(device, cuTensorMapEncodeIm2col, map, map_dtype(dtype), rank, address, extents, strides + 1, lower + 1,
              upper + 1, box[0], (uint32_t)record->pixels, steps, CUDA_MAP_NOT_INTERLEAVED, swizzle,
              CUDA_MAP_PROMOTE_128, CUDA_MAP_FILL_ZERO);
}

struct cuda_launching* cuda_launching_of(const buildsys_context* context) {
  return &((struct cuda_queue*)context->queue)->launching;
}

static buildsys_status launch_kernel(buildsys_context* context, const struct call_record* call) {
  const struct cuda_device* device = context->model->device;
  struct cuda_launching* launching = cuda_launching_of(context);
  int64_t blocks = context->values[call->blocks];
  if (blocks > INT32_MAX) return fail(BUILDSYS_INVALID_INPUT, "these shapes need more blocks than a grid can have");

  struct cuda_tensor_map maps[MOST_TENSOR_MAPS];
  void* parameters[2 + MOST_TENSOR_MAPS] = {fill_arguments(context, call)};
  if (launching->condition) context->arguments[words_of(call) - 1] = launching->condition;
  for (int64_t i = 0; i < call->tensor_maps.count; i++) {
    TRY(encode_map(context, &context->model->program.tensor_maps.rows[call->tensor_maps.first + i], &maps[i]));
    if (i % members_of(call) == 0) parameters[1 + i / members_of(call)] = &maps[i];
  }
  // Only a kernel that was compiled with TRACED has this last parameter.
  struct { buildsys_task* tasks; int64_t launch; } trace = {0};
  trace.tasks = claim_tasks(context, call, &trace.launch);
  parameters[1 + call->tensor_maps.count / members_of(call)] = &trace;

  struct cuda_launch_attribute attributes[2];
  unsigned count = 0;
  if (call->cluster > 1)
    attributes[count++] =
        (struct cuda_launch_attribute){CUDA_LAUNCH_CLUSTER_DIMENSION, {(unsigned)call->cluster, 1, 1}};
  if (launching->overlaps)
    attributes[count++] = (struct cuda_launch_attribute){CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION, {1}};
  launching->overlaps = device->major >= 9 && context->model->stitch != STITCH_OFF;
  struct cuda_launch_config config = {
      .grid = {(unsigned)blocks, (unsigned)members_of(call), 1},
      .block = {(unsigned)call->threads, 1, 1},
      .shared_bytes = (unsigned)call->shared_bytes,
      .stream = launching->stream,
      .attributes = attributes,
      .attribute_count = count,
  };
  if (!launching->updating) return CUDA(device, cuLaunchKernelEx, &config, device->kernels[call->kernel], parameters, NULL);
  struct cuda_node_parameters node = {
      .function = device->kernels[call->kernel],
      .grid = {config.grid[0], config.grid[1], 1},
      .block = {config.block[0], 1, 1},
      .shared_bytes = config.shared_bytes,
      .parameters = parameters,
  };
  return CUDA(device, cuGraphExecKernelNodeSetParams_v2, launching->updating->executable, launching->updating->updated_node, &node);
}

buildsys_status cuda_launch(buildsys_context* context, const struct call_record* call) {
  const struct tables* program = &context->model->program;
  buildsys_status status = launch_kernel(context, call);
  if (!status) return BUILDSYS_OK;
  return fail(status, "kernel %s: %s", text_at(program, program->kernels.rows[call->kernel].name),
              buildsys_error_message());
}

buildsys_status cuda_run_segment(buildsys_context* context) {
  return run_steps_between(context, context->segment, context->segment_end, cuda_launch, cuda_repeat);
}

static buildsys_status launch_on(buildsys_context* context, void* stream, const struct call_record* only) {
  *cuda_launching_of(context) = (struct cuda_launching){.stream = stream};
  return only ? cuda_launch(context, only) : cuda_run_segment(context);
}

// Captures on the context's own stream, because a caller's may be the default stream, which cannot capture.
static buildsys_status bring_up_to_date(buildsys_context* context, struct cuda_graph* graph) {
  struct cuda_queue* queue = context->queue;
  bool fits = cuda_graph_fits(context, graph);
  queue->launching = (struct cuda_launching){.stream = queue->own_stream, .captures = !fits, .updating = fits ? graph : NULL};
  return fits ? cuda_update(context, graph) : cuda_capture(context, graph, queue->own_stream);
}

static void drop_shape(const struct cuda_device* device, struct shape* shape) {
  cuda_drop_graph(device, &shape->staged_graph);
  cuda_drop_graph(device, &shape->direct_graph);
  shape->last_used = shape->repeats = 0;
  shape->patience = FIRST_PATIENCE;
}

// A hash of what no update of a graph can change: which launches run, and in clusters of what size.
static int64_t structure_of(const buildsys_context* context) {
  uint64_t hash = 0;
  for (int64_t row = 0; row < context->model->program.launches.count; row++)
    hash = hash * 1000003 + (context->calls[row] ? 1 + (uint64_t)context->calls[row]->cluster : 0);
  return (int64_t)hash;
}

static struct shape* find_shape(buildsys_context* context) {
  struct cuda_queue* queue = context->queue;
  const struct tables* program = &context->model->program;
  size_t key_bytes = (size_t)program->dimensions.count * sizeof *queue->key;
  memcpy(queue->key, context->dimensions, key_bytes);
  if (program->programs.rows->measures_internally) {
    memset(queue->key, 0, key_bytes);
    queue->key[0] = structure_of(context);
  } else if (cuda_updates_graphs(context->model)) {
    FOR_ROWS(carry, program->carries) queue->key[carry->dimension] = 0;
  } else if (queue->workspace_generation != context->workspace_generation) {
    for (size_t i = 0; i < CACHED_SHAPES; i++) drop_shape(context->model->device, &queue->shapes[i]);
    queue->workspace_generation = context->workspace_generation;
  }
  struct shape* oldest = queue->shapes;
  for (struct shape* shape = queue->shapes; shape < queue->shapes + CACHED_SHAPES; shape++) {
    bool is_alike = shape->last_used && shape->segment == context->segment && shape->turn == context->turn;
    if (is_alike && !memcmp(shape->dimensions, queue->key, key_bytes)) return shape;
    if (shape->last_used < oldest->last_used) oldest = shape;
  }
  drop_shape(context->model->device, oldest);
  memcpy(oldest->dimensions, queue->key, key_bytes);
  oldest->segment = context->segment;
  oldest->turn = context->turn;
  return oldest;
}

// Returns whether any port has a pointer that kernels can work on.
static bool collect_pointers(buildsys_context* context) {
  struct cuda_queue* queue = context->queue;
  bool any = false;
  for (size_t i = 0; i < queue->port_count; i++) {
    const struct buffer_state* state = &context->buffers[queue->ports[i]];
    bool usable =
        state->bytes && state->binding.memory == BUILDSYS_DEVICE && (uintptr_t)state->binding.data % ALIGNMENT == 0;
    queue->pointers[i] = usable ? state->binding.data : NULL;
    any |= usable;
  }
  return any;
}

static void place_ports(buildsys_context* context, bool direct) {
  const struct cuda_queue* queue = context->queue;
  for (size_t i = 0; i < queue->port_count; i++) {
    struct buffer_state* state = &context->buffers[queue->ports[i]];
    state->address = direct && queue->pointers[i] ? queue->pointers[i] : context->workspace + state->offset;
  }
}

static buildsys_status choose_graph(buildsys_context* context, bool any_pointers, void** graph) {
  struct cuda_queue* queue = context->queue;
  size_t bytes = queue->port_count * sizeof *queue->pointers;
  struct shape* shape = find_shape(context);
  shape->last_used = ++queue->runs;
  shape->repeats = memcmp(shape->latest_pointers, queue->pointers, bytes) ? 1 : shape->repeats + 1;
  memcpy(shape->latest_pointers, queue->pointers, bytes);
  bool direct = shape->direct_graph.executable && !memcmp(shape->direct_pointers, queue->pointers, bytes);
  if (!direct && any_pointers && (context->turn || shape->repeats >= shape->patience)) {
    cuda_drop_graph(context->model->device, &shape->direct_graph);
    memcpy(shape->direct_pointers, queue->pointers, bytes);
    shape->patience *= 2;
    direct = true;
  }
  place_ports(context, direct);
  struct cuda_graph* chosen = direct ? &shape->direct_graph : &shape->staged_graph;
  TRY(bring_up_to_date(context, chosen));
  *graph = chosen->executable;
  return BUILDSYS_OK;
}

static buildsys_status copy_ports(buildsys_context* context, const struct ports* ports, void* stream) {
  const struct cuda_device* device = context->model->device;
  bool inward = ports == &context->model->inputs;
  for (size_t i = 0; i < ports->count; i++) {
    const struct buffer_state* state = &context->buffers[ports->buffers[i]];
    void *callers = state->binding.data, *ours = state->address;
    if (state->binding.bound && state->bytes && callers != ours)
      TRY(CUDA(device, cuMemcpyAsync, inward ? ours : callers, inward ? callers : ours, state->bytes, stream));
  }
  return BUILDSYS_OK;
}

static buildsys_status submit(buildsys_context* context, const struct call_record* only) {
  const struct cuda_device* device = context->model->device;
  struct cuda_queue* queue = context->queue;
  void *stream = context->stream ? context->stream : queue->own_stream, *graph = NULL;
  if (queue->busy_stream && queue->busy_stream != stream) {  // Runs share the workspace, so they may not overlap.
    TRY(CUDA(device, cuEventRecord, queue->event, queue->busy_stream));
    TRY(CUDA(device, cuStreamWaitEvent, stream, queue->event, 0));
  }
  queue->busy_stream = stream;
  if (only) return launch_on(context, stream, only);
  bool any_pointers = collect_pointers(context);
  if (context->model->stitch == STITCH_OFF || context->in_loop || context->is_one_off) place_ports(context, true);
  else TRY(choose_graph(context, any_pointers, &graph));
  TRY(copy_ports(context, &context->model->inputs, stream));
  TRY(graph ? CUDA(device, cuGraphLaunch, graph, stream) : launch_on(context, stream, NULL));
  return copy_ports(context, &context->model->outputs, stream);
}

buildsys_status cuda_submit(buildsys_context* context, const struct call_record* call) {
  TRY(cuda_enter(context->model->device));
  return cuda_leave(context->model->device, submit(context, call));
}

buildsys_status cuda_wait(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  struct cuda_queue* queue = context->queue;
  void* stream = queue->busy_stream;
  if (!stream) return BUILDSYS_OK;
  TRY(cuda_enter(device));
  queue->busy_stream = NULL;
  return cuda_leave(device, CUDA(device, cuStreamSynchronize, stream));
}

buildsys_status cuda_wait_for_stream(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  if (!context->stream) return BUILDSYS_OK;
  TRY(cuda_enter(device));
  return cuda_leave(device, CUDA(device, cuStreamSynchronize, context->stream));
}

buildsys_status cuda_mark(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  const struct cuda_queue* queue = context->queue;
  TRY(cuda_enter(device));
  return cuda_leave(device, CUDA(device, cuEventRecord, queue->event, queue->busy_stream ? queue->busy_stream : queue->own_stream));
}

buildsys_status cuda_wait_for_mark(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  TRY(cuda_enter(device));
  return cuda_leave(device, CUDA(device, cuEventSynchronize, ((struct cuda_queue*)context->queue)->event));
}

static buildsys_status create_handles(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  struct cuda_queue* queue = context->queue;
  TRY(CUDA(device, cuStreamCreate, &queue->own_stream, CUDA_STREAM_NON_BLOCKING));
  TRY(CUDA(device, cuEventCreate, &queue->event, CUDA_EVENT_WITHOUT_TIMING));
  // Kernels write the status straight to the host, so a run that goes well spends nothing on it.
  void* status;
  TRY(CUDA(device, cuMemHostAlloc, &status, ALIGNMENT, CUDA_HOST_ALLOCATION_MAPPED));
  context->status = status;
  *context->status = 0;
  return BUILDSYS_OK;
}

buildsys_status cuda_create(buildsys_context* context) {
  const buildsys_model* model = context->model;
  struct cuda_queue* queue;
  ALLOCATE(queue, 1);
  context->queue = queue;
  queue->port_count = model->inputs.count + model->outputs.count;
  ALLOCATE(queue->key, model->program.dimensions.count);
  ALLOCATE(queue->ports, queue->port_count);
  ALLOCATE(queue->pointers, queue->port_count);
  memcpy(queue->ports, model->inputs.buffers, model->inputs.count * sizeof *queue->ports);
  memcpy(queue->ports + model->inputs.count, model->outputs.buffers, model->outputs.count * sizeof *queue->ports);
  for (size_t i = 0; i < CACHED_SHAPES; i++) {
    ALLOCATE(queue->shapes[i].dimensions, model->program.dimensions.count);
    ALLOCATE(queue->shapes[i].direct_pointers, queue->port_count);
    ALLOCATE(queue->shapes[i].latest_pointers, queue->port_count);
  }
  TRY(cuda_enter(model->device));
  return cuda_leave(model->device, create_handles(context));
}

void cuda_destroy(buildsys_context* context) {
  const struct cuda_device* device = context->model->device;
  struct cuda_queue* queue = context->queue;
  if (!cuda_enter(device)) {
    if (queue->busy_stream) device->api.cuStreamSynchronize(queue->busy_stream);
    for (size_t i = 0; i < CACHED_SHAPES; i++) drop_shape(device, &queue->shapes[i]);
    if (context->status) device->api.cuMemFreeHost((void*)context->status);
    if (queue->event) device->api.cuEventDestroy_v2(queue->event);
    if (queue->own_stream) device->api.cuStreamDestroy_v2(queue->own_stream);
    cuda_leave(device, BUILDSYS_OK);
  }
  for (size_t i = 0; i < CACHED_SHAPES; i++) {
    free(queue->shapes[i].dimensions);
    free(queue->shapes[i].direct_pointers);
    free(queue->shapes[i].latest_pointers);
  }
  free(queue->key);
  free(queue->ports);
  free(queue->pointers);
  free(queue);
}
