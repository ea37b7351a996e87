// The part of Vulkan 1.3 that the driver uses, so that building the runtime needs no SDK. Every handle is a pointer.
// A structure's first member is its type, whose value is given beside it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define VK_STRUCTURE(name, number, ...) \
  enum { name##_type = number }; \
  struct name { \
    uint32_t type; \
    void* next; \
    __VA_ARGS__ \
  }
// A pointer to a temporary structure of the right type.
#define VK_NEW(name, ...) (&(struct name){.type = name##_type, __VA_ARGS__})

enum {
  VK_VERSION_1_3 = 1 << 22 | 3 << 12,
  VK_OUT_OF_HOST_MEMORY = -1,
  VK_OUT_OF_DEVICE_MEMORY = -2,
  VK_DEVICE_IS_CPU = 4,
  VK_QUEUE_DRAWS = 1,
  VK_QUEUE_COMPUTES = 2,
  VK_MEMORY_ON_DEVICE = 1,
  VK_MEMORY_MAPPABLE = 2 | 4,  // and coherent
  VK_MEMORY_CACHED = 8,
  VK_ALLOCATE_WITH_ADDRESS = 2,
  VK_BUFFER_USAGES = 1 | 2 | 0x20 | 0x20000,  // copies both ways, storage, device address
  VK_POOL_RESETS_BUFFERS = 2,
  VK_SIMULTANEOUS_USE = 4,
  VK_TIMEOUT = 2,
  VK_BIND_COMPUTE = 1,
  VK_SHADER_COMPUTE = 0x20,
  VK_VARYING_AND_FULL_SUBGROUPS = 1 | 2,
  VK_FULL_SUBGROUPS = 2,
  VK_STAGE_COMPUTE = 0x800,
  VK_STAGE_TRANSFER = 0x1000,
  VK_STAGE_HOST = 0x4000,
  VK_ACCESS_SHADER_READ = 0x20,
  VK_ACCESS_SHADER_WRITE = 0x40,
  VK_ACCESS_READ = 0x8000,
  VK_ACCESS_WRITE = 0x10000,
  VK_SUBGROUP_SHUFFLE = 0x10,
  VK_COMPONENT_FLOAT16 = 0,
  VK_COMPONENT_FLOAT32 = 1,
  VK_SCOPE_SUBGROUP = 3,
  VK_QUERY_TIMESTAMP = 2,
  VK_QUERY_64_BITS_AND_WAIT = 1 | 2,
  VK_MOST_HEAPS = 16,
};

// Positions in the arrays of features below.
enum { VK_ROBUST_BUFFER_ACCESS = 0, VK_FLOAT64 = 39, VK_INT64 = 40, VK_INT16 = 41, VK_FEATURES_1_0 = 55 };
enum { VK_STORAGE_16_BIT = 0, VK_FEATURES_1_1 = 12 };
enum {
  VK_STORAGE_8_BIT = 2,
  VK_FLOAT16 = 7,
  VK_INT8 = 8,
  VK_SCALAR_LAYOUT = 31,
  VK_DEVICE_ADDRESS = 38,
  VK_MEMORY_MODEL = 41,
  VK_MEMORY_MODEL_DEVICE_SCOPE = 42,
  VK_FEATURES_1_2 = 47,
};
enum { VK_FEATURES_1_3 = 15 };

VK_STRUCTURE(vk_features, 1000059000, uint32_t has[VK_FEATURES_1_0];);
VK_STRUCTURE(vk_features_1_1, 49, uint32_t has[VK_FEATURES_1_1];);
VK_STRUCTURE(vk_features_1_2, 51, uint32_t has[VK_FEATURES_1_2];);
VK_STRUCTURE(vk_features_1_3, 53, uint32_t has[VK_FEATURES_1_3];);
VK_STRUCTURE(vk_matrix_features, 1000506000, uint32_t has[2];);

// Of the limits, only those for compute shaders and timestamps are named.
VK_STRUCTURE(vk_properties, 1000059001, uint32_t version, driver_version, vendor, device, kind; char name[256];
             uint8_t cache_uuid[16]; _Alignas(8) uint32_t earlier_limits[54];
             uint32_t shared_bytes, group_counts[3], group_threads, group_sizes[3]; uint64_t later_limits[22];
             float tick_nanoseconds; uint64_t last_limits[12];);
VK_STRUCTURE(vk_subgroup_properties, 1000094000, uint32_t size, stages, operations, quads_everywhere;);
VK_STRUCTURE(vk_subgroup_sizes, 1000225000, uint32_t smallest, largest, most_subgroups, controlled_stages;);
VK_STRUCTURE(vk_allocation_limits, 1000168000, uint32_t most_descriptors; uint64_t largest_allocation;);
// Each array is for floats of 16, 32 and 64 bits.
VK_STRUCTURE(vk_float_controls, 1000197000, uint32_t denormal_independence, rounding_independence, keeps_nan[3],
             keeps_denormals[3], flushes_denormals[3], rounds_to_even[3], rounds_to_zero[3];);
VK_STRUCTURE(vk_matrix_shape, 1000506001, uint32_t m, n, k, a, b, c, result, saturates, scope;);

VK_STRUCTURE(vk_application, 0, const char* name; uint32_t version; const char* engine;
             uint32_t engine_version, api_version;);
VK_STRUCTURE(vk_instance_info, 1, uint32_t flags; const struct vk_application* application; uint32_t layer_count;
             const char* const* layers; uint32_t extension_count; const char* const* extensions;);
VK_STRUCTURE(vk_queue_info, 2, uint32_t flags, family, count; const float* priorities;);
VK_STRUCTURE(vk_device_info, 3, uint32_t flags, queue_count; const struct vk_queue_info* queues; uint32_t layer_count;
             const char* const* layers; uint32_t extension_count; const char* const* extensions; const void* features;);
VK_STRUCTURE(vk_submit_info, 4, uint32_t wait_count; const void *waits, *wait_stages; uint32_t command_count;
             void* const* commands; uint32_t signal_count; const void* signals;);
VK_STRUCTURE(vk_memory_info, 5, uint64_t bytes; uint32_t memory_type;);
VK_STRUCTURE(vk_memory_flags, 1000060000, uint32_t flags, device_mask;);
VK_STRUCTURE(vk_fence_info, 8, uint32_t flags;);
VK_STRUCTURE(vk_query_pool_info, 11, uint32_t flags, kind, count, statistics;);
VK_STRUCTURE(vk_buffer_info, 12, uint32_t flags; uint64_t bytes; uint32_t usage, sharing, family_count;
             const uint32_t* families;);
VK_STRUCTURE(vk_address_info, 1000244001, void* buffer;);
VK_STRUCTURE(vk_shader_info, 16, uint32_t flags; size_t bytes; const void* code;);
VK_STRUCTURE(vk_cache_info, 17, uint32_t flags; size_t bytes; const void* data;);
VK_STRUCTURE(vk_stage_info, 18, uint32_t flags, stage; void* shader; const char* entry; const void* specialisation;);
VK_STRUCTURE(vk_required_subgroup_size, 1000225001, uint32_t size;);
VK_STRUCTURE(vk_pipeline_info, 29, uint32_t flags; struct vk_stage_info stage; void *layout, *base; int32_t base_index;);
VK_STRUCTURE(vk_layout_info, 30, uint32_t flags, set_count; const void* sets; uint32_t range_count;
             const uint32_t (*ranges)[3];);  // each range is stages, offset and bytes
VK_STRUCTURE(vk_pool_info, 39, uint32_t flags, family;);
VK_STRUCTURE(vk_commands_info, 40, void* pool; uint32_t level, count;);
VK_STRUCTURE(vk_begin_info, 42, uint32_t flags; const void* inheritance;);
VK_STRUCTURE(vk_barrier, 46, uint32_t earlier_access, later_access;);

struct vk_extension {
  char name[256];
  uint32_t version;
};

struct vk_queue_family {
  uint32_t flags, count, timestamp_bits, granularity[3];
};

struct vk_memory_types {
  uint32_t count;
  struct {
    uint32_t flags, heap;
  } types[32];
  uint32_t heap_count;
  uint64_t heaps[VK_MOST_HEAPS][2];  // each is bytes and flags
};
VK_STRUCTURE(vk_memory_properties, 1000059006, struct vk_memory_types all;);
VK_STRUCTURE(vk_memory_budget, 1000237000, uint64_t budget[VK_MOST_HEAPS], usage[VK_MOST_HEAPS];);

struct vk_specialisation {
  uint32_t count;
  const struct vk_constant {
    uint32_t id, offset;
    size_t bytes;
  }* constants;
  size_t bytes;
  const void* data;
};

struct vk_memory_needs {
  uint64_t bytes, alignment;
  uint32_t types;
};

struct vk_copy {
  uint64_t from, to, bytes;
};

// `host` is the allocator for host memory, which is always NULL.
#define VK_CREATE(X, name, info) X(int, name, void* device, const struct info*, const void* host, void** created)
#define VK_DESTROY(X, name) X(void, name, void* device, void* handle, const void* host)

#define FOR_EACH_VULKAN_FUNCTION(X) \
  X(int, vkCreateInstance, const struct vk_instance_info*, const void* host, void** instance) \
  X(void, vkDestroyInstance, void* instance, const void* host) \
  X(vk_function*, vkGetInstanceProcAddr, void* instance, const char* name) \
  X(int, vkEnumeratePhysicalDevices, void* instance, uint32_t* count, void** physical) \
  X(int, vkEnumerateDeviceExtensionProperties, void* physical, const char* layer, uint32_t* count, struct vk_extension*) \
  X(void, vkGetPhysicalDeviceProperties2, void* physical, struct vk_properties*) \
  X(void, vkGetPhysicalDeviceFeatures2, void* physical, struct vk_features*) \
  X(void, vkGetPhysicalDeviceMemoryProperties, void* physical, struct vk_memory_types*) \
  X(void, vkGetPhysicalDeviceMemoryProperties2, void* physical, struct vk_memory_properties*) \
  X(void, vkGetPhysicalDeviceQueueFamilyProperties, void* physical, uint32_t* count, struct vk_queue_family*) \
  VK_CREATE(X, vkCreateDevice, vk_device_info) \
  X(void, vkDestroyDevice, void* device, const void* host) \
  X(void, vkGetDeviceQueue, void* device, uint32_t family, uint32_t index, void** queue) \
  X(int, vkQueueSubmit, void* queue, uint32_t count, const struct vk_submit_info*, void* fence) \
  VK_CREATE(X, vkCreateBuffer, vk_buffer_info) VK_DESTROY(X, vkDestroyBuffer) \
  VK_CREATE(X, vkAllocateMemory, vk_memory_info) VK_DESTROY(X, vkFreeMemory) \
  X(void, vkGetBufferMemoryRequirements, void* device, void* buffer, struct vk_memory_needs*) \
  X(int, vkBindBufferMemory, void* device, void* buffer, void* memory, uint64_t offset) \
  X(int, vkMapMemory, void* device, void* memory, uint64_t offset, uint64_t bytes, uint32_t flags, void** data) \
  X(uint64_t, vkGetBufferDeviceAddress, void* device, const struct vk_address_info*) \
  VK_CREATE(X, vkCreateShaderModule, vk_shader_info) VK_DESTROY(X, vkDestroyShaderModule) \
  VK_CREATE(X, vkCreatePipelineLayout, vk_layout_info) VK_DESTROY(X, vkDestroyPipelineLayout) \
  VK_CREATE(X, vkCreatePipelineCache, vk_cache_info) VK_DESTROY(X, vkDestroyPipelineCache) \
  X(int, vkGetPipelineCacheData, void* device, void* cache, size_t* bytes, void* data) \
  X(int, vkCreateComputePipelines, void* device, void* cache, uint32_t count, const struct vk_pipeline_info*, \
    const void* host, void** pipelines) \
  VK_DESTROY(X, vkDestroyPipeline) \
  VK_CREATE(X, vkCreateFence, vk_fence_info) VK_DESTROY(X, vkDestroyFence) \
  X(int, vkResetFences, void* device, uint32_t count, void* const* fences) \
  X(int, vkWaitForFences, void* device, uint32_t count, void* const* fences, uint32_t all, uint64_t timeout) \
  VK_CREATE(X, vkCreateQueryPool, vk_query_pool_info) VK_DESTROY(X, vkDestroyQueryPool) \
  X(int, vkGetQueryPoolResults, void* device, void* pool, uint32_t first, uint32_t count, size_t bytes, void* data, \
    uint64_t stride, uint32_t flags) \
  VK_CREATE(X, vkCreateCommandPool, vk_pool_info) VK_DESTROY(X, vkDestroyCommandPool) \
  X(int, vkAllocateCommandBuffers, void* device, const struct vk_commands_info*, void** commands) \
  X(int, vkBeginCommandBuffer, void* commands, const struct vk_begin_info*) \
  X(int, vkEndCommandBuffer, void* commands) \
  X(void, vkCmdBindPipeline, void* commands, uint32_t point, void* pipeline) \
  X(void, vkCmdPushConstants, void* commands, void* layout, uint32_t stages, uint32_t offset, uint32_t bytes, const void*) \
  X(void, vkCmdDispatch, void* commands, uint32_t x, uint32_t y, uint32_t z) \
  X(void, vkCmdCopyBuffer, void* commands, void* from, void* to, uint32_t count, const struct vk_copy*) \
  X(void, vkCmdUpdateBuffer, void* commands, void* buffer, uint64_t offset, uint64_t bytes, const void* data) \
  X(void, vkCmdResetQueryPool, void* commands, void* pool, uint32_t first, uint32_t count) \
  X(void, vkCmdWriteTimestamp, void* commands, uint32_t stage, void* pool, uint32_t query) \
  X(void, vkCmdPipelineBarrier, void* commands, uint32_t earlier, uint32_t later, uint32_t flags, uint32_t count, \
    const struct vk_barrier*, uint32_t buffer_count, const void* buffers, uint32_t image_count, const void* images)

typedef void vk_function(void);
typedef int vk_get_matrix_shapes(void* physical, uint32_t* count, struct vk_matrix_shape* shapes);

struct vulkan_api {
#define DECLARE_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
  FOR_EACH_VULKAN_FUNCTION(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION
};
