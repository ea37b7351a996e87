#include "blocks.h"

#include <stdlib.h>
#include <string.h>

buildsys_status open_blocks(struct blocks* blocks, int32_t count, int32_t block_tokens, int32_t most_kept) {
  *blocks = (struct blocks){count, block_tokens, count, .most_kept = most_kept};
  blocks->empty = blocks->oldest = blocks->newest = NO_BLOCK;
  ALLOCATE(blocks->rows, count);
  ALLOCATE(blocks->buckets, count);
  ALLOCATE(blocks->tokens, (size_t)count * (size_t)block_tokens);
  for (int32_t i = 0; i < count; i++) blocks->buckets[i] = NO_BLOCK;
  return BUILDSYS_OK;
}

void close_blocks(struct blocks* blocks) {
  free(blocks->rows);
  free(blocks->buckets);
  free(blocks->tokens);
}

static int32_t* tokens_of(const struct blocks* blocks, int32_t number) {
  return blocks->tokens + (size_t)number * (size_t)blocks->block_tokens;
}

static size_t token_bytes(const struct blocks* blocks) { return (size_t)blocks->block_tokens * sizeof *blocks->tokens; }

static int32_t* bucket_of(const struct blocks* blocks, uint64_t parent, const int32_t* tokens) {
  return &blocks->buckets[crc32_extend((uint32_t)parent, (const uint8_t*)tokens, token_bytes(blocks)) % (uint32_t)blocks->count];
}

static void stop_keeping(struct blocks* blocks, int32_t number) {
  const struct block* block = &blocks->rows[number];
  *(block->older == NO_BLOCK ? &blocks->oldest : &blocks->rows[block->older].newer) = block->newer;
  *(block->newer == NO_BLOCK ? &blocks->newest : &blocks->rows[block->newer].older) = block->older;
  blocks->kept--;
}

static int32_t evict_oldest(struct blocks* blocks) {
  int32_t number = blocks->oldest;
  int32_t* link = bucket_of(blocks, blocks->rows[number].parent, tokens_of(blocks, number));
  while (*link != number) link = &blocks->rows[*link].next;
  *link = blocks->rows[number].next;
  stop_keeping(blocks, number);
  return number;
}

int32_t take_block(struct blocks* blocks) {
  int32_t number = blocks->empty;
  if (number != NO_BLOCK) blocks->empty = blocks->rows[number].next;
  else if (blocks->untouched < blocks->count && blocks->kept <= blocks->most_kept) number = blocks->untouched++;
  else number = evict_oldest(blocks);
  blocks->rows[number] = (struct block){.users = 1};
  blocks->free_count--;
  return number;
}

void release_block(struct blocks* blocks, int32_t number) {
  struct block* block = &blocks->rows[number];
  if (--block->users) return;
  blocks->free_count++;
  if (!block->prefix) {
    block->next = blocks->empty;
    blocks->empty = number;
    return;
  }
  block->older = blocks->newest;
  block->newer = NO_BLOCK;
  *(blocks->newest == NO_BLOCK ? &blocks->oldest : &blocks->rows[blocks->newest].newer) = number;
  blocks->newest = number;
  blocks->kept++;
}

int32_t find_block(const struct blocks* blocks, uint64_t parent, const int32_t* tokens) {
  int32_t number = *bucket_of(blocks, parent, tokens);
  while (number != NO_BLOCK &&
         (blocks->rows[number].parent != parent || memcmp(tokens_of(blocks, number), tokens, token_bytes(blocks))))
    number = blocks->rows[number].next;
  return number;
}

void share_block(struct blocks* blocks, int32_t number) {
  if (blocks->rows[number].users++) return;
  stop_keeping(blocks, number);
  blocks->free_count--;
}

uint64_t publish_block(struct blocks* blocks, int32_t number, uint64_t parent, const int32_t* tokens) {
  int32_t twin = find_block(blocks, parent, tokens);
  if (twin != NO_BLOCK) return blocks->rows[twin].prefix;
  struct block* block = &blocks->rows[number];
  int32_t* bucket = bucket_of(blocks, parent, tokens);
  memcpy(tokens_of(blocks, number), tokens, token_bytes(blocks));
  block->parent = parent;
  block->next = *bucket;
  *bucket = number;
  return block->prefix = ++blocks->prefixes;
}
