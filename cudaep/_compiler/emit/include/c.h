/* The C dialect. Its float functions have no branches and no calls, so that loops over them vectorise. */

#if defined(__GNUC__) && !defined(__clang__)
/* These passes turn selects into branches, which do not vectorise, and short vector loops into library calls. */
#pragma GCC optimize("no-thread-jumps", "no-tree-sink", "no-tree-pre", "no-tree-loop-distribute-patterns")
#pragma GCC optimize("no-strict-aliasing", "tree-vectorize", "fp-contract=off") /* Before GCC 12 it forgets these. */
/* Scalar loops need those passes, to keep in a register what one trip stores and the next one loads. But two stores
 * that are joined into one would stall the load that overlaps them. */
#define SCALAR_CODE                                                                                  \
  __attribute__((optimize("thread-jumps", "tree-sink", "tree-pre", "predictive-commoning",           \
                          "no-tree-slp-vectorize", "no-strict-aliasing", "fp-contract=off")))
#else
#define SCALAR_CODE
#endif

#pragma GCC diagnostic ignored "-Wpsabi" /* The functions on vectors are all inlined. */

#include <math.h>
#include <stdbool.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define HIDDEN __attribute__((visibility("hidden")))
#define BARRIER
#define FULL_BARRIER
#define IS_LEADER true
#define DIVIDES_AS_DOUBLE
/* An integer that is computed where it stands, and of which the compiler knows nothing. */
#define OPAQUE(VALUE) ({ long long opaque = VALUE; __asm__ volatile("" : "+r"(opaque)); opaque; })
/* A select that the compiler has no reason to make a branch of. */
#define CHOSEN(CONDITION, A, B) ({ const long long a = OPAQUE(A), b = OPAQUE(B); const long long c = CONDITION ? a : b; OPAQUE(c); })
#define IS_CONSTANT __builtin_constant_p
#define RARELY(CONDITION) __builtin_expect(CONDITION, 0)

INLINE unsigned float_bits(float x) { return (union { float f; unsigned u; }){.f = x}.u; }
INLINE float bits_float(unsigned x) { return (union { float f; unsigned u; }){.u = x}.f; }
INLINE long long double_bits(double x) { return (union { double f; long long u; }){.f = x}.u; }
INLINE double bits_double(long long x) { return (union { double f; long long u; }){.u = x}.f; }

INLINE void copy_bytes(char *to, const char *from, long long size) {
  if (size && to != from) memcpy(to, from, size);
}

typedef void Share(void (*task)(const void *arguments, int part, int parts), const void *arguments);

/* A call of the library whose address is in a slot of the frame. */
typedef void Library(Share *share, void *const *operands, int count, const long long *sizes);
#define CALL(SLOT, OPERANDS, SIZES) \
  ((Library *)frame[SLOT])((Share *)frame[SHARE], OPERANDS, sizeof OPERANDS / sizeof(void *), SIZES)

/* Where part `part` of `parts` starts in [0, count], at a multiple of `step`. */
INLINE long long share(long long count, long long step, int part, int parts) {
  return part == parts ? count : part == 0 ? 0 : (count + step - 1) / step * part / parts * step;
}

/* The same, with the work of every four parts in the first of them. There are four parts for each thread. */
INLINE long long long_share(long long count, long long step, int part, int parts) {
  return share(count, step, (part + 3) / 4, (parts + 3) / 4);
}

/* The compiler fuses no multiply with an add by itself. Without the instruction, `fma` would be a slow call. */
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define HAS_FMA 1
INLINE float fma_float(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fma_double(double a, double b, double c) { return fma(a, b, c); }
#else
#define HAS_FMA 0
INLINE float fma_float(float a, float b, float c) { return a * b + c; }
INLINE double fma_double(double a, double b, double c) { return a * b + c; }
#endif

#define VECTOR(TYPE, LANES) \
  typedef TYPE TYPE##LANES __attribute__((vector_size(sizeof(TYPE) * LANES), aligned(sizeof(TYPE)), may_alias));
#define HALVED(TYPE, LANES, HALF)                                    \
  VECTOR(TYPE, LANES)                                                \
  INLINE TYPE sum_##TYPE##LANES(const TYPE *lanes) {                 \
    const union { TYPE##LANES all; TYPE##HALF half[2]; } x = {*(const TYPE##LANES *)lanes}; \
    const TYPE##HALF folded = x.half[0] + x.half[1];                 \
    return sum_##TYPE##HALF((const TYPE *)&folded);                  \
  }
#define VECTORS(TYPE)                                                          \
  VECTOR(TYPE, 2)                                                              \
  INLINE TYPE sum_##TYPE##2(const TYPE *lanes) { return lanes[0] + lanes[1]; } \
  HALVED(TYPE, 4, 2) HALVED(TYPE, 8, 4) HALVED(TYPE, 16, 8)
VECTORS(float)
VECTORS(double)

/* C has no fused multiply-add of vectors. GCC joins one for each lane into the instruction, but with needless moves. */
#define BY_LANE(TYPE, LANES, SUFFIX) \
  _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) c[lane] = fma_##TYPE(a[lane], b[lane], c[lane])
