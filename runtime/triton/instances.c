// Loads a model version and its instances. Instances on one device share one copy of the weights.
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../drivers/cpu_pool.h"
#include "backend.h"

#define DEFAULT_FILE "model.bundle"

struct loaded {
  struct loaded* next;
  int32_t place;  // the GPU that Triton gave its instances, or -1
  int32_t device;
  buildsys_model *model, *encoder;
};

struct version {
  triton_message* message;  // owns `config`
  struct json config;
  char path[PATH_MAX];
  pthread_mutex_t lock;
  struct loaded* loaded;
  struct queue queue;
  struct metrics metrics;
};

// The text of a parameter, or NULL if the configuration has none of that name.
static const char* text_parameter(struct json config, const char* key, char text[PATH_MAX]) {
  struct json value = json_member(json_member(json_member(config, "parameters"), key), "string_value");
  return json_text(value, text, PATH_MAX) ? text : NULL;
}

static buildsys_status number_parameter(struct json config, const char* key, int64_t most, int64_t* number) {
  char text[PATH_MAX], *end;
  if (!text_parameter(config, key, text)) return BUILDSYS_OK;
  errno = 0;
  *number = strtoll(text, &end, 10);
  if (!errno && end != text && !*end && *number >= 0 && *number <= most) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_ARGUMENT, "the parameter %s is '%s', but must be a number from 0 to %" PRId64, key, text,
              most);
}

// The instances divide the cores among them, because threads that outnumber the cores wait for each other.
static int64_t threads_of_an_instance(struct json config) {
  struct json groups = json_member(config, "instance_group");
  int64_t instances = 0;
  for (size_t i = 0; !json_is(json_item(groups, i), ""); i++) {
    // A group's count is for each of its GPUs, which Triton has listed by now. Other kinds of group have none.
    struct json group = json_item(groups, i);
    size_t places = 1;
    while (!json_is(json_item(json_member(group, "gpus"), places), "")) places++;
    instances += json_integer(json_member(group, "count")) * (int64_t)places;
  }
  int64_t threads = usable_threads() / (instances > 0 ? instances : 1);
  return threads ? threads : 1;
}

static bool is_decoupled(struct json config) {
  return json_is(json_member(json_member(config, "model_transaction_policy"), "decoupled"), "true");
}

static bool is_cuda(const char* target) { return !strncmp(target, "cuda", strlen("cuda")); }

// With no target asked for, an instance on a GPU prefers CUDA, and any other instance prefers anything else.
static buildsys_status load_preferred(const char* path, buildsys_load_options options, struct loaded* loaded) {
  const char* family;
  for (size_t i = 0; !options.target && (family = buildsys_backend(i)); i++) {
    if (is_cuda(family) && loaded->place < 0) continue;
    buildsys_load_options narrowed = options;
    narrowed.target = family;
    buildsys_status status = load_preferred(path, narrowed, loaded);
    if (status != BUILDSYS_UNAVAILABLE) return status;
  }
  if (loaded->place >= 0 && (!options.target || is_cuda(options.target))) options.device = loaded->place;
  loaded->device = options.device;
  return buildsys_load(path, &options, &loaded->model);
}

static struct json interface_of(struct json config, const buildsys_model* model) {
  size_t bytes;
  const char* text = buildsys_model_manifest(model, &bytes);
  struct json interface = {text, text + bytes};
  char entry[PATH_MAX];
  if (text_parameter(config, "entry", entry)) interface = json_member(json_member(interface, "entries"), entry);
  return interface;
}

static bool generates(struct json interface) { return json_is(json_member(interface, "task"), "\"generate\""); }

static buildsys_status choose_entry(const char* entry, const buildsys_load_options* options, struct loaded* loaded) {
  if (!entry || !strcmp(entry, buildsys_entry_name(loaded->model, 0))) return BUILDSYS_OK;
  buildsys_model* first = loaded->model;
  buildsys_status status = buildsys_load_entry(first, entry, options, &loaded->model);
  buildsys_model_free(first);
  return status;
}

