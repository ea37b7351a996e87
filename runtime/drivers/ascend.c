// Runs kernels on an Ascend NPU through ACL, in order on one stream.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

#define FOR_EACH_ACL_FUNCTION(X) \
  X(int, aclInit, const char* configuration) \
  X(int, aclrtSetDevice, int32_t device) \
  X(int, aclrtResetDevice, int32_t device) \
  X(const char*, aclrtGetSocName, void) \
  X(const char*, aclGetRecentErrMsg, void) \
  X(int, aclrtCreateStream, void** stream) \
  X(int, aclrtSynchronizeStream, void* stream) \
  X(int, aclrtDestroyStream, void* stream) \
  X(int, aclrtMalloc, void** memory, size_t bytes, int policy) \
  X(int, aclrtFree, void* memory) \
  X(int, aclrtMemcpy, void* to, size_t capacity, const void* from, size_t bytes, int kind) \
  X(int, aclrtBinaryLoadFromData, const void* data, size_t bytes, const void* options, void** binary) \
  X(int, aclrtBinaryGetFunction, void* binary, const char* name, void** function) \
  X(int, aclrtBinaryUnLoad, void* binary) \
  X(int, aclrtLaunchKernelWithHostArgs, void* function, uint32_t blocks, void* stream, void* configuration, \
    void* arguments, size_t bytes, void* placeholders, size_t count)

enum { ACL_ALREADY_INITIALISED = 100002, ACL_OUT_OF_MEMORY = 207001, ACL_HUGE_PAGES_FIRST = 0 };
enum { ACL_TO_DEVICE = 1, ACL_TO_HOST = 2 };  // Their sum is a copy on the device, and 0 one on the host.
enum { ACL_OPTION_MAGIC = 2, ACL_MAGIC_VECTOR_CORE = 0x41415246, ACL_MAGIC_CUBE_CORE = 0x41494343 };

struct acl_load_option { uint32_t type, value[4]; };
struct acl_load_options { struct acl_load_option* options; size_t count; };

struct ascend_device {
#define DECLARE_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
  FOR_EACH_ACL_FUNCTION(DECLARE_FUNCTION)
  void* library;
  int32_t number;
  bool is_set;
  const char* architecture;
  void **binaries, **kernels;  // by kernel
  void* weights;
};

struct ascend_queue {
  void* stream;
  int32_t status;
  bool running, copies_outputs;
};

#define ACL(device, function, ...) check(device, (device)->function(__VA_ARGS__), #function)

static buildsys_status check(const struct ascend_device* device, int result, const char* function) {
  if (!result) return BUILDSYS_OK;
  const char* text = device->aclGetRecentErrMsg();
  return fail(result == ACL_OUT_OF_MEMORY ? BUILDSYS_OUT_OF_MEMORY : BUILDSYS_DEVICE_ERROR, "%s failed: %s (%d)",
              function, text ? text : "unknown error", result);
}

// ACL keeps a current device for each thread, and counts how often it was set; so each call is bracketed.
static buildsys_status enter(const struct ascend_device* device) { return ACL(device, aclrtSetDevice, device->number); }

static buildsys_status leave(const struct ascend_device* device, buildsys_status status) {
  device->aclrtResetDevice(device->number);
  return status;
}

static buildsys_status find_device(struct ascend_device* device, const char* library, char* text, size_t capacity) {
  device->library = dlopen(library ? library : "libascendcl.so", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!device->library) return fail(BUILDSYS_UNAVAILABLE, "CANN was not found (%s)", dlerror());
#define FIND_FUNCTION(result, name, ...) TRY(find_function(device->library, "CANN", #name, &device->name));
  FOR_EACH_ACL_FUNCTION(FIND_FUNCTION)
  int result = device->aclInit(NULL);
  if (result != ACL_ALREADY_INITIALISED && check(device, result, "aclInit")) return BUILDSYS_UNAVAILABLE;
  if (enter(device)) return BUILDSYS_UNAVAILABLE;
  device->is_set = true;
  const char* chip = device->aclrtGetSocName();
  snprintf(text, capacity, "%s", chip ? chip : "an unknown chip");
  bool is_c220 = strstr(text, "910B") || strstr(text, "910_93");
  device->architecture = is_c220 ? "dav-c220" : strstr(text, "950") ? "dav-c310" : "";
  return BUILDSYS_OK;
}

