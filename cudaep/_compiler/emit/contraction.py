"""Recognising a stage as a sum of products, and as the matrix product that a BLAS computes."""

from __future__ import annotations

from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Nest
from cudaep._compiler.lower.expressions import Access, Buffer, Expr, walk
from cudaep._dtypes import BOOL, FLOATS, INT32
from cudaep._primitives import Dim, dims

_CONVERSIONS = frozenset({"load", "literal", "cast", "add", "subtract", "multiply"})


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
    fused: bool


def contraction(nest: Nest) -> Contraction | None:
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
    if any(result.stride(axis.number) == 1 and b.stride(axis) == 0 for axis in nest.kept):
        a, b = b, a
    rows = [axis for axis in nest.kept if b.stride(axis) == 0]
    columns = [axis for axis in nest.kept if a.stride(axis) == 0 and axis not in rows]
    batch = [axis for axis in nest.kept if axis not in rows + columns]
    return Contraction(a, b, result, batch, rows, columns, nest.reduced, reduction.is_product)


def _factor(nest: Nest, value: Expr, may_convert: bool) -> Factor | None:
    nodes = walk([value])
    loads = [node.access for node in nodes if node.op == "load"]
    if (
        not loads
        or any(x.indirect for x in loads)
        or any(node.op not in _CONVERSIONS or node.dtype == BOOL for node in nodes)
    ):
        return None
    varying = [{axis for axis in nest.axes if x.stride(axis.number) != 0} for x in loads]
    everywhere = set().union(*varying)
    main = next((x for x, axes in zip(loads, varying, strict=True) if axes == everywhere), None)
    if main is None or not (value.op == "load" or (may_convert and main.buffer.dtype.itemsize < value.dtype.itemsize)):
        return None
    return Factor(value, main)


class Operand(NamedTuple):
    """A batch of matrices. Strides are in elements."""

    buffer: Buffer
    offset: Dim
    batch_stride: Dim
    row_stride: Dim
    column_stride: Dim


class Gemm(NamedTuple):
    """`is_valid` says that the rows of each operand, or its columns, are contiguous and do not overlap."""

    a: Operand
    b: Operand
    result: Operand
    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    is_valid: Dim


def gemm(found: Contraction) -> Gemm | None:
    groups = found.batch, found.rows, found.columns, found.depth
    if any(len(group) > 1 for group in groups) or not found.columns or not found.fused:
        return None
    if found.result.buffer.dtype not in FLOATS or any(x.value.op != "load" for x in (found.a, found.b)):
        return None
    batch, rows, columns, depth = (group[0] if group else None for group in groups)
    operands, valid = [], []
    for access, down, across in (
        (found.a.access, rows, depth),
        (found.b.access, depth, columns),
        (found.result, rows, columns),
    ):
        assert across is not None
        between = access.stride(batch.number) if batch else 0
        step = access.stride(across.number)
        pitch = access.stride(down.number) if down else across.extent if step == 1 else 1
        if step == 1:
            valid.append(pitch >= across.extent)
        elif pitch == 1 and access is not found.result:
            valid.append(step >= (down.extent if down else 1))
        else:
            return None
        valid.append(between >= 0)
        operands.append(Operand(access.buffer, access.start, between, pitch, step))
    extents = [axis.extent if axis else 1 for axis in (batch, rows, columns, depth)]
    return Gemm(
        operands[0], operands[1], operands[2], extents[0], extents[1], extents[2], extents[3], dims.all_of(*valid)
    )
