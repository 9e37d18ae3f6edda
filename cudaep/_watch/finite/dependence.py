"""The values that a run has shown, and which of their elements depend on which.

Hardly an operator needs a rule of its own. An element depends on those that turn it into NaN when they are NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import FLOATS, HostArray
from cudaep._errors import RunError
from cudaep._execution import Raw, RawSequence
from cudaep._graph import Node, Value
from cudaep._ops import bodies, custom
from cudaep._primitives import HostValue
from cudaep._primitives.randomness import is_random
from cudaep._watch.finite.dataflow import Dataflow, elementwise_operands, may_make_infinity

Evaluate: TypeAlias = Callable[[Node, Mapping[Value, Raw], Value], Any]
"""One output of a node for some operands. Those that are left out are the model's constants."""

Masks: TypeAlias = Mapping[Value, HostArray]
"""Some elements of each of some values."""

_SELECTIONS = frozenset({"Max", "Min", "Clip", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK", "Unique"})
_KINDS = np.isnan, lambda x: x == np.inf, lambda x: x == -np.inf


class Dependence:
    """`shown` has the latest of each value that a report has shown, and `trips` the trip of each loop around it."""

    def __init__(
        self, flow: Dataflow, shown: Mapping[Value, Raw], trips: Mapping[Node, int], evaluate: Evaluate
    ) -> None:
        self._flow, self._shown, self._trips, self._evaluate = flow, shown, trips, evaluate
        self._on_host: dict[Value, HostArray] = {}
        self._parents: dict[Value, list[Value]] = {}
        self._unprobed: dict[Value, HostArray | None] = {}

    def __contains__(self, value: Value) -> bool:
        """Whether a value is known, and is a tensor of a type that devices hold."""
        return not isinstance(self._raw(value), RawSequence | HostValue | None)

    def __getitem__(self, value: Value) -> HostArray:
        if value not in self._on_host:
            self._on_host[value] = asnumpy(self._raw(value))
        return self._on_host[value]

    def _raw(self, value: Value) -> Any:
        return self._shown.get(value, self._flow.constants.get(value))

    def is_float(self, value: Value) -> bool:
        return value in self and self._raw(value).dtype in FLOATS

    def is_sequence(self, value: Value) -> bool:
        return isinstance(self._raw(value), RawSequence)

    def flawed_parents(self, value: Value) -> list[Value]:
        """The values that one was computed from, as far as they hold a NaN or an infinity."""
        if value not in self._parents:
            parents = self._flow.parents(value)
            if arms := self._flow.arms(value):
                arm = arms[0 if self[parents[0]].item() else 1]
                # A branch shows its values only if they may be tainted, so these may be from an earlier trip.
                parents = [arm] if arm in self and np.array_equal(self[arm], self[value], equal_nan=True) else []
            self._parents[value] = [x for x in parents if self.is_float(x) and not np.isfinite(self[x]).all()]
        return self._parents[value]

    def may_make_infinity(self, value: Value) -> bool:
        """Whether a value's node does arithmetic, so that an infinity in it need not have been given."""
        if (node := self._flow.makers.get(value)) is None or not may_make_infinity(node):
            return False
        return not any(isinstance(self._raw(x), RawSequence | HostValue) for x in node.reads)

    def dependent(self, value: Value, masks: Masks) -> HostArray:
        """Which flawed elements of a value depend on some flawed elements of its parents."""
        node = self._flow.makers.get(value)
        if value not in self._flow.handovers and (node is None or node.domain or node.op_type not in _SELECTIONS):
            return self._reached(value, masks)
        # A maximum is only one of the numbers that it reads, and a loop may have overwritten what it started with.
        parts = [
            is_kind(self[value]) & self._reached(value, {x: mask & is_kind(self[x]) for x, mask in masks.items()})
            for is_kind in _KINDS
        ]
        return np.asarray(np.any(parts, axis=0))

    def _reached(self, value: Value, masks: Masks) -> HostArray:
        shape = self[value].shape
        if not (masks := {parent: mask for parent, mask in masks.items() if mask.any()}):
            return np.zeros(shape, bool)
        if value in self._flow.handovers or self._flow.arms(value):
            return resized(self._handed_over(value, *masks.values()), shape)
        node = self._flow.makers[value]
        if node.op_type == "TopK":  # A NaN would be sorted to another place.
            return np.broadcast_to(
                next(iter(masks.values())).any(node.attributes.get("axis", -1), keepdims=True), shape
            )
        if node.op_type != "Where" and elementwise_operands(node):
            return np.asarray(np.any([np.broadcast_to(mask, shape) for mask in masks.values()], axis=0))
        if value not in self._unprobed:
            self._unprobed[value] = self._nans(node, value, {})
        if (without := self._unprobed[value]) is None or (nans := self._nans(node, value, masks)) is None:
            return np.ones(shape, bool)
        return np.asarray(nans & ~without)

    def _handed_over(self, value: Value, mask: HostArray) -> HostArray:
        handover = self._flow.handovers.get(value)
        if handover is None or (k := handover.scanned) is None:
            return mask
        (axis, is_reversed), trip = bodies.input_order(handover.loop, k), self._trips[handover.loop]
        return np.asarray(np.take(mask, ~trip if is_reversed else trip, axis))

    def _nans(self, node: Node, value: Value, masks: Masks) -> HostArray | None:
        """Where a value is NaN if only these elements of its node's operands are. None if that cannot be tried."""
        if node.subgraphs or is_random(node) or (node.domain, node.op_type) in custom.registered:
            return None
        operands = {x: self._shown[x] for x in node.reads if x in self._shown}
        for parent in self.flawed_parents(value):
            x = self[parent]
            operands[parent] = probe = np.where(np.isfinite(x), x, np.ones((), x.dtype))
            probe[masks.get(parent, False)] = np.nan
        try:
            result = asnumpy(self._evaluate(node, operands, value))
        except RunError:
            return None
        return np.isnan(result) if result.shape == self[value].shape else None


def resized(mask: HostArray, shape: tuple[int, ...]) -> HostArray:
    """The elements at the same indices in another shape."""
    result = np.zeros(shape, bool)
    if mask.ndim == len(shape):
        common = tuple(map(slice, map(min, mask.shape, shape)))
        result[common] = mask[common]
    return result
