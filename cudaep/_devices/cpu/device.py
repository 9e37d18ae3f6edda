"""The `cpu` device: NumPy arrays and generated C."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

import numpy as np

from cudaep._devices import checks, dlpack, toolchain
from cudaep._devices.base import PROGRAM_ENTRY, Array, Counters, Device, Helper
from cudaep._devices.cpu.erf import erf
from cudaep._devices.cpu.functions import HOST_FUNCTIONS
from cudaep._devices.meter import LEAST_METERED_BYTES, OutOfMemoryError
from cudaep._devices.namespace import Namespace
from cudaep._dtypes import UINT8, DType, HostArray, describe
from cudaep._errors import DeviceError

# Never fast-math: compiled loops must treat NaN and infinity as the eager tier does.
# Nor -fwrapv, under which GCC 12 misjudges ranges. What may wrap is written unsigned, as it must be for CUDA.
C_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-march=native",
    *(("-mprefer-vector-width=512",) if toolchain.IS_X86 else ()),
    # A product is rounded before the next node adds to it. Generated code asks for each fused multiply-add by name.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
    "-shared",
    "-fPIC",
    "-lm",
)

# Aligning costs a few microseconds, which only larger arrays earn back in vector loads that stay in one cache line.
_ALIGNMENT = 64
_ALIGNED_FROM_BYTES = 4096

_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def _address(array: HostArray) -> int:
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):
        # The quicker buffer protocol refuses read-only, strided, empty and bfloat16 arrays.
        return array.ctypes.data


def _bytes_of(array: HostArray) -> HostArray:
    return array.reshape(-1).view(UINT8)


class _Activation:
    """The stretch in which NumPy's running out of memory is the device's."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is not None and isinstance(error, MemoryError):
            raise OutOfMemoryError(f"cpu: out of memory: {error}") from error


_ACTIVATION = _Activation()


class CpuHelper(Helper):
    """The helper's moves, done by NumPy."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def concat_output(self, parts: Sequence[Array], output: Array) -> None:
        checks.check_concat(parts, output)
        if output.size:
            self._device.counters.launches += 1
            np.concatenate(parts, axis=None, out=output.reshape(-1))

    def copy(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        checks.check_copy(sources, destinations)
        has_moved = False
        for source, destination in zip(sources, destinations, strict=True):
            if source.size:
                _transfer(source, destination)
                has_moved = True
        self._device.counters.launches += has_moved

    def transpose(self, source: Array, permutation: Sequence[int], output: Array) -> None:
        checks.check_transpose(source, permutation, output)
        if output.size:
            self._device.counters.launches += 1
            output[...] = source.transpose(permutation)


def _transfer(source: HostArray, destination: HostArray) -> None:
    if source.dtype == destination.dtype and source.shape == destination.shape:
        destination[...] = source
    else:
        _bytes_of(destination)[:] = (
            source if source.dtype == UINT8 and source.ndim == 1 else _bytes_of(np.ascontiguousarray(source))
        )


class CpuDevice(Device):
    """The host as a device. Its work is done when a call returns."""

    name = "cpu"
    is_gpu = False

    def __init__(self) -> None:
        self.counters = Counters()
        self.host_waits = []
        self.helper = CpuHelper(self)
        self.xp = Namespace(self, np, erf, **HOST_FUNCTIONS)

    def activate(self) -> AbstractContextManager[None]:
        if self.host_waits:
            self.do_host_waits()
        return _ACTIVATION

    def _allocate(self, shape: Sequence[int], dtype: DType, nbytes: int) -> Array:
        try:
            if nbytes < _ALIGNED_FROM_BYTES:
                return np.empty(shape, dtype)
            padded = np.empty(nbytes + _ALIGNMENT, UINT8)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"cpu: cannot allocate {describe(dtype, shape)}: {error}") from error
        return np.ndarray(shape, dtype, padded, -_address(padded) % _ALIGNMENT)

    def allocator(self, shape: Sequence[int], dtype: DType) -> Callable[[], Array]:
        is_small = math.prod(shape) * dtype.itemsize < min(_ALIGNED_FROM_BYTES, LEAST_METERED_BYTES) and all(shape)
        return functools.partial(np.empty, shape, dtype) if is_small else super().allocator(shape, dtype)

    address = staticmethod(_address)

    def adopt(self, value: object) -> Array | None:
        if type(value) is np.ndarray:
            return value
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        return dlpack.host_view(value)

    def upload(self, host: HostArray) -> Array:
        # Generated C assumes that elements are aligned, which a view into a file's bytes need not be.
        flags = host.flags
        if flags.c_contiguous and flags.aligned:
            return np.asarray(host)
        array = self.empty(host.shape, host.dtype)
        array[...] = host
        return array

    def upload_all(self, arrays: list[HostArray]) -> list[int]:
        """Replace arrays with what `upload` gives, and return their addresses. It is a good part of a short run."""
        addresses = []
        for k, array in enumerate(arrays):
            try:
                address = ctypes.addressof(_first_byte(array))
            except (TypeError, ValueError):
                address = -1
            if address < 0 or address % array.itemsize:
                arrays[k] = self.upload(array)
                address = _address(arrays[k])
            addresses.append(address)
        return addresses

    def pinned(self, shape: Sequence[int], dtype: DType) -> HostArray:
        try:
            return np.zeros(shape, dtype)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"cpu: cannot allocate {describe(dtype, shape)}: {error}") from error

    def download(self, array: Array, pinned: HostArray) -> None:
        checks.check_transfer("download", array, pinned)
        _transfer(array, pinned)

    def synchronize(self) -> None:
        """Work on the host is done by the time its call returns."""

    def check_range(self, values: Array, low: int, high: int, ticket: int, status: HostArray) -> None:
        checks.check_range_operands(values, status)
        if not values.size:
            return
        self.counters.launches += 1
        if status[0] == 0 and (values.min() < low or values.max() > high):
            status[:] = ticket, values[(values < low) | (values > high)][0]

    def load_program(self, *units: str) -> Callable[[HostArray], None]:
        """Compile generated C through the code cache. The result runs it on a frame of int64."""
        library = toolchain.load_library(toolchain.C, units, C_FLAGS)
        try:
            entry = library[PROGRAM_ENTRY]
        except AttributeError:
            raise DeviceError(f"the program does not define {PROGRAM_ENTRY}") from None
        entry.restype = None

        def launch(frame: HostArray) -> None:
            self.counters.launches += 1
            entry(ctypes.byref(_first_byte(frame)))  # ctypes releases the GIL.

        return launch
