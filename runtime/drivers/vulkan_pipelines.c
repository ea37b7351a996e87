// Makes a pipeline of each kernel, from the first of its modules whose needs the device meets.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vulkan_device.h"

#define LARGEST_SUBGROUP 128
#define LARGEST_CACHE ((size_t)256 << 20)

// Needs have the names of Vulkan's features, properties and limits.
static bool meets(const void* opaque, const char* need) {
  const struct vulkan_device* device = opaque;
  const struct {
    const char* name;
    uint32_t has;
  } features[] = {
      {"shaderFloat64", device->features.has[VK_FLOAT64]},
      {"shaderInt64", device->features.has[VK_INT64]},
      {"shaderInt16", device->features.has[VK_INT16]},
      {"storageBuffer16BitAccess", device->features_1_1.has[VK_STORAGE_16_BIT]},
      {"storageBuffer8BitAccess", device->features_1_2.has[VK_STORAGE_8_BIT]},
      {"shaderFloat16", device->features_1_2.has[VK_FLOAT16]},
      {"shaderInt8", device->features_1_2.has[VK_INT8]},
      {"scalarBlockLayout", device->features_1_2.has[VK_SCALAR_LAYOUT]},
      {"bufferDeviceAddress", device->features_1_2.has[VK_DEVICE_ADDRESS]},
      {"vulkanMemoryModel", device->features_1_2.has[VK_MEMORY_MODEL]},
      {"vulkanMemoryModelDeviceScope", device->features_1_2.has[VK_MEMORY_MODEL_DEVICE_SCOPE]},
      {"subgroupShuffle", device->subgroups.operations & VK_SUBGROUP_SHUFFLE},
      {"cooperativeMatrix", device->matrix_features.has[0]},
      {"shaderSignedZeroInfNanPreserveFloat16", device->float_controls.keeps_nan[0]},
      {"shaderSignedZeroInfNanPreserveFloat32", device->float_controls.keeps_nan[1]},
      {"shaderSignedZeroInfNanPreserveFloat64", device->float_controls.keeps_nan[2]},
      {"shaderRoundingModeRTEFloat16", device->float_controls.rounds_to_even[0]},
      {"shaderRoundingModeRTEFloat32", device->float_controls.rounds_to_even[1]},
      {"shaderRoundingModeRTEFloat64", device->float_controls.rounds_to_even[2]},
  };
  for (size_t i = 0; i < COUNT_OF(features); i++)
    if (!strcmp(features[i].name, need)) return features[i].has;
  unsigned number;
  if (sscanf(need, "maxComputeSharedMemorySize>=%9u", &number) == 1) return device->properties.shared_bytes >= number;
  if (sscanf(need, "maxComputeWorkGroupInvocations>=%9u", &number) == 1)
    return device->properties.group_threads >= number && device->properties.group_sizes[0] >= number;
  // Only the cooperative modules of release 0.1.0 ask this. Their matrices are 16 x 16 x 16.
  return !strcmp(need, "requiredSubgroupSize=32") &&
         !memcmp(&device->matrix, &(struct matrix_constants){32, 16, 16, 16}, sizeof device->matrix);
}

static buildsys_status create_pipeline(const buildsys_model* model, struct vulkan_device* device, void* cache, int64_t row) {
  const struct tables* program = &model->program;
  int64_t module;
  struct bytes code;
  TRY(choose_module(model, &program->kernels.rows[row], meets, &module));
  TRY(tables_read_file(program, program->modules.rows[module].file, model->archive, &code));
  if (!code.count || code.count % 4 || (uintptr_t)code.data % 4)
    return fail(BUILDSYS_INVALID_BUNDLE, "damaged: a module is not whole words of SPIR-V");
  struct vk_stage_info stage = *VK_NEW(vk_stage_info, .stage = VK_SHADER_COMPUTE, .entry = "main");
  // Kernels number their threads by subgroup, whenever every subgroup can be full.
  FOR_ROWS(call, program->calls)
    if (call->kernel == row && call->threads % LARGEST_SUBGROUP == 0) stage.flags = VK_VARYING_AND_FULL_SUBGROUPS;
  struct vk_required_subgroup_size required = *VK_NEW(vk_required_subgroup_size, .size = device->matrix.subgroup);
  struct vk_constant constants[sizeof device->matrix / sizeof(uint32_t)];
  for (uint32_t id = 0; id < COUNT_OF(constants); id++) constants[id] = (struct vk_constant){id, 4 * id, 4};
  const struct vk_specialisation specialisation = {COUNT_OF(constants), constants, sizeof device->matrix, &device->matrix};
  FOR_SPAN(need, program->needs, program->modules.rows[module].needs) {
    if (strcmp(text_at(program, need->name), "cooperativeMatrix")) continue;
    stage.flags = VK_FULL_SUBGROUPS, stage.specialisation = &specialisation;
    if (device->subgroup_sizes.controlled_stages & VK_SHADER_COMPUTE) stage.next = &required;
  }
  TRY(VULKAN(device, vkCreateShaderModule, device->handle, VK_NEW(vk_shader_info, .bytes = code.count, .code = code.data),
             NULL, &stage.shader));
  buildsys_status status = VULKAN(device, vkCreateComputePipelines, device->handle, cache, 1,
                                  VK_NEW(vk_pipeline_info, .stage = stage, .layout = device->layout), NULL,
                                  &device->pipelines[row]);
  device->api.vkDestroyShaderModule(device->handle, stage.shader, NULL);
  return status;
}

