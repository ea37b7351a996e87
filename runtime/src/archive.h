// The files of a bundle, whether it is a zip on disk, a zip in memory or an unpacked folder.
#pragma once

#include "support.h"

struct bytes {
  const uint8_t* data;
  size_t count;
};

struct archive;

// Both set `*archive` even when they fail. `sha256` may be NULL.
buildsys_status archive_open(const char* path, const char* sha256, struct archive** archive);
buildsys_status archive_copy(struct bytes zip, const char* sha256, struct archive** archive);

// The content lives as long as the archive.
buildsys_status archive_read(struct archive* archive, const char* name, struct bytes* content);
// Lets go of the pages of mapped content. Those that are read again come back from the page cache.
void archive_release(const struct archive* archive, struct bytes content);
void archive_close(struct archive* archive);
