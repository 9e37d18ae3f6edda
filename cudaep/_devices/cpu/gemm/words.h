/* The arithmetic of one kind of product. A word is what one lane multiplies at a time: one float, or TERMS integers.
 *
 * The build defines A and B, the factors' types, and Sum. Of two 8-bit factors, exactly one is signed. */

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wpsabi" /* The functions on vectors are all inlined. */

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

#ifndef VECTOR_BYTES
#if defined(__AVX512BW__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__) || (defined(__AVX__) && !defined(OF_BYTES))
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

/* A tile of the result fills the registers: HEIGHT rows, or LOW ones at an edge, of up to WIDTH vectors. */
#if VECTOR_BYTES == 64 || defined(__aarch64__)
enum { HEIGHT = 8, LOW = 4, WIDTH = 3 };
#else
enum { HEIGHT = 6, LOW = 4, WIDTH = 2 };
#endif
enum { LANES = VECTOR_BYTES / sizeof(Sum), PANEL = WIDTH * LANES };

typedef long long Size;
typedef Sum __attribute__((aligned(1), may_alias)) Word;
typedef Sum Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef Sum Quarter __attribute__((vector_size(16)));

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size pieces(Size length, Size each) { return (length + each - 1) / each; }
INLINE Vector splat(Sum x) { return x - (Vector){0}; }

INLINE Sum total_of(Vector x) {
  const union { Vector all; Quarter part[VECTOR_BYTES / 16]; } split = {x};
  Quarter sum = split.part[0];
  UNROLLED for (int k = 1; k < VECTOR_BYTES / 16; k++) sum += split.part[k];
  return sizeof(Sum) == 8 ? sum[0] + sum[1] : (sum[0] + sum[1]) + (sum[8 / sizeof(Sum)] + sum[12 / sizeof(Sum)]);
}

#ifndef OF_BYTES

enum { TERMS = 1 };
typedef A Term;

/* The library is built with contraction. But left to itself, GCC moves the totals about until registers run out. */
INLINE Vector multiply_add(Vector a, Vector b, Vector total) {
#if defined(__FMA__) && (VECTOR_BYTES < 64 || defined(__AVX512F__))
  if (sizeof(Sum) == 4) __asm__("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  else __asm__("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else
  return a * b + total;
#endif
}

#if defined(OF_FLOAT16) || defined(OF_BFLOAT16)
typedef unsigned Unsigned __attribute__((vector_size(VECTOR_BYTES)));

INLINE Vector widened(Unsigned x) {
#ifdef OF_BFLOAT16
  return (Vector)(x << 16);
#else
  typedef int Signed __attribute__((vector_size(VECTOR_BYTES)));
  const Unsigned size = x & 0x7fff, is_small = (Unsigned)(size < 0x400), is_special = (Unsigned)(size >= 0x7c00);
  const Unsigned normal = (size << 13) + 0x38000000 + (is_special & 0x38000000);
  const Unsigned small = (Unsigned)(__builtin_convertvector((Signed)size, Vector) * 0x1p-24f);
  return (Vector)((x & 0x8000) << 16 | (is_small & small) | (~is_small & normal));
#endif
}

INLINE Vector along(const B *b) {
#if defined(OF_FLOAT16) && defined(__F16C__) && (VECTOR_BYTES < 64 || defined(__AVX512F__))
  Vector wide;
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const B(*)[LANES])b));
  return wide;
#else
  Unsigned bits;
  UNROLLED for (int lane = 0; lane < LANES; lane++) bits[lane] = b[lane];
  return widened(bits);
#endif
}
INLINE Sum term(B x) { return widened(x + (Unsigned){0})[0]; }
INLINE Vector gathered(const B *b, const Size *right, const Size *down) {
  B side_by_side[LANES];
  UNROLLED for (int lane = 0; lane < LANES; lane++) side_by_side[lane] = b[right[lane] + *down];
  return along(side_by_side);
}
#else
/* Neighbouring words of one column; one term; and the words of the columns at `right`, whose terms lie at `down`. */
INLINE Vector along(const B *b) { return *(const Vector *)b; }
INLINE Sum term(B x) { return x; }
INLINE Vector gathered(const B *b, const Size *right, const Size *down) {
  Vector words;
  UNROLLED for (int lane = 0; lane < LANES; lane++) words[lane] = b[right[lane] + *down];
  return words;
}
#endif

