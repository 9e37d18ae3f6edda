"""Finding a value that suits an operator, or making one suit it."""

import numpy as np
from onnx import TensorProto, defs

from tests.properties.graphs import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    OPSET,
    SMALL,
    Value,
    code,
    high,
    is_signed,
    is_static,
    least_elements,
    limit,
    low,
    most_elements,
    random_array,
)

# Both sides of each size at which the compiler changes its mind: scalars, packs, vectors, warps, tiles and blocks.
_SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 11, 16, 17, 31, 64, 130, 300]


def random_dtype(scope):
    return scope.one_of(*[FLOAT32] * 6, INT64, *DTYPES)


def random_size(scope, most=300):
    return scope.one_of(*[size for size in _SIZES if size <= max(most, 1)])


def random_shape(scope, rank, most=2000):
    """A shape, which may have dimensions that are known only at run time."""
    seen = [dim for x in scope.pool for dim in x.shape]
    shape = []
    for _ in range(rank):
        room = most // most_elements(shape)
        known = [dim for dim in seen if high(dim) <= room]
        shape.append(scope.one_of(*known) if known and scope.chance(0.5) else random_size(scope, room))
    return tuple(scope.shuffled(shape))


def pick(scope, suits=lambda x: not x.error):
    """A value that suits, or None. Recent and unread ones come first, so that chains form for the compiler to fuse."""
    # Always three decisions, so that the later ones keep their bytes when shrinking changes the pool.
    groups = [group for group in (scope.unread, scope.pool[-5:]) if scope.unless(0.4)]
    found = next(filter(None, ([x for x in group if suits(x)] for group in (*groups, scope.pool))), [None])
    return scope.one_of(*found[::-1])


def within(scope, x, bound=SMALL):
    if x.bound <= bound:
        return x
    if scope.chance(0.2):
        ends = [scope.constant(end, x.dtype) for end in (-SMALL * is_signed(x.dtype), SMALL)]
        return scope.apply("Clip", x, *ends, bound=SMALL)
    fmod = int(x.dtype in FLOATS or scope.chance(0.5))
    return scope.apply("Mod", x, scope.constant(scope.one_of(5, 7, 8), x.dtype), attributes={"fmod": fmod}, bound=SMALL)


