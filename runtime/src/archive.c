#include "archive.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SMALLEST_SPLIT = 128 << 10 };
enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, LOCATOR_BYTES = 20, END64_BYTES = 56 };

struct entry {
  struct bytes name, content;
};

struct mapping {
  struct bytes bytes;
  struct mapping* next;
};

struct archive {
  int folder;             // -1 for a zip
  struct entry* entries;  // of a zip, sorted by name
  size_t entry_count;
  struct mapping* mappings;
  void* copy;
};

static buildsys_status damaged(const char* why) {
  return fail(BUILDSYS_INVALID_BUNDLE, "damaged or not a bundle: %s", why);
}

static uint64_t number(const uint8_t* at, size_t bytes) {
  uint64_t value = 0;
  memcpy(&value, at, bytes);
  return value;
}

// `count` bytes at `offset`, if they lie inside `whole` and start with `signature`.
static const uint8_t* slice(struct bytes whole, uint64_t offset, uint64_t count, const char* signature) {
  if (offset > whole.count || count > whole.count - offset) return NULL;
  return memcmp(whole.data + offset, signature, strlen(signature)) ? NULL : whole.data + offset;
}

static int compare_names(const void* left, const void* right) {
  struct bytes a = ((const struct entry*)left)->name, b = ((const struct entry*)right)->name;
  return a.count != b.count ? (a.count < b.count ? -1 : 1) : memcmp(a.data, b.data, a.count);
}

// Reads the directory's record at `*offset`, and moves past it.
static buildsys_status read_entry(struct bytes zip, uint64_t* offset, struct entry* entry) {
  const uint8_t* central = slice(zip, *offset, CENTRAL_BYTES, "PK\1\2");
  if (!central) return damaged("the zip directory is broken");
  uint64_t name_bytes = number(central + 28, 2), extra_bytes = number(central + 30, 2);
  const uint8_t* name = slice(zip, *offset + CENTRAL_BYTES, name_bytes + extra_bytes, "");
  if (!name) return damaged("the zip directory is cut short");
  *offset += CENTRAL_BYTES + name_bytes + extra_bytes + number(central + 32, 2);

  const uint8_t* zip64 = name + name_bytes;
  if (number(central + 10, 2) != 0 || extra_bytes < 28 || number(zip64, 2) != 1 || number(zip64 + 2, 2) != 24)
    return damaged("an entry is not stored as buildsys stores it");
  uint64_t content_bytes = number(zip64 + 4, 8), start = number(zip64 + 20, 8);
  const uint8_t* local = slice(zip, start, LOCAL_BYTES, "PK\3\4");
  if (!local) return damaged("an entry's header is missing");
  const uint8_t* content =
      slice(zip, start + LOCAL_BYTES + number(local + 26, 2) + number(local + 28, 2), content_bytes, "");
  if (!content) return damaged("an entry is cut short");
  *entry = (struct entry){{name, name_bytes}, {content, content_bytes}};
  return BUILDSYS_OK;
}

static buildsys_status read_zip(struct archive* archive, struct bytes zip, const char* sha256) {
  if (sha256) {
    char actual[65];
    sha256_of(zip.data, zip.count, actual);
    if (strcasecmp(actual, sha256)) return fail(BUILDSYS_INVALID_BUNDLE, "its SHA-256 is %s, not %s", actual, sha256);
  }
  const uint8_t* locator = slice(zip, zip.count - END_BYTES - LOCATOR_BYTES, LOCATOR_BYTES, "PK\6\7");
  const uint8_t* end = locator ? slice(zip, number(locator + 8, 8), END64_BYTES, "PK\6\6") : NULL;
  if (!end) return damaged("it does not end as a bundle does; it may be cut short, or packed again by another tool");
  uint64_t count = number(end + 32, 8), offset = number(end + 48, 8);
  if (count > zip.count / CENTRAL_BYTES) return damaged("the zip directory is too long");
  ALLOCATE(archive->entries, count);
  for (uint64_t i = 0; i < count; i++) TRY(read_entry(zip, &offset, &archive->entries[i]));
  archive->entry_count = count;
  qsort(archive->entries, count, sizeof *archive->entries, compare_names);
  return BUILDSYS_OK;
}

