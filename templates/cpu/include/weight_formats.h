// Float GEMMs whose weights are in a format of ir/weight_formats.py. The kernel defines WEIGHT_BITS and WEIGHT_BLOCK
// before it includes this, and WEIGHT_CODES if the format has them.
#pragma once
#include "quantised_panel.h"

enum { IN_WORD = 32 / WEIGHT_BITS, FIELD = (1 << WEIGHT_BITS) - 1 };

// The field at `step` of each word, less its zero point. Each byte of a word has one of four consecutive steps.
INLINE Floats weights_at(Integers words, int step, Floats zero, const QuantisedPanel* b) {
  const int shift = step % 4 * 8 + step / 4 * WEIGHT_BITS;
#ifdef WEIGHT_CODES
  static const float codes[FIELD + 1] = {WEIGHT_CODES};
  Floats weights;
#ifdef __AVX512F__
  if (WEIGHT_BITS == 4) {
    __asm__("vpermps %2, %1, %0" : "=v"(weights) : "v"(words >> shift), "v"(*(const Floats*)codes));
    return weights;
  }
#endif
  UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) weights[lane] = codes[words[lane] >> shift & FIELD];
  return weights;
#else
  if (b->float_zeros) return __builtin_convertvector(words >> shift & FIELD, Floats) - zero;
  // Under the exponent of 2^(23 - place), the bits from `place` on count whole numbers. That saves a conversion and most shifts.
  const int place = shift % 16;
  const Integers power = (Integers){0} + ((127 + 23 - place) << 23);
  return (Floats)((words >> (shift - place) & FIELD << place) | power) - ((Floats)power + zero);
#endif
}

// Writes the weights as floats, in groups of `steps` by GROUP_COLUMNS.
INLINE void dequantise_panel(int columns, int64_t steps, const QuantisedPanel* b, float* floats) {
  for (int column = 0; column < columns; column += VECTOR_LANES) {
    const int32_t* words = b->words + column_offset(column, b->group_words);
    float* place = floats + column_offset(column, steps * GROUP_COLUMNS);
    for (int64_t first = 0, block = column_offset(column, b->group_blocks); first < steps; first += WEIGHT_BLOCK, block += GROUP_COLUMNS) {
      const Floats scale = *(const Floats*)(b->scales + block), zero = zero_points(b, block);
      for (int step = 0; step < WEIGHT_BLOCK; step += IN_WORD, words += GROUP_COLUMNS, place += IN_WORD * GROUP_COLUMNS) {
        const Integers word = *(const Integers*)words;
        __builtin_prefetch((const char*)words + BYTES_AHEAD);
        UNROLL for (int i = 0; i < IN_WORD; ++i) *(Floats*)(place + i * GROUP_COLUMNS) = weights_at(word, i, zero, b) * scale;
      }
    }
  }
}

// As multiply_strip for one row, which uses each weight once and so is not worth a dequantised copy.
INLINE void multiply_quantised_row(int columns, int64_t steps, const float* a, const QuantisedPanel* b, float* c, bool accumulate) {
  enum { CHAINS = 4 };
  for (int column = 0; column < columns; column += VECTOR_LANES) {
    const int32_t* words = b->words + column_offset(column, b->group_words);
    Floats total = accumulate ? *(Floats*)(c + column) : (Floats){0};
    for (int64_t first = 0, block = column_offset(column, b->group_blocks); first < steps; first += WEIGHT_BLOCK, block += GROUP_COLUMNS) {
      const Floats zero = zero_points(b, block);
      Floats acc[CHAINS] = {0};
      __builtin_prefetch((const char*)(b->scales + block) + BYTES_AHEAD / WEIGHT_BITS);
      for (int step = 0; step < WEIGHT_BLOCK; step += IN_WORD, words += GROUP_COLUMNS) {
        const Integers word = *(const Integers*)words;
        __builtin_prefetch((const char*)words + BYTES_AHEAD);
        UNROLL for (int i = 0; i < IN_WORD; ++i) acc[i % CHAINS] += a[first + step + i] * weights_at(word, i, zero, b);
      }
      total += (acc[0] + acc[1] + (acc[2] + acc[3])) * *(const Floats*)(b->scales + block);
    }
    *(Floats*)(c + column) = total;
  }
}
