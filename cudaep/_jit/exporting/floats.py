"""The rules for operators of floats that onnxruntime has, but with another result for NaN or -0.0, or few digits."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64
from cudaep._jit.exporting.kernels import widened
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, op, where


def _nans(x: Tensor) -> Tensor:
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
        op("ReduceMax", _nans(x), *axes, dtype=INT32, shape=found.shape, **operation.attributes) > 0, math.nan, found
    )


@replaces("ArgMax ArgMin", "f4 f8")
def _position(operation: Operation, x: Tensor) -> Tensor:
    (found,), nans, attributes = operation.emit(), _nans(x), operation.attributes
    axis = shapes.integers([attributes.get("axis", 0)])
    has_nan = op("ReduceMax", nans, axis, shape=found.shape, keepdims=attributes.get("keepdims", 1)) > 0
    return where(has_nan, op("ArgMax", nans, dtype=INT64, shape=found.shape, **attributes), found)


@replaces("ScatterND ScatterElements", "f4 f8")
def _scatter(operation: Operation, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    if operation.attributes.get("reduction") not in ("max", "min"):
        return None
    (nans,) = operation.emit(_nans(x), indices, _nans(updates), reduction="max")
    return where(replace(nans, dtype=INT32) > 0, math.nan, *operation.emit())


@replaces("TopK", "i1 u1 i4 i8 f4 f8")
def _top(operation: Operation, x: Tensor, count: Tensor) -> tuple[Tensor, ...] | None:
    axis = operation.attributes.get("axis", -1)
    may_be_empty = [k for k, n in enumerate(x.shape) if not n and k != axis % x.ndim] if operation.has_ranks else []
    if x.dtype.kind != "f" and not may_be_empty:
        return None
    if may_be_empty:
        # onnxruntime 1.30 divides by the number of rows.
        pads, axes = shapes.integers([0] * len(may_be_empty) + [1] * len(may_be_empty)), shapes.integers(may_be_empty)
        x = op("Pad", x, pads, None, axes, shape=(None,) * x.ndim)

    def gathered(source: Tensor, indices: Tensor) -> Tensor:
        return op("GatherElements", source, indices, dtype=source.dtype, shape=indices.shape, axis=axis)

    if x.dtype.kind == "f":
        # Two stable sorts put NaN after infinity.
        nans = _nans(x)
        whole = op("Gather", op("Shape", x), shapes.integers([axis]))
        order = operation.emit(where(nans > 0, math.inf, x), whole, sorted=1)[1]
        order = gathered(order, operation.emit(gathered(nans, order))[1])
        found = gathered(x, order), order
    else:
        found = operation.emit(x)  # type: ignore[assignment]
    starts, ends = (shapes.integers([n] * len(may_be_empty)) for n in (0, -1))
    return tuple(op("Slice", y, starts, ends, axes) for y in found) if may_be_empty else found


@replaces("NonZero", "i1 i2 u2 u4 u8 f2 f8")
def _nonzero(operation: Operation, x: Tensor) -> tuple[Tensor, ...]:
    return operation.emit(cast(x, BOOL))


@replaces("DFT", "f4")
def _fourier(operation: Operation, *_: Tensor) -> tuple[Tensor, ...]:
    """At a length that is no power of two, the kernel can leave only three digits."""
    return widened(operation, FLOAT64)
