"""A program as one function, or as a few kernels in a row: its control flow, and where it can stop and resume."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep._compiler.emit.c import scalar_loops
from cudaep._compiler.emit.cuda.dialect import WORKSPACE_SLOTS, CudaDialect, apart
from cudaep._compiler.emit.dialect import Barrier, included
from cudaep._compiler.emit.nest import Lines, assigned, braced, break_unless
from cudaep._compiler.emit.scalars import ExpressionWriter, from_slot, scalar_writer, stored_name, to_slot, type_name
from cudaep._compiler.emit.stretches import Kernel, Stretch
from cudaep._compiler.lower import reservations
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, Buffer
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.replication import Replicated
from cudaep._compiler.lower.sections import divide
from cudaep._compiler.program import Entry, HostCall, Section, Slot, Stop
from cudaep._devices import PROGRAM_ENTRY, cancellation
from cudaep._primitives import Dim, Shape, Sym, dims

_BARRIERS = {Barrier.NONE: [], Barrier.BLOCK: ["BARRIER;"], Barrier.GRID: ["FULL_BARRIER;"]}
_MOST_CYCLES = 2**60


@dataclass
class FrameLayout:
    """The slots of the frame, the int64 array in which a program gets its arguments and rests when stopped.

    After the `Slot`s come the arguments: the addresses of the inputs and the deliveries, then the parameters.
    """

    argument_count: int
    size: int
    constants: dict[Buffer, int] = field(default_factory=dict)
    libraries: dict[str, int] = field(default_factory=dict)
    moving: dict[Buffer, int] = field(default_factory=dict)
    """A buffer that grows has its address there, and its capacity in the next slot. One that only swaps, its offset."""
    presets: dict[int, int] = field(default_factory=dict)
    """Those offsets at the start, by slot."""
    tallies: int | None = None
    """In a profiled program, the address at which it adds up its sections."""
    scratch: int = 0
    """Saved variables, a fault's details, or the numbers that the program delivers."""

    def take(self, count: int) -> int:
        self.size += count
        return self.size - count


class PersistentCode(NamedTuple):
    """A persistent program as it is emitted, before linking.

    `loops` are the outermost ones' paths.
    """

    prelude: str
    kernels: dict[str, str]
    layout: FrameLayout
    checks: list[s.Check]
    entries: list[Entry]
    calls: dict[int, HostCall]
    loops: list[str]
    reports: dict[int, s.WatchReport]
    """By the point at which the program resumes."""
    sections: list[Section]
    """What a profiled program times."""


Price = Callable[[Stretch, s.Statement], Dim]


def emit(
    lowered: s.Lowered, memory: Memory, kernels: Sequence[Kernel], inputs: int, price: Price, timed: bool
) -> PersistentCode:
    """The functions of a lowered program. If `timed`, they time their own sections."""
    return _Emitter(lowered, memory, kernels, inputs, price).emit(timed)


@dataclass
class _Function:
    """The parts of one function. `fetch` fills shared memory when it resumes, and `stow` saves that when it stops."""

    first_point: int
    resumptions: Lines = field(default_factory=list)
    body: Lines = field(default_factory=list)
    fetch: Lines = field(default_factory=list)
    stow: Lines = field(default_factory=list)
    has_scalar_loops: bool = False


