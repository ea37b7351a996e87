// Embeds or reranks a packed batch of token ids. A bundle takes the model's padded inputs, which are made here.
#include <inttypes.h>
#include <stdlib.h>

#include "runtime.h"

struct batch {
  const int32_t *ids, *token_types;
  const int64_t* offsets;
  int64_t shape[2];  // padded
};

static const struct buffer_record* input_at(const buildsys_model* model, size_t position) {
  return &model->program.buffers.rows[model->inputs.buffers[position]];
}

static const struct buffer_record* input_for(const buildsys_model* model, int64_t role) {
  for (size_t i = 0; i < model->inputs.count; i++)
    if (input_at(model, i)->role == role) return input_at(model, i);
  return NULL;
}

static void range_of(const struct tables* program, const struct buffer_record* input, int64_t axis, int64_t range[2]) {
  const struct expression_record* extent = &program->expressions.rows[program->axes.rows[input->axes.first + axis].extent];
  bool varies = extent->operation == OPERATION_DIMENSION, is_fixed = extent->operation == OPERATION_CONSTANT;
  range[0] = varies ? program->dimensions.rows[extent->left].low : is_fixed ? extent->left : 0;
  range[1] = varies ? program->dimensions.rows[extent->left].high : is_fixed ? extent->left : INT32_MAX;
}

static buildsys_status find_shape(const buildsys_model* model, size_t texts, struct batch* batch) {
  const struct buffer_record* ids = input_for(model, ROLE_IDS);
  if (!ids || ids->axes.count != 2 || model->outputs.count != 1)
    return fail(BUILDSYS_INVALID_ARGUMENT, "the bundle was not built with `task: embed` or `task: rerank`");
  int64_t rows[2], lengths[2], shortest = INT64_MAX;
  range_of(&model->program, ids, 0, rows);
  range_of(&model->program, ids, 1, lengths);
  if (texts < (size_t)rows[0] || texts > (size_t)rows[1])
    return fail(BUILDSYS_INVALID_INPUT, "there are %zu texts, but must be from %" PRId64 " to %" PRId64, texts, rows[0], rows[1]);
  batch->shape[0] = (int64_t)texts;
  batch->shape[1] = lengths[0];
  for (size_t i = 0; i < texts; i++) {
    if (batch->offsets[i] < 0 || batch->offsets[i + 1] <= batch->offsets[i])
      return fail(BUILDSYS_INVALID_INPUT, "text %zu has no tokens: the offsets must rise from 0 or more", i);
    int64_t length = batch->offsets[i + 1] - batch->offsets[i];
    if (length > lengths[1])
      return fail(BUILDSYS_INVALID_INPUT, "text %zu has %" PRId64 " tokens, and the limit is %" PRId64, i, length, lengths[1]);
    if (batch->shape[1] < length) batch->shape[1] = length;
    if (shortest > length) shortest = length;
  }
  if (shortest >= batch->shape[1] || input_for(model, ROLE_MASK)) return BUILDSYS_OK;
  return fail(BUILDSYS_INVALID_INPUT, "the model has no mask, so every text must have %" PRId64 " tokens", batch->shape[1]);
}

static int32_t element_of(const struct batch* batch, int64_t role, int64_t text, int64_t position) {
  int64_t token = batch->offsets[text] + position;
  if (token >= batch->offsets[text + 1]) return 0;
  switch (role) {
    case ROLE_IDS: return batch->ids[token];
    case ROLE_POSITIONS: return (int32_t)position;
    case ROLE_TOKEN_TYPES: return batch->token_types ? batch->token_types[token] : 0;
    default: return 1;
  }
}

static buildsys_status bind_padded(buildsys_context* context, const struct batch* batch, size_t position, void* data) {
  const buildsys_tensor_info* info = &context->model->inputs.info[position];
  int64_t role = input_at(context->model, position)->role;
  if (role == ROLE_NONE) return fail(BUILDSYS_INVALID_ARGUMENT, "the input '%s' is not made from token ids", info->name);
  for (int64_t text = 0, i = 0; text < batch->shape[0]; text++) {
    for (int64_t place = 0; place < batch->shape[1]; place++, i++) {
      int32_t element = element_of(batch, role, text, place);
      if (info->dtype == BUILDSYS_INT64) ((int64_t*)data)[i] = element;
      else if (info->dtype == BUILDSYS_INT32) ((int32_t*)data)[i] = element;
      else if (role == ROLE_MASK && info->dtype == BUILDSYS_FLOAT32) ((float*)data)[i] = (float)element;
      else if (role == ROLE_MASK && buildsys_dtype_bytes(info->dtype) == 1) ((uint8_t*)data)[i] = (uint8_t)element;
      else return fail(BUILDSYS_INVALID_ARGUMENT, "the input '%s' is %s: bind it yourself", info->name, buildsys_dtype_name(info->dtype));
    }
  }
  return buildsys_set_input(context, position, &(buildsys_tensor){data, BUILDSYS_HOST, info->dtype, 2, batch->shape});
}

static buildsys_status run_padded(buildsys_context* context, const struct batch* batch, char* inputs, size_t input_bytes,
                                  float* results, size_t capacity) {
  for (size_t i = 0; i < context->model->inputs.count; i++) TRY(bind_padded(context, batch, i, inputs + i * input_bytes));
  TRY(buildsys_set_output(context, 0, results, capacity * sizeof *results, BUILDSYS_HOST));
  return buildsys_run(context);
}

buildsys_status buildsys_encode(buildsys_context* context, const int32_t* ids, const int32_t* token_types,
                                const int64_t* offsets, size_t texts, float* results, size_t capacity) {
  if (!context || !ids || !offsets || !results) return fail(BUILDSYS_INVALID_ARGUMENT, "buildsys_encode was given NULL");
  struct batch batch = {.ids = ids, .token_types = token_types, .offsets = offsets};
  TRY(find_shape(context->model, texts, &batch));
  size_t elements = texts * (size_t)batch.shape[1];
  char* inputs = calloc(elements + 1, sizeof(int64_t) * context->model->inputs.count);
  if (!inputs) return fail_memory();
  buildsys_status status = run_padded(context, &batch, inputs, elements * sizeof(int64_t), results, capacity);
  free(inputs);
  for (int64_t i = 0; i < context->model->program.buffers.count; i++) context->buffers[i].binding = (struct binding){0};
  context->shapes_ready = context->bindings_checked = false;
  return status;
}
