"""The rules for products of matrices, which onnxruntime's optimiser fuses wrongly with their neighbours."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from cudaep._dtypes import FLOAT64
from cudaep._jit.exporting.operation import Operation, replaces
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import Tensor, cast, op

_MAY_VANISH = frozenset({"Identity", "Transpose", "Expand", "Reshape", "Slice", "Cast", "If"})
"""The optimiser may remove or move these, so that the nodes on their two sides meet."""


@replaces("MatMul", "i4 i8 f4 f8")
def _product(operation: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    # A Transpose that is fused into a product with a vector gives wrong numbers, and so does an empty vector in 1.30.
    vectors = [a.ndim == 1 < b.ndim, b.ndim == 1 < a.ndim] if operation.has_ranks else [False, False]
    # 1.30 fuses a constant factor as a float32. A Sum of one term keeps it apart.
    neighbours = _sources(a.value), _sources(b.value), _readers(operation.node.outputs[0])
    scaled = [operation.dtype == FLOAT64 and any(map(_is_scaling, nodes)) for nodes in neighbours]
    if not any(vectors + scaled):
        return None
    a = shapes.unsqueeze(a, [0]) if vectors[0] else op("Sum", a) if scaled[0] else a
    b = shapes.unsqueeze(b, [1]) if vectors[1] else op("Sum", b) if scaled[1] else b
    (product,) = operation.emit(a, b)
    if any(vectors):
        return op("Squeeze", product, shapes.integers([product.ndim - vectors[0]]))
    return op("Sum", product) if scaled[2] else product


@replaces("Einsum", "i4 i8")
def _einsum(operation: Operation, *operands: Tensor) -> Tensor | None:
    """A sum along an axis that one operand alone has would saturate, so a vector of ones gets that axis too."""
    left, output = operation.attributes["equation"].split("->")
    terms, ones = left.split(","), {}
    for x, labels in zip(operands, terms, strict=True):
        for axis, label in enumerate(labels):
            if label not in output and left.count(label) == 1:
                length = op("Gather", op("Shape", x), shapes.integers([axis]))
                ones[label] = op("Expand", cast(1, x.dtype), length.value, shape=(None,))
    if not ones:
        return None
    return operation.emit(*operands, *ones.values(), equation=f"{','.join([*terms, *ones])}->{output}")[0]


def _sources(value: ir.Value | None) -> Iterator[ir.Node]:
    if value is not None and (node := value.producer()) is not None:
        yield node
        yield from _sources(node.inputs[0]) if node.op_type in _MAY_VANISH else ()


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield node
        yield from _readers(node.outputs[0]) if node.op_type in _MAY_VANISH else ()


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type == "If" or (node.op_type in ("Mul", "Div") and any(map(_may_fold, node.inputs)))


def _may_fold(value: ir.Value | None) -> bool:
    """Whether the optimiser might find that a value is a constant."""
    seen, waiting = set(), [value]
    while waiting:
        if (value := waiting.pop()) is not None and value not in seen:
            if value.is_graph_input():
                return False
            seen.add(value)
            if (node := value.producer()) is not None and node.op_type not in ("Shape", "Size"):
                waiting += node.inputs
    return True
