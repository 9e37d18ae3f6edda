"""Scalar replacement: a row's body as scalar statements, for a thread or a vector lane.

Small stages are unrolled, and the buffers that they alone touch become variables. Other stages become loops, and the
other buffers lie side by side for all rows, so that neighbouring rows touch neighbouring elements.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import operations
from cudaep._compiler.lower.expressions import ATOMS, Access, Buffer, Expr, Variable
from cudaep._compiler.lower.places import temporary
from cudaep._compiler.lower.rows.dependence import accesses_of
from cudaep._dtypes import BOOL, FLOAT64, FLOATS, INT64
from cudaep._primitives import Dim, Sym, dims
from cudaep._primitives.reduction import identity

_MOST_UNROLLED_POINTS, _MOST_UNROLLED_OPERATIONS = 256, 4000
_MOST_VARIABLES = 64
"""For one buffer."""
MOST_HOISTED = 32

Point = dict[dims.Atom, Dim]


def is_unrolled(stage: s.Stage) -> bool:
    if not dims.is_static(stage.extents) or math.prod(map(int, stage.extents)) > _MOST_UNROLLED_POINTS:
        return False
    # More results would stay in memory anyway, and GCC takes quadratic time over the addresses of a loop.
    reduced = stage.reduction.axes if stage.reduction else ()
    return math.prod(int(x) for k, x in enumerate(stage.extents) if k not in reduced) <= _MOST_VARIABLES


def can_scalarise(block: s.Block) -> bool:
    """Whether a row's body has only stages that one thread can do, and would not be too long unrolled."""
    work = [x for x in s.every(block) if isinstance(x, s.Parallel)]
    stages = [x for x in work if isinstance(x, s.Stage)]
    unrolled = sum(math.prod(map(int, x.extents)) * operations(x) for x in stages if is_unrolled(x))
    selects = (node for x in stages for node in x.nodes if node.op == "if_less" and not _is_decided(node, x))
    return len(work) == len(stages) and unrolled <= _MOST_UNROLLED_OPERATIONS and not any(selects)


def _is_decided(select: Expr, stage: s.Stage) -> bool:
    return is_unrolled(stage) and not e.variables_of(x.data for x in select.args[:2])


def in_memory(block: s.Block, counts: Mapping[Buffer, Dim]) -> list[Buffer]:
    """Those of a row's own buffers that cannot become variables."""
    found = {x for x, count in counts.items() if not (isinstance(count, int) and count <= _MOST_VARIABLES)}
    for statement in s.every(block):
        is_loop = isinstance(statement, s.Stage) and not is_unrolled(statement)
        for buffer, offset, indirect in accesses_of(statement):
            moves = indirect or e.variables_of([offset]) or (is_loop and isinstance(offset, Sym))
            found |= {buffer} if moves else set()
    return [x for x in counts if x in found]


class Scalariser:
    """The rewriting of one row's body. `counts` are its own buffers, and it is number `row` of `rows`."""

    def __init__(self, block: s.Block, counts: Mapping[Buffer, Dim], row: Dim, rows: Dim) -> None:
        self._row, self._rows = row, rows
        self._spread = {x: temporary(x.dtype, (counts[x], rows)) for x in in_memory(block, counts)}
        self._variables: dict[Buffer, dict[Dim, Variable]] = {x: {} for x in counts if x not in self._spread}
        self.reservations: s.Block = [s.Reserve(new, (counts[old], rows)) for old, new in self._spread.items()]
        """What must come first, for the buffers that stay in memory."""
        self.block = self._block(block)
        assigned = set(s.assigned(self.block))
        unset = [x for elements in self._variables.values() for x in elements.values() if x not in assigned]
        self.block[:0] = [s.Assign(unset, [e.literal(0, x.dtype) for x in unset])] if unset else []

    def _block(self, block: s.Block) -> s.Block:
        scalars: s.Block = []
        for x in block:
            if isinstance(x, s.Stage):
                scalars += self._stage(x)
            elif isinstance(x, s.Assign):
                scalars.append(replace(x, values=self._values(x.values, {})))
            else:
                scalars.append(s.with_blocks(x, self._block) if x.blocks else x)
        return scalars

    def _place(self, access: Access, point: Point) -> Variable | Access:
        buffer, offset = access.buffer, dims.substitute(access.offset, point)
        if buffer in self._variables:
            return self._variables[buffer].setdefault(offset, Variable(buffer.dtype))
        if buffer not in self._spread:
            return access._replace(offset=offset)
        indirect = access.indirect and e.expr("multiply", INT64, [access.indirect, e.index(self._rows)])
        return Access(self._spread[buffer], offset * self._rows + self._row, indirect)

    def _values(self, roots: Sequence[Expr], point: Point) -> list[Expr]:
        def change(node: Expr) -> Expr:
            if node.op == "index":
                return e.index(dims.substitute(node.data, point))
            return _read(self._place(node.access, point)) if node.op == "load" else node

        new = e.rewrite(roots, change)
        return [new[x] for x in roots]

    def _target(self, target: Variable | Access, point: Point) -> Variable | Access:
        if isinstance(target, Variable):
            return target
        indirect = self._values([target.indirect], point)[0] if target.indirect else None
        return self._place(target._replace(indirect=indirect), point)

    def _stage(self, stage: s.Stage) -> s.Block:
        if (reduction := stage.reduction) is None:
            return _nest(stage, range(len(stage.extents)), {}, lambda point: self._point(stage, point, None))
        dtype = reduction.value.dtype
        # A long sum would lose what the other forms keep by summing in runs.
        is_long = reduction.op == "add" and dtype in FLOATS and not is_unrolled(stage)
        total = Variable(FLOAT64 if is_long else dtype)

        def output(point: Point) -> s.Block:
            return [
                s.Assign([total], [e.literal(identity(reduction.op, total.dtype), total.dtype)]),
                *_nest(stage, reduction.axes, point, lambda inner: self._point(stage, inner, total)),
                *_written([(self._target(reduction.target, point), e.apply("cast", dtype, e.variable(total)))], stage),
            ]

        return _nest(stage, [k for k in range(len(stage.extents)) if k not in reduction.axes], {}, output)

    def _point(self, stage: s.Stage, point: Point, total: Variable | None) -> s.Block:
        writes: list[tuple[Variable | Access, Expr]] = []
        for (access, _, combine), value in zip(stage.stores, self._values(stage.values, point), strict=False):
            target = self._target(access, point)
            writes.append((target, e.apply(combine, value.dtype, _read(target), value) if combine else value))
        if total is not None and (reduction := stage.reduction) is not None:
            (term,) = self._values([reduction.value], point)
            writes.append((total, accumulated(reduction._replace(value=term), e.variable(total))))
        return _written(writes, stage)


