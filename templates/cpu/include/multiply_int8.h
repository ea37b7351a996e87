// The micro-kernel for 8-bit integers. Its accumulators are exact.
#pragma once
#include "words.h"

// As multiply_strip, for operands in words. `int16_terms` products may be added in 16 bits, as `Contract.int16_terms` says.
void multiply_int8_strip(int rows, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                          int32_t* c, int64_t c_stride, bool accumulate, Backlog* backlog, int int16_terms);
