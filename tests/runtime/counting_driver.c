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
