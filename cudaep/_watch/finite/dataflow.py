"""Where a NaN or an infinity matters in a graph, and the ways by which it can get there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cudaep import _ops
from cudaep._dtypes import FLOATS
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._ops import activations, bodies, elementwise

_COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_CASTS = frozenset({"Cast", "CastLike"})
_CHOICES = frozenset({"ArgMax", "ArgMin", "TopK", "Hardmax", "Multinomial", "QuantizeLinear", "DynamicQuantizeLinear"})
_INTO_SEQUENCES = frozenset({"SequenceInsert", "SequenceConstruct", "SplitToSequence", "ZipMap"})
_SCATTERS = frozenset({"ScatterND", "ScatterElements"})
_RESHAPES = frozenset({"Identity", "Reshape"})
_ALONG_AN_AXIS = frozenset({"Softmax", "LogSoftmax", "Hardmax", "GeGLU", "SwiGLU"})
_FIRST_NUMPY_OPSET = 7


@dataclass(frozen=True, eq=False)
class Sink:
    """A value that must be finite: a loop's state, an output, or an operand that the result would not show.

    `what` it is, and `loops` are those around it. A carried value may keep a NaN that it had `before` the trip, since a
    buffer may start so. If a trip only scatters into it, `updates` are all that is new in it. A Cast's operand is a
    sink only if its `result` is no float.
    """

    value: Value
    what: str
    loops: tuple[Node, ...]
    takes_infinity: bool = False
    before: Value | None = None
    updates: tuple[Value, ...] = ()
    result: Value | None = None


class Handover(NamedTuple):
    """The value that a body's input or a loop's output starts as. For a row of a Scan, `scanned` says which input."""

    source: Value
    loop: Node
    scanned: int | None = None


class Dataflow:
    """A graph's definitions at every depth, and its `sinks` by the node or the graph that they are checked after."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers: dict[Value, Node] = {}
        self.handovers: dict[Value, Handover] = {}
        self.loops: dict[Value, tuple[Node, ...]] = {}
        """The loops around each value. The values are in the order of their computation."""
        self.changing: set[Value] = set()
        """The inputs of bodies that take a carried value which may change."""
        self.sinks: dict[Node | Graph, list[Sink]] = {}
        self.constants = {value: x for value, x in graph.all_constants().items() if value not in graph.inputs}
        self._visit(graph, ())
        self.sinks[graph] = [Sink(x, f"the output '{x.name}'", ()) for x in dict.fromkeys(graph.outputs)]
        self.numbers = {sink: k for k, sink in enumerate(x for sinks in self.sinks.values() for x in sinks)}

    def _visit(self, graph: Graph, loops: tuple[Node, ...]) -> None:
        self.loops.update(dict.fromkeys((*graph.constants, *graph.inputs), loops))
        used, read = _used_without_where(graph), {*graph.outputs, *(x for node in graph.nodes for x in node.reads)}
        for node in graph.nodes:
            for inner in node.subgraphs:
                self._visit(inner, (*loops, node) if bodies.is_loop(node) else loops)
            if bodies.is_loop(node):
                self._add_loop(node, (*loops, node))
            elif not bodies.is_branch(node):
                for inner in node.subgraphs:
                    self.sinks[inner] = [Sink(x, f"the result '{x.name}'", loops) for x in inner.outputs]
            if node.domain in ("", "ai.onnx.ml") and not self._hides_nothing(node, read):
                self.sinks[node] = _operand_sinks(node, loops, not used.isdisjoint(node.outputs))
            for value in filter(None, node.outputs):
                self.makers[value], self.loops[value] = node, loops

    def _hides_nothing(self, node: Node, read: set[Value]) -> bool:
        """Whether a node is a sort, whose values keep a NaN, or a test for finite numbers such as `abs(x) < inf`."""
        if node.op_type == "TopK":
            return read.isdisjoint(node.outputs[1:])
        bounds = (self.constants[x] for x in node.inputs if x in self.constants)
        return node.op_type in _COMPARISONS and any(x.dtype in FLOATS and np.isinf(x).all() for x in bounds)

    def _add_loop(self, node: Node, loops: tuple[Node, ...]) -> None:
        model = bodies.outline(node)
        first, count, same = 0 if model.is_scan else 2, len(model.state), model.passed_through
        for k, (source, inner) in enumerate(zip(node.inputs[first:], model.body.inputs[first:], strict=False)):
            if source is not None:
                ends = node.outputs[k : k + 1] if k < count else ()
                handover = Handover(source, node, None if k < count else k - count)
                self.handovers.update(dict.fromkeys(filter(None, (inner, *ends)), handover))
        sinks = self.sinks[model.body] = []
        for k, (old, new) in enumerate(zip(model.carried_inputs, model.carried_outputs, strict=True)):
            if k not in same:
                self.changing.add(old)
                what = f"the carried value '{old.name}'"
                sinks.append(Sink(new, what, loops, before=old, updates=self._updates(old, new, model.body)))
        sinks += (Sink(x, f"the scan output '{x.name}'", loops) for x in model.scan_outputs)

    def _updates(self, old: Value, new: Value | None, body: Graph) -> tuple[Value, ...]:
        """What a body scatters into a value to make the new one, if it does nothing else to it."""
        updates: list[Value] = []
        while new is not old:
            node = self.makers.get(new) if new and new not in body.captures else None
            if node is None or node.domain or node.op_type not in _SCATTERS | _RESHAPES:
                return ()
            if node.attributes.get("reduction", "none") != "none":
                return ()
            updates += filter(None, node.inputs[2:])
            new = node.inputs[0]
        return tuple(updates)

    def arms(self, value: Value) -> list[Value]:
        """What the two branches give for an output of an If, and nothing for any other value."""
        node = self.makers.get(value)
        if node is None or not bodies.is_branch(node):
            return []
        return [node.attributes[arm].outputs[node.outputs.index(value)] for arm in ("then_branch", "else_branch")]

    def parents(self, value: Value) -> list[Value]:
        """The values outside any further body or branch that a value is computed from, within one trip."""
        if value in self.handovers:
            return [self.handovers[value].source]
        node = self.makers.get(value)
        # What a loop has computed was checked inside it.
        return [] if node is None or bodies.is_loop(node) else node.reads

    def upstream(self, values: Iterable[Value], into_branches: bool) -> set[Value]:
        """Some values, with all that they are computed from."""
        found = set(pending := list(values))
        while pending:
            value = pending.pop()
            new = {*self.parents(value), *(self.arms(value) if into_branches else ())} - found
            found |= new
            pending += new
        return found


