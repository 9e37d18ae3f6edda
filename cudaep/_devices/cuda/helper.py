"""The helper on CUDA: plans for the kernels in kernels/."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._devices import checks
from cudaep._devices.base import BLOCK_THREADS, Array, Device, Helper
from cudaep._dtypes import INT64, HostArray
from cudaep._errors import DeviceError

# The kernels define the same four; a test compares them.
INLINE_ROWS = 32
CHUNK_BYTES = 16384
MAX_AXES = 32
TILE = 32

MAX_BLOCKS = 2048
"""A grid that is enough to fill the largest GPU. Every kernel strides over what is left."""

_WIDEST_UNIT = 16
_LEAST_TILE_UNITS = TILE * TILE // 8


class _MovedAxis(NamedTuple):
    length: int
    source_stride: int
    output_stride: int


class CudaHelper(Helper):
    """The helper that concatenates, copies and transposes with one launch of a raw kernel each.

    No table is shared between launches, so none can be overwritten while a queued launch needs it.
    """

    def __init__(self, device: Device, launch: Callable[[str, str, int, tuple[Any, ...]], None]) -> None:
        self._device = device
        self._launch = launch

    def concat_output(self, parts: Sequence[Array], output: Array) -> None:
        checks.check_concat(parts, output)
        if not output.size:
            return
        addresses = [self._device.address(part) for part in parts]
        part_bytes = parts[0].nbytes
        width = _unit_width(part_bytes, self._device.address(output), *addresses)
        arguments = (*self._table(addresses), np.int64(len(parts)), np.int64(part_bytes), np.int32(width), output)
        self._launch("concat.cu", "cudaep_concat", blocks_for(output.nbytes // width), arguments)

    def copy(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        checks.check_copy(sources, destinations)
        address = self._device.address
        rows, chunks = [], 0
        for source, destination in zip(sources, destinations, strict=True):
            if source.size:
                rows.append((address(source), address(destination), source.nbytes, chunks))
                chunks += _ceil_div(source.nbytes, CHUNK_BYTES)
        if rows:
            arguments = (*self._table(rows), np.int64(len(rows)), np.int64(chunks))
            self._launch("copy.cu", "cudaep_copy", min(chunks, MAX_BLOCKS), arguments)

    def transpose(self, source: Array, permutation: Sequence[int], output: Array) -> None:
        checks.check_transpose(source, permutation, output)
        if not output.size:
            return
        alignment = self._device.address(source) | self._device.address(output)
        width, axes = _plan_axes(source.shape, permutation, source.dtype.itemsize, alignment)
        if len(axes) > MAX_AXES:
            raise DeviceError(f"transpose: {len(axes)} axes move, and the kernel takes at most {MAX_AXES}")
        if tiled := _tiled_order(axes):
            *batch, read, written = axes = tiled
            work = math.prod(axis.length for axis in batch)
            work *= _ceil_div(read.length, TILE) * _ceil_div(written.length, TILE)
            name, blocks = "cudaep_transpose_tiled", min(work, MAX_BLOCKS)
        else:
            work = output.nbytes // width
            name, blocks = "cudaep_transpose_direct", blocks_for(work)
        table = _struct(np.array(axes, INT64), MAX_AXES)
        arguments = (table, np.int32(len(axes)), np.int64(work), np.int32(width), source, output)
        self._launch("transpose.cu", name, blocks, arguments)

    def _table(self, rows: Sequence[Any]) -> tuple[HostArray, Array | None]:
        """A kernel's `short_table` and `long_table`."""
        table = np.array(rows, INT64)
        if len(rows) <= INLINE_ROWS:
            return _struct(table, INLINE_ROWS), None
        return _struct(table[:0], INLINE_ROWS), self._device.upload(table)


def _struct(table: HostArray, capacity: int) -> HostArray:
    """A table padded to `capacity` rows, as an array of one element, which CuPy passes by value."""
    shape = (capacity, *table.shape[1:])
    struct = np.zeros(1, [("rows", INT64, shape)])
    struct["rows"][0, : len(table)] = table
    return struct


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(threads: int) -> int:
    return min(_ceil_div(threads, BLOCK_THREADS), MAX_BLOCKS)


def _unit_width(*multiples: int) -> int:
    """The widest access whose size divides all of `multiples`."""
    bits = functools.reduce(operator.or_, multiples, _WIDEST_UNIT)
    return bits & -bits


def _plan_axes(
    shape: Sequence[int], permutation: Sequence[int], itemsize: int, alignment: int
) -> tuple[int, list[_MovedAxis]]:
    """The unit's width in bytes, and the fewest axes that describe the move, in the output's order."""
    moved = [(shape[axis], math.prod(shape[axis + 1 :]) * itemsize) for axis in permutation if shape[axis] > 1]
    merged: list[tuple[int, int]] = []
    for length, stride in (*moved, (itemsize, 1)):
        if merged and merged[-1][1] == length * stride:
            merged[-1] = (merged[-1][0] * length, stride)
        else:
            merged.append((length, stride))
    *outer, (run_bytes, _) = merged
    width = _unit_width(run_bytes, alignment)
    in_units = [(length, stride // width) for length, stride in outer]
    if run_bytes > width or not outer:
        in_units.append((run_bytes // width, 1))
    lengths = [length for length, _ in in_units]
    return width, [_MovedAxis(*axis, math.prod(lengths[index + 1 :])) for index, axis in enumerate(in_units)]


def _tiled_order(axes: Sequence[_MovedAxis]) -> list[_MovedAxis] | None:
    """The axes as the tiled kernel wants them, or None where it would gain nothing."""
    *others, written = axes
    read = next((axis for axis in others if axis.source_stride == 1), None)
    if read is None or min(read.length, TILE) * min(written.length, TILE) < _LEAST_TILE_UNITS:
        return None
    return [*(axis for axis in others if axis is not read), read, written]
