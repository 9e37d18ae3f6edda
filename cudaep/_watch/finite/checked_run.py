"""A run under `check_finite`. It starts with plain checks, and starts again with an explained one if one fails."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._devices import asnumpy
from cudaep._errors import Error, RunError
from cudaep._execution import Executor, Raw, Run, Snapshot, Work
from cudaep._graph import Graph, Value
from cudaep._watch.finite.dataflow import Dataflow, Sink
from cudaep._watch.finite.instrumenting import INFINITY, Instrumented, Report
from cudaep._watch.finite.origin import Origin

_MOST_GRAPHS = 4


class CheckedGraph:
    """A graph, which may have watches, and its copies with checks."""

    def __init__(self, graph: Graph) -> None:
        self.flow = Dataflow(graph)
        self.plain = Instrumented(self.flow, ())
        self.explaining = functools.lru_cache(_MOST_GRAPHS)(functools.partial(Instrumented, self.flow))

    def work(self, executor: Executor, run: Run, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        """As the executor's `work`. It writes to no array of the caller's, so that it can start again."""
        first = executor.work(run, self.plain.graph, inputs, follows_model=True)
        return _CheckedRun(self, executor, run).outputs(first, inputs)


class _CheckedRun:
    def __init__(self, graph: CheckedGraph, executor: Executor, run: Run) -> None:
        self._graph, self._executor, self._run = graph, executor, run
        self._failed: dict[Sink, Error] = {}
        """The plain checks that have failed."""
        self._harmless: set[Sink] = set()
        self._shown: dict[Value, Any] = {}

    def outputs(self, work: Work[list[Raw]], inputs: Sequence[Raw]) -> Work[list[Raw]]:
        instrumented = self._graph.plain
        while True:
            try:
                outputs = yield from self._following(work, instrumented.reports)
                break
            except RunError as error:
                if (sink := instrumented.checks.get(error.node or "")) is None:
                    raise
                kind = INFINITY if INFINITY in str(error).rpartition(": ")[2] else "NaN"
                at = f" in trip {error.trip} of '{error.loop}'" * (error.loop is not None)
                self._failed[sink] = RunError(f"{kind} reaches {sink.what}{at}", loop=error.loop, trip=error.trip)
            instrumented, self._shown = self._graph.explaining(tuple(self._failed)), {}
            trips = [np.array(x.trip or 0, np.int64) for x in self._failed.values()]
            work = self._executor.again(self._run, instrumented.graph, [*inputs, *trips])
        # Showing values can change the order of a sum, and what hangs on its last digit.
        for sink in self._failed.keys() - self._harmless:
            raise self._failed[sink]
        return outputs

    def _following(self, work: Work[list[Raw]], reports: Mapping[str, Report]) -> Work[list[Raw]]:
        """Some work without its reports, which are looked into here."""
        try:
            while True:
                if (report := reports.get((snapshot := next(work)).watch.path)) is None:
                    yield snapshot
                else:
                    self._look_into(report, snapshot)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            work.close()

    def _look_into(self, report: Report, snapshot: Snapshot) -> None:
        self._shown.update(zip(report.values, snapshot.values, strict=True))
        if (sink := report.sink) is None:
            return
        flag, *numbers = (asnumpy(self._shown[x]).item() for x in report.values[-1 - len(sink.loops) :])
        if flag or sink.value not in self._shown or np.isnan(asnumpy(self._shown[sink.value])).any():
            trips, evaluate = (
                dict(zip(sink.loops, numbers, strict=True)),
                functools.partial(self._executor.evaluate, self._run),
            )
            with np.errstate(all="ignore"):
                error = Origin(self._graph.flow, self._shown, trips, evaluate).error(
                    sink, flag and not sink.takes_infinity
                )
            if error is not None:
                raise error
        self._harmless.add(sink)
