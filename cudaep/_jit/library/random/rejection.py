"""Draws from the distributions that need a loop: gamma, Poisson, binomial, and those that are made of them.

A loop goes on until every element has a number. It has a stream of its own, so that the draws after it need not wait.
A proposal that is out of range or not wanted is judged by harmless numbers, or `check_finite` would stop there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64, INT64
from cudaep._jit.control.flow import loop, repeat
from cudaep._jit.library.arrays.transcendental import exp, log, log1p, sqrt
from cudaep._jit.library.random.distributions import (
    Sizes,
    as_drawn,
    as_parameter,
    distribution,
    normals,
    not_negative,
    positive,
    sizes_for,
    standard_draw,
)
from cudaep._jit.library.random.streams import Stream, draws
from cudaep._jit.objects.arrays import Buffer
from cudaep._jit.objects.conversion import as_tensor
from cudaep._jit.tensors import indexing, shapes
from cudaep._jit.tensors.checks import any_of, require_all
from cudaep._jit.tensors.matrices import total
from cudaep._jit.tensors.tensor import (
    Tensor,
    cast,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    one_for_zero,
    op,
    tensor,
    where,
)
from cudaep._jit.trace import Raised

_LEAST_REJECTED_MEAN = 10
"""Hörmann's transformed rejection holds from this mean on. Below it, the probabilities are added up one by one."""

_MOST_ADDED = 100
"""Where such a sum ends, if rounding keeps it from reaching its target. The rest has less than 1e-60."""

_MOST_POISSON = 2.0**63 - 10 * 2.0**31.5

_STIRLING_ERRORS = [
    math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 - math.log(math.tau) / 2 for k in range(16)
]


def _first_accepted(
    stream: Stream, sizes: Sizes, is_wanted: Tensor, propose: Callable[[Stream], tuple[Tensor, Tensor]]
) -> Tensor:
    """For each element that is wanted, the first proposal that is accepted."""
    own = Stream(stream.words(()))
    result, is_open = Buffer(shapes.full(sizes, 0, FLOAT64)), Buffer(shapes.broadcast_to(is_wanted, sizes))

    def attempt(_: Any) -> Tensor:
        proposal, is_accepted = propose(own)
        result.set(where(is_open.read(), proposal, result.read()))
        is_open.set(is_open.read() & ~is_accepted)
        return any_of(is_open.read())

    loop(None, any_of(is_wanted), attempt, "draw")
    return result.read()


def _gamma_parts(stream: Stream, sizes: Sizes, shape: Tensor) -> tuple[Tensor, Tensor]:
    """Standard gamma numbers by Marsaglia and Tsang's method, as `x` and `y` in `x * exp(y)`, which may underflow."""
    is_small = shape < 1
    d = where(is_small, shape + 1, shape) - 1 / 3
    c = 1 / sqrt(9 * d)

    def propose(own: Stream) -> tuple[Tensor, Tensor]:
        x = normals(own, sizes)
        t = c * x
        # This is 1 - v + log(v) for v = (1 + t) ** 3, without the cancellation that a large d would magnify.
        excess = 3 * (log1p(where(t > -1, t, 0)) - t) - t * t * (3 + t)
        return (1 + t) ** 3, (t > -1) & (log(own.inner_uniform(sizes)) < 0.5 * x * x + d * excess)

    is_finite = shape < math.inf
    x = d * where(is_finite, _first_accepted(stream, sizes, is_finite, propose), 1)
    if is_small.constant is not None and not is_small.constant.any():
        return x, cast(0, FLOAT64)
    y = where(is_small, log(stream.inner_uniform(sizes)) / one_for_zero(shape), 0)
    return x, where(equal(shape, 0), -math.inf, y)


def gammas(stream: Stream, sizes: Sizes, shape: Tensor) -> Tensor:
    x, y = _gamma_parts(stream, sizes, shape)
    return x * exp(y)


