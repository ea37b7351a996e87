// The micro-kernel behind every matrix product. It is compiled once, and the kernels around it choose the blocking.
#pragma once
#include "kernel.h"

enum { STRIP_ROWS = 6, PANEL_COLUMNS = 64 };

// c = a * b, or c += a * b, for at most STRIP_ROWS rows and PANEL_COLUMNS columns. Strides are in elements.
// Columns are read and written up to the next multiple of 16. A cache line from `ahead` on is prefetched every 4 steps.
void multiply_strip(int rows, int columns, int64_t depth, const float* a, int64_t a_stride, const float* b,
                    int64_t b_stride, float* c, int64_t c_stride, bool accumulate, const float* ahead);
