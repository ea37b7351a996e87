// Which requests share a run. Where rows are proved independent, they may differ in their number of rows. Where the
// manifest has `padding`, they may differ in length too, and the shorter ones are padded.
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "backend.h"

// A CPU is fastest while a layer's activations stay in its cache.
#define CPU_TOKENS 2048
#define DEVICE_TOKENS 32768

static bool has_dimension(struct json tensors, size_t position, struct json dimension) {
  struct json extent = json_item(json_member(json_item(tensors, position), "shape"), 1);
  size_t bytes = (size_t)(dimension.end - dimension.start);
  return (size_t)(extent.end - extent.start) == bytes && !memcmp(extent.start, dimension.start, bytes);
}

buildsys_status read_batching(struct instance* instance, struct json interface, int64_t most_tokens) {
  const char* name = buildsys_model_target(instance->model);
  struct json batching = json_member(interface, "batching"), target = json_member(json_member(interface, "targets"), name);
  char text[PATH_MAX];
  if (!json_is(json_member(batching, "independent_rows"), "true")) return BUILDSYS_OK;
  bool is_named = json_text(json_member(batching, "dim"), text, sizeof text);
  int64_t most_rows = is_named ? json_integer(json_member(json_member(json_member(target, "dims"), text), "max")) : 0;
  instance->most_rows = most_rows ? most_rows : INT32_MAX;
  if (json_text(json_member(batching, "request_rows"), text, sizeof text)) TRY(buildsys_find_input(instance->model, text, &instance->rows_input));

  struct json found = json_member(target, "padding"), dimension = json_member(found, "dimension");
  struct padding* padding = &instance->padding;
  if (!json_text(json_member(found, "mask"), text, sizeof text)) return BUILDSYS_OK;
  if (buildsys_find_input(instance->model, text, &padding->mask)) return BUILDSYS_OK;  // as with an escaped name
  size_t inputs = buildsys_input_count(instance->model), outputs = buildsys_output_count(instance->model);
  ALLOCATE(padding->in_input, inputs);
  ALLOCATE(padding->in_output, outputs);
  for (size_t i = 0; i < inputs; i++) padding->in_input[i] = has_dimension(json_member(interface, "inputs"), i, dimension);
  for (size_t i = 0; i < outputs; i++)
    padding->in_output[i] = has_dimension(json_member(interface, "outputs"), i, dimension);
  padding->takes_padded = json_is(json_member(found, "takes_padded"), "true");
  padding->most_tokens = most_tokens ? most_tokens : strncmp(name, "cpu", strlen("cpu")) ? DEVICE_TOKENS : CPU_TOKENS;
  // Padding that is skipped still takes memory. Padding that is computed must cost less than a run of its own.
  bool is_skipped = json_is(json_member(found, "is_skipped"), "true");
  padding->most_added = is_skipped ? 3 * padding->most_tokens : padding->most_tokens / 16;
  return BUILDSYS_OK;
}

buildsys_status copy_whole(const struct input* input, char* to) {
  struct piece piece;
  for (uint32_t i = 0; i < input->pieces; i++, to += piece.bytes) {
    TRY(piece_of(input, i, &piece));
    if (piece.bytes) memcpy(to, piece.data, piece.bytes);
  }
  return BUILDSYS_OK;
}

static buildsys_status check_mask(const struct instance* instance, struct job* job) {
  const struct input* mask = &job->inputs[instance->padding.mask];
  size_t width = buildsys_dtype_bytes(buildsys_input_info(instance->model, instance->padding.mask)->dtype);
  size_t step = instance->padding.takes_padded ? width * (size_t)job->length : width;
  const uint64_t one = 1;  // Its first bytes are a 1 of any integer type.
  char* values = malloc(mask->bytes);
  if (!values) return fail_memory();
  buildsys_status status = copy_whole(mask, values);
  job->may_grow = !status;
  for (size_t at = 0; job->may_grow && at < mask->bytes; at += step) job->may_grow = !memcmp(values + at, &one, width);
  free(values);
  return status;
}

