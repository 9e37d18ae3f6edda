"""Weights that stay on the chip: each block of a grid keeps its columns of a loop's matrices in shared memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep._compiler.lower import matrix_vector
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, variables_of
from cudaep._compiler.lower.matrix_vector import WORD_BYTES, MatrixVector
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import dims

_FEWEST_ELEMENTS = 1 << 12

_MOST_WHOLE_BYTES = 1 << 15
"""The room for constants such as biases, of which every block keeps a whole copy."""


class Slice(NamedTuple):
    """A block's columns of a matrix, each contiguous, at an `offset` in dynamic shared memory.

    Each item of the product's batch is cut into `tiles`, and block k has tile k.
    """

    offset: int
    tiles: int
    multiprocessors: int


@dataclass(eq=False)
class Resident(s.Stage):
    """A matrix-vector product that reads its matrix from shared memory."""

    slice: Slice = field(kw_only=True)


@dataclass(eq=False)
class Fill(s.Stage):
    """The stage in which each block loads its slice of a product's matrix."""

    product: MatrixVector = field(kw_only=True)
    slice: Slice = field(kw_only=True)


class OnChip(NamedTuple):
    """What a kernel must do on every entry, and its bytes of dynamic shared memory.

    Each block runs the `fills`, and copies the `whole` constants to their offsets.
    """

    fills: list[s.Stage]
    size: int
    whole: dict[Buffer, int]


def keep_on_chip(block: s.Block, room: int, multiprocessors: int) -> OnChip:
    """Make resident as many of a kernel's products as fit in `room` bytes of each block, the smallest first.

    Memory must have been planned. A matrix qualifies if a loop reads it and the kernel never writes it.
    """
    written = set().union(*(x.writes for x in s.every(block)))
    candidates = []
    for stage in _repeated(block, is_in_loop=False):
        found = matrix_vector.find(stage, multiprocessors)
        if found is not None and found.matrix.buffer not in written and _is_fixed(found):
            layout = matrix_vector.layout(found, BLOCK_THREADS, multiprocessors, is_resident=True)
            candidates += [(stage, found, layout.tiles)] if layout is not None and layout.tiles else []
    fills: dict[Hashable, Fill] = {}
    residents: dict[s.Statement, s.Statement] = {}
    size = 0
    for stage, found, tiles in sorted(candidates, key=lambda x: _slice_bytes(*x[1:])):
        axes = (*found.batch, found.columns, found.depth)
        # A solver applies the same weights several times in a trip.
        key = found.matrix.buffer, found.matrix.start, tuple((found.extents[k], found.matrix.stride(k)) for k in axes)
        if key not in fills and size + _slice_bytes(found, tiles) <= room:
            fills[key] = Fill(stage.extents, product=found, slice=Slice(size, tiles, multiprocessors))
            size += _slice_bytes(found, tiles)
        if key in fills:
            place = fills[key].slice
            residents[stage] = Resident(stage.extents, reduction=stage.reduction, origins=stage.origins, slice=place)
    s.edit(block, lambda statement: residents.get(statement, statement))
    whole, room = {}, min(room, size + _MOST_WHOLE_BYTES) if fills else 0
    read = dict.fromkeys(x.buffer for stage in _repeated(block, is_in_loop=False) for x in stage.loads)
    sliced = {x.product.matrix.buffer for x in fills.values()}
    for buffer in sorted((x for x in read if x.kind == "constant" and x not in sliced), key=lambda x: x.size or 0):
        if buffer.size and size + buffer.size + WORD_BYTES <= room:
            whole[buffer], size = size, size + buffer.size + -buffer.size % WORD_BYTES
    return OnChip(list(fills.values()), size, whole)


def _repeated(block: s.Block, is_in_loop: bool) -> Iterator[s.Stage]:
    """The stages that may run on many trips."""
    for statement in block:
        if isinstance(statement, s.While):
            yield from _repeated(statement.body, is_in_loop or statement.passes > 1)
        elif isinstance(statement, s.If) and not statement.is_rare:
            yield from (stage for arm in statement.arms for stage in _repeated(arm, is_in_loop))
        elif is_in_loop and isinstance(statement, s.Stage):
            yield statement


def _is_fixed(found: MatrixVector) -> bool:
    """Whether a matrix is the same elements on every trip, and enough of them to be a grid's work."""
    axes = (*found.batch, found.columns, found.depth)
    is_constant = dims.is_static([found.extents[k] for k in axes]) and not variables_of([found.matrix.offset])
    return is_constant and found.matrix.buffer.size is not None and int(found.extent(*axes)) >= _FEWEST_ELEMENTS


def _slice_bytes(found: MatrixVector, tiles: int) -> int:
    size = -(-found.size(found.columns) // tiles) * found.size(found.depth) * found.matrix.buffer.dtype.itemsize
    return size + -size % WORD_BYTES
