"""Arrays in NumPy's files and in ONNX's test data."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from cudaep._dtypes import HostArray
from cudaep._errors import Error, FeedError
from cudaep._graph.external import LFS_POINTER, LFS_START_BYTES, ExternalData, is_lfs_pointer

_Proto: TypeAlias = onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto


def is_numpy(path: Path) -> bool:
    """Whether a file is NumPy's rather than ONNX's. Its contents tell, since a name may be anything."""
    with _reading(path, "a file"), path.open("rb") as file:
        start = file.read(LFS_START_BYTES)
    if not start:
        raise FeedError(f"{path}: the file is empty")
    if is_lfs_pointer(start):
        raise FeedError(f"{path}: found {LFS_POINTER}")
    if start.startswith((b"\x93NUMPY", b"PK")):
        return True
    if path.suffix.lower() != ".pb":
        raise FeedError(f"{path}: expected a file that numpy.save or numpy.savez wrote, or an ONNX .pb file")
    return False


def read_numpy(path: Path) -> HostArray | dict[str, HostArray]:
    with _reading(path, "a .npy or .npz file"), path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        arrays = dict(stored)
    if others := [name for name, x in arrays.items() if not isinstance(x, np.ndarray)]:
        raise FeedError(f"{path}: expected only arrays in the archive, found {others[0]!r}; write it with numpy.savez")
    return arrays


def proto_kind(type_name: str) -> type[_Proto]:
    """The message that test data of this type is stored as. A file does not say which it holds."""
    if type_name.startswith("optional"):
        return onnx.OptionalProto
    return onnx.SequenceProto if type_name.startswith("seq") else onnx.TensorProto


def proto_names(path: Path) -> Iterator[tuple[str, type[_Proto]]]:
    """The name inside test data, for each kind of message that it can be read as."""
    with _reading(path, "ONNX test data"):
        data = path.read_bytes()
    kinds: list[type[_Proto]] = [onnx.TensorProto, onnx.SequenceProto, onnx.OptionalProto]
    for kind in kinds:
        with contextlib.suppress(DecodeError, UnicodeDecodeError):
            yield kind.FromString(data).name, kind


def read_proto(path: Path, type_name: str) -> Any:
    helper = onnx.numpy_helper
    with _reading(path, f"ONNX test data of {type_name}"):
        proto = proto_kind(type_name).FromString(path.read_bytes())
        # A float tensor also parses as an empty sequence or optional, with its data in fields that those lack.
        if not isinstance(proto, onnx.TensorProto) and len(UnknownFieldSet(proto)):
            raise ValueError(f"it holds no {type(proto).__name__}")
        for tensor in filter(uses_external_data, _tensors(proto)):
            ExternalData(path).find(tensor, "its tensor")
            load_external_data_for_tensor(tensor, str(path.parent))
        if isinstance(proto, onnx.OptionalProto):
            is_empty = not (proto.HasField("tensor_value") or proto.HasField("sequence_value"))
            return None if is_empty else helper.to_optional(proto)
        return helper.to_list(proto) if isinstance(proto, onnx.SequenceProto) else helper.to_array(proto)


def _tensors(proto: _Proto) -> list[onnx.TensorProto]:
    if isinstance(proto, onnx.OptionalProto):
        return [proto.tensor_value, *proto.sequence_value.tensor_values]
    return list(proto.tensor_values) if isinstance(proto, onnx.SequenceProto) else [proto]


@contextlib.contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FeedError(f"{path}: cannot read it: {error.strerror or error}") from None
    except Exception as error:  # Damage shows as a dozen kinds, from zlib, tokenize, protobuf and NumPy.
        reason = "it holds pickled objects, and reading those runs code" if "allow_pickle" in str(error) else error
        raise FeedError(f"{path}: cannot read it as {what}: {reason}") from None


def check_destination(path: Path, sources: list[Path], what: str) -> None:
    """Refuse a file that `what` cannot go to. This comes before the run, so that a slip costs no results."""
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise FeedError(f"{path}: expected a folder {path.parent} that can be written to")
    if os.path.isdir(path):
        raise FeedError(f"{path}: expected the name of a file for {what}, found a folder")
    if os.path.exists(path) and any(map(path.samefile, sources)):
        raise FeedError(f"{path}: {what} would overwrite an input; choose another name")


def write_npz(path: Path, values: Mapping[str, Any]) -> None:
    """Write an archive, whole or not at all. `numpy.savez` would take a value named `file` for its own argument."""
    partial = path.with_name(f".cudaep-{os.getpid()}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in flattened(values):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)
        partial.replace(path)
    except OSError as error:
        raise Error(f"{path}: cannot write the outputs: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, HostArray]]:
    """The arrays by name: `name/0` and so on for a sequence, `name/key` for a map, none for an empty optional."""
    for name, value in values.items():
        value = dict(enumerate(value)) if isinstance(value, list) else value
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield f"{prefix}{name}", np.asarray(value)


def _storable(array: HostArray) -> HostArray:
    """The array in a type that NumPy's format has. Float32 holds bfloat16 and the narrow types exactly."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
