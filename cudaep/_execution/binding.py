"""Outputs that are to be written into the caller's own arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudaep._devices import Array, Device
from cudaep._dtypes import describe
from cudaep._errors import Error, FeedError
from cudaep._execution.values import Raw
from cudaep._graph import Value


def bind_outputs(out: Any, outputs: Sequence[Value], device: Device) -> dict[int, Array]:
    """`out` by the outputs' indices, as arrays of the device. What can be checked before a run is checked."""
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


def deliver(results: list[Raw], bound: Mapping[int, Array], outputs: Sequence[Value], device: Device) -> None:
    """Copy what a tier has not written in place, all in one launch."""
    missing = [index for index, array in bound.items() if results[index] is not array]
    for index in missing:
        result, array = results[index], bound[index]
        found = "an empty optional" if result is None else "a sequence" if isinstance(result, list | dict) else None
        if found or (result.dtype, result.shape) != (array.dtype, array.shape):
            wanted, given = found or describe(result.dtype, result.shape), describe(array.dtype, array.shape)
            raise FeedError(f"out[{outputs[index].name!r}]: the output is {wanted}, but the array is {given}")
    if missing:
        device.helper.copy([results[index] for index in missing], [bound[index] for index in missing])
    for index in missing:
        results[index] = bound[index]
