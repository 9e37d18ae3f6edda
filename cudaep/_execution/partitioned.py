"""Running a graph that has no program of its own: eagerly at first, and then partition by partition."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cudaep._compiler import Known, Program, TensorSpec
from cudaep._dtypes import INT64, DType, HostArray
from cudaep._execution import partitioning, tiering
from cudaep._execution.compiled import Executable
from cudaep._execution.eager.backend import EagerTensor
from cudaep._execution.eager.interpreter import Interpreter
from cudaep._execution.partitioning import Cut, Partition
from cudaep._execution.program_cache import ProgramCache
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, Trips, Work
from cudaep._graph import Graph, Node, Value
from cudaep._primitives import Datum

_OBSERVED_TRIPS = 4
"""The last so many eager trips show what changes. The first trips of a loop are often unlike the rest."""

_MOST_RECUTS = 64
_MOST_SURPRISES = 2
"""Once values that were compiled in have changed so often, none is, which bounds the recompilations."""

_LONGEST_SHAPE = 64

ProgramCall = Callable[[Run, Graph, Sequence[Raw], Trips], Work[list[Raw] | None]]
"""What gives a partition's outputs from its program, or None if it has none."""


class Summary(NamedTuple):
    """The programs of a graph's partitions, how many of its nodes are in them, and why others cannot be."""

    programs: list[Program]
    compiled_nodes: int
    obstacles: list[str]


class _Observations:
    """What eager passes have shown of a graph's values."""

    def __init__(self, known: Mapping[int, Known]) -> None:
        self._known = known
        self.specs: dict[Value, TensorSpec | None] = {}
        """The first type of each. None is an empty optional."""
        self.resized: dict[Value, TensorSpec | None] = {}
        """Another type of those that have had one."""
        self.contents: dict[Value, object] = {}
        """For each, its `content` if that has never changed, and otherwise None."""
        self.unfit: set[Value] = set()
        """Those that change their type or rank, lie on the host, or are sequences, which a program would copy whole."""

    def add(self, values: Iterable[Value | None], data: Iterable[Datum]) -> None:
        for value, x in zip(values, data, strict=False):
            if value is None:
                continue
            spec = TensorSpec(x.dtype, x.shape) if isinstance(x, EagerTensor) else None
            if (first := self.specs.setdefault(value, spec)) != spec:
                self.resized[value] = spec
            if (spec is None and x is not None) or _form(first) != _form(spec):
                self.unfit.add(value)
            if self.contents.setdefault(value, content := self.content(x)) != content:
                self.contents[value] = None

    def content(self, x: Datum) -> object:
        """What identifies a value that is worth compiling in: a weight, or integers that may be a shape or axes."""
        if type(x) is not EagerTensor or not x.derived:
            return None
        if x.dtype == INT64 and x.host.ndim <= 1 and x.host.size <= _LONGEST_SHAPE:
            return x.shape, x.host.tobytes()
        return self._known.get(id(x))


def _form(spec: TensorSpec | None) -> object:
    return spec and (spec.dtype, len(spec.shape))


class _Binding(NamedTuple):
    """A partition's latest program, and the inputs that it serves: tensors by type, and constants by `content`."""

    executable: Executable
    tensors: list[tuple[Value, DType, tuple[int, ...]]]
    constants: list[tuple[Value, object]]


class _Segment:
    """A cut as it is run. `graph` is a `Partition` if it is to be compiled."""

    def __init__(self, cut: Cut, constants: Mapping[Value, HostArray]) -> None:
        own = {value: constants[value] for value in cut.reads if value in constants}
        inputs = tuple(value for value in cut.reads if value not in own)
        self.graph = (Partition if cut.is_compiled else Graph)(inputs, cut.outputs, cut.nodes, own)
        self.compiled_in: dict[int, tuple[object, Known]] | None = None
        """By position, the inputs that the program takes for constants. It is None until the first call."""
        self.binding: _Binding | None = None
        self.may_bind = cut.is_compiled
        """False once it has had a program that is not plain."""


_Schedule = list[tuple[_Segment, list[Value]]]
"""Segments in their order, each with the values that nothing reads after it."""


