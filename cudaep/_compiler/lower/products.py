"""Lowering a product: choosing the axis that vectors, or neighbouring threads, run along, and layouts to suit."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower.places import Order, Place, domain, row_major, stage_axes
from cudaep._compiler.lower.statements import Reduction, Stage
from cudaep._compiler.lower.values import Values
from cudaep._compiler.trace.ir import Op
from cudaep._dtypes import FLOATS

_CYCLES_PER_LANE_SUM = 5


def dot(values: Values, op: Op) -> Place:
    a = op.args[0]
    batch, contracted = op.detail
    rows_end = a.rank - contracted
    shape = (*op.shape, *a.shape[rows_end:])
    depth = range(op.rank, len(shape))
    # Each operand's axes, as axes of `shape`.
    spans = [[*range(rows_end), *depth], [*range(batch), *depth, *range(rows_end, op.rank)]]
    places = [None if values.may_repack(x) else values.place(x) for x in op.args]
    sizes = [e.magnitude(dim) for dim in shape]
    candidates = [axis for axis in reversed(range(len(shape))) if shape[axis] != 1]
    # Large weights are not copied to suit an axis, so the axis must suit them.
    fixed = [(span, place) for span, place in zip(spans, places, strict=True) if place and not place.buffer.may_move]
    candidates = [x for x in candidates if not any(_is_strided(*pair, x) for pair in fixed)] or candidates
    along = min(candidates, key=lambda axis: _cycles(op, spans, places, sizes, axis))
    extents, index = domain(shape)
    factors = []
    for x, span, place in zip(op.args, spans, places, strict=True):
        order = _suited_order(span, along, depth)
        if place is None:
            place = values.packed(x, order, aligned=along in span)
        elif _is_strided(span, place, along) and place.buffer.may_move:
            place = values.copy(x, order)
        factors.append(e.load(place.at([index[axis] for axis in span])))
    order = row_major(op.rank) if along in depth else (*(axis for axis in range(op.rank) if axis != along), along)
    result = values.allocate(op.dtype, op.shape, order)
    product = e.apply("multiply", op.dtype, *factors)
    reduction = Reduction("add", stage_axes(shape, depth), product, result.at(index[: op.rank]), op.dtype in FLOATS)
    values.emit(Stage(extents, reduction=reduction))
    return result


def _is_strided(span: Sequence[int], place: Place, axis: int) -> bool:
    return axis in span and place.strides[span.index(axis)] not in (0, 1)


def _suited_order(span: Sequence[int], along: int, depth: range) -> Order:
    return tuple(sorted(range(len(span)), key=lambda k: (span[k] == along, span[k] in depth)))


def _cycles(op: Op, spans: list[list[int]], places: list[Place | None], sizes: list[int], along: int) -> float:
    """Roughly, with vectors along `along`."""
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
