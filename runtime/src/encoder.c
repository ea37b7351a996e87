// The encoder of an encoder-decoder model: the bundle's entry point of that name, run once for each request.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

static bool is_mask(const buildsys_tensor_info* info) { return strstr(info->name, "mask"); }

static size_t encoded_bytes(const buildsys_engine* engine) {
  const buildsys_tensor_info* info = buildsys_input_info(engine->model, 2);
  return (size_t)(size_limit(engine, SIZE_SOURCES) * info->shape[2]) * buildsys_dtype_bytes(info->dtype);
}

buildsys_status open_encoder(buildsys_engine* engine) {
  struct encoder* encoder = &engine->encoder;
  if (!engine->options.encoder)
    return fail(BUILDSYS_INVALID_ARGUMENT, "the model attends to an encoder's output, so the engine needs that entry point");
  buildsys_model_retain(encoder->model = engine->options.encoder);
  const buildsys_tensor_info *given = buildsys_output_info(encoder->model, 0), *taken = buildsys_input_info(engine->model, 2);
  if (!taken || taken->rank != 3 || given->rank != 3 || given->dtype != taken->dtype || given->shape[2] != taken->shape[2] ||
      encoder->model->driver != engine->model->driver || encoder->model->device_number != engine->model->device_number)
    return fail(BUILDSYS_INVALID_ARGUMENT, "the encoder's first output, '%s', is not what the decoder takes", given->name);
  size_t sources = 0;
  for (size_t i = 0; i < buildsys_input_count(encoder->model); i++)
    if (!is_mask(buildsys_input_info(encoder->model, i))) encoder->source_input = i, sources++;
  if (sources != 1 || buildsys_shapes_depend_on_data(encoder->model))
    return fail(BUILDSYS_INVALID_ARGUMENT, "an encoder must have one input besides its mask, whose shape gives its output's");
  TRY(buildsys_context_create(encoder->model, &encoder->context));
  encoder->context->is_one_off = true;  // Each source has a length of its own.
  return buildsys_allocate(engine->model, encoded_bytes(engine), &encoder->encoded);
}

void close_encoder(buildsys_engine* engine) {
  buildsys_context_free(engine->encoder.context);
  buildsys_deallocate(engine->model, engine->encoder.encoded);
  buildsys_model_free(engine->encoder.model);
}

buildsys_status check_source(const buildsys_engine* engine, const buildsys_request* request) {
  const buildsys_tensor* source = request->source;
  if (!source != !engine->encoder.model)
    return fail(BUILDSYS_INVALID_INPUT, source ? "the model has no encoder to take a source" : "the model's encoder needs a source");
  if (!source) return BUILDSYS_OK;
  const buildsys_tensor_info* info = buildsys_input_info(engine->encoder.model, engine->encoder.source_input);
  if (source->memory != BUILDSYS_HOST || !source->data || source->dtype != info->dtype || source->rank != info->rank || source->rank < 2)
    return fail(BUILDSYS_INVALID_INPUT, "the source must be %s with %zu axes, on the host", buildsys_dtype_name(info->dtype), info->rank);
  int64_t elements = 1, most = least_of(size_limit(engine, SIZE_SOURCES), engine->sizes[SIZE_BLOCKS] * engine->sizes[SIZE_BLOCK_TOKENS]);
  for (size_t axis = 0; axis < source->rank; axis++) {
    int64_t extent = source->shape[axis], fixed = axis ? info->shape[axis] : 1;
    if (extent < 1 || (fixed >= 0 && extent != fixed) || extent > INT32_MAX || (elements *= extent) > INT32_MAX)
      return fail(BUILDSYS_INVALID_INPUT, "axis %zu of the source is %" PRId64 ", which does not fit its %s", axis, extent,
                  axis ? info->labels[axis] : "batch of 1");
  }
  bool is_tokens = source->rank == 2 && (source->dtype == BUILDSYS_INT64 || source->dtype == BUILDSYS_INT32);
  if (is_tokens && elements > most)
    return fail(BUILDSYS_INVALID_INPUT, "the prompt has %" PRId64 " tokens, and the encoder takes at most %" PRId64, elements, most);
  return BUILDSYS_OK;
}

// `ones` is wide enough for any type of mask, and has the length of the source's last axis.
static buildsys_status bind_and_run(buildsys_engine* engine, struct sequence* sequence, bool runs, char* ones) {
  const struct encoder* encoder = &engine->encoder;
  int64_t shape[] = {1, sequence->source.shape[sequence->source.rank - 1]};
  for (size_t i = 0; i < buildsys_input_count(encoder->model); i++) {
    const buildsys_tensor_info* info = buildsys_input_info(encoder->model, i);
    buildsys_tensor mask = {ones, BUILDSYS_HOST, info->dtype, 2, shape};
    for (int64_t place = 0; is_mask(info) && place < shape[1]; place++) {
      if (info->dtype == BUILDSYS_FLOAT32) ((float*)ones)[place] = 1;
      else ones[(size_t)place * buildsys_dtype_bytes(info->dtype)] = 1;
    }
    TRY(buildsys_set_input(encoder->context, i, is_mask(info) ? &mask : &sequence->source));
  }
  buildsys_tensor output;
  TRY(buildsys_get_output(encoder->context, 0, &output));
  int64_t length = output.shape[1];
  if (length < 1 || length > size_limit(engine, SIZE_SOURCES) || blocks_for(engine, length) > engine->source_blocks.count)
    return fail(BUILDSYS_INVALID_INPUT, "the encoder gives %" PRId64 " tokens, which the decoder's cache cannot hold", length);
  sequence->source_length = (int32_t)length;
  TRY(buildsys_set_output(encoder->context, 0, encoder->encoded, encoded_bytes(engine), memory_of(engine->model)));
  return runs ? buildsys_run(encoder->context) : BUILDSYS_OK;
}

buildsys_status encode(buildsys_engine* engine, struct sequence* sequence, bool runs) {
  int64_t* ones;
  ALLOCATE(ones, sequence->source.shape[sequence->source.rank - 1]);
  buildsys_status status = bind_and_run(engine, sequence, runs, (char*)ones);
  free(ones);
  return status;
}
