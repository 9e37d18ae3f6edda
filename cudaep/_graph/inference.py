"""The types of a graph's outputs by ONNX's own inference, for a graph that is not run and cannot be traced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import numpy_helper

from cudaep._dtypes import BOOL, INT64, HostArray
from cudaep._graph import schemas
from cudaep._graph.declared import hint, type_proto
from cudaep._graph.model import Fused, Graph, Node, Value, ValueType
from cudaep._graph.serialization import as_proto

_LARGEST_READ = 64
"""The most elements of a constant that inference is shown. It reads axes and shapes, and never weights."""

Types = Sequence[ValueType | None]

_COUNTERS = ValueType(dtype=INT64, shape=()), ValueType(dtype=BOOL, shape=())


def output_types(graph: Graph, given: Mapping[Value, ValueType | None], constants: Mapping[Value, HostArray]) -> Types:
    """The types of the graph's outputs, as far as they can be told.

    `given` is for the inputs and the outer values, and `constants` for those outer values that are known.
    """
    return _Inference(given, constants).graph(graph)


class _Inference:
    """The types of the values so far. Where nothing can be inferred, a value has its declared type."""

    def __init__(self, given: Mapping[Value, ValueType | None], constants: Mapping[Value, HostArray]) -> None:
        self._types, self._constants = dict(given), dict(constants)

    def _type(self, value: Value | None) -> ValueType | None:
        return None if value is None else self._types.get(value) or value.type

    def graph(self, graph: Graph, inputs: Types = ()) -> Types:
        self._constants.update(graph.constants)
        self._types.update((value, _of_array(array)) for value, array in graph.constants.items())
        self._types.update(zip(graph.inputs, inputs, strict=False))
        for fused in graph.nodes:
            for node in fused.unfused() if isinstance(fused, Fused) else [fused]:
                self._types.update((x, found) for x, found in zip(node.outputs, self._node(node), strict=False) if x)
        return list(map(self._type, graph.outputs))

    def _node(self, node: Node) -> Types:
        inputs = list(map(self._type, node.inputs))
        match node.domain, node.op_type:
            case "", "Constant":
                return [_of_array(node.attributes["value"])]
            case "", "Identity":
                return inputs
            case "", "If":
                return list(map(_common, *map(self.graph, node.subgraphs)))
            case "", "Loop":
                carried = [x and replace(x, shape=None) for x in inputs[2:]]
                rows = self.graph(node.attributes["body"], [*_COUNTERS, *carried])[1 + len(carried) :]
                return [
                    *carried,
                    *(x and replace(x, shape=None if x.shape is None else (None, *x.shape)) for x in rows),
                ]
        return () if node.subgraphs else self._by_schema(node, inputs)

    def _by_schema(self, node: Node, inputs: Types) -> Types:
        if schemas.find_schema(node.op_type, node.domain, node.opset) is None:
            return ()
        proto = as_proto(node, [f"input {k}" if value else "" for k, value in enumerate(node.inputs)])
        types = {name: type_proto(x) for name, x in zip(proto.input, inputs, strict=True) if name}
        if not all(x.WhichOneof("value") for x in types.values()):
            return ()
        data = {
            name: numpy_helper.from_array(self._constants[value])
            for name, value in zip(proto.input, node.inputs, strict=True)
            if value in self._constants and self._constants[value].size <= _LARGEST_READ
        }
        schema = schemas.original(node.op_type, node.domain, node.opset)
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            RuntimeError,
            ValueError,
            IndexError,
        ):
            return ()  # The node would fail, which is no error while it is not run.
        return [hint(found[name]) if name in found else None for name in proto.output]


def _of_array(array: HostArray) -> ValueType:
    return ValueType(dtype=array.dtype, shape=array.shape)


def _common(a: ValueType | None, b: ValueType | None) -> ValueType | None:
    """What the results of two branches agree on."""
    if a is None or b is None:
        return None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return replace(a, shape=None)
    return replace(a, shape=tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)))
