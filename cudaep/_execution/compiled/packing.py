"""Sequences and unions as the few tensors that a program takes and gives for them. The specs describe the layouts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cudaep._compiler.program import SequenceSpec, Spec, TensorSpec, UnionSpec
from cudaep._devices import Array, Device
from cudaep._devices.meter import ITEM_BYTES
from cudaep._dtypes import INT64
from cudaep._execution.values import Growing, RawSequence
from cudaep._primitives import eager_rules


def tensors(spec: Spec) -> Sequence[TensorSpec]:
    """The tensors that a value is made of."""
    if isinstance(spec, UnionSpec):
        return [spec.marker, *(x for member in spec.members for x in tensors(member))]
    return (spec,) if isinstance(spec, TensorSpec) else spec.items if isinstance(spec, SequenceSpec) else ()


def has_rows(spec: Spec) -> bool:
    """Whether an append to a value only adds rows to its tensors."""
    if isinstance(spec, SequenceSpec):
        return spec.stacked or (bool(spec.ragged) and not any(x.is_static for x in spec.items))
    return isinstance(spec, TensorSpec)


def pack(device: Device, spec: SequenceSpec, items: Any) -> RawSequence:
    """The tensors of a stacked or a ragged sequence."""
    dtype, ends = spec.dtype, list(itertools.accumulate((x.size for x in items), initial=0))
    shape = (len(items), *items[0].shape) if spec.stacked else (ends[-1],)
    if all(isinstance(item, np.ndarray) for item in items):
        device.meter.require(math.prod(shape) * dtype.itemsize, (dtype, shape))
        elements = np.concatenate(items, axis=None).reshape(shape) if items else np.empty(shape, dtype)
    else:
        parts = [device.upload(x) if isinstance(x, np.ndarray) else eager_rules.contiguous(device.xp, x) for x in items]
        elements = device.empty(shape, dtype)
        if spec.stacked:
            device.helper.concat_output(parts, elements)
        else:
            device.helper.copy(parts, [elements[start:end] for start, end in itertools.pairwise(ends)])
    if spec.stacked:
        return RawSequence(dtype, [elements])
    zeros = (0,) * int(spec.items[1].shape[1])
    rows = [(end, x.ndim, *x.shape, *zeros)[: len(zeros)] for end, x in zip(ends[1:], items, strict=True)]
    return RawSequence(dtype, [elements, np.array([zeros, *rows], INT64)])


def unpack(device: Device, specs: Sequence[Spec], arrays: Sequence[Any]) -> list[Any]:
    """The values of these types, from all their tensors. A value whose tensors are `Growing` is so too."""
    each = iter(arrays)
    chosen = [_member(spec, each) for spec in specs]
    items = sum(_length(spec, own) for spec, own in chosen)
    device.meter.require(items * ITEM_BYTES, f"handing out the {items} items of its sequences")
    return [_value(device, spec, own) for spec, own in chosen]


def _member(spec: Spec, arrays: Iterator[Any]) -> tuple[Spec, list[Any]]:
    """The next value's type and tensors. For a union they are those of the member that it is."""
    if not isinstance(spec, UnionSpec):
        return spec, [next(arrays) for _ in tensors(spec)]
    tag: int = next(arrays).shape[0]
    members = [_member(member, arrays) for member in spec.members]
    return members[tag]


def _length(spec: Spec, arrays: list[Any]) -> int:
    """The number of views that it takes to hand out a value."""
    if not isinstance(spec, SequenceSpec) or not (spec.stacked or spec.ragged) or isinstance(arrays[0], Growing):
        return 0
    return int(arrays[0].shape[0] if spec.stacked else arrays[1].shape[0] - 1)


def _value(device: Device, spec: Spec, arrays: list[Any]) -> Any:
    if not isinstance(spec, SequenceSpec):
        return arrays[0] if arrays else None
    if spec.stacked:
        (rows,) = arrays
        return (
            rows if isinstance(rows, Growing) else RawSequence(spec.dtype, (rows[k, ...] for k in range(rows.shape[0])))
        )
    if not spec.ragged:
        return RawSequence(spec.dtype, arrays)
    elements, table = arrays
    if isinstance(table, Growing):
        return Growing(table.length - 1, functools.partial(_tail, device, elements, table))
    return _items(device, elements, device.read(table).tolist())


def _tail(device: Device, elements: Growing, table: Growing, start: int) -> RawSequence:
    rows = device.read(table.tail(start)).tolist()
    return _items(device, elements.tail(rows[0][0]), rows)


def _items(device: Device, elements: Array, rows: list[list[int]]) -> RawSequence:
    """The items that follow the first of some rows of a table. The `elements` start with them."""
    first, reshape = rows[0][0], device.xp.reshape
    views = (
        reshape(elements[start - first : end - first], tuple(shape[:rank]))
        for (start, *_), (end, rank, *shape) in itertools.pairwise(rows)
    )
    return RawSequence(elements.dtype, views)
