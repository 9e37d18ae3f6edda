"""`CupyRuntime` over a stand-in for CuPy, whose every function binds its arguments to the real one's signature."""

import ctypes
import functools
import inspect
import re
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from cudaep._devices import Matrix, OutOfMemoryError, Total, open_device, stopwatch
from cudaep._devices.cuda import driver, nvrtc
from cudaep._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64
from cudaep._errors import DeviceError
from tests.devices.real_cupy import cupy, signature, unbacked
from tests.devices.support import load_program, program

cupy_runtime = pytest.importorskip("cudaep._devices.cuda.cupy_runtime")
cupy_pool = pytest.importorskip("cudaep._devices.cuda.cupy_pool")


class Cublas:
    """The part of CuPy's cuBLAS module that we use. A test holds it against the real one, where that loads."""

    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_POINTER_MODE_HOST, CUBLAS_DEFAULT_MATH = 0, 1, 0, 0
    CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 68, -1

    def __init__(self):
        self.modes = {"pointer": 1, "math": 3}  # As a caller may leave them: factors on the device, and TF32.
        self.products = []

    def getPointerMode(self, handle):
        return self.modes["pointer"]

    def setPointerMode(self, handle, mode):
        self.modes["pointer"] = mode

    def getMathMode(self, handle):
        return self.modes["math"]

    def setMathMode(self, handle, mode):
        self.modes["math"] = mode

    def _gemm(element):
        def gemm(
            self, handle, transa, transb, m, n, k, alpha, A, lda, strideA, B, ldb, strideB, beta, C, ldc, strideC,
            batchCount,
        ):  # fmt: skip
            factors = (element.from_address(alpha).value, element.from_address(beta).value)
            operands = (A, lda, strideA), (B, ldb, strideB), (C, ldc, strideC)
            self.products.append((handle, transa, transb, m, n, k, batchCount, factors, *operands, dict(self.modes)))

        return gemm

    sgemmStridedBatched, dgemmStridedBatched = _gemm(ctypes.c_float), _gemm(ctypes.c_double)

    def gemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype,
        ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        operands = A, lda, strideA, B, ldb, strideB, beta, C, ldc, strideC
        self.sgemmStridedBatched(handle, transa, transb, m, n, k, alpha, *operands, batchCount)
        self.products[-1] += ((Atype, Btype, Ctype, computeType, algo),)


def test_the_stand_in_for_cublas_is_like_the_real_module():
    try:
        real = cupy.cuda.cublas
    except ImportError:
        pytest.skip("needs cuBLAS")
    for name in (name for name in vars(Cublas) if not name.startswith("_")):
        ours, theirs = getattr(Cublas(), name), getattr(real, name)
        if callable(ours):
            assert list(signature(ours).parameters) == list(signature(theirs).parameters)
        else:
            assert ours == theirs


class StandIn:
    """An object of a CuPy class. It has only the real attributes, and logs the calls that fit the real methods."""

    def __init__(self, calls, real, label, **results):
        self.__dict__.update(_calls=calls, _real=real, _label=label, _results=results)

    def __getattr__(self, name):
        if f".{name} (" in (self._real.__doc__ or ""):  # An instance's attribute, which only the docstring declares.
            return self._results[name]
        member, result = getattr(self._real, name), self._results.get(name)
        if not callable(member):
            return result

        def call(*arguments, **keywords):
            signature(member).bind(*[self] * inspect.isclass(self._real), *arguments, **keywords)
            self._calls.append((self._label, name, *arguments, *keywords.values()))
            return result(*arguments, **keywords) if callable(result) else None

        return call

    def __enter__(self):
        self._calls.append((self._label, "enter"))

    def __exit__(self, *_):
        self._calls.append((self._label, "exit"))

    def __repr__(self):
        return self._label


