"""Draws from the distributions that are formulas of uniform numbers."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from cudaep._jit.library.arrays.transcendental import exp, log, log1p, sqrt
from cudaep._jit.library.random.streams import Generator, RandomState, Stream, draws
from cudaep._jit.library.registry import into
from cudaep._jit.objects.arrays import Buffer
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_lengths, as_operand, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, apply, cast, equal, one_for_zero, op, python_number, tensor, where
from cudaep._jit.trace import Raised

Sizes = Sequence[Length]
Sampler = Callable[..., Tensor]


def as_parameter(value: Any) -> Tensor:
    if (x := as_tensor(value)).dtype.kind == "c":
        raise Raised("TypeError: a distribution's parameters cannot be complex")
    return cast(x, FLOAT64)


def sizes_for(size: Any, *parameters: Tensor) -> Sizes:
    """The shape of a draw: its `size`, to which the parameters must broadcast, or else theirs."""
    if size is None:
        return shapes.lengths(shapes.broadcast(*parameters)[0]) if parameters else ()
    sizes = shapes.checked(as_lengths(size))
    for x in parameters:
        if x.ndim:
            shapes.broadcast_to(x, sizes)
    return sizes


def as_drawn(x: Tensor, size: Any) -> Any:
    """A draw as NumPy gives it: an array, or without a `size` perhaps one of Python's numbers."""
    return Buffer(x) if x.ndim or size is not None else python_number(x)


def distribution(name: str) -> Callable[[Sampler], Sampler]:
    """Register a function of a stream, a shape and float64 parameters as the method of those parameters and `size`."""

    def register(sampler: Sampler) -> Sampler:
        first, _, *own = inspect.signature(sampler).parameters.values()
        signature = inspect.Signature([first, *own, first.replace(name="size", default=None)])

        def draw(*arguments: Any, **keywords: Any) -> Any:
            (bound := signature.bind(*arguments, **keywords)).apply_defaults()
            stream, *given, size = bound.args
            parameters = list(map(as_parameter, given))
            return as_drawn(sampler(stream, sizes_for(size, *parameters), *parameters), size)

        draw.__signature__ = signature  # type: ignore[attr-defined]
        draws(name)(draw)
        return sampler

    return register


def not_negative(x: Tensor, name: str) -> Tensor:
    require_all(~(x < 0), f"ValueError: {name} < 0")
    return x


def positive(x: Tensor, name: str) -> Tensor:
    require_all(~(x <= 0), f"ValueError: {name} <= 0")
    return x


def standard_draw(sampler: Sampler, size: Any, dtype: Any, out: Any, *parameters: Tensor) -> Any:
    """The draw of a method that takes `dtype` and `out`. The sampler takes a shape and the type."""
    if (dtype := as_dtype(float if dtype is None else dtype)) not in (FLOAT32, FLOAT64):
        raise Raised(f"TypeError: expected the dtype float32 or float64, found {dtype}")
    if out is None:
        return as_drawn(sampler(sizes_for(size, *parameters), dtype), size)
    if (old := as_tensor(out)).dtype != dtype:
        raise Raised(f"TypeError: expected `out` as {dtype}, found {old}")
    if size is not None:
        shapes.require_shape(old, as_lengths(size), "ValueError: size must match out.shape")
    return into(out, sampler(sizes_for(shapes.lengths(old), *parameters), dtype))


def normals(stream: Stream, sizes: Sizes, dtype: DType = FLOAT64) -> Tensor:
    """Standard normal numbers, by Box and Muller's transform."""
    radius = sqrt(-2 * log(cast(stream.inner_uniform(sizes), dtype)))
    angle = (cast(cast(stream.words(sizes), INT32), dtype) + 0.5) * (math.pi / 2**32)
    # Within a quarter turn of 0, the sine's series is right to 1e-13 and takes half the time of Sin.
    square, series = angle * angle, cast(0, dtype)
    for k in reversed(range(9 if dtype == FLOAT64 else 6)):
        series = series + (-1) ** k / math.factorial(2 * k + 1)
        series *= square if k else angle
    return radius * series


def exponentials(stream: Stream, sizes: Sizes, dtype: DType = FLOAT64) -> Tensor:
    return cast(-log(stream.inner_uniform(sizes)), dtype)


