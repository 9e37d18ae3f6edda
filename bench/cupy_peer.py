"""The ODE ensemble as one would write it by hand: a thread for each row, with the whole solver in its registers."""

import numpy as np

SOURCE = r"""
__device__ __forceinline__ float force(float mu, float x, float v) { return mu * (1 - x * x) * v - x; }

extern "C" __global__ void solve(const float *starts, const float *mus, float *ends, float *counts, int rows,
                                 float duration, float first_wish, float tolerance) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const float mu = mus[row];
  float x = starts[2 * row], v = starts[2 * row + 1], wish = first_wish, steps = 0;
  float a1 = force(mu, x, v);
  for (float left = duration; left > 0; steps++) {
    const float h = fminf(wish, left);
    const float v2 = v + 0.5f * h * a1, a2 = force(mu, x + 0.5f * h * v, v2);
    const float v3 = v + 0.75f * h * a2, a3 = force(mu, x + 0.75f * h * v2, v3);
    const float x4 = x + h * (2.f / 9 * v + 1.f / 3 * v2 + 4.f / 9 * v3);
    const float v4 = v + h * (2.f / 9 * a1 + 1.f / 3 * a2 + 4.f / 9 * a3), a4 = force(mu, x4, v4);
    const float gap_x = -5.f / 72 * v + 1.f / 12 * v2 + 1.f / 9 * v3 - 1.f / 8 * v4;
    const float gap_v = -5.f / 72 * a1 + 1.f / 12 * a2 + 1.f / 9 * a3 - 1.f / 8 * a4;
    const float error = h * fmaxf(fabsf(gap_x), fabsf(gap_v)) / tolerance;
    if (error <= 1) x = x4, v = v4, a1 = a4, left -= h;  // The last slope of a step is the first of the next.
    wish = h * fminf(fmaxf(0.9f / cbrtf(error), 0.2f), 5.f);
  }
  ends[2 * row] = x, ends[2 * row + 1] = v, counts[row] = steps;
}
"""

_THREADS = 64
"""Small blocks, so that 10,000 rows reach every multiprocessor."""


def scalars(workload):
    """The kernel's arguments after its arrays."""
    values = (workload.constants[name].flat[0] for name in ("duration", "first_wish", "tolerance"))
    return np.int32(len(workload.feeds["starts"])), *values


def compile_peer(workload):
    """A runner on the current GPU, which compiles on its first call."""
    import cupy

    kernel, numbers = cupy.RawKernel(SOURCE, "solve"), scalars(workload)
    starts, mus = (cupy.asarray(workload.feeds[name]) for name in ("starts", "mus"))

    def run():
        ends, counts = cupy.empty_like(starts), cupy.empty_like(mus)
        kernel((-(-len(starts) // _THREADS),), (_THREADS,), (starts, mus, ends, counts, *numbers))
        mean = counts.mean()
        cupy.cuda.get_current_stream().synchronize()
        return ends, mean

    return run