static void release(struct ascend_device* device) {
  if (device->is_set) leave(device, BUILDSYS_OK);
  if (device->library) dlclose(device->library);
}

static buildsys_status ascend_describe(int32_t number, char* text, size_t capacity) {
  struct ascend_device device = {.number = number};
  buildsys_status status = find_device(&device, NULL, text, capacity);
  release(&device);
  return status;
}

static bool meets(const void* device, const char* need) {
  return !strcmp(((const struct ascend_device*)device)->architecture, need);
}

static buildsys_status load_kernels(const buildsys_model* model, struct ascend_device* device) {
  const struct tables* program = &model->program;
  ALLOCATE(device->binaries, program->kernels.count);
  ALLOCATE(device->kernels, program->kernels.count);
  for (int64_t row = 0; row < program->kernels.count; row++) {
    const struct kernel_record* kernel = &program->kernels.rows[row];
    struct bytes code = {0};
    int64_t module;
    if (!dlsym(device->library, "buildsys_holds_kernels")) {
      TRY(choose_module(model, kernel, meets, &module));
      TRY(tables_read_file(program, program->modules.rows[module].file, model->archive, &code));
    }
    // A kernel's name starts with its template's, which says which kind of core it was compiled for.
    const char* name = text_at(program, kernel->name);
    struct acl_load_option magic = {ACL_OPTION_MAGIC, {strncmp(name, "cube_", 5) ? ACL_MAGIC_VECTOR_CORE : ACL_MAGIC_CUBE_CORE}};
    struct acl_load_options options = {&magic, 1};
    TRY(ACL(device, aclrtBinaryLoadFromData, code.data, code.count, &options, &device->binaries[row]));
    TRY(ACL(device, aclrtBinaryGetFunction, device->binaries[row], name, &device->kernels[row]));
  }
  return BUILDSYS_OK;
}

static bool holds_kernels(const char* path) {
  void* library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE) : NULL;
  bool holds = library && dlsym(library, "buildsys_holds_kernels");
  if (library) dlclose(library);
  return holds;
}

static buildsys_status ascend_open(buildsys_model* model, const buildsys_load_options* options) {
  if (model->program.kernels.count && !model->program.modules.count && !holds_kernels(options->driver_library))
    return fail(BUILDSYS_UNAVAILABLE,
                "the bundle has only its kernels' sources, since CANN was not found when it was built; build the recipe "
                "again where CANN is installed and ASCEND_HOME_PATH is set, or run it with --emulate");
  struct ascend_device* device;
  ALLOCATE(device, 1);
  model->device = device;
  device->number = options->device;
  TRY(find_device(device, options->driver_library, model->device_name, sizeof model->device_name));
  TRY(load_kernels(model, device));
  return upload_weights(model, &device->weights);
}

static void ascend_close(buildsys_model* model) {
  struct ascend_device* device = model->device;
  if (device->is_set && !enter(device)) {
    for (int64_t i = 0; device->binaries && i < model->program.kernels.count; i++)
      if (device->binaries[i]) device->aclrtBinaryUnLoad(device->binaries[i]);
    if (device->weights) device->aclrtFree(device->weights);
    leave(device, BUILDSYS_OK);
  }
  release(device);
  free(device->binaries);
  free(device->kernels);
  free(device);
}

static buildsys_status ascend_allocate(const buildsys_model* model, size_t bytes, void** data) {
  const struct ascend_device* device = model->device;
  TRY(enter(device));
  return leave(device, ACL(device, aclrtMalloc, data, bytes, ACL_HUGE_PAGES_FIRST));
}

static void ascend_deallocate(const buildsys_model* model, void* data) {
  const struct ascend_device* device = model->device;
  if (!enter(device)) leave(device, ACL(device, aclrtFree, data));
}

