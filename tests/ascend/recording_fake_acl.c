// A fake libascendcl that runs nothing. It appends each call to the file that FAKE_ACL_LOG names.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RECORD(...) \
  do { \
    FILE* log = fopen(getenv("FAKE_ACL_LOG"), "a"); \
    fprintf(log, __VA_ARGS__), fputc('\n', log), fclose(log); \
  } while (0)

static char handle;

int aclInit(const char* configuration) { RECORD("init %d", configuration != NULL); return 0; }
int aclrtSetDevice(int32_t device) { RECORD("set_device %d", device); return device ? 107001 : 0; }
int aclrtResetDevice(int32_t device) { RECORD("reset_device %d", device); return 0; }
const char* aclrtGetSocName(void) { return getenv("FAKE_ACL_CHIP"); }
const char* aclGetRecentErrMsg(void) { return "the fake was told to fail"; }
int aclrtCreateStream(void** stream) { RECORD("create_stream"); *stream = &handle; return 0; }
int aclrtSynchronizeStream(void* stream) { RECORD("synchronise %d", stream == &handle); return getenv("FAKE_ACL_FAIL") ? 507015 : 0; }
int aclrtDestroyStream(void* stream) { RECORD("destroy_stream %d", stream == &handle); return 0; }
int aclrtMalloc(void** memory, size_t bytes, int policy) { RECORD("allocate %d", policy); *memory = calloc(bytes, 1); return 0; }
int aclrtFree(void* memory) { RECORD("free"); free(memory); return 0; }
int aclrtBinaryUnLoad(void* binary) { RECORD("unload %d", binary == &handle); return 0; }

int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, int kind) {
  RECORD("copy %zu %d", bytes, kind);
  memcpy(to, from, bytes);
  return bytes > capacity;
}

int aclrtBinaryLoadFromData(const void* data, size_t bytes, const void* options, void** binary) {
  const struct { const struct { int type; uint32_t value[4]; }* first; size_t count; }* given = options;
  RECORD("load %.*s, option %d is %#x", (int)bytes, (const char*)data, given->first->type, given->first->value[0]);
  *binary = &handle;
  return given->count != 1;
}

int aclrtBinaryGetFunction(void* binary, const char* name, void** function) {
  *function = (void*)name;
  return binary != &handle;
}

int aclrtLaunchKernelWithHostArgs(void* function, uint32_t blocks, void* stream, void* configuration, void* arguments,
                                  size_t bytes, void* placeholders, size_t count) {
  RECORD("launch %s %u %zu %ld", (const char*)function, blocks, bytes, ((const long*)arguments)[bytes / 8 - 1]);
  return stream != &handle || configuration || placeholders || count;
}
