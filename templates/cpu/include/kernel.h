// What every CPU kernel includes. It needs no C library headers, so that any compiler can target any processor.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE static inline __attribute__((always_inline))
#define KERNEL __attribute__((visibility("default")))

// Marks a loop whose iterations are independent. Unrolling it first would hide it from the loop vectoriser.
#ifdef __clang__
#define LANES _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define LANES _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define UNROLL _Pragma("GCC unroll 16")
#endif

// The same, for a multiple of 16, 32 or 64 lanes. Several vectors at a time hide each other's latency, and keep totals in registers.
#if defined(__clang__) && defined(__AVX2__)
#ifdef __AVX512F__
#define MOST_LANES 64
#else
#define MOST_LANES 32
#endif
#define PRAGMA(text) _Pragma(#text)
#define WHOLE_LANES(count) PRAGMA(clang loop vectorize(assume_safety) vectorize_width(count < MOST_LANES ? count : MOST_LANES) interleave(disable) unroll(disable))
#else
#define WHOLE_LANES(count) LANES
#endif

// Clang 22's vectoriser can take x[i % 8] for x[i]: it assumes that the three bits never wrap, and drops its check of that
// if the loop also checks a wider index. So it is shown no integer that wraps early. It cannot know a weak constant's value.
__attribute__((weak)) const int32_t UNKNOWN_ZERO = 0;
#define UNTRACED(index) ((index) ^ (__builtin_constant_p(index) ? 0 : UNKNOWN_ZERO))

// In a masked lane, Clang's vectoriser divides by 1 instead, and may then take a vector's address from that lane. So it
// is not shown a division by a variable.
#define OPAQUE static __attribute__((const, noinline, unused))
OPAQUE uint32_t divide_uint32_t(uint32_t a, uint32_t b) { return a / b; }
OPAQUE uint64_t divide_uint64_t(uint64_t a, uint64_t b) { return a / b; }
#define BY_CONSTANT(a, b) ((b) & ((b) - 1) ? (a) / (b) : UNTRACED((a) / (b)))
#define DIVIDE(type, a, b) (__builtin_constant_p(b) ? BY_CONSTANT((type)(a), (type)(b)) : divide_##type((type)(a), (type)(b)))

// What a lane loop reads in the place of padding.
static const _Alignas(64) uint64_t ZEROS[64] __attribute__((unused)) = {0};

// Memory that all tasks of a launch share, as large as a thread's scratch. The counters are zero, and must be left so.
typedef struct {
  int32_t counters[1024];
  uint8_t data[];
} Common;
INLINE Common* common_of(void* scratch) { return ((Common**)scratch)[-1]; }

#define REINTERPRET(name, to, from) \
  INLINE to reinterpret_##name(from value) { return (union { from source; to result; }){value}.result; }
REINTERPRET(uint32, uint32_t, float)
REINTERPRET(uint64, uint64_t, double)
REINTERPRET(float32, float, uint32_t)
REINTERPRET(float64, double, uint64_t)

// Truncates a float for a type of 8 or 16 bits. A plain conversion saturates here, which x86 does a lane at a time.
#ifdef __AVX2__
INLINE uint32_t short_integer(float value) { return reinterpret_uint32(__builtin_truncf(value) + 0x1.8p23f); }
#else
INLINE uint32_t short_integer(float value) { return (uint32_t)(int32_t)value; }
#endif

// The IR's `saturate`, for a multiple of 64 floats. Packing saturates by itself, and a NaN becomes the lowest integer.
INLINE void store_saturated(uint8_t* to, const float* from, int count) {
#ifdef __AVX2__
#ifdef __AVX512BW__
  enum { LANES_AT_ONCE = 16 };
#else
  enum { LANES_AT_ONCE = 8 };
#endif
  typedef int32_t Words __attribute__((vector_size(4 * LANES_AT_ONCE), aligned(1), may_alias));
  typedef float Values __attribute__((vector_size(4 * LANES_AT_ONCE), aligned(4), may_alias));
  const Values highest = 255.0f + (Values){0};
  Words order, parts[4];  // Packing works within 16 bytes, which shuffles the words.
  UNROLL for (int i = 0; i < LANES_AT_ONCE; ++i) order[i] = i % (LANES_AT_ONCE / 4) * 4 + i / (LANES_AT_ONCE / 4);
  UNROLL for (int first = 0; first < count; first += 4 * LANES_AT_ONCE) {
    UNROLL for (int i = 0; i < 4; ++i)
      __asm__("vminps %1, %2, %0; vcvttps2dq %0, %0" : "=v"(parts[i]) : "v"(((const Values*)(from + first))[i]), "v"(highest));
    __asm__("vpackssdw %1, %0, %0; vpackssdw %3, %2, %2; vpackuswb %2, %0, %0; vpermd %0, %4, %0"
            : "+&v"(parts[0]), "+&v"(parts[1]), "+&v"(parts[2]), "+&v"(parts[3]) : "v"(order));
    *(Words*)(to + first) = parts[0];
  }
#else
  LANES for (int i = 0; i < count; ++i) to[i] = (uint8_t)(int32_t)(0.0f < from[i] ? from[i] < 255.0f ? from[i] : 255.0f : 0.0f);
#endif
}

typedef uint16_t float16;
typedef uint16_t bfloat16;

INLINE float widen_bfloat16(bfloat16 stored) { return reinterpret_float32((uint32_t)stored << 16); }

