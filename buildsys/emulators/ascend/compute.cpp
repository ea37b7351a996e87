// What each instruction computes, and which types and shapes it takes.
#include <cmath>
#include <cstring>
#include <vector>

#include "state.h"

namespace emulator {
namespace {

using Line = std::vector<float>;

void decode(const char* bytes, Type type, int64_t count, float* values) {
  if (type == FLOAT32) return (void)memcpy(values, bytes, count * sizeof(float));
  for (int64_t i = 0; i < count; ++i) values[i] = widen(((const uint16_t*)bytes)[i], type);
}

void encode(const Line& values, Type type, char* bytes) {
  if (type == FLOAT32) return (void)memcpy(bytes, values.data(), values.size() * sizeof(float));
  for (size_t i = 0; i < values.size(); ++i) ((uint16_t*)bytes)[i] = narrow(values[i], type);
}

Line read_row(const View& view, int64_t row) {
  Line values(view.columns);
  decode(touch(view, row, 0, view.columns, false), view.type, view.columns, values.data());
  return values;
}

void write_row(const View& view, int64_t row, const Line& values) {
  encode(values, view.type, touch(view, row, 0, view.columns, true));
}

void expect(bool condition, const char* otherwise) {
  if (!condition) fault("%s", otherwise);
}

void check_vector(const View& view, const View& like) {
  check_view(view, UB);
  expect(view.rows == like.rows && view.columns == like.columns, "its operands' valid shapes differ");
}

void check_arithmetic(const View& view, const View& like) {
  check_vector(view, like);
  expect(view.type == like.type, "its operands' types differ");
  expect(view.type != INTEGER && (view.type != BFLOAT16 || current_chip() == A5), "the chip lacks this type here");
}

float apply(Operation operation, float a, float b) {
  switch (operation) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case MIN: return a < b || a != a ? a : b;
    case MAX: return a > b || a != a ? a : b;
    case NEG: return -a;
    case ABS: return std::fabs(a);
    case EXP: return std::exp(a);
    case LOG: return std::log(a);
    case SQRT: return std::sqrt(a);
    case EQUAL: return a == b;
    case NOT_EQUAL: return a != b;
    case LESS: return a < b;
    default: return a <= b;
  }
}

void check_transfer(const View& tile, const Matrix& matrix) {
  expect(tile.rows == matrix.rows && tile.columns == matrix.columns, "the tile's valid shape is not the tensor's");
  expect(tile.level == L0C || (tile.type == matrix.type && tile.element_bytes == matrix.element_bytes), "it cannot convert");
  expect(tile.transposed ? matrix.row_stride == 1 : matrix.column_stride == 1, "the tile's layout is not the tensor's");
  expect(tile.rows <= 4095, "it moves at most 4095 rows");
}

}  // namespace

float widen(uint16_t bits, Type type) {
  uint32_t wide = (uint32_t)bits << 16;
  float value;
  if (type == FLOAT16) wide = (wide & 0x80000000) | (bits & 0x7FFFu) << 13 | ((bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0);
  memcpy(&value, &wide, sizeof value);
  return type == FLOAT16 ? value * 0x1p112f : value;
}

uint16_t narrow(float value, Type type) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  if (value != value) return 0x7FFF;
  if (type == BFLOAT16) return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  const uint32_t sign = bits >> 16 & 0x8000;
  const int exponent = std::max((int)(bits >> 23 & 0xFF) - 127, -14);
  if (exponent > 15) return (uint16_t)(sign | 0x7C00);
  return (uint16_t)(sign | (((exponent + 14) << 10) + (int)std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent))));
}

