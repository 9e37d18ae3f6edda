"""The kinds of handle, the interface of the driver that imports them, and that driver for the `cpu` device."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from cudaep._devices import Array, Device
from cudaep._dtypes import UINT8, DType, HostArray
from cudaep.interop import _fields
from cudaep.interop._fields import FieldError, Refused

ON_WINDOWS = sys.platform == "win32"


class Mapped(NamedTuple):
    """An import at `address`. `array` gives a view of it, for an offset, a shape and a type, that keeps it mapped."""

    address: int
    array: Callable[[int, tuple[int, ...], DType], Array]


_MESA_HEADER = struct.Struct("QQ")
"""The start of a file that Mesa's software drivers export: its own size, and the offset of the memory in it."""


class HandleKind(NamedTuple):
    """A kind of handle, with its names in onnxruntime and in CUDA."""

    name: str
    api: str | None
    form: Literal["fd", "win32", "host"]
    """A file descriptor, an NT handle, or something that the host reaches without an export."""
    ort: int
    cuda: str = ""


def _by_name(*kinds: HandleKind) -> dict[str, HandleKind]:
    return {kind.name: kind for kind in kinds}


MEMORY = _by_name(
    HandleKind("d3d12_resource", "d3d12", "win32", 0, "D3D12_RESOURCE"),
    HandleKind("d3d12_heap", "d3d12", "win32", 1, "D3D12_HEAP"),
    HandleKind("vulkan_win32", "vulkan", "win32", 2, "OPAQUE_WIN32"),
    HandleKind("vulkan_fd", "vulkan", "fd", 3, "OPAQUE_FD"),
    HandleKind("host_pointer", None, "host", 4),
)

SEMAPHORES = _by_name(
    HandleKind("d3d12_fence", "d3d12", "win32", 0, "D3D12_FENCE"),
    HandleKind("vulkan_timeline_win32", "vulkan", "win32", 1, "TIMELINE_SEMAPHORE_WIN32"),
    HandleKind("vulkan_timeline_fd", "vulkan", "fd", 2, "TIMELINE_SEMAPHORE_FD"),
    HandleKind("vulkan_timeline", "vulkan", "host", 0x10000),  # onnxruntime has no such kind, and passes the number on.
)


def kind_named(kinds: Mapping[str, HandleKind], name: object) -> HandleKind:
    if isinstance(name, str) and name.lower() in kinds:
        return kinds[name.lower()]
    raise FieldError("handle_type", f"expected one of {', '.join(map(repr, kinds))}, found {name!r}")


def platform_refusal(kind: HandleKind) -> str | None:
    """Why this operating system has no such handle, if it has none."""
    if kind.form == "host" or (kind.form == "win32") == ON_WINDOWS:
        return None
    return "Windows has no such handle" if ON_WINDOWS else "only Windows has such a handle"


class Timeline(Protocol):
    """A semaphore or a fence, whose value counts up."""

    def wait(self, device: Device, value: int) -> None:
        """Hold the device's later work back until the value is reached, without blocking the host now."""

    def signal(self, device: Device, value: int) -> None:
        """Set the value after the device's earlier work."""

    def release(self) -> None:
        """Let go of it. Nothing uses it after this returns."""


class Driver(ABC):
    """One device's side of sharing. Its arguments have been checked, and a file descriptor is its to keep."""

    name: str

    @abstractmethod
    def mismatch(self, key: str, identity: bytes) -> str | None:
        """What this device is, if it cannot share memory with the one of this "device_uuid" or "device_luid"."""

    @abstractmethod
    def refusal(self, kind: HandleKind) -> str | None:
        """Why it cannot import this kind of handle, if it cannot."""

    @abstractmethod
    def map_exported(self, kind: HandleKind, handle: int, size: int, dedicated: bool) -> Mapped:
        """Import a whole allocation."""

    @abstractmethod
    def map_host(self, memory: HostArray) -> Mapped:
        """Let the device reach these bytes."""

    def import_timeline(self, kind: HandleKind, handle: int) -> Timeline:
        """Import an exported semaphore, which only a GPU can."""
        raise Refused("handle_type", f"{self.name} cannot import {kind.name!r}")


