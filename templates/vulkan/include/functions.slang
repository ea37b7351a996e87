// The math functions, with IEEE's results at every argument. Vulkan's own are undefined outside their domains, may lose
// a NaN, and promise little: sin only within [-pi, pi], log only an absolute error near 1, atan 4,096 units in the last
// place. A driver may also reassociate floats and flush subnormal ones, so what must be exact is done on the bits.
static const float PI = 3.14159265, LN_2 = 0.693147181;

// SPIR-V's Round may take a half either way.
float round_even(float x) { return spirv_asm { result:$$float = OpExtInst glsl450 RoundEven $x }; }

// Mesa 22.3's RoundEven of a double takes every half toward zero.
double round_even(double x) {
  let below = floor(x);
  let rises = x - below > 0.5l || (x - below == 0.5l && floor(below * 0.5l) != below * 0.5l);
  return !rises ? below : below == -1.0l ? x * 0.0l : below + 1.0l;
}

uint size_bits(float x) { return asuint(x) & 0x7FFFFFFFu; }
bool sign_bit(float x) { return asint(x) < 0; }
float with_sign(float size, float x) { return asfloat(size_bits(size) | (asuint(x) & 0x80000000u)); }
bool is_finite_nonzero(float x) { return size_bits(x) - 1u < 0x7F7FFFFFu; }

// The size of a finite x that is not zero is `significand * 2^(exponent - 23)`, and the significand has 24 bits.
uint significand(float x, out int exponent) {
  let bits = size_bits(x);
  let shift = bits < 0x800000u ? 23u - firstbithigh(bits) : 0u;
  exponent = max((int)(bits >> 23), 1) - 127 - (int)shift;
  return (bits << shift & 0x7FFFFFu) | 0x800000u;
}

// Drivers multiply by the reciprocal, which is flushed to zero for a divisor past 2^126.
float ieee_div(float x, float y) {
  let scale = abs(y) > 1e37 ? 0.0625 : 1.0;
  return x * scale / (y * scale);
}

// Correctly rounded, where Vulkan allows 2.5 units in the last place: the floor of 21 / 7 must not be 2.
float exact_div(float x, float y) {
  if (!is_finite_nonzero(x) || !is_finite_nonzero(y)) return ieee_div(x, y);
  int exponent, below;
  var top = significand(x, exponent);
  let bottom = significand(y, below);
  exponent -= below;
  if (top < bottom) { top <<= 1; --exponent; }
  if (exponent < -126 || exponent > 127) return ieee_div(x, y);
  // Long division, eight bits at a time.
  uint digits = top / bottom, rest = top % bottom;
  [ForceUnroll] for (int step = 0; step < 3; ++step) {
    digits = digits << 8 | (rest << 8) / bottom;
    rest = (rest << 8) % bottom;
  }
  // A quotient is never halfway between two floats. The leading bit carries into the exponent's field.
  return asfloat((((uint)(exponent + 126) << 23) + (digits + 1u >> 1)) | ((asuint(x) ^ asuint(y)) & 0x80000000u));
}

// The exact remainder, by long division of the significands.
#define DEFINE_REMAINDER(Float, Bits, WIDTH, FRACTION) \
  Float ieee_rem(Float x, Float y) { \
    let one = (Bits)1 << FRACTION; \
    let sign = (Bits)1 << (WIDTH - 1); \
    let infinity = sign - one; \
    let top = bit_cast<Bits>(x) & ~sign; \
    let bottom = bit_cast<Bits>(y) & ~sign; \
    if (top >= infinity || bottom > infinity || bottom == 0) return (Float)NAN; \
    if (top < bottom) return x; \
    int from = max((int)(top >> FRACTION), 1), to = max((int)(bottom >> FRACTION), 1); \
    let divisor = bottom - ((Bits)(to - 1) << FRACTION); \
    var rest = (top - ((Bits)(from - 1) << FRACTION)) % divisor; \
    for (; from > to; from -= 8) rest = (rest << min(from - to, 8)) % divisor; \
    /* The conversion is exact, and shows how far the leading bit must move. */ \
    let shift = min(to - 1, (int)(bit_cast<Bits>((Float)one) >> FRACTION) - (int)(bit_cast<Bits>((Float)rest) >> FRACTION)); \
    let size = rest == 0 ? rest : (rest << shift) + ((Bits)(to - 1 - shift) << FRACTION); \
    return bit_cast<Float>(size | (bit_cast<Bits>(x) & sign)); \
  }
