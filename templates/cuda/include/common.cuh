// What kernels build from the instructions in ptx.cuh. The emulator runs this file as it is.
#pragma once
#include "ptx.cuh"

#define INFINITY __builtin_huge_valf()
#define NAN __builtin_nanf("")
constexpr float LOG2_E = 1.44269504f;

template <class To, class From> DEVICE To reinterpret(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}

template <class T> DEVICE T exchange(T value, int distance) {
  union { uint32_t words[2]; T value; } both = {};
  both.value = value;
  both.words[0] = shuffle_xor(both.words[0], distance);
  if (sizeof(T) > 4) both.words[1] = shuffle_xor(both.words[1], distance);
  return both.value;
}

DEVICE float widen(float x) { return x; }

// Sums RESULTS values across a warp, and returns the total of value `lane % RESULTS`. At each step a lane keeps half of
// its values and sends the other half, which takes far fewer shuffles than a reduction for each value.
template <int RESULTS> DEVICE float add_across_warp(float (&acc)[RESULTS]) {
#pragma unroll
  for (int distance = RESULTS / 2; distance > 0; distance /= 2) {
    const bool keeps_upper = thread_index() & distance;
#pragma unroll
    for (int i = 0; i < RESULTS / 2; ++i)
      if (i < distance) acc[i] = (keeps_upper ? acc[i + distance] : acc[i]) + exchange(keeps_upper ? acc[i] : acc[i + distance], distance);
  }
#pragma unroll
  for (int distance = RESULTS; distance < 32; distance *= 2) acc[0] += exchange(acc[0], distance);
  return acc[0];
}

// Readers of a posted result poll it until no element is the sentinel, a NaN with its upper 16 bits set. So a result
// with those bits is stored as another NaN. See passes/execute/posted_results.py.
constexpr uint32_t SENTINEL = 0xFFFF0000;
template <class T> DEVICE uint32_t avoid_sentinel(uint32_t word) {
  if (word >= SENTINEL) word -= 0x10000;
  return sizeof(T) == 2 && word << 16 >= SENTINEL ? word - 1 : word;
}

template <int COUNT, class T> DEVICE void store_results(T* to, const void* from) {
  constexpr int BYTES = COUNT * sizeof(T);
#ifdef POSTS_RESULTS
  Bytes<BYTES> bits;
  copy_vector<BYTES>(&bits, from);
  if constexpr (BYTES == 2) {
    bits.word = avoid_sentinel<T>(bits.word);
  } else {
#pragma unroll
    for (uint32_t& word : bits.words) word = avoid_sentinel<T>(word);
  }
  post_word((Bytes<BYTES>*)to, bits);
#else
  copy_vector<BYTES>(to, from);
#endif
}
template <class T, class Value> DEVICE void store_result(T* to, Value value) {
  const T stored = value;
  store_results<1>(to, &stored);
}

// `buildsys profile` compiles a bundle's kernels again with TRACED. Each block then notes where and when it ran.
#ifdef TRACED
struct BlockTime { int64_t launch, lane, start, end; };  // as buildsys_task
struct Trace { BlockTime* times; int64_t launch; };
struct BlockTimer {
  const Trace& trace;
  MEMBER BlockTime* own() const { return trace.times + member_index() * block_count() + block_index(); }
  MEMBER BlockTimer(const Trace& trace) : trace(trace) {
    if (trace.times && thread_index() == 0) own()->launch = trace.launch, own()->lane = core_index(), own()->start = nanoseconds();
  }
  MEMBER ~BlockTimer() {
    if (trace.times && thread_index() % 32 == 0) raise_to(&own()->end, nanoseconds());
  }
};
#define TRACE_PARAMETER , GRID_CONSTANT Trace trace
#define TRACE_BLOCK const BlockTimer timer(trace)
#else
#define TRACE_PARAMETER
#define TRACE_BLOCK
#endif

// Broadcasts lane 0's value, so that the compiler knows it to be warp-uniform.
DEVICE int uniform(int value) { return shuffle_from(value, 0); }

// The quick functions err by about as much as rounding to fp16 or bf16 does.
DEVICE float quick_exp(float x) { return quick_exp2(x * LOG2_E); }
// The polynomial is a minimax fit of atanh(erf(x)) / x, which leaves an error of 4e-5.
DEVICE float quick_erf(float x) {
  const float square = minimum(x * x, 16);
  return quick_tanh(x * (1.1281434f + square * (0.10408121f - square * 0.0017864855f)));
}

// Byte `index` of `word`, less `zero`, as a float. Placed in the low mantissa bits of 2^23, it needs no conversion.
DEVICE float byte_less(uint32_t word, int index, int zero) {
  return reinterpret<float>(permute_bytes(0x4B000000, word, 0x3214 + index)) - (0x1p23f + zero);
}
DEVICE float widen_byte(const uint8_t* bytes, int index) {
  Bytes<4> four;
  copy_vector<4>(&four, bytes + index / 4 * 4);
  return byte_less(four.words[0], index % 4, 0);
}

// The field at `position` of a word of quantised weights, less `zero`. The compiler shares each mask among four fields.
template <int BITS> DEVICE float field_less(uint32_t word, int position, int zero) {
  constexpr uint32_t FIELD = (1 << BITS) - 1, EACH_BYTE = 0x01010101, IN_BYTE = 8 / BITS;
  return byte_less(word >> position % IN_BYTE * BITS & FIELD * EACH_BYTE, position / IN_BYTE, zero);
}

