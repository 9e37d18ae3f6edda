"""The backend that records primitives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cudaep import _primitives as p
from cudaep._compiler.trace import counting, formulas, loops, overflow, products, rewrites, views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.duplicates import Duplicates
from cudaep._compiler.trace.folding import Folder, compact, is_converted, is_repetitive
from cudaep._compiler.trace.ir import PACK_LIMIT, Check, Loop, Op, Region, sources, traced
from cudaep._compiler.trace.ranges import Ranges
from cudaep._dtypes import BOOL, FLOAT32, FLOATS, HALVES, INT32, INT64, UINT64, DType, HostArray, widened
from cudaep._errors import UncompilableError
from cudaep._primitives import Dim, Shape, Tensor, dims
from cudaep._primitives import eager_rules as rules
from cudaep._primitives.backend import Backend, Step, Until
from cudaep._primitives.elementwise import TRANSCENDENTAL
from cudaep._primitives.formulas import Formula
from cudaep._primitives.guards import require_within

_ALWAYS_SCALARS = 4
"""Up to this many elements, a vector's set-up costs more than it saves."""

_MOST_SERIAL_UPDATES, _COPIES_PER_UPDATE = 16, 1 << 14
"""A GPU copies about so many elements in the time that one thread takes for an update."""

_MOST_DIMS_READ, _MOST_LENGTHS, _MOST_ITEMS = 64, 8, 10_000