DEFINE_REMAINDER(float, uint32_t, 32, 23)
DEFINE_REMAINDER(double, uint64_t, 64, 52)

double ieee_sqrt(double x) { return x < 0.0l || isnan(x) ? (double)NAN : x == 0.0l || isinf(x) ? x : sqrt(x); }
float ieee_sqrt(float x) { return x < 0.0 || isnan(x) ? NAN : x == 0.0 || isinf(x) ? x : sqrt(x); }

// t (1 + s / 3 + s^2 / 5 + ...), for |t| up to 0.42. It is atanh(t) where s = t^2, and atan(t) where s = -t^2.
float odd_series(float t, float s) {
  float sum = 1.0 / 17.0;
  [ForceUnroll] for (int power = 15; power > 0; power -= 2) sum = sum * s + 1.0 / power;
  return t * sum;
}

// log(1 + x), for |x| up to 0.5.
float log_near_one(float x) {
  let t = x / (2.0 + x);
  return 2.0 * odd_series(t, t * t);
}

// The logarithm of |x| is `exponent * LN_2` plus the result.
float log_fraction(float x, out int exponent) {
  let digits = (int)significand(x, exponent);
  let is_high = digits > 0xB504F3;  // the square root of 2
  if (is_high) ++exponent;
  return log_near_one((float)(is_high ? digits - 0x1000000 : 2 * digits - 0x1000000) / 16777216.0);
}

float ieee_log(float x) {
  if (size_bits(x) == 0) return -INFINITY;
  if (sign_bit(x)) return NAN;
  int exponent;
  let fraction = log_fraction(x, exponent);
  return is_finite_nonzero(x) ? exponent * LN_2 + fraction : x;
}

// Half of a tiny number may be flushed to zero.
float log_one_plus(float x) { return abs(x) < 1e-30 ? x : x < 0.5 ? log_near_one(x) : ieee_log(1.0 + x); }

float ieee_pow(float x, float y) {
  let is_whole = floor(y) == y;
  let is_odd = is_whole && floor(y * 0.5) != y * 0.5;
  if (size_bits(y) == 0 || x == 1.0 || (x == -1.0 && isinf(y))) return 1.0;
  if (isnan(x) || isnan(y) || (sign_bit(x) && is_finite_nonzero(x) && !is_whole)) return NAN;
  float size = 1.0;
  if (!is_finite_nonzero(x) || isinf(y)) {
    size = (abs(x) > 1.0) != sign_bit(y) ? INFINITY : 0.0;
  } else if (is_whole && y > 0.0 && y < 32.0) {
    // By squaring, so that a power which is an integer comes out as one.
    float square = abs(x);
    [ForceUnroll] for (uint bit = 1; bit < 32; bit *= 2) {
      if (((uint)y & bit) != 0) size *= square;
      square *= square;
    }
  } else {
    int exponent;
    let fraction = log_fraction(x, exponent);
    size = exp2(y * (exponent + fraction / LN_2));
  }
  return is_odd ? with_sign(size, x) : size;
}

// The bits of 1 / (2 pi), after a word of zeros.
static const uint TURNS[8] = {0u, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u, 0x4F10E410u, 0x7F9458EAu};

uint high_product(uint digits, uint word) {
  let a = digits >> 16;
  let b = digits & 0xFFFFu;
  let c = word >> 16;
  let d = word & 0xFFFFu;
  let middle = b * c + (b * d >> 16);
  return a * c + (middle >> 16) + (a * d + (middle & 0xFFFFu) >> 16);
}

