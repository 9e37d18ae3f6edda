"""Innermost loops of scalar work, in C. Each is a function that makes many trips with no place to stop.

A loop that can be resumed has two entries, and its buffers may overlap for all that a C compiler knows. It would keep
nothing in a register from one trip to the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudaep._compiler.emit.dialect import Dialect, Parameters
from cudaep._compiler.emit.functions import Functions
from cudaep._compiler.emit.nest import Lines, Nest, assigned, braced, break_unless
from cudaep._compiler.emit.scalars import ExpressionWriter, scalar_writer, type_name
from cudaep._compiler.lower import speculation
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Variable, variables_of
from cudaep._compiler.lower.facts import comparisons, sides
from cudaep._dtypes import BOOL, INT64
from cudaep._primitives import Dim, dims

_UNROLLED, _LONGEST_UNROLLED = 4, 32
_MOST_NESTED_TRIPS = 256
"""Loops inside the function make at most so many trips in one of its own."""


class LoopFunction(NamedTuple):
    """A loop's function, which gives 0, or else the number of the guard that has failed, counted from 1.

    It takes the buffers, the scalars, the addresses of the `changed` variables and of the budget, and the trip to end
    at. The budget is for the trips of the loops inside.
    """

    name: str
    parameters: Parameters
    changed: list[Variable]
    guards: list[s.Guard]


def nested_trips(block: s.Block) -> int | None:
    """The most trips of the loops in a block, if those are few and it has only scalar work.

    With no reservation in it, its buffers are all live, and so lie apart.
    """
    count = 0
    for x in block:
        inside = [nested_trips(inner) for inner in x.blocks]
        if None in inside:
            return None
        most = max(filter(None, inside), default=0)
        if isinstance(x, s.While) and x.makes_trips and isinstance(x.limit, int):
            count += max(x.limit, 0) * (1 + most)
        elif s.is_scalar(x):
            count += most
        else:
            return None
    return count if count <= _MOST_NESTED_TRIPS else None


def define(loop: s.While, lasting: set[s.Resource], dialect: Dialect, functions: Functions) -> LoopFunction:
    """The function of a loop whose body has `nested_trips`. The variables that are not `lasting` are its own."""
    guards = [x for x in s.every(loop.body) if isinstance(x, s.Guard)]
    lasting = lasting.union(loop.reads, *(variables_of(x.check.reported) for x in guards))
    written, used = list(dict.fromkeys(s.assigned(loop.body))), Parameters(dialect)
    changed = {x: f"c{k}" for k, x in enumerate(x for x in written if x in lasting)}
    names = {x: f"r{k}" for k, x in enumerate(written)}
    leave = [] if loop.going is None else [f"if (!{names[loop.going]}) break;"]
    body = [
        "int failed = 0;",
        *(f"{type_name(x.dtype)} {name} = {f'*{changed[x]}' if x in changed else 0};" for x, name in names.items()),
        *([f"#pragma GCC unroll {_UNROLLED}"] if _is_unrolled(loop) else []),
        *braced("do", _Emitter(names, used, guards).block(loop.body) + leave),
        f"while ({names[loop.trip]} < end);",
        *(["done:"] if guards else []),
        *(f"*{name} = {names[x]};" for x, name in changed.items()),
        "return failed;",
    ]
    parameters = [
        *used.pointers,
        *(f"{type_name(x.dtype)} {name}" for x, name in used.scalars.items()),
        *(f"{type_name(x.dtype)} *{name}" for x, name in changed.items()),
        "long long *budget",
        "long long end",
    ]
    name = functions.define(lambda name: braced(f"INLINE int {name}({', '.join(parameters)})", body), "loop")
    return LoopFunction(name, used, list(changed), guards)


class _Emitter:
    """The statements of a loop's function."""

    def __init__(self, names: Mapping[Variable, str], used: Parameters, guards: list[s.Guard]) -> None:
        self._names, self._used, self._guards = names, used, guards
        self._tests = 0

    def _writer(self) -> ExpressionWriter:
        used = self._used
        return scalar_writer(lambda x: self._names.get(x) or used.variable(x), used.pointer, used.own_functions)

    def block(self, block: s.Block, taken: Sequence[str] = ()) -> Lines:
        """A block's lines. If it is run whether or not it is reached, `taken` are the conditions under which it is."""
        return [line for statement in block for line in self._statement(statement, taken)]

    def _statement(self, statement: s.Statement, taken: Sequence[str]) -> Lines:
        writer = self._writer()
        match statement:
            case s.Assign():
                return [writer.assignment(statement.targets, statement.values)]
            case s.Stage():
                return braced("", Nest(statement, writer).point())
            case s.Guard(check):
                fault = [f"failed = {self._guards.index(statement) + 1};", "goto done;"]
                fault = braced(f"if (OPAQUE({' & '.join(taken)}))", fault) if taken else fault
                return braced(f"if ({_fails(check.condition, writer)})", fault)
            case s.While():
                body = [*break_unless(writer, statement.condition), "--*budget;", *self.block(statement.body)]
                unrolled = [f"#pragma GCC unroll {2 * _UNROLLED}"] if _is_unrolled(statement) else []
                return [*unrolled, *braced(f"while ({self._names[statement.trip]} < {statement.limit})", body)]
        assert isinstance(statement, s.If)
        self._tests += 1
        test = f"test{self._tests}"
        lines = [f"bool {test};", *assigned(writer, test, statement.condition)]
        if not (taken or _is_speculated(statement)):
            then, otherwise = map(self.block, statement.arms)
            return [*lines, *braced(f"if ({test})", then), *braced("else", otherwise)]
        results, writer = list[dict[Variable, str]](), self._writer()
        for (*work, last), side in zip(statement.arms, (test, f"!{test}"), strict=True):
            assert isinstance(last, s.Assign)
            lines += self.block(work, [*taken, side])
            results.append(dict(zip(last.targets, map(writer.value, last.values), strict=True)))
        chosen = [f"{self._names[x]} = {_select(x, test, a, results[1][x])};" for x, a in results[0].items()]
        return lines + braced("", writer.lines + chosen)


def _select(target: Variable, test: str, a: str, b: str) -> str:
    return f"CHOSEN({test}, {a}, {b})" if target.dtype == INT64 else f"{test} ? {a} : {b}"


def _fails(condition: Dim, writer: ExpressionWriter) -> str:
    """The test that a check fails. An index that counts from the front passes it in one comparison."""
    parts = list(comparisons(condition))
    test = " || ".join(f"RARELY({'!' * holds}{writer.dim(part)})" for part, holds in parts)
    match [sides(part) if not holds else () for part, holds in parts]:
        case [(index, low), (high, same)] if index == same and dims.bounds(low)[1] <= 0 <= dims.bounds(high + 1)[0]:
            return f"RARELY((unsigned long long){writer.dim(index)} >= {writer.dim(high + 1)}) && ({test})"
    return test


def _is_speculated(branch: s.If) -> bool:
    # A result that is itself a condition is branched on anyway.
    return speculation.is_cheap(branch) and any(x.dtype != BOOL for x in branch.arms[0][-1].kills)


def _is_unrolled(loop: s.While) -> bool:
    """Whether its jumps are much of a loop's time. One that selects waits for its results instead."""
    inside = list(s.every(loop.body))
    is_plain = not any(isinstance(x, s.While) or (isinstance(x, s.If) and _is_speculated(x)) for x in inside)
    return is_plain and len(inside) <= _LONGEST_UNROLLED
