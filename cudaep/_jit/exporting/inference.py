"""The element types and the shapes of a model's tensors, by ONNX's shape inference."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from cudaep._building import Shape
from cudaep._dtypes import DType

TensorType = tuple[DType, Shape | None]
"""The shape is None if even the rank is not known."""

_MOST_ELEMENTS = 64
"""No larger constant is a shape or a list of axes."""


def tensor_types(model: ir.Model) -> dict[ir.Value, TensorType]:
    """The types that can be inferred. All values of the model have different names."""
    outline = model.clone()
    for name, value in list(outline.graph.initializers.items()):
        assert value.const_value is not None
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        if value.is_graph_input() or value.const_value.size > _MOST_ELEMENTS:
            # A default says nothing of what is fed, and weights would only be copied.
            del outline.graph.initializers[name]
            outline.graph.inputs.extend([] if value.is_graph_input() else [value])
    proto = ir.to_proto(outline)
    constants = {x.name: x for x in proto.graph.initializer}
    for graph in list(_graphs(proto.graph))[1:]:
        # Inference does not see the constants of an enclosing graph.
        graph.initializer.extend(constants[x] for x in constants.keys() & {x for n in graph.node for x in n.input})
    found = {x.name: (ir.DataType(x.data_type).numpy(), tuple(x.dims)) for x in constants.values()}
    for graph in _graphs(onnx.shape_inference.infer_shapes(proto).graph):
        infos = (*graph.value_info, *graph.input, *graph.output)
        found |= {x.name: _converted(x.type.tensor_type) for x in infos if x.type.tensor_type.elem_type}
    values = (x for node in model.graph.all_nodes() for x in (*node.inputs, *node.outputs) if x is not None)
    return {x: found[x.name] for x in values if x.name in found}


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs(attribute.g)


def _converted(kind: onnx.TypeProto.Tensor) -> TensorType:
    shape = tuple(x.dim_value if x.HasField("dim_value") else None for x in kind.shape.dim)
    return ir.DataType(kind.elem_type).numpy(), shape if kind.HasField("shape") else None
