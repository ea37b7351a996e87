// The C half of overhead.py: binds 16 floats and runs, a million times.
#include <buildsys_runtime.h>
#include <stdio.h>
#include <time.h>

int main(int argc, char** argv) {
  enum { RUNS = 1000000 };
  buildsys_model* model;
  buildsys_context* context;
  float x[16] = {0};
  buildsys_tensor input = {x, BUILDSYS_HOST, BUILDSYS_FLOAT32, 1, (int64_t[]){16}};
  int failed = argc != 2 || buildsys_load(argv[1], NULL, &model) || buildsys_context_create(model, &context);
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int i = 0; i < RUNS && !failed; i++) failed = buildsys_set_input(context, 0, &input) || buildsys_run(context);
  clock_gettime(CLOCK_MONOTONIC, &end);
  double nanoseconds = (double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec);
  if (failed) fprintf(stderr, "error: %s\n", buildsys_error_message());
  else printf("a run from C: %.0f ns\n", nanoseconds / RUNS);
  return failed;
}