class _Plan:
    """One graph's partitions, and what they are chosen by. It does not keep the graph alive."""

    def __init__(self, graph: Graph, constants: Mapping[Value, HostArray], known: Mapping[int, Known]) -> None:
        self._nodes, self._outputs, self._constants = graph.nodes, graph.outputs, constants
        self._segments: dict[Cut, _Segment] = {}
        self.passes = self.recuts = self.surprises = 0
        self.seen, self.obstacles = _Observations(known), partitioning.evident_obstacles(graph)
        self.reason: str | None = None
        """The latest for which the whole graph had no program."""
        self.schedule: _Schedule | None = None

    def blame(self, nodes: Sequence[Node], reason: str) -> bool:
        """Leave the node that a reason names to the eager tier, and say whether that is news."""
        if (node := partitioning.culprit(nodes, reason)) is None or node.path in self.obstacles:
            return False
        self.obstacles[node.path] = reason
        return True

    def cut(self) -> _Schedule:
        """The whole graph's schedule, made anew. The partitions that stay the same keep their programs."""
        self.schedule = self._scheduled(self._nodes)
        kept = {segment for segment, _ in self.schedule}
        self._segments = {cut: segment for cut, segment in self._segments.items() if segment in kept}
        return self.schedule

    def recut(self, rest: _Schedule) -> _Schedule:
        """A schedule for the rest of a pass that has met a new obstacle."""
        self.recuts += 1
        self.cut()
        left = {node for segment, _ in rest for node in segment.graph.nodes}
        return self._scheduled([node for node in self._nodes if node in left])

    def _scheduled(self, nodes: Sequence[Node]) -> _Schedule:
        cuts = partitioning.cut(nodes, self._outputs, self._constants, self.obstacles, self.seen.unfit)
        own = {value for node in self._nodes for value in node.outputs}.difference(self._outputs)
        last = {value: k for k, cut in enumerate(cuts) for value in cut.reads if value in own}
        self._segments.update({cut: _Segment(cut, self._constants) for cut in cuts if cut not in self._segments})
        return [(self._segments[cut], [x for x in cut.reads if last.get(x) == k]) for k, cut in enumerate(cuts)]


