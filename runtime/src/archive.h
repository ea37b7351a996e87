// The files of a bundle, whether it is a zip on disk, a zip in memory or an unpacked folder.
//
// A file is copied the first time that it is read. A mapping would follow whatever is later written over the bundle,
// even a private one, and would raise SIGBUS once the bundle is truncated. Any number of threads may read at once.
#pragma once

#include "support.h"

struct archive;

// What the tables say of a file.
struct listed_file {
  const char* name;
  size_t bytes;
  uint32_t checksum;
};

// ON_DISK suits what will be read in part or not at all: the copy is a nameless temporary file, whose pages the system
// can take back. Where there is no room for one, it is memory too.
enum storage { IN_MEMORY, ON_DISK };

// Both set `*archive` even when they fail. `sha256` may be NULL.
buildsys_status archive_open(const char* path, const char* sha256, struct archive** archive);
buildsys_status archive_copy(struct bytes zip, const char* sha256, struct archive** archive);
void archive_close(struct archive* archive);

// The content lives as long as the archive.
buildsys_status archive_read(struct archive* archive, const char* name, struct bytes* content);
buildsys_status archive_read_checked(struct archive* archive, struct listed_file file, enum storage storage,
                                     struct bytes* content);

// Hands the content to `take` in order, and keeps no copy. A wrong checksum is found only after the last piece.
typedef buildsys_status piece_taker(void* state, struct bytes piece);
buildsys_status archive_stream(struct archive* archive, struct listed_file file, piece_taker* take, void* state);

// Call it before reading most of the archive into memory.
void archive_use_huge_pages(struct archive* archive);

// Whether something that was read has been written to since it was opened.
bool archive_has_changed(struct archive* archive);
