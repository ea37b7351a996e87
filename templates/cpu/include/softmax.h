// One step of a running softmax, for a strip of rows.
#pragma once
#include "multiply.h"

enum { MOST_SOFTMAX_ROWS = 32 };

INLINE Floats choose(Integers mask, Floats chosen, Floats otherwise) {
  return (Floats)((mask & (Integers)chosen) | (~mask & (Integers)otherwise));
}

// e^x for no positive x, as 2^n 2^r; zero once n is below a float's exponents. The fit of 2^r is within 1e-7, or if it
// `is_coarse` 1e-4, which is enough for a bfloat16.
INLINE Floats exp_of_negative(Floats x, bool is_coarse) {
  const Floats bounded = choose(-88.0f > x, -88.0f - (Floats){0}, x);
  const Floats shifted = bounded * 1.44269504f + (0x1.8p23f + 127), r = bounded * 1.44269504f - (shifted - (0x1.8p23f + 127));
  const Floats slope = is_coarse ? 0.6932829f + r * (0.24221097f + r * 0.05500893f)
                                 : 0.693147f + r * (0.24022242f + r * (0.055507336f + r * (0.009671513f + r * 0.0013264727f)));
  return (1.0f + r * slope) * (Floats)((Integers)shifted << 23);
}

// Gives the scores from `first` up to `end`, which ends a group, no weight.
INLINE void hide_from(float* scores, int first, int end) {
  for (int group = first / GROUP_COLUMNS * GROUP_COLUMNS; group < end; group += GROUP_COLUMNS) {
    float* own = scores + group;
    WHOLE_LANES(16) for (int lane = 0; lane < GROUP_COLUMNS; ++lane) own[lane] = lane < first - group ? own[lane] : -INFINITY;
  }
}

// Gives the scores before `end` no weight.
INLINE void hide_before(float* scores, int end) {
  for (int group = 0; group < end; group += GROUP_COLUMNS) {
    float* own = scores + group;
    WHOLE_LANES(16) for (int lane = 0; lane < GROUP_COLUMNS; ++lane) own[lane] = lane < end - group ? -INFINITY : own[lane];
  }
}

// Turns scores into weights, and rescales the `width` accumulators that a row has so far if its largest score grew. `count` and `width`
// are whole groups. Each stage goes through all rows, so that one row's long chain of results overlaps with the next one's.
INLINE void softmax_step(int rows, int count, float* scores, int64_t stride, float* largest, float* totals, float* acc, int width,
                         bool is_coarse) {
  _Alignas(64) float reference[MOST_SOFTMAX_ROWS], shrink[MOST_SOFTMAX_ROWS] = {0};
  for (int row = 0; row < rows; ++row) {
    const Floats* line = (const Floats*)(scores + row * stride);
    Floats most = largest[row] - (Floats){0};
    for (int i = 0; i < count / VECTOR_LANES; ++i) most = choose(line[i] > most, line[i], most);
    UNROLL for (int half = VECTOR_LANES / 2; half > 0; half /= 2) {
      Floats other;
      UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) other[lane] = most[lane ^ half];
      most = choose(other > most, other, most);
    }
    // While every score is minus infinity, the weights must come out as zeros rather than NaN.
    reference[row] = most[0] == -INFINITY ? 0.0f : most[0];
    shrink[row] = largest[row] - reference[row];
    largest[row] = most[0];
  }
  for (int i = 0; i * VECTOR_LANES < rows; ++i) ((Floats*)shrink)[i] = exp_of_negative(((Floats*)shrink)[i], false);
  for (int row = 0; row < rows; ++row) {
    Floats *line = (Floats*)(scores + row * stride), total = {0};
    const float shift = reference[row], factor = shrink[row];
    for (int i = 0; i < count / VECTOR_LANES; ++i) total += line[i] = exp_of_negative(line[i] - shift, is_coarse);
    UNROLL for (int half = VECTOR_LANES / 2; half > 0; half /= 2) {
      Floats other;
      UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) other[lane] = total[lane ^ half];
      total += other;
    }
    totals[row] = totals[row] * factor + total[0];
    for (int i = 0; i < width / VECTOR_LANES; ++i) ((Floats*)(acc + row * width))[i] *= factor;
  }
}
