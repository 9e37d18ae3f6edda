"""Loading: from whatever the caller has, by way of a `ModelProto`, to a `Model`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from cudaep._dtypes import NUMBERS, HostArray
from cudaep._errors import ModelError, UnsupportedError
from cudaep._graph import declared, tensors, wire
from cudaep._graph.builder import GraphBuilder
from cudaep._graph.external import LFS_POINTER, Bundle, ExternalData, Parts, Stored, is_lfs_pointer
from cudaep._graph.model import Model
from cudaep._graph.names import text

if TYPE_CHECKING:
    import onnx_ir


class Exported(Protocol):
    """PyTorch's `ONNXProgram`."""

    @property
    def model_proto(self) -> onnx.ModelProto: ...


class Scripted(Protocol):
    """An onnxscript function."""

    def to_model_proto(self) -> onnx.ModelProto: ...


ModelLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto | onnx_ir.Model | Exported "
    "| Scripted | Parts"
)

BINARY = "protobuf"
"""What onnx calls the usual format."""

_LOOKALIKES = {
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; export it to ONNX first",
    # The zero tells it from an ONNX file whose producer's name starts with these letters.
    rb"(?s)...\x00ORTM": "onnxruntime's own ORT format (.ort); pass the .onnx file that it was converted from",
}
_LEAST_LARGE_BYTES = 1 << 20
_MOST_QUOTED = 300
"""The most characters shown of a parser's complaint, which may quote a line of weights."""


def load(model: ModelLike | Bundle) -> Model:
    """Load a model from any form that a session takes. The caller's object is left as it was."""
    source = _source_name(model)
    with _naming(source):
        proto, external = _own_proto(model)
        stored = Stored(proto, tensors.extract_weights(proto, external), tuple(external.mapped.values()))
        external = dataclasses.replace(external, decoded=stored.arrays)
        builder = GraphBuilder(proto, external)
        return Model(source, builder.main_graph(), stored, declared.metadata(proto), builder.source_lines)


def load_parts(model: ModelLike) -> Parts:
    """Read a model, without checking its graph. The proto is the caller's to change."""
    source = _source_name(model)
    with _naming(source):
        proto, external = _own_proto(model)
        arrays = tensors.extract_weights(proto, external, is_strict=True)
        return Parts(source, proto, arrays, tuple(external.mapped.values()))


def _own_proto(model: ModelLike | Bundle) -> tuple[onnx.ModelProto, ExternalData]:
    proto, external = model.read() if isinstance(model, Bundle | Parts) else _read(model)
    if proto is model:
        proto = copy.deepcopy(proto)
    proto.ClearField("training_info")
    return proto, external


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        # Added here, once, so that no check has to carry the file's name around.
        error.args = (f"{source}: {error}",)
        raise
    except MemoryError as error:
        raise ModelError(f"{source}: the model does not fit in host memory") from error


def _source_name(model: object) -> str:
    """What messages call the model."""
    path = model.source if isinstance(model, Bundle | Parts) else _path_of(model)
    return path if path is not None else "<text>" if isinstance(model, str) else f"<{type(model).__name__}>"


