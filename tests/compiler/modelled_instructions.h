// Stands in for templates/cpu/include/instructions.h, in plain C. It traps where the processor would fault.
#pragma once
#include "multiply.h"

INLINE float without_subnormal(float value) { return __builtin_fabsf(value) < 0x1p-126f ? 0 : value; }

static int32_t dot_word(bool is_int8, int32_t sum, uint32_t a, uint32_t b) {
  for (int shift = 0; is_int8 && shift < 32; shift += 8) sum += (uint8_t)(a >> shift) * (int8_t)(b >> shift);
  for (int shift = 16; !is_int8 && shift >= 0; shift -= 16) {
    const float product = without_subnormal(widen_bfloat16(a >> shift)) * without_subnormal(widen_bfloat16(b >> shift));
    sum = reinterpret_uint32(without_subnormal(reinterpret_float32(sum) + product));
  }
  return sum;
}

static __attribute__((noinline)) void dot_lanes(bool is_int8, Integers* acc, const Integers* a, const Integers* b) {
  for (int i = 0; i < VECTOR_LANES; ++i) (*acc)[i] = dot_word(is_int8, (*acc)[i], (*a)[i], (*b)[i]);
}
#define dot_int8(acc, a, b) dot_lanes(true, acc, &(a), &(b))
#define dot_bf16(acc, a, b) dot_lanes(false, acc, &(a), &(b))

// One for all files of a library. So the tests run it on one thread.
__attribute__((weak)) struct { TileShapes shapes; int32_t words[8][16][16]; } tiles;

#define REQUIRE(condition) ((condition) ? (void)0 : __builtin_trap())

INLINE void release_tiles(void) { __builtin_memset(&tiles, 0, sizeof tiles); }

static void configure_tiles(const TileShapes* shapes) {
  REQUIRE(sizeof *shapes == 64 && shapes->palette == 1 && !shapes->first_line);
  for (int i = 0; i < 14; ++i) REQUIRE(!shapes->reserved[i]);
  for (int i = 0; i < 16; ++i) {
    REQUIRE(shapes->lines[i] <= (i < 8 ? 16 : 0) && shapes->line_bytes[i] <= 64 && !shapes->lines[i] == !shapes->line_bytes[i]);
  }
  release_tiles();
  tiles.shapes = *shapes;
}

static __attribute__((noinline)) void move_tile(int tile, const void* from, void* to, int64_t stride) {
  const int lines = tiles.shapes.lines[tile], bytes = tiles.shapes.line_bytes[tile];
  REQUIRE(lines);
  if (!to) __builtin_memset(tiles.words[tile], 0, sizeof tiles.words[tile]);
  for (int line = 0; line < lines; ++line) {
    if (from) __builtin_memcpy(tiles.words[tile][line], (const char*)from + line * stride, bytes);
    if (to) __builtin_memcpy((char*)to + line * stride, tiles.words[tile][line], bytes);
  }
}

static __attribute__((noinline)) void dot_tiles(bool is_int8, int c, int a, int b) {
  const TileShapes* shapes = &tiles.shapes;
  REQUIRE(c != a && a != b && b != c && shapes->lines[c] && shapes->lines[c] == shapes->lines[a]);
  REQUIRE(shapes->line_bytes[a] == 4 * shapes->lines[b] && shapes->line_bytes[b] == shapes->line_bytes[c]);
  for (int row = 0; row < shapes->lines[c]; ++row) {
    for (int word = 0; word < shapes->lines[b]; ++word) {
      for (int32_t column = 0, *acc = tiles.words[c][row]; column < shapes->line_bytes[c] / 4; ++column)
        acc[column] = dot_word(is_int8, acc[column], tiles.words[a][row][word], tiles.words[b][word][column]);
    }
  }
}

#define ZERO_TILE(tile) move_tile(tile, 0, 0, 0)
#define LOAD_TILE(tile, start, stride) move_tile(tile, start, 0, stride)
#define STREAM_TILE LOAD_TILE
#define STORE_TILE(tile, start, stride) move_tile(tile, 0, start, stride)
#define DOT_INT8_TILES(acc, a, b) dot_tiles(true, acc, a, b)
#define DOT_BF16_TILES(acc, a, b) dot_tiles(false, acc, a, b)
