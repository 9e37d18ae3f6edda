"""The lowered program. Everything outside a stage is uniform: on a GPU, every thread does it alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from cudaep._compiler import program
from cudaep._compiler.lower.expressions import (
    Access,
    Buffer,
    Expr,
    Variable,
    index,
    load,
    rewrite,
    stride,
    variables_of,
    walk,
)
from cudaep._compiler.program import Shareable, Spec, Watched
from cudaep._devices import cancellation
from cudaep._devices.forking import cached_property
from cudaep._dtypes import DType
from cudaep._graph import MAP
from cudaep._primitives import Dim, Shape

Resource: TypeAlias = Buffer | Variable
"""A buffer, or the variable that holds a scalar."""


def read_by(nodes: Iterable[Expr]) -> set[Resource]:
    """The buffers and variables that these nodes read themselves, without their arguments."""
    found: set[Resource] = set()
    for node in nodes:
        if node.op == "load":
            found.update([node.data[0], *variables_of([node.data[1]])])
        elif node.op == "index":
            found.update(variables_of([node.data]))
        elif node.op == "variable":
            found.add(node.data)
    return found


@dataclass(eq=False)
class Statement:
    """A step of the lowered program, with what it reads and writes.

    `kills` is what it replaces whole; `writes` includes that. Blocks inside it are not counted.
    """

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

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Statement | None:
        """This statement on the buffers that `find` gives for its own, or None if it then does nothing."""
        return self


class Parallel(Statement):
    """Work that a device's threads share. It is emitted as a function or a kernel of its own."""


def _loading_from(find: Callable[[Buffer], Buffer]) -> Callable[[Expr], Expr]:
    return lambda node: load(node.access._replace(buffer=find(node.data[0]))) if node.op == "load" else node


Block: TypeAlias = list[Statement]


def every(block: Block) -> Iterator[Statement]:
    """The statements of a block at every depth, each before those inside it."""
    for statement in block:
        cancellation.poll()  # Nearly every pass comes this way.
        yield statement
        for inner in statement.blocks:
            yield from every(inner)


def has_loops(block: Block) -> bool:
    return any(isinstance(x, While) for x in every(block))


def origins_of(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(statement.origins for statement in statements))


def edit(block: Block, change: Callable[[Statement], Statement | None]) -> None:
    """Replace or drop statements at every depth."""
    changed = []
    for statement in block:
        cancellation.poll()
        changed.append(change(statement))
    block[:] = [new for new in changed if new is not None]
    for statement in block:
        for inner in statement.blocks:
            edit(inner, change)


@dataclass(eq=False)
class Assign(Statement):
    """An assignment to variables. All the values are computed before any variable changes."""

    targets: Sequence[Variable]
    values: Sequence[Expr]

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.values

    @property
    def kills(self) -> set[Resource]:
        return set(self.targets)

    @property
    def pairs(self) -> list[tuple[Variable, Expr]]:
        return list(zip(self.targets, self.values, strict=True))

    def derived_from(self, sources: Set[Resource]) -> set[Variable]:
        """The targets whose values read any of `sources`."""
        return {target for target, value in self.pairs if not sources.isdisjoint(read_by(walk([value])))}

    def rewritten(self, change: Callable[[Expr], Expr]) -> Assign:
        new = rewrite(self.values, change)
        return replace(self, values=[new[value] for value in self.values])

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Assign:
        return self.rewritten(_loading_from(find))


def assigned(block: Block) -> Iterator[Variable]:
    """The variables that a block assigns at any depth, in its order."""
    for x in every(block):
        yield from (
            target for target in (x.targets if isinstance(x, Assign) else x.kills) if isinstance(target, Variable)
        )


class Store(NamedTuple):
    """A write of one element. With `combine`, the value is combined with what is there."""

    access: Access
    value: Expr
    combine: str | None = None


class Reduction(NamedTuple):
    """What a stage combines along `axes`. If it `is_product`, as a matrix product is, terms need not be rounded."""

    op: str
    axes: tuple[int, ...]
    value: Expr
    target: Access | Variable
    is_product: bool = False


