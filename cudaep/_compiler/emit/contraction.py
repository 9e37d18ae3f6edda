"""Recognising a stage as a sum of products, and as the matrix product that a BLAS computes."""

from __future__ import annotations

from typing import NamedTuple

from cudaep._compiler.emit.nest import Axis, Nest
from cudaep._compiler.lower.expressions import ATOMS, Access, Buffer
from cudaep._dtypes import FLOATS
from cudaep._primitives import Dim, dims


class Contraction(NamedTuple):
    """`a` alone varies along `rows`, and `b` alone along `columns`, which the result is contiguous along if any.

    Unless it is `fused`, the products are another node's results, which must be rounded.
    """

    a: Access
    b: Access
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
    factors, result = reduction.value.args, reduction.target
    if not isinstance(result, Access) or reduction.value.dtype not in FLOATS or not nest.reduced:
        return None
    if any(factor.op != "load" or factor.args for factor in factors):
        return None
    a, b = (factor.access for factor in factors)
    if any(result.stride(axis.number) == 1 and b.stride(axis.number) == 0 for axis in nest.kept):
        a, b = b, a
    rows = [axis for axis in nest.kept if b.stride(axis.number) == 0]
    columns = [axis for axis in nest.kept if a.stride(axis.number) == 0 and axis not in rows]
    batch = [axis for axis in nest.kept if axis not in rows + columns]
    return Contraction(a, b, result, batch, rows, columns, nest.reduced, reduction.fused)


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
    batch, rows, columns, depth = (group[0] if group else None for group in groups)
    operands, valid = [], []
    for access, down, across in ((found.a, rows, depth), (found.b, depth, columns), (found.result, rows, columns)):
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
        start = dims.substitute(access.offset, dict.fromkeys(ATOMS, 0))
        operands.append(Operand(access.buffer, start, between, pitch, step))
    extents = [axis.extent if axis else 1 for axis in (batch, rows, columns, depth)]
    return Gemm(
        operands[0], operands[1], operands[2], extents[0], extents[1], extents[2], extents[3], dims.all_of(*valid)
    )
