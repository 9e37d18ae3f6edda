"""`portable`, which replaces the nodes that have a rule or lack a kernel, in a model's graph and all its subgraphs."""

from __future__ import annotations

import onnx_ir as ir

from cudaep._building import Region
from cudaep._building.dead_code import FOREIGN, remove_dead_code, subgraphs
from cudaep._building.naming import WISH, assign_names
from cudaep._dtypes import HostArray
from cudaep._jit.exporting import doubles, floats, integers, products, selection  # noqa: F401
from cudaep._jit.exporting.duplicates import resolve_duplicates
from cudaep._jit.exporting.inference import TensorType, tensor_types
from cudaep._jit.exporting.kernels import lowered
from cudaep._jit.exporting.operation import Operation
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Place, Trace, current


def portable(model: ir.Model) -> ir.Model:
    """The model, changed in place. The nodes of a model that was inlined into it stay as they are."""
    graph, trace = model.graph, Trace(Place("", 0, ""))
    for name, value in graph.initializers.items():
        value.meta[WISH] = "%constant" if name.startswith("%") else name
    trace.builder.main.graph = graph
    with trace.active():
        resolve_duplicates(trace.builder.main)
        trace.builder.main.known.clear()  # Some of those nodes are about to be replaced.
        _rewrite(trace.builder.main, tensor_types(model))
    remove_dead_code(graph, trace.builder.kept)
    _remove_identities(graph)
    assign_names(graph)
    return model


def _rewrite(region: Region, types: dict[ir.Value, TensorType]) -> None:
    builder = current().builder
    for node in list(region.graph):
        builder.label = (node.name or "").partition(" ")[0]
        is_check = not any(x.uses() or x.is_graph_output() for x in node.outputs)
        with builder.inside(region):
            operation = _operation(node, types)
            outputs = operation and lowered(operation)
        builder.kept += ([x.value for x in outputs] if outputs else node.outputs) if is_check else []
        if outputs:
            for old, new in zip(node.outputs, outputs, strict=True):
                types[new.value] = types[old]
                ir.convenience.replace_all_uses_with(old, new.value, replace_graph_outputs=True)
            region.graph.remove(node, safe=True)
            continue
        region.graph.append(node)  # After what has replaced the nodes before it.
        for graph in subgraphs(node) if FOREIGN not in node.meta else ():
            inner = Region(region)
            inner.graph = graph
            _rewrite(inner, types)


def _operation(node: ir.Node, types: dict[ir.Value, TensorType]) -> Operation | None:
    """None for a node that no rule is for: a foreign one, or one with a subgraph or a sequence."""
    values = [x for x in (*node.inputs, *node.outputs) if x is not None]
    if FOREIGN in node.meta or subgraphs(node) or not node.inputs or not all(x in types for x in values):
        return None
    _count_axes_from_the_front(node, types)

    def tensor(value: ir.Value) -> Tensor:
        dtype, shape = types[value]
        return Tensor(dtype, (None,) if shape is None else shape, (value,), constant=_constant(value))

    inputs = tuple(None if x is None else tensor(x) for x in node.inputs)
    attributes = {name: x.value for name, x in node.attributes.items()}
    has_ranks = all(types[x][1] is not None for x in values)
    return Operation(node, inputs, attributes, tuple(map(tensor, node.outputs)), has_ranks)


def _constant(value: ir.Value | None) -> HostArray | None:
    return None if value is None or value.const_value is None or value.is_graph_input() else value.const_value.numpy()


def _count_axes_from_the_front(node: ir.Node, types: dict[ir.Value, TensorType]) -> None:
    """onnxruntime 1.30 does not reduce an empty tensor along a negative axis."""
    if not node.op_type.startswith(("Reduce", "Arg")) or (x := node.inputs[0]) not in types or not types[x][1]:
        return
    rank = len(types[x][1] or ())
    if "axis" in node.attributes:
        node.attributes["axis"] = ir.AttrInt64("axis", node.attributes["axis"].as_int() % rank)
    elif (axes := _constant(node.inputs[-1]) if len(node.inputs) > 1 else None) is not None:
        node.replace_input_with(1, positive := current().builder.constant(axes % rank))
        types[positive] = axes.dtype, axes.shape


def _remove_identities(graph: ir.Graph) -> None:
    """Let nodes define their graph's outputs. The pass of onnx-ir 1.0 would also list an outer value, or one twice."""
    for position, output in enumerate(graph.outputs):
        node = output.producer()
        if node is not None and node.op_type == "Identity" and not output.uses():
            (source,) = node.inputs
            if source is not None and source.producer() and source.graph is graph and not source.is_graph_output():
                graph.outputs[position] = source
                graph.remove(node, safe=True)
                source.name, source.type, source.shape = output.name, output.type, output.shape
    for node in graph:
        for inner in subgraphs(node) if FOREIGN not in node.meta else ():
            _remove_identities(inner)
