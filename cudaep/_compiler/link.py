"""Linking: from emitted code, which refers to the objects of the IRs, to a `Program`, which refers to positions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from cudaep._compiler import placement
from cudaep._compiler import program as out
from cudaep._compiler.emit.cuda.prices import Chosen
from cudaep._compiler.emit.cuda.staged import Launch, LibraryCall, StagedCode, may_repeat, variables_in, wanted_on_host
from cudaep._compiler.emit.persistent import PersistentCode
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Expr, Variable, index, variables_of
from cudaep._compiler.lower.memory import Memory
from cudaep._dtypes import INT64
from cudaep._primitives import Dim, Sym, dims

Item = TypeVar("Item")


class _Table(Generic[Item]):
    """A list that holds one item for each key, in the order of first use."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self._positions: dict[Hashable, int] = {}

    def position(self, key: Hashable, make: Callable[[], Item]) -> int:
        if key not in self._positions:
            item = make()  # It may add items of its own.
            self._positions[key] = len(self.items)
            self.items.append(item)
        return self._positions[key]


def link(
    strategy: str,
    code: PersistentCode | StagedCode,
    lowered: s.Lowered,
    memory: Memory,
    inputs: out.Inputs,
    listing: str,
    chosen: Sequence[Chosen],
) -> out.Program:
    """The program of emitted code."""
    linker = _StagedLinker(code, lowered, memory) if isinstance(code, StagedCode) else _Linker(code, lowered, memory)
    linked = linker.code()
    return out.Program(
        strategy=strategy,
        prelude=code.prelude,
        kernels=code.kernels,
        code=linked,
        arena_size=memory.arena_size,
        constants=tuple(linker.constants.items),
        inputs=inputs,
        draws=tuple(lowered.draws),
        deliveries=tuple(map(linker.delivery, lowered.deliveries)),
        shareable=lowered.shareable,
        checks=tuple(linker.checks.items),
        loops=placement.loops_of(code, chosen),
        branches=s.origins_of(x for x in s.every(lowered.block) if isinstance(x, s.If)),
        listing=listing,
    )


class _Linker:
    """The tables that every program has, and the frame of a persistent one."""

    def __init__(self, code: Any, lowered: s.Lowered, memory: Memory) -> None:
        self._code, self._lowered, self._memory = code, lowered, memory
        self._deliveries = {x: k for k, x in enumerate(lowered.deliveries)}
        self.constants: _Table[out.Constant] = _Table()
        self._expressions: _Table[out.Expression] = _Table()
        self.checks: _Table[out.Check] = _Table()
        for check in code.checks:  # Generated code has numbered these.
            self._check(check)

    def _check(self, check: s.Check) -> int:
        return self.checks.position(check, lambda: check.description)

    def _constant(self, buffer: Buffer) -> int:
        return self.constants.position(buffer, lambda: self._lowered.constants[buffer])

    def _growing(self, buffer: Buffer) -> int:
        return self._code.layout.moving[buffer]  # type: ignore[no-any-return]

    def _variable(self, scalar: Variable) -> int:
        return self._lowered.parameters.index(scalar)

    def _size(self, dim: Dim) -> int:
        def make() -> out.Expression:
            if not isinstance(dim, Sym):
                return out.Expression("constant", None, data=int(dim))
            terms = tuple((factor, tuple(map(self._atom, monomial))) for monomial, factor in dim.terms.items())
            return out.Expression("polynomial", None, tuple(k for _, atoms in terms for k in atoms), terms)

        atom = dim.atom if isinstance(dim, Sym) else None
        return self._expressions.position(dim, make) if atom is None else self._atom(atom)

    def _atom(self, atom: dims.Atom) -> int:
        def make() -> out.Expression:
            if atom.args:
                return out.Expression(atom.op, None, tuple(map(self._size, atom.args)))
            return out.Expression("value", None, data=self._variable(atom.source))

        return self._expressions.position(atom, make)

    def delivery(self, statement: s.Deliver) -> out.Delivery:
        growing = tuple(self._growing(x) if x.size is None else None for x in statement.buffers)
        return out.Delivery(statement.specs, statement.first, growing, statement.watch)

    def code(self) -> out.Persistent | out.Staged:
        code: PersistentCode = self._code
        layout, memory = code.layout, self._memory
        for buffer in layout.constants:
            self._constant(buffer)
        foreseen = tuple(self._size(x.data) for x in self._lowered.deliveries[0].numbers) if memory.lent else ()
        return out.Persistent(
            frame_size=layout.size,
            argument_count=layout.argument_count,
            presets=layout.presets,
            constant_slots=tuple(layout.constants.values()),
            libraries=layout.libraries,
            scratch=layout.scratch,
            has_heap=bool(memory.slots),
            entries=tuple(code.entries),
            calls=code.calls,
            loops=tuple(code.loops),
            reports={point: self._deliveries[report] for point, report in code.reports.items()},
            sections=tuple(code.sections),
            timer_slot=layout.tallies,
            expressions=tuple(self._expressions.items),
            foreseen=foreseen,
        )


