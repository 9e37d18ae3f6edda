"""The values that a program hands to the host: its outputs when it ends, or what a watch shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cudaep._compiler import Buffer, Delivery, SequenceSpec, Spec, TensorSpec
from cudaep._devices import Array, Device
from cudaep._execution.values import Raw, RawSequence

_STOCKED_STEPS = 32
_STOCKED_ELEMENTS = 1024
_WIDE_ELEMENTS = 4
"""CUDA code moves so many elements at a time, and counts on a buffer to start at a multiple of that."""


class Handover:
    """A tensor of constant size is written straight into a fresh array. Any other is copied from where it has grown."""

    def __init__(self, delivery: Delivery, device: Device) -> None:
        self._specs, self._buffers, self._device = delivery.specs, delivery.statement.buffers, device
        self.tensors: list[Any] = [tensor for spec in self._specs for tensor in _tensors(spec)]
        self.span = slice(delivery.statement.first, delivery.statement.first + len(self.tensors))
        """Its place among all that the program writes."""
        self._growing = [k for k, buffer in enumerate(self._buffers) if buffer.size is None]
        self._stock: list[tuple[list[Array], list[int]]] = []
        self._unstocked = [
            k for k, (_, shape) in enumerate(self.tensors) if "" not in shape and not self._can_stock(math.prod(shape))
        ]
        self._is_plain = all(isinstance(spec, TensorSpec) for spec in self._specs)

    def _can_stock(self, count: int) -> bool:
        is_aligned = self._device.dialect == "c" or count < _WIDE_ELEMENTS or count % _WIDE_ELEMENTS == 0
        return is_aligned and count < _STOCKED_ELEMENTS

    def position(self, index: int) -> int | None:
        """Which tensor the value at `index` is, unless it is a sequence or an empty optional."""
        is_tensor = isinstance(self._specs[index], TensorSpec)
        return sum(len(_tensors(spec)) for spec in self._specs[:index]) if is_tensor else None

    def allocate(self, given: Mapping[int, Array] | None = None) -> list[Array]:
        """`given` holds the tensors that have their memory already."""
        empty = self._device.empty
        return [
            given[k] if given and k in given else None if "" in shape else empty(shape, dtype)
            for k, (dtype, shape) in enumerate(self.tensors)
        ]

    def from_stock(self) -> tuple[list[Array], list[int]]:
        """As `allocate`, with the addresses. Allocating each small tensor on its own would be most of a step's cost."""
        if not self._stock:
            columns = [self._column(k) for k in range(len(self.tensors))]
            self._stock = [([x[0][k] for x in columns], [x[1][k] for x in columns]) for k in range(_STOCKED_STEPS)]
        arrays, addresses = self._stock.pop()
        for k in self._unstocked:
            arrays[k] = self._device.empty(self.tensors[k].shape, self.tensors[k].dtype)
            addresses[k] = self._device.address(arrays[k])
        return arrays, addresses

    def _column(self, position: int) -> tuple[Sequence[Array], Sequence[int]]:
        dtype, shape = self.tensors[position]
        if "" in shape or position in self._unstocked:
            return [None] * _STOCKED_STEPS, [0] * _STOCKED_STEPS
        rows = self._device.empty((_STOCKED_STEPS, *shape), dtype)
        start, pitch = self._device.address(rows), math.prod(shape) * dtype.itemsize
        return [rows[k, ...] for k in range(_STOCKED_STEPS)], [start + k * pitch for k in range(_STOCKED_STEPS)]

    def collect(self, arrays: list[Array], numbers: Iterator[int], head: Callable[[Buffer, int], Array]) -> list[Raw]:
        """`numbers` start with the run-time shapes. `head(buffer, size)` gives the first bytes of what has grown."""
        sources, destinations = [], []
        for k in self._growing:
            dtype, shape = self.tensors[k]
            arrays[k] = self._device.empty([next(numbers) for _ in shape], dtype)
            if arrays[k].size:
                sources.append(head(self._buffers[k], arrays[k].nbytes))
                destinations.append(arrays[k])
        if sources:
            self._device.helper.copy(sources, destinations)
        if self._is_plain:
            return arrays
        each = iter(arrays)
        return [_assemble(spec, [next(each) for _ in _tensors(spec)]) for spec in self._specs]


def _tensors(spec: Spec) -> Sequence[TensorSpec]:
    return (spec,) if isinstance(spec, TensorSpec) else spec.items if isinstance(spec, SequenceSpec) else ()


def _assemble(spec: Spec, arrays: list[Array]) -> Raw:
    if not isinstance(spec, SequenceSpec):
        return arrays[0] if arrays else None
    return RawSequence(spec.dtype, (arrays[0][k, ...] for k in range(arrays[0].shape[0])) if spec.stacked else arrays)
