"""Decoding of a model's data: dense and sparse tensors as read-only arrays, and attributes as plain Python."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto

from cudaep._dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    MAX_RANK,
    NARROW_INTEGERS,
    OBJECT,
    ON_HOST,
    UINT64,
    DType,
    HostArray,
    describe,
)
from cudaep._errors import Error, ModelError, UnsupportedError
from cudaep._graph.declared import element_type, value_type
from cudaep._graph.external import ExternalData, Parts, raw_bytes
from cudaep._graph.names import text
from cudaep._graph.nibbles import NIBBLE_TYPES, Nibbles

# Without raw data, these types have a field of their own and all others are widened into `int32_data`.
_FIELDS: dict[DType, tuple[str, DType]] = {
    FLOAT32: ("float_data", FLOAT32),
    FLOAT64: ("double_data", FLOAT64),
    INT64: ("int64_data", INT64),
    UINT64: ("uint64_data", UINT64),
    np.dtype(np.uint32): ("uint64_data", UINT64),
}


_MOST_ELEMENTS_INLINE = 16
"""The largest tensor that stays in the protobuf. A reference to external data takes about as much room."""


def frozen(array: HostArray) -> HostArray:
    array = np.require(array, requirements=("C", "A"))
    array.flags.writeable = False
    return array


def dense(proto: onnx.TensorProto, external: ExternalData, where: str) -> HostArray:
    stored = as_stored(proto, external, where)
    return frozen(stored.array()) if isinstance(stored, Nibbles) else stored


def as_stored(proto: onnx.TensorProto, external: ExternalData, where: str) -> HostArray | Nibbles:
    """A dense tensor, which stays packed if it is of int4 or uint4."""
    dtype = element_type(proto.data_type, where, ON_HOST)
    if (array := external.decoded.get(external.location(proto))) is not None:
        return Nibbles(array, dtype, tuple(proto.dims)) if dtype in NIBBLE_TYPES else array
    shape = _shape(proto.dims, dtype, where)
    count = math.prod(shape)
    if dtype in NIBBLE_TYPES:
        is_external, size = proto.data_location == onnx.TensorProto.EXTERNAL, -(-count // 2)
        data = external.read(proto, size, where) if is_external else external.raw_data(proto)
        if len(data) == size:
            return Nibbles(frozen(data), dtype, shape)
    if dtype in ON_HOST:
        flat = _strings(proto) if dtype == OBJECT else _narrow(proto, dtype, count, external, where)
        if flat.size != count:
            raise ModelError(f"{where}: expected {count} values for its dims {list(shape)} but found {flat.size}")
    elif proto.data_location == onnx.TensorProto.EXTERNAL:
        flat = _from_bytes(external.read(proto, count * dtype.itemsize, where), dtype)
    elif len(raw := external.raw_data(proto)):
        if len(raw) != count * dtype.itemsize:
            raise ModelError(
                f"{where}: expected {count * dtype.itemsize} bytes for {describe(dtype, shape)} but found {len(raw)}"
            )
        flat = _from_bytes(raw, dtype)
    else:
        field, stored = _FIELDS.get(dtype, ("int32_data", INT32))
        flat = np.array(getattr(proto, field), stored)
        if flat.size != count:
            raise ModelError(f"{where}: expected {count} values for {describe(dtype, shape)} but found {flat.size}")
        # Halves are stored as their bit patterns.
        flat = flat.astype(np.uint16).view(dtype) if dtype in HALVES else flat.astype(dtype, copy=False)
    return Nibbles.of(flat.reshape(shape)) if dtype in NIBBLE_TYPES else frozen(flat.reshape(shape))


def _strings(proto: onnx.TensorProto) -> HostArray:
    return np.array(list(map(text, proto.string_data)), OBJECT)


def _narrow(proto: onnx.TensorProto, dtype: DType, count: int, external: ExternalData, where: str) -> HostArray:
    """The elements of a narrow type, which are stored several to a byte."""
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        bits = (ml_dtypes.iinfo if dtype in NARROW_INTEGERS else ml_dtypes.finfo)(dtype).bits
        packed = external.read(proto, -(-count * bits // 8), where).tobytes()
    else:
        packed = external.raw_data(proto).tobytes()
    if packed:
        proto = onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=packed)
    try:
        return onnx.numpy_helper.to_array(proto).reshape(-1)
    except ValueError as error:
        raise ModelError(f"{where}: expected {count} packed values of {dtype} but cannot read them: {error}") from None


def sparse(proto: onnx.SparseTensorProto, external: ExternalData, where: str) -> HostArray:
    values = dense(proto.values, external, where)
    shape = _shape(proto.dims, values.dtype, where)
    result = np.zeros(math.prod(shape), values.dtype)
    if values.size == 0:
        return frozen(result.reshape(shape))
    indices = dense(proto.indices, external, f"{where} (its indices)")
    if (
        values.ndim != 1
        or indices.dtype.kind != "i"
        or indices.shape not in ((values.size,), (values.size, len(shape)))
    ):
        raise ModelError(
            f"{where}: expected n values with integer indices of shape [n] or [n,{len(shape)}] but found values "
            f"{describe(values.dtype, values.shape)} and indices {describe(indices.dtype, indices.shape)}"
        )
    indices = indices.astype(INT64)
    outside = (indices < 0) | (indices >= (result.size if indices.ndim == 1 else np.array(shape, INT64)))
    if outside.any():
        raise ModelError(
            f"{where}: expected indices inside {describe(values.dtype, shape)} but found {indices[outside][0]}"
        )
    if indices.ndim == 2:
        indices = indices @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], INT64)
    result[indices] = values
    return frozen(result.reshape(shape))


def _shape(dims: Sequence[int], dtype: DType, where: str) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise ModelError(f"{where}: expected dims of at most {MAX_RANK} axes but found {len(shape)}")
    # NumPy's limits, which hold for an empty array too.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ModelError(f"{where}: expected dims that an array can have but found {describe(dtype, shape)}")
    return shape


def _from_bytes(data: HostArray, dtype: DType) -> HostArray:
    if dtype == BOOL:
        # Generated code takes a bool to be exactly 0 or 1.
        return data.astype(BOOL)
    # ONNX stores little-endian words; on such a host nothing is copied.
    return data.view(f"<u{dtype.itemsize}").astype(f"=u{dtype.itemsize}", copy=False).view(dtype)


def extract_weights(proto: onnx.ModelProto, external: ExternalData, is_strict: bool = False) -> dict[str, HostArray]:
    """Decode the large tensors, by location, and leave references to them in `proto`, which is then small.

    Those of int4 and uint4 come as their packed bytes. One that cannot be decoded stays, unless `is_strict`.
    """
    arrays: dict[str, HostArray] = {}
    for tensor in every_tensor(proto.graph, *proto.functions):
        is_small = tensor.data_location != tensor.EXTERNAL and math.prod(tensor.dims) <= _MOST_ELEMENTS_INLINE
        if is_small or tensor.data_type == tensor.STRING:
            continue
        location = f"cudaep-tensor-{len(arrays)}"
        try:
            stored = as_stored(tensor, external, f"tensor '{text(tensor.name)}'")
        except Error:
            if is_strict:
                raise
            continue  # The builder will say so, and knows where.
        arrays[location] = stored.data if isinstance(stored, Nibbles) else stored
        refer(tensor, location)
    return arrays


def with_weights(parts: Parts) -> onnx.ModelProto:
    """A model with a copy of its weights inside."""
    for file in parts.mapped:
        file.require_unchanged()
    proto, _ = parts.read()
    for tensor in every_tensor(proto.graph, *proto.functions):
        if (array := parts.arrays.get(ExternalData.location(tensor))) is not None:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(raw_bytes(array))
    return proto


def every_tensor(*graphs: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    """The tensors of the graphs at every depth, the parts of sparse ones included."""
    waiting, sparse_ones = list(graphs), list[onnx.SparseTensorProto]()
    while waiting:
        graph = waiting.pop()
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        if isinstance(graph, onnx.GraphProto):
            yield from graph.initializer
            sparse_ones += graph.sparse_initializer
        else:
            attributes += graph.attribute_proto
        for attribute in attributes:
            if attribute.type == attribute.TENSOR:
                yield attribute.t
            elif attribute.type == attribute.GRAPH:
                waiting.append(attribute.g)
            elif attribute.type == attribute.SPARSE_TENSOR:
                sparse_ones.append(attribute.sparse_tensor)
            yield from attribute.tensors
            sparse_ones += attribute.sparse_tensors
    for tensor in sparse_ones:
        yield from (tensor.values, tensor.indices)


def refer(tensor: onnx.TensorProto, location: str) -> None:
    """Replace a tensor's data with a reference."""
    for name in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data", "external_data"):
        tensor.ClearField(name)
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location)


