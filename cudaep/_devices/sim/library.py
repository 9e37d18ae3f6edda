"""The simulator's stand-ins for CuPy's functions, for the eager tier's own kernels and for cuBLAS.

NumPy computes, and the rules of what it stands in for apply.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cudaep._devices.cpu.erf import erf as host_erf
from cudaep._devices.cpu.functions import HOST_FUNCTIONS
from cudaep._devices.cuda.gemm import Gemm, Operand
from cudaep._devices.cuda.namespace import EagerKernels
from cudaep._devices.namespace import UFUNCS
from cudaep._devices.sim import log, stream
from cudaep._devices.sim.array import (
    SimArray,
    as_read,
    contents_of,
    flushed,
    lies_in_allocation,
    scatter_operands,
    view_of,
    wrapped_indices,
)
from cudaep._devices.sim.engine import engine
from cudaep._dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, DType, HostArray, widened
from cudaep._errors import DeviceError

_ATOMIC_TYPES = frozenset(dtype for dtype in INTEGERS | FLOATS if dtype.itemsize >= 4)
# CuPy's atomic minimum and maximum are built on fminf and fmaxf, which drop a NaN and round a double to float.
_SCATTERS: dict[str, tuple[np.ufunc, frozenset[DType]]] = {
    "add": (np.add, _ATOMIC_TYPES | {FLOAT16}),
    "minimum": (np.fmin, _ATOMIC_TYPES),
    "maximum": (np.fmax, _ATOMIC_TYPES),
}


def _result(name: str, value: Any) -> SimArray:
    """Launch `name` with this result, which is C-contiguous whatever its operands' order, and never a scalar."""
    stream.launch(f"cupy.{name}")
    return SimArray(np.asarray(value, order="C"))


def _operand(value: object) -> Any:
    """A scalar or a device array's contents. Host arrays, 0-d ones too, and lists are refused."""
    return value if isinstance(value, np.generic | bool | int | float) else contents_of(value)


def _remainder(a: Any, b: Any) -> Any:
    return a - np.floor(a / b) * b if np.result_type(a, b) in FLOATS else np.remainder(a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(a / b) if np.result_type(a, b) in FLOATS else np.floor_divide(a, b)


def _fmod(a: Any, b: Any) -> Any:
    """C's remainder. CuPy takes integers through double, which rounds those beyond 2**53."""
    dtype = np.result_type(a, b)
    if dtype in FLOATS:
        return np.fmod(a, b)
    return np.where(b == 0, 0, np.fmod(a, b, dtype=FLOAT64)).astype(dtype)


def _power(base: Any, exponent: Any) -> Any:
    """A power. A negative integer exponent gives the truncated result instead of an error."""
    if np.result_type(base, exponent).kind != "i":
        return np.power(base, exponent)
    negative = np.less(exponent, 0)
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, powers)


