// The micro-kernel for bfloat16s, whose accumulators are floats.
#pragma once
#include "words.h"

// As multiply_strip, for operands in words. `a` must be finite up to the end of its last line.
void multiply_bf16_strip(int rows, int columns, int64_t depth, const bfloat16* a, int64_t a_stride, const Panel* b,
                           float* c, int64_t c_stride, bool accumulate, Backlog* backlog);