static buildsys_status load_encoder(const buildsys_load_options* options, struct loaded* loaded) {
  const char* name;
  for (size_t i = 0; (name = buildsys_entry_name(loaded->model, i)); i++)
    if (!strcmp(name, "encoder")) return buildsys_load_entry(loaded->model, name, options, &loaded->encoder);
  return BUILDSYS_OK;
}

static buildsys_status load(const struct version* version, struct loaded* loaded) {
  struct json config = version->config;
  int64_t threads = threads_of_an_instance(config), device = 0;
  TRY(number_parameter(config, "threads", 1024, &threads));
  TRY(number_parameter(config, "device", 1023, &device));
  char texts[6][PATH_MAX];
  buildsys_load_options options = {
      .size = sizeof options,
      .threads = (int32_t)threads,
      .device = (int32_t)device,
      .target = text_parameter(config, "target", texts[0]),
      .sha256 = text_parameter(config, "sha256", texts[1]),
      .cpu_level = text_parameter(config, "cpu_level", texts[2]),
      .stitch = text_parameter(config, "stitch", texts[3]),
      .driver_library = text_parameter(config, "driver_library", texts[4]),
  };
  TRY(load_preferred(version->path, options, loaded));
  options.device = loaded->device;
  TRY(choose_entry(text_parameter(config, "entry", texts[5]), &options, loaded));
  return generates(interface_of(config, loaded->model)) ? load_encoder(&options, loaded) : BUILDSYS_OK;
}

static void free_loaded(struct loaded* loaded) {
  buildsys_model_free(loaded->encoder);
  buildsys_model_free(loaded->model);
  free(loaded);
}

// Instances on different devices load the file one after another, and it may have been replaced in between.
static buildsys_status check_same_bundle(const buildsys_model* earlier, const buildsys_model* model) {
  size_t earlier_bytes, bytes;
  const char *known = buildsys_model_manifest(earlier, &earlier_bytes), *text = buildsys_model_manifest(model, &bytes);
  if (bytes == earlier_bytes && !memcmp(known, text, bytes)) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_BUNDLE, "the bundle has changed since this version's other instances loaded it");
}

static buildsys_status share_or_load(struct version* version, int32_t place, struct loaded** found) {
  for (*found = version->loaded; *found; *found = (*found)->next)
    if ((*found)->place == place) return BUILDSYS_OK;
  ALLOCATE(*found, 1);
  **found = (struct loaded){.next = version->loaded, .place = place};
  buildsys_status status = load(version, *found);
  if (!status && version->loaded) status = check_same_bundle(version->loaded->model, (*found)->model);
  if (!status) return version->loaded = *found, BUILDSYS_OK;
  free_loaded(*found);
  return status;
}

// A version that does not fit the configuration fails to load, so the one before it goes on serving.
static buildsys_status check_names(struct json config, const buildsys_model* model) {
  char name[PATH_MAX];
  size_t position, i;
  for (i = 0; json_text(json_member(json_item(json_member(config, "output"), i), "name"), name, sizeof name); i++)
    TRY(buildsys_find_output(model, name, &position));
  for (i = 0; json_text(json_member(json_item(json_member(config, "input"), i), "name"), name, sizeof name); i++)
    TRY(buildsys_find_input(model, name, &position));
  if (i == buildsys_input_count(model)) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_ARGUMENT, "the configuration lists %zu inputs, but the bundle takes %zu", i,
              buildsys_input_count(model));
}

// Triton's batcher takes no model that has a tensor with no axis but the batch.
static bool needs_own_queue(struct json config, const struct instance* instance) {
  const buildsys_model* model = instance->model;
  bool has_vector = false;
  for (size_t i = 0; i < buildsys_input_count(model); i++) has_vector |= buildsys_input_info(model, i)->rank == 1;
  for (size_t i = 0; i < buildsys_output_count(model); i++) has_vector |= buildsys_output_info(model, i)->rank == 1;
  return has_vector && instance->most_rows && json_is(json_member(config, "max_batch_size"), "0") &&
         !json_is(json_member(config, "dynamic_batching"), "");
}

