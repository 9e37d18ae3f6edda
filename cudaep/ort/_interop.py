"""The plugin's side of OrtInteropApi, over `cudaep.interop`, and the calls of that API that its binding lacks."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import byref
from typing import Any

from cudaep._devices import Array
from cudaep._errors import FeedError
from cudaep._graph.declared import DTYPES
from cudaep.interop import ExternalMemory, ExternalSemaphore, GraphicsInteropConfig, SyncStream, _fields
from cudaep.interop._config import FIRST_VERSION, GRAPHICS_APIS
from cudaep.interop._context import Plugin, PluginDevice, Resource, context_of
from cudaep.interop._driver import MEMORY, SEMAPHORES, HandleKind
from cudaep.interop._fields import FieldError
from cudaep.interop._resources import MOST_AXES
from cudaep.ort._abi import (
    STRUCTS,
    InteropConfig,
    MemoryDescriptor,
    OrtError,
    SemaphoreDescriptor,
    TensorDescriptor,
    api,
    array,
    make_pairs,
    put,
    read_pairs,
    words,
)
from cudaep.ort._options import PROVIDER
from cudaep.ort._shim import CallbackKind, Native, Releasable, implements, live
from cudaep.ort._targets import EpTarget, GpuTarget, Targets

_FIRST_DESCRIPTOR_VERSION = 24
_ENUM = 2**32 - 1
"""The bits of a word that hold an enumeration's value."""

_ORT_FIELDS = {"handle": "native_handle", "size": "size_bytes", "offset": "offset_bytes", "dtype": "element_type"}


class GraphicsFactory(Plugin):
    """The factory's part in interop. onnxruntime checks nothing but nulls before it calls these members."""

    targets: Targets
    ep_devices: dict[int, EpTarget]

    @implements("InitGraphicsInterop")
    def init_interop(self, ep_device: int, address: int) -> None:
        given = InteropConfig.from_address(address)
        _fields.version(given.version, FIRST_VERSION)  # Under another version, the rest may be anything.
        config = GraphicsInteropConfig(
            given.graphics_api,
            command_queue=given.command_queue,
            additional_options=read_pairs(given.additional_options),
            version=given.version,
        )
        context_of(self.ep_devices[ep_device].device).init(config)

    @implements("DeinitGraphicsInterop")
    def deinit_interop(self, ep_device: int) -> None:
        context_of(self.ep_devices[ep_device].device).deinit()

    @implements("CreateExternalResourceImporterForDevice")
    def create_importer(self, ep_device: int, result: int) -> None:
        put(result, Importer(ep_device, self.ep_devices[ep_device]).address)

    def ep_device(self, value: Any) -> PluginDevice | None:
        if not _is(value, "OrtEpDevice"):
            return None
        if value.ep_name != PROVIDER:
            raise FieldError("device", f"expected an EP device of {PROVIDER}, found one of {value.ep_name}")
        name = value.ep_metadata["device"]
        ((ep_device, target),) = (entry for entry in self.ep_devices.items() if entry[1].name == name)
        return _EpDevice(ep_device, target)

    def sync_stream(self, value: Any) -> SyncStream | None:
        return _stream_named(self.targets.gpus, value.get_handle(), "session") if _is(value, "OrtSyncStream") else None


def _is(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules["onnxruntime"], name))


class _EpDevice(PluginDevice):
    """An OrtEpDevice that the application has passed to `cudaep.interop`."""

    def __init__(self, address: int, target: EpTarget) -> None:
        self._address, self._target = address, target
        self.device, self.lock = target.device, target._lock

    def require_stream(self) -> None:
        if self._target.is_host:
            raise FieldError("session", "onnxruntime has no stream on cpu; wait on the host before the run")

    def init(self, config: GraphicsInteropConfig) -> None:
        with make_pairs(config.additional_options) as options:
            code, queue = GRAPHICS_APIS[config.graphics_api], config.command_queue or 0
            given = InteropConfig(config.version, code, queue, options)
            _call(api.InitGraphicsInteropForEpDevice, self._address, byref(given))

    def deinit(self) -> None:
        _call(api.DeinitGraphicsInteropForEpDevice, self._address)


def _call(function: Callable[..., int], *arguments: object) -> None:
    try:
        function(*arguments)
    except OrtError as error:
        raise FeedError(str(error).removeprefix("cudaep: ")) from None


@contextlib.contextmanager
def _in_onnxruntimes_words(**more: str) -> Iterator[None]:
    """Give the fields in errors the names that onnxruntime's descriptors have."""
    try:
        yield
    except FieldError as error:
        field, problem = error.args
        name, bracket, index = field.partition("[")
        raise FieldError((_ORT_FIELDS | more).get(name, name) + bracket + index, problem) from None


class ResourceImporter(Resource):
    """An importer's claim on the configuration."""


