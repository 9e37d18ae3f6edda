"""The rules for operators of floats that onnxruntime has, but with another result for NaN or -0.0, or fewer digits."""

from __future__ import annotations

import math

import numpy as np

from cudaep._dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from cudaep._jit.exporting.kernels import widened
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.exporting.optimiser import may_fold
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import ALL, at
from cudaep._jit.tensors.tensor import Tensor, apply, cast, constant, op, where

_UFUNCS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.true_divide}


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


@replaces("Add Sub Mul Div", "f4 f8")
def _arithmetic(operation: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    """The optimiser drops a term of 0 and a factor of 1, as it sees them in float32. It leaves one of a higher rank."""
    neutral = int(operation.op_type in ("Mul", "Div"))

    def is_at_risk(x: Tensor, other: Tensor) -> bool:
        if not set(x.shape) <= {1}:
            return False
        if x.constant is None:
            return x.dtype == FLOAT64 and may_fold(x.value) and not may_fold(other.value)
        # Even a true 0 changes -0.0.
        with np.errstate(over="ignore"):
            return bool(x.constant.astype(FLOAT32) == neutral and x.constant != 1)

    if a.constant is not None and b.constant is not None and a.constant.size == b.constant.size == 1:
        return apply(_UFUNCS[operation.op_type], a, b)
    rank, operands = operation.outputs[0].ndim, [a, b]
    sides = (0, 1) if operation.op_type in ("Add", "Mul") else (1,)
    risky = [k for k in sides if is_at_risk(operands[k], operands[1 - k])]
    if not risky or not operation.has_ranks:
        return None
    for k in risky:
        operands[k] = shapes.unsqueeze(operands[k], range(rank + 1 - operands[k].ndim))
    return op("Squeeze", *operation.emit(*operands), shapes.integers([0]))


@replaces("ReduceMax ReduceMin", "f4 f8")
def _extreme(operation: Operation, x: Tensor, *axes: Tensor) -> Tensor:
    (found,) = operation.emit()
    has_nan = op("ReduceMax", nans_of(x), *axes, dtype=INT32, shape=found.shape, **operation.attributes) > 0
    return where(has_nan, math.nan, found)


@replaces("ArgMax ArgMin", "f4 f8")
def _position(operation: Operation, x: Tensor) -> Tensor:
    (found,), nans, attributes = operation.emit(), nans_of(x), operation.attributes
    axis = shapes.integers([attributes.get("axis", 0)])
    has_nan = op("ReduceMax", nans, axis, shape=found.shape, keepdims=attributes.get("keepdims", 1)) > 0
    return where(has_nan, op("ArgMax", nans, dtype=INT64, shape=found.shape, **attributes), found)


@replaces("DFT", "f4 f8")
def _fourier(operation: Operation, x: Tensor, *numbers: Tensor) -> tuple[Tensor, ...] | Tensor | None:
    """At a length that is no power of two, float32 can be left three digits, and any inverse is scaled in float32."""
    n, axis = map(shapes.known, numbers)
    if n is None or axis is None or not n & (n - 1) or not operation.has_ranks:
        return None
    if x.dtype == FLOAT32:
        return widened(operation, FLOAT64)
    if not operation.attributes.get("inverse"):
        return None
    signs, front = constant([1.0, -1.0]), [ALL] * (axis % x.ndim)
    conjugate, is_real = x * signs if x.shape[-1] == 2 else x, operation.attributes.get("onesided")
    if is_real:
        conjugate = op("Concat", conjugate, at(x, *front, slice((n - 1) // 2, 0, -1)), shape=x.shape, axis=axis)
    (forward,) = operation.emit(conjugate, inverse=0, onesided=0)
    return op("Slice", forward, *map(shapes.integers, ([0], [1], [-1]))) / n if is_real else forward / (signs * n)
