"""The rules for operators of integers that onnxruntime computes in float64, saturates, or gets wrong."""

from __future__ import annotations

import functools
import math

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT32, INT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, equal, maximum, op, where


def _axes(operation: Operation) -> list[int]:
    """Those of a reduction, from the last to the first."""
    x, *given = (x for x in operation.inputs if x is not None)
    if given and given[0].constant.size:
        return sorted((k % x.ndim if operation.has_ranks else k for k in given[0].constant.tolist()), reverse=True)
    return [] if operation.attributes.get("noop_with_empty_axes") else list(range(x.ndim))[::-1]


def _kept(operation: Operation, x: Tensor) -> Tensor:
    """A reduction's result, from one without the reduced axes."""
    if operation.attributes.get("keepdims", 1) and (axes := _axes(operation)):
        return op("Unsqueeze", x, shapes.integers(axes[::-1]), shape=operation.outputs[0].shape)
    return x


def _padded(x: Tensor, axis: int, fill: int) -> Tensor:
    """With one more element in front, so that the axis is not empty."""
    shape = (None,) * x.ndim
    return op("Pad", x, shapes.integers([1, 0]), cast(fill, x.dtype), shapes.integers([axis]), shape=shape)


def _taken(x: Tensor, index: int | Tensor, axis: int) -> Tensor:
    return op("Gather", x, cast(index, INT64), dtype=x.dtype, shape=(None,) * (x.ndim - 1), axis=axis)


@replaces("ReduceSum", "i4 i8")
def _sum(operation: Operation, x: Tensor, *_: Tensor) -> Tensor | None:
    if _is_count(x):
        return None
    for axis in _axes(operation):
        x = _taken(op("CumSum", _padded(x, axis, 0), cast(axis, INT64), dtype=x.dtype), -1, axis)
    return _kept(operation, x)


def _is_count(x: Tensor) -> bool:
    """Whether it is made of a comparison's bools, so that its sum is small."""
    node = x.value.producer()
    source = node and node.op_type == "Cast" and node.inputs[0] and node.inputs[0].producer()
    return bool(source and source.op_type.startswith(("Less", "Greater", "Equal", "Not", "And", "Or", "Xor", "Is")))


@replaces("ReduceProd", "i4 i8")
def _product(operation: Operation, x: Tensor, *_: Tensor) -> Tensor:
    for axis in _axes(operation):
        x = _product_along(_padded(x, axis, 1), axis)
    return _kept(operation, x)


def _product_along(x: Tensor, axis: int) -> Tensor:
    count = op("Gather", op("Shape", x), cast(axis, INT64), shape=())
    return repeat(count, lambda k, product: (product * _taken(x, k, axis),), _taken(x, 0, axis))[0]


@replaces("Pow", "i4 i8")
def _power(_: Operation, base: Tensor, exponent: Tensor) -> Tensor | None:
    """By squaring. A negative exponent is a uint64 with its top bit set."""
    if exponent.dtype.kind == "f":
        return None
    if exponent.constant is not None and not exponent.ndim and (number := int(exponent.constant)) > 0:
        return functools.reduce(lambda x, digit: x * x * base if digit == "1" else x * x, f"{number:b}"[1:], base)
    exponent = cast(exponent, np.dtype(np.uint64))
    highest = op("ReduceMax", cast(exponent, FLOAT64), shape=(), keepdims=0)
    digits = cast(op("Log", maximum(highest, 1)) / math.log(2) + 1.5, INT64)

    def step(_: object, result: Tensor, square: Tensor, rest: Tensor) -> tuple[Tensor, ...]:
        return (
            where(cast(rest & 1, BOOL), result * square, result),
            square * square,
            op("Div", rest, cast(2, rest.dtype)),
        )

    ones = where(equal(exponent, exponent) | equal(base, base), cast(1, base.dtype), base)
    return repeat(digits, step, ones, base, exponent)[0]


@replaces("Mod", "i8 u8")
def _remainder(operation: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    return a - op("Div", a, b) * b if operation.attributes.get("fmod") else None


@replaces("Range", "i8")
def _range(operation: Operation, start: Tensor, stop: Tensor, step: Tensor) -> Tensor | None:
    if (shapes.known(start), shapes.known(step)) == (0, 1):
        return None
    if shapes.known(step) == 1:
        return operation.emit(cast(0, INT64), stop - start)[0] + start
    return operation.emit(cast(0, INT64), -((start - stop) // step), cast(1, INT64))[0] * step + start


# The vector code of onnxruntime 1.30 compares the low halves of two int64 as if they had signs.


@replaces("Max Min", "i8")
def _extreme(operation: Operation, *operands: Tensor) -> Tensor | None:
    if not operation.outputs[0].shape:
        return None
    return functools.reduce(lambda a, b: where(a > b if operation.op_type == "Max" else a < b, a, b), operands)


@replaces("Sign", "i8")
def _sign(_: Operation, x: Tensor) -> Tensor:
    return cast(x > 0, INT64) - cast(x < 0, INT64)


@replaces("ReduceMax ReduceMin", "i8")
def _reduced_extreme(operation: Operation, x: Tensor, *axes: Tensor) -> Tensor:
    def reduced(half: Tensor, **attributes: int) -> Tensor:
        attributes = {**operation.attributes, **attributes}
        return op(operation.op_type, half, *axes, dtype=INT32, shape=(None,), **attributes)

    rest = x & (2**32 - 1)
    high, low = cast(op("Div", x - rest, cast(2**32, INT64)), INT32), cast(rest - 2**31, INT32)
    low = where(
        equal(high, reduced(high, keepdims=1)), low, -(2**31) if operation.op_type == "ReduceMax" else 2**31 - 1
    )
    return cast(reduced(high), INT64) * 2**32 + (cast(reduced(low), INT64) + 2**31)


@replaces("Cast", "f2 f4 f8")
def _truncated(operation: Operation, x: Tensor) -> Tensor | None:
    """By way of a wide integer, whose low bits are kept. A direct cast of what does not fit is up to the machine."""
    dtype = operation.outputs[0].dtype
    if dtype.kind not in "iu" or dtype.itemsize == 8 or dtype == INT32:
        return None
    return cast(cast(x, INT64 if dtype.itemsize == 4 else INT32), dtype)
