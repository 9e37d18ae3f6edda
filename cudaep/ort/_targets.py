"""The plugin's devices as onnxruntime knows them: their kinds of memory, their streams and their events."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cudaep._devices import Array, Device, open_device
from cudaep._devices.cuda import driver
from cudaep._devices.cuda.runtime import Event, Runtime
from cudaep._devices.forking import cached_property
from cudaep._dtypes import DType
from cudaep._errors import DeviceError, OperandError
from cudaep._execution import recorders
from cudaep.interop import SyncStream
from cudaep.ort._abi import (
    CPU,
    DEVICE_ALLOCATOR,
    DEVICE_MEMORY,
    GPU,
    HOST_ACCESSIBLE,
    NVIDIA,
    STRUCTS,
    api,
    array,
    host_array,
    host_view,
    put,
    require_memory,
    tensor_type,
)
from cudaep.ort._shim import CallbackKind, Releasable, implements

_IN_ORDER = nullcontext()


class EpTarget:
    """A device that the plugin offers. This class is the host, which has no stream and no allocator of ours."""

    is_host = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.RLock()
        self.memory_info = self._describe_memory()

    def _describe_memory(self) -> int:
        return api.CreateMemoryInfo_V2(b"Cpu", CPU, 0, 0, DEVICE_MEMORY, 0, DEVICE_ALLOCATOR)

    @cached_property
    def _first_device(self) -> Device:
        return open_device(self.name)

    @property
    def device(self) -> Device:
        """The device that all sessions share, to be used inside `working`. It is opened by its first use."""
        with self._lock:
            return self._first_device

    @property
    def stream(self) -> int | None:
        return None

    def stream_of(self, context: int) -> int:
        """The stream that onnxruntime gives a kernel, or 0."""
        return 0

    def between(self, stream: int) -> AbstractContextManager[None]:
        """Put the work queued inside after the work on `stream`, and that stream's later work after it."""
        return _IN_ORDER

    @contextlib.contextmanager
    def working(self, stream: int = 0) -> Iterator[Device]:
        """Lock and activate the shared device, with its work in order with that on `stream`."""
        with self.between(stream), self._lock, self._first_device.activate():
            for usage in recorders:
                usage.devices.add(self._first_device)
            yield self._first_device

    def view(self, pointer: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return host_view(pointer, shape, dtype)

    def array(self, value: int) -> Array:
        """An OrtValue without a copy: an array of the device, or NumPy's if it lies in pageable memory."""
        return host_array(value)

    def resident(self, value: int) -> Array:
        """An OrtValue on the device, inside `working`. A body's output may be its trip number, which is on the host."""
        x = self.array(value)
        return self.device.upload(x) if isinstance(x, np.ndarray) else x

    def output(self, context: int, index: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """The memory that onnxruntime has, or now allocates, for a kernel's output."""
        value = api.KernelContext_GetOutput(context, index, array(shape), len(shape))
        if (expected := tensor_type(value)[0]) != dtype:
            raise OperandError(f"onnxruntime expects {expected} as output {index}, but it is {dtype}")
        return self.view(api.GetTensorData(value), shape, dtype)


class GpuTarget(EpTarget):
    """A GPU or the simulator.

    All of the plugin's work on it goes to one stream. onnxruntime frees memory that queued work still uses, and names
    no stream when it allocates, so only that order makes it safe to hand the memory out again.
    """

    is_host = False

    def __init__(self, name: str, ordinal: int) -> None:
        self.ordinal = ordinal
        super().__init__(name)
        self.pinned_info = self.describe_memory(HOST_ACCESSIBLE)
        self.streams: dict[int, Runtime] = {}
        """The other streams that the plugin has made, by handle."""
        self.sync_streams: dict[int, SyncStream] = {}
        """Those streams, each with the interop configuration that it was made under."""

    def _describe_memory(self) -> int:
        return self.describe_memory(DEVICE_MEMORY)

    def describe_memory(self, kind: int, allocator: int = DEVICE_ALLOCATOR) -> int:
        name = b"CudaPinned" if kind == HOST_ACCESSIBLE else b"Cuda"
        return api.CreateMemoryInfo_V2(name, GPU, NVIDIA, self.ordinal, kind, 0, allocator)

    @cached_property
    def runtime(self) -> Runtime:
        return runtime_of(self.device)

    @property
    def stream(self) -> int:
        return self.runtime.stream_handle

    def stream_of(self, context: int) -> int:
        return api.KernelContext_GetGPUComputeStream(context)

    def runtime_on(self, stream: int) -> Runtime:
        if stream == self.stream:
            return self.runtime
        return self.streams.get(stream) or runtime_of(open_device(self.name, stream))

    def between(self, stream: int) -> AbstractContextManager[None]:
        is_ours = stream in (0, self.stream)  # This opens the device.
        self._first_device.do_host_waits()
        if sync_stream := self.sync_streams.get(stream):
            sync_stream._device.do_host_waits()
        return _IN_ORDER if is_ours else self._bridge(self.runtime_on(stream))

    @contextlib.contextmanager
    def _bridge(self, other: Runtime) -> Iterator[None]:
        with self._lock:
            self.runtime.wait_event(other.record())
        try:
            yield
        finally:
            with self._lock:
                other.wait_event(self.runtime.record())

    def view(self, pointer: int, shape: tuple[int, ...], dtype: DType) -> Array:
        if 0 not in shape:
            return self.runtime.view(require_memory(pointer, shape, dtype), shape, dtype)
        with self.working() as device:
            return device.empty(shape, dtype)

    def array(self, value: int) -> Array:
        dtype, shape = tensor_type(value)
        # Pinned memory counts as the device's: a kernel can reach it, and the host could not without waiting.
        view = host_view if is_pageable(api.Value_GetMemoryDevice(value)) else self.view
        return view(api.GetTensorData(value), shape, dtype)


def runtime_of(device: Any) -> Runtime:
    runtime: Runtime = device.runtime
    return runtime


def is_pageable(memory_device: int) -> bool:
    return api.MemoryDevice_GetDeviceType(memory_device) == CPU


class Targets:
    """The GPUs, the host and the simulator, in this order. The simulator takes the ordinal after the last GPU."""

    def __init__(self) -> None:
        try:
            count = driver.count_gpus()
        except DeviceError:
            count = 0
        usable = range(count if count and importlib.util.find_spec("cupy") else 0)
        self.gpus = [*(GpuTarget(f"cuda:{k}", k) for k in usable), GpuTarget("sim", count)]
        self.by_name = {target.name: target for target in (*self.gpus[:-1], EpTarget("cpu"), self.gpus[-1])}

    def named(self, name: str) -> EpTarget:
        """The target for any name that a session takes for its device."""
        if name not in self.by_name:
            device = open_device(name)
            name = device.name if not device.is_gpu else f"cuda:{runtime_of(device).gpu_index}"
        target = self.by_name[name]
        target.device  # noqa: B018 - A device that cannot be used says so now.
        return target

    def owning(self, memory_device: int) -> GpuTarget | None:
        """The target whose device memory or pinned memory this is."""
        ordinal = api.MemoryDevice_GetDeviceId(memory_device)
        maker = api.MemoryDevice_GetDeviceType(memory_device), api.MemoryDevice_GetVendorId(memory_device)
        return next((gpu for gpu in self.gpus if gpu.ordinal == ordinal), None) if maker == (GPU, NVIDIA) else None


class EpStream(Releasable):
    """An OrtSyncStreamImpl. A session's are all the target's one stream, and the application's are their `own`."""

    layout = STRUCTS["OrtSyncStreamImpl"]
    constants = {"OnSessionRunEnd": 0}  # noqa: RUF012
    identity_member = "GetHandle"

    def __init__(self, target: GpuTarget, own: bool) -> None:
        self.target = target
        self.device = open_device(target.name, None if own else target.stream)
        self.runtime = runtime_of(self.device)
        self._key = self.runtime.stream_handle if own else 0
        if own:
            target.streams[self._key] = self.runtime
            target.sync_streams[self._key] = SyncStream(self.device)
        super().__init__(self.runtime.stream_handle)

    @implements("CreateNotification")
    def create_notification(self, result: int) -> None:
        put(result, Notification(self).address)

    @implements("Flush")
    def flush(self) -> None:
        self.device.do_host_waits()
        with self.device.failures():
            self.device.synchronize()

    @implements("Release", CallbackKind.PLAIN)
    def release(self) -> None:
        self.target.streams.pop(self._key, None)
        if sync_stream := self.target.sync_streams.pop(self._key, None):
            sync_stream.close()
        super().release()


class Notification(Releasable):
    """An OrtSyncNotificationImpl: an event on a stream."""

    layout = STRUCTS["OrtSyncNotificationImpl"]

    def __init__(self, stream: EpStream) -> None:
        self._stream = stream
        self._event: Event | None = None
        super().__init__()

    @implements("Activate")
    def activate(self) -> None:
        self._event = self._stream.runtime.record()

    @implements("WaitOnDevice")
    def wait_on_device(self, consumer: int) -> None:
        self._stream.target.runtime_on(api.SyncStream_GetHandle(consumer)).wait_event(self._mark())

    @implements("WaitOnHost")
    def wait_on_host(self) -> None:
        self._mark().synchronize()

    def _mark(self) -> Event:
        """The recorded event, or else a new one, which is as good: onnxruntime only logs a failure to activate."""
        return self._event or self._stream.runtime.record()
