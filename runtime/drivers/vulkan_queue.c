// Records one command buffer for each shape, and replays it.
#include <stdlib.h>
#include <string.h>

#include "cpu_pool.h"
#include "vulkan_device.h"

#define CACHED_SHAPES 16
// A host tensor up to this size is copied by the run's own command buffer, which spares it a submission and a wait.
#define SMALL_PORT ((size_t)64 << 10)
// A thread that sleeps on a fence wakes some 40 microseconds late, so it first polls for this long.
#define POLLING_NANOSECONDS 4000000

struct vulkan_queue {
  struct vulkan_commands commands;
  void* buffers[CACHED_SHAPES];
  uint64_t last_used[CACHED_SHAPES], runs;
  uint64_t* keys;  // all that each recording depends on; then the same for the run at hand
  size_t key_words;
  struct vulkan_memory status, small_ports;
  // Arguments that are too many to push are read from a table, which has a place for each launch. Each recording has a
  // copy of it on the host, and starts by uploading that.
  struct vulkan_memory arguments, recorded_arguments;
  size_t* argument_offsets;  // by launch
  bool* has_arguments;       // by launch, in the recording at hand
  size_t slot;               // of that recording
  uint64_t in_flight;  // runs that have not been waited for; only the first has the fence
  bool copies_outputs;
  struct vulkan_trace trace;
};

// Such a run is recorded anew, and waited for at once.
static bool is_traced(const buildsys_context* context) {
  return context->trace.tasks && ((const struct vulkan_device*)context->model->device)->timestamp_bits;
}

buildsys_status vulkan_create_commands(const struct vulkan_device* device, struct vulkan_commands* commands,
                                       uint32_t count, void** buffers) {
  TRY(VULKAN(device, vkCreateFence, device->handle, VK_NEW(vk_fence_info, .flags = 0), NULL, &commands->fence));
  TRY(VULKAN(device, vkCreateCommandPool, device->handle,
             VK_NEW(vk_pool_info, .flags = VK_POOL_RESETS_BUFFERS, .family = device->family), NULL, &commands->pool));
  return VULKAN(device, vkAllocateCommandBuffers, device->handle,
                VK_NEW(vk_commands_info, .pool = commands->pool, .count = count), buffers);
}

void vulkan_destroy_commands(const struct vulkan_device* device, const struct vulkan_commands* commands) {
  device->api.vkDestroyCommandPool(device->handle, commands->pool, NULL);
  device->api.vkDestroyFence(device->handle, commands->fence, NULL);
}

// Between kernels it names only shaders' accesses. Naming all of them takes NVIDIA's driver 5 microseconds more.
static void barrier(const struct vulkan_device* device, void* buffer, uint32_t earlier, uint32_t later) {
  bool between_kernels = (earlier | later) == VK_STAGE_COMPUTE;
  uint32_t read = between_kernels ? VK_ACCESS_SHADER_READ : VK_ACCESS_READ;
  uint32_t write = between_kernels ? VK_ACCESS_SHADER_WRITE : VK_ACCESS_WRITE;
  const struct vk_barrier* memory = VK_NEW(vk_barrier, .earlier_access = write, .later_access = read | write);
  device->api.vkCmdPipelineBarrier(buffer, earlier, later, 0, 1, memory, 0, NULL, 0, NULL);
}

// Each command buffer comes after all earlier ones, and shows the host what it wrote.
buildsys_status vulkan_begin(const struct vulkan_device* device, void* buffer) {
  TRY(VULKAN(device, vkBeginCommandBuffer, buffer, VK_NEW(vk_begin_info, .flags = VK_SIMULTANEOUS_USE)));
  barrier(device, buffer, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER);
  return BUILDSYS_OK;
}

buildsys_status vulkan_end(const struct vulkan_device* device, void* buffer) {
  barrier(device, buffer, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER, VK_STAGE_HOST);
  return VULKAN(device, vkEndCommandBuffer, buffer);
}

static buildsys_status submit(struct vulkan_device* device, void* buffer, void* fence) {
  pthread_mutex_lock(&device->queue_lock);
  buildsys_status status = VULKAN(device, vkQueueSubmit, device->queue, buffer != NULL,
                                  VK_NEW(vk_submit_info, .command_count = 1, .commands = &buffer), fence);
  pthread_mutex_unlock(&device->queue_lock);
  return status;
}

