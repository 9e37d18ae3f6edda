"""Nodes as protobuf again, for the two libraries that take them so: onnx's function builders and onnxruntime."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper, numpy_helper

from cudaep._graph import tensors
from cudaep._graph.external import ExternalData
from cudaep._graph.model import Node
from cudaep._graph.names import text

PRIVATE_DOMAIN = "cudaep.private"

_PLAIN = {AttributeProto.AttributeType.Value(kind + s) for kind in ("INT", "FLOAT", "STRING") for s in ("", "S")}


def encode(name: str, proto: AttributeProto, external: ExternalData, stand_in: bool) -> bytes:
    """An attribute, serialised so that it depends on no file.

    Bytes, since holding any message would keep the whole model in memory. With `stand_in`, a graph becomes one node,
    which the builder swaps for the graph that it has built already.
    """
    if stand_in and proto.type == AttributeProto.GRAPH:
        proto = helper.make_attribute(name, _stand_in(name, proto.g))
    elif proto.type not in _PLAIN:
        proto = copy.deepcopy(proto)
        _read_external_data(proto, external)
    # Of two messages laid end to end, the later one's fields win.
    return bytes(proto.SerializeToString() + AttributeProto(name=name).SerializeToString())


def _stand_in(name: str, graph: onnx.GraphProto) -> onnx.GraphProto:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=f"{name} {side} {k}", type=info.type) for k, info in enumerate(infos)]
        for side, infos in (("input", graph.input), ("output", graph.output))
    )
    call = helper.make_node(name, [x.name for x in inputs], [x.name for x in outputs], name, domain=PRIVATE_DOMAIN)
    return helper.make_graph([call], name, inputs, outputs)


def _read_external_data(message: Any, external: ExternalData) -> None:
    """Inline the external data at any depth, as onnxruntime would look for the files in the working directory."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            name = text(message.name)
            message.CopyFrom(numpy_helper.from_array(tensors.dense(message, external, f"tensor '{name}'"), name))
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                _read_external_data(item, external)


def as_proto(node: Node, inputs: Sequence[str]) -> onnx.NodeProto:
    """The node, reading `inputs` and writing `output 0` and so on."""
    outputs = [f"output {k}" if value else "" for k, value in enumerate(node.outputs)]
    proto = helper.make_node(node.op_type, inputs, outputs, node.path, domain=node.domain)
    proto.attribute.extend(map(AttributeProto.FromString, node.encoded))
    return proto


def as_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)
