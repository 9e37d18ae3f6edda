/* The float functions that are written once for both widths. This text is compiled for each REAL. `OWN(exp)` is the
 * name of our function for that type, `LIBRARY(fabs)` is the library's, and `PICK` chooses between two constants. */

#if IS_WIDE
#define REAL double
#define BITS unsigned long long
#define PICK(NARROW, WIDE) (WIDE)
#define NAMED(PREFIX, NAME) PREFIX##_wide_##NAME
#define LIBRARY(NAME) NAME
#define POLYNOMIAL(NAME) NAME##_series_double
#define TO_BITS (BITS)double_bits
#define FROM_BITS bits_double
#else
#define REAL float
#define BITS unsigned
#define PICK(NARROW, WIDE) ((float)(NARROW))
#define NAMED(PREFIX, NAME) PREFIX##_##NAME
#define LIBRARY(NAME) NAME##f
#define POLYNOMIAL(NAME) NAME##_series_float
#define TO_BITS float_bits
#define FROM_BITS bits_float
#endif
#define OWN(NAME) NAMED(vector, NAME)
#define PART(NAME) NAMED(part, NAME)
#define ABS LIBRARY(fabs)
#define COPY_SIGN LIBRARY(copysign)
#define FRACTION_BITS (IS_WIDE ? 52 : 23)
#define BIAS (IS_WIDE ? 1023 : 127)
#define SIGN_BIT (8 * sizeof(REAL) - 1)
/* Adding this rounds to an integer and leaves it in the low bits. Most vector units cannot convert 64-bit integers. */
#define ROUNDER PICK(0x1.8p23, 0x1.8p52)
/* The high part of log(2) is so short that its product with an exponent is exact. */
#define LOG_2_HIGH PICK(0.693145751953125, 0.6931471803691238)
#define LOG_2_LOW PICK(1.4286068203094173e-6, 1.9082149292705877e-10)
#define HALF_PI ((REAL)1.5707963267948966)
#define HALF_PI_LOW PICK(-4.371139e-08, 6.123233995736766e-17)

INLINE REAL PART(power_of_two)(REAL k) { return FROM_BITS(TO_BITS(k + (ROUNDER + BIAS)) << FRACTION_BITS); }

/* x times 2^k. Two factors reach both the subnormals and infinity. */
INLINE REAL PART(scaled)(REAL x, REAL k) {
  const REAL half = HORNER(ROUNDER, k, 0.5f) - ROUNDER;
  return x * PART(power_of_two)(half) * PART(power_of_two)(k - half);
}

/* exp(x + low) is (1 + the result) times 2^k. A `low` of -0 costs nothing. */
INLINE REAL PART(exp_excess)(REAL x, REAL low, REAL *k) {
  *k = HORNER(ROUNDER, x, (REAL)1.4426950408889634) - ROUNDER;
  const REAL r = HORNER(HORNER(x, *k, -LOG_2_HIGH), *k, -LOG_2_LOW) + low;
  return HORNER(r, r * r, POLYNOMIAL(exp)(r));
}

/* exp(x + low) times 2^shift. */
INLINE REAL PART(exp)(REAL x, REAL low, REAL shift) {
  REAL k;
  const REAL fraction = 1 + PART(exp_excess)(x, low, &k), result = PART(scaled)(fraction, k + shift);
  return x < PICK(-104, -746) ? 0 : x > PICK(90, 711) ? INFINITY : result;
}

INLINE REAL OWN(expm1)(REAL x) {
  REAL k;
  const REAL excess = PART(exp_excess)(x, -0.0f, &k), half = PART(power_of_two)(k - 1);
  const REAL large = 2 * HORNER(half - 0.5f, half, excess);
  return x < -40 ? -1 : x > PICK(89, 710) ? INFINITY : COPY_SIGN(k == 0 ? excess : large, x);
}

INLINE REAL OWN(cosh)(REAL x) {
  const REAL half = PART(exp)(ABS(x), -0.0f, -1);
  return half + 0.25f / half;
}

INLINE REAL OWN(sinh)(REAL x) {
  const REAL a = ABS(x), z = x * x, half = PART(exp)(a, -0.0f, -1);
  const REAL small = HORNER(a, a * z, POLYNOMIAL(sinh)(z)), large = half - 0.25f / half;
  return COPY_SIGN(a < 1 ? small : large, x);
}

/* A positive x is (1 + the result) times 2^k, and that sum lies in [sqrt(1/2), sqrt(2)). */
INLINE REAL PART(log_excess)(REAL x, REAL *k) {
  const bool tiny = x < PICK(0x1p-126, 0x1p-1022);
  const REAL unit = PICK(0x1p23, 0x1p52);
  const BITS root = TO_BITS((REAL)0.7071067811865476), moved = TO_BITS(tiny ? x * unit : x) + (TO_BITS(1) - root);
  *k = FROM_BITS(TO_BITS(unit) | moved >> FRACTION_BITS) - (tiny ? unit + BIAS + FRACTION_BITS : unit + BIAS);
  return FROM_BITS((moved & (((BITS)1 << FRACTION_BITS) - 1)) + root) - 1;
}

