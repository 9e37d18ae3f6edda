"""Calls of libraries: the products that a GEMM computes, and the rounding of its result."""

from __future__ import annotations

from collections import defaultdict

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, Buffer, Expr, magnitude
from cudaep._devices.cuda.gemm import is_for_cublas
from cudaep._dtypes import FLOAT32, FLOATS, HALVES, DType
from cudaep._primitives import Dim, dims

_FEWEST_TERMS = 1 << 19
"""No device gives a smaller product to its library. Above this, each has a rule of its own."""

_FEWEST_HALF_ROWS = 16
"""Fewer rows gain nothing from tensor cores, since the time goes into reading the other factor."""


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
    batch, the result's rows and columns, and the depth. The library is "gemm", or for factors of half precision
    "gemm_float16" or "gemm_bfloat16", which sum in float32.
    """
    reduction = product.reduction
    assert reduction is not None and isinstance(reduction.target, Access)
    result, terms = reduction.target, dims.bounds(dims.product(product.extents))[1]
    factors = reduction.value.args
    has_halves = result.buffer.dtype == FLOAT32 and all(x.op == "cast" and x.args[0].dtype in HALVES for x in factors)
    factors = tuple(x.args[0] for x in factors) if has_halves else factors
    are_loads = all(x.op == "load" and x.dtype == factors[0].dtype for x in factors)
    if terms < _FEWEST_TERMS or result.buffer.dtype not in FLOATS or not are_loads:
        return None
    (a, b), extents = (x.access for x in factors), product.collapsed()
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
    if not has_halves:
        return s.Call("gemm", operands, sizes, dims.all_of(*valid), product)
    is_valid = dims.all_of(*valid, *(size >= _FEWEST_HALF_ROWS for size in sizes[1:3]))
    return None if is_valid == 0 else s.Call(f"gemm_{a.buffer.dtype}", operands, sizes, is_valid, product)


def round_in_calls(program: s.Block) -> None:
    """Have each GEMM of halves round its own result, where every reader would otherwise begin with that."""
    readers: defaultdict[s.Resource, list[s.Statement]] = defaultdict(list)
    for statement in s.every(program):
        for resource in statement.reads | statement.writes:
            readers[resource].append(statement)
    halves: dict[Buffer, Buffer] = {}
    for call in (x for x in s.every(program) if isinstance(x, s.Call) and x.operands[0].buffer.dtype != x.dtype):
        result, half = call.operands[-1].buffer, call.operands[0].buffer.dtype
        others = [x for x in readers[result] if x is not call and not isinstance(x, s.Reserve)]
        if all(_only_rounds(x, result, half) for x in others):
            halves[result] = Buffer("temporary", half, result.size and result.size // 2)

    def changed(statement: s.Statement) -> s.Statement | None:
        if halves.keys().isdisjoint(statement.reads | statement.writes):
            return statement
        if isinstance(statement, s.Reserve):
            return s.Reserve(halves[statement.buffer], statement.shape, statement.fresh)
        renamed = statement.renamed(lambda buffer: halves.get(buffer, buffer))
        return _as_copy(renamed.rewritten(_without_idle_cast)) if isinstance(renamed, s.Stage) else renamed

    if halves:
        s.edit(program, changed)


def _only_rounds(statement: s.Statement, result: Buffer, half: DType) -> bool:
    """Whether a statement is a stage that does nothing with a buffer's elements but round them."""

    def is_element(node: Expr) -> bool:
        return node.op == "load" and node.access.buffer is result

    if type(statement) is not s.Stage or result in statement.writes or any(map(is_element, statement.values)):
        return False
    users = (node for node in statement.nodes if any(map(is_element, node.args)))
    return all(node.op == "cast" and node.dtype == half for node in users)


def _without_idle_cast(node: Expr) -> Expr:
    return e.apply("cast", node.dtype, *node.args) if node.op == "cast" else node


def _as_copy(stage: s.Stage) -> s.Statement:
    """A stage that moves a whole buffer to the same offsets of another as a copy, which memory planning can remove."""
    if len(stage.stores) != 1 or stage.reduction or stage.stores[0].combine or stage.stores[0].value.op != "load":
        return stage
    target, source = stage.stores[0].access, stage.stores[0].value.access
    is_whole = target.buffer.size == source.buffer.size == dims.product(stage.extents) * target.buffer.dtype.itemsize
    if not is_whole or target.offset != source.offset or target.indirect or source.indirect:
        return stage
    return s.Copy(target.buffer, source.buffer, stage.extents, origins=stage.origins)


def suits_cublas(call: s.Call) -> bool:
    """Whether a staged program would hand a call to cuBLAS, at typical sizes."""
    return call.is_valid != 0 and is_for_cublas(*map(magnitude, call.sizes))
