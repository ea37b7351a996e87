#include "archive.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "zip.h"

// A piece that is copied is still in the L2 cache for its checksum. One that is streamed pays for a call to a driver.
enum { COPIED_PIECE = 256 << 10, STREAMED_PIECE = 2 << 20, SMALLEST_ON_DISK = 1 << 20 };

// A file that has been asked for.
struct member {
  struct member* next;
  pthread_mutex_t lock;
  struct source own;  // in a folder; open only while it is being read
  const struct source* source;
  uint64_t offset;
  size_t bytes;
  const uint8_t* copy;  // NULL until it has been read
  void* mapping;        // that holds the copy, unless the image does
  uint32_t checksum;
  char name[];
};

struct archive {
  int folder;  // -1 for a zip
  struct source source;
  struct zip zip;
  // Room for each file of a zip at its offset there, so that small weights share huge pages. Only what is read is resident.
  uint8_t* image;
  pthread_mutex_t lock;  // of the list
  struct member* members;
};

static buildsys_status reserve(size_t bytes, void** memory) {
  void* mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return fail_memory();
  *memory = mapped;
  return BUILDSYS_OK;
}

static buildsys_status take_pieces(const struct source* source, uint64_t offset, size_t bytes, size_t most,
                                   piece_taker* take, void* state, uint32_t* checksum) {
  uint8_t* buffer = malloc((bytes < most ? bytes : most) + 1);
  buildsys_status status = buffer ? BUILDSYS_OK : fail_memory();
  *checksum = 0;
  for (size_t done = 0, count; !status && done < bytes; done += count) {
    count = bytes - done < most ? bytes - done : most;
    if ((status = source_read(source, offset + done, count, buffer))) break;
    *checksum = crc32_extend(*checksum, buffer, count);
    status = take(state, (struct bytes){buffer, count});
  }
  free(buffer);
  return status;
}

static buildsys_status hash_piece(void* hash, struct bytes piece) { return sha256_add(hash, piece), BUILDSYS_OK; }

static buildsys_status read_zip(struct archive* archive, const char* sha256) {
  if (sha256) {
    struct sha256 hash = sha256_start();
    uint32_t unused;
    char actual[65];
    TRY(take_pieces(&archive->source, 0, archive->source.bytes, COPIED_PIECE, hash_piece, &hash, &unused));
    sha256_finish(&hash, actual);
    if (strcasecmp(actual, sha256)) return fail(BUILDSYS_INVALID_BUNDLE, "its SHA-256 is %s, not %s", actual, sha256);
  }
  return zip_read(&archive->source, &archive->zip);
}

static buildsys_status create(struct archive** archive) {
  ALLOCATE(*archive, 1);
  (*archive)->folder = (*archive)->source.descriptor = -1;
  pthread_mutex_init(&(*archive)->lock, NULL);
  return BUILDSYS_OK;
}

buildsys_status archive_open(const char* path, const char* sha256, struct archive** archive) {
  TRY(create(archive));
  (*archive)->folder = open(path, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
  if ((*archive)->folder >= 0)
    return sha256 ? fail(BUILDSYS_INVALID_ARGUMENT, "a folder has no SHA-256 to check") : BUILDSYS_OK;
  TRY(source_open(AT_FDCWD, path, &(*archive)->source));
  TRY(read_zip(*archive, sha256));
  void* image = NULL;
  TRY(reserve((*archive)->source.bytes, &image));
  (*archive)->image = image;
  return BUILDSYS_OK;
}

buildsys_status archive_copy(struct bytes zip, const char* sha256, struct archive** archive) {
  TRY(create(archive));
  void* image;
  if (posix_memalign(&image, ALIGNMENT, zip.count ? zip.count : 1)) return fail_memory();
  (*archive)->source.memory = (*archive)->image = memcpy(image, zip.data, zip.count);
  (*archive)->source.bytes = zip.count;
  return read_zip(*archive, sha256);
}

void archive_use_huge_pages(struct archive* archive) {
  if (archive->image && !archive->source.memory) madvise(archive->image, archive->source.bytes, MADV_HUGEPAGE);
}

static buildsys_status find_or_add(struct archive* archive, const char* name, struct member** member) {
  for (*member = archive->members; *member; *member = (*member)->next)
    if (!strcmp((*member)->name, name)) return BUILDSYS_OK;
  if (!(*member = calloc(1, sizeof **member + strlen(name) + 1))) return fail_memory();
  strcpy((*member)->name, name);
  pthread_mutex_init(&(*member)->lock, NULL);
  (*member)->own.descriptor = -1;
  (*member)->next = archive->members;
  archive->members = *member;
  return BUILDSYS_OK;
}

static buildsys_status lock_member(struct archive* archive, const char* name, struct member** member) {
  pthread_mutex_lock(&archive->lock);
  buildsys_status status = find_or_add(archive, name, member);
  pthread_mutex_unlock(&archive->lock);
  if (!status) pthread_mutex_lock(&(*member)->lock);
  return status;
}

static buildsys_status unlock_member(struct member* member, buildsys_status status) {
  source_close(&member->own);
  pthread_mutex_unlock(&member->lock);
  return status;
}

static buildsys_status locate(const struct archive* archive, struct member* member) {
  const char* name = member->name;
  member->source = archive->folder < 0 ? &archive->source : &member->own;
  if (archive->folder < 0) return zip_find(&archive->source, &archive->zip, name, &member->offset, &member->bytes);
  if (name[0] == '/' || strstr(name, "..")) return fail_damaged("it names a file outside its folder");
  buildsys_status status = source_open(archive->folder, name, &member->own);
  member->bytes = member->own.bytes;
  return status ? fail(status, "cannot read %s: %s", name, buildsys_error_message()) : BUILDSYS_OK;
}

static buildsys_status write_piece(void* descriptor, struct bytes piece) {
  return write_whole(*(int*)descriptor, piece) ? BUILDSYS_OK : BUILDSYS_SYSTEM_ERROR;
}

static bool copy_to_disk(struct member* member) {
  struct rlimit limit;  // Writing past it would raise SIGXFSZ.
  if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur < member->bytes) return false;
  const char* folder = secure_getenv("TMPDIR");  // /tmp is often memory itself.
  int descriptor = open(folder && *folder ? folder : "/var/tmp", O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) return false;
  void* mapped = MAP_FAILED;
  if (!take_pieces(member->source, member->offset, member->bytes, COPIED_PIECE, write_piece, &descriptor,
                   &member->checksum))
    mapped = mmap(NULL, member->bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  close(descriptor);
  if (mapped != MAP_FAILED) member->copy = member->mapping = mapped;
  return member->copy;
}

static buildsys_status copy_to(uint8_t* room, struct member* member) {
  member->checksum = 0;
  for (size_t done = 0, count; done < member->bytes; done += count) {
    count = member->bytes - done < COPIED_PIECE ? member->bytes - done : COPIED_PIECE;
    if (!member->source->memory) TRY(source_read(member->source, member->offset + done, count, room + done));
    member->checksum = crc32_extend(member->checksum, room + done, count);
  }
  member->copy = room;
  return BUILDSYS_OK;
}

static buildsys_status keep(const struct archive* archive, struct member* member, enum storage storage) {
  static _Alignas(ALIGNMENT) uint8_t nothing[1];
  if (member->copy) return BUILDSYS_OK;
  TRY(locate(archive, member));
  if (storage == ON_DISK && !member->source->memory && member->bytes >= SMALLEST_ON_DISK && copy_to_disk(member))
    return BUILDSYS_OK;
  if (archive->image) return copy_to(archive->image + member->offset, member);
  if (!member->bytes) return copy_to(nothing, member);
  void* room = NULL;
  TRY(reserve(member->bytes, &room));
  madvise(room, member->bytes, MADV_HUGEPAGE);
  buildsys_status status = copy_to(room, member);
  if (status) munmap(room, member->bytes);
  else member->mapping = room;
  return status;
}

static buildsys_status check(struct listed_file file, size_t bytes, uint32_t checksum) {
  if (bytes == file.bytes && checksum == file.checksum) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_BUNDLE, "damaged: the checksum of %s is wrong", file.name);
}