INLINE REAL OWN(log)(REAL x) {
  REAL k;
  const REAL f = PART(log_excess)(x, &k), s = f / (2 + f), z = s * s;
  const REAL fraction = HORNER(f, s, HORNER(-f, z, POLYNOMIAL(log)(z)));
  const REAL result = HORNER(HORNER(fraction, k, LOG_2_LOW), k, LOG_2_HIGH);
  const REAL special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? result : special;
}

INLINE REAL OWN(log1p)(REAL x) {
  const REAL u = 1 + x, rounded = OWN(log)(u), lost = (x - (u - 1)) / u;
  return (u > 0) & (u < INFINITY) ? COPY_SIGN(rounded + lost, x) : rounded;
}

/* Where a square could overflow, these two are log(2 x). */
INLINE REAL OWN(asinh)(REAL x) {
  const REAL a = ABS(x), z = x * x, excess = a + z / (1 + LIBRARY(sqrt)(1 + z));
  return COPY_SIGN(OWN(log1p)(a > 1e18f ? a : excess) + (a > 1e18f ? LOG_2_HIGH + LOG_2_LOW : 0), x);
}

INLINE REAL OWN(acosh)(REAL x) {
  const REAL t = x - 1, excess = t + LIBRARY(sqrt)(HORNER(t + t, t, t));
  const REAL result = OWN(log1p)(x > 1e18f ? x : excess) + (x > 1e18f ? LOG_2_HIGH + LOG_2_LOW : 0);
  return x < 1 ? NAN : result;
}

INLINE REAL OWN(atanh)(REAL x) { return COPY_SIGN(0.5f * OWN(log1p)(2 * ABS(x) / (1 - ABS(x))), x); }

INLINE REAL OWN(atan)(REAL x) {
  const REAL a = ABS(x), inverse = 1 / a, t = a > 1 ? inverse : a, z = t * t;
  const REAL angle = HORNER(t, t * z, POLYNOMIAL(atan)(z));
  return COPY_SIGN(a > 1 ? HALF_PI - angle : angle, x);
}

/* asin(a) up to 1/2, and beyond that acos(a) / 2. */
INLINE REAL PART(arc)(REAL a) {
  const REAL z = a > 0.5f ? HORNER(0.5f, a, -0.5f) : a * a, root = LIBRARY(sqrt)(z), s = a > 0.5f ? root : a;
  return HORNER(s, s * z, POLYNOMIAL(asin)(z));
}

INLINE REAL OWN(asin)(REAL x) {
  const REAL angle = PART(arc)(ABS(x)), large = HALF_PI - HORNER(-HALF_PI_LOW, angle, 2);
  return COPY_SIGN(ABS(x) > 0.5f ? large : angle, x);
}

INLINE REAL OWN(acos)(REAL x) {
  const REAL angle = COPY_SIGN(PART(arc)(ABS(x)), x), large = HORNER(x < 0 ? 2 * HALF_PI : 0, angle, 2);
  return ABS(x) > 0.5f ? large : HALF_PI - (angle - HALF_PI_LOW);
}

/* fmod(x, y) where y is a power of two and at least 1. No step rounds, whatever x is. */
INLINE REAL OWN(fraction)(REAL x, REAL y) {
  const REAL a = ABS(x);
  return COPY_SIGN(a - LIBRARY(floor)(a * (1 / y)) * y, x);
}

#if IS_WIDE
INLINE double vector_wide_exp(double x) { return PART(exp)(x, -0.0, -0.0); }

INLINE double vector_wide_tanh(double x) {
  double k;
  const double excess = PART(exp_excess)(2 * (20 < fabs(x) ? 20 : fabs(x)), -0.0, &k), scale = PART(power_of_two)(k);
  const double grown = HORNER(scale - 1, scale, excess);
  return copysign(grown / (grown + 2), x);
}

INLINE double vector_wide_erf(double x) {
  double k;
  const double a = 6 < fabs(x) ? 6 : fabs(x), small = HORNER(a, a, erf_series_double(a * a));
  const double fraction = 1 + PART(exp_excess)(HORNER(erfc_series_double(a - 1), a, -a), -0.0, &k);
  const double large = HORNER(1, -fraction, PART(power_of_two)(k));
  return copysign(a < 1 ? small : large, x);
}
#endif

/* What follows needs the exact error of a product, which only a fused multiply-add gives cheaply. */
#if HAS_FMA

