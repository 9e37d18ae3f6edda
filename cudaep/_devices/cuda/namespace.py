"""The array functions on CUDA: CuPy's where they give NumPy's values, and kernels of our own where they do not.

CuPy's kernels flush float32 denormals, and assume that a bool's byte is 0 or 1. Where a NaN falls in its argmax and its
sorts depends on the path, which may be its own kernel, CUB's or Thrust's.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from cudaep._devices.base import Array, Device
from cudaep._devices.namespace import UFUNCS, Namespace
from cudaep._dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType

_INTEGER_UFUNCS = frozenset({"floor_divide", "remainder", "left_shift", "right_shift"})
"""The functions that the eager rules use on integers alone."""

_FLUSHING_CASTS = frozenset({(FLOAT32, FLOAT64), (FLOAT64, FLOAT32), (FLOAT32, BOOL)})


class EagerKernels(ABC):
    """The kernels that stand in for CuPy's. Each is one launch."""

    @abstractmethod
    def apply(self, name: str, *operands: Array) -> Array:
        """A ufunc or "erf" on float32 or bools, or an extreme of other floats. One operand may be a NumPy scalar."""

    @abstractmethod
    def astype(self, x: Array, dtype: DType) -> Array:
        """A cast from bool, or from float32 to float64 or bool, or from float64 to float32."""

    @abstractmethod
    def reduce(self, name: str, x: Array, axis: tuple[int, ...] | None) -> Array:
        """The "sum", "prod", "min" or "max" of float32 or float64, with totals that are more precise than that."""

    @abstractmethod
    def order_keys(self, x: Array, negated: bool) -> Array:
        """Integers that order as float32 or float64 `x` does, or `-x`. The zeros are equal, and NaN is the largest."""


class CudaNamespace(Namespace):
    """A CUDA device's `xp`, which picks CuPy's function or one of `EagerKernels` by the operand's type."""

    def __init__(self, device: Device, library: Any, erf: Callable[[Array], Array], kernels: EagerKernels) -> None:
        super().__init__(device, library, erf)
        self._kernels = kernels
        for name in {*UFUNCS, "erf"} - _INTEGER_UFUNCS:
            self._divert(name, (FLOAT32, BOOL), self._apply)
        for name in ("minimum", "maximum"):  # CuPy's choose another of 0 and -0.
            self._divert(name, (FLOAT16, FLOAT64), self._apply)
        for name in ("sum", "prod", "min", "max"):
            self._divert(name, (FLOAT32, FLOAT64), self._reduce)
        for name in ("argmin", "argmax", "argsort"):
            self._divert(name, (FLOAT32, FLOAT64), self._by_keys)
        self._divert("add_at", (FLOAT32,), self._scatter)
        self._divert("where", (BOOL,), self._where)

    def _divert(self, name: str, dtypes: tuple[DType, ...], instead: Callable[..., Array]) -> None:
        """Send the calls of `name` whose first operand has one of `dtypes` to `instead(name, ...)`."""
        usual, diverted = getattr(self, name), functools.partial(instead, name)

        def call(x: Array, *others: Any, **keywords: Any) -> Array:
            return (diverted if x.dtype in dtypes else usual)(x, *others, **keywords)

        setattr(self, name, call)

    def _launch(self, function: Callable[..., Array], *arguments: Any, **keywords: Any) -> Array:
        self._device.counters.launches += 1
        return function(*arguments, **keywords)

    def _apply(self, name: str, *operands: Array) -> Array:
        return self._launch(self._kernels.apply, name, *operands)

    def _reduce(self, name: str, x: Array, axis: tuple[int, ...] | None = None) -> Array:
        return self._launch(self._kernels.reduce, name, x, axis)

    def _by_keys(self, name: str, x: Array, **keywords: Any) -> Array:
        keys = self._launch(self._kernels.order_keys, x, name == "argmin")
        return getattr(self, "argsort" if name == "argsort" else "argmax")(keys, **keywords)

    def _scatter(self, name: str, x: Array, index: Array, values: Array) -> None:
        getattr(self, name)(wide := self.astype(x, FLOAT64), index, self.astype(values, FLOAT64))
        self.assign(x, ..., self.astype(wide, FLOAT32))

    def _where(self, _: str, condition: Array, x: Array, y: Array) -> Array:
        return self._launch(self._library.where, condition.view(UINT8), x, y)

    def astype(self, x: Array, dtype: DType) -> Array:
        if x.dtype == BOOL or (x.dtype, dtype) in _FLUSHING_CASTS:
            return self._launch(self._kernels.astype, x, dtype)
        return super().astype(x, dtype)

    def assign_in_order(self, x: Array, index: Array, values: Array) -> None:
        # The threads store in no order, so all those for one element get the last value.
        if index.size > 1 and any(values.strides[: index.ndim]):
            dtype = INT32 if index.size < 2**31 else INT64
            last = self.full((len(x),), 0, dtype=dtype)
            self.maximum_at(last, index, self.reshape(self.arange(index.size, dtype=dtype), index.shape))
            values = self.take(self.reshape(values, (index.size, *x.shape[1:])), self.take(last, index, axis=0), axis=0)
        self.assign(x, index, values)

    def nonzero(self, x: Array) -> tuple[Array, ...]:
        return super().nonzero(x.view(UINT8) if x.dtype == BOOL else x)
