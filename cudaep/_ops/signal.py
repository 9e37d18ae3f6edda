"""Fourier transforms, windows and the mel scale. They are done in float64, so that what cancels comes out as 0."""

from __future__ import annotations

import functools
import math

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops import fourier
from cudaep._ops.operands import expect_floats, expect_rank, expect_sizes, read_single, single, type_attribute
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims


def _parts(x: Tensor) -> Tensor:
    """A signal with its last axis, that of the real and any imaginary part, as the first."""
    expect_floats(x)
    if (count := int(x.shape[-1])) not in (1, 2):
        raise OperandError(f"expected a last axis of 1 (real) or 2 (complex), found {x}")
    return p.move_axis(p.cast(p.conform(x, [*x.shape[:-1], count], "the signal"), FLOAT64), -1, 0)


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
    signal, axis = _parts(x), axis + 1
    if inverse and onesided:
        result = fourier.from_one_sided(signal, axis, n, x.dtype)
    elif onesided:
        result = fourier.one_sided(fourier.fitted(signal, axis, n), axis, x.dtype)
    else:
        result = fourier.transform(fourier.fitted(signal, axis, n), axis, bool(inverse), x.dtype)
    return p.move_axis(result, 0, -1)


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
    frames = p.gather(_parts(x), [samples], 2)
    if window is not None:
        frames = frames * p.cast(p.conform(window, [n], "the window"), FLOAT64)
    if node.attributes["onesided"]:
        return p.move_axis(fourier.one_sided(frames, 3, x.dtype), 0, -1)
    return p.move_axis(fourier.transform(frames, 3, False, x.dtype), 0, -1)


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
