"""Calls of libraries: the products that a GEMM computes, and the strategies that can call no library."""

from __future__ import annotations

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, magnitude
from cudaep._devices.cuda.gemm import is_for_cublas
from cudaep._dtypes import FLOATS
from cudaep._primitives import Dim, dims

_FEWEST_TERMS = 1 << 19
"""No device gives a smaller product to its library. Above this, each has a rule of its own."""


def product_axes(a: Access, b: Access, result: Access, kept: list[int]) -> tuple[bool, list[list[int]]]:
    """Whether a product's factors trade places, and then the axes of its batch, its rows and its columns.

    The first factor alone varies along the rows, and the second alone along the columns. They trade places if the
    result would otherwise be contiguous along the rows.
    """
    if is_swapped := any(result.stride(axis) == 1 and b.stride(axis) == 0 for axis in kept):
        a, b = b, a
    rows = [axis for axis in kept if b.stride(axis) == 0]
    columns = [axis for axis in kept if a.stride(axis) == 0 and axis not in rows]
    return is_swapped, [[axis for axis in kept if axis not in rows + columns], rows, columns]


def gemm(product: s.Stage) -> s.Call | None:
    """The call that does a product's stage as one strided batched GEMM, if its operands lie as a BLAS takes them.

    Its operands are A, B and the result, with strides for the batch, the rows and the columns. Its sizes are the
    batch, the result's rows and columns, and the depth.
    """
    reduction = product.reduction
    assert reduction is not None and isinstance(reduction.target, Access)
    result, terms = reduction.target, dims.bounds(dims.product(product.extents))[1]
    if terms < _FEWEST_TERMS or result.buffer.dtype not in FLOATS or any(x.op != "load" for x in reduction.value.args):
        return None
    (a, b), extents = (x.access for x in reduction.value.args), product.collapsed()
    kept, summed = ([axis for axis in extents if (axis in reduction.axes) == is_summed] for is_summed in (False, True))
    is_swapped, (of_both, of_a, of_b) = product_axes(a, b, result, kept)
    a, b = (b, a) if is_swapped else (a, b)
    groups = of_both, of_a, of_b, summed
    if any(len(group) > 1 for group in groups) or not of_b or not summed:
        return None
    batch, rows = (group[0] if group else None for group in groups[:2])
    (columns,), (depth,) = of_b, summed

    def extent(axis: int | None) -> Dim:
        return 1 if axis is None else extents[axis]

    operands, valid = [], []
    for access, down, across in ((a, rows, depth), (b, depth, columns), (result, rows, columns)):
        between, step = 0 if batch is None else access.stride(batch), access.stride(across)
        pitch = (extent(across) if step == 1 else 1) if down is None else access.stride(down)
        # The rows are contiguous, or else a factor's columns are, and they do not overlap.
        if step == 1:
            valid.append(pitch >= extent(across))
        elif pitch == 1 and access is not result:
            valid.append(step >= extent(down))
        else:
            return None
        valid.append(between >= 0)
        operands.append(s.LibraryOperand(access.buffer, access.start, (between, pitch, step)))
    sizes = tuple(map(extent, (batch, rows, columns, depth)))
    return s.Call("gemm", operands, sizes, dims.all_of(*valid), product)


def drop_calls(program: s.Block) -> None:
    """Replace each call by its fallback, as a persistent kernel must."""
    s.edit(program, lambda statement: s.stage_of(statement) or statement)


def suits_cublas(call: s.Call) -> bool:
    """Whether a staged program would hand a call to cuBLAS, at typical sizes."""
    return is_for_cublas(*map(magnitude, call.sizes))
