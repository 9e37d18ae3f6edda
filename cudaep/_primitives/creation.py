"""Tensors from the host's values, and the host's values from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, INTEGERS, SUPPORTED, DType, HostArray
from cudaep._errors import OperandError, UnsupportedError
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim, Sym


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """A tensor of a number, a nested list or an array that nothing will write to."""
    array = np.asarray(value, dtype)
    check_supported(array.dtype)
    return current().constant(array)


def check_supported(dtype: DType) -> None:
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"the element type {dtype} is not supported")


def scalar(value: Dim | float, dtype: DType) -> Tensor:
    """A rank-0 tensor of a number or a dimension."""
    if not isinstance(value, Sym):
        return constant(value, dtype)
    backend = current()
    return backend.cast(backend.reshape(backend.from_dims([value]), ()), dtype)


def from_dims(dims: Sequence[Dim]) -> Tensor:
    """A 1-D int64 tensor."""
    return current().from_dims(dims)


def read_dims(*tensors: Tensor) -> list[list[Dim]]:
    """The elements of small integer or boolean tensors, flattened. The eager tier waits at most once for them all."""
    for x in tensors:
        if x.dtype not in INTEGERS and x.dtype != BOOL:
            raise OperandError(f"expected a tensor of integers, found {x}")
    return current().read_dims(tensors)


def to_dims(x: Tensor) -> list[Dim]:
    return read_dims(x)[0]


def to_numpy(x: Tensor) -> HostArray:
    """The contents on the host. Only a constant has them while tracing, so prefer `to_dims`, or computing on `x`."""
    return current().to_numpy(x)


def known(x: Tensor) -> HostArray | None:
    """The contents if the host has them at no cost. For shortcuts only: the result must not depend on the answer."""
    return current().known(x)


def uniform(x: Tensor) -> int | None:
    """The value of all of a tensor's integers, if that is known at no cost. For shortcuts only, as `known` is."""
    return current().uniform(x)


def is_tracing() -> bool:
    """Whether primitives are being recorded, so that what a run computes cannot be read."""
    return current().is_tracing


def iota(count: Dim) -> Tensor:
    """The int64 numbers 0, 1, ..., count - 1. `count` is not negative."""
    return current().iota(count)


def draw(seed: float | None) -> Tensor:
    """A uint64 scalar that differs each time that the running node asks, to be hashed into random numbers.

    With a seed, the series is the same in every session and tier. Successive values are close together.
    """
    return current().draw(seed)
