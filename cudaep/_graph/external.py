"""Tensor data outside the protobuf: in files beside the model, or in memory for a model that is pickled."""

from __future__ import annotations

import copy
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError

from cudaep._dtypes import NARROW, UINT8, HostArray
from cudaep._errors import ModelError, UnsupportedError
from cudaep._graph.names import text

LFS_POINTER = "a Git LFS pointer; run `git lfs pull` to fetch the file itself"
"""What a message calls the lines of text that a clone holds in place of a large file until it is fetched."""

_LFS_FIRST_WORDS = (b"version https://git-lfs", b"version https://hawser")

LFS_START_BYTES = max(map(len, _LFS_FIRST_WORDS))
"""How much of a file `is_lfs_pointer` needs."""

_LEAST_MAPPED_BYTES = 1 << 26


class MappedFile:
    """A file of weights that is mapped into memory. It may be removed or replaced, but not written to."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = status = os.fstat(self._descriptor)
        self.contents = np.frombuffer(mmap.mmap(self._descriptor, status.st_size, access=mmap.ACCESS_READ), UINT8)
        self.identity = (str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        """What tells these contents from any others, without reading them."""

    def require_unchanged(self) -> None:
        """Refuse to read on if the weights are other ones by now, or gone, which would kill the process."""
        now, then = os.fstat(self._descriptor), self._status
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise ModelError(
                f"the external data file {self._path} has been written to since it was mapped; make a new session, "
                "and to keep an old one, remove the file before saving under its name"
            )


@dataclass(frozen=True)
class ExternalData:
    """The reader of a model's external data.

    `model_file` is None for a model in memory. An IR model knows the folder of each location: `folders`.
    """

    model_file: Path | None
    folders: Mapping[str, Path] = field(default_factory=dict)
    decoded: Mapping[str, HostArray] = field(default_factory=dict)
    """The tensors that are arrays already, by location."""
    inline: Mapping[bytes, HostArray] = field(default_factory=dict)
    """The data that has been read from the model's own file, by the key that stands for it."""
    mapped: dict[Path, MappedFile] = field(default_factory=dict)

    def raw_data(self, tensor: onnx.TensorProto) -> HostArray:
        raw = tensor.raw_data
        return self.inline[raw] if len(raw) < 32 and raw in self.inline else np.frombuffer(raw, UINT8)

    @staticmethod
    def location(tensor: onnx.TensorProto) -> str:
        return {entry.key: text(entry.value) for entry in tensor.external_data}.get("location", "")

    def read(self, tensor: onnx.TensorProto, size: int, where: str) -> HostArray:
        """The `size` bytes of a tensor. A large file is mapped. From any other they are copied, so it may change."""
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        path = self.find(tensor, where)
        where = f"{where}: external data file '{self.location(tensor)}'"
        offset, length = _count(entries, "offset", 0, where), _count(entries, "length", size, where)
        # Some writers store a length of 0 for "not given", and onnxruntime reads it so.
        if length not in (size, 0):
            raise ModelError(f"{where}: expected a length of {size} bytes, from the dims, but found {length}")
        try:
            available = path.stat().st_size
            if available >= _LEAST_MAPPED_BYTES:
                file = self.mapped.get(path) or self.mapped.setdefault(path, MappedFile(path))
                data, available = file.contents[offset : offset + size], file.contents.size
            elif offset + size <= available:
                data = np.fromfile(path, UINT8, size, offset=offset)
                available = offset + data.size
        except (OSError, ValueError) as error:
            raise ModelError(f"{where} cannot be read: {error}") from error
        if offset + size > available:
            raise ModelError(f"{where} is too short: expected {size} bytes at offset {offset} but it has {available}")
        return data

    def find(self, tensor: onnx.TensorProto, where: str) -> Path:
        """The file that holds a tensor's data."""
        location = self.location(tensor)
        if not location:
            raise ModelError(f"{where}: expected the location of its external data but found none")
        where = f"{where}: external data file '{location}'"
        try:
            path = self._resolve(location, where)
            with path.open("rb") as file:
                start = file.read(LFS_START_BYTES)
        except (OSError, ValueError) as error:
            raise ModelError(f"{where} cannot be read: {error}") from error
        if is_lfs_pointer(start):
            raise ModelError(f"{where} is {LFS_POINTER}")
        return path

    def _resolve(self, location: str, where: str) -> Path:
        folder = self.folders.get(location) if self.model_file is None else self.model_file.parent
        if folder is None:
            raise ModelError(
                f"{where} is not loaded, and a model in memory has no folder to find it in; pass the model's path"
            )
        path = Path(os.path.realpath(folder / location))
        # Download caches link both the model and its data into one store, which is then the model's folder too.
        linked = self.model_file is not None and path.parent == Path(os.path.realpath(self.model_file)).parent
        if os.path.isabs(location) or not (linked or path.is_relative_to(os.path.realpath(folder))):
            raise ModelError(f"{where}: expected a relative path inside the model's folder but it leads to {path}")
        if not path.is_file():
            raise ModelError(f"{where} is missing: expected a file at {path}; copy it along with the model")
        return path


