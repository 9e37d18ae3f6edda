/* Atomic maxima and minima. An element only moves one way, so a value that loses to a stale reading of it has lost. */

template <bool IS_MAXIMUM, typename T> INLINE void atomic_extreme(T *address, T value) {
  if (IS_MAXIMUM ? value <= *address : value >= *address) return;
  IS_MAXIMUM ? atomicMax(address, value) : atomicMin(address, value);
}

/* Floats without a sign order as their bits do as signed integers, and the others the opposite way as unsigned ones.
 * A NaN is given the sign by which it beats all of both. One that is there already is left alone. */
template <bool IS_MAXIMUM, typename Signed, typename Unsigned, typename T>
INLINE void atomic_float_extreme(T *address, T value, Signed bits) {
  const T seen = *address;
  if (seen != seen || (IS_MAXIMUM ? value < seen : value > seen)) return;
  if (value != value) bits = IS_MAXIMUM ? (Unsigned)-1 / 2 : (Unsigned)-1;
  if (bits >= 0) IS_MAXIMUM ? atomicMax((Signed *)address, bits) : atomicMin((Signed *)address, bits);
  else IS_MAXIMUM ? atomicMin((Unsigned *)address, (Unsigned)bits) : atomicMax((Unsigned *)address, (Unsigned)bits);
}
template <bool IS_MAXIMUM> INLINE void atomic_extreme(float *address, float value) {
  atomic_float_extreme<IS_MAXIMUM, int, unsigned>(address, value, (int)float_bits(value));
}
template <bool IS_MAXIMUM> INLINE void atomic_extreme(double *address, double value) {
  atomic_float_extreme<IS_MAXIMUM, long long, unsigned long long>(address, value, double_bits(value));
}
