"""The fast Fourier transform in Stockham's form: a few passes of butterflies, which end in the natural order.

A signal here is float64, and its first axis has the real part and then the imaginary part, if there is one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64, DType, HostArray
from cudaep._ops.operands import along, replaced, scaled
from cudaep._ops.padding import pad_or_crop
from cudaep._primitives import Dim, Tensor, Term, dims

_LARGEST_IN_REGISTERS, _LARGEST_BY_MATRIX = 13, 64
"""The most points of a butterfly that is straight-line code, and of one that is a product with a matrix."""

_BEST_IN_REGISTERS = 8
"""Larger butterflies would save passes, but they run out of registers."""

_SHORTEST_HALVED, _FEWEST_HALVED = 128, 2048
"""A length, and a number of samples in all. Below them, halving the passes does not repay two more stages."""


def fitted(x: Tensor, axis: int, length: Dim) -> Tensor:
    """The tensor cut, or filled with zeros, to `length` on one axis."""
    return pad_or_crop(x, [(0, length - dim if k == axis else 0) for k, dim in enumerate(x.shape)])


def transform(x: Tensor, axis: int, inverse: bool, dtype: DType | None = None, parts: int = 2) -> Tensor:
    """The first `parts` parts of the transform along an axis of constant length, rounded to any `dtype`.

    With a `dtype` it is an operator's result, whose parts lie side by side as ONNX has them.
    """
    n = int(x.shape[axis])
    sign, scale = (1, 1 / n) if inverse else (-1, 1.0)
    radices = _radices(n, _BEST_IN_REGISTERS if p.takes_formulas() else _LARGEST_BY_MATRIX)
    if radices[-1] > _LARGEST_BY_MATRIX:
        return p.cast(p.narrow(_by_chirp(x, axis, sign), 0, 0, parts) * scale, FLOAT64 if dtype is None else dtype)
    before, after, done = x.shape[1:axis], x.shape[axis + 1 :], 1
    for position, radix in enumerate(reversed(radices), 1):
        # Each of `done` interleaved signals becomes `radix` signals of the length `left`.
        left, is_last = n // (done * radix), position == len(radices)
        x = p.move_axis(p.reshape(x, [x.shape[0], *before, radix, left, done, *after]), axis, 1)
        twiddles = None
        if not is_last:
            steps = along(p.iota(radix), 0, x.rank - 1) * along(p.iota(left), axis, x.rank - 1)
            twiddles = _roots(steps, radix * left, sign)
        step = _Pass(axis, sign, *((scale, dtype, parts) if is_last else (1.0, None, 2)))
        is_small = p.takes_formulas() and radix <= _LARGEST_IN_REGISTERS
        x, done = (step.in_registers if is_small else step.by_matrix)(x, twiddles, n), done * radix
    return x


def one_sided(x: Tensor, axis: int, dtype: DType) -> Tensor:
    """The forward transform up to the Nyquist frequency."""
    n = int(x.shape[axis])
    if x.shape[0] != 1 or not _is_worth_halving(x, axis, n):
        return p.narrow(transform(x, axis, False, dtype), axis, 0, n // 2 + 1)
    pairs = p.reshape(p.pick(x, 0, 0), replaced(x.shape[1:], axis - 1, n // 2, 2))
    halved = transform(p.move_axis(pairs, axis, 0), axis, False)
    first = p.narrow(halved, axis, 0, 1)
    far = p.concat([first, p.flip(halved, axis)], axis)
    # C compilers read vectors backwards only in a loop of one type, so this copy is a stage of its own.
    far = p.pointwise(np.ndarray.item, [far], far.shape)
    return p.cast(_mirrored(p.concat([halved, first], axis), far, axis, n, -1, dtype), dtype)


def from_one_sided(x: Tensor, axis: int, n: int, dtype: DType) -> Tensor:
    """The real signal of `n` samples whose transform starts with `x`."""
    x, k = fitted(x, axis, n // 2 + 1), along(p.iota(n // 2 + 1), axis, x.rank)
    # Each frequency but the first and the Nyquist one stands for its mirror image too. Those two are real.
    is_paired = (k > 0) & (k * 2 < n)
    if x.shape[0] != 2 or not _is_worth_halving(x, axis, n):
        return transform(fitted(x * (p.cast(is_paired, FLOAT64) + 1), axis, n), axis, True, dtype, parts=1)
    kept = x * p.cast(is_paired | p.equal(p.positions(x.shape, 0), 0), FLOAT64)
    # Only with the parts apart can vectors be read backwards.
    apart = p.pointwise(list, [kept], x.shape[1:])
    near, far = (p.narrow(part, axis, 0, n // 2) for part in (apart, p.flip(apart, axis)))
    pairs = transform(_mirrored(near, far, axis, n, 1, None), axis, True, dtype)
    return p.reshape(p.move_axis(pairs, 0, axis), [1, *replaced(x.shape[1:], axis - 1, n)])


def _is_worth_halving(x: Tensor, axis: int, n: int) -> bool:
    """Whether to transform a real signal as a complex one whose parts are its even and its odd samples."""
    samples = dims.bounds(dims.product(replaced(x.shape[1:], axis - 1, n)))[1]
    return p.takes_formulas() and n % 2 == 0 and n >= _SHORTEST_HALVED and samples >= _FEWEST_HALVED


def _mirrored(near: Tensor, far: Tensor, axis: int, n: int, sign: int, dtype: DType | None) -> Tensor:
    """The frequencies of `n` real samples from those of their pairs, or with a `sign` of 1 the reverse.

    `near` has the frequencies from 0 up, and `far` those from `n / 2` down.
    """

    def point(a: HostArray, b: HostArray, root: HostArray) -> list[Term]:
        even, odd = _Complex(a[0] + b[0], a[1] - b[1]), _Complex(a[0] - b[0], a[1] + b[1])
        return [_rounded(term * 0.5, dtype) for term in even.plus_i(odd.times(*root), sign) if term]

    roots = p.broadcast_to(_roots(p.positions(near.shape[1:], axis - 1), n, sign), near.shape)
    place = 0 if dtype is None else near.rank - 1
    return p.move_axis(p.pointwise(point, [near, far, roots], near.shape[1:], [place]), place, 0)


@functools.lru_cache(maxsize=1024)
def _radices(n: int, largest: int) -> tuple[int, ...]:
    """The ascending factors of `n`: the fewest, and then the most even, of which only primes exceed `largest`."""
    factors = [k for k in range(2, min(n, _LARGEST_BY_MATRIX + 1)) if n % k == 0]
    if n <= largest or not factors:
        return (n,)
    options = (sorted((k, *_radices(n // k, largest))) for k in factors if k <= largest or k == factors[0])
    return tuple(min(options, key=lambda radices: (len(radices), sum(radices))))


def _roots(steps: Tensor, count: int, sign: int) -> Tensor:
    """exp(2 pi i sign steps / count). Whole turns go first, while the steps are still integers."""
    angle = p.cast(p.apply("remainder", steps, count), FLOAT64) * (sign * math.tau / count)
    return p.stack([p.apply("cos", angle), p.apply("sin", angle)], 0)


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """A signal times a complex tensor of its rank."""
    if x.shape[0] == 1:
        return x * factor
    turned = p.narrow(factor, 0, 1, 1) * along(p.constant([-1.0, 1.0]), 0, x.rank)
    return x * p.narrow(factor, 0, 0, 1) + p.flip(x, 0) * turned


def _by_chirp(x: Tensor, axis: int, sign: int) -> Tensor:
    """The transform of any length, Bluestein's way: a convolution with a chirp, by transforms of a power of two."""
    n = int(x.shape[axis])
    size = 1 << (2 * n - 2).bit_length()
    position, distance = (
        along(p.unsqueeze(k, range(axis - 1)), 0, x.rank - 1)
        for k in (p.iota(n), p.minimum(p.iota(size), size - p.iota(size)))
    )
    chirp, kernel = _roots(position * position, 2 * n, sign), _roots(distance * distance, 2 * n, -sign)
    spectrum = _times(transform(fitted(_times(x, chirp), axis, size), axis, False), transform(kernel, axis, False))
    return _times(p.narrow(transform(spectrum, axis, True), axis, 0, n), chirp)


