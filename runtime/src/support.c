#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Thread_local char message[MESSAGE_BYTES];

buildsys_status fail(buildsys_status status, const char* format, ...) {
  char text[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(message, text);
  return status;
}

buildsys_status fail_memory(void) { return fail(BUILDSYS_OUT_OF_MEMORY, "out of host memory"); }

buildsys_status fail_damaged(const char* why) {
  return fail(BUILDSYS_INVALID_BUNDLE, "damaged or not a bundle: %s", why);
}

bool write_whole(int descriptor, struct bytes content) {
  for (size_t written = 0; written < content.count;) {
    ssize_t count = write(descriptor, content.data + written, content.count - written);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) written += (size_t)count;
  }
  return true;
}

void append(char list[MESSAGE_BYTES], const char* separator, const char* format, ...) {
  size_t used = strlen(list);
  if (used) snprintf(list + used, MESSAGE_BYTES - used, "%s", separator);
  used = strlen(list);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(list + used, MESSAGE_BYTES - used, format, arguments);
  va_end(arguments);
}

const char* buildsys_error_message(void) { return message; }

const char* buildsys_version(void) { return BUILDSYS_VERSION; }

static const struct {
  const char* name;
  size_t bytes;
} dtypes[] = {
    [BUILDSYS_FLOAT32] = {"float32", 4},   [BUILDSYS_UINT8] = {"uint8", 1},   [BUILDSYS_INT8] = {"int8", 1},
    [BUILDSYS_UINT16] = {"uint16", 2},     [BUILDSYS_INT16] = {"int16", 2},   [BUILDSYS_INT32] = {"int32", 4},
    [BUILDSYS_INT64] = {"int64", 8},       [BUILDSYS_BOOL] = {"bool", 1},     [BUILDSYS_FLOAT16] = {"float16", 2},
    [BUILDSYS_FLOAT64] = {"float64", 8},   [BUILDSYS_UINT32] = {"uint32", 4}, [BUILDSYS_UINT64] = {"uint64", 8},
    [BUILDSYS_BFLOAT16] = {"bfloat16", 2},
};

const char* buildsys_dtype_name(buildsys_dtype dtype) {
  return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].name : NULL;
}

size_t buildsys_dtype_bytes(buildsys_dtype dtype) { return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].bytes : 0; }
