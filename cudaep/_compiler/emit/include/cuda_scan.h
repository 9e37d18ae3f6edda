/* Prefix scans over the WIDTH threads of a warp or a block. */

/* `carry` joined with the terms of the threads before this one. `carry` then takes in the terms of all. */
template <int WIDTH, typename T, typename Join> INLINE T exclusive_scan(T term, T &carry, Join join) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const T other = (T)__shfl_up_sync(0xffffffffu, +term, apart);
    if (lane >= apart) term = join(other, term);
  }
  const T in_warp = (T)__shfl_up_sync(0xffffffffu, +term, 1);
  T before = carry;
  if (WIDTH == 32) {
    carry = join(carry, (T)__shfl_sync(0xffffffffu, +term, 31));
  } else {
    T *const parts = (T *)staging;
    if (lane == 31) parts[threadIdx.x / 32] = term;
    BARRIER;
#pragma unroll
    for (int warp = 0; warp < WIDTH / 32; warp++) {
      if (warp == threadIdx.x / 32) before = carry;
      carry = join(carry, parts[warp]);
    }
    BARRIER;
  }
  return lane ? join(before, in_warp) : before;
}
