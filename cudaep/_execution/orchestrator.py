"""The orchestrator: the Python loop that drives the body of a Loop or a Scan in the eager tier.

    read M and cond                       through pinned host memory, with one wait for both
    while cond and trip < M:
        cond, state, rows = body(trip, state)     the state stays on the device
        read cond                         through pinned host memory, if the device has computed it
    concatenate the rows                  with the helper's raw kernels, one launch for each scan output

It defines what a loop means. A compiled program must give the same results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudaep import _primitives as p
from cudaep._devices import Array
from cudaep._devices.meter import item_bytes
from cudaep._dtypes import FLOATS, ON_HOST, describe
from cudaep._execution.eager import host_rows
from cudaep._execution.eager.backend import EagerTensor
from cudaep._execution.eager.interpreter import Interpreter
from cudaep._execution.run import EagerState, ValueInfo
from cudaep._execution.values import Trips, Work
from cudaep._graph import Node, Value
from cudaep._ops import bodies
from cudaep._primitives import Datum, HostValue, TensorSequence
from cudaep._primitives.guards import Location

_TRIPS_PER_COUNT = 64
"""What a loop has collected is held against the memory limit so often."""


class Orchestrator:
    """The driver of one loop, for one time through it. `values` has all that the loop and its body read."""

    def __init__(self, interpreter: Interpreter, node: Node, values: dict[Value, Datum], around: Trips) -> None:
        self._interpreter, self._values, self._around = interpreter, values, around
        self._run, self._backend, self._boundary = interpreter.current, interpreter.backend, interpreter.boundary
        self._device = self._backend.device
        self._loop = bodies.iteration(node, [None if value is None else values[value] for value in node.inputs])

    def run(self, patience: float = math.inf, gives_up: Callable[[], bool] = bool) -> Work[list[Datum] | None]:
        """The loop's final state, and then its scan outputs.

        Once it is clear that the loop makes more than `patience` trips, `gives_up` may end it with None.
        """
        loop, node, run = self._loop, self._loop.node, self._run
        limit, going = self._read_limit_and_condition()
        if patience < limit and self._is_counted():
            patience = 0
        first = state = list(map(self._on_device, loop.state))
        loop.scanned = [x if isinstance(x, HostValue) else self._rows_first(x) for x in loop.scanned]
        columns: list[list[Any]] = [[] for _ in loop.scan_outputs]
        trip, launches, host_syncs = 0, run.counters.launches, run.counters.host_syncs
        while True:
            if not self._around:
                run.reach(node.path, trip, limit)
            if not (going and trip < limit):
                break
            if trip == patience and gives_up():
                return None
            run.start_trip()
            trips = (*self._around, (node.path, trip))
            results = yield from self._interpreter.graph(loop.body, loop.body_inputs(trip, state), self._values, trips)
            self._backend.place = Location(node.path, node.op_type, trips)
            condition, state, rows = loop.split(results)
            self._collect(columns, rows)
            trip += 1
            if trip % _TRIPS_PER_COUNT == 0:
                self._require_room(trip, state, rows)
            if condition is not None and trip < limit:
                going = bool(p.to_numpy(condition))
        self._backend.place = Location(node.path, node.op_type, self._around)
        record = run.record(node.path, trip, launches, host_syncs)
        if trip and record.state is None:
            before, after, collected = (list(map(_info, data)) for data in (first, state, rows))
            record.state = EagerState(before, after, collected, _info(condition))
        if columns and not trip:
            outputs = self._after_no_trips()
        else:
            outputs = [self._concatenate(index, column) for index, column in enumerate(columns)]
        return [*(state if self._around else self._boundary.own(state)), *outputs]

    def _read_limit_and_condition(self) -> tuple[float, bool]:
        """M and `cond`. What the device has computed comes through pinned memory, with one wait for both."""
        loop = self._loop
        given: list[Any] = [x for x in (loop.trip_count, loop.condition) if x is not None]
        self._backend.fetch(given)
        going = loop.condition is None or bool(p.to_numpy(loop.condition))
        if loop.is_scan:
            return int(loop.scanned[0].shape[0]), going
        return math.inf if loop.trip_count is None else int(p.to_numpy(loop.trip_count)), going

    def _is_counted(self) -> bool:
        """Whether the body plainly leaves the condition as it is."""
        if self._loop.is_scan:
            return True
        body = self._loop.body
        makers = {value: node for node in body.nodes for value in node.outputs}
        condition: Value | None = body.outputs[0]
        while condition in makers and makers[condition].op_type == "Identity":
            condition = makers[condition].inputs[0]
        return condition not in makers and condition not in body.inputs[2:]

    def _on_device(self, carried: Datum) -> Datum:
        """A carried value on the device, even if it starts constant. Counters and shapes may stay on the host."""
        if isinstance(carried, EagerTensor) and carried.dtype in FLOATS and carried.size != 1:
            return self._backend.wrap(self._backend.on_device(carried))
        return carried

    def _rows_first(self, scanned: Any) -> Any:
        """A scan input whose rows are contiguous, so that no trip has to gather its own."""
        array = self._backend.on_device(scanned)
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        stored = self._device.xp.transpose(array, tuple(order))
        if array.flags.c_contiguous or not stored.flags.c_contiguous:
            return scanned if scanned.dtype not in FLOATS else self._backend.wrap(array)
        return self._transpose(stored, [order.index(axis) for axis in range(array.ndim)])

    def _collect(self, columns: list[list[Any]], rows: Sequence[Any]) -> None:
        """Keep a trip's rows of the scan outputs where they lie."""
        for index, (column, row) in enumerate(zip(columns, rows, strict=True)):
            top = column[0] if column else row
            if (top.dtype, top.shape) != (row.dtype, row.shape):
                self._loop.require_same_row(False, index, *(describe(x.dtype, x.shape) for x in (top, row)))
            column.append(row if isinstance(row, HostValue) else self._backend.contiguous(row))

    def _require_room(self, trips: int, state: Sequence[Datum], rows: Sequence[Any]) -> None:
        sequences = [x for x in state if isinstance(x, TensorSequence) and x.length]
        size = trips * sum(map(item_bytes, rows)) + sum(int(x.length) * item_bytes(x.at(-1)) for x in sequences)
        self._run.meter.require(size, "keeping its scan outputs and sequences")

    def _concatenate(self, index: int, rows: list[Any]) -> Any:
        """A scan output, from the helper's concat kernel."""
        axis, reverse = self._loop.output_order(index)
        rows = rows[::-1] if reverse else rows
        if isinstance(rows[0], HostValue):
            return host_rows.join(rows, axis)
        output = self._device.empty((len(rows), *rows[0].shape), rows[0].dtype)
        self._device.helper.concat_output(rows, output)
        permutation = list(range(1, output.ndim))
        permutation.insert(p.normalize_axis(axis, output.ndim), 0)
        return self._transpose(output, permutation) if permutation[0] else self._boundary.computed(output)

    def _transpose(self, array: Array, permutation: Sequence[int]) -> Any:
        """An array with its axes permuted, from the helper's transpose kernel."""
        output = self._device.empty([array.shape[axis] for axis in permutation], array.dtype)
        self._device.helper.transpose(array, permutation, output)
        return self._boundary.computed(output)

    def _after_no_trips(self) -> list[Datum]:
        """The scan outputs, empty, with rows of the shape that a trip would have given."""
        loop = self._loop
        if host_rows.needs_host(loop, self._values):
            rows = host_rows.infer_rows(loop, self._values)
        else:
            rows = self._boundary.infer_rows(loop.node, self._values)
        axes = (loop.output_order(index)[0] for index in range(len(rows)))
        return [
            host_rows.no_rows(dtype, shape, axis)
            if dtype in ON_HOST
            else p.move_axis(p.full((0, *shape), 0, dtype), 0, axis)
            for (dtype, shape), axis in zip(rows, axes, strict=True)
        ]


def _info(datum: Datum) -> ValueInfo | None:
    if isinstance(datum, EagerTensor):
        return ValueInfo(datum.dtype, datum.shape, datum.array is None)
    if isinstance(datum, HostValue) and datum.is_tensor:
        return ValueInfo(datum.dtype, datum.shape, True)
    return None if datum is None else ValueInfo(datum.dtype, None, False)
