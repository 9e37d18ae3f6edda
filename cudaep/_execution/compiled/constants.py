"""The constants of a session's programs, each on the device once."""

from __future__ import annotations

from typing import Any

from cudaep._compiler import Buffer
from cudaep._devices import Array, Device
from cudaep._dtypes import HostArray


class Constants:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._placed: dict[Any, tuple[HostArray, Array]] = {}

    def on_device(self, buffer: Buffer) -> Array:
        value = buffer.value
        assert value is not None
        key = (value.ctypes.data, value.dtype, value.shape, value.strides)
        if key not in self._placed:
            with self._device.unmetered():
                if self._device.dialect == "c" and buffer.may_move:
                    array = self._device.empty(value.shape, value.dtype)
                    array[...] = value
                else:
                    array = self._device.upload(value)
            # The value is kept so that nothing else comes to have its address.
            self._placed[key] = value, array
        return self._placed[key][1]
