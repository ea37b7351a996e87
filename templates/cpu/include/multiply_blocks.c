#include "multiply_blocks.h"

#if HAS_BLOCK_DOTS
#include "instructions.h"

// With 32 registers the float totals stay there, beside the integer sums. With 16 they live on the stack.
enum { BLOCK_ROWS = VECTOR_LANES == 16 ? 6 : 3, BLOCK_VECTORS = 2 };

typedef int8_t Bytes __attribute__((vector_size(VECTOR_LANES), aligned(1), may_alias));

// Each lane gets the one that is `distance` away, in a butterfly.
INLINE Integers exchanged(Integers x, int distance) {
  Integers others;
  UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) others[lane] = x[lane ^ distance];
  return others;
}

INLINE Integers larger(Integers a, Integers b) {
  return (a & (a > b)) | (b & ~(a > b));
}

INLINE void round_blocks(const float* row, int64_t steps, int block, uint8_t* to) {
  for (; steps > 0; steps -= block, row += block, to += sizeof(RoundedBlock) + block) {
    Integers largest = {0}, sums = {0};  // As integers, the magnitudes of floats keep their order, and a NaN is the largest.
    for (int i = 0; i < block; i += VECTOR_LANES) largest = larger(largest, *(const Integers*)(row + i) & 0x7FFFFFFF);
    UNROLL for (int distance = VECTOR_LANES / 2; distance > 0; distance /= 2) largest = larger(largest, exchanged(largest, distance));
    const Floats inverse = 127 / (Floats)larger(largest, 0x04000000 + (Integers){0});  // which is finite
    for (int i = 0; i < block; i += VECTOR_LANES) {
      // The addition rounds to the nearest, and leaves the integer in the low bits.
      const Integers values = (Integers)(*(const Floats*)(row + i) * inverse + 0x1.8p23f) - 0x4B400000;
      *(Bytes*)(to + sizeof(RoundedBlock) + i) = __builtin_convertvector(values, Bytes), sums += values;
    }
    UNROLL for (int distance = VECTOR_LANES / 2; distance > 0; distance /= 2) sums += exchanged(sums, distance);
    *(RoundedBlock*)to = (RoundedBlock){((Floats)largest)[0] * (1.0f / 127), (float)sums[0]};
  }
}

void round_row(const float* row, int64_t steps, int block, uint8_t* to) {
  block == 32 ? round_blocks(row, steps, 32, to) : round_blocks(row, steps, block, to);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
INLINE int longest_run(int bits) { return 128; }
INLINE Integers total_of(int bits, Integers acc) { return acc; }
INLINE void add_dots(int bits, Integers* acc, Integers fields, Integers left) { dot_int8(acc, fields, left); }
#else
// Products of fields below 16 add up in 16 bits, for 32 steps. A field of 8 bits is taken as two of those.
INLINE int longest_run(int bits) { return bits == 8 ? 128 : 32; }

INLINE Integers multiply_pairs(Integers fields, Integers left) {
  Integers pairs;
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(fields), "v"(left));
  return pairs;
}

INLINE Integers widen_pairs(Integers pairs, int factor) {
  __asm__("vpmaddwd %1, %0, %0" : "+v"(pairs) : "vm"(factor * 0x10001 + (Integers){0}));
  return pairs;
}

INLINE Integers total_of(int bits, Integers acc) { return bits == 8 ? acc : widen_pairs(acc, 1); }

INLINE void add_dots(int bits, Integers* acc, Integers fields, Integers left) {
  typedef int16_t Shorts __attribute__((vector_size(VECTOR_LANES * 4)));
  if (bits == 8) *acc += widen_pairs(multiply_pairs(fields & 0x0F0F0F0F, left), 1) + widen_pairs(multiply_pairs(fields >> 4 & 0x0F0F0F0F, left), 16);
  else *acc = (Integers)((Shorts)*acc + (Shorts)multiply_pairs(fields, left));
}
#endif

