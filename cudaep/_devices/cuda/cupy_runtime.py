"""The runtime on a real GPU. Importing this module imports CuPy."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from cudaep._devices import cancellation, dlpack, forking
from cudaep._devices.base import STATIC_SHARED_BYTES, Array
from cudaep._devices.cuda import driver, nvrtc
from cudaep._devices.cuda.cupy_kernels import CupyKernels
from cudaep._devices.cuda.cupy_pool import CupyPool, GuardedMemory
from cudaep._devices.cuda.gemm import Gemm
from cudaep._devices.cuda.loans import Loan, Loans
from cudaep._devices.cuda.quarantine import Quarantine, Receipt
from cudaep._devices.cuda.runtime import BlockShape, Event, Function, Properties, Runtime
from cudaep._devices.cuda.streams import LEGACY, ForeignStream
from cudaep._devices.meter import OutOfMemoryError
from cudaep._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, UINT8, DType, HostArray, describe, widened
from cudaep._errors import DeviceError

_OUT_OF_MEMORY = (("CUDARuntimeError", 2), ("CUDADriverError", 2), ("CUBLASError", 3))
_AFTER_FORK = "; CUDA cannot be used in a child that was forked after its start, so start workers with 'spawn'"

_IMPOSSIBLE_BYTES = 1 << 62
"""A size that is refused here, as CuPy multiplies lengths unchecked and would allocate what an overflow leaves."""

_NOTABLE_BYTES = 1 << 20
"""The least in the quarantine for which a run pays for the means to take it back."""
_AS_IT_IS = contextlib.nullcontext()

_FACTORS = [np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)]
_ONE_AND_ZERO = {pair.dtype: (pair.ctypes.data, pair[1:].ctypes.data) for pair in _FACTORS}
"""The addresses of alpha and beta, which is how cuBLAS takes them."""

_CUDA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
"""CUDA_R_32F, CUDA_R_16F and CUDA_R_16BF."""

_FLOAT32_REDUCTIONS = 16
"""CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy lacks. Without it, partial sums may be halves."""


def _erf(x: Array) -> Array:
    from cupyx.scipy.special import erf  # Slow to import, and most models never need it.

    return erf(x)


@contextlib.contextmanager
def _failures_translated(name: str) -> Iterator[None]:
    """Raise the errors of CuPy and of CUDA's libraries as cudaep's own."""
    try:
        yield
    except Exception as error:
        # CuPy imports its libraries on first use, and turns the loader's failure into an ImportError.
        origin = error.__cause__ or error if isinstance(error, ImportError) else error
        missing_library = isinstance(error, ImportError) and "libcu" in str(error)
        # By package and name rather than by class: each library has its own, and naming cuBLAS's would load cuBLAS.
        kind, package = type(error).__name__, type(origin).__module__.partition(".")[0]
        if isinstance(error, MemoryError) or (kind, getattr(error, "status", None)) in _OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{name}: out of memory: {error}") from error
        if package in ("cupy", "cupy_backends", "cuda") or missing_library:
            advice = _AFTER_FORK if forking.is_child and "initializ" in str(error).lower() else ""
            raise DeviceError(f"{name}: {kind}: {error}{advice}") from error
        raise


class _WithoutStream:
    """A foreign array that names no stream, so that CuPy imports it without blocking the host."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self._owner = owner
        self.__cuda_array_interface__ = {**interface, "stream": None}


