// One emulated Ascend core, with no templates: instructions.h reduces each PTO call to one of these.
// Instructions run in program order, and every access is checked against what flags and barriers have really ordered.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace emulator {

enum Pipe { S, V, M, MTE1, MTE2, MTE3, FIX, PIPES, ALL = PIPES };
enum Level { UB, L1, L0A, L0B, L0C, LEVELS };
enum Type { FLOAT32, FLOAT16, BFLOAT16, INTEGER };
enum Chip { A2_OR_A3, A5 };
enum Operation { ADD, SUB, MUL, DIV, MIN, MAX, NEG, ABS, EXP, LOG, SQRT, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL };

struct View {
  Level level;
  Type type;
  int element_bytes, height, width;  // as declared
  bool transposed;
  int64_t address, rows, columns;  // as assigned, and valid
};

struct Matrix {
  char* start;
  Type type;
  int element_bytes;
  int64_t rows, columns, row_stride, column_stride;
};

void load(const View& to, const Matrix& from);
void store(const Matrix& to, const View& from);
void extract(const View& to, const View& from, int row, int column);
void multiply(const View& sums, const View& left, const View& right, bool accumulate);
void fill(const View& to, const void* element);
void convert(const View& to, const View& from, bool rounds);
void elementwise(Operation operation, const View& to, const View& left, const View* right, float number);
void reduce_rows(Operation operation, const View& to, const View& from, const View& scratch);
void expand(const View& to, const View& from, bool along_rows);
void compare(Operation operation, const View& mask, const View& left, const View& right);
void select(const View& to, const View& mask, const View& if_set, const View& if_clear, const View& scratch);
char* scalar_access(const View& tile, int64_t index, bool writes);
void scalar_read(const void* address, size_t bytes);

void set_flag(Pipe source, Pipe destination, int event);
void wait_flag(Pipe source, Pipe destination, int event);
void barrier(Pipe pipe);
int core_number();

float widen(uint16_t bits, Type type);
uint16_t narrow(float value, Type type);

struct Kernel {
  const char* name;
  Chip chip;
  size_t words;
  void (*run)(const uint64_t* words);
  bool is_on_cube = false;  // as it was loaded
};
int register_kernel(const Kernel& kernel);

}  // namespace emulator
