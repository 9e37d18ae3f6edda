"""Tracing both branches of an If, and joining their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudaep._compiler.trace import forms, views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import PACK_LIMIT, Branch, Merge, Op, Region
from cudaep._dtypes import BOOL, INT64
from cudaep._primitives import Datum, Dim, Shape, dims

Arm = Callable[[], Sequence[Datum] | None]
"""Traces one branch. None means that it always faults."""


def trace_branch(builder: Builder, condition: Op, arms: tuple[Arm, Arm]) -> list[Datum] | None:
    """Record an If on a run-time condition, and give its results, or None if both arms always fault."""
    holds = condition.as_dim()
    regions = Region(builder.region, None, (holds,)), Region(builder.region, None, (dims.negate(holds),))
    results = []
    for region, arm in zip(regions, arms, strict=True):
        with builder.inside(region):
            try:
                results.append(arm())
            finally:
                region.is_open = False
    joiner = _Joiner(builder, Branch(regions, []), [side for side in (0, 1) if results[side] is not None])
    returning = [result for result in results if result is not None]
    joined = [joiner.join(k, values) for k, values in enumerate(zip(*returning, strict=True))]
    builder.append(Op("if", [condition], joiner.branch, BOOL, ()))
    return [finish() for finish in joined] if returning else None


class _Joiner:
    """The maker of an If's results from its arms' values. Values are given only for the `sides` that can return."""

    def __init__(self, builder: Builder, branch: Branch, sides: list[int]) -> None:
        self._builder, self.branch, self._sides = builder, branch, sides
        self._dims: dict[tuple[Dim, ...], Dim] = {}

    def _each(self, make: Callable[[int], Datum | list[Op]]) -> list:  # type: ignore[type-arg]
        made = []
        for position, side in enumerate(self._sides):
            region = self.branch.regions[side]
            region.is_open = True
            with self._builder.inside(region):
                made.append(make(position))
            region.is_open = False
        return made

    def _merge(self, values: Sequence[Op], shape: Shape = ()) -> Op:
        result = self._builder.declare(Op("result", (), None, values[0].dtype, shape), self._builder.region)
        result.detail = Merge(result, dict(zip(self._sides, values, strict=True)))
        self.branch.merges.append(result.detail)
        return result

    def _join_dim(self, options: tuple[Dim, ...]) -> Dim:
        if options[0] == options[-1] and self._builder.is_visible(options[0]):
            return options[0]
        if options not in self._dims:
            merged = self._merge(self._each(lambda k: self._builder.scalar(options[k], INT64)))
            self._dims[options] = merged.as_dim((0, max(dims.bounds(option)[1] for option in options)))
        return self._dims[options]

    def join(self, index: int, values: Sequence[Datum]) -> Callable[[], Datum]:
        """Merge one output. Call the answer for the result, once the If itself has been recorded."""
        what = f"output {index}"
        values = self._each(lambda k: forms.match(self._builder, values[k], values[-1 - k], what))
        parts = [self._join_tensor(pair[: len(values)]) for pair in forms.paired(values[0], values[-1], what)]
        return lambda: forms.rebuild(values[0], [part() for part in parts])

    def _join_tensor(self, options: Sequence[Op]) -> Callable[[], Op]:
        first = options[0]
        if first is options[-1] and self._builder.is_usable(first):
            return lambda: first
        shape = tuple(map(self._join_dim, zip(*(x.shape for x in options), strict=True)))
        is_small = first.count <= 4 or (first.count <= PACK_LIMIT and any(x.kind == "pack" for x in options))
        if first.count and is_small and dims.is_static(shape):
            columns = zip(*self._each(lambda k: views.elements(self._builder, options[k])), strict=True)
            scalars = [self._merge(column) for column in columns]
            return lambda: views.pack(self._builder, scalars, shape)
        merged = self._merge(options, shape)
        return lambda: merged
