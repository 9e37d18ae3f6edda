"""`Program`, the compiler's result, and all that execution knows of the compiler.

A program is plain data. It refers to no graph and to neither IR, so it can be printed, compared and stored, and it
owns no device memory, so any number of runs can share it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias

from cudaep._devices import BlockShape
from cudaep._dtypes import DType, HostArray

# What goes in and comes out.


class TensorSpec(NamedTuple):
    """A tensor's type. A dimension that is a name is known only at run time, and inputs' equal names are equal."""

    dtype: DType
    shape: tuple[int | str, ...]

    @property
    def is_static(self) -> bool:
        return not any(isinstance(dim, str) for dim in self.shape)


RUN_TIME = "?"
"""The name of every run-time dimension of an output."""


@dataclass(frozen=True)
class SequenceSpec:
    """A sequence's type. A `stacked` sequence is the rows of its one item, so its length can vary at run time.

    A ragged one has its tensors end to end in its first item, and their table in its second. That has a row of zeros,
    then for each tensor where it ends, its rank, and its dimensions padded with zeros.
    """

    dtype: DType
    items: tuple[TensorSpec, ...]
    stacked: bool = False
    ragged: tuple[tuple[int | None, ...], ...] = ()
    """Of a ragged sequence, the constant dimensions that its tensors of each rank have in common."""


@dataclass(frozen=True)
class UnionSpec:
    """The type of an output that is one of several `members`, which differ in rank or in being an empty optional.

    Its tensors are the `marker`, which has no elements and whose length says which member it is, then each member's.
    """

    marker: TensorSpec
    members: tuple[Spec, ...]
    is_static = False


@dataclass(frozen=True, eq=False)
class Known:
    """An input that is compiled in as a constant."""

    value: HostArray


Spec: TypeAlias = TensorSpec | SequenceSpec | UnionSpec | Known | None
"""None is an empty optional."""


class Inputs(NamedTuple):
    """How a program takes its inputs: as `count` tensors, which are those of its inputs that are not `Known`."""

    count: int  # type: ignore[assignment]
    packed: Mapping[int, SequenceSpec]
    """The inputs that are stacked or ragged sequences, and so come as one tensor or two."""
    resized: frozenset[int]
    """The tensors that have a run-time dimension."""
    dimensions: tuple[tuple[int, int], ...]
    """The tensor and the axis that each run-time dimension is read from."""


@dataclass
class Shareable:
    """The pairs (input, output), by position, that may be one array. Listing them would take a square's room.

    A step is a position among the program's outermost statements.
    """

    last_reads: dict[int, tuple[int | None, int]] = field(default_factory=dict)
    """Each input's size, and the last step that needs it."""
    first_writes: dict[int, tuple[int | None, int]] = field(default_factory=dict)
    """Each output's size, and the first step that writes it."""
    copied: set[tuple[int, int]] = field(default_factory=set)
    """The pairs whose output starts as a copy of the input."""
    overwrites: set[int] = field(default_factory=set)
    """The steps that may be the first to overwrite an input."""

    def __contains__(self, pair: tuple[int, int]) -> bool:
        read, write = self.last_reads.get(pair[0]), self.first_writes.get(pair[1])
        return pair in self.copied or (read is not None and write is not None and read[0] == write[0] and read < write)


class Constant(NamedTuple):
    """An array that the program reads, in row-major order and with `padding` zeros after each row."""

    value: HostArray
    padding: int
    may_move: bool
    """Whether it is worth a second copy on the host, to start on a cache line."""


class Watched(NamedTuple):
    """What a watch shows. The fields are those of `cudaep._graph.Watch`."""

    path: str
    names: tuple[str, ...]
    ends_trip: bool
    among: tuple[str, ...]
    appended: Mapping[str, bool]


class Delivery(NamedTuple):
    """Values that the program hands to the host: its outputs, or what a `watch` shows.

    A tensor of constant size is written to memory that the host provides, the first of them at `first` among all that
    the program delivers. Any other is left in a growing buffer, which `growing` names as `Persistent` or `Staged` does.
    """

    specs: tuple[Spec, ...]
    first: int
    growing: tuple[int | None, ...]
    watch: Watched | None


class Check(NamedTuple):
    """What to say when a check fails. The program reports the trip of each of the `loops`, and then other numbers."""

    path: str
    op_type: str
    loops: tuple[str, ...]
    problem: tuple[str | int, ...] | None
    """Text, and the positions of those other numbers. None for an assumption, whose failure means compiling again."""


class Placement(NamedTuple):
    """A loop's value, and where the program keeps it in words."""

    spec: Spec
    place: str


class Counts(NamedTuple):
    """What one trip of a loop does on a GPU, at typical sizes. A branch counts as its larger arm, a rare one not."""

    stages: int = 0
    steps: int = 0
    """The loop iterations of each stage's busiest thread, added up."""
    block_barriers: int = 0
    grid_barriers: int = 0
    library_calls: int = 0
    cycles: int = 0
    """Its price."""
    blocks: int = 0
    """This and the next: the most that are at work in any one stage."""
    threads: int = 0


