"""Cooperative launches, the limits on a kernel, and the bugs in either that the simulator must catch."""

import numpy as np
import pytest

from cudaep._devices import asnumpy
from cudaep._devices.sim import limits
from cudaep._dtypes import INT32, INT64
from cudaep._errors import DeviceError
from tests.devices.ptxas import ON_STAND_IN, assert_fits
from tests.devices.support import open_sim

ORDERS = ("ascending", "descending")

GRID_BARRIER = """
template <typename T> struct alignas(16) Four { T at[4]; };

__device__ void grid_barrier(unsigned long long *counter) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    const unsigned long long goal = (atomicAdd(counter, 1ull) / gridDim.x + 1) * gridDim.x;
    while (*(volatile unsigned long long *)counter < goal) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
}"""


def kernel_of(body, name="grid"):
    """In `body`, `t` is the thread and `b` the block."""
    return f"""
extern "C" __global__ void __launch_bounds__(256) {name}(int *out, unsigned long long *counter) {{
  const int t = threadIdx.x, b = blockIdx.x;
  {body}
}}"""


def load(device, body, preamble=""):
    return device.load_kernels(GRID_BARRIER + preamble + kernel_of(body), ["grid"])[0]


def launch(device, kernel, blocks=3, cooperative=True):
    with device.activate():
        arrays = device.upload(np.zeros(max(blocks, 64), INT32)), device.upload(np.zeros(1, INT64))
        kernel(blocks, tuple(np.uintp(device.address(array)) for array in arrays), cooperative)
        return asnumpy(arrays[0])[:blocks].tolist()


def on_sim(body, order="ascending", **how):
    device = open_sim(order)
    return launch(device, load(device, body), **how)


ROTATION = """
  for (int trip = 0; trip < 1000; trip++) {
    const int next = out[(b + 1) % gridDim.x];
    grid_barrier(counter);
    if (t == 77) out[b] = trip ? next + 1 : b;
    grid_barrier(counter);
  }"""


def test_a_full_grid_passes_values_round(cuda_like):
    kernel = load(cuda_like, ROTATION)
    blocks = kernel.resident_blocks
    assert blocks % cuda_like.properties.multiprocessors == 0
    assert launch(cuda_like, kernel, blocks) == [(b + 999) % blocks + 999 for b in range(blocks)]
    assert cuda_like.counters.launches == 1


OWN_MEMORY = (
    """
  alignas(16) __shared__ int inner[4096];
  fill(outer, 8192, b), fill(inner, 4096, 100 * b);
  grid_barrier(counter);
  if (t == 0) out[b] = ((Four<int> *)outer)[2047].at[3] + inner[5];""",
    """
__shared__ alignas(16) int outer[8192];
__device__ __noinline__ void fill(int *to, int count, int value) {
  for (int i = threadIdx.x; i < count; i += 256) to[i] = value;
}""",
)


def test_each_block_has_its_own_48_kib(cuda_like):
    assert launch(cuda_like, load(cuda_like, *OWN_MEMORY)) == [0, 101, 202]


def test_the_real_compiler_takes_the_same_source():
    body, preamble = OWN_MEMORY
    reports = assert_fits(GRID_BARRIER + preamble + kernel_of(body), ["sm_90"])
    assert reports["sm_90"]["grid"].shared_bytes == limits.STATIC_SHARED_BYTES


def test_each_blocks_shared_memory_starts_poisoned():
    assert on_sim("__shared__ int s; if (t == 0) out[b] = s, s = 1; grid_barrier(counter);") == [-1] * 3


@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_a_missing_grid_barrier_shows_between_any_two_blocks(earlier):
    def seen(barrier, order):
        """For each block, which blocks' writes it saw, as bits."""
        body = f"""
          for (int i = 0; i < {earlier}; i++) grid_barrier(counter);
          if (t == 0) out[8 + b] = 1 << b;
          {barrier}
          if (t == 0) out[b] = out[8] | out[9] | out[10];"""
        return on_sim(body, order)

    assert [seen("grid_barrier(counter);", order) for order in ORDERS] == [[7, 7, 7]] * 2
    assert [seen("__syncthreads();", order) for order in ORDERS] == [[1, 3, 7], [7, 6, 4]]


