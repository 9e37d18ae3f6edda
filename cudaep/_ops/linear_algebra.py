"""Matrix products and determinants."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, INTEGERS, widened
from cudaep._graph import Node
from cudaep._ops.operands import expect_one_type, expect_rank, on_floats
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return p.matmul(a, b)


@operator("Gemm", since=7)
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    dtype = expect_one_type(a, b, c)
    expect_rank(a, 1 if node.opset >= 29 else 2, "A", or_more=node.opset >= 29)
    expect_rank(b, 2, "B")
    if node.attributes["transA"] and a.rank > 1:
        a = p.move_axis(a, -1, -2)
    if node.attributes["transB"]:
        b = p.transpose(b, [1, 0])
    alpha, beta = node.attributes["alpha"], node.attributes["beta"]
    result = p.matmul(a, b, widened(dtype))
    # Integers stay exact unless a factor has to be applied.
    working = FLOAT64 if dtype in INTEGERS and (alpha != 1 or beta not in (0, 1)) else result.dtype
    result = _scaled(p.cast(result, working), alpha)
    if c is not None and beta != 0:
        result = result + p.broadcast_to(_scaled(p.cast(c, working), beta), result.shape)
    return p.cast(result, dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@operator("Det")
@on_floats
def det(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, on all the matrices at once."""
    expect_rank(x, 2, "the input", or_more=True)
    size = p.same_dim(x.shape[-2], x.shape[-1], "expected square matrices, found {}", x)
    batch = p.dims.product(x.shape[:-2])
    matrices = p.reshape(p.conform(x, [*x.shape[:-2], size, size], "the input"), [batch, size, size])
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
