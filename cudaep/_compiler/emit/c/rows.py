"""Independent rows in C. Groups go to the host's threads, and a group of scalar rows runs across vector lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Define, Parameters, StageCode
from cudaep._compiler.emit.nest import Lines, braced, break_unless, counting
from cudaep._compiler.emit.rows import GroupEmitter
from cudaep._compiler.emit.scalars import ExpressionWriter, stored_name, type_name
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.costs import CYCLES_WORTH_THREADS
from cudaep._compiler.lower.expressions import Buffer, Expr, Variable, index, walk
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._devices import cancellation
from cudaep._dtypes import BOOL
from cudaep._primitives import Dim, dims


def rows(statement: Rows, used: Parameters, define: Define) -> StageCode:
    """The function of a `Rows`."""
    emitter = (_LaneEmitter if statement.worker == "lane" else _CoreEmitter)(statement, used, define)
    body, groups = emitter.group(), emitter.outer(statement.groups)
    is_long = dims.all_of(statement.expected * statement.groups >= CYCLES_WORTH_THREADS, statement.groups > 1)
    if is_long is False:
        return StageCode(braced(counting("group", groups), body))
    # Neighbouring rows often take like times, so every part gets some from everywhere.
    return StageCode(braced(counting("group", groups, "part", "parts"), body), emitter.outer(is_long))


class _CoreEmitter(GroupEmitter):
    """The code of a group whose stages are vectorised along their own axes."""

    def __init__(self, rows: Rows, used: Parameters, define: Define) -> None:
        super().__init__(rows, used)
        self._define = define

    def parallel(self, statement: s.Parallel) -> Lines:
        name, used = self._define(statement)
        call = f"{name}({', '.join([*map(self.pointer, used.buffers), *map(self.variable, used.scalars)])});"
        return ["".join(f"{self.names[x]} = " for x in statement.kills if isinstance(x, Variable)) + call]

    def local_array(self, name: str, buffer: Buffer, length: Dim) -> str:
        return f"_Alignas(64) {stored_name(buffer.dtype)} {name}[{length}];"

    def copy(self, to: str, source: str, length: Dim) -> Lines:
        return [f"memcpy({to}, {source}, {length} * sizeof *{to});"]


class _Mask(NamedTuple):
    """The array that says which lanes are active, and the variable that counts them. With no array, all are."""

    name: str | None
    size: str


Tail = Callable[[ExpressionWriter], Lines]
"""What each lane does at the end of a run of statements."""


class _LaneEmitter(_CoreEmitter):
    """The code of a group that has a row in each vector lane.

    Statements that follow each other are one vectorised loop over the lanes. A variable that varies among them is an
    array where it outlasts such a loop. Under a condition that varies, the other lanes are masked.
    """

    def __init__(self, rows: Rows, used: Parameters, define: Define) -> None:
        super().__init__(rows, used, define)
        self._row = rows.positions[-1]
        self._varying = self._find_varying()
        self._arrays = [x for x in rows.lasting if x in self._varying and x is not self._row]
        self._mask, self._masks = _Mask(None, "lanes"), list[_Mask]()
        self._pending: s.Block = []

    def _find_varying(self) -> set[s.Resource]:
        """The variables that may differ among the lanes that go on to read them."""
        varying: set[s.Resource] = {self._row}
        statements, liveness, known = list(s.every(self.rows.body)), self.liveness, 0
        while len(varying) > known:
            known = len(varying)
            for x in statements:
                if isinstance(x, s.Assign):
                    varying |= x.derived_from(varying)
                elif x.blocks and not varying.isdisjoint(x.reads):
                    # Both arms are run, so the second must still find what the first has overwritten.
                    live = liveness.after[x] | (liveness.before(x) if isinstance(x, s.If) else 0)
                    varying |= set(liveness.members(live)).intersection(s.assigned([x]))
        return varying

    def _varies(self, values: Sequence[Expr]) -> bool:
        return not self._varying.isdisjoint(s.read_by(walk(values)))

    def declaration(self, scalar: Variable, value: str) -> str:
        if scalar in self._arrays:
            return f"_Alignas(64) {_lane_type(scalar)} {self.names[scalar]}[{self.rows.tile}];"
        return super().declaration(scalar, value) if scalar not in self._varying or scalar is self._row else ""

    def declarations(self) -> Lines:
        rows, tile = self.rows, self.rows.tile
        left = f"{self.outer(rows.start + rows.extents[-1])} - {self.names[self._row]}"
        is_whole = isinstance(rows.extents[-1], int) and rows.extents[-1] % tile == 0
        lines = [
            *filter(None, super().declarations()),
            f"int lanes = {tile if is_whole else f'minimum({tile}, {left})'};",
        ]
        return lines + [f"_Alignas(64) int {x.name}[{tile}]; int {x.size} = 0;" for x in self._masks]

    def start(self, resume: Lines) -> Lines:
        rows = self.rows
        given = {x: self.used.variable(x) for x in self.names if x in rows.given}
        again = [f"{self.names[x]} = {value};" for x, value in given.items() if x not in self._varying]
        filled = [f"{self.names[x]}[lane] = {given.get(x, 0)};" for x in self._arrays]
        lines = braced(f"for (int lane = 0; lane < {rows.tile}; lane++)", filled) if filled else []
        return ["again:;", *resume, *again, *lines] if rows.guards else [*resume, *lines]

    def finish(self) -> Lines:
        tally = self.rows.records and self.rows.records.tally
        if not tally:
            return self._flush()
        return self._flush(lambda writer: [f"tally = maximum(tally, {writer.value(tally)});"], [tally], "max:tally")

    def block(self, block: s.Block) -> Lines:
        lines: Lines = []
        for statement in block:
            cancellation.poll()
            if isinstance(statement, s.Guard):
                lines += self._guard(statement)
            elif isinstance(statement, s.If):
                lines += self._if(statement)
            elif isinstance(statement, s.While):
                lines += self._while(statement)
            else:
                self._pending.append(statement)
        return lines + self.charge(block)

    def _lane_writer(self, values: Sequence[Expr]) -> ExpressionWriter:
        """A writer for one lane, in which a masked lane loads nothing from an address of its own."""
        writer = ExpressionWriter(self._in_lane, self.pointer, self.used.own_functions)
        held = writer.held = {}
        for node in (x for x in walk(values) if self._mask.name and x.op == "load" and self._varies([x])):
            held[node.access] = f"(is_active ? {writer.element(node.access)} : 0)"
        return writer

    def _in_lane(self, scalar: Variable) -> str:
        if scalar is self._row:
            return f"({self.names[scalar]} + lane)"
        return f"l{self.names[scalar]}" if scalar in self.names else self.used.variable(scalar)

    def _copies(self, wanted: set[s.Resource]) -> Lines:
        """The declarations of a lane's copies of some variables."""
        lines = [f"const bool is_active = {self._mask.name}[lane];"] if self._mask.name else []
        for x, name in ((x, name) for x, name in self.names.items() if x in wanted and x is not self._row):
            value = f"{name}[lane]" if x in self._arrays else "0" if x in self._varying else name
            lines.append(f"{type_name(x.dtype)} l{name} = {value};")
        return lines

    def _flush(self, tail: Tail | None = None, values: Sequence[Expr] = (), reduction: str = "") -> Lines:
        """The pending statements and a tail that reads `values`, as a loop over the lanes."""
        run, self._pending = self._pending, []
        written = {x for statement in run for x in statement.kills}
        body = self._copies(written.union(s.read_by(walk(values)), *(x.reads for x in run)))
        uniform: Lines = []
        for statement in run:
            writer = self._lane_writer(statement.expressions)
            if isinstance(statement, s.Stage):
                stores = [f"{writer.element(x.access)} = {writer.value(x.value)};" for x in statement.stores]
                body += braced("", writer.lines + (braced("if (is_active)", stores) if self._mask.name else stores))
            elif isinstance(statement, s.Assign):
                body.append(writer.assignment(statement.targets, statement.values))
                pairs = [pair for pair in statement.pairs if pair[0] not in self._varying]
                uniform += [self.writer().assignment(*zip(*pairs, strict=True))] if pairs else []
        for name in (self.names[x] for x in self._arrays if x in written):
            body.append(f"{name}[lane] = {f'is_active ? l{name} : {name}[lane]' if self._mask.name else f'l{name}'};")
        if tail is not None:
            last = tail(writer := self._lane_writer(values))
            body += braced("", writer.lines + last)
        elif written.isdisjoint(self._arrays) and not any(isinstance(x, s.Stage) for x in run):
            return uniform
        pragma = "#pragma omp simd" + (f" reduction({reduction})" if reduction else "")
        return [pragma, *braced("for (long long lane = 0; lane < lanes; lane++)", body), *uniform]

    def _narrowed(self, condition: Expr, mask: _Mask) -> Lines:
        """The pending statements, after which `mask` has the active lanes for which a condition holds."""
        active = "is_active & " if self._mask.name else ""

        def tail(writer: ExpressionWriter) -> Lines:
            holds = f"const int holds = {active}({writer.value(condition)} != 0);"
            return [holds, f"{mask.name}[lane] = holds, {mask.size} += holds;"]

        return [f"{mask.size} = 0;", *self._flush(tail, [condition], f"+:{mask.size}")]

    def _new_mask(self) -> _Mask:
        self._masks.append(_Mask(f"mask{len(self._masks)}", f"active{len(self._masks)}"))
        return self._masks[-1]

    def _under(self, mask: _Mask, block: s.Block, end: Callable[[], Lines]) -> Lines:
        outer, self._mask = self._mask, mask
        lines = self.block(block) + end()
        self._mask = outer
        return lines

    def _if(self, branch: s.If) -> Lines:
        if not self._varies([branch.condition]):
            return self._flush() + self.branch(branch, lambda arm: self._under(self._mask, arm, self._flush))
        taken, others, outer = self._new_mask(), self._new_mask(), self._mask
        lines = self._narrowed(branch.condition, taken)
        lines += braced(f"if ({taken.size})", self._under(taken, branch.arms[0], self._flush))
        if not branch.arms[1]:
            return lines
        rest = f"{others.name}[lane] = {f'{outer.name}[lane]' if outer.name else 1} - {taken.name}[lane];"
        second = [f"for (int lane = 0; lane < lanes; lane++) {rest}", *self._under(others, branch.arms[1], self._flush)]
        return lines + braced(f"if (({others.size} = {outer.size} - {taken.size}))", second)

    def _while(self, loop: s.While) -> Lines:
        if self._varies([loop.condition]):
            mask = self._new_mask()
            lines, test = self._narrowed(loop.condition, mask), [f"if (!{mask.size}) break;"]
            end = functools.partial(self._narrowed, loop.condition, mask)
        else:
            mask, lines = self._mask, self._flush()
            test, end = break_unless(self.writer(), loop.condition), functools.partial(self._flush)
        return lines + self.loop(loop, test, mask.size, lambda: self._under(mask, loop.body, end))

    def _guard(self, guard: s.Guard) -> Lines:
        """A check. The first lane that fails it is reported, unless an earlier row of a map turns out to fail too."""
        condition, active = index(guard.check.condition), "is_active & " if self._mask.name else ""
        test = self._flush(lambda writer: [f"failed |= {active}!{writer.value(condition)};"], [condition], "|:failed")
        assert self.rows.records is not None
        writer = ExpressionWriter(self._in_lane, self.pointer, self.used.own_functions)
        wanted = guard.reads | s.read_by(walk(self.rows.results))
        is_map = self.rows.records.order is None
        leave = ["lanes = lane;", "if (lanes) goto again;"] if is_map else []
        fault = braced(
            f"if ({active}!{writer.dim(guard.check.condition)})", [*self.fault(guard, writer), *leave, "goto done;"]
        )
        search = braced("for (long long lane = 0; RARELY(failed); lane++)", self._copies(wanted) + fault)
        return braced("", ["int failed = 0;", *test, *search])

    def saved(self, loop: s.While, first: int) -> tuple[Lines, Lines]:
        names = [self.names[x] for x in self.rows.lasting if x is not self._row]
        names += [str(name) for mask in self._masks for name in mask] + (["lanes", "key"] if self.rows.guards else [])
        places = [(name, f"slots + {first + k * self.rows.tile}") for k, name in enumerate(names)]
        save = [f"memcpy({slot}, &{name}, sizeof {name});" for name, slot in places]
        return save, [f"memcpy(&{name}, {slot}, sizeof {name});" for name, slot in places]


def _lane_type(scalar: Variable) -> str:
    """A narrower type would make the compiler take more lanes at once than its registers hold."""
    return "int" if scalar.dtype == BOOL else type_name(scalar.dtype)