class _Pass(NamedTuple):
    """One pass, from [parts, radix, ..., left, done, ...] to a signal whose `axis` is [left, radix, done].

    Its butterflies' results are multiplied by the twiddles, which the last pass has not, and by `scale`.
    """

    axis: int
    sign: int
    scale: float
    dtype: DType | None
    parts: int

    def by_matrix(self, x: Tensor, twiddles: Tensor | None, n: int) -> Tensor:
        radix = x.shape[1]
        roots = _roots(p.positions([radix, radix], 0) * p.iota(radix), int(radix), self.sign)
        matrix = p.stack([roots, p.flip(roots, 0) * p.constant([[[-1.0]], [[1.0]]])], 2)
        y = p.dot(p.narrow(p.narrow(matrix, 0, 0, self.parts), 2, 0, x.shape[0]), x, 0, 2)
        if twiddles is not None:
            y = _times(y, twiddles)
        y = scaled(y, self.scale)
        y = p.move_axis(y if self.dtype is None else p.cast(y, self.dtype), 1, self.axis + 1)
        return p.reshape(y, [*y.shape[: self.axis], n, *y.shape[self.axis + 3 :]])

    def in_registers(self, x: Tensor, twiddles: Tensor | None, n: int) -> Tensor:
        points, axis = x.shape[2:], self.axis
        shape = replaced((*points[:axis], *points[axis + 1 :]), axis - 1, n)
        if self.dtype is None:
            operands = [x] if twiddles is None else [x, p.broadcast_to(twiddles, [2, *x.shape[1:]])]
            return p.reshape(p.pointwise(self._point, operands, points, [0, axis + 1]), [self.parts, *shape])
        y = p.pointwise(lambda terms: self._point(terms).T, [x], points, [axis, x.rank - 1])
        return p.cast(p.move_axis(p.reshape(y, [*shape, self.parts]), -1, 0), self.dtype)

    def _point(self, x: HostArray, twiddles: HostArray | None = None) -> HostArray:
        y = _butterfly([_Complex(*parts) for parts in x.T], self.sign)
        if twiddles is not None:
            y[1:] = [number.times(*factor) for number, factor in zip(y[1:], twiddles.T[1:], strict=True)]
        results = np.empty((self.parts, len(y)), object)
        for part, k in np.ndindex(results.shape):
            term = y[k][part] or x[0, 0].literal(0)
            results[part, k] = _rounded(term if self.scale == 1 else term * self.scale, self.dtype)
        return results


