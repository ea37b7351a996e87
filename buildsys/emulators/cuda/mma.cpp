// The tensor cores, with their fp16, bf16, TF32, int8 and fp8 operands. A wgmma reads its operands and writes its
// accumulators only at the wait that covers it.
#include <algorithm>
#include <cmath>

#include "state.h"

#if defined(__x86_64__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

namespace emulator {

namespace {

struct HalfTable {
  float values[1 << 16];

  HalfTable() {
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                         : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                        : std::ldexp(float(fraction), -24);
      values[bits] = bits >> 15 ? -size : size;
    }
  }
} const fp16_table;

float widen(bool is_bfloat, uint16_t bits) { return is_bfloat ? __builtin_bit_cast(float, uint32_t(bits) << 16) : fp16_table.values[bits]; }

float truncated_to_tf32(uint32_t bits) { return __builtin_bit_cast(float, bits & 0xFFFFE000); }

// Element (row, depth) of a warp's 16 x 16 left operand, given each lane's four registers.
template <class Registers> uint16_t fragment_element(Registers registers_of, int row, int depth) {
  return registers_of(row % 8 * 4 + depth % 8 / 2)[row / 8 + depth / 8 * 2] >> depth % 2 * 16;
}

// Reads `count` x 32 bytes through a descriptor, and hands `take` each pair of them with its depth and outer index.
template <class Take> void read_operand(uint64_t descriptor, bool along_depth, int count, Take take) {
  const uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const int mode = descriptor >> 62, span = 256 >> mode;
  if (!mode) fail("a wgmma's operand is not swizzled, which the emulator does not model");
  const auto unit = [&](uint32_t address) { return (const uint16_t*)shared_bytes(swizzled(address, span), 16); };
  if (along_depth) {
    for (int outer = 0; outer < count; ++outer)
      for (int depth = 0; depth < 16; depth += 8) {
        const uint16_t* eight = unit(start + outer / 8 * stride + outer % 8 * span + depth * 2);
        for (int i = 0; i < 8; ++i) take(depth + i, outer, eight[i]);
      }
    return;
  }
  for (int depth = 0; depth < 16; ++depth)
    for (int outer = 0; outer < count; outer += 8) {
      const uint16_t* eight = unit(start + depth / 8 * stride + depth % 8 * span + outer * 2 / span * leading + outer * 2 % span);
      for (int i = 0; i < 8; ++i) take(depth, outer + i, eight[i]);
    }
}

// Adds 16 steps of K to `acc`.
VECTORISED void multiply_row(const float (*a)[256], const float (*b)[256], int row, int columns, float* __restrict__ acc) {
  float left[16];
  for (int depth = 0; depth < 16; ++depth) left[depth] = a[depth][row];
  for (int column = 0; column < columns; ++column) {
    float sum = acc[column];
    for (int depth = 0; depth < 16; ++depth) sum += left[depth] * b[depth][column];
    acc[column] = sum;
  }
}

int32_t wrapping_sum(int32_t a, int32_t b) { return uint32_t(a) + uint32_t(b); }

void execute(Thread* group, size_t position) {
  static float a[32][256], b[32][256], acc[256];  // A float holds a sum of 32 int8 products exactly.
  const auto wgmma_of = [&](int thread) -> const Wgmma& { return group[thread].wgmmas[position].wgmma; };
  const Wgmma& wgmma = wgmma_of(0);
  for (int thread = 1; thread < 128; ++thread)
    if (wgmma_of(thread).a != wgmma.a || wgmma_of(thread).b != wgmma.b) fail("a warpgroup's threads differ on a descriptor");
  const bool is_bfloat = wgmma.operands == Operands::BF16, is_int8 = wgmma.operands == Operands::INT8;
  const bool is_tf32 = wgmma.operands == Operands::TF32, is_fp8 = wgmma.operands == Operands::FP8;
  const auto into = [=](float (*to)[256], auto byte) {
    return [=](int depth, int outer, uint16_t bits) {
      if (is_int8) to[2 * depth][outer] = decltype(byte)(bits), to[2 * depth + 1][outer] = decltype(byte)(bits >> 8);
      else if (is_fp8) to[2 * depth][outer] = widen_fp8(bits), to[2 * depth + 1][outer] = widen_fp8(bits >> 8);
      else if (!is_tf32) to[depth][outer] = widen(is_bfloat, bits);
      // A float comes as its low half and then its high half, and every other step of K is left at zero.
      else if (depth % 2 == 0) to[depth][outer] = bits;
      else to[depth][outer] = truncated_to_tf32(uint32_t(bits) << 16 | uint32_t(to[depth - 1][outer])), to[depth - 1][outer] = 0;
    };
  };
  read_operand(wgmma.b, !wgmma.b_is_n_major, wgmma.columns, into(b, int8_t{}));
  if (!wgmma.a_registers) read_operand(wgmma.a, true, 64, into(a, uint8_t{}));
  for (int row = 0; row < 64; ++row) {
    const int warp = row / 16 * 32;
    const auto registers_of = [&](int lane) { return wgmma_of(warp + lane).a_registers; };
    for (int depth = 0; wgmma.a_registers && depth < 16; ++depth)
      a[depth][row] = widen(is_bfloat, fragment_element(registers_of, row % 16, depth));
    std::fill_n(acc, wgmma.columns, 0);
    for (int depth = 0; depth < (is_int8 || is_fp8 ? 32 : 16); depth += 16) multiply_row(a + depth, b + depth, row, wgmma.columns, acc);
    for (int lane = 0; lane < 4; ++lane) {
      void* held = wgmma_of(warp + row % 8 * 4 + lane).acc;
      for (int column = 2 * lane, first = row % 16 / 8 * 2; column < wgmma.columns; column += 8, first += 4)
        for (int i = 0; i < 2; ++i) {
          int32_t* integer = (int32_t*)held + first + i;
          float* real = (float*)held + first + i;
          if (is_int8) *integer = wrapping_sum(*integer, acc[column + i]);
          else *real = (wgmma.accumulate ? *real : 0) + acc[column + i];
        }
    }
  }
}

}  // namespace