@draws("standard_gamma")
def standard_gamma(stream: Stream, shape: Any, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
    k = not_negative(as_parameter(shape), "shape")
    return standard_draw(lambda sizes, kind: cast(gammas(stream, sizes, k), kind), size, dtype, out, k)


@distribution("gamma")
def gamma(stream: Stream, sizes: Sizes, shape: Tensor, scale: Any = 1.0) -> Tensor:
    return gammas(stream, sizes, not_negative(shape, "shape")) * not_negative(scale, "scale")


@distribution("beta")
def beta(stream: Stream, sizes: Sizes, a: Tensor, b: Tensor) -> Tensor:
    (x, y), (u, v) = _gamma_parts(stream, sizes, positive(a, "a")), _gamma_parts(stream, sizes, positive(b, "b"))
    most = maximum(y, v)
    x, u = x * exp(y - most), u * exp(v - most)
    return x / (x + u)


@distribution("chisquare")
def chisquare(stream: Stream, sizes: Sizes, df: Tensor) -> Tensor:
    return 2 * gammas(stream, sizes, positive(df, "df") / 2)


@distribution("standard_t")
def standard_t(stream: Stream, sizes: Sizes, df: Tensor) -> Tensor:
    return normals(stream, sizes) * sqrt(df / chisquare(stream, sizes, df))


@distribution("f")
def f(stream: Stream, sizes: Sizes, dfnum: Tensor, dfden: Tensor) -> Tensor:
    return chisquare(stream, sizes, dfnum) * dfden / (chisquare(stream, sizes, dfden) * dfnum)


@draws("dirichlet")
def dirichlet(stream: Stream, alpha: Any, size: Any = None) -> Tensor:
    if (weights := as_parameter(alpha)).ndim != 1:
        raise Raised("ValueError: alpha must be 1-dimensional")
    x, y = _gamma_parts(stream, [*sizes_for(size), shapes.length(weights, 0)], not_negative(weights, "alpha"))
    if y.ndim:
        most = op("ReduceMax", y, shapes.integers([-1]), shape=(*y.shape[:-1], 1))
        x *= exp(y - most)
    return where(equal(weights, 0), 0, x / shapes.unsqueeze(total(x, [-1]), [-1]))


def _stirling_error(k: Tensor) -> Tensor:
    """`log(k!)` less `(k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2`."""
    count, r = len(_STIRLING_ERRORS), 1 / (k + 1)
    listed = indexing.take(constant(_STIRLING_ERRORS), clamp(cast(k, INT64), 0, count - 1), 0)
    return where(k < count, listed, (1 / 12 - (1 / 360 - (1 / 1260 - r * r / 1680) * r * r) * r * r) * r)


def _log_poisson(k: Tensor, mean: Tensor) -> Tensor:
    """The logarithm of the probability of `k`, written so that no large terms cancel."""
    excess = k + 1 - mean
    return excess - k * log1p(excess / mean) - 0.5 * log(math.tau * (k + 1)) - _stirling_error(k)


def _inverted(stream: Stream, sizes: Sizes, first: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """Counts from the probability of 0, and the `ratio` of that of each count to that of the one before."""
    rest, term = Buffer(stream.uniform(sizes) - first), Buffer(first)
    count = Buffer(shapes.full(sizes, 0, FLOAT64))

    def step(trip: Any) -> Tensor:
        term.set(term.read() * ratio(cast(trip, FLOAT64) + 1))
        count.set(count.read() + (rest.read() >= 0))
        rest.set(rest.read() - term.read())
        return any_of(rest.read() >= 0)

    loop(_MOST_ADDED, any_of(rest.read() >= 0), step, "draw")
    return count.read()


def poissons(stream: Stream, sizes: Sizes, mean: Tensor) -> Tensor:
    """Poisson's counts, for large means by Hörmann's PTRS."""
    require_all((mean >= 0) & (mean <= _MOST_POISSON), "ValueError: lam is negative, too large or NaN")
    is_large = mean >= _LEAST_REJECTED_MEAN

    def propose(own: Stream) -> tuple[Tensor, Tensor]:
        large = maximum(mean, _LEAST_REJECTED_MEAN)
        b = 0.931 + 2.53 * sqrt(large)
        a, u, v = -0.059 + 0.02483 * b, own.inner_uniform(sizes) - 0.5, own.inner_uniform(sizes)
        edge = 0.5 - abs(u)
        k = op("Floor", (2 * a / edge + b) * u + large + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        return k, (k >= 0) & (log(height) <= _log_poisson(maximum(k, 0), large))

    small = _inverted(stream, sizes, where(is_large, 1, exp(-mean)), lambda k: where(is_large, 0, mean) / k)
    return cast(where(is_large, _first_accepted(stream, sizes, is_large, propose), small), INT64)


def _binomial_proposal(sizes: Sizes, n: Tensor, p: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
    def log_weight(k: Tensor) -> Tensor:
        return _log_poisson(k, n * p) + _log_poisson(n - k, n * (1 - p))

    deviation = sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, u, v = -0.0873 + 0.0248 * b + 0.01 * p, stream.inner_uniform(sizes) - 0.5, stream.inner_uniform(sizes)
    edge = 0.5 - abs(u)
    k = op("Floor", (2 * a / edge + b) * u + n * p + 0.5)
    height = v * (2.83 + 5.1 / b) * deviation / (a / (edge * edge) + b)
    inside = clamp(k, 0, n)
    return k, equal(k, inside) & (log(height) <= log_weight(inside) - log_weight(op("Floor", (n + 1) * p)))


def binomials(stream: Stream, sizes: Sizes, trials: Tensor, chance: Tensor) -> Tensor:
    """Binomial counts, for large means by Hörmann's BTRS."""
    n, p = cast(trials, FLOAT64), minimum(chance, 1 - chance)
    is_large = n * p >= _LEAST_REJECTED_MEAN

    propose = functools.partial(
        _binomial_proposal, sizes, where(is_large, n, 2 * _LEAST_REJECTED_MEAN), where(is_large, p, 0.5)
    )
    none, odds = exp(n * log1p(-p)), where(is_large, 0, p / (1 - p))
    small = minimum(_inverted(stream, sizes, where(is_large, 1, none), lambda k: maximum(n + 1 - k, 0) * odds / k), n)
    count = cast(where(is_large, _first_accepted(stream, sizes, is_large, propose), small), INT64)
    return where(chance > 0.5, trials - count, count)


@distribution("poisson")
def poisson(stream: Stream, sizes: Sizes, lam: Any = 1.0) -> Tensor:
    return poissons(stream, sizes, lam)


@distribution("negative_binomial")
def negative_binomial(stream: Stream, sizes: Sizes, n: Tensor, p: Tensor) -> Tensor:
    require_all((p > 0) & (p <= 1), "ValueError: p <= 0, p > 1 or p is NaN")
    return poissons(stream, sizes, gammas(stream, sizes, positive(n, "n")) * (1 - p) / p)


def _trials(n: Any) -> Tensor:
    x = as_tensor(n)
    if x.dtype.kind == "c" or (x.ndim and not np.can_cast(x.dtype, INT64)):
        raise Raised(f"TypeError: expected the numbers of trials as int64, found {x}")
    return not_negative(cast(x, INT64), "n")


def _chances(p: Any) -> Tensor:
    x = as_parameter(p)
    require_all((x >= 0) & (x <= 1), "ValueError: a probability is below 0, above 1 or NaN")
    return x


@draws("binomial")
def binomial(stream: Stream, n: Any, p: Any, size: Any = None) -> Any:
    trials, chance = _trials(n), _chances(p)
    sizes = sizes_for(size, trials, chance)
    if trials.constant is not None and (trials.constant <= 1).all():
        return as_drawn(trials * (stream.uniform(sizes) < chance), size)
    return as_drawn(binomials(stream, sizes, trials, chance), size)


@draws("multinomial")
def multinomial(stream: Stream, n: Any, pvals: Any, size: Any = None) -> Tensor:
    trials, chances = _trials(n), _chances(pvals)
    if not chances.ndim:
        raise Raised("ValueError: pvals must have at least 1 dimension")
    require_all(tensor(count := shapes.length(chances, -1)) > 0, "ValueError: pvals is empty")
    given = total(indexing.at(chances, ..., slice(-1)), [-1])
    require_all(given <= 1 + 1e-12, "ValueError: sum(pvals[:-1]) > 1")
    sizes, own = sizes_for(size, trials, given), Stream(stream.words(()))

    def step(k: Any, counts: Tensor, left: Tensor, share: Tensor) -> tuple[Tensor, ...]:
        chance = indexing.at(chances, ..., k)
        drawn = binomials(own, sizes, left, where(chance < share, chance / one_for_zero(share), 1))
        return indexing.assigned(counts, [..., k], drawn), left - drawn, share - chance

    first = shapes.full([*sizes, count], 0, INT64), shapes.broadcast_to(trials, sizes)
    counts, left, _ = repeat(count - 1, step, *first, shapes.full(shapes.lengths(given), 1, FLOAT64))
    return indexing.assigned(counts, [..., -1], left)
