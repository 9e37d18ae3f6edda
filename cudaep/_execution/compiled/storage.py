"""A staged program's buffers. The host knows where each lies, so it does their growing, swapping and copying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._compiler import Buffer, Program
from cudaep._devices import Array, Device
from cudaep._dtypes import UINT8
from cudaep._execution.compiled.constants import Constants
from cudaep._execution.compiled.heap import FIXED, GROWN

_FIRST_BYTES = 1 << 12
_LARGEST_KEPT_BYTES = 1 << 28


class Storage:
    """Each buffer has a position in `values`, which holds its address as kernels take it."""

    def __init__(self, program: Program, device: Device, constants: Constants, values: list[Any]) -> None:
        self._memory, self._device, self._constants, self._values = program.memory, device, constants, values
        self._arena = device.empty((self._memory.arena_size,), UINT8, FIXED)
        self._positions: dict[Any, int] = {}
        self._arrays: dict[int, Array] = {}
        self._growing: list[int] = []
        self._passed: list[tuple[int, Buffer]] = []
        self._input_count = program.input_count

    def position(self, buffer: Buffer) -> int:
        key = self._memory.slots.get(buffer, buffer)
        if key not in self._positions:
            position = self._positions[key] = len(self._values)
            self._values.append(np.uintp(0))
            if buffer.kind == "constant":
                self._put(position, self._constants.on_device(buffer))
            elif buffer.kind != "temporary":
                self._passed.append((position, buffer))
            elif buffer.size is None:
                self._growing.append(position)
            else:
                start = self._memory.offsets[buffer]
                self._put(position, self._arena[start : start + buffer.size])
        return self._positions[key]

    @property
    def inputs(self) -> list[Buffer]:
        """Those that some kernel reads."""
        return [buffer for _, buffer in self._passed if buffer.kind == "input"]

    def _put(self, position: int, array: Array) -> None:
        self._arrays[position], self._values[position] = array, np.uintp(self._device.address(array))

    def start(self, arrays: Sequence[Array], addresses: Sequence[int]) -> None:
        """The inputs, then the outputs."""
        for kept in (self._arena, *(self._arrays[position] for position in self._growing if position in self._arrays)):
            self._device.meter.charge(kept)
        for position, buffer in self._passed:
            k = buffer.position + (self._input_count if buffer.kind == "output" else 0)
            self._arrays[position], self._values[position] = arrays[k], np.uintp(addresses[k])

    def end(self, keep: bool) -> None:
        """What has grown is kept, so that the next run allocates nothing."""
        sizes = [self._arrays[position].size for position in self._growing if position in self._arrays]
        dropped = [] if keep and sum(sizes) <= _LARGEST_KEPT_BYTES else self._growing
        for position in (*dropped, *(position for position, _ in self._passed)):
            self._arrays.pop(position, None)

    def reserve(self, position: int, size: int, keep: bool) -> None:
        old = self._arrays.get(position)
        capacity = 0 if old is None else old.size
        if size > capacity:
            self._put(position, new := self._device.empty((max(size, 2 * capacity, _FIRST_BYTES),), UINT8, GROWN))
            if keep and capacity:
                self._device.helper.copy([old], [new[:capacity]])

    def swap(self, a: int, b: int) -> None:
        self._values[a], self._values[b] = self._values[b], self._values[a]
        arrays = {b: self._arrays.pop(a, None), a: self._arrays.pop(b, None)}
        self._arrays.update((position, array) for position, array in arrays.items() if array is not None)

    def head(self, position: int, size: int) -> Array:
        """The first `size` bytes, as a view."""
        array = self._arrays[position]
        return self._device.xp.reshape(array, (math.prod(array.shape),))[: size // array.dtype.itemsize]
