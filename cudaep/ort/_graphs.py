"""Reading onnxruntime's graphs and nodes, and rebuilding them as ONNX models that cudaep can load.

A view holds onnxruntime's pointers, so it lasts no longer than the callback. A kernel is given no OrtNode, but an
OrtKernelInfo, which describes the node in other terms.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import byref
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TypeProto, helper, numpy_helper

from cudaep._devices.forking import cached_property
from cudaep._graph.declared import element_type
from cudaep._graph.schemas import find_schema
from cudaep._graph.serialization import as_model
from cudaep.ort._abi import CODES, OPTIONAL, SEQUENCE, TENSOR, OrtError, Word, api, host_array, tensor_type, text, words

_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR = range(1, 9)


def listed(owner: int, count: Callable[..., int], fill: Callable[..., int]) -> list[int]:
    """A list of onnxruntime's, from its function that counts and its function that fills."""
    items = (Word * count(owner))()
    if items:
        fill(owner, items, len(items))
    return items[:]


Values = dict[int, "ValueView"]
"""The values of one graph by their pointers, so that each is read once."""


class ValueView:
    """An OrtValueInfo: a value's name and type. Each part is read by its first use, since few are needed."""

    def __init__(self, pointer: int) -> None:
        self.pointer, self.name = pointer, text(api.GetValueInfoName(pointer))

    @cached_property
    def _type_info(self) -> int:
        try:
            return api.GetValueInfoTypeInfo(self.pointer)
        except OrtError:  # It has none.
            return 0

    @cached_property
    def _kind(self) -> int:
        return self._type_info and api.GetOnnxTypeFromTypeInfo(self._type_info)

    @cached_property
    def _tensor_info(self) -> int:
        return api.CastTypeInfoToTensorInfo(self._type_info) if self._kind == TENSOR else 0

    @cached_property
    def type(self) -> TypeProto:
        return _read_type(self._type_info)

    @property
    def is_tensor(self) -> bool:
        return self._kind in (TENSOR, 0)

    @cached_property
    def element_type(self) -> int:
        """A tensor's, and otherwise 0."""
        return self._tensor_info and api.GetTensorElementType(self._tensor_info)

    @cached_property
    def shape(self) -> list[int | str | None] | None:
        """A tensor's, if its rank is known."""
        return _shape(self._tensor_info) if self._tensor_info else None

    @property
    def is_constant(self) -> bool:
        return bool(api.ValueInfo_IsConstantInitializer(self.pointer))

    @property
    def info(self) -> onnx.ValueInfoProto:
        return helper.make_value_info(self.name, self.type)

    def initializer(self) -> onnx.TensorProto:
        return _tensor_proto(api.ValueInfo_GetInitializerValue(self.pointer), self.name)

    def integer(self) -> int | None:
        """Its value, if it is a constant of one int64."""
        if self.element_type != onnx.TensorProto.INT64 or not self.is_constant:
            return None
        elements = host_array(api.ValueInfo_GetInitializerValue(self.pointer))
        return int(elements.item()) if elements.size == 1 else None


def _tensor_proto(value: int, name: str) -> onnx.TensorProto:
    # Checked first, because the elements of the other types are packed, or are C++ objects.
    element_type(CODES[tensor_type(value)[0]], f"the tensor '{name}'")
    return numpy_helper.from_array(host_array(value), name)


def _values(owner: int, count: Callable[..., int], fill: Callable[..., int], known: Values) -> list[Any]:
    """A list of values, in which an omitted operand is None."""
    values = (x and (known.get(x) or known.setdefault(x, ValueView(x))) for x in listed(owner, count, fill))
    return [value if value and value.name else None for value in values]


