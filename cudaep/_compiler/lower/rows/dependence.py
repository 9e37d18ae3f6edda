"""Dependence analysis: the axes along which a loop's stages never mix, and the loops whose trips never do.

A buffer has a row axis if each element belongs to the row `offset // stride % extent`, and every access keeps to the
row that it is made for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ATOMS, AXES, Access, Buffer, Variable
from cudaep._compiler.lower.liveness import Liveness
from cudaep._primitives import Dim, Shape, Sym, dims


class Body:
    """A loop's body without its reservations and its library calls, and what it does with memory and variables.

    `reserved` has the shapes of the buffers that got their room before the loop.
    """

    def __init__(self, loop: s.While, liveness: Liveness, reserved: Mapping[Buffer, Shape]) -> None:
        self.loop, self._reserved = loop, reserved
        self.block = _plain(loop.body)
        self.statements = list(s.every(self.block))
        self.stages = [x for x in self.statements if isinstance(x, s.Stage)]
        self.copies = [x for x in self.statements if isinstance(x, s.Copy)]
        self.guards = [x for x in self.statements if isinstance(x, s.Guard)]
        self.loaded = {node.access.buffer for x in self.statements for node in x.nodes if node.op == "load"}
        self.written: dict[s.Resource, None] = {}
        self.sizes: defaultdict[Buffer, list[Shape]] = defaultdict(list)
        """The shapes for which each buffer is reserved."""
        for x in s.every(loop.body):
            self.written |= dict.fromkeys(_written_by(x))
            if isinstance(x, s.Reserve | s.Copy):
                self.sizes[x.buffer].append(x.shape)
        self.buffers = [x for x in self.written if isinstance(x, Buffer)]
        self.at_top = set(liveness.members(liveness.at_top[loop]))
        self.after = set(liveness.members(liveness.after[loop]))
        lasting = [x for x in self.written if x in self.at_top or x in self.after]
        self.carried_buffers = [x for x in lasting if isinstance(x, Buffer)]
        carried = [x for x in lasting if isinstance(x, Variable) and x not in loop.reads and x is not loop.trip]
        self.steps = {x: step for x in carried if (step := self._step(x)) is not None}
        """The carried variables that only count, such as a node's draws."""
        self.carried = [x for x in carried if x not in self.steps]

    def _step(self, scalar: Variable) -> int | None:
        first, *others = (x for x in self.statements if scalar in x.writes)
        if others or first not in self.block or not isinstance(first, s.Assign):
            return None
        value = first.values[first.targets.index(scalar)]
        step = value.data - scalar.as_dim() if value.op == "index" else None
        return step if isinstance(step, int) else None

    def is_invariant(self, given: Iterable[Dim]) -> bool:
        return self.written.keys().isdisjoint(e.variables_of(given))

    def count(self, buffer: Buffer) -> Dim | None:
        """The number of a written buffer's elements, if that is the same on every trip."""
        if buffer.size is not None:
            return buffer.size // buffer.dtype.itemsize
        earlier = [self._reserved[buffer]] if buffer in self._reserved else []
        counts = {dims.product(shape) for shape in self.sizes[buffer] or earlier}
        return counts.pop() if len(counts) == 1 and self.is_invariant(counts) else None

    def known_count(self, buffer: Buffer) -> Dim:
        count = self.count(buffer)
        assert count is not None
        return count

    def appended(self, buffer: Buffer) -> Shape | None:
        """The shape of a row of a buffer that grows by one on each trip, as a scan output does."""
        shapes = self.sizes[buffer]
        is_extended = any(isinstance(x, s.Reserve) and x.buffer is buffer and not x.fresh for x in self.loop.body)
        if not is_extended or len(set(shapes)) != 1 or any(buffer in (x.buffer, x.source) for x in self.copies):
            return None
        row = shapes[0][1:]
        return row if shapes[0][:1] == (self.loop.trip.as_dim() + 1,) and self.is_invariant(row) else None

    def accesses(self) -> Iterable[tuple[s.Statement, Access]]:
        """Each access of a written buffer by its address, with its statement."""
        for x in self.statements:
            yield from ((x, access) for access in accesses_of(x) if access.buffer in self.written)


def note_reservations(statement: s.Statement, reserved: dict[Buffer, Shape], in_shapes: set[Variable]) -> None:
    """Keep up the shapes that buffers are known to be `reserved` for, so that they hold in and after a statement.

    `in_shapes` collects the variables of those shapes, so that writing any other costs no search.
    """
    for x in s.every([statement]):
        if isinstance(x, s.Reserve | s.Copy) and reserved.get(x.buffer) != x.shape:
            reserved.pop(x.buffer, None)
        if not in_shapes.isdisjoint(x.writes):
            for buffer in [key for key, shape in reserved.items() if not x.writes.isdisjoint(e.variables_of(shape))]:
                del reserved[buffer]
    if isinstance(statement, s.Reserve | s.Copy) and statement.buffer.size is None:
        reserved[statement.buffer] = statement.shape
        in_shapes.update(e.variables_of(statement.shape))


