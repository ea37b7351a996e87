// Prometheus's metrics, with the names and buckets of buildsys_runtime/serving/metrics.py.
//
// Two versions of a model run side by side for a while, each with its own copy of this library, and Triton gives both the
// same series. Deleting one's handle would free the series under the other. So no handle is ever deleted, and a gauge is
// only added to, by what each version later takes back.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "backend.h"

static const double seconds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60};
static const double sizes[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512};

#define ERRORS(cause) {TRITON_COUNTER, "errors_total", "Requests that failed.", "cause", cause}
#define TOKENS(kind) {TRITON_COUNTER, "tokens_total", "Tokens that were read and generated.", "kind", kind}
#define UNLABELLED(kind, name, about) {kind, name, about, NULL, NULL}

static const struct series {
  int kind;
  const char *name, *about, *label, *value;
} all_series[METRIC_COUNT] = {
    [BUNDLE_INFO] = {TRITON_GAUGE, "bundle_info", "The bundle that is live.", "sha256", NULL},
    [REQUEST_SECONDS] = UNLABELLED(TRITON_HISTOGRAM, "request_seconds", "From a request's arrival to the end of its answer."),
    [RUN_SECONDS] = UNLABELLED(TRITON_HISTOGRAM, "run_seconds", "One run of a batch."),
    [BATCH_SIZE] = UNLABELLED(TRITON_HISTOGRAM, "batch_size", "Rows, texts or sequences in one run."),
    [QUEUE_LENGTH] = UNLABELLED(TRITON_GAUGE, "queue_length", "Requests that wait for their turn."),
    [INVALID_ERRORS] = ERRORS("invalid"),
    [BUSY_ERRORS] = ERRORS("busy"),
    [MEMORY_ERRORS] = ERRORS("out_of_memory"),
    [CANCELLED_ERRORS] = ERRORS("cancelled"),
    [INTERNAL_ERRORS] = ERRORS("internal"),
    [FIRST_TOKEN_SECONDS] = UNLABELLED(TRITON_HISTOGRAM, "first_token_seconds", "From a request's arrival to its first token."),
    [BETWEEN_TOKENS_SECONDS] = UNLABELLED(TRITON_HISTOGRAM, "between_tokens_seconds", "From one token to the next."),
    [PROMPT_TOKENS] = TOKENS("prompt"),
    [GENERATED_TOKENS] = TOKENS("generated"),
    [RUNNING_SEQUENCES] = UNLABELLED(TRITON_GAUGE, "running_sequences", "Sequences that are generating."),
    [CACHE_BLOCKS] = UNLABELLED(TRITON_GAUGE, "cache_blocks", "Blocks of the KV cache."),
    [CACHE_FREE_BLOCKS] = UNLABELLED(TRITON_GAUGE, "cache_free_blocks", "Those that no sequence holds."),
    [PREEMPTIONS] = UNLABELLED(TRITON_GAUGE, "preemptions", "How often this bundle's cache has run out."),
    [SHARED_TOKENS] = UNLABELLED(TRITON_GAUGE, "shared_tokens", "Prompt tokens that this bundle has found in its cache."),
};

uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

// As the lock file has it. An unpacked folder has none, and gets its manifest's.
buildsys_status hash_bundle(const char* path, char sha256[65]) {
  struct stat about;
  char name[PATH_MAX + sizeof "/manifest.json"];
  snprintf(name, sizeof name, "%s%s", path, !stat(path, &about) && S_ISDIR(about.st_mode) ? "/manifest.json" : "");
  FILE* file = fopen(name, "rbe");
  if (!file) return fail(BUILDSYS_INVALID_BUNDLE, "cannot read %s: %s", name, strerror(errno));
  struct sha256 hash = sha256_start();
  uint8_t piece[1 << 16];
  for (size_t bytes; (bytes = fread(piece, 1, sizeof piece, file));) sha256_add(&hash, (struct bytes){piece, bytes});
  sha256_finish(&hash, sha256);
  fclose(file);
  return BUILDSYS_OK;
}

static buildsys_status new_histogram(enum metric which, triton_family* family, const triton_parameter** labels,
                                     triton_metric** metric) {
  triton_metric_arguments* arguments;
  TRITON(TRITONSERVER_MetricArgsNew(&arguments));
  triton_error* error = which == BATCH_SIZE ? TRITONSERVER_MetricArgsSetHistogram(arguments, sizes, COUNT_OF(sizes))
                                            : TRITONSERVER_MetricArgsSetHistogram(arguments, seconds, COUNT_OF(seconds));
  if (!error) error = TRITONSERVER_MetricNewWithArgs(metric, family, labels, 1, arguments);
  log_failure(TRITONSERVER_MetricArgsDelete(arguments));
  return from_triton(error);
}

static buildsys_status open_series(enum metric which, const char* model, const char* sha256, triton_metric** metric) {
  const struct series* series = &all_series[which];
  if (series->kind == TRITON_HISTOGRAM && !TRITONSERVER_MetricObserve) return BUILDSYS_OK;
  char name[64];
  triton_family* family;
  snprintf(name, sizeof name, "buildsys_%s", series->name);
  TRITON(TRITONSERVER_MetricFamilyNew(&family, series->kind, name, series->about));
  triton_parameter* labels[2] = {TRITONSERVER_ParameterNew("model", TRITON_TEXT_PARAMETER, model)};
  size_t count = 1;
  if (series->label)
    labels[count++] = TRITONSERVER_ParameterNew(series->label, TRITON_TEXT_PARAMETER, series->value ? series->value : sha256);
  const triton_parameter** given = (const triton_parameter**)labels;
  buildsys_status status = series->kind == TRITON_HISTOGRAM ? new_histogram(which, family, given, metric)
                                                            : from_triton(TRITONSERVER_MetricNew(metric, family, given, count));
  while (count) TRITONSERVER_ParameterDelete(labels[--count]);
  return status;
}

// A server that was built without metrics refuses them, and still serves.
void open_metrics(struct metrics* metrics, const char* model, const char* sha256, bool generates) {
  buildsys_status status = BUILDSYS_OK;
  for (enum metric each = 0; !status && each < (generates ? METRIC_COUNT : FIRST_TOKEN_SECONDS); each++)
    status = open_series(each, model, sha256, &metrics->series[each]);
  log_failure(to_triton(status));
  measure(metrics, BUNDLE_INFO, 1);
}

void close_metrics(const struct metrics* metrics) { measure(metrics, BUNDLE_INFO, -1); }

void measure(const struct metrics* metrics, enum metric which, double value) {
  triton_metric* metric = metrics->series[which];
  if (!metric) return;
  log_failure((all_series[which].kind == TRITON_HISTOGRAM ? TRITONSERVER_MetricObserve : TRITONSERVER_MetricIncrement)(metric, value));
}

void measure_time(const struct metrics* metrics, enum metric which, uint64_t start, uint64_t end) {
  measure(metrics, which, (double)(end - start) * 1e-9);
}

void measure_request(const struct metrics* metrics, buildsys_status status, uint64_t arrival) {
  if (!status) measure_time(metrics, REQUEST_SECONDS, arrival, now());
  else if (status == BUILDSYS_INVALID_INPUT || status == BUILDSYS_INVALID_ARGUMENT) measure(metrics, INVALID_ERRORS, 1);
  else if (status == BUILDSYS_BUSY) measure(metrics, BUSY_ERRORS, 1);
  else measure(metrics, status == BUILDSYS_OUT_OF_MEMORY ? MEMORY_ERRORS : INTERNAL_ERRORS, 1);
}