static buildsys_status ascend_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                                   buildsys_memory from_memory, size_t bytes) {
  const struct ascend_device* device = model->device;
  int kind = (to_memory == BUILDSYS_DEVICE ? ACL_TO_DEVICE : 0) + (from_memory == BUILDSYS_DEVICE ? ACL_TO_HOST : 0);
  TRY(enter(device));
  return leave(device, ACL(device, aclrtMemcpy, to, bytes, from, bytes, kind));
}

static buildsys_status clear_status(buildsys_context* context) {
  return ascend_copy(context->model, context->device_status, BUILDSYS_DEVICE, &(int32_t){0}, BUILDSYS_HOST, sizeof(int32_t));
}

static buildsys_status ascend_create(buildsys_context* context) {
  const struct ascend_device* device = context->model->device;
  struct ascend_queue* queue;
  ALLOCATE(queue, 1);
  context->queue = queue;
  context->status = &queue->status;
  TRY(ascend_allocate(context->model, ALIGNMENT, &context->device_status));
  TRY(clear_status(context));
  TRY(enter(device));
  return leave(device, ACL(device, aclrtCreateStream, &queue->stream));
}

static void ascend_destroy(buildsys_context* context) {
  const struct ascend_device* device = context->model->device;
  struct ascend_queue* queue = context->queue;
  if (queue->stream && !enter(device)) leave(device, ACL(device, aclrtDestroyStream, queue->stream));
  if (context->device_status) ascend_deallocate(context->model, context->device_status);
  free(queue);
}

static void* stream_of(const buildsys_context* context) {
  return context->stream ? context->stream : ((const struct ascend_queue*)context->queue)->stream;
}

static buildsys_status launch(buildsys_context* context, const struct call_record* call) {
  const struct ascend_device* device = context->model->device;
  void (*model_pipes)(void* tasks, size_t capacity, size_t* claimed, int64_t launch);
  struct trace* trace = &context->trace;
  if (trace->tasks && !find_function(device->library, "CANN", "buildsys_model_pipes", &model_pipes))
    model_pipes(trace->tasks, trace->capacity, &trace->claimed, launch_of(context, call));
  uint32_t blocks = (uint32_t)(context->values[call->blocks] * members_of(call));
  return ACL(device, aclrtLaunchKernelWithHostArgs, device->kernels[call->kernel], blocks, stream_of(context), NULL,
             fill_arguments(context, call), words_of(call) * sizeof(uint64_t), NULL, 0);
}

static buildsys_status synchronise(const buildsys_context* context) {
  const struct ascend_device* device = context->model->device;
  TRY(enter(device));
  return leave(device, ACL(device, aclrtSynchronizeStream, stream_of(context)));
}

static buildsys_status ascend_wait(buildsys_context* context) {
  struct ascend_queue* queue = context->queue;
  if (!queue->running) return BUILDSYS_OK;
  queue->running = false;
  TRY(synchronise(context));
  int32_t status;
  TRY(ascend_copy(context->model, &status, BUILDSYS_HOST, context->device_status, BUILDSYS_DEVICE, sizeof status));
  if (!status) return queue->copies_outputs ? stage_ports(context, &context->model->outputs) : BUILDSYS_OK;
  queue->status = status;
  return clear_status(context);
}

static buildsys_status ascend_submit(buildsys_context* context, const struct call_record* call) {
  const struct ascend_device* device = context->model->device;
  struct ascend_queue* queue = context->queue;
  // The copies are not on the stream, so what is on it must finish first.
  TRY(queue->running ? ascend_wait(context) : context->stream ? synchronise(context) : BUILDSYS_OK);
  if (!call) TRY(stage_ports(context, &context->model->inputs));
  queue->running = true;
  queue->copies_outputs = false;
  TRY(enter(device));
  TRY(leave(device, call ? launch(context, call) : run_steps(context, launch)));
  queue->copies_outputs = !call;
  return BUILDSYS_OK;
}

const struct driver ascend_driver = {
    .family = "ascend",
    .shares_addresses = true,
    .describe = ascend_describe,
    .open = ascend_open,
    .close = ascend_close,
    .allocate = ascend_allocate,
    .deallocate = ascend_deallocate,
    .copy = ascend_copy,
    .create = ascend_create,
    .destroy = ascend_destroy,
    .submit = ascend_submit,
    .wait = ascend_wait,
};
