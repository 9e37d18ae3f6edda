"""The body of a `Rows` as the code of one group: its control flow, its faults, and its suspension."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from cudaep._compiler.emit.dialect import Barrier, Parameters
from cudaep._compiler.emit.nest import Lines, Nest, assigned, braced, break_unless
from cudaep._compiler.emit.scalars import ExpressionWriter, from_slot, stored_name, to_slot, type_name
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Variable
from cudaep._compiler.lower.rows import workers
from cudaep._compiler.lower.rows.statement import CHECK, DETAILS, FINISHED, POINT, Rows
from cudaep._devices import cancellation
from cudaep._primitives import Dim, Sym, dims

_MOST_CYCLES = 2**40


class GroupEmitter(ABC):
    """One walk over the body of a `Rows`, which gives the statements of the group number `group`.

    This is the form in which a group's workers all follow one path. Its own variables are `r0`, `r1` and so on.
    """

    is_leader = "true"
    """The condition under which a worker writes the group's record."""
    barrier: Sequence[str] = ()
    """What makes the group's workers wait for each other."""

    def __init__(self, rows: Rows, used: Parameters) -> None:
        self.rows, self.used = rows, used
        self.names = {scalar: f"r{k}" for k, scalar in enumerate(rows.own_variables)}
        self.private = {buffer: f"q{k}" for k, buffer in enumerate(rows.private)}
        self.plan = workers.Plan(rows.worker, rows.tile, rows.threads)
        self.liveness = rows.liveness()
        self.barriers: Mapping[s.Statement, Barrier] = {}
        self._resumptions: Lines = []
        loops = (x for x in s.every(rows.body) if isinstance(x, s.While) and rows.suspension is not None)
        self._points = {loop: k for k, loop in enumerate(loops, 1)}

    @abstractmethod
    def parallel(self, statement: s.Parallel) -> Lines:
        """A stage or a sort, for the group's workers alone."""

    @abstractmethod
    def local_array(self, name: str, buffer: Buffer, length: Dim) -> str:
        """The declaration of a buffer that lies with the group's workers."""

    @abstractmethod
    def copy(self, to: str, source: str, length: Dim) -> Lines:
        """A copy between arrays, by the group's workers."""

    def variable(self, scalar: Variable) -> str:
        return self.names.get(scalar) or self.used.variable(scalar)

    def pointer(self, buffer: Buffer) -> str:
        return self.private.get(buffer) or self.used.pointer(buffer)

    def writer(self) -> ExpressionWriter:
        return ExpressionWriter(self.variable, self.pointer, self.used.own_functions)

    def outer(self, dim: Dim) -> str:
        return self.used.writer.dim(dim)

    def group(self) -> Lines:
        rows = self.rows
        body = [*self.start(self._onwards(rows.body)), *self.block(rows.body), *self.finish()]
        lines = [f"const long long groups = {self.outer(rows.groups)};", *self.declarations()]
        if rows.records is None:
            return [*lines, *body, *self.barrier]
        records = self.used.pointer(rows.records.buffer)
        lines.append(f"long long *const slots = {records} + 2 * groups + group * {rows.records.slots};")
        lines.append(f"long long key = {FINISHED}LL, tally = 0, point = 0;")
        written = [f"{records}[group] = key, {records}[groups + group] = tally;"]
        if rows.suspension is not None:
            lines.append(f"long long cycles = {self.outer(rows.suspension.cycles)};")
            cases = [f"default: key = {records}[group]; goto done;", *self._resumptions]
            lines += braced(
                f"if (!{self.used.variable(rows.suspension.is_first)})",
                braced(f"switch (point = slots[{POINT}])", cases),
            )
            written.append(f"slots[{POINT}] = point;")
        return [*lines, *body, "done:;", *self.barrier, *braced(f"if ({self.is_leader})", written)]

    def declarations(self) -> Lines:
        rows, lines = self.rows, []
        values = {x: self.used.variable(x) for x in self.names if x in rows.given} | self._positions()
        lines += [self.declaration(scalar, values.get(scalar, "0")) for scalar in self.names]
        for buffer, place in rows.private.items():
            name, kind = self.private[buffer], stored_name(buffer.dtype)
            lines.append(
                self.local_array(name, buffer, place.length)
                if place.is_local
                else f"{kind} *const {name} = {self._backing(buffer)};"
            )
        return lines

    def declaration(self, scalar: Variable, value: str) -> str:
        return f"{type_name(scalar.dtype)} {self.names[scalar]} = {value};"

    def _positions(self) -> dict[Variable, str]:
        rows, found = self.rows, {}
        for k, (scalar, count) in enumerate(zip(rows.positions, rows.tiles, strict=True)):
            inner = dims.product(rows.tiles[k + 1 :])
            text = "group" if inner == 1 else f"group / {self.outer(inner)}"
            found[scalar] = f"{text} % {self.outer(count)}" if k else text
        found[rows.positions[-1]] += f" * {rows.tile} + {self.outer(rows.start)}"
        return found

    def _backing(self, buffer: Buffer) -> str:
        place = self.rows.private[buffer]
        assert place.backing is not None
        return f"({self.used.pointer(place.backing)} + group * {self.outer(place.length)})"

    def start(self, resume: Lines) -> Lines:
        """What comes before the body. A group that has been suspended leaves it by `resume`."""
        return resume

    def finish(self) -> Lines:
        records = self.rows.records
        return assigned(self.writer(), "tally", records.tally) if records and records.tally else []

    def block(self, block: s.Block) -> Lines:
        lines: Lines = []
        for statement in block:
            cancellation.poll()
            lines += self.barrier if self.barriers.get(statement) else []
            lines += self.statement(statement)
            lines += self.charge([statement]) if isinstance(self.plan.price(statement), Sym) else []
        return lines + self.charge([x for x in block if not isinstance(self.plan.price(x), Sym)])

    def charge(self, block: s.Block) -> Lines:
        if self.rows.suspension is None:
            return []
        return [
            f"cycles -= {self.writer().dim(dims.minimum(1 + dims.total(map(self.plan.price, block)), _MOST_CYCLES))};"
        ]

    def statement(self, statement: s.Statement) -> Lines:
        writer = self.writer()
        match statement:
            case s.Assign():
                return [writer.assignment(statement.targets, statement.values)]
            case s.Stage() if self.plan.is_scalar:
                return braced("", Nest(statement, writer).point())
            case s.Parallel():
                return self.parallel(statement)
            case s.Guard(check):
                fault = [*self.fault(statement, writer), "goto done;"]
                return braced(f"if (RARELY(!{writer.dim(check.condition)}))", fault)
            case s.If():
                return self.branch(statement, self.block)
            case s.While():
                test = break_unless(writer, statement.condition)
                return self.loop(statement, test, "1", lambda: self.block(statement.body))
        raise AssertionError(statement)

    def branch(self, branch: s.If, arm: Callable[[s.Block], Lines]) -> Lines:
        """A branch that all the group's workers take alike. `arm` gives the lines of each of its arms."""
        test = assigned(self.writer(), "test", branch.condition)
        then, otherwise = map(arm, branch.arms)
        return braced("", ["bool test;", *test, *braced("if (test)", then), *braced("else", otherwise)])

    def fault(self, guard: s.Guard, writer: ExpressionWriter) -> Lines:
        """The statements that record a failed check."""
        rows = self.rows
        assert rows.records is not None
        number = rows.guards.index(guard)
        order = (
            "0"
            if rows.records.order is None
            else f"({writer.value(rows.records.order)} * {len(rows.guards)} + {number})"
        )
        details = [f"slots[{DETAILS + k}] = {writer.dim(dim)};" for k, dim in enumerate(guard.check.reported)]
        report = braced(f"if ({self.is_leader})", [f"slots[{CHECK}] = {number + 1};", *details])
        return [*writer.lines, f"key = 2 * ({order} * groups + group) + 1;", *report]

    def loop(self, loop: s.While, test: Lines, rows: str, body: Callable[[], Lines]) -> Lines:
        """A loop in whose passes so many `rows` take part. The group may be suspended before each pass."""
        if self.rows.suspension is None:
            return braced("for (;;)", [*test, *body()])
        start = [*self._onwards(loop.body), *test, *self._pause(loop), *([f"tally += {rows};"] * loop.makes_trips)]
        return [f"loop{self._points[loop]}:;", *braced("for (;;)", [*start, *body()])]

    def _onwards(self, block: s.Block) -> Lines:
        """The jumps that take a resuming group to the block's loop that it was suspended in.

        A jump into a loop would give that two entries, and GCC would then vectorise nothing in it.
        """
        jumps = []
        for loop in (x for x in _outermost_loops(block) if x in self._points):
            own, last = self._points[loop], max(self._points.get(x, 0) for x in s.every([loop]))  # type: ignore[call-overload]
            jumps += braced(f"if (point <= {last})", [f"point = point == {own} ? 0 : point;", f"goto loop{own};"])
        return braced("if (RARELY(point))", jumps) if jumps else []

    def _pause(self, loop: s.While) -> Lines:
        save, restore = self.saved(loop, DETAILS + self.rows.details)
        for buffer, place in (item for item in self.rows.private.items() if item[1].is_local):
            save += self.copy(self._backing(buffer), self.private[buffer], place.length)
            restore += self.copy(self.private[buffer], self._backing(buffer), place.length)
        self._resumptions += braced(f"case {self._points[loop]}:", [*restore, *self.barrier, "break;"])
        stop = [*self.barrier, *save, f"key = 2 * group, point = {self._points[loop]};", "goto done;"]
        return braced("if (RARELY(cycles < 0))", stop)

    def saved(self, loop: s.While, first: int) -> tuple[Lines, Lines]:
        """The lines that put the live variables into the slots from `first` on, and those that take them back."""
        live = set(self.liveness.members(self.liveness.at_top[loop] | self.liveness.before(loop)))
        slots = [(x, f"slots[{k}]") for k, x in enumerate((x for x in self.rows.lasting if x in live), first)]
        save = [f"{slot} = {to_slot(x.dtype, self.names[x])};" for x, slot in slots]
        return braced(f"if ({self.is_leader})", save), [
            f"{self.names[x]} = {from_slot(x.dtype, slot)};" for x, slot in slots
        ]


def _outermost_loops(block: s.Block) -> Iterator[s.While]:
    for statement in block:
        if isinstance(statement, s.While):
            yield statement
        else:
            yield from (loop for arm in statement.blocks for loop in _outermost_loops(arm))
