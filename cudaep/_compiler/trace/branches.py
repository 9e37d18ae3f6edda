"""Tracing both branches of an If, and joining their results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from cudaep._compiler.trace import forms, views
from cudaep._compiler.trace.builder import Builder, Undecided
from cudaep._compiler.trace.ir import PACK_LIMIT, Branch, Merge, Op, Region, Traced
from cudaep._dtypes import BOOL, INT64
from cudaep._errors import OperandError, UncompilableError
from cudaep._primitives import Dim, Shape, dims
from cudaep._primitives.backend import current

Arm = Callable[[], Sequence[Traced] | None]
"""Traces one branch. None means that it always faults."""

_MOST_CASES = 32


def trace_cases(builder: Builder, trace: Arm) -> Sequence[Traced] | None:
    """What `trace` gives. If it has to `decide` a run-time condition, it is traced in both arms of an If on that.

    An error becomes a fault, which is raised only if that case is reached.
    """
    cases = itertools.count(2)

    def arm() -> Sequence[Traced] | None:
        try:
            return trace()
        except OperandError as error:
            current().require(False, "{}", [str(error)])
            return None
        except Undecided as undecided:
            condition = undecided.condition
        if next(cases) > _MOST_CASES or not builder.is_visible(condition):
            raise UncompilableError("its axes, or the ranks of its values, can change in too many ways at run time")
        return trace_branch(builder, builder.scalar(condition, BOOL), (arm, arm))

    return arm()


def trace_value(builder: Builder, trace: Callable[[], Traced]) -> Traced:
    """The same for one value. If there is none in any case, the fault has been recorded, and the caller is stopped."""
    if (results := trace_cases(builder, lambda: [trace()])) is None:
        raise OperandError("it fails whatever its operands' ranks are")
    return results[0]


def trace_branch(builder: Builder, condition: Op, arms: tuple[Arm, Arm]) -> list[Traced] | None:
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
    if joiner.branch.merges or any(region.ops for region in regions):
        builder.append(Op("if", [condition], joiner.branch, BOOL, ()))
    return [finish() for finish in joined] if returning else None


class _Joiner:
    """The maker of an If's results from its arms' values. Values are given only for the `sides` that can return."""

    def __init__(self, builder: Builder, branch: Branch, sides: list[int]) -> None:
        self._builder, self.branch, self._sides = builder, branch, sides
        self._dims: dict[tuple[Dim, ...], Dim] = {}

    def _each(self, make: Callable[[int], Traced | list[Op]]) -> list:  # type: ignore[type-arg]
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

    def _join_flag(self, options: Sequence[Dim]) -> Dim | None:
        """For 1 in one arm and 0 in the other, the condition of the first, so that a later If on it knows as much."""
        if tuple(options) not in ((0, 1), (1, 0)):
            return None
        return self.branch.regions[options.index(1)].conditions[0]

    def _join_scalar(self, options: Sequence[Op]) -> Op:
        is_constant = all(x.dtype == BOOL and x.value is not None for x in options)
        flag = self._join_flag([x.as_dim() for x in options]) if is_constant else None
        return self._merge(options) if flag is None else self._builder.scalar(flag, BOOL)

    def _join_dim(self, options: tuple[Dim, ...]) -> Dim:
        if options[0] == options[-1] and self._builder.is_visible(options[0]):
            return options[0]
        if (flag := self._join_flag(options)) is not None:
            return flag
        if options not in self._dims:
            merged = self._merge(self._each(lambda k: self._builder.scalar(options[k], INT64)))
            self._dims[options] = merged.as_dim((0, max(dims.bounds(option)[1] for option in options)))
        return self._dims[options]

    def join(self, index: int, values: Sequence[Traced]) -> Callable[[], Traced]:
        """Merge one output. Call the answer for the result, once the If itself has been recorded."""
        what = f"output {index}"
        values = self._each(lambda k: forms.match(self._builder, values[k], values[-1 - k], what))
        parts = [self._join_tensor(pair[: len(values)]) for pair in forms.paired(values[0], values[-1])]
        return lambda: forms.rebuild(values[0], [part() for part in parts])

    def _join_tensor(self, options: Sequence[Op]) -> Callable[[], Op]:
        first = options[0]
        if first is options[-1] and self._builder.is_usable(first):
            return lambda: first
        shape = tuple(map(self._join_dim, zip(*(x.shape for x in options), strict=True)))
        is_small = first.count <= 4 or (first.count <= PACK_LIMIT and any(x.kind == "pack" for x in options))
        if first.count and is_small and dims.is_static(shape):
            columns = zip(*self._each(lambda k: views.elements(self._builder, options[k])), strict=True)
            scalars = list(map(self._join_scalar, columns))
            return lambda: views.pack(self._builder, scalars, shape)
        merged = self._merge(options, shape)
        return lambda: merged
