"""The lowered program. Everything outside a stage is uniform: on a GPU, every thread does it alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from cudaep._compiler.lower.expressions import Access, Buffer, Expr, index, rewrite, walk
from cudaep._compiler.program import Shareable
from cudaep._compiler.trace.ir import Check, Loop, Op, sources
from cudaep._graph import Watch
from cudaep._primitives import Datum, Dim, Shape

Resource: TypeAlias = Buffer | Op
"""A buffer, or the variable that holds a scalar."""


def read_by(nodes: Iterable[Expr]) -> set[Resource]:
    found: set[Resource] = set()
    for node in nodes:
        if node.op == "load":
            found.update([node.data[0], *sources([node.data[1]])])
        elif node.op == "index":
            found.update(sources([node.data]))
        elif node.op == "variable":
            found.add(node.data)
    return found


@dataclass(eq=False)
class Statement:
    """`kills` is what it replaces whole; `writes` includes that. Blocks inside it are not counted."""

    origins: frozenset[str] = field(default=frozenset(), kw_only=True)
    """The paths of the model's nodes whose work it does."""

    @property
    def expressions(self) -> Sequence[Expr]:
        return ()

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.expressions)

    @cached_property
    def reads(self) -> set[Resource]:
        return read_by(self.nodes) | set(self.whole_reads)

    @property
    def whole_reads(self) -> Sequence[Buffer]:
        return ()

    @property
    def kills(self) -> set[Resource]:
        return set()

    @cached_property
    def writes(self) -> set[Resource]:
        return self.kills

    @property
    def blocks(self) -> Sequence[Block]:
        return ()


Block: TypeAlias = list[Statement]


def every(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from every(inner)


def origins_of(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(statement.origins for statement in statements))


def edit(block: Block, change: Callable[[Statement], Statement | None]) -> None:
    """Replace or drop statements at every depth."""
    block[:] = [new for new in map(change, block) if new is not None]
    for statement in block:
        for inner in statement.blocks:
            edit(inner, change)


@dataclass(eq=False)
class Assign(Statement):
    """All the values are computed before any variable changes."""

    targets: Sequence[Op]
    values: Sequence[Expr]

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.values

    @property
    def kills(self) -> set[Resource]:
        return set(self.targets)


class Store(NamedTuple):
    """With `combine`, the value is combined with what is there."""

    access: Access
    value: Expr
    combine: str | None = None


class Reduction(NamedTuple):
    """What a stage combines along `axes`. If it `is_product`, as a matrix product is, terms need not be rounded."""

    op: str
    axes: tuple[int, ...]
    value: Expr
    target: Access | Op
    is_product: bool = False


@dataclass(eq=False)
class Stage(Statement):
    """Work at every point of `extents`. The points are independent, except in order along the `serial` axes.

    At each point all loads come before all stores.
    """

    extents: Shape
    stores: Sequence[Store] = ()
    reduction: Reduction | None = None
    serial: tuple[int, ...] = ()

    @cached_property
    def targets(self) -> list[Access]:
        reduced = [self.reduction.target] if self.reduction and isinstance(self.reduction.target, Access) else []
        return [store.access for store in self.stores] + reduced

    @property
    def values(self) -> list[Expr]:
        indirect = [store.access.indirect for store in self.stores if store.access.indirect]
        return [store.value for store in self.stores] + indirect + ([self.reduction.value] if self.reduction else [])

    @property
    def expressions(self) -> Sequence[Expr]:
        return [*self.values, *map(index, dict.fromkeys([*self.extents, *(x.offset for x in self.targets)]))]

    @cached_property
    def loads(self) -> list[Access]:
        return [node.access for node in self.nodes if node.op == "load"]

    @property
    def kills(self) -> set[Resource]:
        return {self.reduction.target} if self.reduction and isinstance(self.reduction.target, Op) else set()

    @cached_property
    def writes(self) -> set[Resource]:
        return self.kills | {target.buffer for target in self.targets}

    def rewritten(self, change: Callable[[Expr], Expr], move: Callable[[Access], Access] = lambda a: a) -> Stage:
        """With `change` applied to the expressions and `move` to the targets."""
        new = rewrite(self.values, change)
        stores = [
            Store(move(access._replace(indirect=access.indirect and new[access.indirect])), new[value], combine)
            for access, value, combine in self.stores
        ]
        if reduction := self.reduction:
            target = move(reduction.target) if isinstance(reduction.target, Access) else reduction.target
            reduction = reduction._replace(value=new[reduction.value], target=target)
        return replace(self, stores=stores, reduction=reduction)


@dataclass(eq=False)
class Reserve(Statement):
    """Make room for `shape`. A `fresh` buffer starts its life here; any other keeps its contents."""

    buffer: Buffer
    shape: Shape
    fresh: bool = True

    @property
    def expressions(self) -> Sequence[Expr]:
        return list(map(index, self.shape))

    @property
    def kills(self) -> set[Resource]:
        return {self.buffer} if self.fresh else set()

    @cached_property
    def writes(self) -> set[Resource]:
        return {self.buffer}


@dataclass(eq=False)
class Copy(Statement):
    """`buffer` becomes the first `shape` elements of `source`. Memory planning removes most of these."""

    buffer: Buffer
    source: Buffer
    shape: Shape

    @property
    def expressions(self) -> Sequence[Expr]:
        return list(map(index, self.shape))

    @property
    def whole_reads(self) -> Sequence[Buffer]:
        return [self.source]

    @property
    def kills(self) -> set[Resource]:
        return {self.buffer}


class Swap(Copy):
    """A copy whose source is dead afterwards, so that the two can trade their memory."""


@dataclass(eq=False)
class Sort(Statement):
    """For each of `rows` rows of `length` keys, the positions of the `count` largest, in order."""

    buffer: Buffer
    source: Buffer
    rows: Dim
    length: Dim
    count: Dim

    @property
    def expressions(self) -> Sequence[Expr]:
        return [index(self.rows), index(self.length), index(self.count)]

    @property
    def whole_reads(self) -> Sequence[Buffer]:
        return [self.source]

    @cached_property
    def writes(self) -> set[Resource]:
        return {self.buffer}


@dataclass(eq=False)
class Guard(Statement):
    check: Check

    @property
    def expressions(self) -> Sequence[Expr]:
        return [index(self.check.condition), *map(index, self.check.reported)]


@dataclass(eq=False)
class While(Statement):
    """`path` is None for a loop inside an operator, whose passes are not trips. `passes` is a guess."""

    condition: Expr
    body: Block
    path: str | None
    trip: Op
    limit: Dim | None
    passes: int
    traced: Loop
    homes: dict[Op, Buffer | None]
    """The carried tensors that are needed, each with its buffer before memory planning, or None for a variable."""

    @property
    def expressions(self) -> Sequence[Expr]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Block]:
        return [self.body]