DEVICE uint8_t to_fp8(float x) {
  const float four[4] = {x};
  return to_fp8_four(four);
}

DEVICE float from_fp8(uint8_t code) { return widen(Half{uint16_t(widen_fp8_pair(Half{}, code))}); }

template <int COUNT, uint32_t ROUND_FOUR(const float*)> DEVICE void store_rounded(uint8_t* to, const float* steps) {
  alignas(16) uint32_t words[(COUNT + 3) / 4];
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const float four[4] = {steps[i], steps[i + 1], steps[(i + 2) % COUNT], steps[(i + 3) % COUNT]};
    words[i / 4] = ROUND_FOUR(four);
  }
  copy_vector<COUNT>(to, words);
}

// x * 0 + x is x, or NaN for an infinity, and fmaxf passes over a NaN. So the test takes one FMA and one FMNMX an
// element, and no branch. A tree hides their latency, which counts in kernels that last a few microseconds.
template <int COUNT> DEVICE float largest_finite(const float* x) {
  if constexpr (COUNT == 1) return MATH(fabsf)(x[0] * 0 + x[0]);
  else return MATH(fmaxf)(largest_finite<COUNT / 2>(x), largest_finite<COUNT - COUNT / 2>(x + COUNT / 2));
}
template <int COUNT> DEVICE bool overflows_fp16(const float (&x)[COUNT]) { return largest_finite<COUNT>(x) >= 65520.0f; }

template <int COUNT> DEVICE bool has_nonfinite(const float (&x)[COUNT]) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) zero += x[i] * 0;
  return zero != 0;
}

// Starts a small constant on its way to the L2 cache, while earlier kernels still run.
template <class Pointer> DEVICE void prefetch_constant(Pointer constant, int elements, int threads) {
  constexpr int PER_LINE = 128 / sizeof(constant[0]);
#pragma unroll 1
  for (int i = thread_index() * PER_LINE; i < elements; i += threads * PER_LINE) prefetch_line(&constant[i]);
}

// A tile in shared memory has rows of SPAN bytes, in the 32, 64 or 128-byte swizzle that TMA writes and wgmma reads. Each
// row's 16-byte units are permuted, so that eight rows of one column lie in different banks.
template <int SPAN> DEVICE uint32_t swizzle(int row, int unit) {
  const uint32_t offset = row * SPAN + unit * 16;
  return offset ^ (offset >> 3 & (SPAN - 16));
}

// The wgmma matrix descriptor of such a tile. A wider tile is cut into slabs of SPAN bytes a row, `slab_bytes` apart.
template <int SPAN> DEVICE uint64_t describe(uint32_t address, int slab_bytes = 16) {
  constexpr uint64_t MODE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : 3, EIGHT_ROWS = 8 * SPAN;
  return (address & 0x3FFFF) >> 4 | uint64_t(slab_bytes >> 4) << 16 | EIGHT_ROWS >> 4 << 32 | MODE << 62;
}
DEVICE uint64_t moved(uint64_t descriptor, int bytes) {
  return (descriptor & ~0xFFFFFFFFul) | uint32_t(uint32_t(descriptor) + (bytes >> 4));
}

// An MMA gives each of four neighbouring lanes two columns of every eight. If row `row` of B's tile is loaded from the
// column returned here, a lane gets PAIRS adjacent pairs instead, and can store them as one vector.
template <int PAIRS> DEVICE int interleaved(unsigned row) {
  return row / (8 * PAIRS) * 8 * PAIRS + row % 8 / 2 * 2 * PAIRS + row / 8 % PAIRS * 2 + row % 2;
}

// Where B cannot be interleaved, shuffles do it: a lane trades its two pairs from 16 columns for four adjacent columns.
// Returns the first of them.
DEVICE int gather_four_columns(float (&values)[4]) {
  const bool odd = thread_index() & 1;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float received = exchange(odd ? values[i] : values[2 + i], 1);
    values[i] = odd ? received : values[i];
    values[2 + i] = odd ? values[2 + i] : received;
  }
  return odd * 8 + (thread_index() & 2) * 2;
}

// Online softmax, one tile of keys at a time. Scores are shifted by the running maximum before they are scaled, so that a
// mask of the lowest float does not overflow. A row that is all minus infinity so far is not shifted.
struct RunningSoftmax { float largest, total; };
DEVICE float shift_of(float largest) { return largest == -INFINITY ? 0 : largest; }

// What a row's weighted sum becomes. A total of zero or NaN means that the softmax is NaN.
template <bool NAN_IS_ZERO> DEVICE float normalise(float sum, float total, float inverse) {
  return NAN_IS_ZERO && !(total > 0) ? 0 : sum * inverse;
}

// The address that a lane gives ldmatrix for a 16 x 16 matrix, in a tile of slabs with ROWS rows each. The four 8 x 8
// quarters come down then across, or with ACROSS_FIRST the other way. The swizzle repeats every eight rows, so all
// that depends on the lane is computed once for a whole tile.
template <int SPAN, int ROWS, bool ACROSS_FIRST> DEVICE uint32_t matrix_row(uint32_t tile, int row, int column) {
  const unsigned lane = unsigned(thread_index()) % 32;
  const unsigned down = ACROSS_FIRST ? lane / 16 : lane / 8 % 2, across = ACROSS_FIRST ? lane / 8 % 2 : lane / 16;
  return tile + column * 2 / SPAN * ROWS * SPAN + row * SPAN + (swizzle<SPAN>(down * 8 + lane % 8, across) ^ column * 2 % SPAN);
}
