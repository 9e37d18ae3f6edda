"""Reading arguments in the forms that graphics bindings give them. Each error begins with the field's name."""

from __future__ import annotations

import ctypes
import operator
import sys
from typing import Any

from cudaep._errors import DeviceError, FeedError

API_VERSION = 32
"""The newest ORT_API_VERSION that is known to keep the interop structures as they were."""

LARGEST = 2**64 - 1


class FieldError(FeedError):
    """A configuration, a handle or a range is invalid."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)

    def __str__(self) -> str:
        return ": ".join(self.args)


class Refused(FieldError, DeviceError):
    """A device's driver has not taken a handle. Either of the two may be at fault."""


def integer(field: str, value: Any, low: int = 0, high: int = LARGEST) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise FieldError(field, f"expected an integer, found {value!r}")
    if not low <= number <= high:
        wanted = f"at least {low}" if number < low else f"at most {high}"
        raise FieldError(field, f"expected {wanted}, found {number}")
    return number


def version(value: Any, first: int) -> int:
    """A structure's API version, where `first` is the one that introduced it."""
    number = integer("version", value)
    if not first <= number <= API_VERSION:
        raise FieldError("version", f"expected an API version from {first} to {API_VERSION}, found {number}")
    return number


def pointer(field: str, value: Any) -> int:
    """An address or a native handle, given as an integer, by ctypes, by cffi or by pywin32. Null is 0."""
    if value is None:
        return 0
    if isinstance(value, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    if (cffi := sys.modules.get("_cffi_backend")) and isinstance(value, cffi.FFI.CData):
        try:
            return int(cffi.FFI().cast("uintptr_t", value))
        except TypeError:
            raise FieldError(field, f"expected a pointer or a handle, found {value!r}") from None
    return integer(field, int(value) if type(value).__name__ == "PyHANDLE" else value)


def non_null(field: str, value: Any) -> int:
    address = pointer(field, value)
    if address in (0, LARGEST):
        raise FieldError(field, f"expected a valid handle, found {'INVALID_HANDLE_VALUE' if address else 'null'}")
    return address
