"""The plugin's entry: its registration, the check of the ABI, and the factory that makes all the rest."""

from __future__ import annotations

import functools
import importlib
import re
import threading
from typing import Any, ClassVar

import numpy as np
import onnx

from cudaep._errors import DeviceError, FeedError
from cudaep._version import __version__
from cudaep.interop import _context
from cudaep.ort._abi import (
    CPU,
    DEVICE_ALLOCATOR,
    DEVICE_MEMORY,
    GPU,
    HOST_ACCESSIBLE,
    NVIDIA,
    OLDEST,
    READ_ONLY_ALLOCATOR,
    STRUCTS,
    VERSION,
    api,
    array,
    make_pairs,
    put,
    read_pairs,
    tensor_type,
    text,
    words,
)
from cudaep.ort._custom_ops import add_domains, declare
from cudaep.ort._interop import GraphicsFactory
from cudaep.ort._memory import DataTransfer, allocator_for
from cudaep.ort._options import PROVIDER, Options, given_options, parse_options
from cudaep.ort._provider import Provider
from cudaep.ort._shim import CallbackKind, Native, implements, release, shim
from cudaep.ort._targets import EpStream, EpTarget, GpuTarget, Targets


class Library:
    """The functions that onnxruntime looks up in the plugin's library, and whether that is registered."""

    def __init__(self) -> None:
        self.factory: Factory | None = None
        self._is_registered = False
        self._failure: Exception | None = None
        shim().thunk(self._create_factories, 6, CallbackKind.STATUS, "CreateEpFactories")
        shim().thunk(self._release_factory, 1, CallbackKind.STATUS, "ReleaseEpFactory")
        shim().thunk(add_domains, 1, CallbackKind.STATUS, "RegisterCustomOps")

    def _create_factories(self, key: int, base: int, logger: int, results: int, room: int, count: int) -> int:
        put(count, 0)
        try:
            if self.factory is None:
                shim().use_status_function(api.load(base))
                check_abi()
                self.factory = Factory()
        except Exception as error:  # Without the API there is no way to make a status.
            self._failure = error
            return 0
        put(results, self.factory.address)
        put(count, 1)
        self._is_registered = True
        return 0

    def _release_factory(self, factory: int) -> int:
        self._is_registered = False
        return 0

    def register(self, onnxruntime: Any) -> None:
        if self._is_registered:
            return
        self._failure = None
        try:
            onnxruntime.register_execution_provider_library(PROVIDER, shim().path)
        except Exception as error:
            self._is_registered = False
            raise DeviceError(f"onnxruntime cannot load the plugin: {self._failure or error}") from error
        if self._failure:
            onnxruntime.unregister_execution_provider_library(PROVIDER)
            raise DeviceError(f"onnxruntime cannot load the plugin: {self._failure}") from self._failure


library = functools.cache(Library)
_lock = threading.Lock()


def register(options: Any = None) -> None:
    """Make "CuPyExecutionProvider" known to onnxruntime. It may be called again.

    `options` is an `onnxruntime.SessionOptions`, in which the operators of `cudaep.kernel` are then declared.
    onnxruntime refuses a model that holds one that is not.
    """
    onnxruntime = _import_onnxruntime()
    if options is not None and not isinstance(options, onnxruntime.SessionOptions):
        raise FeedError(f"expected onnxruntime.SessionOptions or None, found {type(options).__name__}")
    with _lock:
        library().register(onnxruntime)
    if options is not None:
        declare(options)


def _import_onnxruntime() -> Any:
    wanted = f"the plugin needs onnxruntime {OLDEST[0]}.{OLDEST[1]} or later"
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise DeviceError(f"{wanted}, which cannot be imported ({error}); install cudaep's 'ort' extra") from error
    if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2])) < OLDEST:
        raise DeviceError(f"{wanted}, but this is {onnxruntime.__version__}; upgrade it")
    return onnxruntime


