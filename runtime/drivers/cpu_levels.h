// The instruction sets that CPU kernels are compiled for. A set of them has a bit for each.
#pragma once
#include <stdbool.h>

// From the worst to the best. A processor may lack one below its best: few with AVX-512 have AVX-VNNI.
enum { LEVEL_BASELINE, LEVEL_AVX2, LEVEL_AVX_VNNI, LEVEL_AVX512, LEVEL_AVX512_VNNI, LEVEL_AVX512_BF16, LEVEL_AMX };
#define CPU_LEVEL_NAMES "baseline, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16 or amx"

unsigned cpu_host_levels(void);
int cpu_level_named(const char* name);  // -1 if there is none
const char* cpu_best_level(unsigned levels);

// Asks Linux to let this process use AMX's tiles. That makes its signal frames larger, so it is only done on need.
bool cpu_may_use_tiles(void);
