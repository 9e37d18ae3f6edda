"""The kinds of carried value: how each starts, and what one step does to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.properties import arithmetic, movement
from tests.properties import operands as o
from tests.properties.graphs import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SMALL,
    Dim,
    Scope,
    Value,
    high,
    low,
    with_dim,
)
from tests.properties.movement import END, joined, sliced


@dataclass
class State:
    """One kind of carried value, with its type and shape decided.

    `always` holds before and after every step. Its dimension on `axis` stands for any length in its range.
    """

    start: Callable[[], Value]
    step: Callable[[Scope, Value], Value]
    always: Value
    axis: int | None = None

    def anew(self):
        """`always`, with a varying dimension that equals no other."""
        if self.axis is None:
            return self.always
        dim = self.always.shape[self.axis]
        return replace(self.always, shape=with_dim(self.always.shape, self.axis, Dim(dim.low, dim.high)))


def _fixed(scope, step, dtype, shape, **known):
    return State(lambda: o.tensor(scope, dtype, shape), step, Value("", dtype, shape, **known))


def _filled_shape(scope, most=2000):
    return tuple(dim if low(dim) else 3 for dim in o.random_shape(scope, scope.one_of(1, 2, 2, 3), most))


def _any_shape(scope):
    x = o.pick(scope)
    return x.shape if scope.unless(0.5) else o.random_shape(scope, scope.one_of(0, 1, 2, 2, 3))


def recomputed(scope, steps):
    def step(body, old):
        return o.within(body, o.cast(body, arithmetic.binary(body, old), old.dtype))

    return _fixed(scope, step, o.random_dtype(scope), _any_shape(scope))


def overwritten(scope, steps):
    """A value that is replaced, often by another input of the body or by an outer value."""
    dtype, shape = o.pick(scope).dtype, _any_shape(scope)
    return _fixed(scope, lambda body, old: o.tensor(body, dtype, shape), dtype, shape)


def stencil(scope, steps):
    """A value whose elements are computed from one another, so that a store in place would be wrong."""

    def step(body, old):
        axis = o.some_axis(body, old)
        twins = [k for k, dim in enumerate(old.shape) if dim == old.shape[axis] and k != axis]
        if twins:
            order = list(range(old.rank))
            order[axis], order[twins[0]] = twins[0], axis
            moved = movement.permuted(body, old, order)
        elif body.unless(0.6):
            moved = sliced(body, old, axis, -1, -END, -1)
        else:
            cut = body.one_of(1, -1)
            moved = joined(body, [sliced(body, old, axis, cut, END), sliced(body, old, axis, 0, cut)], axis)
        if old.dtype == BOOL or body.unless(0.7):
            return moved
        return o.within(body, body.apply("Add", old, moved, bound=2 * SMALL))

    shape = (o.random_size(scope, 130),) * 2 if scope.chance(0.3) else _filled_shape(scope)
    return _fixed(scope, step, o.random_dtype(scope), shape)


def scattered(scope, steps):
    def step(body, old):
        reduction = "none" if old.dtype == BOOL else body.one_of("none", "none", "none", "max", "min", "mul")
        if body.unless(0.3):
            return movement.scattered(body, old, reduction)
        order = body.shuffled(range(old.rank))
        updated = movement.scattered(body, movement.permuted(body, old, order), reduction)
        return movement.permuted(body, updated, [order.index(k) for k in range(old.rank)])

    return _fixed(scope, step, o.random_dtype(scope), _filled_shape(scope))


def tallied(scope, steps):
    dtype, bound = scope.one_of(FLOAT32, FLOAT64, INT32, INT64), SMALL * (1 + steps * movement.MOST_UPDATES)
    return _fixed(
        scope, lambda body, old: movement.scattered(body, old, "add"), dtype, _filled_shape(scope), bound=bound
    )


def smoothed(scope, steps):
    """A recurrent cell. It is a contraction, so its error stays below that of a few roundings."""

    def step(body, old):
        mixed = body.node("Add", old, o.partner(body, old))
        return body.apply("Tanh", body.named(body.node("Mul", mixed, body.constant(0.25, FLOAT32)), old))

    return _fixed(scope, step, FLOAT32, _any_shape(scope), error=2e-6)


def _varying(scope, step, first, least, most, shape=None, axis=None):
    """A state whose length on one axis varies. `step` also takes that axis."""
    dtype, shape = o.random_dtype(scope), shape or o.random_shape(scope, scope.one_of(1, 2, 2, 3, 4), 600)
    axis = scope.integer(0, len(shape) - 1) if axis is None else axis
    return State(
        lambda: o.tensor(scope, dtype, with_dim(shape, axis, first)),
        lambda body, old: step(body, old, axis),
        Value("", dtype, with_dim(shape, axis, Dim(least, most))),
        axis,
    )


def _first_length(scope):
    return scope.one_of(1, 2, 0, 0, *o.random_shape(scope, 2, 31))


def _appended(body, old, axis):
    """`old`, longer by at most 3."""
    if body.chance(0.2):
        tail = sliced(body, old, axis, -2, END)
    else:
        tail = o.tensor(body, old.dtype, with_dim(old.shape, axis, body.one_of(1, 1, 2, 3)))
        tail = movement.compressed(body, tail, axis) if body.chance(0.15) else tail
    return joined(body, [tail, old] if body.chance(0.15) else [old, tail], axis)


def growing(scope, steps):
    first = _first_length(scope)
    return _varying(scope, _appended, first, low(first), high(first) + 3 * steps)


def shrinking(scope, steps):
    def step(body, old, axis):
        if body.chance(0.3):
            return movement.compressed(body, old, axis)
        return sliced(body, old, axis, *body.one_of((1, END), (0, -1), (0, END, 2), (-1, -END, -2)))

    first = scope.one_of(3, 5, 17, 31)
    return _varying(scope, step, first, 0, first)


def window(scope, steps):
    first, width = _first_length(scope), o.random_size(scope, 17)

    def step(body, old, axis):
        if body.chance(0.5):
            return sliced(body, _appended(body, old, axis), axis, -width, END)
        return _appended(body, sliced(body, old, axis, -width, END), axis)

    return _varying(scope, step, first, min(low(first), width), max(high(first), width + 3))


def restacked(scope, steps):
    """One cache for all layers, which is taken apart, appended to and stacked again, not always in order."""
    layers, first = scope.one_of(2, 3), _first_length(scope)
    shape = (layers, *o.random_shape(scope, scope.one_of(1, 2, 3), 130))

    def step(body, old, axis):
        pieces = []
        for k in range(layers) if body.unless(0.3) else [body.integer(0, layers - 1) for _ in range(layers)]:
            layer = body.apply("Gather", old, k, shape=old.shape[1:])
            tail = o.tensor(body, old.dtype, with_dim(layer.shape, axis - 1, 1))
            longer = joined(body, [layer, tail], axis - 1)
            pieces.append(body.apply("Unsqueeze", longer, [0], shape=(1, *longer.shape)))
            if body.chance(0.3):
                body.offer(body.one_of(layer, longer))
        return joined(body, pieces, 0)

    return _varying(scope, step, first, low(first), high(first) + steps, shape, scope.integer(1, len(shape) - 1))


def listed(scope, steps):
    """A sequence that is never empty, so that it can always be read and joined."""
    dtype, shape = o.random_dtype(scope), o.random_shape(scope, scope.one_of(0, 1, 2), 300)
    always = Value("", dtype, shape, is_sequence=True)

    def start():
        items = [o.tensor(scope, dtype, shape) for _ in range(scope.one_of(1, 1, 2))]
        return scope.named(scope.node("SequenceConstruct", *items), always)

    def step(body, old):
        position = [body.one_of(0, -1)] if body.chance(0.15) else []
        new = body.apply("SequenceInsert", old, o.tensor(body, dtype, shape), *position)
        if body.chance(0.4):
            source = body.one_of(old, new)
            index = body.node("Mod", o.tensor(body, INT64, ()), body.node("SequenceLength", source))
            body.offer(body.apply("SequenceAt", source, body.one_of(index, -1), is_sequence=False))
        return body.apply("SequenceErase", new, *body.one_of([], [0])) if body.chance(0.15) else new

    return State(start, step, always)
