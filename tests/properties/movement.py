"""Operations that move elements. Each takes a scope and a value, and returns None if the value does not suit it."""

import math

from tests.properties import operands as o
from tests.properties.graphs import (
    BOOL,
    INT64,
    SMALL,
    Dim,
    Value,
    between,
    high,
    is_static,
    least_elements,
    low,
    most_elements,
    with_dim,
)

END = 2**63 - 1


def permuted(scope, x, order):
    return scope.apply("Transpose", x, attributes={"perm": order}, shape=tuple(x.shape[k] for k in order))


def sliced(scope, x, axis, start, stop, step=1):
    dim = x.shape[axis]
    lengths = [len(range(n)[start:stop:step]) for n in range(low(dim), high(dim) + 1)]
    shape = with_dim(x.shape, axis, between(min(lengths), max(lengths)))
    return scope.apply("Slice", x, [start], [stop], [o.spelled(scope, axis, x.rank)], [step], shape=shape)


def joined(scope, parts, axis):
    dim = between(*(sum(end(x.shape[axis]) for x in parts) for end in (low, high)))
    return scope.apply(
        "Concat",
        *parts,
        attributes={"axis": o.spelled(scope, axis, parts[0].rank)},
        shape=with_dim(parts[0].shape, axis, dim),
        bound=max(x.bound for x in parts),
    )


def transpose(scope, x):
    return permuted(scope, x, scope.shuffled(range(x.rank))) if x.rank > 1 else None


def slice_(scope, x):
    if (axis := o.some_axis(scope, x)) is None:
        return None
    if scope.chance(0.3):
        return sliced(scope, x, axis, -1, -END, scope.one_of(-1, -1, -2, -3))
    start, stop = scope.one_of((0, END), (1, END), (0, -1), (-3, END), (0, 5), (1, -1), (2, 20))
    return sliced(scope, x, axis, start, stop, scope.one_of(1, 1, 2, 3))


def slice_at_run_time(scope, x):
    if (axis := o.some_axis(scope, x)) is None:
        return None
    cut = o.tensor(scope, INT64, (1,))
    shape = with_dim(x.shape, axis, Dim(0, high(x.shape[axis])))
    return scope.apply("Slice", x, *scope.one_of((cut, [END]), ([0], cut)), [axis], shape=shape)


