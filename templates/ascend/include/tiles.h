// What every Ascend kernel includes: short ways to name PTO's tiles and tensors, and the scalar unit's few functions.
#pragma once
#include <pto/pto-inst.hpp>

using namespace pto;

#define INLINE AICORE inline
#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif
#ifndef ON_SCALAR_READ
#define ON_SCALAR_READ(address, bytes)
#endif

using float16 = half;
using bfloat16 = bfloat16_t;

// Valid extents are always given at run time. In L0, the compact forms lay fractals out by those extents, as the
// matrix unit expects them.
template <class T, int ROWS, int COLUMNS>
using UbTile = Tile<TileType::Vec, T, ROWS, COLUMNS, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
template <class T, int ROWS, int COLUMNS>
using L1Tile = Tile<TileType::Mat, T, ROWS, COLUMNS, BLayout::ColMajor, DYNAMIC, DYNAMIC, SLayout::RowMajor, 512>;
template <class T, int ROWS, int COLUMNS>
using L1TransposedTile = Tile<TileType::Mat, T, ROWS, COLUMNS, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::ColMajor, 512>;
template <class T, int ROWS, int COLUMNS>
using LeftTile = TileLeftCompact<T, ROWS, COLUMNS, DYNAMIC, DYNAMIC>;
template <class T, int ROWS, int COLUMNS>
using RightTile = TileRightCompact<T, ROWS, COLUMNS, DYNAMIC, DYNAMIC>;
template <class T, int ROWS, int COLUMNS>
using SumTile = TileAccCompact<T, ROWS, COLUMNS, DYNAMIC, DYNAMIC>;

INLINE event_t event(int number) { return (event_t)number; }

// Instructions take their operands by reference. `*` gives one that lasts to the end of the statement.
template <class AnyTile>
struct TileOperand {
  AnyTile tile;
  INLINE TileOperand(int64_t address, int64_t rows, int64_t columns) : tile(rows, columns) { TASSIGN(tile, address); }
  INLINE AnyTile& operator*() { return tile; }
};

template <class Tensor>
struct TensorOperand {
  Tensor tensor;
  INLINE Tensor& operator*() { return tensor; }
};

// The bytes of one tile.
template <class AnyTile>
struct Place {
  using T = typename AnyTile::DType;
  int64_t address;

  INLINE explicit Place(int64_t offset) : address(offset) {}
  INLINE TileOperand<AnyTile> operator()(int64_t rows, int64_t columns) const { return {address, rows, columns}; }
  INLINE auto row(int64_t number, int64_t columns) const {
    return TileOperand<UbTile<T, 1, AnyTile::Cols>>(address + number * AnyTile::Cols * sizeof(T), 1, columns);
  }
  INLINE T get(int64_t index) const { return (*(*this)(1, 1)).GetValue(index); }
  INLINE void set(int64_t index, T value) const { (*(*this)(1, 1)).SetValue(index, value); }
};

using MatrixShape = Shape<1, 1, 1, DYNAMIC, DYNAMIC>;

template <class T>
INLINE auto by_rows(__gm__ T* start, int64_t rows, int64_t columns, int64_t stride) {
  using Strides = pto::Stride<1, 1, 1, DYNAMIC, 1>;
  using Tensor = GlobalTensor<T, MatrixShape, Strides, Layout::ND>;
  return TensorOperand<Tensor>{Tensor(start, MatrixShape(rows, columns), Strides(stride))};
}

template <class T>
INLINE auto by_columns(__gm__ T* start, int64_t rows, int64_t columns, int64_t stride) {
  using Strides = pto::Stride<1, 1, 1, 1, DYNAMIC>;
  using Tensor = GlobalTensor<T, MatrixShape, Strides, Layout::DN>;
  return TensorOperand<Tensor>{Tensor(start, MatrixShape(rows, columns), Strides(stride))};
}

// A load into L1 takes a stride of 16 bits. With a longer one the lines go one by one: in the fractal layout each starts
// 32 bytes after the one before.
template <class AnyTile, class T>
INLINE void load_far_rows(Place<AnyTile> to, __gm__ T* start, int64_t rows, int64_t columns, int64_t stride) {
  if (stride <= 65535) TLOAD(*to(rows, columns), *by_rows(start, rows, columns, stride));
  else for (int64_t i = 0; i < rows; ++i) TLOAD(*Place<AnyTile>(to.address + 32 * i)(1, columns), *by_rows(start + i * stride, 1, columns, columns));
}

template <class AnyTile, class T>
INLINE void load_far_columns(Place<AnyTile> to, __gm__ T* start, int64_t rows, int64_t columns, int64_t stride) {
  if (stride <= 65535) TLOAD(*to(rows, columns), *by_columns(start, rows, columns, stride));
  else for (int64_t i = 0; i < columns; ++i) TLOAD(*Place<AnyTile>(to.address + 32 * i)(rows, 1), *by_columns(start + i * stride, rows, 1, rows));
}

template <class Sums, class Left, class Right>
INLINE void multiply(Sums& sums, Left& left, Right& right, bool accumulate) {
  if (accumulate) TMATMUL_ACC(sums, sums, left, right);
  else TMATMUL(sums, left, right);
}

template <class T>
INLINE T read(__gm__ T* address) {
  ON_SCALAR_READ(address, sizeof(T));
  return *address;
}

