"""`explain`: which tier each loop got and why, where its values live, and what a trip costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cudaep._compiler.program import (
    RUN_TIME,
    LoopPlacement,
    Persistent,
    Program,
    SequenceSpec,
    Spec,
    TensorSpec,
    UnionSpec,
)
from cudaep._dtypes import ON_HOST, describe
from cudaep._execution import (
    FIRST_RUN,
    TRIPS_BEFORE_PARTITIONS,
    Decision,
    EagerState,
    Executor,
    LoopRecord,
    Raw,
    ValueInfo,
    named_node,
)
from cudaep._graph import Graph, Node, plural
from cudaep._ops import bodies
from cudaep._watch.report import Report, ReportEntry, Row, as_html, as_text


class Explanation(str):
    """Text that a prompt shows as it prints, and a notebook as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def explain(executor: Executor, title: str, inputs: Sequence[Raw] | None, source: bool) -> Explanation:
    """The explanation of a run on `inputs`, or of the latest. It needs a turn, unless that run's tier `is_settled`."""
    report = _Outline(executor, _basis_of(executor, inputs, source)).report(title)
    if not source:
        report.sources.clear()
    elif not report.sources:
        report.notes.append("There is no generated source to show.")
    explanation = Explanation(as_text(report))
    explanation._html = as_html(report)
    return explanation


_TYPICAL_SIZE = 64


class _Basis(NamedTuple):
    """What an explanation goes by: the latest run, given feeds, or the declared inputs.

    Unless it `is_exact`, the graph's program stands for those that feeds of particular sizes would get.
    """

    decisions: Mapping[Graph | Node, Decision]
    records: Mapping[str, LoopRecord]
    note: str | None = None
    undecided: str = "no run has reached it, and its tier depends on the values that reach it"
    is_foreseen: bool = False
    is_exact: bool = True


def is_settled(executor: Executor) -> bool:
    """Whether the graph's tier is known without compiling anything."""
    programs = executor.programs
    return programs.disabled is not None or executor.graph in programs.decisions()


def _basis_of(executor: Executor, inputs: Sequence[Raw] | None, source: bool) -> _Basis:
    graph, programs = executor.graph, executor.programs
    if programs.disabled or programs.is_due(graph):
        basis = _when_due(executor, inputs)
        is_first = basis.decisions.get(graph) == FIRST_RUN and not programs.disabled
        return basis._replace(note="The next run compiles the graph.") if is_first else basis
    if not source:
        note = "The next run is the first. The one after it compiles the graph."
        return _Basis({graph: FIRST_RUN}, {}, note)
    basis = _when_due(executor, inputs)
    return basis._replace(
        note=f"The next run is the first, and eager. This is what later ones get. {basis.note or ''}".strip()
    )


def _when_due(executor: Executor, inputs: Sequence[Raw] | None) -> _Basis:
    graph, programs = executor.graph, executor.programs
    latest = _Basis(programs.decisions(), executor.records or {})
    if inputs is None:
        return latest if is_settled(executor) else _declared(executor)
    if programs.disabled:
        return latest
    found = programs.find(graph, inputs, is_run=False)
    decision, earlier = found if isinstance(found, str) else found.program, latest.decisions.get(graph)
    if decision is earlier or (isinstance(decision, str) and decision == earlier):
        return latest
    return _Basis({graph: decision}, {}, "Decided for the given feeds, without a run.", is_foreseen=True)


def _declared(executor: Executor) -> _Basis:
    graph, advice = executor.graph, "run the model, or call explain(feeds)"
    specs: list[Spec] = []
    for value in graph.inputs:
        given = value.type
        if value in executor.defaults:
            specs.append(executor.defaults[value])
        elif not given or given.kind != "tensor" or given.optional or given.dtype is None or given.shape is None:
            return _Basis(
                {}, {}, undecided=f"the declaration of the input '{value.name}' leaves its form open; {advice}"
            )
        else:
            shape = (_dimension(dim, len(specs), axis) for axis, dim in enumerate(given.shape))
            specs.append(TensorSpec(given.dtype, tuple(shape)))
    named = (dim for spec in specs if isinstance(spec, TensorSpec) for dim in spec.shape if isinstance(dim, str))
    sizes = dict.fromkeys(named, _TYPICAL_SIZE)
    decision = executor.programs.preview(graph, specs, sizes)
    if not sizes:
        return _Basis({graph: decision}, {}, "Decided from the declared inputs, without a run.", is_foreseen=True)
    if isinstance(decision, str):
        note = f"Without the sizes of its inputs the graph does not compile, because {decision}."
        return _Basis({}, {}, note, f"the tier depends on the sizes of the inputs; {advice}")
    note = f"Decided from the declared inputs, without a run. The rest depends on their sizes: {advice}."
    return _Basis({graph: decision}, {}, note, is_foreseen=True, is_exact=False)