class Choice(NamedTuple):
    """How the strategy of an outermost loop, and so of the loops in it, was chosen."""

    loop: str | None
    """The path by which a measurement names it."""
    prices: Mapping[str, int]
    """Its cycles under each strategy that was considered."""
    rivals: tuple[str, ...]
    """The other strategies whose prices are too close to decide."""
    is_measured: bool


class LoopPlacement(NamedTuple):
    """Where a program keeps one loop's values. `kernels` counts those of a staged body, at every depth."""

    counter: str
    condition: str
    state: tuple[Placement, ...]
    rows: tuple[Placement, ...]
    kernels: int | None
    strategy: str
    trip: Counts | None
    """None on a CPU. For a loop that goes `by_rows`, the steps and the barriers are those of one group."""
    choice: Choice
    by_rows: str | None
    """What each independent row is given to, in words."""


# A program that is one function.


class Slot(IntEnum):
    """The head of the frame, the int64 array through which the host and a persistent program talk."""

    BUDGET = 0
    """How many trips the program may start. It writes back what is left."""
    STOP = 1
    """Why it has returned, as a `Stop`."""
    POINT = 2
    """Where to resume, 0 being the start. After a fault, which check failed."""
    CYCLES = 3
    """Likewise the cycles that it may spend, by its own estimate, before it stops at the top of a loop."""
    NEEDED = 4
    HEAP = 5
    HEAP_END = 6
    ARENA = 7
    SHARE = 8
    """The address of the function through which C reaches the host's threads."""
    WORKSPACE = 9
    """The address of a grid's workspace, which has its barrier's counter and its partial reductions."""
    LOOP = 10
    """This and the next two: which outermost loop was last entered, counted from 1, its trips made, and its limit."""
    TRIPS = 11
    LIMIT = 12
    PARTS = 13
    """The offset in the workspace of the set of partial reductions that was used last."""


class Stop(IntEnum):
    """Why a persistent program has returned to the host."""

    FINISHED = 0
    BUDGET_USED = 1
    """Before a trip."""
    OUT_OF_ROOM = 2
    FAULT = 3
    CYCLES_USED = 4
    """In a loop inside an operator."""
    REPORT = 5
    BUDGET_EXCEEDED = 6
    """After independent rows have made more trips than were granted."""
    CALL = 7
    """For the host to call a library. It then sets NEEDED to whether the fallback must do the work after all."""
    HANDED_OVER = 8
    """To the next kernel, which is already queued."""


class Section(NamedTuple):
    """A part of a program that a profile times: its kind, the innermost loop around it, and the paths of its nodes."""

    kind: str
    loop: str | None
    origins: frozenset[str]


class Entry(NamedTuple):
    """A function of a persistent program. It goes on from the points from `first_point` up to the next one's."""

    name: str
    strategy: str
    blocks: int
    """The most that it can use."""
    threads: int
    shared_bytes: int
    first_point: int

    @property
    def shape(self) -> BlockShape:
        return BlockShape(self.threads, self.shared_bytes)


class HostCall(NamedTuple):
    """A library that a persistent kernel stops for. It reports its `buffers`' addresses, then a `Call`'s sizes."""

    library: str
    dtype: DType
    buffers: int
    sizes: int
    section: Section


class Persistent(NamedTuple):
    """A program that is one function in C, or a few persistent kernels in a row. The one argument is the frame.

    After the `Slot`s the frame has the arguments: the addresses of the inputs and the deliveries, the run-time
    dimensions, and the first draws. A delivery's growing buffer is named by the slot that has its address.
    """

    frame_size: int
    argument_count: int
    presets: Mapping[int, int]
    """The slots that do not start at 0."""
    constant_slots: tuple[int, ...]
    """Where the address of each of the program's constants goes."""
    libraries: Mapping[str, int]
    """The host's functions that it calls, with the slots of their addresses."""
    scratch: int
    """The first slot of the numbers that it reports."""
    has_heap: bool
    entries: tuple[Entry, ...]
    calls: Mapping[int, HostCall]
    """By the point at which it stops."""
    loops: tuple[str, ...]
    """The paths of the outermost loops."""
    reports: Mapping[int, int]
    """Which delivery is ready when the program stops at each point."""
    sections: tuple[Section, ...]
    timer_slot: int | None
    """In a program that times its `sections`, the slot with the address at which it adds them up."""
    expressions: tuple[Expression, ...]
    """Sizes, whose values are the inputs' run-time dimensions."""
    foreseen: tuple[int, ...]
    """The expressions of all the run-time shapes that it finishes with, if they follow from the inputs'.

    The host may then lend each output's own memory to its growing buffer, and need not copy it out.
    """


# A program that the host follows step by step.


class Variable(NamedTuple):
    """A scalar of a staged program. It is the host's, unless it has a `slot` in the device's state."""

    dtype: DType
    slot: int | None
    is_wanted: bool
    """Whether the host reads it, or something that is computed from it."""


class Buffer(NamedTuple):
    """Memory of a staged program. `position` is among those of its kind, or for a fixed one in bytes of the arena."""

    kind: Literal["input", "output", "constant", "fixed", "growing"]
    position: int
    size: int


