#include "multiply_bf16.h"

#ifdef __AVX512BF16__
#ifdef __AMX_TILE__
#include "dot_tiles.h"
#else
#include "dot_vectors.h"
#endif

void multiply_bf16_strip(int rows, int columns, int64_t depth, const bfloat16* a, int64_t a_stride, const Panel* b,
                           float* c, int64_t c_stride, bool accumulate, Backlog* backlog) {
  dot_strip(false, rows, columns, 2 * depth, (const char*)a, 2 * a_stride, b, c, c_stride, accumulate, backlog);
}

#else
// Without dot-product instructions, `a` is widened a piece at a time, and `b` in the registers.
enum { PIECE = 512, WIDENED_STRIDE = PIECE + 16 };

INLINE void multiply_block(int rows, int vectors, int first, int64_t passed, int64_t depth, const float* a,
                           const Panel* panel, float* c, int64_t c_stride, bool accumulate) {
  const int64_t group = panel->group / 2, pace = panel->pace;
  const int32_t* b = (const int32_t*)panel->data + column_offset(first, group) + passed / 2 * GROUP_COLUMNS;
  const char* ahead = (const char*)panel->ahead + column_offset(first, group) * sizeof *b + passed / 8 * pace;
  Floats acc[STRIP_ROWS][ROW_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) acc[r][v] = accumulate ? ((Floats*)(c + r * c_stride))[v] : (Floats){0};
  }
  for (; depth > 0; depth -= 8, a += 8, b += 4 * GROUP_COLUMNS, ahead += pace) {
    prefetch_groups(vectors, ahead, group * sizeof *b);
    UNROLL for (int step = 0; step < 8; ++step) {
      Floats line[ROW_VECTORS];
      PIN_POINTER(b);  // Loading each word twice is cheaper than a register to keep it in.
      UNROLL for (int v = 0; v < vectors; ++v) {
        const Integers words = *(const Integers*)(b + step / 2 * GROUP_COLUMNS + column_offset(v * VECTOR_LANES, group));
        line[v] = (Floats)(step % 2 ? words & -65536 : words << 16);
      }
      UNROLL for (int r = 0; r < rows; ++r) add_multiple(vectors, acc[r], a[r * WIDENED_STRIDE + step], line);
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Floats*)(c + r * c_stride))[v] = acc[r][v];
  }
}

#define BLOCK(r, v) multiply_block(r, v, first, passed, steps, widened, b, c + first, c_stride, accumulate || passed)

void multiply_bf16_strip(int rows, int columns, int64_t depth, const bfloat16* a, int64_t a_stride, const Panel* b,
                           float* c, int64_t c_stride, bool accumulate, Backlog* backlog) {
  _Alignas(64) float widened[STRIP_ROWS * WIDENED_STRIDE];
  for (int64_t passed = 0; passed == 0 || passed < depth; passed += PIECE) {
    const int64_t steps = depth - passed < PIECE ? depth - passed : PIECE;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t step = 0; step < steps; step += 32) {
        WHOLE_LANES(32) for (int64_t lane = 0; lane < 32; ++lane)
          widened[row * WIDENED_STRIDE + step + lane] = widen_bfloat16(a[row * a_stride + passed + step + lane]);
      }
    }
    for (int first = 0; first < columns; first += ROW_VECTORS * VECTOR_LANES) { ANY_BLOCK(BLOCK) }
  }
}
#endif