def _rounded(term: Term, dtype: DType | None) -> Term:
    """A result in its type, unless that is half precision, to which the whole tensor is cast."""
    return term.cast(dtype) if dtype is not None and dtype.itemsize > 2 else term


def _sum(a: Term | None, b: Term | None, factor: Term | float = 1) -> Term | None:
    """a + b * factor, where None is 0."""
    if b is None or factor == 0:
        return a
    if factor in (1, -1):
        return (b if factor == 1 else -b) if a is None else a + b if factor == 1 else a - b
    return b * factor if a is None else b.apply("fma", factor, a)


class _Complex(NamedTuple):
    """A complex number in a butterfly. A part that is None is 0, so a real signal takes half the work."""

    real: Term | None = None
    imaginary: Term | None = None

    def plus(self, other: _Complex, factor: Term | float = 1) -> _Complex:
        return _Complex(_sum(self.real, other.real, factor), _sum(self.imaginary, other.imaginary, factor))

    def plus_i(self, other: _Complex, sign: int) -> _Complex:
        """This plus `other` times i or -i."""
        return _Complex(_sum(self.real, other.imaginary, -sign), _sum(self.imaginary, other.real, sign))

    def times(self, cosine: Term | float, sine: Term | float) -> _Complex:
        real, imaginary = _Complex().plus(self, cosine)
        return _Complex(_sum(real, self.imaginary, -sine), _sum(imaginary, self.real, sine))


def _root(step: int, count: int) -> tuple[float, float]:
    """The cosine and the sine of a fraction of a turn, exact at the quarters."""
    quarters, rest = divmod(4 * step, count)
    angle = rest / count * math.pi / 2
    root = complex(math.cos(angle), math.sin(angle)) * 1j ** (quarters % 4)
    return root.real, root.imag


def _butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """The transform of a few numbers, by Cooley and Tukey's splitting down to primes."""
    n = len(x)
    if n <= 2:
        return [x[0].plus(x[1]), x[0].plus(x[1], -1)] if n == 2 else list(x)
    if (rows := next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)) == 1:
        return _odd_butterfly(x, sign)
    inner = [_butterfly(x[j::rows], sign) for j in range(rows)]
    outer = [
        _butterfly([inner[j][k].times(*_root(sign * j * k, n)) for j in range(rows)], sign) for k in range(n // rows)
    ]
    return [column[j] for j in range(rows) for column in outer]


def _odd_butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """The transform of an odd count. Numbers at opposite places share a cosine, and so do such results."""
    n = len(x)
    pairs = [(x[j].plus(x[-j]), x[j].plus(x[-j], -1)) for j in range(1, n // 2 + 1)]
    y = list(x)
    for k in range(n // 2 + 1):
        even, odd = x[0], _Complex()
        for j, (total, difference) in enumerate(pairs, 1):
            cosine, sine = _root(j * k, n)
            even, odd = even.plus(total, cosine), odd.plus(difference, sine)
        y[k], y[-k] = even.plus_i(odd, sign), even.plus_i(odd, -sign)
    return y