STUCK = {
    "a block skips a barrier": ("if (b != 1) grid_barrier(counter);", True, "skip a grid barrier"),
    "all spin": ("if (t == 0) while (!atomicAdd(counter, 0ull)) __nanosleep(20);", True, "every block"),
    "no sleep": ("while (!*(volatile int *)out) {}", True, "only at __nanosleep"),
    "not cooperative": ("grid_barrier(counter);", False, "only in a cooperative launch"),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bug", STUCK)
def test_spinning_for_ever_is_an_error(bug, order):
    body, cooperative, message = STUCK[bug]
    with pytest.raises(DeviceError, match=f"deadlock.*{message}"):
        on_sim(body, order, cooperative=cooperative)
    assert on_sim("grid_barrier(counter); out[b] = b;", order) == [0, 1, 2]


def test_long_waits_are_no_deadlock_while_one_block_works():
    body = """
      if (b == 0 && t == 0) for (int i = 0; i < 100000; i++) out[0] += 1, __nanosleep(20);
      grid_barrier(counter);
      if (t == 0 && b) out[b] = out[0];"""
    assert on_sim(body) == [100000] * 3


def test_an_oversized_grid_is_refused_only_if_cooperative(cuda_like):
    kernel = load(cuda_like, "out[b] = b;")
    blocks = kernel.resident_blocks + 1
    with pytest.raises(DeviceError, match=f"has {blocks} blocks, but only {blocks - 1} can be resident"):
        launch(cuda_like, kernel, blocks)
    assert cuda_like.counters.launches == 0
    assert launch(cuda_like, kernel, blocks, cooperative=False) == list(range(blocks))


def using_shared(nbytes):
    return f"__shared__ char s[{nbytes}]; s[t] = b; __syncthreads(); out[b] = s[out[40]];"


def test_too_much_shared_memory(cuda_like):
    if cuda_like.name != "sim" and ON_STAND_IN:
        pytest.skip("it is ptxas that refuses the kernel")
    with pytest.raises(DeviceError, match="shared"):
        load(cuda_like, using_shared(48 * 1024 + 1))


def test_shared_memory_is_counted_for_each_kernel_of_a_module(cuda_like):
    source = kernel_of(using_shared(40000), "first") + kernel_of(using_shared(40000), "second")
    for kernel in cuda_like.load_kernels(source, ["first", "second"]):
        assert launch(cuda_like, kernel) == [0, 1, 2]


def test_too_many_bytes_of_parameters(simulated):
    source = 'struct Big {{ long long at[{}]; }};\nextern "C" __global__ void big(char first, Big rest) {{}}'
    simulated.load_kernels(source.format(511), ["big"])
    with pytest.raises(DeviceError, match="4104 bytes of parameters, and CUDA allows 4096"):
        simulated.load_kernels(source.format(512), ["big"])


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "blocks"), [(8, 0, 2), (128, 32768, 2), (129, 0, 1), (255, 0, 1), (32, 32769, 1)]
)
def test_occupancy(registers, shared_bytes, blocks):
    assert limits.blocks_per_multiprocessor(registers, shared_bytes) == blocks


def test_ptxas_counts_the_registers_on_request(monkeypatch):
    monkeypatch.delenv("CUDAEP_SIM_ARCH", raising=False)
    assert load(open_sim(multiprocessors=5), ROTATION).resident_blocks == 5
    monkeypatch.setenv("CUDAEP_SIM_ARCH", "sm_90")
    device = open_sim(multiprocessors=5)
    assert load(device, using_shared(40000)).resident_blocks == 5
    kernel = load(device, ROTATION)
    assert kernel.resident_blocks == 10
    assert launch(device, kernel, 10) == [(b + 999) % 10 + 999 for b in range(10)]
    monkeypatch.setenv("CUDAEP_SIM_ARCH", "hopper")
    with pytest.raises(DeviceError, match="hopper"):
        open_sim()


@pytest.mark.parametrize(
    ("body", "access"),
    [
        ("const Four<int> v = *(const Four<int> *)(out + 2); out[b] = v.at[0];", "(read|access)"),
        ("*(Four<float> *)(out + 2) = Four<float>{};", "write"),
        ("*(Four<double> *)(out + 2) = Four<double>{};", "write"),
    ],
)
def test_a_misaligned_struct(body, access):
    with pytest.raises(DeviceError, match=f"misaligned {access} of 16 bytes"):
        on_sim(body)
    assert on_sim(body.replace("out + 2", "out + 4")) == [0, 0, 0]


def test_code_for_a_real_architecture_is_left_out():
    assert (
        on_sim('\n#ifdef __CUDA_ARCH__\nasm volatile("fence.acq_rel.gpu;");\n#else\nout[b] = 1;\n#endif\n') == [1] * 3
    )


def test_the_identity_tells_simulators_apart(monkeypatch):
    monkeypatch.delenv("CUDAEP_SIM_ARCH", raising=False)
    plain = open_sim().properties
    assert (plain.multiprocessors, plain.supports_cooperative) == (3, True)
    assert plain == open_sim().properties
    others = [open_sim("descending").properties, open_sim(multiprocessors=2).properties]
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    assert len({properties.identity for properties in (plain, *others, open_sim().properties)}) == 4
