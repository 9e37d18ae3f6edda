"""Launches with other blocks than the default: their size, and their dynamic shared memory."""

import numpy as np
import pytest

from cudaep._devices import BlockShape
from cudaep._dtypes import INT64
from cudaep._errors import DeviceError

_SOURCE = """
extern __shared__ __align__(16) long long dynamic[];
extern "C" __global__ void reverse(long long *out, long long last, long long threads) {
  __shared__ long long own[1];
  if (threadIdx.x == 0) own[0] = 10000 * blockIdx.x;
  dynamic[last - threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[blockIdx.x * threads + threadIdx.x] = own[0] + dynamic[last - (threads - 1 - threadIdx.x)];
}"""


def _reversed(device, shape, words, cooperative=False):
    (kernel,) = device.load_kernels(_SOURCE, ["reverse"], {"reverse": shape})
    out = device.pinned((2, shape.threads), INT64)
    kernel(2, (np.uintp(out.ctypes.data), np.int64(words - 1), np.int64(shape.threads)), cooperative)
    device.synchronize()
    return out


@pytest.mark.parametrize("cooperative", [False, True])
@pytest.mark.parametrize("threads", [32, 1024])
def test_a_block_has_its_threads_and_nearly_all_the_shared_memory(cuda_like, threads, cooperative):
    nbytes = cuda_like.properties.shared_bytes - 1024
    out = _reversed(cuda_like, BlockShape(threads, nbytes), nbytes // 8, cooperative)
    np.testing.assert_array_equal(out, np.add.outer([0, 10000], np.arange(threads)[::-1]))


@pytest.mark.parametrize(
    ("shape", "words", "complaint"),
    [
        (BlockShape(32, 1024), 129, "beyond the launch's dynamic shared memory"),
        (BlockShape(32, 227 * 1024), 32, "232456 bytes of shared memory"),
        (BlockShape(2048, 1 << 14), 2048, "2048 threads"),
    ],
)
def test_the_simulator_refuses_what_a_gpu_would(simulated, shape, words, complaint):
    with pytest.raises(DeviceError, match=complaint):
        _reversed(simulated, shape, words)