def decode_attribute(proto: AttributeProto, external: ExternalData, where: str) -> Any:
    """The value of an attribute that is no graph."""
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS:
            return tuple(proto.ints)
        case AttributeProto.FLOAT:
            return proto.f
        case AttributeProto.FLOATS:
            return tuple(proto.floats)
        case AttributeProto.STRING:
            return text(proto.s)
        case AttributeProto.STRINGS:
            return tuple(map(text, proto.strings))
        case AttributeProto.TENSOR:
            return dense(proto.t, external, where)
        case AttributeProto.TENSORS:
            return tuple(dense(tensor, external, where) for tensor in proto.tensors)
        case AttributeProto.SPARSE_TENSOR:
            return sparse(proto.sparse_tensor, external, where)
        case AttributeProto.SPARSE_TENSORS:
            return tuple(sparse(tensor, external, where) for tensor in proto.sparse_tensors)
        case AttributeProto.TYPE_PROTO:
            return value_type(proto.tp, where)
        case AttributeProto.TYPE_PROTOS:
            return tuple(value_type(item, where) for item in proto.type_protos)
        case AttributeProto.GRAPHS:
            # No standard operator takes one, and `Node.subgraphs` would not see what it captures.
            raise UnsupportedError(f"{where} is a list of graphs, which cudaep does not support")
    raise ModelError(f"{where}: expected an attribute type but found none")


def constant_value(attributes: Mapping[str, Any], where: str) -> HostArray:
    """The result of a Constant node whose attributes have passed its schema."""
    if len(attributes) != 1:
        found = ", ".join(attributes) or "none"
        raise ModelError(f"{where}: expected exactly one value attribute on a Constant but found {found}")
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        return frozen(np.array(value, OBJECT))
    if isinstance(value, np.ndarray):
        return value
    return frozen(np.array(value, INT64 if name.startswith("value_int") else FLOAT32))
