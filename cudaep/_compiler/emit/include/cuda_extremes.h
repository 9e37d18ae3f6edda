/* Atomic maxima and minima. `seen` is any earlier reading of the element. That only moves one way, so a value that
 * loses to `seen` needs no atomic. */

template <bool IS_MAXIMUM, typename T> INLINE void atomic_extreme(T *address, T value, T seen) {
  if (IS_MAXIMUM ? value <= seen : value >= seen) return;
  IS_MAXIMUM ? atomicMax(address, value) : atomicMin(address, value);
}

/* Floats without a sign order as their bits do as signed integers, and the others the opposite way as unsigned ones.
 * A NaN is given the sign by which it beats all of both. One that is there already is left alone. */
template <bool IS_MAXIMUM, typename Signed, typename Unsigned, typename T>
INLINE void atomic_float_extreme(T *address, T value, T seen, Signed bits) {
  if (seen != seen || (IS_MAXIMUM ? value < seen : value > seen)) return;
  if (value != value) bits = IS_MAXIMUM ? (Unsigned)-1 / 2 : (Unsigned)-1;
  if (bits >= 0) IS_MAXIMUM ? atomicMax((Signed *)address, bits) : atomicMin((Signed *)address, bits);
  else IS_MAXIMUM ? atomicMin((Unsigned *)address, (Unsigned)bits) : atomicMax((Unsigned *)address, (Unsigned)bits);
}
template <bool IS_MAXIMUM> INLINE void atomic_extreme(float *address, float value, float seen) {
  atomic_float_extreme<IS_MAXIMUM, int, unsigned>(address, value, seen, (int)float_bits(value));
}
template <bool IS_MAXIMUM> INLINE void atomic_extreme(double *address, double value, double seen) {
  atomic_float_extreme<IS_MAXIMUM, long long, unsigned long long>(address, value, seen, double_bits(value));
}
