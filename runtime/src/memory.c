// Memory that callers hold: on the device, mapped from it, or lent to it.
#include <stdlib.h>

#include "runtime.h"

// Stands ALIGNMENT bytes before the host's copy of mapped memory.
struct mapping {
  void* data;
  size_t bytes_to_write;
};

buildsys_status buildsys_allocate(const buildsys_model* model, size_t bytes, void** data) {
  *data = NULL;
  return model->driver->allocate(model, bytes ? bytes : 1, data);
}

void buildsys_deallocate(const buildsys_model* model, void* data) {
  if (data) model->driver->deallocate(model, data);
}

buildsys_status buildsys_copy(const buildsys_model* model, void* to, buildsys_memory to_memory, const void* from,
                              buildsys_memory from_memory, size_t bytes) {
  if (!bytes) return BUILDSYS_OK;
  if (!to || !from) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_copy was given NULL");
  return model->driver->copy(model, to, to_memory, from, from_memory, bytes);
}

buildsys_status buildsys_map(const buildsys_model* model, void* data, size_t bytes, buildsys_access access, void** host) {
  if (!data || !host) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_map was given NULL");
  *host = NULL;
  if (access < BUILDSYS_READ || access > BUILDSYS_READ_WRITE)
    return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_map was given the unknown access %d", (int)access);
  if (model->driver->uses_host_memory) return *host = data, BUILDSYS_OK;
  void* block;
  if (bytes > SIZE_MAX - ALIGNMENT || posix_memalign(&block, ALIGNMENT, ALIGNMENT + bytes)) return fail_memory();
  *(struct mapping*)block = (struct mapping){data, access & BUILDSYS_WRITE ? bytes : 0};
  char* copy = (char*)block + ALIGNMENT;
  buildsys_status status =
      buildsys_copy(model, copy, BUILDSYS_HOST, data, BUILDSYS_DEVICE, access & BUILDSYS_READ ? bytes : 0);
  if (status) free(block);
  else *host = copy;
  return status;
}

buildsys_status buildsys_unmap(const buildsys_model* model, void* host) {
  if (!host || model->driver->uses_host_memory) return BUILDSYS_OK;
  struct mapping* mapping = (void*)((char*)host - ALIGNMENT);
  buildsys_status status =
      buildsys_copy(model, mapping->data, BUILDSYS_DEVICE, host, BUILDSYS_HOST, mapping->bytes_to_write);
  free(mapping);
  return status;
}

buildsys_status buildsys_import(const buildsys_model* model, void* host, size_t bytes, void** data) {
  if (!host || !bytes || !data) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_import was given NULL or no bytes");
  *data = NULL;
  if (model->driver->uses_host_memory) return *data = host, BUILDSYS_OK;
  if (model->driver->import) return model->driver->import(model, host, bytes, data);
  return fail(BUILDSYS_UNAVAILABLE, "the target %s cannot use host memory in place", model->target);
}

void buildsys_unimport(const buildsys_model* model, void* host) {
  if (host && model->driver->unimport) model->driver->unimport(model, host);
}