def _count(entries: Mapping[str, str], key: str, default: int, where: str) -> int:
    if key not in entries:
        return default
    digits = entries[key]
    if not digits.isdecimal() or len(digits) > 20:
        raise ModelError(f"{where}: expected a number of bytes as its {key} but found '{digits}'")
    return int(digits)


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_FIRST_WORDS)


@dataclass(frozen=True)
class Bundle:
    """An ONNX file and its external data files by location, all in memory. `source` names it in messages."""

    source: str
    main_file: bytes
    files: Mapping[str, bytes | memoryview]

    def read(self) -> tuple[onnx.ModelProto, ExternalData]:
        try:
            return onnx.ModelProto.FromString(self.main_file), _InMemory(None, files=self.files)
        except DecodeError as error:
            raise ModelError(f"its stored bytes are damaged: {error}") from None


@dataclass(frozen=True)
class _InMemory(ExternalData):
    """The external data of a `Bundle`."""

    files: Mapping[str, bytes | memoryview] = field(default_factory=dict)

    def read(self, tensor: onnx.TensorProto, size: int, where: str) -> HostArray:
        # A copy, unless it is bytes already: whoever lent a buffer may write to it.
        data = bytes(self.files.get(self.location(tensor), b""))
        if len(data) != size:
            raise ModelError(f"{where}: expected {size} bytes of stored data but found {len(data)}")
        return np.frombuffer(data, UINT8)


@dataclass(frozen=True, eq=False)
class Parts:
    """A model apart from its weights, which are the `arrays` that its tensors refer to by location.

    Nothing changes either, and a session made of it shares the arrays. Some may lie in the `mapped` files.
    """

    source: str
    proto: onnx.ModelProto
    arrays: Mapping[str, HostArray]
    mapped: Sequence[MappedFile] = ()

    def read(self) -> tuple[onnx.ModelProto, ExternalData]:
        mapped = {Path(str(k)): file for k, file in enumerate(self.mapped)}
        return copy.deepcopy(self.proto), ExternalData(None, decoded=self.arrays, mapped=mapped)


class Stored:
    """A loaded model in the form from which it can be written out as ONNX again.

    Each large tensor of `proto` is a reference to one of `arrays`. The graph shares those, so no weight is held twice.
    """

    def __init__(
        self, proto: onnx.ModelProto, arrays: Mapping[str, HostArray], mapped: Sequence[MappedFile] = ()
    ) -> None:
        self.arrays, self._mapped = arrays, mapped
        try:
            self._onnx = proto.SerializeToString()
        except (EncodeError, ValueError):  # It can still run.
            self._onnx = b""

    def require_unchanged(self) -> None:
        """Check the mapped files, before anything reads the weights."""
        for file in self._mapped:
            file.require_unchanged()

    def fingerprint(self) -> Iterator[bytes | memoryview]:
        """What tells this model from any other. For weights that are mapped, that is their file and their place."""
        yield self._onnx
        for array in self.arrays.values():
            places = ((x, array.ctypes.data - x.contents.ctypes.data) for x in self._mapped)
            found = [(x.identity, offset) for x, offset in places if 0 <= offset < x.contents.size]
            yield repr(found).encode() if found else raw_bytes(array)

    def parts(self, source: str) -> Parts:
        self.require_unchanged()
        try:
            proto = onnx.ModelProto.FromString(self._onnx)
        except DecodeError:
            proto = onnx.ModelProto()
        if not proto.HasField("graph"):
            raise UnsupportedError(
                f"{source} cannot be stored: even without its weights it is too large or too deeply nested for protobuf"
            )
        return Parts(source, proto, self.arrays, self._mapped)

    def bundle(self, source: str) -> Bundle:
        arrays = self.parts(source).arrays
        return Bundle(source, self._onnx, {name: raw_bytes(array) for name, array in arrays.items()})


def raw_bytes(array: HostArray) -> memoryview:
    """An array's bytes as `raw_data` holds them. For all but the narrow types, that is its own memory."""
    if array.dtype in NARROW or sys.byteorder == "big":
        return memoryview(onnx.numpy_helper.from_array(array).raw_data)
    return array.reshape(-1).view(UINT8).data
