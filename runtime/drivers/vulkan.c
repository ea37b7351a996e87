// Opens a Vulkan device, with every feature that it has and a kernel might need.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vulkan_device.h"

#define MOST_LISTED 64
static const char* const matrix_extension = "VK_KHR_cooperative_matrix";

buildsys_status vulkan_check(int result, const char* function) {
  if (result >= 0) return BUILDSYS_OK;
  if (result == VK_OUT_OF_HOST_MEMORY || result == VK_OUT_OF_DEVICE_MEMORY)
    return fail(BUILDSYS_OUT_OF_MEMORY, "%s ran out of memory", function);
  return fail(BUILDSYS_DEVICE_ERROR, "%s failed with VkResult %d", function, result);
}

static buildsys_status find_device(struct vulkan_device* device, const char* library, int32_t number, char* text,
                                   size_t capacity) {
  device->library = dlopen(library ? library : "libvulkan.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!device->library) return fail(BUILDSYS_UNAVAILABLE, "no Vulkan loader was found (%s)", dlerror());
#define FIND_FUNCTION(result, name, ...) TRY(find_function(device->library, "the Vulkan loader", #name, &device->api.name));
  FOR_EACH_VULKAN_FUNCTION(FIND_FUNCTION)
  const struct vk_application* application = VK_NEW(vk_application, .engine = "buildsys", .api_version = VK_VERSION_1_3);
  if (VULKAN(device, vkCreateInstance, VK_NEW(vk_instance_info, .application = application), NULL, &device->instance))
    return fail(BUILDSYS_UNAVAILABLE, "no Vulkan driver was found (%s)", buildsys_error_message());
  void* physical[MOST_LISTED];
  uint32_t count = MOST_LISTED;
  if (VULKAN(device, vkEnumeratePhysicalDevices, device->instance, &count, physical)) count = 0;
  if ((uint32_t)number >= count) return fail(BUILDSYS_UNAVAILABLE, "there is no Vulkan device %d", number);
  device->physical = physical[number];
  device->properties = *VK_NEW(vk_properties, .next = NULL);
  device->api.vkGetPhysicalDeviceProperties2(device->physical, &device->properties);
  snprintf(text, capacity, "%.200s", device->properties.name);
  return BUILDSYS_OK;
}

static void release(struct vulkan_device* device) {
  if (device->instance) device->api.vkDestroyInstance(device->instance, NULL);
  if (device->library) dlclose(device->library);
}

static buildsys_status vulkan_describe(int32_t number, char* text, size_t capacity) {
  struct vulkan_device device = {0};
  buildsys_status status = find_device(&device, NULL, number, text, capacity);
  release(&device);
  return status;
}

static bool has_extension(const struct vulkan_device* device, const char* name) {
  uint32_t count = 0;
  device->api.vkEnumerateDeviceExtensionProperties(device->physical, NULL, &count, NULL);
  struct vk_extension* extensions = calloc(count + 1, sizeof *extensions);
  bool found = false;
  if (extensions) device->api.vkEnumerateDeviceExtensionProperties(device->physical, NULL, &count, extensions);
  for (uint32_t i = 0; extensions && i < count; i++) found |= !strcmp(extensions[i].name, name);
  free(extensions);
  return found;
}

// Each side is 8 or 16, and a thread has at most 8 of a fragment's accumulators: then every kernel's tiles divide evenly.
// The subgroup is the smallest that allows it. Returns 0 if there is none.
static uint32_t subgroup_for(const struct vulkan_device* device, const struct vk_matrix_shape* shape) {
  const struct vk_subgroup_sizes* sizes = &device->subgroup_sizes;
  const uint32_t sides[] = {shape->m, shape->n, shape->k};
  for (size_t i = 0; i < COUNT_OF(sides); i++)
    if (sides[i] != 8 && sides[i] != 16) return 0;
  uint32_t size = shape->m * shape->n / 8 > sizes->smallest ? shape->m * shape->n / 8 : sizes->smallest;
  bool is_known = sizes->smallest == sizes->largest || sizes->controlled_stages & VK_SHADER_COMPUTE;
  return is_known && size <= sizes->largest && size <= 64 ? size : 0;
}

// Takes the largest shape that multiplies float16 and sums in float32.
static bool choose_matrix_shape(struct vulkan_device* device) {
  if (!has_extension(device, matrix_extension)) return false;
  vk_get_matrix_shapes* get_shapes = (vk_get_matrix_shapes*)device->api.vkGetInstanceProcAddr(
      device->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  struct vk_matrix_shape shapes[4 * MOST_LISTED];
  uint32_t count = COUNT_OF(shapes);
  for (uint32_t i = 0; i < count; i++) shapes[i] = *VK_NEW(vk_matrix_shape, .next = NULL);
  if (!get_shapes || get_shapes(device->physical, &count, shapes) < 0) return false;
  struct matrix_constants* best = &device->matrix;
  for (const struct vk_matrix_shape* each = shapes; each < shapes + count; each++)
    if (each->scope == VK_SCOPE_SUBGROUP && each->a == VK_COMPONENT_FLOAT16 && each->b == VK_COMPONENT_FLOAT16 &&
        each->c == VK_COMPONENT_FLOAT32 && each->result == VK_COMPONENT_FLOAT32 && subgroup_for(device, each) &&
        each->m * each->n * each->k > best->m * best->n * best->k)
      *best = (struct matrix_constants){subgroup_for(device, each), each->m, each->n, each->k};
  return best->subgroup;
}

static void learn_abilities(struct vulkan_device* device) {
  device->float_controls = *VK_NEW(vk_float_controls, .next = NULL);
  device->allocation_limits = *VK_NEW(vk_allocation_limits, .next = &device->float_controls);
  device->subgroup_sizes = *VK_NEW(vk_subgroup_sizes, .next = &device->allocation_limits);
  device->subgroups = *VK_NEW(vk_subgroup_properties, .next = &device->subgroup_sizes);
  device->properties.next = &device->subgroups;
  device->api.vkGetPhysicalDeviceProperties2(device->physical, &device->properties);
  device->api.vkGetPhysicalDeviceMemoryProperties(device->physical, &device->memory_types);
  device->has_budget = has_extension(device, "VK_EXT_memory_budget");

  device->matrix_features = *VK_NEW(vk_matrix_features, .next = NULL);
  device->features_1_3 = *VK_NEW(vk_features_1_3, .next = choose_matrix_shape(device) ? &device->matrix_features : NULL);
  device->features_1_2 = *VK_NEW(vk_features_1_2, .next = &device->features_1_3);
  device->features_1_1 = *VK_NEW(vk_features_1_1, .next = &device->features_1_2);
  device->features = *VK_NEW(vk_features, .next = &device->features_1_1);
  device->api.vkGetPhysicalDeviceFeatures2(device->physical, &device->features);
  // Kernels check their own bounds.
  device->features.has[VK_ROBUST_BUFFER_ACCESS] = device->matrix_features.has[1] = false;
}

static buildsys_status create_device(struct vulkan_device* device) {
  struct vk_queue_family families[MOST_LISTED];
  uint32_t count = MOST_LISTED;
  device->api.vkGetPhysicalDeviceQueueFamilyProperties(device->physical, &count, families);
  // A family that does no graphics has the cheaper barriers.
  device->family = count;
  for (uint32_t family = count; family--;)
    if (families[family].flags & VK_QUEUE_COMPUTES && (device->family == count || !(families[family].flags & VK_QUEUE_DRAWS)))
      device->family = family;
  if (device->family == count) return fail(BUILDSYS_UNAVAILABLE, "%s has no compute queue", device->properties.name);
  device->timestamp_bits = families[device->family].timestamp_bits;
  const struct vk_queue_info* queue = VK_NEW(vk_queue_info, .family = device->family, .count = 1, .priorities = &(float){1});
  const struct vk_device_info* info =
      VK_NEW(vk_device_info, .next = &device->features, .queue_count = 1, .queues = queue,
             .extension_count = device->features_1_3.next != NULL, .extensions = &matrix_extension);
  TRY(VULKAN(device, vkCreateDevice, device->physical, info, NULL, &device->handle));
  device->api.vkGetDeviceQueue(device->handle, device->family, 0, &device->queue);
  return vulkan_create_commands(device, &device->copier, 1, &device->copy_commands);
}

static buildsys_status vulkan_open(buildsys_model* model, const buildsys_load_options* options) {
  struct vulkan_device* device;
  ALLOCATE(device, 1);
  model->device = device;
  pthread_mutex_init(&device->queue_lock, NULL);
  pthread_mutex_init(&device->memory_lock, NULL);
  TRY(find_device(device, options->driver_library, options->device, model->device_name, sizeof model->device_name));
  if (!options->target && device->properties.kind == VK_DEVICE_IS_CPU && model->index.targets.count > 1)
    return fail(BUILDSYS_UNAVAILABLE, "%s is software, so it is used only when asked for", model->device_name);
  if (device->properties.version < VK_VERSION_1_3)
    return fail(BUILDSYS_UNAVAILABLE, "it needs Vulkan 1.3, which %s lacks", model->device_name);
  learn_abilities(device);
  TRY(create_device(device));
  TRY(vulkan_create_pipelines(model, device));
  return upload_weights(model, &(void*){NULL});  // Closing frees every allocation.
}

static void vulkan_close(buildsys_model* model) {
  struct vulkan_device* device = model->device;
  if (device->handle) {
    for (int64_t i = 0; device->pipelines && i < model->program.kernels.count; i++)
      device->api.vkDestroyPipeline(device->handle, device->pipelines[i], NULL);
    device->api.vkDestroyPipelineLayout(device->handle, device->layout, NULL);
    while (device->allocations) vulkan_deallocate(model, (void*)(uintptr_t)device->allocations->address);
    vulkan_destroy_memory(device, &device->staging);
    vulkan_destroy_commands(device, &device->copier);
    device->api.vkDestroyDevice(device->handle, NULL);
  }
  release(device);
  pthread_mutex_destroy(&device->queue_lock);
  pthread_mutex_destroy(&device->memory_lock);
  free(device->pipelines);
  free(device);
}

const struct driver vulkan_driver = {
    .family = "vulkan",
    .describe = vulkan_describe,
    .open = vulkan_open,
    .close = vulkan_close,
    .allocate = vulkan_allocate,
    .deallocate = vulkan_deallocate,
    .largest_allocation = vulkan_largest_allocation,
    .free_memory = vulkan_free_memory,
    .copy = vulkan_copy,
    .create = vulkan_create,
    .destroy = vulkan_destroy,
    .submit = vulkan_submit,
    .wait = vulkan_wait,
};
