// Records one command buffer for each shape, and replays it.
#include <stdlib.h>
#include <string.h>

#include "vulkan_device.h"

#define CACHED_SHAPES 16

struct vulkan_queue {
  struct vulkan_commands commands;
  void* buffers[CACHED_SHAPES];
  uint64_t last_used[CACHED_SHAPES], runs;
  uint64_t* keys;  // all that each recording depends on; then the same for the run at hand
  size_t key_words;
  struct vulkan_memory status, long_arguments;
  bool running, copies_outputs;
};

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

static void barrier(const struct vulkan_device* device, void* buffer, uint32_t earlier, uint32_t later) {
  const struct vk_barrier* memory =
      VK_NEW(vk_barrier, .earlier_access = VK_ACCESS_WRITE, .later_access = VK_ACCESS_READ | VK_ACCESS_WRITE);
  device->api.vkCmdPipelineBarrier(buffer, earlier, later, 0, 1, memory, 0, NULL, 0, NULL);
}

// Each command buffer comes after all earlier ones, and shows the host what it wrote.
buildsys_status vulkan_begin(const struct vulkan_device* device, void* buffer) {
  TRY(VULKAN(device, vkBeginCommandBuffer, buffer, VK_NEW(vk_begin_info, .flags = 0)));
  barrier(device, buffer, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER);
  return BUILDSYS_OK;
}

buildsys_status vulkan_end(const struct vulkan_device* device, void* buffer) {
  barrier(device, buffer, VK_STAGE_COMPUTE | VK_STAGE_TRANSFER, VK_STAGE_HOST);
  return VULKAN(device, vkEndCommandBuffer, buffer);
}

buildsys_status vulkan_start(struct vulkan_device* device, const struct vulkan_commands* commands, void* buffer) {
  pthread_mutex_lock(&device->queue_lock);
  buildsys_status status = VULKAN(device, vkQueueSubmit, device->queue, 1,
                                  VK_NEW(vk_submit_info, .command_count = 1, .commands = &buffer), commands->fence);
  pthread_mutex_unlock(&device->queue_lock);
  return status;
}

buildsys_status vulkan_finish(const struct vulkan_device* device, const struct vulkan_commands* commands) {
  TRY(VULKAN(device, vkWaitForFences, device->handle, 1, &commands->fence, true, UINT64_MAX));
  return VULKAN(device, vkResetFences, device->handle, 1, &commands->fence);
}

static void dispatch(buildsys_context* context, void* buffer, const struct call_record* call) {
  const struct vulkan_device* device = context->model->device;
  const struct vulkan_memory* table = &((struct vulkan_queue*)context->queue)->long_arguments;
  const uint64_t* words = fill_arguments(context, call);
  size_t count = words_of(call);
  if (count > PUSHED_WORDS) {  // Too many to push: the kernel is given their address instead.
    barrier(device, buffer, VK_STAGE_COMPUTE, VK_STAGE_TRANSFER);
    device->api.vkCmdUpdateBuffer(buffer, table->buffer, 0, count * sizeof *words, words);
    barrier(device, buffer, VK_STAGE_TRANSFER, VK_STAGE_COMPUTE);
    words = &table->address, count = 1;
  }
  uint64_t groups = (uint64_t)context->values[call->blocks];
  device->api.vkCmdBindPipeline(buffer, VK_BIND_COMPUTE, device->pipelines[call->kernel]);
  device->api.vkCmdPushConstants(buffer, device->layout, VK_SHADER_COMPUTE, 0, (uint32_t)(count * sizeof *words), words);
  device->api.vkCmdDispatch(buffer, (uint32_t)(groups < GROUPS_IN_A_ROW ? groups : GROUPS_IN_A_ROW),
                            (uint32_t)((groups + GROUPS_IN_A_ROW - 1) / GROUPS_IN_A_ROW), (uint32_t)members_of(call));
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
    dispatch(context, buffer, context->calls[step->row]);
    has_work = true;
  }
  return BUILDSYS_OK;
}