class _Emitter:
    """One walk over a lowered program, which lays out its frame and numbers the points where it can stop."""

    def __init__(
        self, lowered: s.Lowered, memory: Memory, kernels: Sequence[Kernel], inputs: int, price: Price
    ) -> None:
        self._lowered, self._memory, self._kernels, self._price = lowered, memory, kernels, price
        self._stretch, self._function = kernels[0].stretches[0], _Function(0)
        self._dialect = self._stretch.dialect
        self._liveness = Liveness(lowered.block)
        self._requests = reservations.requests(lowered.block, memory)
        counts = inputs, sum(len(x.buffers) for x in lowered.deliveries), len(lowered.parameters)
        self._layout = layout = FrameLayout(sum(counts), len(Slot))
        self._inputs, self._outputs, self._parameters = map(layout.take, counts)
        growing = layout.take(2 * len(set(memory.slots.values())))
        layout.moving = {buffer: growing + 2 * slot for buffer, slot in memory.slots.items()}
        layout.moving |= {buffer: layout.take(2) for buffer in memory.swapped}
        layout.presets = {layout.moving[buffer]: memory.offsets[buffer] for buffer in memory.swapped}
        self._shared_slots: dict[Buffer, int] = {}
        """Where the present stretch keeps the offsets of the buffers that swap in shared memory."""
        # The caller may give an output the memory of an input, which other threads may still be reading.
        self._overwrites = {lowered.block[step] for step in lowered.shareable.overwrites}
        self._calls: dict[int, HostCall] = {}
        self._variables = lowered.variable_names()
        self._order = {scalar: k for k, scalar in enumerate(self._variables)}
        self._all_variables = self._liveness.mask(self._variables)
        self._points = self._scratch_size = 0
        self._checks: dict[s.Check, int] = {}
        self._reports: dict[int, s.WatchReport] = {}
        self._around: list[s.While] = []
        self._loops: list[str] = []
        self._timing: dict[s.Statement, Lines] = {}

    def emit(self, timed: bool) -> PersistentCode:
        layout = self._layout
        sections = dict(divide(self._lowered.block)) if timed else {}
        self._timing = {first: [f"start_section(&timer, {k});"] for k, first in enumerate(sections, 1)}
        layout.tallies = layout.take(1) if timed else None
        functions = [self._kernel(kernel) for kernel in self._kernels]
        layout.scratch = layout.take(self._scratch_size)
        preludes, sources, entries = [], {}, []
        for number, (kernel, function) in enumerate(zip(self._kernels, functions, strict=True)):
            dialect, made = kernel.stretches[0].dialect, [x.functions for x in kernel.stretches]
            headers = {name: text for x in made for name, text in x.headers.items()}
            headers |= {"timer.h": included("timer.h")} if timed else {}
            preludes.append("\n".join([*dialect.prelude(layout.size), *headers.values()]))
            called = {name: text for x in made for name, text in x.sources.items()}
            name, lines = f"{PROGRAM_ENTRY}_{number}" if number else PROGRAM_ENTRY, self._whole(function, timed)
            if number:
                assert isinstance(dialect, CudaDialect)
                # Grids of different sizes cannot count on one barrier's counter.
                counter = f"#define BARRIER_COUNTER {WORKSPACE_SLOTS + number}"
                sources[name] = apart(
                    name, "\n".join([counter, preludes[-1], *called.values(), *dialect.entry(lines, name)])
                )
            elif isinstance(dialect, CudaDialect):
                sources[name] = "\n".join([*called.values(), *dialect.entry(lines), ""])
            else:
                head = ["SCALAR_CODE"] * function.has_scalar_loops
                sources |= {**called, name: "\n".join([*head, *dialect.entry(lines), ""])}
            if layout.libraries or any(x.uses_threads for x in made):
                layout.libraries["share"] = Slot.SHARE.value
            shared_bytes = max(x.shared.size for x in kernel.stretches)
            entries.append(
                Entry(name, kernel.strategy, kernel.blocks, kernel.threads, shared_bytes, function.first_point)
            )
        return PersistentCode(
            preludes[0],
            sources,
            layout,
            list(self._checks),
            entries,
            self._calls,
            self._loops,
            self._reports,
            list(sections.values()),
        )

    def _kernel(self, kernel: Kernel) -> _Function:
        """A kernel's statements. They end with a stop, from which the next kernel goes on."""
        function, has_touched = self._function, False
        for stretch in kernel.stretches:
            # Stretches use the same shared memory, even for constants.
            touches = bool(stretch.shared.size) or any(_touches_memory(x) for x in s.every(stretch.block))
            function.body += _BARRIERS[Barrier.GRID] if touches and has_touched else []
            function.body += self._stretch_lines(stretch)
            has_touched |= touches
        if kernel is not self._kernels[-1]:
            self._function = _Function(self._points + 1)
            label, stop = self._suspend(Stop.HANDED_OVER, self._liveness.after[kernel.stretches[-1].block[-1]])
            function.body += stop
            self._function.body.append(label)
        return function

    def _whole(self, function: _Function, timed: bool) -> Lines:
        layout, parameters = self._layout, enumerate(self._lowered.parameters, self._parameters)
        start = [*(f"{self._variables[scalar]} = frame[{slot}];" for slot, scalar in parameters), "BARRIER;"]
        # It is queued behind the others, before the host knows whether they get so far.
        idle = f"if (frame[STOP] == {Stop.FAULT.value} || frame[POINT] < {function.first_point}) return;"
        return [
            *([idle] if function.first_point else []),
            "char *const arena = (char *)frame[ARENA];",
            f"long long *const scratch = frame + {layout.scratch};",
            "long long budget = frame[BUDGET], cycles = frame[CYCLES];",
            "bool test = false;",
            *(f"{type_name(scalar.dtype)} {name} = 0;" for scalar, name in self._variables.items()),
            *([f"Timer timer = start_timer((long long *)frame[{layout.tallies}], frame[POINT]);"] if timed else []),
            *function.fetch,
            *braced("switch (frame[POINT])", function.resumptions),
            *([] if function.first_point else start),
            *function.body,
            "stop:",
            *(["BARRIER;", "stop_timer(&timer);"] if timed else []),
            "if (IS_LEADER) frame[BUDGET] = budget, frame[CYCLES] = cycles;",
            *(["FULL_BARRIER;", *function.stow] if function.stow else []),
        ]

    def _stretch_lines(self, stretch: Stretch) -> Lines:
        """A stretch's statements, with the copies into and out of shared memory.

        That does not outlast a launch, so a program that stops in the stretch puts its state at the arena's end.
        """
        self._stretch, self._dialect, shared, first = stretch, stretch.dialect, stretch.shared, self._points + 1
        self._shared_slots = {x: self._layout.take(2) for x in self._memory.swapped if x in shared.offsets}
        self._layout.presets |= {slot: shared.offsets[x] for x, slot in self._shared_slots.items()}

        def load(buffer: Buffer) -> str:
            return f"copy_in_block((char *){self._pointer(buffer)}, (char *){self._home(buffer)}, {buffer.size});"

        # The blocks of a grid have the same state, and each copies out a part of it.
        def store(buffer: Buffer) -> str:
            return f"copy_bytes((char *){self._home(buffer)}, (char *){self._pointer(buffer)}, {buffer.size});"

        fill = [*map(load, shared.weights), *map(self._stage, stretch.fills)]
        start = [*fill, *map(load, shared.loaded), *_BARRIERS[Barrier.GRID if shared.loaded else Barrier(bool(fill))]]
        body = self._block(stretch.block)
        is_here = f"if (frame[POINT] >= {first} && frame[POINT] <= {self._points})"
        if size := shared.state_size:
            state, end = f"shared + {shared.state_start}", f"arena + {self._memory.arena_size - size}"
            fill.append(f"copy_in_block({state}, {end}, {size});")
            self._function.stow.append(f"{is_here} copy_bytes({end}, {state}, {size});")
        self._function.fetch += braced(is_here, fill) if fill else []
        return [*start, *body, *(["FULL_BARRIER;", *map(store, shared.stored)] if shared.stored else [])]

    def _address(self, buffer: Buffer) -> str:
        if buffer.kind != "constant":
            return f"frame[{buffer.position + (self._inputs if buffer.kind == 'input' else self._outputs)}]"
        if buffer not in self._layout.constants:
            self._layout.constants[buffer] = self._layout.take(1)
        return f"frame[{self._layout.constants[buffer]}]"

    def _pointer(self, buffer: Buffer) -> str:
        if (offset := self._stretch.shared.offsets.get(buffer)) is None:
            return self._home(buffer)
        text = f"frame[{self._shared_slots[buffer]}]" if buffer in self._shared_slots else offset
        return f"(({stored_name(buffer.dtype)} *)(shared + {text}))"

    def _home(self, buffer: Buffer) -> str:
        """A pointer to a buffer's place outside shared memory."""
        memory, moving = self._memory, self._layout.moving
        if buffer in memory.offsets:
            offset = f"frame[{moving[buffer]}]" if buffer in moving else memory.offsets[buffer]
            address = f"(arena + {offset})"
        else:
            address = f"frame[{moving[buffer]}]" if buffer in moving else self._address(buffer)
        return f"(({stored_name(buffer.dtype)} *){address})"

    def _writer(self) -> ExpressionWriter:
        return scalar_writer(self._variables.__getitem__, self._pointer, self._dialect.own_functions)

    def _stop(self, why: Stop, point: int, values: Sequence[str]) -> Lines:
        self._scratch_size = max(self._scratch_size, len(values))
        report = [f"scratch[{k}] = {value};" for k, value in enumerate(values)]
        report.append(f"frame[STOP] = {why.value}, frame[POINT] = {point};")
        return [*braced("if (IS_LEADER)", report), "goto stop;"]

    def _suspend(self, why: Stop, live: int, numbers: Sequence[str] = ()) -> tuple[str, Lines]:
        """The label at which the program goes on, and the lines that stop it. The host gets `numbers`."""
        needed = (x for x in self._liveness.members(live & self._all_variables) if not isinstance(x, Buffer))
        saved = [(scalar, self._variables[scalar]) for scalar in sorted(needed, key=self._order.__getitem__)]
        self._points += 1
        slots = enumerate(saved, len(numbers))
        restore = [f"{name} = {from_slot(scalar.dtype, f'scratch[{k}]')};" for k, (scalar, name) in slots]
        self._function.resumptions += braced(
            f"case {self._points}:", [*restore, "BARRIER;", f"goto resume{self._points};"]
        )
        stop = self._stop(why, self._points, [*numbers, *(to_slot(scalar.dtype, name) for scalar, name in saved)])
        return f"resume{self._points}:;", [*self._mark(), *stop]

    def _pause(self, condition: str, why: Stop, live: int) -> Lines:
        """Stop if `condition` holds, and test it again on resuming."""
        label, stop = self._suspend(why, live)
        return [label, *braced(f"if (RARELY({condition}))", stop)]

    def _mark(self) -> Lines:
        """Tell the host how far the outermost loop has come."""
        if not self._around or (loop := self._around[0]).path is None:
            return []
        limit = self._writer().dim(dims.INT64_MAX if loop.limit is None else loop.limit)
        trips = self._variables[loop.trip]
        return [f"if (IS_LEADER) frame[LOOP] = {len(self._loops)}, frame[TRIPS] = {trips}, frame[LIMIT] = {limit};"]

    def _block(self, block: s.Block) -> Lines:
        lines: Lines = []
        fixed = 1
        for statement in block:
            cancellation.poll()
            placed = self._stretch.barriers.get(statement, Barrier.NONE)
            lines += _BARRIERS[Barrier.GRID if statement in self._overwrites else placed]
            lines += self._timing.get(statement, [])
            if isinstance(price := self._price(self._stretch, statement) if self._around else 0, Sym):
                lines.append(f"cycles -= {self._writer().dim(price)};")
            else:
                fixed += price
            lines += self._statement(statement)
        return [*lines, f"cycles -= {min(fixed, _MOST_CYCLES)};"] if self._around else lines

    def _statement(self, statement: s.Statement) -> Lines:
        writer = self._writer()
        match statement:
            case s.Parallel():
                return [self._stage(statement)]
            case s.Call():
                return self._call(statement, writer)
            case s.Spend():
                spent = f"budget -= {writer.dim(statement.trips)};"
                return [spent, *self._pause("budget < 0", Stop.BUDGET_EXCEEDED, self._liveness.after[statement])]
            case s.Assign():
                return [writer.assignment(statement.targets, statement.values)]
            case s.Reserve():
                return self._reserve(statement)
            case s.Swap():
                slots = self._shared_slots if statement.buffer in self._shared_slots else self._layout.moving
                a, b = slots[statement.buffer], slots[statement.source]
                return ["BARRIER;", f"if (IS_LEADER) swap_slots(frame, {a}, {b});", "BARRIER;"]
            case s.Copy():
                ends = ", ".join(f"(char *){self._pointer(x)}" for x in (statement.buffer, statement.source))
                return [
                    *self._reserve(statement),
                    f"copy_bytes({ends}, {self._size((statement.buffer.dtype.itemsize, *statement.shape))});",
                ]
            case s.Guard(check):
                return braced(f"if (RARELY(!{writer.dim(check.condition)}))", self._fault(check))
            case s.While():
                return self._while(statement, writer)
            case s.If():
                test = assigned(writer, "test", statement.condition)
                then, otherwise = map(self._block, statement.arms)
                return [*test, *braced("if (test)", then), *braced("else", otherwise)]
            case s.WatchReport():
                numbers = list(map(writer.value, statement.numbers))
                label, stop = self._suspend(Stop.REPORT, self._liveness.after[statement], numbers)
                self._reports[self._points] = statement
                return [*braced("", writer.lines + stop), label]
            case s.Finish():
                numbers = list(map(writer.value, statement.numbers))
                return braced("", writer.lines + self._stop(Stop.FINISHED, 0, numbers))
        raise AssertionError(statement)

    def _fault(self, check: s.Check) -> Lines:
        number = self._checks.setdefault(check, len(self._checks))
        return self._stop(Stop.FAULT, number, list(map(self._writer().dim, check.reported)))

    def _call(self, call: s.Call, writer: ExpressionWriter) -> Lines:
        if isinstance(self._dialect, CudaDialect):
            return [*self._host_call(call, writer), *braced("if (frame[NEEDED])", [self._stage(call)])]
        if call.library not in (slots := self._layout.libraries):
            slots[call.library] = self._layout.take(1)
        operands = ", ".join(f"&{writer.element(Access(x.buffer, x.offset))}" for x in call.operands)
        sizes = ", ".join(map(writer.dim, call.sizes))
        made = f"CALL({slots[call.library]}, ((void *[]){{{operands}}}), ((const long long[]){{{sizes}}}));"
        if call not in self._stretch.stages:
            return [made]
        return [f"if ({writer.dim(call.is_valid)}) {made}", f"else {self._stage(call)}"]

    def _host_call(self, call: s.Call, writer: ExpressionWriter) -> Lines:
        """The stop at which the host calls a library, as no kernel can."""
        addresses = [f"(long long){self._pointer(x.buffer)}" for x in call.operands]
        sizes = call.host_sizes
        label, stop = self._suspend(Stop.CALL, self._liveness.before(call), [*addresses, *map(writer.dim, sizes)])
        section = Section("stage", next((x.path for x in reversed(self._around) if x.path), None), call.origins)
        self._calls[self._points] = HostCall(call.library, call.dtype, len(addresses), len(sizes), section)
        return [*stop, label]

    def _stage(self, stage: s.Statement) -> str:
        call = self._stretch.stages[stage]
        used, code = call.parameters, call.code
        arguments = [*map(self._pointer, used.buffers), *(self._variables[scalar] for scalar in used.scalars)]
        text = f"{call.name}({', '.join(arguments + (['frame'] if code.parallel_if else []))});"
        if call.result is not None:
            return f"{self._variables[call.result]} = {text}"
        is_first_blocks = code.mapping and code.mapping.single_block and not isinstance(stage, Replicated)
        return f"if (IS_FIRST_BLOCK) {text}" if is_first_blocks else text

    def _size(self, factors: Shape) -> str:
        write, size = self._writer().dim, dims.product(factors)
        if not isinstance(size, Sym) or size.high < 2**60:
            return write(size)
        return functools.reduce(lambda text, more: f"times({text}, {more})", map(write, factors))

    def _reserve(self, statement: s.Reserve | s.Copy) -> Lines:
        if statement not in self._requests:
            return []
        slot, size = self._layout.moving[statement.buffer], self._size(self._requests[statement])
        keeps_contents = isinstance(statement, s.Reserve) and not statement.fresh
        condition = f"{size} > frame[{slot + 1}] && !grow(frame, {slot}, {size}, {int(keeps_contents)})"
        return self._pause(condition, Stop.OUT_OF_ROOM, self._liveness.before(statement))

    def _while(self, loop: s.While, writer: ExpressionWriter) -> Lines:
        test = break_unless(writer, loop.condition)
        if loop.path is not None and not self._around:
            self._loops.append(loop.path)
        self._around.append(loop)
        live = self._liveness.at_top[loop]
        if not loop.makes_trips:
            start = self._pause("cycles < 0", Stop.CYCLES_USED, live)
        else:
            start = self._pause("budget == 0 || cycles < 0", Stop.BUDGET_USED, live)
        body = self._passes(loop)
        lines = braced("for (;;)", [*test, *start, *body])
        lines += self._mark() if len(self._around) == 1 else []
        self._around.pop()
        return lines

    def _passes(self, loop: s.While) -> Lines:
        """One pass of a loop, or many if it has a function of its own."""
        is_timed = any(x in self._timing for x in s.every(loop.body))
        may_call = not (isinstance(self._dialect, CudaDialect) or is_timed or loop.by_rows)
        if (nested := scalar_loops.nested_trips(loop.body) if may_call else None) == 0:
            return self._many_passes(loop, 0)
        one = [*["budget--;"] * loop.makes_trips, *self._block(loop.body)]
        if nested is None or not loop.makes_trips:
            return one
        # The budget's last few trips may end within a pass.
        return [f"if (budget > {nested})", *self._many_passes(loop, nested), *braced("else", one)]

    def _many_passes(self, loop: s.While, nested: int) -> Lines:
        """As many passes of a scalar loop as the launch has left, if each has at most so many `nested` trips."""
        lasting = set(self._liveness.members(self._liveness.before(loop)))
        made = scalar_loops.define(loop, lasting, self._dialect, self._stretch.functions)
        self._function.has_scalar_loops = True
        trip, used = self._variables[loop.trip], made.parameters
        shift = (sum(int(self._price(self._stretch, x)) for x in s.every(loop.body)) * (1 + nested)).bit_length()
        most = [f"(cycles >> {shift}) + 1", *[f"budget / {1 + nested}" if nested else "budget"] * loop.makes_trips]
        most += [] if loop.limit is None else [f"{self._writer().dim(loop.limit)} - first"]
        arguments = [
            *map(self._pointer, used.buffers),
            *(self._variables[x] for x in used.scalars),
            *(f"&{self._variables[x]}" for x in made.changed),
            "&budget",
            "first + " + functools.reduce("minimum({}, {})".format, most),
        ]
        call = f"{made.name}({', '.join(arguments)});"
        lines = [f"const long long first = {trip};", f"const int failed = {call}" if made.guards else call]
        lines += [*[f"budget -= {trip} - first;"] * loop.makes_trips, f"cycles -= ({trip} - first) << {shift};"]
        for number, guard in enumerate(made.guards, 1):
            lines += braced(
                f"if (RARELY(failed == {number}))", ["budget--;"] * loop.makes_trips + self._fault(guard.check)
            )
        return braced("", lines)


def _touches_memory(statement: s.Statement) -> bool:
    """Whether a statement reads or writes what another thread might. The host, not a thread, reads the outputs."""
    if isinstance(statement, s.Reserve | s.Finish):
        return False
    used = statement.reads | statement.writes
    return isinstance(statement, s.Parallel) or any(isinstance(x, Buffer) and x.is_writable for x in used)
