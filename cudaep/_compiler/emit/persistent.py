"""A program as one function: its control flow, and the points at which it can stop and resume."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Barrier, Dialect, included
from cudaep._compiler.emit.functions import Functions, StageFunction
from cudaep._compiler.emit.nest import Lines, braced
from cudaep._compiler.emit.scalars import ExpressionWriter, from_slot, stored_name, to_slot, type_name
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Access, Buffer
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.memory import Memory
from cudaep._compiler.lower.sections import divide
from cudaep._compiler.program import Section, Slot, Stop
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
    moving: dict[Buffer, int] = field(default_factory=dict)
    """A buffer that grows has its address there, and its capacity in the next slot. One that only swaps, its offset."""
    tallies: int | None = None
    """In a profiled program, the address at which it adds up its sections."""
    scratch: int = 0
    """Saved variables, a fault's details, or the numbers that the program delivers."""

    def take(self, count: int) -> int:
        self.size += count
        return self.size - count


class PersistentCode(NamedTuple):
    """A persistent program as it is emitted, before linking.

    `threads` is the most that any stage can use on a GPU. `loops` are the outermost ones' paths.
    """

    prelude: str
    kernels: dict[str, str]
    layout: FrameLayout
    checks: list[s.Check]
    services: set[Slot]
    threads: int
    loops: list[str]
    reports: dict[int, s.WatchReport]
    """By the point at which the program resumes."""
    sections: list[Section]
    """What a profiled program times."""


Price = Callable[[s.Statement], Dim]


def emit(
    lowered: s.Lowered, memory: Memory, dialect: Dialect, inputs: int, price: Price, timed: bool
) -> PersistentCode:
    """The one function of a lowered program. If `timed`, it times its own sections."""
    return _Emitter(lowered, memory, dialect, inputs, price).emit(timed)


