"""Recording a product: as scalars if it is tiny, and with as much of its work outside the loop as can be."""

from __future__ import annotations

import functools
import math
from typing import Any

from cudaep import _primitives as p
from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import Folder, is_converted
from cudaep._compiler.trace.ir import PACK_LIMIT, Op, View, traced
from cudaep._dtypes import FLOAT32, FLOATS, HALVES, NUMBERS, DType
from cudaep._primitives import Shape, Tensor, dims
from cudaep._primitives import eager_rules as rules

_MOST_SCALAR_TERMS, _ROWS_AT_FULL_SPEED = 128, 16
_MOST_USES_OF_NARROW, _CACHED_BYTES = 8, 1 << 20
"""A computed operand is widened first if its elements are each multiplied more often, or if it then fits a cache."""
_MOST_COPIED_ELEMENTS = 1 << 22
"""The most that a lifted product or a repacked operand may hold."""

_FEWEST_FILTERS, _FEWEST_WEIGHTS, _FEWEST_GATHERED_TERMS = 32, 1 << 15, 1 << 26
"""What makes a convolution large. Its weights stand in for its terms if those are known only at run time."""


def dot(
    builder: Builder,
    folder: Folder,
    a: Op,
    b: Op,
    batch: int,
    contracted: int,
    dtype: DType,
    shape: Any,
    is_gpu: bool,
) -> Tensor:
    """The product of `a` and `b`, summed in `dtype`. See `cudaep._primitives.dot`."""
    rule = functools.partial(rules.dot, batch=batch, contracted=contracted, shape=shape, dtype=dtype)
    if (folded := folder.fold(("dot", batch, contracted, dtype), [a, b], shape, rule)) is not None:
        return folded
    rows, columns = a.rank - batch - contracted, b.rank - batch - contracted
    depth_axes = range(len(shape), len(shape) + contracted)
    depth = dims.product(b.shape[batch : batch + contracted])
    count = dims.product(shape)
    # A GPU converts halves as it loads them, and cuBLAS takes them as they lie. Any device multiplies bytes.
    is_matrix = depth != 1 and not (isinstance(count, int) and count <= PACK_LIMIT)
    if not (is_matrix and (a.dtype != b.dtype or (is_gpu and a.dtype in HALVES and dtype == FLOAT32))):
        a, b = _widened(builder, a, dtype), _widened(builder, b, dtype)
    if _is_tiny(a, b, count, depth):
        left = views.grid(builder, a).reshape(math.prod(map(int, shape[:batch])), -1, int(depth))
        right = views.grid(builder, b).reshape(len(left), int(depth), -1)
        pairs = ((row, column) for m, n in zip(left, right, strict=True) for row in m for column in n.T)
        sums = [_sum_of_products(builder, *pair) for pair in pairs]
        return views.pack(builder, sums, shape)
    if count == 1 or depth == 1:
        wide_a = p.unsqueeze(a, range(batch + rows, batch + rows + columns))
        order = [*range(batch), *range(batch + contracted, b.rank), *range(batch, batch + contracted)]
        return p.reduce("add", wide_a * p.unsqueeze(p.transpose(b, order), range(batch, batch + rows)), depth_axes)
    may_lift = not batch and (is_gpu or not _is_at_full_speed(b, dims.product(shape[:rows])))
    if may_lift and (lifted := _lift(builder, a, b, contracted, dtype, shape)) is not None:
        return lifted
    a = _narrowed(builder, a, dims.product(shape[batch + rows :]))
    b = _narrowed(builder, b, dims.product(shape[batch : batch + rows]))
    if is_gpu and contracted > 1 and _is_worth_gathering(b, dims.product(shape[batch : batch + rows]), depth, folder):
        b = builder.add("dense", [b], "on every trip", b.dtype, b.shape)
    elif any(dim != 1 for dim in shape[batch + rows :]):
        b = _repack(builder, b, a)
    elif a.level < b.level and not is_converted(a):
        order = [*range(batch), *range(batch + rows, a.rank), *range(batch, batch + rows)]
        packed = _repack(builder, traced(p.transpose(a, order)), b)
        a = traced(p.transpose(packed, [order.index(axis) for axis in range(a.rank)]))
    return builder.add("dot", [a, b], (batch, contracted), dtype, shape)


def _widened(builder: Builder, x: Op, dtype: DType) -> Op:
    """An operand in the type of the sum. A view that repeats elements, as windows do, is taken after the cast."""
    if x.dtype == dtype or x.kind != "view" or not _overlaps(x.detail):
        return traced(p.cast(x, dtype))
    return views.view(builder, traced(p.cast(x.args[0], dtype)), x.shape, x.detail.axes, x.detail.offsets)


def _overlaps(view: View) -> bool:
    sources = [axis[0] for axis in view.axes if axis]
    return len(set(sources)) < len(sources)