/* The words of neighbouring columns. */
INLINE Vector across(const B *b, const Size *down) { return along(b + *down); }

#else

#if defined(__AVX2__)
#include <immintrin.h>
#endif
#if defined(__AVX512BW__) && VECTOR_BYTES == 64
#define X86(NAME) _mm512_##NAME
typedef __m512i Bits;
typedef __m256i Half;
#if defined(__AVX512VNNI__)
#define DOT_OF_FOUR _mm512_dpbusd_epi32
#endif
#elif defined(__AVX2__) && VECTOR_BYTES == 32
#define X86(NAME) _mm256_##NAME
typedef __m256i Bits;
typedef __m128i Half;
#if defined(__AVXVNNI__)
#define DOT_OF_FOUR _mm256_dpbusd_avx_epi32
#endif
#endif

enum { IS_B_SIGNED = (B)-1 < 0 };

/* Without VNNI, x86 sums pairs of bytes only with saturation. Pairs of 16 bits are exact, and as quick. */
#if defined(X86) && !defined(DOT_OF_FOUR)
enum { TERMS = 2 };
typedef short Term;
typedef unsigned short Field;

INLINE Vector multiply_add(Vector a, Vector b, Vector total) {
  total += (Vector)X86(madd_epi16)((Bits)a, (Bits)b);
  __asm__("" : "+v"(total)); /* GCC would reorder the sums, and run out of registers. */
  return total;
}
INLINE Vector along(const B *b) {
  Half bytes;
  memcpy(&bytes, b, sizeof bytes);
  return (Vector)(IS_B_SIGNED ? X86(cvtepi8_epi16)(bytes) : X86(cvtepu8_epi16)(bytes));
}
#else
enum { TERMS = 4 };
typedef A Term;
typedef unsigned char Field;

INLINE Vector multiply_add(Vector a, Vector b, Vector total) {
#ifdef DOT_OF_FOUR
  return (Vector)DOT_OF_FOUR((Bits)total, (Bits)(IS_B_SIGNED ? a : b), (Bits)(IS_B_SIGNED ? b : a));
#else
  typedef int Signed __attribute__((vector_size(VECTOR_BYTES)));
  const Vector without_sign = IS_B_SIGNED ? a : b, with_sign = IS_B_SIGNED ? b : a;
  UNROLLED for (int shift = 0; shift < 32; shift += 8)
    total += (without_sign >> shift & 255) * (Vector)((Signed)(with_sign << (24 - shift)) >> 24);
  return total;
#endif
}
INLINE Vector along(const B *b) { return *(const Vector *)b; }
#endif

INLINE Sum word(const B *b, const Size *down) {
  union { Field term[TERMS]; Sum all; } made;
  UNROLLED for (int k = 0; k < TERMS; k++) made.term[k] = b[down[k]];
  return made.all;
}

INLINE Sum term(B x) { return x; }
INLINE Vector gathered(const B *b, const Size *right, const Size *down) {
  Vector words;
  UNROLLED for (int lane = 0; lane < LANES; lane++) words[lane] = word(b + right[lane], down);
  return words;
}

INLINE Vector across(const B *b, const Size *down) {
#ifdef X86
  __m128i rows[TERMS];
  UNROLLED for (int k = 0; k < TERMS; k++)
    rows[k] = (LANES == 8 ? _mm_loadl_epi64 : _mm_loadu_si128)((const __m128i *)(b + down[k]));
  if (TERMS == 2 && LANES == 8) {
    const __m128i pairs[2] = {_mm_unpacklo_epi8(rows[0], rows[1])};
    return along((const B *)pairs);
  }
  Vector words = {0};
  UNROLLED for (int k = 0; k < TERMS; k++) {
    const Bits wide = TERMS == 2 && IS_B_SIGNED ? X86(cvtepi8_epi32)(rows[k]) : X86(cvtepu8_epi32)(rows[k]);
    words |= ((Vector)wide & (TERMS == 2 ? 0xffffu : ~0u)) << 32 / TERMS * k;
  }
#else
  Vector words;
  UNROLLED for (int lane = 0; lane < LANES; lane++) words[lane] = word(b + lane, down);
#endif
  return words;
}

#endif
