"""The meaning of the operands and the bodies of Loop, Scan and If. Both tiers drive bodies through this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cudaep import _primitives as p
from cudaep._devices.forking import cached_property
from cudaep._dtypes import BOOL, FLOAT32, INT64, DType
from cudaep._errors import OperandError
from cudaep._graph import Graph, Node, Value, ValueType
from cudaep._primitives import Datum, Dim, HostValue, Tensor, dims


def is_loop(node: Node) -> bool:
    return not node.domain and node.op_type in ("Loop", "Scan")


def is_branch(node: Node) -> bool:
    return not node.domain and node.op_type == "If"


def single(datum: Datum, dtype: DType, what: str) -> Tensor:
    """A trip count or a condition as a scalar."""
    message = "expected {} to be one {} element, found {}"
    if not isinstance(datum, Tensor) or datum.dtype != dtype:
        raise OperandError(message.format(what, dtype, datum))
    if not datum.shape:
        return datum
    p.require(dims.equal(datum.size, 1), message, what, dtype, datum)
    return p.squeeze(datum, range(datum.rank))


@dataclass
class Iteration:
    """A Loop or a Scan, with its operands checked. `scanned` has the trips on axis 0, in the order of their use."""

    node: Node
    state: list[Datum]
    trip_count: Tensor | None = None
    condition: Tensor | None = None
    scanned: list[Tensor | HostValue] = field(default_factory=list)

    @cached_property
    def body(self) -> Graph:
        graph: Graph = self.node.attributes["body"]
        return graph

    @cached_property
    def is_scan(self) -> bool:
        return self.node.op_type == "Scan"

    @property
    def carried_inputs(self) -> Sequence[Value]:
        return self.body.inputs[0 if self.is_scan else 2 :][: len(self.state)]

    @property
    def carried_outputs(self) -> Sequence[Value]:
        return self.body.outputs[0 if self.is_scan else 1 :][: len(self.state)]

    @cached_property
    def scan_outputs(self) -> Sequence[Value]:
        return self.body.outputs[len(self.state) + (0 if self.is_scan else 1) :]

    @property
    def passed_through(self) -> set[int]:
        """The carried values that plainly never change, such as weights. Tracing finds the others."""
        origins: dict[Value | None, Value | None] = {}
        for node in self.body.nodes:
            if (node.domain, node.op_type) == ("", "Identity") and node.outputs:
                origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        pairs = zip(self.carried_inputs, self.carried_outputs, strict=True)
        return {k for k, (first, last) in enumerate(pairs) if origins.get(last, last) is first}

    def body_inputs(self, trip: Dim, state: Sequence[Datum]) -> list[Datum]:
        if self.is_scan:
            return [*state, *(_row(x, trip) for x in self.scanned)]
        # The body runs only while the condition holds, so that is what it is told.
        counters = [p.scalar(trip, INT64), p.constant(True)]
        for k, rank in self._ranked_counters:
            counters[k] = p.reshape(counters[k], (1,) * rank)
        return [*counters, *state]

    @cached_property
    def _ranked_counters(self) -> list[tuple[int, int]]:
        """Of the trip number and the condition, those that the body declares with axes, and how many."""
        return [(k, len(x.type.shape)) for k, x in enumerate(self.body.inputs[:2]) if x.type and x.type.shape]

    def split(self, results: Sequence[Datum]) -> tuple[Tensor | None, list[Datum], list[Any]]:
        """The body's results as its condition, the next state and this trip's rows of the scan outputs.

        A row is a `Tensor`, or in the eager tier perhaps a `HostValue`.
        """
        condition, rest = None, list(results)
        if not self.is_scan:
            condition = single(rest.pop(0), BOOL, "the body's condition")
        state, rows = rest[: len(self.state)], rest[len(self.state) :]
        for k, value in enumerate(self.carried_inputs if self.is_scan else ()):
            state[k] = _in_shape_of(self.state[k], state[k], f"the state '{value.name}'")
        for k, row in enumerate(rows):
            p.require_rank(len(_tensor(row, f"the scan output '{self.scan_outputs[k].name}'").shape) + 1)
        return condition, state, rows

    def require_same_row(self, same: Dim, index: int, earlier: object, row: object) -> None:
        message = (
            "the scan output '{}' was {} on earlier trips but is {}; "
            "a scan output must keep its shape, so carry it as state or collect it in a sequence"
        )
        p.require(same, message, self.scan_outputs[index].name, earlier, row)

    def row_after_no_trips(self, index: int, inferred: Tensor | ValueType | None) -> tuple[DType, tuple[int, ...]]:
        """Each dimension of a scan output's row as inferred, else as declared, else 0."""
        inner = self.scan_outputs[index].type
        declared = tuple(d if isinstance(d, int) and d > 0 else 0 for d in (inner.shape if inner else None) or ())
        if inferred is not None and inferred.dtype is not None:
            shape = declared if inferred.shape is None else inferred.shape
            fallback = declared if len(declared) == len(shape) else (0,) * len(shape)
            pairs = zip(shape, fallback, strict=True)
            return inferred.dtype, tuple(dim if isinstance(dim, int) else other for dim, other in pairs)
        outer = [value.type for value in self.node.outputs[len(self.state) + index :][:1] if value]
        dtypes = [given.dtype for given in (inner, *outer) if given and given.dtype is not None]
        return (*dtypes, FLOAT32)[0], declared

    def output_order(self, index: int) -> tuple[int, bool]:
        """The axis that a scan output's trips go on, and whether the last comes first."""
        return _order(self.node, "output", index)


