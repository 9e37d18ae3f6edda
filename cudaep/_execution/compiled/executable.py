"""A loaded program and its instances, as far as every launch strategy has them alike: inputs, outputs and faults."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cudaep._compiler.program import Check, Delivery, Known, Program, SequenceSpec, TensorSpec
from cudaep._devices import Array, Device, aliases
from cudaep._devices.cpu.device import CpuDevice
from cudaep._dtypes import INT64, DType
from cudaep._execution.compiled import packing
from cudaep._execution.run import Run
from cudaep._execution.values import Growing, Raw, RawSequence, Snapshot, Trips, Work
from cudaep._primitives import eager_rules
from cudaep._primitives.guards import Location

_STEPS_PER_BATCH = 32
_MOST_BATCHED_ELEMENTS = 1024
_WIDE_ELEMENTS = 4
"""CUDA code moves so many elements at a time, and counts on a buffer to start at a multiple of that."""


class BrokenAssumption(Exception):
    """The signal that a program relied on something that does not hold for these inputs."""

    def __init__(self, path: str) -> None:
        self.path = path


def failure(check: Check, numbers: Sequence[int], around: Trips) -> Exception:
    """The exception for a failed check, from the numbers that the program has reported."""
    if check.problem is None:
        return BrokenAssumption(check.path)
    details = numbers[len(check.loops) :]
    problem = "".join(piece if isinstance(piece, str) else str(details[piece]) for piece in check.problem)
    trips = around + tuple(zip(check.loops, numbers, strict=False))
    return Location(check.path, check.op_type, trips).error(problem)


class Executable(ABC):
    """A program's code and constants on a device. It never changes, so any number of instances can share it."""

    def __init__(self, program: Program, device: Device, constants: Sequence[Array]) -> None:
        self.program, self.device, self.constants = program, device, constants

    @abstractmethod
    def instantiate(self) -> Instance:
        """Fresh memory for one run at a time."""


Arguments: TypeAlias = tuple[list[Array], list[Array], list[int]]
"""A run's inputs and outputs, which must be kept alive, and what the program gets: their addresses, then parameters."""


