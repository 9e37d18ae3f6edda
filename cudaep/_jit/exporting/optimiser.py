"""Foreseeing what onnxruntime's optimiser would do to a node, where that changes the result."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from cudaep._dtypes import FLOAT64
from cudaep._jit.tensors.tensor import Tensor

_MAY_VANISH = frozenset({"Identity", "Transpose", "Expand", "Reshape", "Slice", "Cast", "If"})
"""The optimiser may remove or move these, so that the nodes on their two sides meet."""


def must_not_fuse(operand: Tensor) -> bool:
    """Whether a MatMul might go wrong if it took in the nodes that make this operand.

    Version 1.30 rounds a constant factor to float32. A Cast of a transposed batch crashes the optimiser.
    """
    nodes = list(_sources(operand.value))
    if operand.dtype.kind == "f" and operand.ndim > 2 and {"Cast", "Transpose"} <= {x.op_type for x in nodes}:
        return True
    return operand.dtype == FLOAT64 and any(map(_is_scaling, nodes))


def is_scaled_later(product: ir.Value) -> bool:
    """Whether a MatMul might take in a constant factor of its output."""
    return any(map(_is_scaling, _readers(product)))


def _sources(value: ir.Value | None) -> Iterator[ir.Node]:
    if value is not None and (node := value.producer()) is not None:
        yield node
        yield from _sources(node.inputs[0]) if node.op_type in _MAY_VANISH else ()


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield node
        yield from _readers(node.outputs[0]) if node.op_type in _MAY_VANISH else ()


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type == "If" or (node.op_type in ("Mul", "Div") and any(map(may_fold, node.inputs)))


def may_fold(value: ir.Value | None) -> bool:
    """Whether the optimiser might find that a value is a constant."""
    seen, waiting = set(), [value]
    while waiting:
        if (value := waiting.pop()) is not None and value not in seen:
            node = value.producer()
            if value.is_graph_input() or (node is not None and node.op_type == "Loop"):
                return False
            seen.add(value)
            if node is not None and node.op_type not in ("Shape", "Size"):
                waiting += node.inputs
    return True
