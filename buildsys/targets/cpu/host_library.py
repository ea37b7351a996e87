"""The functions that a kernel may call in the host's C and math libraries."""

_REAL = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1 fabs fdim
floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf nan
nearbyint nextafter pow remainder remquo rint round roundeven scalbln scalbn sin sincos sinh sqrt tan tanh
tgamma trunc"""
_BYTES = ("bcmp", "memcmp", "memcpy", "memmove", "memset")

FUNCTIONS = (*(name + suffix for name in _REAL.split() for suffix in ("", "f", "l")), *_BYTES)
