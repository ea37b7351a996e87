// The micro-kernel for processors whose vectors have a dot-product instruction.
#pragma once
#include "words.h"

INLINE void dot_block(bool is_int8, int rows, int vectors, int first, int64_t bytes, const char* a, int64_t a_stride,
                      const Panel* panel, Word* c, int64_t c_stride, bool accumulate) {
  const int64_t group = panel->group / (is_int8 ? 4 : 2), pace = panel->pace;
  const Word* b = (const Word*)panel->data + column_offset(first, group);
  const char* ahead = (const char*)panel->ahead + column_offset(first, group) * sizeof *b;
  Integers acc[STRIP_ROWS][ROW_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) acc[r][v] = accumulate ? ((Integers*)(c + r * c_stride))[v] : (Integers){0};
  }
  for (; bytes > 0; bytes -= 4 * sizeof *b, ahead += pace) {
    PIN_POINTER(a);
    PIN_POINTER(b);
    prefetch_groups(vectors, ahead, group * sizeof *b);
    UNROLL for (int step = 0; step < 4; ++step, a += sizeof *b, b += GROUP_COLUMNS) {
      Integers line[ROW_VECTORS];
      UNROLL for (int v = 0; v < vectors; ++v) line[v] = *(const Integers*)(b + column_offset(v * VECTOR_LANES, group));
      UNROLL for (int r = 0; r < rows; ++r) {
        const Integers left = *(const Word*)(a + r * a_stride) + (Integers){0};
        UNROLL for (int v = 0; v < vectors; ++v) {
          if (is_int8) dot_int8(&acc[r][v], left, line[v]);
          else dot_bf16(&acc[r][v], left, line[v]);
          PIN(acc[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Integers*)(c + r * c_stride))[v] = acc[r][v];
  }
}

#define DOT_BLOCK(r, v) dot_block(is_int8, r, v, first, bytes, a, a_stride, b, (Word*)c + first, c_stride, accumulate)

// K and the stride of `a` are in bytes.
INLINE void dot_strip(bool is_int8, int rows, int columns, int64_t bytes, const char* a, int64_t a_stride, const Panel* b,
                      void* c, int64_t c_stride, bool accumulate, Backlog* backlog) {
  for (int first = 0; first < columns; first += ROW_VECTORS * VECTOR_LANES) { ANY_BLOCK(DOT_BLOCK) }
}