static buildsys_status finish(const struct vulkan_device* device, const struct vulkan_commands* commands) {
  int64_t until = pool_nanoseconds() + (device->properties.kind == VK_DEVICE_IS_CPU ? 0 : POLLING_NANOSECONDS);
  while (pool_nanoseconds() < until && device->api.vkWaitForFences(device->handle, 1, &commands->fence, true, 0) == VK_TIMEOUT) {}
  TRY(VULKAN(device, vkWaitForFences, device->handle, 1, &commands->fence, true, UINT64_MAX));
  return VULKAN(device, vkResetFences, device->handle, 1, &commands->fence);
}

buildsys_status vulkan_execute(struct vulkan_device* device, const struct vulkan_commands* commands, void* buffer) {
  TRY(submit(device, buffer, commands->fence));
  return finish(device, commands);
}

static buildsys_status finish_runs(struct vulkan_device* device, struct vulkan_queue* queue) {
  uint64_t runs = queue->in_flight;
  queue->in_flight = 0;
  if (runs) TRY(finish(device, &queue->commands));
  return runs > 1 ? vulkan_execute(device, &queue->commands, NULL) : BUILDSYS_OK;
}

static void dispatch(buildsys_context* context, void* buffer, int64_t launch, const struct call_record* call) {
  const struct vulkan_device* device = context->model->device;
  struct vulkan_queue* queue = context->queue;
  const uint64_t* words = fill_arguments(context, call);
  size_t count = words_of(call), offset = queue->argument_offsets[launch];
  const uint64_t address = queue->arguments.address + offset;
  if (count > PUSHED_WORDS) {
    if (queue->has_arguments[launch]) {  // It is in a loop.
      barrier(device, buffer, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER, VK_STAGE_TRANSFER);
      device->api.vkCmdUpdateBuffer(buffer, queue->arguments.buffer, offset, count * sizeof *words, words);
      barrier(device, buffer, VK_STAGE_TRANSFER, VK_STAGE_COMPUTE);
    } else {
      char* recorded = (char*)queue->recorded_arguments.mapped + queue->slot * queue->arguments.bytes;
      memcpy(recorded + offset, words, count * sizeof *words);
      queue->has_arguments[launch] = true;
    }
    words = &address, count = 1;
  }
  uint64_t groups = (uint64_t)context->values[call->blocks];
  device->api.vkCmdBindPipeline(buffer, VK_BIND_COMPUTE, device->pipelines[call->kernel]);
  device->api.vkCmdPushConstants(buffer, device->layout, VK_SHADER_COMPUTE, 0, (uint32_t)(count * sizeof *words), words);
  device->api.vkCmdDispatch(buffer, (uint32_t)(groups < GROUPS_IN_A_ROW ? groups : GROUPS_IN_A_ROW),
                            (uint32_t)((groups + GROUPS_IN_A_ROW - 1) / GROUPS_IN_A_ROW), (uint32_t)members_of(call));
  if (is_traced(context)) vulkan_trace_launch(device, &queue->trace, buffer, launch);
}

// Launches run side by side until a loop's step comes, or one has an edge from any since the last barrier.
static buildsys_status dispatch_all(buildsys_context* context, void* buffer) {
  const struct tables* program = &context->model->program;
  int64_t first_unfinished = 0;
  bool must_wait = false, has_work = false;
  for (int64_t position = context->segment; position < context->segment_end;) {
    const struct step_record* step = step_at(context->model, position);
    if (step->kind != STEP_LAUNCH) {
      TRY(take_loop_step(context, &position));
      must_wait = true;
      continue;
    }
    position++;
    // A launch with nothing to do still passes its edges on.
    FOR_SPAN(edge, program->edges, program->launches.rows[step->row].after) must_wait |= edge->launch >= first_unfinished;
    if (!context->calls[step->row]) continue;
    if (must_wait || context->model->stitch == STITCH_OFF) {
      if (has_work) barrier(context->model->device, buffer, VK_STAGE_COMPUTE, VK_STAGE_COMPUTE);
      first_unfinished = step->row, must_wait = false;
    }
    dispatch(context, buffer, step->row, context->calls[step->row]);
    has_work = true;
  }
  return BUILDSYS_OK;
}

static bool is_small_port(const struct buffer_state* state) {
  return state->binding.bound && state->binding.memory == BUILDSYS_HOST && state->bytes && state->bytes <= SMALL_PORT;
}

// Kernels work on the caller's device memory where they can.
static uint64_t* place_ports(buildsys_context* context, const struct ports* ports, uint64_t* key) {
  for (size_t i = 0; i < ports->count; i++) {
    struct buffer_state* state = &context->buffers[ports->buffers[i]];
    const struct binding* caller = &state->binding;
    bool direct = caller->bound && caller->memory == BUILDSYS_DEVICE && (uintptr_t)caller->data % ALIGNMENT == 0 &&
                  context->in_last_segment && !context->segment && vulkan_holder(context->model->device, caller->data, state->bytes);
    if (direct) state->address = caller->data;
    *key++ = (uintptr_t)state->address;
    *key++ = is_small_port(state);
  }
  return key;
}

