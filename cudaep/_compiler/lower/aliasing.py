"""Which outputs a caller may bind to the very memory of an input."""

from __future__ import annotations

from collections import defaultdict

from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer
from cudaep._compiler.program import Shareable


def shareable(program: s.Block) -> Shareable:
    """An input may be an output's memory if it is done with before that output is first written.

    A program that may yet find an assumption broken is not done with any input, since it would have to start again.
    """
    last_reads: dict[Buffer, int] = {}
    writers: defaultdict[s.Resource, list[int]] = defaultdict(list)
    last_assumption, end = -1, len(program) - 1
    for step, top in enumerate(program):
        for x in s.every([top]):
            last_reads.update((read, step) for read in x.reads if isinstance(read, Buffer) and read.kind == "input")
            for written in () if isinstance(x, s.Reserve) else x.writes:
                writers[written].append(step)
            if isinstance(x, s.Guard) and x.check.message is None:
                last_assumption = step
    found, earliest = Shareable(), {}
    for source, step in sorted(last_reads.items(), key=lambda item: -item[1]):
        found.last_reads[source.position] = source.size, max(step, last_assumption)
        earliest[source.size] = max(step, last_assumption)
    for output in (x for x in program[-1].whole_reads if x.kind == "output"):
        steps = [*writers[output], end]
        found.first_writes[output.position] = output.size, steps[0]
        if earliest.get(output.size, end) < steps[0]:
            found.overwrites.add(steps[0])
        # A copy onto itself is skipped.
        if (origin := _copied_input(program[steps[0]])) is not None and origin.size == output.size:
            step = next(k for k in steps if _copied_input(program[k]) is not origin)
            if found.last_reads[origin.position][1] < step:
                found.copied.add((origin.position, output.position))
                found.overwrites.add(step)
    found.overwrites.discard(end)
    return found


def _copied_input(statement: s.Statement) -> Buffer | None:
    return statement.source if type(statement) is s.Copy and statement.source.kind == "input" else None
