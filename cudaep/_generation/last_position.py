"""Making a decoder compute the logits of one position in each row, since a prompt's others are never read."""

from __future__ import annotations

from collections import Counter

import onnx
from onnx import helper

from cudaep._building.inlining import every_node, opset_of
from cudaep._graph.names import domain_name

LAST = "last position"
"""The name of the added input, of int64[batch, 1, 1]. It counts from the end, so -1 suits a single position too."""

_PRODUCTS = {("", "MatMul"), ("", "MatMulInteger"), ("com.microsoft", "MatMulNBits")}
_ELEMENTWISE = {("", x) for x in ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")}
_FIRST_OPSET_WITH_BATCH_DIMS = 12


def keep_last_position(model: onnx.ModelProto, logits: str) -> None:
    """Gather the rows of the product that gives the logits, if it is plain that nothing else changes by that."""
    graph = model.graph
    has_positions = any(x.name == logits and len(x.type.tensor_type.shape.dim) == 3 for x in graph.output)
    if opset_of(model) < _FIRST_OPSET_WITH_BATCH_DIMS or not has_positions:
        return
    if (position := _Graph(graph).product_behind(logits)) is None:
        return
    product = graph.node[position]
    gather = helper.make_node("GatherND", [product.input[0], LAST], [f"at the {LAST}"], LAST, batch_dims=1)
    product.input[0] = gather.output[0]
    graph.node.insert(position, gather)
    graph.input.append(helper.make_tensor_value_info(LAST, onnx.TensorProto.INT64, [None, 1, 1]))


class _Graph:
    """Where a graph's values come from, and how often each is read."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._nodes = graph.node
        self._makers = {name: k for k, node in enumerate(graph.node) for name in node.output}
        self._readings = Counter(name for node in every_node(graph.node) for name in node.input)
        self._readings.update(x.name for x in graph.output)
        self._shapes = {x.name: list(x.dims) for x in graph.initializer}

    def _maker(self, name: str) -> onnx.NodeProto:
        return self._nodes[self._makers[name]] if name in self._makers else onnx.NodeProto()

    def product_behind(self, name: str) -> int | None:
        """The position of the product with weights from which a value comes, element by element."""
        seen = set()
        while self._readings[name] == 1 and name not in seen:
            seen.add(name)
            node = self._maker(name)
            if (kind := (domain_name(node.domain), node.op_type)) in _PRODUCTS and len(node.input) > 1:
                # Between a DequantizeLinear and its product, the gather would keep them from being fused.
                is_plain = self._maker(node.input[0]).op_type != "DequantizeLinear" and self._is_weight(node.input[1])
                return self._makers[name] if is_plain else None
            varying = [x for x in node.input if not self._is_shared(x)]
            if kind not in _ELEMENTWISE or len(varying) != 1:
                break
            name = varying[0]
        return None

    def _is_weight(self, name: str, depth: int = 3) -> bool:
        node = self._maker(name)
        if depth and node.input and node.op_type in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
            return self._is_weight(node.input[0], depth - 1)
        return name in self._shapes

    def _is_shared(self, name: str, depth: int = 2) -> bool:
        """Whether a value is the same for all rows and positions."""
        node = self._maker(name)
        if node.op_type == "Constant":
            return all(len(x.t.dims) < 2 for x in node.attribute)
        if node.op_type == "DynamicQuantizeLinear":
            return bool(name != node.output[0])
        if depth and (node.domain, node.op_type) in _ELEMENTWISE:
            return all(self._is_shared(x, depth - 1) for x in node.input)
        return not name or (name in self._shapes and all(n == 1 for n in self._shapes[name][:-1]))
