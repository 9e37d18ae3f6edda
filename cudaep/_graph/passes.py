"""The passes that normalise a graph as it is built: node order, constants that stay on the host, and Scan 8."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from cudaep._dtypes import INT8, NARROW, OBJECT, HostArray, unpacked
from cudaep._errors import ModelError
from cudaep._graph.fusion import is_dequantization
from cudaep._graph.model import Graph, Node, Value
from cudaep._graph.nibbles import INT4, Nibbles
from cudaep._graph.tensors import frozen

_SCAN_OPSET = 18

NIBBLES = "__nibbles"
"""The attribute that holds the last dimension of a table that `HostConstants.pack` has packed. No model can set it."""


def runnable_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes in topological order.

    The earliest ready node always goes next, so a graph that is in order stays as it was written.
    """
    producer = {value: index for index, node in enumerate(nodes) for value in node.outputs if value is not None}
    waits_for = [{producer[value] for value in node.reads if value in producer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, producers in enumerate(waits_for):
        for earlier in producers:
            readers[earlier].append(index)
    ready = [index for index, producers in enumerate(waits_for) if not producers]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waits_for[reader].remove(index)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        cycle = [nodes[index].path for index in _cycle(waits_for)]
        shown = " needs ".join([*(cycle if len(cycle) <= 8 else [*cycle[:7], "..."]), cycle[0]])
        raise ModelError(f"{cycle[0]}: expected nodes that can run in some order but found a cycle: {shown}")
    return tuple(ordered)


def _cycle(waits_for: Sequence[set[int]]) -> list[int]:
    # Every stuck node waits for another, so following them must come round.
    index = next(index for index, producers in enumerate(waits_for) if producers)
    position: dict[int, int] = {}
    while index not in position:
        position[index] = len(position)
        index = min(waits_for[index])
    return list(position)[position[index] :]


class HostConstants:
    """A model's constants of the types that no device holds.

    They are nodes, so that only the graphs that use them run eagerly.
    """

    def __init__(self) -> None:
        self._arrays: dict[Value | None, HostArray | Nibbles] = {}
        self._unpacked: dict[Value, HostArray] = {}
        self._packed: dict[Value, HostArray] = {}

    def node(self, value: Value, array: HostArray | Nibbles, path: str) -> Node:
        self._arrays[value] = array
        return Node("Constant", "", 1, path, (), (value,), {"value": array})

    def unpack(self, values: Sequence[Value | None], constants: dict[Value, HostArray]) -> tuple[Value | None, ...]:
        """The values, with each narrow weight replaced by a new constant of the same numbers that a device can hold."""
        return tuple(value and self._unpack(value, constants) for value in values)

    def _unpack(self, value: Value, constants: dict[Value, HostArray]) -> Value:
        array = self._arrays.get(value)
        if array is None or array.dtype not in NARROW:
            return value
        if value not in self._unpacked:
            numbers = array.numbers() if isinstance(array, Nibbles) else array.astype(unpacked(array.dtype))
            self._unpacked[value] = frozen(numbers)
        constants[wide := Value(value.name)] = self._unpacked[value]
        return wide

    def pack(self, value: Value, constants: dict[Value, HostArray]) -> tuple[Value, int] | None:
        """For a table of 4-bit integers, a new constant with two to a byte along the last axis, and that axis's length.

        The first of a pair is in the low bits. The bytes are signed if the elements are.
        """
        array = self._arrays.get(value)
        if not isinstance(array, Nibbles) or not array.ndim:
            return None
        if value not in self._packed:
            self._packed[value] = frozen(array.rows().view(INT8) if array.dtype == INT4 else array.rows())
        constants[packed := Value(value.name)] = self._packed[value]
        return packed, array.shape[-1]

    def settled(
        self, nodes: Sequence[Node], outputs: Sequence[Value], constants: dict[Value, HostArray]
    ) -> Sequence[Node]:
        """A graph's nodes once it is complete, with only those of these constants that must stay on the host."""
        if not self._arrays:
            return nodes
        nodes = [replace(x, inputs=self.unpack(x.inputs, constants)) if is_dequantization(x) else x for x in nodes]
        unused = self._arrays.keys() - {*outputs, *(value for node in nodes for value in node.reads)}
        return [_as_array(node) for node in nodes if unused.isdisjoint(node.outputs)]


def _as_array(node: Node) -> Node:
    value = node.attributes.get("value")
    return replace(node, attributes={"value": frozen(value.array())}) if isinstance(value, Nibbles) else node


def upgrade_scan(node: Node) -> Node:
    """Opset 8's Scan, which has a batch axis and `sequence_lens`, as two nested Scans. Any other node as it is."""
    if (node.domain, node.op_type) != ("", "Scan") or node.opset > 8:
        return node
    lengths, *batched = node.inputs
    body, scanned = node.attributes["body"], node.attributes["num_scan_inputs"]
    carried = len(batched) - scanned
    nodes: list[Node] = []
    zero, one, front, length = Value("zero"), Value("one"), Value("front"), Value("sequence_len")
    constants = {zero: np.array(0, np.int64), one: np.array(1, np.int64), front: np.zeros(1, np.int64)}

    def add(op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        path = f"{node.path}/sequence_lens/{op_type}#{len(nodes)}"
        encoded = tuple(helper.make_attribute(*item).SerializeToString() for item in attributes.items())
        nodes.append(Node(op_type, "", _SCAN_OPSET, path, inputs, (result := Value(path),), attributes, encoded))
        return result

    rows = [Value(f"batch row {k}") for k in range(len(batched))]
    sequences = rows[carried:]
    if lengths is not None:
        steps = add("Range", zero, length, one)
        sequences = [add("Gather", row, steps, axis=0) for row in sequences]
    results = [Value(f"batch result {k}") for k in range(len(body.outputs))]
    inner = {"body": body, "num_scan_inputs": scanned, "scan_input_directions": node.attributes.get("directions", ())}
    nodes.append(Node("Scan", "", _SCAN_OPSET, node.path, (*rows[:carried], *sequences), tuple(results), inner))
    if lengths is not None:
        missing = add("Sub", add("Shape", rows[carried], start=0, end=1), add("Shape", steps, start=0))
        pads = add("Concat", front, missing, axis=0)
        for k, declared in enumerate((value.type for value in body.outputs[carried:]), carried):
            if declared is None or declared.dtype != OBJECT:
                results[k] = add("Pad", results[k], pads, None, front, mode="constant")
                continue
            # Nothing pads strings, so empty ones are appended.
            blank = Value(f"{node.path}/sequence_lens/blank#{k}")
            nodes.append(Node("Constant", "", 1, blank.name, (), (blank,), {"value": np.array("", OBJECT)}))
            shape = add("Concat", missing, add("Shape", results[k], start=1), axis=0)
            results[k] = add("Concat", results[k], add("Expand", blank, shape), axis=0)
        rows, batched = [*rows, length], [*batched, lengths]
    per_batch = Graph(tuple(rows), tuple(results), tuple(nodes), constants, body.captures)
    outer = {"body": per_batch, "num_scan_inputs": len(rows)}
    return Node("Scan", "", _SCAN_OPSET, f"{node.path}/batch", tuple(batched), node.outputs, outer)
