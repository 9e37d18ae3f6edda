"""Declared types, and how ONNX and onnxruntime spell them.

Those of the model's inputs and outputs bind. All others are hints.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx

from cudaep._dtypes import ON_HOST, SUPPORTED, DType
from cudaep._errors import ModelError, UnsupportedError
from cudaep._graph.model import ModelMetadata, Value, ValueType
from cudaep._graph.names import text

DTYPES: dict[int, DType] = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in onnx.helper.get_all_tensor_dtypes()
}


def element_name(code: int) -> str:
    """An element type as ONNX spells it: `float`, `int64`."""
    return str(onnx.TensorProto.DataType.Name(code)).lower() if code in DTYPES else f"number {code}"


_CODES = {element_name(code): code for code in DTYPES}
_NAMES = {dtype: element_name(code) for code, dtype in DTYPES.items()}


def tensor_name(dtype: DType | None) -> str:
    """A tensor type as onnxruntime spells it: `tensor(float)`."""
    return f"tensor({'undefined' if dtype is None else _NAMES[dtype]})"


def parse_type(spelled: str) -> onnx.TypeProto:
    """The type that onnxruntime spells so, as in `seq(tensor(float))`."""
    kind, _, inner = spelled[:-1].partition("(")
    if kind == "tensor":
        return onnx.helper.make_tensor_type_proto(_CODES[inner], None)
    if kind == "map":
        key, _, value = inner.partition(",")
        return onnx.helper.make_map_type_proto(_CODES[key], parse_type(value))
    if kind not in ("seq", "optional"):
        raise UnsupportedError(f"the type {spelled} is not supported")
    wrap = onnx.helper.make_sequence_type_proto if kind == "seq" else onnx.helper.make_optional_type_proto
    return wrap(parse_type(inner))


def element_type(code: int, where: str, others: Collection[DType] = ()) -> DType:
    """The type for an ONNX code, provided that cudaep computes with it or it is among `others`."""
    if code <= 0:
        raise ModelError(f"{where}: expected an element type but found {code}, which is undefined")
    if code not in DTYPES or (DTYPES[code] not in SUPPORTED and DTYPES[code] not in others):
        raise UnsupportedError(
            f"{where} has element type {element_name(code)}; "
            "cudaep computes with bool, integers of 8 to 64 bits, float16, bfloat16, float and double"
        )
    return DTYPES[code]


def value_type(proto: onnx.TypeProto, where: str, *, any_element: bool = False) -> ValueType | None:
    """A type that must be one that cudaep can hold, or None if nothing is declared."""
    optional = proto.HasField("optional_type")
    if optional:
        proto = proto.optional_type.elem_type
    sequence = proto.HasField("sequence_type")
    if sequence:
        proto = proto.sequence_type.elem_type
    found, wrapping = proto.WhichOneof("value"), "seq({})" if sequence else "{}"
    if found is None and not optional and not sequence:
        return None
    if found == "map_type":
        key, value = proto.map_type.key_type, proto.map_type.value_type.tensor_type.elem_type
        keys, values = (element_type(code, where, ON_HOST) for code in (key, value))
        spelled = wrapping.format(f"map({_NAMES[keys]},{tensor_name(values)})")
        return ValueType("sequence" if sequence else "map", optional, host=spelled)
    if found not in ("tensor_type", None):
        nesting = "optional " * optional + "sequence of " * sequence
        raise UnsupportedError(
            f"{where} has type {nesting}{str(found).removesuffix('_type').replace('_', ' ')}; "
            "cudaep supports tensors, maps, sequences of either, and optionals of these"
        )
    tensor = proto.tensor_type
    code = tensor.elem_type
    dtype = DTYPES.get(code) if any_element or not code else element_type(code, where, ON_HOST)
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    host = wrapping.format(tensor_name(dtype)) if dtype in ON_HOST else None
    return ValueType("sequence" if sequence else "tensor", optional, dtype, shape, host)


def type_proto(given: ValueType | None) -> onnx.TypeProto:
    """A tensor's or a sequence's type as ONNX writes it. Any other is left empty."""
    if given is None or given.dtype is None:
        return onnx.TypeProto()
    tensor = onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
    return onnx.helper.make_sequence_type_proto(tensor) if given.kind == "sequence" else tensor


def hint(proto: onnx.TypeProto) -> ValueType | None:
    """A type that nothing rests on. If it is out of reach, the operator that makes it is the better thing to report."""
    try:
        return value_type(proto, "")
    except (ModelError, UnsupportedError):
        return None


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        # Some converters write -1 for "unknown".
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return text(dim.dim_param) or None


@dataclass(frozen=True)
class NodeArg:
    """A model's input or output as onnxruntime describes it.

    `type` is spelled like `tensor(float)`. `shape` is empty for a scalar, a sequence or an unknown rank.
    """

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


def node_arg(value: Value) -> NodeArg:
    declared = value.type or ValueType()
    spelled = tensor_name(declared.dtype)
    shape = list(declared.shape or ())
    if declared.kind == "sequence":
        spelled, shape = f"seq({spelled})", []
    spelled = declared.host or spelled
    return NodeArg(value.name, f"optional({spelled})" if declared.optional else spelled, shape)


def metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        domain=text(model.domain),
        description=text(model.doc_string),
        graph_description=text(model.graph.doc_string),
        version=model.model_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in model.metadata_props},
    )