class Tracer(Backend):
    """The backend that simplifies each primitive and records what is left of it.

    `may_assume(path)` says whether a node's assumptions are still trusted.
    """

    takes_formulas = True
    is_tracing = True

    def __init__(self, may_assume: Callable[[str], bool], memory_limit: int, is_gpu: bool = False) -> None:
        self.builder = Builder()
        self.serving_scatters: set[str] = set()
        """The paths of the nodes whose results only scatters take, so that their lengths show nowhere."""
        self._is_gpu = is_gpu
        self._may_assume = may_assume
        self._memory_limit = memory_limit
        self._folder = Folder(self.builder, memory_limit)
        self._fold = self._folder.fold
        self._exactness = overflow.Exactness()
        self._ranges = Ranges()
        self._duplicates = Duplicates(self.builder, self._folder, self._ranges)
        self._cached: dict[Hashable, tuple[Region, Tensor]] = {}

    def require_room(self, dtype: DType, shape: Shape) -> None:
        """Check that a tensor fits within the memory limit.

        Even a tensor that is never stored must fit, or its size could overflow and its loops would never end.
        """
        fixed, limit = [max(dim, 1) for dim in shape if isinstance(dim, int)], self._memory_limit
        if dims.is_static(shape):
            require_within(limit, dtype, shape)
        # Only a size that is computed from values can be anything. Other run-time sizes are those of stored tensors.
        elif any(_is_value(atom) for dim in shape for atom in dims.unknowns(dim)) or max(map(_scale, shape)) > 2**31:
            room, fits = limit // dtype.itemsize // dims.product(fixed), []
            for dim in (dim for dim in shape if not isinstance(dim, int)):
                fits.append(dim <= room)
                room //= dims.maximum(dim, 1)
            if isinstance(fit := dims.all_of(*fits), dims.Sym) or not fit:
                self._check(fit, "{}{} is beyond memory_limit={}", (dtype.name, shape, limit))

    def bounded(self, x: Op, sizes: Sequence[Dim]) -> Op:
        """A tensor that has passed `require_room`, with the bounds that this puts on `sizes` that come from values.

        Without them, no formula of such a size could be simplified, since any step might wrap.
        """
        endless = [dim for dim in sizes if dims.bounds(dim)[1] > 2**62 and any(map(_is_value, dims.unknowns(dim)))]
        if not endless or self.builder.region.loop_depth:
            return x
        shape = [self.builder.bounded(dim, self._memory_limit) if dim in endless else dim for dim in x.shape]
        return views.view(self.builder, x, shape, views.identity_axes(x.shape))

    def constant(self, value: HostArray) -> Op:
        return self.builder.constant(value)

    def from_dims(self, given: Sequence[Dim]) -> Op:
        if not given:
            return views.empty(self.builder, INT64, (0,))
        return views.pack(self.builder, [self.builder.scalar(dim, INT64) for dim in given], (len(given),))

    def read_dims(self, tensors: Sequence[Op]) -> list[list[Dim]]:
        tensors = list(map(self._of_decided_length, tensors))
        if any(x.value is None and x.count > _MOST_DIMS_READ for x in tensors):
            raise UncompilableError("it takes a list of integers that is long, or whose length changes at run time")
        self.expect_items(int(sum(x.count for x in tensors)))
        return [[element.as_dim() for element in views.elements(self.builder, x)] for x in tensors]

    def _of_decided_length(self, x: Op) -> Op:
        """A short list whose length changes, such as a slice of a shape, under each length that it can have."""
        low, high = dims.bounds(x.size)
        if x.rank != 1 or not x.dims or high > _MOST_LENGTHS:
            return x
        length = next((n for n in range(max(low, 0), high) if self.decide(dims.equal(x.size, n))), high)
        return self.narrow(x, 0, 0, length, 1)

    def read_extents(self, x: Op) -> list[Dim]:
        def extent(element: Op) -> Dim:
            if element.kind in ("constant", "dim") or element.symbol is not None:
                return element.as_dim()
            # The bounds go on a copy. The element may be the model's own, and be read where nothing has checked it.
            return self.builder.add("map", [element], "cast", INT64, ()).as_dim((0, dims.MAX_EXTENT))

        return list(map(extent, views.elements(self.builder, x)))

    def decide(self, condition: Dim) -> bool:
        answer = self.builder.decide(condition)
        self.builder.region.pinned = True  # Addresses may rely on the answer, as they do on a check.
        return answer

    def is_fixed_in_loop(self, dim: Dim) -> bool:
        return self.builder.region.loop_depth > 0 and not any(x.level for x in sources([dim]))

    def uniform(self, x: Op) -> int | None:
        low, high, _ = self._ranges.of(x)
        return low if low == high else None

    def expect_items(self, count: int) -> None:
        if count > _MOST_ITEMS:
            raise UncompilableError(f"it works through a list of {count} items, and compiled code allows {_MOST_ITEMS}")

    def cached(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        # It holds only within the region that it was made for, since it may rely on checks there.
        region, value = self._cached.get(key, (None, None))
        if value is None or not any(region is outer for outer in self.builder.region.outwards()):
            region, value = self._cached[key] = self.builder.region, make()
        return value

    def known(self, x: Op) -> HostArray | None:
        return x.value

    def to_numpy(self, x: Op) -> HostArray:
        if x.value is None:
            raise UncompilableError("it needs a constant for an input that is computed at run time")
        return x.value

    def iota(self, count: Dim) -> Op:
        self.require_room(INT64, (count,))
        self.require_exact(count)
        folded = self._fold("iota", [], (count,), lambda xp: rules.iota(xp, int(count)))
        return self.builder.add("iota", (), None, INT64, (count,)) if folded is None else folded

    def draw(self, seed: float | None) -> Op:
        return self.builder.append(Op("draw", (), (self.builder.node[0], seed), UINT64, ()))

    def require(self, condition: Dim, message: str | None, details: Sequence[Any]) -> None:
        if message is not None:
            self.require_exact(condition)
        self._check(condition, message, details)

    def require_exact(self, dim: Dim) -> None:
        """Check that no step in computing `dim` wraps."""
        if isinstance(exact := self._exactness.of(dim), dims.Sym) or not exact:
            self._check(exact, overflow.MESSAGE, ())

    def _check(self, condition: Dim, message: str | None, details: Sequence[Any]) -> None:
        around = [region.loop for region in self.builder.region.outwards() if region.loop and region.loop.path]
        self.builder.check(Check(condition, *self.builder.node, tuple(reversed(around)), message, tuple(details)))

    def assume(self, condition: Dim) -> bool:
        if trusted := self._may_assume(self.builder.node[0]):
            self.require(condition, None, ())
        return trusted

    def check_range(self, x: Op, low: Dim, high: Dim, message: str) -> None:
        if self._ranges.is_within(x, low, high):
            return
        is_empty: Dim = False
        if x.count <= _ALWAYS_SCALARS:
            extremes = [(dim, dim) for dim in p.to_dims(x)]
        elif x.kind == "view" and (same := views.uniform(x)) is not None:
            extremes, is_empty = [(same, same)], dims.is_empty(x.shape)
        else:
            extremes = [rewrites.least_and_most(x)]
        for least, most in extremes:
            offender = dims.select(least < low, least, most)
            # These values are the model's own, whose arithmetic wraps in either tier.
            if isinstance(fits := dims.any_of(is_empty, dims.all_of(least >= low, most <= high)), dims.Sym):
                self._check(fits, message, (offender, low, high))
            else:
                p.require(fits, message, offender, low, high)

    def apply(self, op: str, operands: Sequence[Op], dtype: DType, shape: Shape) -> Op:
        if op != "where" and operands[0].dtype in HALVES:
            return self.cast(self.apply(op, [self.cast(x, FLOAT32) for x in operands], widened(dtype), shape), dtype)
        return self._map(op, operands, dtype, shape, lambda xp, *xs: rules.apply(xp, op, list(map(compact, xs)), dtype))

    def cast(self, x: Op, dtype: DType) -> Op:
        if x.dtype == dtype:
            return x
        if x.dtype in HALVES and dtype != FLOAT32:
            return self.cast(self.cast(x, FLOAT32), dtype)
        return self._map("cast", [x], dtype, x.shape, lambda xp, a: rules.cast(xp, compact(a), dtype))

    def bit_cast(self, x: Op, dtype: DType) -> Op:
        return self._map("bit_cast", [x], dtype, x.shape, lambda _, a: compact(a).view(dtype))

    def _map(self, op: str, operands: Sequence[Op], dtype: DType, shape: Shape, rule: Callable[..., Any]) -> Op:
        if 0 in shape:
            return views.empty(self.builder, dtype, shape)
        if (folded := self._fold(op, operands, shape, rule, dtype)) is not None:
            return folded
        if (same := rewrites.unchanged_operand(op, operands)) is not None:
            return _stretch(same, shape)
        if not shape and (dim := rewrites.as_dimension(op, operands, dtype)) is not None:
            return self.builder.scalar(dim, dtype)
        if shape and (outcome := self._ranges.outcome(op, operands)) is not None:
            return traced(p.full(shape, outcome, BOOL))
        if shape and (same := self._ranges.winner(op, operands)) is not None:
            return _stretch(same, shape)
        args = [_stretch(x, shape) for x in operands]
        if repeated := set.intersection(*map(views.repeated_axes, args)):
            # Exporters expand first and compute afterwards.
            once = tuple(1 if axis in repeated else dim for axis, dim in enumerate(shape))
            args = [views.view(self.builder, x, once, views.identity_axes(once)) for x in args]
            return _stretch(self._map(op, args, dtype, once, rule), shape)
        if shape and self._as_scalars(args[0].count, operands if op not in TRANSCENDENTAL else ()):
            columns = zip(*(views.elements(self.builder, x) for x in args), strict=True)
            return views.pack(self.builder, [self._map(op, xs, dtype, (), rule) for xs in columns], shape)
        return self.builder.add("map", args, op, dtype, shape)

    @staticmethod
    def _as_scalars(count: float, operands: Sequence[Op]) -> bool:
        return count <= _ALWAYS_SCALARS or (count <= PACK_LIMIT and any(len(x.args) > 1 for x in _packs(operands)))

    def pointwise(self, formula: Formula, operands: Sequence[Op], dtype: DType, shape: Shape) -> Op:
        return formulas.pointwise(self.builder, formula, operands, dtype, shape)

    def reshape(self, x: Op, shape: Shape) -> Op:
        inside = self._folder.reshaped(x, shape) if is_converted(x) and views.merges_axes(x.shape, shape) else None
        return views.reshape(self.builder, x, shape) if inside is None else inside

    def transpose(self, x: Op, permutation: tuple[int, ...]) -> Op:
        return views.view(self.builder, x, [x.shape[axis] for axis in permutation], [(k, 1) for k in permutation])

    def broadcast_to(self, x: Op, shape: Shape) -> Op:
        self.require_room(x.dtype, shape)
        return views.broadcast(self.builder, x, shape)

    def narrow(self, x: Op, axis: int, start: Dim, count: Dim, step: Dim) -> Op:
        shape, offsets = list(x.shape), [0 if k != axis else start for k in range(x.rank)]
        shape[axis] = count
        return views.view(self.builder, x, shape, [(k, step if k == axis else 1) for k in range(x.rank)], offsets)

    def windows(self, x: Op, shape: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Op:
        leading = x.rank - len(strides)
        sliding = [(leading + k, step) for steps in (strides, dilations) for k, step in enumerate(steps)]
        return views.view(self.builder, x, shape, [*((k, 1) for k in range(leading)), *sliding])

    def concat(self, parts: Sequence[Op], axis: int, shape: Shape) -> Op:
        if 0 in shape:
            return views.empty(self.builder, parts[0].dtype, shape)
        if any(map(is_converted, parts)):
            folded = self._folder.joined(parts, axis, shape)
        else:
            folded = self._fold(("concat", axis), parts, shape, lambda xp, *xs: xp.concatenate(list(xs), axis=axis))
        if folded is not None:
            return folded
        if sum(x.count for x in parts) <= PACK_LIMIT and (_packs(parts) or parts[0].dtype.kind in "ib"):
            joined = np.concatenate([views.grid(self.builder, x) for x in parts], axis)
            return views.pack(self.builder, list(joined.flat), shape)
        return self.builder.add("concat", parts, axis, parts[0].dtype, shape)

    def _from_front(self, indices: Sequence[Op], lengths: Shape) -> list[Any]:
        shape = p.broadcast_shapes(*(index.shape for index in indices))
        pairs = zip(indices, lengths, strict=False)
        return [p.broadcast_to(i if self._ranges.of(i).low >= 0 else p.from_front(i, n), shape) for i, n in pairs]

    def gather(self, x: Op, indices: Sequence[Op], axis: int, shape: Shape) -> Op:
        indices = self._from_front(indices, x.shape[axis:])
        after = axis + len(indices)
        if len(indices) == 1 and indices[0].value is not None and (affine := views.affine_steps(indices[0].value)):
            starts, middle = [affine[0]], [(axis, step) for step in affine[1]]
        elif len(indices) == 1 and indices[0].kind == "iota" and shape == x.shape:
            return x
        elif indices[0].count == 1:
            starts, middle = [p.to_dims(index)[0] for index in indices], [(axis, 0)] * indices[0].rank  # type: ignore[misc]
        elif len(indices) == 1 and (runs := views.gather_runs(self.builder, x, indices[0], axis, shape)) is not None:
            return runs
        elif is_converted(x):
            # Folding would convert the whole weight, for each of its readers.
            return self.builder.add("gather", [x, *indices], axis, x.dtype, shape)
        else:
            folded = self._fold(("gather", axis), [x, *indices], shape, lambda xp, a, *i: rules.gather(xp, a, i, axis))
            return self.builder.add("gather", [x, *indices], axis, x.dtype, shape) if folded is None else folded
        axes = [*((k, 1) for k in range(axis)), *middle, *((k, 1) for k in range(after, x.rank))]
        return views.view(self.builder, x, shape, axes, [0] * axis + starts + [0] * (x.rank - after))

    def scatter(self, x: Op, indices: Sequence[Op], updates: Op, reduction: str | None) -> Op:
        is_ordered, reduction = (True, None) if reduction == "last" else (False, reduction)
        if reduction and (x.dtype in HALVES or (self._is_gpu and _needs_wider_atomics(x, updates, reduction))):
            wide = FLOAT32 if x.dtype in HALVES else INT32
            return self.cast(self.scatter(self.cast(x, wide), indices, self.cast(updates, wide), reduction), x.dtype)
        given, indices = indices, self._from_front(indices, x.shape)
        args = [x, updates, *indices]
        folded = self._fold(reduction, args, x.shape, lambda xp, a, u, *i: rules.scatter(xp, a, i, u, reduction))
        if folded is not None:
            return folded
        if is_ordered and self._is_gpu:
            args[1] = updates = self._duplicates.resolved(x, given, indices, updates)
        if (known := self._folder.values(indices)) and (lattice := views.as_lattice(known)):
            args[1:] = [self.reshape(updates, lattice[0].shape + x.shape[len(indices) :]), *map(self.constant, lattice)]
        return self.builder.add("scatter", args, reduction, x.dtype, x.shape)

    def nonzero(self, x: Op) -> Tensor:
        if x.value is not None and not is_repetitive(x.value):
            return self.constant(np.flatnonzero(x.value))
        may_assume = self.builder.node[0] in self.serving_scatters
        if self._ranges.of(x).low == 1 or (may_assume and rewrites.assume_in_bounds(self._ranges, x)):
            return self.iota(x.shape[0])
        found = traced(rewrites.nonzero(self.builder, self._ranges, x))
        self._duplicates.declare_distinct(found.base)
        return found

    def reduce(self, op: str, x: Op, axes: tuple[int, ...], shape: Shape) -> Op:
        if (folded := self._folder.reduced(op, x, axes, shape)) is not None:
            return folded
        depth = dims.product(x.shape[axis] for axis in axes)
        if isinstance(depth, int) and (depth <= _ALWAYS_SCALARS or x.kind == "pack"):
            kept = [(axis, 1) for axis in range(x.rank) if axis not in axes]
            corners = itertools.product(*(range(dim) if axis in axes else [0] for axis, dim in enumerate(x.shape)))
            terms: list[Tensor] = [views.view(self.builder, x, shape, kept, corner) for corner in corners]
            return traced(functools.reduce(functools.partial(p.apply, op), terms))
        if op == "add" and (total := counting.pair_sum(self.builder, x, axes)) is not None:
            return traced(p.squeeze(total, axes))
        if all(dim == 1 for dim in shape):
            return self.reshape(self.builder.add("reduce", [x], (op, tuple(range(x.rank))), x.dtype, ()), shape)
        return self.builder.add("reduce", [x], (op, axes), x.dtype, shape)

    def argreduce(self, op: str, x: Op, axis: int, shape: Shape) -> Tensor:
        return rewrites.argreduce(op, x, axis)

    def cumulative(self, op: str, x: Op, axis: int) -> Op:
        folded = self._fold(("running", op, axis), [x], x.shape, lambda xp, a: rules.cumulative(xp, op, a, axis))
        if folded is not None or x.shape[axis] == 1:
            return x if folded is None else folded
        direct = self.builder.add("cumulative", [x], (op, axis), x.dtype, x.shape)
        if self._is_gpu and op == "multiply" and x.dtype in FLOATS:  # Only there do threads share a running product.
            return traced(p.mended_product(direct, x, lambda terms: p.cumulative("add", terms, axis), INT32))
        return direct

    def argsort(self, x: Op, count: Dim, descending: bool) -> Tensor:
        self._duplicates.declare_distinct(found := traced(rewrites.argsort(self.builder, x, count, descending)))
        return found

    def dot(self, a: Op, b: Op, batch: int, contracted: int, dtype: DType, shape: Shape) -> Tensor:
        return products.dot(self.builder, self._folder, a, b, batch, contracted, dtype, shape, self._is_gpu)

    def block_dot(self, operands: Sequence[Op], bits: int, shape: Shape) -> Op:
        return self.builder.add("block_dot", operands, bits, FLOAT32, shape)

    def repeat(self, count: Dim, step: Step, state: list[Any], keep: int, until: Until | None) -> list[Tensor]:
        def body(trip: Dim, current: list[Any]) -> loops.Trip:
            following = step(trip, current)
            following = [p.conform(new, old.shape, "the state") for new, old in zip(following, state, strict=True)]
            return loops.Trip(~until(following) if until else None, list(following), following[:keep])

        loop = Loop(None, count, self.builder.scalar(1, BOOL))
        return loops.trace_loop(self.builder, loop, state, body, is_exact=True)  # type: ignore[return-value]


def _needs_wider_atomics(x: Op, updates: Op, reduction: str) -> bool:
    """Whether a copy in int32, for which a GPU has atomics, beats taking the updates in order."""
    most = dims.bounds(updates.size)[1]
    are_many = most > _MOST_SERIAL_UPDATES and most * _COPIES_PER_UPDATE >= dims.bounds(x.size)[0]
    return x.dtype.itemsize < 4 and reduction != "multiply" and are_many


def _is_value(symbol: dims.Atom) -> bool:
    return symbol.low < 0 or symbol.high > 2**48 or symbol.source.dtype != INT64


def _scale(dim: Dim) -> int:
    return max(map(abs, dims.terms(dim).values()), default=0)


def _packs(operands: Sequence[Op]) -> list[Op]:
    return [x for x in operands if x.kind == "pack"]


def _stretch(x: Op, shape: Shape) -> Op:
    return traced(p.broadcast_to(x, shape))
