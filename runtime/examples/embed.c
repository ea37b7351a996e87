// Runs a text encoder such as MiniLM on "hello world", and prints the start of the first token's embedding.
//   make runtime
//   cc runtime/examples/embed.c -Iruntime/include -Lbuild -lbuildsys_runtime -Wl,-rpath,build -o build/embed
//   build/embed build/minilm.bundle
#include <buildsys_runtime.h>
#include <stdio.h>
#include <stdlib.h>

static void check(buildsys_status status) {
  if (status == BUILDSYS_OK) return;
  fprintf(stderr, "error: %s\n", buildsys_error_message());
  exit(1);
}

int main(int argc, char** argv) {
  buildsys_model* model;
  buildsys_context* context;
  check(buildsys_load(argc > 1 ? argv[1] : "build/minilm.bundle", NULL, &model));
  check(buildsys_context_create(model, &context));

  const char* names[] = {"input_ids", "attention_mask", "token_type_ids"};
  int64_t shape[] = {1, 4}, tokens[][4] = {{101, 7592, 2088, 102}, {1, 1, 1, 1}, {0, 0, 0, 0}};
  for (int i = 0; i < 3; i++) {
    size_t position;
    check(buildsys_find_input(model, names[i], &position));
    check(
        buildsys_set_input(context, position, &(buildsys_tensor){tokens[i], BUILDSYS_HOST, BUILDSYS_INT64, 2, shape}));
  }
  check(buildsys_run(context));

  buildsys_tensor output;
  float start[4];
  check(buildsys_get_output(context, 0, &output));
  check(buildsys_copy(model, start, BUILDSYS_HOST, output.data, output.memory, sizeof start));
  printf("%s: %f %f %f %f\n", buildsys_model_target(model), start[0], start[1], start[2], start[3]);

  buildsys_context_free(context);
  buildsys_model_free(model);
}
