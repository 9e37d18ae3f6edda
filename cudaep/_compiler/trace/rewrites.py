"""Primitives that are recorded as something else, or not at all.

An identity is dropped, and arithmetic on integer scalars becomes a dimension. Searching and sorting are written in
other primitives, which vectorise on a CPU and run in parallel on a GPU.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from cudaep import _primitives as p
from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.folding import compact
from cudaep._compiler.trace.ir import Op, traced
from cudaep._compiler.trace.ranges import Ranges
from cudaep._dtypes import BOOL, FLOATS, INT32, INT64, INTEGERS, DType, extremes
from cudaep._primitives import Dim, Sym, Tensor, dims
from cudaep._primitives.guards import assume

_HEAVIEST = 12
"""A dimension's formula is repeated wherever it is used, so a longer one gets a variable instead."""

_MOST_ROUNDS = 8
"""Up to this many of the largest are found one by one, by reductions. More are sorted."""

_POSITIONS = 2**31 - 1

_SHAPE_TYPES = (INT64, INT32, BOOL)

_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "less": dims.less,
    "less_equal": lambda a, b: dims.negate(dims.less(b, a)),
    "equal": dims.equal,
    "where": dims.select,
}
_ON_CONDITIONS: dict[str, Callable[..., Dim]] = {
    "invert": dims.negate,
    "bitwise_and": dims.minimum,
    "bitwise_or": dims.maximum,
    "bitwise_xor": lambda a, b: dims.negate(dims.equal(a, b)),
}
_ON_NATURALS: dict[str, Callable[..., Dim]] = {
    "divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": operator.mod,
}


def as_dimension(op: str, args: Sequence[Op], dtype: DType) -> Dim | None:
    """The result of a primitive on scalars as a dimension, where that is exact."""
    if dtype not in _SHAPE_TYPES or any(arg.dtype not in _SHAPE_TYPES for arg in args):
        return None
    given = [arg.as_dim() for arg in args]
    if op == "cast":
        result = dims.negate(dims.equal(given[0], 0)) if dtype == BOOL and not _fits(given[0], BOOL) else given[0]
    elif op == "subtract" and (quotient := _floored(args[0], given[1])) is not None:
        result = quotient
    elif op in _ON_DIMS:
        result = _ON_DIMS[op](*given)
    elif op in _ON_CONDITIONS and dtype == BOOL:
        result = _ON_CONDITIONS[op](*given)
    elif op in _ON_NATURALS and dims.bounds(given[0])[0] >= 0 and dims.bounds(given[1])[0] > 0:
        result = _ON_NATURALS[op](*given)
    else:
        return None
    heavy = isinstance(result, Sym) and result.weight > _HEAVIEST
    return None if heavy or not _fits(result, dtype) else result


def _floored(quotient: Op, correction: Dim) -> Dim | None:
    """The quotient rounded down, if `correction` is what takes a truncated one there. ONNX has no floor division."""
    if not views.is_map(quotient, "divide") or quotient.dtype != INT64 or quotient.args[1].value is None:
        return None
    a, b = (arg.as_dim() for arg in quotient.args)
    return a // b if isinstance(b, int) and b > 0 and correction == dims.less(a, quotient.as_dim() * b) else None


def _fits(dim: Dim, dtype: DType) -> bool:
    (low, high), (least, most) = dims.bounds(dim), extremes(dtype)
    return bool(least <= low and high <= most)


def is_all(x: Op, value: int) -> bool:
    """Whether `x` is a constant that repeats one value."""
    return x.value is not None and compact(x.value).size == 1 and bool(compact(x.value) == value)


def unchanged_operand(op: str, args: Sequence[Op]) -> Op | None:
    """The operand that is the result, bit for bit. Adding 0 to a float is no such case, because of -0."""
    if op == "where":
        return args[1] if is_all(args[0], 1) or args[1] is args[2] else args[2] if is_all(args[0], 0) else None
    if op == "invert" and args[0].kind == "map" and args[0].detail == "invert":
        return args[0].args[0]
    dtype = args[0].dtype
    neutral = {"multiply": 1, "divide": 1, "bitwise_or": 0}
    neutral |= {"add": 0, "subtract": 0} if dtype in INTEGERS else {"bitwise_and": 1} if dtype == BOOL else {}
    if op not in neutral:
        return None
    if is_all(args[1], neutral[op]):
        return args[0]
    return args[1] if op not in ("divide", "subtract") and is_all(args[0], neutral[op]) else None


