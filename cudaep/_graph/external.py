"""Tensor data kept in files beside the model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from cudaep._dtypes import UINT8, HostArray
from cudaep._errors import ModelError
from cudaep._graph import lfs
from cudaep._graph.names import text


@dataclass(frozen=True)
class ExternalData:
    """`model_file` is None for a model in memory. An IR model knows the folder of each location: `folders`."""

    model_file: Path | None
    folders: Mapping[str, Path] = field(default_factory=dict)
    decoded: Mapping[str, HostArray] = field(default_factory=dict)
    """The tensors that are arrays already, by location."""

    @staticmethod
    def location(tensor: onnx.TensorProto) -> str:
        return {entry.key: text(entry.value) for entry in tensor.external_data}.get("location", "")

    def read(self, tensor: onnx.TensorProto, size: int, where: str) -> HostArray:
        """The `size` bytes of a tensor. They are copied, not mapped, so the file may change afterwards."""
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        path = self.find(tensor, where)
        where = f"{where}: external data file '{self.location(tensor)}'"
        offset, length = _count(entries, "offset", 0, where), _count(entries, "length", size, where)
        # Some writers store a length of 0 for "not given", and onnxruntime reads it so.
        if length not in (size, 0):
            raise ModelError(f"{where}: expected a length of {size} bytes, from the dims, but found {length}")
        try:
            available = path.stat().st_size
            if offset + size <= available:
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
                start = file.read(lfs.START_BYTES)
        except (OSError, ValueError) as error:
            raise ModelError(f"{where} cannot be read: {error}") from error
        if lfs.is_pointer(start):
            raise ModelError(f"{where} is {lfs.POINTER}")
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