// Where a port's small tensor waits in mapped memory. The outputs come after the inputs.
static size_t small_port_offset(const buildsys_model* model, const struct ports* ports, size_t position) {
  return (position + (ports == &model->outputs ? model->inputs.count : 0)) * SMALL_PORT;
}

// The last barrier of a command buffer covers these copies, and the caller puts one between them and the kernels.
static void record_small_ports(buildsys_context* context, void* buffer, const struct ports* ports) {
  struct vulkan_device* device = context->model->device;
  void* mapped = ((struct vulkan_queue*)context->queue)->small_ports.buffer;
  for (size_t i = 0; i < ports->count; i++) {
    const struct buffer_state* state = &context->buffers[ports->buffers[i]];
    if (!is_small_port(state)) continue;
    const struct vulkan_memory* own = vulkan_holder(device, state->address, state->bytes);
    uint64_t there = (uintptr_t)state->address - own->address, here = small_port_offset(context->model, ports, i);
    if (ports == &context->model->inputs)
      device->api.vkCmdCopyBuffer(buffer, mapped, own->buffer, 1, &(struct vk_copy){here, there, state->bytes});
    else device->api.vkCmdCopyBuffer(buffer, own->buffer, mapped, 1, &(struct vk_copy){there, here, state->bytes});
  }
}

static buildsys_status copy_ports(buildsys_context* context, const struct ports* ports) {
  char* mapped = ((struct vulkan_queue*)context->queue)->small_ports.mapped;
  for (size_t i = 0; i < ports->count; i++) {
    const struct buffer_state* state = &context->buffers[ports->buffers[i]];
    char* here = mapped + small_port_offset(context->model, ports, i);
    if (!is_small_port(state)) TRY(stage_port(context, ports, i));
    else if (ports == &context->model->inputs) memcpy(here, state->binding.data, state->bytes);
    else memcpy(state->binding.data, here, state->bytes);
  }
  return BUILDSYS_OK;
}

static buildsys_status record(buildsys_context* context, void* buffer, const struct call_record* call) {
  const buildsys_model* model = context->model;
  const struct vulkan_device* device = model->device;
  struct vulkan_queue* queue = context->queue;
  memset(queue->has_arguments, 0, (size_t)model->program.launches.count);
  if (queue->arguments.bytes) {
    const struct vk_copy table = {queue->slot * queue->arguments.bytes, 0, queue->arguments.bytes};
    device->api.vkCmdCopyBuffer(buffer, queue->recorded_arguments.buffer, queue->arguments.buffer, 1, &table);
  }
  if (!call) record_small_ports(context, buffer, &model->inputs);
  barrier(device, buffer, VK_STAGE_TRANSFER, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER);
  if (is_traced(context)) TRY(vulkan_begin_trace(context, &queue->trace, buffer));
  if (call) {
    dispatch(context, buffer, launch_of(context, call), call);
    return BUILDSYS_OK;
  }
  TRY(dispatch_all(context, buffer));
  barrier(device, buffer, VK_STAGE_COMPUTE, VK_STAGE_TRANSFER);
  record_small_ports(context, buffer, &model->outputs);
  return BUILDSYS_OK;
}

static buildsys_status find_recording(buildsys_context* context, const struct call_record* call, void** buffer) {
  const buildsys_model* model = context->model;
  struct vulkan_queue* queue = context->queue;
  uint64_t *key = queue->keys + CACHED_SHAPES * queue->key_words, *next = key;
  *next++ = context->workspace_generation;
  *next++ = (uintptr_t)call;
  *next++ = (uint64_t)context->segment;
  next = place_ports(context, &model->outputs, place_ports(context, &model->inputs, next));
  memcpy(next, context->dimensions, (size_t)model->program.dimensions.count * sizeof *next);
  size_t key_bytes = queue->key_words * sizeof *key, slot = 0, oldest = 0;
  for (; slot < CACHED_SHAPES; slot++) {
    if (queue->last_used[slot] && !is_traced(context) && !memcmp(queue->keys + slot * queue->key_words, key, key_bytes)) break;
    if (queue->last_used[slot] < queue->last_used[oldest]) oldest = slot;
  }
  if (slot == CACHED_SHAPES) {
    if (queue->last_used[oldest] && queue->runs - queue->last_used[oldest] < queue->in_flight) TRY(vulkan_wait(context));
    queue->last_used[queue->slot = slot = oldest] = 0;
    TRY(vulkan_begin(model->device, queue->buffers[slot]));
    buildsys_status status = record(context, queue->buffers[slot], call);
    TRY(vulkan_end(model->device, queue->buffers[slot]));
    TRY(status);
    memcpy(queue->keys + slot * queue->key_words, key, key_bytes);
  }
  queue->last_used[slot] = ++queue->runs;
  *buffer = queue->buffers[slot];
  return BUILDSYS_OK;
}

