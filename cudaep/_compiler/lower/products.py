"""Lowering a product: the axis that vectors or neighbouring threads run along, layouts to suit, and narrow operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import host_gemm, libraries
from cudaep._compiler.lower.places import Order, Place, domain, row_major, stage_axes
from cudaep._compiler.lower.statements import Reduction, Stage, Store
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.folding import compact, narrow_weight
from cudaep._compiler.trace.ir import Op
from cudaep._dtypes import FLOATS, HALVES, INTEGERS, DType
from cudaep._primitives import Dim, Shape, dims

_CYCLES_PER_LANE_SUM = 5
_SHORTEST_CONVERTED = 32

_FEWEST_FROM_MEMORY, _FEWEST_FROM_CACHE = 1 << 14, 1 << 21
"""The terms of a product that a CPU's library takes: in a model whose weights overflow the caches, and in any other."""

_CACHED_BYTES = 1 << 18
_FEWEST_PACKED_USES, _FEWEST_COLUMNS = 4, 32

_USES_WORTH_WIDENING, _USES_WORTH_A_LIBRARY = 64, 16
"""A narrow operand whose elements are each multiplied so often is widened first, into a temporary.

The second number is for one that a CPU's library can then take.
"""

_SCALAR_USES_WORTH_WIDENING = 4
"""The same for an operand that the vectors do not run along, whose elements would be converted one by one."""


def dot(values: Values, op: Op) -> Place:
    """Emit the statements of a product, and give the place of its result."""
    return _Product(values, op).lower()


class _Factor(NamedTuple):
    """An operand. `span` has its axes as axes of the product, and `places` has where its stored parts lie."""

    op: Op
    span: list[int]
    places: dict[Op, Place]

    def at(self, index: Shape, dtype: DType) -> e.Expr:
        """Its element at a point of the product, converted on load."""

        def read(op: Op) -> e.Expr:
            if op in self.places:
                return e.load(self.places[op].at([index[axis] for axis in self.span]))
            if op.value is not None:
                return e.literal(op.value.flat[0], op.dtype)
            args = list(map(read, op.args))
            return _cast(args[0], op.dtype) if op.detail == "cast" else e.apply(op.detail, op.dtype, *args)

        return _cast(read(self.op), dtype)


