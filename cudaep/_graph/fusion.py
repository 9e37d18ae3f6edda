"""The pass that moves a DequantizeLinear, or a Cast of a weight, into the product or the Gather that reads it.

The operator then has the stored tensor, so it can multiply bytes, or convert only the rows that it gathers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from cudaep._dtypes import FLOATS, INT8, NUMBERS, UINT8, HostArray
from cudaep._graph.declared import DTYPES
from cudaep._graph.model import Conversion, Fused, Node, Value
from cudaep._graph.nibbles import INT4, Nibbles, paired
from cudaep._graph.tensors import frozen

Operand = tuple[Conversion | None, tuple[Value | None, ...]]
"""How a fused node gets one of its operands, and the values that it reads for that."""

_SHORTEST_BLOCK = 16
_LEAST_CAST_ELEMENTS = 1 << 14
"""A Cast of a smaller constant is left where it is."""


def is_dequantization(node: Node) -> bool:
    return type(node) is Node and node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft")


class Fusion:
    """The pass for one model. It is shown each node as that is built, so a body sees the graphs around it.

    `fixed` has the constants that no feed overrides. `readable` gives inputs in types that a device can hold.
    """

    def __init__(
        self,
        fixed: Mapping[Value | None, HostArray | Nibbles],
        readable: Callable[[Sequence[Value | None], dict[Value, HostArray]], tuple[Value | None, ...]],
    ) -> None:
        self._fixed, self._readable = fixed, readable
        self._conversions: dict[Value | None, Conversion] = {}
        self._absorbed: set[Node] = set()
        self._of_weights: set[Node] = set()
        self._packed: dict[tuple[object, ...], HostArray] = {}

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A context for a body that onnxruntime may run, and that must go on reading the outer values that it names."""
        outer, self._conversions = self._conversions, {}
        yield
        self._conversions = outer

    def fused(self, node: Node, constants: dict[Value, HostArray]) -> Node:
        """The node with the conversions that it gains from, if any. Their new constants go into `constants`."""
        self._note(node)
        if node.domain or node.op_type not in ("MatMul", "Gemm", "Conv", "Gather"):
            return node
        if not any(x in self._conversions for x in node.inputs[:2]) or (node.op_type == "Gemm" and node.opset < 7):
            return node
        found = self._table(node, constants) if node.op_type == "Gather" else self._factors(node, constants)
        if not found:
            return node
        self._absorbed.update(step for x, _ in found.values() if x for step in x.nodes)
        return Fused.of(node, [found.get(k, (None, (value,))) for k, value in enumerate(node.inputs)])

    def arranged(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Sequence[Node]:
        """A graph's ordered nodes without the conversions that nothing reads any more.

        One that is left and converts a weight goes just before its first reader. Quantisers write them all first, and
        the eager tier would then hold every wide weight at once.
        """
        if not self._conversions:
            return nodes
        read: set[Value | None] = {*outputs}
        kept = []
        for node in reversed(nodes):
            if node not in self._absorbed or node.outputs[0] in read:
                kept.append(node)
                read.update(node.reads)
        waiting: dict[Value | None, Node] = {}
        ordered: list[Node] = []

        def add(node: Node) -> None:
            for value in node.reads:
                if value in waiting:
                    add(waiting.pop(value))
            ordered.append(node)

        for node in reversed(kept):
            if node in self._of_weights:
                waiting[node.outputs[0]] = node
            else:
                add(node)
        return [*ordered, *waiting.values()]

    def _note(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.outputs[0] is None or not node.inputs or node.inputs[0] is None:
            return
        weight, source = self._fixed.get(node.inputs[0]), self._conversions.get(node.inputs[0])
        if is_dequantization(node) and len(node.inputs) in (2, 3) and node.inputs[1] is not None:
            # com.microsoft's has no schema, which would have checked its attributes.
            if not node.domain or all(name == "axis" and type(x) is int for name, x in node.attributes.items()):
                self._conversions[node.outputs[0]] = Conversion(node)
        elif (node.domain, node.op_type) == ("", "Cast") and node.opset >= 6:
            if isinstance(weight, np.ndarray) and weight.size >= _LEAST_CAST_ELEMENTS and _widens(weight, node):
                self._conversions[node.outputs[0]] = Conversion(node)
        elif (node.domain, node.op_type) == ("", "Transpose") and source and source.transpose is None:
            weight = self._fixed.get(source.node.inputs[0])
            if weight is not None and weight.ndim == 2 and node.attributes.get("perm", (1, 0)) == (1, 0):
                self._conversions[node.outputs[0]] = replace(source, transpose=node)
        if weight is not None and node.outputs[0] in self._conversions:
            self._of_weights.add(node)

    def _table(self, node: Node, constants: dict[Value, HostArray]) -> dict[int, Operand]:
        table = self._conversions.get(node.inputs[0])
        if table is None or table.transpose or table.node not in self._of_weights:
            return {}
        across = {0: 1, -2: 1, 1: 0, -1: 0}.get(node.attributes["axis"])
        return {0: self._in_blocks(table, across, constants) or self._as_stored(table, constants)}

    def _factors(self, node: Node, constants: dict[Value, HostArray]) -> dict[int, Operand]:
        found = {k: x for k, x in enumerate(map(self._conversions.get, node.inputs)) if x and is_dequantization(x.node)}
        if 1 in found and node.op_type != "Conv":
            depth_axis = int(bool(node.attributes.get("transB")) != bool(found[1].transpose))
            if weights := self._in_blocks(found[1], depth_axis, constants):
                return {1: weights}
        if 0 in found and 1 in found:
            return {k: self._as_stored(x, constants) for k, x in found.items()}
        return {}

    def _as_stored(self, conversion: Conversion, constants: dict[Value, HostArray]) -> Operand:
        return conversion, self._readable((*conversion.node.inputs, None, None)[:3], constants)

    def _in_blocks(self, conversion: Conversion, axis: int | None, constants: dict[Value, HostArray]) -> Operand | None:
        """A constant matrix that has blocks along `axis`, laid out as `block_dot` takes it. None for anything else."""
        node, values = conversion.node, (*conversion.node.inputs, None, None)[:3]
        weights, scales, zeros = map(self._fixed.get, values)
        block = node.attributes.get("block_size", 0)
        if (
            block < _SHORTEST_BLOCK
            or block & block - 1
            or axis is None
            or node.attributes["axis"] not in (axis, axis - 2)
        ):
            return None
        if weights is None or weights.ndim != 2 or not (isinstance(weights, Nibbles) or weights.dtype in (INT8, UINT8)):
            return None
        length, count = weights.shape[axis], weights.shape[1 - axis]
        shape = (count, -(-length // block))
        fits = zeros is not None and (zeros.dtype, zeros.shape) == (weights.dtype, shape[:: 1 if axis else -1])
        # Filling up a block that is longer than the matrix could take any amount of memory.
        if block > length or not count or (values[2] is not None and not fits):
            return None

        def constant(position: int, make: Callable[[], HostArray]) -> Value:
            # Whether the zero points are omitted or not, they depend on the weights' type and shape.
            if (key := (position, values[0], values[position], axis, block)) not in self._packed:
                self._packed[key] = frozen(make())
            constants[value := Value((values[position] or values[0]).name)] = self._packed[key]  # type: ignore[union-attr]
            return value

        packed, scale, zero = constant(0, lambda: _packed(weights, axis, block)), values[1], None
        if is_turned := not axis and isinstance(scales, np.ndarray) and scales.dtype in FLOATS:
            scale = constant(1, lambda: np.transpose(scales))
        if zeros is not None:
            zero = constant(2, lambda: _unsigned(zeros) if axis else _unsigned(zeros).T)
        elif weights.dtype not in (INT4, INT8):
            zero = constant(2, lambda: np.zeros(shape, UINT8))
        layout = replace(conversion, packed_length=length, has_transposed_scales=is_turned)
        return layout, (packed, *self._readable([scale], constants), zero)


def _widens(weight: HostArray, cast: Node) -> bool:
    wide = DTYPES.get(cast.attributes["to"])
    return wide in FLOATS and weight.dtype in NUMBERS and weight.dtype.itemsize < wide.itemsize


def _unsigned(x: HostArray | Nibbles) -> HostArray:
    """Integers of 4 or 8 bits as uint8. Signed ones are moved up by half of their range."""
    if isinstance(x, Nibbles):
        return x.fields() ^ np.uint8(8 if x.dtype == INT4 else 0)
    return x if x.dtype == UINT8 else x.view(UINT8) ^ np.uint8(128)


def _packed(weights: HostArray | Nibbles, axis: int, block: int) -> HostArray:
    """A matrix as uint8[other axis, blocks, bytes] of unsigned integers."""
    if isinstance(weights, Nibbles):
        rows, size = weights.rows() if axis else paired(weights.fields().T), block // 2
        rows = rows ^ np.uint8(0x88) if weights.dtype == INT4 else rows
    else:
        rows, size = _unsigned(weights if axis else weights.T), block
    if spare := -rows.shape[1] % size:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    return rows.reshape(len(rows), -1, size)