buildsys_status find_length(const struct instance* instance, struct job* job) {
  const struct input* mask = &job->inputs[instance->padding.mask];
  if (!instance->padding.in_input || !job->rows || mask->rank != 2 || !mask->bytes) return BUILDSYS_OK;
  for (size_t i = 0; i < buildsys_input_count(instance->model); i++) {
    const struct input* input = &job->inputs[i];
    if (!instance->padding.in_input[i]) continue;
    if (input->rank < 2 || input->shape[1] != mask->shape[1]) return BUILDSYS_OK;
    for (uint32_t number = 0; number < input->pieces; number++) {
      struct piece piece;
      TRY(piece_of(input, number, &piece));
      if (piece.memory == TRITON_MEMORY_GPU) return BUILDSYS_OK;
    }
  }
  job->length = mask->shape[1];
  return check_mask(instance, job);
}

static bool agree_in_shape(const struct instance* instance, const struct job* a, const struct job* b) {
  for (size_t i = 0; i < buildsys_input_count(instance->model); i++) {
    const struct input *x = &a->inputs[i], *y = &b->inputs[i];
    uint32_t free_axes = a->length && instance->padding.in_input[i] ? 2 : 1;
    if (x->rank != y->rank || !a->length != !b->length) return false;
    if (memcmp(x->shape + free_axes, y->shape + free_axes, (x->rank - free_axes) * sizeof *x->shape)) return false;
  }
  return true;
}

static bool may_join(const struct instance* instance, const struct job* batch, size_t size, const struct job* job) {
  if (!batch->rows || !job->rows || !agree_in_shape(instance, batch, job)) return false;
  if (instance->rows_input && job->rows != batch->rows) return false;
  int64_t rows = job->rows, tokens = job->rows * job->length, longest = job->length;
  for (const struct job* each = batch; each < batch + size; each++) {
    rows += each->rows, tokens += each->rows * each->length;
    if (each->length > longest) longest = each->length;
  }
  if (rows > instance->most_rows) return false;
  if (rows * longest == tokens) return true;
  for (const struct job* each = batch; each < batch + size; each++)
    if (each->length < longest && !each->may_grow) return false;
  return (job->length == longest || job->may_grow) && tokens <= instance->padding.most_tokens &&
         rows * longest - tokens <= instance->padding.most_added;
}

size_t gather_batch(const struct instance* instance, struct job* jobs, size_t count) {
  size_t size = 1;
  for (size_t i = 1; i < count; i++) {
    if (!may_join(instance, jobs, size, &jobs[i])) continue;
    struct job joining = jobs[i];
    memmove(jobs + size + 1, jobs + size, (i - size) * sizeof *jobs);
    jobs[size++] = joining;
  }
  return size;
}

int64_t padded_length(const struct job* jobs, size_t count) {
  int64_t longest = jobs->length;
  bool differ = false;
  for (const struct job* job = jobs; job < jobs + count; job++) {
    differ |= job->length != jobs->length;
    if (job->length > longest) longest = job->length;
  }
  return differ ? longest : 0;
}

// Inputs but the mask repeat their last token. Zeros could make a NaN, which a weight of zero would not hide.
buildsys_status copy_padded(const struct instance* instance, const struct job* job, size_t position, int64_t length,
                            char* to) {
  size_t own = job->inputs[position].bytes / (size_t)job->rows, token = own / (size_t)job->length;
  TRY(copy_whole(&job->inputs[position], to));
  for (size_t row = (size_t)job->rows, whole = token * (size_t)length; row--;) {
    char* start = memmove(to + row * whole, to + row * own, own);
    if (position == instance->padding.mask) memset(start + own, 0, whole - own);
    else for (size_t at = own; at < whole; at += token) memcpy(start + at, start + own - token, token);
  }
  return BUILDSYS_OK;
}