def _dimension(declared: int | str | None, position: int, axis: int) -> int | str:
    if isinstance(declared, int) and declared >= 0:
        return declared
    return f"named {declared}" if declared and isinstance(declared, str) else f"{position} {axis}"


_HOW = {
    "c": "",
    "block": ", as one persistent block",
    "grid": ", as a persistent cooperative grid",
    "staged": ", launched stage by stage",
}


class _Unit(NamedTuple):
    """A program, and what to call it."""

    name: str
    program: Program


class _Outline:
    """The walk over the loops and Ifs that says what is to be said of each."""

    def __init__(self, executor: Executor, basis: _Basis) -> None:
        self._executor, self._basis = executor, basis
        self._disabled, self._is_cuda = executor.programs.disabled, executor.device.is_gpu
        self._sources: dict[str, str] = {}
        self._notes = dict.fromkeys([basis.note] if basis.note else [])

    def report(self, title: str) -> Report:
        graph = self._executor.graph
        whole = None if self._disabled else self._basis.decisions.get(graph)
        unit = self._unit("the whole graph", whole) if isinstance(whole, Program) else None
        entries = list(self._entries(graph, unit))
        if isinstance(whole, str):
            why = "for the same reason" if entries and entries[-1].why.endswith(whole) else f"because {whole}"
            entry = ReportEntry("The graph around the loops" if entries else "No loops", "eager", why)
            later = None if whole == FIRST_RUN else "From the second run on, the other nodes are compiled"
            entries.append(self._partitioned(entry, graph, "the graph", later))
        elif not any(map(bodies.is_loop, graph.walk())):
            if unit is not None:
                entries.append(ReportEntry("No loops", "compiled", f"in one program{self._how(unit)}"))
            elif self._disabled:
                entries.append(ReportEntry("No loops", "eager", f"because {self._disabled}"))
            else:
                entries.append(ReportEntry("No loops", "undecided", f"because {self._basis.undecided}"))
        if isinstance(whole, str):
            entries[-1].facts += self._source_lines(None, whole if whole in entries[-1].why else "")
        return Report(title, entries, list(self._notes), self._sources)

    def _source_lines(self, node: Node | None, why: str) -> list[str]:
        """Where a loop or an If comes from, and the node that the reason for its tier names."""
        lines, start = self._executor.source_lines, why.find("node '")
        named = named_node(self._executor.graph.nodes, why[start:]) if start >= 0 else None
        found = ((x, lines.of(x.path)) for x in dict.fromkeys((node, named)) if x is not None)
        return [f"The {x.op_type} comes from {line}" for x, line in found if line]

    def _unit(self, name: str, program: Program) -> _Unit:
        if self._basis.is_exact:
            self._sources |= {f"IR of {name}": str(program), f"Generated source of {name}": program.source}
            if self._is_cuda:
                self._note("A program reads a host feed of one element, such as a trip count, from pinned host memory.")
        return _Unit(name, program)

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _how(self, unit: _Unit) -> str:
        return _HOW[unit.program.strategy] if self._basis.is_exact else ""

    def _entries(self, graph: Graph, unit: _Unit | None) -> Iterator[ReportEntry]:
        for node in graph.nodes:
            if bodies.is_loop(node):
                yield self._loop(node, unit)
            elif bodies.is_branch(node) and any(bodies.is_loop(x) for arm in node.subgraphs for x in arm.walk()):
                yield self._branch(node, unit)
            else:
                yield from (entry for inner in node.subgraphs for entry in self._entries(inner, unit))

    def _branch(self, node: Node, unit: _Unit | None) -> ReportEntry:
        children = [entry for arm in node.subgraphs for entry in self._entries(arm, unit)]
        if unit is not None:
            tier, why = "compiled", "and settled while compiling"
            if node.path in unit.program.branches:
                is_staged = unit.program.strategy == "staged" and self._basis.is_exact
                why = f"and {'the host' if is_staged else 'the program'} chooses the branch"
        elif self._disabled or self._basis.decisions:
            tier, why = "eager", "and the host chooses the branch"
        else:
            tier, why = "undecided", "like the graph around it"
        return ReportEntry(f"If '{node.path}'", tier, why, children=children, facts=self._source_lines(node, ""))

    def _loop(self, node: Node, unit: _Unit | None) -> ReportEntry:
        subject, own = f"{node.op_type} '{node.path}'", self._disabled or self._basis.decisions.get(node)
        record = self._basis.records.get(node.path)
        if own is None and self._basis.decisions.get(self._executor.graph) == FIRST_RUN:
            own = "a first run compiles only the loops that make hundreds of trips"
        if unit is not None:
            entry = self._compiled(
                ReportEntry(subject, "compiled", f"in one program with {unit.name}"), node, unit, record
            )
        elif isinstance(own, Program):
            unit = self._unit(f"'{node.path}'", own)
            entry = self._compiled(ReportEntry(subject, "compiled", "in a program of its own"), node, unit, record)
        elif own is None and (obstacle := self._obstacle(node)):
            tier = "refused" if self._executor.tier == "compiled" else "eager"
            entry = ReportEntry(subject, tier, f"going by types and shapes alone, because {obstacle}")
        elif own is None:
            entry = ReportEntry(subject, "undecided", f"because {self._basis.undecided}")
        elif self._executor.tier == "compiled":
            entry = ReportEntry(subject, "refused", f"because the session was made with tier='compiled', and {own}")
        else:
            entry = ReportEntry(subject, "eager", f"because {own}", self._counted(record))
            if record is not None and record.state is not None:
                entry.values = _eager_rows(node, record.state, self._is_cuda)
            later = f"The other nodes of its body are compiled after {TRIPS_BEFORE_PARTITIONS} trips in all"
            self._partitioned(entry, node.attributes["body"], f"'{node.path}'", later)
        entry.facts += self._source_lines(node, entry.why)
        entry.children = list(self._entries(node.attributes["body"], unit))
        return entry

    def _partitioned(self, entry: ReportEntry, graph: Graph, name: str, later: str | None) -> ReportEntry:
        """An eager entry, with what is compiled of its graph. `later` is said if that has yet to happen."""
        partitions = self._executor.partitions
        if self._basis.is_foreseen or self._disabled:
            return entry
        if later and partitions.is_waiting(graph):
            entry.facts.append(later)
        for inner, where in _with_branches(graph):
            if (summary := partitions.summary(inner)) is None:
                continue
            entry.tier, programs = "partly compiled", plural(len(summary.programs), "program")
            entry.facts.append(f"{summary.compiled_nodes} of {len(inner.nodes)} nodes{where} run in {programs}")
            entry.facts += [f"Eager: {why}" for why in summary.obstacles if why.partition("): ")[0] not in entry.why]
            for k, program in enumerate(summary.programs):
                self._unit(f"partition {k} of {name}{where}", program)
        entry.facts = list(dict.fromkeys(entry.facts))
        return entry

    def _obstacle(self, loop: Node) -> str | None:
        """What kept the whole graph from compiling, if it lies in this loop. A run tries the loop on its own."""
        whole = self._basis.decisions.get(self._executor.graph)
        if not (self._basis.is_foreseen and isinstance(whole, str)):
            return None
        inside = (loop, *loop.attributes["body"].walk())
        return whole if any(whole.startswith(f"node '{node.path}' (") for node in inside) else None

    def _compiled(self, entry: ReportEntry, node: Node, unit: _Unit, record: LoopRecord | None) -> ReportEntry:
        if (facts := unit.program.loops.get(node.path)) is None:
            entry.why = "but left out, since the program can never reach it"
            return entry
        entry.why += _HOW[facts.strategy] if self._basis.is_exact else ""
        entry.values = _compiled_rows(node, facts)
        if any(RUN_TIME in row[2] for row in entry.values):
            self._note(f"{RUN_TIME} is a dimension that is known only at run time.")
        if not self._basis.is_exact:
            entry.values = [(name, role, spelled, "") for name, role, spelled, _ in entry.values]
            return entry
        entry.facts = list(self._launch(facts))
        if isinstance(code := unit.program.code, Persistent):
            calls = 0 if facts.trip is None else facts.trip.library_calls
            entry.cost = f"Per trip: {2 * calls} launches and {plural(calls, 'synchronisation')}"
            count, stops = len(code.entries), " or calls a library" * bool(code.calls)
            waits = " and one synchronisation" if self._is_cuda else ""
            launches = "one launch" if count == 1 else f"{count} launches"
            again = "as much again" if count == 1 else "up to as much again"
            self._note(f"A whole program costs {launches}{waits}, and {again} whenever it pauses{stops}.")
        else:
            entry.cost = f"{self._counted(record)}. The body has {plural(facts.kernels or 0, 'kernel')}"
        return entry

    def _launch(self, facts: LoopPlacement) -> Iterator[str]:
        """How a loop uses the device, and why."""
        if facts.by_rows is not None:
            yield f"Its rows are independent, with {facts.by_rows}"
        if (trip := facts.trip) is None:
            return
        at_work = f"up to {plural(trip.blocks, 'block')} at work" if trip.blocks > 1 else "1 block at work"
        barriers = f"{plural(trip.block_barriers, 'block barrier')} and {plural(trip.grid_barriers, 'grid barrier')}"
        yield f"In a trip: {plural(trip.stages, 'stage')}, {at_work}, {barriers}"
        rivals = " and ".join(map(repr, facts.choice.rivals))
        if not self._executor.programs.chooses:
            how = "asked for"
        elif facts.choice.is_measured:
            how = f"measured against {rivals}" if rivals else "measured"
        else:
            how = f"priced, with {rivals} close behind but not measured" if rivals else "priced"
        yield f"The strategy {facts.strategy!r} was {how}"

    def _counted(self, record: LoopRecord | None) -> str:
        if record is None or not record.trips:
            return "Per trip: not counted until a run makes a trip and finishes the loop"
        launches, waits = (f"{round(count / record.trips, 2):.15g}" for count in (record.launches, record.host_syncs))
        return (
            f"Per trip: {launches} launch{'es' * (launches != '1')} and {waits} synchronisation{'s' * (waits != '1')} "
            f"({record.launches} and {record.host_syncs} in {plural(record.trips, 'trip')} of the latest run)"
        )


