// Turns rows of 32-bit words into a group of the micro-kernels' right operand.
#pragma once
#include "multiply.h"

// to[word][row] = from[row][word], for GROUP_COLUMNS rows of `words`, which is a multiple of that.
INLINE void transpose_group(const void* from, int words, void* to) {
  for (int top = 0; top < GROUP_COLUMNS; top += VECTOR_LANES) {
    for (int left = 0; left < words; left += VECTOR_LANES) {
      Floats square[VECTOR_LANES];
      UNROLL for (int i = 0; i < VECTOR_LANES; ++i) square[i] = *(const Floats*)((const float*)from + (top + i) * words + left);
      // Each round exchanges one bit of the row's number with that bit of the lane's.
      UNROLL for (int bit = 1; bit < VECTOR_LANES; bit *= 2) {
        UNROLL for (int i = 0; i < VECTOR_LANES; ++i) {
          if (i & bit) continue;
          const Floats upper = square[i], lower = square[i + bit];
          Floats first, second;
          UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) {
            first[lane] = lane & bit ? lower[lane ^ bit] : upper[lane];
            second[lane] = lane & bit ? lower[lane] : upper[lane ^ bit];
          }
          square[i] = first, square[i + bit] = second;
        }
      }
      UNROLL for (int i = 0; i < VECTOR_LANES; ++i) *(Floats*)((float*)to + (left + i) * GROUP_COLUMNS + top) = square[i];
    }
  }
}
