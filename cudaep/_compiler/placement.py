"""Where a program keeps each loop's values, in the words that `explain` shows, and how it runs the loop."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._compiler.emit.cuda.prices import Chosen
from cudaep._compiler.emit.cuda.staged import Launch, LibraryCall, StagedCode
from cudaep._compiler.emit.persistent import PersistentCode
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Variable, variables_of
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.program import LoopPlacement, Placement


def loops_of(code: PersistentCode | StagedCode, stretches: Sequence[Chosen]) -> dict[str, LoopPlacement]:
    """The placements of the model's loops, by path."""
    on_host = code.on_host if isinstance(code, StagedCode) else None
    staged = {x.trip: x for x in s.every(code.steps) if isinstance(x, s.While)} if isinstance(code, StagedCode) else {}

    def variable(scalar: Variable) -> str:
        return "registers" if on_host is None else "host memory" if scalar in on_host else "device memory"

    def place(loop: s.While, chosen: Chosen) -> LoopPlacement:
        strategy, memory = chosen.strategy, chosen.stretch.memory
        moves: dict[Buffer, set[type]] = {}
        for copy in (x for x in s.every(loop.body) if isinstance(x, s.Copy)):
            moves.setdefault(copy.buffer, set()).add(type(copy))

        def buffer(x: Buffer) -> str:
            kinds = moves.get(x, set())
            how = "copied into" if s.Copy in kinds else "swapped with a second one" if kinds else "updated in place"
            return f"{_memory_of(x, memory, 'buffer' if strategy == 'c' else 'device buffer')}, {how}"

        def value(held: s.LoopValue) -> Placement:
            if held.step is not None:
                counts = f"computed from the trip number, in steps of {held.step}"
                return Placement(held.spec, counts if held.step else "never changes")
            places = (buffer(memory.final(x)) if isinstance(x, Buffer) else variable(x) for x in held.homes)
            return Placement(held.spec, "; ".join(dict.fromkeys(places)) or "nowhere, since nothing needs its elements")

        going = loop.reads - {loop.trip, *variables_of([] if loop.limit is None else [loop.limit])}
        is_read_back = on_host is not None and not going <= on_host
        return LoopPlacement(
            variable(loop.trip),
            "device memory, read through pinned host memory" if is_read_back else variable(loop.trip),
            tuple(map(value, loop.state)),
            tuple(map(value, loop.rows)),
            sum(isinstance(x, Launch | LibraryCall) for x in s.every(staged[loop.trip].body)) if staged else None,
            strategy,
            None if chosen.pricer is None else chosen.pricer.trip(loop),
            chosen.choice,
            loop.by_rows,
        )

    loops = ((x, chosen) for chosen in stretches for x in s.every(chosen.stretch.block) if isinstance(x, s.While))
    return {x.path: place(x, chosen) for x, chosen in loops if x.path is not None}


def _memory_of(buffer: Buffer, memory: Memory, kind: str) -> str:
    if buffer in memory.shared:
        return "shared memory"
    if buffer in memory.slots:
        return f"growing {kind}"
    return "the output's memory" if buffer.kind == "output" else kind
