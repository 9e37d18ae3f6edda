"""Unroll and jam: stages that share their long axes become one stage over those, with the short axes written out.

This is for a loop whose rows meet on every trip, as in a condition over all of them. Between two meetings a row's few
numbers then stay in registers, and no thread waits for another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from cudaep._compiler.lower import costs, ranges
from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import AXES, Access, Buffer, Expr, Variable
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.rows.dependence import keeps_to_row
from cudaep._compiler.lower.rows.scalarising import accumulated
from cudaep._primitives import Dim, Shape, dims

_LONGEST_SHORT_AXIS, _MOST_POINTS, _FEWEST_ROWS = 8, 64, 64
_MOST_OPERATIONS = 1500
_SHUFFLED_STRIDES = (0, 1, 2, 3, 4, 8, 16)
"""GCC takes rows of these lengths apart in registers. With any other, a loop stays scalar or spills."""


def unroll_and_jam(program: s.Block, is_gpu: bool) -> None:
    """Join the stages of each loop's blocks that differ only in their short axes."""
    loops = [x for x in s.every(program) if isinstance(x, s.While)]
    blocks = {id(block): block for loop in loops for x in s.every([loop]) for block in x.blocks}
    if not any(_short_axes(stage) for loop in loops for stage in filter(None, map(s.stage_of, s.every(loop.body)))):
        return
    liveness = Liveness(program)
    for block in blocks.values():
        block[:] = _jammed(block, liveness, is_gpu)
    used = set().union(*(x.reads | x.writes for x in s.every(program) if not isinstance(x, s.Reserve)))
    s.edit(program, lambda x: None if isinstance(x, s.Reserve) and x.buffer not in used else x)


def _short_axes(stage: s.Stage) -> list[int]:
    return [k for k, x in enumerate(stage.extents) if isinstance(x, int) and x <= _LONGEST_SHORT_AXIS]


def _jammed(block: s.Block, liveness: Liveness, is_gpu: bool) -> Iterator[s.Statement]:
    jam = _Jam(())
    for statement in list(block):
        stage = s.stage_of(statement)
        stage = stage if stage is None or is_gpu or _vectorises(stage) else None
        if stage is not None and (longer := jam.joined(statement, stage)) is not None:
            jam = longer
        elif stage is not None and (new := _Jam(_rows(stage)).joined(statement, stage)) is not None:
            yield from jam.statements(liveness)
            jam = new
        else:
            if statement.blocks or isinstance(statement, s.Deliver) or jam.must_precede(statement):
                yield from jam.statements(liveness)
                jam = _Jam(())
            yield statement
    yield from jam.statements(liveness)


def _vectorises(stage: s.Stage) -> bool:
    """Whether a C compiler could give a stage's rows to vector lanes, with its short axes written out."""
    long = [k for k in range(len(stage.extents)) if k not in _short_axes(stage)]
    return any(all(x.stride(k) in _SHUFFLED_STRIDES for x in (*stage.loads, *stage.targets)) for k in long)


def _rows(stage: s.Stage) -> Shape:
    return tuple(x for k, x in enumerate(stage.extents) if k not in _short_axes(stage))


@dataclass
class _Jam:
    """Stages over the same `rows`, and the one stage that they make."""

    rows: Shape
    members: s.Block = field(default_factory=list)
    stored: dict[Access, Expr] = field(default_factory=dict)
    loaded: set[Access] = field(default_factory=set)
    reduction: s.Reduction | None = None
    operations: int = 0

    def must_precede(self, statement: s.Statement) -> bool:
        return any(
            not (x.writes.isdisjoint(statement.reads | statement.writes) and x.reads.isdisjoint(statement.writes))
            for x in self.members
        )

    def joined(self, statement: s.Statement, stage: s.Stage) -> _Jam | None:
        """These stages and one more, unless that does not fit or needs another row's results."""
        short = _short_axes(stage)
        points = math.prod(int(stage.extents[k]) for k in short)
        operations = self.operations + points * costs.operations(stage)
        is_wide = _rows(stage) == self.rows and e.magnitude(dims.product(self.rows)) >= _FEWEST_ROWS
        if not is_wide or not 0 < points <= _MOST_POINTS or operations > _MOST_OPERATIONS or not self._takes(stage):
            return None
        jam = _Jam(
            self.rows, [*self.members, statement], dict(self.stored), set(self.loaded), self.reduction, operations
        )
        long = (k for k in range(len(stage.extents)) if k not in short)
        renumbered: dict[int, Dim] = {k: AXES[j] for j, k in enumerate(long)}
        totals: dict[Access | Variable, Expr] = {}
        for point in itertools.product(*(range(stage.extents[k]) for k in short)):
            jam._add(ranges.restricted(stage, {}, renumbered | dict(zip(short, point, strict=True))), totals)
        for target, total in totals.items():
            if isinstance(target, Access):
                jam.stored[target] = total
            elif stage.reduction is not None:
                jam.reduction = s.Reduction(stage.reduction.op, tuple(range(len(self.rows))), total, target)
        return jam if jam._keeps_rows_apart() else None

    def _takes(self, stage: s.Stage) -> bool:
        short, reduction = set(_short_axes(stage)), stage.reduction
        if not short.issuperset(stage.serial) or stage.scatters:
            return False
        if self.reduction is not None and (self.reduction.target in stage.reads or stage.kills):
            return False
        return reduction is None or isinstance(reduction.target, Variable) or short.issuperset(reduction.axes)

    def _add(self, point: s.Stage, totals: dict[Access | Variable, Expr]) -> None:
        """Take in a stage at one point of its short axes."""
        self.loaded.update(x for x in point.loads if x not in self.stored)
        point = point.rewritten(lambda node: self.stored.get(node.access, node) if node.op == "load" else node)
        self.stored.update((x.access, x.value) for x in point.stores)
        if (reduction := point.reduction) is not None:
            earlier = totals.get(reduction.target)
            totals[reduction.target] = reduction.value if earlier is None else accumulated(reduction, earlier)

    def _keeps_rows_apart(self) -> bool:
        """Whether a buffer that is both loaded and stored is so only within each row, and at plainly known places."""
        firsts: dict[Buffer, Access] = {x.buffer: x for x in self.stored}
        read = {x.buffer for x in self.loaded}
        for access in (x for x in (*self.loaded, *self.stored) if x.buffer in firsts):
            first = firsts[access.buffer]
            if access.indirect or not isinstance(access.offset - first.offset, int):
                return False
            if access.buffer not in read and len(self.members) == 1:
                continue
            strides = ((k, first.stride(k), extent) for k, extent in enumerate(self.rows))
            if not all(keeps_to_row(access.offset, self.rows, AXES[k], *rest) for k, *rest in strides):
                return False
        return True

    def statements(self, liveness: Liveness) -> s.Block:
        if len(self.members) < 2 or not any(map(_short_axes, filter(None, map(s.stage_of, self.members)))):
            return self.members
        live = set(liveness.members(liveness.after[self.members[-1]]))
        stores = [s.Store(access, value) for access, value in self.stored.items() if access.buffer in live]
        stage = s.Stage(self.rows, stores, self.reduction, origins=s.origins_of(self.members))
        return [stage] if stores or self.reduction else []