def accumulated(reduction: s.Reduction, total: Expr) -> Expr:
    """A total with one more of a reduction's terms."""
    term = reduction.value
    if reduction.is_product and term.op == "multiply" and term.dtype == total.dtype and term.dtype in FLOATS:
        return e.apply("fma", total.dtype, *term.args, total)
    return e.apply(reduction.op, total.dtype, total, e.apply("cast", total.dtype, term))


def _nest(stage: s.Stage, axes: Sequence[int], outer: Point, inside: Callable[[Point], s.Block]) -> s.Block:
    """The statements that `inside` gives, at each point of some of a stage's axes."""
    if is_unrolled(stage):
        points = itertools.product(*([(ATOMS[k], at) for at in range(stage.extents[k])] for k in axes))
        return [x for point in points for x in inside(outer | dict(point))]
    counters = {k: Variable(INT64) for k in axes}
    block = inside(outer | {ATOMS[k]: x.as_dim() for k, x in counters.items()})
    for k, counter in reversed(counters.items()):
        extent, now = stage.extents[k], e.variable(counter)
        block.append(s.Assign([counter], [e.apply("add", INT64, now, e.index(1))]))
        condition = e.apply("less", BOOL, now, e.index(extent))
        loop = s.While(condition, block, None, counter, extent, e.magnitude(extent), (), (), trips=extent)
        block = [s.Assign([counter], [e.index(0)]), loop]
    return block


def _read(place: Variable | Access) -> Expr:
    return e.variable(place) if isinstance(place, Variable) else e.load(place)


def _written(writes: Sequence[tuple[Variable | Access, Expr]], stage: s.Stage) -> s.Block:
    """The statements that compute all the values, and then write them all."""
    targets = [x for x, _ in writes if isinstance(x, Variable)]
    values = [value for x, value in writes if isinstance(x, Variable)]
    stores = [s.Store(x, value) for x, value in writes if isinstance(x, Access)]
    block: s.Block = []
    if targets and stores:
        held = [Variable(x.dtype) for x in values]
        block.append(s.Assign(held, values))
        values = list(map(e.variable, held))
    block += [s.Stage((), stores, origins=stage.origins)] if stores else []
    return [*block, s.Assign(targets, values, origins=stage.origins)] if targets else block


def hoist_loads(block: s.Block, trip: Variable, positions: Sequence[Variable]) -> s.Block:
    """The block, with the loads of a row's own parameters before the loop that counts `trip`, which must make one."""
    at, loop = next((k, x) for k, x in enumerate(block) if isinstance(x, s.While) and x.trip is trip)
    written = set().union(*(x.writes for x in s.every(loop.body)))
    held: dict[Expr, Variable] = {}
    for statement in itertools.takewhile(lambda x: not any(isinstance(y, s.Guard) for y in s.every([x])), loop.body):
        for node in (x for x in statement.nodes if x.op == "load" and not x.args and x not in held):
            needs = s.read_by([node])
            if needs.isdisjoint(written) and not needs.isdisjoint(positions) and len(held) < MOST_HOISTED:
                held[node] = Variable(node.dtype)

    def change(node: Expr) -> Expr:
        return e.variable(held[node]) if node in held else node

    s.edit(loop.body, lambda x: x.rewritten(change) if isinstance(x, s.Assign | s.Stage) else x)
    return [*block[:at], s.Assign(list(held.values()), list(held)), *block[at:]] if held else block