#define BY_INSTRUCTION(TYPE, LANES, SUFFIX) __asm__("vfmadd231" SUFFIX " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b))
#define FUSED(TYPE, LANES, SUFFIX, HOW)                                               \
  INLINE TYPE##LANES splat_##TYPE##LANES(TYPE x) { return x - (TYPE##LANES){0}; }     \
  INLINE TYPE##LANES fma_##TYPE##LANES(TYPE##LANES a, TYPE##LANES b, TYPE##LANES c) { \
    HOW(TYPE, LANES, SUFFIX);                                                         \
    return c;                                                                         \
  }
#ifdef __FMA__
#define UP_TO_32_BYTES BY_INSTRUCTION
#else
#define UP_TO_32_BYTES BY_LANE
#endif
#ifdef __AVX512F__
#define OF_64_BYTES BY_INSTRUCTION
#else
#define OF_64_BYTES BY_LANE
#endif
FUSED(float, 2, "ps", BY_LANE)
FUSED(float, 4, "ps", UP_TO_32_BYTES) FUSED(double, 2, "pd", UP_TO_32_BYTES)
FUSED(float, 8, "ps", UP_TO_32_BYTES) FUSED(double, 4, "pd", UP_TO_32_BYTES)
FUSED(float, 16, "ps", OF_64_BYTES) FUSED(double, 8, "pd", OF_64_BYTES)

/* For products of integers. They wrap, so the lanes are unsigned. */
#define WRAPPING(LANES)                                                                                \
  typedef unsigned int##LANES __attribute__((vector_size(4 * LANES), aligned(4), may_alias));          \
  INLINE int##LANES splat_int##LANES(int x) { return (unsigned)x + (int##LANES){0}; }                  \
  INLINE unsigned sum_int##LANES(const int *lanes) {                                                   \
    unsigned total = 0;                                                                                \
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];                                     \
    return total;                                                                                      \
  }                                                                                                    \
  INLINE int##LANES fma_int##LANES(int##LANES a, int##LANES b, int##LANES c) { return a * b + c; }
WRAPPING(2) WRAPPING(4) WRAPPING(8) WRAPPING(16)

/* For narrow factors. GCC joins a conversion of each lane into one instruction, except for float16. */
#define LANES(TYPE, COUNT) __typeof__(TYPE __attribute__((vector_size(sizeof(TYPE) * COUNT), aligned(1), may_alias)))
#define EACH_LANE(TYPE, COUNT, CONVERT, VECTOR)                                                         \
  ({ const __auto_type given = VECTOR;                                                                  \
     LANES(TYPE, COUNT) made;                                                                           \
     _Pragma("GCC unroll 16") for (int lane = 0; lane < COUNT; lane++) made[lane] = CONVERT(given[lane]); \
     made; })
#define TO_BFLOAT16(COUNT, VECTOR)                                                         \
  ({ const __auto_type real = VECTOR;                                                      \
     const LANES(unsigned, COUNT) bits = (LANES(unsigned, COUNT))real, high = bits >> 16;  \
     const LANES(unsigned, COUNT) is_nan = (LANES(unsigned, COUNT))(real != real);         \
     const LANES(unsigned, COUNT) rounded = (bits + 0x7fffu + (high & 1u)) >> 16;          \
     __builtin_convertvector((is_nan & (high | 0x40u)) | (~is_nan & rounded), LANES(unsigned short, COUNT)); })
#define FLOAT16_BY_LANE(COUNT)                                                                   \
  INLINE float from_float16(unsigned short);                                                     \
  INLINE unsigned short to_float16(float);                                                       \
  INLINE float##COUNT from_float16x##COUNT(LANES(unsigned short, COUNT) x) {                     \
    float wide[COUNT];                                                                           \
    _Pragma("omp simd") for (int lane = 0; lane < COUNT; lane++) wide[lane] = from_float16(x[lane]); \
    return *(float##COUNT *)wide;                                                                \
  }                                                                                              \
  INLINE LANES(unsigned short, COUNT) to_float16x##COUNT(float##COUNT x) {                       \
    return EACH_LANE(unsigned short, COUNT, to_float16, x);                                      \
  }
#define FLOAT16_BY_INSTRUCTION(COUNT)                                        \
  INLINE float##COUNT from_float16x##COUNT(LANES(unsigned short, COUNT) x) { \
    float##COUNT wide;                                                       \
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));                       \
    return wide;                                                             \
  }                                                                          \
  INLINE LANES(unsigned short, COUNT) to_float16x##COUNT(float##COUNT x) {   \
    LANES(unsigned short, COUNT) narrow;                                     \
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));                 \
    return narrow;                                                           \
  }
FLOAT16_BY_LANE(2) FLOAT16_BY_LANE(4)
#ifdef __F16C__
FLOAT16_BY_INSTRUCTION(8)
#else
FLOAT16_BY_LANE(8)
#endif
#ifdef __AVX512F__
FLOAT16_BY_INSTRUCTION(16)
#else
FLOAT16_BY_LANE(16)
#endif
