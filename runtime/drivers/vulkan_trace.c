// For profilers: a timestamp at the start of a command buffer, and one after each launch in it.
#include <stdlib.h>

#include "vulkan_device.h"

void vulkan_destroy_trace(const struct vulkan_device* device, struct vulkan_trace* trace) {
  device->api.vkDestroyQueryPool(device->handle, trace->pool, NULL);
  free(trace->ticks);
  free(trace->tasks);
  *trace = (struct vulkan_trace){0};
}

buildsys_status vulkan_begin_trace(const buildsys_context* context, struct vulkan_trace* trace, void* buffer) {
  const struct vulkan_device* device = context->model->device;
  size_t capacity = context->trace.capacity < UINT32_MAX ? context->trace.capacity : UINT32_MAX - 1;
  uint32_t queries = (uint32_t)capacity + 1;
  if (trace->capacity != capacity) {
    vulkan_destroy_trace(device, trace);
    ALLOCATE(trace->ticks, queries);
    ALLOCATE(trace->tasks, capacity);
    const struct vk_query_pool_info* info = VK_NEW(vk_query_pool_info, .kind = VK_QUERY_TIMESTAMP, .count = queries);
    TRY(VULKAN(device, vkCreateQueryPool, device->handle, info, NULL, &trace->pool));
    trace->capacity = capacity;
  }
  trace->count = 0;
  device->api.vkCmdResetQueryPool(buffer, trace->pool, 0, queries);
  device->api.vkCmdWriteTimestamp(buffer, VK_STAGE_COMPUTE, trace->pool, 0);
  return BUILDSYS_OK;
}

void vulkan_trace_launch(const struct vulkan_device* device, struct vulkan_trace* trace, void* buffer, int64_t launch) {
  if (++trace->count > trace->capacity) return;
  trace->tasks[trace->count - 1].launch = launch;
  device->api.vkCmdWriteTimestamp(buffer, VK_STAGE_COMPUTE, trace->pool, (uint32_t)trace->count);
}

buildsys_status vulkan_read_trace(buildsys_context* context, struct vulkan_trace* trace) {
  const struct vulkan_device* device = context->model->device;
  size_t first = context->trace.claimed, count = trace->count;
  context->trace.claimed += count;
  if (!count || context->trace.claimed > trace->capacity) return BUILDSYS_OK;
  TRY(VULKAN(device, vkGetQueryPoolResults, device->handle, trace->pool, 0, (uint32_t)count + 1,
             (count + 1) * sizeof *trace->ticks, trace->ticks, sizeof *trace->ticks, VK_QUERY_64_BITS_AND_WAIT));
  // The counter may have as few as 36 bits, and wraps. Counting from the run's start also keeps the product exact.
  if (!first) trace->first_tick = trace->ticks[0];
  uint64_t mask = UINT64_MAX >> (64 - device->timestamp_bits);
  int64_t before = 0;
  for (size_t i = 0; i <= count; i++) {
    int64_t now = 1 + (int64_t)((double)((trace->ticks[i] - trace->first_tick) & mask) * device->properties.tick_nanoseconds);
    if (i) trace->tasks[i - 1].start = before, trace->tasks[i - 1].end = now;
    before = now;
  }
  return vulkan_copy(context->model, context->trace.tasks + first, BUILDSYS_DEVICE, trace->tasks, BUILDSYS_HOST,
                     count * sizeof *trace->tasks);
}
