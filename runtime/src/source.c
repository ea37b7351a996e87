#include "source.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

buildsys_status source_open(int folder, const char* name, struct source* source) {
  // Without O_NONBLOCK, a named pipe would hang.
  *source = (struct source){.descriptor = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  if (source->descriptor < 0 || fstat(source->descriptor, &source->opened)) return fail(BUILDSYS_SYSTEM_ERROR, "%m");
  if (!S_ISREG(source->opened.st_mode)) return fail_damaged("not a regular file");
  source->bytes = (size_t)source->opened.st_size;
  return BUILDSYS_OK;
}

void source_close(struct source* source) {
  if (source->descriptor >= 0) close(source->descriptor);
  source->descriptor = -1;
}

buildsys_status source_read(const struct source* source, uint64_t offset, size_t count, void* into) {
  if (!source_holds(source, offset, count)) return fail_damaged("it is cut short");
  if (source->memory) return memcpy(into, source->memory + offset, count), BUILDSYS_OK;
  for (size_t done = 0; done < count;) {
    ssize_t got = pread(source->descriptor, (char*)into + done, count - done, (off_t)(offset + done));
    if (!got) return fail_damaged("it is cut short");
    if (got < 0 && errno != EINTR) return fail(BUILDSYS_SYSTEM_ERROR, "%m");
    if (got > 0) done += (size_t)got;
  }
  return BUILDSYS_OK;
}

// Not by st_ctime, which also moves when a new file is renamed over this one and leaves its bytes alone.
bool source_is_unchanged(const struct source* source, const struct stat* now) {
  const struct stat* then = &source->opened;
  return now->st_ino == then->st_ino && now->st_size == then->st_size &&
         now->st_mtim.tv_sec == then->st_mtim.tv_sec && now->st_mtim.tv_nsec == then->st_mtim.tv_nsec;
}
