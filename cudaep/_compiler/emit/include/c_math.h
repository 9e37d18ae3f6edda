/* Float functions for C, without branches, so that a loop over them vectorises. Each clamp lets NaN pass through.
 * This file has what differs between float and double, and c_math_generic.h the rest. Polynomials are minimax fits. */

/* a + x * b, rounded once. The type is that of x. */
#define HORNER(a, x, b) _Generic(x, float: fma_float, double: fma_double)(x, b, a)
#define QUADRATIC(x, a, b, c) HORNER(a, x, HORNER(b, x, c))
#define CUBIC(x, a, b, c, d) HORNER(a, x, QUADRATIC(x, b, c, d))
#define QUARTIC(x, a, b, c, d, e) HORNER(a, x, CUBIC(x, b, c, d, e))

/* The polynomial with these coefficients, the lowest first. Taking them in pairs halves the chain of results. */
#define SERIES(TYPE, NAME, ...)                                                    \
  INLINE TYPE NAME##_series_##TYPE(TYPE x) {                                       \
    static const TYPE c[] = {__VA_ARGS__};                                         \
    enum { COUNT = sizeof c / sizeof *c };                                         \
    TYPE sum = COUNT % 2 ? c[COUNT - 1] : HORNER(c[COUNT - 2], x, c[COUNT - 1]);   \
    _Pragma("GCC unroll 16") for (int k = (COUNT - 1) / 2 * 2 - 2; k >= 0; k -= 2) \
      sum = HORNER(HORNER(c[k], x, c[k + 1]), x * x, sum);                         \
    return sum;                                                                    \
  }

/* (exp(x) - 1 - x) / x^2, up to log(2) / 2. */
SERIES(float, exp,
  0.49999997f, 0.16666543f, 0.041667197f, 0.008366526f, 0.0013882783f)
SERIES(double, exp,
  0.5000000000000006, 0.1666666666666659, 0.04166666666657699, 0.008333333333389238, 0.0013888888931520862,
  0.00019841269719690218, 2.480150530086358e-05, 2.7557406904897038e-06, 2.762603457478253e-07, 2.5053991693754816e-08)
/* The rest are in z = x^2. (2 atanh(x) - 2 x) / x^3, up to 0.1716. */
SERIES(float, log,
  0.66666776f, 0.39977527f, 0.2987215f)
SERIES(double, log,
  0.6666666666666734, 0.39999999999413555, 0.2857142874266142, 0.22222198542761526, 0.18183566021449005,
  0.15314004398068282, 0.14796438111756552)
/* The same with more digits. For double it is what follows the first term, which is 2 / 3, over z. */
SERIES(float, power,
  0.6666666f, 0.40000334f, 0.28537285f, 0.23582596f)
SERIES(double, power,
  0.4000000000000226, 0.28571428570097507, 0.22222222520306498, 0.1818178433245365, 0.15386758974757425,
  0.1325677847197289, 0.1319670194799446)
/* (cos(x) - 1 + z / 2) / z^2, up to 0.79. */
SERIES(float, cos,
  0.041666646f, -0.0013887278f, 2.4428788e-05f)
SERIES(double, cos,
  0.04166666666666659, -0.001388888888887209, 2.4801587288234955e-05, -2.7557313997448036e-07, 2.0875675654568476e-09,
  -1.1357209549715925e-11)
/* (f(x) - x) / x^3: up to 0.79 for sin, 0.5 for asin, and 1 for atan and sinh. */
SERIES(float, sin,
  -0.16666654f, 0.008332133f, -0.00019511458f)
SERIES(double, sin,
  -0.16666666666666627, 0.008333333333321442, -0.00019841269829029245, 2.755731342119033e-06, -2.505071557813649e-08,
  1.5894319460289167e-10)
SERIES(float, asin,
  0.16666752f, 0.074952975f, 0.04547036f, 0.024179583f, 0.0421662f)
SERIES(double, asin,
  0.16666666666665408, 0.07500000000336979, 0.04464285682835241, 0.030381959136045952, 0.022371758071738964,
  0.017359704448747508, 0.013885238527619739, 0.012169191799138742, 0.006528059848731707, 0.01952803767727456,
  -0.016223902646121717, 0.03191203478800294)
SERIES(float, atan,
  -0.33333153f, 0.19993773f, -0.14211053f, 0.106659986f, -0.07552205f, 0.043211784f, -0.016367896f, 0.0029206877f)
SERIES(double, atan,
  -0.3333333333333307, 0.1999999999995149, -0.14285714282576822, 0.11111111007075508, -0.09090907003844709,
  0.07692279849040505, -0.06666404135727146, 0.05880528272418026, -0.0525352056663495, 0.04722328991423708,
  -0.04219196590758229, 0.03664226830934442, -0.02990442294444737, 0.021985545009064713, -0.013901210492570142,
  0.00719696330396572, -0.0028851552416404493, 0.0008314054784954243, -0.00015217898629742095, 1.3226891190291136e-05)
SERIES(float, sinh,
  0.16666716f, 0.008330284f, 0.00020372194f)
SERIES(double, sinh,
  0.16666666666666669, 0.008333333333333148, 0.0001984126984143187, 2.755731915707284e-06, 2.5052123136593537e-08,
  1.605725977729998e-10, 7.758748578075475e-13)
