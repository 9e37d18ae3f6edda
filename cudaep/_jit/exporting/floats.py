"""The rules for operators of floats that onnxruntime has, but with another result for NaN or -0.0, or few digits."""

from __future__ import annotations

import math

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64
from cudaep._jit.exporting.kernels import widened
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, op, where


def nans_of(x: Tensor) -> Tensor:
    """An int32 that is 1 for NaN and otherwise 0."""
    return cast(op("IsNaN", x, dtype=BOOL), INT32)


@replaces("Where", "f4 f8")
def _where(_: Operation, mask: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """The kernel makes 0.0 of a -0.0 in its first choice."""
    if a.constant is not None and not np.signbit(a.constant[a.constant == 0]).any():
        return None
    # The optimiser would take a Not out again, and swap the choices.
    opposite = mask ^ True
    if b.constant is not None and not np.signbit(b.constant[b.constant == 0]).any():
        return where(opposite, b, a)
    return where(opposite, 1, a) * where(mask, 1, b)


@replaces("ReduceMax ReduceMin", "f4 f8")
def _extreme(operation: Operation, x: Tensor, *axes: Tensor) -> Tensor:
    (found,) = operation.emit()
    return where(
        op("ReduceMax", nans_of(x), *axes, dtype=INT32, shape=found.shape, **operation.attributes) > 0, math.nan, found
    )


@replaces("ArgMax ArgMin", "f4 f8")
def _position(operation: Operation, x: Tensor) -> Tensor:
    (found,), nans, attributes = operation.emit(), nans_of(x), operation.attributes
    axis = shapes.integers([attributes.get("axis", 0)])
    has_nan = op("ReduceMax", nans, axis, shape=found.shape, keepdims=attributes.get("keepdims", 1)) > 0
    return where(has_nan, op("ArgMax", nans, dtype=INT64, shape=found.shape, **attributes), found)


@replaces("DFT", "f4")
def _fourier(operation: Operation, *_: Tensor) -> tuple[Tensor, ...]:
    """At a length that is no power of two, the kernel can leave only three digits."""
    return widened(operation, FLOAT64)
