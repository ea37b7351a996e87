// Stands in for Slang's cooperative matrices, on a device that has none. A subgroup is 32 consecutive threads.
enum CoopMatMatrixLayout { RowMajor, ColumnMajor }

half element(uint4 vector, uint k) { return bit_cast<half[8]>(vector)[k % 8]; }

struct Fragment {
  uint at, pitch;  // of an operand, which stays in shared memory
  float values[8];  // of accumulators: the thread's half of row `thread / 2 % 16`

  __init(float value) {
    at = pitch = 0;
    for (int i = 0; i < 8; ++i) values[i] = value;
  }

  static Fragment Load<let layout : CoopMatMatrixLayout>(uint at, uint pitch) {
    var result = Fragment(0.0);
    result.at = at;
    result.pitch = pitch;
    return result;
  }

  void Store<let layout : CoopMatMatrixLayout>(uint to, uint step) {
    let thread = (uint)thread_index();
    for (int i = 0; i < 8; ++i) staging[to + thread / 2 % 16 * step + thread % 2 * 2 + i / 4][i % 4] = values[i];
  }
};

Fragment coopMatMulAdd<T, let saturates : bool>(Fragment a, Fragment b, Fragment c) {
  let thread = (uint)thread_index();
  var result = c;
  for (uint i = 0; i < 8; ++i)
    for (uint k = 0; k < 16; ++k)
      result.values[i] += (float)element(a_tiles[a.at + thread / 2 % 16 * a.pitch + k / 8], k)
                        * (float)element(b_tiles[b.at + (thread % 2 * 8 + i) * b.pitch + k / 8], k);
  return result;
}
