// Stands between the runtime and the CUDA emulator, which it is linked with, and counts some of the calls.
#define _GNU_SOURCE
#include <dlfcn.h>

long captures, destroyed, copies, stream_waits;

#define COUNT(name, counter) \
  int name(void* a, void* b, void* c, void* d) { \
    counter++; \
    return ((int (*)(void*, void*, void*, void*))dlsym(RTLD_NEXT, #name))(a, b, c, d); \
  }

COUNT(cuGraphInstantiateWithFlags, captures)
COUNT(cuGraphExecDestroy, destroyed)
COUNT(cuMemcpyAsync, copies)
COUNT(cuStreamWaitEvent, stream_waits)

// A test may set these, to stand for another driver or chip.
long driver_version = 13000, capability;

int cuDriverGetVersion(int* version) { return *version = (int)driver_version, 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (capability) return *value = (int)(attribute == 75 ? capability / 10 : capability % 10), 0;
  return ((int (*)(int*, int, int))dlsym(RTLD_NEXT, "cuDeviceGetAttribute"))(value, attribute, device);
}
