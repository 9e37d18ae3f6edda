"""Loop collapsing: a nest of two loops with independent trips as one, so that a GPU has a thread for each element."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from cudaep._compiler.lower import costs
from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.liveness import Liveness
from cudaep._compiler.lower.rows import tiling
from cudaep._compiler.lower.rows.dependence import Body
from cudaep._dtypes import BOOL
from cudaep._primitives import Dim, dims

_MOST_TRIPS = 2**24
"""Of each of the loops, so that their product is a number of trips."""


class Collapsed(NamedTuple):
    """The one loop, what must hold for it to do the work of the two, and the statements that follow it."""

    loop: s.While
    condition: Dim
    after: s.Block


def inner_loop(body: Body) -> s.While | None:
    """The loop that is all of a body but for some scalars, if its limit is the same on every trip."""
    others = [x for x in body.loop.body if not isinstance(x, s.Assign)]
    if len(others) != 1 or not isinstance(inner := others[0], s.While) or body.steps:
        return None
    if body.loop.trips is None or inner.trips is None or not (body.loop.makes_trips and inner.makes_trips):
        return None
    # Each element computes the scalars again, by when another may have stored over what they load.
    if any(not x.reads.isdisjoint(body.buffers) for x in body.loop.body if x is not inner):
        return None
    is_scalar = all(s.is_scalar(x) or isinstance(x, s.While) for x in body.statements)
    return inner if is_scalar and body.is_invariant([inner.trips]) else None


def collapse(outer: s.While, inner: s.While, liveness: Liveness) -> Collapsed:
    """Two loops whose trips are independent and that carry nothing. `liveness` learns of the new one."""
    assert outer.trips is not None and inner.trips is not None
    rows, columns = (dims.minimum(x, _MOST_TRIPS) for x in (outer.trips, inner.trips))
    trip = tiling.counter(2**48 - 1)
    number, width = trip.as_dim(), dims.maximum(columns, 1)
    body: s.Block = [
        s.Assign([outer.trip], [e.index(number // width)]),
        *outer.body[: outer.body.index(inner)],
        s.Assign([inner.trip], [e.index(number % width)]),
        *inner.body[:-1],
        s.Assign([trip], [e.index(number + 1)]),
    ]
    total = rows * columns
    condition = e.apply("less", BOOL, e.variable(trip), e.index(total))
    passes = costs.passes(outer) * costs.passes(inner)
    loop = replace(outer, condition=condition, body=body, trip=trip, limit=total, trips=total, passes=passes)
    loop.collapsed = inner
    gone = ~liveness.mask([outer.trip])
    liveness.at_top[loop] = liveness.at_top[outer] & gone | liveness.mask([trip, *e.variables_of([total])])
    liveness.after[loop] = liveness.after[outer] & gone
    fits = dims.all_of(outer.trips <= _MOST_TRIPS, inner.trips <= _MOST_TRIPS)
    return Collapsed(loop, fits, [s.Assign([outer.trip], [e.index(rows)]), s.Spend(rows)])
