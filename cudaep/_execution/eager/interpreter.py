"""The eager tier: a graph run operator by operator. It defines the semantics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudaep import _ops
from cudaep._devices import OutOfMemoryError
from cudaep._dtypes import BOOL
from cudaep._errors import OperandError, RunError, UnsupportedError
from cudaep._execution import eager_loop
from cudaep._execution.eager.backend import EagerBackend
from cudaep._execution.eager.boundary import Boundary
from cudaep._execution.eager.fallback import Fallback
from cudaep._execution.profiler import Profiler
from cudaep._execution.tiers import Tiers
from cudaep._execution.values import Run, Sighting, Trips, Work, finish
from cudaep._graph import Graph, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._primitives import Datum
from cudaep._primitives.location import Location

Step = tuple[Node, Callable[[Node, Sequence[Datum]], Sequence[Datum]] | None, list[Value]]
"""A node, its operator unless it has a body, and the values that nothing reads after it."""


class Interpreter:
    def __init__(self, backend: EagerBackend, boundary: Boundary, tiers: Tiers, fallback: Fallback) -> None:
        self._fallback, self._expansions = fallback, _ops.Expansions()
        self._backend, self._boundary, self._tiers = backend, boundary, tiers
        self._steps = functools.cache(_plan)

    def graph(
        self, graph: Graph, inputs: Sequence[Datum], values: dict[Value, Datum], run: Run, around: Trips = ()
    ) -> Work[list[Datum]]:
        """`values` holds the constants, and what the enclosing graphs have computed."""
        backend = self._backend
        values.update(zip(graph.inputs, inputs, strict=True))
        steps = self._steps(graph) if run.profiler is None else self._timed(graph, run.profiler, around)
        for node, operator, spent in steps:
            backend.place = place = Location(node.path, node.op_type, around)
            operands = [None if value is None else values[value] for value in node.inputs]
            try:
                if operator is not None:
                    try:
                        results = operator(node, operands)
                    except UnsupportedError as lack:
                        results = self._fall_back(node, values, lack, run, around)
                elif isinstance(node, Watch):
                    results = ()
                    if (trips := around[-1][1] + 1) % node.every == 0:
                        backend.settle()
                        yield Sighting(node, trips, self._boundary.snapshot(operands))
                elif bodies.is_branch(node):
                    condition: Any = bodies.single(operands[0], BOOL, "the condition")
                    branch = node.attributes["then_branch" if backend.to_numpy(condition) else "else_branch"]
                    results = yield from self.graph(branch, (), values, run, around)
                elif bodies.is_loop(node):
                    results = yield from self._loop(node, operands, values, run, around)
                else:
                    results = yield from self._function(node, operands, values, run, around)
            except (OperandError, OutOfMemoryError, MemoryError) as error:
                # An earlier failure on the device may be the cause of this one.
                backend.settle()
                problem = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
                raise RunError(
                    (backend.place if backend.place.path == node.path else place).explain(problem)
                ) from error.__cause__
            except UnsupportedError as error:
                if operator is None:
                    raise
                raise UnsupportedError(place.explain(str(error))) from None
            for value, result in zip(node.outputs, results, strict=False):
                if value is not None:
                    values[value] = result
            for value in spent:
                del values[value]
        return [values[value] for value in graph.outputs]

    def _function(
        self, node: Node, operands: Sequence[Datum], values: dict[Value, Datum], run: Run, around: Trips
    ) -> Work[Sequence[Datum]]:
        if run.profiler is not None:  # The nodes of a function body are not the model's, so they are timed as one.
            work = self._function(node, operands, values, run._replace(profiler=None), around)
            return run.profiler.node("node", node, around, finish)(work)  # type: ignore[no-any-return]
        try:
            body = self._expansions.body(node, operands)
        except UnsupportedError as lack:
            try:
                return self._fallback.run(node, values, lack)
            except UnsupportedError as error:
                raise UnsupportedError(self._backend.place.explain(str(error))) from None
        values.update(self._boundary.late_constants(body))
        return _ops.spread(node, (yield from self.graph(body, operands, values, run, around)))

    def _fall_back(
        self, node: Node, values: dict[Value, Datum], lack: UnsupportedError, run: Run, around: Trips
    ) -> Sequence[Datum]:
        if run.profiler is None:
            return self._fallback.run(node, values, lack)
        return run.profiler.node("onnxruntime", node, around, self._fallback.run)(node, values, lack)

    def _timed(self, graph: Graph, profiler: Profiler, around: Trips) -> list[Step]:
        steps = self._steps(graph)
        return profiler.once(
            graph, lambda: [(node, call and profiler.node("node", node, around, call), x) for node, call, x in steps]
        )

    def _loop(
        self, node: Node, operands: Sequence[Datum], values: dict[Value, Datum], run: Run, around: Trips
    ) -> Work[Sequence[Datum]]:
        if self._tiers.disabled is None:
            # A program trusts its inputs' checks no more than its own, but the first failure is the one to report.
            self._backend.settle()
            raws = self._boundary.loop_inputs(node, values)
            if (outputs := (yield from self._tiers.run(node, raws, run, around))) is not None:
                given = iter(outputs)
                return [None if value is None else self._boundary.computed(next(given)) for value in node.outputs]

        def body(inputs: Sequence[Datum], trips: Trips) -> Work[list[Datum]]:
            return self.graph(node.attributes["body"], inputs, values, run, trips)

        loop = eager_loop.EagerLoop(self._backend, self._boundary, bodies.iteration(node, operands), around)
        return (yield from loop.run(body, run.budget, values))


def _plan(graph: Graph) -> list[Step]:
    last = {value: node for node in graph.nodes for value in (*node.outputs, *node.reads) if value is not None}
    spent: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
    for value in {value for node in graph.nodes for value in node.outputs if value is not None} - set(graph.outputs):
        spent[last[value]].append(value)
    return [(node, _ops.resolve(node), spent[node]) for node in graph.nodes]
