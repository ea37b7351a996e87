// The micro-kernel for AMX. Tiles 0 to 3 hold 32 by 32 accumulators; 4 and 5 hold the rows of `a`, and 6 and 7 the columns of `b`.
#pragma once
#include "words.h"

enum { TILE_LINES = 16, TILE_BYTES = TILE_LINES * LINE_BYTES };

// Tiles have just as many rows as there are, so nothing past the end of a tensor is read.
INLINE void shape_tiles(int rows) {
  const uint8_t upper = rows < TILE_LINES ? rows : TILE_LINES, lower = rows > TILE_LINES ? rows - TILE_LINES : 1;
  const TileShapes shapes = {.palette = 1,
                             .line_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                             .lines = {upper, upper, lower, lower, upper, lower, TILE_LINES, TILE_LINES}};
  configure_tiles(&shapes);
}

#define DOT_TILES(acc, a, b) \
  do { if (is_int8) DOT_INT8_TILES(acc, a, b); else DOT_BF16_TILES(acc, a, b); } while (0)
#define EACH_SUM(DO)                                                                           \
  do {                                                                                         \
    DO(0, c);                                                                                  \
    if (is_wide) DO(1, c + LINE_BYTES);                                                        \
    if (is_tall) DO(2, c + TILE_LINES * c_stride);                                             \
    if (is_tall && is_wide) DO(3, c + TILE_LINES * c_stride + LINE_BYTES);                     \
  } while (0)
#define ZERO_ACC(tile, place) ZERO_TILE(tile)
#define LOAD_ACC(tile, place) LOAD_TILE(tile, place, c_stride)
#define STORE_ACC(tile, place) STORE_TILE(tile, place, c_stride)

// Each step stores `share` rows of the previous strip's accumulators (the backlog), while the AMX unit is busy.
INLINE void dot_block(bool is_int8, bool is_tall, bool is_wide, int first, int64_t steps, const char* a, int64_t a_stride,
                      const Panel* panel, char* c, int64_t c_stride, bool accumulate, Backlog* backlog, int share) {
  const int64_t group = panel->group * (is_int8 ? 1 : 2), pace = panel->pace * (TILE_BYTES / 256);
  const char* b = (const char*)panel->data + first / GROUP_COLUMNS * group;
  const char* ahead = (const char*)panel->ahead + first / GROUP_COLUMNS * group;
  if (accumulate) EACH_SUM(LOAD_ACC);
  else EACH_SUM(ZERO_ACC);
  for (; steps > 0; --steps, a += LINE_BYTES, b += TILE_BYTES, ahead += pace) {
    LOAD_TILE(4, a, a_stride);
    STREAM_TILE(6, b, LINE_BYTES);
    DOT_TILES(0, 4, 6);
    if (is_wide) STREAM_TILE(7, b + group, LINE_BYTES);
    if (is_wide) DOT_TILES(1, 4, 7);
    if (is_tall) LOAD_TILE(5, a + TILE_LINES * a_stride, a_stride);
    if (is_tall) DOT_TILES(2, 5, 6);
    if (is_tall && is_wide) DOT_TILES(3, 5, 7);
    for (int64_t line = 0; line < pace; line += LINE_BYTES) prefetch_groups(1 + is_wide, ahead + line, group);
    store_backlog(backlog, share);
  }
  EACH_SUM(STORE_ACC);
}

#define DOT_BLOCK(is_tall, is_wide) \
  dot_block(is_int8, is_tall, is_wide, first, steps, a, a_stride, b, (char*)c + 4 * first, 4 * c_stride, accumulate, backlog, share)

// K and the stride of `a` are in bytes.
INLINE void dot_strip(bool is_int8, int rows, int columns, int64_t bytes, const char* a, int64_t a_stride, const Panel* b,
                      void* c, int64_t c_stride, bool accumulate, Backlog* backlog) {
  const int steps = (bytes + LINE_BYTES - 1) / LINE_BYTES, turns = steps * ((columns + 31) / 32);
  const int share = turns ? (backlog->rows - backlog->stored + turns - 1) / turns : 0;
  if (backlog->tile_rows != rows) shape_tiles(backlog->tile_rows = rows);
  for (int first = 0; first < columns; first += 2 * GROUP_COLUMNS) {
    const bool is_wide = columns - first > GROUP_COLUMNS;
    if (rows > TILE_LINES && is_wide) DOT_BLOCK(true, true);
    else DOT_BLOCK(rows > TILE_LINES, is_wide);
  }
}