@dataclass(eq=False)
class If(Statement):
    condition: Expr
    arms: Sequence[Block]

    @property
    def expressions(self) -> Sequence[Expr]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Block]:
        return self.arms


@dataclass(eq=False)
class Deliver(Statement):
    """Hand the host some numbers and buffers. Among all that are handed over, the buffers start at `first`."""

    numbers: Sequence[Expr]
    buffers: Sequence[Buffer]
    first: int

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.numbers

    @property
    def whole_reads(self) -> Sequence[Buffer]:
        return self.buffers


class Finish(Deliver):
    """The last statement, with the outputs."""


@dataclass(eq=False)
class Report(Deliver):
    """The program stops with what a watch shows. Its first number is the trips made."""

    watch: Watch
    values: Sequence[Datum]

    @property
    def kills(self) -> set[Resource]:
        """The host keeps these, and gives the program others."""
        return {buffer for buffer in self.buffers if buffer.kind == "output"}


@dataclass(eq=False)
class Lowered:
    """`parameters` are variables that the host sets: the inputs' run-time dimensions, then the first draws.

    The numbers of the `Finish` are the dimensions of the outputs that grow, then the next draws.
    """

    block: Block
    parameters: list[Op] = field(default_factory=list)
    draws: list[tuple[str, float | None]] = field(default_factory=list)
    shareable: Shareable = field(default_factory=Shareable)
    """The inputs and outputs that may be one array, as `aliasing.shareable` finds once memory is planned."""

    @property
    def deliveries(self) -> list[Deliver]:
        """The `Finish`, then the reports."""
        *reports, finish = (x for x in every(self.block) if isinstance(x, Deliver))
        return [finish, *reports]

    def variables(self) -> list[Op]:
        """In an order that depends on the program alone, as generated source must."""
        assigned = (x.targets if isinstance(x, Assign) else x.kills for x in every(self.block))
        return list(dict.fromkeys([*self.parameters, *(x for group in assigned for x in group if isinstance(x, Op))]))
