"""One model on one device: a run goes to a compiled program if there can be one, and to the eager tier if not."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cudaep._compiler import Program
from cudaep._devices import Device
from cudaep._execution.binding import bind_outputs, deliver
from cudaep._execution.budget import Budget
from cudaep._execution.eager.backend import EagerBackend
from cudaep._execution.eager.boundary import Boundary
from cudaep._execution.eager.fallback import Fallback
from cudaep._execution.eager.interpreter import Interpreter
from cudaep._execution.profiler import Profiler
from cudaep._execution.records import Records
from cudaep._execution.tiers import Tiers
from cudaep._execution.values import Raw, Run, Work, finish
from cudaep._graph import Graph, Model
from cudaep._ops import instruments
from cudaep._primitives.backend import using
from cudaep._primitives.randomness import Draws

_RECURRENT = frozenset({"RNN", "GRU", "LSTM"})


class Orchestrator:
    def __init__(
        self, model: Model, device: Device, tier: str, launch: str, fallback: bool = True, draws: Draws | None = None
    ) -> None:
        self.graph, self.device, self.tier = model.graph, device, tier
        self.records: Records | None = None
        """Those of the latest run of the graph itself, with no watches or checks added."""
        self._backend = EagerBackend(device)
        self._boundary = Boundary(self._backend, model.graph)
        self.defaults = self._boundary.defaults
        self.tiers = Tiers(device, tier, launch)
        self._draws = draws or Draws()
        on_onnxruntime = Fallback(model, self._backend, fallback)
        self._interpreter = Interpreter(self._backend, self._boundary, self.tiers, on_onnxruntime)
        self._idle: defaultdict[tuple[int, tuple[str, ...]], list[Graph]] = defaultdict(list)
        """Watched copies of the graph. A program holds one run's state, so runs side by side each need a copy."""
        self.may_dash = False
        # Without control flow, the array library's own kernels are nearly as fast, and need no compiler.
        is_stepwise = any(node.subgraphs or node.op_type in _RECURRENT for node in model.graph.walk())
        self.compiles_graph = tier == "compiled" or (tier == "auto" and is_stepwise)

    @functools.cached_property
    def _checked_graph(self) -> Graph:
        return instruments.with_finite_checks(self.graph)

    def run(self, inputs: Sequence[Raw], budget: Budget, out: Any = None, check_finite: bool = False) -> list[Raw]:
        """The device is active, and counts into the budget's counters."""
        device, graph = self._backend.device, self._checked_graph if check_finite else self.graph
        bound = None if out is None else bind_outputs(out, graph.outputs, device)
        self.may_dash = self.tiers.latest_was_short = False
        results = finish(self._work(graph, inputs, budget, bound))
        is_whole = isinstance(self.tiers.decisions.get(self.graph), Program) and graph is self.graph
        self.may_dash = is_whole and self.tiers.latest_was_short
        if bound:
            deliver(results, bound, graph.outputs, device)
        return results

    def dash(self, inputs: Sequence[Raw]) -> list[Raw] | None:
        """If `may_dash`: the outputs, should one short launch give them. If not, it has changed nothing."""
        return self.tiers.dash(self.graph, inputs, self._draws)

    def profile(self, inputs: Sequence[Raw], budget: Budget, profiler: Profiler) -> list[Raw]:
        """As `run`."""
        return finish(self._work(self.graph, inputs, budget, None, profiler))

    def watch(self, inputs: Sequence[Raw], budget: Budget, every: int, names: tuple[str, ...]) -> Work[list[Raw]]:
        """The device is active, and counts into the budget's counters, whenever the work is taken up."""
        idle = self._idle[every, names]
        if not idle:  # Now, so that a wrong name is heard of at once.
            idle.append(instruments.with_watches(self.graph, every, names))

        def work() -> Work[list[Raw]]:
            graph = idle.pop() if idle else instruments.with_watches(self.graph, every, names)
            try:
                return (yield from self._work(graph, inputs, budget, None))
            finally:
                idle.append(graph)

        return work()

    def _work(
        self, graph: Graph, inputs: Sequence[Raw], budget: Budget, bound: Any, profiler: Profiler | None = None
    ) -> Work[list[Raw]]:
        self._draws = self._draws.next_run()
        run = Run(budget, self._draws, profiler)
        if graph is self.graph:
            self.records = budget.records
        if self.compiles_graph and (outputs := (yield from self.tiers.run(graph, inputs, run, (), bound))) is not None:
            return outputs
        work = self._eagerly(graph, inputs, run)
        while True:
            # Another run may have used the backend while this one was suspended.
            self._backend.draws, self._backend.poll = run.draws, run.budget.poll
            self._backend.forget_checks()
            with using(self._backend):
                try:
                    sighting = next(work)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
            yield sighting

    def _eagerly(self, graph: Graph, inputs: Sequence[Raw], run: Run) -> Work[list[Raw]]:
        fed = list(map(self._boundary.fed, inputs))
        results = yield from self._interpreter.graph(graph, fed, dict(self._boundary.constants), run)
        outputs = self._boundary.outputs(results)
        self._backend.settle()
        return outputs