class CupyRuntime(Runtime):
    """One stream of one GPU, through CuPy."""

    array_type = cupy.ndarray

    def __init__(self, index: int | None, given_stream: ForeignStream | None) -> None:
        """Open a GPU and a stream. None stands for the caller's current GPU, and for a stream of our own."""
        self.library = cupy
        self.erf = _erf
        self.kernels = CupyKernels()
        with _failures_translated("cuda"):
            self._gpu = cupy.cuda.Device(index)
            self.gpu_index = self._gpu.id
            self._name = f"cuda:{self._gpu.id}"
            self._architecture = nvrtc.architecture_for(int(self._gpu.compute_capability))
        with self.selected():
            self._stream = stream = self._open_stream(given_stream)
            self._handover = cupy.cuda.Event(disable_timing=True)
            self._pool = CupyPool(self._gpu, None if given_stream else stream)
        self.quarantine = Quarantine(self._pool)
        # Unloading a module must wait until its launches have run, so all stay until `close`.
        self._modules: dict[str, Any] = {}
        gpu = self._gpu

        def is_idle() -> bool:
            with gpu:  # A default stream's handle means the current GPU's.
                return bool(stream.done)

        self._loans = Loans(is_idle, self.quarantine)
        self._lenders_streams: set[int] = set()

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        with _failures_translated(self._name), self._gpu:
            # Entering does nothing if the GPU is the default, and a new thread would have no context for the driver.
            self._gpu.use()
            yield

    def _open_stream(self, given: ForeignStream | None) -> Any:
        if given is None:
            return cupy.cuda.Stream(non_blocking=True)
        if given.handle != LEGACY and (index := driver.gpu_of_stream(given.handle)) != self._gpu.id:
            raise DeviceError(f"the stream is on cuda:{index}, not on {self._name}; ask for device='cuda:{index}'")
        return cupy.cuda.Stream.from_external(given)

    @property
    def stream_handle(self) -> int:
        return int(self._stream.ptr)

    def describe(self) -> Properties:
        with self.selected():
            model = cupy.cuda.runtime.getDeviceProperties(self._gpu.id)["name"].decode(errors="replace")
            attributes, version = self._gpu.attributes, cupy.cuda.runtime.driverGetVersion()
        multiprocessors = attributes["MultiProcessorCount"]
        identity = (
            f"{model}, {multiprocessors} multiprocessors, {self._architecture}, NVRTC {nvrtc.version()}, "
            f"driver {version} {driver.build()}"
        )
        shared_bytes = max(attributes.get("MaxSharedMemoryPerBlockOptin", 0), STATIC_SHARED_BYTES)
        is_cooperative = bool(attributes.get("CooperativeLaunch"))
        return Properties(model, identity.rstrip(), multiprocessors, is_cooperative, shared_bytes)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with _failures_translated(self._name), self._gpu:
            callers = cupy.cuda.get_current_stream()
            self._stream.wait_event(callers.record(self._handover))
            self._loans.collect(self.record)
            try:
                # Small values are computed by NumPy, which would warn of a NaN that is a value like any other.
                with self._stream, self._allocating(), np.errstate(all="ignore"):
                    yield
            finally:
                callers.wait_event(self._stream.record(self._handover))
                while self._lenders_streams:  # Work queued there next may overwrite a feed.
                    cupy.cuda.runtime.streamWaitEvent(self._lenders_streams.pop(), self._handover.ptr)

    def _allocating(self) -> Any:
        """A context in which a failed allocation empties the quarantine and tries again."""
        allocator, quarantine = self._pool.allocator(), self.quarantine
        if quarantine.nbytes < _NOTABLE_BYTES:
            return _AS_IT_IS

        def allocate(nbytes: int) -> Any:
            try:
                return allocator(nbytes)
            except MemoryError:
                quarantine.release()
                return allocator(nbytes)

        return cupy.cuda.using_allocator(allocate)

    def failures(self) -> contextlib.AbstractContextManager[None]:
        return _failures_translated(self._name)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if math.prod(shape) * dtype.itemsize >= _IMPOSSIBLE_BYTES:
            raise OutOfMemoryError(f"{self._name}: cannot allocate {describe(dtype, shape)}")
        try:
            return cupy.empty(shape, dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._name}: cannot allocate {describe(dtype, shape)}: {error}") from error

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def adopt(self, value: object) -> Array | None:
        if isinstance(value, cupy.ndarray):
            memory = value.data.mem
            self._require_this_gpu(memory.device_id)
            if not isinstance(memory, GuardedMemory):
                self._loans.watch(value if value.base is None else value.base, memory, memory.size)
            return value
        try:
            where = dlpack.location(value)
            if where is not None and where[0] in dlpack.CUDA_KINDS:
                self._require_this_gpu(where[1])
                return self._adopt_dlpack(value)
            if where is None and (interface := getattr(value, "__cuda_array_interface__", None)):
                return self._adopt_interface(value, interface)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise DeviceError(f"cannot import a {type(value).__name__} into CuPy: {error}") from error
        return None

    def hand_out(self, array: Array) -> Array:
        data, nbytes = array.data, array.nbytes
        memory = GuardedMemory(data.ptr, nbytes, Receipt(self.quarantine, data.mem, nbytes, array), data.device_id)
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def view(self, pointer: int, shape: tuple[int, ...], dtype: DType) -> Array:
        memory = GuardedMemory(pointer, math.prod(shape) * dtype.itemsize, None, self._gpu.id)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def _adopt_dlpack(self, value: object) -> Array:
        array = cupy.from_dlpack(value)  # The producer makes the current stream wait.
        # DLPack does not name the producer's stream. JAX needs none, because it never overwrites what it has lent.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            self._lenders_streams.add(torch.cuda.current_stream(self._gpu.id).cuda_stream or LEGACY)
        memory = cupy.cuda.UnownedMemory(array.data.ptr, array.data.mem.size, Loan(self._loans, array), self._gpu.id)
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)

    def _adopt_interface(self, owner: object, interface: dict[str, Any]) -> Array:
        if pointer := interface["data"][0]:
            self._require_this_gpu(cupy.cuda.runtime.pointerGetAttributes(pointer).device)
        if (producer := interface.get("stream")) is not None:
            cupy.cuda.runtime.eventRecord(self._handover.ptr, producer)
            self._stream.wait_event(self._handover)
            self._lenders_streams.add(producer)
        return cupy.asarray(_WithoutStream(Loan(self._loans, owner), interface))

    def _require_this_gpu(self, index: int) -> None:
        if index != self._gpu.id:
            raise DeviceError(
                f"the array is on cuda:{index}, but the session is on {self._name}; "
                f"copy it there, or open the session with device='cuda:{index}'"
            )

    def allocate_pinned(self, nbytes: int) -> HostArray:
        if nbytes >= _IMPOSSIBLE_BYTES:
            raise OutOfMemoryError(f"{self._name}: cannot pin {nbytes} bytes")
        with _failures_translated(self._name), self._gpu:
            return np.frombuffer(self._pool.pinned.malloc(nbytes), UINT8, nbytes)

    def copy_to_device(self, host: HostArray, array: Array) -> None:
        array.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._stream)

    def copy_to_host(self, array: Array, host: HostArray) -> None:
        array.data.copy_to_host_async(host.ctypes.data, host.nbytes, self._stream)

    def load(self, source: str, names: Sequence[str]) -> list[Function]:
        with self.selected():
            if source not in self._modules:
                module = cupy.cuda.Module()
                module.load(cancellation.in_thread(lambda _: nvrtc.compile_image(source, self._architecture)))
                self._modules[source] = module
            return [self._wrap(self._modules[source].get_function(name)) for name in names]

    def compile_ahead(self, sources: Sequence[str]) -> None:
        if len(missing := [x for x in sources if x not in self._modules]) > 1:
            cancellation.in_thread(lambda stop: nvrtc.compile_all(missing, self._architecture, stop))

    def _wrap(self, function: Any) -> Function:
        stream, calls = self._stream, cupy.cuda.driver

        def launch(blocks: int, shape: BlockShape, arguments: tuple[Any, ...], cooperative: bool) -> None:
            function((blocks,), (shape.threads,), arguments, shape.shared_bytes, stream, cooperative)

        def count_resident_blocks(shape: BlockShape) -> int:
            with self.selected():
                each = calls.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, *shape)
                return int(each * self._gpu.attributes["MultiProcessorCount"])

        def allow_shared(nbytes: int) -> None:
            with self.selected():
                calls.funcSetAttribute(function.ptr, calls.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

        return Function(launch, count_resident_blocks, allow_shared)

    def blas_problem(self) -> str | None:
        try:
            with self.selected():
                cupy.cuda.cublas.getPointerMode(self._gpu.cublas_handle)
        except (DeviceError, ImportError) as error:
            return str(error)
        return None

    def gemm(self, call: Gemm) -> None:
        # CuPy keeps a handle for each thread and GPU, and sets its stream to the current one in every call.
        cublas, handle = cupy.cuda.cublas, self._gpu.cublas_handle
        operations = (cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T)
        first, second = operations[call.transpose_a], operations[call.transpose_b]
        one, zero = _ONE_AND_ZERO[widened(call.dtype)]
        # The caller's own code shares the handle, and may have asked it for TF32 or for factors in device memory.
        pointer_mode, math_mode = cublas.getPointerMode(handle), cublas.getMathMode(handle)
        cublas.setPointerMode(handle, cublas.CUBLAS_POINTER_MODE_HOST)
        cublas.setMathMode(handle, _FLOAT32_REDUCTIONS if call.dtype in HALVES else cublas.CUBLAS_DEFAULT_MATH)
        start = handle, first, second, call.m, call.n, call.k, one
        try:
            if call.dtype in HALVES:
                types = call.dtype, call.dtype, call.result_type
                operands = zip((call.a, call.b, call.c), types, strict=True)
                a, b, c = ((x.address, _CUDA_TYPES[dtype], *x[1:]) for x, dtype in operands)
                how = cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT
                cublas.gemmStridedBatchedEx(*start, *a, *b, zero, *c, call.batch, *how)
            else:
                function = cublas.sgemmStridedBatched if call.dtype == FLOAT32 else cublas.dgemmStridedBatched
                function(*start, *call.a, *call.b, zero, *call.c, call.batch)
        finally:
            cublas.setPointerMode(handle, pointer_mode)
            cublas.setMathMode(handle, math_mode)

    def stamp(self) -> object:
        return self._stream.record(cupy.cuda.Event())

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def push_range(self, label: str) -> None:
        cupy.cuda.nvtx.RangePush(label)

    def pop_range(self) -> None:
        cupy.cuda.nvtx.RangePop()

    def record(self) -> Event:
        with self._gpu:
            event: Event = self._stream.record(cupy.cuda.Event(disable_timing=True))
        return event

    def wait_event(self, event: Event) -> None:
        with self._gpu:
            self._stream.wait_event(event)

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._loans.release()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError), self._gpu:  # A failed context runs nothing more.
            self._stream.synchronize()
        self._loans.close()
        self.quarantine.close()
