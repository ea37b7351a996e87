// The dot-product instructions of x86, and AMX. A 32-bit word holds 4 int8 or 2 bf16 elements along K.
#pragma once
#include "multiply.h"

// Adds to each accumulator the dot product of its word of `a`, in uint8, with its word of `b`, in int8.
INLINE void dot_int8(Integers* acc, Integers a, Integers b) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(*acc) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(*acc) : "x"(a), "x"(b));
#endif
}

// The same for bf16, with fp32 accumulators. Subnormal numbers count as zero.
INLINE void dot_bf16(Integers* acc, Integers a, Integers b) {
#ifdef __AVX512BF16__
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(*acc) : "v"(a), "v"(b));
#endif
}

#ifdef __AMX_TILE__
// Both also zero all tiles.
INLINE void configure_tiles(const TileShapes* shapes) { __asm__ volatile("ldtilecfg %0" : : "m"(*shapes)); }
INLINE void release_tiles(void) { __asm__ volatile("tilerelease"); }

// A tile's number is part of the instruction. Strides are in bytes.
#define ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define LOAD_TILE(tile, start, stride) \
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(start), "r"((int64_t)(stride)) : "memory")
#define STREAM_TILE(tile, start, stride) /* is not kept in L1 */ \
  __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile : : "r"(start), "r"((int64_t)(stride)) : "memory")
#define STORE_TILE(tile, start, stride) \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(start), "r"((int64_t)(stride)) : "memory")
// acc[row][column] += the dot product of each a[row][word] with b[word][column].
#define DOT_INT8_TILES(acc, a, b) __asm__ volatile("tdpbusd %%tmm" #b ", %%tmm" #a ", %%tmm" #acc : :)
#define DOT_BF16_TILES(acc, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #acc : :)
#endif
