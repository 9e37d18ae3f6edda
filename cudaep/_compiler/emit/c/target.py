"""The processor that C is generated for, and sharing a stage among its cores."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.lower.costs import CYCLES_WORTH_THREADS
from cudaep._dtypes import DType


class Target(NamedTuple):
    """A processor: the size and the number of its vector registers, and the least stage that its cores share."""

    vector_bytes: int
    registers: int
    cycles_worth_threads: int = CYCLES_WORTH_THREADS

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


@functools.cache
def host_target() -> Target:
    """This machine's processor. A wrong guess costs only speed: the compiler splits or joins vectors as it must."""
    features = getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    if features.get("AVX512F"):
        return Target(64, 32)
    return Target(32, 16) if features.get("AVX") else Target(16, 32 if features.get("ASIMD") else 16)


class WorkSharing:
    """The division of one of a stage's loops among threads, if the stage can be long enough to pay for waking them."""

    def __init__(self, nest: Nest, target: Target, cycles_per_point: float, in_long_runs: bool = False) -> None:
        self._nest, self._share = nest, "long_share" if in_long_runs else "share"
        self._points = math.ceil(target.cycles_worth_threads / cycles_per_point)
        self._axis: Axis | None = None

    def choose(self, axes: Sequence[Axis]) -> None:
        """Take the outermost of `axes` that divides well."""
        # A run-time extent may be far larger than its estimate.
        hoped = math.prod(axis.size * (1 if isinstance(axis.extent, int) else 8) for axis in self._nest.axes)
        if axes and hoped >= self._points:
            self._axis = next((axis for axis in axes if axis.size >= 16), max(axes, key=lambda axis: axis.size))

    @property
    def condition(self) -> str | None:
        points = " * ".join(["1.0", *(self._nest.extent(axis) for axis in self._nest.axes)])
        return None if self._axis is None else f"{points} >= {self._points}"

    def bounds(self, axis: Axis, grain: int) -> tuple[str, str]:
        extent = self._nest.extent(axis)
        if axis != self._axis:
            return "0", extent
        return f"{self._share}({extent}, {grain}, part, parts)", f"{self._share}({extent}, {grain}, part + 1, parts)"

    def loop(self, axis: Axis, body: Lines, grain: int = 1) -> Lines:
        start, end = self.bounds(axis, grain)
        return braced(counting(axis.name, end, start), body)
