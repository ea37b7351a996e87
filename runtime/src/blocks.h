// The blocks of a paged KV cache: which are in use, and which hold a prefix that another sequence could share.
#pragma once

#include "support.h"

#define NO_BLOCK (-1)

struct block {
  int32_t users, older, newer;  // The last two link the blocks that only keep a prefix, by when they were last used.
  int32_t next;                 // in its bucket if it has a prefix; otherwise among the empty blocks
  // A prefix is a number that is never used again. So two blocks with one `parent` and the same tokens hold the same
  // keys and values for certain, whatever the hash function does.
  uint64_t prefix, parent;
};

struct blocks {
  int32_t count, block_tokens, free_count;
  int32_t untouched;        // Blocks from this one on were never used, so host memory for them is not resident.
  int32_t kept, most_kept;  // Past that many kept prefixes, the oldest is dropped rather than a new block touched.
  int32_t empty, oldest, newest;
  uint64_t prefixes;
  struct block* rows;
  int32_t *buckets, *tokens;
};

buildsys_status open_blocks(struct blocks* blocks, int32_t count, int32_t block_tokens, int32_t most_kept);
void close_blocks(struct blocks* blocks);

// There must be a free one.
int32_t take_block(struct blocks* blocks);
void release_block(struct blocks* blocks, int32_t number);

// The block that holds `tokens` after the prefix `parent`, which is 0 at the start of a sequence; or NO_BLOCK.
int32_t find_block(const struct blocks* blocks, uint64_t parent, const int32_t* tokens);
void share_block(struct blocks* blocks, int32_t number);

// Lets later sequences find a full block. Returns the prefix that ends with it.
uint64_t publish_block(struct blocks* blocks, int32_t number, uint64_t parent, const int32_t* tokens);