void load(const View& to, const Matrix& from) {
  issue(MTE2, "TLOAD");
  check_view(to, to.level == L1 ? L1 : UB);
  check_transfer(to, from);
  expect(to.level == UB || std::max(from.row_stride, from.column_stride) <= 65535, "its stride is out of bounds");
  const int size = from.element_bytes;
  const int64_t lines = to.transposed ? from.columns : from.rows, bytes = (to.transposed ? from.rows : from.columns) * size;
  const int64_t pitch = (to.transposed ? from.column_stride : from.row_stride) * size;
  expect(to.level == L1 || pitch >= bytes, "its rows overlap, so the unsigned gap between them wraps");
  for (int64_t line = 0; line < lines; ++line) {
    const char* source = from.start + line * pitch;
    touch_global(source, bytes, false);
    if (to.level == UB) memcpy(touch(to, line, 0, to.columns, true), source, bytes);
    for (int64_t done = 0; to.level == L1 && done < bytes; done += 32) {
      const int64_t count = std::min<int64_t>(32, bytes - done);
      memcpy(touch_block(to, line, done / 32, count, true), source + done, count);
    }
  }
}

void store(const Matrix& to, const View& from) {
  issue(from.level == L0C ? FIX : MTE3, "TSTORE");
  check_view(from, from.level == L0C ? L0C : UB);
  check_transfer(from, to);
  for (int64_t row = 0; row < from.rows; ++row) {
    char* bytes = to.start + row * to.row_stride * to.element_bytes;
    touch_global(bytes, to.columns * to.element_bytes, true);
    if (from.level == L0C) encode(read_row(from, row), to.type, bytes);
    else memcpy(bytes, touch(from, row, 0, from.columns, false), from.columns * from.element_bytes);
  }
}

void extract(const View& to, const View& from, int first_row, int first_column) {
  issue(MTE1, "TEXTRACT");
  check_view(to, to.level == L0B ? L0B : L0A);
  check_view(from, L1);
  expect(to.type == from.type && to.type != INTEGER, "the chip lacks this type here");
  expect(first_row % 16 == 0 && first_column % 16 == 0, "its corner is misaligned");
  expect(first_row + to.height <= from.height && first_column + to.width <= from.width, "it reaches out of bounds");
  const int size = to.element_bytes, in_block = 32 / size;
  std::vector<char*> rows;
  for (int64_t row = 0; row < to.rows; ++row) rows.push_back(touch(to, row, 0, to.columns, true));
  const int64_t lines = from.transposed ? to.columns : to.rows, length = from.transposed ? to.rows : to.columns;
  const int first_line = from.transposed ? first_column : first_row, first = from.transposed ? first_row : first_column;
  for (int64_t line = 0; line < lines; ++line)
    for (int64_t done = 0; done < length; done += in_block) {
      const int64_t count = std::min<int64_t>(in_block, length - done);
      const char* block = touch_block(from, first_line + line, (first + done) / in_block, count * size, false);
      if (!from.transposed) memcpy(rows[line] + done * size, block, count * size);
      for (int64_t i = 0; from.transposed && i < count; ++i) memcpy(rows[done + i] + line * size, block + i * size, size);
    }
}

void multiply(const View& sums, const View& left, const View& right, bool accumulate) {
  issue(M, "TMATMUL");
  spend(M, left.rows * left.columns * right.columns * left.element_bytes / 8192.0);
  check_view(sums, L0C), check_view(left, L0A), check_view(right, L0B);
  expect(sums.type == FLOAT32 && left.type == right.type && left.type != INTEGER, "the chip lacks this type here");
  expect(sums.height == left.height && left.width == right.height && right.width == sums.width, "its tiles' shapes differ");
  expect(sums.rows == left.rows && left.columns == right.rows && right.columns == sums.columns, "its operands' valid shapes differ");
  std::vector<Line> weights, totals;
  for (int64_t step = 0; step < right.rows; ++step) weights.push_back(read_row(right, step));
  for (int64_t row = 0; row < sums.rows; ++row) {
    Line total = accumulate ? read_row(sums, row) : Line(sums.columns), factors = read_row(left, row);
    for (int64_t step = 0; step < right.rows; ++step)
      for (int64_t column = 0; column < sums.columns; ++column) total[column] += factors[step] * weights[step][column];
    totals.push_back(total);
  }
  for (int64_t row = 0; row < sums.rows; ++row) write_row(sums, row, totals[row]);
}

void fill(const View& to, const void* element) {
  issue(V, "TEXPANDS");
  check_view(to, UB);
  expect(to.element_bytes <= 4, "the chip lacks this type here");
  for (int64_t row = 0; row < to.rows; ++row) {
    char* bytes = touch(to, row, 0, to.columns, true);
    for (int64_t column = 0; column < to.columns; ++column) memcpy(bytes + column * to.element_bytes, element, to.element_bytes);
  }
}

