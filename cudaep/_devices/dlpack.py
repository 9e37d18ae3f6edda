"""Arrays of other libraries, through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cudaep._dtypes import BFLOAT16, HostArray
from cudaep._errors import DeviceError

# DLDeviceType: plain and page-locked host memory; device and managed memory.
HOST_KINDS = frozenset({1, 3})
CUDA_KINDS = frozenset({2, 13})

_UNSIGNED_CODE = 1
_BFLOAT_CODE = 4

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first members of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _BfloatAsUnsigned:
    """A bfloat16 tensor that exports itself as uint16, because NumPy's importer knows no bfloat16."""

    def __init__(self, value: Any) -> None:
        self._capsule = value.__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        if (head.code, head.bits) != (_BFLOAT_CODE, 16):
            raise BufferError(f"unsupported element type (DLPack code {head.code}, {head.bits} bits)")
        head.code = _UNSIGNED_CODE

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def location(value: Any) -> tuple[int, int] | None:
    """The kind and the number of the device that holds `value`, or None if it does not speak DLPack."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, number = value.__dlpack_device__()
    return int(kind), int(number)


def host_view(value: Any) -> HostArray | None:
    """A NumPy array over the memory of `value`, or None if that is not a DLPack array in host memory."""
    where = location(value)
    if where is None or where[0] not in HOST_KINDS:
        return None
    try:
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):
            relabelled: Any = _BfloatAsUnsigned(value)
            return np.from_dlpack(relabelled).view(BFLOAT16)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DeviceError(f"cannot import a {type(value).__name__} through DLPack: {error}") from error
