// Float products whose weights are stored in 8 or 4 bits, as `Contract.weight_bits` describes.
#pragma once
#include "multiply.h"

enum { SCALED_STEPS = 32 };

// `words` and `scales` point at a group's first step. Both go on for `depth` steps before the next group begins.
typedef struct {
  const int32_t* words;
  const float* scales;
  int64_t depth;
} NarrowPanel;

INLINE Floats weights_at(int bits, Integers words, int position) {
  return __builtin_convertvector(words << (32 - bits * (position + 1)) >> (32 - bits), Floats);
}

// Writes the weights as floats, in groups of `steps` by GROUP_COLUMNS.
INLINE void widen_panel(int bits, int columns, int64_t steps, NarrowPanel b, float* widened) {
  for (int column = 0; column < columns; column += VECTOR_LANES) {
    const int32_t* words = b.words + column_offset(column, b.depth * bits / 32 * GROUP_COLUMNS);
    const float* scales = b.scales + column_offset(column, b.depth / SCALED_STEPS * GROUP_COLUMNS);
    float* place = widened + column_offset(column, steps * GROUP_COLUMNS);
    for (int64_t step = 0; step < steps; step += 32 / bits, words += GROUP_COLUMNS) {
      const Floats scale = *(const Floats*)(scales + step / SCALED_STEPS * GROUP_COLUMNS);
      const Integers word = *(const Integers*)words;
      UNROLL for (int i = 0; i < 32 / bits; ++i) *(Floats*)(place + (step + i) * GROUP_COLUMNS) = weights_at(bits, word, i) * scale;
    }
  }
}

// As multiply_strip for one row, which uses each weight once and so is not worth a widened copy.
INLINE void multiply_narrow_row(int bits, int columns, int64_t steps, const float* a, NarrowPanel b, float* c, bool accumulate) {
  enum { VECTORS = GROUP_COLUMNS / VECTOR_LANES, CHAINS = 2, AHEAD = 2048 };
  for (int column = 0; column < columns; column += GROUP_COLUMNS) {
    const Integers* words = (const Integers*)(b.words + column * b.depth * bits / 32);
    const Floats* scales = (const Floats*)(b.scales + column * b.depth / SCALED_STEPS);
    Floats totals[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) totals[v] = accumulate ? ((Floats*)(c + column))[v] : (Floats){0};
    for (int64_t first = 0; first < steps; first += SCALED_STEPS, scales += VECTORS) {
      Floats sums[CHAINS][VECTORS] = {0};
      __builtin_prefetch((const char*)scales + AHEAD / bits);
      for (int step = 0; step < SCALED_STEPS; step += 32 / bits, words += VECTORS) {
        __builtin_prefetch((const char*)words + AHEAD);
        UNROLL for (int i = 0; i < 32 / bits; ++i) {
          UNROLL for (int v = 0; v < VECTORS; ++v) sums[i % CHAINS][v] += a[first + step + i] * weights_at(bits, words[v], i);
        }
      }
      UNROLL for (int v = 0; v < VECTORS; ++v) totals[v] += (sums[0][v] + sums[1][v]) * scales[v];
    }
    UNROLL for (int v = 0; v < VECTORS; ++v) ((Floats*)(c + column))[v] = totals[v];
  }
}
