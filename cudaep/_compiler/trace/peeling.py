"""Tracing a loop's first trip apart from the others.

A body such as `if i == 0: v = unsqueeze(v)` seems to add an axis on every trip, until it is known which trip is the
first. The peeled trip stays inside the loop, so it is counted, watched and collected like any other:

    loop i, v = placeholder:  v = body(0, first) if i == 0 else body(i, v)
    result = first if no trips were made else v
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from cudaep._compiler.trace import branches, forms
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import Loop, Traced
from cudaep._compiler.trace.loops import Body, Trip, first_trip
from cudaep._dtypes import BOOL
from cudaep._primitives import Dim, dims


def trace_peeled(
    builder: Builder,
    loop: Loop,
    first: Sequence[Traced],
    body: Body,
    trace_loop: Callable[[Sequence[Traced], Body, Collection[int]], list[Traced]],
) -> list[Traced]:
    """The results of the peeled loop. `trace_loop` takes the state, the body and the likely invariants."""

    def flat(number: Dim, state: Sequence[Traced]) -> list[Traced] | None:
        trip = body(number, list(state))
        return None if trip.rows is None else [trip.proceed, *trip.state, *trip.rows]

    def peeled(number: Dim, state: list[Traced]) -> Trip:
        def either() -> list[Traced] | None:
            return flat(0, first) if builder.decide(dims.equal(number, 0)) else flat(dims.maximum(number, 1), state)

        found: Any = branches.trace_cases(builder, either)
        return Trip(found[0], found[1 : 1 + len(first)], found[1 + len(first) :]) if found else Trip(None, state, None)

    loop.is_peeled = True
    second = first_trip(builder, body, first).state
    # The first trip reads nothing that is carried into it. So a flag that it clears can start cleared, and be constant.
    settled = {k for k, pair in enumerate(zip(first, second, strict=True)) if _is_known_ahead(*pair)}
    results = trace_loop(
        [x if k in settled else forms.placeholder(builder, x) for k, x in enumerate(second)], peeled, settled
    )
    made_none = builder.scalar(dims.equal(loop.trips.as_dim(), 0), BOOL)
    state = branches.trace_branch(builder, made_none, (lambda: first, lambda: results[: len(first)]))
    return [*(state or ()), *results[len(first) :]]


def _is_known_ahead(first: Traced, second: Traced) -> bool:
    return forms.same(first, second) or all(x.value is not None for x in forms.leaves(second))
