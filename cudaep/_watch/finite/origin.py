"""Following a sink's NaN or infinity back to the node that made it, through the values that the run has shown.

No operator needs a rule of its own for that. An element depends on those that turn it into NaN when they are NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import FLOAT64, FLOATS, HostArray, describe
from cudaep._errors import Error, RunError
from cudaep._execution import Raw, RawSequence
from cudaep._graph import Node, Value
from cudaep._ops import bodies, custom
from cudaep._primitives.guards import Location
from cudaep._primitives.randomness import is_random
from cudaep._watch.finite.dataflow import Dataflow, Sink, elementwise_operands

Evaluate = Callable[[Node, Mapping[Value, Raw], Value], Any]
"""One output of a node for some operands. Those that are left out are the model's constants."""

_MOST_OPERANDS = 6


class Origin:
    """The search from one sink. An element is tainted if it is NaN, or an infinity that comes from a node's arithmetic.

    `shown` has the latest of each value that a report has shown, and `trips` the trip of each loop around the sink.
    """

    def __init__(
        self, flow: Dataflow, shown: Mapping[Value, Raw], trips: Mapping[Node, int], evaluate: Evaluate
    ) -> None:
        self._flow, self._shown, self._trips, self._evaluate = flow, shown, trips, evaluate
        self._on_host: dict[Value, HostArray | None] = {}
        self._tainted: dict[Value, HostArray] = {}

    def error(self, sink: Sink, minds_infinity: bool) -> Error | None:
        """The error for a sink, or None if it holds only infinities that the model or its feeds have given."""
        x, before = self._floats(sink.value), self._floats(sink.before) if sink.before else None
        assert x is not None
        self._propagate(sink.value)
        tainted = self._tainted[sink.value] if minds_infinity else np.isnan(x)
        if before is not None and before.shape == x.shape:
            tainted = tainted & ~(np.isnan(x) & np.isnan(before))
        if not tainted.any():
            return None
        chain = [(sink.value, int(np.argmax(tainted)))]
        while (earlier := self._step_back(*chain[-1])) is not None:
            chain.append(earlier)
        return self._described(sink, chain)

    def _array(self, value: Value) -> HostArray | None:
        """A tensor on the host."""
        if value not in self._on_host:
            raw = self._shown.get(value, self._flow.constants.get(value))
            self._on_host[value] = asnumpy(raw) if hasattr(raw, "shape") and hasattr(raw, "strides") else None
        return self._on_host[value]

    def _floats(self, value: Value) -> HostArray | None:
        return x if (x := self._array(value)) is not None and x.dtype in FLOATS else None

    def _flawed_parents(self, value: Value) -> list[Value]:
        parents = self._flow.parents(value)
        if arms := self._flow.arms(value):
            condition, x = self._array(parents[0]), self._array(value)
            assert condition is not None and x is not None
            inner = self._array(arm := arms[0 if condition.item() else 1])
            # A branch shows its values only if they may be tainted, so these may be from an earlier trip.
            parents = [arm] if inner is not None and np.array_equal(inner, x, equal_nan=True) else []
        return [x for x in parents if (array := self._floats(x)) is not None and not np.isfinite(array).all()]

    def _propagate(self, last: Value) -> None:
        parents: dict[Value, list[Value]] = {}
        pending = [last]
        while pending:
            if (value := pending.pop()) not in parents:
                pending += parents.setdefault(value, self._flawed_parents(value))
        for value in (x for x in self._flow.loops if x in parents):
            x: Any = self._floats(value)
            is_made = np.isinf(x)
            if is_made.any():
                tainted = {parent: self._tainted[parent] for parent in parents[value]}
                is_inherited = self._depends(value, tainted)
                if self._is_computed(value):
                    given = {parent: np.isinf(self._floats(parent)) & ~own for parent, own in tainted.items()}  # type: ignore[arg-type]
                    is_inherited = is_inherited | ~self._depends(value, given)
                is_made = is_made & is_inherited
            self._tainted[value] = np.asarray(np.isnan(x) | is_made)

    def _is_computed(self, value: Value) -> bool:
        """Whether a value's node does arithmetic, so that an infinity in it need not have been given."""
        node = self._flow.makers.get(value)
        if node is None or node.subgraphs or node.op_type == "ConstantOfShape":
            return False
        return not any(isinstance(self._shown.get(x), RawSequence) for x in node.reads)

    def _depends(self, value: Value, probed: Mapping[Value, HostArray]) -> HostArray:
        """Which elements of a value depend on some elements of its parents."""
        x: Any = self._floats(value)
        probed = {parent: mask for parent, mask in probed.items() if mask.any()}
        if not probed:
            return np.zeros(x.shape, bool)
        if value in self._flow.handovers or self._flow.arms(value):
            mask = self._handed_over(value, *probed.values())
            return mask if mask.shape == x.shape else np.zeros(x.shape, bool)
        with_nans, without = (self._nans(value, masks) for masks in (probed, {}))
        if with_nans is None or without is None:
            return np.ones(x.shape, bool)
        return np.asarray(with_nans & ~without)

    def _handed_over(self, value: Value, mask: HostArray) -> HostArray:
        handover = self._flow.handovers.get(value)
        if handover is None or (k := handover.scanned) is None:
            return mask
        axes, directions = (handover.loop.attributes.get(f"scan_input_{name}") for name in ("axes", "directions"))
        trip = self._trips[handover.loop]
        return np.asarray(np.take(mask, ~trip if directions and directions[k] else trip, axes[k] if axes else 0))

    def _nans(self, value: Value, probed: Mapping[Value, HostArray]) -> HostArray | None:
        """Where a value is NaN if only the probed elements of its node's operands are. None if that cannot be tried."""
        node = self._flow.makers[value]
        if node.subgraphs or is_random(node) or (node.domain, node.op_type) in custom.registered:
            return None
        operands = {x: self._shown[x] for x in node.reads if x in self._shown}
        for parent in self._flawed_parents(value):
            x: Any = self._floats(parent)
            operands[parent] = np.where(probed.get(parent, False), np.nan, np.where(np.isfinite(x), x, 1)).astype(
                x.dtype
            )
        try:
            result = asnumpy(self._evaluate(node, operands, value))
        except RunError:
            return None
        return np.isnan(result) if result.shape == self._floats(value).shape else None  # type: ignore[union-attr]

    def _step_back(self, value: Value, position: int) -> tuple[Value, int] | None:
        """A tainted element that this one depends on, found by bisection."""
        for parent in self._flawed_parents(value):
            tainted = self._tainted[parent]

            def has_cause(positions: HostArray) -> bool:
                mask = np.zeros(tainted.shape, bool)  # noqa: B023
                mask.flat[positions] = True
                return bool(self._depends(value, {parent: mask}).flat[position])  # noqa: B023

            if has_cause(positions := np.flatnonzero(tainted)):
                while len(positions) > 1:
                    first, second = np.array_split(positions, 2)
                    positions = first if has_cause(first) else second
                return parent, int(positions[0])
        return None

    def _described(self, sink: Sink, chain: Sequence[tuple[Value, int]]) -> Error:
        flow, (source, _) = self._flow, chain[-1]
        computed = [
            x for x in chain if (node := flow.makers.get(x[0])) and not (bodies.is_loop(node) or flow.arms(x[0]))
        ]
        kind = "input" if source in flow.graph.inputs else "constant" if source in flow.constants else "value"
        given = f"the {kind} '{source.name}' holds {self._element(*chain[-1])}"
        if not computed:
            loop, trip = (sink.loops[-1].path, self._trips[sink.loops[-1]]) if sink.loops else (None, None)
            at = f" in trip {trip} of '{loop}'" * bool(sink.loops)
            return RunError(f"{given}. It reaches {sink.what}{at}", loop=loop, trip=trip)
        value, position = computed[-1]
        node = flow.makers[value]
        why = f", because {given}" if value is not source else "".join(self._operands(node, value, position))
        problem = f"its output '{value.name}' holds {self._element(value, position)}{why}. It reaches {sink.what}"
        if self._number(*chain[0]) == "NaN" != self._number(value, position):
            problem += " as NaN"
        if len(sink.loops) > len(flow.loops[value]):
            problem += f" in trip {self._trips[sink.loops[-1]]} of '{sink.loops[-1].path}'"
        trips = tuple((loop.path, self._trips[loop]) for loop in flow.loops[value])
        return Location(node.path, node.op_type, trips).error(problem)

    def _number(self, value: Value, position: int) -> str:
        return _spelled(self._array(value).flat[position])  # type: ignore[union-attr]

    def _element(self, value: Value, position: int) -> str:
        x: Any = self._array(value)
        number = self._number(value, position)
        at = f" at {list(map(int, np.unravel_index(position, x.shape)))}" * bool(x.shape)
        return f"NaN{at}" if number == "NaN" else f"an infinity ({number}){at}"

    def _operands(self, node: Node, value: Value, position: int) -> Iterator[str]:
        """The operands' elements at that place or, unless the node is elementwise, their ranges."""
        own, shape = elementwise_operands(node), self._array(value).shape  # type: ignore[union-attr]
        arrays = [(x, array) for x in own or node.reads if (array := self._array(x)) is not None and array.size]
        for k, (operand, x) in enumerate(arrays[:_MOST_OPERANDS]):
            yield ", from " if k == 0 else " and "
            if own or x.size == 1:
                yield f"'{operand.name}' = {_spelled(np.broadcast_to(x, shape).flat[position] if own else x.flat[0])}"
            else:
                least, most = (x.flat[k] for k in (x.astype(FLOAT64).argmin(), x.astype(FLOAT64).argmax()))
                yield f"'{operand.name}' = {describe(x.dtype, x.shape)} between {_spelled(least)} and {_spelled(most)}"


def _spelled(number: Any) -> str:
    """With all the digits that tell it from its neighbours, since rounding is the usual cause."""
    return "NaN" if number != number else str(number)
