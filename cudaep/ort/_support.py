"""Which nodes cudaep can run, and which nodes onnxruntime's CPU provider cannot."""

from __future__ import annotations

import importlib
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import onnx

from cudaep import _ops
from cudaep._errors import Error
from cudaep._graph import load
from cudaep._graph.declared import value_type
from cudaep._graph.schemas import has_function_body
from cudaep._ops import custom
from cudaep.ort._abi import api
from cudaep.ort._graphs import NodeView, ValueView, lone_node
from cudaep.ort._kernels import OPSETS
from cudaep.ort._options import PROVIDER

_lacks_kernel: dict[Hashable, bool] = {}
"""What the CPU provider has answered, by operator, opset and element types."""


class _Verdict(NamedTuple):
    problem: str | None
    is_one_operator: bool = False


class Support:
    """The test of whether cudaep can run a node, which remembers its verdicts."""

    def __init__(self, fused: Container[str]) -> None:
        self._fused = fused
        self._verdicts: dict[bytes, _Verdict] = {}

    def problem(self, node: NodeView, opsets: Mapping[str, int]) -> str | None:
        """Why the node, with all that is in it, cannot be run, or None if it can."""
        if node.provider not in ("", PROVIDER):
            return f"{node.provider} has taken it"
        if node.op_type in self._fused:
            return None
        if problem := _type_problem((*node.reads, *node.writes)):
            return problem
        if not node.bodies:
            return self._verdict(node, opsets).problem
        if (node.domain or node.op_type not in OPSETS) and not is_function(node, opsets):
            return "its bodies are not supported"
        for body in node.bodies.values():
            if problem := _type_problem((*body.inputs, *body.outputs, *body.initializers)):
                return problem
            for inner in body.nodes:
                if problem := self.problem(inner, opsets):
                    return f"it holds {inner}: {problem}"
        return None

    def is_required(self, node: NodeView, opsets: Mapping[str, int]) -> bool:
        """Whether it is or holds a node that only cudaep can run: a user's kernel, or one without a CPU kernel."""
        leaves = (x for x in node.walk() if not (x.bodies or x.provider))
        return any(
            (x.domain, x.op_type) in custom.registered or (_cpu_lacks(x, opsets) and not self.problem(x, opsets))
            for x in leaves
        )

    def suits_a_kernel(self, node: NodeView, opsets: Mapping[str, int]) -> bool:
        """Whether it is one standard operator on tensors. What its bodies hold does not matter."""
        operands = (*node.reads, *node.writes)
        if node.domain or _type_problem(operands) or not all(value.is_tensor for value in operands):
            return False
        if node.op_type in OPSETS:
            return api.Node_GetSinceVersion(node.pointer) >= OPSETS[node.op_type][0]
        return self._verdict(node, opsets).is_one_operator

    def _verdict(self, node: NodeView, opsets: Mapping[str, int]) -> _Verdict:
        try:
            model = _as_model(node, opsets)
        except Error as error:
            return _Verdict(f"an attribute cannot be read: {error}")
        key = model.SerializeToString()
        if key not in self._verdicts:
            self._verdicts[key] = _judge(model)
        return self._verdicts[key]


def _as_model(node: NodeView, opsets: Mapping[str, int]) -> onnx.ModelProto:
    proto = node.proto()
    proto.name = ""
    imports = {domain: opsets[domain] for domain in ("", node.domain) if domain in opsets}
    return lone_node(proto, [value.type for value in node.inputs if value], imports)


def _cpu_lacks(node: NodeView, opsets: Mapping[str, int]) -> bool:
    """Whether the CPU provider has no kernel for a node. A plugin cannot look that up, so it opens the node there."""
    types = tuple([value and value.element_type for value in (*node.inputs, *node.outputs)])
    key = node.domain, node.op_type, opsets.get(node.domain), types
    if key not in _lacks_kernel:
        errors = importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")
        try:
            open_on_cpu(_as_model(node, opsets))
            _lacks_kernel[key] = False
        except Exception as error:  # Other errors come of taking the node out of its graph.
            _lacks_kernel[key] = isinstance(error, errors.NotImplemented)
    return _lacks_kernel[key]


def open_on_cpu(model: onnx.ModelProto) -> Any:
    """A silent session on the CPU provider, with no threads and no optimisation."""
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)


def is_function(node: NodeView, opsets: Mapping[str, int]) -> bool:
    """Whether ONNX defines the operator by a body, which onnxruntime inlines if no provider takes the node."""
    return has_function_body(node.op_type, node.domain, opsets.get(node.domain, 1))


def _type_problem(values: Iterable[ValueView]) -> str | None:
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
