"""The eager rules: each primitive in an array library's calls, and all that the eager tier asks of CuPy or NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cudaep._devices import Array
from cudaep._dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    DType,
    extremes,
)

_REDUCTIONS = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}
_SHORTEST_RUN = 256

_LONGEST_EXACT_SUM = 512
"""So many products of an int8 and a uint8 add up in float32 without rounding."""

GATHERED_AT_ONCE = 1 << 22
"""The elements of a convolution's windows that are copied into a matrix at a time."""

_WIDENED_AT_ONCE = 1 << 19
"""The elements of a quantised weight that are floats at a time."""


def apply(xp: Any, op: str, operands: Sequence[Array], dtype: DType) -> Array:
    """An elementwise primitive. Some operands may be NumPy scalars, but not all, and not the condition of `where`."""
    kind = operands[-1].dtype
    if kind == BFLOAT16 or (kind in HALVES and op in ("erf", "remainder")):
        wide = [x if x.dtype == BOOL else _widen(xp, x) for x in operands]
        return cast(xp, apply(xp, op, wide, dtype if dtype == BOOL else FLOAT32), dtype)
    if op == "fma":  # float64 holds the product of two float32 exactly.
        a, b, c = (xp.astype(x, FLOAT64) for x in operands)
        return xp.astype(xp.add(xp.multiply(a, b), c), dtype)
    if kind in INTEGERS and op == "divide":
        a, b = operands
        return xp.floor_divide(xp.subtract(a, _integer_fmod(xp, a, b)), b)
    if kind in INTEGERS and op == "fmod":
        return _integer_fmod(xp, *operands)
    if kind in INTEGERS and op == "power":
        return _integer_power(xp, *operands)
    if kind in FLOATS and op == "remainder":
        return _float_remainder(xp, *operands)
    return getattr(xp, op)(*operands)


def _widen(xp: Any, x: Array) -> Array:
    return FLOAT32.type(x) if isinstance(x, x.dtype.type) else xp.astype(x, FLOAT32)


def _integer_fmod(xp: Any, a: Array, b: Array) -> Array:
    """The remainder with the dividend's sign.

    CuPy's own `fmod` takes integers through double, which rounds 64-bit ones.
    """
    if a.dtype.itemsize < 8:
        return xp.fmod(a, b)
    zero, rest = a.dtype.type(0), xp.remainder(a, b)
    if a.dtype.kind == "u":
        return rest
    overshot = xp.bitwise_and(xp.less(xp.bitwise_xor(a, b), zero), xp.invert(xp.equal(rest, zero)))
    return xp.where(overshot, xp.subtract(rest, b), rest)


def _integer_power(xp: Any, base: Array, exponent: Array) -> Array:
    """An integer power. NumPy refuses a negative exponent, whose truncated result is 0 unless the base is 1 or -1."""
    if base.dtype.kind == "u":
        return xp.power(base, exponent)
    zero, one = base.dtype.type(0), base.dtype.type(1)
    negative = xp.less(exponent, zero)
    result = xp.power(base, xp.where(negative, xp.bitwise_and(exponent, one), exponent))
    return xp.where(xp.bitwise_and(negative, xp.invert(xp.equal(xp.absolute(base), one))), zero, result)


def _float_remainder(xp: Any, a: Array, b: Array) -> Array:
    """The remainder with the divisor's sign. CuPy's own `remainder` loses accuracy at large ratios."""
    zero, rest = a.dtype.type(0), xp.fmod(a, b)
    opposed = xp.bitwise_and(xp.bitwise_xor(xp.less(rest, zero), xp.less(b, zero)), xp.invert(xp.equal(rest, zero)))
    return xp.where(opposed, xp.add(rest, b), rest)


NEEDS_ARRAYS = frozenset({"fma", "power", "remainder"})
"""These rules compute on one operand alone, so none may be a NumPy scalar."""


def cast(xp: Any, x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x
    if BFLOAT16 in (x.dtype, dtype) and FLOAT32 not in (x.dtype, dtype):
        x = xp.astype(x, FLOAT32)
    return xp.astype(x, dtype)


def contiguous(xp: Any, x: Array) -> Array:
    return x if x.flags.c_contiguous else xp.copy(x, order="C")


def full(xp: Any, shape: Sequence[int], value: Any, dtype: DType) -> Array:
    if dtype == BFLOAT16:
        return cast(xp, xp.full(shape, float(value), dtype=FLOAT32), dtype)
    return xp.full(shape, value, dtype=dtype)


def iota(xp: Any, count: int) -> Array:
    return xp.arange(count, dtype=INT64)


def narrow(x: Array, axis: int, start: int, count: int, step: int) -> Array:
    end = start + count * step
    span = slice(start, end if end >= 0 else None, step) if count else slice(0, 0)
    return x[(slice(None),) * axis + (span,)]


def windows(xp: Any, x: Array, shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Array:
    x = contiguous(xp, x)
    leading, sliding = x.strides[: x.ndim - len(strides)], x.strides[x.ndim - len(strides) :]
    steps = [step * by for factors in (strides, dilations) for step, by in zip(sliding, factors, strict=True)]
    return xp.as_strided(x, shape=tuple(shape), strides=(*leading, *steps))


def _flat_index(xp: Any, lengths: Sequence[int], indices: Sequence[Array]) -> Array:
    """Indices into several axes as one.

    Wrapping here keeps a bad index, whose check is still on its way to the host, inside the array.
    """
    flat = None
    for length, index in zip(lengths, indices, strict=True):
        wrapped = xp.remainder(index, INT64.type(length))
        flat = wrapped if flat is None else xp.add(xp.multiply(flat, INT64.type(length)), wrapped)
    return flat


def _merge_axes(xp: Any, x: Array, axis: int, count: int) -> Array:
    return xp.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + count]), *x.shape[axis + count :]))


