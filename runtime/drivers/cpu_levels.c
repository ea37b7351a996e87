#include "cpu_levels.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char* const names[] = {"baseline", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"};

int cpu_level_named(const char* name) {
  for (int level = 0; level <= LEVEL_AMX; level++)
    if (!strcmp(names[level], name)) return level;
  return -1;
}

const char* cpu_best_level(unsigned levels) {
  int level = LEVEL_AMX;
  while (level && !(levels >> level & 1)) level--;
  return names[level];
}

#ifdef __x86_64__
#include <cpuid.h>

// Older compilers' headers lack these. They are bits of leaf 7: EAX of its second page, and EDX of its first.
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5, AMX_BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25 };
// The registers that the system saves, as XGETBV tells.
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe0, SAVES_TILES = 3 << 17 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };  // Linux's ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// avx2 and avx512 are x86-64-v3 and v4, as the psABI defines them.
unsigned cpu_host_levels(void) {
  const unsigned basic = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B | bit_AVX |
                         bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE;
  const unsigned v3 = bit_AVX2 | bit_BMI | bit_BMI2;
  const unsigned v4 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
  unsigned a, b, c, d, saved, later = 0, ignored, levels = 1u << LEVEL_BASELINE;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, basic)) return levels;
  if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || !has(c, bit_LZCNT)) return levels;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, v3) || !has(saved, SAVES_YMM)) return levels;
  if (a >= 1) __get_cpuid_count(7, 1, &later, &ignored, &ignored, &ignored);
  levels |= 1u << LEVEL_AVX2 | (unsigned)has(later, AVX_VNNI) << LEVEL_AVX_VNNI;
  // Each of these needs those before it.
  const bool steps[] = {has(b, v4) && has(saved, SAVES_ZMM), has(c, bit_AVX512VNNI), has(later, AVX512_BF16),
                        has(d, AMX_BF16_TILE_INT8) && has(saved, SAVES_TILES)};
  for (int level = LEVEL_AVX512; level <= LEVEL_AMX && steps[level - LEVEL_AVX512]; level++) levels |= 1u << level;
  return levels;
}

bool cpu_may_use_tiles(void) { return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA); }
#else
unsigned cpu_host_levels(void) { return 1u << LEVEL_BASELINE; }
bool cpu_may_use_tiles(void) { return false; }
#endif
