"""The recording of operations, with common subexpressions merged and invariants hoisted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cudaep._compiler.trace.ir import PACK_LIMIT, Check, Kind, Op, Region, sources
from cudaep._dtypes import BOOL, INT64, DType, HostArray
from cudaep._primitives import Dim, Shape, Sym, dims

_COMPARED_BY_CONTENT = 512
"""A larger constant is known by its address instead."""


class Undecided(Exception):
    """The signal that what is being traced depends on a run-time condition, and must be traced for each answer."""

    def __init__(self, condition: Dim) -> None:
        self.condition = condition


class Builder:
    """The trace so far, and the region that it is being recorded into."""

    def __init__(self) -> None:
        self.root = self.region = Region()
        self.passes = itertools.count()
        self.node = ("", "")
        """The path and the operator of the node that is being traced. Whoever traces keeps it current."""
        self.expanding: str | None = None
        """The path of the model's node whose function body is being traced."""
        self.part_starts: dict[Op, list[int]] = {}
        """Where a concatenation's parts begin, and the last one ends. Empty if that is known only at run time."""
        self._made: dict[Any, Op] = {}
        self._checked: dict[Dim, Region] = {}
        self._abbreviations: dict[Sym, Sym] = {}
        self._bounded: dict[Sym, Sym] = {}
        self._conditions: dict[Dim, None] = {}

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Record into `region`. What is recorded before a loop on behalf of its body keeps the body's conditions."""
        outer = self.region, self._conditions
        self.region, self._conditions = region, self._conditions | dict.fromkeys(_undecided(region))
        try:
            yield
        finally:
            self.region, self._conditions = outer

    def is_usable(self, op: Op) -> bool:
        """Whether `op` is sure to have been computed when control reaches the current region."""
        in_scope = op.region.is_open and op.region.depth <= self.region.depth
        return in_scope and all(condition in self._conditions for condition in op.predicate)

    def is_visible(self, dim: Dim, region: Region | None = None) -> bool:
        """Whether `dim` is sure to have its value in `region`, or else in the current one."""
        known, pending, seen = _known_in(region or self.region), sources([dim]), set()
        while pending:
            if (op := pending.pop()) in seen:
                continue
            seen.add(op)
            if not op.region.is_open or not known.issuperset(op.predicate):
                return False
            # Cheap work may be done on a placeholder, without the predicate of what that stands for.
            pending += op.needs if _is_cheap(op) else ()
        return True

    def answer(self, condition: Dim) -> bool | None:
        """Whether a condition holds in the current region, or None if that shows only at run time."""
        if not isinstance(condition, Sym):
            return bool(condition)
        known = _known_in(self.region)
        return True if condition in known else False if dims.negate(condition) in known else None

    def decide(self, condition: Dim) -> bool:
        """The `answer`, or `Undecided`."""
        if (answer := self.answer(condition)) is None:
            raise Undecided(condition)
        return answer

    def constant(self, value: HostArray) -> Op:
        """The one operation that stands for this array."""
        small = value.size <= _COMPARED_BY_CONTENT
        key = (value.dtype, value.shape, value.tobytes() if small else (value.ctypes.data, value.strides))
        if key not in self._made:
            self._made[key] = self.declare(Op("constant", (), value, value.dtype, value.shape), self.root)
        return self._made[key]

    def release(self) -> None:
        """Let go of the constants' arrays. The trace is full of cycles, so they would stay until a collection."""
        for op in self._made.values():
            if op.kind == "constant":
                op.detail = None
        self._made.clear()

    def scalar(self, dim: Dim, dtype: DType) -> Op:
        """A dimension as a rank-0 tensor."""
        if not isinstance(dim, Sym):
            return self.constant(np.array(int(dim) % 2**64, np.uint64).astype(dtype))
        atom = dim.atom
        if atom is not None and atom.source is not None and atom.source.dtype == dtype:
            return atom.source  # type: ignore[no-any-return]
        return self.add("dim", (), dim, dtype, (), [dim])

    def abbreviate(self, formula: Sym) -> Sym:
        """A variable that holds a long formula. It is computed as soon as it can be, so every later use shares it."""
        if formula not in self._abbreviations:
            region = max((source.region for source in sources([formula])), key=lambda region: region.depth)
            self._abbreviations[formula] = self._variable(formula, region)
        return self._abbreviations[formula]

    def bounded(self, size: Any, most: int) -> Sym:
        """A variable that holds a size, which the checks so far keep within [0, `most`]."""
        found = self._bounded.get(size)
        if found is None or not self.is_visible(found):
            found = self._bounded[size] = self._variable(size, self.region, (0, most))
        return found

    def _variable(self, formula: Sym, region: Region, limits: tuple[int, int] | None = None) -> Sym:
        value = Op("dim", (), formula, INT64, (), [formula])
        variable = Op("map", [value], "cast", INT64, ())
        for op in (value, variable):
            self._record(op, region).level = _level(op)
        variable.symbol = dims.abbreviation(formula, variable, limits)
        return variable.symbol

    @staticmethod
    def declare(op: Op, region: Region) -> Op:
        """Make `op` a value that the region is given, rather than one that it computes."""
        op.region, op.level = region, region.loop_depth
        return op

    def append(self, op: Op) -> Op:
        """Record an operation exactly here, since it has an effect."""
        return self._record(op, self.region)

    def _record(self, op: Op, region: Region) -> Op:
        op.origin = self.expanding or self.node[0]
        region.ops.append(self.declare(op, region))
        return op

    def add(
        self, kind: Kind, args: Sequence[Op], detail: Any, dtype: DType, shape: Shape, used: Sequence[Dim] = ()
    ) -> Op:
        """Record a pure operation. `used` lists the dimensions in `detail`."""
        key = (kind, tuple(args), detail, dtype, shape)
        op = self._made.get(key)
        if op is None or not self.is_usable(op):
            op = Op(kind, args, detail, dtype, shape, used)
            home, level = self._home(op), _level(op)
            if kind == "dense" and not detail and level == self.region.loop_depth:
                return args[0]  # A better layout does not repay a copy on every trip, unless its detail says so.
            op.predicate = self._predicate(op, home)
            self._made[key] = self._record(op, home)
            op.level = level
            if level < home.loop_depth and not _is_cheap(op):
                op.invariant_in = next(x for x in home.outwards() if x.loop and x.loop_depth == level + 1)
        return op

    def _home(self, op: Op) -> Region:
        """The outermost region that has `op`'s operands and, unless it is as cheap as a scalar, its predicate."""
        depth = max((need.region.depth for need in op.needs), default=0)
        is_cheap = _is_cheap(op)
        relies_on_checks = _has_computed_addresses(op) or any(arg.dims for arg in op.args if arg.kind != "dim")
        home = self.region
        if not is_cheap:
            depth = max(depth, _depth(self._conditions.keys() - _known_in(home)))
        for region in self.region.outwards():
            if region.parent is None or region.depth <= depth or (relies_on_checks and region.pinned):
                break
            if region.loop is not None:
                home = region.parent
            if not is_cheap:
                depth = max(depth, _depth(region.conditions))
        return home

    def _predicate(self, op: Op, home: Region) -> tuple[Dim, ...]:
        """The conditions that hold here but not in `home`. Cheap work takes on only those of what it reads."""
        if not self._conditions or op.kind in ("dim", "pack", "empty"):
            return ()
        wanted = {c for need in op.needs for c in need.predicate} if _is_cheap(op) else self._conditions
        known = _known_in(home)
        return tuple(condition for condition in self._conditions if condition in wanted and condition not in known)

    def check(self, check: Check) -> None:
        """Record a check, unless one on the same condition has been passed on the way here."""
        condition = check.condition
        earlier = self._checked.get(condition)
        if isinstance(condition, Sym) and any(region is earlier for region in self.region.outwards()):
            return
        self._checked[condition] = self.region
        self.append(Op("check", (), check, BOOL, (), [condition, *check.reported]))
        for part in _conjuncts(condition):
            self.region.pinned |= all(op.region is not self.region for op in sources([part]))