def _narrowed(builder: Builder, x: Op, uses: dims.Dim) -> Op:
    """An operand in the form in which the product converts it on load, if that saves memory traffic."""
    source = x.args[0] if x.kind == "view" else x
    if is_converted(x):
        return _viewed_inside(builder, source, x) if x.kind == "view" else x
    if source.kind != "map" or source.detail != "cast":
        return x
    (narrow,) = source.args
    is_widening = narrow.dtype in NUMBERS and narrow.dtype.itemsize < x.dtype.itemsize
    is_large = source.count * x.dtype.itemsize > _CACHED_BYTES
    is_streamed = is_large and isinstance(uses, int) and uses <= _MOST_USES_OF_NARROW
    if not is_widening or not (is_streamed or is_converted(source)):
        return x
    return narrow if source is x else views.view(builder, narrow, x.shape, x.detail.axes, x.detail.offsets)


def _viewed_inside(builder: Builder, x: Op, view: Op) -> Op:
    """A converted weight with `view` taken of its constants, which lowering can then lay out as it likes."""
    if x.kind == "view":
        x = _viewed_inside(builder, x.args[0], x)
    if x.kind != "map":
        return views.view(builder, x, view.shape, view.detail.axes, view.detail.offsets)
    return builder.add("map", [_viewed_inside(builder, arg, view) for arg in x.args], x.detail, x.dtype, view.shape)


def _is_worth_gathering(windows: Op, filters: dims.Dim, depth: dims.Dim, folder: Folder) -> bool:
    """Whether a convolution repays a copy of its windows as the columns of a matrix, which cuBLAS can then take."""
    if windows.kind != "view" or not isinstance(filters, int) or not isinstance(depth, int):
        return False
    size = dims.product(windows.shape)
    is_large = size * filters >= _FEWEST_GATHERED_TERMS if isinstance(size, int) else filters * depth >= _FEWEST_WEIGHTS
    return is_large and filters >= _FEWEST_FILTERS and p.assume(size <= folder.room // windows.dtype.itemsize)


def _is_tiny(a: Op, b: Op, count: dims.Dim, depth: dims.Dim) -> bool:
    if not (isinstance(count, int) and isinstance(depth, int)) or count > PACK_LIMIT:
        return False
    return count * depth <= (_MOST_SCALAR_TERMS if "pack" in (a.kind, b.kind) else PACK_LIMIT)


def _sum_of_products(builder: Builder, row: list[Op], column: list[Op]) -> Op:
    total = traced(row[0] * column[0])
    for x, y in zip(row[1:], column[1:], strict=True):
        term = traced(x * y)
        # The product may have been folded, or be one of its factors.
        if term.dtype in FLOATS and term.value is None and term is not x and term is not y:
            total = builder.add("map", [x, y, total], "fma", term.dtype, ())
        else:
            total = traced(total + term)
    return total


def _repack(builder: Builder, weights: Op, other: Op) -> Op:
    """An aligned copy of weights from outside the loop, made once, in the order in which the product reads them."""
    repeats = weights.kind == "view" and any(
        d != 1 and a is None for d, a in zip(weights.shape, weights.detail.axes, strict=True)
    )
    invariant = weights.level < other.level
    is_known = weights.value is not None or is_converted(weights)
    if is_known or repeats or not invariant or weights.count > _MOST_COPIED_ELEMENTS:
        return weights
    return builder.add("dense", [weights], None, weights.dtype, weights.shape)


def _is_at_full_speed(weights: Op, rows: dims.Dim) -> bool:
    """Whether one trip's product keeps a CPU busy. Lifting it would then only send its results through memory."""
    are_cached = weights.count * weights.dtype.itemsize <= _CACHED_BYTES // 4
    return are_cached and isinstance(rows, int) and rows >= _ROWS_AT_FULL_SPEED


def _lift(builder: Builder, a: Op, b: Op, contracted: int, dtype: DType, shape: Shape) -> Tensor | None:
    """A product of a scanned input, made for all trips at once.

    `x[trip] @ weights` on every trip is `(x @ weights)[trip]`: one large product, before the loop.
    """
    body, loop = builder.region, builder.region.loop
    if loop is None or body.parent is None or loop.limit is None or a.kind != "view" or b.region is body:
        return None
    (source,), trip = a.args, loop.trip.as_dim()
    mapping: View = a.detail
    fixed = [*a.shape, *b.shape, *(0 if o == trip else o for o in mapping.offsets), *(s[1] for s in mapping.axes if s)]
    if source.region is body or mapping.offsets.count(trip) != 1 or not dims.is_static(fixed):
        return None
    axis = mapping.offsets.index(trip)
    length, per_trip = source.shape[axis], int(dims.product(shape))
    # A constant limit beyond the input's end says that the loop means to stop early, where this would be wasted.
    stops_early = isinstance(loop.limit, int) and dims.less(length, loop.limit) is not False
    if stops_early or any(step and step[0] == axis for step in mapping.axes):
        return None
    rows = dims.maximum(dims.minimum(loop.limit, length), 0)
    with builder.inside(body.parent):
        fits = rows <= _MOST_COPIED_ELEMENTS // per_trip
        if not p.assume(fits):
            return None
        offsets = [0 if k == axis else offset for k, offset in enumerate(mapping.offsets)]
        everything = views.view(builder, source, (rows, *a.shape), [(axis, 1), *mapping.axes], offsets)
        product = p.dot(everything, b, 0, contracted, dtype)
    return p.pick(product, 0, trip)