def _read_type(info: int) -> TypeProto:
    kind = api.GetOnnxTypeFromTypeInfo(info) if info else 0
    if kind == TENSOR:
        tensor = api.CastTypeInfoToTensorInfo(info)
        return helper.make_tensor_type_proto(api.GetTensorElementType(tensor), _shape(tensor))
    if kind == SEQUENCE:
        with _owned_type(api.GetSequenceElementType(api.CastTypeInfoToSequenceTypeInfo(info))) as inner:
            return helper.make_sequence_type_proto(inner)
    if kind == OPTIONAL:
        with _owned_type(api.GetOptionalContainedTypeInfo(api.CastTypeInfoToOptionalTypeInfo(info))) as inner:
            return helper.make_optional_type_proto(inner)
    # Maps, sparse tensors and opaque values are all alike to us: unsupported.
    return TypeProto(opaque_type=TypeProto.Opaque()) if kind else TypeProto()


@contextlib.contextmanager
def _owned_type(info: int) -> Iterator[TypeProto]:
    try:
        yield _read_type(info)
    finally:
        api.ReleaseTypeInfo(info)


def _shape(tensor: int) -> list[int | str | None] | None:
    if not api.TensorTypeAndShape_HasShape(tensor):
        return None
    rank = api.GetDimensionsCount(tensor)
    sizes, names = (ctypes.c_int64 * rank)(), (Word * rank)()
    api.GetDimensions(tensor, sizes, rank)
    api.GetSymbolicDimensions(tensor, names, rank)
    return [size if size >= 0 else text(name) or None for size, name in zip(sizes, names, strict=True)]


class NodeView:
    """An OrtNode. `reads` includes the outer values that its bodies use."""

    def __init__(self, pointer: int, known: Values | None = None) -> None:
        self.pointer, known = pointer, {} if known is None else known
        self.op_type = text(api.Node_GetOperatorType(pointer))
        self.domain = text(api.Node_GetDomain(pointer))
        self.provider = text(api.Node_GetEpName(pointer))
        self.inputs: list[ValueView | None] = _values(pointer, api.Node_GetNumInputs, api.Node_GetInputs, known)
        self.outputs: list[ValueView | None] = _values(pointer, api.Node_GetNumOutputs, api.Node_GetOutputs, known)
        self._body_count = api.Node_GetNumSubgraphs(pointer)
        self.reads: list[ValueView] = list(filter(None, self.inputs))
        if self._body_count:
            captured = _values(pointer, api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs, known)
            self.reads += filter(None, captured)
        self.writes: list[ValueView] = list(filter(None, self.outputs))

    @property
    def name(self) -> str:
        return text(api.Node_GetName(self.pointer))

    def __str__(self) -> str:
        name = self.name or next((value.name for value in self.writes), "")
        return f"{self.domain + '.' if self.domain else ''}{self.op_type} '{name}'"

    @cached_property
    def bodies(self) -> dict[str, GraphView]:
        if not (count := self._body_count):
            return {}
        graphs, names = (Word * count)(), (Word * count)()
        api.Node_GetSubgraphs(self.pointer, graphs, count, names)
        return {text(name): GraphView(graph) for name, graph in zip(names, graphs, strict=True)}

    def walk(self) -> Iterator[NodeView]:
        """The node, and all those in it at every depth."""
        yield self
        for body in self.bodies.values():
            for node in body.nodes:
                yield from node.walk()

    def proto(self) -> onnx.NodeProto:
        """The node as ONNX, without its bodies."""
        inputs, outputs = ([x.name if x else "" for x in values] for values in (self.inputs, self.outputs))
        node = helper.make_node(self.op_type, inputs, outputs, self.name, domain=self.domain)
        for attribute in listed(self.pointer, api.Node_GetNumAttributes, api.Node_GetAttributes):
            name = text(api.OpAttr_GetName(attribute))
            if (self.domain, self.op_type, name) == ("", "Optional", "type"):  # The C API cannot give a type.
                node.attribute.append(helper.make_attribute(name, self.writes[0].type.optional_type.elem_type))
            elif (kind := api.OpAttr_GetType(attribute)) != _GRAPH:
                node.attribute.append(_attribute(attribute, name, kind))
        return node


