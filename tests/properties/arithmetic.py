"""Operations that compute. Each takes a scope and a value, and returns None if the value does not suit it."""

import numpy as np

from tests.properties import operands as o
from tests.properties.graphs import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    MOST_ELEMENTS,
    SMALL,
    Value,
    between,
    code,
    high,
    is_signed,
    is_static,
    least_elements,
    low,
    most_elements,
    with_dim,
)


def unary(scope, x):
    if x.dtype == BOOL:
        return scope.apply("Not", x)
    op = scope.one_of("Identity", "Abs", "Sign", *(["Neg", "Relu"] if is_signed(x.dtype) else []))
    return scope.apply(op, x)


def binary(scope, x):
    if x.dtype == BOOL:
        return scope.apply(scope.one_of("And", "Or", "Xor"), x, o.partner(scope, x), bound=1)
    op = scope.one_of("Add", "Add", "Mul", "Min", "Max", "Sub" if is_signed(x.dtype) else "Add")
    x = o.with_room(scope, x, SMALL + 1)
    pair = scope.shuffled([x, x if x.bound <= SMALL and scope.unless(0.9) else o.partner(scope, x)])
    bound = x.bound * SMALL if op == "Mul" else max(x.bound, SMALL) if op in ("Min", "Max") else x.bound + SMALL
    return scope.named(scope.node(op, *pair), x, bound=bound)


