"""ONNX's own function bodies. Many depend on the inputs' types, so a node is expanded when those are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import helper

from cudaep._dtypes import BFLOAT16, FLOAT32
from cudaep._errors import ModelError, OperandError
from cudaep._graph import schemas
from cudaep._graph.builder import GraphBuilder
from cudaep._graph.declared import type_proto
from cudaep._graph.external import ExternalData
from cudaep._graph.model import Graph, Node, ValueType
from cudaep._graph.serialization import PRIVATE_DOMAIN, as_model, as_proto

_MOST_REMEMBERED = 256


class Expander:
    """One node's function bodies, by the types of its inputs.

    Each is a graph with an input for each of the node's, and likewise for outputs.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._schema = schemas.original(node.op_type, node.domain, node.opset)
        self._proto = as_proto(node, [f"input {k}" if value else "" for k, value in enumerate(node.inputs)])
        # A body in another domain leaves the default domain's opset to the model.
        self._opsets = {"": onnx.defs.onnx_opset_version(), **node.opsets, PRIVATE_DOMAIN: 1}
        self._graphs: dict[bytes, Graph] = {}
        self.expand = functools.lru_cache(_MOST_REMEMBERED)(self._expand)

    def _expand(self, types: tuple[ValueType | None, ...]) -> Graph:
        try:
            body = self._body(types)
            # Most bodies are the same for all sizes, and then so is the graph, with its compiled loops.
            if body not in self._graphs:
                self._graphs[body] = self._build(onnx.FunctionProto.FromString(body))
        except (ModelError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise OperandError(str(error)) from None
        return self._graphs[body]

    def _body(self, types: Sequence[ValueType | None]) -> bytes:
        schema = self._schema
        if not self._node.subgraphs:
            # The function builders trust their operands, so the schema's own checks go first.
            # Some bodies give bfloat16 to an operator whose schema lacks it.
            checked = (replace(x, dtype=FLOAT32) if x and x.dtype == BFLOAT16 else x for x in types)
            named = {name: type_proto(x) for name, x in zip(self._proto.input, checked, strict=True) if name}
            try:
                onnx.shape_inference.infer_node_outputs(schema, self._proto, named)
            except (RuntimeError, ValueError, IndexError) as error:
                raise OperandError(f"ONNX's schema refuses its operands: {error}") from None
        if schema.has_function:
            return bytes(schema.get_function_with_opset_version(min(schema.function_opset_versions)))
        version = min(schema.context_dependent_function_opset_versions)
        node, encoded = self._proto.SerializeToString(), [type_proto(x).SerializeToString() for x in types]
        try:
            body = bytes(schema.get_context_dependent_function_with_opset_version(version, node, encoded))
        except (RuntimeError, ValueError, IndexError) as error:
            raise OperandError(f"ONNX's function body refuses its operands: {error}") from None
        if not onnx.FunctionProto.FromString(body).node:
            raise OperandError("ONNX has no function body for these operands and attributes")
        return body

    def _build(self, function: onnx.FunctionProto) -> Graph:
        node, call = self._node, onnx.NodeProto()
        call.CopyFrom(self._proto)
        function.domain = call.domain = PRIVATE_DOMAIN
        function.attribute_proto.extend(
            x.default_value for x in self._schema.attributes.values() if x.default_value.type
        )
        inputs = [onnx.ValueInfoProto(name=f"input {k}") for k in range(len(node.inputs))]
        outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
        model = as_model(helper.make_graph([call], node.op_type, inputs, outputs), self._opsets)
        model.functions.append(function)
        built = {name: value for name, value in node.attributes.items() if isinstance(value, Graph)}
        return GraphBuilder(model, ExternalData(None), built).main_graph()
