"""The eager tier's own kernels on the simulator. They exist to give NumPy's values, so NumPy computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudaep._devices.cpu.erf import erf
from cudaep._devices.cpu.functions import HOST_FUNCTIONS
from cudaep._devices.cuda.namespace import EagerKernels
from cudaep._devices.sim.array import SimArray, contents_of
from cudaep._devices.sim.library import operand, result
from cudaep._dtypes import DType


def _function(name: str) -> Any:
    return erf if name == "erf" else HOST_FUNCTIONS.get(name) or getattr(np, name)


class SimKernels(EagerKernels):
    def apply(self, name: str, *operands: object) -> SimArray:
        return result(name, _function(name)(*map(operand, operands)))

    def astype(self, x: SimArray, dtype: DType) -> SimArray:
        return result("astype", contents_of(x).astype(dtype))

    def reduce(self, name: str, x: SimArray, axis: tuple[int, ...] | None) -> SimArray:
        return result(name, _function(name)(contents_of(x), axis=axis))

    def order_keys(self, x: SimArray, negated: bool) -> SimArray:
        values = -contents_of(x) if negated else contents_of(x)
        magnitudes = np.asarray(np.abs(values)).view(f"i{values.itemsize}")
        keys = np.where(values < 0, -magnitudes, magnitudes)
        return result("order_keys", np.where(np.isnan(values), np.iinfo(keys.dtype).max, keys))
