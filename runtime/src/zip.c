#include "zip.h"

#include <stdlib.h>
#include <string.h>

enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, LOCATOR_BYTES = 20, END64_BYTES = 56 };

static uint64_t number(const uint8_t* at, size_t bytes) {
  uint64_t value = 0;
  memcpy(&value, at, bytes);
  return value;
}

static buildsys_status read_record(const struct source* source, uint64_t offset, size_t count, const char signature[4],
                                   uint8_t* record, const char* why_missing) {
  if (!source_holds(source, offset, count)) return fail_damaged(why_missing);
  TRY(source_read(source, offset, count, record));
  return memcmp(record, signature, 4) ? fail_damaged(why_missing) : BUILDSYS_OK;
}

static int compare_names(const void* left, const void* right) {
  struct bytes a = ((const struct zip_entry*)left)->name, b = ((const struct zip_entry*)right)->name;
  return a.count != b.count ? (a.count < b.count ? -1 : 1) : memcmp(a.data, b.data, a.count);
}

// Takes one record from the front of `rest`.
static buildsys_status read_entry(struct bytes* rest, struct zip_entry* entry) {
  const uint8_t* central = rest->data;
  if (rest->count < CENTRAL_BYTES || memcmp(central, "PK\1\2", 4)) return fail_damaged("the zip directory is broken");
  size_t name_bytes = number(central + 28, 2), extra_bytes = number(central + 30, 2);
  size_t record_bytes = CENTRAL_BYTES + name_bytes + extra_bytes + number(central + 32, 2);
  if (record_bytes > rest->count) return fail_damaged("the zip directory is cut short");
  *rest = (struct bytes){central + record_bytes, rest->count - record_bytes};

  const uint8_t *name = central + CENTRAL_BYTES, *zip64 = name + name_bytes;
  if (number(central + 10, 2) != 0 || extra_bytes < 28 || number(zip64, 2) != 1 || number(zip64 + 2, 2) != 24)
    return fail_damaged("an entry is not stored as buildsys stores it");
  *entry = (struct zip_entry){{name, name_bytes}, number(zip64 + 20, 8), number(zip64 + 4, 8)};
  return BUILDSYS_OK;
}

buildsys_status zip_read(const struct source* source, struct zip* zip) {
  const char* no_end = "it does not end as a bundle does; it may be cut short, or packed again by another tool";
  uint8_t locator[LOCATOR_BYTES], end[END64_BYTES];
  TRY(read_record(source, source->bytes - END_BYTES - LOCATOR_BYTES, sizeof locator, "PK\6\7", locator, no_end));
  TRY(read_record(source, number(locator + 8, 8), sizeof end, "PK\6\6", end, no_end));
  uint64_t count = number(end + 32, 8), bytes = number(end + 40, 8), offset = number(end + 48, 8);
  if (!source_holds(source, offset, bytes) || count > bytes / CENTRAL_BYTES)
    return fail_damaged("the zip directory is too long");
  ALLOCATE(zip->directory, bytes);
  ALLOCATE(zip->entries, count);
  TRY(source_read(source, offset, bytes, zip->directory));
  struct bytes rest = {zip->directory, bytes};
  for (; zip->count < count; zip->count++) TRY(read_entry(&rest, &zip->entries[zip->count]));
  qsort(zip->entries, count, sizeof *zip->entries, compare_names);
  return BUILDSYS_OK;
}

void zip_free(struct zip* zip) {
  free(zip->directory);
  free(zip->entries);
}

buildsys_status zip_find(const struct source* source, const struct zip* zip, const char* name, uint64_t* offset,
                         size_t* bytes) {
  struct zip_entry key = {.name = {(const uint8_t*)name, strlen(name)}};
  const struct zip_entry* entry = bsearch(&key, zip->entries, zip->count, sizeof key, compare_names);
  if (!entry) return fail(BUILDSYS_INVALID_BUNDLE, "damaged or not a bundle: it has no %s", name);
  uint8_t local[LOCAL_BYTES];
  TRY(read_record(source, entry->header, sizeof local, "PK\3\4", local, "an entry's header is missing"));
  *offset = entry->header + LOCAL_BYTES + number(local + 26, 2) + number(local + 28, 2);
  *bytes = entry->bytes;
  return source_holds(source, *offset, *bytes) ? BUILDSYS_OK : fail_damaged("an entry is cut short");
}
