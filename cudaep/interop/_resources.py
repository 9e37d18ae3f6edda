"""What an application shares with a renderer: memory, semaphores, and the stream that waits for and signals them."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import stat
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from cudaep._devices import Array, Counters, CudaDevice, Device, aliases
from cudaep._dtypes import SUPPORTED, DType, describe
from cudaep._session import InferenceSession, lock_of
from cudaep.interop import _fields
from cudaep.interop._config import GraphicsInteropConfig
from cudaep.interop._context import (
    DeviceLike,
    OrtEpDevice,
    OrtSyncStream,
    Resource,
    as_ep_device,
    as_sync_stream,
    context_of,
)
from cudaep.interop._driver import MEMORY, SEMAPHORES, Mapped, Timeline, host_bytes, lent
from cudaep.interop._fields import FieldError
from cudaep.interop._vulkan import HostTimeline

_MOST_BYTES = 2**62
MOST_AXES = 64

if TYPE_CHECKING:
    from cudaep.interop._sim import MissingWaitCheck


class ExternalMemory(Resource):
    """Memory that a graphics API has allocated, imported into a device, which is given as to `init`.

    `handle_type` is "vulkan_fd", "vulkan_win32", "d3d12_resource", "d3d12_heap" or "host_pointer".

    `handle` stays the caller's. A file descriptor or an NT handle may be closed as soon as this returns.

    `size` is that of the whole allocation in bytes, and `offset` is where in it the imported region begins.

    `dedicated` says that Vulkan allocated the memory for one resource. A D3D12 resource always is.
    """

    __module__ = "cudaep.interop"

    def __init__(
        self,
        device: DeviceLike,
        handle_type: str,
        handle: object,
        size: int,
        *,
        offset: int = 0,
        dedicated: bool = False,
    ) -> None:
        context = context_of(device)
        kind = context.importable(MEMORY, handle_type)
        self._size = _fields.integer("size", size, 1, _MOST_BYTES)
        self._offset = _fields.integer("offset", offset, 0, self._size - 1)
        if not isinstance(dedicated, int | np.bool_) or dedicated not in (False, True):
            raise FieldError("dedicated", f"expected True or False, found {dedicated!r}")
        if dedicated and kind.name in ("d3d12_heap", "host_pointer"):
            raise FieldError("dedicated", f"a {kind.name!r} is never dedicated")
        self._mapped: Mapped | None
        identity: Hashable = aliases.HOST_POINTER
        if kind.form == "host":
            memory = host_bytes(handle, self._size)
            self._mapped, self._origin = context.driver.map_host(memory), memory.ctypes.data
        else:
            dedicated = bool(dedicated) or kind.name == "d3d12_resource"
            with lent(kind, handle) as ours:
                # Descriptors of one allocation are of one file. An NT handle tells nothing.
                identity = "NT handle" if kind.form == "win32" else os.fstat(ours)[stat.ST_INO : stat.ST_DEV + 1]
                # An exported allocation is mapped at an address that suits every element type.
                self._mapped, self._origin = context.driver.map_exported(kind, ours, self._size, dedicated), 0
        aliases.note_import(range(self._mapped.address, self._mapped.address + self._size), identity)
        super().__init__(context)

    def array(self, shape: int | Sequence[int], dtype: DTypeLike, offset: int = 0) -> Array:
        """A C-contiguous device array, `offset` bytes into the region, to be a feed or a bound output. No copy is made.

        It keeps the memory mapped for as long as it lives, even after `close`.
        """
        mapped = self._mapped
        self._require_open("memory")
        assert mapped is not None
        lengths, element = _shape(shape), _element_type(dtype)
        room = self._size - self._offset
        offset = _fields.integer("offset", offset, 0, room)
        if (nbytes := math.prod(lengths) * element.itemsize) > room - offset:
            raise FieldError(
                "shape",
                f"{describe(element, lengths)} takes {nbytes} bytes, but the region has {room - offset} "
                f"from the offset {offset}",
            )
        start = self._offset + offset
        if excess := (self._origin + start) % element.itemsize:
            raise FieldError(
                "offset",
                f"{element} must be aligned to {element.itemsize} bytes, but byte {start} of the allocation is "
                f"{excess} past that",
            )
        return mapped.array(start, lengths, element)

    def close(self) -> None:
        """End the import, once the last of its arrays is gone. On a GPU that waits for all queued work."""
        super().close()
        self._mapped = None


def _shape(shape: Any) -> tuple[int, ...]:
    listed = shape if np.iterable(shape) and not isinstance(shape, str | bytes) else (shape,)
    lengths = tuple(_fields.integer("shape", length) for length in listed)
    if len(lengths) > MOST_AXES or math.prod(filter(None, lengths)) > _MOST_BYTES // 8:
        raise FieldError("shape", f"no array can have the shape {lengths}")
    return lengths


def _element_type(dtype: Any) -> DType:
    try:
        element: DType | None = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        element = None
    if element is None or element not in SUPPORTED:
        raise FieldError("dtype", f"expected one of {', '.join(sorted(map(str, SUPPORTED)))}, found {dtype!r}")
    return element


class ExternalSemaphore(Resource):
    """A counter that a graphics API shares with a device, which is given as to `init`.

    `handle_type` is "vulkan_timeline_fd", "vulkan_timeline_win32" or "d3d12_fence". The `handle` stays the caller's,
    and may be closed as soon as this returns.

    For a driver that exports none, "vulkan_timeline" takes the pair of a VkDevice and its timeline VkSemaphore. The
    host then does the waiting and the signalling, and both must exist until `close`.
    """

    __module__ = "cudaep.interop"

    def __init__(self, device: DeviceLike, handle_type: str, handle: object) -> None:
        context = context_of(device)
        self._kind = context.importable(SEMAPHORES, handle_type)
        self._timeline: Timeline
        if self._kind.form == "host":
            self._timeline = HostTimeline(handle)
        else:
            with lent(self._kind, handle) as ours:
                self._timeline = context.driver.import_timeline(self._kind, ours)
        self._last_signalled = 0
        self._release = weakref.finalize(self, self._timeline.release)
        self._release.atexit = False
        super().__init__(context)

    def close(self) -> None:
        """End the import. On a GPU this waits for all queued work, so each queued wait must get its signal."""
        super().close()
        self._release()


class SyncStream(Resource):
    """A session's stream, on which waits and signals are queued between its runs.

    `session` is a cudaep.InferenceSession. With the plugin, an `onnxruntime.OrtEpDevice` stands for the stream that
    all sessions on it share, and an `onnxruntime.OrtSyncStream` for itself.
    """

    __module__ = "cudaep.interop"

    def __init__(self, session: InferenceSession | OrtEpDevice | OrtSyncStream | Device) -> None:
        self._device: Device
        self._lock: contextlib.AbstractContextManager[object]
        original = as_sync_stream(session)
        if isinstance(original, SyncStream):
            self._device, self._lock = original._device, original._lock
        elif ep_device := as_ep_device(session):
            ep_device.require_stream()
            self._device, self._lock = ep_device.device, ep_device.lock
        elif isinstance(session, InferenceSession):
            self._device, self._lock = lock_of(session).device, lock_of(session).mutex
        elif isinstance(session, Device):
            self._device, self._lock = session, threading.RLock()
        else:
            expected = "a cudaep.InferenceSession, or an OrtEpDevice or OrtSyncStream of the plugin"
            raise FieldError("session", f"expected {expected}, found {session!r}")
        self._wait_check = _wait_check_of(self._device)
        super().__init__(context_of(self._device))
        if original:
            self._config = original._config

    @property
    def config(self) -> GraphicsInteropConfig | None:
        """The configuration that the device had when the stream was made, if any."""
        return self._config and dataclasses.replace(self._config)

    def wait(self, semaphore: ExternalSemaphore, value: int) -> None:
        """Make later runs and signals wait until the semaphore reaches `value`. This call itself does not wait."""
        with self._locked():
            value = self._checked(semaphore, value)
            semaphore._timeline.wait(self._device, value)
            if self._wait_check:
                self._wait_check.waited(semaphore, value)

    def signal(self, semaphore: ExternalSemaphore, value: int) -> None:
        """Set the semaphore to `value` once the earlier runs have finished. For Vulkan the values must rise."""
        with self._locked():
            value = self._checked(semaphore, value)
            if semaphore._kind.api == "vulkan" and value <= semaphore._last_signalled:
                raise FieldError("value", f"expected more than {semaphore._last_signalled}, found {value}")
            semaphore._timeline.signal(self._device, value)
            semaphore._last_signalled = value
            if self._wait_check:
                self._wait_check.signalled(semaphore, value)

    def synchronize(self) -> None:
        """Block until every queued wait, run and signal has finished."""
        with self._locked(), self._device.activate():
            self._device.synchronize()
            if self._wait_check:
                self._wait_check.synchronized()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._require_open("stream")
        with self._lock:
            self._device.charge_to(Counters(), Device.meter)  # The present ones are the session's `last_run`.
            yield

    def _checked(self, semaphore: ExternalSemaphore, value: int) -> int:
        if not isinstance(semaphore, ExternalSemaphore):
            raise FieldError("semaphore", f"expected an ExternalSemaphore, found {semaphore!r}")
        semaphore._require_open("semaphore")
        if semaphore._context is not self._context:
            names = semaphore._context.name, self._context.name
            raise FieldError("semaphore", "it was imported into {}, but the stream is on {}".format(*names))
        if self._config and self._config.graphics_api != semaphore._kind.api:
            api = self._config.graphics_api
            raise FieldError("semaphore", f"it is a {semaphore._kind.name!r}, but the stream was made for {api!r}")
        return _fields.integer("value", value)


def _wait_check_of(device: Device) -> MissingWaitCheck | None:
    """The simulator's check, of which a stream has one however many `SyncStream`s stand for it."""
    if not isinstance(device, CudaDevice) or device.name != "sim":
        return None
    from cudaep._devices.sim import SimRuntime
    from cudaep.interop._sim import MissingWaitCheck

    assert isinstance(device.runtime, SimRuntime)
    if not isinstance(device.runtime.on_adopt, MissingWaitCheck):
        device.runtime.on_adopt = MissingWaitCheck()
    return device.runtime.on_adopt
