// Bytes to read from: a file, which another program may be writing to, or memory.
#pragma once

#include <sys/stat.h>

#include "support.h"

struct source {
  int descriptor;  // -1 for memory, and once closed
  const uint8_t* memory;
  size_t bytes;
  struct stat opened;
};

// `source_close` must follow, even after a failure.
buildsys_status source_open(int folder, const char* name, struct source* source);
void source_close(struct source* source);

static inline bool source_holds(const struct source* source, uint64_t offset, uint64_t count) {
  return offset <= source->bytes && count <= source->bytes - offset;
}

buildsys_status source_read(const struct source* source, uint64_t offset, size_t count, void* into);

// Whether `now` describes the file that was opened, with nothing written to it since.
bool source_is_unchanged(const struct source* source, const struct stat* now);