// `words` is of the first vector of columns, and `next` words further is the second.
INLINE void add_sixteen_steps(int bits, int rows, int vectors, Integers acc[][BLOCK_VECTORS], const uint8_t* a, int64_t a_stride,
                              const int32_t* words, int64_t next) {
  UNROLL for (int step = 0; step < 4; ++step) {
    const int word = step * bits / 8, shift = step * bits % 8;
    Integers fields[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < vectors; ++v) {
      const int32_t* own = words + word * GROUP_COLUMNS + v * next;
      if (shift == 0 && v * VECTOR_LANES % GROUP_COLUMNS == 0) __builtin_prefetch((const char*)own + BYTES_AHEAD);
      fields[v] = *(const Integers*)own >> shift & (int32_t)(((1u << bits) - 1) * 0x01010101);
    }
    UNROLL for (int r = 0; r < rows; ++r) {
      const Integers left = spread(a + r * a_stride + 4 * step);
      UNROLL for (int v = 0; v < vectors; ++v) add_dots(bits, &acc[r][v], fields[v], left);
      UNROLL for (int v = 0; v < vectors; ++v) PIN(acc[r][v]);
    }
  }
}

INLINE void multiply_block(int bits, int rows, int vectors, int block, int first, int64_t steps, const uint8_t* a,
                           const QuantisedPanel* panel, float* c, bool accumulate) {
  const QuantisedPanel b = *panel;
  const int64_t a_stride = rounded_bytes(steps, block), run = block < longest_run(bits) ? block : longest_run(bits);
  const int32_t* words = b.words + column_offset(first, b.group_words);
  Floats totals[BLOCK_ROWS][BLOCK_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) totals[r][v] = accumulate ? ((Floats*)(c + r * PANEL_COLUMNS))[v] : (Floats){0};
  }
  for (int64_t number = column_offset(first, b.group_blocks); steps > 0; steps -= block, number += GROUP_COLUMNS) {
    const uint8_t* header = a;
    a += sizeof(RoundedBlock);
    __builtin_prefetch((const char*)(b.scales + number) + BYTES_AHEAD / bits);
    for (int done = 0; done < block; done += run) {
      Integers acc[BLOCK_ROWS][BLOCK_VECTORS] = {0};
      for (int step = 0; step < run; step += 16, a += 16, words += bits / 2 * GROUP_COLUMNS)
        add_sixteen_steps(bits, rows, vectors, acc, a, a_stride, words, column_offset(VECTOR_LANES, b.group_words));
      UNROLL for (int v = 0; v < vectors; ++v) {
        const int64_t own = number + column_offset(v * VECTOR_LANES, b.group_blocks);
        const Floats scale = *(const Floats*)(b.scales + own), zero = done ? (Floats){0} : zero_points(&b, own);
        UNROLL for (int r = 0; r < rows; ++r) {
          const RoundedBlock* left = (const RoundedBlock*)(header + r * a_stride);
          totals[r][v] += (__builtin_convertvector(total_of(bits, acc[r][v]), Floats) - zero * left->sum) * (scale * left->scale);
        }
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
    width = VECTOR_LANES == GROUP_COLUMNS && (height == 1 || columns - first <= GROUP_COLUMNS) ? VECTOR_LANES : BLOCK_VECTORS * VECTOR_LANES;
    for (int above = 0; above < height; above += BLOCK_ROWS) {
      const int rows = height - above < BLOCK_ROWS ? height - above : BLOCK_ROWS;
      if (width == VECTOR_LANES) ANY_ROWS(BLOCK, 1) else ANY_ROWS(BLOCK, BLOCK_VECTORS)
    }
  }
}

void multiply_blocks_strip(int bits, int block, int rows, int columns, int64_t steps, const uint8_t* a, const QuantisedPanel* b,
                           float* c, bool accumulate) {
  if (bits == 4 && block == 32) multiply_blocks(4, 32, rows, columns, steps, a, b, c, accumulate);  // the usual one
  else if (bits == 2) multiply_blocks(2, block, rows, columns, steps, a, b, c, accumulate);
  else if (bits == 4) multiply_blocks(4, block, rows, columns, steps, a, b, c, accumulate);
  else multiply_blocks(8, block, rows, columns, steps, a, b, c, accumulate);
}
#endif
