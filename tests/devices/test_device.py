"""The contract of `Device`, on every device."""

import ctypes
import threading

import numpy as np
import pytest

from cudaep._devices import Counters, asnumpy, open_device, sim
from cudaep._devices.cuda import driver
from cudaep._dtypes import BFLOAT16, FLOAT32, INT32, INT64, SUPPORTED, UINT8
from cudaep._errors import DeviceError
from tests.devices.ptxas import assert_fits
from tests.devices.support import load_program, noise, output_of, program, python, run


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_round_trip_of_every_type(active, shape):
    hosts = [noise(shape, dtype) for dtype in SUPPORTED]
    copies = [active.pinned(shape, host.dtype) for host in hosts]
    assert not any(any(copy.tobytes()) for copy in copies)
    for host, copy in zip(hosts, copies, strict=True):
        active.download(active.upload(host), copy)
    active.synchronize()
    assert [copy.tobytes() for copy in copies] == [host.tobytes() for host in hosts]
    crossed = 0 if active.name == "cpu" else sum(host.nbytes for host in hosts)
    assert active.counters == Counters(0, 0, int(active.name != "cpu"), crossed, crossed)


def test_strided_arrays_travel_in_logical_order(active):
    host = np.arange(12, dtype=INT32).reshape(3, 4).T
    array = active.upload(host)
    assert array.flags.c_contiguous
    copy = active.pinned((4, 2), INT32)
    active.download(array[:, ::2], copy)
    active.synchronize()
    np.testing.assert_array_equal(copy, host[:, ::2])


def test_download_checks_the_size(active):
    with pytest.raises(DeviceError, match="has 12 bytes"):
        active.download(active.empty((3,), INT32), active.pinned((3,), INT64))


def test_address_of_a_view(active):
    array = active.empty((4, 4), BFLOAT16)
    assert active.address(array[1:, ::2]) == active.address(array) + 8


def test_adopt_takes_its_own_arrays_only(active):
    array = active.empty((3,), FLOAT32)
    assert active.adopt(array) is array
    assert active.adopt([1.0]) is None
    assert active.adopt(sim.asarray([1.0]) if active.name == "cpu" else np.ones(3)) is None


def test_an_impossible_allocation_is_a_device_error(active):
    with pytest.raises(DeviceError), active.activate():
        active.empty((2**60,), UINT8)


def test_check_range_keeps_the_first_failure(active):
    values = np.zeros(1000, INT64)
    values[[3, 4]] = -5, 2**40
    status = active.pinned((2,), INT64)
    active.check_range(active.upload(values), -5, 2**40, 1, status)
    values = values.copy()
    values[[300, 513, 999]] = -6, 2**41, -7
    active.check_range(active.upload(values), -5, 2**40, 2, status)
    active.check_range(active.upload(values), 0, 0, 3, status)
    active.synchronize()
    assert status.tolist() == [2, -6]
    assert active.counters.launches == 3


def test_a_program_reads_and_writes_its_frame(active):
    body = "((int *)frame[0])[2] = frame[1]; frame[1] += *(long long *)frame[2];"
    source = f"void cudaep_program(long long *frame) {{ {body} }}"
    if active.is_gpu:
        source = program(f"if (t == 0) {{ {body} }}")
    array, other = active.upload(np.zeros(3, INT32)), active.pinned((), INT64)
    other[...] = 100
    assert run(active, source, active.address(array), 7, other.ctypes.data)[1] == 107
    assert asnumpy(array).tolist() == [0, 0, 7]
    assert active.counters.launches == 1


def test_a_broken_program_quotes_the_compiler(active):
    source = "void cudaep_program(long long *frame) { *frame = no_such_name; }"
    with pytest.raises(DeviceError, match="no_such_name"):
        load_program(active, source if not active.is_gpu else program("out[0] = no_such_name;"))


VOCABULARY = program(
    """
    __shared__ float total;
    __shared__ double wide_total;
    __shared__ int count;
    __shared__ unsigned unsigned_count;
    __shared__ unsigned long long long_count;
    double *results = (double *)frame[0];
    int trip = 0;
    if (t == 0) total = wide_total = count = unsigned_count = long_count = 0;
  again:
    __syncthreads();
    atomicAdd(&total, 0.5f);
    atomicAdd(&wide_total, 0.25);
    atomicAdd(&count, -1);
    atomicAdd(&unsigned_count, 2u);
    atomicAdd(&long_count, 1ull << 33);
    if (++trip < 3) goto again;
    __syncthreads();
    const float x = t / 64.0f;
    const double row[] = {
        total, wide_total, (double)count, (double)unsigned_count, (double)long_count,
        warp_sum((float)t), warp_sum(t * 0.5), (double)warp_sum(-t), (double)warp_sum((unsigned)t),
        (double)warp_sum(-((long long)t << 33)), (double)warp_sum((unsigned long long)t << 33),
        __int_as_float(__float_as_int(x) ^ (1 << 31)), __uint_as_float(__float_as_uint(x)),
        __longlong_as_double(__double_as_longlong(x)),
        expf(x), rintf(x), fmodf(x, 0.75f), powf(x, 1.5f), tanh((double)x), erff(0.5f) + twice(x)};
    for (int i = 0; i < 20; ++i) results[i * 256 + t] = row[i];""",
    preamble="""
    template <typename T> static __device__ __forceinline__ T warp_sum(T value) {
      for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(0xffffffffu, value, distance);
      return value;
    }
    static __device__ __noinline__ float twice(float x) { return 2 * x; }""",
)


