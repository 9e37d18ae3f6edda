"""The interpreter, which runs a graph's nodes one after another."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep import _ops
from cudaep._devices import Device, OutOfMemoryError
from cudaep._dtypes import BOOL
from cudaep._errors import OperandError, UnsupportedError
from cudaep._execution.eager.backend import EagerBackend
from cudaep._execution.eager.boundary import Boundary, Constants
from cudaep._execution.eager.fallback import Fallback
from cudaep._execution.profiler import Profiler
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, Snapshot, Trips, Work, finish
from cudaep._execution.weights import Weights
from cudaep._graph import Graph, Model, Node, Value, Watch
from cudaep._ops import bodies
from cudaep._primitives import Datum
from cudaep._primitives.backend import using
from cudaep._primitives.guards import Location

Step = tuple[Node, Callable[[Node, Sequence[Datum]], Sequence[Datum]] | None, list[Value]]
"""A node, its operator unless it has a body, and the values that nothing reads after it."""

LoopDriver = Callable[["Interpreter", Node, dict[Value, Datum], Trips], Work[Sequence[Datum]]]
GraphDriver = Callable[["Interpreter", Graph, dict[Value, Datum], Trips], Work[None]]
Observer = Callable[[Sequence[Value | None], Sequence[Datum]], None]


class EagerModel:
    """What the eager runs of one model share. Making it refuses a model with operators that nothing can run."""

    def __init__(self, model: Model, device: Device, weights: Weights, may_fall_back: bool) -> None:
        self.device, self.weights = device, weights
        self.constants = Constants(model.graph, device)
        self.fallback, self.expansions = Fallback(model, device, may_fall_back), _ops.Expansions()
        self._steps: weakref.WeakKeyDictionary[Graph, list[Step]] = weakref.WeakKeyDictionary()

    def steps(self, graph: Graph) -> list[Step]:
        if (steps := self._steps.get(graph)) is None:
            last = {x: node for node in graph.nodes for x in (*node.outputs, *node.reads) if x is not None}
            spent: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
            for value in {x for node in graph.nodes for x in node.outputs if x is not None} - set(graph.outputs):
                spent[last[value]].append(value)
            steps = self._steps[graph] = [(node, _ops.resolve(node), spent[node]) for node in graph.nodes]
        return steps


class Interpreter:
    """The eager tier for the `current` run.

    It leaves each Loop and Scan to `drive_loop`, and each graph to `drive_graph`, which may compile parts of it.
    """

    def __init__(self, model: EagerModel, current: Run, drive_loop: LoopDriver, drive_graph: GraphDriver) -> None:
        self._model, self.current, self._drive_loop, self._drive_graph = model, current, drive_loop, drive_graph
        self.backend = EagerBackend(model.device, current.draws, current.poll, model.weights)
        self.boundary = Boundary(self.backend, model.constants)

    def run(self, graph: Graph, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        """The outputs of a model's graph. Primitives go to this run's backend only while it is not suspended."""
        work = self._outputs(graph, inputs)
        while True:
            # In a model, overflow and NaN are values like any other.
            with using(self.backend), np.errstate(all="ignore"):
                try:
                    snapshot = next(work)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
            yield snapshot

    def _outputs(self, graph: Graph, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        results = yield from self.graph(graph, list(map(self.boundary.fed, inputs)), dict(self._model.constants.values))
        outputs = self.boundary.outputs(results)
        self.backend.settle()
        return outputs

    def graph(
        self, graph: Graph, inputs: Sequence[Datum], values: dict[Value, Datum], around: Trips = ()
    ) -> Work[list[Datum]]:
        """A graph's outputs. `values` holds the constants, and what the enclosing graphs have computed."""
        values.update(zip(graph.inputs, inputs, strict=True))
        yield from self._drive_graph(self, graph, values, around)
        return [values[value] for value in graph.outputs]

    def nodes(
        self, graph: Graph, values: dict[Value, Datum], around: Trips, observe: Observer | None = None
    ) -> Work[None]:
        """Run a graph's nodes on `values`, and leave its outputs there."""
        backend, profiler = self.backend, self.current.profiler
        steps = self._model.steps(graph) if profiler is None else self._timed(graph, profiler, around)
        for node, operator, spent in steps:
            self.current.poll()
            backend.place = place = Location(node.path, node.op_type, around)
            operands = [None if value is None else values[value] for value in node.inputs]
            try:
                if operator is not None:
                    try:
                        results = operator(node, operands)
                    except UnsupportedError as lack:
                        results = self._fall_back(node, values, lack, around)
                elif isinstance(node, Watch):
                    results, trips = (), around[-1][1] + 1 if node.every else 0
                    if not node.every or trips % node.every == 0:
                        backend.settle()
                        yield Snapshot(node, trips, self.boundary.watched(node, operands))
                elif bodies.is_branch(node):
                    condition: Any = bodies.single(operands[0], BOOL, "the condition")
                    branch = node.attributes["then_branch" if backend.to_numpy(condition) else "else_branch"]
                    results = yield from self.graph(branch, (), values, around)
                elif bodies.is_loop(node):
                    results = yield from self._drive_loop(self, node, values, around)
                elif profiler is not None:
                    results = self._timed_function(profiler, node, operands, values, around)
                else:
                    results = yield from self._function(node, operands, values, around)
            except (OperandError, OutOfMemoryError, MemoryError) as error:
                # An earlier failure on the device may be the cause of this one.
                backend.settle()
                problem = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
                raise (backend.place if backend.place.path == node.path else place).error(problem) from error.__cause__
            except UnsupportedError as error:
                if operator is None:
                    raise
                raise place.error(str(error), UnsupportedError) from None
            for value, result in zip(node.outputs, results, strict=False):
                if value is not None:
                    values[value] = result
            if observe is not None:
                observe(node.outputs, results)
            for value in spent:
                del values[value]

    def _function(
        self, node: Node, operands: Sequence[Datum], values: dict[Value, Datum], around: Trips
    ) -> Work[Sequence[Datum]]:
        """The results of an operator that ONNX defines by a function body."""
        try:
            body = self._model.expansions.body(node, operands)
        except UnsupportedError as lack:
            try:
                return self._model.fallback.run(self.backend, node, values, lack)
            except UnsupportedError as error:
                raise self.backend.place.error(str(error), UnsupportedError) from None
        values.update(self._model.constants.of_function(body))
        values.update(zip(body.inputs, operands, strict=True))
        yield from self.nodes(body, values, around)
        return _ops.spread(node, [values[value] for value in body.outputs])

    def _timed_function(
        self, profiler: Profiler, node: Node, operands: Sequence[Datum], values: dict[Value, Datum], around: Trips
    ) -> Sequence[Datum]:
        """The same under a profiler. The body's nodes are not the model's, so they are timed as one."""
        self.current.profiler = None
        try:
            timed: Callable[..., Sequence[Datum]] = profiler.node("node", node, around, finish)
            return timed(self._function(node, operands, values, around))
        finally:
            self.current.profiler = profiler

    def _fall_back(
        self, node: Node, values: dict[Value, Datum], lack: UnsupportedError, around: Trips
    ) -> Sequence[Datum]:
        run, profiler = self._model.fallback.run, self.current.profiler
        return (run if profiler is None else profiler.node("onnxruntime", node, around, run))(
            self.backend, node, values, lack
        )

    def _timed(self, graph: Graph, profiler: Profiler, around: Trips) -> list[Step]:
        steps = self._model.steps(graph)
        return profiler.once(
            graph, lambda: [(node, call and profiler.node("node", node, around, call), x) for node, call, x in steps]
        )
