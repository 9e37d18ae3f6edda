"""Opset 8's Scan, which has a batch axis and `sequence_lens`, as two of today's Scans, one inside the other."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper

from cudaep._dtypes import OBJECT
from cudaep._graph.model import Graph, Node, Value

_OPSET = 18


def upgrade_scan(node: Node) -> Node:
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
        nodes.append(Node(op_type, "", _OPSET, path, inputs, (result := Value(path),), attributes, encoded))
        return result

    rows = [Value(f"batch row {k}") for k in range(len(batched))]
    sequences = rows[carried:]
    if lengths is not None:
        steps = add("Range", zero, length, one)
        sequences = [add("Gather", row, steps, axis=0) for row in sequences]
    results = [Value(f"batch result {k}") for k in range(len(body.outputs))]
    inner = {"body": body, "num_scan_inputs": scanned, "scan_input_directions": node.attributes.get("directions", ())}
    nodes.append(Node("Scan", "", _OPSET, node.path, (*rows[:carried], *sequences), tuple(results), inner))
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
    return Node("Scan", "", _OPSET, f"{node.path}/batch", tuple(batched), node.outputs, outer)
