"""Checking the caller's own arrays, which outputs are to be written into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._devices import Array, Device
from cudaep._errors import Error, FeedError
from cudaep._graph import Value


def bind_outputs(out: Any, outputs: Sequence[Value], device: Device) -> dict[int, Array]:
    """The arrays of `out` by their outputs' indices, checked as far as they can be before a run."""
    if not isinstance(out, Mapping):
        raise FeedError(f"expected out as a dict from output names to arrays, found {type(out).__name__}")
    names = [value.name for value in outputs]
    bound: dict[int, Array] = {}
    for name, given in out.items():
        if name not in names:
            raise FeedError(f"out: the model has no output {name!r}; its outputs are {', '.join(map(repr, names))}")
        array = _destination(given, outputs[names.index(name)], device)
        for index, other in bound.items():
            if _overlap(device, array, other):
                raise FeedError(f"out[{name!r}] overlaps out[{names[index]!r}]; each output needs memory of its own")
        bound[names.index(name)] = array
    return bound


def _destination(given: Any, output: Value, device: Device) -> Array:
    what = f"out[{output.name!r}]"
    try:
        array = device.adopt(given)
    except Error as error:
        raise FeedError(f"{what}: {error}") from None
    if array is None:
        raise FeedError(f"{what}: expected an array in the memory of {device.name}, found a {type(given).__name__}")
    if not array.flags.c_contiguous:
        raise FeedError(f"{what}: expected a C-contiguous array, found one with strides {array.strides}")
    if isinstance(array, np.ndarray) and not (array.flags.writeable and array.flags.aligned):
        raise FeedError(f"{what}: the array is {'unaligned' if array.flags.writeable else 'read-only'}")
    if (declared := output.type) and declared.kind == "tensor" and declared.dtype not in (None, array.dtype):
        raise FeedError(f"{what}: expected {declared.dtype}, found {array.dtype}")
    return array


def _overlap(device: Device, a: Array, b: Array) -> bool:
    return bool(device.address(a) < device.address(b) + b.nbytes and device.address(b) < device.address(a) + a.nbytes)
