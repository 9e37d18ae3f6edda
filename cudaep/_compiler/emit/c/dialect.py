"""The C dialect: a stage is a nest of loops whose innermost the compiler vectorises."""

from __future__ import annotations

from cudaep._compiler.emit.c import maths, products, reductions, rows, sorting, stencils
from cudaep._compiler.emit.c.target import Target, WorkSharing
from cudaep._compiler.emit.dialect import Define, Dialect, Parameters, StageCode, headers
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced
from cudaep._compiler.emit.scalars import ExpressionWriter
from cudaep._compiler.lower import costs
from cudaep._compiler.lower.expressions import Access
from cudaep._compiler.lower.rows.statement import Rows
from cudaep._compiler.lower.statements import Call, Sort
from cudaep._devices import PROGRAM_ENTRY
from cudaep._dtypes import FLOAT32
from cudaep._primitives import Sym

_MOST_INTERLEAVED = 4


class CDialect(Dialect):
    """The dialect of C with GNU vector extensions, for one processor."""

    restrict = "restrict "
    computes_sizes_ahead = True
    own_functions = maths.FUNCTIONS

    def __init__(self, target: Target) -> None:
        self._target = target

    def prelude(self, frame_size: int) -> Lines:
        return [headers("c.h"), maths.prelude()]

    def definitions(self, source: str) -> dict[str, str]:
        return maths.definitions(source)

    def sort(self, sort: Sort, writer: ExpressionWriter) -> StageCode:
        return sorting.sort(sort, writer)

    def rows(self, statement: Rows, used: Parameters, define: Define) -> StageCode:
        return rows.rows(statement, used, define)

    def entry(self, body: Lines) -> Lines:
        return braced(f"void {PROGRAM_ENTRY}(long long *frame)", body)

    def always_makes(self, call: Call) -> bool:
        return not isinstance(call.is_valid, Sym)

    def stage(self, nest: Nest) -> StageCode:
        if not nest.axes and not nest.stage.reduction:
            return StageCode(nest.point())
        if (product := products.product(nest, self._target)) is not None:
            return product
        lanes, work = self._target.lanes(FLOAT32), costs.operations(nest.stage)
        sharing = WorkSharing(nest, self._target, work / lanes / 2)
        inner = min(reversed(nest.kept + nest.reduced), key=lambda axis: _cycles(nest, axis, lanes, work), default=None)
        outer = [axis for axis in nest.kept if axis != inner]
        divisible = [axis for axis in nest.kept if not nest.is_serial(axis)]
        sharing.choose([axis for axis in divisible if axis != inner or not nest.stage.reduction])
        if nest.has_selects and inner in nest.reduced and not nest.kept:
            body = stencils.total(nest, self._target)
        elif inner is None or inner in nest.reduced:
            rows = reductions.Rows(nest, inner, self._target)
            if outer and rows.suits_many(last := outer[-1]):
                body = rows.many(last, *sharing.bounds(outer.pop(), reductions.ROWS_AT_ONCE))
            else:
                body = rows.one()
        elif nest.stage.reduction:
            body = reductions.down_columns(nest, inner)
        elif nest.has_selects and not nest.stage.serial:
            body = stencils.row(nest, inner, sharing, self._target)
        else:
            # The compiler joins a few strided stores that fill each other's gaps, if they stand in one pass.
            gaps = [axis for axis in outer if _fills_gaps(nest, axis, inner)]
            outer = [axis for axis in outer if axis not in gaps]
            body = ["#pragma GCC unroll 4", *sharing.loop(gaps[0], nest.point())] if gaps else nest.point()
            body = [*([] if nest.is_serial(inner) else [reductions.SIMD]), *sharing.loop(inner, body, grain=lanes)]
        for axis in reversed(outer):
            body = sharing.loop(axis, body)
        return StageCode(body, sharing.condition)


def _fills_gaps(nest: Nest, axis: Axis, inner: Axis) -> bool:
    target = nest.stage.targets[0]
    is_short = isinstance(axis.extent, int) and axis.extent <= _MOST_INTERLEAVED and not nest.is_serial(axis)
    return is_short and (target.stride(axis.number), target.stride(inner.number)) == (1, axis.extent)


def _cycles(nest: Nest, axis: Axis, lanes: int, work: int) -> float:
    """Roughly what one point costs with `axis` innermost."""
    size = max(axis.size, 1)
    width = 1 if nest.is_serial(axis) else min(lanes, 1 << size.bit_length() - 1)
    passes = size // width + size % width // max(width // 2, 1) + size % max(width // 2, 1)
    scattered: list[Access] = [x for x in nest.accesses if nest.is_scattered(x, axis)]
    overhead = 2
    if nest.stage.reduction:
        scattered = [x for x in scattered if x != nest.stage.reduction.target]
        alone = all(other == axis for other in nest.reduced)
        overhead = 6 if axis in nest.reduced and alone else 2
    moving = sum(_scattered_cycles(x, scattered, axis) for x in scattered)
    return (passes * max(work / 2, 1) + overhead) / size + moving


def _scattered_cycles(access: Access, scattered: list[Access], axis: Axis) -> float:
    """What a scattered access costs. Those that fill each other's gaps become whole vectors and a few shuffles."""
    stride = access.stride(axis.number)
    if access.indirect or not isinstance(stride, int) or not 0 < stride <= len(scattered):
        return 1
    gaps = {other.offset - access.offset for other in scattered if other.buffer is access.buffer}
    return 1 / 4 if sum(gap in gaps for gap in range(1 - stride, stride)) >= stride else 1