// A scalar store stays in the core's own cache until it is written back.
INLINE void report(__gm__ int32_t* status, int32_t code) {
  *status = code;
  dcci(status, cache_line_t::SINGLE_CACHE_LINE);
}

template <class To, class From>
INLINE To reinterpret(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

INLINE uint32_t reinterpret_uint32(float value) { return reinterpret<uint32_t>(value); }
INLINE float reinterpret_float32(uint32_t bits) { return reinterpret<float>(bits); }
INLINE float widen_float16(float16 stored) { return (float)stored; }
INLINE float16 narrow_float16(float value) { return (float16)value; }
INLINE float widen_bfloat16(bfloat16 stored) { return reinterpret_float32((uint32_t)reinterpret<uint16_t>(stored) << 16); }

INLINE bfloat16 narrow_bfloat16(float value) {
  const uint32_t bits = reinterpret_uint32(value);
  return reinterpret<bfloat16>((uint16_t)((value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
}

// Halving keeps the lowest bit, so that the result is rounded only once.
INLINE float float_of(uint64_t x) { return x >> 63 ? 2 * (float)(int64_t)(x >> 1 | (x & 1)) : (float)(int64_t)x; }
INLINE uint64_t uint64_of(float x) { return x < 0x1p63f ? (uint64_t)(int64_t)x : (uint64_t)(int64_t)(x - 0x1p63f) + (1ull << 63); }

// From 2^23 on every float is whole, so adding that rounds to the nearest even.
INLINE float scalar_round(float x) {
  const float shift = x < 0 ? -0x1p23f : 0x1p23f;
  return x > -0x1p23f && x < 0x1p23f ? x + shift - shift : x;
}

INLINE float scalar_floor(float x) { return scalar_round(x) > x ? scalar_round(x) - 1 : scalar_round(x); }
INLINE float scalar_ceil(float x) { return -scalar_floor(-x); }

INLINE float with_sign(float value, float x) { return reinterpret_float32(reinterpret_uint32(value) ^ (reinterpret_uint32(x) & 0x80000000u)); }

// The vector unit has these two, but a convolution's outputs that a NaN has spoiled are recomputed on the scalar unit alone.
INLINE float scalar_abs(float x) { return with_sign(x, x); }

INLINE float scalar_sqrt(float x) {
  if (!(x > 0 && x < INFINITY)) return x < 0 ? NAN : x;
  const bool is_tiny = x < 0x1p-100f;
  if (is_tiny) x *= 0x1p64f;
  float root = reinterpret_float32((reinterpret_uint32(x) >> 1) + 0x1FC00000u);  // Halving the exponent is right to 7%.
  for (int step = 0; step < 3; ++step) root = 0.5f * (root + x / root);
  return is_tiny ? root * 0x1p-32f : root;
}

// Long division. It is exact, since each subtraction is of floats within a factor of two.
INLINE float scalar_rem(float x, float y) {
  const float divisor = scalar_abs(y);
  float rest = scalar_abs(x), multiple = divisor;
  if (!(rest < INFINITY && divisor > 0)) return NAN;
  if (rest < divisor) return x;
  while (multiple * 2 <= rest) multiple *= 2;
  for (; multiple >= divisor; multiple *= 0.5f)
    if (rest >= multiple) rest -= multiple;
  return with_sign(rest, x);
}

// 1 / (2 pi) in words of 64 bits, of which the first is the whole part. A table would have to be in global memory.
INLINE uint64_t turns_word(int i) {
  return i == 1 ? 0x28BE60DB9391054Aull : i == 2 ? 0x7F09D5F47D4D3770ull : i == 3 ? 0x36D8A5664F10E410ull : i == 4 ? 0x7F9458EAF7AEF158ull : 0;
}

INLINE uint64_t turns_from(int bit) { return turns_word(bit / 64) << bit % 64 | turns_word(bit / 64 + 1) >> 1 >> (63 - bit % 64); }

// sin(|x| + quarters * pi / 2), by Payne and Hanek's reduction to within pi / 4.
INLINE float turned_sine(float x, int quarters) {
  float angle = scalar_abs(x);
  if (!(angle < INFINITY)) return NAN;
  if (angle > 0.785398163f) {
    const uint32_t bits = reinterpret_uint32(angle);
    const uint64_t significand = (bits & 0x7FFFFF) | 0x800000;
    const int first = (int)(bits >> 23) - 150 + 64;  // Earlier bits only add whole turns.
    const uint64_t turns = significand * turns_from(first) + (significand * (turns_from(first + 64) >> 32) >> 32);
    quarters += (int)((turns + (1ull << 61)) >> 62);
    angle = (float)(int64_t)(turns << 2) * (1.57079633f * 0x1p-64f);
  }
  const float s = -angle * angle;
  const float size = quarters & 1 ? 1 + s * (1.0f / 2 + s * (1.0f / 24 + s * (1.0f / 720 + s * (1.0f / 40320))))
                                  : angle + angle * s * (1.0f / 6 + s * (1.0f / 120 + s * (1.0f / 5040 + s * (1.0f / 362880))));
  return quarters & 2 ? -size : size;
}

INLINE float scalar_sin(float x) { return with_sign(turned_sine(x, 0), x); }
INLINE float scalar_cos(float x) { return turned_sine(x, 1); }
