"""The tree of loops and Ifs, with what is to be said of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep._compiler import LoopFacts, Program, branches_of, loops_of
from cudaep._execution import LoopRecord, Orchestrator
from cudaep._graph import Graph, Node, plural
from cudaep._ops import bodies
from cudaep._watch.explain import values
from cudaep._watch.explain.basis import Basis

_HOW = {
    "c": "",
    "block": ", as one persistent block",
    "grid": ", as a persistent cooperative grid",
    "staged": ", launched stage by stage",
}


@dataclass
class Entry:
    """It reads "`subject`: `tier`, `why`"."""

    subject: str
    tier: str
    why: str = ""
    cost: str = ""
    values: list[values.Row] = field(default_factory=list)
    children: list[Entry] = field(default_factory=list)


class Report(NamedTuple):
    """`sources` are generated code, by what it was generated for."""

    title: str
    entries: list[Entry]
    notes: list[str]
    sources: dict[str, str]


class _Unit(NamedTuple):
    name: str
    program: Program
    loops: dict[str, LoopFacts]
    branches: frozenset[str]


def outline(orchestrator: Orchestrator, basis: Basis, title: str) -> Report:
    return _Outline(orchestrator, basis).report(title)


class _Outline:
    def __init__(self, orchestrator: Orchestrator, basis: Basis) -> None:
        self._orchestrator, self._basis = orchestrator, basis
        self._disabled, self._is_cuda = orchestrator.tiers.disabled, orchestrator.device.dialect == "cuda"
        self._sources: dict[str, str] = {}
        self._notes = dict.fromkeys([basis.note] if basis.note else [])

    def report(self, title: str) -> Report:
        graph = self._orchestrator.graph
        whole = None if self._disabled else self._basis.decisions.get(graph)
        unit = self._unit("the whole graph", whole) if isinstance(whole, Program) else None
        entries = list(self._entries(graph, unit))
        if isinstance(whole, str):
            why = "for the same reason" if entries and entries[-1].why.endswith(whole) else f"because {whole}"
            entries.append(Entry("The graph around the loops" if entries else "No loops", "eager", why))
        elif not any(map(bodies.is_loop, graph.walk())):
            if unit is not None:
                entries.append(Entry("No loops", "compiled", f"in one program{self._how(unit)}"))
            elif self._orchestrator.compiles_graph:
                entries.append(Entry("No loops", "undecided", f"because {self._basis.undecided}"))
            else:
                why = self._disabled or "the array library's own kernels are about as fast"
                entries.append(Entry("No loops", "eager", f"because {why}"))
        return Report(title, entries, list(self._notes), self._sources)

    def _unit(self, name: str, program: Program) -> _Unit:
        if self._basis.is_exact:
            self._sources[name] = program.code.source
            if self._is_cuda:
                self._note("A program reads a host feed of one element, such as a trip count, from pinned host memory.")
        return _Unit(name, program, loops_of(program), branches_of(program))

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _how(self, unit: _Unit) -> str:
        return _HOW[unit.program.strategy] if self._basis.is_exact else ""

    def _entries(self, graph: Graph, unit: _Unit | None) -> Iterator[Entry]:
        for node in graph.nodes:
            if bodies.is_loop(node):
                yield self._loop(node, unit)
            elif bodies.is_branch(node) and any(bodies.is_loop(x) for arm in node.subgraphs for x in arm.walk()):
                yield self._branch(node, unit)
            else:
                yield from (entry for inner in node.subgraphs for entry in self._entries(inner, unit))

    def _branch(self, node: Node, unit: _Unit | None) -> Entry:
        children = [entry for arm in node.subgraphs for entry in self._entries(arm, unit)]
        if unit is not None:
            tier, why = "compiled", "and settled while compiling"
            if node.path in unit.branches:
                is_staged = unit.program.strategy == "staged" and self._basis.is_exact
                why = f"and {'the host' if is_staged else 'the program'} chooses the branch"
        elif self._disabled or self._basis.decisions:
            tier, why = "eager", "and the host chooses the branch"
        else:
            tier, why = "undecided", "like the graph around it"
        return Entry(f"If '{node.path}'", tier, why, children=children)

    def _loop(self, node: Node, unit: _Unit | None) -> Entry:
        subject, own = f"{node.op_type} '{node.path}'", self._disabled or self._basis.decisions.get(node)
        record = self._basis.records.get(node.path)
        if unit is not None:
            entry = self._compiled(Entry(subject, "compiled", f"in one program with {unit.name}"), node, unit, record)
        elif isinstance(own, Program):
            unit = self._unit(f"'{node.path}'", own)
            entry = self._compiled(Entry(subject, "compiled", "in a program of its own"), node, unit, record)
        elif own is None and (obstacle := self._obstacle(node)):
            tier = "refused" if self._orchestrator.tier == "compiled" else "eager"
            entry = Entry(subject, tier, f"going by types and shapes alone, because {obstacle}")
        elif own is None:
            entry = Entry(subject, "undecided", f"because {self._basis.undecided}")
        elif self._orchestrator.tier == "compiled":
            entry = Entry(subject, "refused", f"because the session was made with tier='compiled', and {own}")
        else:
            entry = Entry(subject, "eager", f"because {own}", self._counted(record))
            if record is not None and record.state is not None:
                entry.values = values.eager(node, record.state, self._is_cuda)
        entry.children = list(self._entries(node.attributes["body"], unit))
        return entry

    def _obstacle(self, loop: Node) -> str | None:
        """What kept the whole graph from compiling, if it lies in this loop. A run tries the loop on its own."""
        whole = self._basis.decisions.get(self._orchestrator.graph)
        if not (self._basis.is_foreseen and isinstance(whole, str)):
            return None
        inside = (loop, *loop.attributes["body"].walk())
        return whole if any(whole.startswith(f"node '{node.path}' (") for node in inside) else None

    def _compiled(self, entry: Entry, node: Node, unit: _Unit, record: LoopRecord | None) -> Entry:
        if (facts := unit.loops.get(node.path)) is None:
            entry.why = "but left out, since the program can never reach it"
            return entry
        entry.why += self._how(unit)
        entry.values = values.compiled(node, facts)
        if any(values.RUN_TIME in row[2] for row in entry.values):
            self._note(f"{values.RUN_TIME} is a dimension that is known only at run time.")
        if not self._basis.is_exact:
            entry.values = [(name, role, spelled, "") for name, role, spelled, _ in entry.values]
        elif facts.kernels is None:
            entry.cost = "Per trip: 0 launches and 0 synchronisations"
            waits = " and one synchronisation" if self._is_cuda else ""
            self._note(f"A whole program costs one launch{waits}, and as much again whenever it pauses.")
        else:
            entry.cost = f"{self._counted(record)}. The body has {plural(facts.kernels, 'kernel')}"
        return entry

    def _counted(self, record: LoopRecord | None) -> str:
        if record is None or not record.trips:
            return "Per trip: not counted until a run makes a trip and finishes the loop"
        launches, waits = (f"{round(count / record.trips, 2):.15g}" for count in (record.launches, record.host_syncs))
        return (
            f"Per trip: {launches} launch{'es' * (launches != '1')} and {waits} synchronisation{'s' * (waits != '1')} "
            f"({record.launches} and {record.host_syncs} in {plural(record.trips, 'trip')} of the latest run)"
        )