@pytest.fixture
def gpu(monkeypatch):
    """A CUDA device on the second of two GPUs, and the calls that it makes."""
    calls, real = [], cupy.cuda
    new = functools.partial(StandIn, calls)
    event = new(real.Event, "event", ptr=77, done=True)
    given = new(real.Stream, "given", record=lambda event: event)
    callers, ours = (
        new(real.Stream, label, record=lambda event: event, done=False, ptr=33) for label in ("caller's", "ours")
    )
    pointer = new(real.MemoryPointer, "pointer", ptr=4096)

    def function(grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=False):
        """As `Function.__call__` in CuPy's function.pyx, whose signature the binary does not keep."""
        calls.append(("kernel", grid, block, args, shared_mem, stream, enable_cooperative_groups))

    function.ptr = 55

    def constructor(name, instance):
        def construct(*arguments, **keywords):
            signature(getattr(real, name).__init__).bind(None, *arguments, **keywords)
            return instance

        return construct

    def from_external(stream):
        calls.append(("from_external", real.Stream.from_external(stream).ptr))
        return given

    runtime = new(
        real.runtime,
        "runtime",
        pointerGetAttributes=lambda pointer: SimpleNamespace(device=pointer % 2),
        getDeviceProperties=lambda index: {"name": b"Some GPU"},
        driverGetVersion=lambda: 13000,
    )
    attributes = {"MultiProcessorCount": 10, "CooperativeLaunch": 1}
    assert all(hasattr(real.runtime, f"cudaDevAttr{name}") for name in attributes)
    facts = {"id": 1, "compute_capability": "80", "attributes": attributes, "cublas_handle": 99}
    functions = new(real, "cuda", get_current_stream=lambda: callers)
    cuda = SimpleNamespace(
        Device=constructor("Device", new(real.Device, "gpu", mem_info=(0, 1 << 33), **facts)),
        Stream=constructor("Stream", ours),
        Event=constructor("Event", event),
        Module=lambda: new(real.Module, "module", get_function=lambda name: function),
        get_current_stream=functions.get_current_stream,
        PinnedMemoryPool=lambda: new(real.PinnedMemoryPool, "pinned", malloc=lambda size: bytearray(512)),
        MemoryPool=real.MemoryPool,
        get_allocator=lambda: None,
        runtime=runtime,
        driver=new(real.driver, "driver", occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 4),
        get_elapsed_time=new(real, "cuda", get_elapsed_time=lambda start, end: 250.0).get_elapsed_time,
        cublas=Cublas(),
        nvtx=new(real.nvtx, "nvtx"),
        UnownedMemory=real.UnownedMemory,
        MemoryPointer=real.MemoryPointer,
    )
    cuda.Stream.from_external = from_external
    arrays = new(
        cupy,
        "cupy",
        empty=lambda shape, dtype: new(cupy.ndarray, "array", data=pointer, **facts_of(np.empty(shape, dtype))),
        from_dlpack=lambda value: value.export(),
        asarray=lambda value: value,
    )
    replaced = {"cuda": cuda} | {name: getattr(arrays, name) for name in ("empty", "from_dlpack", "asarray")}
    pool = new(real.MemoryPool, "pool")
    for module in (cupy_runtime, cupy_pool):
        patched = SimpleNamespace(**vars(cupy) | replaced | {"get_default_memory_pool": lambda: pool})
        monkeypatch.setattr(module, "cupy", patched)
    monkeypatch.setattr(driver, "count_gpus", lambda: 2)
    monkeypatch.setattr(driver, "gpu_of_stream", lambda handle: handle % 2)
    device = open_device("cuda:1")
    calls.clear()
    return SimpleNamespace(device=device, calls=calls, event=event, stream=ours, cuda=cuda)


def facts_of(host):
    return {name: getattr(host, name) for name in ("shape", "dtype", "size", "nbytes", "flags")}


@pytest.mark.parametrize("failure", [None, KeyError])
def test_our_stream_runs_between_the_callers_earlier_and_later_work(gpu, failure):
    try:
        with gpu.device.activate():
            if failure:
                raise failure
    except KeyError:
        pass
    assert [" ".join(call[:2]) for call in gpu.calls] == [
        "gpu enter",
        "cuda get_current_stream",
        "caller's record",
        "ours wait_event",
        "ours enter",
        "ours exit",
        "ours record",
        "caller's wait_event",
        "gpu exit",
    ]


