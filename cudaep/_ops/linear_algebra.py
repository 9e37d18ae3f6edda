"""Matrix products, determinants and inverses."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, INT64, INTEGERS, DType, HostArray, widened
from cudaep._graph import Node
from cudaep._ops.operands import expect_one_type, expect_rank, on_floats, scaled, transposed
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._primitives import Dim, Tensor, Term, dims

_MOST_BYTES_IN_REGISTERS = 200
"""A matrix of up to this size is eliminated by straight-line code."""

_SHORT_ROW, _ROW_BITS = 16, 2**24 - 1


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return p.matmul(a, b)


@operator("Gemm", since=7)
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    dtype = expect_one_type(a, b, c)
    expect_rank(a, 1 if node.opset >= 29 else 2, "A", or_more=node.opset >= 29)
    expect_rank(b, 2, "B")
    a, b = transposed(a, node.attributes["transA"]), transposed(b, node.attributes["transB"])
    alpha, beta = node.attributes["alpha"], node.attributes["beta"]
    result = p.matmul(a, b, widened(dtype))
    # Integers stay exact unless a factor has to be applied.
    working = FLOAT64 if dtype in INTEGERS and (alpha != 1 or beta not in (0, 1)) else result.dtype
    result = scaled(p.cast(result, working), alpha)
    if c is not None and beta != 0:
        result = result + p.broadcast_to(scaled(p.cast(c, working), beta), result.shape)
    return p.cast(result, dtype)


def _square(x: Tensor) -> Tensor:
    """Square matrices, under one length for both of their axes."""
    expect_rank(x, 2, "the input", or_more=True)
    size = p.same_dim(x.shape[-2], x.shape[-1], "expected square matrices, found {}", x)
    return p.conform(x, [*x.shape[:-2], size, size], "the input")


def _fits_registers(size: Dim, dtype: DType) -> bool:
    return p.takes_formulas() and isinstance(size, int) and 0 < size * size * dtype.itemsize <= _MOST_BYTES_IN_REGISTERS


def _entries_first(x: Tensor) -> Tensor:
    return p.transpose(x, [x.rank - 2, x.rank - 1, *range(x.rank - 2)])


def _swap_if(condition: Term, rows: HostArray, i: int, k: int) -> None:
    for j, (upper, lower) in enumerate(zip(rows[k], rows[i], strict=True)):
        rows[k, j], rows[i, j] = upper.unless(condition, lower), lower.unless(condition, upper)


def _pivot(a: HostArray, k: int) -> list[tuple[Term, int, int]]:
    """Bring the largest of column `k`, from the diagonal down, to the diagonal. Give each swap and its condition."""
    swaps = []
    for i in range(k + 1, len(a)):
        swaps.append((a[k, k].apply("absolute").apply("less", a[i, k].apply("absolute")), i, k))
        _swap_if(swaps[-1][0], a, i, k)
    return swaps


def _small_det(a: HostArray) -> Term:
    product: Term = a[0, 0].cast(FLOAT64).literal(1)
    for k in range(len(a)):
        for is_swapped, _, _ in _pivot(a, k):
            product = product.unless(is_swapped, -product)
        product, divisor = product * a[k, k].cast(FLOAT64), a[k, k].unless(a[k, k].apply("equal", 0), 1)
        for i in range(k + 1, len(a)):
            a[i] -= a[k] * a[i, k].apply("divide", divisor)
    return product.cast(a[0, 0].dtype)


@operator("Det")
@on_floats
def det(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, on all the matrices at once."""
    x = _square(x)
    batch, size = dims.product(x.shape[:-2]), x.shape[-1]
    if _fits_registers(size, x.dtype):
        return p.pointwise(_small_det, [_entries_first(x)], x.shape[:-2])
    matrices = p.reshape(x, [batch, size, size])
    matrix, row = p.iota(batch), p.positions(matrices.shape, 1)

    def step(k: Dim, state: list[Tensor]) -> list[Tensor]:
        a, product = state
        best = p.argreduce("maximum", p.where(p.iota(size) < k, -1, p.apply("absolute", p.pick(a, 2, k))), 1)
        pivot_row = p.gather(a, [matrix, best])
        pivot = p.pick(pivot_row, 1, k)
        # Row k takes the pivot row's place. No later step reads row k itself.
        a = p.where(p.equal(row, p.unsqueeze(best, [1, 2])), p.narrow(a, 1, k, 1), a)
        factors = p.narrow(a, 2, k, 1) / p.unsqueeze(p.where(p.equal(pivot, 0), 1, pivot), [1, 2])
        signed = p.cast(p.where(p.equal(best, k), pivot, -pivot), FLOAT64)
        return [a - factors * p.unsqueeze(pivot_row, [1]), product * signed]

    # The product of some pivots may leave float32's range, though that of all does not.
    _, product = p.repeat(size, step, [matrices, p.full([batch], 1, FLOAT64)])
    return p.reshape(p.cast(product, x.dtype), x.shape[:-2])