@dataclass(eq=False)
class Stage(Parallel):
    """A parallel loop nest: work at every point of `extents`.

    The points are independent, except in order along the `serial` axes. At each point all loads come before all stores.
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
        return {self.reduction.target} if self.reduction and isinstance(self.reduction.target, Variable) else set()

    @cached_property
    def writes(self) -> set[Resource]:
        return self.kills | {target.buffer for target in self.targets}

    @property
    def scatters(self) -> bool:
        """Whether its points may meet in one element."""
        return any(store.combine or store.access.indirect for store in self.stores)

    def collapsed(self) -> dict[int, Dim]:
        """The extent of each axis, once those that continue each other in every address are joined into the inner."""
        offsets = {access.offset for access in (*self.targets, *self.loads)}
        offsets |= {node.data for node in self.nodes if node.op == "index"}
        extents, groups = dict(enumerate(self.extents)), (self.reduction.axes if self.reduction else (), self.serial)

        def continues(outer: int, inner: int) -> bool:
            alike = all((outer in group) == (inner in group) for group in groups)
            return alike and all(stride(x, outer) == stride(x, inner) * extents[inner] for x in offsets)

        while pair := next(((a, b) for a in extents for b in extents if a != b and continues(a, b)), None):
            extents[pair[1]] = extents[pair[1]] * extents.pop(pair[0])
        return extents

    def rewritten(self, change: Callable[[Expr], Expr], move: Callable[[Access], Access] = lambda a: a) -> Stage:
        """This stage with `change` applied to its expressions and `move` to its targets."""
        new = rewrite(self.values, change)
        stores = [
            Store(move(access._replace(indirect=access.indirect and new[access.indirect])), new[value], combine)
            for access, value, combine in self.stores
        ]
        if reduction := self.reduction:
            target = move(reduction.target) if isinstance(reduction.target, Access) else reduction.target
            reduction = reduction._replace(value=new[reduction.value], target=target)
        return replace(self, stores=stores, reduction=reduction)

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Stage:
        return self.rewritten(_loading_from(find), lambda access: access._replace(buffer=find(access.buffer)))


class LibraryOperand(NamedTuple):
    """A tensor as a library takes it. The offset and the strides are in elements."""

    buffer: Buffer
    offset: Dim
    strides: Shape


@dataclass(eq=False)
class Call(Statement):
    """A call of a library, and the `fallback` stage that does the same where the library is missing or would not pay.

    What `operands` and `sizes` mean is the library's own, as `lower.libraries` says. The result is the last operand.
    The library can take them only if `is_valid` holds.
    """

    library: str
    operands: Sequence[LibraryOperand]
    sizes: Shape
    is_valid: Dim
    fallback: Stage

    @property
    def dtype(self) -> DType:
        return self.operands[-1].buffer.dtype

    @property
    def host_sizes(self) -> list[Dim]:
        """The numbers that the host needs in order to make the call, as `program.Call` lists them."""
        return [self.is_valid, *self.sizes, *(dim for x in self.operands for dim in (x.offset, *x.strides))]

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.fallback.expressions

    @cached_property
    def writes(self) -> set[Resource]:
        return self.fallback.writes

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Call:
        operands = [x._replace(buffer=find(x.buffer)) for x in self.operands]
        return replace(self, operands=operands, fallback=self.fallback.renamed(find))


def stage_of(statement: Statement) -> Stage | None:
    """The statement if it is a stage, or its fallback if it is a call."""
    return statement.fallback if isinstance(statement, Call) else statement if isinstance(statement, Stage) else None


@dataclass(eq=False)
class Reserve(Statement):
    """An allocation of room for `shape`. A `fresh` buffer starts its life here; any other keeps its contents."""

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
    """A copy of the first `shape` elements of `source` into `buffer`. Memory planning removes most of these."""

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

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Copy | None:
        buffer, source = find(self.buffer), find(self.source)
        return None if buffer is source else replace(self, buffer=buffer, source=source)


class Swap(Copy):
    """A copy whose source is dead afterwards, so that the two can trade their memory."""


@dataclass(eq=False)
class Sort(Parallel):
    """A partial sort: for each of `rows` rows of `length` keys, the positions of the `count` largest, in order."""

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

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Sort:
        return replace(self, buffer=find(self.buffer), source=find(self.source))


@dataclass(eq=False)
class Check:
    """A condition that must hold, the numbers that the program reports if it does not, and what the host then says."""

    condition: Dim
    reported: Sequence[Dim]
    description: program.Check


@dataclass(eq=False)
class Guard(Statement):
    """A check, at the point where it is made."""

    check: Check

    @property
    def expressions(self) -> Sequence[Expr]:
        return [index(self.check.condition), *map(index, self.check.reported)]


def assumption(condition: Dim, path: str) -> Guard:
    """A check about a loop whose failure is no error. The program is then compiled again, with `path` disproved."""
    return Guard(Check(condition, [], program.Check(path, "Loop", (), None)))


class LoopValue(NamedTuple):
    """A value of a model's loop, kept to be explained. One with a `step` follows from the trip number."""

    spec: Spec
    step: int | None
    homes: list[Resource]
    """Where its tensors that are needed lie, before memory planning."""


