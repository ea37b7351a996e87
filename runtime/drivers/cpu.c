// Runs kernels from shared objects on a pool of threads.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu_levels.h"
#include "cpu_limits.h"
#include "cpu_pool.h"
#include "runtime.h"

#ifdef __x86_64__
#define ARCHITECTURE "x86-64"
#define TARGET "cpu"
#else
#define ARCHITECTURE "aarch64"
#define TARGET "cpu:aarch64"
#endif

#define HUGE_PAGE ((size_t)2 << 20)

struct cpu_device {
  unsigned levels;
  int threads;
  size_t scratch_bytes;
  void** modules;
  cpu_kernel** kernels;
};

struct cpu_queue {
  struct pool* pool;
  int32_t status;
};

static bool meets(const void* device, const char* need) {
  int level = cpu_level_named(need);
  return level >= 0 && (((const struct cpu_device*)device)->levels >> level & 1);
}

static buildsys_status name_device(int32_t device, unsigned levels, int threads, char* text, size_t capacity) {
  if (device) return fail(BUILDSYS_UNAVAILABLE, "there is no CPU device %d, only 0", device);
  snprintf(text, capacity, ARCHITECTURE " %s, %d thread%s", cpu_best_level(levels), threads, threads == 1 ? "" : "s");
  return BUILDSYS_OK;
}

static buildsys_status cpu_describe(int32_t device, char* text, size_t capacity) {
  return name_device(device, cpu_host_levels(), usable_threads(), text, capacity);
}

static buildsys_status open_descriptor(int descriptor, struct bytes code, void** library) {
  if (!write_whole(descriptor, code)) return fail(BUILDSYS_SYSTEM_ERROR, "cannot copy the kernels: %m");
  // The dynamic linker hands back any library it has under the same path, and descriptors are reused. So the path also
  // spells the file's inode number, in components that lead nowhere.
  struct stat status;
  if (fstat(descriptor, &status)) return fail(BUILDSYS_SYSTEM_ERROR, "cannot copy the kernels: %m");
  char path[MESSAGE_BYTES] = "/proc/self/fd";
  for (ino_t bits = status.st_ino; bits; bits >>= 1) strcat(path, bits & 1 ? "/." : "//");
  append(path, "/", "%d", descriptor);
  *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return *library ? BUILDSYS_OK : fail(BUILDSYS_SYSTEM_ERROR, "cannot load the kernels: %s", dlerror());
}

static buildsys_status load_module(const buildsys_model* model, int64_t module, void** library) {
  struct bytes code;
  TRY(tables_read_file(&model->program, model->program.modules.rows[module].file, model->archive, &code));
  int descriptor = memfd_create("buildsys-kernels", MFD_CLOEXEC);
  if (descriptor < 0) return fail(BUILDSYS_SYSTEM_ERROR, "cannot make a file in memory for the kernels: %m");
  buildsys_status status = open_descriptor(descriptor, code, library);
  close(descriptor);
  return status;
}

static buildsys_status load_kernels(const buildsys_model* model, struct cpu_device* device) {
  const struct tables* program = &model->program;
  ALLOCATE(device->modules, program->modules.count);
  ALLOCATE(device->kernels, program->kernels.count);
  FOR_ROWS(kernel, program->kernels) {
    int64_t module;
    TRY(choose_module(model, kernel, meets, &module));
    if (!device->modules[module]) TRY(load_module(model, module, &device->modules[module]));
    void* symbol = dlsym(device->modules[module], text_at(program, kernel->name));
    if (!symbol)
      return fail(BUILDSYS_INVALID_BUNDLE, "damaged: the kernel %s is missing", text_at(program, kernel->name));
    memcpy(&device->kernels[kernel - program->kernels.rows], &symbol, sizeof symbol);
  }
  return BUILDSYS_OK;
}

