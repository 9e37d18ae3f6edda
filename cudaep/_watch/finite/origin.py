"""Following a sink's NaN or infinity back to the node that made it, through the values that the run has shown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._dtypes import FLOAT64, HostArray, describe
from cudaep._errors import Error, RunError
from cudaep._execution import Raw
from cudaep._graph import Node, Value
from cudaep._ops import bodies
from cudaep._primitives.guards import Location
from cudaep._watch.finite.dataflow import Dataflow, Sink, elementwise_operands
from cudaep._watch.finite.dependence import Dependence, Evaluate, Masks, resized

_MOST_OPERANDS = 6


class _Element(NamedTuple):
    value: Value
    position: int


class Origin:
    """The search from one sink. An element is tainted if it is NaN, or an infinity that comes from a node's arithmetic.

    The arguments are those of a `Dependence`.
    """

    def __init__(
        self, flow: Dataflow, shown: Mapping[Value, Raw], trips: Mapping[Node, int], evaluate: Evaluate
    ) -> None:
        self._flow, self._trips, self._values = flow, trips, Dependence(flow, shown, trips, evaluate)

    def check(self, sink: Sink, is_flagged: bool) -> None:
        """Raise a sink's error, unless it holds only given infinities, and NaN where it had NaN before the trip."""
        if is_flagged and not sink.takes_infinity:
            tainted = self._tainted(sink.value, with_carried_nans=False)
            if tainted[sink.value].any():
                raise self._error(sink, tainted[sink.value], tainted)
        nans = np.isnan(self._values[sink.value])
        if sink.before and self._values.is_float(sink.before):
            nans = nans & ~resized(np.isnan(self._values[sink.before]), nans.shape)
        if nans.any():
            raise self._error(sink, nans, self._tainted(sink.value, with_carried_nans=True))

    def _tainted(self, last: Value, with_carried_nans: bool) -> Masks:
        """The tainted elements of a value, and of those that its flaws may come from."""
        values, found, pending = self._values, {last}, [last]
        while pending:
            new = set(values.flawed_parents(pending.pop())) - found
            found |= new
            pending += new
        tainted: dict[Value, HostArray] = {}
        for value in (x for x in self._flow.loops if x in found):
            parents = {x: tainted[x] for x in values.flawed_parents(value)}
            nans = self._tainted_of_kind(value, np.isnan, parents, may_be_made=True)
            infinities = self._tainted_of_kind(value, np.isinf, parents, values.may_make_infinity(value))
            is_excused = value in self._flow.changing and not with_carried_nans
            tainted[value] = np.asarray(infinities if is_excused else nans | infinities)
        return tainted

    def _tainted_of_kind(self, value: Value, is_kind: np.ufunc, parents: Masks, may_be_made: bool) -> HostArray:
        """The NaNs or the infinities that depend on a tainted element or, if they may be made, on no harmless one."""
        values = self._values
        if not (flawed := np.asarray(is_kind(values[value]))).any():
            return flawed
        tainted = {x: is_kind(values[x]) & mask for x, mask in parents.items()}
        harmless = {x: is_kind(values[x]) & ~mask for x, mask in parents.items()}
        is_made = ~values.dependent(value, harmless) if may_be_made else np.False_
        return flawed if is_made.all() else flawed & (is_made | values.dependent(value, tainted))

    def _step_back(self, element: _Element, tainted: Masks) -> _Element | None:
        """A tainted element that this one depends on. A NaN is a better cause than an infinity."""
        for is_kind in (np.isnan, np.isinf):
            for parent in self._values.flawed_parents(element.value):
                positions = np.flatnonzero(tainted[parent] & is_kind(self._values[parent]))
                if self._depends(element, parent, positions):
                    while len(positions) > 1:
                        first, second = np.array_split(positions, 2)
                        positions = first if self._depends(element, parent, first) else second
                    return _Element(parent, int(positions[0]))
        return None

    def _depends(self, element: _Element, parent: Value, positions: HostArray) -> bool:
        mask = np.zeros(self._values[parent].shape, bool)
        mask.flat[positions] = True
        return bool(self._values.dependent(element.value, {parent: mask}).flat[element.position])

    def _error(self, sink: Sink, guilty: HostArray, tainted: Masks) -> Error:
        chain = [_Element(sink.value, int(np.argmax(guilty)))]
        while (earlier := self._step_back(chain[-1], tainted)) is not None:
            chain.append(earlier)
        return self._described(sink, chain)

    def _described(self, sink: Sink, chain: Sequence[_Element]) -> Error:
        flow, source = self._flow, chain[-1].value
        computed = [
            x
            for x in chain
            if (node := flow.makers.get(x.value)) and not (bodies.is_loop(node) or bodies.is_branch(node))
        ]
        kind = "input" if source in flow.graph.inputs else "constant" if source in flow.constants else "value"
        given = f"the {kind} '{source.name}' holds {self._placed(chain[-1])}"
        loop, trip = (sink.loops[-1].path, self._trips[sink.loops[-1]]) if sink.loops else (None, None)
        at = f" in trip {trip} of '{loop}'" * bool(sink.loops)
        if not computed:
            return RunError(f"{given}. It reaches {sink.what}{at}", loop=loop, trip=trip)
        value = (made := computed[-1]).value
        node = flow.makers[value]
        why = f", because {given}" if value is not source else "".join(self._operands(node, made))
        problem = f"its output '{value.name}' holds {self._placed(made)}{why}. It reaches {sink.what}"
        if self._number(chain[0]) == "NaN" != self._number(made):
            problem += " as NaN"
        if len(sink.loops) > len(flow.loops[value]):
            problem += at
        trips = tuple((loop.path, self._trips[loop]) for loop in flow.loops[value])
        return Location(node.path, node.op_type, trips).error(problem)

    def _number(self, element: _Element) -> str:
        return _spelled(self._values[element.value].flat[element.position])

    def _placed(self, element: _Element) -> str:
        shape, number = self._values[element.value].shape, self._number(element)
        at = f" at {list(map(int, np.unravel_index(element.position, shape)))}" * bool(shape)
        return f"NaN{at}" if number == "NaN" else f"an infinity ({number}){at}"

    def _operands(self, node: Node, element: _Element) -> Iterator[str]:
        """The operands' elements at that place or, unless the node is elementwise, their ranges."""
        values, own = self._values, elementwise_operands(node)
        if sequence := next(filter(values.is_sequence, node.reads), None):
            yield f", from the sequence '{sequence.name}'"
            return
        operands = [x for x in own or node.reads if x in values and values[x].size]
        for k, operand in enumerate(operands[:_MOST_OPERANDS]):
            x = values[operand]
            if own or x.size == 1:
                text = _spelled(
                    np.broadcast_to(x, values[element.value].shape).flat[element.position] if own else x.flat[0]
                )
            else:
                least, most = (x.flat[k] for k in (x.astype(FLOAT64).argmin(), x.astype(FLOAT64).argmax()))
                text = f"{describe(x.dtype, x.shape)} between {_spelled(least)} and {_spelled(most)}"
            yield f"{' and' if k else ', from'} '{operand.name}' = {text}"


def _spelled(number: Any) -> str:
    """With all the digits that tell it from its neighbours, since rounding is the usual cause."""
    return "NaN" if number != number else str(number)
