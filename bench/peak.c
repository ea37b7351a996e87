// Nothing but independent fused multiply-adds, on the widest vectors that the processor has.
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX2__)
enum { LANES = 8, SUMS = 12 };
#else
enum { LANES = 4, SUMS = 24 };
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));

volatile float seed = 0.5f;

// Returns how many operations it did.
double multiply_and_add(long steps) {
  const Floats factor = seed + (Floats){0}, term = seed + (Floats){0};
  Floats sums[SUMS];
  for (int i = 0; i < SUMS; ++i) sums[i] = seed + (Floats){0};
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * factor + term;
  }
  for (int i = 1; i < SUMS; ++i) sums[0] += sums[i];
  for (int lane = 1; lane < LANES; ++lane) sums[0][0] += sums[0][lane];
  seed = sums[0][0] / (2 * SUMS * LANES);
  return 2.0 * LANES * SUMS * (double)steps;
}
