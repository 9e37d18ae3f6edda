"""The rules for sums of products, which onnxruntime lacks, fuses wrongly, or fails on if they are empty."""

from __future__ import annotations

from cudaep._dtypes import FLOAT64
from cudaep._jit.control.flow import repeat
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.exporting.optimiser import is_scaled_later, must_not_fuse
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import at, take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast, op, tensor


@replaces("MatMul", "i4 i8 f4 f8")
def _product(operation: Operation, a: Tensor, b: Tensor) -> tuple[Tensor, ...] | None:
    if not operation.has_ranks:
        return None
    # A Transpose that is fused into a product with a vector gives wrong numbers, and so does an empty vector in 1.30.
    vectors = [a.ndim == 1 < b.ndim, b.ndim == 1 < a.ndim]
    # A Sum of one term keeps the product apart from a neighbour.
    apart = [
        must_not_fuse(a),
        must_not_fuse(b),
        operation.dtype == FLOAT64 and is_scaled_later(operation.node.outputs[0]),
    ]
    if not any(vectors + apart) and all(a.shape[:-2] + b.shape[:-2]):
        return None
    a = shapes.unsqueeze(a, [0]) if vectors[0] else op("Sum", a) if apart[0] else a
    b = shapes.unsqueeze(b, [1]) if vectors[1] else op("Sum", b) if apart[1] else b

    def finished(product: Tensor) -> tuple[Tensor]:
        if any(vectors):
            return (op("Squeeze", product, shapes.integers([operation.outputs[0].ndim - vectors[0]])),)
        return (op("Sum", product) if apart[2] else product,)

    def nothing() -> tuple[Tensor]:
        terms = shapes.unsqueeze(a, [-1]) * shapes.unsqueeze(b, [-3])
        return finished(op("ReduceSum", terms, shapes.integers([terms.ndim - 2]), keepdims=0))

    # An empty batch does not broadcast.
    batch = shapes.lengths(a)[:-2] + shapes.lengths(b)[:-2]
    return operation.unless_empty(batch, lambda: finished(*operation.emit(a, b)), nothing)


@replaces("Einsum", "i4 i8 f4 f8")
def _einsum(operation: Operation, *operands: Tensor) -> tuple[Tensor, ...] | None:
    """Its equation has an arrow and no ellipsis. An empty operand can crash the kernel."""
    if not operation.has_ranks:
        return None
    left, output = operation.attributes["equation"].split("->")
    lengths = dict(zip(left.replace(",", ""), (n for x in operands for n in shapes.lengths(x)), strict=True))
    # A sum of integers along an axis that one operand alone has would saturate, so a vector of ones gets it too.
    lone = [x for x in lengths if x not in output and left.count(x) == 1 and operation.dtype.kind == "i"]

    def usual() -> tuple[Tensor, ...]:
        ones = (shapes.full([lengths[x]], 1, operation.dtype) for x in lone)
        return operation.emit(*operands, *ones, equation=f"{','.join([left, *lone])}->{output}")

    def zeros() -> tuple[Tensor]:
        return (shapes.full([lengths[x] for x in output], 0, operation.dtype),)

    return operation.unless_empty(list(lengths.values()), usual, zeros)


@replaces("Conv", "f8")
def _correlation(_: Operation, signal: Tensor, kernel: Tensor) -> Tensor:
    """Of one channel along one axis, without attributes. All windows at once would take too much memory."""
    x, taps = (op("Reshape", each, shapes.integers([-1]), shape=(None,)) for each in (signal, kernel))
    count = tensor(shapes.length(x, 0)) - shapes.length(taps, 0) + 1

    def step(k: Length, total: Tensor) -> tuple[Tensor]:
        return (total + at(x, slice(k, count + k)) * take(taps, k, 0),)

    zeros = op("Expand", cast(0, FLOAT64), shapes.vector([count]), shape=(None,))
    return shapes.unsqueeze(repeat(shapes.length(taps, 0), step, zeros)[0], [0, 1])
