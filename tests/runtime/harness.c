// Drives the runtime from C, for the sanitizers: `harness MODE BUNDLE [NUMBER...]`. Only `fuzz` takes a bundle other
// than that of handmade.py.
// It is linked with the allocator wrapped, so that it can count allocations.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../runtime/drivers/cpu_pool.h"

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, buildsys_error_message()), abort()

enum { MOST_TOKENS = 600, MOST_AXES = 8, THREADS = 4 };

static atomic_long allocations;

#define WRAP(result, name, parameters, arguments) \
  result __real_##name parameters; \
  result __wrap_##name parameters { \
    allocations++; \
    return __real_##name arguments; \
  }
// clang-format off
WRAP(void*, malloc, (size_t bytes), (bytes))
WRAP(void*, calloc, (size_t count, size_t bytes), (count, bytes))
WRAP(void*, realloc, (void* data, size_t bytes), (data, bytes))
WRAP(void*, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
WRAP(int, posix_memalign, (void** data, size_t alignment, size_t bytes), (data, alignment, bytes))
// clang-format on

struct request {
  int64_t ids[MOST_TOKENS];
  float x[MOST_TOKENS * 4];
};

static buildsys_status set_inputs(buildsys_context* context, struct request* request, int64_t batch, int64_t length) {
  int64_t shape[] = {batch, length, 4};
  TRY(buildsys_set_input(context, 0, &(buildsys_tensor){request->ids, BUILDSYS_HOST, BUILDSYS_INT64, 2, shape}));
  return buildsys_set_input(context, 1, &(buildsys_tensor){request->x, BUILDSYS_HOST, BUILDSYS_FLOAT32, 3, shape});
}

static void run_and_check(buildsys_context* context, int64_t batch, int64_t length) {
  struct request request;
  for (int i = 0; i < MOST_TOKENS * 4; i++) request.ids[i / 4] = (i / 4 + length) % 10, request.x[i] = (float)i;
  buildsys_tensor y;
  EXPECT(!set_inputs(context, &request, batch, length) && !buildsys_run(context) &&
         !buildsys_get_output(context, 0, &y));
  for (int i = 0; i < batch * length * 4; i++)
    EXPECT(((float*)y.data)[i] == (float)(request.ids[i / 4] * 4 + i % 4) + request.x[i]);
}

static void misuse(buildsys_model* model, buildsys_context* context) {
  static struct request request;
  size_t position;
  buildsys_tensor y;
  EXPECT(buildsys_run(context) == BUILDSYS_INVALID_INPUT && strstr(buildsys_error_message(), "'ids' is missing"));
  EXPECT(buildsys_find_input(model, "y", &position) == BUILDSYS_INVALID_INPUT);
  EXPECT(!buildsys_find_output(model, "level", &position) && position == 1);
  EXPECT(buildsys_set_input(context, 2, NULL) && buildsys_set_input(context, 0, NULL) &&
         buildsys_submit_launch(context, 3));
  EXPECT(!set_inputs(context, &request, -1, 2) && buildsys_run(context) == BUILDSYS_INVALID_INPUT);
  EXPECT(!set_inputs(context, &request, 2, 2) && !buildsys_set_output(context, 0, request.x + 100, 63, BUILDSYS_HOST));
  EXPECT(buildsys_run(context) && strstr(buildsys_error_message(), "'y' needs 64 bytes, but was given 63"));
  EXPECT(!buildsys_set_output(context, 0, NULL, 0, BUILDSYS_HOST) && !buildsys_get_output(context, 0, &y));
  EXPECT(!buildsys_set_input(context, 1, &y) && buildsys_run(context) &&
         strstr(buildsys_error_message(), "own memory"));
  EXPECT(!buildsys_context_reset(context));
}

static void repeat(buildsys_model* model) {
  buildsys_context* context;
  EXPECT(!buildsys_context_create(model, &context));
  misuse(model, context);
  run_and_check(context, 6, 100);
  long before = allocations;
  for (int i = 0; i < 100; i++) run_and_check(context, i % 7, 1 + i);
  EXPECT(before > 0 && allocations == before);
  buildsys_context_free(context);
}

static void count_task(const void* counts, int64_t task, void* scratch) {
  *(int64_t*)scratch = task;
  (*(int* const*)counts)[*(int64_t*)scratch]++;
}

static void* serve(void* model) {
  for (int round = 0; round < 5; round++) {
    buildsys_context* context;
    EXPECT(!buildsys_context_create(model, &context));
    for (int i = 0; i < 20; i++) run_and_check(context, i % 7, 1 + i * 5);
    buildsys_context_free(context);
  }
  return NULL;
}

static void share(buildsys_model* model) {
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, serve, model));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

  // A bundle's kernels are not instrumented, so the pool gets one that is.
  static int counts[MOST_TOKENS];
  int* arguments = counts;
  struct pool* pool;
  EXPECT(!pool_create(THREADS, sizeof(int64_t), &pool));
  for (int tasks = 0; tasks <= MOST_TOKENS; tasks++) pool_run(pool, count_task, &arguments, tasks, tasks % 2);
  for (int task = 0; task < MOST_TOKENS; task++) EXPECT(counts[task] == MOST_TOKENS - task);
  pool_free(pool);
}