// A file for each driver and set of modules, in the folder that BUILDSYS_PIPELINE_CACHE names.
static bool name_cache(const buildsys_model* model, const struct vulkan_device* device, char path[PATH_MAX]) {
  const char* folder = secure_getenv("BUILDSYS_PIPELINE_CACHE");
  uint32_t modules = 0;
  FOR_ROWS(module, model->program.modules)
    modules = modules * 31 + crc32_of((const uint8_t*)&model->program.files.rows[module->file].checksum, sizeof(int64_t));
  uint32_t driver = crc32_of(device->properties.cache_uuid, sizeof device->properties.cache_uuid);
  return folder && *folder && snprintf(path, PATH_MAX, "%s/%08x-%08x.pipelines", folder, driver, modules) < PATH_MAX;
}

// The file ends with a checksum, since drivers trust what they are given. Returns NULL if there is no sound one.
static uint8_t* read_cache(const char* path, size_t* bytes) {
  FILE* file = fopen(path, "rbe");
  if (!file) return NULL;
  size_t size = fseek(file, 0, SEEK_END) ? 0 : (size_t)ftell(file);
  uint32_t checksum;
  uint8_t* data = size > sizeof checksum && size <= LARGEST_CACHE ? malloc(size) : NULL;
  rewind(file);
  size -= sizeof checksum;
  bool sound = data && fread(data, size, 1, file) && fread(&checksum, sizeof checksum, 1, file) &&
               checksum == crc32_of(data, size);
  fclose(file);
  if (!sound) free(data);
  *bytes = sound ? size : 0;
  return sound ? data : NULL;
}

// A cache that cannot be written costs only time, so failures are not reported.
static void write_cache(const struct vulkan_device* device, void* cache, const char* path) {
  size_t bytes = 0;
  device->api.vkGetPipelineCacheData(device->handle, cache, &bytes, NULL);
  uint8_t* data = malloc(bytes + 1);
  char temporary[PATH_MAX + 8];
  snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
  int descriptor = data && !device->api.vkGetPipelineCacheData(device->handle, cache, &bytes, data) ? mkstemp(temporary) : -1;
  if (descriptor >= 0) {
    uint32_t checksum = crc32_of(data, bytes);
    bool whole = write(descriptor, data, bytes) == (ssize_t)bytes && write(descriptor, &checksum, 4) == 4;
    if (close(descriptor) || !whole || rename(temporary, path)) unlink(temporary);
  }
  free(data);
}

buildsys_status vulkan_create_pipelines(const buildsys_model* model, struct vulkan_device* device) {
  ALLOCATE(device->pipelines, model->program.kernels.count);
  const uint32_t range[3] = {VK_SHADER_COMPUTE, 0, PUSHED_WORDS * sizeof(uint64_t)};
  TRY(VULKAN(device, vkCreatePipelineLayout, device->handle, VK_NEW(vk_layout_info, .range_count = 1, .ranges = &range),
             NULL, &device->layout));
  char path[PATH_MAX];
  size_t bytes = 0;
  bool is_kept = name_cache(model, device, path);
  uint8_t* data = is_kept ? read_cache(path, &bytes) : NULL;
  void* cache = NULL;
  buildsys_status status =
      VULKAN(device, vkCreatePipelineCache, device->handle, VK_NEW(vk_cache_info, .bytes = bytes, .data = data), NULL, &cache);
  free(data);
  for (int64_t row = 0; !status && row < model->program.kernels.count; row++)
    status = create_pipeline(model, device, cache, row);
  if (!status && is_kept && !bytes) write_cache(device, cache, path);
  device->api.vkDestroyPipelineCache(device->handle, cache, NULL);
  return status;
}