class _StagedLinker(_Linker):
    """The steps of a staged program, with their tables of values and expressions."""

    _code: StagedCode

    def __init__(self, code: StagedCode, lowered: s.Lowered, memory: Memory) -> None:
        super().__init__(code, lowered, memory)
        self._values: _Table[out.Variable | out.Buffer | out.StateAddress | out.Element] = _Table()
        self._wanted = wanted_on_host(code.steps)

    def code(self) -> out.Staged:
        code = self._code
        steps = self._steps(code.steps, is_in_loop=False)
        parameters = tuple(map(self._variable, self._lowered.parameters))
        for statement in self._deliveries:
            for buffer in statement.buffers:
                self._buffer(buffer)
        values, expressions = tuple(self._values.items), tuple(self._expressions.items)
        return out.Staged(steps, values, expressions, parameters, 1 + len(code.slots), code.state_size)

    def _variable(self, scalar: Variable) -> int:
        return self._values.position(
            scalar, lambda: out.Variable(scalar.dtype, self._code.slots.get(scalar), scalar in self._wanted)
        )

    def _state(self, slot: int) -> int:
        return self._values.position(("state", slot), lambda: out.StateAddress(slot))

    def _buffer(self, buffer: Buffer) -> int:
        def make() -> out.Buffer:
            size = buffer.size or 0
            if buffer.kind == "constant":
                return out.Buffer("constant", self._constant(buffer), size)
            if buffer.kind != "temporary":
                return out.Buffer(buffer.kind, buffer.position, size)
            if buffer.size is None:
                return out.Buffer("growing", self._memory.slots[buffer], size)
            return out.Buffer("fixed", self._memory.offsets[buffer], size)

        return self._values.position(self._memory.slots.get(buffer, buffer), make)

    _growing = _buffer

    def _expression(self, node: Expr) -> int:
        def make() -> out.Expression:
            match node.op:
                case "literal":
                    return out.Expression("constant", node.dtype, data=node.number)
                case "index":
                    return out.Expression("index", INT64, (self._size(node.data),))
                case "variable":
                    return out.Expression("value", node.dtype, data=self._variable(node.data))
                case "load":
                    element = out.Element(node.data[0].position, node.dtype)
                    return out.Expression("value", node.dtype, data=self._values.position(element, lambda: element))
            return out.Expression(node.op, node.dtype, tuple(map(self._expression, node.args)))

        return self._expressions.position(node, make)

    def _assign(self, pairs: Iterable[tuple[Variable, Expr]]) -> out.Assign:
        linked = [(self._variable(scalar), self._expression(value)) for scalar, value in pairs]
        return out.Assign(tuple(target for target, _ in linked), tuple(value for _, value in linked))

    def _steps(self, block: s.Block, is_in_loop: bool) -> tuple[out.Step, ...]:
        return tuple(step for statement in block for step in self._step(statement, is_in_loop))

    def _step(self, statement: s.Statement, is_in_loop: bool) -> Iterator[out.Step]:
        match statement:
            case Launch():
                yield self._launch(statement)
            case LibraryCall():
                yield self._call(statement.call, statement.fallback)
            case s.Assign():
                yield self._assign(statement.pairs)
            case s.While():
                limit = dims.INT64_MAX if statement.limit is None else statement.limit
                position = None if is_in_loop else (self._size(statement.trip.as_dim()), self._size(limit))
                body = self._steps(statement.body, is_in_loop=True)
                yield out.While(
                    self._expression(statement.condition), body, statement.path, position, statement.makes_trips
                )
            case s.Spend():
                yield out.Spend(self._size(statement.trips))
            case s.If():
                arms = tuple(self._steps(arm, is_in_loop) for arm in statement.arms)
                yield out.If(self._expression(statement.condition), arms)
            case s.Swap():
                yield out.Swap(self._buffer(statement.buffer), self._buffer(statement.source))
            case s.Reserve() | s.Copy():
                buffer, size = self._buffer(statement.buffer), self._bytes(statement)
                if statement.buffer.size is None:
                    yield out.Reserve(buffer, size, isinstance(statement, s.Reserve) and not statement.fresh)
                if isinstance(statement, s.Copy):
                    yield out.Copy(buffer, self._buffer(statement.source), size, statement.origins)
            case s.Guard(check):
                yield out.Guard(self._check(check), self._size(check.condition), tuple(map(self._size, check.reported)))
            case s.Deliver():
                yield out.Deliver(self._deliveries[statement], tuple(map(self._expression, statement.numbers)))
            case _:
                raise AssertionError(statement)

    def _bytes(self, statement: s.Reserve | s.Copy) -> int:
        """A product that does not wrap as a size would, so that an absurd one is refused."""
        args, itemsize = tuple(map(self._size, statement.shape)), statement.buffer.dtype.itemsize
        return self._expressions.position((args, itemsize), lambda: out.Expression("bytes", None, args, itemsize))

    def _launch(self, launch: Launch) -> out.Launch:
        code = self._code

        def value(x: Buffer | Variable) -> int:
            if isinstance(x, Buffer):
                return self._buffer(x)
            return self._state(code.slots[x]) if x in code.slots else self._variable(x)

        start = [self._state(0), *([self._state(code.state_size)] if launch.uses_workspace else [])]
        effects = [(tuple(map(self._variable, launch.results)), self._assign([]))] if launch.results else []
        for assignment in launch.assignments:
            known = [(scalar, x) for scalar, x in assignment.pairs if scalar in self._wanted and may_repeat(x)]
            effects.append((tuple(map(self._variable, assignment.targets)), self._assign(known)))
        threads = self._size(launch.threads) if variables_in([index(launch.threads)]) <= code.on_host else None
        arguments = (*start, *map(value, launch.arguments))
        return out.Launch(
            launch.kernel, arguments, threads, tuple(effects), launch.has_checks, launch.kind, launch.origins
        )

    def _call(self, call: s.Call, fallback: Launch) -> out.Call | out.Launch:
        sizes = call.host_sizes
        variables = set(variables_of(sizes))
        # A wait for sizes that only the device knows would cost more than a library gains.
        if not variables <= self._code.on_host:
            return self._launch(fallback)
        buffers, numbers = tuple(self._buffer(x.buffer) for x in call.operands), tuple(map(self._size, sizes))
        is_checked = not variables.isdisjoint(self._code.checked_on_device)
        return out.Call(call.library, call.dtype, buffers, numbers, self._launch(fallback), is_checked)
