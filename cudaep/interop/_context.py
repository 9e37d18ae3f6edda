"""Each device's interop state, and the way to it from a name, a session or an object of onnxruntime's."""

from __future__ import annotations

import collections
import dataclasses
import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeAlias

from cudaep._devices import CudaDevice, Device, open_device
from cudaep._devices.forking import cached_property
from cudaep._session import InferenceSession, lock_of
from cudaep.interop import _driver
from cudaep.interop._config import GraphicsInteropConfig, identity, luid_of_queue
from cudaep.interop._driver import Driver, HandleKind, HostDriver, kind_named, platform_refusal
from cudaep.interop._fields import FieldError, Refused


class OrtEpDevice(Protocol):
    """onnxruntime's class of this name, for type checkers. onnxruntime itself has no annotations."""

    @property
    def ep_name(self) -> str: ...


class OrtSyncStream(Protocol):
    """onnxruntime's class of this name, for type checkers."""

    def get_handle(self) -> int: ...


DeviceLike: TypeAlias = str | InferenceSession | OrtEpDevice | Device
"""A device's name, a session on it, an EP device of the plugin, or the device itself."""

_lock = threading.RLock()
_contexts: dict[str | int, Context] = {}


class Context:
    """What the process knows of one device: its driver, its configuration, and what was made under that."""

    def __init__(self, key: str | int) -> None:
        """Start without a configuration. `key` is a GPU's number, or another device's name."""
        self._key, self.name = key, f"cuda:{key}" if isinstance(key, int) else key
        self.config: GraphicsInteropConfig | None = None
        self.users: weakref.WeakSet[Resource] = weakref.WeakSet()

    @cached_property
    def driver(self) -> Driver:
        return _open_driver(self._key)

    def init(self, config: GraphicsInteropConfig) -> None:
        if config.graphics_api == "d3d12" and not _driver.ON_WINDOWS:
            raise FieldError("graphics_api", "D3D12 needs Windows; use 'vulkan'")
        for key in ("device_uuid", "device_luid"):
            if (given := identity(config, key)) is not None:
                self._require_same(f"additional_options['{key}']", key, given)
        if config.command_queue:
            self._require_same("command_queue", "device_luid", luid_of_queue(config.command_queue))
        with _lock:
            if self.config is not None:
                raise FieldError(
                    "device",
                    f"interop on {self.name} is initialised already, for {self.config.graphics_api!r}; "
                    "deinitialise it first",
                )
            self.config = config

    def _require_same(self, field: str, key: str, given: bytes) -> None:
        if (own := self.driver.mismatch(key, given)) is not None:
            raise FieldError(field, f"the graphics device is {given.hex()}, but {self.name} {own}")

    def deinit(self) -> None:
        if self.users:
            gc.collect()  # What was dropped is no longer in use, even if it lies in a cycle.
        with _lock:
            if self.config is None:
                raise FieldError("device", f"interop on {self.name} is not initialised")
            if counts := collections.Counter(type(user).__name__ for user in self.users):
                listed = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
                raise FieldError("device", f"interop on {self.name} is in use; first close {listed}")
            self.config = None

    def importable(self, kinds: Mapping[str, HandleKind], name: object) -> HandleKind:
        """The kind of handle that has this name, or an error that says why it cannot be imported now."""
        kind, config = kind_named(kinds, name), self.config
        problem = f"{self.name} cannot import {kind.name!r}"
        if config and kind.api not in (None, config.graphics_api):
            raise FieldError("handle_type", f"{problem}: its interop was initialised for {config.graphics_api!r}")
        if reason := platform_refusal(kind) or self.driver.refusal(kind):
            raise Refused("handle_type", f"{problem}: {reason}")
        return kind


class Resource:
    """Something that stands in the way of `deinit` from when it is made under a configuration until it is closed."""

    def __init__(self, context: Context) -> None:
        self._context, self._is_closed = context, False
        with _lock:
            self._config: GraphicsInteropConfig | None = context.config
            if self._config is not None:
                context.users.add(self)

    def _require_open(self, field: str) -> None:
        if self._is_closed:
            raise FieldError(field, f"the {type(self).__name__} is closed")

    def close(self) -> None:
        """Stop standing in the way of `deinit`. Closing twice does no harm."""
        with _lock:
            self._is_closed = True
            self._context.users.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PluginDevice(ABC):
    """An OrtEpDevice of the plugin, as interop uses it."""

    device: Device
    """The device, on the stream that all of its sessions work on."""
    lock: AbstractContextManager[object]

    @abstractmethod
    def require_stream(self) -> None:
        """Raise unless everything that its sessions do is on the stream of `device`."""

    @abstractmethod
    def init(self, config: GraphicsInteropConfig) -> None:
        """Initialise interop through onnxruntime."""

    @abstractmethod
    def deinit(self) -> None:
        """Deinitialise interop through onnxruntime."""


class Plugin(ABC):
    """The plugin's way to turn onnxruntime's objects into devices and streams."""

    @abstractmethod
    def ep_device(self, value: object) -> PluginDevice | None:
        """The device that an OrtEpDevice stands for, or None for anything else."""

    @abstractmethod
    def sync_stream(self, value: object) -> Resource | None:
        """The `SyncStream` that an OrtSyncStream stands for, or None for anything else."""


plugin: Plugin | None = None
"""The loaded plugin. It lies above this package, so it sets this itself."""


def as_ep_device(value: object) -> PluginDevice | None:
    return plugin.ep_device(value) if plugin else None


def as_sync_stream(value: object) -> Resource | None:
    return plugin.sync_stream(value) if plugin else None


def context_of(device: DeviceLike) -> Context:
    if isinstance(device, InferenceSession):
        device = lock_of(device).device
    elif isinstance(device, str):
        device = open_device(device)
    elif ep_device := as_ep_device(device):
        device = ep_device.device
    elif not isinstance(device, Device):
        expected = "a device's name, a cudaep.InferenceSession or an OrtEpDevice of the plugin"
        raise FieldError("device", f"expected {expected}, found {device!r}")
    index = device.runtime.gpu_index if isinstance(device, CudaDevice) else None
    key = device.name if index is None else index
    with _lock:
        if key not in _contexts:
            _contexts[key] = Context(key)
        return _contexts[key]


def _open_driver(key: str | int) -> Driver:
    if isinstance(key, int):
        from cudaep.interop._cuda import CudaDriver

        return CudaDriver(key)
    if key == "sim":
        from cudaep.interop._sim import SimDriver

        return SimDriver()
    return HostDriver()


def init(device: DeviceLike, config: GraphicsInteropConfig) -> None:
    """Check `config` and store it for a device, in the whole process, until `deinit`. Later streams carry it.

    `device` is a device's name, or a session on it. If it is an `onnxruntime.OrtEpDevice` of the plugin, the call goes
    through onnxruntime's InitGraphicsInteropForEpDevice.
    """
    receiver = as_ep_device(device) or context_of(device)
    if not isinstance(config, GraphicsInteropConfig):
        raise FieldError("config", f"expected a GraphicsInteropConfig, found {type(config).__name__}")
    receiver.init(dataclasses.replace(config))  # The caller can still change the options of its own.


def deinit(device: DeviceLike) -> None:
    """Forget a device's configuration. The streams, memory and semaphores made since `init` must be closed."""
    (as_ep_device(device) or context_of(device)).deinit()
