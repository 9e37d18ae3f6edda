"""The parts of a program that a profile tells apart."""

from __future__ import annotations

from collections.abc import Iterator

from cudaep._compiler.lower import statements as s
from cudaep._compiler.program import Section


def _kind_of(statement: s.Statement) -> str:
    """What a profile calls a statement: "stage", "copy" or "scalars"."""
    stage = s.stage_of(statement)
    if isinstance(statement, s.Parallel) if stage is None else (stage.extents or stage.reduction):
        return "stage"
    return "copy" if type(statement) is s.Copy else "scalars"


def divide(block: s.Block, loop: str | None = None, is_body: bool = False) -> Iterator[tuple[s.Statement, Section]]:
    """Each section with its first statement. It lasts until the program reaches another.

    Reading a clock costs more than a scalar operation, so scalar work that stands together is one section.
    """
    scalars: s.Block = []

    def flush(always: bool = False) -> Iterator[tuple[s.Statement, Section]]:
        if scalars and ((origins := s.origins_of(s.every(scalars))) or always):
            yield scalars[0], Section("scalars", loop, origins)
        scalars.clear()

    for statement in block:
        if not any(isinstance(x, s.While) or _kind_of(x) != "scalars" for x in s.every([statement])):
            scalars.append(statement)
            continue
        yield from flush()
        if isinstance(statement, s.While):
            yield from divide(statement.body, statement.path or loop, is_body=True)
        elif isinstance(statement, s.If):
            for arm in statement.arms:
                yield from divide(arm, loop)
        else:
            yield statement, Section(_kind_of(statement), loop, statement.origins)
    yield from flush(always=is_body and len(scalars) == len(block))