class _Product:
    """One `dot`. Its axes are those of the result, and then those of the sum, which are its `depth`."""

    def __init__(self, values: Values, op: Op) -> None:
        self._values, self._op = values, op
        a, (batch, contracted) = op.args[0], op.detail
        rows_end = a.rank - contracted
        self._shape = (*op.shape, *a.shape[rows_end:])
        self._depth = depth = range(op.rank, len(self._shape))
        self._spans = [[*range(rows_end), *depth], [*range(batch), *depth, *range(rows_end, op.rank)]]
        self._uses = [dims.product(op.shape[rows_end:]), dims.product(op.shape[batch:rows_end])]
        """How often each element of either operand is multiplied."""
        self._has_halves = a.dtype in HALVES and a.dtype == op.args[1].dtype
        """Whether both operands come in one half-precision type, as a GPU's do. Neither is then widened."""
        self._has_bytes = all(x.dtype.itemsize == 1 for x in op.args) and a.dtype != op.args[1].dtype
        """Whether they are 8-bit integers as a processor's dot product takes them. Neither is then widened."""
        self._suits_host_library = not values.is_gpu and self._is_large()
        b = op.args[1].args[0] if op.args[1].kind == "map" and op.args[1].detail == "cast" else op.args[1]
        has_half_weights = b is _stored(op.args[1]) and b.dtype in HALVES and self._uses[0] != 1
        is_as_stored = self._has_bytes or (
            _stored(a).dtype == op.dtype and (has_half_weights or _stored(op.args[1]).dtype == op.dtype)
        )
        self._is_packed_by_library = self._suits_host_library and is_as_stored
        self._along = self._library_axis() if self._is_packed_by_library else self._choose_axis()

    def _is_large(self) -> bool:
        """Whether a CPU's library beats generated tiles, which have no set-up but neither pack nor fetch ahead."""
        op, uses = self._op, list(map(e.magnitude, self._uses))
        terms, is_depthwise = e.magnitude(dims.product(self._shape)), len(self._depth) > 1 and min(uses) == 1
        if not (op.dtype in FLOATS or self._has_bytes) or (is_depthwise and e.magnitude(op.args[0].size) < terms):
            return False
        if self._values.is_heavy or self._has_bytes:
            return terms >= _FEWEST_FROM_MEMORY
        reread = op.args[0 if len(self._depth) > 1 else 1]  # A convolution's filters come first.
        overflows = e.magnitude(reread.size) * reread.dtype.itemsize > _CACHED_BYTES
        return overflows and terms >= _FEWEST_FROM_CACHE and min(uses) >= _FEWEST_PACKED_USES

    def _library_axis(self) -> int:
        """The last axis of the result, unless the columns are too few for vectors and the rows can be laid out so."""
        (a, _), (columns, rows) = self._op.args, map(e.magnitude, self._uses)
        is_tall = columns < min(rows, _FEWEST_COLUMNS) and self._values.may_repack(a)
        return max(k for k in range(self._op.rank) if self._shape[k] != 1 and (not is_tall or k in self._spans[0]))

    def _choose_axis(self) -> int:
        shape, spans, stored = self._shape, self._spans, list(map(_stored, self._op.args))
        places = [None if self._values.may_repack(x) else self._values.place(x) for x in stored]
        sizes = [e.magnitude(dim) for dim in shape]
        candidates = [axis for axis in reversed(range(len(shape))) if shape[axis] != 1]
        # Large weights are not copied to suit an axis, so the axis must suit them.
        fixed = [(span, at) for span, at in zip(spans, places, strict=True) if at and not at.buffer.may_move]
        candidates = [x for x in candidates if not any(_is_strided(*pair, x) for pair in fixed)] or candidates
        for x, span, at, uses in zip(stored, spans, places, self._uses, strict=True):
            if (
                x.dtype != self._op.dtype
                and e.magnitude(uses) < _USES_WORTH_WIDENING
                and not (self._has_halves or self._has_bytes)
            ):
                # A narrow operand is converted a vector at a time, which is no reason to copy it first.
                long = [axis for axis in candidates if axis in span and sizes[axis] >= _SHORTEST_CONVERTED]
                candidates = [axis for axis in long if not (at and _is_strided(span, at, axis))] or candidates
        return min(candidates, key=lambda axis: _cycles(self._op, spans, places, sizes, axis))

    def lower(self) -> Place:
        op, values, along = self._op, self._values, self._along
        factors = list(map(self._factor, op.args, self._spans))
        order = row_major(op.rank) if along in self._depth else (*(k for k in range(op.rank) if k != along), along)
        result = values.allocate(op.dtype, op.shape, order)
        widens = self._is_worth_widening()
        if isinstance(widens, dims.Sym):
            wide = functools.partial(self._multiply_wide, factors, result, values.allocate_when_reached)
            values.either(widens, wide, functools.partial(self._multiply, factors, result))
        elif widens:
            self._multiply_wide(factors, result, values.allocate)
        else:
            self._multiply(factors, result)
        return result

    def _factor(self, operand: Op, span: list[int]) -> _Factor:
        values, order, places = self._values, self._suited_order(span), {}
        for part in _parts(operand):
            if values.may_repack(part):
                places[part] = values.packed(part, order, aligned=self._along in span)
            elif _is_strided(span, place := values.place(part), self._along) and place.buffer.may_move:
                places[part] = place if self._is_packed_by_library else values.copy(part, order)
            else:
                places[part] = place
        return _Factor(operand, span, places)

    def _suited_order(self, span: Sequence[int]) -> Order:
        return tuple(sorted(range(len(span)), key=lambda k: (span[k] == self._along, span[k] in self._depth)))

    def _multiply(self, factors: Sequence[_Factor], result: Place) -> None:
        (extents, index), dtype = domain(self._shape), result.buffer.dtype
        term = e.apply("multiply", dtype, *(factor.at(index, dtype) for factor in factors))
        target = result.at(index[: self._op.rank])
        reduction = Reduction("add", stage_axes(self._shape, self._depth), term, target, is_product=True)
        stage = Stage(extents, reduction=reduction, origins=self._values.origins())
        if self._values.is_gpu:
            self._values.emit(libraries.gemm(stage) or stage)
        else:
            self._values.emit((self._suits_host_library and host_gemm.call(stage)) or stage)

    def _is_worth_widening(self) -> Dim:
        op = self._op
        if self._has_halves:
            dequantized = (uses for x, uses in zip(op.args, self._uses, strict=True) if _stored(x).dtype != x.dtype)
            return dims.any_of(*(uses >= _USES_WORTH_WIDENING for uses in dequantized))
        if self._has_bytes or self._is_packed_by_library:
            return False
        enough = _USES_WORTH_A_LIBRARY if self._suits_host_library else _USES_WORTH_WIDENING
        narrow = [
            uses >= (enough if self._along in span else _SCALAR_USES_WORTH_WIDENING)
            for x, span, uses in zip(op.args, self._spans, self._uses, strict=True)
            if _stored(x).dtype != op.dtype
        ]
        return dims.any_of(*narrow)

    def _multiply_wide(
        self, factors: Sequence[_Factor], result: Place, allocate: Callable[[DType, Shape, Order], Place]
    ) -> None:
        """The product of wide copies, which are temporaries."""
        dtype = self._op.args[0].dtype if self._has_halves else self._op.dtype

        def widened(factor: _Factor) -> _Factor:
            if _stored(factor.op).dtype == dtype:
                return factor
            varies = [any(x.strides[k] != 0 for x in factor.places.values()) for k in range(factor.op.rank)]
            shape = tuple(dim if varies[k] else 1 for k, dim in enumerate(factor.op.shape))
            (extents, index), copy = domain(shape), allocate(dtype, shape, self._suited_order(factor.span))
            value = factor._replace(span=list(range(len(shape)))).at(index, dtype)
            self._values.emit(Stage(extents, [Store(copy.at(index), value)]))
            strides = tuple(stride if varies[k] else 0 for k, stride in enumerate(copy.strides))
            return factor._replace(places={factor.op: copy._replace(strides=strides)})

        self._multiply(list(map(widened, factors)), result)