// The state is in the instance's one context, so Triton must give the instance one sequence at a time.
static buildsys_status check_sequences(struct json config) {
  struct json sequences = json_member(config, "sequence_batching");
  if (!json_is(sequences, "") && json_is(json_member(sequences, "oldest"), "") &&
      json_is(json_member(config, "max_batch_size"), "0"))
    return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_ARGUMENT,
              "the bundle keeps state between runs, so it needs direct sequence_batching and a max_batch_size of 0");
}

static buildsys_status open_for_tensors(struct instance* instance, struct version* version, struct json interface) {
  struct json config = version->config;
  int64_t most_tokens = 0, most_rows = json_integer(json_member(config, "max_batch_size"));
  char text[PATH_MAX];
  TRY(check_names(config, instance->model));
  TRY(number_parameter(config, "batch_tokens", INT32_MAX, &most_tokens));
  ALLOCATE(instance->staging, buildsys_input_count(instance->model));
  TRY(buildsys_context_create(instance->model, &instance->context));
  if (buildsys_has_state(instance->model)) return check_sequences(config);
  TRY(read_batching(instance, interface, most_tokens));
  if (most_rows && most_rows < instance->most_rows) instance->most_rows = most_rows;
  if (!text_parameter(config, "max_waiting", text) && !needs_own_queue(config, instance)) return BUILDSYS_OK;
  return start_worker(instance, &version->queue);
}

static buildsys_status open_for_generating(struct instance* instance, const struct version* version, struct json interface,
                                           buildsys_model* encoder) {
  struct json config = version->config;
  if (!is_decoupled(config) || !json_is(json_member(config, "max_batch_size"), "0"))
    return fail(BUILDSYS_INVALID_ARGUMENT, "the bundle generates, so it needs a decoupled policy and a max_batch_size of 0");
  int64_t cache_tokens = 0, running = 0, step_tokens = 0, shares = 1;
  TRY(number_parameter(config, "cache_tokens", INT32_MAX, &cache_tokens));
  TRY(number_parameter(config, "max_running", INT32_MAX, &running));
  TRY(number_parameter(config, "step_tokens", INT32_MAX, &step_tokens));
  TRY(number_parameter(config, "share_prefixes", 1, &shares));
  buildsys_engine_options options = {
      .size = sizeof options,
      .cache_tokens = cache_tokens,
      .max_running = (int32_t)running,
      .max_waiting = (int32_t)version->queue.limit,
      .step_tokens = (int32_t)step_tokens,
      .no_prefix_sharing = !shares,
      .encoder = encoder,
  };
  return start_generator(instance, interface, &options);
}

static buildsys_status open_instance(struct instance* instance) {
  triton_model* model;
  void* state;
  const char* name;
  int kind;
  int32_t place;
  TRITON(TRITONBACKEND_ModelInstanceModel(instance->handle, &model));
  TRITON(TRITONBACKEND_ModelInstanceName(instance->handle, &name));
  TRITON(TRITONBACKEND_ModelInstanceKind(instance->handle, &kind));
  TRITON(TRITONBACKEND_ModelInstanceDeviceId(instance->handle, &place));
  TRITON(TRITONBACKEND_ModelState(model, &state));
  struct version* version = state;
  struct loaded* loaded;
  pthread_mutex_lock(&version->lock);
  buildsys_status status = share_or_load(version, kind == TRITON_KIND_GPU ? place : -1, &loaded);
  pthread_mutex_unlock(&version->lock);
  TRY(status);
  instance->model = loaded->model;
  instance->gpu = is_cuda(buildsys_model_target(loaded->model)) ? loaded->device : -1;
  instance->metrics = &version->metrics;
  int64_t most_bytes = 0;
  TRY(number_parameter(version->config, "max_request_bytes", INT64_MAX, &most_bytes));
  instance->most_request_bytes = (uint64_t)most_bytes;
  struct json interface = interface_of(version->config, instance->model);
  TRY(generates(interface) ? open_for_generating(instance, version, interface, loaded->encoder)
                           : open_for_tensors(instance, version, interface));
  char report[MESSAGE_BYTES];
  snprintf(report, sizeof report, "%s runs %s on %s", name, buildsys_model_target(instance->model),
           buildsys_model_device(instance->model));
  log_failure(TRITONSERVER_LogMessage(TRITON_LOG_INFO, __FILE__, __LINE__, report));
  return from_triton(TRITONBACKEND_ModelInstanceSetState(instance->handle, instance));
}