def test_another_librarys_pointer_becomes_an_array_and_its_event_is_waited_for(gpu):
    runtime = gpu.device.runtime
    array = runtime.view(8192, (2, 3), BFLOAT16)
    assert (type(array), array.shape, array.dtype, array.data.device_id) == (cupy.ndarray, (2, 3), BFLOAT16, 1)
    assert (runtime.export(array), array.data.mem.size, array.flags.c_contiguous) == (8192, 12, True)
    assert runtime.stream_handle == 33
    event = runtime.record()
    runtime.wait_event(event)
    event.synchronize()
    assert gpu.calls[-3:] == [("ours", "wait_event", gpu.event), ("gpu", "exit"), ("event", "synchronize")]


def test_transfers_and_launches_go_to_our_stream(gpu):
    device = gpu.device
    array, frame = device.upload(np.arange(3)), device.pinned((3,), INT64)
    device.download(array, frame)
    load_program(device, program("out[t] = t;"))(frame)
    assert device.address(array) == 4096
    assert device.runtime.record().done
    device.synchronize()
    by_name = {call[1]: call[2:] for call in gpu.calls if call[0] != "kernel"}
    assert by_name["copy_from_host_async"][1:] == (24, gpu.stream)
    assert by_name["copy_to_host_async"] == (frame.ctypes.data, 24, gpu.stream)
    assert by_name["load"] == (nvrtc.compile_image(program("out[t] = t;"), nvrtc.architecture_for(80)),)
    ((_, grid, block, (argument,), *rest),) = [call for call in gpu.calls if call[0] == "kernel"]
    assert (grid, block, rest) == ((1,), (256,), [0, gpu.stream, False])
    assert (type(argument), argument) == (np.uintp, frame.ctypes.data)
    assert gpu.calls[-1] == ("ours", "synchronize")


def test_a_cooperative_launch_is_sized_by_occupancy(gpu):
    (kernel,) = gpu.device.load_kernels(program("out[t] = t;"), ["cudaep_program"])
    gpu.calls.clear()
    assert kernel.resident_blocks == 40
    # The driver needs a context, which a new thread has only after `use`.
    assert gpu.calls[1:3] == [("gpu", "use"), ("driver", "occupancyMaxActiveBlocksPerMultiprocessor", 55, 256, 0)]
    kernel(40, (), cooperative=True)
    with pytest.raises(DeviceError, match="41 blocks"):
        kernel(41, (), cooperative=True)
    assert gpu.calls[-1] == ("kernel", (40,), (256,), (), 0, gpu.stream, True)


def test_the_properties(gpu):
    properties = gpu.device.properties
    assert (properties.model, properties.multiprocessors, properties.supports_cooperative) == ("Some GPU", 10, True)
    assert re.match(rf"Some GPU.*{nvrtc.architecture_for(80)}, NVRTC \d+\.\d+, driver 13000", properties.identity)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_product_goes_to_cublas_at_full_precision(gpu, dtype):
    a, b = Matrix(1000, dtype, 7, 2, 3, 30, 1, 5), Matrix(2000, dtype, 7, 3, 4, 0, 6, 1)
    gpu.device.matmul(a, b, Matrix(3000, dtype, 7, 2, 4, 16, 8, 1))
    operands = (2000, 6, 0), (1000, 5, 30), (3000, 8, 16)
    assert gpu.cuda.cublas.products == [(99, 0, 1, 4, 2, 3, 7, (1, 0), *operands, {"pointer": 0, "math": 0})]
    assert gpu.cuda.cublas.modes == {"pointer": 1, "math": 3}