def gather(xp: Any, x: Array, indices: Sequence[Array], axis: int) -> Array:
    if len(indices) == 1:
        return xp.take(x, indices[0], axis=axis)
    flat = _flat_index(xp, x.shape[axis : axis + len(indices)], indices)
    return xp.take(_merge_axes(xp, x, axis, len(indices)), flat, axis=axis)


def scatter(xp: Any, x: Array, indices: Sequence[Array], updates: Array, reduction: str | None) -> Array:
    # CuPy's atomics exist for 32 and 64 bits only.
    narrow_type = reduction not in (None, "last") and x.dtype.itemsize < 4
    working = (FLOAT32 if x.dtype in HALVES else INT32) if narrow_type else x.dtype
    result = _merge_axes(xp, xp.copy(cast(xp, x, working), order="C"), 0, len(indices))
    flat, updates = _flat_index(xp, x.shape[: len(indices)], indices), cast(xp, updates, working)
    if reduction is None:
        xp.assign(result, flat, updates)
    elif reduction == "last":
        xp.assign_in_order(result, flat, updates)
    elif reduction == "multiply":
        _scatter_product(xp, result, flat, updates)
    elif reduction != "add" and working in FLOATS:
        result = _scatter_extreme(xp, result, flat, updates, reduction)
    else:
        getattr(xp, f"{reduction}_at")(result, flat, updates)
    return cast(xp, xp.reshape(result, x.shape), x.dtype)


def _scatter_extreme(xp: Any, result: Array, flat: Array, updates: Array, reduction: str) -> Array:
    """A scatter that keeps the minimum or the maximum.

    CuPy's `minimum.at` and `maximum.at` drop NaN and round to float32, so they get integers that order alike.
    """
    integer = INT32 if result.dtype == FLOAT32 else INT64
    zero, lowest, highest = map(integer.type, (0, *extremes(integer)))

    def flipped(bits: Array) -> Array:
        return xp.where(xp.less(bits, zero), xp.bitwise_xor(bits, highest), bits)

    nan = highest if reduction == "maximum" else lowest
    keys, new = (xp.where(xp.equal(x, x), flipped(x.view(integer)), nan) for x in (result, updates))
    getattr(xp, f"{reduction}_at")(keys, flat, new)
    return flipped(keys).view(result.dtype)


def _scatter_product(xp: Any, result: Array, flat: Array, updates: Array) -> None:
    """A scatter that multiplies.

    CuPy has no `multiply.at`. Sort by position, multiply equal neighbours by doubling, and keep each run's last.
    """
    count, trailing = flat.size, result.shape[1:]
    flat = xp.reshape(flat, (count,))
    order = xp.argsort(flat, axis=-1, kind="stable")
    flat, factors = xp.take(flat, order, axis=0), xp.take(xp.reshape(updates, (count, *trailing)), order, axis=0)
    column = xp.reshape(flat, (count,) + (1,) * len(trailing))
    for shift in (1 << k for k in range((count - 1).bit_length())):
        joined = xp.multiply(factors[shift:], factors[:-shift])
        tail = xp.where(xp.equal(column[shift:], column[:-shift]), joined, factors[shift:])
        factors = xp.concatenate([factors[:shift], tail], axis=0)
    last = xp.full((result.shape[0],), 0, dtype=INT64)
    xp.maximum_at(last, flat, iota(xp, count))
    products = xp.take(factors, xp.take(last, flat, axis=0), axis=0)
    xp.assign(result, flat, xp.multiply(xp.take(result, flat, axis=0), products))


def nonzero(xp: Any, x: Array) -> Array:
    return xp.nonzero(x)[0]


def reduce(xp: Any, op: str, x: Array, axes: tuple[int, ...]) -> Array:
    return cast(xp, getattr(xp, _REDUCTIONS[op])(x, axis=axes), x.dtype)


def argreduce(xp: Any, op: str, x: Array, axis: int) -> Array:
    return cast(xp, getattr(xp, "arg" + _REDUCTIONS[op])(x, axis=axis), INT64)


def cumulative(xp: Any, op: str, x: Array, axis: int) -> Array:
    return cast(xp, getattr(xp, "cum" + _REDUCTIONS[op])(x, axis=axis), x.dtype)


