// CUDA's vocabulary for the host's C++ compiler. It includes no header, because NVRTC has none either.
//
// What need not be inlined is in hooks.cpp, which is compiled once for all modules.

#define SIM_UNCHECKED __attribute__((no_sanitize("thread"), noinline))
#define SIM_INLINE static inline __attribute__((always_inline))

// The linker's marks. All that starts as zero is `__shared__`, so the engine can poison it before each block.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

namespace sim {

// These are in hooks.cpp.
#pragma GCC visibility push(default)
inline namespace cudaep_hooks {

extern Engine *engine;

// These are constant for any one thread, which lets the compiler keep them in registers.
__attribute__((const)) unsigned thread(), block(), blocks(), threads();

void barrier(Site site);
void sleep();
void arrive();
unsigned long long shuffle_bits(Site site, unsigned mask, unsigned long long bits, unsigned lane);
void require_aligned(const void *vector, Address size);

}  // namespace cudaep_hooks
#pragma GCC visibility pop

// No time passes here, so the clock counts its own readings.
__attribute__((section(".data"))) static long long readings;
SIM_UNCHECKED static long long clock() { return ++readings; }

template <typename To, typename From>
SIM_INLINE To reinterpret(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}

template <typename T>
SIM_INLINE T shuffle(Site site, unsigned mask, T value, unsigned lane) {
  union { unsigned long long bits; T value; } both = {0};
  both.value = value;
  both.bits = shuffle_bits(site, mask, both.bits, lane);
  return both.value;
}

// The unary plus promotes narrow integers, as overload resolution does in CUDA.
#define SIM_SHUFFLE(name, source)                                              \
  template <typename T>                                                        \
  SIM_INLINE auto name(Site site, unsigned mask, T value, unsigned argument) { \
    const unsigned lane = thread() % kWarpThreads, from = source;              \
    return shuffle(site, mask, +value, from < kWarpThreads ? from : lane);     \
  }
SIM_SHUFFLE(shuffle_xor, lane ^ argument)
SIM_SHUFFLE(shuffle_down, lane + argument)
SIM_SHUFFLE(shuffle_up, lane - argument)
SIM_SHUFFLE(shuffle_from, argument % kWarpThreads)

// The optimiser may split a vector's load into its members, so its alignment is checked when it is copied.
#define SIM_VECTOR_COPY(Vector, assignments)     \
  Vector() = default;                            \
  Vector(const Vector &other) { *this = other; } \
  Vector &operator=(const Vector &other) {       \
    require_aligned(this, sizeof(Vector));       \
    require_aligned(&other, sizeof(Vector));     \
    assignments;                                 \
    return *this;                                \
  }

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
  Vector2(T x, T y) : x(x), y(y) {}
  SIM_VECTOR_COPY(Vector2, x = other.x; y = other.y)
};

template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
  Vector4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  SIM_VECTOR_COPY(Vector4, x = other.x; y = other.y; z = other.z; w = other.w)
};

struct Index {
  unsigned x, y, z;
};

template <typename T> struct Type { static constexpr int kind = 'V', size = sizeof(T); };
template <typename T> struct Type<const T> : Type<T> {};
template <typename T> struct Type<volatile T> : Type<T> {};
template <> struct Type<void> { static constexpr int kind = 'V', size = 0; };
#define SIM_TYPE(T, letter) template <> struct Type<T> { static constexpr int kind = letter, size = sizeof(T); };
#define SIM_INTEGER(T) SIM_TYPE(signed T, 'i') SIM_TYPE(unsigned T, 'u')
SIM_TYPE(bool, 'b') SIM_TYPE(float, 'f') SIM_TYPE(double, 'f')
SIM_INTEGER(char) SIM_INTEGER(short) SIM_INTEGER(int) SIM_INTEGER(long) SIM_INTEGER(long long)

template <typename T> constexpr Parameter kParameter = {Type<T>::kind, Type<T>::size, 0, 0};
template <typename T> constexpr Parameter kParameter<T *> = {'P', sizeof(T *), Type<T>::kind, Type<T>::size};

template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> { typedef Indices<I...> Result; };

