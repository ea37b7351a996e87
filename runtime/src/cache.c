// Sizes and allocates the paged KV cache.
#include <inttypes.h>

#include "engine.h"

// On the host, memory that only keeps prefixes stops growing at this many tokens.
enum { HOST_KEPT_TOKENS = 16384 };

static buildsys_status allocate_cache(buildsys_engine* engine, int64_t blocks, size_t* bytes) {
  engine->sizes[SIZE_BLOCKS] = blocks;
  TRY(bind_least_step(engine));
  TRY(prepare_shapes(engine->context));
  *bytes = 0;
  for (int64_t i = 0; i < engine->model->program.programs.rows->slots; i++) *bytes += engine->context->slots[i].bytes;
  return *bytes ? BUILDSYS_OK : fail_damaged("the model has no KV cache");
}

buildsys_status open_cache(buildsys_engine* engine) {
  const buildsys_model* model = engine->model;
  bool is_host = model->driver->uses_host_memory;
  int64_t block_tokens = engine->sizes[SIZE_BLOCK_TOKENS], sources = size_limit(engine, SIZE_SOURCES);
  int64_t longest = engine->sizes[SIZE_LENGTH] > sources ? engine->sizes[SIZE_LENGTH] : sources;
  int64_t blocks = (least_of(engine->options.cache_tokens, INT32_MAX) + block_tokens - 1) / block_tokens;
  size_t bytes, free_bytes;
  engine->context->state.needs_no_zeros = true;
  engine->context->turn = FIRST_TURN;
  if (!blocks) {
    TRY(allocate_cache(engine, 1, &bytes));
    TRY(model->driver->free_memory(model, &free_bytes));
    // The rest is for a step's activations, and on the host for all else that the machine does.
    blocks = (int64_t)((is_host ? free_bytes / 4 : free_bytes / 5 * 4) / bytes);
    for (int64_t i = 0; model->driver->largest_allocation && i < model->program.programs.rows->slots; i++)
      if (engine->context->slots[i].bytes)
        blocks = least_of(blocks, (int64_t)(model->driver->largest_allocation(model) / engine->context->slots[i].bytes));
    blocks = least_of(blocks, (engine->options.max_running + 1) * (int64_t)blocks_for(engine, longest));
    if (!blocks) return fail(BUILDSYS_OUT_OF_MEMORY, "the model leaves no memory for a KV cache");
  }
  blocks = least_of(blocks, size_limit(engine, SIZE_BLOCKS));
  buildsys_status status = allocate_cache(engine, blocks, &bytes);
  if (status == BUILDSYS_OUT_OF_MEMORY)
    return fail(status, "a KV cache of %" PRId64 " tokens does not fit: %s", blocks * block_tokens, buildsys_error_message());
  TRY(status);
  engine->max_length = (int32_t)least_of(engine->sizes[SIZE_LENGTH], blocks * block_tokens);
  int32_t most_kept = is_host && !engine->options.cache_tokens ? blocks_for(engine, HOST_KEPT_TOKENS) : (int32_t)blocks;
  if (sources) TRY(open_blocks(&engine->source_blocks, (int32_t)blocks, (int32_t)block_tokens, 0));
  return open_blocks(&engine->blocks, (int32_t)blocks, (int32_t)block_tokens, most_kept);
}

void close_cache(buildsys_engine* engine) {
  close_blocks(&engine->blocks);
  close_blocks(&engine->source_blocks);
}