def _extreme(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """The minimum or the maximum. A GPU takes -0 for less than 0."""
    return np.where(a == b, np.where(np.signbit(a) == (ufunc is np.minimum), a, b), ufunc(a, b))


_UNLIKE_NUMPY: dict[str, Callable[..., Any]] = {
    "minimum": functools.partial(_extreme, np.minimum),
    "maximum": functools.partial(_extreme, np.maximum),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "power": _power,
}


class _Ufunc:
    """One of CuPy's ufuncs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._arity = getattr(np, name).nin
        self._compute = _UNLIKE_NUMPY.get(name, getattr(np, name))

    def __call__(self, *operands: object) -> SimArray:
        if len(operands) != self._arity:
            raise TypeError(f"{self._name} takes {self._arity} operands, found {len(operands)}")
        values = list(map(_operand, operands))
        computed = self._compute(*map(as_read, values))
        if np.result_type(*values) == BOOL and computed.dtype != BOOL:
            computed = (computed ^ 0xFE if self._name == "invert" else computed) != 0
        return _result(self._name, flushed(computed))

    def at(self, target: SimArray, indices: SimArray, values: SimArray) -> None:
        if self._name not in _SCATTERS:
            raise NotImplementedError(f"CuPy has no {self._name}.at")
        combine, types = _SCATTERS[self._name]
        if target.dtype not in types:
            raise TypeError(f"CuPy's {self._name}.at does not support {target.dtype}")
        positions, updates = scatter_operands(target, indices, values)
        step = 1 if stream.launch(f"cupy.{self._name}_at") == "ascending" else -1
        contents = contents_of(target)
        combine.at(contents, positions[::step], flushed(updates[::step]))
        is_rounded = target.dtype == FLOAT64 and self._name != "add"
        contents[positions] = flushed(contents[positions].astype(FLOAT32 if is_rounded else target.dtype))


def _along_axis(name: str, x: SimArray, axis: int | tuple[int, ...] | None = None) -> SimArray:
    return _result(name, flushed(getattr(np, name)(flushed(contents_of(x)), axis=axis)))


def _position(name: str, x: SimArray, axis: int) -> SimArray:
    """The argmin or the argmax. Of several NaNs the last wins here, and on a GPU any may."""
    values = flushed(contents_of(x))
    is_nan = np.flip(values != values, axis)
    last_nan = values.shape[axis] - 1 - is_nan.argmax(axis)
    return _result(name, np.where(is_nan.any(axis), last_nan, getattr(np, name)(values, axis=axis)))


def _as_strided(x: SimArray, shape: Sequence[int], strides: Sequence[int]) -> SimArray:
    view = view_of(x, np.lib.stride_tricks.as_strided(contents_of(x), shape, strides))
    if not lies_in_allocation(view):
        raise DeviceError(f"sim: a view of shape {tuple(shape)} and strides {tuple(strides)} overruns {x}")
    return view


def erf(x: SimArray) -> SimArray:
    if x.dtype == BFLOAT16:
        raise TypeError("CuPy's erf has no loop for bfloat16")
    return _result("erf", host_erf(flushed(contents_of(x)).astype(FLOAT32 if x.dtype == FLOAT32 else FLOAT64)))


class SimLibrary:
    """The stand-in for the module `cupy`, with what `Namespace` asks of it and no more."""

    def __init__(self) -> None:
        for name in UFUNCS:
            setattr(self, name, _Ufunc(name))
        for name in ("sum", "prod", "min", "max", "cumsum", "cumprod"):
            setattr(self, name, functools.partial(_along_axis, name))
        for name in ("argmin", "argmax"):
            setattr(self, name, functools.partial(_position, name))
        self.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))

    def where(self, condition: SimArray, x: object, y: object) -> SimArray:
        return _result("where", np.where(contents_of(condition), _operand(x), _operand(y)))

    def matmul(self, a: SimArray, b: SimArray) -> SimArray:
        return _result("matmul", np.matmul(contents_of(a), contents_of(b)))

    def take(self, x: SimArray, indices: SimArray, axis: int) -> SimArray:
        return _result("take", np.take(contents_of(x), wrapped_indices(indices, x.shape[axis]), axis=axis))

    def concatenate(self, parts: Sequence[SimArray], axis: int = 0) -> SimArray:
        return _result("concatenate", np.concatenate([contents_of(part) for part in parts], axis=axis))

    def full(self, shape: Sequence[int], value: object, dtype: DType) -> SimArray:
        return _result("full", np.full(shape, _operand(value), dtype))

    def arange(self, count: int, dtype: DType) -> SimArray:
        return _result("arange", np.arange(count, dtype=dtype))

    def argsort(self, x: SimArray, axis: int = -1, kind: str | None = None) -> SimArray:
        if kind not in (None, "stable"):
            raise ValueError("CuPy's argsort takes no kind but 'stable'")
        values = contents_of(x)
        if values.ndim == 1 and values.dtype in FLOATS:
            # A vector gets a radix sort, which puts a NaN at the end that its sign bit names.
            return _result("argsort", np.lexsort((values, ~(np.isnan(values) & np.signbit(values)))))
        return _result("argsort", np.argsort(values, axis=axis, kind="stable"))

    def copy(self, x: SimArray, order: Any = "K") -> SimArray:
        stream.launch("cupy.copy")
        return SimArray(contents_of(x).copy(order))

    def nonzero(self, x: SimArray) -> tuple[SimArray, ...]:
        """The positions, as the columns of one array, whose length the host must wait for."""
        contents: HostArray = contents_of(x)
        if not contents.ndim:
            raise ValueError("nonzero of a 0-d array is not allowed")
        table = _result("nonzero", np.argwhere(flushed(contents)))
        if contents.size:
            log.note(log.LoggedCopy("to_host", 4, pinned=False))
            log.note(log.LoggedSynchronization("nonzero"))
        return tuple(table[:, axis] for axis in range(contents.ndim))

    def broadcast_to(self, x: SimArray, shape: Sequence[int]) -> SimArray:
        return view_of(x, np.broadcast_to(contents_of(x), shape))


def _host_function(name: str) -> Any:
    return host_erf if name == "erf" else HOST_FUNCTIONS.get(name) or getattr(np, name)


class SimKernels(EagerKernels):
    """The eager tier's own kernels. They exist to give NumPy's values, so NumPy computes them."""

    def apply(self, name: str, *operands: object) -> SimArray:
        return _result(name, _host_function(name)(*map(_operand, operands)))

    def astype(self, x: SimArray, dtype: DType) -> SimArray:
        return _result("astype", contents_of(x).astype(dtype))

    def reduce(self, name: str, x: SimArray, axis: tuple[int, ...] | None) -> SimArray:
        return _result(name, _host_function(name)(contents_of(x), axis=axis))

    def order_keys(self, x: SimArray, negated: bool) -> SimArray:
        values = -contents_of(x) if negated else contents_of(x)
        magnitudes = np.asarray(np.abs(values)).view(f"i{values.itemsize}")
        keys = np.where(values < 0, -magnitudes, magnitudes)
        return _result("order_keys", np.where(np.isnan(values), np.iinfo(keys.dtype).max, keys))


def gemm(call: Gemm) -> None:
    """A column-major product as cuBLAS makes it, with checks of its arguments and of the memory that they name."""
    if not all(0 < number < 2**31 for number in (call.m, call.n, call.k, call.batch)):
        raise DeviceError(f"sim: cuBLAS was given an empty or oversized product: {call}")
    a = _matrices("A", call.dtype, call.batch, call.a, *((call.k, call.m) if call.transpose_a else (call.m, call.k)))
    b = _matrices("B", call.dtype, call.batch, call.b, *((call.n, call.k) if call.transpose_b else (call.k, call.n)))
    c = _matrices("C", call.result_type, call.batch, call.c, call.m, call.n)
    columns = np.add.outer(np.arange(call.batch) * call.c.batch_stride, np.arange(call.n) * call.c.leading_dimension)
    if (np.diff(np.sort(columns, axis=None)) < call.m).any():
        raise DeviceError("sim: cuBLAS's matrices C overlap each other")
    if np.shares_memory(c, a) or np.shares_memory(c, b):
        raise DeviceError("sim: cuBLAS's C overlaps A or B")
    stream.launch("cublas.gemm")
    a, b = (x.astype(widened(call.dtype), copy=False) for x in (a, b))
    c[...] = np.matmul(a.swapaxes(1, 2) if call.transpose_a else a, b.swapaxes(1, 2) if call.transpose_b else b)


def _matrices(name: str, dtype: DType, batch: int, operand: Operand, rows: int, columns: int) -> HostArray:
    address, leading, batch_stride = operand
    size = dtype.itemsize
    if not rows <= leading < 2**31:
        raise DeviceError(f"sim: cuBLAS's {name} has {rows} rows, but the leading dimension {leading}")
    if batch_stride < 0:
        raise DeviceError(f"sim: cuBLAS's {name} has the negative batch stride {batch_stride}")
    if address % size:
        raise DeviceError(f"sim: cuBLAS's {name} is misaligned at {address:#x}")
    nbytes = ((batch - 1) * batch_stride + (columns - 1) * leading + rows) * size
    if nbytes > (room := engine().room_at(address, False)):
        raise DeviceError(
            f"sim: cuBLAS's {name} is out of bounds: it spans {nbytes} bytes, "
            f"and {room} of live device memory lie at {address:#x}"
        )
    memory = memoryview((ctypes.c_char * nbytes).from_address(address))
    return np.ndarray((batch, rows, columns), dtype, memory, 0, (batch_stride * size, size, leading * size))