def argsort(xp: Any, x: Array, count: int, descending: bool) -> Array:
    if not descending:
        return xp.argsort(x, axis=-1, kind="stable")[..., :count]
    # Sorting the mirror image keeps ties in order without negating, which would misplace NaN and the lowest integer.
    mirrored = xp.argsort(x[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    return xp.subtract(INT64.type(x.shape[-1] - 1), mirrored[..., :count])


def dot(xp: Any, a: Array, b: Array, batch: int, contracted: int, shape: Sequence[int], dtype: DType) -> Array:
    """The product of `cudaep._primitives.dot`, summed in `dtype`."""
    leading, depth = a.shape[:batch], math.prod(b.shape[batch : batch + contracted])
    columns = [k for k in range(batch + contracted, b.ndim) if b.shape[k] > 1]
    if contracted > 1 and columns and b.size > GATHERED_AT_ONCE and not b.flags.c_contiguous:
        return _product_in_parts(xp, contiguous(xp, a), b, batch, contracted, shape, dtype, columns[0])
    left, right = (*leading, -1, depth), (*leading, depth, -1)
    if a.dtype != b.dtype:
        return xp.reshape(_byte_product(xp, xp.reshape(a, left), xp.reshape(b, right)), tuple(shape))
    a, b = xp.reshape(cast(xp, a, dtype), left), xp.reshape(cast(xp, b, dtype), right)
    # With runs no shorter than a side of the result, their products take no more memory than the operands.
    run = max(_SHORTEST_RUN, side := min(a.shape[-2], b.shape[-1]))
    # A BLAS's routines for matrices have some blocks of their own, and those for vectors none.
    is_long = a.dtype in FLOATS and depth > run * (2 if side == 1 else 8)
    return xp.reshape(_blocked_product(xp, a, b, run) if is_long else xp.matmul(a, b), tuple(shape))


def _product_in_parts(
    xp: Any, a: Array, b: Array, batch: int, contracted: int, shape: Sequence[int], dtype: DType, axis: int
) -> Array:
    """A product for one part of an `axis` of `b` at a time, since windows are many times the size of their input."""
    length, own, parts = b.shape[axis], len(shape) - b.ndim + axis, []
    for start in range(0, length, step := max(length * GATHERED_AT_ONCE // b.size, 1)):
        part = narrow(b, axis, start, count := min(step, length - start), 1)
        parts.append(dot(xp, a, part, batch, contracted, (*shape[:own], count, *shape[own + 1 :]), dtype))
    return xp.concatenate(parts, axis=own)


def _blocked_product(xp: Any, a: Array, b: Array, run: int) -> Array:
    """A matrix product that is summed in blocks.

    A BLAS may keep one running total for each output, so it is given a batch of short runs along the depth.
    """
    (*leading, rows, depth), columns, batch = a.shape, b.shape[-1], a.ndim - 2
    runs, whole = depth // run, depth - depth % run
    left = xp.reshape(a[..., :whole], (*leading, rows, runs, run))
    left = xp.transpose(left, (*range(batch), batch + 1, batch, batch + 2))
    total = xp.sum(xp.matmul(left, xp.reshape(b[..., :whole, :], (*leading, runs, run, columns))), axis=(batch,))
    return total if whole == depth else xp.add(total, xp.matmul(a[..., whole:], b[..., whole:, :]))


def _byte_product(xp: Any, a: Array, b: Array) -> Array:
    """A matrix product of 8-bit integers. The libraries are quick only on floats, so they get a short run at a time."""
    rows, (depth, columns), total = a.shape[-2], b.shape[-2:], None
    run = min(max(_WIDENED_AT_ONCE // max(rows, columns), min(rows, columns)), _LONGEST_EXACT_SUM)
    for first in range(0, depth, run):
        factors = a[..., first : first + run], b[..., first : first + run, :]
        part = xp.astype(xp.matmul(*(xp.astype(x, FLOAT32) for x in factors)), INT32)
        total = part if total is None else xp.add(total, part)
    return total


def block_dot(xp: Any, a: Array, packed: Array, scales: Array, zeros: Array | None = None, *, bits: int) -> Array:
    """The product of `cudaep._primitives.block_dot`, for a few columns at a time and each place in a byte."""
    each, depth, parts = 8 // bits, math.prod(packed.shape[1:]), []
    factors = [contiguous(xp, a[:, place::each]) for place in range(each)]
    for left in range(0, packed.shape[0], count := max(_WIDENED_AT_ONCE // depth, a.shape[0])):
        some, total = slice(left, left + count), None
        zero = FLOAT32.type(1 << bits - 1) if zeros is None else xp.astype(zeros[some, :, None], FLOAT32)
        for place, factor in enumerate(factors):
            # NumPy's shifts of bytes are not vectorised.
            terms = xp.bitwise_and(
                xp.floor_divide(packed[some], UINT8.type(1 << place * bits)), UINT8.type(2**bits - 1)
            )
            weights = xp.multiply(xp.subtract(xp.astype(terms, FLOAT32), zero), scales[some, :, None])
            product = xp.matmul(factor, xp.transpose(xp.reshape(weights, (-1, depth)), (1, 0)))
            total = product if total is None else xp.add(total, product)
        parts.append(total)
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=1)
