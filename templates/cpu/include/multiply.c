#include "multiply.h"

enum { STEPS_AHEAD = 8, MOST_VECTORS = 8 };

// `rows` and `vectors` are constants at each call, which keeps the accumulators in registers.
INLINE void add_outer_product(int rows, int vectors, Floats acc[][MOST_VECTORS], const float* a, int64_t a_stride,
                              const float* b, int64_t group) {
  Floats line[MOST_VECTORS];
  UNROLL for (int v = 0; v < vectors; ++v) line[v] = *(const Floats*)(b + column_offset(v * VECTOR_LANES, group));
  // With AVX-512, a step takes four lines from L2, which is more than the processor fetches ahead by itself.
  UNROLL for (int v = 0; VECTOR_LANES == 16 && v < vectors; ++v) __builtin_prefetch(b + v * group + STEPS_AHEAD * GROUP_COLUMNS);
  UNROLL for (int r = 0; r < rows; ++r) add_multiple(vectors, acc[r], a[r * a_stride], line);
}

INLINE void multiply_block(int rows, int vectors, int first, int64_t depth, const float* a, int64_t a_stride,
                           const Panel* panel, int64_t stride, float* c, int64_t c_stride, bool accumulate) {
  const int64_t group = panel->group, pace = panel->pace;
  const float* b = (const float*)panel->data + column_offset(first, group);
  const char* ahead = (const char*)panel->ahead + column_offset(first, group) * sizeof *b;
  Floats acc[STRIP_ROWS][MOST_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) acc[r][v] = accumulate ? ((Floats*)(c + r * c_stride))[v] : (Floats){0};
  }
  for (; depth >= 4; depth -= 4, ahead += pace) {
    PIN_POINTER(a);
    PIN_POINTER(b);
    // A wide block is bound by its loads, which prefetches of the next panel would only compete with.
    if (vectors <= ROW_VECTORS) prefetch_groups(vectors, ahead, group * sizeof *b);
    UNROLL for (int step = 0; step < 4; ++step, ++a, b += stride) add_outer_product(rows, vectors, acc, a, a_stride, b, group);
  }
  for (; depth > 0; --depth, ++a, b += stride) add_outer_product(rows, vectors, acc, a, a_stride, b, group);
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Floats*)(c + r * c_stride))[v] = acc[r][v];
  }
}

// The usual stride is a constant, since address arithmetic would take issue slots from the multiply-adds.
#define STRIDED_BLOCK(r, v, stride) multiply_block(r, v, first, depth, a, a_stride, b, stride, c + first, c_stride, accumulate)
#define BLOCK(r, v) \
  if (r == STRIP_ROWS && v == ROW_VECTORS && b->stride == GROUP_COLUMNS) STRIDED_BLOCK(r, v, GROUP_COLUMNS); else STRIDED_BLOCK(r, v, b->stride)

void multiply_strip(int rows, int columns, int64_t depth, const float* a, int64_t a_stride, const Panel* b, float* c,
                    int64_t c_stride, bool accumulate) {
  int first = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // With one or two rows, only a wider block has enough accumulators to hide the latency of a multiply-add.
  for (; rows == 1 && first + 64 <= columns; first += 64) STRIDED_BLOCK(1, 8, b->stride);
  for (; rows <= 2 && first + 32 <= columns; first += 32) rows == 1 ? STRIDED_BLOCK(1, 4, b->stride) : STRIDED_BLOCK(2, 4, b->stride);
  for (; first + VECTOR_LANES < columns; first += ROW_VECTORS * VECTOR_LANES) { ANY_BLOCK(BLOCK) }
  if (first >= columns) return;
  // The other half of the last group is padding, as with 24 or 40 channels.
  ANY_ROWS(BLOCK, 1)
  for (int r = 0; !accumulate && r < rows; ++r) *(Floats*)(c + r * c_stride + first + VECTOR_LANES) = (Floats){0};
#else
  for (; first < columns; first += ROW_VECTORS * VECTOR_LANES) { ANY_BLOCK(BLOCK) }
#endif
}
