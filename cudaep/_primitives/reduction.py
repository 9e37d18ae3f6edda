"""Primitives that combine elements. Half-precision operands are accumulated in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudaep._dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, NUMBERS, UINT8, DType, extremes, widened
from cudaep._errors import OperandError
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim
from cudaep._primitives.elementwise import apply, cast, equal, where
from cudaep._primitives.guards import normalize_axes, normalize_axis, refine, require, require_rank, same_dim
from cudaep._primitives.movement import broadcast_shapes, broadcast_to, full, squeeze, unsqueeze


def identity(op: str, dtype: DType) -> Any:
    """What a reduction of no elements gives."""
    low, high = extremes(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[op]


def _widen(x: Tensor) -> Tensor:
    return cast(x, INT32 if x.dtype == BOOL else widened(x.dtype))


def reduce(op: str, x: Tensor, axes: Sequence[Dim] | None = None, keepdims: bool = False) -> Tensor:
    """Reduce with "add", "multiply", "minimum" or "maximum" over `axes`; None means all. The type is kept."""
    gone = tuple(range(x.rank)) if axes is None else tuple(sorted(normalize_axes(axes, x.rank)))
    shape = tuple(dim for axis, dim in enumerate(x.shape) if axis not in gone)
    if 0 in x.shape:
        result = full(shape, identity(op, x.dtype), x.dtype)
    elif all(x.shape[axis] == 1 for axis in gone):
        result = squeeze(x, gone)
    else:
        result = current().reduce(op, _widen(x), gone, shape)
        # A maximum over a run-time length of 0 is the lowest int32, which must be False.
        result = result > 0 if x.dtype == BOOL else cast(result, x.dtype)
    return unsqueeze(result, gone) if keepdims else result


def argreduce(op: str, x: Tensor, axis: int) -> Tensor:
    """The first position along `axis`, which goes, of the "minimum" or "maximum", or of a NaN."""
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis] > 0, "axis {} of {} is empty, so it has no {}", axis, x, op)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return full(shape, 0, INT64) if 0 in shape else current().argreduce(op, _widen(x), axis, shape)


def cumulative(op: str, x: Tensor, axis: int) -> Tensor:
    """The inclusive running "add" or "multiply" along `axis`. Floats go through float64, or it would drift."""
    axis = normalize_axis(axis, x.rank)
    wide = cast(x, FLOAT64) if x.dtype in FLOATS else _widen(x)
    return x if 0 in x.shape else cast(current().cumulative(op, wide, axis), x.dtype)


def mended_product(direct: Tensor, x: Tensor, add: Callable[[Tensor], Tensor], counter: DType) -> Tensor:
    """A `direct` product of the floats `x`, or where that has overflowed, the one that their logarithms give.

    Lanes and threads each take a part, which may overflow though the whole does not. `add` sums what the product
    multiplies, and the negative factors are counted in the type `counter`.
    """
    size = apply("exp", add(apply("log", apply("absolute", x))))
    is_negative = cast(add(cast(x < 0, counter)) & 1, BOOL)
    found = apply("absolute", direct)
    is_right = ((found > 0) & (found < math.inf)) | equal(found, size)
    return where(is_right, direct, where(is_negative, -size, size))


def argsort(x: Tensor, count: Dim, descending: bool) -> Tensor:
    """The positions of the first `count` elements of the last axis in sorted order. Stable; NaN is the largest."""
    length = x.shape[normalize_axis(-1, x.rank)]
    require(dims.all_of(count >= 0, count <= length), "cannot take the top {} of {} elements", count, length)
    shape = (*x.shape[:-1], count)
    return full(shape, 0, INT64) if 0 in shape else current().argsort(_widen(x), count, descending)


def dot(a: Tensor, b: Tensor, batch: int, contracted: int, accumulator: DType | None = None) -> Tensor:
    """The product of [B..., M..., K...] and [B..., K..., N...], which is [B..., M..., N...], for so many B and K axes.

    With an `accumulator`, that is the type of the terms, of their sum and of the result. The operands may be narrower.
    They are of one type, or one is int8 and the other uint8, which is what processors multiply into int32.
    """
    message = "cannot multiply {} by {}"
    ranks_fit = min(a.rank, b.rank) >= batch + contracted
    are_bytes = {a.dtype, b.dtype} == {INT8, UINT8} and accumulator == INT32
    require(ranks_fit and (a.dtype == b.dtype or are_bytes) and a.dtype in NUMBERS, message, a, b)
    rows, columns = a.shape[batch : a.rank - contracted], b.shape[batch + contracted :]
    ours = a.shape[:batch] + a.shape[a.rank - contracted :]
    shared = [same_dim(x, y, message, a, b) for x, y in zip(ours, b.shape, strict=False)]
    a, b = refine(a, [*shared[:batch], *rows, *shared[batch:]]), refine(b, [*shared, *columns])
    shape = (*shared[:batch], *rows, *columns)
    require_rank(len(shape))
    dtype = a.dtype if accumulator is None else accumulator
    if 0 in a.shape or 0 in b.shape:
        return full(shape, 0, dtype)
    return cast(current().dot(a, b, batch, contracted, widened(dtype), shape), dtype)


def block_dot(a: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """The float32 product of [M, K] and weights [K, N] of 2, 4 or 8 bits, which are quantised in blocks along K.

    `packed` is uint8[N, blocks, bytes], lowest bits first. A block's length is a power of two, and 16 or more.
    `scales` is float32[N, blocks], and `zeros` uint8[N, blocks], or None for the middle of the range.
    """
    shape, operands = (a.shape[0], packed.shape[0]), [a, packed, scales, *([] if zeros is None else [zeros])]
    return full(shape, 0, FLOAT32) if 0 in (*shape, a.shape[1]) else current().block_dot(operands, bits, shape)


def matmul(a: Tensor, b: Tensor, accumulator: DType | None = None) -> Tensor:
    """The product as NumPy's `matmul` broadcasts it."""
    if not (a.rank and b.rank):
        raise OperandError(f"cannot multiply {a} by {b}: a scalar is no matrix")
    if b.rank <= 2:
        return dot(a, b, 0, 1, accumulator)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b, accumulator), [-2])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])
    return dot(a, b, len(batch), 1, accumulator)
