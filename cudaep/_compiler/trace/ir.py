"""The traced program: operations in single-assignment form, in nested regions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from cudaep._dtypes import INT64, DType, HostArray, extremes
from cudaep._primitives import Datum, Dim, Shape, Sym, Tensor, dims

Kind = Literal[
    "constant", "input", "input_dim", "dim", "pack", "empty", "iota", "map", "view", "reshape", "dense", "concat",
    "gather", "scatter", "reduce", "cumulative", "argsort", "dot", "draw", "check", "report", "loop", "if", "carried",
    "result", "pointwise", "block_dot",
]  # fmt: skip

PACK_LIMIT = 16
"""The most elements that are kept as scalars."""


class Op(Tensor):
    """An operation, and the tensor that it gives.

    kind        args                     detail
    constant                             the array
    input                                its position among the program's tensors
    input_dim                            an `InputDim`
    dim                                  a `Sym`; an integer or boolean scalar that costs no variable
    pack        scalars, row-major       a small tensor that lives in registers
    empty                                contents that nothing reads
    iota
    map         operands of one shape    the elementwise primitive, "cast", "bit_cast", "order_key" or "fma"
    pointwise   operands                 a `Formula`
    view        source                   a `View`
    reshape     source
    dense       source                   a row-major copy
    concat      parts                    the axis
    gather      source, indices          the first indexed axis; the indices are broadcast and not negative
    scatter     source, updates, indices the reduction
    reduce      source                   (the primitive, the axes)
    cumulative  source                   (the primitive, the axis)
    argsort     integer keys             the largest come first
    dot         a, b                     (batch axes, contracted axes)
    block_dot   a, b, scales, any zeros  the bits of a weight
    draw                                 (the node's path, its seed)
    check                                a `Check`
    report      the values' tensors      (the `Watch`, the values, the trips made)
    loop                                 a `Loop`
    if          the condition            a `Branch`
    carried                              a `Carry`, or None for the trip number; a value that a body is given
    result                               a `Carry` or a `Merge`, or None for the trips made; what a loop or an If gives
    """

    __slots__ = ("args", "detail", "dims", "invariant_in", "kind", "level", "origin", "predicate", "region", "symbol")

    def __init__(
        self, kind: Kind, args: Sequence[Op], detail: Any, dtype: DType, shape: Shape, used: Sequence[Dim] = ()
    ) -> None:
        self.kind: Kind = kind
        self.args, self.detail, self.dtype, self.shape = tuple(args), detail, dtype, shape
        self.dims = [dim for dim in (*shape, *used) if isinstance(dim, Sym)]
        self.symbol: Sym | None = None
        self.origin: str | None = None
        """The path of the model's node that it was recorded for."""
        self.predicate: tuple[Dim, ...] = ()
        """While tracing: the conditions of the regions that it was hoisted from. Unless all hold, nothing reads it."""
        self.region: Region
        self.level: int
        """The depth of the innermost loop on whose trips its value depends, or 0."""
        self.invariant_in: Region | None = None
        """The outermost body that it could not be hoisted from, and in which it is computed only on first arrival."""

    @property
    def needs(self) -> list[Op]:
        """The operands, and the scalars that its dimensions are made of."""
        return [*self.args, *sources(self.dims)]

    @property
    def base(self) -> Op:
        """The tensor that this one is a view of, or else itself."""
        return self.args[0] if self.kind == "view" else self

    @property
    def addressed(self) -> Sequence[Op]:
        """The operands that it reads by address, and which must therefore be in memory."""
        if self.kind in ("dot", "block_dot", "reshape", "argsort"):
            return self.args
        return self.args[:1] if self.kind in ("gather", "scatter") else ()

    @property
    def regions(self) -> Sequence[Region]:
        """A loop's body, or an If's arms."""
        return [self.detail.body] if self.kind == "loop" else self.detail.regions if self.kind == "if" else ()

    @property
    def count(self) -> float:
        """The number of elements, or infinity if it is known only at run time."""
        return math.prod(self.shape) if dims.is_static(self.shape) else math.inf  # type: ignore[arg-type]

    @property
    def value(self) -> HostArray | None:
        return self.detail if self.kind == "constant" else None

    def as_dim(self, limits: tuple[int, int] | None = None) -> Dim:
        """This integer or boolean scalar as a dimension. `limits` count only the first time."""
        if self.kind == "constant":
            return dims.wrapped(int(self.detail))
        if self.kind == "dim":
            return self.detail  # type: ignore[no-any-return]
        if self.symbol is None:
            low, high = limits or extremes(INT64 if self.dtype.itemsize == 8 else self.dtype)
            self.symbol = dims.symbol(int(low), int(high), self)
        return self.symbol


def traced(x: object) -> Op:
    """A tensor that a primitive gave while tracing."""
    assert isinstance(x, Op)
    return x


def sources(given: Iterable[Dim]) -> list[Op]:
    """The scalars that these dimensions are made of."""
    return [atom.source for dim in given for atom in dims.symbols(dim) if atom.source is not None]


def flatten(region: Region) -> Iterator[Op]:
    """The operations in program order, each loop or If after its contents."""
    for op in region.ops:
        for inner in op.regions:
            yield from flatten(inner)
        yield op


def live_ops(root: Region, outputs: Sequence[Op]) -> set[Op]:
    """The operations that the outputs, the control flow and the effects depend on."""
    live: set[Op] = set()
    pending = [*outputs, *(op for op in flatten(root) if op.kind in ("check", "report", "loop", "if"))]
    while pending:
        if (op := pending.pop()) in live:
            continue
        live.add(op)
        pending += op.needs + sources(op.predicate)
        link = op.detail
        if isinstance(link, Loop):
            pending += [link.enter, link.proceed]
        elif isinstance(link, Carry):
            pending += [link.inner, link.first, link.next]
        elif isinstance(link, Merge):
            pending += link.values.values()
    return live


@dataclass(frozen=True, eq=False)
class TaggedUnion:
    """A value that is one of several `members`, which differ in rank, in type, or in being an empty optional.

    Those that it is not hold placeholders. The tag is the length of `marker`, a tensor with no elements, so whatever
    carries, joins or delivers a size does the same for a tag.
    """

    marker: Op
    members: tuple[Datum, ...]

    @property
    def tag(self) -> Dim:
        """The position of the member that it is."""
        return self.marker.shape[0]

    def holds(self, position: int) -> Dim:
        """The condition that it is this member. That of an If's result is the If's own, where that can be."""
        if len(self.members) > 2:
            return dims.equal(self.tag, position)
        low, high = dims.bounds(self.tag)
        is_second = self.tag if low >= 0 and high <= 1 else dims.negate(dims.equal(self.tag, 0))
        return is_second if position else dims.negate(is_second)


Traced: TypeAlias = Datum | TaggedUnion
"""Whatever an ONNX value can hold while tracing. Operators see only one member of a union at a time."""


class InputDim(NamedTuple):
    """A run-time dimension of an input: the tensor, the axis, and a size that it was seen to have."""

    position: int
    axis: int
    typical: int


class View(NamedTuple):
    """A strided mapping from a view's indices to its source's.

    Source index `k` is `offsets[k]` plus `step * i` for each of the view's axes that is `(k, step)` in `axes`.

    An axis that is None repeats its element, or has only one.
    """

    offsets: Shape
    axes: tuple[tuple[int, Dim] | None, ...]

    def source_index(self, index: Sequence[Dim]) -> Shape:
        result = list(self.offsets)
        for position, axis in zip(index, self.axes, strict=True):
            if axis is not None:
                result[axis[0]] = result[axis[0]] + position * axis[1]
        return tuple(result)


@dataclass(eq=False)
class Region:
    """A body, a branch or the whole program.

    Control enters it from its parent if its `conditions` all hold. It is `pinned` once it holds a check on values
    from outside, which what follows may rely on.
    """

    parent: Region | None = None
    loop: Loop | None = None
    conditions: tuple[Dim, ...] = ()
    ops: list[Op] = field(default_factory=list)
    is_open: bool = True
    pinned: bool = False

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        self.loop_depth: int = (self.parent.loop_depth if self.parent else 0) + (self.loop is not None)

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region is not None:
            yield region
            region = region.parent


@dataclass(eq=False)
class Carry:
    """One carried tensor: `inner` in the body, `first` on the first trip and `next` after, `result` at the end."""

    inner: Op
    first: Op
    next: Op
    result: Op


class Held(NamedTuple):
    """A carried value as the body sees it. One with a `step` has no `carries`: it follows from the trip number."""

    value: Traced
    step: int | None
    carries: list[Carry]


@dataclass(eq=False)
class Loop:
    """A Loop, a Scan, or the loop inside an operator, whose `path` is None.

    It runs while `trip` is below `limit` and the condition holds: `enter` at first, then `proceed`. Afterwards `trips`
    is the number of trips made.
    """

    path: str | None
    limit: Dim | None
    enter: Op
    body: Region = field(init=False)
    trip: Op = field(init=False)
    trips: Op = field(init=False)
    proceed: Op = field(init=False)
    carries: list[Carry] = field(default_factory=list)
    has_unions: bool = False
    """Whether a carried value has been seen to change its rank, or to fill an optional."""
    is_peeled: bool = False
    """Whether the body is traced twice, for the first trip and for the others."""
    activity: Op | None = None
    """A reduction that asks whether any row is active, if the other rows stay as they are."""
    state: list[Held] = field(default_factory=list)
    collected: list[Held] = field(default_factory=list)
    """The scan outputs, each as its row. This and `state` are kept only to be explained."""


@dataclass(eq=False)
class Merge:
    """One result of an If, and its value in each branch (0 is `then`) that does not always fault."""

    result: Op
    values: dict[int, Op]


@dataclass(eq=False)
class Branch:
    """An If: its two arms, `then` first, and its results."""

    regions: tuple[Region, Region]
    merges: list[Merge]


@dataclass(eq=False)
class Check:
    """A condition that must hold. With no message it is an assumption, and failing it means compiling again."""

    condition: Dim
    path: str
    op_type: str
    loops: tuple[Loop, ...]
    message: str | None
    details: tuple[Any, ...] = ()

    @property
    def reported(self) -> list[Sym]:
        """What a message needs from the run: the trips, then the details' run-time dimensions."""
        flat = [dim for d in self.details for dim in _dims_in(d)]
        return [dim for dim in (*(loop.trip.as_dim() for loop in self.loops), *flat) if isinstance(dim, Sym)]


def _dims_in(detail: Any) -> Sequence[Any]:
    return detail.shape if isinstance(detail, Tensor) else detail if isinstance(detail, tuple | list) else [detail]
