"""Calling one model from another.

While the caller is built, a call is one node, however large the called model is. `linked` then makes that model a
local function, which keeps its own opsets and which a session inlines as it loads. The weights stay where they are.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx import helper

from cudaep._building.builder import Builder
from cudaep._building.dead_code import FOREIGN
from cudaep._errors import UnsupportedError
from cudaep._graph import Parts, tensors
from cudaep._graph.external import ExternalData
from cudaep._graph.loader import serialized
from cudaep._graph.names import domain_name

DOMAIN = "cudaep.models"

_FIRST_IR_WITH_DEFAULTS = 4
"""Before this IR version every initializer had to be listed as an input."""


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that can be fed."""
    fixed = {x.name for x in model.graph.initializer} if model.ir_version < _FIRST_IR_WITH_DEFAULTS else ()
    return [x for x in model.graph.input if x.name not in fixed]


def call(builder: Builder, model: Parts, feeds: Mapping[str, ir.Value], outputs: Sequence[ir.Value]) -> ir.Node:
    """A node that runs a model and gives all its `outputs`. An input that is not fed takes its initializer."""
    inputs = [feeds.get(x.name) for x in inputs_of(model.proto)]
    node = ir.Node(DOMAIN, "Model", inputs, outputs=outputs, name="run")
    node.meta[FOREIGN] = model
    builder.main.graph.opset_imports[DOMAIN] = 1
    return builder.add(node)


def linked(model: ir.Model) -> Parts:
    """A finished model with those that it calls, for a session."""
    return _link(Parts(f"<{model.graph.name}>", *serialized(model)), _calls(model))


def inlined(model: ir.Model) -> onnx.ModelProto:
    """A finished model with the nodes and the weights of those that it calls, all in the latest of their opsets."""
    caller, calls = Parts(f"<{model.graph.name}>", *serialized(model)), _calls(model)
    opset = max(opset_of(x.proto) for x in (caller, *calls.values()))
    converted = {x: _converted(replace(x, proto=_without_hints(x.proto)), opset) for x in set(calls.values())}
    converted[caller] = _converted(caller, opset)
    whole = _link(converted[caller], {name: converted[x] for name, x in calls.items()})
    opsets = dict(sorted((domain_name(x.domain), x.version) for y in converted.values() for x in y.proto.opset_import))
    proto = onnx.inliner.inline_local_functions(whole.proto) if calls else whole.proto
    del proto.opset_import[:]
    used = sorted({domain_name(x.domain) for x in every_node(proto.graph.node)})
    proto.opset_import.extend(helper.make_opsetid(x, opsets.get(x, 1)) for x in used)
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return tensors.with_weights(replace(whole, proto=proto))


def _calls(model: ir.Model) -> dict[str, Parts]:
    """The model that each call runs, by the node's name."""
    return {x.name or "": x.meta[FOREIGN] for x in model.graph.all_nodes() if x.domain == DOMAIN}


def opset_of(model: onnx.ModelProto) -> int:
    """A model's opset of ONNX's own domain, or 0."""
    return max((x.version for x in model.opset_import if not domain_name(x.domain)), default=0)


def _converted(model: Parts, opset: int) -> Parts:
    """A model without local functions, in another opset of ONNX's own domain."""
    proto = model.proto
    try:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        if opset_of(proto) not in (0, opset):
            proto = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError, onnx.checker.ValidationError) as error:
        problem = f"{model.source}: onnx cannot convert it to opset {opset}, which one ONNX file would need: {error}"
        raise UnsupportedError(problem) from None
    return replace(model, proto=proto)


def _without_hints(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the declared shapes of what it computes, on which the converter would rely."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    for output in (x for x in model.graph.output if x.type.HasField("tensor_type")):
        output.type.tensor_type.ClearField("shape")
    return model


def every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Some nodes, and those of their subgraphs at every depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from every_node(attribute.g.node)


def _link(caller: Parts, calls: Mapping[str, Parts]) -> Parts:
    """The caller, whose proto is changed, with a function for each called model and that model's initializers."""
    proto, arrays = caller.proto, dict(caller.arrays)
    taken = [x.name for x in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer)]
    free = (x for x in map("model {}".format, itertools.count(1)) if not any(y.startswith(x) for y in taken))
    names = dict(zip(dict.fromkeys(calls.values()), free, strict=False))
    nodes = [x for x in every_node(proto.graph.node) if x.domain == DOMAIN]
    for model, name in names.items():
        own = _own_copy(model.proto, name)
        arrays |= {f"{name}/{location}": array for location, array in model.arrays.items()}
        inputs = [x.name for x in inputs_of(own)]
        stored = {x.name: x for x in own.graph.initializer} | {
            x.values.name: x.values for x in own.graph.sparse_initializer
        }
        # The weights are inputs of the function, so that all its calls share them and what is made from them.
        formals = list(dict.fromkeys([*inputs, *stored]))
        proto.functions.extend([_function(own, name, formals), *own.functions])
        for tensor in stored.values():
            tensor.name = f"{name}/{tensor.name}"
        proto.graph.initializer.extend(own.graph.initializer)
        proto.graph.sparse_initializer.extend(own.graph.sparse_initializer)
        for node in (x for x in nodes if calls[x.name] is model):
            given = itertools.zip_longest(list(node.input), formals)
            node.input[:] = [x or (stored[formal].name if formal in stored else "") for x, formal in given]
            node.op_type = name
    return Parts(caller.source, proto, arrays, [file for model in names for file in model.mapped])


def _own_copy(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """A copy whose functions and whose weights' locations differ from those of any other model."""
    model = copy.deepcopy(model)
    for tensor in tensors.every_tensor(model.graph, *model.functions):
        if location := ExternalData.location(tensor):
            tensors.refer(tensor, f"{name}/{location}")
    if defined := {(domain_name(x.domain), x.name, x.overload) for x in model.functions}:
        for node in every_node(itertools.chain(model.graph.node, *(x.node for x in model.functions))):
            if (domain_name(node.domain), node.op_type, node.overload) in defined:
                node.overload = f"{name}/{node.overload}"
    for function in model.functions:
        function.overload = f"{name}/{function.overload}"
        imported = {domain_name(x.domain) for x in function.opset_import}
        function.opset_import.extend(x for x in model.opset_import if domain_name(x.domain) not in imported)
    return model


def _function(model: onnx.ModelProto, name: str, inputs: Sequence[str]) -> onnx.FunctionProto:
    # A function's output must be made by one of its nodes, and be listed once.
    copies = [helper.make_node("Identity", [x.name], [f"{name} output {k}"]) for k, x in enumerate(model.graph.output)]
    outputs = [x.output[0] for x in copies]
    function = helper.make_function(DOMAIN, name, inputs, outputs, [], model.opset_import)
    function.node.extend([*model.graph.node, *copies])
    return function