class Importer(Releasable):
    """An OrtExternalResourceImporterImpl, which imports memory and semaphores into one device."""

    layout = STRUCTS["OrtExternalResourceImporterImpl"]

    def __init__(self, ep_device: int, target: EpTarget) -> None:
        self._ep_device, self._target, self._context = ep_device, target, context_of(target.device)
        self._claim = ResourceImporter(self._context)
        super().__init__()

    def _kind(self, kinds: Mapping[str, HandleKind], code: int) -> HandleKind:
        kind = next((kind for kind in kinds.values() if kind.ort == code), None)
        if kind is None:
            raise FieldError("handle_type", f"expected one of {[kind.ort for kind in kinds.values()]}, found {code}")
        if kinds is SEMAPHORES and self._target.is_host:
            raise FieldError("handle_type", "onnxruntime has no stream on cpu to use a semaphore on")
        return self._context.importable(kinds, kind.name)

    def _can_import(self, kinds: Mapping[str, HandleKind], code: int) -> bool:
        try:
            self._kind(kinds, code & _ENUM)
        except FieldError:
            return False
        return True

    @implements("CanImportMemory", CallbackKind.PLAIN)
    def can_import_memory(self, code: int) -> bool:
        return self._can_import(MEMORY, code)

    @implements("CanImportSemaphore", CallbackKind.PLAIN)
    def can_import_semaphore(self, code: int) -> bool:
        return self._can_import(SEMAPHORES, code)

    @implements("ImportMemory")
    def import_memory(self, address: int, result: int) -> None:
        given = _read_descriptor(MemoryDescriptor, address)
        with _in_onnxruntimes_words():
            name, device = self._kind(MEMORY, given.handle_type).name, self._target.device
            memory = ExternalMemory(device, name, given.native_handle, given.size_bytes, offset=given.offset_bytes)
        put(result, MemoryHandle(memory, self._ep_device, given).address)

    @implements("ImportSemaphore")
    def import_semaphore(self, address: int, result: int) -> None:
        given = _read_descriptor(SemaphoreDescriptor, address)
        with _in_onnxruntimes_words(handle_type="type"):
            kind, handle = self._kind(SEMAPHORES, given.type), given.native_handle
            if kind.form == "host":
                handle = words(_fields.non_null("handle", handle), 2)
            semaphore = ExternalSemaphore(self._target.device, kind.name, handle)
        put(result, SemaphoreHandle(semaphore, self._ep_device, given).address)

    @implements("CreateTensorFromMemory")
    def create_tensor(self, handle: int, address: int, result: int) -> None:
        given, memory = _read_descriptor(TensorDescriptor, address), self._resource(MemoryHandle, handle, "mem_handle")
        rank = _fields.integer("rank", given.rank, high=MOST_AXES)
        shape = (ctypes.c_int64 * rank).from_address(_fields.non_null("shape", given.shape))[:] if rank else []
        with _in_onnxruntimes_words():
            view = memory.array(shape, DTYPES.get(given.element_type, given.element_type), given.offset_bytes)
        deleter = _Deleter(self._target, view)
        try:
            value = api.CreateTensorWithDataAndDeleterAsOrtValue(
                deleter.address, deleter.pointer, view.nbytes, array(shape), rank, given.element_type
            )
        except BaseException:
            deleter.release()
            raise
        put(result, value)

    @implements("WaitSemaphore")
    def wait(self, handle: int, stream: int, value: int) -> None:
        self._stream(stream).wait(self._resource(SemaphoreHandle, handle, "semaphore_handle"), value)

    @implements("SignalSemaphore")
    def signal(self, handle: int, stream: int, value: int) -> None:
        self._stream(stream).signal(self._resource(SemaphoreHandle, handle, "semaphore_handle"), value)

    def _stream(self, stream: int) -> SyncStream:
        targets = [self._target] if isinstance(self._target, GpuTarget) else []
        return _stream_named(targets, api.SyncStream_GetHandle(stream), "stream")

    def _resource(self, kind: type[_Handle], address: int, field: str) -> Any:
        handle = live.get(address)
        if not isinstance(handle, kind) or handle.resource._context is not self._context:
            raise FieldError(field, f"it is no live import into {self._target.name}")
        return handle.resource

    @implements("ReleaseMemory", CallbackKind.PLAIN)
    def release_memory(self, handle: int) -> None:
        live[handle].release()

    @implements("ReleaseSemaphore", CallbackKind.PLAIN)
    def release_semaphore(self, handle: int) -> None:
        self.release_memory(handle)

    @implements("Release", CallbackKind.PLAIN)
    def release(self) -> None:
        self._claim.close()
        super().release()


def _stream_named(targets: Iterable[GpuTarget], handle: int, field: str) -> SyncStream:
    for target in targets:
        if handle in target.sync_streams:
            return target.sync_streams[handle]
    raise FieldError(field, "expected a stream that was created for this EP device")


def _read_descriptor(layout: Any, address: int) -> Any:
    given = layout.from_address(address)
    _fields.version(given.version, _FIRST_DESCRIPTOR_VERSION)
    return given


class _Handle(Releasable):
    """An import as onnxruntime holds it. That releases it through its own member, perhaps after the importer."""

    def __init__(self, resource: Resource, ep_device: int, descriptor: ctypes.Structure) -> None:
        self.resource = resource
        super().__init__()
        put(self.address + 8, ep_device, *words(ctypes.addressof(descriptor), ctypes.sizeof(descriptor) // 8))

    @implements("Release", CallbackKind.PLAIN)
    def release(self) -> None:
        self.resource.close()
        super().release()


class MemoryHandle(_Handle):
    """Imported memory, as onnxruntime holds it."""

    layout = STRUCTS["OrtExternalMemoryHandle"]


class SemaphoreHandle(_Handle):
    """An imported semaphore, as onnxruntime holds it."""

    layout = STRUCTS["OrtExternalSemaphoreHandle"]


class _Deleter(Native):
    """A tensor's deleter, which keeps the memory mapped even if its handle is released first."""

    layout = STRUCTS["OrtAllocator"]
    identity_member = "Info"

    def __init__(self, target: EpTarget, view: Array) -> None:
        self._view = view
        self.pointer = target.runtime.export(view) if isinstance(target, GpuTarget) else target.device.address(view)
        super().__init__(target.memory_info)

    @implements("Free", CallbackKind.PLAIN)
    def free(self, pointer: int) -> None:
        self.release()