class Factory(Native, GraphicsFactory):
    """The OrtEpFactory, which onnxruntime gets when it loads the plugin.

    The process has one, for good: sessions may outlive the library's registration, and they go on using it.
    """

    layout = STRUCTS["OrtEpFactory"]
    constants: ClassVar = {
        "GetName": PROVIDER.encode(),
        "GetVendor": b"cudaep",
        "GetVendorId": NVIDIA,
        "GetVersion": __version__.encode(),
        "IsStreamAware": 1,
    }

    def __init__(self) -> None:
        self.targets = Targets()
        self.ep_devices: dict[int, EpTarget] = {}
        """Each OrtEpDevice of the present registration."""
        *gpus, sim = self.targets.gpus
        self._hardware = {gpu.name: api.CreateHardwareDevice(GPU, NVIDIA, gpu.ordinal, b"NVIDIA", None) for gpu in gpus}
        # Selection by name takes the first EP device, and onnxruntime asks a provider for an allocator and for streams
        # only if that one has some GPU memory. This kind is one that nothing else looks at.
        self._unused_memory = 0 if gpus else sim.describe_memory(DEVICE_MEMORY, READ_ONLY_ALLOCATOR)
        super().__init__()
        _context.plugin = self

    @implements("GetSupportedDevices")
    def get_supported_devices(self, offered: int, count: int, results: int, room: int, result_count: int) -> None:
        host = next((x for x in words(offered, count) if api.HardwareDevice_Type(x) == CPU), 0)
        targets = [target for target in self.targets.by_name.values() if host or target.name in self._hardware]
        self.ep_devices = {self._describe(x, self._hardware.get(x.name, host)): x for x in targets[:room]}
        put(results, *self.ep_devices)
        put(result_count, len(self.ep_devices))

    def _describe(self, target: EpTarget, hardware: int) -> int:
        metadata, infos = {"device": target.name}, [self._unused_memory]
        if isinstance(target, GpuTarget):
            infos = [target.memory_info, target.pinned_info]
        with make_pairs(metadata) as pairs:
            ep_device = api.CreateEpDevice(self.address, hardware, pairs, None)
        for info in filter(None, infos):
            api.EpDevice_AddAllocatorInfo(ep_device, info)
        return ep_device

    @implements("CreateEp")
    def create_provider(self, hardware: int, metadata: int, count: int, options: int, logger: int, result: int) -> None:
        selected = [read_pairs(pairs)["device"] for pairs in words(metadata, count)]
        sim = self.targets.gpus[-1]
        try:
            parsed = parse_options(given_options(options), min(selected, key=list(self.targets.by_name).index))
            target = self.targets.named(parsed.device)
            provider = Provider(target, target if isinstance(target, GpuTarget) else sim, parsed)
        except Exception as error:
            provider = Provider(self.targets.by_name["cpu"], sim, Options("cpu"), error)
        put(result, provider.address)

    @implements("CreateAllocator")
    def create_allocator(self, memory_info: int, options: int, result: int) -> None:
        put(result, allocator_for(self._owner(api.MemoryInfo_GetMemoryDevice(memory_info)), memory_info).address)

    @implements("CreateDataTransfer")
    def create_data_transfer(self, result: int) -> None:
        put(result, DataTransfer(self.targets).address)

    @implements("CreateSyncStreamForDevice")
    def create_stream(self, memory_device: int, options: int, result: int) -> None:
        put(result, EpStream(self._owner(memory_device), own=True).address)

    @implements("ReleaseEp", CallbackKind.PLAIN)
    def release_provider(self, provider: int) -> None:
        release(provider)

    @implements("ReleaseAllocator", CallbackKind.PLAIN)
    def release_allocator(self, allocator: int) -> None:
        release(allocator)

    def _owner(self, memory_device: int) -> GpuTarget:
        if target := self.targets.owning(memory_device):
            return target
        raise DeviceError("that memory is not on one of the plugin's GPUs")


def check_abi() -> None:
    """Hold the description of the ABI against the running library, with round trips from both ends of its tables."""
    for probe, expected in (
        (_probe_status, "probe"),
        (_probe_pairs, {"key": "value"}),
        (_probe_memory, (GPU, HOST_ACCESSIBLE, NVIDIA, 3)),
        (_probe_tensor, (np.dtype(np.int16), (2, 3))),
        (_probe_kernel_definition, "Loop"),
    ):
        if (found := probe()) != expected:
            raise DeviceError(
                f"this onnxruntime does not follow version {VERSION} of the C API: "
                f"a {probe.__name__.removeprefix('_probe_')} check gave {found!r} instead of {expected!r}"
            )


def _probe_status() -> object:
    status = api.CreateStatus(1, b"probe")
    message = text(api.GetErrorMessage(status))
    api.ReleaseStatus(status)
    return message


def _probe_pairs() -> object:
    with make_pairs({"key": "value"}) as pairs:
        return read_pairs(pairs)


def _probe_memory() -> object:
    info = api.CreateMemoryInfo_V2(b"probe", GPU, NVIDIA, 3, HOST_ACCESSIBLE, 0, DEVICE_ALLOCATOR)
    device = api.MemoryInfo_GetMemoryDevice(info)
    kinds = api.MemoryDevice_GetDeviceType(device), api.MemoryDevice_GetMemoryType(device)
    numbers = api.MemoryDevice_GetVendorId(device), api.MemoryDevice_GetDeviceId(device)
    api.ReleaseMemoryInfo(info)
    return (*kinds, *numbers)


def _probe_tensor() -> object:
    value = api.CreateTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), array((2, 3)), 2, onnx.TensorProto.INT16)
    found = tensor_type(value)
    api.ReleaseValue(value)
    return found


def _probe_kernel_definition() -> object:
    builder = api.CreateKernelDefBuilder()
    api.KernelDefBuilder_SetOperatorType(builder, b"Loop")
    definition = api.KernelDefBuilder_Build(builder)
    op_type = text(api.KernelDef_GetOperatorType(definition))
    api.ReleaseKernelDef(definition)
    api.ReleaseKernelDefBuilder(builder)
    return op_type