class _Emitter:
    """One walk over a lowered program, which lays out its frame and numbers the points where it can stop."""

    def __init__(self, lowered: s.Lowered, memory: Memory, dialect: Dialect, inputs: int, price: Price) -> None:
        self._lowered, self._memory, self._dialect, self._price = lowered, memory, dialect, price
        self._liveness = Liveness(lowered.block)
        counts = inputs, sum(len(x.buffers) for x in lowered.deliveries), len(lowered.parameters)
        self._layout = layout = FrameLayout(sum(counts), len(Slot))
        self._inputs, self._outputs, self._parameters = map(layout.take, counts)
        growing = layout.take(2 * len(set(memory.slots.values())))
        layout.moving = {buffer: growing + 2 * slot for buffer, slot in memory.slots.items()}
        layout.moving |= {buffer: layout.take(2) for buffer in memory.swapped}
        self._functions = Functions(dialect)
        stages = [x for x in (s.stage_of(x) or x for x in s.every(lowered.block)) if isinstance(x, s.Parallel)]
        self._stages: dict[s.Statement, StageFunction] = {x: self._functions.stage(x) for x in stages}
        self._mappings = {x: made.code.mapping for x, made in self._stages.items() if made.code.mapping}
        self._barriers = dict(dialect.barriers(lowered.block, memory, self._mappings))
        # The caller may give an output the memory of an input, which other threads may still be reading.
        self._barriers |= {lowered.block[step]: Barrier.GRID for step in lowered.shareable.overwrites}
        self._variables = lowered.variable_names()
        self._order = {scalar: k for k, scalar in enumerate(self._variables)}
        self._all_variables = self._liveness.mask(self._variables)
        self._resumptions: Lines = []
        self._points = self._scratch_size = 0
        self._checks: list[s.Check] = []
        self._reports: dict[int, s.WatchReport] = {}
        self._around: list[s.While] = []
        self._loops: list[str] = []
        self._timing: dict[s.Statement, Lines] = {}

    def emit(self, timed: bool) -> PersistentCode:
        layout, parameters = self._layout, enumerate(self._lowered.parameters, self._parameters)
        sections = dict(divide(self._lowered.block)) if timed else {}
        self._timing = {first: [f"start_section(&timer, {k});"] for k, first in enumerate(sections, 1)}
        layout.tallies = layout.take(1) if timed else None
        body = self._block(self._lowered.block)
        fetch, stow = self._shared_transfers()
        layout.scratch = layout.take(self._scratch_size)
        function = [
            "char *const arena = (char *)frame[ARENA];",
            f"long long *const scratch = frame + {layout.scratch};",
            "long long budget = frame[BUDGET], cycles = frame[CYCLES];",
            "bool test = false;",
            *(f"{type_name(scalar.dtype)} {name} = 0;" for scalar, name in self._variables.items()),
            *([f"Timer timer = start_timer((long long *)frame[{layout.tallies}], frame[POINT]);"] if timed else []),
            *fetch,
            *braced("switch (frame[POINT])", self._resumptions),
            *(f"{self._variables[scalar]} = frame[{slot}];" for slot, scalar in parameters),
            "BARRIER;",
            *body,
            "stop:",
            *(["BARRIER;", "stop_timer(&timer);"] if timed else []),
            "if (IS_LEADER) frame[BUDGET] = budget, frame[CYCLES] = cycles;",
            *stow,
        ]
        headers = [*self._functions.headers.values(), *([included("timer.h")] if timed else [])]
        prelude = "\n".join([*self._dialect.prelude(layout.size, self._memory), *headers])
        kernels = {PROGRAM_ENTRY: "\n".join([*self._functions.sources.values(), *self._dialect.entry(function), ""])}
        threads = max((dims.bounds(x.threads)[1] for x in self._mappings.values() if not x.single_block), default=1)
        services, timed_parts = self._functions.services, list(sections.values())
        return PersistentCode(
            prelude, kernels, layout, self._checks, services, threads, self._loops, self._reports, timed_parts
        )

    def _shared_transfers(self) -> tuple[Lines, Lines]:
        """The lines that fill shared memory at the start, and those that save it at a stop.

        Shared memory does not outlast a launch, so a program that stops puts it behind the arena.
        """
        memory = self._memory
        weights = [x for x in memory.offsets if x in memory.shared and x.kind == "constant"]
        fetch = [f"copy_bytes(shared + {memory.offsets[x]}, (char *){self._address(x)}, {x.size});" for x in weights]
        if not memory.shared_state_size:
            return fetch, []
        ends = f"arena + {memory.arena_size - memory.shared_state_size}", "shared"
        fetch.append(f"if (frame[POINT]) copy_bytes({ends[1]}, {ends[0]}, {memory.shared_state_size});")
        return fetch, ["BARRIER;", f"if (frame[POINT]) copy_bytes({ends[0]}, {ends[1]}, {memory.shared_state_size});"]

    def _address(self, buffer: Buffer) -> str:
        if buffer.kind != "constant":
            return f"frame[{buffer.position + (self._inputs if buffer.kind == 'input' else self._outputs)}]"
        if buffer not in self._layout.constants:
            self._layout.constants[buffer] = self._layout.take(1)
        return f"frame[{self._layout.constants[buffer]}]"

    def _pointer(self, buffer: Buffer) -> str:
        memory, moving = self._memory, self._layout.moving
        if buffer in memory.offsets:
            offset = f"frame[{moving[buffer]}]" if buffer in moving else memory.offsets[buffer]
            address = f"({'shared' if buffer in memory.shared else 'arena'} + {offset})"
        else:
            address = f"frame[{moving[buffer]}]" if buffer in moving else self._address(buffer)
        return f"(({stored_name(buffer.dtype)} *){address})"

    def _writer(self) -> ExpressionWriter:
        # On one value, the library's shortcuts beat the functions that are written for vectors.
        return ExpressionWriter(self._variables.__getitem__, self._pointer, self._dialect.own_functions & {"tanh"})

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
        self._resumptions += braced(f"case {self._points}:", [*restore, "BARRIER;", f"goto resume{self._points};"])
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
            lines += _BARRIERS[self._barriers.get(statement, Barrier.NONE)]
            lines += self._timing.get(statement, [])
            if isinstance(price := self._price(statement) if self._around else 0, Sym):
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
                spent = f"budget -= {writer.dim(statement.trips)}, cycles -= {writer.dim(statement.cycles)};"
                return [spent, *self._pause("budget < 0", Stop.BUDGET_EXCEEDED, self._liveness.after[statement])]
            case s.Assign():
                return [writer.assignment(statement.targets, statement.values)]
            case s.Reserve():
                return self._reserve(statement)
            case s.Swap():
                a, b = self._layout.moving[statement.buffer], self._layout.moving[statement.source]
                return ["BARRIER;", f"if (IS_LEADER) swap_slots(frame, {a}, {b});", "BARRIER;"]
            case s.Copy():
                ends = ", ".join(f"(char *){self._pointer(x)}" for x in (statement.buffer, statement.source))
                return [
                    *self._reserve(statement),
                    f"copy_bytes({ends}, {self._size(statement.buffer, statement.shape)});",
                ]
            case s.Guard(check):
                self._checks.append(check)
                stop = self._stop(Stop.FAULT, len(self._checks) - 1, list(map(writer.dim, check.reported)))
                return braced(f"if (RARELY(!{writer.dim(check.condition)}))", stop)
            case s.While():
                return self._while(statement, writer)
            case s.If():
                condition = writer.value(statement.condition)
                then, otherwise = map(self._block, statement.arms)
                test = braced("", [*writer.lines, f"test = {condition};"])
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

    def _call(self, call: s.Call, writer: ExpressionWriter) -> Lines:
        fallback, found = self._stage(call.fallback), self._dialect.library(call)
        if found is None or found[1] == 0:
            return [fallback]
        slot, condition = found
        self._functions.services.add(slot)
        arguments = [f"frame[{slot.name}]", *map(writer.dim, call.sizes)]
        for x in call.operands:
            arguments += [f"&{writer.element(Access(x.buffer, x.offset))}", *map(writer.dim, x.strides)]
        function = f"call_{call.library}_{type_name(call.dtype)}"
        return [
            f"if ({writer.dim(condition)} && {arguments[0]}) {function}({', '.join(arguments)});",
            f"else {fallback}",
        ]

    def _stage(self, stage: s.Parallel) -> str:
        call = self._stages[stage]
        used, code = call.parameters, call.code
        arguments = [*map(self._pointer, used.buffers), *(self._variables[scalar] for scalar in used.scalars)]
        text = f"{call.name}({', '.join(arguments + (['frame'] if code.parallel_if else []))});"
        if call.result is not None:
            return f"{self._variables[call.result]} = {text}"
        return f"if (IS_FIRST_BLOCK) {text}" if code.mapping and code.mapping.single_block else text

    def _size(self, buffer: Buffer, shape: Shape) -> str:
        write, size = self._writer().dim, dims.product(shape) * buffer.dtype.itemsize
        if not isinstance(size, Sym) or size.high < 2**60:
            return write(size)
        return functools.reduce(lambda text, dim: f"times({text}, {write(dim)})", shape, str(buffer.dtype.itemsize))

    def _reserve(self, statement: s.Reserve | s.Copy) -> Lines:
        if statement.buffer.size is not None:
            return []
        slot, size = self._layout.moving[statement.buffer], self._size(statement.buffer, statement.shape)
        condition = f"{size} > frame[{slot + 1}] && !grow(frame, {slot}, {size})"
        return self._pause(condition, Stop.OUT_OF_ROOM, self._liveness.before(statement))

    def _while(self, loop: s.While, writer: ExpressionWriter) -> Lines:
        condition = writer.value(loop.condition)
        test = braced("", [*writer.lines, f"if (!{condition}) break;"])
        if loop.path is not None and not self._around:
            self._loops.append(loop.path)
        self._around.append(loop)
        live = self._liveness.at_top[loop]
        if not loop.makes_trips:
            start = self._pause("cycles < 0", Stop.CYCLES_USED, live)
        else:
            start = [*self._pause("budget == 0 || cycles < 0", Stop.BUDGET_USED, live), "budget--;"]
        lines = braced("for (;;)", [*test, *start, *self._block(loop.body)])
        lines += self._mark() if len(self._around) == 1 else []
        self._around.pop()
        return lines