/* The sine and the cosine of what is left of a >= 0 after the result's number of quarter turns. */
INLINE BITS PART(quarters)(REAL a, REAL *sine, REAL *cosine) {
  const REAL shifted = HORNER(ROUNDER, a, (REAL)0.6366197723675814), k = shifted - ROUNDER;
  const REAL rough = HORNER(HORNER(a, k, -HALF_PI), k, -HALF_PI_LOW);
  const REAL r = HORNER(rough, k, PICK(1.7151245e-15, 1.4973849048591698e-33)), z = r * r;
  *sine = HORNER(r, r * z, POLYNOMIAL(sin)(z));
  *cosine = QUADRATIC(z, 1, -0.5f, POLYNOMIAL(cos)(z));
  return TO_BITS(shifted);
}

/* `size` with its sign flipped by the top bit of `flip`, if three pieces of pi are enough for the angle x. */
INLINE REAL PART(if_near)(REAL x, REAL size, BITS flip) {
  return ABS(x) < PICK(0x1p17, 0x1p40) ? FROM_BITS(TO_BITS(size) ^ (flip & (BITS)1 << SIGN_BIT)) : NAN;
}

INLINE REAL NAMED(near, sin)(REAL x) {
  REAL sine, cosine;
  const BITS quarters = PART(quarters)(ABS(x), &sine, &cosine);
  return PART(if_near)(x, quarters & 1 ? cosine : sine, quarters << (SIGN_BIT - 1) ^ TO_BITS(x));
}

INLINE REAL NAMED(near, cos)(REAL x) {
  REAL sine, cosine;
  const BITS quarters = PART(quarters)(ABS(x), &sine, &cosine);
  return PART(if_near)(x, quarters & 1 ? sine : cosine, (quarters + 1) << (SIGN_BIT - 1));
}

INLINE REAL NAMED(near, tan)(REAL x) {
  REAL sine, cosine;
  const BITS quarters = PART(quarters)(ABS(x), &sine, &cosine);
  const REAL ratio = (quarters & 1 ? cosine : sine) / (quarters & 1 ? sine : cosine);
  return PART(if_near)(x, ratio, quarters << SIGN_BIT ^ TO_BITS(x));
}

/* The rounded quotient may be one too large. Either way the rest is exact. */
INLINE REAL NAMED(near, fmod)(REAL x, REAL y) {
  const REAL a = ABS(x), b = ABS(y), quotient = LIBRARY(floor)(a / b), rest = HORNER(a, quotient, -b);
  return quotient < PICK(0x1p24, 0x1p53) ? COPY_SIGN(rest < 0 ? rest + b : rest, x) : NAN;
}

/* log(x) is the result plus `low`. An exponent multiplies the error, so this has ten bits more than the type. */
INLINE REAL PART(long_log)(REAL x, REAL *low) {
  REAL k;
  const REAL f = PART(log_excess)(x, &k), inverse = 1 / (2 + f), s = f * inverse, z = s * s, cube = z * s;
  const REAL lost = HORNER(f - 2 * s, s, -f) * inverse, whole = k * LOG_2_HIGH;
  REAL high = 2 * s, rest = HORNER(k * LOG_2_LOW, lost, HORNER(2, z, 2));
#if IS_WIDE
  const double cube_low = HORNER(HORNER(-cube, z, s), s, HORNER(-z, s, s)), sum = HORNER(high, cube, 2. / 3);
  rest = HORNER(rest + HORNER(high - sum, cube, 2. / 3), cube_low, 2. / 3);
  rest = HORNER(rest, cube, HORNER(3.700743415417188e-17, z, POLYNOMIAL(power)(z)));
  high = sum;
#else
  rest = HORNER(rest, cube, POLYNOMIAL(power)(z));
#endif
  const REAL rough = whole + high, all_rest = rest + (high - (rough - whole)), result = rough + all_rest;
  *low = all_rest - (result - rough);
  return result;
}

INLINE REAL OWN(power)(REAL x, REAL y) {
  REAL low;
  const REAL a = ABS(x), finite = PART(long_log)(a, &low), high = a == 0 ? -INFINITY : a < INFINITY ? finite : a;
  const REAL product = y * high, size = PART(exp)(product, HORNER(HORNER(-product, y, high), y, low), -0.0f);
  const REAL whole = LIBRARY(rint)(y), half = y * 0.5f;
  const REAL absolute = (y == 0) | (a == 1) ? 1 : size;
  const REAL by_parity = COPY_SIGN(absolute, LIBRARY(rint)(half) == half ? 1 : x);
  const REAL by_fraction = (x < 0) & (x > -INFINITY) ? NAN : absolute;
  return whole == y ? by_parity : by_fraction;
}
#else
INLINE REAL OWN(power)(REAL x, REAL y) { return LIBRARY(pow)(x, y); }
#endif

#undef REAL
#undef BITS
#undef PICK
#undef NAMED
#undef LIBRARY
#undef POLYNOMIAL
#undef TO_BITS
#undef FROM_BITS
#undef IS_WIDE
