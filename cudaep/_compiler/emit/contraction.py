"""Contractions: the stages that sum products, which both dialects compute in tiles."""

from __future__ import annotations

from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Nest
from cudaep._compiler.lower.expressions import Access, Expr, walk
from cudaep._compiler.lower.libraries import product_axes
from cudaep._compiler.lower.matrix_vector import IN_A_FACTOR
from cudaep._dtypes import BOOL, FLOATS, INT32
from cudaep._primitives import Dim


class Factor(NamedTuple):
    """One side of each term: the element at `access`, or that element widened, and perhaps scaled and shifted."""

    value: Expr
    access: Access

    def stride(self, axis: Axis) -> Dim:
        return self.access.stride(axis.number)


class Contraction(NamedTuple):
    """A stage that sums products along `depth`.

    `a` alone varies along `rows`, and `b` alone along `columns`, which the result is contiguous along if any.
    """

    a: Factor
    b: Factor
    result: Access
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    depth: list[Axis]


def contraction(nest: Nest) -> Contraction | None:
    """The stage as a contraction, if it is one."""
    reduction = nest.stage.reduction
    if reduction is None or nest.stage.stores or reduction.op != "add" or reduction.value.op != "multiply":
        return None
    dtype, result = reduction.value.dtype, reduction.target
    has_tiles = dtype in FLOATS or (dtype == INT32 and reduction.is_product)
    if not isinstance(result, Access) or not has_tiles or not nest.reduced:
        return None
    a, b = (_factor(nest, value, reduction.is_product) for value in reduction.value.args)
    if a is None or b is None:
        return None
    is_swapped, groups = product_axes(a.access, b.access, result, [axis.number for axis in nest.kept])
    a, b = (b, a) if is_swapped else (a, b)
    batch, rows, columns = ([axis for axis in nest.kept if axis.number in group] for group in groups)
    return Contraction(a, b, result, batch, rows, columns, nest.reduced)


def _factor(nest: Nest, value: Expr, may_convert: bool) -> Factor | None:
    """A side of the terms as a factor. Only a product's may be converted, and only from a narrower type."""
    nodes = walk([value])
    loads = [node.access for node in nodes if node.op == "load"]
    if (
        not loads
        or any(x.indirect for x in loads)
        or any(node.op not in IN_A_FACTOR or node.dtype == BOOL for node in nodes)
    ):
        return None
    varying = [{axis for axis in nest.axes if x.stride(axis.number) != 0} for x in loads]
    everywhere = set().union(*varying)
    main = next((x for x, axes in zip(loads, varying, strict=True) if axes == everywhere), None)
    if main is None or not (value.op == "load" or (may_convert and main.buffer.dtype.itemsize < value.dtype.itemsize)):
        return None
    return Factor(value, main)
