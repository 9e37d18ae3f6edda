"""Stages on CUDA with serial axes: scans, and scatters whose points may meet in one element."""

from __future__ import annotations

from cudaep._compiler.emit.cuda import scans
from cudaep._compiler.emit.cuda.threads import ThreadGroup, count, strided
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Lines, Nest
from cudaep._compiler.lower.parts import Recurrence

_ATOMICS = {"add": "atomic_add", "maximum": "atomic_extreme<true>", "minimum": "atomic_extreme<false>"}
"""For elements of four bytes or more. A product has none: retrying until undisturbed can take quadratic time."""


def serial(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage with serial axes. A scan or atomics make them parallel where they can."""
    stage = nest.stage
    if (found := Recurrence.find(stage)) is not None and (width := scans.group_size(found, group)) > 1:
        return scans.scan(nest, found, width, group, single_block)
    atomic = all(store.combine in _ATOMICS and store.value.dtype.itemsize >= 4 for store in stage.stores)
    # Which duplicate of a plain scatter wins is not specified.
    unordered = atomic or all(store.access.indirect and not store.combine for store in stage.stores)
    ordered = [] if unordered else [axis for axis in nest.kept if nest.is_serial(axis)]
    parallel = [axis for axis in nest.kept if axis not in ordered]
    body = _atomic_point(nest) if atomic else nest.within(ordered, nest.point())
    return StageCode(
        strided(nest, "point", parallel, group.thread, group.threads, body),
        mapping=ThreadMapping(count(parallel), single_block, block=None, steps=count(ordered)),
        headers=("cuda_extremes.h",) if atomic and any(store.combine != "add" for store in stage.stores) else (),
    )


def _atomic_point(nest: Nest) -> Lines:
    writer = nest.at()
    calls = [
        f"{_ATOMICS[str(combine)]}(&{writer.element(target)}, {writer.value(value)});"
        for target, value, combine in nest.stage.stores
    ]
    return writer.lines + calls
