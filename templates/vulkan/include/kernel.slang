// What every Vulkan kernel includes.
#define INFINITY asfloat(0x7F800000u)
#define NAN asfloat(0x7FC00000u)

typealias float16 = half;
typealias bfloat16 = uint16_t;

float widen_float16(float16 stored) { return (float)stored; }
float16 narrow_float16(float value) { return (float16)value; }
float widen_bfloat16(bfloat16 stored) { return asfloat((uint)stored << 16); }

// Mesa drops a conversion that the next one undoes. Swapping one NaN for another stands between them.
float round_to_float16(float value) {
  let bits = asuint16((float16)value);
  return (float)asfloat16(bits == 0x7FFF ? (uint16_t)0x7E00 : bits);
}

bfloat16 narrow_bfloat16(float value) {
  let bits = asuint(value);
  return (bfloat16)((isnan(value) ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

// Mesa 22.3 miscompiles the comparison of a sign-extended int with a 64-bit constant. So no kernel extends one plainly,
// and what a template adds to an index is an `index_t` too.
int64_t to_int64(int value) { return (int64_t)((uint)value ^ 0x80000000u) - 0x80000000ll; }
int64_t to_int64(int64_t value) { return value; }

void sync_block() { GroupMemoryBarrierWithGroupSync(); }
bool is_nan(float x) { return isnan(x); }

// Eight operands as a hook gives them: halves in the words that were loaded, or floats.
[ForceInline] float[8] widened(float lanes[8]) { return lanes; }
[ForceInline] float[8] widened(uint4 words) {
  let lanes = bit_cast<half[8]>(words);
  return {lanes[0], lanes[1], lanes[2], lanes[3], lanes[4], lanes[5], lanes[6], lanes[7]};
}
[ForceInline] float dot_lanes(float a[8], float b[8]) {
  float sum = a[0] * b[0];
  [ForceUnroll] for (int i = 1; i < 8; ++i) sum = fma(a[i], b[i], sum);
  return sum;
}
