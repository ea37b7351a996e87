// What the parts of the Vulkan driver share. A device pointer is a buffer's device address, so kernels bind nothing
// and no tensor is limited to what one binding may hold.
#pragma once

#include <pthread.h>

#include "device.h"
#include "vulkan_api.h"

#define VULKAN(device, function, ...) vulkan_check((device)->api.function(__VA_ARGS__), #function)
// These agree with templates/vulkan/shell.slang.j2.
#define PUSHED_WORDS 16
#define GROUPS_IN_A_ROW 32768

struct vulkan_memory {
  void *buffer, *memory, *mapped;
  uint64_t address, bytes;
  struct vulkan_memory* next;
};

struct vulkan_commands {
  void *pool, *fence;
};

// Of the command buffer that was recorded last.
struct vulkan_trace {
  void* pool;
  size_t capacity, count;  // in launches
  uint64_t *ticks, first_tick;
  buildsys_task* tasks;
};

// The specialisation constants of templates/vulkan/matrices.slang.j2, in the order of their ids.
struct matrix_constants {
  uint32_t subgroup, m, n, k;
};

struct vulkan_device {
  void* library;
  struct vulkan_api api;
  void *instance, *physical, *handle, *queue;
  uint32_t family, timestamp_bits;  // of the queue; 0 bits if it has no timestamps

  struct vk_properties properties;
  struct vk_subgroup_properties subgroups;
  struct vk_subgroup_sizes subgroup_sizes;
  struct vk_allocation_limits allocation_limits;
  struct vk_float_controls float_controls;
  struct vk_memory_types memory_types;
  struct vk_features features;
  struct vk_features_1_1 features_1_1;
  struct vk_features_1_2 features_1_2;
  struct vk_features_1_3 features_1_3;
  struct vk_matrix_features matrix_features;  // false unless it also has a shape that our kernels can use
  struct matrix_constants matrix;
  bool has_budget;

  void *layout, **pipelines;

  pthread_mutex_t queue_lock;
  pthread_mutex_t memory_lock;  // over all that follows
  struct vulkan_memory *allocations, staging;
  struct vulkan_commands copier;
  void* copy_commands;
};

buildsys_status vulkan_check(int result, const char* function);

// vulkan_memory.c
buildsys_status vulkan_create_memory(const struct vulkan_device* device, uint64_t bytes, bool mapped,
                                     struct vulkan_memory* memory);
void vulkan_destroy_memory(const struct vulkan_device* device, struct vulkan_memory* memory);
buildsys_status vulkan_allocate(const buildsys_model* model, size_t bytes, void** data);
void vulkan_deallocate(const buildsys_model* model, void* data);
buildsys_status vulkan_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                            buildsys_memory from_memory, size_t bytes);
// The allocation that holds all of these bytes, or NULL.
const struct vulkan_memory* vulkan_holder(struct vulkan_device* device, const void* data, size_t bytes);
size_t vulkan_largest_allocation(const buildsys_model* model);
buildsys_status vulkan_free_memory(const buildsys_model* model, size_t* bytes);

// vulkan_pipelines.c
buildsys_status vulkan_create_pipelines(const buildsys_model* model, struct vulkan_device* device);

// vulkan_trace.c
buildsys_status vulkan_begin_trace(const buildsys_context* context, struct vulkan_trace* trace, void* buffer);
void vulkan_trace_launch(const struct vulkan_device* device, struct vulkan_trace* trace, void* buffer, int64_t launch);
// Adds the launches to the context's records, once the command buffer has finished.
buildsys_status vulkan_read_trace(buildsys_context* context, struct vulkan_trace* trace);
void vulkan_destroy_trace(const struct vulkan_device* device, struct vulkan_trace* trace);

// vulkan_queue.c
buildsys_status vulkan_create_commands(const struct vulkan_device* device, struct vulkan_commands* commands,
                                       uint32_t count, void** buffers);
void vulkan_destroy_commands(const struct vulkan_device* device, const struct vulkan_commands* commands);
buildsys_status vulkan_begin(const struct vulkan_device* device, void* buffer);
buildsys_status vulkan_end(const struct vulkan_device* device, void* buffer);
// Submits the buffer, if any, and waits for it and for all before it.
buildsys_status vulkan_execute(struct vulkan_device* device, const struct vulkan_commands* commands, void* buffer);
buildsys_status vulkan_create(buildsys_context* context);
void vulkan_destroy(buildsys_context* context);
buildsys_status vulkan_submit(buildsys_context* context, const struct call_record* call);
buildsys_status vulkan_wait(buildsys_context* context);