def elementwise_operands(node: Node) -> list[Value] | None:
    """The operands of a node that computes each element from theirs at the same place, and None for any other node."""
    if type(node) is not Node or node.domain or node.opset < _FIRST_NUMPY_OPSET or node.op_type in _ALONG_AN_AXIS:
        return None
    if node.op_type in _CASTS:
        return list(filter(None, node.inputs[:1]))
    operator = _ops.find(node)
    is_elementwise = operator is not None and operator.module in (elementwise.__name__, activations.__name__)
    return list(filter(None, node.inputs)) if is_elementwise else None


def may_make_infinity(node: Node) -> bool:
    """Whether an infinity in a node's result may come from its arithmetic. One in an attribute is given."""
    numbers = (np.asarray(x) for x in node.attributes.values() if isinstance(x, float | np.ndarray))
    return not node.subgraphs and not any(x.dtype in FLOATS and np.isinf(x).any() for x in numbers)


def _operand_sinks(node: Node, loops: tuple[Node, ...], is_used: bool) -> list[Sink]:
    operands, what = list(dict.fromkeys(filter(None, node.inputs))), f"the {node.op_type} '{node.path}'"
    if node.op_type in _INTO_SEQUENCES:  # Checking a whole sequence would cost more on every trip.
        return [Sink(x, what, loops) for x in operands[node.op_type == "SequenceInsert" :]]
    if node.op_type in _CHOICES or (node.op_type in _COMPARISONS and is_used):
        return [Sink(x, what, loops, takes_infinity=True) for x in operands]
    if node.op_type in _CASTS and is_used:
        return [Sink(x, what, loops, result=node.outputs[0]) for x in operands[:1]]
    return []


def _used_without_where(graph: Graph) -> set[Value]:
    """The values that have some way to the graph's outputs which passes through no Where."""
    used = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not isinstance(node, Watch) and node.op_type != "Where" and not used.isdisjoint(node.outputs):
            used.update(node.reads)
    return used
