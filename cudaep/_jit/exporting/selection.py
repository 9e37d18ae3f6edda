"""The rules for operators that sort, find, repeat or scatter elements."""

from __future__ import annotations

import math

import numpy as np

from cudaep._dtypes import BOOL, INT64
from cudaep._jit.exporting.floats import nans_of
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.exporting.optimiser import may_fold
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, constant, op, where
from cudaep._jit.trace import current


@replaces("ScatterND", "i1 u1 i2 u2 i4 u4 i8 u8 f4 f8")
def _scatter(operation: Operation, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """Its threads lose updates to one element, which those of ScatterElements do not. Both kernels skip NaN."""
    reduction = operation.attributes.get("reduction", "none")
    has_nans = x.dtype.kind == "f" and reduction in ("max", "min")
    if reduction == "none" or (operation.has_ranks and set(indices.shape[:-1]) <= {1} and not has_nans):
        return None

    def flat(y: Tensor) -> Tensor:
        return op("Reshape", y, shapes.integers([-1]), shape=(None,))

    lengths = op("Shape", x).value
    numbers = op("Reshape", shapes.arange(0, op("Size", x, dtype=INT64, shape=())), lengths, allowzero=1)
    positions = flat(op("GatherND", numbers, indices.value))
    x, updates = flat(x), flat(updates)
    found = op("ScatterElements", x, positions, updates, reduction=reduction)
    if has_nans:
        found = where(
            op("ScatterElements", nans_of(x), positions, nans_of(updates), reduction="max") > 0, math.nan, found
        )
    return op("Reshape", found, lengths, allowzero=1)


@replaces("TopK", "i1 u1 i4 i8 f4 f8")
def _top(operation: Operation, x: Tensor, count: Tensor) -> tuple[Tensor, ...] | None:
    axis = operation.attributes.get("axis", -1)
    if not operation.has_ranks or (x.dtype.kind != "f" and all(x.shape)):
        return None

    def top() -> tuple[Tensor, ...]:
        return _top_of_floats(operation, x, axis) if x.dtype.kind == "f" else operation.emit()

    def nothing() -> tuple[Tensor, ...]:
        values = op("Slice", x, shapes.integers([0]), count.value, shapes.integers([axis]))
        return values, cast(values, INT64)

    # onnxruntime 1.30 divides by the number of rows.
    return operation.unless_empty([n for k, n in enumerate(shapes.lengths(x)) if k != axis % x.ndim], top, nothing)


def _top_of_floats(operation: Operation, x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Two stable sorts make NaN larger than infinity."""

    def gathered(source: Tensor, indices: Tensor) -> Tensor:
        return op("GatherElements", source, indices.value, axis=axis)

    nans, whole = nans_of(x), op("Gather", op("Shape", x), shapes.integers([axis]))
    order = operation.emit(where(nans > 0, math.inf, x), whole, sorted=1)[1]
    order = gathered(order, operation.emit(gathered(nans, order))[1])
    return gathered(x, order), order


@replaces("Unique", "f4 f8")
def _unique(operation: Operation, x: Tensor) -> tuple[Tensor, ...]:
    """NaN spoils the kernel's order, so it gets each element's rank, of which NaN has the last."""
    nans = nans_of(x)
    ranks = current().builder.node("Unique", [where(nans > 0, math.inf, x).value], 3).outputs[2]
    keys = op("Reshape", ranks, op("Shape", x), dtype=INT64, allowzero=1) + nans
    _, first, *others = operation.emit(keys)
    return op("Gather", x, first.value, axis=operation.attributes["axis"]), first, *others


@replaces("Expand", "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8")
def _expand(operation: Operation, x: Tensor, lengths: Tensor) -> Tensor | None:
    """The optimiser drops one that takes a length from 1 to 0, unless it also adds an axis."""
    if not operation.has_ranks or x.ndim < operation.outputs[0].ndim or {1, None}.isdisjoint(x.shape):
        return None
    if not may_fold(lengths.value) or (lengths.constant is not None and lengths.constant.all()):
        return None
    ones = constant(np.ones(x.ndim + 1 - (lengths.shape[0] or 0), INT64))
    return op("Squeeze", *operation.emit(x, shapes.concatenate([ones, lengths], 0)), shapes.integers([0]))


@replaces("Where", "?")
def _where(operation: Operation, mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """onnxruntime has no kernel for bools."""
    return (mask & a) | (~mask & b)


@replaces("NonZero", "i1 i2 u2 u4 u8 f2 f8")
def _nonzero(operation: Operation, x: Tensor) -> tuple[Tensor, ...]:
    return operation.emit(cast(x, BOOL))
