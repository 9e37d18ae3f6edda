"""A kernel, ready to launch."""

from __future__ import annotations

from typing import Any

from cudaep._devices.base import Device
from cudaep._devices.cuda.runtime import BlockShape, Function
from cudaep._devices.forking import cached_property
from cudaep._errors import DeviceError


class Kernel:
    """A loaded CUDA kernel, whose launches its device counts."""

    def __init__(self, device: Device, name: str, function: Function, shape: BlockShape | None = None) -> None:
        self.name, self.shape = name, shape or BlockShape()
        self._device = device
        self._launch, self._count_resident_blocks, allow_shared = function
        if self.shape.shared_bytes:
            allow_shared(self.shape.shared_bytes)

    @cached_property
    def resident_blocks(self) -> int:
        """The most blocks that the whole GPU can hold at once."""
        return self._count_resident_blocks(self.shape)

    def __call__(self, blocks: int, arguments: tuple[Any, ...], cooperative: bool = False) -> None:
        """Queue one launch of at least one block, inside `activate`.

        A GPU checks no argument: each must be a NumPy scalar of its parameter's type, and a pointer a `numpy.uintp`.
        Only a cooperative launch's blocks are certain to run together, so only they may wait for each other.
        """
        if cooperative and blocks > self.resident_blocks:  # CuPy would shrink the grid, and only warn.
            raise DeviceError(
                f"{self._device.name}: a cooperative launch of {self.name} has {blocks} blocks, "
                f"but only {self.resident_blocks} can be resident at once"
            )
        self._device.counters.launches += 1
        self._launch(blocks, self.shape, arguments, cooperative)