// Kernels work on the caller's device memory where they can.
static uint64_t* place_ports(buildsys_context* context, const struct ports* ports, uint64_t* key) {
  for (size_t i = 0; i < ports->count; i++) {
    struct buffer_state* state = &context->buffers[ports->buffers[i]];
    const struct binding* caller = &state->binding;
    bool direct = caller->bound && caller->memory == BUILDSYS_DEVICE && (uintptr_t)caller->data % ALIGNMENT == 0 &&
                  context->in_last_segment && !context->segment && vulkan_holds(context->model->device, caller->data, state->bytes);
    if (direct) state->address = caller->data;
    *key++ = (uintptr_t)state->address;
  }
  return key;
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
    if (queue->last_used[slot] && !memcmp(queue->keys + slot * queue->key_words, key, key_bytes)) break;
    if (queue->last_used[slot] < queue->last_used[oldest]) oldest = slot;
  }
  if (slot == CACHED_SHAPES) {
    queue->last_used[slot = oldest] = 0;
    TRY(vulkan_begin(model->device, queue->buffers[slot]));
    if (call) dispatch(context, queue->buffers[slot], call);
    buildsys_status status = call ? BUILDSYS_OK : dispatch_all(context, queue->buffers[slot]);
    TRY(vulkan_end(model->device, queue->buffers[slot]));
    TRY(status);
    memcpy(queue->keys + slot * queue->key_words, key, key_bytes);
  }
  queue->last_used[slot] = ++queue->runs;
  *buffer = queue->buffers[slot];
  return BUILDSYS_OK;
}

buildsys_status vulkan_submit(buildsys_context* context, const struct call_record* call) {
  struct vulkan_queue* queue = context->queue;
  void* buffer;
  if (context->stream) return fail(BUILDSYS_INVALID_ARGUMENT, "the Vulkan target cannot run on a caller's stream");
  TRY(vulkan_wait(context));
  TRY(find_recording(context, call, &buffer));
  if (!call) TRY(stage_ports(context, &context->model->inputs));
  TRY(vulkan_start(context->model->device, &queue->commands, buffer));
  queue->running = true;
  queue->copies_outputs = !call;
  return BUILDSYS_OK;
}

buildsys_status vulkan_wait(buildsys_context* context) {
  struct vulkan_queue* queue = context->queue;
  if (!queue->running) return BUILDSYS_OK;
  queue->running = false;
  TRY(vulkan_finish(context->model->device, &queue->commands));
  return queue->copies_outputs ? stage_ports(context, &context->model->outputs) : BUILDSYS_OK;
}

buildsys_status vulkan_create(buildsys_context* context) {
  const buildsys_model* model = context->model;
  struct vulkan_queue* queue;
  ALLOCATE(queue, 1);
  context->queue = queue;
  queue->key_words = 3 + model->inputs.count + model->outputs.count + (size_t)model->program.dimensions.count;
  ALLOCATE(queue->keys, (CACHED_SHAPES + 1) * queue->key_words);
  size_t longest = 0;
  FOR_ROWS(call, model->program.calls) longest = words_of(call) > longest ? words_of(call) : longest;
  if (longest > PUSHED_WORDS)
    TRY(vulkan_create_memory(model->device, longest * sizeof(uint64_t), false, &queue->long_arguments));
  TRY(vulkan_create_memory(model->device, ALIGNMENT, true, &queue->status));
  context->status = queue->status.mapped;
  context->device_status = (void*)(uintptr_t)queue->status.address;
  *context->status = 0;
  return vulkan_create_commands(model->device, &queue->commands, CACHED_SHAPES, queue->buffers);
}

void vulkan_destroy(buildsys_context* context) {
  const struct vulkan_device* device = context->model->device;
  struct vulkan_queue* queue = context->queue;
  if (queue->running) vulkan_finish(device, &queue->commands);
  vulkan_destroy_commands(device, &queue->commands);
  vulkan_destroy_memory(device, &queue->status);
  vulkan_destroy_memory(device, &queue->long_arguments);
  free(queue->keys);
  free(queue);
}