def cast(scope, x, dtype):
    """`x` as `dtype`. It is never out of range, where the result is undefined."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL and scope.chance(0.7):
        return scope.apply("Greater", x, scope.constant(scope.one_of(0, 1, 2), x.dtype), dtype=BOOL, bound=1)
    if dtype != BOOL:
        x = within(scope, x, limit(dtype))
        if is_signed(x.dtype) and not is_signed(dtype):
            x = scope.apply("Abs", x)
    return scope.apply("Cast", x, attributes={"to": code(dtype)}, dtype=dtype, bound=min(x.bound, limit(dtype)))


def accepted(scope, op, x):
    """`x` in a numeric type that the specification allows for the first input of `op`."""
    schema = defs.get_schema(op, OPSET)
    allowed = next(
        c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == schema.inputs[0].type_str
    )
    numeric = [d for d in DTYPES if d != BOOL and f"tensor({TensorProto.DataType.Name(code(d)).lower()})" in allowed]
    return x if x.dtype in numeric else cast(scope, x, scope.one_of(*sorted(numeric, key=lambda d: d != FLOAT32)))


def with_room(scope, x, factor):
    """`x` such that `factor` times it is still exact."""
    x = within(scope, x, max(limit(x.dtype) / factor, SMALL))
    return x if x.bound * factor <= limit(x.dtype) else cast(scope, x, FLOAT32 if x.dtype in FLOATS else INT32)


def flat(scope, x):
    return scope.node("Reshape", x, [-1])


def _counting(scope, shape):
    """The name of 0, 1, 2 ... laid out in `shape`."""
    if is_static(shape) and most_elements(shape) <= 32:
        return scope.constant(np.arange(least_elements(shape)).reshape(shape)).name
    count = scope.size(1)
    for dim in shape:
        count = scope.node("Mul", count, scope.size(dim))
    return scope.node("Reshape", scope.node("Range", 0, count, 1), scope.sizes(shape), allowzero=1)


def _broadcasts(source, target):
    return len(source) <= len(target) and all(a in (1, b) for a, b in zip(source[::-1], target[::-1], strict=False))


def _refilled(scope, shape):
    """The elements of some value, repeated until they fill `shape`."""
    x = pick(scope, lambda x: not x.error and least_elements(x.shape) > 0)
    counting = _counting(scope, shape)
    positions = scope.node("Mod", counting, scope.node("Size", x))
    if least_elements(x.shape) >= 8 and x.dtype != BOOL:
        return scope.named(scope.node("Gather", flat(scope, x), positions), x, shape=shape)
    # A tensor of equal elements would hide a wrong index.
    mixed = scope.node("Add", scope.node("Gather", flat(scope, cast(scope, x, INT64)), positions), counting)
    return Value(scope.node("Sub", scope.node("Mod", mixed, 11), 4), INT64, shape)


def tensor(scope, dtype, shape, bound=SMALL, may_broadcast=False):
    """An exact value of `shape`, or of one that broadcasts to it if that is allowed."""
    x = pick(scope, lambda x: not x.error and x.shape == shape) if scope.unless(0.3) else None
    if x is None and scope.chance(0.6 if may_broadcast or not shape else 0.3):
        least = min(most_elements(shape), scope.one_of(1, 2, 2, 2))
        x = pick(scope, lambda x: not x.error and _broadcasts(x.shape, shape) and most_elements(x.shape) >= least)
        if x is not None and not may_broadcast:
            x = scope.apply("Expand", x, scope.sizes(shape), shape=shape)
    if x is None and is_static(shape) and most_elements(shape) <= 5000 and scope.unless(0.5):
        x = scope.constant(random_array(scope, dtype, shape), dtype)
    return within(scope, cast(scope, x or _refilled(scope, shape), dtype), bound)


def partner(scope, x, dtype=None):
    """A small value that broadcasts against `x`."""
    shape = tuple(1 if scope.chance(0.25) else dim for dim in x.shape)[scope.one_of(0, 0, 0, 1, 2) :]
    return tensor(scope, dtype or x.dtype, shape, may_broadcast=True)


def indices(scope, shape, dim, distinct=False):
    """Positions along `dim`, some counted from its end. Distinct ones need `shape` to have at most `low(dim)`."""
    if is_static(shape) and scope.unless(0.65):
        count, reach = least_elements(shape), low(dim)
        # Evenly spaced constants become strided accesses.
        step = scope.one_of(1, 2) if 2 * count <= reach else 1
        chosen = scope.one_of(
            [k * step % reach for k in range(count)],
            [-1 - k * step % reach for k in range(count)],
            scope.numbers().permutation(reach)[:count] if distinct else scope.numbers().integers(-reach, reach, count),
        )
        return scope.constant(np.reshape(chosen, shape))
    if distinct:
        spread = scope.node("Add", _counting(scope, shape), tensor(scope, INT64, ()))
    else:
        spread = scope.node("Mul", tensor(scope, INT64, shape, bound=2**22), scope.one_of(1, 1, 37))
    positions = scope.node("Mod", spread, scope.size(dim))
    if scope.chance(0.3):
        positions = scope.node("Sub", positions, scope.size(dim))
    return Value(positions, INT64, shape, high(dim))


def checksum(scope, x):
    """A scalar that depends on every element of `x`, and on its position where `x` is exact."""
    if x.error:
        count = most_elements(x.shape)
        total = scope.node("ReduceSum", scope.node("Cast", x, to=code(FLOAT64)), keepdims=0)
        return Value(total, FLOAT64, (), x.bound * count, (x.error + x.bound * count * 2**-52) * count)
    weights = scope.node("Add", scope.node("Mod", scope.node("Range", 0, scope.node("Size", x), 1), 13), 1)
    weighted = scope.node("Mul", flat(scope, cast(scope, x, INT64)), weights)
    return Value(scope.node("Mod", scope.node("ReduceSum", weighted, keepdims=0), 1009), INT64, (), 1009)


def condition(scope, odds=2):
    """A scalar that is false about once in `odds` times."""
    if scope.unless(0.9):
        return scope.constant(scope.unless(1 / odds), BOOL)
    x = pick(scope)
    number = scope.size(scope.one_of(*x.shape)) if not is_static(x.shape) and scope.chance(0.4) else None
    number = scope.node("Add", number or (checksum(scope, x) if x.rank else cast(scope, x, INT64)), scope.one_of(1, 2))
    return Value(scope.node("Greater", scope.node("Mod", number, odds), 0), BOOL, (), 1)


def some_axis(scope, x, least=0):
    """An axis that is at least `least` long, or None."""
    axes = [axis for axis, dim in enumerate(x.shape) if low(dim) >= least]
    return scope.one_of(*axes) if axes else None


def spelled(scope, axis, rank):
    return axis - rank * scope.chance(0.3)