def _with_branches(graph: Graph, where: str = "") -> Iterator[tuple[Graph, str]]:
    """A graph and the branches in it that are in no further loop, each with the words that locate it."""
    yield graph, where
    for node in filter(bodies.is_branch, graph.nodes):
        for name in ("then_branch", "else_branch"):
            yield from _with_branches(node.attributes[name], f" in the {name} of '{node.path}'")


def _rows(
    node: Node, counter: str, condition: str, state: list[tuple[str, str]], rows: list[tuple[str, str]]
) -> Iterator[Row]:
    model = bodies.Iteration(node, [None] * len(state))
    if not model.is_scan:
        yield model.body.inputs[0].name, "trip number", "int64[]", counter
        yield model.body.outputs[0].name, "condition", "bool[]", condition
    for role, values, facts in (("carried", model.carried_inputs, state), ("scan output", model.scan_outputs, rows)):
        # A body that always faults has no rows.
        yield from ((value.name, role, *fact) for value, fact in zip(values, facts, strict=False))


def _compiled_rows(node: Node, facts: LoopPlacement) -> list[Row]:
    state, rows = ([(_spelled(x.spec), x.place) for x in kept] for kept in (facts.state, facts.rows))
    return list(_rows(node, facts.counter, facts.condition, state, rows))