void convert(const View& to, const View& from, bool rounds) {
  issue(V, "TCVT");
  check_view(to, UB), check_vector(from, to);
  expect(to.type != INTEGER && from.type != INTEGER && (to.type == FLOAT32) != (from.type == FLOAT32), "the chip lacks this type here");
  expect(rounds == (from.type == FLOAT32), "it has no such rounding mode");
  for (int64_t row = 0; row < to.rows; ++row) write_row(to, row, read_row(from, row));
}

void elementwise(Operation operation, const View& to, const View& left, const View* right, float number) {
  issue(V, "an elementwise instruction");
  check_view(to, UB), check_arithmetic(left, to);
  if (right) check_arithmetic(*right, to);
  for (int64_t row = 0; row < to.rows; ++row) {
    Line a = read_row(left, row), b = right ? read_row(*right, row) : Line(to.columns, number);
    for (int64_t column = 0; column < to.columns; ++column) a[column] = apply(operation, a[column], b[column]);
    write_row(to, row, a);
  }
}

void reduce_rows(Operation operation, const View& to, const View& from, const View& scratch) {
  issue(V, "a row reduction");
  check_view(to, UB), check_arithmetic(from, from), check_arithmetic(scratch, from);
  expect(to.rows == from.rows && to.columns == 1 && to.type == from.type, "its result is not one element a row");
  scribble(scratch);
  for (int64_t row = 0; row < to.rows; ++row) {
    Line values = read_row(from, row);
    for (size_t column = 1; column < values.size(); ++column) values[0] = apply(operation, values[0], values[column]);
    write_row(to, row, {values[0]});
  }
}

void expand(const View& to, const View& from, bool along_rows) {
  issue(V, along_rows ? "TROWEXPAND" : "TCOLEXPAND");
  check_view(to, UB), check_view(from, UB);
  expect(to.type == from.type && to.type != INTEGER, "the chip lacks this type here");
  if (along_rows && current_chip() != A5) pass_through_scalar_unit();
  expect(along_rows ? to.rows == from.rows : to.columns == from.columns, "its operands' valid shapes differ");
  for (int64_t row = 0; row < to.rows; ++row)
    write_row(to, row, along_rows ? Line(to.columns, read_row(from, row)[0]) : read_row(from, 0));
}

void compare(Operation operation, const View& mask, const View& left, const View& right) {
  issue(V, "TCMP");
  check_view(mask, UB), check_arithmetic(left, right), check_arithmetic(right, left);
  for (int64_t row = 0; row < left.rows; ++row) {
    const Line a = read_row(left, row), b = read_row(right, row);
    char* bits = touch(mask, row, 0, (left.columns + 7) / 8, true);
    memset(bits, 0, (left.columns + 7) / 8);
    for (int64_t column = 0; column < left.columns; ++column)
      bits[column / 8] |= (char)((int)apply(operation, a[column], b[column]) << column % 8);
  }
}

void select(const View& to, const View& mask, const View& if_set, const View& if_clear, const View& scratch) {
  issue(V, "TSEL");
  check_view(to, UB), check_view(mask, UB), check_arithmetic(if_set, to), check_arithmetic(if_clear, to);
  scribble(scratch);
  for (int64_t row = 0; row < to.rows; ++row) {
    Line a = read_row(if_set, row), b = read_row(if_clear, row);
    const char* bits = touch(mask, row, 0, (to.columns + 7) / 8, false);
    for (int64_t column = 0; column < to.columns; ++column) a[column] = bits[column / 8] >> column % 8 & 1 ? a[column] : b[column];
    write_row(to, row, a);
  }
}

char* scalar_access(const View& tile, int64_t index, bool writes) {
  issue(S, writes ? "SetValue" : "GetValue");
  check_view(tile, UB);
  return touch(tile, index / tile.width, index % tile.width, 1, writes);
}

void scalar_read(const void* address, size_t bytes) {
  issue(S, "a scalar read");
  touch_global(address, bytes, false);
}

}  // namespace emulator
