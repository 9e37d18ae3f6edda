"""The configuration of graphics interop, and the identity of the graphics device that it names."""

from __future__ import annotations

import ctypes
import re
import uuid
from collections.abc import Iterable, Mapping
from ctypes import POINTER, byref, c_int32, c_uint32, c_void_p
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cudaep.interop import _fields
from cudaep.interop._fields import FieldError

GRAPHICS_APIS = {"d3d12": 1, "vulkan": 2}
"""The graphics APIs, with their values in OrtGraphicsApi."""

FIRST_VERSION = 25
_IDENTITY_BYTES = {"device_uuid": 16, "device_luid": 8}

_IID_DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7").bytes_le
_RELEASE, _GET_DEVICE, _GET_ADAPTER_LUID = 2, 7, 43


@dataclass(frozen=True)
class GraphicsInteropConfig:
    """The counterpart of onnxruntime's OrtGraphicsInteropConfig.

    `graphics_api` is "vulkan" or "d3d12", or its value in OrtGraphicsApi.

    `command_queue` is an optional `ID3D12CommandQueue *`, and None for Vulkan. It is a hint: interop works without it.

    `additional_options` maps strings to strings. "device_uuid" and "device_luid" name the graphics device in
    hexadecimal, so that `init` can refuse one that is not the CUDA device. Other keys are kept.

    `version` is onnxruntime's API version.
    """

    __module__ = "cudaep.interop"

    graphics_api: str
    command_queue: int | None = field(default=None, kw_only=True)
    additional_options: Mapping[str, str] = field(default_factory=dict, hash=False, kw_only=True)
    version: int = field(default=_fields.API_VERSION, kw_only=True)

    if TYPE_CHECKING:  # The fields are given in more forms than they are kept in.

        def __init__(
            self,
            graphics_api: str | int,
            *,
            command_queue: object = None,
            additional_options: Mapping[str, str] | Iterable[tuple[str, str]] | None = ...,
            version: int = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        vars(self).update(
            version=_fields.version(self.version, FIRST_VERSION),
            graphics_api=_graphics_api(self.graphics_api),
            command_queue=_fields.pointer("command_queue", self.command_queue) or None,
            additional_options=_options(self.additional_options),
        )
        if self.command_queue and self.graphics_api == "vulkan":
            raise FieldError("command_queue", f"expected None for Vulkan, found {self.command_queue:#x}")
        for key in _IDENTITY_BYTES:
            identity(self, key)


def identity(config: GraphicsInteropConfig, key: str) -> bytes | None:
    """The graphics device's UUID or LUID. nvidia-smi's prefix and dashes are allowed."""
    if (text := config.additional_options.get(key)) is None:
        return None
    digits, count = text.strip().removeprefix("GPU-").replace("-", ""), 2 * _IDENTITY_BYTES[key]
    if not re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits):
        raise FieldError(f"additional_options['{key}']", f"expected {count} hexadecimal digits, found {text!r}")
    return bytes.fromhex(digits)


def _graphics_api(value: Any) -> str:
    for name, code in GRAPHICS_APIS.items():
        if value.lower() == name if isinstance(value, str) else _is_number(value, code):
            return name
    raise FieldError("graphics_api", f"expected 'd3d12' (1) or 'vulkan' (2), found {value!r}")


def _is_number(value: Any, number: int) -> bool:
    try:
        return _fields.integer("graphics_api", value) == number
    except FieldError:
        return False


def _options(given: Any) -> dict[str, str]:
    try:
        if isinstance(given, str | bytes):
            raise TypeError
        options = {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise FieldError("additional_options", f"expected a dict or pairs of strings, found {given!r}") from None
    for key, value in options.items():
        # onnxruntime holds them as C strings, and drops a pair whose key is empty.
        if not (isinstance(key, str) and isinstance(value, str) and key) or re.search("[\0\ud800-\udfff]", key + value):
            raise FieldError(
                "additional_options", f"expected a key and a value of plain text, found {key!r} and {value!r}"
            )
    return options


def _com_call(this: int, slot: int, result: Any, *arguments: object) -> Any:
    methods = ctypes.cast(this, POINTER(POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(result, *[c_void_p] * (1 + len(arguments)))(methods[slot])(this, *arguments)


def luid_of_queue(queue: int) -> bytes:
    """The LUID of the adapter that an ID3D12CommandQueue belongs to, asked through COM's tables of methods."""
    device, luid = c_void_p(), ctypes.create_string_buffer(8)
    status = _com_call(queue, _GET_DEVICE, c_int32, _IID_DEVICE, byref(device))
    if status < 0 or not device.value:
        raise FieldError("command_queue", f"it belongs to no ID3D12Device (HRESULT {status % 2**32:#010x})")
    _com_call(device.value, _GET_ADAPTER_LUID, c_void_p, luid)  # A method returns a structure through a pointer.
    _com_call(device.value, _RELEASE, c_uint32)
    return luid.raw
