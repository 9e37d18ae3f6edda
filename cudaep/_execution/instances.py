"""The instances of a map on the host's side: running them one by one, and putting their outputs together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._devices import Array, Device
from cudaep._dtypes import SUPPORTED
from cudaep._errors import RunError, reworded
from cudaep._execution.run import Run
from cudaep._execution.values import Raw, Work, for_caller
from cudaep._graph import MAP, Map
from cudaep._primitives import eager_rules


def one_by_one(
    run: Run, node: Map, inputs: Sequence[Any], device: Device, work: Callable[[list[Raw]], Work[list[Raw]]]
) -> Work[list[Any]]:
    """A map's outputs from a run of the model for each instance. A mapped input that is no tensor is a list."""
    first, draws, columns = inputs[node.over[0]], run.draws, []
    count = len(first) if isinstance(first, list) else first.shape[0]
    for k in range(count):
        run.reach(MAP, k, count)
        run.poll()
        run.draws, run.is_in_instance = draws.of_instance(k), True
        own = [(x[k] if isinstance(x, list) else x[k, ...]) if j in node.over else x for j, x in enumerate(inputs)]
        try:
            columns.append(for_caller((yield from work(own))))
        except RunError as error:
            raise reworded(error, f"instance {k}: {error}") from error.__cause__
        finally:
            run.is_in_instance = False
    run.reach(MAP, count, count)
    return [_stacked(list(values), device) for values in zip(*columns, strict=True)]


def _stacked(values: list[Any], device: Device) -> Any:
    """One array, if the instances' values are tensors of one type and shape."""
    if not all(hasattr(x, "shape") for x in values) or len({(x.dtype, x.shape) for x in values}) > 1:
        return values
    if values[0].dtype not in SUPPORTED:
        return np.stack(values)
    stacked = device.empty((len(values), *values[0].shape), values[0].dtype)
    device.helper.concat_output([eager_rules.contiguous(device.xp, x) for x in values], stacked)
    return stacked


def from_program(results: Sequence[Any], device: Device) -> list[Any]:
    """A map's outputs from those of its compiled `Map`."""
    pairs = zip(results[::2], results[1::2], strict=True)
    return [data if shapes is None else _divided(data, shapes, device) for data, shapes in pairs]


def _divided(elements: Array, stacked_shapes: Array, device: Device) -> Any:
    shapes = list(map(tuple, device.read(stacked_shapes).tolist()))
    if len(set(shapes)) == 1:
        return device.xp.reshape(elements, (len(shapes), *shapes[0]))
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [device.xp.reshape(elements[start:end], shape) for shape, (start, end) in zip(shapes, ends, strict=True)]