def test_the_vocabulary_of_generated_programs(cuda_like):
    results = cuda_like.empty((20, 256), np.dtype("f8"))
    run(cuda_like, VOCABULARY, cuda_like.address(results))
    x, sums = np.arange(256) / 64, np.arange(256).reshape(8, 32).sum(1).repeat(32)
    expected = [384, 192, -768, 1536, 768 * 2**33, sums, sums / 2, -sums, sums, -sums * 2**33, sums * 2**33, -x, x, x]
    expected += [np.exp(x), np.rint(x), x % 0.75, x**1.5, np.tanh(x), 0.5204998778 + 2 * x]
    np.testing.assert_allclose(asnumpy(results), np.broadcast_arrays(*expected), rtol=1e-6)


def test_that_vocabulary_is_real_cuda():
    assert_fits(VOCABULARY)


def test_larger_cpu_arrays_are_aligned():
    cpu = open_device("cpu")
    arrays = [cpu.empty((1024 + extra,), FLOAT32) for extra in range(20)]
    assert {cpu.address(array) % 64 for array in arrays} == {0}
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)


def test_cpu_upload_aligns_elements():
    unaligned = np.frombuffer(bytes(range(17)), FLOAT32, offset=1)
    uploaded = open_device("cpu").upload(unaligned)
    assert uploaded.flags.aligned
    assert uploaded.tobytes() == unaligned.tobytes()


def test_a_cpu_program_releases_the_gil():
    """It spins until another Python thread answers it, and gives up after some seconds."""
    cpu = open_device("cpu")
    launch = cpu.load_program("""
        #include <time.h>
        void cudaep_program(volatile long long *frame) {
          frame[0] = 1;
          for (time_t end = time(0) + 20; !frame[1] && time(0) < end;) {}
          frame[2] = frame[1];
        }""")
    frame = cpu.pinned((3,), INT64)
    thread = threading.Thread(target=launch, args=(frame,))
    thread.start()
    while not frame[0]:
        pass
    frame[1] = 1
    thread.join()
    assert frame[2] == 1


class Exported:
    """An array that speaks only DLPack, optionally with another type code in its capsule."""

    def __init__(self, array, code=None):
        self.array, self.code = array, code

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        if self.code is not None:
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(tensor + 20).value = self.code
        return capsule


def test_cpu_adopts_dlpack_arrays_without_a_copy():
    cpu, host = open_device("cpu"), np.arange(6.0).astype(BFLOAT16)
    plain, halves = cpu.adopt(Exported(host.view(INT32))), cpu.adopt(Exported(host.view("u2"), code=4))
    assert cpu.address(plain) == cpu.address(halves) == cpu.address(host)
    assert halves.dtype == BFLOAT16
    with pytest.raises(DeviceError, match="DLPack code 10"):
        cpu.adopt(Exported(host.view("u1"), code=10))


def test_asnumpy():
    host = np.arange(3)
    assert asnumpy(host) is host
    nothing, (simulated, exported), scalar = asnumpy([None, (sim.asarray(host), Exported(host)), np.float32(2)])
    assert nothing is None
    assert simulated.tolist() == exported.tolist() == [0, 1, 2]
    assert (type(scalar), scalar.dtype) == (np.ndarray, FLOAT32)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CPU", "", None, 0])
def test_unknown_names(name):
    with pytest.raises(DeviceError, match="unknown device"):
        open_device(name)


def test_without_a_driver(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libcudaep-absent.so")
    assert open_device("auto").name == "cpu"
    with pytest.raises(DeviceError, match="'cuda:1' cannot be used: no NVIDIA driver"):
        open_device("cuda:1")


def test_auto_without_a_driver_imports_nothing_heavy():
    code = """if True:
        import sys, cudaep._devices as devices
        devices.cuda.driver.LIBRARY = "libcudaep-absent.so"
        print(devices.open_device("auto").name, sorted({"cupy", "cuda", "onnxruntime"} & set(sys.modules)))"""
    assert output_of(python(code)) == "cpu []"
