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
