"""Where a program keeps each loop's values, in the words that `explain` shows, and how it runs the loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudaep._compiler.emit.cuda.prices import Chosen
from cudaep._compiler.emit.cuda.staged import Launch, LibraryCall, StagedCode
from cudaep._compiler.emit.persistent import PersistentCode
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Variable, variables_of
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.program import LoopPlacement, Placement


def loops_of(code: PersistentCode | StagedCode, stretches: Sequence[Chosen]) -> dict[str, LoopPlacement]:
    """The placements of the model's loops, by path."""
    on_host = code.on_host if isinstance(code, StagedCode) else None
    staged = {x.trip: x for x in s.every(code.steps) if isinstance(x, s.While)} if isinstance(code, StagedCode) else {}

    def variable(scalar: Variable) -> str:
        return "registers" if on_host is None else "host memory" if scalar in on_host else "device memory"

    def place(loop: s.While, chosen: Chosen, around: s.While | None = None) -> LoopPlacement:
        strategy, memory = chosen.strategy, chosen.stretch.memory
        sliced = around or loop
        rows = next((x for x in sliced.body if isinstance(x, Rows)), None) if sliced.by_rows else None
        moves: dict[Buffer, set[type]] = {}
        for copy in (x for x in s.every(loop.body) if isinstance(x, s.Copy)):
            moves.setdefault(copy.buffer, set()).add(type(copy))

        def buffer(x: Buffer) -> str:
            kinds = moves.get(x, set())
            how = "copied into" if s.Copy in kinds else "swapped with a second one" if kinds else "updated in place"
            return f"{_memory_of(x, memory, 'buffer' if strategy == 'c' else 'device buffer')}, {how}"

        def home(x: s.Resource) -> str:
            if isinstance(x, Variable):
                return variable(x) if rows is None else "registers"
            return (rows and rows.places.get(x)) or buffer(memory.final(x))

        def value(held: s.LoopValue) -> Placement:
            if held.step is not None:
                counts = f"computed from the trip number, in steps of {held.step}"
                return Placement(held.spec, counts if held.step else "never changes")
            places = map(home, held.homes)
            return Placement(held.spec, "; ".join(dict.fromkeys(places)) or "nowhere, since nothing needs its elements")

        going = loop.reads - {loop.trip, *variables_of([] if loop.limit is None else [loop.limit])}
        is_read_back = on_host is not None and not going <= on_host
        trip = None
        if chosen.pricer is not None:
            trip = chosen.pricer.trip(loop) if rows is None else chosen.pricer.trip_of_row(rows, loop.path)
        return LoopPlacement(
            home(loop.trip),
            "device memory, read through pinned host memory" if is_read_back and not rows else home(loop.trip),
            tuple(map(value, loop.state)),
            tuple(map(value, loop.rows)),
            sum(isinstance(x, Launch | LibraryCall) for x in s.every(staged[sliced.trip].body)) if staged else None,
            strategy,
            trip,
            chosen.choice,
            sliced.by_rows,
        )

    found: dict[str, LoopPlacement] = {}
    for loop, chosen in (
        (x, part) for part in stretches for x in s.every(part.stretch.block) if isinstance(x, s.While)
    ):
        inside = (x for rows in loop.body if isinstance(rows, Rows) for x in s.every(rows.body))
        found |= {x.path: place(x, chosen, loop) for x in inside if isinstance(x, s.While) and x.path is not None}
        found |= {} if loop.path is None else {loop.path: place(loop, chosen)}
        if (inner := loop.collapsed) is not None and inner.path is not None:
            found[inner.path] = place(replace(inner, path=loop.path), chosen, loop)
    return found


def _memory_of(buffer: Buffer, memory: Memory, kind: str) -> str:
    if buffer in memory.shared:
        return "shared memory"
    if buffer in memory.slots:
        return f"growing {kind}"
    return "the output's memory" if buffer.kind == "output" else kind