def accesses_of(statement: s.Statement) -> list[Access]:
    targets = statement.targets if isinstance(statement, s.Stage) else []
    return [*targets, *(node.access for node in statement.nodes if node.op == "load")]


def _written_by(statement: s.Statement) -> Sequence[s.Resource]:
    """What a statement writes, in an order that depends on the program alone."""
    if isinstance(statement, s.Assign):
        return statement.targets
    stage = s.stage_of(statement)
    return [*(x.buffer for x in stage.targets), *stage.kills] if stage else list(statement.writes)


def _plain(block: s.Block) -> s.Block:
    kept = (x for x in block if not isinstance(x, s.Reserve))
    return [s.with_blocks(x, _plain) if x.blocks else s.stage_of(x) or x for x in kept]


def split(offset: Dim, period: Dim) -> tuple[Dim, Dim]:
    """The terms of an offset that are multiples of `period`, divided by that, and the rest."""
    quotients: list[Dim | None] = []
    for monomial, factor in dims.terms(offset).items():
        if not monomial and isinstance(period, int) and period:
            quotients.append(factor // period)
        else:
            quotients.append(dims.exact_quotient(dims.from_terms({monomial: factor}), period) if period != 0 else 0)
    whole = dims.total(x for x in quotients if x is not None)
    return whole, offset - whole * period


def _lies_within(offset: Dim, extents: Shape, size: Dim) -> bool:
    """Whether an offset is in [0, size) at every point of a stage."""
    points = {ATOMS[k]: dims.symbol(0, max(x - 1, 0)) for k, x in enumerate(extents) if isinstance(x, int)}
    least = most = dims.substitute(offset, points)
    for k, extent in enumerate(extents):
        if isinstance(extent, Sym):
            step = dims.coefficient(most, ATOMS[k])
            if dims.bounds(step)[0] < 0:
                return False
            least, most = least - step * AXES[k], most + step * (extent - 1 - AXES[k])
    # An offset in memory never wraps, though `dims.less` must allow for that with a size that is fed.
    return dims.bounds(least)[0] >= 0 and dims.bounds(size - most)[0] > 0


def keeps_to_row(offset: Dim, extents: Shape, row: Sym, stride: Dim, rows: Dim) -> bool:
    """Whether at every point of a stage an offset lies in that point's `row`, of so many at this `stride`."""
    rest = offset - row * stride
    return dims.symbols(rest).isdisjoint(row.symbols) and _lies_within(split(rest, stride * rows)[1], extents, stride)


@dataclass
class RowAxis:
    """An axis along which a loop's rows never mix: which axis of each stage it is, and its stride in each buffer.

    A stage that lacks it does the same for every row, and a buffer with a stride of 0 holds the same for every row.
    """

    extent: Dim
    axes: dict[s.Stage, int] = field(default_factory=dict)
    strides: dict[Buffer, Dim] = field(default_factory=dict)

    def decides(self, guard: s.Guard) -> bool:
        """Whether a check is on each row's own values."""
        return any(not stage.kills.isdisjoint(guard.reads) for stage in self.axes)


def row_axes(body: Body) -> list[RowAxis]:
    """The row axes of the largest stage that writes a carried buffer, from the outermost in memory."""
    seeds = [x for x in body.stages if x.targets and not x.writes.isdisjoint(body.carried_buffers)]
    seeds += [x for x in body.stages if any(copy.source in x.writes for copy in body.copies)]
    others = (x for x in body.statements if not isinstance(x, s.Stage))
    if not seeds or any(isinstance(x, s.Parallel) or (isinstance(x, s.If) and x.is_rare) for x in others):
        return []
    seed, found = max(seeds, key=lambda x: e.magnitude(dims.product(x.extents))), list[RowAxis]()
    search = _Search(body)
    for k in sorted(range(len(seed.extents)), key=lambda k: -e.magnitude(seed.targets[0].stride(k))):
        rows = seed.extents[k]
        if not body.is_invariant([rows]) or (axis := search.extended(RowAxis(rows), seed, k)) is None:
            continue
        # State that the seed never touches may have the same rows.
        for stage, other in ((x, j) for x in seeds for j, extent in enumerate(x.extents) if extent == rows):
            axis = axis if stage in axis.axes else search.extended(axis, stage, other) or axis
        if all(earlier.axes.get(stage) != j for earlier in found for stage, j in axis.axes.items()):
            found.append(axis)
    return found


class _Search:
    """The propagation of a row axis from stages to the buffers that they touch, and on to other stages."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._by_buffer: defaultdict[Buffer, list[tuple[s.Statement, Access]]] = defaultdict(list)
        self._by_stage: defaultdict[s.Statement, list[Access]] = defaultdict(list)
        for statement, access in body.accesses():
            self._by_buffer[access.buffer].append((statement, access))
            self._by_stage[statement].append(access)

    def extended(self, known: RowAxis, stage: s.Stage, axis: int) -> RowAxis | None:
        """The row axis that also has this axis of this stage, unless rows would then mix."""
        found = RowAxis(known.extent, dict(known.axes), dict(known.strides))
        stages, buffers = [(stage, axis)], list[tuple[Buffer, Dim]]()
        while stages or buffers:
            if buffers:
                buffer, stride = buffers.pop()
                if buffer not in found.strides:
                    found.strides[buffer] = stride
                    pairs = ((x.buffer, x.source) for x in self._body.copies)
                    buffers += [(x, stride) for pair in pairs if buffer in pair for x in pair]
                    if (users := self._users(buffer, stride, found.extent)) is None:
                        return None
                    stages += users
                if found.strides[buffer] != stride:
                    return None
            else:
                stage, axis = stages.pop()
                if stage not in found.axes:
                    found.axes[stage] = axis
                    if not self._is_parallel(stage, axis):
                        return None
                    buffers += [(x.buffer, x.stride(axis)) for x in self._by_stage[stage]]
                if found.axes[stage] != axis:
                    return None
        return found

    def _users(self, buffer: Buffer, stride: Dim, rows: Dim) -> list[tuple[s.Stage, int]] | None:
        """The stages that touch a buffer, each with its row axis, unless one strays from its row."""
        users = []
        for stage, access in self._by_buffer[buffer] if stride != 0 else ():
            is_steady = dims.bounds(stride)[0] >= 0 and self._body.is_invariant([stride])
            if not isinstance(stage, s.Stage) or access.indirect or not is_steady:
                return None
            axes = (k for k, extent in enumerate(stage.extents) if extent == rows and access.stride(k) == stride)
            axis = next((k for k in axes if keeps_to_row(access.offset, stage.extents, AXES[k], stride, rows)), None)
            if axis is None:
                return None
            users.append((stage, axis))
        return users

    def _is_parallel(self, stage: s.Stage, axis: int) -> bool:
        if axis in stage.serial or any(target.stride(axis) == 0 for target in stage.targets):
            return False
        if stage.reduction is None or axis not in stage.reduction.axes:
            return True
        target = stage.reduction.target
        if not isinstance(target, Variable) or target in self._body.at_top | self._body.after:
            return False
        return self._only_ends_loop(target) if target is self._body.loop.activity else self._is_range(stage, target)

    def _only_ends_loop(self, activity: Variable) -> bool:
        body, derived = self._body, {activity}
        for statement in body.statements:
            if isinstance(statement, s.Assign):
                derived |= statement.derived_from(derived)
            elif not derived.isdisjoint(statement.reads):
                return False
        return derived & (body.at_top | body.after) <= {body.loop.going}

    def _is_range(self, stage: s.Stage, extreme: Variable) -> bool:
        """Whether a reduction only serves a check that holds for the whole if it holds for each row."""
        assert stage.reduction is not None
        readers = [x for x in self._body.statements if extreme in x.reads]
        if stage.reduction.op not in ("minimum", "maximum") or extreme.symbol is None:
            return False
        side = int(stage.reduction.op == "maximum")
        return all(isinstance(x, s.Guard) and _bounds_it(x.check.condition, extreme.symbol, side) for x in readers)


def _bounds_it(condition: Dim, extreme: Sym, side: int) -> bool:
    """Whether a condition says no more of `extreme` than that it is not beyond some bounds, on that `side`."""
    if not isinstance(condition, Sym) or condition.symbols.isdisjoint(extreme.symbols):
        return True
    if condition.atom is not None:
        return condition.atom.op == "minimum" and all(_bounds_it(x, extreme, side) for x in condition.atom.args)
    beyond = negated.atom if isinstance(negated := dims.negate(condition), Sym) else None
    if beyond is None or beyond.op != "less" or beyond.args[side] != extreme:
        return False
    return dims.symbols(beyond.args[1 - side]).isdisjoint(extreme.symbols)


def carries_only_memory(body: Body) -> bool:
    """Whether one trip can reach another only through the elements that it stores."""
    loop, shared = body.loop, set(body.carried_buffers)
    if loop.going is not None or loop.limit is None or body.carried:
        return False
    if any(body.count(x) is None and (x not in shared or body.appended(x) is None) for x in body.buffers):
        return False
    whole = (x for x in body.statements if not isinstance(x, s.Stage | s.Assign))
    return all(shared.isdisjoint(x.reads | x.writes) for x in whole)


def is_map(body: Body) -> bool:
    """Whether no trip depends on another: the loop carries only counters, and each trip has its part of the rest."""
    loop, shared = body.loop, set(body.carried_buffers)
    if loop.limit is None or not carries_only_memory(body):
        return False
    trip, strides = loop.trip.as_dim(), dict[Buffer, Dim]()
    for statement, access in (pair for pair in body.accesses() if pair[1].buffer in shared):
        stride = dims.coefficient(access.offset, loop.trip.as_atom())
        is_steady = body.is_invariant([stride]) and dims.symbols(stride).isdisjoint(ATOMS)
        if access.indirect or not is_steady or stride == 0 or strides.setdefault(access.buffer, stride) != stride:
            return False
        extents = statement.extents if isinstance(statement, s.Stage) else ()
        if not keeps_to_row(access.offset, extents, trip, stride, loop.limit):
            return False
    return True
