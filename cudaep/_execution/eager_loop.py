"""Loop and Scan in the eager tier. The state stays on the device, and only the helper moves it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudaep import _primitives as p
from cudaep._devices.meter import item_bytes
from cudaep._dtypes import FLOATS, ON_HOST, describe
from cudaep._execution.budget import Budget
from cudaep._execution.eager import host_rows
from cudaep._execution.eager.backend import EagerBackend, EagerTensor
from cudaep._execution.eager.boundary import Boundary
from cudaep._execution.records import EagerState, seen
from cudaep._execution.values import Trips, Work
from cudaep._graph import Value
from cudaep._ops.bodies import Iteration
from cudaep._primitives import Datum, HostValue, TensorSequence
from cudaep._primitives.location import Location

Body = Callable[[Sequence[Datum], Trips], Work[list[Datum]]]

_TRIPS_PER_COUNT = 64


class EagerLoop:
    def __init__(self, backend: EagerBackend, boundary: Boundary, model: Iteration, around: Trips) -> None:
        self._backend, self._boundary, self._model, self._around = backend, boundary, model, around
        self._device = backend.device

    def run(self, body: Body, budget: Budget, values: Mapping[Value, Datum]) -> Work[list[Datum]]:
        model, backend, node = self._model, self._backend, self._model.node
        limit, going = self._read_limits()
        state = list(map(self._carried, model.state))
        model.scanned = [x if isinstance(x, HostValue) else self._rows_first(x) for x in model.scanned]
        columns: list[list[Any]] = [[] for _ in model.scan_outputs]
        trip, first, counters = 0, state, budget.counters
        launches, host_syncs = counters.launches, counters.host_syncs
        while True:
            if not self._around:
                budget.reach(node.path, trip, limit)
            if not (going and trip < limit):
                break
            budget.spend_trip()
            trips = (*self._around, (node.path, trip))
            results = yield from body(model.body_inputs(trip, state), trips)
            backend.place = Location(node.path, node.op_type, trips)
            condition, state, rows = model.split(results)
            for index, (column, row) in enumerate(zip(columns, rows, strict=True)):
                top = column[0] if column else row
                if (top.dtype, top.shape) != (row.dtype, row.shape):
                    model.require_same_row(False, index, *(describe(x.dtype, x.shape) for x in (top, row)))
                column.append(row if isinstance(row, HostValue) else backend.contiguous(row))
            trip += 1
            if trip % _TRIPS_PER_COUNT == 0:
                sequences = [x for x in state if isinstance(x, TensorSequence) and x.length]
                size = trip * sum(map(item_bytes, rows)) + sum(int(x.length) * item_bytes(x.at(-1)) for x in sequences)
                budget.meter.require(size, "keeping its scan outputs and sequences")
            if condition is not None and trip < limit:
                going = bool(p.to_numpy(condition))
        backend.place = Location(node.path, node.op_type, self._around)
        record = budget.records.add(node.path, trip, counters, launches, host_syncs)
        if trip and record.state is None:
            before, after, collected = (list(map(seen, data)) for data in (first, state, rows))
            record.state = EagerState(before, after, collected, seen(condition))
        if columns and not trip:
            joined = self._after_no_trips(values)
        else:
            joined = [self._join(index, column) for index, column in enumerate(columns)]
        return [*(state if self._around else self._boundary.own(state)), *joined]

    def _read_limits(self) -> tuple[float, bool]:
        """M and the condition. What the device computed comes through pinned memory, with one wait for both."""
        model = self._model
        given: list[Any] = [x for x in (model.trip_count, model.condition) if x is not None]
        self._backend.fetch(given)
        going = model.condition is None or bool(p.to_numpy(model.condition))
        if model.is_scan:
            return int(model.scanned[0].shape[0]), going
        return math.inf if model.trip_count is None else int(p.to_numpy(model.trip_count)), going

    def _carried(self, datum: Datum) -> Datum:
        """Counters and shapes may stay on the host. Numerical state goes to the device, even if it starts constant."""
        if isinstance(datum, EagerTensor) and datum.dtype in FLOATS and datum.size != 1:
            return self._backend.wrap(self._backend.on_device(datum))
        return datum

    def _rows_first(self, scanned: Any) -> Any:
        """A scan input whose rows are contiguous, so that no trip has to gather its own."""
        array = self._backend.on_device(scanned)
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        stored = self._device.xp.transpose(array, tuple(order))
        if array.flags.c_contiguous or not stored.flags.c_contiguous:
            return scanned if scanned.dtype not in FLOATS else self._backend.wrap(array)
        return self._transposed(stored, [order.index(axis) for axis in range(array.ndim)])

    def _transposed(self, array: Any, permutation: Sequence[int]) -> Any:
        output = self._device.empty([array.shape[axis] for axis in permutation], array.dtype)
        self._device.helper.transpose(array, permutation, output)
        return self._boundary.computed(output)

    def _after_no_trips(self, values: Mapping[Value, Datum]) -> list[Datum]:
        """The scan outputs."""
        model = self._model
        if host_rows.needs_host(model, values):
            rows = host_rows.infer_rows(model, values)
        else:
            rows = self._boundary.infer_rows(model.node, values)
        axes = (model.output_order(index)[0] for index in range(len(rows)))
        return [
            host_rows.no_rows(dtype, shape, axis)
            if dtype in ON_HOST
            else p.move_axis(p.full((0, *shape), 0, dtype), 0, axis)
            for (dtype, shape), axis in zip(rows, axes, strict=True)
        ]

    def _join(self, index: int, rows: list[Any]) -> Any:
        axis, reverse = self._model.output_order(index)
        rows = rows[::-1] if reverse else rows
        if isinstance(rows[0], HostValue):
            return host_rows.join(rows, axis)
        output = self._device.empty((len(rows), *rows[0].shape), rows[0].dtype)
        self._device.helper.concat_output(rows, output)
        permutation = list(range(1, output.ndim))
        permutation.insert(p.normalize_axis(axis, output.ndim), 0)
        return self._transposed(output, permutation) if permutation[0] else self._boundary.computed(output)