@pytest.mark.parametrize(("half", "result"), [(FLOAT16, FLOAT16), (BFLOAT16, BFLOAT16), (FLOAT16, FLOAT32)], ids=str)
def test_halves_go_to_cublas_with_every_sum_in_float32(gpu, half, result):
    a, b = Matrix(1000, half, 7, 2, 3, 30, 1, 5), Matrix(2000, half, 7, 3, 4, 0, 6, 1)
    gpu.device.matmul(a, b, Matrix(3000, result, 7, 2, 4, 16, 8, 1))
    real = cupy.cuda.runtime
    codes = {FLOAT16: real.CUDA_R_16F, BFLOAT16: real.CUDA_R_16BF, FLOAT32: real.CUDA_R_32F}
    operands, types = ((2000, 6, 0), (1000, 5, 30), (3000, 8, 16)), (codes[half], codes[half], codes[result], 68, -1)
    assert gpu.cuda.cublas.products == [(99, 0, 1, 4, 2, 3, 7, (1, 0), *operands, {"pointer": 0, "math": 16}, types)]
    assert gpu.cuda.cublas.modes == {"pointer": 1, "math": 3}


def test_a_gpu_without_cublas(gpu, monkeypatch):
    def fail(handle):
        raise ImportError("no cublas64_13.dll")

    monkeypatch.setattr(gpu.cuda.cublas, "getPointerMode", fail)
    assert not gpu.device.has_blas
    with pytest.raises(DeviceError, match="cuBLAS cannot be used: no cublas64"):
        gpu.device.matmul(*[Matrix(1000, FLOAT32, 1, 1, 1, 1, 1, 1)] * 3)


def test_a_call_is_timed_between_events_on_our_stream(gpu):
    assert gpu.device.timed(lambda: gpu.calls.append(("the", "call"))) == 0.25
    steps = [" ".join(call[:2]) for call in gpu.calls if call[0] != "gpu"]
    assert steps == ["ours record", "the call", "ours record", "event synchronize", "cuda get_elapsed_time"]


def test_a_stopwatch_marks_ranges_and_reads_its_events_late(gpu):
    watch, total = stopwatch(gpu.device), Total("name")
    watch.stop(total, watch.start(total))
    marks = [("nvtx", "RangePush", "name"), ("nvtx", "RangePop")]
    assert [call for call in gpu.calls if call[0] != "ours"] == marks
    assert [call[1] for call in gpu.calls if call[0] == "ours"] == ["record", "record"]
    for _ in range(299):
        watch.stop(total, watch.start(total))
    assert total.seconds == (300 - 256) * 0.25
    watch.settle()
    assert (total.calls, total.seconds) == (300, 75)


@pytest.mark.parametrize(("stream", "handle"), [(1001, 1001), (cupy.cuda.Stream.null, 1)])
def test_work_goes_to_a_given_stream(gpu, stream, handle):
    device = open_device("cuda:1", stream)
    assert ("from_external", handle) in gpu.calls
    with device.activate():
        load_program(device, program("out[t] = t;"))(device.pinned((1,), INT64))
    assert ("given", "enter") in gpu.calls
    assert [repr(call[5]) for call in gpu.calls if call[0] == "kernel"] == ["given"]


def test_another_gpus_stream_is_refused(gpu):
    with pytest.raises(DeviceError, match="the stream is on cuda:0, not on cuda:1"):
        open_device("cuda:1", 1000)


class Tensor:
    """A DLPack producer. `lent` says whether anything still holds its memory."""

    def __init__(self, kind=2, number=1):
        self.__dlpack_device__ = lambda: (kind, number)

    def export(self):
        array = unbacked(np.zeros((2, 3), BFLOAT16).T)
        self.lent = weakref.ref(array)
        return array


def interface_array(pointer):
    return SimpleNamespace(__cuda_array_interface__={"data": (pointer, False), "stream": 5})


def test_foreign_arrays_are_adopted_without_blocking(gpu):
    array = gpu.device.adopt(Tensor())
    assert (array.data.ptr, array.dtype, array.shape, array.strides) == (4096, BFLOAT16, (3, 2), (2, 6))
    assert gpu.device.adopt(Tensor(1, 0)) is None
    described = gpu.device.adopt(interface_array(1001))
    assert described.__cuda_array_interface__ == {"data": (1001, False), "stream": None}
    assert gpu.calls[-3:-1] == [("runtime", "eventRecord", 77, 5), ("ours", "wait_event", gpu.event)]


