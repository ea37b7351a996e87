// Integer dot products of quantised weights with a left operand that is rounded to int8, with a scale for each block of K.
#pragma once
#include "quantised_panel.h"

// Without x86's byte multiplications, floats are faster.
#ifdef __AVX2__
enum { HAS_BLOCK_DOTS = true };
#else
enum { HAS_BLOCK_DOTS = false };
#endif

// A rounded row is a sequence of these, each followed by its block's int8 values.
typedef struct {
  float scale, sum;
} RoundedBlock;

INLINE int64_t rounded_bytes(int64_t steps, int block) { return steps + steps / block * sizeof(RoundedBlock); }

// A NaN or an infinity makes its block's scale one too, which then reaches every result of the row.
INLINE void round_row(const float* row, int64_t steps, int block, uint8_t* to) {
  for (; steps > 0; steps -= block, row += block, to += sizeof(RoundedBlock) + block) {
    int32_t largest = 0, sum = 0;
    LANES for (int i = 0; i < block; ++i) {
      const int32_t size = reinterpret_uint32(row[i]) & 0x7FFFFFFF;
      largest = size > largest ? size : largest;
    }
    const float size = reinterpret_float32(largest), inverse = size > 0x1p-120f ? 127 / size : 0;
    LANES for (int i = 0; i < block; ++i) {
      // The addition rounds to the nearest, and leaves the integer in the low bits.
      const int32_t value = reinterpret_uint32(row[i] * inverse + 0x1.8p23f) - 0x4B400000;
      to[sizeof(RoundedBlock) + i] = (uint8_t)value, sum += value;
    }
    *(RoundedBlock*)to = (RoundedBlock){size / 127, (float)sum};
  }
}

// As multiply_strip, for rounded rows that lie end to end.
void multiply_blocks_strip(int bits, int block, int rows, int columns, int64_t steps, const uint8_t* a, const QuantisedPanel* b,
                           float* c, bool accumulate);