static bool copies_any(const buildsys_context* context, const struct ports* ports) {
  for (size_t i = 0; i < ports->count; i++)
    if (is_staged(&context->buffers[ports->buffers[i]])) return true;
  return false;
}

// Runs queue up behind each other, unless the host has to copy between them.
buildsys_status vulkan_submit(buildsys_context* context, const struct call_record* call) {
  const buildsys_model* model = context->model;
  struct vulkan_queue* queue = context->queue;
  void* buffer;
  if (context->stream) return fail(BUILDSYS_INVALID_ARGUMENT, "the Vulkan target cannot run on a caller's stream");
  if (queue->copies_outputs) TRY(vulkan_wait(context));
  TRY(find_recording(context, call, &buffer));
  if (!call && copies_any(context, &model->inputs)) {
    TRY(vulkan_wait(context));
    TRY(copy_ports(context, &model->inputs));
  }
  TRY(submit(model->device, buffer, queue->in_flight ? NULL : queue->commands.fence));
  queue->in_flight++;
  queue->copies_outputs = !call && copies_any(context, &model->outputs);
  if (!is_traced(context)) return BUILDSYS_OK;
  TRY(finish_runs(model->device, queue));
  return vulkan_read_trace(context, &queue->trace);
}

buildsys_status vulkan_wait(buildsys_context* context) {
  struct vulkan_queue* queue = context->queue;
  bool copies = queue->copies_outputs;
  queue->copies_outputs = false;
  TRY(finish_runs(context->model->device, queue));
  return copies ? copy_ports(context, &context->model->outputs) : BUILDSYS_OK;
}

static buildsys_status create_argument_table(const buildsys_model* model, struct vulkan_queue* queue) {
  const struct tables* program = &model->program;
  size_t bytes = 0;
  ALLOCATE(queue->argument_offsets, program->launches.count);
  ALLOCATE(queue->has_arguments, program->launches.count);
  FOR_ROWS(launch, program->launches) {
    size_t longest = 0;
    FOR_SPAN(call, program->calls, launch->calls) longest = words_of(call) > longest ? words_of(call) : longest;
    queue->argument_offsets[launch - program->launches.rows] = bytes;
    if (longest > PUSHED_WORDS) bytes += longest * sizeof(uint64_t);
  }
  if (!bytes) return BUILDSYS_OK;
  TRY(vulkan_create_memory(model->device, bytes, false, &queue->arguments));
  return vulkan_create_memory(model->device, CACHED_SHAPES * bytes, true, &queue->recorded_arguments);
}

buildsys_status vulkan_create(buildsys_context* context) {
  const buildsys_model* model = context->model;
  struct vulkan_queue* queue;
  ALLOCATE(queue, 1);
  context->queue = queue;
  size_t ports = model->inputs.count + model->outputs.count;
  queue->key_words = 3 + 2 * ports + (size_t)model->program.dimensions.count;
  ALLOCATE(queue->keys, (CACHED_SHAPES + 1) * queue->key_words);
  TRY(create_argument_table(model, queue));
  TRY(vulkan_create_memory(model->device, (ports + 1) * SMALL_PORT, true, &queue->small_ports));
  TRY(vulkan_create_memory(model->device, ALIGNMENT, true, &queue->status));
  context->status = queue->status.mapped;
  context->device_status = (void*)(uintptr_t)queue->status.address;
  *context->status = 0;
  return vulkan_create_commands(model->device, &queue->commands, CACHED_SHAPES, queue->buffers);
}

void vulkan_destroy(buildsys_context* context) {
  struct vulkan_device* device = context->model->device;
  struct vulkan_queue* queue = context->queue;
  finish_runs(device, queue);
  vulkan_destroy_commands(device, &queue->commands);
  vulkan_destroy_trace(device, &queue->trace);
  vulkan_destroy_memory(device, &queue->status);
  vulkan_destroy_memory(device, &queue->small_ports);
  vulkan_destroy_memory(device, &queue->arguments);
  vulkan_destroy_memory(device, &queue->recorded_arguments);
  free(queue->argument_offsets);
  free(queue->has_arguments);
  free(queue->keys);
  free(queue);
}
