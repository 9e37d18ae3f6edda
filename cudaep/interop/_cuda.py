"""Importing into a GPU, through cuda-bindings. Importing this module imports CuPy."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cupy
from cuda.bindings import driver as cu

from cudaep._devices import Array, CudaDevice, Device
from cudaep._devices.cuda.cupy_pool import GuardedMemory
from cudaep._devices.cuda.driver import LIBRARY
from cudaep._dtypes import DType, HostArray
from cudaep._errors import DeviceError
from cudaep.interop._driver import Driver, HandleKind, Mapped, Timeline
from cudaep.interop._fields import Refused


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {getattr(status, 'name', status)}")
    return results[0] if results else None


def _describe(description: Any, type_: Any, kind: HandleKind, handle: int) -> None:
    description.type = type_
    if kind.form == "fd":
        description.handle.fd = handle
    else:
        description.handle.win32.handle = handle


class CudaDriver(Driver):
    """The driver of one GPU. It works in the primary context, which is CuPy's."""

    def __init__(self, index: int) -> None:
        self.name, self._index = f"cuda:{index}", index
        _call(cu.cuInit, 0)
        self._gpu = _call(cu.cuDeviceGet, index)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, self._gpu)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU's context current. A finaliser may run on any thread, in the middle of another GPU's work."""
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def mismatch(self, key: str, identity: bytes) -> str | None:
        own = self._luid() if key == "device_luid" else bytes(_call(cu.cuDeviceGetUuid, self._gpu).bytes)
        return None if own == identity else f"is {own.hex()}" if own else "has no LUID"

    def _luid(self) -> bytes:
        # cuda-bindings reads the LUID as a C string, which ends at its first zero byte.
        luid, node_mask = ctypes.create_string_buffer(8), ctypes.c_uint()
        return b"" if ctypes.CDLL(LIBRARY).cuDeviceGetLuid(luid, ctypes.byref(node_mask), int(self._gpu)) else luid.raw

    def refusal(self, kind: HandleKind) -> str | None:
        attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_TIMELINE_SEMAPHORE_INTEROP_SUPPORTED
        if kind.cuda.startswith("TIMELINE") and not _call(cu.cuDeviceGetAttribute, attribute, self._gpu):
            return "its driver imports no timeline semaphores; use 'vulkan_timeline'"
        return None

    def _import(self, function: Callable[..., Any], *arguments: object, hint: str) -> Any:
        try:
            with self.current():
                return _call(function, *arguments)
        except DeviceError as error:
            raise Refused("handle", f"{self.name}: {error}; {hint}") from None

    def map_exported(self, kind: HandleKind, handle: int, size: int, dedicated: bool) -> Mapped:
        description = cu.CUDA_EXTERNAL_MEMORY_HANDLE_DESC()
        type_ = getattr(cu.CUexternalMemoryHandleType, f"CU_EXTERNAL_MEMORY_HANDLE_TYPE_{kind.cuda}")
        _describe(description, type_, kind, handle)
        description.size = size
        description.flags = cu.CUDA_EXTERNAL_MEMORY_DEDICATED if dedicated else 0
        hint = "the memory must be this GPU's, and `size` and `dedicated` must be as it was allocated"
        imported = self._import(cu.cuImportExternalMemory, description, hint=hint)
        # One mapping of the whole: overlapping ones need not agree, and an offset would have the API's alignment.
        whole = cu.CUDA_EXTERNAL_MEMORY_BUFFER_DESC()
        whole.offset, whole.size, whole.flags = 0, size, 0
        with self._undone_on_failure(destroy := (cu.cuDestroyExternalMemory, imported)):
            address = _call(cu.cuExternalMemoryGetMappedBuffer, imported, whole)
        return self._mapped(int(address), size, None, (cu.cuMemFree, address), destroy)

    def map_host(self, memory: HostArray) -> Mapped:
        start, flags = memory.ctypes.data, cu.CU_MEMHOSTREGISTER_DEVICEMAP
        hint = "the range must not be page-locked or imported already"
        self._import(cu.cuMemHostRegister, start, memory.size, flags, hint=hint)
        with self._undone_on_failure(unregister := (cu.cuMemHostUnregister, start)):
            address = _call(cu.cuMemHostGetDevicePointer, start, 0)
        return self._mapped(int(address), memory.size, memory, unregister)

    @contextlib.contextmanager
    def _undone_on_failure(self, step: tuple[Any, Any]) -> Iterator[None]:
        try:
            with self.current():
                yield
        except BaseException:
            self.release(None, step)
            raise

    def _mapped(self, address: int, size: int, kept: object, *steps: tuple[Any, Any]) -> Mapped:
        owner = _MappingOwner()
        weakref.finalize(owner, self.release, kept, *steps).atexit = False
        memory = GuardedMemory(address, size, owner, self._index)

        def array(offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset))

        return Mapped(address, array)

    def import_timeline(self, kind: HandleKind, handle: int) -> Timeline:
        description = cu.CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC()
        type_ = getattr(cu.CUexternalSemaphoreHandleType, f"CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_{kind.cuda}")
        _describe(description, type_, kind, handle)
        hint = "it must be this GPU's, and a fence or a timeline semaphore, not a binary one"
        return _CudaTimeline(self, self._import(cu.cuImportExternalSemaphore, description, hint=hint))

    def release(self, kept: object, *steps: tuple[Any, Any]) -> None:
        """Wait for every stream, as any may still use what goes, and then take the steps. `kept` lives until then.

        Failures are ignored: a failed context runs nothing more, and each step is still worth trying.
        """
        with contextlib.suppress(DeviceError), self.current():
            cu.cuCtxSynchronize()
            for function, argument in steps:
                function(argument)


class _MappingOwner:
    """The owner of a mapping, which dies with the last array over it."""


class _CudaTimeline:
    """An imported semaphore, which the stream itself waits for and signals."""

    def __init__(self, driver: CudaDriver, semaphore: Any) -> None:
        self._driver, self._semaphore = driver, semaphore

    def wait(self, device: Device, value: int) -> None:
        # Not inside `activate`: the caller's stream would wait too, and with it the session that is to signal.
        self._queue(cu.cuWaitExternalSemaphoresAsync, cu.CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS(), device, value)

    def signal(self, device: Device, value: int) -> None:
        with device.activate():
            self._queue(cu.cuSignalExternalSemaphoresAsync, cu.CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS(), device, value)

    def _queue(self, function: Callable[..., Any], parameters: Any, device: Device, value: int) -> None:
        assert isinstance(device, CudaDevice)
        parameters.params.fence.value = value
        with self._driver.current():
            _call(function, [self._semaphore], [parameters], 1, device.runtime.stream_handle)

    def release(self) -> None:
        self._driver.release(None, (cu.cuDestroyExternalSemaphore, self._semaphore))
