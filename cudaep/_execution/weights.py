"""`Weights`, the one store of a model's constants on a device, which both tiers draw on."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Iterable

import numpy as np

from cudaep._compiler.program import Constant
from cudaep._devices import Array, Device
from cudaep._dtypes import HostArray

_VECTOR_BYTES, _CACHE_LINE_BYTES = 16, 64


class Weights:
    """A model's constants, each uploaded when it is first needed. They belong to no run, so no run's limit counts them.

    The compiler hands back views of these arrays, which are recognised by their addresses.
    """

    def __init__(self, device: Device, arrays: Iterable[HostArray] = ()) -> None:
        self._device = device
        self.arrays = [x for x in arrays if x.size and x.flags.c_contiguous]
        self._indices = {id(x): k for k, x in enumerate(self.arrays)}
        self._starts = sorted((x.ctypes.data, k) for k, x in enumerate(self.arrays))
        self._uploaded: dict[int, Array] = {}
        self._layouts: dict[Hashable, Array] = {}

    def locate(self, view: HostArray) -> tuple[int, int] | None:
        """The index of the array that `view` lies in, and the offset in bytes of its first element."""
        low, high = np.lib.array_utils.byte_bounds(view)
        if not (view.size and (found := bisect.bisect_right(self._starts, (low, len(self.arrays))))):
            return None
        start, index = self._starts[found - 1]
        return (index, view.ctypes.data - start) if high <= start + self.arrays[index].nbytes else None

    def on_device(self, array: HostArray) -> Array:
        """An array on the device: the stored copy if it is one of the model's, and otherwise a new one."""
        index = self._indices.get(id(array))
        if index in self._uploaded:
            return self._uploaded[index]
        with self._device.unmetered():
            uploaded = self._device.upload(array)
        return uploaded if index is None else self._uploaded.setdefault(index, uploaded)

    def laid_out(self, constant: Constant, read_elsewhere: Collection[int]) -> Array:
        """Memory that starts with a program's constant. `read_elsewhere` has the `id`s of arrays that others read."""
        value, padding, _ = constant
        if (found := self.locate(value)) is None:
            return self._copy(constant)
        key = (*found, value.dtype, value.shape, value.strides, padding)
        if key not in self._layouts:
            (index, offset), whole = found, self.arrays[found[0]]
            is_whole = value.flags.c_contiguous and not padding and value.nbytes == whole.nbytes
            is_shared = is_whole or index in self._uploaded or id(whole) in read_elsewhere
            is_derived = is_shared and self._device.is_gpu
            self._layouts[key] = self._derive(constant, whole, offset) if is_derived else self._copy(constant)
        return self._layouts[key]

    def _copy(self, constant: Constant) -> Array:
        (value, padding, may_move), device = constant, self._device
        if padding:
            value = np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, padding)])
        with device.unmetered():
            if device.is_gpu or not may_move or value.ctypes.data % _CACHE_LINE_BYTES == 0:
                return device.upload(value)
            array = device.empty(value.shape, value.dtype)
        array[...] = value
        return array

    def _derive(self, constant: Constant, whole: HostArray, offset: int) -> Array:
        """A constant from the device's copy of the array that it lies in: a view if it can be, else a copy there."""
        (value, padding, _), xp = constant, self._device.xp
        rest = xp.reshape(self.on_device(whole), (whole.size,))[offset // whole.itemsize :]
        if value.flags.c_contiguous and not padding and offset % _VECTOR_BYTES == 0:
            return rest
        if value.dtype != whole.dtype or not value.ndim or min(value.strides) < 0:
            return self._copy(constant)
        array = xp.as_strided(rest, value.shape, value.strides)
        if padding:
            array = xp.concatenate([array, xp.full((*value.shape[:-1], padding), 0, dtype=value.dtype)], axis=-1)
        return xp.copy(array, order="C")
