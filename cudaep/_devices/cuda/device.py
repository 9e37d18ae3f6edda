"""The CUDA device. The same class runs on a GPU and on the simulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from cudaep._devices import checks
from cudaep._devices.base import Array, Counters, Device
from cudaep._devices.cuda.gemm import Matrix, as_gemm
from cudaep._devices.cuda.helper import CudaHelper, blocks_for
from cudaep._devices.cuda.kernel import Kernel
from cudaep._devices.cuda.namespace import CudaNamespace
from cudaep._devices.cuda.pinned import PinnedAllocator
from cudaep._devices.cuda.products import product
from cudaep._devices.cuda.runtime import BlockShape, Properties, Runtime
from cudaep._devices.cuda.sources import kernel_names, kernel_source
from cudaep._devices.forking import cached_property
from cudaep._dtypes import FLOAT32, DType, HostArray
from cudaep._errors import DeviceError

_PIECE_BYTES = 1 << 22
"""An upload is staged in pieces of at most this size, so that the later ones reuse the earlier ones' pinned memory."""


def _pieces(host: HostArray, array: Array) -> Iterator[tuple[HostArray, Array]]:
    if host.nbytes <= _PIECE_BYTES:
        yield host, array
    elif rows := _PIECE_BYTES // (host.nbytes // len(host)):
        for start in range(0, len(host), rows):
            yield host[start : start + rows], array[start : start + rows]
    else:
        for row in range(len(host)):
            yield from _pieces(host[row], array[row])


def _pointer(pinned: HostArray) -> np.uintp:
    # CuPy would pass the array itself by value, or refuse it.
    return np.uintp(pinned.ctypes.data)


class CudaDevice(Device):
    """A stream on a GPU or on the simulator, which counts and checks what it asks of its runtime."""

    is_gpu = True

    def __init__(self, name: str, runtime: Runtime) -> None:
        self.name = name
        self.runtime = runtime
        self.counters = Counters()
        self.host_waits = []
        self.helper = CudaHelper(self, self._launch_from_file)
        self.xp = CudaNamespace(self, runtime.library, runtime.erf, runtime.kernels)
        self._library_matmul, self.xp.matmul = self.xp.matmul, self._eager_matmul
        self._pinned = PinnedAllocator(runtime)
        self._kernels: dict[str, Kernel] = {}

    @cached_property
    def properties(self) -> Properties:
        return self.runtime.describe()

    @cached_property
    def _blas_problem(self) -> str | None:
        return self.runtime.blas_problem()

    @property
    def has_blas(self) -> bool:
        """Whether `matmul` works. Asking loads cuBLAS, which is slow."""
        return self._blas_problem is None

    def activate(self) -> AbstractContextManager[None]:
        if self.host_waits:
            self.do_host_waits()
        return self.runtime.activate()

    def trim(self) -> None:
        self.runtime.quarantine.hurry(trim=True)

    def failures(self) -> AbstractContextManager[None]:
        return self.runtime.failures()

    def _allocate(self, shape: Sequence[int], dtype: DType, nbytes: int) -> Array:
        return self.runtime.empty(tuple(shape), dtype)

    def address(self, array: Array) -> int:
        return self.runtime.address(array)

    def adopt(self, value: object) -> Array | None:
        return self.runtime.adopt(value)

    def hand_out(self, values: list[Any]) -> list[Any]:
        kind, hand_out = self.runtime.array_type, self.runtime.hand_out
        return [
            hand_out(x) if isinstance(x, kind) and x.size else self.hand_out(x) if isinstance(x, list) else x
            for x in values
        ]

    def upload(self, host: HostArray) -> Array:
        array = self.empty(host.shape, host.dtype)
        if host.size:
            for source, destination in _pieces(host, array):
                # A private copy, so that the caller may change `host` as soon as this returns.
                staged = self._pinned.allocate(source.shape, host.dtype)
                staged[...] = source
                self.runtime.copy_to_device(staged, destination)
            self.counters.bytes_to_device += host.nbytes
        return array

    def pinned(self, shape: Sequence[int], dtype: DType) -> HostArray:
        array = self._pinned.allocate(shape, dtype)
        array.fill(0)
        return array

    def download(self, array: Array, pinned: HostArray) -> None:
        checks.check_transfer("download", array, pinned)
        if array.size:
            self.runtime.copy_to_host(array if array.flags.c_contiguous else self.xp.copy(array, order="C"), pinned)
            self.counters.bytes_to_host += array.nbytes

    def synchronize(self) -> None:
        self.counters.host_syncs += 1
        self.runtime.synchronize()
        self._pinned.release()

    def check_range(self, values: Array, low: int, high: int, ticket: int, status: HostArray) -> None:
        checks.check_range_operands(values, status)
        if values.size:
            arguments = (values, *map(np.int64, (values.size, low, high, ticket)), _pointer(status))
            self._launch_from_file("check_range.cu", "cudaep_check_range", 1, arguments)

    def load_kernels(
        self, source: str, names: Sequence[str], shapes: Mapping[str, BlockShape] | None = None
    ) -> list[Kernel]:
        """Compile CUDA source through the code cache, and return its `extern "C"` kernels of these names.

        A kernel that is not among the `shapes` gets the default blocks.
        """
        functions = zip(names, self.runtime.load(source, names), strict=True)
        return [Kernel(self, name, function, (shapes or {}).get(name)) for name, function in functions]

    def matmul(self, a: Matrix, b: Matrix, out: Matrix) -> None:
        """Queue `out = a @ b` in one launch, or none if `out` is empty. `out` overlaps neither itself nor the others.

        In `a` and `b` either rows or columns are contiguous, and a batch of 1 is broadcast. In `out` rows are.
        """
        if self._blas_problem is not None:
            raise DeviceError(f"{self.name}: cuBLAS cannot be used: {self._blas_problem}")
        call = as_gemm(a, b, out)
        if not (call.batch and call.m and call.n):
            return
        if call.k:
            self.counters.launches += 1
            self.runtime.gemm(call)
        else:  # CuPy, too, keeps an empty sum away from cuBLAS.
            words = out.dtype.itemsize // 4
            sizes = (out.batch, out.rows, out.columns * words, out.batch_stride * words, out.row_stride * words)
            arguments = (np.uintp(out.address), *map(np.int64, sizes))
            blocks = blocks_for(math.prod(sizes[:3]))
            self._launch_from_file("clear_matrices.cu", "cudaep_clear_matrices", blocks, arguments)

    def _eager_matmul(self, a: Array, b: Array) -> Array:
        return product(self, a, b) if a.dtype == FLOAT32 else self._library_matmul(a, b)

    def timed(self, call: Callable[[], object]) -> float:
        """The seconds between events put on the stream before and after `call()`. NaN on `sim`.

        It waits, and no counter sees that. It does not activate the device.
        """
        with self.runtime.selected():
            start = self.runtime.stamp()
            call()
            return self.runtime.seconds_between(start, self.runtime.stamp())

    def _launch_from_file(self, file: str, name: str, blocks: int, arguments: tuple[Any, ...]) -> None:
        if name not in self._kernels:
            source = kernel_source(file)
            names = kernel_names(source)
            self._kernels.update(zip(names, self.load_kernels(source, names), strict=True))
        self._kernels[name](blocks, arguments)
