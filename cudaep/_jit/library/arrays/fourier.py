"""`numpy.fft`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep._dtypes import FLOAT64
from cudaep._jit.library.arrays.joining import padded
from cudaep._jit.library.operands import as_axis, sliced
from cudaep._jit.library.registry import implements
from cudaep._jit.objects.conversion import as_constant, as_index, as_operand, as_tensor
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.matrices import conjugate
from cudaep._jit.tensors.tensor import Tensor, cast, complex_of, equal, op, part_type, require, tensor, where
from cudaep._jit.trace import Raised, current

Transform = Callable[..., Tensor]

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _length(x: Tensor, axis: int) -> int:
    return int(as_constant(shapes.length(x, axis), "the length of a Fourier transform"))


def _fitted(x: Tensor, axis: int, n: int) -> Tensor:
    """With an axis cut, or padded with zeros, to a length."""
    if x.shape[axis] == n:
        return x
    x = sliced(x, axis, n)
    x = padded(x, axis, 0, n - shapes.length(x, axis))
    return replace(x, shape=(*x.shape[:axis], n, *x.shape[axis + 1 :]))


def _norm(value: Any) -> Any:
    if (norm := as_constant(value, "norm")) not in _OPPOSITE_NORMS:
        raise Raised(f"ValueError: expected the norm 'backward', 'ortho' or 'forward', found {norm!r}")
    return norm


def _transform(is_inverse: bool, is_real: bool, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Tensor:
    """A transform along one axis. If it `is_real`, its signal is, and its spectrum has no negative frequencies."""
    x, norm, gives_real = as_tensor(a), _norm(norm), is_inverse and is_real
    axis = as_axis(axis, x.ndim)
    if is_real and not is_inverse and x.dtype.kind == "c":
        raise Raised("TypeError: the transform of a real signal cannot take complex numbers")
    if n is not None:
        n = as_constant(as_index(n), "the length of a Fourier transform")
    elif gives_real:
        n = 2 * (_length(x, axis) - 1)
    if (n := _length(x, axis) if n is None else n) < 1:
        raise Raised(f"ValueError: a Fourier transform cannot have {n} points")
    dtype, real_type = np.result_type(x.dtype, 1j), np.result_type(part_type(x.dtype), 1.0)
    x = cast(x, dtype if gives_real or x.dtype.kind == "c" else part_type(dtype))
    x = _fitted(x, axis, n // 2 + 1 if gives_real else n)
    pairs = shapes.stack([x.real, x.imag] if x.dtype.kind == "c" else [x], -1)
    count = n // 2 + 1 if is_real and not is_inverse else n
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], 1 if gives_real else 2)
    numbers = map(current().builder.integers, (n, axis))
    pairs = op("DFT", pairs, *numbers, shape=shape, inverse=int(is_inverse), onesided=int(is_real))
    # ONNX divides the inverse by n, as NumPy does by default.
    if norm in ("ortho", "forward"):
        pairs *= n ** ((0.5 if norm == "ortho" else 1) * (1 if is_inverse else -1))
    real = take(pairs, 0, x.ndim)
    return cast(real, real_type) if gives_real else complex_of(real, take(pairs, 1, x.ndim))


fft, ifft, rfft, irfft = (
    functools.partial(_transform, is_inverse, is_real) for is_real in (False, True) for is_inverse in (False, True)
)
implements(np.fft.fft)(fft)
implements(np.fft.ifft)(ifft)
implements(np.fft.rfft)(rfft)
implements(np.fft.irfft)(irfft)


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Tensor:
    return irfft(conjugate(as_tensor(a)), n, axis, _OPPOSITE_NORMS[_norm(norm)])


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Tensor:
    return conjugate(rfft(a, n, axis, _OPPOSITE_NORMS[_norm(norm)]))


def _over_axes(last: Transform, others: Transform, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    """A transform along several axes, of which the last may have that of a real signal."""
    x, s, axes = as_tensor(a), as_constant(s, "the shape of a Fourier transform"), as_constant(axes, "axes")
    axes = list(range(-x.ndim if s is None else -len(s), 0) if axes is None else axes)
    if s is not None and len(s) != len(axes):
        raise Raised("ValueError: the shape and the axes have different lengths")
    if not axes:
        if last is not others:
            raise Raised("IndexError: the transform of a real signal needs an axis")
        return a
    axes, steps = [shapes.normalize_axis(int(k), x.ndim) for k in axes], []
    for k, (axis, n) in enumerate(zip(axes, [None] * len(axes) if s is None else s, strict=True), 1):
        transform = last if k == len(axes) else others
        is_whole = n == -1 or (s is None and transform is not irfft)
        steps.append((transform, _length(x, axis) if is_whole else None if n is None else int(n), axis))
    for transform, n, axis in steps if last is irfft else steps[::-1]:
        x = transform(x, n, axis, norm)
    return x


def _over_two_axes(
    last: Transform, others: Transform, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None
) -> Any:
    return _over_axes(last, others, a, s, axes, norm)


for _name, _pair in {"fft": (fft, fft), "ifft": (ifft, ifft), "rfft": (rfft, fft), "irfft": (irfft, ifft)}.items():
    implements(getattr(np.fft, f"{_name}n"), folds=False)(functools.partial(_over_axes, *_pair))
    implements(getattr(np.fft, f"{_name}2"), folds=False)(functools.partial(_over_two_axes, *_pair))


def _frequencies(is_real: bool, n: Any, d: Any = 1.0) -> Tensor:
    count, spacing = tensor(as_index(n)), tensor(as_operand(d))
    require(count > 0, "ValueError: the number of points must be positive")
    if spacing.is_python:
        require(~equal(spacing, 0), "ZeroDivisionError: the spacing is 0")
    k = shapes.arange(0, count // 2 + 1 if is_real else count)
    span = cast(count, spacing.dtype if spacing.dtype.kind == "f" else FLOAT64) * spacing
    return (k if is_real else where(2 * k < count, k, k - count)) * (1 / span)


implements(np.fft.fftfreq)(functools.partial(_frequencies, False))
implements(np.fft.rfftfreq)(functools.partial(_frequencies, True))


def _shifted(is_inverse: bool, x: Any, axes: Any = None) -> Tensor:
    result, axes = as_tensor(x), as_constant(axes, "axes")
    for given in range(result.ndim) if axes is None else np.ravel(axes).tolist():
        axis = as_axis(given, result.ndim)
        n = tensor(shapes.length(result, axis))
        cut = n // 2 if is_inverse else (n + 1) // 2
        result = shapes.concatenate([sliced(result, axis, cut, None), sliced(result, axis, cut)], axis)
    return result


implements(np.fft.fftshift)(functools.partial(_shifted, False))
implements(np.fft.ifftshift)(functools.partial(_shifted, True))