def format_of(file: object) -> str:
    """The format that `onnx.save` and `onnx.load` choose for a path or an open file, by its extension."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    extension = os.path.splitext(os.fsdecode(name))[1] if isinstance(name, str | bytes | os.PathLike) else ""
    return onnx.serialization.registry.get_format_from_file_extension(extension.lower()) or BINARY


def _read(model: ModelLike) -> tuple[onnx.ModelProto, ExternalData]:
    path, inline = _path_of(model), dict[bytes, HostArray]()
    if isinstance(model, onnx.ModelProto):
        proto = model
    elif isinstance(model, str) and path is None:
        proto = _parse(model.encode(errors="replace"), "onnxtxt", reason="")
    elif (found := _read_large(model)) is not None:
        proto, inline = found
    elif isinstance(model, str | os.PathLike) or hasattr(model, "read"):
        proto = _parse(_contents(model), format_of(model))
    elif isinstance(model, bytes | bytearray | memoryview):
        proto = _parse(bytes(model), BINARY)
    elif hasattr(type(model), "to_model_proto"):
        proto = _from_script(model)
    else:
        # An ONNXProgram's own proto would copy the weights, and could not hold more than 2 GiB of them.
        return _from_ir(getattr(model, "model", model) if hasattr(type(model), "model_proto") else model)
    if not proto.HasField("graph"):
        raise ModelError("expected an ONNX model but found no graph in it; it is truncated or in another format")
    return proto, ExternalData(None if path is None else Path(path), inline=inline)


def _read_large(model: object) -> tuple[onnx.ModelProto, dict[bytes, HostArray]] | None:
    """A large binary model and its weights, apart. None for any other, and for one that the usual way must refuse."""
    with contextlib.suppress(OSError, ValueError, DecodeError):
        is_path = isinstance(model, str | os.PathLike) and format_of(model) == BINARY
        size = os.path.getsize(model) if is_path else len(model) if isinstance(model, bytes) else 0  # type: ignore[arg-type]
        if size >= _LEAST_LARGE_BYTES:
            with open(model, "rb") if is_path else io.BytesIO(model) as file:  # type: ignore[arg-type, call-overload]
                rest, inline = wire.without_weights(file, size)
            return onnx.ModelProto.FromString(rest), inline
    return None


def _path_of(model: object) -> str | None:
    if isinstance(model, str) and ("=>" in model or "\n" in model.strip()) and not os.path.exists(model):
        return None  # ONNX's text, in which every graph has an arrow.
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    name = getattr(model, "name", None) if hasattr(model, "read") else None
    # A stream's name may be a descriptor, "<stdin>" or a member of an archive.
    return name if isinstance(name, str) and os.path.isfile(name) else None


def _contents(file: Any) -> bytes:
    is_path = isinstance(file, str | os.PathLike)
    if is_path and os.path.isdir(file):
        raise ModelError("expected an ONNX file but found a directory; name the .onnx file inside it")
    try:
        data = Path(os.fsdecode(file)).read_bytes() if is_path else file.read()
    except UnicodeDecodeError:
        data = ""
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"cannot read the model: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(data, bytes | bytearray):
        raise ModelError("expected a binary file but found one that gives no bytes; open it with mode 'rb'")
    return bytes(data)


def _parse(data: bytes, file_format: str, reason: str = ", as its extension says") -> onnx.ModelProto:
    if not data:
        raise ModelError("expected an ONNX model but the file is empty")
    if is_lfs_pointer(data):
        raise ModelError(f"expected an ONNX model but found {LFS_POINTER}")
    for magic, found in _LOOKALIKES.items():
        if re.match(magic, data):
            raise ModelError(f"expected an ONNX model but found {found}")
    try:
        if file_format == "onnxtxt":  # The same parser, without a warning that the format is experimental.
            return onnx.parser.parse_model(data.decode("utf-8-sig"))
        return onnx.load_model_from_string(data, file_format)
    except (MemoryError, Warning):
        raise
    except Exception as error:  # The parsers' exceptions have no common base.
        # Not chained: a traceback would print the file's text as it is.
        raise ModelError(_unparsed(len(data), file_format, reason, error)) from None


def _unparsed(size: int, file_format: str, reason: str, error: Exception) -> str:
    if file_format == BINARY:
        return (
            f"expected an ONNX model but its {size} bytes do not parse as one; the file is truncated, damaged or in "
            "another format (a text format needs its extension, such as .onnxtxt, .json or .textproto)"
        )
    # The parser of onnxtxt complains in bytes.
    complaint = text(error.args[0]) if error.args and isinstance(error.args[0], bytes) else str(error)
    complaint = " ".join(complaint.split())
    if len(complaint) > _MOST_QUOTED:
        complaint = f"{complaint[: _MOST_QUOTED // 2]} ... {complaint[-_MOST_QUOTED // 2 :]}"
    return f"expected an ONNX model in the format {file_format}{reason}, but found a fault: {complaint}"


def _from_script(function: Any) -> onnx.ModelProto:
    try:
        return function.to_model_proto()  # type: ignore[no-any-return]
    except Exception as error:  # onnxscript's exceptions have no common base.
        raise ModelError(f"onnxscript cannot make a model of the function: {error}") from error


def _from_ir(model: object) -> tuple[onnx.ModelProto, ExternalData]:
    # A caller who holds an IR model has imported onnx-ir, and no other should wait for that.
    onnx_ir = sys.modules.get("onnx_ir")
    if onnx_ir is None or not isinstance(model, onnx_ir.Model):
        raise ModelError(
            "expected a path, bytes, a binary file, a ModelProto, an onnx_ir.Model, an ONNXProgram or an onnxscript "
            f"function but found {type(model).__name__}"
            + "; export a framework's model to ONNX first, or give a NumPy function to cudaep.jit"
            * callable(model)
        )
    proto, arrays = serialized(model)
    folders: dict[str, Path] = {}
    for tensor in _ir_tensors(model):
        if isinstance(tensor, onnx_ir.ExternalTensor) and tensor.base_dir:
            location, folder = os.fspath(tensor.location), Path(tensor.base_dir)
            if folders.setdefault(location, folder) != folder:
                raise ModelError(
                    f"expected one external data file '{location}' but found it in {folders[location]} and in "
                    f"{folder}; load the tensors first with onnx_ir.external_data.load_to_model"
                )
    # The caller may go on to change the model's arrays.
    return proto, ExternalData(None, folders, {location: tensors.frozen(x.copy()) for location, x in arrays.items()})


def serialized(model: onnx_ir.Model) -> tuple[onnx.ModelProto, dict[str, HostArray]]:
    """An IR model's proto, and by location the large initializers that it only refers to. They are not copied."""
    import onnx_ir

    arrays: dict[str, HostArray] = {}
    names = [(tensor, tensor.name) for tensor in _ir_tensors(model)]
    try:
        model = model.clone() if any(_is_large_array(tensor) for tensor, _ in names) else model
        for value in (x for graph in model.graphs() for x in graph.initializers.values()):
            if value.const_value is not None and _is_large_array(value.const_value):
                # A view, so that the caller's own array stays writable.
                array = tensors.frozen(value.const_value.numpy().view(np.ndarray))
                arrays[location := f"cudaep-array-{len(arrays)}"] = array
                dtype, shape = value.const_value.dtype, onnx_ir.Shape(array.shape)
                value.const_value = onnx_ir.ExternalTensor(location, None, None, dtype, shape=shape, name="")
        return onnx_ir.serde.serialize_model(model), arrays
    except Exception as error:  # Lazy tensors run the caller's code, which may raise anything.
        raise ModelError(f"onnx_ir cannot serialise the model: {error}") from error
    finally:
        # Serialising renames each initializer's tensor after its value.
        for tensor, name in names:
            if tensor.name != name:
                tensor.name = name


def _is_large_array(tensor: Any) -> bool:
    if not isinstance(tensor, sys.modules["onnx_ir"].Tensor) or tensor.nbytes < _LEAST_LARGE_BYTES:
        return False
    if isinstance(array := tensor.raw, np.ndarray):
        return array.dtype in NUMBERS and array.shape == tensor.shape.numpy()
    return tensor.dtype.numpy() in NUMBERS  # A framework's tensor, as in an ONNXProgram.


def _ir_tensors(model: onnx_ir.Model) -> Iterator[Any]:
    import onnx_ir

    graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
    while graphs:
        graph = graphs.pop()
        if isinstance(graph, onnx_ir.Graph):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for attribute in (attribute for node in graph for attribute in node.attributes.values()):
            if attribute.is_ref():
                continue
            if attribute.type == onnx_ir.AttributeType.TENSOR:
                yield attribute.value
            elif attribute.type == onnx_ir.AttributeType.GRAPH:
                graphs.append(attribute.value)
