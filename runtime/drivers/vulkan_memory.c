// Device memory, and copies to and from it through a staging buffer.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "vulkan_device.h"

#define STAGING_BYTES ((size_t)16 << 20)

static bool find_memory_type(const struct vulkan_device* device, uint32_t allowed, uint32_t flags, uint32_t* type) {
  for (*type = 0; *type < device->memory_types.count; ++*type)
    if (allowed >> *type & 1 && (device->memory_types.types[*type].flags & flags) == flags) return true;
  return false;
}

buildsys_status vulkan_create_memory(const struct vulkan_device* device, uint64_t bytes, bool mapped,
                                     struct vulkan_memory* memory) {
  if (bytes > device->allocation_limits.largest_allocation)
    return fail(BUILDSYS_OUT_OF_MEMORY, "%" PRIu64 " bytes are needed at once, and maxMemoryAllocationSize is %" PRIu64,
                bytes, device->allocation_limits.largest_allocation);
  memory->bytes = bytes;
  TRY(VULKAN(device, vkCreateBuffer, device->handle, VK_NEW(vk_buffer_info, .bytes = bytes, .usage = VK_BUFFER_USAGES),
             NULL, &memory->buffer));
  struct vk_memory_needs needs;
  device->api.vkGetBufferMemoryRequirements(device->handle, memory->buffer, &needs);
  uint32_t type, required = mapped ? VK_MEMORY_MAPPABLE : 0, wanted = mapped ? VK_MEMORY_CACHED : VK_MEMORY_ON_DEVICE;
  if (!find_memory_type(device, needs.types, required | wanted, &type) &&
      !find_memory_type(device, needs.types, required, &type))
    return fail(BUILDSYS_DEVICE_ERROR, "the device has no memory for buffers");
  struct vk_memory_flags* flags = VK_NEW(vk_memory_flags, .flags = VK_ALLOCATE_WITH_ADDRESS);
  TRY(VULKAN(device, vkAllocateMemory, device->handle,
             VK_NEW(vk_memory_info, .next = flags, .bytes = needs.bytes, .memory_type = type), NULL, &memory->memory));
  TRY(VULKAN(device, vkBindBufferMemory, device->handle, memory->buffer, memory->memory, 0));
  memory->address = device->api.vkGetBufferDeviceAddress(device->handle, VK_NEW(vk_address_info, .buffer = memory->buffer));
  return mapped ? VULKAN(device, vkMapMemory, device->handle, memory->memory, 0, bytes, 0, &memory->mapped) : BUILDSYS_OK;
}

void vulkan_destroy_memory(const struct vulkan_device* device, struct vulkan_memory* memory) {
  device->api.vkDestroyBuffer(device->handle, memory->buffer, NULL);
  device->api.vkFreeMemory(device->handle, memory->memory, NULL);
  *memory = (struct vulkan_memory){0};
}

// The link to the allocation that holds all of these bytes, which is the list's last if none does.
static struct vulkan_memory** find(struct vulkan_device* device, const void* data, size_t bytes) {
  struct vulkan_memory** link = &device->allocations;
  while (*link && (bytes > (*link)->bytes || (uintptr_t)data - (*link)->address > (*link)->bytes - bytes))
    link = &(*link)->next;
  return link;
}

const struct vulkan_memory* vulkan_holder(struct vulkan_device* device, const void* data, size_t bytes) {
  pthread_mutex_lock(&device->memory_lock);
  const struct vulkan_memory* holder = *find(device, data, bytes);
  pthread_mutex_unlock(&device->memory_lock);
  return holder;
}

size_t vulkan_largest_allocation(const buildsys_model* model) {
  const struct vulkan_device* device = model->device;
  return (device->allocation_limits.largest_allocation / ALIGNMENT - 1) * ALIGNMENT;  // as `vulkan_allocate` rounds
}

