// Quantised weights, in the layout `panels` of ir/weight_layouts.py.
#pragma once
#include "multiply.h"

enum { BYTES_AHEAD = 2048 };

// Each pointer is at a group's first step. The next group is `group_words` further in `words`, and `group_blocks` in the others.
// Without a table of zero points, all are `zero`.
typedef struct {
  const int32_t* words;
  const float *scales, *float_zeros;
  const uint8_t* byte_zeros;
  float zero;
  int64_t group_words, group_blocks;
} QuantisedPanel;

INLINE Floats zero_points(const QuantisedPanel* b, int64_t block) {
  typedef uint8_t Bytes __attribute__((vector_size(VECTOR_LANES), aligned(1), may_alias));
  if (b->float_zeros) return *(const Floats*)(b->float_zeros + block);
  if (!b->byte_zeros) return b->zero - (Floats){0};
  return __builtin_convertvector(__builtin_convertvector(*(const Bytes*)(b->byte_zeros + block), Integers), Floats);
}
