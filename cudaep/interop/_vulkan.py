"""What interop asks of Vulkan itself, through the loader's C interface."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from ctypes import POINTER, byref, c_char_p, c_int32, c_ubyte, c_uint32, c_uint64, c_void_p
from typing import Any

from cudaep._devices import Device
from cudaep._errors import DeviceError
from cudaep.interop import _fields
from cudaep.interop._fields import FieldError

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")

_TIMEOUT = 2
_POLL_NANOSECONDS = 20_000_000
"""The length of one wait. Ctrl-C, a timeout and a cancellation are seen only between calls."""

_VULKAN_1_1 = 1 << 22 | 1 << 12
_DEVICE_TYPE_CPU = 4


def _structure(s_type: int, **fields: Any) -> Any:
    """A constructor that takes the fields after sType and pNext."""
    layout = type("Vk", (ctypes.Structure,), {"_fields_": [("sType", c_int32), ("pNext", c_void_p), *fields.items()]})
    return functools.partial(layout, s_type)


_ApplicationInfo = _structure(
    0, name=c_char_p, version=c_uint32, engine=c_char_p, engine_version=c_uint32, api=c_uint32
)
_InstanceCreateInfo = _structure(1, flags=c_uint32, application=c_void_p, rest=c_void_p * 4)
_Properties2 = _structure(1000059001, versions_and_ids=c_uint32 * 4, device_type=c_uint32, rest=c_ubyte * 1024)
_IdProperties = _structure(1000071004, uuid=c_ubyte * 16, rest=c_ubyte * 32)
_WaitInfo = _structure(
    1000207004, flags=c_uint32, count=c_uint32, semaphores=POINTER(c_uint64), values=POINTER(c_uint64)
)
_SignalInfo = _structure(1000207005, semaphore=c_uint64, value=c_uint64)


@functools.cache
def _loader() -> ctypes.CDLL:
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError as error:
        raise DeviceError(f"the Vulkan loader cannot be loaded: {error}") from error
    loader.vkGetDeviceProcAddr.restype = c_void_p
    return loader


@functools.cache
def software_uuids() -> list[bytes]:
    """The deviceUUID of each Vulkan device that is a CPU."""
    loader, instance, application = _loader(), c_void_p(), _ApplicationInfo(api=_VULKAN_1_1)
    if loader.vkCreateInstance(
        byref(_InstanceCreateInfo(application=ctypes.addressof(application))), None, byref(instance)
    ):
        return []
    try:
        count = c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        devices = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), devices)
        found = []
        for device in devices[: count.value]:
            identity = _IdProperties()
            properties = _Properties2(ctypes.addressof(identity))
            loader.vkGetPhysicalDeviceProperties2(c_void_p(device), byref(properties))
            if properties.device_type == _DEVICE_TYPE_CPU:
                found.append(bytes(identity.uuid))
        return found
    finally:
        loader.vkDestroyInstance(instance, None)


class HostTimeline:
    """A timeline semaphore of this process, which the host waits for and signals on the stream's behalf."""

    def __init__(self, handle: Any) -> None:
        if not isinstance(handle, tuple | list) or len(handle) != 2:
            raise FieldError("handle", f"expected the pair of a VkDevice and a VkSemaphore, found {handle!r}")
        self._device = c_void_p(_fields.non_null("handle[0]", handle[0]))
        self._semaphore = c_uint64(_fields.non_null("handle[1]", handle[1]))
        self._wait = self._function("vkWaitSemaphores", c_void_p, c_uint64)
        self._signal = self._function("vkSignalSemaphore", c_void_p)
        self._read = self._function("vkGetSemaphoreCounterValue", c_uint64, c_void_p)
        self._is_released, self._lock = False, threading.RLock()

    def _function(self, name: str, *parameters: Any) -> Any:
        for spelling in (name, f"{name}KHR"):
            if address := _loader().vkGetDeviceProcAddr(self._device, spelling.encode()):
                function = ctypes.CFUNCTYPE(c_int32, c_void_p, *parameters)(address)
                break
        else:
            raise FieldError("handle[0]", f"the VkDevice lacks {name}; create it with timeline semaphores")

        def call(*arguments: object) -> int:
            result: int = function(self._device, *arguments)
            if result < 0:
                raise DeviceError(f"{name} failed with the VkResult {result}")
            return result

        return call

    def wait(self, device: Device, value: int) -> None:
        device.host_waits.append(functools.partial(self._is_reached, value))

    def _is_reached(self, value: int) -> bool:
        info = _WaitInfo(count=1, semaphores=ctypes.pointer(self._semaphore), values=ctypes.pointer(c_uint64(value)))
        if not self._is_released:  # Asked before the lock too, so that `release` gets it.
            with self._lock:
                if not self._is_released:
                    return bool(self._wait(byref(info), _POLL_NANOSECONDS) != _TIMEOUT)
        raise DeviceError(f"a semaphore was closed while the stream had yet to wait for its value {value}")

    def signal(self, device: Device, value: int) -> None:
        with device.activate():
            device.synchronize()
        present = c_uint64()
        self._read(self._semaphore, byref(present))
        if value <= present.value:
            raise FieldError("value", f"expected more than the semaphore's value, {present.value}, found {value}")
        self._signal(byref(_SignalInfo(semaphore=self._semaphore, value=value)))

    def release(self) -> None:
        """Refuse further waits. It does not call Vulkan, as the application may have destroyed the semaphore."""
        self._is_released = True
        with self._lock:  # Another thread's wait ends first.
            pass
