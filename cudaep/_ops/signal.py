"""Fourier transforms, windows and the mel scale. They are done in float64, so that what cancels comes out as 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_floats, expect_rank, expect_sizes, read_single, single, type_attribute
from cudaep._ops.padding import pad_or_crop
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor, dims

_LONGEST_BY_MATRIX = 64


class _Complex(NamedTuple):
    """A complex tensor, as two real ones."""

    real: Tensor
    imaginary: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> _Complex:
        return _Complex(function(self.real), function(self.imaginary))

    def times(self, other: _Complex, product: Callable[[Tensor, Tensor], Tensor] = Tensor.__mul__) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)

    def fitted(self, length: Dim) -> _Complex:
        """The tensor cut, or filled with zeros, to `length` on its last axis."""
        return self.each(lambda x: pad_or_crop(x, [*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])]))


def _roots(steps: Tensor, count: int) -> _Complex:
    """exp(-2 pi i steps / count). Whole turns go first, while the steps are still integers."""
    angle = p.cast(p.apply("remainder", steps, count), FLOAT64) * (-math.tau / count)
    return _Complex(p.apply("cos", angle), p.apply("sin", angle))


def _products(rows: int, columns: int) -> Tensor:
    return p.positions([rows, columns], 0) * p.positions([rows, columns], 1)


def _transform(x: _Complex) -> _Complex:
    """The forward transform of the last axis, by Cooley and Tukey's splitting down to small matrices."""
    *leading, length = x.real.shape
    n = int(length)
    if n <= _LONGEST_BY_MATRIX:
        return x.times(_roots(_products(n, n), n), p.matmul)
    rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)
    if rows == 1:
        return _transform_prime(x, n)

    def swap(part: Tensor) -> Tensor:
        return p.move_axis(part, -1, -2)

    inner = _transform(x.each(lambda part: swap(p.reshape(part, [*leading, rows, n // rows]))))
    outer = _transform(inner.times(_roots(_products(n // rows, rows), n)).each(swap))
    return outer.each(lambda part: p.reshape(swap(part), [*leading, n]))


def _transform_prime(x: _Complex, n: int) -> _Complex:
    """The forward transform of a last axis of prime length.

    Bluestein's way: a convolution with a chirp, by transforms whose length is a power of two.
    """
    size = 1 << (2 * n - 2).bit_length()
    position, distance = p.iota(n), p.minimum(p.iota(size), size - p.iota(size))
    chirp, kernel = _roots(position * position, 2 * n), _roots(distance * distance, 2 * n).conjugate()
    return _inverse(_transform(x.times(chirp).fitted(size)).times(_transform(kernel))).fitted(n).times(chirp)


def _inverse(x: _Complex) -> _Complex:
    return _transform(x.conjugate()).conjugate().each(lambda part: part / part.shape[-1])


def _parts(x: Tensor) -> _Complex:
    expect_floats(x)
    count = int(x.shape[-1])
    if count not in (1, 2):
        raise OperandError(f"expected a last axis of 1 (real) or 2 (complex), found {x}")
    real = p.cast(p.pick(x, -1, 0), FLOAT64)
    return _Complex(real, p.cast(p.pick(x, -1, 1), FLOAT64) if count == 2 else p.full(real.shape, 0, FLOAT64))


@operator("DFT")
def dft(node: Node, x: Tensor, dft_length: Tensor | None = None, axis_input: Tensor | None = None) -> Tensor:
    expect_rank(x, 2, "the input", or_more=True)
    given = node.attributes.get("axis", -2) if axis_input is None else read_single(axis_input, "axis")
    axis = p.normalize_axis(given, x.rank)
    p.require(axis < x.rank - 1, "expected an axis other than the last, which holds the real and imaginary parts")
    inverse, onesided = node.attributes["inverse"], node.attributes["onesided"]
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    n = int(usual if dft_length is None else read_single(dft_length, "dft_length"))
    p.require(n > 0, "expected a positive length to transform, found {}", n)
    signal = _parts(x).each(lambda part: p.move_axis(part, axis, -1))
    if inverse and onesided:
        # Each frequency but the first and the Nyquist one stands for its mirror image too.
        k = p.iota(n)
        weight = p.cast(k * 2 <= n, FLOAT64) + p.cast((k > 0) & (k * 2 < n), FLOAT64)
        parts = [_inverse(signal.fitted(n // 2 + 1).fitted(n).each(weight.__mul__)).real]
    else:
        parts = list((_inverse if inverse else _transform)(signal.fitted(n)).fitted(n // 2 + 1 if onesided else n))
    return p.cast(p.stack([p.move_axis(part, -1, axis) for part in parts], -1), x.dtype)


@operator("STFT")
def stft(
    node: Node, x: Tensor, frame_step: Tensor, window: Tensor | None = None, frame_length: Tensor | None = None
) -> Tensor:
    if x.rank == 2:  # PyTorch exports a real signal without its last axis, and onnxruntime takes it.
        x = p.unsqueeze(x, [2])
    expect_rank(x, 3, "the signal")
    length, step = x.shape[1], read_single(frame_step, "frame_step")
    usual = length if window is None else window.size
    n = int(usual if frame_length is None else read_single(frame_length, "frame_length"))
    fits = dims.all_of(step > 0, n > 0, length >= n)
    p.require(fits, "frames of length {} at steps of {} do not fit a signal of length {}", n, step, length)
    shape = [(length - n) // step + 1, n]
    samples = p.positions(shape, 0) * step + p.positions(shape, 1)
    frames = _parts(x).each(lambda part: p.gather(part, [samples], 1))
    if window is not None:
        frames = frames.each(p.cast(p.conform(window, [n], "the window"), FLOAT64).__mul__)
    spectrum = _transform(frames).fitted(n // 2 + 1 if node.attributes["onesided"] else n)
    return p.cast(p.stack(spectrum, -1), x.dtype)


_COSINE_WEIGHTS = {"HannWindow": (0.5, 0.5), "HammingWindow": (25 / 46, 21 / 46), "BlackmanWindow": (0.42, 0.5, 0.08)}


@operator(*_COSINE_WEIGHTS)
def cosine_window(node: Node, size: Tensor) -> Tensor:
    """A window that is a sum of cosines. ONNX's function bodies compute in float32, whatever type is asked for."""
    length, given = read_single(size, "size"), node.attributes
    expect_sizes([length], "size")
    weights = (given["alpha"], given["beta"]) if "alpha" in given else _COSINE_WEIGHTS[node.op_type]
    angle = p.cast(p.iota(length), FLOAT64) * math.tau / (length if given["periodic"] else length - 1)
    waves = (p.apply("cos", angle * k) * (weight * (-1) ** k) for k, weight in enumerate(weights[1:], 1))
    return p.cast(functools.reduce(Tensor.__add__, waves) + weights[0], type_attribute(node, "output_datatype"))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    node: Node, num_mel_bins: Tensor, dft_length: Tensor, sample_rate: Tensor, lower: Tensor, upper: Tensor
) -> Tensor:
    bands, length = read_single(num_mel_bins, "num_mel_bins"), read_single(dft_length, "dft_length")
    expect_sizes([bands, length], "num_mel_bins or dft_length")
    low, high = (p.apply("log1p", p.cast(single(x, "an edge"), FLOAT64) / 700) for x in (lower, upper))
    # The steps are even on the mel scale, whose constant factor cancels.
    hertz = p.apply("expm1", low + p.cast(p.iota(bands + 2), FLOAT64) * (high - low) / (bands + 2)) * 700
    edges = p.apply("floor", hertz * (length + 1) / p.cast(single(sample_rate, "sample_rate"), FLOAT64))
    left, centre, right = (p.narrow(edges, 0, k, bands) for k in range(3))
    row = p.cast(p.unsqueeze(p.iota(length // 2 + 1), [1]), FLOAT64)
    slope = p.where(row < centre, (row - left) / (centre - left), (right - row) / (right - centre))
    weights = p.where(p.equal(row, centre), 1, p.maximum(slope, 0))
    return p.cast(weights, type_attribute(node, "output_datatype"))