def _cast(value: e.Expr, dtype: DType) -> e.Expr:
    """A cast that leaves out an earlier one between integers, if that changed no value."""
    if value.op == "cast" and value.dtype in INTEGERS and np.can_cast(value.args[0].dtype, value.dtype):
        value = value.args[0]
    return e.apply("cast", dtype, value)


def _stored(operand: Op) -> Op:
    """The tensor in memory that an operand's elements come from."""
    weight = narrow_weight(operand) if operand.kind == "map" else None
    return operand if weight is None else weight


def _parts(operand: Op) -> list[Op]:
    """The operand, or what a converted weight is made of: the weight, and scales and zero points that vary."""
    if _stored(operand) is operand:
        return [operand]
    return [part for x in operand.args if x.value is None or compact(x.value).size > 1 for part in _parts(x)]


def _is_strided(span: Sequence[int], place: Place, axis: int) -> bool:
    return axis in span and place.strides[span.index(axis)] not in (0, 1)


def _cycles(op: Op, spans: list[list[int]], places: list[Place | None], sizes: list[int], along: int) -> float:
    """A rough cost of the product with vectors along one axis."""
    lanes = min(e.ALIGNMENT // op.dtype.itemsize, 1 << sizes[along].bit_length() - 1)
    outputs = math.prod(sizes[: op.rank])
    vectors = math.prod(sizes) / sizes[along] * math.ceil(sizes[along] / lanes)
    repacked = [span for span, place in zip(spans, places, strict=True) if place and _is_strided(span, place, along)]
    cycles = float(sum(math.prod(sizes[axis] for axis in span) for span in repacked))
    if along >= op.rank:
        return cycles + vectors + outputs * _CYCLES_PER_LANE_SUM
    reused = any(
        sizes[axis] > 1 for span in spans if along not in span for axis in span[op.detail[0] :] if axis < op.rank
    )
    return cycles + vectors * (0.5 if reused else 0.9)