static buildsys_status cpu_open(buildsys_model* model, const buildsys_load_options* options) {
  const struct tables* program = &model->program;
  if (strcmp(model->target, TARGET)) return fail(BUILDSYS_UNAVAILABLE, "this machine is " ARCHITECTURE);
  struct cpu_device* device;
  ALLOCATE(device, 1);
  model->device = device;
  device->threads = options->threads ? options->threads : usable_threads();
  device->levels = cpu_host_levels();
  if (options->cpu_level) {
    int cap = cpu_level_named(options->cpu_level);
    if (cap < 0)
      return fail(BUILDSYS_INVALID_ARGUMENT, "cpu_level is '%s', but must be " CPU_LEVEL_NAMES,
                  options->cpu_level);
    device->levels &= (2u << cap) - 1;
  }
  unsigned held = 1u << LEVEL_BASELINE;  // The device's name tells which code runs.
  FOR_ROWS(need, program->needs) {
    int level = cpu_level_named(text_at(program, need->name));
    if (level >= 0) held |= 1u << level;
  }
  device->levels &= held;
  if (meets(device, "amx") && !cpu_may_use_tiles()) device->levels &= ~(1u << LEVEL_AMX);
  TRY(name_device(options->device, device->levels, device->threads, model->device_name, sizeof model->device_name));
  FOR_ROWS(call, program->calls)
    if (device->scratch_bytes < (size_t)call->shared_bytes) device->scratch_bytes = (size_t)call->shared_bytes;
  TRY(read_weights(model, program, device->threads, model->weights));
  return load_kernels(model, device);
}

static void cpu_close(buildsys_model* model) {
  struct cpu_device* device = model->device;
  for (int64_t i = 0; device->modules && i < model->program.modules.count; i++)
    if (device->modules[i]) dlclose(device->modules[i]);
  free(device->modules);
  free(device->kernels);
  free(device);
}

static buildsys_status cpu_allocate(const buildsys_model* model, size_t bytes, void** data) {
  (void)model;
  if (posix_memalign(data, bytes < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE, bytes))
    return fail(BUILDSYS_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  if (bytes >= HUGE_PAGE) madvise(*data, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  return BUILDSYS_OK;
}

static void cpu_deallocate(const buildsys_model* model, void* data) {
  (void)model;
  free(data);
}

static buildsys_status cpu_free_memory(const buildsys_model* model, size_t* bytes) {
  (void)model;
  return usable_memory(bytes);
}

static buildsys_status cpu_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                                buildsys_memory from_memory, size_t bytes) {
  (void)model, (void)to_memory, (void)from_memory;
  memmove(to, from, bytes);
  return BUILDSYS_OK;
}

static buildsys_status cpu_create(buildsys_context* context) {
  const struct cpu_device* device = context->model->device;
  struct cpu_queue* queue;
  ALLOCATE(queue, 1);
  context->queue = queue;
  context->status = &queue->status;
  return pool_create(device->threads, device->scratch_bytes, &queue->pool);
}

static void cpu_destroy(buildsys_context* context) {
  struct cpu_queue* queue = context->queue;
  pool_free(queue->pool);
  free(queue);
}

struct timed_call {
  cpu_kernel* kernel;
  const void* arguments;
  const struct pool* pool;
  buildsys_task* tasks;
  int64_t launch;
};

static void run_timed(const void* argument, int64_t task, void* scratch) {
  const struct timed_call* call = argument;
  int64_t start = pool_nanoseconds();
  call->kernel(call->arguments, task, scratch);
  call->tasks[task] = (buildsys_task){call->launch, pool_thread_of(call->pool, scratch), start, pool_nanoseconds()};
}

static buildsys_status launch(buildsys_context* context, const struct call_record* call) {
  const struct cpu_device* device = context->model->device;
  const struct cpu_queue* queue = context->queue;
  struct timed_call timed = {device->kernels[call->kernel], fill_arguments(context, call), queue->pool, NULL, 0};
  int64_t tasks = context->values[call->blocks] * members_of(call);
  // A loop's iterations read the same weights. Taken in alternating order, the last of them are still in the cache.
  bool backwards = context->is_odd_iteration;
  if ((timed.tasks = claim_tasks(context, call, &timed.launch))) pool_run(queue->pool, run_timed, &timed, tasks, backwards);
  else pool_run(queue->pool, timed.kernel, timed.arguments, tasks, backwards);
  return BUILDSYS_OK;
}

static buildsys_status cpu_submit(buildsys_context* context, const struct call_record* call) {
  return call ? launch(context, call) : run_steps(context, launch);
}

const struct driver cpu_driver = {
    .family = "cpu",
    .uses_host_memory = true,
    .describe = cpu_describe,
    .open = cpu_open,
    .close = cpu_close,
    .allocate = cpu_allocate,
    .deallocate = cpu_deallocate,
    .free_memory = cpu_free_memory,
    .copy = cpu_copy,
    .create = cpu_create,
    .destroy = cpu_destroy,
    .submit = cpu_submit,
};
