"""NumPy's functions of sampled curves: differences, integrals, convolutions, interpolation and polynomials."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, FLOAT32, FLOAT64
from cudaep._jit.control.flow import branch
from cudaep._jit.library.arrays.joining import padded
from cudaep._jit.library.arrays.reductions import cumsum, stepped, sum_
from cudaep._jit.library.arrays.sorting import searchsorted
from cudaep._jit.library.operands import as_axes, as_axis, as_real, as_vector, one_of, sliced
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.arrays import Buffer
from cudaep._jit.objects.conversion import as_constant, as_index, as_operand, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import any_of
from cudaep._jit.tensors.indexing import ALL, at, take
from cudaep._jit.tensors.shapes import known
from cudaep._jit.tensors.tensor import (
    Operand,
    Tensor,
    apply,
    by_parts,
    cast,
    clamp,
    equal,
    is_nan,
    maximum,
    minimum,
    op,
    require,
    result_type,
    tensor,
    where,
    zeros_like,
)
from cudaep._jit.trace import Raised, Refusal

_MOST_TAPS = 16
"""A convolution with a known number of up to so many terms is written out."""


def _steps(x: Tensor, axis: int) -> Tensor:
    later, earlier = sliced(x, axis, 1, None), sliced(x, axis, -1)
    return later ^ earlier if x.dtype == BOOL else later - earlier


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, order = as_tensor(a), as_constant(as_index(n), "the order")
    require(order >= 0, "ValueError: the order must not be negative")
    if not order:
        return a
    k = as_axis(axis, x.ndim)
    edge = [1 if other == k else size for other, size in enumerate(shapes.lengths(x))]
    parts = [as_tensor(each) for each in (prepend, x, append) if each is not None]
    x = shapes.concatenate([part if part.ndim else shapes.broadcast_to(part, edge) for part in parts], k)
    for _ in range(order):
        x = _steps(x, k)
    return x


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Tensor:
    x, turn = as_real(p), tensor(as_operand(period))
    if (dtype := result_type(x, turn)).kind != "f":
        raise Refusal("jit unwraps floats; write the period as a float")
    k, half = as_axis(axis, x.ndim), cast(turn, dtype) / 2
    steps = _steps(x, k)
    wrapped = (steps + half) % turn - half
    wrapped = where(equal(wrapped, -half) & (steps > 0), half, wrapped)
    jumps = where(abs(steps) < (half if discont is None else as_operand(discont)), 0, wrapped - steps)
    return shapes.concatenate([cast(sliced(x, k, 1), dtype), sliced(x, k, 1, None) + cumsum(jumps, k)], k)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x, order = as_tensor(f), one_of(edge_order, "edge_order", 1, 2)
    axes, spacings = as_axes(axis, x.ndim), [as_operand(each) for each in varargs or [1.0]]
    spacings *= len(axes) if len(spacings) == 1 and not tensor(spacings[0]).ndim else 1
    if len(spacings) != len(axes) or x.dtype == BOOL:
        raise Raised("TypeError: gradient takes numbers, and one spacing or one for each axis")
    x = cast(x, result_type(x, 1.0))
    slopes = tuple(cast(_slope(x, k, tensor(h), order), x.dtype) for k, h in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(x: Tensor, axis: int, spacing: Tensor, order: int) -> Tensor:
    """The slope at each point of the parabola through it and its neighbours, and at the ends by their `order`."""
    require(tensor(shapes.length(x, axis)) > order, "ValueError: a gradient needs edge_order + 1 elements at least")
    if spacing.ndim:
        problem = "ValueError: the coordinates must match the length of their axis"
        shapes.require_equal(shapes.length(as_vector(spacing), 0), shapes.length(x, axis), problem)
        spacing = shapes.on_axis(_steps(cast(spacing, result_type(spacing, 1.0)), 0), axis, x.ndim)

    def part(y: Tensor, *bounds: int | None) -> Tensor:
        return sliced(y, axis, *bounds) if y.ndim else y

    # As in NumPy each element has a weight, since differences of an infinite one would cancel to NaN.
    first, last = part(_steps(x, axis) / spacing, 1), part(_steps(x, axis) / spacing, -1, None)
    left, right = part(spacing, -1), part(spacing, 1, None)
    inner = (part(x, 2, None) - part(x, -2)) / cast(left + right, result_type(x, spacing))
    if spacing.ndim:
        both = left + right
        weights = -right / (left * both), (right - left) / (left * right), left / (right * both)
        uneven = weights[0] * part(x, -2) + weights[1] * part(x, 1, -1) + weights[2] * part(x, 2, None)
        inner = where(any_of(~equal(left, right)), uneven, inner)
    if order == 2:
        first = _end_slope(part(x, 1), part(x, 1, 2), part(x, 2, 3), part(spacing, 1), part(spacing, 1, 2))
        last = -_end_slope(
            part(x, -1, None), part(x, -2, -1), part(x, -3, -2), part(spacing, -1, None), part(spacing, -2, -1)
        )
    return shapes.concatenate([first, inner, last], axis)


def _end_slope(end: Tensor, second: Tensor, third: Tensor, near: Tensor, far: Tensor) -> Tensor:
    """The slope of a parabola at the first of three points, which are `near` and then `far` apart."""
    near, far = (cast(x, result_type(x, end)) for x in (near, far))
    both = near + far
    return -(1 / near + 1 / both) * end + (both / near / far) * second - (near / far / both) * third


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Tensor:
    k, widths = as_axis(axis, (heights := as_tensor(y)).ndim), as_operand(dx)
    if x is not None:
        points = as_tensor(x)
        points = shapes.on_axis(points, k, heights.ndim) if points.ndim == 1 else points
        widths = _steps(points, as_axis(axis, points.ndim))
    return sum_(widths * (sliced(heights, k, 1, None) + sliced(heights, k, -1)) / 2.0, axis)


def _convolution(is_correlation: bool, a: Any, v: Any, mode: Any) -> Tensor:
    x, taps = (as_vector(each if as_tensor(each).ndim or is_correlation else (each,)) for each in (a, v))
    if is_correlation:
        taps = sliced(apply(np.conjugate, taps) if taps.dtype.kind == "c" else taps, 0, None, None, -1)
    n, m, dtype = shapes.length(x, 0), shapes.length(taps, 0), result_type(x, taps)
    require((tensor(n) > 0) & (m > 0), "ValueError: an array to convolve or correlate is empty")
    short, long = minimum(n, m), maximum(n, m)
    # For a longer second array NumPy correlates the other way round, so it rounds the middle the other way.
    middle = (short - 1 + (tensor(n) < m if is_correlation else 0)) // 2
    extents: dict[str, tuple[Operand, Operand]] = {
        "full": (0, long + short - 1),
        "same": (middle, long),
        "valid": (short - 1, long - short + 1),
    }
    start, count = map(shapes.as_length, extents[one_of(mode, "the mode", *extents)])
    if isinstance(n, int) and (not isinstance(m, int) or n < m):
        x, taps, n, m = taps, x, m, n
    x, taps = (cast(each, FLOAT32 if dtype == np.float16 else dtype) for each in (x, taps))
    if isinstance(m, int) and m <= _MOST_TAPS:
        # The products are padded, since 0 times an infinite tap would be NaN.
        terms = (padded(x * take(taps, k, 0), 0, k, m - 1 - k) for k in range(m))
        return cast(sliced(functools.reduce(operator.add, terms), 0, start, shapes.as_length(start + count)), dtype)

    def by_conv() -> Buffer:
        wide = sliced(padded(x, 0, m - 1, m - 1), 0, start, shapes.as_length(start + count + m - 1))
        result = op(
            "Conv", at(wide, None, None), at(taps, None, None, slice(None, None, -1)), shape=(1, 1, known(count))
        )
        return Buffer(shapes.squeeze(result, [0, 1]))

    def by_sums() -> Buffer:
        index = at(shapes.arange(0, count) + start, ALL, None) - shapes.arange(0, m)
        inside = clamp(index, 0, n - 1)
        return Buffer(sum_(take(x, inside, 0) * taps, 1, x.dtype, where=equal(index, inside)))

    # Conv is ten times as fast, but it multiplies the padding too.
    return as_tensor(branch(dtype.kind == "f" and ~any_of(~apply(np.isfinite, taps)), by_conv, by_sums), dtype)


implements(np.convolve)(lambda a, v, mode="full": _convolution(False, a, v, mode))
implements(np.correlate)(lambda a, v, mode="valid": _convolution(True, a, v, mode))


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    wanted, points, values = as_real(x, FLOAT64), as_vector(as_real(xp, FLOAT64)), as_vector(fp)
    values, count = cast(values, np.result_type(values.dtype, FLOAT64)), shapes.length(points, 0)
    require(equal(count, shapes.length(values, 0)) & (count > 0), "ValueError: xp and fp are empty or differ in length")
    passed = searchsorted(points, wanted, "right")
    low, high = maximum(passed - 1, 0), minimum(passed, count - 1)
    start, end = take(points, low, 0), take(points, high, 0)
    is_between = (low < high) & (wanted > start)
    width, offset = where(is_between, end - start, 1), where(is_between, wanted - start, 0)

    def line(part: Tensor) -> Tensor:
        first, second = take(part, low, 0), take(part, high, 0)
        is_sloped = is_between & ~equal(first, second)
        slope = (where(is_sloped, second, 0) - where(is_sloped, first, 0)) / width
        # From an infinite value, only the other end gives the line.
        return where(
            apply(np.isinf, first) & apply(np.isfinite, second), first, where(is_sloped, slope * offset + first, first)
        )

    result = by_parts(line, values)
    for given, is_outside in ((left, equal(passed, 0)), (right, wanted > take(points, -1, 0))):
        result = result if given is None else where(is_outside, as_tensor(given, result.dtype), result)
    return where(is_nan(wanted) & (count > 1), cast(wanted, result.dtype), result)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    coefficients, points = as_tensor(p), as_tensor(x)
    if coefficients.ndim != 1:
        raise Refusal("jit takes the coefficients of one polynomial; write Horner's loop for several")
    zeros = zeros_like(cast(points, result_type(coefficients, points)))
    return stepped(shapes.length(coefficients, 0), lambda k, y: y * points + take(coefficients, k, 0), zeros)
