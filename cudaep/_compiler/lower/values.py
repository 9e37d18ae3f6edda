"""The traced values as lowering sees them: reading one in a stage, and putting it into memory."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import ranges
from cudaep._compiler.lower.expressions import ALIGNMENT, Access, Buffer, Expr, Variable
from cudaep._compiler.lower.places import Order, Place, dense, domain, order_of, row_major, stage_axes, temporary
from cudaep._compiler.lower.schedule import Schedule
from cudaep._compiler.lower.statements import Block, If, Reserve, Stage, Statement, Store
from cudaep._compiler.program import Constant
from cudaep._compiler.trace.folding import compact, is_converted
from cudaep._compiler.trace.ir import Carry, Op
from cudaep._compiler.trace.views import affine_steps, scattered_box
from cudaep._dtypes import INT64, DType
from cudaep._primitives import Dim, Shape, dims

MOST_REPACKED_BYTES = 1 << 23
"""Weights that fit in a cache are worth a copy in the best layout. If there are more, each is used as it lies."""

_NEGLIGIBLE_BYTES = 1 << 16


class _Reading(NamedTuple):
    """One expansion of a value: what is known of the stage's axes, and the elements that have been expanded."""

    ranges: ranges.Ranges
    seen: dict[tuple[Op, Shape], Expr]


