// Continuous batching. Each step gives every running sequence its next token, and spends the rest of a budget of tokens
// on prompts, in the order of their arrival. When the cache is full the youngest sequence gives up its blocks, and is
// computed again later.
#include "engine.h"

// From the last block back, so that a kept prefix is dropped from its end.
static void release_table(struct blocks* blocks, struct numbers* table) {
  while (table->count) release_block(blocks, table->data[--table->count]);
}

void release_blocks(buildsys_engine* engine, struct sequence* sequence) {
  release_table(&engine->blocks, &sequence->table);
  release_table(&engine->source_blocks, &sequence->source_table);
  sequence->computed = sequence->scheduled = sequence->published = 0;
  sequence->prefix = 0;
}

// With an encoder, a token's keys depend on more than the tokens before it.
static bool shares_prefixes(const buildsys_engine* engine) {
  return !engine->options.no_prefix_sharing && !engine->encoder.model;
}

void publish_blocks(buildsys_engine* engine, struct sequence* sequence) {
  int32_t block_tokens = engine->blocks.block_tokens;
  for (; shares_prefixes(engine) && sequence->published < sequence->computed / block_tokens; sequence->published++) {
    const int32_t* tokens = sequence->tokens.data + sequence->published * block_tokens;
    sequence->prefix = publish_block(&engine->blocks, sequence->table.data[sequence->published], sequence->prefix, tokens);
  }
}

// The last token is always computed, since its logits are needed.
static void share_prefix(buildsys_engine* engine, struct sequence* sequence) {
  struct blocks* blocks = &engine->blocks;
  while (shares_prefixes(engine) && sequence->computed + blocks->block_tokens < sequence->tokens.count) {
    int32_t block = find_block(blocks, sequence->prefix, sequence->tokens.data + sequence->computed);
    if (block == NO_BLOCK) return;
    share_block(blocks, block);
    sequence->table.data[sequence->table.count++] = block;
    sequence->prefix = blocks->rows[block].prefix;
    sequence->computed += blocks->block_tokens;
    sequence->published++;
  }
}

static void fill_table(struct blocks* blocks, struct numbers* table, int32_t count) {
  while (table->count < count) table->data[table->count++] = take_block(blocks);
}

void preempt_youngest(buildsys_engine* engine) {
  struct sequence* sequence = engine->running.last;
  remove_from(&engine->running, sequence);
  release_blocks(engine, sequence);
  sequence->next = engine->waiting.first;
  engine->waiting.first = sequence;
  if (!engine->waiting.count++) engine->waiting.last = sequence;
  engine->preemptions++;
}

// Gives every running sequence blocks for all its tokens. The oldest always gets them, as none outgrows the whole cache.
static void make_room(buildsys_engine* engine) {
  for (struct sequence* sequence = engine->running.first; sequence; sequence = sequence->next) {
    int32_t needed = blocks_for(engine, sequence->tokens.count);
    while (needed - sequence->table.count > engine->blocks.free_count) {
      bool is_itself = engine->running.last == sequence;
      preempt_youngest(engine);
      if (is_itself) return;
    }
    fill_table(&engine->blocks, &sequence->table, needed);
  }
}

static buildsys_status prepare_to_admit(buildsys_engine* engine, struct sequence* sequence) {
  TRY(reserve_numbers(&sequence->table, blocks_for(engine, sequence->prompt_count + sequence->settings.max_tokens)));
  if (!engine->encoder.model) return BUILDSYS_OK;
  if (!sequence->source_length) TRY(encode(engine, sequence, false));
  return reserve_numbers(&sequence->source_table, blocks_for(engine, sequence->source_length));
}

// A block is left for each running sequence to grow into, or admitting one would soon preempt it again.
static bool takes_blocks(buildsys_engine* engine, struct sequence* sequence) {
  int32_t needed = blocks_for(engine, sequence->tokens.count), source_needed = blocks_for(engine, sequence->source_length);
  share_prefix(engine, sequence);
  if (needed - sequence->table.count + engine->running.count > engine->blocks.free_count ||
      source_needed > engine->source_blocks.free_count) {
    release_blocks(engine, sequence);
    return false;
  }
  fill_table(&engine->blocks, &sequence->table, needed);
  fill_table(&engine->source_blocks, &sequence->source_table, source_needed);
  return true;
}

static int32_t spend(struct sequence* sequence, int32_t budget) {
  return sequence->scheduled = (int32_t)least_of(sequence->tokens.count - sequence->computed, budget);
}

static void admit(buildsys_engine* engine, int32_t budget) {
  struct sequence* sequence;
  while ((sequence = engine->waiting.first) && budget && engine->running.count < engine->options.max_running) {
    // A step has room for one source. A sequence from a failed step comes back alone.
    if (engine->encoding || (sequence->runs_alone && budget < engine->options.step_tokens)) return;
    buildsys_status status = prepare_to_admit(engine, sequence);
    if (!status && !takes_blocks(engine, sequence)) return;
    if (!status && engine->encoder.model) status = encode(engine, sequence, true);
    remove_from(&engine->waiting, sequence);
    if (status) {
      fail_sequence(engine, sequence, status);
      continue;
    }
    if (engine->encoder.model) engine->encoding = sequence;
    push_last(&engine->running, sequence);
    engine->shared_tokens += sequence->computed;
    budget -= spend(sequence, budget);
    if (sequence->runs_alone) return;
  }
}

// The device feeds a token to the next step by itself, but the host needs it for penalties and to compute it again. The
// encoder's output has one buffer, and a failure can be traced only if one sequence has the device to itself.
bool may_run_ahead(const buildsys_engine* engine) {
  const struct sequence* waiting = engine->waiting.first;
  if (!engine->model->driver->mark || engine->encoding || (waiting && (engine->encoder.model || waiting->runs_alone))) return false;
  int32_t needed = 0;
  FOR_SEQUENCES(sequence, engine->running) {
    if (sequence->runs_alone || has_penalties(sequence)) return false;
    needed += blocks_for(engine, sequence->tokens.count) - sequence->table.count;
  }
  return needed <= engine->blocks.free_count;
}

bool schedule(buildsys_engine* engine) {
  int64_t preemptions = engine->preemptions;
  int32_t budget = engine->options.step_tokens;
  make_room(engine);
  FOR_SEQUENCES(sequence, engine->running)
    if (sequence->runs_alone) return spend(sequence, budget);
  // Only the youngest can be in the middle of its prompt, so no sequence that decodes goes without.
  FOR_SEQUENCES(sequence, engine->running) budget -= spend(sequence, budget);
  if (preemptions == engine->preemptions) admit(engine, budget);
  FOR_SEQUENCES(sequence, engine->running)
    if (sequence->scheduled) return true;
  return false;
}
