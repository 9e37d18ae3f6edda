"""Tracing a model's graph, node by node."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from cudaep import _ops
from cudaep import _primitives as p
from cudaep._compiler.trace import branches, forms, hoisting, loops, peeling
from cudaep._compiler.trace.ir import Loop, Op, Traced, traced
from cudaep._compiler.trace.tracer import Tracer
from cudaep._devices import cancellation
from cudaep._dtypes import BOOL
from cudaep._errors import UncompilableError, UnsupportedError
from cudaep._graph import MAP, Graph, Map, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._primitives import Datum, Dim, Sym, Tensor, dims


class Declined(UncompilableError):
    """An `UncompilableError` that names its node."""


def _serving_scatters(graph: Graph) -> Iterator[str]:
    """The paths of the nodes whose results end as the indices and the updates of scatters, and nowhere else."""
    escaping = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op_type in ("ScatterND", "ScatterElements"):
            escaping.update(filter(None, node.inputs[:1]))
        elif node.subgraphs or isinstance(node, Watch) or not escaping.isdisjoint(node.outputs):
            escaping.update(node.reads)
        else:
            yield node.path


class GraphTracer:
    """The walk over a graph's nodes, which calls each operator on traced values and records the control flow."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._expansions = _ops.Expansions()
        self.values: dict[Value, Traced] = {}
        self._is_mapped = False
        """Whether this is an instance of a `Map`. Those can run side by side only if nothing in them grows."""

    def graph(self, graph: Graph, inputs: Sequence[Traced]) -> list[Traced] | None:
        """Trace a whole program, and give its outputs.

        None means that it always faults. The fault is recorded, to be raised if it is reached.
        """
        results = self._graph(graph, inputs)
        hoisting.apply_predicates(self._tracer.builder, forms.all_leaves(results or ()))
        return results

    def _graph(self, graph: Graph, inputs: Sequence[Traced] = ()) -> list[Traced] | None:
        outer = self._tracer.builder.node
        self.values.update((value, self._tracer.constant(array)) for value, array in graph.constants.items())
        self.values.update(zip(graph.inputs, inputs, strict=True))
        self._tracer.serving_scatters.update(_serving_scatters(graph))
        try:
            with dims.abbreviating(self._tracer.builder.abbreviate):
                for node in graph.nodes:
                    if (results := self._node(node)) is None:
                        return None
                    self.values.update((v, r) for v, r in zip(node.outputs, results, strict=False) if v is not None)
        finally:
            self._tracer.builder.node = outer
        return [self.values[value] for value in graph.outputs]

    def _node(self, node: Node) -> Sequence[Traced] | None:
        cancellation.poll()
        try:
            return branches.trace_cases(self._tracer.builder, lambda: self._case(node))
        except Declined:
            raise
        except (UncompilableError, UnsupportedError) as error:
            raise Declined(f"node '{node.path}' ({node.op_type}): {error}") from None

    def _case(self, node: Node) -> Sequence[Traced] | None:
        """Trace a node for one member of each union that it looks into."""
        builder = self._tracer.builder
        builder.node = node.path, node.op_type
        given = [None if value is None else forms.narrowed(builder, self.values[value]) for value in node.inputs]
        if isinstance(node, Watch):
            return self._watch(node, given)
        if _hands_on(node):
            return given
        if bodies.is_loop(node):
            return self._loop(self.iteration(node, given))
        inputs = self._members(given)
        if bodies.is_branch(node):
            return self._branch(node, inputs[0])
        if isinstance(node, Map):
            return self._map(node, inputs)
        if (operator := _ops.resolve(node)) is not None:
            return self._within_limit(operator(node, inputs), inputs)
        return self._function(node, inputs)

    def _members(self, values: Sequence[Traced]) -> list[Datum]:
        return [forms.member(self._tracer.builder, value) for value in values]

    def iteration(self, node: Node, inputs: Sequence[Traced]) -> bodies.Iteration:
        """A loop with its operands checked. A Loop carries a union as it is."""
        looked_into = 2 if node.op_type == "Loop" else len(inputs)
        carried = cast(list[Datum], inputs[looked_into:])
        return bodies.iteration(node, [*self._members(inputs[:looked_into]), *carried])

    def _within_limit(self, results: Sequence[Datum], inputs: Sequence[Datum]) -> Sequence[Datum]:
        given = {dim for x in inputs if isinstance(x, Op) for dim in x.shape}
        operands = {x for x in inputs if isinstance(x, Op)}
        checked = list(results)
        for k, x in ((k, x) for k, x in enumerate(results) if isinstance(x, Op) and x not in operands):
            new = [dim for dim in x.dims if dim in x.shape and dim not in given]
            for dim in new:
                if dim.wraps:
                    self._tracer.require_exact(dim)
            if new or dims.is_static(x.shape):
                self._tracer.require_room(x.dtype, x.shape)
                checked[k] = self._tracer.bounded(x, new)
        return checked

    def _function(self, node: Node, inputs: list[Datum]) -> list[Traced] | None:
        builder = self._tracer.builder
        outer, builder.expanding = builder.expanding, builder.expanding or node.path
        try:
            results: Any = self._graph(self._expansions.body(node, inputs), inputs)
        finally:
            builder.expanding = outer
        return None if results is None else [*_ops.spread(node, results)]

    def _watch(self, watch: Watch, values: list[Traced]) -> list[Traced]:
        if not watch.every:
            self._report(watch, dict(zip(watch.names, values, strict=True)), 0, True)
            return []
        loop = next((x.loop for x in self._tracer.builder.region.outwards() if x.loop and x.loop.path), None)
        if loop is None:  # A body is traced on its own for the shapes of its rows.
            return []
        trips, named = loop.trip.as_dim() + 1, dict(zip(watch.names, values, strict=True))
        # Exporters carry weights and whole inputs. What is steady in one copy of a peeled body need not be in both.
        may_be_steady = watch.ends_trip and not loop.is_peeled
        steady = {
            name: value
            for name, value in named.items()
            if may_be_steady and all(leaf.region.depth < loop.body.depth for leaf in forms.leaves(value))
        }
        if steady:
            once = replace(watch, ends_trip=False, among=watch.names)
            self._report(once, steady, trips, dims.equal(trips, watch.every))
        changing = {name: value for name, value in named.items() if name not in steady}
        self._report(watch, changing, trips, dims.equal(trips % watch.every, 0))
        return []

    def _report(self, watch: Watch, values: dict[str, Traced], trips: Dim, is_due: Dim) -> None:
        builder = self._tracer.builder

        def report() -> list[Traced]:
            tensors = [leaf for value in values.values() for leaf in forms.leaves(value)]
            detail = replace(watch, names=tuple(values)), list(values.values()), trips
            builder.append(Op("report", tensors, detail, BOOL, (), [trips]))
            return []

        if isinstance(is_due, Sym):
            branches.trace_branch(builder, builder.scalar(is_due, BOOL), (report, list))
        elif is_due:
            report()

    def _branch(self, node: Node, operand: Datum) -> list[Traced] | None:
        condition = traced(bodies.single(operand, BOOL, "the condition"))
        then, otherwise = node.attributes["then_branch"], node.attributes["else_branch"]
        if condition.value is not None:
            return self._graph(then if condition.value else otherwise)
        arms = (lambda: self._graph(then)), (lambda: self._graph(otherwise))
        return branches.trace_branch(self._tracer.builder, condition, arms)

    def _map(self, node: Map, inputs: list[Datum]) -> list[Traced] | None:
        def instance(number: Dim, _: list[Traced]) -> loops.Trip:
            own = [p.pick(traced(x), 0, number) if k in node.over else x for k, x in enumerate(inputs)]
            if (results := self._graph(node.attributes["body"], own)) is None:
                return loops.Trip(None, [], None)
            if not all(isinstance(x, Tensor) for x in results):
                raise UncompilableError("an output is no tensor")
            pairs = ((x, self._tracer.from_dims(x.shape)) for x in map(traced, results))
            return loops.Trip(None, [], [x for pair in pairs for x in pair])

        self._is_mapped = True
        loop = Loop(MAP, traced(inputs[node.over[0]]).shape[0], traced(p.constant(True)))
        results = list(map(traced, loops.trace_loop(self._tracer.builder, loop, [], instance, is_exact=True)))
        pairs = zip(results[::2], results[1::2], strict=True)
        return [y for x, shapes in pairs for y in (x, None if x.rank == shapes.shape[1] + 1 else shapes)] or None

    def trip(self, model: bodies.Iteration, number: Dim, state: list[Traced]) -> loops.Trip:
        """Trace one trip of a loop's body."""
        builder, carried = self._tracer.builder, cast(list[Datum], state)
        results: Any = branches.trace_cases(
            builder, lambda: self._graph(model.body, model.body_inputs(number, carried))
        )
        # A Loop's next state may be anything. The other results are checked, and so are looked into.
        free = slice(0, 0) if model.is_scan else slice(1, 1 + len(state))

        def checked() -> list[Traced]:
            before, after = self._members(results[: free.start]), self._members(results[free.stop :])
            condition, following, rows = model.split([*before, *results[free], *after])
            return [condition, *(following if model.is_scan else ()), *rows]

        found: Any = None if results is None else branches.trace_cases(builder, checked)
        if found is None:
            return loops.Trip(None, state, None)
        following = found[1 : 1 + len(state)] if model.is_scan else results[free]
        return loops.Trip(found[0], following, found[len(found) - len(model.scan_outputs) :])

    def _loop(self, model: bodies.Iteration) -> list[Traced]:
        builder, limit = self._tracer.builder, model.scanned[0].shape[0] if model.is_scan else None
        if model.trip_count is not None:
            (limit,) = p.to_dims(model.trip_count)
        loop = Loop(model.node.path, limit, traced(p.constant(True) if model.condition is None else model.condition))
        is_exact = model.is_scan or (self._is_mapped and isinstance(limit, Sym))

        def trace(state: Sequence[Traced], body: loops.Body, invariant: Collection[int]) -> list[Traced]:
            return loops.trace_loop(builder, loop, state, body, is_exact, model, invariant)

        body = functools.partial(self.trip, model)
        try:
            results = trace(model.state, body, model.passed_through)
        except UncompilableError as error:
            if not loop.has_unions:
                raise
            try:
                results = peeling.trace_peeled(builder, loop, model.state, body, trace)
            except UncompilableError:
                raise error from None  # It speaks of the model's own values.
        carried = len(model.state)
        return results[:carried] + [self._arranged(model, k, rows) for k, rows in enumerate(results[carried:])]

    def _arranged(self, model: bodies.Iteration, index: int, rows: Traced) -> Traced:
        builder, (axis, reverse) = self._tracer.builder, model.output_order(index)

        def arrange() -> Tensor:
            x = traced(forms.member(builder, rows))
            return p.move_axis(p.flip(x, 0) if reverse else x, 0, axis)

        return branches.trace_value(builder, arrange) if axis or reverse else rows


def _hands_on(node: Node) -> bool:
    """Whether a node's output is its input, whatever that is."""
    is_plain = type(node) is Node and not node.domain and len(node.inputs) == len(node.outputs) == 1
    return is_plain and node.op_type in ("Identity", "Optional")
