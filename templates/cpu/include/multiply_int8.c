#include "multiply_int8.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#ifdef __AMX_TILE__
#include "dot_tiles.h"
#else
#include "dot_vectors.h"
#endif

void multiply_int8_strip(int rows, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                          int32_t* c, int64_t c_stride, bool accumulate, Backlog* backlog, int int16_terms) {
  dot_strip(true, rows, columns, depth, (const char*)a, a_stride, b, c, c_stride, accumulate, backlog);
}

#else
// More rows would leave no registers for two steps of weights and their 16-bit products.
enum { BLOCK_ROWS = 3, QUAD = 4, STEPS_A_TURN = LINE_BYTES / 2 };

#define ROLLED _Pragma("GCC unroll 1")

typedef int16_t Shorts __attribute__((vector_size(VECTOR_LANES * 4)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(VECTOR_LANES * 4)));

// Each result is the sum of two neighbouring products.
INLINE Integers multiply_shorts(Shorts a, Shorts b) {
  Integers acc;
#if defined(__AVX2__)
  __asm__("vpmaddwd %2, %1, %0" : "=v"(acc) : "v"(a), "v"(b));
#elif defined(__SSE2__)
  __asm__("pmaddwd %2, %0" : "=x"(acc) : "0"((Integers)a), "x"(b));
#else
  UNROLL for (int i = 0; i < VECTOR_LANES; ++i) acc[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
#endif
  return acc;
}

#ifdef __AVX2__
// The same for uint8 times int8. It saturates, so it is only given weights small enough that it cannot.
INLINE Shorts multiply_pairs(Integers a, Integers b) {
  Shorts acc;
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(acc) : "v"(a), "v"(b));
  return acc;
}
#endif

INLINE void add_to(Integers* sum, Integers term) {
  *sum += term;
  PIN(*sum);
}

INLINE void add_eight_steps(int int16_terms, int rows, int vectors, Integers acc[][ROW_VECTORS], const uint8_t* a,
                            int64_t a_stride, const int8_t* b, int64_t group) {
  Integers weights[2][ROW_VECTORS];
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int v = 0; v < vectors; ++v)
      weights[half][v] = *(const Integers*)(b + (half * GROUP_COLUMNS + column_offset(v * VECTOR_LANES, group)) * QUAD);
  }
#ifdef __AVX2__
  const Shorts ones = 1 + (Shorts){0};
  UNROLL for (int r = 0; r < rows && int16_terms > 1; ++r) {
    const Integers first = spread(a + r * a_stride), second = spread(a + r * a_stride + QUAD);
    UNROLL for (int v = 0; v < vectors; ++v) {
      const Shorts early = multiply_pairs(first, weights[0][v]), late = multiply_pairs(second, weights[1][v]);
      if (int16_terms == 2) add_to(&acc[r][v], multiply_shorts(early, ones));
      add_to(&acc[r][v], multiply_shorts(int16_terms == 2 ? late : early + late, ones));
    }
  }
#endif
  // Any weights will do if the even and the odd bytes are each widened to 16 bits.
  UNROLL for (int half = 0; half < 2 && int16_terms == 1; ++half) {
    Shorts even[ROW_VECTORS], odd[ROW_VECTORS];
    UNROLL for (int v = 0; v < vectors; ++v) {
      even[v] = (Shorts)((UnsignedShorts)weights[half][v] << 8) >> 8;
      odd[v] = (Shorts)weights[half][v] >> 8;
    }
    UNROLL for (int r = 0; r < rows; ++r) {
      const UnsignedShorts left = (UnsignedShorts)spread(a + r * a_stride + half * QUAD);
      UNROLL for (int v = 0; v < vectors; ++v) add_to(&acc[r][v], multiply_shorts((Shorts)(left & 255), even[v]));
      UNROLL for (int v = 0; v < vectors; ++v) add_to(&acc[r][v], multiply_shorts((Shorts)(left >> 8), odd[v]));
    }
  }
}

INLINE void multiply_block(int int16_terms, int rows, int vectors, int first, int64_t depth, const uint8_t* a, int64_t a_stride,
                           const Panel* panel, int64_t skipped, int32_t* c, int64_t c_stride, bool accumulate) {
  const int64_t group = panel->group / QUAD, pace = panel->pace;
  const int8_t* b = (const int8_t*)panel->data + column_offset(first, group) * QUAD;
  const char* ahead = (const char*)panel->ahead + column_offset(first, group) * QUAD + skipped * pace;
  Integers acc[BLOCK_ROWS][ROW_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) acc[r][v] = accumulate ? ((Integers*)(c + r * c_stride))[v] : (Integers){0};
  }
  for (; depth > 0; depth -= STEPS_A_TURN, ahead += pace) {
    prefetch_groups(vectors, ahead, group * QUAD);
    // Only in the fastest form does the loop's overhead matter.
    if (int16_terms == 4) {
      UNROLL for (int step = 0; step < STEPS_A_TURN; step += 8, a += 8, b += 8 * GROUP_COLUMNS)
        add_eight_steps(4, rows, vectors, acc, a, a_stride, b, group);
    } else {
      ROLLED for (int step = 0; step < STEPS_A_TURN; step += 8, a += 8, b += 8 * GROUP_COLUMNS)
        add_eight_steps(int16_terms, rows, vectors, acc, a, a_stride, b, group);
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Integers*)(c + r * c_stride))[v] = acc[r][v];
  }
}

#define BLOCK(r, v) \
  if (r <= BLOCK_ROWS)      \
  multiply_block(int16_terms, r, v, first, depth, a + above * a_stride, a_stride, b, above ? depth / STEPS_A_TURN : 0, c + above * c_stride + first, c_stride, accumulate)

INLINE void multiply_blocks(int height, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                            int32_t* c, int64_t c_stride, bool accumulate, int int16_terms) {
  for (int first = 0; first < columns; first += ROW_VECTORS * VECTOR_LANES) {
    for (int above = 0; above < height; above += BLOCK_ROWS) {
      const int rows = height - above < BLOCK_ROWS ? height - above : BLOCK_ROWS;
      ANY_BLOCK(BLOCK)
    }
  }
}

void multiply_int8_strip(int rows, int columns, int64_t depth, const uint8_t* a, int64_t a_stride, const Panel* b,
                          int32_t* c, int64_t c_stride, bool accumulate, Backlog* backlog, int int16_terms) {
#ifdef __AVX2__
  if (int16_terms == 4) multiply_blocks(rows, columns, depth, a, a_stride, b, c, c_stride, accumulate, 4);
  else if (int16_terms == 2) multiply_blocks(rows, columns, depth, a, a_stride, b, c, c_stride, accumulate, 2);
  else
#endif
  multiply_blocks(rows, columns, depth, a, a_stride, b, c, c_stride, accumulate, 1);
}
#endif