@operator("Inverse", domain=MICROSOFT)
@on_floats
def inverse(node: Node, x: Tensor) -> Tensor:
    """Gauss-Jordan elimination in place, with partial pivoting. A pivot of 0 gives infinities and NaN, and no error."""
    x = _square(x)
    if 0 in x.shape:
        return x
    if _fits_registers(x.shape[-1], x.dtype):
        return p.pointwise(_small_inverse, [_entries_first(x)], x.shape[:-2], [x.rank - 2, x.rank - 1])
    return p.reshape(_inverse_by_loop(p.reshape(x, [dims.product(x.shape[:-2]), *x.shape[-2:]])), x.shape)


def _small_inverse(a: HostArray) -> HostArray:
    swaps, one = [], a[0, 0].literal(1)
    for k in range(len(a)):
        swaps += _pivot(a, k)
        scale, a[k, k] = one.apply("divide", a[k, k]), one
        a[k] *= scale
        for i in (i for i in range(len(a)) if i != k):
            factor, a[i, k] = -a[i, k], one.literal(0)
            a[i] = [factor.apply("fma", above, entry) for above, entry in zip(a[k], a[i], strict=True)]
    # A swap of the matrix's rows is one of its inverse's columns.
    for condition, i, k in reversed(swaps):
        _swap_if(condition, a.T, i, k)
    return a


def _inverse_by_loop(x: Tensor) -> Tensor:
    """The inverses of [batch, n, n]. No row moves: the order of the pivots is noted, and undone at the end."""
    batch, size, _ = x.shape
    # Vectors and neighbouring threads run along the batch, if the rows are too short for them.
    batch_axis = -1 if isinstance(size, int) and size < _SHORT_ROW and dims.bounds(batch)[1] > size else 0
    # The compiler would carry a short vector as scalars, and put it together again for each stage.
    length = _SHORT_ROW + 1 if dims.bounds(batch * size)[1] <= _SHORT_ROW else size
    matrix, index, slot = p.iota(batch), p.iota(size), p.iota(length)

    def used(notes: Tensor) -> Tensor:
        return p.narrow(notes, 1, 0, size)

    def stored(*parts: Tensor) -> list[Tensor]:
        return [p.move_axis(part, 0, batch_axis) for part in parts]

    def step(k: Dim, state: list[Tensor]) -> list[Tensor]:
        a, steps, pivots = (p.move_axis(part, batch_axis, 0) for part in state)
        # With its row in place of its last digits, one maximum finds a pivot that is as good as the largest.
        sizes = p.bit_cast(p.apply("absolute", p.cast(p.pick(a, 2, k), FLOAT64)), INT64)
        best = p.reduce("maximum", p.where(used(steps) < k, -1, sizes & ~_ROW_BITS | index), [1]) & _ROW_BITS
        pivot_row = p.gather(a, [matrix, best])
        scale = p.unsqueeze(1 / p.gather(p.pick(a, 2, k), [matrix, best]), [1])
        unit_row, best = p.unsqueeze(p.where(p.equal(index, k), 1, pivot_row) * scale, [1]), p.unsqueeze(best, [1])
        steps, pivots = p.where(p.equal(slot, best), k, steps), p.where(p.equal(slot, k), p.cast(best, x.dtype), pivots)
        reduced = p.where(p.equal(index, k), 0, a) - p.narrow(a, 2, k, 1) * unit_row
        return stored(p.where(p.unsqueeze(p.equal(used(steps), k), [2]), unit_row, reduced), steps, pivots)

    # For each row the step whose pivot it was, and for each step that row. As floats they fill the same vectors.
    unset = p.full([batch, length], size, x.dtype)
    a, steps, pivots = (p.move_axis(part, batch_axis, 0) for part in p.repeat(size, step, stored(x, unset, unset)))
    rows, columns = p.unsqueeze(p.cast(used(pivots), INT64), [2]), p.unsqueeze(p.cast(used(steps), INT64), [1])
    return p.gather(a, [p.unsqueeze(matrix, [1, 2]), rows, columns])
