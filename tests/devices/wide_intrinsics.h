/* The intrinsics of AVX-512 and VNNI that the libraries of products use, in plain C for any processor. */

#include <string.h>

#define VECTOR_OF(NAME, BYTES) typedef long long NAME __attribute__((vector_size(BYTES), aligned(1), may_alias));
VECTOR_OF(__m128i, 16) VECTOR_OF(__m256i, 32) VECTOR_OF(__m512i, 64)
#define PLAIN static __attribute__((noinline, unused))

PLAIN __m128i _mm_loadu_si128(const __m128i *x) { return *x; }
PLAIN __m128i _mm_loadl_epi64(const __m128i *x) {
  __m128i result = {0};
  memcpy(&result, x, 8);
  return result;
}

/* A function whose result has lanes of the type LANE, from arguments with lanes of the types X and Y. */
#define BY_LANE(RESULT, NAME, PARAMETERS, LANE, X, Y, SECOND, VALUE)     \
  PLAIN RESULT NAME PARAMETERS {                                         \
    X x[sizeof a / sizeof(X)];                                           \
    Y y[sizeof a / sizeof(Y)];                                           \
    LANE lanes[sizeof(RESULT) / sizeof(LANE)];                           \
    RESULT result;                                                       \
    memcpy(x, &a, sizeof a), memcpy(y, &SECOND, sizeof a);               \
    for (size_t k = 0; k < sizeof lanes / sizeof(LANE); k++) lanes[k] = VALUE; \
    memcpy(&result, lanes, sizeof result);                               \
    return result;                                                       \
  }
#define WIDEN(RESULT, NAME, GIVEN, LANE, X) BY_LANE(RESULT, NAME, (GIVEN a), LANE, X, X, a, x[k])
#define TERM(K, J) x[(K) + J] * y[(K) + J]
#define FAMILY(PREFIX, FULL, HALF, DOT)                                                                     \
  WIDEN(FULL, PREFIX##cvtepi8_epi16, HALF, short, signed char)                                              \
  WIDEN(FULL, PREFIX##cvtepu8_epi16, HALF, short, unsigned char)                                            \
  WIDEN(FULL, PREFIX##cvtepi8_epi32, __m128i, int, signed char)                                             \
  WIDEN(FULL, PREFIX##cvtepu8_epi32, __m128i, int, unsigned char)                                           \
  BY_LANE(FULL, PREFIX##madd_epi16, (FULL a, FULL b), int, short, short, b, TERM(2 * k, 0) + TERM(2 * k, 1)) \
  BY_LANE(FULL, DOT, (FULL total, FULL a, FULL b), unsigned, unsigned char, signed char, b,                 \
          ((unsigned *)&total)[k] + TERM(4 * k, 0) + TERM(4 * k, 1) + TERM(4 * k, 2) + TERM(4 * k, 3))

BY_LANE(__m128i, _mm_unpacklo_epi8, (__m128i a, __m128i b), char, char, char, b, (k % 2 ? y : x)[k / 2])
FAMILY(_mm256_, __m256i, __m128i, _mm256_dpbusd_avx_epi32)
FAMILY(_mm512_, __m512i, __m256i, _mm512_dpbusd_epi32)
