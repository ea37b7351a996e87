// The directory of a zip64 file whose entries are stored, as buildsys writes it.
#pragma once

#include "source.h"

struct zip_entry {
  struct bytes name;
  uint64_t header;  // the offset of its local header
  size_t bytes;
};

struct zip {
  uint8_t* directory;         // holds the names
  struct zip_entry* entries;  // sorted by name
  size_t count;
};

// `zip_free` must follow, even after a failure.
buildsys_status zip_read(const struct source* source, struct zip* zip);
void zip_free(struct zip* zip);

// Where the content of the entry with that name lies in the source.
buildsys_status zip_find(const struct source* source, const struct zip* zip, const char* name, uint64_t* offset,
                         size_t* bytes);