class PartitionedGraphs:
    """The top-level graphs, bodies and branches of one model that the host walks through, with their partitions."""

    def __init__(self, graph: Graph, programs: ProgramCache, known: Mapping[int, Known], is_urgent: bool) -> None:
        """With `is_urgent`, what lies outside the loops is compiled in its first pass."""
        self._programs, self._known, self._is_urgent = programs, known, is_urgent
        self._constants = {value: array for value, array in graph.all_constants().items() if value not in graph.inputs}
        self._plans: weakref.WeakKeyDictionary[Graph, _Plan] = weakref.WeakKeyDictionary()
        self.uncompilable: set[str] = set()
        """The paths of the loops that have been refused a program. Only their bodies are cut."""
        self.waiting_passes = 0
        """How many passes have been eager only because their graph had not yet been run often enough."""

    def _plan(self, graph: Graph) -> _Plan:
        return self._plans.get(graph) or self._plans.setdefault(graph, _Plan(graph, self._constants, self._known))

    def refused(self, graph: Graph, reason: str) -> None:
        """Note why a top-level graph has no program."""
        if (plan := self._plan(graph)).reason != reason:
            plan.reason = reason
            if plan.blame(graph.nodes, reason):
                plan.schedule = None

    def summary(self, graph: Graph) -> Summary | None:
        """What has been compiled of a graph, if anything."""
        plan = self._plans.get(graph)
        parts = [x.graph for x, _ in (plan and plan.schedule) or () if isinstance(x.graph, Partition)]
        programs = {x: found for x in parts if isinstance(found := self._programs.decision(x), Program)}
        if plan is None or not programs:
            return None
        nodes = {node for partition in programs for node in partition.nodes}
        return Summary(list(programs.values()), len(nodes), list(plan.obstacles.values()))

    def is_waiting(self, graph: Graph) -> bool:
        """Whether a graph has not yet been cut, and as far as is known would have a partition."""
        plan = self._plans.get(graph)
        if self._programs.disabled or plan is None or plan.schedule is not None:
            return False
        cuts = partitioning.cut(graph.nodes, graph.outputs, self._constants, plan.obstacles, plan.seen.unfit)
        return any(cut.is_compiled for cut in cuts) and (plan.reason is None or len(cuts) > 1)

    def run(
        self, call: ProgramCall, interpreter: Interpreter, graph: Graph, values: dict[Value, Datum], around: Trips
    ) -> Work[None]:
        """One pass through a graph, which leaves its outputs in `values`."""
        if self._programs.disabled:
            return interpreter.nodes(graph, values, around)
        plan, run = self._plan(graph), interpreter.current
        if (schedule := plan.schedule) is None:
            if around:
                is_due = plan.passes >= tiering.TRIPS_BEFORE_PARTITIONS and around[-1][0] in self.uncompilable
                is_observed = 0 < tiering.TRIPS_BEFORE_PARTITIONS - plan.passes <= _OBSERVED_TRIPS
            else:
                is_due, is_observed = plan.passes > 0 or self._is_urgent or run.profiler is not None, True
            if is_due or is_observed:
                plan.seen.add(given := (*graph.inputs, *graph.captures), [values[value] for value in given])
            if not is_due:
                plan.passes += 1
                self.waiting_passes += 1
                return interpreter.nodes(graph, values, around, plan.seen.add if is_observed else None)
            schedule = plan.cut()
        if plan.reason is not None and len(schedule) == 1:  # That partition would be the graph that has been refused.
            return interpreter.nodes(graph, values, around)
        return self._segments(call, interpreter, plan, schedule, values, around)

    def _segments(
        self,
        call: ProgramCall,
        interpreter: Interpreter,
        plan: _Plan,
        schedule: _Schedule,
        values: dict[Value, Datum],
        around: Trips,
    ) -> Work[None]:
        run, position = interpreter.current, 0
        while position < len(schedule):
            segment, spent = schedule[position]
            if type(segment.graph) is Partition:
                run.poll()
                is_done = segment.binding is not None and _call_again(interpreter, plan.seen, segment, values)
                if not is_done and not (yield from self._partition(call, interpreter, plan, segment, values, around)):
                    schedule, position = plan.recut(schedule[position:]), 0
                    continue
            else:
                yield from interpreter.nodes(segment.graph, values, around)
            for value in spent:
                del values[value]
            position += 1

    def _partition(
        self,
        call: ProgramCall,
        interpreter: Interpreter,
        plan: _Plan,
        segment: _Segment,
        values: dict[Value, Datum],
        around: Trips,
    ) -> Work[bool]:
        """Run a partition, eagerly if it has no program. False means that it has not run, and is to be cut anew."""
        graph, outputs = segment.graph, None
        if (inputs := self._inputs(interpreter, plan, segment, values)) is not None:
            # Of two failures the first is the one to report.
            interpreter.backend.settle()
            outputs = yield from call(interpreter.current, graph, inputs, around)
        if outputs is not None:
            if segment.may_bind and interpreter.current.profiler is None:
                segment.binding = self._bind(interpreter.current, segment, inputs or ())
                segment.may_bind = segment.binding is not None
            values.update(zip(graph.outputs, map(interpreter.boundary.computed, outputs), strict=True))
        elif plan.recuts < _MOST_RECUTS and (inputs is None or self._blame(plan, graph)):
            return False
        else:
            yield from interpreter.nodes(graph, values, around)
        return True

    def _bind(self, run: Run, segment: _Segment, inputs: Sequence[Any]) -> _Binding | None:
        found, compiled_in = self._programs.find(segment.graph, inputs, is_run=False), segment.compiled_in or {}
        if isinstance(found, str) or not run.instances[found].is_plain or any(x is None for x in inputs):
            return None
        pairs = enumerate(zip(segment.graph.inputs, inputs, strict=True))
        tensors = [(value, x.dtype, x.shape) for k, (value, x) in pairs if k not in compiled_in]
        return _Binding(found, tensors, [(segment.graph.inputs[k], x[0]) for k, x in compiled_in.items()])

    def _blame(self, plan: _Plan, partition: Graph) -> bool:
        reason = self._programs.decision(partition)
        return isinstance(reason, str) and reason.startswith("node ") and plan.blame(partition.nodes, reason)

    def _inputs(
        self, interpreter: Interpreter, plan: _Plan, segment: _Segment, values: Mapping[Value, Datum]
    ) -> list[Raw] | None:
        """A partition's inputs as its program takes them, or None if one has turned out to be unfit."""
        wanted, seen = segment.graph.inputs, plan.seen
        data: list[Any] = [values[value] for value in wanted]
        if unfit := [
            value for value, x in zip(wanted, data, strict=True) if type(x) is not EagerTensor and x is not None
        ]:
            seen.unfit.update(unfit)
            return None
        if segment.compiled_in is None:
            segment.compiled_in = self._start(plan, segment.graph, data)
        compiled_in = segment.compiled_in
        if compiled_in and (changed := [k for k, x in compiled_in.items() if seen.content(data[k]) != x[0]]):
            plan.surprises += 1
            seen.contents.update((wanted[k], None) for k in changed)
            for k in changed if plan.surprises < _MOST_SURPRISES else list(compiled_in):
                del compiled_in[k]
        operand = interpreter.boundary.operand
        return [compiled_in[k][1] if k in compiled_in else operand(x) for k, x in enumerate(data)]

    def _start(self, plan: _Plan, partition: Graph, data: Sequence[Any]) -> dict[int, tuple[object, Known]]:
        """Hand the shapes of the eager passes to the program cache, and choose the inputs to compile in."""
        seen, pairs = plan.seen, list(zip(partition.inputs, data, strict=True))
        for specs in (seen.specs, seen.specs | seen.resized):
            self._programs.see(partition, [specs.get(value, x) for value, x in pairs])
        chosen: dict[int, tuple[object, Known]] = {}
        for k, (value, x) in enumerate(pairs if plan.surprises < _MOST_SURPRISES else ()):
            if (content := seen.content(x)) is not None and seen.contents.get(value, content) == content:
                chosen[k] = content, content if isinstance(content, Known) else Known(x.host.copy())
        return chosen


def _call_again(interpreter: Interpreter, seen: _Observations, segment: _Segment, values: dict[Value, Any]) -> bool:
    """Run a partition through its binding, if the inputs fit that, and say whether it has run."""
    assert segment.binding is not None
    (executable, tensors, constants), run, arrays = segment.binding, interpreter.current, []
    if (instance := run.instances.get(executable)) is None or run.profiler is not None:
        return False
    for value, dtype, shape in tensors:
        if type(x := values[value]) is not EagerTensor or x.shape != shape or x.dtype != dtype:
            return False
        arrays.append(x.array)
    for value, content in constants:
        if seen.content(values[value]) != content:
            return False
    if (outputs := instance.call(run, arrays)) is None:
        return False
    for k, value in enumerate(segment.graph.outputs):
        values[value] = interpreter.boundary.computed(outputs[k])
    return True
