/* What products use on CUDA. */

/* Neighbouring elements that a thread loads at once. */
template <typename T, int LENGTH> struct alignas(LENGTH * sizeof(T)) Word { T at[LENGTH]; };

/* Joins the COUNT totals of the lanes that lie APART down to NEAREST from each other. At each distance a lane hands over
 * one half of its totals and keeps the other. It ends with `count` of them, which were those from `first` on. */
template <int COUNT, int APART, int NEAREST, typename T, typename Join>
INLINE void scatter_totals(T *totals, int &first, int &count, Join join) {
  if constexpr (APART >= NEAREST) {
    constexpr int HALF = (COUNT + 1) / 2;
    const bool is_upper = threadIdx.x & APART;
#pragma unroll
    for (int n = 0; n < HALF; n++) {
      const T lower = totals[n], upper = totals[n + HALF < COUNT ? n + HALF : n];
      totals[n] = join(is_upper ? upper : lower, (T)__shfl_xor_sync(0xffffffffu, is_upper ? lower : upper, APART));
    }
    first += is_upper ? HALF : 0;
    count = is_upper ? count - HALF : count < HALF ? count : HALF;
    scatter_totals<HALF, APART / 2, NEAREST>(totals, first, count, join);
  }
}

/* Four products of bytes, added to a total that wraps. */
INLINE int dot_of_four(unsigned without_sign, unsigned with_sign, int total) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(without_sign), "r"(with_sign));
#else
  for (int shift = 0; shift < 32; shift += 8)
    total = fma_int((unsigned char)(without_sign >> shift), (signed char)(with_sign >> shift), total);
#endif
  return total;
}