class Instance(ABC):
    """The memory in which an executable runs. It serves one run at a time, and the next only if that one succeeds."""

    writes_to_input = False
    """Whether the latest run did, and therefore cannot start again."""
    is_plain = False
    """Whether `call` can run it: a C function without loops or run-time sizes, which has never had to pause."""

    def __init__(self, executable: Executable) -> None:
        self._program, self._device = program, device = executable.program, executable.device
        self._pinned: Any = device.pinned((program.inputs.count,), INT64) if device.is_gpu else None
        self._outputs, *self._watched = self._deliveries = [_Destination(x, device) for x in program.deliveries]
        self._has_parameters = bool(program.inputs.dimensions or program.draws)
        self._outputs_are_ready = self._outputs.has_only_tensors and not (
            self._outputs.growing or self._watched or program.draws
        )

    @abstractmethod
    def run(self, run: Run, inputs: Sequence[Raw], around: Trips, bound: Mapping[int, Array] | None) -> Work[list[Raw]]:
        """The program's outputs. `around` are the trips of the eager loops that it runs in.

        `bound` maps outputs' indices to arrays. The program writes to those of them that it safely can.
        """

    def call(self, run: Run, arrays: list[Array]) -> list[Array] | None:
        """The outputs of a plain program, for much less than `run` takes to get them.

        None means that one launch has not given them. Nothing has changed then, and `run` knows what to do.
        """
        return None

    @abstractmethod
    def release(self) -> None:
        """Give up the memory after a run that failed, since its traceback may keep this object for a long time."""

    @abstractmethod
    def _bytes(self, buffer: int, start: int, size: int) -> Array:
        """A view of a part of a growing buffer."""

    def _arguments(self, run: Run, inputs: Sequence[Raw], bound: Mapping[int, Array] | None) -> Arguments:
        device, program = self._device, self._program
        if packed := program.inputs.packed:
            inputs = [packing.pack(device, packed[k], x) if k in packed else x for k, x in enumerate(inputs)]
        arrays: list[Any] = []
        for raw in inputs:
            if type(raw) is RawSequence:
                arrays += raw
            elif raw is not None and type(raw) is not Known:
                arrays.append(raw)
        if self._has_parameters:
            parameters = [arrays[position].shape[axis] for position, axis in program.inputs.dimensions]
            parameters += [run.draws.peek(*node) for node in program.draws]
        if type(device) is CpuDevice:
            numbers = device.upload_all(arrays)
        else:
            arrays = [self._place(position, array) for position, array in enumerate(arrays)]
            numbers = [x.ctypes.data if isinstance(x, np.ndarray) else device.address(x) for x in arrays]
        self.writes_to_input = False
        given, outputs = self._writable(bound, arrays, numbers) if bound else {}, []
        for position, allocate in enumerate(self._outputs.allocators):
            outputs.append(array := given[position] if position in given else allocate and allocate())
            numbers.append(0 if array is None else device.address(array))
        for destination in self._watched:
            fresh, addresses = destination.from_batch()
            outputs += fresh
            numbers += addresses
        return arrays, outputs, numbers + parameters if self._has_parameters else numbers

    def _place(self, position: int, array: Array) -> Array:
        """One element from the host, such as M or the condition, stays in pinned memory for the kernel to read."""
        if not isinstance(array, np.ndarray):
            return eager_rules.contiguous(self._device.xp, array)
        if array.size != 1 or position in self._program.inputs.resized:
            return self._device.upload(array)
        pinned = self._pinned[position : position + 1].view(array.dtype)[:1]
        pinned[0] = array.flat[0]
        return pinned

    def _writable(self, bound: Mapping[int, Array], inputs: list[Array], addresses: list[int]) -> dict[int, Array]:
        """The bound arrays that the program may write straight to, by the positions of their tensors.

        None of them, unless all are certain to fit: a run that is refused in the end must have changed nothing.
        """
        program, specs, writable = self._program, self._program.deliveries[0].specs, {}
        if program.has_assumptions or not specs or any(specs[k] != (x.dtype, x.shape) for k, x in bound.items()):
            return {}
        for index, array in bound.items():
            position, start = sum(len(packing.tensors(spec)) for spec in specs[:index]), self._device.address(array)
            pairs = enumerate(zip(inputs, addresses, strict=True))
            overlaps = [(k, at) for k, (x, at) in pairs if at < start + array.nbytes and start < at + x.nbytes]
            # On CUDA, generated code counts on the alignment of fresh memory for its 16-byte stores.
            is_aligned = not self._device.is_gpu or start % 16 == 0
            if any(aliases.may_alias(start, at) for at in addresses):
                continue
            if is_aligned and all(at == start and (k, position) in program.shareable for k, at in overlaps):
                writable[position] = array
                self.writes_to_input |= bool(overlaps)
        return writable

    def _results(self, run: Run, outputs: list[Array], numbers: Iterable[int]) -> list[Raw]:
        """The program's outputs, from its arrays and the numbers that it has finished with."""
        if self._outputs_are_ready:
            return outputs
        results = self._collect(self._outputs, outputs, numbers := iter(numbers))
        for node in self._program.draws:
            run.draws.advance(node[0], next(numbers) - run.draws.peek(*node))
        return results

    def _snapshot(self, delivery: int, arguments: Arguments, numbers: Iterator[int]) -> Snapshot:
        """What a watch shows. The memory that the program has written is given away, and it gets fresh memory."""
        destination, (inputs, outputs, addresses), trips = self._deliveries[delivery], arguments, next(numbers)
        span, values = destination.span, self._collect(destination, outputs, numbers)
        outputs[span], addresses[len(inputs) + span.start : len(inputs) + span.stop] = destination.from_batch()
        assert destination.delivery.watch is not None
        return Snapshot(destination.delivery.watch, trips, values)

    def _collect(self, destination: _Destination, outputs: list[Array], numbers: Iterator[int]) -> list[Any]:
        """A delivery's values. `numbers` start with the run-time shapes, whose tensors are copied out."""
        device, arrays, sources, copies = self._device, outputs[destination.span], [], []
        for k, buffer, spec, is_appended in destination.growing:
            dtype, shape = destination.tensors[k].dtype, [next(numbers) for _ in destination.tensors[k].shape]
            if is_appended and isinstance(spec, SequenceSpec) and spec.ragged:
                arrays[k] = Growing(shape[0], functools.partial(self._rows, buffer, dtype, shape))
                continue
            if is_appended and all(shape):
                arrays[k] = Growing(shape[0], functools.partial(self._tail, buffer, spec, shape))
                continue
            array = arrays[k] = device.empty(shape, dtype)
            if array.size:
                sources.append(self._bytes(buffer, 0, array.nbytes))
                copies.append(array)
        if sources:
            device.helper.copy(sources, copies)
        if destination.has_only_tensors:
            return arrays
        return packing.unpack(device, destination.delivery.specs, arrays)

    def _tail(self, buffer: int, spec: Any, shape: Sequence[int], start: int) -> Any:
        return packing.unpack(self._device, [spec], [self._rows(buffer, spec.dtype, shape, start)])[0]

    def _rows(self, buffer: int, dtype: DType, shape: Sequence[int], start: int) -> Array:
        """A copy of the rows of a growing buffer from `start` on."""
        rows = self._device.empty((shape[0] - start, *shape[1:]), dtype)
        if rows.size:
            self._device.helper.copy([self._bytes(buffer, start * rows.nbytes // rows.shape[0], rows.nbytes)], [rows])
        return rows


class _Destination:
    """The host's side of a delivery: it provides the memory of the tensors whose size is constant."""

    def __init__(self, delivery: Delivery, device: Device) -> None:
        self.delivery, self._device, watch = delivery, device, delivery.watch
        appended = [name in watch.appended for name in watch.names] if watch else [False] * len(delivery.specs)
        pairs = zip(delivery.specs, appended, strict=True)
        owners = [(x, spec, is_appended) for spec, is_appended in pairs for x in packing.tensors(spec)]
        self.tensors: list[Any] = [tensor for tensor, _, _ in owners]
        self.span = slice(delivery.first, delivery.first + len(self.tensors))
        self.has_only_tensors = all(isinstance(spec, TensorSpec) for spec in delivery.specs)
        self.growing = [
            (k, buffer, spec, is_appended and packing.has_rows(spec))
            for k, (buffer, (_, spec, is_appended)) in enumerate(zip(delivery.growing, owners, strict=True))
            if buffer is not None
        ]
        self._fixed = [x if buffer is None else None for x, buffer in zip(self.tensors, delivery.growing, strict=True)]
        self.allocators = [x and device.allocator(x.shape, x.dtype) for x in self._fixed]
        self._unbatched = [k for k, x in enumerate(self._fixed) if x and not self._can_batch(math.prod(x.shape))]
        self._batch: list[tuple[list[Array], list[int]]] = []

    def _can_batch(self, count: int) -> bool:
        is_aligned = not self._device.is_gpu or count < _WIDE_ELEMENTS or count % _WIDE_ELEMENTS == 0
        return is_aligned and count < _MOST_BATCHED_ELEMENTS

    def from_batch(self) -> tuple[list[Array], list[int]]:
        """A step's arrays, with their addresses. Allocating each small one on its own would be most of its cost."""
        if not self._batch:
            columns = [self._column(k) for k in range(len(self.tensors))]
            self._batch = [([x[0][k] for x in columns], [x[1][k] for x in columns]) for k in range(_STEPS_PER_BATCH)]
        arrays, addresses = self._batch.pop()
        for k in self._unbatched:
            arrays[k] = self._device.empty(self.tensors[k].shape, self.tensors[k].dtype)
            addresses[k] = self._device.address(arrays[k])
        return arrays, addresses

    def _column(self, position: int) -> tuple[Sequence[Array], Sequence[int]]:
        if self._fixed[position] is None or position in self._unbatched:
            return [None] * _STEPS_PER_BATCH, [0] * _STEPS_PER_BATCH
        dtype, shape = self.tensors[position]
        rows = self._device.empty((_STEPS_PER_BATCH, *shape), dtype)
        start, pitch = self._device.address(rows), math.prod(shape) * dtype.itemsize
        return [rows[k, ...] for k in range(_STEPS_PER_BATCH)], [start + k * pitch for k in range(_STEPS_PER_BATCH)]