static buildsys_status map_descriptor(struct archive* archive, int descriptor, struct bytes* content) {
  static _Alignas(ALIGNMENT) const uint8_t nothing[1];
  struct stat status;
  if (fstat(descriptor, &status)) return fail(BUILDSYS_SYSTEM_ERROR, "%m");
  if (!S_ISREG(status.st_mode)) return damaged("not a regular file");
  *content = (struct bytes){nothing, 0};
  if (!status.st_size) return BUILDSYS_OK;
  struct mapping* mapping;
  ALLOCATE(mapping, 1);
  void* data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) {
    free(mapping);
    return fail(BUILDSYS_SYSTEM_ERROR, "cannot map it: %m");
  }
  *content = (struct bytes){data, (size_t)status.st_size};
  *mapping = (struct mapping){*content, archive->mappings};
  archive->mappings = mapping;
  return BUILDSYS_OK;
}

static buildsys_status map_file(struct archive* archive, int folder, const char* name, struct bytes* content) {
  int descriptor = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Without it, a named pipe would hang.
  if (descriptor < 0) return fail(BUILDSYS_SYSTEM_ERROR, "%m");
  buildsys_status status = map_descriptor(archive, descriptor, content);
  close(descriptor);
  return status;
}

buildsys_status archive_open(const char* path, const char* sha256, struct archive** archive) {
  ALLOCATE(*archive, 1);
  (*archive)->folder = open(path, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
  if ((*archive)->folder >= 0)
    return sha256 ? fail(BUILDSYS_INVALID_ARGUMENT, "a folder has no SHA-256 to check") : BUILDSYS_OK;
  struct bytes zip;
  TRY(map_file(*archive, AT_FDCWD, path, &zip));
  return read_zip(*archive, zip, sha256);
}

buildsys_status archive_copy(struct bytes zip, const char* sha256, struct archive** archive) {
  ALLOCATE(*archive, 1);
  (*archive)->folder = -1;
  if (posix_memalign(&(*archive)->copy, ALIGNMENT, zip.count ? zip.count : 1)) return fail_memory();
  zip.data = memcpy((*archive)->copy, zip.data, zip.count);
  return read_zip(*archive, zip, sha256);
}

buildsys_status archive_read(struct archive* archive, const char* name, struct bytes* content) {
  if (archive->folder >= 0) {
    if (name[0] == '/' || strstr(name, "..")) return damaged("it names a file outside its folder");
    buildsys_status status = map_file(archive, archive->folder, name, content);
    return status ? fail(status, "cannot read %s: %s", name, buildsys_error_message()) : BUILDSYS_OK;
  }
  struct entry key = {.name = {(const uint8_t*)name, strlen(name)}};
  const struct entry* found = bsearch(&key, archive->entries, archive->entry_count, sizeof key, compare_names);
  if (!found) return fail(BUILDSYS_INVALID_BUNDLE, "damaged or not a bundle: it has no %s", name);
  *content = found->content;
  return BUILDSYS_OK;
}

void archive_release(const struct archive* archive, struct bytes content) {
  const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = ((uintptr_t)content.data + page - 1) / page * page;
  const uintptr_t end = ((uintptr_t)content.data + content.count) / page * page;
  if (archive->copy || start >= end) return;  // A copy would be zeroed.
#ifdef MADV_COLD
  // Linux may cache a file in pieces of up to 2 MiB, and map a whole piece for one byte. Advice on a part splits the piece.
  for (uintptr_t at = start; at < end; at += SMALLEST_SPLIT) madvise((void*)at, page, MADV_COLD);
#endif
  madvise((void*)start, end - start, MADV_DONTNEED);
}

void archive_close(struct archive* archive) {
  if (!archive) return;
  for (struct mapping *mapping = archive->mappings, *next; mapping; mapping = next) {
    next = mapping->next;
    munmap((void*)mapping->bytes.data, mapping->bytes.count);
    free(mapping);
  }
  if (archive->folder >= 0) close(archive->folder);
  free(archive->entries);
  free(archive->copy);
  free(archive);
}
