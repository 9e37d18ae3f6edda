"""Calls of the CPU's own libraries of products, which `cudaep/_devices/cpu/gemm/` holds.

Their sizes are how many axes the batch, the rows, the columns and the depth have, and then each of those axes: its
extent, and its strides in A, B and the result. So one call also takes a convolution's windows as they lie.
"""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, magnitude
from cudaep._compiler.lower.libraries import product_axes
from cudaep._dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT8, INT32, UINT8
from cudaep._primitives import Dim, Shape, dims

_TYPES = {
    *((FLOAT32, weights, FLOAT32) for weights in (FLOAT32, *HALVES)),
    (FLOAT64, FLOAT64, FLOAT64),
    (UINT8, INT8, INT32),
    (INT8, UINT8, INT32),
}
"""Those of A, B and the result. A library is named after B's."""

_LONGEST_DEPTH, _MANY_ROWS = 1 << 16, 64
"""The library adds runs of 256 terms into its result. A longer sum is left to a stage, unless that would be slow."""


def call(product: s.Stage) -> s.Call | None:
    """The call that does a product's stage, if its factors are elements in memory and its result has dense columns."""
    reduction = product.reduction
    assert reduction is not None and isinstance(reduction.target, Access)
    result, extents = reduction.target, product.collapsed()
    factors = [x.args[0] if x.op == "cast" else x for x in reduction.value.args]
    if any(x.op != "load" for x in factors):
        return None
    a, b = (x.access for x in factors)
    is_swapped, (batch, rows, columns) = product_axes(a, b, result, [k for k in extents if k not in reduction.axes])
    a, b = (b, a) if is_swapped else (a, b)
    if (a.buffer.dtype, b.buffer.dtype, result.buffer.dtype) not in _TYPES:
        return None
    dense: list[int] = []
    while found := [k for k in columns if result.stride(k) == dims.product(extents[j] for j in dense)]:
        dense.insert(0, columns.pop(columns.index(found[0])))
    if not dense:
        return None
    depth = sorted(extents.keys() & reduction.axes, key=lambda k: -magnitude(a.stride(k)))
    groups = [
        [(extents[k], a.stride(k), b.stride(k), result.stride(k)) for k in x]
        for x in (batch + columns, rows, dense, depth)
    ]
    is_any_depth = result.buffer.dtype not in FLOATS or magnitude(dims.product(extents[k] for k in rows)) >= _MANY_ROWS
    is_valid = is_any_depth or dims.product(extents[k] for k in depth) <= _LONGEST_DEPTH
    operands = [s.LibraryOperand(x.buffer, x.start, ()) for x in (a, b, result)]
    return None if is_valid == 0 else s.Call(f"gemm_{b.buffer.dtype}", operands, sizes(groups), is_valid, product)


def sizes(groups: Sequence[Sequence[tuple[Dim, Dim, Dim, Dim]]]) -> Shape:
    """A call's sizes, from the axes of its batch, rows, columns and depth."""
    return (*map(len, groups), *(dim for group in groups for axis in group for dim in axis))
