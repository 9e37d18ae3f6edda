/* Float functions for C, without branches, so that a loop over them vectorises. Each clamp lets NaN pass through.
 * The polynomials for float are minimax fits of the relative error, and those for double are Taylor's. */

/* a + x * b, rounded once. The type is that of x. */
#define HORNER(a, x, b) _Generic(x, float: fma_float, double: fma_double)(x, b, a)
#define QUADRATIC(x, a, b, c) HORNER(a, x, HORNER(b, x, c))
#define CUBIC(x, a, b, c, d) HORNER(a, x, QUADRATIC(x, b, c, d))
#define QUARTIC(x, a, b, c, d, e) HORNER(a, x, CUBIC(x, b, c, d, e))

/* exp(y) is the result times 2^n. */
INLINE float exp_fraction(float y, int *n) {
  /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
  const float shifted = HORNER(12582912.0f, y, 1.44269504f), k = shifted - 12582912.0f;
  const float r = HORNER(HORNER(y, k, -0.693359375f), k, 2.12194440e-4f);
  *n = (int)(float_bits(shifted) - 0x4b400000u);
  const float z = r * r, tail = HORNER(0.0418979654f, r, 0.00829030616f);
  return QUADRATIC(z, HORNER(1.0f, r, 0.999999707f), HORNER(0.499991493f, r, 0.166676365f), tail);
}
INLINE float power_of_two(int n) { return bits_float((unsigned)(n + 127) << 23); }

INLINE float vector_exp(float x) {
  int n;
  const float fraction = exp_fraction(x, &n);
  /* Two factors reach both the subnormals and infinity. Clamping `x` instead would lengthen the chain of results. */
  const float result = fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  return x < -104.0f ? 0.0f : x > 89.0f ? INFINITY : result;
}

INLINE float vector_expm1(float x) {
  const float tail = QUARTIC(x, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040, 1.0f / 40320);
  const float small = HORNER(x, x * x, QUADRATIC(x, 0.5f, 1.0f / 6, tail)), large = vector_exp(x) - 1.0f;
  return fabsf(x) < 0.5f ? copysignf(small, x) : large;
}

INLINE float vector_log(float x) {
  const bool tiny = x < 1.17549435e-38f;
  /* The mantissa is taken in [sqrt(1/2), sqrt(2)). */
  const int moved = (int)(float_bits(tiny ? x * 8388608.0f : x) - 0x3f3504f3u);
  const float k = (float)((moved >> 23) - (tiny ? 23 : 0)), f = bits_float((moved & 0x7fffff) + 0x3f3504f3u) - 1.0f;
  const float s = f / (2.0f + f), z = s * s;
  const float fraction = HORNER(f, s, HORNER(-f, z, CUBIC(z, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9)));
  const float result = HORNER(HORNER(fraction, k, -2.12194440e-4f), k, 0.693359375f);
  const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? result : special;
}

INLINE float vector_log1p(float x) {
  const float u = 1.0f + x, rounded = vector_log(u), lost = (x - (u - 1.0f)) / u;
  return (u > 0) & (u < 1e7f) ? copysignf(rounded + lost, x) : rounded;
}

/* Near 1, these two compute their distance from it, because models go on to subtract them from 1. */
INLINE float vector_tanh(float x) {
  const float a = fabsf(x), z = x * x;
  const float series = QUARTIC(z, -0.333332819f, 0.133314422f, -0.0537397163f, 0.0206390907f, -0.00570499041f);
  const float small = HORNER(a, a * z, series);
  int n;
  const float fraction = exp_fraction(2.0f * (10.0f < a ? 10.0f : a), &n);
  const float large = 1.0f - 2.0f / HORNER(1.0f, fraction, power_of_two(n));
  return copysignf(a < 0.625f ? small : large, x);
}

INLINE float vector_erf(float x) {
  const float a = 4.0f < fabsf(x) ? 4.0f : fabsf(x), z = a * a;
  const float series = CUBIC(z, 0.112816836f, -0.0267617466f, 0.00498597127f, -0.000595386966f);
  const float small = HORNER(a, a, QUADRATIC(z, 0.128379148f, -0.376124813f, series));
  const float tail = CUBIC(a, 0.025081515f, -0.00415842963f, 0.000432233361f, -2.09358673e-05f);
  int n;
  const float rest = exp_fraction(QUARTIC(a, 0.000166879526f, -1.12947989f, -0.633412262f, -0.108214617f, tail), &n);
  const float large = HORNER(1.0f, -rest, power_of_two(n));
  return copysignf(a < 0.93f ? small : large, x);
}

INLINE double fraction(double x) { return x - rint(x); }

