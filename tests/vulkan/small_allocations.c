// Stands before the Vulkan loader, and makes the device allow only LIMIT bytes in one allocation.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "vulkan_api.h"

void vkGetPhysicalDeviceProperties2(void* physical, struct vk_properties* properties) {
  ((typeof(&vkGetPhysicalDeviceProperties2))dlsym(RTLD_NEXT, __func__))(physical, properties);
  for (struct vk_allocation_limits* each = properties->next; each; each = each->next)
    if (each->type == vk_allocation_limits_type) each->largest_allocation = LIMIT;
}