def _spelled(spec: Spec) -> str:
    if isinstance(spec, TensorSpec):
        return describe(spec.dtype, (RUN_TIME if isinstance(dim, str) else dim for dim in spec.shape))
    if isinstance(spec, UnionSpec):
        return " or ".join(map(_spelled, spec.members))
    if not isinstance(spec, SequenceSpec):
        return "an empty optional"
    if spec.ragged:
        shapes = (describe(spec.dtype, (RUN_TIME if dim is None else dim for dim in shape)) for shape in spec.ragged)
        return f"a ragged sequence of {' and '.join(shapes)}"
    if spec.stacked:
        return f"a sequence, stacked as {_spelled(spec.items[0])}"
    return f"a sequence of {len(spec.items)}: {', '.join(dict.fromkeys(map(_spelled, spec.items))) or spec.dtype}"


def _eager_rows(node: Node, seen: EagerState, is_cuda: bool) -> list[Row]:
    memory = "device memory" if is_cuda else "host memory"

    def place(x: ValueInfo | None) -> str:
        if x is None:
            return "nowhere"
        if x.shape is None:
            return "a list of arrays"
        return "host memory" if x.is_on_host else f"{memory}, never updated in place"

    unchanging = bodies.outline(node).passed_through
    state = [
        (" to ".join(dict.fromkeys(map(_seen, ends))), "never changes" if k in unchanging else place(ends[1]))
        for k, ends in enumerate(zip(seen.first, seen.last, strict=True))
    ]
    homes = ("host memory" if row is not None and row.dtype in ON_HOST else memory for row in seen.rows)
    rows = [
        (_seen(row), f"{home}, an array for each trip, joined at the end")
        for row, home in zip(seen.rows, homes, strict=True)
    ]
    is_read_back = is_cuda and seen.condition is not None and not seen.condition.is_on_host
    condition = "device memory, read through pinned host memory" if is_read_back else "host memory"
    return list(_rows(node, "host memory", condition, state, rows))


def _seen(x: ValueInfo | None) -> str:
    if x is None:
        return "an empty optional"
    return f"a sequence of {x.dtype}" if x.shape is None else describe(x.dtype, x.shape)