def outer_sum(scope, x):
    """A sum that broadcasts both operands."""
    axis, size = scope.integer(0, x.rank), o.random_size(scope, 5000 // most_elements(x.shape))
    if x.rank > 3:
        return None
    x = o.within(scope, o.accepted(scope, "Add", x))
    other = o.tensor(scope, x.dtype, (size, *[1] * (x.rank - axis)))
    shape = (*x.shape[:axis], size, *x.shape[axis:])
    return scope.named(scope.node("Add", scope.node("Unsqueeze", x, [axis]), other), x, shape=shape, bound=2 * SMALL)


def divide(scope, x):
    x = o.accepted(scope, "Div", x)
    if x.dtype in FLOATS:
        half = scope.apply("Div", x, scope.constant(scope.one_of(2, -4), x.dtype))
        return scope.apply(scope.one_of("Floor", "Ceil", "Round") if x.dtype != BFLOAT16 else "Floor", half)
    divisor = scope.node("Add", scope.node("Abs", o.partner(scope, x)), scope.constant(1, x.dtype))
    if is_signed(x.dtype) and scope.chance(0.5):
        divisor = scope.node("Neg", divisor)
    op, attributes = scope.one_of(("Div", {}), ("Mod", {"fmod": 0}), ("Mod", {"fmod": 1}))
    return scope.apply(op, x, divisor, attributes=attributes, bound=max(x.bound, SMALL))


def compare(scope, x):
    op = "Equal" if x.dtype == BOOL else scope.one_of("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    return scope.apply(op, x, o.partner(scope, x), dtype=BOOL, bound=1)


def where(scope, x):
    x = o.accepted(scope, "Add", x)
    pair = scope.shuffled([x, o.partner(scope, x)])
    return scope.named(scope.node("Where", o.partner(scope, x, BOOL), *pair), x, bound=max(x.bound, SMALL))


def convert(scope, x):
    return o.cast(scope, x, o.random_dtype(scope))


def overflow(scope, x):
    """A result too large for its narrow type. It must wrap or round, though C would compute in a wider one."""
    x = o.within(scope, o.cast(scope, x, INT64))
    dtype = scope.one_of(FLOAT16, BFLOAT16, *(d for d in INTEGERS if d.itemsize < 4))
    large = scope.node("Mul", x, 1237)
    if dtype in FLOATS:
        large = scope.node("Cast", large, to=code(FLOAT32))
    narrow = scope.node("Cast", large, to=code(dtype), keep_types=True)
    if dtype in INTEGERS:
        narrow = scope.node(scope.one_of("Add", "Mul"), narrow, narrow)
    return scope.named(scope.node("Cast", narrow, to=code(INT64)), x, bound=2**16)


def _reduced(shape, axes, keepdims):
    return tuple(1 if k in axes else dim for k, dim in enumerate(shape) if keepdims or k not in axes)


def reduce(scope, x):
    op = scope.one_of("ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceSumSquare")
    is_extreme = op in ("ReduceMax", "ReduceMin")
    eligible = [k for k, dim in enumerate(x.shape) if low(dim) or not is_extreme]
    if not eligible:
        return None
    axes, keepdims = scope.shuffled(eligible)[: scope.integer(1, len(eligible))], scope.one_of(0, 1)
    x = o.accepted(scope, op, x)
    factor = 1 if is_extreme else most_elements([x.shape[k] for k in axes])
    if op == "ReduceSumSquare":
        x, factor = o.within(scope, x), factor * SMALL
    x = o.with_room(scope, x, factor)
    # onnxruntime ignores a negative axis when the input is empty.
    written = [o.spelled(scope, k, x.rank) for k in axes] if least_elements(x.shape) else axes
    shape = _reduced(x.shape, axes, keepdims)
    return scope.apply(op, x, written, attributes={"keepdims": keepdims}, shape=shape, bound=x.bound * factor)


def arg_extreme(scope, x):
    if (axis := o.some_axis(scope, x, 1)) is None:
        return None
    op, keepdims = scope.one_of("ArgMax", "ArgMin"), scope.one_of(0, 1)
    attributes = {"axis": axis, "keepdims": keepdims, "select_last_index": scope.one_of(0, 1)}
    shape, bound = _reduced(x.shape, [axis], keepdims), high(x.shape[axis])
    return scope.apply(op, o.accepted(scope, op, x), attributes=attributes, dtype=INT64, shape=shape, bound=bound)


def top_k(scope, x):
    # onnxruntime divides by zero on an empty input.
    if not x.rank or not least_elements(x.shape):
        return None
    axis, x = o.some_axis(scope, x), o.accepted(scope, "TopK", x)
    dim = x.shape[axis]
    k = dim if scope.chance(0.15) else o.random_size(scope, low(dim))
    values, positions = scope.emit("TopK", [x, scope.sizes([k])], 2, axis=axis, largest=scope.one_of(0, 1))
    shape = with_dim(x.shape, axis, k)
    scope.offer(Value(positions, INT64, shape, high(dim)))
    return scope.named(values, x, shape=shape)


def cumulative_sum(scope, x):
    if (axis := o.some_axis(scope, x)) is None:
        return None
    count = max(high(x.shape[axis]), 1)
    x = o.with_room(scope, o.accepted(scope, "CumSum", x), count)
    attributes = {"exclusive": scope.one_of(0, 1), "reverse": scope.one_of(0, 1)}
    return scope.apply("CumSum", x, o.spelled(scope, axis, x.rank), attributes=attributes, bound=x.bound * count)


def matmul(scope, x):
    # onnxruntime leaves the result of an empty integer product unwritten.
    if not x.rank or not least_elements(x.shape):
        return None
    inner = x.shape[-1]
    factor = high(inner) * SMALL
    x = o.with_room(scope, o.accepted(scope, "MatMul", x), factor)
    room = min(MOST_ELEMENTS // most_elements(x.shape[:-1]), 1_000_000 // most_elements(x.shape))
    columns = tuple(d for d in o.random_shape(scope, scope.one_of(0, 1, 1, 1), min(room, 300)) if low(d))
    batch = x.shape[:-2] if columns and scope.chance(0.4) else ()
    if most_elements((*batch, inner, *columns)) > MOST_ELEMENTS:
        return None
    if columns and scope.chance(0.3):
        stored = o.tensor(scope, x.dtype, (*batch, *columns, inner))
        other = scope.node("Transpose", stored, perm=[*range(len(batch)), len(batch) + 1, len(batch)])
    else:
        other = o.tensor(scope, x.dtype, (*batch, inner, *columns))
    return scope.apply("MatMul", x, other, shape=(*x.shape[:-1], *columns), bound=x.bound * factor)


def convolve(scope, x):
    if x.rank < 2 or not least_elements(x.shape) or most_elements(x.shape) > 5000:
        return None
    if x.rank == 2 or (x.rank == 3 and scope.chance(0.5)):
        x = scope.apply("Unsqueeze", x, [0], shape=(1, *x.shape))
    batch, channels, *space = x.shape
    if not is_static([channels]):
        return None
    group = scope.one_of(1, 1, channels)
    filters = group * o.random_size(scope, 17 if group == 1 else 2)
    kernel, strides, dilations = ([scope.integer(1, most) for _ in space] for most in (3, 2, 2))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    before = [scope.integer(0, span - 1) for span in spans]
    after = [max(scope.one_of(0, 1), s - low(d) - b) for s, d, b in zip(spans, space, before, strict=True)]
    sizes = [
        between(*((n + b + a - span) // stride + 1 for n in (low(dim), high(dim))))
        for dim, b, a, span, stride in zip(space, before, after, spans, strides, strict=True)
    ]
    factor = (most_elements((channels // group, *kernel)) + 1) * SMALL
    x = o.with_room(scope, o.cast(scope, x, FLOAT16 if x.dtype == FLOAT16 else FLOAT32), factor)
    weights = [o.tensor(scope, x.dtype, (filters, channels // group, *kernel))]
    if scope.chance(0.5):
        weights.append(o.tensor(scope, x.dtype, (filters,)))
    attributes = {"group": group, "strides": strides, "dilations": dilations, "pads": before + after}
    shape = (batch, filters, *sizes)
    return scope.apply("Conv", x, *weights, attributes=attributes, shape=shape, bound=x.bound * factor)


def _epsilon(x):
    return float(np.finfo(x.dtype).eps)


def _real(scope, x):
    if x.error:
        return x
    return o.within(scope, o.cast(scope, x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32))


def squash(scope, x):
    """A function with no slope above 1, which amplifies no error."""
    x = _real(scope, x)
    op = scope.one_of("Tanh", "Sigmoid", "Sin", "Cos")
    return scope.apply(op, x, bound=1, error=x.error + 8 * _epsilon(x))


def softmax(scope, x):
    if not x.rank or not least_elements(x.shape):
        return None
    x, axis = _real(scope, x), o.some_axis(scope, x)
    error = 2 * x.error + (8 + 2 * x.bound + high(x.shape[axis]) / 2) * _epsilon(x)
    return scope.apply("Softmax", x, attributes={"axis": o.spelled(scope, axis, x.rank)}, bound=1, error=error)


def blend(scope, x):
    x = _real(scope, x)
    other = o.pick(scope, lambda y: (y.dtype, y.shape) == (x.dtype, x.shape) and y.bound <= SMALL) or x
    scaled = scope.node("Mul", x, scope.constant(0.3, x.dtype))
    bound = 0.3 * x.bound + other.bound
    error = 0.3 * x.error + other.error + 2 * bound * _epsilon(x)
    return scope.named(scope.node(scope.one_of("Add", "Sub", "Max"), scaled, other), x, bound=bound, error=error)


ACCEPT_ERRORS = {squash, softmax, blend}
"""The operations whose operand need not be exact."""
