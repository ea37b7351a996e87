// Takes weights out of the bundle while it is being loaded, so that nothing later depends on its file.
#include <string.h>

#include "../drivers/cpu_limits.h"
#include "../drivers/cpu_pool.h"
#include "runtime.h"

#define LARGE_TABLE ((size_t)16 << 20)
#define HUGE_PAGE ((size_t)2 << 20)
#define BYTES_A_THREAD ((size_t)8 << 20)
#define MOST_THREADS 8  // More would only wait for memory.

struct reading {
  const buildsys_model* model;
  const struct tables* program;
};

static buildsys_status read_weight(struct reading reading, const struct buffer_record* buffer, struct bytes* content) {
  *content = (struct bytes){0};
  if (buffer->place != PLACE_WEIGHT) return BUILDSYS_OK;
  struct listed_file file = tables_file(reading.program, buffer->file);
  // A run may need only a few rows of a table. Packed weights have more axes.
  bool is_table = file.bytes >= LARGE_TABLE && buffer->axes.count == 2;
  enum storage storage = is_table || buffer->role == ROLE_FALLBACK ? ON_DISK : IN_MEMORY;
  TRY(archive_read_checked(reading.model->archive, file, storage, content));
  if ((uintptr_t)content->data % ALIGNMENT) return fail(BUILDSYS_INVALID_BUNDLE, "damaged: a weight is not aligned");
  return BUILDSYS_OK;
}

static void read_ahead(const void* argument, int64_t buffer, void* scratch) {
  (void)scratch;
  const struct reading* reading = argument;
  struct bytes unused;
  read_weight(*reading, &reading->program->buffers.rows[buffer], &unused);
}

buildsys_status read_weights(const buildsys_model* model, const struct tables* program, int threads,
                             const void** weights) {
  struct reading reading = {model, program};
  size_t total = 0;
  FOR_ROWS(file, program->files) total += (size_t)file->bytes;
  if (total >= HUGE_PAGE) archive_use_huge_pages(model->archive);
  if (!threads) threads = usable_threads();
  if (threads > MOST_THREADS) threads = MOST_THREADS;
  if ((size_t)threads > total / BYTES_A_THREAD) threads = (int)(total / BYTES_A_THREAD);
  if (threads > 1 && !model->first) {
    // Messages belong to a thread, so a failure here is left for the loop below to meet again and report.
    struct pool* pool;
    if (!pool_create(threads, 0, &pool)) pool_run(pool, read_ahead, &reading, program->buffers.count, false);
    pool_free(pool);
  }
  FOR_ROWS(buffer, program->buffers) {
    struct bytes content;
    TRY(read_weight(reading, buffer, &content));
    if (weights) weights[buffer - program->buffers.rows] = content.data;
  }
  return BUILDSYS_OK;
}

// A weight's file is named by its content.
const void* find_weight(const buildsys_model* model, struct listed_file file) {
  FOR_ROWS(buffer, model->program.buffers) {
    if (buffer->place != PLACE_WEIGHT) continue;
    struct listed_file own = tables_file(&model->program, buffer->file);
    if (own.bytes == file.bytes && !strcmp(own.name, file.name))
      return model->weights[buffer - model->program.buffers.rows];
  }
  return NULL;
}

static buildsys_status keep_program(const buildsys_model* model, const struct tables* program, int threads) {
  if (model->driver->uses_host_memory) TRY(read_weights(model, program, threads, NULL));
  for (int64_t row = 0; row < program->files.count; row++) {
    struct listed_file file = tables_file(program, row);
    struct bytes unused;
    if (!model->driver->shares_addresses || !find_weight(model, file))
      TRY(archive_read_checked(model->archive, file, ON_DISK, &unused));
  }
  return BUILDSYS_OK;
}

buildsys_status keep_other_entries(const buildsys_model* model, int threads) {
  FOR_ROWS(target, model->index.targets) {
    if (target->entry == model->entry || strcmp(text_at(&model->index, target->name), model->target)) continue;
    struct tables program = {0};
    buildsys_status status = tables_read_program(&model->index, target, model->archive, &program);
    if (!status) status = keep_program(model, &program, threads);
    tables_free(&program);
    TRY(status);
  }
  return BUILDSYS_OK;
}
