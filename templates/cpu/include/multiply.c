#include "multiply.h"

// `rows` and `vectors` are constants at each call, which keeps the sums in registers.
INLINE void add_outer_product(int rows, int vectors, Floats sums[][ROW_VECTORS], const float* a, int64_t a_stride,
                              const float* b, int64_t group) {
  Floats line[ROW_VECTORS];
  UNROLL for (int v = 0; v < vectors; ++v) line[v] = *(const Floats*)(b + column_offset(v * VECTOR_LANES, group));
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] += a[r * a_stride] * line[v];
  }
}

INLINE void multiply_block(int rows, int vectors, int first, int64_t depth, const float* a, int64_t a_stride,
                           const Panel* panel, float* c, int64_t c_stride, bool accumulate) {
  const int64_t stride = panel->stride, group = panel->group, pace = panel->pace;
  const float* b = (const float*)panel->data + column_offset(first, group);
  const char* ahead = (const char*)panel->ahead + column_offset(first, group) * sizeof *b;
  Floats sums[STRIP_ROWS][ROW_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = accumulate ? ((Floats*)(c + r * c_stride))[v] : (Floats){0};
  }
  for (; depth >= 4; depth -= 4, ahead += pace) {
    prefetch_groups(vectors, ahead, group * sizeof *b);
    UNROLL for (int step = 0; step < 4; ++step, ++a, b += stride) add_outer_product(rows, vectors, sums, a, a_stride, b, group);
  }
  for (; depth > 0; --depth, ++a, b += stride) add_outer_product(rows, vectors, sums, a, a_stride, b, group);
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Floats*)(c + r * c_stride))[v] = sums[r][v];
  }
}

#define BLOCK(r, v) multiply_block(r, v, first, depth, a, a_stride, b, c + first, c_stride, accumulate)

void multiply_strip(int rows, int columns, int64_t depth, const float* a, int64_t a_stride, const Panel* b, float* c,
                    int64_t c_stride, bool accumulate) {
  for (int first = 0; first < columns; first += ROW_VECTORS * VECTOR_LANES) { ANY_BLOCK(BLOCK) }
}