// Everything short of a kernel, since kernels trust the tables that were compiled with them.
static void prepare(buildsys_model* model) {
  static struct request request;
  buildsys_context* context;
  if (buildsys_context_create(model, &context)) return;
  const buildsys_tensor_info* info;
  for (size_t i = 0; (info = buildsys_input_info(model, i)) && info->rank <= MOST_AXES; i++) {
    int64_t shape[MOST_AXES];
    for (size_t axis = 0; axis < info->rank; axis++) shape[axis] = info->shape[axis] < 0 ? 3 : info->shape[axis];
    buildsys_set_input(context, i, &(buildsys_tensor){&request, BUILDSYS_HOST, info->dtype, info->rank, shape});
  }
  buildsys_tensor output;
  const char* kernel;
  int64_t operations, moved;
  for (size_t i = 0; i < buildsys_output_count(model); i++) buildsys_get_output(context, i, &output);
  for (size_t i = 0; i < buildsys_launch_count(model); i++) {
    buildsys_launch_kernel(context, i, &kernel);
    buildsys_launch_work(context, i, &operations, &moved);
  }
  buildsys_context_reset(context);
  buildsys_context_free(context);
}

// Returns whether every entry point loaded.
static bool load_and_prepare(const uint8_t* data, size_t bytes) {
  buildsys_load_options options = {.size = sizeof options, .threads = 1};
  buildsys_model *model, *entry;
  if (buildsys_load_memory(data, bytes, &options, &model)) return false;
  prepare(model);
  bool whole = true;
  const char* name;
  for (size_t i = 1; whole && (name = buildsys_entry_name(model, i)); i++) {
    if ((whole = !buildsys_load_entry(model, name, &options, &entry))) prepare(entry);
    buildsys_model_free(entry);
  }
  buildsys_model_free(model);
  return whole;
}

// Overwrites a few words of a part of the bundle. If it holds tables, their checksum is mended, so that the damage
// reaches the checks behind it. `numbers` is the count of rounds, then each part's offset and size.
static void fuzz(const char* path, int count, char** numbers) {
  static const int64_t edges[] = {0, 1, -1, 2, 3, 4, 5, 8, 255, INT32_MAX, (int64_t)1 << 47, INT64_MAX, INT64_MIN};
  static uint8_t original[1 << 21], data[sizeof original];
  FILE* file = fopen(path, "rb");
  size_t bytes = fread(original, 1, sizeof original, file);
  fclose(file);
  EXPECT(load_and_prepare(original, bytes));
  long rounds = atol(numbers[0]), loaded = 0;
  srandom(1);
  for (long round = 0; round < rounds; round++) {
    char** part = numbers + 1 + round % (count / 2) * 2;
    uint8_t* start = (uint8_t*)memcpy(data, original, bytes) + atol(part[0]);
    size_t length = (size_t)atol(part[1]) - 8;
    bool holds_tables = !memcmp(start, "BUILDSYS", 8);
    for (long changes = 1 + random() % 3; changes; changes--) {
      size_t at = (size_t)random() % length & (holds_tables ? ~(size_t)7 : SIZE_MAX);
      uint64_t word;
      memcpy(&word, start + at, 8);
      word = random() % 2 ? (uint64_t)edges[(size_t)random() % COUNT_OF(edges)] : word + (uint64_t)(random() % 5 - 2);
      memcpy(start + at, &word, 8);
    }
    if (holds_tables) memcpy(start + length, &(uint64_t){crc32_of(start, length)}, 8);
    loaded += load_and_prepare(data, bytes);
  }
  EXPECT(loaded > rounds / 20 && loaded < rounds / 2);
}

int main(int argc, char** argv) {
  buildsys_model* model;
  EXPECT(
      !buildsys_load(argv[2], &(buildsys_load_options){.size = sizeof(buildsys_load_options), .threads = 3}, &model));
  if (!strcmp(argv[1], "repeat")) repeat(model);
  else if (!strcmp(argv[1], "share")) share(model);
  else fuzz(argv[2], argc - 3, argv + 3);
  buildsys_model_free(model);
  puts("done");
}