static buildsys_status read_member(struct archive* archive, const char* name, enum storage storage,
                                   struct bytes* content, uint32_t* checksum) {
  struct member* member;
  TRY(lock_member(archive, name, &member));
  buildsys_status status = keep(archive, member, storage);
  *content = (struct bytes){member->copy, member->bytes};
  *checksum = member->checksum;
  return unlock_member(member, status);
}

buildsys_status archive_read(struct archive* archive, const char* name, struct bytes* content) {
  uint32_t unused;
  return read_member(archive, name, IN_MEMORY, content, &unused);
}

buildsys_status archive_read_checked(struct archive* archive, struct listed_file file, enum storage storage,
                                     struct bytes* content) {
  uint32_t checksum;
  TRY(read_member(archive, file.name, storage, content, &checksum));
  return check(file, content->count, checksum);
}

static buildsys_status stream(const struct archive* archive, struct member* member, struct listed_file file,
                              piece_taker* take, void* state) {
  if (archive->source.memory) TRY(keep(archive, member, IN_MEMORY));
  if (member->copy) {
    TRY(check(file, member->bytes, member->checksum));
    return member->bytes ? take(state, (struct bytes){member->copy, member->bytes}) : BUILDSYS_OK;
  }
  TRY(locate(archive, member));
  uint32_t checksum = 0;
  if (member->bytes == file.bytes)  // The taker has room for no more than that.
    TRY(take_pieces(member->source, member->offset, member->bytes, STREAMED_PIECE, take, state, &checksum));
  return check(file, member->bytes, checksum);
}

buildsys_status archive_stream(struct archive* archive, struct listed_file file, piece_taker* take, void* state) {
  struct member* member;
  TRY(lock_member(archive, file.name, &member));
  return unlock_member(member, stream(archive, member, file, take, state));
}

bool archive_has_changed(struct archive* archive) {
  struct stat now;
  if (!archive || archive->source.memory) return false;
  if (archive->folder < 0)
    return !fstat(archive->source.descriptor, &now) && !source_is_unchanged(&archive->source, &now);
  bool changed = false;
  pthread_mutex_lock(&archive->lock);
  for (struct member* member = archive->members; member && !changed; member = member->next) {
    pthread_mutex_lock(&member->lock);
    if (S_ISREG(member->own.opened.st_mode))
      changed = fstatat(archive->folder, member->name, &now, 0) || !source_is_unchanged(&member->own, &now);
    pthread_mutex_unlock(&member->lock);
  }
  pthread_mutex_unlock(&archive->lock);
  return changed;
}

void archive_close(struct archive* archive) {
  if (!archive) return;
  for (struct member* member; (member = archive->members); free(member)) {
    archive->members = member->next;
    if (member->mapping) munmap(member->mapping, member->bytes);
    pthread_mutex_destroy(&member->lock);
  }
  if (archive->source.memory) free(archive->image);
  else if (archive->image) munmap(archive->image, archive->source.bytes);
  if (archive->folder >= 0) close(archive->folder);
  source_close(&archive->source);
  zip_free(&archive->zip);
  pthread_mutex_destroy(&archive->lock);
  free(archive);
}
