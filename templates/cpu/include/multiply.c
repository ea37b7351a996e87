#include "multiply.h"

// STRIP_ROWS x VECTORS accumulators, VECTORS of b and one broadcast fill the register file.
#if defined(__AVX512F__)
enum { WIDTH = 16, VECTORS = 4 };
#elif defined(__AVX2__)
enum { WIDTH = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { WIDTH = 4, VECTORS = 4 };
#else
enum { WIDTH = 4, VECTORS = 2 };
#endif

typedef float vector __attribute__((vector_size(WIDTH * sizeof(float)), aligned(4), may_alias));

INLINE void add_outer_product(int rows, int vectors, vector sums[][VECTORS], const float* a, int64_t a_stride, const float* b) {
  vector line[VECTORS];
  UNROLL for (int v = 0; v < vectors; ++v) line[v] = ((const vector*)b)[v];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] += a[r * a_stride] * line[v];
  }
}

// `rows` and `vectors` are constants at each call, which keeps the sums in registers.
INLINE void multiply_block(int rows, int vectors, int64_t depth, const float* a, int64_t a_stride, const float* b,
                           int64_t b_stride, float* c, int64_t c_stride, bool accumulate, const float* ahead) {
  vector sums[STRIP_ROWS][VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = accumulate ? ((vector*)(c + r * c_stride))[v] : (vector){0};
  }
  for (; depth >= 4; depth -= 4, ahead += 16) {
    __builtin_prefetch(ahead, 0, 2);
    UNROLL for (int step = 0; step < 4; ++step, ++a, b += b_stride) add_outer_product(rows, vectors, sums, a, a_stride, b);
  }
  for (; depth > 0; --depth, ++a, b += b_stride) add_outer_product(rows, vectors, sums, a, a_stride, b);
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((vector*)(c + r * c_stride))[v] = sums[r][v];
  }
}

#define BLOCK(r, v) \
  case r: multiply_block(r, v, depth, a, a_stride, b + first, b_stride, c + first, c_stride, accumulate, ahead); break;
#define ANY_ROWS(v) \
  switch (rows) { BLOCK(1, v) BLOCK(2, v) BLOCK(3, v) BLOCK(4, v) BLOCK(5, v) BLOCK(6, v) }

void multiply_strip(int rows, int columns, int64_t depth, const float* a, int64_t a_stride, const float* b,
                    int64_t b_stride, float* c, int64_t c_stride, bool accumulate, const float* ahead) {
  for (int first = 0; first < columns; first += VECTORS * WIDTH) {
#ifdef __AVX512F__
    if (columns <= 16) ANY_ROWS(1) else if (columns <= 32) ANY_ROWS(2) else if (columns <= 48) ANY_ROWS(3) else
#endif
    ANY_ROWS(VECTORS)
  }
}