template <auto kernel, typename = decltype(kernel)> struct Entry;
template <auto kernel, typename... P>
struct Entry<kernel, void (*)(P...)> {
  static constexpr Parameter parameters[] = {kParameter<P>..., {}};
  template <int... I>
  SIM_UNCHECKED static void call(void *const *arguments, Indices<I...>) { kernel(*static_cast<P *>(arguments[I])...); }
  SIM_UNCHECKED static void run(void *const *arguments) { call(arguments, typename Count<sizeof...(P)>::Result()); }
  static constexpr int parameter_bytes() {
    int end = 0;
    ((end = (end + alignof(P) - 1) / alignof(P) * alignof(P) + sizeof(P)), ...);
    return end;
  }
  static constexpr Kernel describe() {
    return {sizeof...(P), parameter_bytes(), parameters, run, &engine, __ehdr_start, __bss_start, _end};
  }
};

}  // namespace sim

#define SIM_EXPORT(name) \
  extern "C" __attribute__((visibility("default"))) const sim::Kernel sim_kernel_##name = sim::Entry<name>::describe();

// The language.

typedef decltype(sizeof 0) size_t;
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // CUDA takes it after `__shared__`, but C++ not after `static`.

#define threadIdx (sim::Index{sim::thread(), 0, 0})
#define blockIdx (sim::Index{sim::block(), 0, 0})
#define blockDim (sim::Index{sim::threads(), 1, 1})
#define gridDim (sim::Index{sim::blocks(), 1, 1})
constexpr int warpSize = sim::kWarpThreads;

// Not the return address: the optimiser may duplicate a call along the branches that lead to it.
#define SIM_SITE ((sim::Site)__LINE__ << 20 | __COUNTER__)
#define __syncthreads() sim::barrier(SIM_SITE)
#define __syncwarp() ((void)sim::shuffle_bits(SIM_SITE, 0xffffffffu, 0, 0))
#define __shfl_sync(...) sim::shuffle_from(SIM_SITE, __VA_ARGS__)
#define __shfl_xor_sync(...) sim::shuffle_xor(SIM_SITE, __VA_ARGS__)
#define __shfl_down_sync(...) sim::shuffle_down(SIM_SITE, __VA_ARGS__)
#define __shfl_up_sync(...) sim::shuffle_up(SIM_SITE, __VA_ARGS__)
#define __nanosleep(nanoseconds) ((void)(nanoseconds), sim::sleep())
#define clock64() sim::clock()

// One thread runs at a time, so fences have nothing to order and plain arithmetic is atomic.
SIM_INLINE void __threadfence_block() {}
SIM_INLINE void __threadfence() {}
SIM_INLINE void __threadfence_system() {}

// An integer that stays the same is not stored, so that polling with an atomic does not pass for progress.
#define SIM_ATOMIC(name, T, result)                              \
  SIM_INLINE T name(T *address, T value) {                       \
    const T old = *address, next = result;                       \
    if constexpr (sim::Type<T>::kind == 'f') *address = next;    \
    else if (next != old) *address = next, sim::arrive();        \
    return old;                                                  \
  }
#define SIM_INTEGER_ATOMICS(T)                        \
  SIM_ATOMIC(atomicMin, T, value < old ? value : old) \
  SIM_ATOMIC(atomicMax, T, value > old ? value : old)
#define SIM_EXCHANGES(T)                                                 \
  SIM_ATOMIC(atomicAdd, T, old + value)                                  \
  SIM_ATOMIC(atomicExch, T, value)                                       \
  SIM_ATOMIC(atomicOr, T, old | value)                                   \
  SIM_INLINE T atomicCAS(T *address, T expected, T value) {              \
    return *address == expected ? atomicExch(address, value) : *address; \
  }