// Without VK_EXT_memory_budget, only this model's own use of the heap is known.
buildsys_status vulkan_free_memory(const buildsys_model* model, size_t* bytes) {
  struct vulkan_device* device = model->device;
  uint32_t type;
  if (!find_memory_type(device, UINT32_MAX, VK_MEMORY_ON_DEVICE, &type)) type = 0;
  uint32_t heap = device->memory_types.types[type].heap;
  struct vk_memory_budget known = *VK_NEW(vk_memory_budget, .next = NULL);
  if (device->has_budget) {
    device->api.vkGetPhysicalDeviceMemoryProperties2(device->physical, VK_NEW(vk_memory_properties, .next = &known));
  } else {
    known.budget[heap] = device->memory_types.heaps[heap][0];
    pthread_mutex_lock(&device->memory_lock);
    for (const struct vulkan_memory* each = device->allocations; each; each = each->next) known.usage[heap] += each->bytes;
    pthread_mutex_unlock(&device->memory_lock);
  }
  *bytes = known.budget[heap] > known.usage[heap] ? known.budget[heap] - known.usage[heap] : 0;
  return BUILDSYS_OK;
}

buildsys_status vulkan_allocate(const buildsys_model* model, size_t bytes, void** data) {
  struct vulkan_device* device = model->device;
  struct vulkan_memory* memory;
  ALLOCATE(memory, 1);
  // Vulkan promises less alignment than we do, so there is room to round up.
  buildsys_status status = vulkan_create_memory(device, align_up(bytes) + ALIGNMENT, false, memory);
  if (status) {
    vulkan_destroy_memory(device, memory);
    free(memory);
    return status;
  }
  *data = (void*)align_up(memory->address);
  pthread_mutex_lock(&device->memory_lock);
  memory->next = device->allocations;
  device->allocations = memory;
  pthread_mutex_unlock(&device->memory_lock);
  return BUILDSYS_OK;
}

void vulkan_deallocate(const buildsys_model* model, void* data) {
  struct vulkan_device* device = model->device;
  pthread_mutex_lock(&device->memory_lock);
  struct vulkan_memory **link = find(device, data, 1), *memory = *link;
  if (memory) *link = memory->next;
  pthread_mutex_unlock(&device->memory_lock);
  if (memory) vulkan_destroy_memory(device, memory);
  free(memory);
}

static buildsys_status copy_on_device(struct vulkan_device* device, const struct vulkan_memory* to, uint64_t to_address,
                                      const struct vulkan_memory* from, uint64_t from_address, size_t bytes) {
  const struct vk_copy region = {from_address - from->address, to_address - to->address, bytes};
  TRY(vulkan_begin(device, device->copy_commands));
  device->api.vkCmdCopyBuffer(device->copy_commands, from->buffer, to->buffer, 1, &region);
  TRY(vulkan_end(device, device->copy_commands));
  return vulkan_execute(device, &device->copier, device->copy_commands);
}

static buildsys_status copy(struct vulkan_device* device, char* to, bool to_device, const char* from, bool from_device,
                            size_t bytes) {
  const struct vulkan_memory *target = *find(device, to, bytes), *source = *find(device, from, bytes);
  if ((to_device && !target) || (from_device && !source))
    return fail(BUILDSYS_INVALID_ARGUMENT, "Vulkan can use only device memory that this model has allocated");
  if (to_device && from_device) return copy_on_device(device, target, (uintptr_t)to, source, (uintptr_t)from, bytes);
  struct vulkan_memory* staging = &device->staging;
  if (!staging->mapped) {
    vulkan_destroy_memory(device, staging);  // what an earlier failure left
    TRY(vulkan_create_memory(device, STAGING_BYTES, true, staging));
  }
  for (size_t done = 0, piece; done < bytes; done += piece) {
    piece = bytes - done < STAGING_BYTES ? bytes - done : STAGING_BYTES;
    if (from_device) TRY(copy_on_device(device, staging, staging->address, source, (uintptr_t)from + done, piece));
    memmove(to_device ? staging->mapped : to + done, from_device ? staging->mapped : from + done, piece);
    if (to_device) TRY(copy_on_device(device, target, (uintptr_t)to + done, staging, staging->address, piece));
  }
  return BUILDSYS_OK;
}

buildsys_status vulkan_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                            buildsys_memory from_memory, size_t bytes) {
  struct vulkan_device* device = model->device;
  if (!bytes) return BUILDSYS_OK;
  pthread_mutex_lock(&device->memory_lock);
  buildsys_status status = copy(device, to, to_memory == BUILDSYS_DEVICE, from, from_memory == BUILDSYS_DEVICE, bytes);
  pthread_mutex_unlock(&device->memory_lock);
  return status;
}
