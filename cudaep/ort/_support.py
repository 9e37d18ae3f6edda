"""Whether cudaep can run a node itself."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import onnx

from cudaep import _ops
from cudaep._errors import Error
from cudaep._graph import load
from cudaep._graph.declared import value_type
from cudaep._graph.schemas import find_schema
from cudaep.ort._abi import api
from cudaep.ort._control_flow import OPSETS
from cudaep.ort._graphs import NodeView, ValueView
from cudaep.ort._models import lone_node


class _Verdict(NamedTuple):
    problem: str | None
    is_one_operator: bool = False


class Support:
    def __init__(self, provider: str, fused: Container[str]) -> None:
        self._provider, self._fused = provider, fused
        self._verdicts: dict[bytes, _Verdict] = {}

    def problem(self, node: NodeView, opsets: Mapping[str, int]) -> str | None:
        """Why the node, with all that is in it, cannot be run, or None if it can."""
        if node.provider not in ("", self._provider):
            return f"{node.provider} has taken it"
        if node.op_type in self._fused:
            return None
        if problem := type_problem((*node.reads, *node.writes)):
            return problem
        if not node.bodies:
            return self._verdict(node, opsets).problem
        if (node.domain or node.op_type not in OPSETS) and not is_function(node, opsets):
            return "its bodies are not supported"
        for body in node.bodies.values():
            if problem := type_problem((*body.inputs, *body.outputs, *body.initializers)):
                return problem
            for inner in body.nodes:
                if problem := self.problem(inner, opsets):
                    return f"it holds {inner}: {problem}"
        return None

    def suits_a_kernel(self, node: NodeView, opsets: Mapping[str, int]) -> bool:
        """Whether it is one standard operator on tensors. What its bodies hold does not matter."""
        operands = (*node.reads, *node.writes)
        if node.domain or type_problem(operands) or not all(value.is_tensor for value in operands):
            return False
        if node.op_type in OPSETS:
            return api.Node_GetSinceVersion(node.pointer) >= OPSETS[node.op_type][0]
        return self._verdict(node, opsets).is_one_operator

    def _verdict(self, node: NodeView, opsets: Mapping[str, int]) -> _Verdict:
        try:
            proto = node.proto()
        except Error as error:
            return _Verdict(f"an attribute cannot be read: {error}")
        proto.name = ""
        imports = {domain: opsets[domain] for domain in ("", node.domain) if domain in opsets}
        model = lone_node(proto, [value.type for value in node.inputs if value], imports)
        key = model.SerializeToString()
        if key not in self._verdicts:
            self._verdicts[key] = _judge(model)
        return self._verdicts[key]


def is_function(node: NodeView, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX defines the operator by a body, which onnxruntime inlines if no provider takes the node."""
    schema = find_schema(node.op_type, node.domain, opsets.get(node.domain, 1))
    return schema is not None and schema.has_body


def type_problem(values: Iterable[ValueView]) -> str | None:
    try:
        for value in values:
            declared = value_type(value.type, f"'{value.name}'")
            if declared and declared.host:
                return f"'{value.name}' has type {declared.host}, which no device holds"
    except Error as error:
        return str(error)
    return None


def _judge(model: onnx.ModelProto) -> _Verdict:
    try:
        graph = load(model).graph
    except Error as error:
        return _Verdict(str(error).removeprefix("<ModelProto>: "))
    if _ops.lacks(graph):
        return _Verdict("the operator is not supported")
    return _Verdict(None, [node.op_type for node in graph.walk() if _ops.find(node)] == [model.graph.node[0].op_type])
