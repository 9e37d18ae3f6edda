"""A run under `check_finite`. It has plain checks, and if one fails it starts again, to find out whether that matters.

1. A replay explains the trip that has failed. A NaN that matters is nearly always found there.
2. If there is no such trip, or it holds only what may pass, such as a mask, the whole run is explained.
3. If that passes too, a run with excused checks gives the outputs, so that their bits are an ordinary run's.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import FLOATS, NARROW
from cudaep._errors import Error, RunError, printable
from cudaep._execution import Executor, Raw, RawSequence, Run, Work
from cudaep._graph import Graph, Value, Watch
from cudaep._watch.finite.dataflow import Dataflow, Sink
from cudaep._watch.finite.instrumenting import Instrumented, Report
from cudaep._watch.finite.origin import Origin
from cudaep._watch.finite.replay import replay

_MOST_GRAPHS = 8
_ANOTHER_WAY = "that did not recur in a second run"


class CheckedGraph:
    """A graph, which may have watches, and its copies with checks."""

    def __init__(self, graph: Graph) -> None:
        self.flow = Dataflow(graph)
        self.has_watches = any(isinstance(node, Watch) for node in graph.walk())
        self.has_loops = any(self.flow.loops.values())
        self.plain = Instrumented(self.flow)
        self.instrumented = functools.lru_cache(_MOST_GRAPHS)(functools.partial(Instrumented, self.flow))
        self.replay = functools.lru_cache(_MOST_GRAPHS)(replay)

    def work(self, executor: Executor, run: Run, inputs: Sequence[Raw]) -> Work[list[Raw]]:
        """As the executor's `work`. It writes to no array of the caller's, so that it can start again."""
        first = executor.work(run, self.plain.graph, inputs, follows_model=True)
        return _CheckedRun(self, executor, run, inputs).outputs(first)


class _Failure(NamedTuple):
    """A check that has failed, and the trip of each loop around its sink."""

    sink: Sink
    flaw: str
    trips: tuple[int, ...]

    def __str__(self) -> str:
        at = f" in trip {self.trips[-1]} of '{self.sink.loops[-1].path}'" if self.trips else ""
        return f"{self.flaw} reaches {self.sink.what}{at}"

    def error(self, why: str) -> Error:
        """The error if there is no explanation."""
        loop, trip = (self.sink.loops[-1].path, self.trips[-1]) if self.trips else (None, None)
        return RunError(f"{self}. Its origin is unknown, since {why}", loop=loop, trip=trip)


_Outcome: TypeAlias = list[Raw] | _Failure


class _CheckedRun:
    def __init__(self, graph: CheckedGraph, executor: Executor, run: Run, inputs: Sequence[Raw]) -> None:
        self._graph, self._executor, self._run, self._inputs = graph, executor, run, inputs
        self._failed: dict[Sink, _Failure] = {}
        self._harmless: set[Sink] = set()
        """Of the sinks that have failed, those that were then shown with nothing in them that matters."""

    def outputs(self, first: Work[list[Raw]]) -> Work[list[Raw]]:
        outputs = yield from self._attempt(first, self._graph.plain)
        if isinstance(outputs, _Failure):
            outputs = yield from self._after(outputs)
        for value, output in zip(self._graph.flow.graph.outputs, outputs, strict=True):
            _require_no_nan(value, output)
        return outputs

    def _after(self, failure: _Failure) -> Work[list[Raw]]:
        graph = self._graph
        self._run.instances = {}  # The session is not to keep the memory of all the values that are shown.
        yield from self._replay(failure, graph.plain, frozenset())
        # Without a loop to repeat it, a copy takes far longer to compile than to run eagerly.
        outputs = yield from self._explain(is_eager=not graph.has_loops)
        if self._unexplained() and not graph.has_loops:
            outputs = yield from self._explain(is_eager=False)
        if unexplained := self._unexplained():
            raise unexplained.error(_ANOTHER_WAY)
        # Steps have their own arithmetic anyway, and the eager tier has only one.
        if graph.has_watches or self._executor.programs.disabled:
            return outputs
        excusing = graph.instrumented((), excused := frozenset(self._failed))
        if isinstance(outcome := (yield from self._again(excusing)), _Failure):
            self._harmless.discard(outcome.sink)
            yield from self._replay(outcome, excusing, excused)
            raise outcome.error(_ANOTHER_WAY)
        return outcome

    def _explain(self, is_eager: bool) -> Work[list[Raw]]:
        """The whole run, with explained checks in place of all that fail."""
        while True:
            outcome = yield from self._again(self._graph.instrumented(frozenset(self._failed)), is_eager)
            if not isinstance(outcome, _Failure):
                return outcome

    def _replay(self, failure: _Failure, failed: Instrumented, excused: frozenset[Sink]) -> Work[None]:
        """Explain the trip of a failure, if its outermost loop is in the main graph."""
        graph = self._graph
        if graph.has_watches or not failure.trips or (loop := failure.sink.loops[0]) not in graph.flow.graph.nodes:
            return
        while True:
            explained, trip = graph.instrumented(frozenset([failure.sink]), excused, True), failure.trips[0]
            copy = graph.replay(failed.graph, explained.graph, loop.path)
            work = self._executor.again(self._run, copy, [*self._inputs_of(explained), np.array(trip, np.int64)])
            earlier = yield from self._following(self._until_failure(work, failed, is_replay=True), explained.reports)
            # Independent rows do not make their trips in step, so another may fail in an earlier trip.
            if not isinstance(earlier, _Failure) or earlier.trips[0] >= trip:
                return
            failure = earlier

    def _again(self, copy: Instrumented, is_eager: bool = False) -> Work[_Outcome]:
        return self._attempt(self._executor.again(self._run, copy.graph, self._inputs_of(copy), is_eager), copy)

    def _inputs_of(self, copy: Instrumented) -> list[Raw]:
        trips = (self._failed[sink].trips or (0,) for sink in copy.shown_trips)
        return [*self._inputs, *(np.array(x[-1], np.int64) for x in trips)]

    def _attempt(self, work: Work[list[Raw]], copy: Instrumented) -> Work[_Outcome]:
        return self._following(self._until_failure(work, copy), copy.reports)

    def _until_failure(self, work: Work[list[Raw]], copy: Instrumented, is_replay: bool = False) -> Work[_Outcome]:
        try:
            return (yield from work)
        except Error as error:
            if (failure := _failure(error, copy)) is not None:
                self._failed[failure.sink] = failure
                return failure
            if is_replay and isinstance(error, RunError):
                return []  # The whole run will fail there too, and name the right trip.
            if unexplained := self._unexplained():  # Showing values takes more memory and time than the first run did.
                if isinstance(error, RunError):
                    raise unexplained.error(f"a second run to find it failed: {error}") from error
                error.add_note(printable(f"check_finite had started the run again, because {unexplained}"))
            raise

    def _unexplained(self) -> _Failure | None:
        return next((x for sink, x in self._failed.items() if sink not in self._harmless), None)

    def _following(self, work: Work[_Outcome], reports: Mapping[str, Report]) -> Work[_Outcome]:
        """Some work without its reports, which are looked into here."""
        shown: dict[Value, Any] = {}
        try:
            while True:
                if (report := reports.get((snapshot := next(work)).watch.path)) is None:
                    yield snapshot
                else:
                    shown.update(zip(report.values, snapshot.values, strict=True))
                    self._look_into(report, shown)
        except StopIteration as end:
            outcome: _Outcome = end.value
            return outcome
        finally:
            work.close()

    def _look_into(self, report: Report, shown: Mapping[Value, Any]) -> None:
        if (sink := report.sink) is None:
            return
        is_flagged, *trips = (asnumpy(shown[x]).item() for x in report.values[-1 - len(sink.loops) :])
        evaluate = functools.partial(self._executor.evaluate, self._run)
        with np.errstate(all="ignore"):
            Origin(self._graph.flow, shown, dict(zip(sink.loops, trips, strict=True)), evaluate).check(sink, is_flagged)
        self._harmless.add(sink)


def _failure(error: Error, copy: Instrumented) -> _Failure | None:
    """The failure that an error stands for, if it is that of one of the copy's checks."""
    if error.node not in copy.checks:
        return None
    sink, flaw = copy.checks[error.node]
    # An error's fields have only the innermost loop.
    found = (re.search(rf", trip (\d+) of '{re.escape(loop.path)}'", error.args[0]) for loop in sink.loops)
    return _Failure(sink, flaw, tuple(int(x[1]) if x else 0 for x in found))


def _require_no_nan(value: Value, output: Any) -> None:
    """Check an output that no node can: a sequence, which may have been fed, or a tensor of a narrow type."""
    if isinstance(output, RawSequence):
        tensors = {f" in its item {k}": x for k, x in enumerate(output) if output.dtype in FLOATS}
    else:
        tensors = {"": getattr(output, "value", output)} if getattr(output, "dtype", None) in NARROW else {}
    for which, tensor in tensors.items():
        if len(found := np.argwhere((x := asnumpy(tensor)) != x)):
            at = f" at {found[0].tolist()}" * bool(x.shape)
            raise RunError(f"the output '{value.name}' holds NaN{at}{which}")
