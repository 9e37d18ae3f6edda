"""Stages on CUDA whose points may meet in one element."""

from __future__ import annotations

import numpy as np

from cudaep._compiler.emit.cuda.threads import ThreadGroup, count, strided
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Nest

_HAVE_ATOMIC_ADD = frozenset(map(np.dtype, ["float32", "float64", "int32", "uint32", "int64", "uint64"]))


def serial(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage with serial axes. Atomics make them parallel where the order does not matter."""
    stores = nest.stage.stores
    atomic = all(store.combine == "add" and store.value.dtype in _HAVE_ATOMIC_ADD for store in stores)
    # Which duplicate of a plain scatter wins is not specified.
    unordered = atomic or all(store.access.indirect and not store.combine for store in stores)
    ordered = [] if unordered else [axis for axis in nest.kept if nest.is_serial(axis)]
    parallel = [axis for axis in nest.kept if axis not in ordered]
    body = nest.within(ordered, nest.point(atomic=atomic))
    return StageCode(
        strided(nest, "point", parallel, group.thread, group.threads, body),
        mapping=ThreadMapping(count(parallel), single_block),
    )
