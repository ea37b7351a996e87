// One step of a running softmax, for a strip of rows.
#pragma once
#include "multiply.h"

INLINE Floats choose(Integers mask, Floats chosen, Floats otherwise) {
  return (Floats)((mask & (Integers)chosen) | (~mask & (Integers)otherwise));
}

// As vector_exp, for no positive x.
INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = x * 1.44269504f + (0x1.8p23f + 127), n = shifted - (0x1.8p23f + 127);
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats series = 1.0f + r * (1.0f + r * (0.5f + r * (0.16666517f + r * (0.04166626f + r * (0.008369157f + r * 0.0013946454f)))));
  return choose(x < -87.33f, (Floats){0}, series * (Floats)((Integers)shifted << 23));
}

// Gives the scores of one group, from `first` on, no weight.
INLINE void hide_from(float* scores, int first) {
  LANES for (int lane = 0; lane < GROUP_COLUMNS; ++lane) scores[lane] = lane < first ? scores[lane] : -INFINITY;
}

// Turns scores into weights, and rescales what a row has summed so far if its largest score grew. `count` and `width` are
// whole groups. Each stage goes through all rows, so that one row's long chain of results overlaps with the next one's.
INLINE void softmax_step(int rows, int count, float* scores, int stride, float* largest, float* totals, float* sums, int width) {
  _Alignas(64) float reference[STRIP_ROWS], shrink[GROUP_COLUMNS] = {0};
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
  for (int i = 0; i * VECTOR_LANES < STRIP_ROWS; ++i) ((Floats*)shrink)[i] = exp_of_negative(((Floats*)shrink)[i]);
  for (int row = 0; row < rows; ++row) {
    Floats *line = (Floats*)(scores + row * stride), total = {0};
    const float shift = reference[row], factor = shrink[row];
    for (int i = 0; i < count / VECTOR_LANES; ++i) total += line[i] = exp_of_negative(line[i] - shift);
    UNROLL for (int half = VECTOR_LANES / 2; half > 0; half /= 2) {
      Floats other;
      UNROLL for (int lane = 0; lane < VECTOR_LANES; ++lane) other[lane] = total[lane ^ half];
      total += other;
    }
    totals[row] = totals[row] * factor + total[0];
    for (int i = 0; i < width / VECTOR_LANES; ++i) ((Floats*)(sums + row * width))[i] *= factor;
  }
}
