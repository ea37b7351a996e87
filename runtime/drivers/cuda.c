// Opens an NVIDIA GPU through the driver API, and puts a model's cubins and weights on it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_device.h"
#include "device.h"

buildsys_status cuda_check(const struct cuda_device* device, int result, const char* function) {
  if (!result) return BUILDSYS_OK;
  const char* text = NULL;
  device->api.cuGetErrorString(result, &text);
  return fail(result == CUDA_OUT_OF_MEMORY ? BUILDSYS_OUT_OF_MEMORY : BUILDSYS_DEVICE_ERROR, "%s failed: %s (%d)",
              function, text ? text : "unknown error", result);
}

buildsys_status cuda_enter(const struct cuda_device* device) {
  return CUDA(device, cuCtxPushCurrent_v2, device->context);
}

buildsys_status cuda_leave(const struct cuda_device* device, buildsys_status status) {
  void* context;
  device->api.cuCtxPopCurrent_v2(&context);
  return status;
}

static buildsys_status find_device(struct cuda_device* device, const char* library, int32_t ordinal, char* text,
                                   size_t capacity) {
  // The driver starts threads of its own, so it must never be unloaded.
  device->library = dlopen(library ? library : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!device->library) return fail(BUILDSYS_UNAVAILABLE, "no NVIDIA driver was found (%s)", dlerror());
#define FIND_FUNCTION(name, ...) TRY(find_function(device->library, "the NVIDIA driver", #name, &device->api.name));
  FOR_EACH_CUDA_FUNCTION(FIND_FUNCTION)
  if (CUDA(device, cuInit, 0)) return BUILDSYS_UNAVAILABLE;
  int count = 0;
  TRY(CUDA(device, cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count) return fail(BUILDSYS_UNAVAILABLE, "there is no CUDA device %d", ordinal);
  TRY(CUDA(device, cuDeviceGet, &device->handle, ordinal));
  char name[200] = "";
  TRY(CUDA(device, cuDeviceGetName, name, sizeof name - 1, device->handle));
  TRY(CUDA(device, cuDeviceGetAttribute, &device->major, CUDA_DEVICE_CAPABILITY_MAJOR, device->handle));
  TRY(CUDA(device, cuDeviceGetAttribute, &device->minor, CUDA_DEVICE_CAPABILITY_MINOR, device->handle));
  snprintf(text, capacity, "%s, sm_%d%d", name, device->major, device->minor);
  return BUILDSYS_OK;
}

static buildsys_status cuda_describe(int32_t ordinal, char* text, size_t capacity) {
  struct cuda_device device = {0};
  buildsys_status status = find_device(&device, NULL, ordinal, text, capacity);
  if (device.library) dlclose(device.library);
  return status;
}

// A cubin runs on later chips of its major version; one with the suffix "a" only on its own. Jetson's sm_87 runs no other's.
static bool meets(const void* opaque, const char* need) {
  const struct cuda_device* device = opaque;
  int number;
  char suffix = '\0';
  if (sscanf(need, "sm_%4d%c", &number, &suffix) < 1 || number / 10 != device->major) return false;
  return suffix == 'a' || (device->major == 8 && device->minor == 7) ? number % 10 == device->minor : number % 10 <= device->minor;
}

// CUDA 13 writes cubins in version 8 of the ELF ABI, which an older driver does not know. For Blackwell, 12.8 did too.
static buildsys_status check_driver(const struct cuda_device* device, struct bytes cubin) {
  enum { ABI_VERSION_AT = 8 };
  int version, needed = device->major < 10 ? 13000 : 12080;
  TRY(CUDA(device, cuDriverGetVersion, &version));
  if (version >= needed || cubin.count <= ABI_VERSION_AT || cubin.data[ABI_VERSION_AT] < 8) return BUILDSYS_OK;
  return fail(BUILDSYS_UNAVAILABLE, "its kernels need NVIDIA's driver 580 or later, and this one is for CUDA %d.%d",
              version / 1000, version % 1000 / 10);
}

static buildsys_status load_kernel(const buildsys_model* model, struct cuda_device* device, int64_t row) {
  const struct tables* program = &model->program;
  const struct kernel_record* kernel = &program->kernels.rows[row];
  int64_t module, shared_bytes = 0;
  TRY(choose_module(model, kernel, meets, &module));
  if (!device->modules[module]) {
    struct bytes cubin;
    int64_t file = program->modules.rows[module].file;
    if (device->other_modules) TRY(archive_read(device->other_modules, text_at(program, program->files.rows[file].name), &cubin));
    else TRY(tables_read_file(program, file, model->archive, &cubin));
    TRY(check_driver(device, cubin));
    TRY(CUDA(device, cuModuleLoadData, &device->modules[module], cubin.data));
  }
  TRY(CUDA(device, cuModuleGetFunction, &device->kernels[row], device->modules[module],
           text_at(program, kernel->name)));
  FOR_ROWS(call, program->calls)
    if (call->kernel == row && shared_bytes < call->shared_bytes) shared_bytes = call->shared_bytes;
  return CUDA(device, cuFuncSetAttribute, device->kernels[row], CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
              (int)shared_bytes);
}

static buildsys_status load_program(buildsys_model* model, struct cuda_device* device) {
  const struct tables* program = &model->program;
  ALLOCATE(device->modules, program->modules.count);
  ALLOCATE(device->kernels, program->kernels.count);
  for (int64_t row = 0; row < program->kernels.count; row++) TRY(load_kernel(model, device, row));
  TRY(CUDA(device, cuStreamCreate, &device->copy_stream, CUDA_STREAM_NON_BLOCKING));
  return upload_weights(model, &device->weights);
}

static buildsys_status check_tensor_maps(const struct tables* program) {
  bool valid = true;
  FOR_ROWS(call, program->calls) valid &= call->tensor_maps.count <= MOST_TENSOR_MAPS;
  FOR_ROWS(map, program->tensor_maps) valid &= 1 <= map->axes.count && map->axes.count <= MOST_MAP_AXES;
  return valid ? BUILDSYS_OK : fail(BUILDSYS_INVALID_BUNDLE, "damaged: a kernel's tensor maps are too large");
}

static buildsys_status cuda_open(buildsys_model* model, const buildsys_load_options* options) {
  TRY(check_tensor_maps(&model->program));
  struct cuda_device* device;
  ALLOCATE(device, 1);
  model->device = device;
  TRY(find_device(device, options->driver_library, options->device, model->device_name, sizeof model->device_name));
  if (options->module_folder) TRY(archive_open(options->module_folder, NULL, &device->other_modules));
  TRY(CUDA(device, cuDevicePrimaryCtxRetain, &device->context, device->handle));
  TRY(cuda_enter(device));
  return cuda_leave(device, load_program(model, device));
}

static void cuda_close(buildsys_model* model) {
  struct cuda_device* device = model->device;
  if (device->context && !cuda_enter(device)) {
    for (int64_t i = 0; device->modules && i < model->program.modules.count; i++)
      if (device->modules[i]) device->api.cuModuleUnload(device->modules[i]);
    if (device->copy_stream) device->api.cuStreamDestroy_v2(device->copy_stream);
    if (device->weights) device->api.cuMemFree_v2(device->weights);
    cuda_leave(device, BUILDSYS_OK);
  }
  if (device->context) device->api.cuDevicePrimaryCtxRelease_v2(device->handle);
  if (device->library) dlclose(device->library);
  archive_close(device->other_modules);
  free(device->modules);
  free(device->kernels);
  free(device);
}

static buildsys_status cuda_allocate(const buildsys_model* model, size_t bytes, void** data) {
  const struct cuda_device* device = model->device;
  TRY(cuda_enter(device));
  return cuda_leave(device, CUDA(device, cuMemAlloc_v2, data, bytes));
}

static void cuda_deallocate(const buildsys_model* model, void* data) {
  const struct cuda_device* device = model->device;
  if (cuda_enter(device)) return;
  device->api.cuMemFree_v2(data);
  cuda_leave(device, BUILDSYS_OK);
}

static buildsys_status cuda_free_memory(const buildsys_model* model, size_t* bytes) {
  const struct cuda_device* device = model->device;
  TRY(cuda_enter(device));
  return cuda_leave(device, CUDA(device, cuMemGetInfo_v2, bytes, &(size_t){0}));
}

static buildsys_status cuda_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                                 buildsys_memory from_memory, size_t bytes) {
  (void)to_memory, (void)from_memory;  // Addresses are unified, so the driver can tell.
  const struct cuda_device* device = model->device;
  TRY(cuda_enter(device));
  buildsys_status status = CUDA(device, cuMemcpyAsync, to, from, bytes, device->copy_stream);
  return cuda_leave(device, status ? status : CUDA(device, cuStreamSynchronize, device->copy_stream));
}