def _attribute(attribute: int, name: str, kind: int) -> AttributeProto:
    if kind == _TENSOR:
        return _tensor_attribute(name, api.OpAttr_GetTensorAttributeAsOrtValue(attribute))
    size = Word()
    with contextlib.suppress(OrtError):  # It reports the size by refusing a buffer that is too small.
        api.ReadOpAttr(attribute, kind, None, 0, ctypes.byref(size))
    data = ctypes.create_string_buffer(max(size.value, 8))
    api.ReadOpAttr(attribute, kind, data, len(data), ctypes.byref(size))
    raw = data.raw[: size.value]
    if kind in (_STRING, _STRINGS):
        if kind == _STRING:
            return AttributeProto(name=name, type=AttributeProto.STRING, s=raw)
        return AttributeProto(name=name, type=AttributeProto.STRINGS, strings=raw.split(b"\0")[:-1])
    numbers = np.frombuffer(raw, np.int64 if kind in (_INT, _INTS) else np.float32).tolist()
    if kind in (_INT, _FLOAT):
        return helper.make_attribute(name, numbers[0])
    return helper.make_attribute(
        name, numbers, attr_type=AttributeProto.INTS if kind == _INTS else AttributeProto.FLOATS
    )


def _tensor_attribute(name: str, value: int) -> AttributeProto:
    """An attribute that holds the OrtValue `value`, which is released."""
    try:
        return helper.make_attribute(name, _tensor_proto(value, name))
    finally:
        api.ReleaseValue(value)


class GraphView:
    """An OrtGraph."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self._known: Values = {}
        self.inputs: list[ValueView] = _values(pointer, api.Graph_GetNumInputs, api.Graph_GetInputs, self._known)
        self.outputs: list[ValueView] = _values(pointer, api.Graph_GetNumOutputs, api.Graph_GetOutputs, self._known)

    @cached_property
    def nodes(self) -> list[NodeView]:
        """The nodes, in an order in which they can run."""
        return [NodeView(x, self._known) for x in listed(self.pointer, api.Graph_GetNumNodes, api.Graph_GetNodes)]

    @cached_property
    def initializers(self) -> list[ValueView]:
        return _values(self.pointer, api.Graph_GetNumInitializers, api.Graph_GetInitializers, self._known)

    @cached_property
    def parent(self) -> NodeView | None:
        pointer = api.Graph_GetParentNode(self.pointer)
        return NodeView(pointer) if pointer else None

    @cached_property
    def opsets(self) -> dict[str, int]:
        count = api.Graph_GetNumOperatorSets(self.pointer)
        domains, versions = (Word * count)(), (Word * count)()
        api.Graph_GetOperatorSets(self.pointer, domains, versions, count)
        return dict(zip(map(text, domains), versions, strict=True))


def lone_node(node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opsets: Mapping[str, int]) -> onnx.ModelProto:
    """A model of one node, whose operands are renamed after their positions.

    `types` are those of the inputs that are present.
    """
    graph = GraphProto(node=[node])
    renamed = graph.node[0]
    renamed.input[:] = [name and f"input {k}" for k, name in enumerate(node.input)]
    renamed.output[:] = [name and f"output {k}" for k, name in enumerate(node.output)]
    graph.input.extend(map(helper.make_value_info, filter(None, renamed.input), types))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in renamed.output if name)
    return as_model(graph, opsets)


class Rebuilder:
    """The maker of ONNX graphs from onnxruntime's nodes.

    onnxruntime offers a body before its Loop, so nodes that were fused there may have to be put back.
    """

    def __init__(self) -> None:
        self.fused: dict[str, GraphProto] = {}
        """What each fused node in a body stands for, by its operator's name."""

    def region(self, nodes: Sequence[NodeView], inputs: list[ValueView], outputs: list[ValueView]) -> GraphProto:
        """The graph of some nodes. What they read but are not given is constant."""
        graph = GraphProto(input=[value.info for value in inputs], output=[value.info for value in outputs])
        defined = {value.name for values in (inputs, *(node.writes for node in nodes)) for value in values}
        constants = {value.name: value for node in nodes for value in node.reads if value.name not in defined}
        self._fill(graph, nodes, constants.values())
        return graph

    def _body(self, graph: GraphProto, view: GraphView) -> None:
        graph.input.extend(value.info for value in view.inputs)
        graph.output.extend(value.info for value in view.outputs)
        self._fill(graph, view.nodes, view.initializers)

    def _fill(self, graph: GraphProto, nodes: Sequence[NodeView], constants: Iterable[ValueView]) -> None:
        graph.initializer.extend(value.initializer() for value in constants)
        for node in nodes:
            if inner := self.fused.get(node.op_type):
                present = {tensor.name for tensor in graph.initializer}
                graph.initializer.extend(tensor for tensor in inner.initializer if tensor.name not in present)
                graph.node.extend(inner.node)
                graph.value_info.extend(inner.value_info)
                continue
            graph.node.append(node.proto())
            graph.value_info.extend(value.info for value in node.writes)
            for name, body in node.bodies.items():
                self._body(graph.node[-1].attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, body)