/* erf(x) / x - 1 up to 1, and from there to 6 log(erfc(x)) + z, as a polynomial in x - 1. */
SERIES(double, erf,
  0.12837916709551256, -0.3761263890318355, 0.11283791670945251, -0.026866170643275986, 0.005223977607421991,
  -0.0008548325989642167, 0.00012055295319259971, -1.4924744645978657e-05, 1.6447517529421901e-06,
  -1.620917519981379e-07, 1.3722974749917902e-08, -7.801188543781268e-10)
SERIES(double, erfc,
  -0.8496055099332489, -0.6389675142345692, 0.15689274362988656, -0.04156109781246324, 0.010033823022844468,
  -0.0019778883373492958, 0.00023726716287478854, 2.6423713654662886e-05, -2.7429439826682075e-05,
  9.96973144978877e-06, -2.4118006298288336e-06, 3.9577828210555553e-07, -3.632338712906773e-08,
  -1.738375232545316e-10, 4.332878398804004e-10, -3.3607333201739845e-11)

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
INLINE float far_sin(float x) {
  const float sine = shifted_sine(x, 0);
  return fabsf(x) < 1e-4f ? x : sine;
}
INLINE float far_cos(float x) {
  const float cosine = shifted_sine(x, 0.25);
  return fabsf(x) < 1e-4f ? 1.0f : cosine;
}
#define far_tan tanf
#define far_fmod fmodf
#define far_wide_sin sin
#define far_wide_cos cos
#define far_wide_tan tan
#define far_wide_fmod fmod

/* The sine of a huge number and the remainder of a huge quotient take far more work than others, and vectorised code
 * does the work of both sides of a choice. So these functions have a `near_` form, which gives NaN for such arguments,
 * and a `far_` form, which takes any. GCC's vectoriser calls a function on whole vectors if it has a name of the
 * vector ABI, and that function can turn to the far form when a lane needs it. */
#define PARAMETERS_v(TYPE) TYPE x
#define PARAMETERS_vv(TYPE) TYPE x, TYPE y
#define ARGUMENTS_v(LANE) x LANE
#define ARGUMENTS_vv(LANE) x LANE, y LANE
#if defined(__GNUC__) && !defined(__clang__) && defined(__x86_64__) && defined(__ELF__) && defined(__AVX2__) && \
    defined(__FMA__)
#define WEAK __attribute__((weak)) /* Each translation unit that needs a variant defines it. */

#define ANY_16(MASK) __builtin_ia32_movmskps((float4)(MASK))
#define ANY_32(MASK) __builtin_ia32_movmskps256((float8)(MASK))
#define ANY_64(MASK) __builtin_ia32_ptestmd512((LANES(int, 16))(MASK), (LANES(int, 16))(MASK), -1)

#define VARIANT(NAME, TYPE, FORM, ISA, COUNT, BYTES)                                                        \
  OUTLINE TYPE##COUNT mend_##NAME##COUNT(PARAMETERS_##FORM(TYPE##COUNT), TYPE##COUNT result) {              \
    _Pragma("omp simd") for (int lane = 0; lane < COUNT; lane++) {                                          \
      const TYPE far = far_##NAME(ARGUMENTS_##FORM([lane])), near = result[lane];                           \
      result[lane] = near == near ? near : far;                                                             \
    }                                                                                                       \
    return result;                                                                                          \
  }                                                                                                         \
  HIDDEN WEAK TYPE##COUNT _ZGV##ISA##N##COUNT##FORM##_vector_##NAME(PARAMETERS_##FORM(TYPE##COUNT)) {       \
    TYPE##COUNT result;                                                                                     \
    _Pragma("omp simd") for (int lane = 0; lane < COUNT; lane++)                                            \
      result[lane] = near_##NAME(ARGUMENTS_##FORM([lane]));                                                 \
    return RARELY(ANY_##BYTES(result != result)) ? mend_##NAME##COUNT(ARGUMENTS_##FORM(), result) : result; \
  }
#ifdef __AVX512F__
#define WIDEST_VARIANT VARIANT
#else
#define WIDEST_VARIANT(...)
#endif

/* The function on one value is defined under another name, or GCC would make variants of its own from it. */
#define VARIANTS(NAME, TYPE, FORM, IN_16, IN_32, IN_64)                                                    \
  HIDDEN __attribute__((simd("notinbranch"), const, nothrow)) TYPE vector_##NAME(PARAMETERS_##FORM(TYPE)); \
  HIDDEN WEAK TYPE single_##NAME(PARAMETERS_##FORM(TYPE)) __asm__("vector_" #NAME);                        \
  TYPE single_##NAME(PARAMETERS_##FORM(TYPE)) {                                                            \
    const TYPE near = near_##NAME(ARGUMENTS_##FORM());                                                     \
    return RARELY(near != near) ? far_##NAME(ARGUMENTS_##FORM()) : near;                                   \
  }                                                                                                        \
  VARIANT(NAME, TYPE, FORM, b, IN_16, 16)                                                                  \
  VARIANT(NAME, TYPE, FORM, d, IN_32, 32)                                                                  \
  WIDEST_VARIANT(NAME, TYPE, FORM, e, IN_64, 64)
#else
#define VARIANTS(NAME, TYPE, FORM, ...) \
  INLINE TYPE vector_##NAME(PARAMETERS_##FORM(TYPE)) { return far_##NAME(ARGUMENTS_##FORM()); }
#endif
