// Float GEMMs whose weights are in a format of ir/weight_formats.py. The kernel defines WEIGHT_BITS, WEIGHT_BLOCK,
// ZERO_POINT and UNPACK before it includes this.
#pragma once
#include "multiply.h"

enum { IN_WORD = 32 / WEIGHT_BITS };

// `words` and `scales` point at a group's first step. Both go on for `depth` steps before the next group begins.
typedef struct {
  const int32_t* words;
  const float* scales;
  int64_t depth;
} QuantisedPanel;

// One function for each element type gives the field at `position` of each word.
INLINE Floats unpack_signed(Integers words, int position) {
  return __builtin_convertvector(words << (32 - WEIGHT_BITS * (position + 1)) >> (32 - WEIGHT_BITS), Floats);
}

INLINE Floats weights_at(Integers words, int position) { return UNPACK(words, position) - (float)ZERO_POINT; }

// Writes the weights as floats, in groups of `steps` by GROUP_COLUMNS.
INLINE void dequantise_panel(int columns, int64_t steps, QuantisedPanel b, float* floats) {
  for (int column = 0; column < columns; column += VECTOR_LANES) {
    const int32_t* words = b.words + column_offset(column, b.depth * WEIGHT_BITS / 32 * GROUP_COLUMNS);
    const float* scales = b.scales + column_offset(column, b.depth / WEIGHT_BLOCK * GROUP_COLUMNS);
    float* place = floats + column_offset(column, steps * GROUP_COLUMNS);
    for (int64_t step = 0; step < steps; step += IN_WORD, words += GROUP_COLUMNS) {
      const Floats scale = *(const Floats*)(scales + step / WEIGHT_BLOCK * GROUP_COLUMNS);
      const Integers word = *(const Integers*)words;
      UNROLL for (int i = 0; i < IN_WORD; ++i) *(Floats*)(place + (step + i) * GROUP_COLUMNS) = weights_at(word, i) * scale;
    }
  }
}

// As multiply_strip for one row, which uses each weight once and so is not worth a dequantised copy.
INLINE void multiply_quantised_row(int columns, int64_t steps, const float* a, QuantisedPanel b, float* c, bool accumulate) {
  enum { VECTORS = GROUP_COLUMNS / VECTOR_LANES, CHAINS = 2, AHEAD = 2048 };
  for (int column = 0; column < columns; column += GROUP_COLUMNS) {
    const Integers* words = (const Integers*)(b.words + column * b.depth * WEIGHT_BITS / 32);
    const Floats* scales = (const Floats*)(b.scales + column * b.depth / WEIGHT_BLOCK);
    Floats totals[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) totals[v] = accumulate ? ((Floats*)(c + column))[v] : (Floats){0};
    for (int64_t first = 0; first < steps; first += WEIGHT_BLOCK, scales += VECTORS) {
      Floats acc[CHAINS][VECTORS] = {0};
      __builtin_prefetch((const char*)scales + AHEAD / WEIGHT_BITS);
      for (int step = 0; step < WEIGHT_BLOCK; step += IN_WORD, words += VECTORS) {
        __builtin_prefetch((const char*)words + AHEAD);
        UNROLL for (int i = 0; i < IN_WORD; ++i) {
          UNROLL for (int v = 0; v < VECTORS; ++v) acc[i % CHAINS][v] += a[first + step + i] * weights_at(words[v], i);
        }
      }
      UNROLL for (int v = 0; v < VECTORS; ++v) totals[v] += (acc[0][v] + acc[1][v]) * scales[v];
    }
    UNROLL for (int v = 0; v < VECTORS; ++v) ((Floats*)(c + column))[v] = totals[v];
  }
}
