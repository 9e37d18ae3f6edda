"""What every compiled program needs around it: its inputs on the device, its outputs, and its faults as errors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._compiler import Buffer, Check, Known, Program, describe_fault
from cudaep._compiler import statements as s
from cudaep._devices import Array, Device
from cudaep._dtypes import INT64
from cudaep._errors import RunError
from cudaep._execution.compiled.handover import Handover
from cudaep._execution.values import Raw, RawSequence, Run, Sighting, Trips, Work
from cudaep._primitives import eager_rules
from cudaep._primitives.randomness import Draws


class BrokenAssumption(Exception):
    """The program relied on something that does not hold for these inputs. `args[0]` is the node's path."""


class Operands(NamedTuple):
    """The arrays must be kept alive. `arguments` are the addresses of both, and then the program's parameters."""

    inputs: list[Array]
    outputs: list[Array]
    arguments: list[int]


class Executable(ABC):
    """It holds one run's state, so its runs take turns."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self._device = program, device
        self._staging: Any = device.pinned((program.input_count,), INT64) if device.dialect == "cuda" else None
        self._handovers = {delivery.statement: Handover(delivery, device) for delivery in program.deliveries}
        self._last, *self._watched = self._handovers.values()
        self._is_running = False
        self.may_dash = False
        """Whether the latest run was one short launch on the CPU, as the next then tends to be."""
        self.writes_to_input = False
        """In the latest run, which therefore cannot start again."""

    @abstractmethod
    def run(self, inputs: Sequence[Raw], run: Run, around: Trips = (), bound: Any = None) -> Work[list[Raw]]:
        """`around` are the trips of the eager loops that this program runs in.

        `bound` maps outputs' indices to arrays. The program writes to those of them that it safely can.
        """

    def dash(self, inputs: Sequence[Raw], draws: Draws) -> list[Raw] | None:
        """The outputs, if the first launch reaches them. Such a run needs no budget, which would cost as much again."""
        return None

    @abstractmethod
    def release(self) -> None:
        """Give back the memory that has grown, after a run that failed."""

    @abstractmethod
    def _head(self, buffer: Buffer, size: int) -> Array:
        """The first `size` bytes of a buffer that grows."""

    def _settle(self) -> None:
        """An earlier run may have left a kernel behind that still uses this program's pinned memory."""
        if self._is_running:
            self._device.synchronize()
            self._is_running = False

    def _bind(self, inputs: Sequence[Raw], draws: Draws, bound: dict[int, Array] | None) -> Operands:
        device, program = self._device, self.program
        arrays = [x for raw in inputs if raw is not None for x in _arrays(raw)]
        if self._staging is None:
            placed = list(map(device.upload, arrays))
            arguments = list(map(device.address, placed))
        else:
            placed = [self._place(position, array) for position, array in enumerate(arrays)]
            arguments = [x.ctypes.data if isinstance(x, np.ndarray) else device.address(x) for x in placed]
        given, self.writes_to_input = {}, False
        for index, array in bound.items() if bound else ():
            if (k := self._last.position(index)) is not None and self._may_write(k, array, placed, arguments):
                given[k] = array
                self.writes_to_input |= device.address(array) in arguments
        outputs = self._last.allocate(given)
        arguments += [0 if array is None else device.address(array) for array in outputs]
        for handover in self._watched:
            fresh, addresses = handover.from_stock()
            outputs += fresh
            arguments += addresses
        if program.lowered.parameters:
            arguments += [arrays[dim.position].shape[dim.axis] for dim in program.dimensions]
            arguments += [draws.peek(*node) for node in program.lowered.draws]
        return Operands(placed, outputs, arguments)

    def _may_write(self, position: int, array: Array, inputs: list[Array], addresses: list[int]) -> bool:
        start = self._device.address(array)
        # On CUDA, generated code counts on the alignment of fresh memory for its 16-byte stores.
        if (array.dtype, array.shape) != self._last.tensors[position] or (self._staging is not None and start % 16):
            return False
        return all(
            other == start and (k, position) in self.program.lowered.shareable
            for k, (x, other) in enumerate(zip(inputs, addresses, strict=True))
            if other < start + array.nbytes and start < other + x.nbytes
        )

    def _place(self, position: int, array: Array) -> Array:
        """One element from the host, such as M or the condition, stays in pinned memory for the kernel to read."""
        if not isinstance(array, np.ndarray):
            return eager_rules.contiguous(self._device.xp, array)
        if array.size != 1 or position in self.program.resized_inputs:
            return self._device.upload(array)
        pinned = self._staging[position : position + 1].view(array.dtype)[:1]
        pinned[0] = array.flat[0]
        return pinned

    def _results(self, operands: Operands, numbers: Iterator[int], draws: Draws) -> list[Raw]:
        """`numbers` are those of the program's last statement."""
        results = self._last.collect(operands.outputs[self._last.span], numbers, self._head)
        for node in self.program.lowered.draws:
            draws.advance(node[0], next(numbers) - draws.peek(*node))
        return results

    def _sighting(self, report: s.Report, operands: Operands, numbers: Iterator[int]) -> Sighting:
        """What the program has written is given away, and `operands` get fresh memory in its place."""
        handover, count = self._handovers[report], len(operands.inputs)
        span, trips = handover.span, next(numbers)
        values = handover.collect(operands.outputs[span], numbers, self._head)
        operands.outputs[span], operands.arguments[count + span.start : count + span.stop] = handover.from_stock()
        return Sighting(report.watch, trips, values)


def failure(check: Check, numbers: Iterator[int], around: Trips) -> Exception:
    return BrokenAssumption(check.path) if check.message is None else RunError(describe_fault(check, numbers, around))


def _arrays(raw: Raw) -> Sequence[Array]:
    return raw if type(raw) is RawSequence else () if type(raw) is Known else (raw,)