def expand(scope, x):
    shape = [o.random_size(scope, 5) if dim == 1 else dim for dim in x.shape]
    if x.rank < 4:
        shape = [*o.random_shape(scope, 1, 5000 // most_elements(shape)), *shape]
    return scope.apply("Expand", x, scope.sizes(shape), shape=tuple(shape))


def reshape(scope, x):
    if (axis := o.some_axis(scope, x)) is None:
        return scope.apply("Unsqueeze", x, [0], shape=(1,))
    before, dim, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if dim == 1:
        return scope.apply("Squeeze", x, [axis], shape=before + after)
    if isinstance(dim, int) and dim and x.rank < 4 and scope.chance(0.5):
        factor = scope.one_of(*[n for n in range(1, dim + 1) if dim % n == 0])
        shape = (*before, factor, dim // factor, *after)
        return scope.apply("Reshape", x, scope.sizes(shape), attributes={"allowzero": 1}, shape=shape)
    if not least_elements(before):
        return None
    merged = between(*(math.prod(map(end, (dim, *after))) for end in (low, high)))
    return scope.apply("Reshape", x, scope.sizes((*before, -1)), shape=(*before, merged))


def concat(scope, x):
    if (axis := o.some_axis(scope, x)) is None:
        return None
    parts = [x]
    for _ in range(scope.one_of(1, 1, 2)):
        shape = with_dim(x.shape, axis, o.random_size(scope, 5))
        parts.append(x if scope.unless(0.7) else o.tensor(scope, x.dtype, shape))
    return joined(scope, scope.shuffled(parts), axis)


def pad(scope, x):
    if not x.rank or not least_elements(x.shape):
        return None
    mode = scope.one_of("constant", "constant", "edge", "reflect", "wrap")
    widths = [[scope.integer(0, 2 if mode == "constant" else min(low(d) - 1, 2)) for d in x.shape] for _ in "ab"]
    shape = tuple(
        between(low(dim) + a + b, high(dim) + a + b) if a + b else dim
        for dim, a, b in zip(x.shape, *widths, strict=True)
    )
    pads, fill = widths[0] + widths[1], o.tensor(scope, x.dtype, ())
    return scope.apply("Pad", x, pads, fill, attributes={"mode": mode}, shape=shape, bound=max(x.bound, SMALL))


def gather(scope, x):
    if (axis := o.some_axis(scope, x, 1)) is None:
        return None
    chosen = o.random_shape(scope, scope.one_of(0, 1, 1, 2 if x.rank < 4 else 1), 31)
    shape = (*x.shape[:axis], *chosen, *x.shape[axis + 1 :])
    return scope.apply("Gather", x, o.indices(scope, chosen, x.shape[axis]), attributes={"axis": axis}, shape=shape)


def gather_elements(scope, x):
    if (axis := o.some_axis(scope, x, 1)) is None:
        return None
    shape = with_dim(x.shape, axis, o.random_size(scope, 8))
    positions = o.indices(scope, shape, x.shape[axis])
    return scope.apply("GatherElements", x, positions, attributes={"axis": axis}, shape=shape)


def _points(scope, dims, count, distinct=False):
    columns = [o.indices(scope, (count, 1), dim, distinct and k == 0) for k, dim in enumerate(dims)]
    return scope.node("Concat", *columns, axis=1) if len(columns) > 1 else columns[0]


def gather_nd(scope, x):
    if not x.rank or not least_elements(x.shape):
        return None
    depth, count = scope.integer(1, x.rank), o.random_size(scope, 17)
    return scope.apply("GatherND", x, _points(scope, x.shape[:depth], count), shape=(count, *x.shape[depth:]))


MOST_UPDATES = 17


def scattered(scope, x, reduction):
    """`x` after a scatter. Without a reduction the indices are distinct, since the order of writes is undefined."""
    distinct, attributes = reduction == "none", {"reduction": reduction}
    axis = scope.one_of(0, o.some_axis(scope, x))
    dim = x.shape[axis]
    count = o.random_size(scope, min(low(dim), MOST_UPDATES) if distinct else MOST_UPDATES)
    if axis == 0 and scope.unless(0.3):
        depth = scope.integer(1, x.rank)
        op, positions, shape = "ScatterND", _points(scope, x.shape[:depth], count, distinct), (count, *x.shape[depth:])
    else:
        op, shape = "ScatterElements", with_dim(x.shape, axis, count)
        attributes["axis"] = axis
        if distinct:
            line = o.indices(scope, with_dim((1,) * x.rank, axis, count), dim, distinct)
            positions = scope.node("Expand", line, scope.sizes(shape))
        else:
            positions = o.indices(scope, shape, dim)
    if op == "ScatterND" and scope.chance(0.3):
        # Updates that are read from the target must see it as it was.
        updates = o.within(scope, scope.apply("GatherND", x, _points(scope, x.shape[:depth], count)))
    else:
        updates = o.tensor(scope, x.dtype, shape)
    if reduction == "mul":
        updates = scope.node("Sign", updates)
    bound = x.bound + count * SMALL if reduction == "add" else max(x.bound, SMALL)
    return scope.apply(op, x, positions, updates, attributes=attributes, bound=bound)


def scatter(scope, x):
    if not x.rank or not least_elements(x.shape):
        return None
    reduction = "none" if x.dtype == BOOL else scope.one_of("none", "none", "add", "mul", "max", "min")
    return scattered(scope, o.with_room(scope, x, 1 + MOST_UPDATES * SMALL) if reduction == "add" else x, reduction)


def non_zero(scope, x):
    if not x.rank:
        return None
    count = most_elements(x.shape)
    return scope.named(scope.node("NonZero", x), Value("", INT64, (x.rank, Dim(0, count)), count))


def compressed(scope, x, axis):
    dim = x.shape[axis]
    shape = with_dim(x.shape, axis, Dim(0, high(dim)))
    return scope.apply("Compress", x, o.tensor(scope, BOOL, (dim,)), attributes={"axis": axis}, shape=shape)


def compress(scope, x):
    return compressed(scope, x, o.some_axis(scope, x)) if x.rank else None


def shape_of(scope, x):
    if is_static(x.shape):
        return None
    return scope.apply("Shape", x, dtype=INT64, shape=(x.rank,), bound=most_elements(x.shape), error=0)


ACCEPT_ERRORS = {
    transpose,
    slice_,
    slice_at_run_time,
    reshape,
    expand,
    pad,
    gather,
    gather_elements,
    gather_nd,
    shape_of,
}
"""The operations whose operand need not be exact."""