static buildsys_status cuda_import(const buildsys_model* model, void* host, size_t bytes, void** data) {
  const struct cuda_device* device = model->device;
  TRY(cuda_enter(device));
  // Memory that is refused leaves the device unharmed.
  if (CUDA(device, cuMemHostRegister_v2, host, bytes, CUDA_HOST_REGISTER_MAPPED))
    return cuda_leave(device, BUILDSYS_INVALID_ARGUMENT);
  buildsys_status status = CUDA(device, cuMemHostGetDevicePointer_v2, data, host, 0);
  if (status) device->api.cuMemHostUnregister(host);
  return cuda_leave(device, status);
}

static void cuda_unimport(const buildsys_model* model, void* host) {
  const struct cuda_device* device = model->device;
  if (cuda_enter(device)) return;
  device->api.cuMemHostUnregister(host);
  cuda_leave(device, BUILDSYS_OK);
}

const struct driver cuda_driver = {
    .family = "cuda",
    .shares_addresses = true,
    .describe = cuda_describe,
    .open = cuda_open,
    .close = cuda_close,
    .allocate = cuda_allocate,
    .deallocate = cuda_deallocate,
    .free_memory = cuda_free_memory,
    .copy = cuda_copy,
    .import = cuda_import,
    .unimport = cuda_unimport,
    .create = cuda_create,
    .destroy = cuda_destroy,
    .submit = cuda_submit,
    .wait = cuda_wait,
    .wait_for_stream = cuda_wait_for_stream,
    .mark = cuda_mark,
    .wait_for_mark = cuda_wait_for_mark,
};
