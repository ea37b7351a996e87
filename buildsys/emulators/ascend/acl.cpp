// The functions of libascendcl that the runtime's driver calls, on emulated cores that run one after another.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "state.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {
namespace {

constexpr int INVALID_ARGUMENT = 100000, OUT_OF_MEMORY = 207001, CORE_EXCEPTION = 507015;
enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3 };
enum : uint32_t { MAGIC_OPTION = 2, VECTOR_CORE = 0x41415246, CUBE_CORE = 0x41494343 };

struct LoadOption { uint32_t type, value[4]; };
struct LoadOptions { const LoadOption* first; size_t count; };

// For each byte, who wrote it last: 0 for nobody, 1 for the host, and from 2 up a number for each core of each launch.
std::map<const char*, std::vector<uint32_t>> allocations;
uint32_t first_writer = 2;
std::mutex device;
thread_local std::string message;

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

uint32_t* writers_of(const void* address, size_t bytes) {
  auto after = allocations.upper_bound((const char*)address);
  if (after == allocations.begin()) return nullptr;
  const size_t offset = (const char*)address - (--after)->first;
  return offset + bytes <= after->second.size() ? after->second.data() + offset : nullptr;
}

int fail(int code, std::string text) { return message = std::move(text), code; }

}  // namespace

int register_kernel(const Kernel& kernel) { return kernels().push_back(kernel), 0; }

void touch_global(const void* address, size_t bytes, bool writes) {
  uint32_t* writers = writers_of(address, bytes);
  if (!writers) fault("%zu bytes of global memory are out of bounds", bytes);
  const uint32_t self = first_writer + core_number();
  for (size_t i = 0; i < bytes; ++i) {
    if (writers[i] >= first_writer && writers[i] != self)
      fault("%s global memory that core %u has written in this launch", writes ? "writes" : "reads", writers[i] - first_writer);
    if (writes) writers[i] = self;
    else if (!writers[i]) fault("reads unwritten bytes of global memory");
  }
}

}  // namespace emulator

using namespace emulator;

// Tells the driver that this library has the kernels already, so that a bundle of sources will do.
EXPORT const int buildsys_holds_kernels = 1;

EXPORT int aclInit(const char*) { return 0; }
EXPORT int aclrtSetDevice(int32_t number) { return number ? fail(INVALID_ARGUMENT, "the emulator has only device 0") : 0; }
EXPORT int aclrtResetDevice(int32_t) { return 0; }
EXPORT const char* aclrtGetSocName() { return "emulator"; }
EXPORT const char* aclGetRecentErrMsg() { return message.c_str(); }
EXPORT int aclrtCreateStream(void** stream) { return *stream = &device, 0; }
EXPORT int aclrtSynchronizeStream(void*) { return 0; }
EXPORT int aclrtDestroyStream(void*) { return 0; }
EXPORT int aclrtBinaryUnLoad(void*) { return 0; }

EXPORT int aclrtMalloc(void** memory, size_t bytes, int) {
  std::lock_guard lock(device);
  if (posix_memalign(memory, 512, bytes)) return fail(OUT_OF_MEMORY, "out of memory");
  allocations[(const char*)*memory].resize(bytes);
  return 0;
}

EXPORT int aclrtFree(void* memory) {
  std::lock_guard lock(device);
  if (!allocations.erase((const char*)memory)) return fail(INVALID_ARGUMENT, "that is not device memory");
  return free(memory), 0;
}

EXPORT int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, int kind) {
  std::lock_guard lock(device);
  uint32_t *target = writers_of(to, bytes), *source = writers_of(from, bytes);
  if (bytes > capacity || kind != (target ? TO_DEVICE : 0) + (source ? TO_HOST : 0))
    return fail(INVALID_ARGUMENT, "the copy is out of bounds, or not of the kind that it claims");
  // Within the device, unwritten bytes may move with the rest, and stay unwritten.
  for (size_t i = 0; i < bytes; ++i) {
    const bool is_written = !source || source[i];
    if (target) target[i] = is_written;
    else if (!is_written) return fail(INVALID_ARGUMENT, "the copy reads unwritten bytes of global memory");
  }
  return memmove(to, from, bytes), 0;
}

// A binary stands for nothing but the kind of core that its options name.
EXPORT int aclrtBinaryLoadFromData(const void*, size_t, const void* given, void** binary) {
  const LoadOptions* options = (const LoadOptions*)given;
  const uint32_t magic = options && options->count == 1 && options->first->type == MAGIC_OPTION ? options->first->value[0] : 0;
  if (magic != VECTOR_CORE && magic != CUBE_CORE) return fail(INVALID_ARGUMENT, "no option names the binary's kind of core");
  return *binary = (void*)(uintptr_t)magic, 0;
}

EXPORT int aclrtBinaryGetFunction(void* binary, const char* name, void** function) {
  for (Kernel& kernel : kernels())
    if (!strcmp(kernel.name, name)) return kernel.is_on_cube = (uintptr_t)binary == CUBE_CORE, *function = &kernel, 0;
  return fail(INVALID_ARGUMENT, std::string("there is no kernel ") + name);
}

EXPORT int aclrtLaunchKernelWithHostArgs(void* function, uint32_t blocks, void*, void*, void* arguments, size_t bytes, void*, size_t) {
  std::lock_guard lock(device);
  const Kernel& kernel = *(const Kernel*)function;
  if (bytes != kernel.words * 8) return fail(INVALID_ARGUMENT, std::string(kernel.name) + " takes other arguments");
  int result = 0;
  try {
    for (uint32_t block = 0; block < blocks; ++block) {
      start_core(kernel.chip, kernel.is_on_cube, (int)block);
      kernel.run((const uint64_t*)arguments);
      finish_core();
    }
  } catch (const Fault& fault) {
    result = fail(CORE_EXCEPTION, std::string(kernel.name) + ", " + fault.message);
  }
  first_writer += blocks;
  return result;
}
