// The micro-kernel for 8-bit integers. Its sums are exact.
#pragma once
#include "multiply.h"

// As multiply_strip, but each column of `b` holds 4 steps side by side, and steps are read up to a multiple of 8.
// `short_sums` is how many products may be added in 16 bits, as `Contract.short_sums` says.
void multiply_bytes_strip(int rows, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                          int32_t* c, int64_t c_stride, bool accumulate, int short_sums);