// Payne and Hanek's reduction: |x| is the result plus `quarters` right angles, and the result lies within pi / 4.
float reduced_angle(float x, out uint quarters) {
  quarters = 0;
  if (size_bits(x) >= 0x7F800000u) return NAN;
  if (abs(x) <= PI / 4) return abs(x);
  int exponent;
  let digits = significand(x, exponent);
  // Earlier bits of the table only add whole turns.
  let first = (uint)(exponent + 9) >> 5;
  let shift = (uint)(exponent + 9) & 31u;
  uint window[3];
  [ForceUnroll] for (int i = 0; i < 3; ++i) window[i] = TURNS[first + i] << shift | TURNS[first + i + 1] >> 1 >> (31u - shift);
  let carried = high_product(digits, window[2]);
  var low = digits * window[1] + carried;
  var high = digits * window[0] + high_product(digits, window[1]) + (low < carried ? 1u : 0u);
  quarters = high + 0x20000000u >> 30;
  high -= quarters << 30;
  let is_negative = (int)high < 0;
  if (is_negative) { high = ~high; low = ~low; }
  let angle = ((float)high + (float)low / 4294967296.0) * (2 * PI / 4294967296.0);
  return is_negative ? -angle : angle;
}

// x (1 + s / 3! + s^2 / 5! + ...), for |x| up to 1. It is sinh(x) where s = x^2, and sin(x) where s = -x^2.
float sine_series(float x, float s) {
  return x * (1.0 + s * (1.0 / 6 + s * (1.0 / 120 + s * (1.0 / 5040 + s * (1.0 / 362880)))));
}

float turned_sine(float angle, uint quarters) {
  let s = -angle * angle;
  let cosine = 1.0 + s * (1.0 / 2 + s * (1.0 / 24 + s * (1.0 / 720 + s * (1.0 / 40320))));
  let size = (quarters & 1u) != 0 ? cosine : sine_series(angle, s);
  return (quarters & 2u) != 0 ? -size : size;
}

float ieee_sin(float x) {
  uint quarters;
  let angle = reduced_angle(x, quarters);
  return turned_sine(angle, quarters + (sign_bit(x) ? 2u : 0u));
}

float ieee_cos(float x) {
  uint quarters;
  let angle = reduced_angle(x, quarters);
  return turned_sine(angle, quarters + 1u);
}

float ieee_tan(float x) { return ieee_sin(x) / ieee_cos(x); }

float ieee_atan(float x) {
  if (isnan(x)) return x;
  let size = abs(x);
  let below_one = size > 1.0 ? 1.0 / min(size, 1e30) : size;
  let is_high = below_one > 0.41421356;
  let t = is_high ? (below_one - 1.0) / (below_one + 1.0) : below_one;
  let angle = odd_series(t, -t * t) + (is_high ? PI / 4 : 0.0);
  return with_sign(size > 1.0 ? PI / 2 - angle : angle, x);
}

float ieee_asin(float x) { return isnan(x) || abs(x) > 1.0 ? NAN : ieee_atan(x / ieee_sqrt((1.0 - x) * (1.0 + x))); }
float ieee_acos(float x) { return isnan(x) || abs(x) > 1.0 ? NAN : 2.0 * ieee_atan(ieee_sqrt((1.0 - x) / (1.0 + x))); }

// e^|x| overflows before half of it does.
float half_exp(float x) { return isnan(x) ? x : abs(x) > 80.0 ? exp(min(abs(x), 90.0) - LN_2) : 0.5 * exp(abs(x)); }

float ieee_sinh(float x) {
  let grown = half_exp(x);
  return abs(x) < 1.0 ? sine_series(x, x * x) : with_sign(grown - 0.25 / min(grown, 1e30), x);
}

float ieee_cosh(float x) {
  let grown = half_exp(x);
  return grown + 0.25 / min(grown, 1e30);
}

float ieee_asinh(float x) {
  let size = abs(x);
  return with_sign(size > 1e4 ? ieee_log(size) + LN_2 : log_one_plus(size + x * x / (1.0 + ieee_sqrt(1.0 + x * x))), x);
}

float ieee_acosh(float x) {
  if (isnan(x) || x < 1.0) return NAN;
  return x > 1e4 ? ieee_log(x) + LN_2 : log_one_plus(x - 1.0 + ieee_sqrt((x - 1.0) * (x + 1.0)));
}

float ieee_atanh(float x) {
  if (isnan(x) || abs(x) > 1.0) return NAN;
  return abs(x) < 0.4 ? odd_series(x, x * x) : with_sign(0.5 * ieee_log((1.0 + abs(x)) / (1.0 - abs(x))), x);
}