@contextlib.contextmanager
def lent(kind: HandleKind, handle: Any) -> Iterator[int]:
    """The handle to import, such that the caller's own stays the caller's.

    CUDA never takes an NT handle. It takes a file descriptor, but only if the import succeeds.
    """
    if kind.form == "win32":
        yield _fields.non_null("handle", handle)
        return
    try:
        number = handle.fileno() if hasattr(handle, "fileno") else handle
        duplicate = os.dup(_fields.integer("handle", number, high=2**31 - 1))
    except (OSError, ValueError) as error:
        raise FieldError("handle", f"expected an open file descriptor, found {handle!r} ({error})") from None
    try:
        yield duplicate
    except Refused:
        os.close(duplicate)
        raise


class HostDriver(Driver):
    """The driver of the `cpu` device, whose memory is the host's."""

    name = "cpu"

    def mismatch(self, key: str, identity: bytes) -> str | None:
        """None, as every graphics device reaches host memory."""
        return None

    def refusal(self, kind: HandleKind) -> str | None:
        if kind.form == "host" or kind.name == "vulkan_fd":
            return None
        return f"that needs a GPU; use {'host_pointer' if kind.name in MEMORY else 'vulkan_timeline'!r}"

    def map_exported(self, kind: HandleKind, handle: int, size: int, dedicated: bool) -> Mapped:
        try:
            status = os.fstat(handle)
            header = os.pread(handle, _MESA_HEADER.size, 0) if stat.S_ISREG(status.st_mode) else b""
            total, start = _MESA_HEADER.unpack(header.ljust(_MESA_HEADER.size, b"\0"))
            if not _MESA_HEADER.size <= start < total == status.st_size:
                raise Refused(
                    "handle",
                    f"on {self.name}, expected memory that lavapipe has exported; "
                    "map another driver's memory, and import it as 'host_pointer'",
                )
            if size > total - start:
                raise Refused("size", f"expected at most the {total - start} bytes that the handle holds, found {size}")
            mapping = mmap.mmap(handle, start + size)
        except OSError as error:
            raise Refused("handle", f"it cannot be mapped for reading and writing: {error}") from None
        os.close(handle)  # The mapping has a descriptor of its own.
        return self.map_host(np.frombuffer(mapping, UINT8, size, start))

    def map_host(self, memory: HostArray) -> Mapped:
        def array(offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
            return np.ndarray(shape, dtype, memory, offset)

        return Mapped(memory.ctypes.data, array)


class _ForeignMemory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
        self._owner = owner


def host_bytes(handle: Any, size: int) -> HostArray:
    """The memory at a pointer, or that of a buffer such as `vkMapMemory` returns. `handle` is kept alive."""
    try:
        address = _fields.pointer("handle", handle)
    except FieldError:
        if isinstance(handle, int | np.generic):
            raise
        return _buffer_bytes(handle, size)
    if not address:
        raise FieldError("handle", "expected a pointer or a writable buffer, found null")
    room = _writable_bytes_at(address)
    if room == 0:
        raise FieldError("handle", f"there is no writable memory at {address:#x}")
    if room is not None and size > room:
        raise FieldError("size", f"expected at most the {room} bytes that are mapped at {address:#x}, found {size}")
    return np.asarray(_ForeignMemory(address, size, handle))


def _buffer_bytes(buffer: Any, size: int) -> HostArray:
    try:
        memory = np.frombuffer(buffer, UINT8)
    except (TypeError, ValueError, BufferError) as error:
        raise FieldError("handle", f"expected a pointer or a contiguous buffer: {error}") from None
    if not memory.flags.writeable:
        raise FieldError("handle", f"expected a writable buffer, found a read-only {type(buffer).__name__}")
    if size > memory.size:
        raise FieldError("size", f"expected at most the {memory.size} bytes that the handle holds, found {size}")
    return memory[:size]


def _writable_bytes_at(address: int) -> int | None:
    """How many bytes are writable from an address on, or None where the system does not say.

    A wrong pointer would otherwise end the process in the middle of a run.
    """
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return None
    end = address
    for span, permissions, *_ in map(bytes.split, lines):
        low, high = (int(bound, 16) for bound in span.split(b"-"))
        if low <= end < high and permissions.startswith(b"rw"):
            end = high
    return end - address