/* sin(x + 2 pi shift). The factors are 1 / (2 pi) in pieces of 29 bits, so each product is exact for any float. */
INLINE float shifted_sine(float x, double shift) {
  const double y = x;
  const double far = HORNER(fraction(y * 2.5867171752090537e-36), y, 9.458140877728297e-46);
  const double turns = ((fraction(y * 0.15915494272485375) + fraction(y * 3.6704158115630214e-10)) +
                        (fraction(y * 5.690025167992954e-19) + fraction(y * 1.4703036846932608e-27))) +
                       HORNER(far, y, 9.301187196294348e-54);
  const double halves = 2 * (turns + shift), whole = rint(halves);
  const float r = (float)(halves - whole), z = r * r;
  const float sine = r * QUARTIC(z, 3.14159264f, -5.16770968f, 2.55006966f, -0.598241537f, 0.077558969f);
  const float bounded = 1.0f < sine ? 1.0f : -1.0f > sine ? -1.0f : sine;
  return bits_float(float_bits(bounded) ^ (float_bits((float)whole + 12582912.0f) << 31));
}
INLINE float vector_sin(float x) {
  const float sine = shifted_sine(x, 0);
  return fabsf(x) < 1e-4f ? x : sine;
}
INLINE float vector_cos(float x) {
  const float cosine = shifted_sine(x, 0.25);
  return fabsf(x) < 1e-4f ? 1.0f : cosine;
}

/* Adding this rounds to an integer and leaves it in the low bits. Most vector units cannot convert 64-bit integers. */
#define ROUNDER 6755399441055744.0
INLINE double wide_power_of_two(double k) {
  return bits_double((long long)((unsigned long long)double_bits(k + (ROUNDER + 1023)) << 52));
}

/* exp(x) is (1 + the result) times 2^k. Where a float is all that is wanted, the series is shorter. */
INLINE double wide_exp_excess(double x, double *k, bool for_float) {
  *k = HORNER(ROUNDER, x, 1.4426950408889634) - ROUNDER;
  const double r = HORNER(HORNER(x, *k, -0.6931471803691238), *k, -1.9082149292705877e-10), z = r * r;
  const double last = HORNER(HORNER(1. / 39916800, r, 1. / 479001600), z, 1. / 6227020800);
  const double far = HORNER(HORNER(1. / 362880, r, 1. / 3628800), z, last);
  const double tail = HORNER(HORNER(1. / 720, r, 1. / 5040), z, for_float ? 1. / 40320 : HORNER(1. / 40320, r, far));
  return CUBIC(z, r, HORNER(0.5, r, 1. / 6), HORNER(1. / 24, r, 1. / 120), tail);
}

INLINE double wide_exp(double x, bool for_float) {
  double k;
  const double fraction = 1 + wide_exp_excess(x, &k, for_float), half = HORNER(ROUNDER, k, 0.5) - ROUNDER;
  const double result = fraction * wide_power_of_two(half) * wide_power_of_two(k - half);
  return x < -746 ? 0 : x > 710 ? INFINITY : result;
}

INLINE double wide_log(double x, bool for_float) {
  const bool tiny = !for_float && x < 2.2250738585072014e-308;
  const unsigned long long moved = double_bits(tiny ? x * 4503599627370496.0 : x) + 0x00095f619980c433ull;
  const double k = bits_double(0x4330000000000000 | moved >> 52) - (4503599627370496.0 + (tiny ? 1075 : 1023));
  const double f = bits_double((moved & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
  const double s = f / (2 + f), z = s * s, w = z * z;
  const double far = HORNER(HORNER(2. / 15, z, 2. / 17), w, HORNER(2. / 19, z, 2. / 21));
  const double tail = HORNER(2. / 11, z, for_float ? 2. / 13 : HORNER(2. / 13, z, far));
  const double series = QUADRATIC(w, HORNER(2. / 3, z, 2. / 5), HORNER(2. / 7, z, 2. / 9), tail);
  const double fraction = HORNER(f, s, HORNER(-f, z, series));
  const double result = HORNER(HORNER(fraction, k, 1.9082149292705877e-10), k, 0.6931471803691238);
  const double special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? result : special;
}

INLINE double vector_wide_exp(double x) { return wide_exp(x, false); }
INLINE double vector_wide_log(double x) { return wide_log(x, false); }

INLINE double vector_wide_tanh(double x) {
  double k;
  const double excess = wide_exp_excess(2 * (20 < fabs(x) ? 20 : fabs(x)), &k, false), scale = wide_power_of_two(k);
  const double grown = HORNER(scale - 1, scale, excess);
  return copysign(grown / (grown + 2), x);
}

/* The special cases are masks, because GCC does not vectorise a choice that it has merged with one between doubles. */
INLINE float vector_power(float x, float y) {
  const unsigned size = float_bits((float)wide_exp(y * wide_log(fabsf(x), true), true));
  const unsigned whole = -(rintf(y) == y), odd = whole & -(rintf(y * 0.5f) * 2 != y);
  const unsigned one = -(y == 0) | -(x == 1) | (-(x == -1) & whole), undefined = -(x < 0) & -(x > -INFINITY) & ~whole;
  const unsigned sign = odd & float_bits(x) & 0x80000000u;
  return bits_float((size & ~one) | (one & 0x3f800000u) | sign | (undefined & 0x7fc00000u));
}