float widen_half(uint16_t bits) { return fp16_table.values[bits]; }

uint16_t narrow_half(float value) {
  const uint32_t sign = __builtin_bit_cast(uint32_t, value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (!(size < 65520)) return sign | (size == size ? 0x7C00 : 0x7FFF);
  // Adding one half leaves a subnormal's bits, rounded to even, at the bottom of the sum.
  if (size < 0x1p-14f) return sign | (__builtin_bit_cast(uint32_t, size + 0.5f) & 0x7FF);
  const uint32_t bits = __builtin_bit_cast(uint32_t, size) - (112u << 23);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

uint16_t narrow_bfloat(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}

// E4M3 has the fields of fp16 with a bias that is less by 8, and only one NaN.
float widen_fp8(uint8_t bits) { return (bits & 127) == 127 ? NAN : 256 * fp16_table.values[(bits & 128) << 8 | (bits & 127) << 7]; }

uint32_t narrow_fp8(float value) {
  if (value != value) return 0x7F;
  const float size = std::fmin(std::fabs(value), 448.0f);
  const int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
  return std::signbit(value) << 7 | ((exponent + 6) * 8 + int(std::nearbyint(std::ldexp(size, 3 - exponent))));
}

void load_matrices(uint32_t* to, uint32_t row, bool transposed) {
  Slot mine;
  memcpy(mine.words, shared_bytes(row, 16), 16);
  const Slot* rows = gather_warp(mine);
  const int lane = current->index % 32;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto element = [&](int row, int column) { return rows[row].words[column / 2] >> column % 2 * 16 & 0xFFFF; };
    to[matrix] = transposed ? element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16 : rows[lane / 4].words[lane % 4];
  }
}

void warp_multiply(bool is_bfloat, float* d, const uint32_t* a, const uint32_t* b) {
  const Slot* lanes = gather_warp({{a[0], a[1], a[2], a[3], b[0], b[1]}});
  const int lane = current->index % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int depth = 0; depth < 16; ++depth) {
      const uint16_t left = fragment_element([&](int other) { return lanes[other].words; }, row, depth);
      const uint16_t right = lanes[column * 4 + depth % 8 / 2].words[4 + depth / 8] >> depth % 2 * 16;
      d[i] += widen(is_bfloat, left) * widen(is_bfloat, right);
    }
  }
}

void warp_multiply_tf32(float* d, const uint32_t* a, const uint32_t* b) {
  const Slot* lanes = gather_warp({{a[0], a[1], a[2], a[3], b[0], b[1]}});
  const int lane = current->index % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int depth = 0; depth < 8; ++depth)
      d[i] += truncated_to_tf32(lanes[row % 8 * 4 + depth % 4].words[row / 8 + depth / 4 * 2]) *
              truncated_to_tf32(lanes[column * 4 + depth % 4].words[4 + depth / 4]);
  }
}

// Hands `add` each result's number with each pair of bytes that it multiplies.
template <class Add> static void warp_multiply_bytes(const uint32_t* a, const uint32_t* b, Add add) {
  const Slot* lanes = gather_warp({{a[0], a[1], a[2], a[3], b[0], b[1]}});
  const int lane = current->index % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int depth = 0; depth < 32; ++depth)
      add(i, lanes[row % 8 * 4 + depth % 16 / 4].words[row / 8 + depth / 16 * 2] >> depth % 4 * 8,
          lanes[column * 4 + depth % 16 / 4].words[4 + depth / 16] >> depth % 4 * 8);
  }
}

void warp_multiply_int8(int32_t* d, const uint32_t* a, const uint32_t* b) {
  warp_multiply_bytes(a, b, [=](int i, uint8_t left, int8_t right) { d[i] = wrapping_sum(d[i], left * right); });
}

void warp_multiply_fp8(float* d, const uint32_t* a, const uint32_t* b) {
  warp_multiply_bytes(a, b, [=](int i, uint8_t left, uint8_t right) { d[i] += widen_fp8(left) * widen_fp8(right); });
}

void multiply_begin() { current->fenced = true; }

void multiply(const Wgmma& wgmma) {
  if (!current->fenced) fail("a wgmma has no fence before it");
  current->wgmmas.push_back({wgmma, current->wgmma_groups});
}

void multiply_commit() {
  ++current->wgmma_groups;
  current->fenced = false;
}

void multiply_wait(int pending) {
  Thread* group = current->block->threads + current->index / 128 * 128;
  join(current->block->warpgroups[current->index / 128], 128, true, "their warpgroup", [&] {
    for (int thread = 1; thread < 128; ++thread)
      if (group[thread].wgmmas.size() != group->wgmmas.size()) fail("a warpgroup's threads issued different wgmmas");
    size_t done = 0;
    while (done < group->wgmmas.size() && group->wgmmas[done].group < group->wgmma_groups - pending) execute(group, done++);
    for (int thread = 0; thread < 128; ++thread) group[thread].wgmmas.erase(group[thread].wgmmas.begin(), group[thread].wgmmas.begin() + done);
  });
}

}  // namespace emulator
