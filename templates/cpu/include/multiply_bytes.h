// The micro-kernel for 8-bit integers. Its sums are exact.
#pragma once
#include "words.h"

// As multiply_strip, for operands in words. `short_sums` products may be added in 16 bits, as `Contract.short_sums` says.
void multiply_bytes_strip(int rows, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                          int32_t* c, int64_t c_stride, bool accumulate, Backlog* backlog, int short_sums);
