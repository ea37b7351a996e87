// run_from_files BUNDLE FOLDER: reads each input from FOLDER/inN, and writes each output to FOLDER/outN.
// Such a file holds the shape, as int64, and then the elements.
#include <buildsys_runtime.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_BYTES = 1 << 24 };

static void check(buildsys_status status) {
  if (status == BUILDSYS_OK) return;
  fprintf(stderr, "%s\n", buildsys_error_message());
  exit(1);
}

static FILE* open_numbered(const char* folder, const char* stem, size_t number, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s%zu", folder, stem, number);
  FILE* file = fopen(path, mode);
  if (!file) abort();
  return file;
}

int main(int argc, char** argv) {
  buildsys_model* model;
  buildsys_context* context;
  if (argc != 3) return 2;
  check(buildsys_load(argv[1], &(buildsys_load_options){.size = sizeof(buildsys_load_options), .threads = 2}, &model));
  check(buildsys_context_create(model, &context));
  for (size_t i = 0; i < buildsys_input_count(model); i++) {
    const buildsys_tensor_info* info = buildsys_input_info(model, i);
    int64_t* words = malloc(MOST_BYTES);
    if (!fread(words, 1, MOST_BYTES, open_numbered(argv[2], "in", i, "rb"))) return 2;
    check(buildsys_set_input(context, i, &(buildsys_tensor){words + info->rank, BUILDSYS_HOST, info->dtype, info->rank, words}));
  }
  check(buildsys_run(context));
  for (size_t i = 0; i < buildsys_output_count(model); i++) {
    buildsys_tensor output;
    check(buildsys_get_output(context, i, &output));
    size_t bytes = buildsys_dtype_bytes(output.dtype);
    for (size_t axis = 0; axis < output.rank; axis++) bytes *= (size_t)output.shape[axis];
    FILE* file = open_numbered(argv[2], "out", i, "wb");
    fwrite(output.shape, sizeof(int64_t), output.rank, file);
    fwrite(output.data, 1, bytes, file);
    fclose(file);
  }
  return 0;
}
