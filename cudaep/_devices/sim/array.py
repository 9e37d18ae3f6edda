"""The simulator's device array."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NoReturn

import numpy as np

from cudaep._devices.sim import log, stream
from cudaep._devices.sim.memory import Allocation
from cudaep._dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INTEGERS, UINT8, DType, HostArray, describe


class SimArray:
    """The part of `cupy.ndarray` that cudaep uses. Only `get` shows the host its contents."""

    __slots__ = ("_allocation", "_contents")
    __array_ufunc__ = None

    def __init__(self, contents: HostArray, allocation: Allocation | None = None) -> None:
        """Make a view of `allocation`. Without one, `contents` must be dense, and belongs to the array from now on."""
        self._contents = contents
        self._allocation = allocation or Allocation(contents)

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._contents.shape
        return shape

    @property
    def dtype(self) -> DType:
        return self._contents.dtype

    @property
    def ndim(self) -> int:
        return self._contents.ndim

    @property
    def size(self) -> int:
        return self._contents.size

    @property
    def nbytes(self) -> int:
        return self._contents.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        return self._contents.strides

    @property
    def flags(self) -> Any:
        return self._contents.flags

    @property
    def base(self) -> Allocation:
        """What keeps the memory alive. In CuPy that is the array that a view was taken of."""
        return self._allocation

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        return f"SimArray({describe(self.dtype, self.shape)})"

    def get(self) -> HostArray:
        """A copy on the host, which waits."""
        log.note(log.LoggedCopy("to_host", self.nbytes, pinned=False))
        log.note(log.LoggedSynchronization("get"))
        return self._contents.copy()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a device array is not converted to NumPy implicitly; use cudaep.asnumpy or .get()")

    def __bool__(self) -> NoReturn:
        raise TypeError("the truth of a device array would hide a wait; use cudaep.asnumpy or .get()")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a simulated array has no operators; use cudaep.asnumpy or .get()")

    def __getitem__(self, index: Any) -> SimArray:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice | int | np.integer | EllipsisType | NoneType) for part in parts):
            raise TypeError("only basic slicing of a device array is simulated; use xp.take")
        # The ellipsis makes a single element a 0-d view, as in CuPy, rather than a scalar.
        return view_of(self, self._contents[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index: SimArray | EllipsisType, values: SimArray) -> None:
        if index is ...:
            stream.launch("cupy.assign")
            self._contents[...] = contents_of(values)
            return
        positions, updates = scatter_operands(self, index, values)
        # Which duplicate wins is undefined on a GPU. Here it is the last thread to run.
        step = 1 if stream.launch("cupy.assign") == "ascending" else -1
        self._contents[positions[::step]] = updates[::step]

    def transpose(self, permutation: Sequence[int]) -> SimArray:
        return view_of(self, self._contents.transpose(permutation))

    def view(self, dtype: DType) -> SimArray:
        if dtype.itemsize != self.dtype.itemsize:
            raise ValueError("only views of the same item size have been audited")
        return view_of(self, self._contents.view(dtype))

    def reshape(self, shape: Sequence[int]) -> SimArray:
        try:
            return view_of(self, self._contents.reshape(shape, copy=False))
        except ValueError:
            copied = self._contents.copy().reshape(shape)
        stream.launch("cupy.copy")
        return SimArray(copied)

    def astype(self, dtype: DType) -> SimArray:
        stream.launch("cupy.astype")
        if self.dtype in FLOATS and np.dtype(dtype) in INTEGERS:
            return SimArray(_saturate(self._contents.astype(FLOAT64), np.dtype(dtype)))
        if HALVES & {self.dtype, np.dtype(dtype)}:  # CUDA's headers convert these in inline PTX, which keeps denormals.
            return SimArray(self._contents.astype(dtype))
        return SimArray(np.asarray(flushed(as_read(self._contents).astype(dtype))))


def flushed(values: Any) -> Any:
    """The values with float32 denormals as zeros: CuPy compiles every kernel with `-ftz=true`."""
    if np.result_type(values) != FLOAT32:
        return values
    return np.where(np.abs(values) < np.finfo(FLOAT32).smallest_normal, np.copysign(FLOAT32.type(0), values), values)


def as_read(values: Any) -> Any:
    """What one of CuPy's kernels computes on. It takes a bool for its byte, which it trusts to be 0 or 1."""
    return np.asarray(values).view(UINT8) if np.result_type(values) == BOOL else flushed(values)


def _saturate(values: HostArray, dtype: DType) -> HostArray:
    """The floats as integers. A GPU clamps one that does not fit the type, where x86 gives the lowest integer."""
    limits = np.iinfo(dtype)
    result = np.where((values > limits.min) & (values < limits.max), values, 0).astype(dtype)
    result[values <= limits.min] = limits.min
    result[values >= limits.max] = limits.max
    return result


def asarray(host: Any) -> SimArray:
    """A copy of a host array in simulated device memory, as `cupy.asarray` makes for a feed."""
    contents = np.array(host, order="C")
    log.note(log.LoggedCopy("to_device", contents.nbytes, pinned=False))
    return SimArray(contents)


# The rest is for the simulator's own use.


def contents_of(array: object) -> HostArray:
    if not isinstance(array, SimArray):
        raise TypeError(f"expected a device array, found {type(array).__module__}.{type(array).__name__}")
    return array._contents


def address_of(array: SimArray) -> int:
    contents = contents_of(array)
    array._allocation.expose()
    return contents.ctypes.data if array._allocation.memory.size else 0


def view_of(array: SimArray, contents: HostArray) -> SimArray:
    return SimArray(contents, array._allocation)


def lies_in_allocation(array: SimArray) -> bool:
    low, high = np.lib.array_utils.byte_bounds(array._contents)
    start, end = np.lib.array_utils.byte_bounds(array._allocation.memory)
    return not array.size or (start <= low and high <= end)


def wrapped_indices(indices: SimArray, length: int) -> HostArray:
    """The indices modulo `length`: CuPy wraps one that is out of range, where NumPy raises."""
    positions = contents_of(indices)
    if positions.dtype not in INTEGERS:
        raise TypeError(f"expected integer indices, found {positions.dtype}; a mask would hide a wait")
    if positions.size and not length:
        raise IndexError("cannot index an empty axis")
    return np.asarray(positions.astype(np.int64) % max(length, 1))


def scatter_operands(target: SimArray, indices: SimArray, values: SimArray) -> tuple[HostArray, HostArray]:
    """Flat positions along the first axis, and one update for each."""
    positions = wrapped_indices(indices, len(target))
    updates = np.broadcast_to(contents_of(values), positions.shape + target.shape[1:])
    return positions.reshape(-1), updates.reshape((positions.size, *target.shape[1:]))
