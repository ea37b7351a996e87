// Integer dot products of quantised weights with a left operand that is rounded to int8, with a scale for each block of K.
#pragma once
#include "quantised_panel.h"

// Without x86's byte multiplications, floats are faster.
#if defined(__AVX2__) || defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_BLOCK_DOTS 1
#else
#define HAS_BLOCK_DOTS 0
#endif

// A rounded row is a sequence of these, each followed by its block's int8 values.
typedef struct {
  float scale, sum;
} RoundedBlock;

INLINE int64_t rounded_bytes(int64_t steps, int block) { return steps + steps / block * sizeof(RoundedBlock); }

// A NaN or an infinity makes its block's scale one too, which then reaches every result of the row.
void round_row(const float* row, int64_t steps, int block, uint8_t* to);

// As multiply_strip, for rounded rows that lie end to end.
void multiply_blocks_strip(int bits, int block, int rows, int columns, int64_t steps, const uint8_t* a, const QuantisedPanel* b,
                           float* c, bool accumulate);
