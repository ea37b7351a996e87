#include "multiply_blocks.h"

#ifdef __AVX2__
#include "instructions.h"

// Each result takes two registers: the integer sum of a block, and the float total.
enum { BLOCK_ROWS = VECTOR_LANES == 16 ? 6 : 2, BLOCK_VECTORS = 2 };
typedef int32_t Word __attribute__((aligned(1), may_alias));

// Adds `factor` times the dot product of each word of `fields` with that of `left`. Fields below 16 cannot saturate 16 bits.
INLINE void add_small_dots(Integers* acc, Integers fields, Integers left, int factor) {
  Integers pairs;
  __asm__("vpmaddubsw %2, %1, %0; vpmaddwd %3, %0, %0" : "=&v"(pairs) : "v"(fields), "v"(left), "v"(factor * 0x10001 + (Integers){0}));
  *acc += pairs;
}

INLINE void add_dots(int bits, Integers* acc, Integers fields, Integers left) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  dot_int8(acc, fields, left);
#else
  add_small_dots(acc, bits == 8 ? fields & 0x0F0F0F0F : fields, left, 1);
  if (bits == 8) add_small_dots(acc, fields >> 4 & 0x0F0F0F0F, left, 16);
#endif
  PIN(*acc);
}

INLINE void multiply_block(int bits, int rows, int vectors, int block, int first, int64_t steps, const uint8_t* a,
                           const QuantisedPanel* panel, float* c, bool accumulate) {
  const QuantisedPanel b = *panel;
  const int64_t a_stride = rounded_bytes(steps, block);
  const int32_t* words = b.words + column_offset(first, b.group_words);
  Floats totals[BLOCK_ROWS][BLOCK_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) totals[r][v] = accumulate ? ((Floats*)(c + r * PANEL_COLUMNS))[v] : (Floats){0};
  }
  for (int64_t number = column_offset(first, b.group_blocks); steps > 0; steps -= block, number += GROUP_COLUMNS) {
    const uint8_t* header = a;
    Integers acc[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    a += sizeof(RoundedBlock);
    for (const uint8_t* end = a + block; a < end; a += 16) {
      UNROLL for (int word = 0; word < bits / 2; ++word, words += GROUP_COLUMNS) {
        UNROLL for (int part = 0; part < 8 / bits; ++part) {
          Integers fields[BLOCK_VECTORS];
          UNROLL for (int v = 0; v < vectors; ++v) {
            const int32_t* own = words + column_offset(v * VECTOR_LANES, b.group_words);
            if (part == 0) __builtin_prefetch((const char*)own + BYTES_AHEAD);
            fields[v] = *(const Integers*)own >> part * bits & (int32_t)(((1u << bits) - 1) * 0x01010101);
          }
          UNROLL for (int r = 0; r < rows; ++r) {
            const Integers left = ((const Word*)(a + r * a_stride))[word * 8 / bits + part] + (Integers){0};
            UNROLL for (int v = 0; v < vectors; ++v) add_dots(bits, &acc[r][v], fields[v], left);
          }
        }
      }
    }
    UNROLL for (int v = 0; v < vectors; ++v) {
      const int64_t own = number + column_offset(v * VECTOR_LANES, b.group_blocks);
      const Floats scale = *(const Floats*)(b.scales + own), zero = zero_points(&b, own);
      __builtin_prefetch((const char*)(b.scales + own) + BYTES_AHEAD / bits);
      UNROLL for (int r = 0; r < rows; ++r) {
        const RoundedBlock* left = (const RoundedBlock*)(header + r * a_stride);
        totals[r][v] += (__builtin_convertvector(acc[r][v], Floats) - zero * left->sum) * (scale * left->scale);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) ((Floats*)(c + r * PANEL_COLUMNS))[v] = totals[r][v];
  }
}

#define BLOCK(r, v)                                                                                                        \
  if (r <= BLOCK_ROWS)                                                                                                     \
  multiply_block(bits, r, v, block, first, steps, a + above * rounded_bytes(steps, block), b, c + above * PANEL_COLUMNS + first, accumulate)

INLINE void multiply_blocks(int bits, int block, int height, int columns, int64_t steps, const uint8_t* a, const QuantisedPanel* b,
                            float* c, bool accumulate) {
  for (int first = 0, width; first < columns; first += width) {
    // One row is bound by memory, which is fastest when it is read in order: one group after another.
    width = height == 1 || columns - first <= GROUP_COLUMNS ? GROUP_COLUMNS : BLOCK_VECTORS * VECTOR_LANES;
    for (int above = 0; above < height; above += BLOCK_ROWS) {
      const int rows = height - above < BLOCK_ROWS ? height - above : BLOCK_ROWS;
      if (width == VECTOR_LANES) ANY_ROWS(BLOCK, 1) else ANY_ROWS(BLOCK, BLOCK_VECTORS)
    }
  }
}

void multiply_blocks_strip(int bits, int block, int rows, int columns, int64_t steps, const uint8_t* a, const QuantisedPanel* b,
                           float* c, bool accumulate) {
  if (bits == 2) multiply_blocks(2, block, rows, columns, steps, a, b, c, accumulate);
  else if (bits == 4) multiply_blocks(4, block, rows, columns, steps, a, b, c, accumulate);
  else multiply_blocks(8, block, rows, columns, steps, a, b, c, accumulate);
}
#endif