@draws("random", "random_sample", "ranf", "sample")
def random(stream: Stream, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return standard_draw(stream.uniform, size, dtype, out)


@draws("standard_normal")
def standard_normal(stream: Stream, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return standard_draw(functools.partial(normals, stream), size, dtype, out)


@draws("standard_exponential")
def standard_exponential(
    stream: Stream, size: Any = None, dtype: Any = None, method: Any = "zig", out: Any = None
) -> Any:
    return standard_draw(functools.partial(exponentials, stream), size, dtype, out)


draws("rand")(lambda stream, *size: random(stream, size or None))
draws("randn")(lambda stream, *size: standard_normal(stream, size or None))


@distribution("uniform")
def uniform(stream: Stream, sizes: Sizes, low: Any = 0.0, high: Any = 1.0) -> Any:
    require_all(abs(width := high - low) < math.inf, "OverflowError: high - low is not finite")
    return low + (not_negative(width, "high - low") if isinstance(stream, Generator) else width) * stream.uniform(sizes)


@distribution("normal")
def normal(stream: Stream, sizes: Sizes, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + not_negative(scale, "scale") * normals(stream, sizes)


@distribution("lognormal")
def lognormal(stream: Stream, sizes: Sizes, mean: Any = 0.0, sigma: Any = 1.0) -> Tensor:
    return exp(mean + not_negative(sigma, "sigma") * normals(stream, sizes))


@distribution("exponential")
def exponential(stream: Stream, sizes: Sizes, scale: Any = 1.0) -> Tensor:
    return not_negative(scale, "scale") * exponentials(stream, sizes)


@distribution("laplace")
def laplace(stream: Stream, sizes: Sizes, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    u = stream.inner_uniform(sizes)
    distance = not_negative(scale, "scale") * log(2 * where(u < 0.5, u, 1 - u))
    return loc + where(u < 0.5, distance, -distance)


@distribution("gumbel")
def gumbel(stream: Stream, sizes: Sizes, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc - not_negative(scale, "scale") * log(exponentials(stream, sizes))


@distribution("logistic")
def logistic(stream: Stream, sizes: Sizes, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    u = stream.inner_uniform(sizes)
    return loc + not_negative(scale, "scale") * log(u / (1 - u))


@distribution("rayleigh")
def rayleigh(stream: Stream, sizes: Sizes, scale: Any = 1.0) -> Tensor:
    return not_negative(scale, "scale") * sqrt(2 * exponentials(stream, sizes))


@distribution("weibull")
def weibull(stream: Stream, sizes: Sizes, a: Tensor) -> Tensor:
    return where(equal(a, 0), 0, exponentials(stream, sizes) ** (1 / one_for_zero(not_negative(a, "a"))))


@distribution("pareto")
def pareto(stream: Stream, sizes: Sizes, a: Tensor) -> Tensor:
    return apply(np.expm1, exponentials(stream, sizes) / positive(a, "a"))


@distribution("standard_cauchy")
def standard_cauchy(stream: Stream, sizes: Sizes) -> Tensor:
    return op("Tan", (stream.inner_uniform(sizes) - 0.5) * math.pi)


@distribution("geometric")
def geometric(stream: Stream, sizes: Sizes, p: Tensor) -> Tensor:
    require_all((p > 0) & (p <= 1), "ValueError: p <= 0, p > 1 or p is NaN")
    failures = where(p < 1, exponentials(stream, sizes), 0) / -log1p(-where(p < 1, p, 0.5))
    return where(failures < 2.0**63, cast(failures, INT64) + 1, 2**63 - 1)


def _high_word(a: Tensor, b: Tensor) -> Tensor:
    """The upper half of the 128-bit product of two uint64."""
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a_high * b_low + ((a_low * b_low) >> 32)
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & 0xFFFFFFFF)) >> 32)


def up_to(stream: Stream, sizes: Sizes, last: Tensor, is_narrow: bool = False) -> Tensor:
    """Uniform uint64 from 0 to `last`, which `is_narrow` if it is below 2**32.

    They are a random fraction times their number. The fraction has 32 bits more than that, so none need be rejected.
    """
    count, words = last + 1, stream.words(sizes)
    if is_narrow or (last.constant is not None and (last.constant < 2**32).all()):
        return ((words >> 32) * count + (((words & 0xFFFFFFFF) * count) >> 32)) >> 32
    lower = _high_word(stream.words(sizes), count)
    # A count of 2**64 has wrapped around to 0.
    return _high_word(words, count) + (words * count + lower < lower) + words * equal(count, 0)


def _bound(value: Any, dtype: DType, name: str, is_excluded: bool = False) -> Tensor:
    """The first or the last integer of a range, in the widest type of its kind."""
    least, most = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    wide, problem = INT64 if dtype.kind == "i" else UINT64, f"ValueError: {name} is out of bounds for {dtype}"
    if isinstance(x := as_operand(value), int | float):
        if not (math.isfinite(x) and least <= int(x) - is_excluded <= most):
            raise Raised(problem)
        return cast(int(x) - is_excluded, wide)
    x = cast(x, UINT64 if tensor(x).dtype == UINT64 else INT64)
    own = np.iinfo(x.dtype)
    require_all((x >= max(least + is_excluded, own.min)) & (x <= min(most + is_excluded, own.max)), problem)
    return cast(x - int(is_excluded), wide)


@draws("integers")
def integers(
    stream: Stream, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
) -> Any:
    low, high, kind = (0, low, as_dtype(dtype)) if high is None else (low, high, as_dtype(dtype))
    if kind is None or kind.kind not in "biu":
        raise Raised(f"TypeError: expected a dtype of integers, found {kind}")
    first, last = _bound(low, kind, "low"), _bound(high, kind, "high", not as_constant(endpoint, "endpoint"))
    sizes = sizes_for(size, first, last)
    require_all((first <= last) | equal(shapes.product(sizes), 0), "ValueError: low >= high")
    first, last = cast(first, UINT64), cast(last, UINT64)
    x = cast(first + up_to(stream, sizes, last - first, kind.itemsize <= 4), kind)
    return as_drawn(x, size) if size is not None or dtype is int or dtype is bool else x


@draws("randint", owners=[RandomState])
def randint(stream: Stream, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return integers(stream, low, high, size, dtype)
