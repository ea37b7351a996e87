// What the int8 and bf16 micro-kernels share. A 32-bit word of their `b` holds 4 or 2 steps of K for one column.
// They take up to WORD_STRIP_ROWS rows, and read steps up to the end of a line of LINE_BYTES, where `b` is zero.
#pragma once
#include "instructions.h"

#ifdef __AMX_TILE__
enum { WORD_STRIP_ROWS = 32, DEFERS_STORES = true };
#else
enum { WORD_STRIP_ROWS = STRIP_ROWS, DEFERS_STORES = false };
#endif
enum { LINE_BYTES = 64 };

// AMX, and the three-row blocks of int8 without dot-product instructions, gain nothing by balancing the last two strips.
INLINE int word_strip_height(int64_t rows) {
  return VECTOR_LANES == 16 && !DEFERS_STORES ? strip_height(rows) : rows < WORD_STRIP_ROWS ? rows : WORD_STRIP_ROWS;
}

// Rows of accumulators that wait for their epilogue. AMX leaves the vector units idle, so the next strip runs it as it goes.
// A task begins with one that is all zeros, and ends with `finish_backlog`.
typedef struct Backlog {
  void (*store)(const struct Backlog* self, int first, int end);
  int stored, rows;
  int tile_rows;  // what this thread's tiles are configured for
} Backlog;

INLINE void store_backlog(Backlog* backlog, int most) {
  const int first = backlog->stored, end = first + most < backlog->rows ? first + most : backlog->rows;
  if (first < end) backlog->store(backlog, first, backlog->stored = end);
}

INLINE void finish_backlog(Backlog* backlog) {
  store_backlog(backlog, WORD_STRIP_ROWS);
#ifdef __AMX_TILE__
  release_tiles();
#endif
}