// A GPU's atomic sum of floats flushes denormals, whatever the compiler was told.
SIM_INLINE float sim_flushed(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
SIM_ATOMIC(atomicAdd, float, sim_flushed(sim_flushed(old) + sim_flushed(value))) SIM_ATOMIC(atomicAdd, double, old + value)
SIM_EXCHANGES(int) SIM_EXCHANGES(unsigned) SIM_EXCHANGES(unsigned long long)
SIM_INTEGER_ATOMICS(int) SIM_INTEGER_ATOMICS(unsigned)
SIM_INTEGER_ATOMICS(long long) SIM_INTEGER_ATOMICS(unsigned long long)

typedef sim::Vector2<int> int2;
typedef sim::Vector2<unsigned> uint2;
typedef sim::Vector2<float> float2;
typedef sim::Vector2<double> double2;
typedef sim::Vector4<int> int4;
typedef sim::Vector4<unsigned> uint4;
typedef sim::Vector4<float> float4;

// Arithmetic.

SIM_INLINE int __float_as_int(float x) { return sim::reinterpret<int>(x); }
SIM_INLINE unsigned __float_as_uint(float x) { return sim::reinterpret<unsigned>(x); }
SIM_INLINE float __int_as_float(int x) { return sim::reinterpret<float>(x); }
SIM_INLINE float __uint_as_float(unsigned x) { return sim::reinterpret<float>(x); }
SIM_INLINE long long __double_as_longlong(double x) { return sim::reinterpret<long long>(x); }
SIM_INLINE double __longlong_as_double(long long x) { return sim::reinterpret<double>(x); }

#define SIM_UNARY(name)                     \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  SIM_INLINE float name(float x) { return name##f(x); }
#define SIM_BINARY(name, Second, WideSecond)           \
  extern "C" double name(double, WideSecond) noexcept; \
  extern "C" float name##f(float, Second) noexcept;    \
  SIM_INLINE float name(float x, Second y) { return name##f(x, y); }
SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log10) SIM_UNARY(log1p)
SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(asin) SIM_UNARY(acos) SIM_UNARY(atan)
SIM_UNARY(sinh) SIM_UNARY(cosh) SIM_UNARY(tanh) SIM_UNARY(asinh) SIM_UNARY(acosh) SIM_UNARY(atanh)
SIM_UNARY(sqrt) SIM_UNARY(cbrt) SIM_UNARY(erf) SIM_UNARY(erfc) SIM_UNARY(lgamma) SIM_UNARY(tgamma) SIM_UNARY(fabs)
SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round) SIM_UNARY(rint) SIM_UNARY(nearbyint)
SIM_BINARY(pow, float, double) SIM_BINARY(fmod, float, double) SIM_BINARY(remainder, float, double)
SIM_BINARY(fmin, float, double) SIM_BINARY(fmax, float, double) SIM_BINARY(copysign, float, double)
SIM_BINARY(atan2, float, double) SIM_BINARY(hypot, float, double) SIM_BINARY(nextafter, float, double)
SIM_BINARY(ldexp, int, int) SIM_BINARY(scalbn, int, int)
extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" long long llabs(long long) noexcept;
SIM_INLINE float fma(float x, float y, float z) { return fmaf(x, y, z); }
SIM_INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
SIM_INLINE double rsqrt(double x) { return 1 / sqrt(x); }

#define SIM_FLOAT_FUNCTIONS(T)                                    \
  SIM_INLINE bool isnan(T x) { return __builtin_isnan(x); }       \
  SIM_INLINE bool isinf(T x) { return __builtin_isinf(x); }       \
  SIM_INLINE bool isfinite(T x) { return __builtin_isfinite(x); } \
  SIM_INLINE bool signbit(T x) { return __builtin_signbit(x); }   \
  SIM_INLINE T abs(T x) { return fabs(x); }                       \
  SIM_INLINE T min(T x, T y) { return fmin(x, y); }               \
  SIM_INLINE T max(T x, T y) { return fmax(x, y); }
#define SIM_ORDER(T)                                   \
  SIM_INLINE T min(T x, T y) { return y < x ? y : x; } \
  SIM_INLINE T max(T x, T y) { return y > x ? y : x; }
#define SIM_INTEGER_FUNCTIONS(T)     \
  SIM_ORDER(T) SIM_ORDER(unsigned T) \
  SIM_INLINE T abs(T x) { return x < 0 ? -x : x; }
SIM_FLOAT_FUNCTIONS(float) SIM_FLOAT_FUNCTIONS(double) SIM_INTEGER_FUNCTIONS(int) SIM_INTEGER_FUNCTIONS(long long)
