"""The outputs whose run-time shapes follow from the inputs', such as a decoder's cache. They are written in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cudaep._compiler.program import Persistent, Program, TensorSpec
from cudaep._devices import Array, Device
from cudaep._dtypes import DType
from cudaep._execution.compiled.formulas import Formula, formulas_of

_MOST_BYTES = 1 << 32


class Foreseen:
    """A persistent program's growing outputs, by type and shape, each with its position and its slot."""

    def __init__(self, program: Program, code: Persistent, device: Device) -> None:
        specs, _, slots, _ = program.deliveries[0]
        self._device, self._count = device, len(program.inputs.dimensions)
        self._outputs: dict[tuple[DType, tuple[Formula, ...]], list[tuple[int, int]]] = {}
        tensors = [x for x in specs if isinstance(x, TensorSpec)]
        if code.foreseen and len(tensors) == len(specs):
            formulas, sizes = formulas_of(code.expressions), iter(code.foreseen)
            for position, (spec, slot) in enumerate(zip(tensors, slots, strict=True)):
                if slot is not None:
                    shape = tuple(formulas[next(sizes)] for _ in spec.shape)
                    self._outputs.setdefault((spec.dtype, shape), []).append((position, slot))

    def __bool__(self) -> bool:
        return bool(self._outputs)

    def lend(self, arguments: Sequence[int], frame: Any, outputs: list[Array]) -> list[tuple[Array, int, int]]:
        """Allocate the outputs as their buffers' memory, and give each with its slot and its address, or none."""
        device, dimensions, lent = self._device, list(arguments[len(arguments) - self._count :]), []
        groups = [
            (dtype, [size(dimensions) for size in shape], alike) for (dtype, shape), alike in self._outputs.items()
        ]
        total = sum(len(alike) * math.prod(filter(None, shape)) * dtype.itemsize for dtype, shape, alike in groups)
        # Sizes that make no sense are for the program's own checks to refuse.
        if any(min(shape) < 0 for _, shape, _ in groups) or total > min(device.meter.left / 2, _MOST_BYTES):
            return []
        for dtype, shape, alike in groups:
            allocate, size = device.allocator(shape, dtype), math.prod(shape) * dtype.itemsize
            for position, slot in alike:
                array = outputs[position] = allocate()
                address = frame[slot] = device.address(array)
                frame[slot + 1] = size
                lent.append((array, slot, address))
        return lent