static void close_instance(struct instance* instance) {
  if (!instance) return;
  if (instance->queue) stop_worker(instance);
  if (instance->generator) stop_generator(instance->generator);
  buildsys_context_free(instance->context);
  for (size_t i = 0; instance->staging && i < buildsys_input_count(instance->model); i++) {
    free(instance->staging[i][BUILDSYS_HOST].data);
    buildsys_deallocate(instance->model, instance->staging[i][BUILDSYS_DEVICE].data);
  }
  free(instance->staging);
  free(instance->padding.in_input);
  free(instance->padding.in_output);
  free(instance);
}

static buildsys_status open_version(triton_model* model, struct version* version) {
  const char *name, *folder, *text;
  int artifact_kind;
  uint64_t number;
  size_t bytes;
  TRITON(TRITONBACKEND_ModelRepository(model, &artifact_kind, &folder));
  TRITON(TRITONBACKEND_ModelName(model, &name));
  TRITON(TRITONBACKEND_ModelVersion(model, &number));
  TRITON(TRITONBACKEND_ModelConfig(model, TRITON_CONFIG_VERSION, &version->message));
  TRITON(TRITONSERVER_MessageSerializeToJson(version->message, &text, &bytes));
  version->config = (struct json){text, text + bytes};
  struct json policy = json_member(json_member(version->config, "dynamic_batching"), "default_queue_policy");
  int64_t most_waiting = json_integer(json_member(policy, "max_queue_size"));
  TRY(number_parameter(version->config, "max_waiting", INT32_MAX, &most_waiting));
  version->queue.limit = (size_t)most_waiting;
  char file[NAME_MAX + 1], sha256[65];
  bool named = json_text(json_member(version->config, "default_model_filename"), file, sizeof file) && *file;
  if (snprintf(version->path, PATH_MAX, "%s/%" PRIu64 "/%s", folder, number, named ? file : DEFAULT_FILE) >= PATH_MAX)
    return fail(BUILDSYS_INVALID_ARGUMENT, "the path of the model's folder is too long");
  TRY(hash_bundle(version->path, sha256));
  open_metrics(&version->metrics, name, sha256, is_decoupled(version->config));
  return from_triton(TRITONBACKEND_ModelSetState(model, version));
}

static void close_version(struct version* version) {
  if (!version) return;
  close_metrics(&version->metrics);
  for (struct loaded* loaded; (loaded = version->loaded); free_loaded(loaded)) version->loaded = loaded->next;
  if (version->message) log_failure(TRITONSERVER_MessageDelete(version->message));
  pthread_mutex_destroy(&version->lock);
  pthread_mutex_destroy(&version->queue.lock);
  pthread_cond_destroy(&version->queue.changed);
  free(version);
}

triton_error* TRITONBACKEND_ModelInitialize(triton_model* model) {
  struct version* version = calloc(1, sizeof *version);
  if (!version) return to_triton(fail_memory());
  pthread_mutex_init(&version->lock, NULL);
  pthread_mutex_init(&version->queue.lock, NULL);
  pthread_cond_init(&version->queue.changed, NULL);
  triton_error* error = to_triton(open_version(model, version));
  if (error) close_version(version);
  return error;
}

triton_error* TRITONBACKEND_ModelFinalize(triton_model* model) {
  void* version = NULL;
  triton_error* error = TRITONBACKEND_ModelState(model, &version);
  close_version(version);
  return error;
}

triton_error* TRITONBACKEND_ModelInstanceInitialize(triton_instance* handle) {
  struct instance* instance = calloc(1, sizeof *instance);
  if (!instance) return to_triton(fail_memory());
  instance->handle = handle;
  triton_error* error = to_triton(open_instance(instance));
  if (error) close_instance(instance);
  return error;
}

triton_error* TRITONBACKEND_ModelInstanceFinalize(triton_instance* handle) {
  void* instance = NULL;
  triton_error* error = TRITONBACKEND_ModelInstanceState(handle, &instance);
  close_instance(instance);
  return error;
}
