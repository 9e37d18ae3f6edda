"""Where a program keeps each loop's values, in the words that `explain` shows."""

from __future__ import annotations

from cudaep._compiler.emit.cuda.launch import Launch
from cudaep._compiler.emit.cuda.staged import Staged
from cudaep._compiler.emit.persistent import Persistent
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.program import RUN_TIME, LoopPlacement, Placement, SequenceSpec, Spec, TensorSpec
from cudaep._compiler.trace import forms
from cudaep._compiler.trace.ir import Held, Op, sources
from cudaep._primitives import Datum, StackedSequence, TensorSequence


def spec_of(datum: Datum) -> Spec:
    """The type of a traced value."""
    items = tuple(
        TensorSpec(x.dtype, tuple(d if isinstance(d, int) else RUN_TIME for d in x.shape)) for x in forms.leaves(datum)
    )
    if isinstance(datum, TensorSequence):
        return SequenceSpec(datum.dtype, items, isinstance(datum, StackedSequence))
    return items[0] if items else None


def loops_of(strategy: str, code: Persistent | Staged, lowered: s.Lowered, memory: Memory) -> dict[str, LoopPlacement]:
    """The placements of the model's loops, by path."""
    on_host = code.on_host if isinstance(code, Staged) else None
    staged = {x.traced: x for x in s.every(code.steps) if isinstance(x, s.While)} if isinstance(code, Staged) else {}

    def variable(op: Op) -> str:
        return "registers" if on_host is None else "host memory" if op in on_host else "device memory"

    def place(loop: s.While) -> LoopPlacement:
        moves: dict[Buffer, set[type]] = {}
        for copy in (x for x in s.every(loop.body) if isinstance(x, s.Copy)):
            moves.setdefault(copy.buffer, set()).add(type(copy))

        def buffer(x: Buffer) -> str:
            kinds = moves.get(x, set())
            how = "copied into" if s.Copy in kinds else "swapped with a second one" if kinds else "updated in place"
            return f"{_memory_of(x, memory, 'buffer' if strategy == 'c' else 'device buffer')}, {how}"

        def value(held: Held) -> Placement:
            spec = spec_of(held.value)
            if held.step is not None:
                counts = f"computed from the trip number, in steps of {held.step}"
                return Placement(spec, counts if held.step else "never changes")
            homes = {carry.inner: loop.homes[carry.inner] for carry in held.carries if carry.inner in loop.homes}
            places = (variable(op) if home is None else buffer(memory.final(home)) for op, home in homes.items())
            return Placement(spec, "; ".join(dict.fromkeys(places)) or "nowhere, since nothing needs its elements")

        going = loop.reads - {loop.trip, *sources([] if loop.limit is None else [loop.limit])}
        is_read_back = on_host is not None and not going <= on_host
        return LoopPlacement(
            variable(loop.trip),
            "device memory, read through pinned host memory" if is_read_back else variable(loop.trip),
            tuple(map(value, loop.traced.state)),
            tuple(map(value, loop.traced.collected)),
            sum(isinstance(x, Launch) for x in s.every(staged[loop.traced].body)) if staged else None,
        )

    return {x.path: place(x) for x in s.every(lowered.block) if isinstance(x, s.While) and x.path is not None}


def _memory_of(buffer: Buffer, memory: Memory, kind: str) -> str:
    if buffer in memory.near:
        return "shared memory"
    if buffer in memory.slots:
        return f"growing {kind}"
    return "the output's memory" if buffer.kind == "output" else kind