@pytest.mark.parametrize(
    ("feed", "handle", "waiting"), [(Tensor(), 9, 9), (Tensor(), 0, 1), (interface_array(1001), 9, 5)]
)
def test_a_feeds_own_stream_waits_for_the_run(gpu, monkeypatch, feed, handle, waiting):
    streams = SimpleNamespace(current_stream=lambda index: SimpleNamespace(cuda_stream=handle))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=streams))
    with gpu.device.activate():
        gpu.device.adopt(feed)
    assert gpu.calls[-4][:2] == ("ours", "record")
    assert gpu.calls[-2] == ("runtime", "streamWaitEvent", waiting, 77)


@pytest.mark.parametrize("end", ["synchronize", "next run", "idle"])
def test_borrowed_memory_is_kept_while_queued_work_may_read_it(gpu, end):
    feed = Tensor()
    gpu.event._results["done"] = False
    with gpu.device.activate():
        view = gpu.device.adopt(feed)[1:]
    assert feed.lent() is not None
    gpu.stream._results["done"] = end == "idle"
    del view
    if end != "idle":
        with gpu.device.activate():
            assert feed.lent() is not None
    if end == "synchronize":
        gpu.device.synchronize()
    gpu.event._results["done"] = True
    if end == "next run":
        with gpu.device.activate():
            pass
    assert feed.lent() is None


@pytest.mark.parametrize("array", [Tensor(2, 0), interface_array(1000)])
def test_another_gpus_array_is_refused(gpu, array):
    with pytest.raises(DeviceError, match="on cuda:0, but the session is on cuda:1"):
        gpu.device.adopt(array)


@pytest.mark.parametrize(
    "failure",
    [
        lambda: cupy.cuda.runtime.CUDARuntimeError(700),
        lambda: ImportError("libcublas.so.13: cannot open shared object file"),
    ],
)
def test_cupys_failures_become_device_errors(gpu, failure):
    with pytest.raises(DeviceError, match="cuda:1: "), gpu.device.activate():
        raise failure()


@pytest.mark.parametrize(
    "failure",
    [
        lambda: cupy.cuda.memory.OutOfMemoryError(1, 2),
        lambda: cupy.cuda.runtime.CUDARuntimeError(2),
    ],
)
def test_cupys_failed_allocations_are_told_from_other_failures(gpu, failure):
    with (
        pytest.raises(OutOfMemoryError, match=r"cuda:1: out of memory: (Out of memory|cudaErrorMemoryAllocation)"),
        gpu.device.activate(),
    ):
        raise failure()


def test_a_size_that_cupy_would_overflow_on(gpu):
    with pytest.raises(OutOfMemoryError, match="cannot allocate"):
        gpu.device.empty((2**32, 2**32), FLOAT32)


def test_the_current_gpu_is_named_by_its_number(gpu):
    assert [open_device(name).name for name in ("cuda", "auto", "cuda:1")] == ["cuda:1"] * 3


def test_a_gpu_that_is_not_there(gpu):
    with pytest.raises(DeviceError, match="the last GPU that the driver sees is cuda:1"):
        open_device("cuda:2")


def test_a_gpu_without_cupy(monkeypatch):
    monkeypatch.setattr(driver, "count_gpus", lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, cupy_runtime.__name__)
    with pytest.raises(DeviceError, match=r"CuPy cannot be imported.*the cuda13 or cuda12 extra"):
        open_device("cuda")
    with pytest.warns(RuntimeWarning, match="although there is a GPU"):
        assert open_device("auto").name == "cpu"


def test_callers_on_their_own_stream_see_right_values(cuda_like):
    if cuda_like.name == "sim":
        pytest.skip("needs a GPU")
    device = open_device(cuda_like.name)
    with cupy.cuda.Stream(non_blocking=True):
        feed = cupy.arange(1 << 20, dtype=INT64).cumsum()
        with device.activate():
            output = device.empty(feed.shape, INT64)
            device.helper.copy([device.adopt(feed)], [output])
        assert output[-1].get() == (1 << 20) * ((1 << 20) - 1) // 2