class Values:
    """The place or the variable of each traced value, and the block that statements are being added to.

    Inlined operations are expanded when they are read, from where their operands lie at that time.
    """

    def __init__(self, schedule: Schedule, is_gpu: bool, typical: Mapping[Op, int]) -> None:
        self.schedule, self.is_gpu, self._typical = schedule, is_gpu, typical
        self.block: Block = []
        self.places: ChainMap[Op, Place] = ChainMap()
        self._constants: dict[tuple[Op, Order, bool], Place] = {}
        self.contents: dict[Buffer, Constant] = {}
        self._affine: dict[Op, Any] = {}
        constants = (op for op in schedule.live if op.kind == "constant")
        self.is_heavy = sum(compact(op.detail).nbytes for op in constants) > MOST_REPACKED_BYTES
        self._variables: dict[Op, Variable] = {}
        symbols = [op for op in schedule.live if op.symbol is not None]
        for op in symbols:
            self.variable(op)
        # A variable for a long formula is expected to have that formula's value, which may name earlier ones.
        for op in sorted(symbols, key=lambda op: dims.newest(op.as_dim())):
            for atom in dims.symbols(op.as_dim()):
                if atom.definition is not None:
                    self._variables[op].typical = e.estimate(atom.definition)
        self.current: Op | None = None
        """The operation that is being lowered, unless that is a loop or an If."""

    def variable(self, op: Op) -> Variable:
        """The variable of a traced scalar. It takes over the scalar's symbol, so no size refers to the trace."""
        if op not in self._variables:
            self._variables[op] = Variable(op.dtype, self._typical.get(op) or _typical(op), op.symbol)
            for atom in dims.symbols(0 if op.symbol is None else op.symbol):
                atom.source = self._variables[op]
        return self._variables[op]

    @contextmanager
    def nested(self) -> Iterator[Block]:
        outer = self.block, self.places
        self.block, self.places = [], self.places.new_child()
        yield self.block
        self.block, self.places = outer

    def either(self, condition: Dim, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """Emit two ways to do one thing, and a choice between them at run time."""
        arms = []
        for emit in (then, otherwise):
            with self.nested() as block:
                emit()
            arms.append(block)
        self.block.append(If(e.index(condition), arms))

    def emit(self, statement: Statement, computes: Op | None = None) -> None:
        if not (isinstance(statement, Stage) and 0 in statement.extents and statement.reduction is None):
            if not isinstance(statement, Reserve):
                statement.origins |= self.origins(computes)
            self.block.append(statement)

    def origins(self, computes: Op | None = None) -> frozenset[str]:
        """The nodes of the current operation, and of those that are expanded in `computes` or else in it."""
        found: set[Op] = set()
        current = [] if self.current is None else [self.current]
        pending = [arg for op in current for arg in op.args] if computes in (None, self.current) else [computes]
        while pending:
            op = pending.pop()
            if op is not None and op not in found and op in self.schedule.inlined and op not in self.places:
                found.add(op)
                pending += op.args
        return frozenset(op.origin for op in (*current, *found) if op.origin)

    def read(self, op: Op, index: Sequence[Dim] = ()) -> Expr:
        return self._read(op, tuple(index), _Reading(ranges.of_index(index, op.shape), {}))

    def compute(self, op: Op, index: Sequence[Dim] = ()) -> Expr:
        """An element of `op` from its operands, even if it is to have a variable or memory of its own."""
        return self._compute(op, tuple(index), _Reading(ranges.of_index(index, op.shape), {}))

    def _read(self, op: Op, index: Shape, reading: _Reading) -> Expr:
        seen = reading.seen
        if (op, index) not in seen:
            if op.kind in ("constant", "dim", "empty") or (op.shape and op not in self.places):
                seen[op, index] = self._compute(op, index, reading)
            else:
                seen[op, index] = e.load(self.places[op].at(index)) if op.shape else e.variable(self.variable(op))
        return seen[op, index]

    def _compute(self, op: Op, index: Shape, reading: _Reading) -> Expr:
        match op.kind:
            case "constant":
                return self._constant(op, index)
            case "dim":
                return e.apply("cast", op.dtype, e.index(op.detail))
            case "empty":
                return e.literal(0, op.dtype)
            case "iota":
                return e.index(index[0])
            case "view":
                return self._read(op.args[0], op.detail.source_index(index), reading)
            case "dense":
                return self._read(op.args[0], index, reading)
            case "reshape" if not op.shape:
                return self._read(op.args[0], (0,) * op.args[0].rank, reading)
            case "pack" if len(op.args) == 1:
                return self._read(op.args[0], (), reading)
            case "map":
                return e.apply(op.detail, op.dtype, *(self._read(arg, index, reading) for arg in op.args))
            case "gather":
                source, *indices = op.args
                start, end = op.detail, op.detail + indices[0].rank
                chosen = [self._read(x, index[start:end], reading) for x in indices]
                return self._load(source, lambda x: indexed(x, [*map(e.index, index[:start]), *chosen], index[end:]))
            case "concat" if op in self.schedule.selected:
                return self._part(op.args, op.detail, index, reading)
            case "scatter" if op in self.schedule.selected:
                return self._updated(op, index, reading)
        return e.load(self.place(op).at(index))

    def _part(self, parts: Sequence[Op], axis: int, index: Shape, reading: _Reading) -> Expr:
        """An element of the concatenation of `parts`."""
        first, *rest = parts
        length = first.shape[axis]
        is_first = ranges.less(index[axis], length, reading.ranges) if rest else True
        if is_first is True:
            return self._read(first, index, reading)
        later = self._part(rest, axis, (*index[:axis], index[axis] - length, *index[axis + 1 :]), reading)
        return later if is_first is False else is_first.select(self._read(first, index, reading), later)

    def _updated(self, op: Op, index: Shape, reading: _Reading) -> Expr:
        """An element of the result of a scatter into a box."""
        source, updates, *indices = op.args
        box = scattered_box(op)
        assert box is not None
        own: list[Dim] = [0] * indices[0].rank
        for i, side in zip(index, box, strict=False):
            if side.axis is not None:
                own[side.axis] = i - side.start
        value, old = self._read(updates, (*own, *index[len(box) :]), reading), self._read(source, index, reading)
        for i, side, length in zip(index, box, op.shape, strict=False):
            if side.end != length:
                value = ranges.select(i, side.end, value, old, reading.ranges)
            if side.start != 0:
                value = ranges.select(i, side.start, old, value, reading.ranges)
        return value

    def _load(self, op: Op, access: Callable[[Place], Access]) -> Expr:
        """An element of `op` from memory. A converted weight has none, so each of its parts is loaded instead."""
        if op.kind == "view" and op.shape and op not in self.places:
            return self._load(op.args[0], lambda place: access(place.viewed(op.detail)))
        if op not in self.places and is_converted(op):
            return e.apply(op.detail, op.dtype, *(self._load(arg, access) for arg in op.args))
        return e.load(access(self.place(op)))

    def _constant(self, op: Op, index: Shape) -> Expr:
        if op not in self._affine:
            value = compact(op.detail)
            uniform = value.size <= 1
            self._affine[op] = value.reshape(-1) if uniform else affine_steps(value) if op.dtype == INT64 else None
        found = self._affine[op]
        if isinstance(found, np.ndarray):
            return e.literal(found[0] if found.size else 0, op.dtype)
        if found is not None:
            return e.index(sum((i * step for i, step in zip(index, found[1], strict=True)), found[0]))
        return e.load(self.place(op).at(index))

    def may_repack(self, op: Op) -> bool:
        return op.kind == "constant" and not (self.is_heavy and compact(op.detail).nbytes > _NEGLIGIBLE_BYTES)

    def packed(self, op: Op, order: Order, aligned: bool = False) -> Place:
        """A constant, laid out in `order` without its repetitions. If `aligned`, long rows start on cache lines."""
        if (op, order, aligned) not in self._constants:
            value = compact(op.detail).transpose(order)
            spare = -value.shape[-1] % (ALIGNMENT // value.itemsize) if aligned else 0
            lengths = value.shape
            spare = spare if spare and 2 * spare <= lengths[-1] else 0
            padded = (*lengths[:-1], lengths[-1] + spare) if spare else lengths
            buffer = Buffer("constant", op.dtype, math.prod(padded) * value.itemsize, may_move=self.may_repack(op))
            self.contents[buffer] = Constant(value, spare, buffer.may_move)
            strides = dense(buffer, padded, row_major(op.rank)).strides
            kept = tuple(strides[k] if lengths[k] > 1 else 0 for k in map(order.index, range(op.rank)))
            self._constants[op, order, aligned] = Place(buffer, 0, kept)
        return self._constants[op, order, aligned]

    def peek(self, op: Op) -> Place | None:
        """Where `op` lies, if it is in memory already."""
        if op in self.places:
            return self.places[op]
        if op.kind == "constant":
            return self.packed(op, row_major(op.rank) if self.may_repack(op) else order_of(op.detail.strides))
        source = self.peek(op.args[0]) if op.kind == "view" and op.shape else None
        return source and source.viewed(op.detail)

    def place(self, op: Op) -> Place:
        """Where `op` lies, after putting it into memory if need be."""
        if op.kind == "view" and op.shape and op not in self.places:
            return self.place(op.args[0]).viewed(op.detail)
        if self.peek(op) is None:
            self.places[op] = self.copy(op, self.order(op))
        return self.peek(op) or self.places[op]

    def whole(self, op: Op, order: Order) -> Buffer:
        """A buffer that starts with `op`'s elements, in `order` and without gaps."""
        place = self.peek(op)
        return (place if place and place.is_dense(op.shape, order) else self.copy(op, order)).buffer

    def allocate(self, dtype: DType, shape: Shape, order: Order) -> Place:
        buffer = temporary(dtype, shape)
        self.emit(Reserve(buffer, shape))
        return dense(buffer, shape, order)

    def allocate_when_reached(self, dtype: DType, shape: Shape, order: Order) -> Place:
        """A temporary that takes no memory in a run that passes it by."""
        self.emit(Reserve(buffer := Buffer("temporary", dtype, None), shape))
        return dense(buffer, shape, order)

    def copy(self, op: Op, order: Order) -> Place:
        place = self.allocate(op.dtype, op.shape, order)
        self.store(op, place)
        return place

    def store(self, op: Op, place: Place) -> None:
        lazy = op not in self.places
        if lazy and op.kind == "concat" and op not in self.schedule.selected:
            for part in op.args:
                self.store(part, place)
                place = place.shifted(op.detail, part.shape[op.detail])
        elif lazy and op.kind == "pack":
            points = zip(itertools.product(*map(range, op.shape)), op.args, strict=True)
            self.emit(Stage((), [Store(place.at(point), self.read(x)) for point, x in points]), op)
        elif op.kind != "empty":
            extents, index = domain(op.shape)
            self.emit(Stage(extents, [Store(place.at(index), self.read(op, index))]), op)

    def order(self, op: Op) -> Order:
        """The layout that `op`'s reader wants, else the one that its operands have."""
        if op in self.schedule.orders or op.kind in ("dense", "pack"):
            return self.schedule.orders.get(op, row_major(op.rank))
        if op.kind == "concat" and op not in self.places:
            return self.order(max(op.args, key=lambda part: e.magnitude(part.size)))
        return natural_order(self.read(op, domain(op.shape)[1]), op.shape)

    def reads_buffer(self, op: Op, buffer: Buffer) -> bool:
        if op.kind in ("concat", "pack") and op not in self.places:
            return any(self.reads_buffer(part, buffer) for part in op.args)
        nodes = e.walk([self.read(op, domain(op.shape)[1])])
        return any(node.op == "load" and node.data[0] is buffer for node in nodes)


def _typical(op: Op) -> int | None:
    if op.kind == "input_dim":
        return max(int(op.detail.typical), 2)
    if isinstance(op.detail, Carry) and op.detail.next.value is not None and op.dtype.kind in "iub":
        return int(op.detail.next.value)  # Such as a prompt's length, which is 1 from the second trip on.
    return None


def natural_order(value: Expr, shape: Shape) -> Order:
    """The layout of the tensors that `value` reads, so that writing it transposes nothing."""
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    found = []
    for access in (node.access for node in e.walk([value]) if node.op == "load"):
        strides = [access.stride(k) for k in stage_axes(shape, axes)]
        if all(stride != 0 for stride in strides):
            found.append(tuple(axes[k] for k in order_of(strides)))
    if not found or tuple(axes) in found:
        return row_major(len(shape))
    return (*(axis for axis, dim in enumerate(shape) if dim == 1), *found[0])


def indexed(place: Place, computed: Sequence[Expr], rest: Sequence[Dim]) -> Access:
    """The element at indices of which the first ones may depend on data."""
    access = place.at([*(x.data if x.op == "index" else 0 for x in computed), *rest])
    for x, stride in zip(computed, place.strides, strict=False):
        if x.op != "index" and stride != 0:
            term = x if stride == 1 else e.apply("multiply", INT64, x, e.index(stride))
            access = access._replace(indirect=e.apply("add", INT64, access.indirect, term) if access.indirect else term)
    return access