def _sized(read: Callable[..., int], element: Any, *arguments: Any) -> Any:
    """Ask for the size, then for the elements."""
    read(*arguments, None, byref(size := Word()))
    read(*arguments, items := (element * size.value)(), byref(size))
    return items


def _string(read: Callable[..., int], *arguments: Any) -> str:
    return str(_sized(read, ctypes.c_char, *arguments).value.decode(errors="backslashreplace"))


def kernel_operator(info: int) -> tuple[str, int]:
    """The name of a kernel's operator, and the opset in which this version of it first appeared."""
    return _string(api.KernelInfo_GetOperatorType, info), api.KernelInfo_GetOperatorSinceVersion(info)


def kernel_name(info: int) -> str:
    return _string(api.KernelInfo_GetNodeName, info)


def kernel_model(info: int) -> onnx.ModelProto:
    """A kernel's node, of a standard operator, as a model."""
    op_type, opset = kernel_operator(info)
    inputs = [_string(api.KernelInfo_GetInputName, info, k) for k in range(api.KernelInfo_GetInputCount(info))]
    outputs = [_string(api.KernelInfo_GetOutputName, info, k) for k in range(api.KernelInfo_GetOutputCount(info))]
    node = helper.make_node(op_type, inputs, outputs, kernel_name(info) or next(filter(None, outputs), ""))
    schema = find_schema(op_type, "", opset)
    for name, kind in schema.attribute_types.items() if schema else ():
        with contextlib.suppress(OrtError):  # The node does not have it. There is no way to list those that it has.
            node.attribute.append(_kernel_attribute(info, name, kind))
    types = []
    for position in (k for k, name in enumerate(inputs) if name):
        with _owned_type(api.KernelInfo_GetInputTypeInfo(info, position)) as declared:
            types.append(declared)
    return lone_node(node, types, {"": opset})


def _kernel_attribute(info: int, name: str, kind: Any) -> AttributeProto:
    key = name.encode()
    value: Any
    match kind:
        case AttributeProto.INT:
            api.KernelInfoGetAttribute_int64(info, key, byref(value := ctypes.c_int64()))
            value = value.value
        case AttributeProto.FLOAT:
            api.KernelInfoGetAttribute_float(info, key, byref(value := ctypes.c_float()))
            value = value.value
        case AttributeProto.STRING:
            value = _sized(api.KernelInfoGetAttribute_string, ctypes.c_char, info, key).value
        case AttributeProto.INTS:
            value = _sized(api.KernelInfoGetAttributeArray_int64, ctypes.c_int64, info, key)[:]
        case AttributeProto.FLOATS:
            value = _sized(api.KernelInfoGetAttributeArray_float, ctypes.c_float, info, key)[:]
        case AttributeProto.STRINGS:
            value = _strings(info, key)
        case _:
            return _tensor_attribute(
                name, api.KernelInfoGetAttribute_tensor(info, key, api.GetAllocatorWithDefaultOptions())
            )
    return helper.make_attribute(name, value, attr_type=kind)


def _strings(info: int, key: bytes) -> list[bytes]:
    allocator, table, count = api.GetAllocatorWithDefaultOptions(), Word(), Word()
    api.KernelInfoGetAttributeArray_string(info, key, allocator, byref(table), byref(count))
    pointers = words(table.value, count.value)
    strings = list(map(ctypes.string_at, pointers))
    for pointer in filter(None, (*pointers, table.value)):
        api.AllocatorFree(allocator, pointer)
    return strings
