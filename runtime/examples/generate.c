// Continues a prompt of token ids twice in one batch, greedily and by sampling. Prints each answer's number and token.
//   make runtime
//   cc runtime/examples/generate.c -Iruntime/include -Lbuild -lbuildsys_runtime -Wl,-rpath,build -o build/generate
//   build/generate build/chat.bundle 6403 1980 253 655
#include <buildsys_runtime.h>
#include <stdio.h>
#include <stdlib.h>

static void check(buildsys_status status) {
  if (status == BUILDSYS_OK) return;
  fprintf(stderr, "error: %s\n", buildsys_error_message());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 3) return fputs("usage: generate BUNDLE TOKEN...\n", stderr), 2;
  buildsys_model* model;
  buildsys_engine* engine;
  check(buildsys_load(argv[1], NULL, &model));
  check(buildsys_engine_create(model, NULL, &engine));

  int32_t prompt[argc - 2];
  for (int i = 2; i < argc; i++) prompt[i - 2] = atoi(argv[i]);
  buildsys_request request = {.size = sizeof request, .prompt = prompt, .prompt_count = (size_t)argc - 2, .max_tokens = 16};
  uint64_t greedy, sampled;
  check(buildsys_engine_add(engine, &request, &greedy));
  request.temperature = 0.8f, request.seed = 1;
  check(buildsys_engine_add(engine, &request, &sampled));

  for (int unfinished = 2; unfinished;) {
    const buildsys_event* events;
    size_t count;
    check(buildsys_engine_step(engine, &events, &count));
    for (const buildsys_event* each = events; each < events + count; each++) {
      if (each->finish == BUILDSYS_FAILED) return fprintf(stderr, "error: %s\n", each->message), 1;
      printf("%d %d\n", each->request == sampled, each->token);
      unfinished -= each->finish != BUILDSYS_GOES_ON;
    }
  }

  buildsys_engine_free(engine);
  buildsys_model_free(model);
}
