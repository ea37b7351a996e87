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
buildsys_status fail_damaged(const char* why);

// Appends to a list for a message, after `separator` unless it is the first. What does not fit is cut off.
void append(char list[MESSAGE_BYTES], const char* separator, const char* format, ...)
    __attribute__((format(printf, 3, 4)));

struct bytes {
  const uint8_t* data;
  size_t count;
};

// Sets errno if it fails.
bool write_whole(int descriptor, struct bytes content);

// `crc` is that of all the bytes before these.
uint32_t crc32_extend(uint32_t crc, const uint8_t* data, size_t bytes);
static inline uint32_t crc32_of(const uint8_t* data, size_t bytes) { return crc32_extend(0, data, bytes); }

struct sha256 {
  uint32_t state[8];
  uint64_t bytes;
  uint8_t tail[128];
};

struct sha256 sha256_start(void);
void sha256_add(struct sha256* hash, struct bytes piece);  // Every piece but the last is a multiple of 64 bytes.
void sha256_finish(struct sha256* hash, char hexadecimal[65]);

static inline size_t align_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
