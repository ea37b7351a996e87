// Stands in for <pto/pto-inst.hpp>: the part of PTO's interface that buildsys emits, on an emulated core.
#pragma once
#include "core.h"

#define __global__
#define __gm__
#define AICORE
#define ON_SCALAR_READ(address, bytes) emulator::scalar_read(address, bytes)

template <emulator::Type TYPE>
struct Narrow {
  uint16_t bits;
  Narrow() = default;
  explicit Narrow(float value) : bits(emulator::narrow(value, TYPE)) {}
  explicit operator float() const { return emulator::widen(bits, TYPE); }
};
using half = Narrow<emulator::FLOAT16>;
using bfloat16_t = Narrow<emulator::BFLOAT16>;

using event_t = int;
constexpr emulator::Pipe PIPE_S = emulator::S, PIPE_V = emulator::V, PIPE_M = emulator::M, PIPE_MTE1 = emulator::MTE1,
                         PIPE_MTE2 = emulator::MTE2, PIPE_MTE3 = emulator::MTE3, PIPE_FIX = emulator::FIX,
                         PIPE_ALL = emulator::ALL;
enum class cache_line_t { SINGLE_CACHE_LINE };

using emulator::set_flag;
using emulator::wait_flag;
inline void pipe_barrier(emulator::Pipe pipe) { emulator::barrier(pipe); }
inline int get_block_idx() { return emulator::core_number(); }
inline void set_mask_norm() {}
inline void set_vector_mask(int64_t, int64_t) {}
inline void dcci(void*, cache_line_t) {}

namespace pto {

constexpr int DYNAMIC = -1;
enum class TileType { Vec, Mat, Left, Right, Acc };  // in the order of emulator::Level
enum class BLayout { RowMajor, ColMajor };
enum class SLayout { NoneBox, RowMajor, ColMajor };
enum class Layout { ND, DN };
enum class RoundMode { CAST_NONE, CAST_RINT };
enum class CmpMode { EQ = emulator::EQUAL, NE, LT, LE };

template <class T> constexpr emulator::Type type_of = emulator::INTEGER;
template <> inline constexpr emulator::Type type_of<float> = emulator::FLOAT32;
template <> inline constexpr emulator::Type type_of<half> = emulator::FLOAT16;
template <> inline constexpr emulator::Type type_of<bfloat16_t> = emulator::BFLOAT16;

template <TileType LEVEL, class T, int ROWS, int COLUMNS, BLayout, int, int, SLayout INNER = SLayout::NoneBox, int = 512>
struct Tile : emulator::View {
  using DType = T;
  static constexpr int Cols = COLUMNS;
  Tile(int64_t rows, int64_t columns)
      : View{(emulator::Level)LEVEL, type_of<T>, sizeof(T), ROWS, COLUMNS, INNER == SLayout::ColMajor, -1, rows, columns} {}
  T GetValue(int64_t index) { return *(T*)emulator::scalar_access(*this, index, false); }
  void SetValue(int64_t index, T value) { *(T*)emulator::scalar_access(*this, index, true) = value; }
};

template <class T, int R, int C, int, int>
using TileLeftCompact = Tile<TileType::Left, T, R, C, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::RowMajor>;
template <class T, int R, int C, int, int>
using TileRightCompact = Tile<TileType::Right, T, R, C, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::ColMajor>;
template <class T, int R, int C, int, int>
using TileAccCompact = Tile<TileType::Acc, T, R, C, BLayout::ColMajor, DYNAMIC, DYNAMIC, SLayout::RowMajor, 1024>;

template <int...>
struct Shape {
  int64_t rows, columns;
  Shape(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}
};

template <int...>
struct Stride {
  int64_t dynamic;
  explicit Stride(int64_t stride) : dynamic(stride) {}
};

template <class T, class Extents, class Strides, Layout LAYOUT>
struct GlobalTensor : emulator::Matrix {
  GlobalTensor(T* start, Extents shape, Strides stride)
      : Matrix{(char*)start, type_of<T>, sizeof(T), shape.rows, shape.columns, LAYOUT == Layout::ND ? stride.dynamic : 1,
               LAYOUT == Layout::ND ? 1 : stride.dynamic} {}
};

using View = emulator::View;
inline void TASSIGN(View& tile, int64_t address) { tile.address = address; }
inline void TLOAD(View& to, emulator::Matrix& from) { emulator::load(to, from); }
inline void TSTORE(emulator::Matrix& to, View& from) { emulator::store(to, from); }
inline void TEXTRACT(View& to, View& from, int row, int column) { emulator::extract(to, from, row, column); }
inline void TMATMUL(View& sums, View& left, View& right) { emulator::multiply(sums, left, right, false); }
inline void TMATMUL_ACC(View& sums, View&, View& left, View& right) { emulator::multiply(sums, left, right, true); }
inline void TCVT(View& to, View& from, RoundMode mode) { emulator::convert(to, from, mode == RoundMode::CAST_RINT); }
inline void TROWEXPAND(View& to, View& from) { emulator::expand(to, from, true); }
inline void TCOLEXPAND(View& to, View& from) { emulator::expand(to, from, false); }
inline void TCMP(View& mask, View& a, View& b, CmpMode mode) { emulator::compare((emulator::Operation)mode, mask, a, b); }
inline void TSEL(View& to, View& mask, View& a, View& b, View& scratch) { emulator::select(to, mask, a, b, scratch); }
template <class AnyTile>
void TEXPANDS(AnyTile& to, typename AnyTile::DType value) { emulator::fill(to, &value); }

#define UNARY(NAME) \
  inline void T##NAME(View& to, View& a) { emulator::elementwise(emulator::NAME, to, a, nullptr, 0); }
#define BINARY(NAME) \
  inline void T##NAME(View& to, View& a, View& b) { emulator::elementwise(emulator::NAME, to, a, &b, 0); } \
  inline void T##NAME##S(View& to, View& a, float b) { emulator::elementwise(emulator::NAME, to, a, nullptr, b); }
#define ROWWISE(NAME, OPERATION) \
  inline void TROW##NAME(View& to, View& a, View& scratch) { emulator::reduce_rows(emulator::OPERATION, to, a, scratch); }
UNARY(NEG) UNARY(ABS) UNARY(EXP) UNARY(LOG) UNARY(SQRT)
BINARY(ADD) BINARY(SUB) BINARY(MUL) BINARY(DIV) BINARY(MIN) BINARY(MAX)
ROWWISE(SUM, ADD) ROWWISE(MIN, MIN) ROWWISE(MAX, MAX)

}  // namespace pto

namespace emulator {

// Calls a kernel with each 8-byte word as its next argument.
template <class... Given>
void call(void (*kernel)(Given...), const uint64_t* words) {
  struct Call {
    Call(void (*kernel)(Given...), Given... given) { kernel(given...); }
  };
  Call{kernel, (Given)*words++...};  // braces fix the order of evaluation
}

template <class... Given>
constexpr size_t words_of(void (*)(Given...)) { return sizeof...(Given); }

}  // namespace emulator

#ifdef CHIP_A5
#define EMULATED_CHIP emulator::A5
#else
#define EMULATED_CHIP emulator::A2_OR_A3
#endif
#define EXPORT_KERNEL(name) \
  static const int registered = emulator::register_kernel( \
      {#name, EMULATED_CHIP, emulator::words_of(name), [](const uint64_t* words) { emulator::call(name, words); }});
