/* The CUDA dialect. Outside a stage, every thread of every block follows the same path. */

#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
#define BARRIER __syncthreads()
#define IS_LEADER (threadIdx.x == 0)
#define RARELY(CONDITION) (CONDITION)
#ifdef LAUNCH_BLOCK
#define IS_FIRST_BLOCK true
#define GRID_THREAD threadIdx.x
#define GRID_THREADS THREADS
#else
#define IS_FIRST_BLOCK (blockIdx.x == 0)
#define GRID_THREAD (blockIdx.x * THREADS + threadIdx.x)
#define GRID_THREADS (gridDim.x * THREADS)
#endif

INLINE unsigned float_bits(float x) { return __float_as_uint(x); }
INLINE float bits_float(unsigned x) { return __uint_as_float(x); }
INLINE long long double_bits(double x) { return __double_as_longlong(x); }
INLINE double bits_double(long long x) { return __longlong_as_double(x); }

#ifdef __CUDA_ARCH__
#define HAS_FLOAT16
INLINE float from_float16(unsigned short x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}
INLINE unsigned short to_float16(float x) {
  unsigned short narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}
#endif

INLINE float fma_float(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fma_double(double a, double b, double c) { return fma(a, b, c); }

/* For positions, which are not negative and nearly always fit 32 bits. */
INLINE long long quotient(long long a, long long b) { return (a | b) >> 32 ? a / b : (unsigned)a / (unsigned)b; }

template <typename T> struct alignas(4 * sizeof(T)) Four { T at[4]; };

template <typename T> INLINE void atomic_add(T *address, T value) { atomicAdd(address, value); }
INLINE void atomic_add(long long *address, long long value) {
  atomicAdd((unsigned long long *)address, (unsigned long long)value);
}
/* The hardware's atomic flushes denormals. A value beyond 2^-100 neither notices one nor leaves one. */
INLINE void atomic_add(float *address, float value) {
  if (!(fabsf(value) < 0x1p-100f)) return (void)atomicAdd(address, value);
  for (unsigned seen = *(volatile unsigned *)address;;) {
    const unsigned old = seen, sum = float_bits(bits_float(old) + value);
    if (sum == old || (seen = atomicCAS((unsigned *)address, old, sum)) == old) return;
  }
}

OUTLINE void copy_bytes(char *to, const char *from, long long size) {
  if (to == from) return;
  const long long words = ((unsigned long long)to | (unsigned long long)from) % 16 == 0 ? size / 16 : 0;
  for (long long i = GRID_THREAD; i < words; i += GRID_THREADS) ((Four<int> *)to)[i] = ((const Four<int> *)from)[i];
  for (long long i = words * 16 + GRID_THREAD; i < size; i += GRID_THREADS) to[i] = from[i];
}

/* For shared memory, of which each block of a grid has its own. */
OUTLINE void copy_in_block(char *to, const char *from, long long size) {
  const long long words = (unsigned long long)from % 16 == 0 ? size / 16 : 0;
  for (long long i = threadIdx.x; i < words; i += THREADS) ((Four<int> *)to)[i] = ((const Four<int> *)from)[i];
  for (long long i = words * 16 + threadIdx.x; i < size; i += THREADS) to[i] = from[i];
}

/* Each use of this ends with a barrier, so the next one finds it free. */
alignas(16) __shared__ char staging[STAGING_BYTES];

/* Two lanes pass `join` the same two values in the same order, so that all end with the same bits. */
template <int LANES, typename T, typename Join> INLINE T group_total(T total, Join join) {
#pragma unroll
  for (int apart = LANES / 2; apart; apart /= 2) {
    const T other = (T)__shfl_xor_sync(0xffffffffu, +total, apart);
    total = threadIdx.x & apart ? join(other, total) : join(total, other);
  }
  return total;
}

template <typename T, typename Join> INLINE T block_total(T total, Join join) {
  T *const parts = (T *)staging;
  total = group_total<32>(total, join);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = total;
  BARRIER;
  total = parts[0];
  for (int warp = 1; warp < THREADS / 32; warp++) total = join(total, parts[warp]);
  BARRIER;
  return total;
}

template <typename T, typename Join> INLINE T parts_total(long long *workspace, T identity, Join join) {
  T total = identity;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS)
    total = join(total, *(volatile T *)&workspace[1 + block]);
  return block_total(total, join);
}

#ifdef LAUNCH_STAGED

/* The block that finishes last joins all the parts, and hands over the result. */
template <typename T, typename Join> INLINE void last_total(long long *workspace, T *result, T total, T identity, Join join) {
  __shared__ bool is_last;
  if (IS_LEADER) {
    *(T *)&workspace[1 + blockIdx.x] = total;
    __threadfence();
    is_last = atomicAdd((unsigned long long *)workspace, 1ull) == gridDim.x - 1;
    __threadfence();
  }
  BARRIER;
  if (!is_last) return;
  total = parts_total(workspace, identity, join);
  if (IS_LEADER) *result = total, *workspace = 0;
}
#define FULL_BARRIER BARRIER

#else

/* Each block has a frame of its own, and all keep theirs alike. */
__shared__ long long frame[FRAME_SIZE];
extern __shared__ __align__(16) char shared[];

#ifdef LAUNCH_GRID
#ifndef BARRIER_COUNTER
#define BARRIER_COUNTER 0
#endif
/* The launch is cooperative, so every block is running. The counter only grows, by one for each block. */
OUTLINE void grid_barrier() {
  BARRIER;
  if (IS_LEADER) {
    unsigned long long *const counter = (unsigned long long *)frame[WORKSPACE] + BARRIER_COUNTER;
    __threadfence();
    const unsigned long long goal = (atomicAdd(counter, 1ull) / gridDim.x + 1) * gridDim.x;
    while (*(volatile unsigned long long *)counter < goal) __nanosleep(20);
    __threadfence();
  }
  BARRIER;
}
#define FULL_BARRIER grid_barrier()

/* Reductions take turns with two sets of parts, so a block may leave its next while others still read the last. */
template <typename T, typename Join> INLINE T grid_total(T total, T identity, Join join) {
  long long *const workspace = (long long *)frame[WORKSPACE];
  if (IS_LEADER) frame[PARTS] = frame[PARTS] ? 0 : gridDim.x, *(T *)&workspace[frame[PARTS] + 1 + blockIdx.x] = total;
  grid_barrier();
  return parts_total(workspace + frame[PARTS], identity, join);
}
#else
#define FULL_BARRIER BARRIER
#endif

INLINE void enter(const long long *pinned) {
  for (int slot = threadIdx.x; slot < FRAME_SIZE; slot += THREADS) frame[slot] = pinned[slot];
  BARRIER;
}

INLINE void leave(long long *pinned) {
  FULL_BARRIER;
  if (IS_FIRST_BLOCK)
    for (int slot = threadIdx.x; slot < FRAME_SIZE; slot += THREADS) pinned[slot] = frame[slot];
}

#endif
