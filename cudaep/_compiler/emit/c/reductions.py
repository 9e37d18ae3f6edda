"""Reductions in C. Each lane keeps a total of its own, because the compiler may not reorder a float sum."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudaep._compiler.emit import summation
from cudaep._compiler.emit.c.target import Target
from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import type_name
from cudaep._dtypes import FLOAT32, FLOATS, INT32, INT64

SIMD = "#pragma omp simd"

ROWS_AT_ONCE = 16
_SHORT_ROW = 128

_COLUMNS = 128
"""So many totals are kept while a reduction walks down the rows."""


class _Totals(NamedTuple):
    """How terms are gathered. In the statements, `@` is the total and `{}` the term."""

    kind: str
    start: str
    take_term: str
    take_total: str
    result: str


def _totals(nest: Nest) -> _Totals:
    assert nest.stage.reduction is not None
    op, dtype, kind = nest.stage.reduction.op, nest.stage.reduction.value.dtype, nest.total_type
    if dtype not in FLOATS or op not in ("minimum", "maximum"):
        return _Totals(kind, nest.identity, nest.accumulate("@"), nest.accumulate("@"), "total")
    # As integer keys, one instruction takes the larger and passes NaN on.
    sign, key = "-" if op == "minimum" else "", type_name(INT32 if dtype == FLOAT32 else INT64)
    take_term = f"const {key} key = to_key_{kind}({sign}{{}}); @ = @ > key ? @ : key;"
    start, result = f"to_key_{kind}({sign}{nest.identity})", f"{sign}from_key_{kind}(total)"
    return _Totals(key, start, take_term, "@ = @ > {} ? @ : {};", result)


def _across(inner: Axis, width: object, body: Lines) -> Lines:
    return [SIMD, *braced(counting("lane", str(width)), [f"const long long {inner.name} = base + lane;", *body])]


class Rows:
    """A reduction with vectors along `inner`, one of the reduced axes."""

    def __init__(self, nest: Nest, inner: Axis | None, target: Target) -> None:
        assert nest.stage.reduction is not None
        self._nest, self._totals, self._reduction = nest, _totals(nest), nest.stage.reduction
        self._inner = None if inner is None or (isinstance(inner.extent, int) and inner.extent < 4) else inner
        self._loops = [axis for axis in nest.reduced if axis != inner]
        self._terms = math.prod(axis.extent if isinstance(axis.extent, int) else math.inf for axis in nest.reduced)
        # A narrow type in the loop would make the compiler split the wide ones' vectors.
        typed = (node for node in nest.stage.nodes if node.op == "load" or node is self._reduction.value)
        self._lanes = max(target.lanes(node.dtype) for node in typed)
        if inner is not None and isinstance(inner.extent, int):
            self._lanes = min(self._lanes, 1 << max(inner.extent, 1).bit_length() - 1)
        self._may_repeat = {store.access.buffer for store in nest.stage.stores}.isdisjoint(nest.stage.reads)
        """Whether doing a point twice does no harm."""

    def one(self) -> Lines:
        nest, totals = self._nest, self._totals
        if summation.is_blocked(nest, self._lanes if self._inner else 1):
            return ["double total = 0;", *self._in_runs(), nest.deliver("total")]
        if self._inner is None:
            body = nest.within(nest.reduced, self._point("total"))
        else:
            body = [*self._lane_totals(self._inner), *self._collect()]
        return [f"{totals.kind} total = {totals.start};", *body, nest.deliver(totals.result)]

    def suits_many(self, rows: Axis) -> bool:
        """Whether the rows are so short that joining each one's lanes alone would take much of the time."""
        inner = self._inner
        if inner is None or self._terms > _SHORT_ROW or rows.size < ROWS_AT_ONCE:
            return False
        return self._may_repeat or inner.extent % self._lanes == 0

    def many(self, rows: Axis, start: str, end: str) -> Lines:
        """The reduction of many rows at once.

        Adding neighbours, again and again, joins the lanes of all the rows in a few vector instructions.
        """
        assert self._inner is not None
        nest, totals, lanes = self._nest, self._totals, self._lanes
        is_whole = rows.extent % ROWS_AT_ONCE == 0
        count, position = ROWS_AT_ONCE if is_whole else "count", f"const long long {rows.name} = top + row;"
        keep = [SIMD, f"{counting('lane', str(lanes))} left{lanes}[row * {lanes} + lane] = totals[lane];"]
        body = [] if is_whole else [f"const long long count = minimum({ROWS_AT_ONCE}, {end} - top);"]
        body.append(f"{totals.kind} left{lanes}[{ROWS_AT_ONCE * lanes}];")
        if not is_whole:
            body.append(f"{counting('k', str(ROWS_AT_ONCE * lanes), f'count * {lanes}')} left{lanes}[k] = 0;")
        body += braced(counting("row", str(count)), [position, *self._lane_totals(self._inner), *keep])
        while (lanes := lanes // 2) > 0:
            join = totals.take_total.replace("@", "total").replace("{}", "other")
            pair = f"{totals.kind} total = left{2 * lanes}[2 * k], other = left{2 * lanes}[2 * k + 1];"
            halve = braced(counting("k", str(ROWS_AT_ONCE * lanes)), [pair, join, f"left{lanes}[k] = total;"])
            body += [f"{totals.kind} left{lanes}[{ROWS_AT_ONCE * lanes}];", SIMD, *halve]
        deliver = [position, f"const {totals.kind} total = left1[row];", nest.deliver(totals.result)]
        return braced(
            counting("top", end, start, ROWS_AT_ONCE), [*body, SIMD, *braced(counting("row", str(count)), deliver)]
        )

    def _point(self, total: str) -> Lines:
        nest = self._nest
        return nest.add_term(total) if nest.is_float_sum else nest.point(self._totals.take_term.replace("@", total))

    def _whole(self, inner: Axis) -> str:
        return self._nest.writer.dim(inner.extent // self._lanes * self._lanes)

    def _clear(self) -> Lines:
        kind, start, lanes = self._totals.kind, self._totals.start, self._lanes
        return [f"{kind} totals[{lanes}];", SIMD, f"{counting('lane', str(lanes))} totals[lane] = {start};"]

    def _vectors(self, inner: Axis, start: str, end: str) -> Lines:
        return braced(
            counting("base", end, start, self._lanes), _across(inner, self._lanes, self._point("totals[lane]"))
        )

    def _row(self, inner: Axis) -> Lines:
        return self._vectors(inner, "0", self._whole(inner)) + self._rest(inner)

    def _lane_totals(self, inner: Axis) -> Lines:
        return [*self._clear(), *self._nest.within(self._loops, self._row(inner))]

    def _collect(self) -> Lines:
        if self._nest.is_float_sum:
            return [f"total += sum_{self._totals.kind}{self._lanes}(totals);"]
        take = self._totals.take_total.replace("@", "total").replace("{}", "totals[lane]")
        return ["#pragma GCC unroll 1", f"{counting('lane', str(self._lanes))} {take}"]

    def _in_runs(self) -> Lines:
        nest, inner = self._nest, self._inner
        if inner is None:
            start, end = f"{nest.total_type} some = 0;", "total += some;"
            return summation.in_runs(nest, nest.reduced, self._point("some"), lambda loops: [start, *loops, end])

        def run(loops: Lines) -> Lines:
            return [*self._clear(), *loops, *self._collect()]

        extent, span, length = nest.extent(inner), summation.RUN * self._lanes, summation.most_terms([inner])
        if length <= span:
            return summation.in_runs(nest, self._loops, self._row(inner), run, terms=length // self._lanes)
        vectors = self._vectors(inner, "run", f"minimum({self._whole(inner)}, run + {span})")
        last = braced(f"if (run + {span} >= {extent})", self._rest(inner))
        return nest.within(self._loops, braced(counting("run", extent, step=span), run(vectors + last)))

    def _rest(self, inner: Axis) -> Lines:
        """The terms that fill no vector: if it does no harm, one more that overlaps the last."""
        nest, totals, lanes = self._nest, self._totals, self._lanes
        if inner.extent % lanes == 0:
            return []
        extent, whole = nest.extent(inner), self._whole(inner)
        one_by_one = braced(counting(inner.name, extent, whole), nest.point(totals.take_term.replace("@", "total")))
        if not self._may_repeat:
            return one_by_one
        take, again = totals.take_term.replace("@", "totals[lane]"), []
        if self._reduction.op in ("add", "multiply"):
            again = [f"const int again = (int)({whole} - base);"]
            take = take.replace("{}", f"((int)lane < again ? {nest.identity} : {{}})")
        vector = [f"const long long base = {extent} - {lanes};", *again, *_across(inner, lanes, nest.point(take))]
        if isinstance(inner.extent, int):
            return braced("", vector)
        return [*braced(f"if ({extent} > {lanes} && {whole} < {extent})", vector), *braced("else", one_by_one)]


def down_columns(nest: Nest, inner: Axis) -> Lines:
    """Many totals, with vectors along one of the kept axes."""

    def block(width: object) -> Lines:
        def each(*body: str) -> Lines:
            return _across(inner, width, list(body))

        start = [f"{nest.total_type} totals[{_COLUMNS}];", *each(f"totals[lane] = {nest.identity};")]
        terms = each(*nest.add_term("totals[lane]"))
        if not summation.is_blocked(nest):
            return [*start, *nest.within(nest.reduced, terms), *each(nest.deliver("totals[lane]"))]
        end = each("wide[lane] += totals[lane];")
        runs = summation.in_runs(nest, nest.reduced, terms, lambda loops: [*start, *loops, *end])
        return [f"double wide[{_COLUMNS}];", *each("wide[lane] = 0;"), *runs, *each(nest.deliver("wide[lane]"))]

    extent = inner.extent
    if not isinstance(extent, int):
        width = f"const long long width = minimum({_COLUMNS}, {nest.extent(inner)} - base);"
        return braced(counting("base", nest.extent(inner), step=_COLUMNS), [width, *block("width")])
    whole = extent - extent % _COLUMNS
    spans = [(0, whole, _COLUMNS), (whole, extent, extent - whole)]
    return [line for a, b, n in spans if a < b for line in braced(counting("base", str(b), str(a), n), block(n))]
