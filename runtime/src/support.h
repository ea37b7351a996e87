// Errors, allocation and checksums.
#pragma once

#include <stdbool.h>

#include "buildsys_runtime.h"

#define ALIGNMENT 256
#define MESSAGE_BYTES 1024
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define TRY(call) \
  do { \
    buildsys_status tried = (call); \
    if (tried != BUILDSYS_OK) return tried; \
  } while (0)

// Points `pointer` at `count` zeroed elements, or returns from the function.
#define ALLOCATE(pointer, count) \
  do { \
    if (!((pointer) = calloc((size_t)(count) + 1, sizeof *(pointer)))) return fail_memory(); \
  } while (0)

// Sets this thread's message, which may be among the arguments, and returns `status`.
buildsys_status fail(buildsys_status status, const char* format, ...) __attribute__((format(printf, 2, 3), cold));
buildsys_status fail_memory(void);

// Appends to a list for a message, after `separator` unless it is the first. What does not fit is cut off.
void append(char list[MESSAGE_BYTES], const char* separator, const char* format, ...)
    __attribute__((format(printf, 3, 4)));

uint32_t crc32_of(const uint8_t* data, size_t bytes);
void sha256_of(const uint8_t* data, size_t bytes, char hexadecimal[65]);

static inline size_t align_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
