"""What an explanation goes by: the latest run, given feeds, or the declared inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudaep._compiler import Spec, TensorSpec
from cudaep._execution import Decision, LoopRecord, Orchestrator, Raw
from cudaep._graph import Graph, Node

_TYPICAL_SIZE = 64


class Basis(NamedTuple):
    """Unless it `is_exact`, the graph's program stands for those that feeds of particular sizes would get."""

    decisions: Mapping[Graph | Node, Decision]
    records: Mapping[str, LoopRecord]
    note: str | None = None
    undecided: str = "no run has reached it, and its tier depends on the values that reach it"
    is_foreseen: bool = False
    is_exact: bool = True


def is_settled(orchestrator: Orchestrator) -> bool:
    """Whether the graph's tier is known without compiling anything."""
    tiers = orchestrator.tiers
    return not orchestrator.compiles_graph or tiers.disabled is not None or orchestrator.graph in tiers.decisions


def basis_of(orchestrator: Orchestrator, inputs: Sequence[Raw] | None) -> Basis:
    graph, tiers = orchestrator.graph, orchestrator.tiers
    latest = Basis(tiers.decisions, orchestrator.records or {})
    if inputs is None:
        return latest if is_settled(orchestrator) else _declared(orchestrator)
    if not orchestrator.compiles_graph or tiers.disabled:
        return latest
    decision, earlier = tiers.decide(graph, inputs, {}), tiers.decisions.get(graph)
    if decision is earlier or (isinstance(decision, str) and decision == earlier):
        return latest
    return Basis({graph: decision}, {}, "Decided for the given feeds, without a run.", is_foreseen=True)


def _declared(orchestrator: Orchestrator) -> Basis:
    graph, advice = orchestrator.graph, "run the model, or call explain(feeds)"
    specs: list[Spec] = []
    for value in graph.inputs:
        given = value.type
        if value in orchestrator.defaults:
            specs.append(orchestrator.defaults[value])
        elif not given or given.kind != "tensor" or given.optional or given.dtype is None or given.shape is None:
            return Basis(
                {}, {}, undecided=f"the declaration of the input '{value.name}' leaves its form open; {advice}"
            )
        else:
            shape = (_dimension(dim, len(specs), axis) for axis, dim in enumerate(given.shape))
            specs.append(TensorSpec(given.dtype, tuple(shape)))
    named = (dim for spec in specs if isinstance(spec, TensorSpec) for dim in spec.shape if isinstance(dim, str))
    sizes = dict.fromkeys(named, _TYPICAL_SIZE)
    decision = orchestrator.tiers.decide(graph, specs, sizes)
    if not sizes:
        return Basis({graph: decision}, {}, "Decided from the declared inputs, without a run.", is_foreseen=True)
    if isinstance(decision, str):
        note = f"Without the sizes of its inputs the graph does not compile, because {decision}."
        return Basis({}, {}, note, f"the tier depends on the sizes of the inputs; {advice}")
    note = f"Decided from the declared inputs, without a run. The rest depends on their sizes: {advice}."
    return Basis({graph: decision}, {}, note, is_foreseen=True, is_exact=False)


def _dimension(declared: int | str | None, position: int, axis: int) -> int | str:
    if isinstance(declared, int) and declared >= 0:
        return declared
    return f"named {declared}" if declared and isinstance(declared, str) else f"{position} {axis}"
