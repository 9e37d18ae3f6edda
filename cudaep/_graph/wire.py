"""Reading a large model's weights straight from its file, so that protobuf never holds them.

Parsing the whole file would keep three copies at once: its bytes, the message and the arrays.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import onnx

from cudaep._dtypes import UINT8, HostArray

_LEAST_BYTES = 1 << 14
"""A shorter field is left as it is."""

_MOST_FIELDS, _LISTS = 1 << 8, (onnx.AttributeProto.DESCRIPTOR, onnx.TensorProto.DESCRIPTOR)
"""These may have a field for each of millions of numbers or strings, which are not gone through one by one."""

_ALIGNMENT, _MOST_DEPTH = 64, 100
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


def without_weights(file: IO[bytes], size: int) -> tuple[bytes, dict[bytes, HostArray]]:
    """A model's bytes with a short key in place of each long `raw_data`, and the data by key.

    A `ValueError` says that the file is not as ONNX's writers leave one, and is best left to protobuf.
    """
    reader = _Reader(file, size)
    return b"".join(reader.message(onnx.ModelProto.DESCRIPTOR, size, 0)), reader.data


class _Reader:
    """One pass over a file. The data share one allocation, which NumPy then asks to have in huge pages."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self.data = file, dict[bytes, HostArray]()
        self._room: HostArray = np.empty(size + (size // _LEAST_BYTES + 1) * _ALIGNMENT, UINT8)

    def message(self, descriptor: Any, end: int, depth: int) -> Iterator[bytes]:
        file, count = self._file, 0
        while file.tell() < end:
            if (count := count + 1) > _MOST_FIELDS and descriptor in _LISTS:
                yield self._bytes(end - file.tell())
                return
            tag = self._varint()
            if (kind := tag & 7) == _VARINT:
                yield _varint(tag) + _varint(self._varint())
                continue
            length = self._varint() if kind == _DELIMITED else _FIXED_BYTES.get(kind)
            if length is None or file.tell() + length > end or depth > _MOST_DEPTH:
                raise ValueError("a field does not fit its message")
            field = descriptor.fields_by_number.get(tag >> 3) if length >= _LEAST_BYTES else None
            if field is _RAW_DATA:
                content = self._set_aside(length)
            elif field is not None and field.message_type is not None:
                content = b"".join(self.message(field.message_type, file.tell() + length, depth + 1))
            else:
                content = self._bytes(length)
            yield _varint(tag) + (_varint(len(content)) if kind == _DELIMITED else b"")
            yield content
        if file.tell() > end:
            raise ValueError("a number does not fit its message")

    def _bytes(self, length: int) -> bytes:
        if len(content := self._file.read(length)) < length:
            raise ValueError("the file ends early")
        return content

    def _set_aside(self, length: int) -> bytes:
        room = self._room[-self._room.ctypes.data % _ALIGNMENT :]
        data, self._room = room[:length], room[length:]
        if self._file.readinto(data.data) < length:  # type: ignore[attr-defined]
            raise ValueError("the file ends early")
        self.data[key := secrets.token_bytes(16)] = data
        return key

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1)
            value |= (byte & 127) << shift
            if shift and not byte:  # Written anew it would be shorter, and protobuf would not get to judge it.
                break
            if byte < 128:
                return value
        raise ValueError("a number is too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