@dataclass(eq=False)
class While(Statement):
    """A loop, which tests its condition before each pass.

    `path` is None for a loop inside an operator, whose passes are not trips. `passes` is a guess.
    """

    condition: Expr
    body: Block
    path: str | None
    trip: Variable
    limit: Dim | None
    passes: int
    state: Sequence[LoopValue]
    rows: Sequence[LoopValue]
    going: Variable | None = None
    """The model's own condition, unless the body always says to go on."""
    trips: Dim | None = None
    """How many passes it makes, if that is known before the first."""
    activity: Variable | None = None
    """A reduction that asks whether any row is active, in a loop whose other rows stay as they are."""
    by_rows: str | None = None
    """If each pass takes independent rows many trips on, what a row is given to, in words."""
    collapsed: While | None = None
    """An inner loop whose trips have become this one's. It is kept to be explained."""

    @property
    def makes_trips(self) -> bool:
        """Whether each pass is one trip."""
        return self.path not in (None, MAP) and self.by_rows is None

    @property
    def expressions(self) -> Sequence[Expr]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Block]:
        return [self.body]


@dataclass(eq=False)
class If(Statement):
    """A branch. The first of its two arms is taken if the condition holds. With `is_rare`, on one trip at most."""

    condition: Expr
    arms: Sequence[Block]
    is_rare: bool = False

    @property
    def expressions(self) -> Sequence[Expr]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Block]:
        return self.arms


def is_scalar(statement: Statement) -> bool:
    """Whether it is a branch, a check, or work on single numbers."""
    if isinstance(statement, Stage):
        return not statement.extents and statement.reduction is None
    return isinstance(statement, Assign | If | Guard)


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """A loop or a branch with other blocks in it."""
    if isinstance(statement, While):
        return replace(statement, body=change(statement.body))
    assert isinstance(statement, If)
    return replace(statement, arms=list(map(change, statement.arms)))


def copied(block: Block) -> Block:
    """A block that can be edited at every depth without changing this one."""
    return [with_blocks(x, copied) if x.blocks else x for x in block]


@dataclass(eq=False)
class Spend(Statement):
    """A charge to the run's budget, for the trips that independent rows have made."""

    trips: Dim

    @property
    def expressions(self) -> Sequence[Expr]:
        return [index(self.trips)]


@dataclass(eq=False)
class Deliver(Statement):
    """A handing of numbers and buffers to the host. Among all that are delivered, the buffers start at `first`."""

    numbers: Sequence[Expr]
    buffers: Sequence[Buffer]
    first: int
    specs: tuple[Spec, ...]
    watch: Watched | None = None

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.numbers

    @property
    def whole_reads(self) -> Sequence[Buffer]:
        return self.buffers

    def renamed(self, find: Callable[[Buffer], Buffer]) -> Deliver:
        return replace(self, buffers=list(map(find, self.buffers)))


class Finish(Deliver):
    """The last statement, with the outputs."""


class WatchReport(Deliver):
    """A stop that delivers what a watch shows. Its first number is the trips made."""

    @property
    def kills(self) -> set[Resource]:
        """The outputs, which the host keeps. It gives the program others."""
        return {buffer for buffer in self.buffers if buffer.kind == "output"}


@dataclass(eq=False)
class Lowered:
    """A whole lowered program.

    `parameters` are variables that the host sets: the inputs' run-time dimensions, then the first draws.

    The numbers of the `Finish` are the dimensions of the outputs that grow, then the next draws.
    """

    block: Block
    parameters: list[Variable] = field(default_factory=list)
    draws: list[tuple[str, float | None]] = field(default_factory=list)
    constants: dict[Buffer, program.Constant] = field(default_factory=dict)
    shareable: Shareable = field(default_factory=Shareable)
    """The inputs and outputs that may be one array, as `memory.shareable` finds once memory is planned."""

    @property
    def deliveries(self) -> list[Deliver]:
        """The `Finish`, then the reports."""
        *reports, finish = (x for x in every(self.block) if isinstance(x, Deliver))
        return [finish, *reports]

    def variables(self) -> list[Variable]:
        """The variables, in an order that depends on the program alone, as generated source must."""
        return list(dict.fromkeys([*self.parameters, *assigned(self.block)]))

    def variable_names(self) -> dict[Variable, str]:
        """The names that a listing and a persistent program's source give the variables."""
        return {x: f"v{k}" for k, x in enumerate(self.variables())}
