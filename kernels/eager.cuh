// The preamble of the eager tier's elementwise and reduction kernels, which CuPy compiles.
//
// CuPy always passes -ftz=true, so every float instruction takes a denormal for 0 and gives 0 for one. Integer and
// double instructions are not affected, and nor is inline PTX.

static __device__ __forceinline__ double widen(double x) { return x; }
static __device__ __forceinline__ double widen(float x) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}

static __device__ __forceinline__ void store(bool &to, bool x) { to = x; }
static __device__ __forceinline__ void store(double &to, double x) { to = x; }
static __device__ __forceinline__ void store(float &to, double x) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(to) : "d"(x)); }

// The compiler would turn a test of a float's bits into a comparison of floats, which flushes.
static __device__ __forceinline__ unsigned magnitude_bits(float x) {
  unsigned bits;
  asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits & 0x7fffffffu;
}
static __device__ __forceinline__ bool is_denormal(float x) { return magnitude_bits(x) - 1 < 0x7fffffu; }
static __device__ __forceinline__ bool may_be_flushed(float x) { return magnitude_bits(x) == 0; }
static __device__ __forceinline__ bool may_be_flushed(bool) { return false; }

// Double arithmetic is slow on most GPUs, so it is used only where a denormal may have been lost.
template <typename Result, typename Function>
static __device__ __forceinline__ void keeping_denormals(Result &result, Function function, float a, float b) {
  result = function(a, b);
  if (is_denormal(a) || is_denormal(b) || may_be_flushed(result)) store(result, function(widen(a), widen(b)));
}

// A sum of doubles that carries its rounding error along (Knuth's two-sum).
struct Compensated {
  double sum, error;
  Compensated() = default;
  __device__ Compensated(double sum, double error = 0) : sum(sum), error(error) {}
  __device__ Compensated operator+(const Compensated &other) const {
    const double total = sum + other.sum, taken = total - sum;
    return {total, ((sum - (total - taken)) + (other.sum - taken)) + (error + other.error)};
  }
};
static __device__ __forceinline__ void store(double &to, Compensated x) {
  to = isfinite(x.error) ? x.sum + x.error : x.sum;
}

// An integer that orders as the float with these bits does, or as its negative. The zeros are equal, and NaN is last.
template <typename Bits>
static __device__ __forceinline__ Bits order_key(Bits bits, bool negated) {
  const Bits highest = sizeof(Bits) == 4 ? 0x7fffffffLL : 0x7fffffffffffffffLL;
  const Bits infinity = sizeof(Bits) == 4 ? 0x7f800000LL : 0x7ff0000000000000LL, magnitude = bits & highest;
  return magnitude > infinity ? highest : (bits < 0) != negated ? -magnitude : magnitude;
}