def _undecided(region: Region) -> list[Dim]:
    return [condition for condition in region.conditions if isinstance(condition, Sym) or not condition]


def _known_in(region: Region) -> set[Dim]:
    return {condition for outer in region.outwards() for condition in outer.conditions}


def _level(op: Op) -> int:
    return max((need.level for need in op.needs), default=0)


def _depth(conditions: Iterable[Dim]) -> int:
    return max((source.region.depth for source in sources(conditions)), default=0)


def _is_cheap(op: Op) -> bool:
    """Whether `op` is no more than a little scalar work, which may be done though nothing comes to read it."""
    if op.kind in ("view", "dim", "pack", "empty") or (op.kind == "reshape" and op.args[0].kind == "input"):
        return True
    return all(x.count <= PACK_LIMIT for x in (op, *(op.args[1:] if op.kind == "gather" else op.args)))


def _has_computed_addresses(op: Op) -> bool:
    return op.kind != "dim" and (bool(op.dims) or op.kind in ("gather", "scatter"))


def _conjuncts(condition: Dim) -> list[Dim]:
    parts, pending, seen = [], [condition], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        atom = part.atom if isinstance(part, Sym) else None
        if atom is not None and atom.definition is not None:
            pending.append(atom.definition)
        elif atom is not None and atom.op == "minimum":
            pending += atom.args
        else:
            parts.append(part)
    return parts