INLINE bfloat16 narrow_bfloat16(float value) {
#if defined(__AVX512BF16__) && defined(__AVX512VL__) && __clang_major__ >= 19
  return (union { __bf16 half; bfloat16 bits; }){(__bf16)value}.bits;  // A subnormal number becomes zero.
#endif
  const uint32_t bits = reinterpret_uint32(value);
  return (bfloat16)((value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#if defined(__F16C__) || defined(__aarch64__)
INLINE float widen_float16(float16 stored) { return (union { float16 bits; _Float16 half; }){stored}.half; }
INLINE float16 narrow_float16(float value) { return (union { _Float16 half; float16 bits; }){(_Float16)value}.bits; }
// The compiler may merge two narrowing steps into a call of this, and kernels link with no library that has it.
__attribute__((weak)) _Float16 __truncdfhf2(double value) {
  volatile float halfway = (float)value;
  return (_Float16)halfway;
}
#else
INLINE float widen_float16(float16 stored) {
  const uint32_t sign = (uint32_t)(stored & 0x8000) << 16, rest = (uint32_t)(stored & 0x7FFF) << 13;
  const uint32_t finite = reinterpret_uint32(reinterpret_float32(rest) * 0x1p112f);  // moves the exponent's bias
  return reinterpret_float32(sign | (rest >= 0x0F800000 ? rest | 0x7F800000 : finite));
}

INLINE float16 narrow_float16(float value) {
  const uint32_t bits = reinterpret_uint32(value), rest = bits & 0x7FFFFFFF;
  const uint32_t normal = (rest - (112u << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
  // At 0.5 a float's last place is worth the smallest float16, so this addition does the rounding.
  const uint32_t subnormal = reinterpret_uint32(reinterpret_float32(rest) + 0.5f) - 0x3F000000;
  const uint32_t result = rest > 0x7F800000 ? 0x7E00 : rest >= 0x47800000 ? 0x7C00 : rest < 0x38800000 ? subnormal : normal;
  return (float16)((bits >> 16 & 0x8000) | result);
}
#endif

// The functions below have no branch and no call, so lane loops vectorise through them. Each is a minimax fit, within
// four units in the last place.

// e^x / 2^n, for the nearest whole n.
INLINE float exp_fraction(float x, float n) {
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
  return 1.0f + r + r * r * (0.5f + r * (0.16666517f + r * (0.04166626f + r * (0.008369157f + r * 0.0013946454f))));
}

// A result below the smallest normal float is zero.
INLINE float vector_exp(float x) {
  const float bounded = x < -87.33f ? -87.33f : x > 89.0f ? 89.0f : x;
  const float shifted = bounded * 1.44269504f + 0x1.8p23f;  // leaves the nearest integer in the low bits
  const float n = shifted - 0x1.8p23f, series = exp_fraction(bounded, n);
  // 2^128 is no float, so a positive power is applied as 2^(n-1) and 2.
  const float power = reinterpret_float32((reinterpret_uint32(shifted) + (n > 0 ? 126 : 127)) << 23);
  return x < -87.33f ? 0.0f : (n > 0 ? series + series : series) * power;
}

INLINE float within_one(float y) {
  const float below = 1.0f < y ? 1.0f : y;
  return -1.0f > below ? -1.0f : below;
}

#ifdef COARSE_ERF
// Within 3e-5, for results that are rounded to 8 bits. Past 3 the polynomial only grows.
INLINE float vector_erf(float x) {
  const float s = x * x;
  const float high = 0.0042354264f + s * (-0.00051103666f + s * (4.10605e-05f + s * (-1.944821e-06f + s * 4.0742062e-08f)));
  return within_one(x * (1.1282685f + s * (-0.37531486f + s * (0.111079335f + s * (-0.02510286f + s * high)))));
}
#else
// It is fitted as 1 - erfc, so that little is lost where a GELU adds 1 to a value near -1. With erfc = 2^n (1 + rest), n is
// 0 for a small x, and nothing cancels there. Both polynomials are split in halves, which shortens the dependency chain.
INLINE float vector_erf(float x) {
  const float size = __builtin_fabsf(x), t = 4.0f < size ? 4.0f : size, s = t * t;
  const float tail = (-0.00048162666f - t * 0.0016673562f) + s * (0.0005000276f - t * 5.1956333e-05f);
  const float slope = -1.6279072f + t * (-0.91843987f + t * ((-0.14836523f + t * 0.027996274f) + s * tail));  // log2(erfc) / t
  const float shifted = t * slope + (0x1.8p23f + 127), r = t * slope - (shifted - (0x1.8p23f + 127)), q = r * r;
  const float series = 0.6931472f + r * ((0.24022649f + r * 0.055503573f) + q * ((0.009618238f + r * 0.0013390741f) + q * 0.00015403521f));
  const float power = reinterpret_float32(reinterpret_uint32(shifted) << 23);
  return __builtin_copysignf((1.0f - power) - power * r * series, x);
}
#endif

INLINE float vector_tanh(float x) {
  const float s = x * x;
  const float p = 1.0f + s * (0.13381028f + s * (0.0034955908f + s * (2.0609124e-05f + s * 1.3354714e-08f)));
  const float q = 1.0f + s * (0.46714345f + s * (0.025876993f + s * (0.0003285639f + s * 7.776581e-07f)));
  return within_one(s > 9.0f * 9.0f ? x : x * p / q);
}