def input_order(scan: Node, index: int) -> tuple[int, bool]:
    """The axis that a scan input has its trips on, and whether the last comes first."""
    return _order(scan, "input", index)


def _order(loop: Node, side: str, index: int) -> tuple[int, bool]:
    axes, directions = (loop.attributes.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
    return axes[index] if axes else 0, bool(directions and directions[index])


def outline(loop: Node) -> Iteration:
    """A loop without operands, for a look at its body."""
    count = len(loop.inputs) - (2 if loop.op_type == "Loop" else loop.attributes["num_scan_inputs"])
    return Iteration(loop, [None] * count)


def iteration(node: Node, inputs: Sequence[Datum]) -> Iteration:
    if node.op_type == "Loop":
        trip_count = single(inputs[0], INT64, "the trip count M") if node.inputs[0] else None
        condition = single(inputs[1], BOOL, "the condition") if node.inputs[1] else None
        return Iteration(node, list(inputs[2:]), trip_count, condition)
    carried = len(inputs) - node.attributes["num_scan_inputs"]
    scanned = [
        _trips_first(_tensor(datum, f"scan input {k}"), *input_order(node, k))
        for k, datum in enumerate(inputs[carried:])
    ]
    for k, x in enumerate(scanned):
        message = "expected scan inputs of one length, found {} in scan input 0 and {} in scan input {}"
        p.same_dim(scanned[0].shape[0], x.shape[0], message, scanned[0].shape[0], x.shape[0], k)
    return Iteration(node, list(inputs[:carried]), scanned=scanned)


def _tensor(datum: Datum, what: str) -> Tensor | HostValue:
    if isinstance(datum, Tensor) or (isinstance(datum, HostValue) and datum.is_tensor):
        return datum
    raise OperandError(f"expected {what} to be a tensor, found {datum}")


def _trips_first(x: Tensor | HostValue, axis: int, reverse: bool) -> Tensor | HostValue:
    if isinstance(x, HostValue):
        rows = np.moveaxis(x.value, p.normalize_axis(axis, len(x.shape)), 0)
        return HostValue(np.ascontiguousarray(rows[::-1] if reverse else rows), x.type)
    x = p.move_axis(x, axis, 0)
    return p.flip(x, 0) if reverse else x


def _row(x: Tensor | HostValue, trip: Dim) -> Datum:
    return HostValue(x.value[trip, ...], x.type) if isinstance(x, HostValue) else p.pick(x, 0, trip)


def _in_shape_of(first: Datum, following: Datum, what: str) -> Datum:
    """A Scan's next state, which must keep its shape."""
    new, old = _tensor(following, what), _tensor(first, what)
    if isinstance(new, Tensor):
        return p.conform(new, old.shape, what)
    p.require(new.shape == old.shape, "expected {} to have shape {}, found {}", what, old.shape, new.shape)
    return new
