/* What both dialects use. Half-precision values are kept as their bits, and computed on as float. */

INLINE long long minimum(long long a, long long b) { return a < b ? a : b; }
INLINE long long maximum(long long a, long long b) { return a > b ? a : b; }

#ifndef IS_CONSTANT
#define IS_CONSTANT(VALUE) false
#endif

/* A zero divisor has been reported, or its result is not used. */
INLINE long long divide(long long a, long long b) { return b == 0 ? 0 : b == -1 ? (long long)(0ull - a) : a / b; }
INLINE long long leftover(long long a, long long b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE long long modulo(long long a, long long b) {
  if (!IS_CONSTANT(b) && a >= 0 && a < b) return a; /* A periodic index is nearly always in range. */
  const long long rest = leftover(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE long long floor_divide(long long a, long long b) { return divide(a, b) - (modulo(a, b) != leftover(a, b)); }

/* The same for up to 32 bits. No vector unit divides integers. A compiler turns a constant divisor into a product,
 * and for any other a double holds the quotient closely enough. */
#ifdef DIVIDES_AS_DOUBLE
#define QUOTIENT(TYPE, A, B) (__builtin_constant_p(B) ? (A) / (B) : (TYPE)((double)(A) / (double)(B)))
#else
#define QUOTIENT(TYPE, A, B) ((A) / (B))
#endif
INLINE unsigned divide_unsigned(unsigned a, unsigned b) {
  const unsigned safe = b == 0 ? 1 : b, quotient = QUOTIENT(unsigned, a, safe);
  return b == 0 ? 0 : quotient;
}
INLINE unsigned leftover_unsigned(unsigned a, unsigned b) { return b == 0 ? 0 : a - divide_unsigned(a, b) * b; }
INLINE int divide_int(int a, int b) {
  const int safe = (unsigned)b + 1 < 2 ? 1 : b, quotient = QUOTIENT(int, a, safe);
  return safe == b ? quotient : (int)((unsigned)a * (unsigned)b);
}
INLINE int leftover_int(int a, int b) { return b == 0 ? 0 : (int)(a - (unsigned)divide_int(a, b) * b); }
INLINE int modulo_int(int a, int b) {
  const int rest = leftover_int(a, b);
  return (rest != 0) & ((rest ^ b) < 0) ? rest + b : rest;
}

/* The remainder that has the divisor's sign, from the one that has the dividend's. */
INLINE float floored_float(float rest, float b) { return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest; }
INLINE double floored_double(double rest, double b) { return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest; }

/* A step of an integer product, which wraps. */
INLINE int fma_int(int a, int b, int c) { return (int)((unsigned)a * (unsigned)b + (unsigned)c); }

/* For sizes: a product that is too large stays so, and its allocation fails. */
INLINE long long times(long long a, long long b) { return (double)a * (double)b > 1e18 ? 1000000000000000000LL : a * b; }

INLINE unsigned long long unsigned_power(unsigned long long base, unsigned long long exponent) {
  unsigned long long result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}
INLINE long long signed_power(long long base, long long exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  return (long long)unsigned_power(base, exponent);
}

/* Integers that order as the floats do, for reductions and sorting. The offset takes minus infinity to the lowest
 * integer, and so the NaNs below it around to the top, beyond infinity. */
INLINE int flipped_int(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }
INLINE long long flipped_long(long long bits) { return bits ^ ((bits >> 63) & 0x7fffffffffffffffLL); }
INLINE int to_key_float(float x) { return (int)((unsigned)flipped_int((int)float_bits(x)) - 0x7fffffu); }
INLINE float from_key_float(int key) { return bits_float((unsigned)flipped_int((int)((unsigned)key + 0x7fffffu))); }
INLINE long long to_key_double(double x) { return (long long)(flipped_long(double_bits(x)) - 0xfffffffffffffull); }
INLINE double from_key_double(long long key) { return bits_double(flipped_long((long long)(key + 0xfffffffffffffull))); }

/* For a stable sort the two zeros must be equal, and so must all NaNs. */
INLINE int order_key_float(float x) {
  const int key = to_key_float(x + 0.0f), nan = to_key_float(bits_float(0x7f800001u));
  return key < nan ? key : nan;
}
INLINE long long order_key_double(double x) {
  return minimum(to_key_double(x + 0.0), to_key_double(bits_double(0x7ff0000000000001LL)));
}

INLINE float from_bfloat16(unsigned short x) { return bits_float((unsigned)x << 16); }
INLINE unsigned short to_bfloat16(float x) {
  const unsigned bits = float_bits(x);
  return (unsigned short)(x != x ? (bits >> 16) | 0x40u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
#ifndef HAS_FLOAT16
INLINE float from_float16(unsigned short x) {
  const unsigned magnitude = x & 0x7fffu, sign = (unsigned)(x & 0x8000u) << 16;
  const unsigned normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
  return bits_float(sign | (magnitude < 0x400u ? float_bits((float)(int)magnitude * 5.9604644775390625e-8f) : normal));
}
INLINE unsigned short to_float16(float x) {
  const unsigned bits = float_bits(x), magnitude = bits & 0x7fffffffu;
  const unsigned normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  /* Next to 0.5 a float has a subnormal half's spacing, so this sum rounds as the half must. */
  const unsigned subnormal = float_bits(bits_float(magnitude) + 0.5f) - 0x3f000000u;
  const unsigned finite = magnitude < 0x38800000u ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
  return (unsigned short)(((bits >> 16) & 0x8000u) | (magnitude > 0x7f800000u ? 0x7e00u : finite));
}
#endif
/* Rounded to odd, so that rounding again to half precision is as if done once. */
INLINE float narrow_double(double x) {
  const float near = (float)x;
  const unsigned bits = float_bits(near) - (fabs((double)near) > fabs(x));
  return (double)near == x || x != x ? near : bits_float(bits | 1u);
}

/* Move the buffer whose address and capacity are at `slot` to larger memory from the heap, if that has room. */
OUTLINE bool grow(long long *frame, int slot, long long needed, bool keeps_contents) {
  const long long old = frame[slot], capacity = frame[slot + 1], start = frame[HEAP];
  const long long size = (maximum(needed, 2 * capacity) + 63) / 64 * 64;
  const bool fits = size <= frame[HEAP_END] - start;
  FULL_BARRIER;
  if (fits && keeps_contents) copy_bytes((char *)start, (const char *)old, capacity);
  if (IS_LEADER && fits) frame[slot] = start, frame[slot + 1] = size, frame[HEAP] = start + size;
  if (IS_LEADER && !fits) frame[NEEDED] = size;
  FULL_BARRIER;
  return fits;
}

INLINE void swap_slots(long long *frame, int a, int b) {
  const long long address = frame[a], capacity = frame[a + 1];
  frame[a] = frame[b], frame[a + 1] = frame[b + 1];
  frame[b] = address, frame[b + 1] = capacity;
}