class StateAddress(NamedTuple):
    """The address of a slot of the device's state."""

    slot: int


class Element(NamedTuple):
    """The one element of an input, such as the trip count, as the host knows it."""

    position: int
    dtype: DType


class Expression(NamedTuple):
    """A scalar that the host computes. `args` are earlier expressions. With no `dtype` it is a size, a Python `int`.

    op          data
    constant    the number
    value       its position among the values
    polynomial  the factor of each term, and the expressions that it multiplies
    bytes       the size of an element; `args` are a shape
    index       none; it is a size as an int64
    cast, an elementwise primitive, or for a size one of `dims.BUILDERS`
    """

    op: str
    dtype: DType | None
    args: tuple[int, ...] = ()
    data: Any = None


class Assign(NamedTuple):
    """The step that gives variables the results of expressions, all at once."""

    targets: tuple[int, ...]
    expressions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """The step that launches a kernel on some values. With no `threads`, only the device knows how many it can use."""

    kernel: str
    arguments: tuple[int, ...]
    threads: int | None
    effects: tuple[tuple[tuple[int, ...], Assign], ...]
    """In order, the variables that the kernel changes, each group with what the host can repeat to spare a wait."""
    has_checks: bool
    kind: str
    origins: frozenset[str]


class Call(NamedTuple):
    """The step that calls a library, or launches the `fallback` where the library is missing or would not pay.

    `sizes` are whether the library can take these operands, its own sizes, and each buffer's offset and strides.
    """

    library: str
    dtype: DType
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]
    fallback: Launch
    relies_on_checks: bool
    """Whether a check on the device covers these sizes. A library, unlike a kernel, would not heed its failure."""


class Reserve(NamedTuple):
    """The step that makes a growing buffer hold `size` bytes."""

    buffer: int
    size: int
    keeps_contents: bool


class Copy(NamedTuple):
    """The step that copies `size` bytes."""

    buffer: int
    source: int
    size: int
    origins: frozenset[str]


class Swap(NamedTuple):
    """The step in which two buffers trade their memory."""

    buffer: int
    source: int


class Guard(NamedTuple):
    """The step that makes a check on the host."""

    check: int
    condition: int
    numbers: tuple[int, ...]


class While(NamedTuple):
    """A loop. `path` is None for one inside an operator."""

    condition: int
    body: tuple[Step, ...]
    path: str | None
    position: tuple[int, int] | None
    """The trips made and the limit, unless another loop is around this one."""
    makes_trips: bool
    """Whether each pass is one trip."""


class Spend(NamedTuple):
    """The step that counts the trips that independent rows have made."""

    trips: int


class If(NamedTuple):
    """A branch. The first arm is taken if the condition holds."""

    condition: int
    arms: tuple[tuple[Step, ...], ...]


class Deliver(NamedTuple):
    """The step that hands the host a delivery."""

    delivery: int
    numbers: tuple[int, ...]


Step: TypeAlias = Assign | Launch | Call | Reserve | Copy | Swap | Guard | While | Spend | If | Deliver


class Staged(NamedTuple):
    """A program with a kernel for each stage. Its steps name `values` and `expressions` by their positions.

    The state is an int64 array on the device: the number of the first check that has failed, counted from 1, then the
    device's variables, then from `numbers` on what that check reports.
    """

    steps: tuple[Step, ...]
    values: tuple[Variable | Buffer | StateAddress | Element, ...]
    expressions: tuple[Expression, ...]
    parameters: tuple[int, ...]
    """The variables that take the run-time dimensions and the first draws."""
    numbers: int
    state_size: int


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A compiled graph. `str` gives its traced IR and its lowered IR."""

    strategy: str
    """That of its dearest loop. `loops` has each one's."""
    prelude: str
    """The definitions that each kernel's source needs before it."""
    kernels: Mapping[str, str]
    """The source of each kernel, or C function. A stage's is named by a hash of its text, alike in any program."""
    code: Persistent | Staged
    arena_size: int
    constants: tuple[Constant, ...]
    inputs: Inputs
    draws: tuple[tuple[str, float | None], ...]
    """The path and the seed of each random node."""
    deliveries: tuple[Delivery, ...]
    """The first has the outputs. Its numbers are their run-time shapes, then the next draws."""
    shareable: Shareable
    checks: tuple[Check, ...]
    loops: Mapping[str, LoopPlacement]
    """By path. A loop that the program can never reach is not among them."""
    branches: frozenset[str]
    """The paths of the nodes that branch at run time."""
    listing: str

    @property
    def source(self) -> str:
        """The prelude and all the kernels, as one translation unit."""
        return "\n".join([self.prelude, *self.kernels.values()])

    @property
    def strategies(self) -> tuple[str, ...]:
        """All that it uses."""
        entries = self.code.entries if isinstance(self.code, Persistent) else ()
        return tuple(dict.fromkeys([self.strategy, *(x.strategy for x in entries)]))

    @property
    def has_assumptions(self) -> bool:
        """Whether it may have to give way, in mid-run, to a program whose outputs have other shapes."""
        return any(check.problem is None for check in self.checks)

    def __str__(self) -> str:
        return self.listing