def _first_position(matches: Tensor, axis: int) -> Tensor:
    """The position of the first match along `axis`, which is kept. There must be a match."""
    length = matches.shape[axis]
    # Positions as narrow as floats fill a vector as well.
    narrow = INT32 if dims.bounds(length)[1] < 2**31 or p.assume(length < 2**31) else INT64
    candidates = p.where(matches, p.cast(p.positions(matches.shape, axis), narrow), length - 1)
    return p.cast(p.reduce("minimum", candidates, [axis], keepdims=True), INT64)


def argreduce(op: str, x: Op, axis: int) -> Tensor:
    """The position of an extreme, as two reductions: one for its value, and one for its first occurrence."""
    best = p.unsqueeze(p.reduce(op, x, [axis]), [axis])
    matches = p.equal(x, best) | p.is_nan(x) if x.dtype in FLOATS else p.equal(x, best)
    return p.squeeze(_first_position(matches, axis), [axis])


def argsort(builder: Builder, x: Op, count: Dim, descending: bool) -> Tensor:
    """The positions of the first `count` in order: by reductions if they are few, else by a sort of integer keys."""
    keys: Tensor = x
    if x.dtype in FLOATS:
        keys = builder.add("map", [x], "order_key", np.dtype(f"i{x.dtype.itemsize}"), x.shape)
    elif x.dtype not in (INT32, INT64):
        signed = INT64 if x.dtype.itemsize == 8 else INT32
        keys = p.cast(x, signed) ^ extremes(signed)[0] if x.dtype.itemsize >= 4 else p.cast(x, signed)
    keys = keys if descending else ~keys
    fits = keys.dtype.itemsize <= 4 and dims.bounds(x.shape[-1])[1] <= _POSITIONS
    if not (fits and isinstance(count, int) and count <= _MOST_ROUNDS):
        return builder.add("argsort", [traced(keys)], None, INT64, (*x.shape[:-1], count))
    # With its position in the low bits each key is unique, and a maximum finds both at once.
    unique = p.apply("left_shift", p.cast(keys, INT64), 31) | (_POSITIONS - p.positions(x.shape, -1))
    best = [p.reduce("maximum", unique, [-1], keepdims=True)]
    for _ in range(count - 1):
        best.append(p.reduce("maximum", p.where(unique < best[-1], unique, dims.INT64_MIN), [-1], keepdims=True))
    return _POSITIONS - (p.concat(best, -1) & _POSITIONS)


def least_and_most(x: Op) -> tuple[Dim, Dim]:
    """The extremes of some integers. Those of their reshapes are the same reductions."""
    (least,), (most,) = p.read_dims(*(p.reduce(how, views.unshaped(x)) for how in ("minimum", "maximum")))
    return least, most


def assume_in_bounds(ranges: Ranges, mask: Op) -> bool:
    """Whether a mask only tests that indices are in bounds, and they are assumed to be.

    JAX's scatters drop the updates that are not, and nearly always there are none.
    """
    tested: set[Op] = set()
    limits: list[tuple[Op, Dim]] = []
    pending, seen = [mask], set[Op]()
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        if op.kind in ("view", "reshape") or views.is_map(op, "bitwise_and"):
            pending += op.args
        elif not views.is_map(op, "less_equal") or op.args[0].dtype != INT64:
            return False
        elif views.uniform(op.args[0]) == 0:
            tested.add(op.args[1])
        elif (limit := views.uniform(op.args[1])) is not None:
            limits.append((op.args[0], limit))
        else:
            return False
    if tested - {x for x, _ in limits} or any(x not in tested and ranges.of(x).low < 0 for x, _ in limits):
        return False
    conditions: list[Dim] = []
    for x, limit in limits:
        least, most = least_and_most(x)
        conditions += [least >= 0, most <= limit]
    return assume(dims.all_of(*conditions))


def nonzero(builder: Builder, ranges: Ranges, mask: Op) -> Tensor:
    """The positions that are set in a mask, by a running sum and a scatter.

    Each position is stored at its rank among the set ones. The others all go to one spare place at the end.
    """
    (length,) = mask.shape
    ones = p.cast(mask, INT32 if dims.bounds(length)[1] < 2**31 else INT64)
    # The maximum changes nothing but shows that no place is negative.
    places = p.where(mask, p.maximum(p.cumulative("add", ones, 0) - 1, 0), length)
    packed = p.scatter(views.empty(builder, INT64, (length + 1,)), [p.cast(places, INT64)], p.iota(length))
    ranges.declare_positions(traced(packed), length)
    count = traced(p.reduce("add", p.cast(mask, INT64)))
    return p.narrow(packed, 0, 0, count.as_dim((0, dims.bounds(length)[1])))
