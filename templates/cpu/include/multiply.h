// The micro-kernel behind every fp32 GEMM. It is compiled once, and the kernels around it choose the blocking.
#pragma once
#include "kernel.h"

enum { STRIP_ROWS = 6, PANEL_COLUMNS = 64, GROUP_COLUMNS = 16 };

// How many vectors of how many accumulators each row keeps in registers.
#if defined(__AVX512F__)
enum { VECTOR_LANES = 16, ROW_VECTORS = 4 };
#elif defined(__AVX2__)
enum { VECTOR_LANES = 8, ROW_VECTORS = 2 };
#elif defined(__aarch64__)
enum { VECTOR_LANES = 4, ROW_VECTORS = 4 };
#else
enum { VECTOR_LANES = 4, ROW_VECTORS = 2 };
#endif

typedef float Floats __attribute__((vector_size(VECTOR_LANES * 4), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(VECTOR_LANES * 4), aligned(4), may_alias));

// The right operand. Its columns come in groups of GROUP_COLUMNS, `group` elements apart, and its steps are `stride` apart.
// For each group, memory is prefetched from `ahead` on, `pace` bytes further for every 256 that are multiplied.
typedef struct {
  const void *data, *ahead;
  int64_t stride, group, pace;
} Panel;

// c = a * b, or c += a * b, for at most STRIP_ROWS rows and PANEL_COLUMNS columns. Strides are in elements.
// Columns are read and written up to the end of their group.
void multiply_strip(int rows, int columns, int64_t depth, const float* a, int64_t a_stride, const Panel* b, float* c,
                    int64_t c_stride, bool accumulate);

// One or two rows have too few accumulators to keep the multipliers busy, so the last two strips share what is left.
INLINE int strip_height(int64_t rows) { return rows <= STRIP_ROWS ? rows : rows <= STRIP_ROWS + 2 ? 4 : STRIP_ROWS; }

// The rest is for the micro-kernels themselves.

// AMX's configuration. Whatever is not set must be zero.
typedef struct {
  uint8_t palette, first_line, reserved[14];
  uint16_t line_bytes[16];
  uint8_t lines[16];
} TileShapes;

INLINE int64_t column_offset(int column, int64_t group) { return column / GROUP_COLUMNS * group + column % GROUP_COLUMNS; }

// Left to itself, the compiler reorders a block's steps until the accumulators no longer fit in the registers.
#ifdef __AVX2__
#define PIN(sum) __asm__ volatile("" : "+v"(sum))
#else
#define PIN(sum) (void)0
#endif

// The same for a pointer, from which the compiler would derive more addresses than it has registers for.
#define PIN_POINTER(pointer) __asm__("" : "+r"(pointer))

typedef int32_t Word __attribute__((aligned(1), may_alias));

// The word at `a`, in every lane.
INLINE Integers spread(const uint8_t* a) {
#ifdef __AVX2__
  // The compiler would choose the integer form, which is slower on AMD's cores.
  Integers copies;
  __asm__("vbroadcastss %1, %0" : "=v"(copies) : "m"(*(const Word*)a));
  return copies;
#else
  return *(const Word*)a + (Integers){0};
#endif
}

// acc += left * line. Unless `left` is pinned to a register, each AVX-512 multiply-add reloads it, and loads become the limit.
INLINE void add_multiple(int vectors, Floats* acc, float left, const Floats* line) {
  Floats copies = left - (Floats){0};
  if (VECTOR_LANES == 16 && vectors > 1) PIN(copies);
  UNROLL for (int v = 0; v < vectors; ++v) {
    acc[v] += copies * line[v];
    if (VECTOR_LANES == 16) PIN(acc[v]);
  }
}

INLINE void prefetch_groups(int vectors, const char* ahead, int64_t group_bytes) {
  UNROLL for (int column = 0; column < vectors * VECTOR_LANES; column += GROUP_COLUMNS)
    __builtin_prefetch(ahead + column / GROUP_COLUMNS * group_bytes, 0, 2);
}

// Calls BLOCK(rows, vectors) with constants that cover `rows` and as many of `columns` as the registers hold.
#define ANY_ROWS(BLOCK, v)                                                                                  \
  switch (rows) {                                                                                           \
    case 1: BLOCK(1, v); break;  case 2: BLOCK(2, v); break;  case 3: BLOCK(3, v); break;                   \
    case 4: BLOCK(4, v); break;  case 5: BLOCK(5, v); break;  case 6: BLOCK(6, v); break;                   \
  }
#ifdef __AVX512F__
#define ANY_BLOCK(BLOCK)                                                                                    \
  if (columns <= 16) ANY_ROWS(BLOCK, 1) else if (columns <= 32) ANY_ROWS(BLOCK, 2)                          \
  else if (columns <= 48) ANY_ROWS(BLOCK, 3) else ANY_ROWS(BLOCK, 4)
#else
#define ANY_BLOCK(BLOCK) ANY_ROWS(BLOCK, ROW_VECTORS)
#endif
