"""Stages on CUDA with serial axes: scans, and scatters whose points may meet in one element."""

from __future__ import annotations

from cudaep._compiler.emit.cuda import scans
from cudaep._compiler.emit.cuda.threads import ONE_BLOCK, ThreadGroup, count, positions, strided, turns_of_batch
from cudaep._compiler.emit.dialect import StageCode, ThreadMapping
from cudaep._compiler.emit.nest import Lines, Nest, braced, counting
from cudaep._compiler.emit.scalars import type_name
from cudaep._compiler.lower.expressions import magnitude
from cudaep._compiler.lower.parts import Recurrence
from cudaep._compiler.lower.statements import Store
from cudaep._devices import BLOCK_THREADS
from cudaep._primitives import dims

_ATOMICS = {"add": "atomic_add", "maximum": "atomic_extreme<true>", "minimum": "atomic_extreme<false>"}
"""For elements of four bytes or more. A product has none: retrying until undisturbed can take quadratic time."""

_BATCH, _THREADS_IN_A_GRID = 4, 1 << 15


def serial(nest: Nest, group: ThreadGroup, single_block: bool) -> StageCode:
    """A stage with serial axes. A scan or atomics make them parallel where they can."""
    stage = nest.stage
    if (found := Recurrence.find(stage)) is not None and (width := scans.group_size(found, group)) > 1:
        return scans.scan(nest, found, width, group, single_block)
    (store, *others) = stage.stores
    if not others and store.combine in _ATOMICS and store.value.dtype.itemsize >= 4:
        return _atomic(nest, store, group, single_block)
    # Where it matters which duplicate of a plain scatter wins, `trace.duplicates` has given them all one value.
    unordered = all(store.access.indirect and not store.combine for store in stage.stores)
    ordered = [] if unordered else [axis for axis in nest.kept if nest.is_serial(axis)]
    parallel = [axis for axis in nest.kept if axis not in ordered]
    return StageCode(
        strided(nest, "point", parallel, group.thread, group.threads, nest.within(ordered, nest.point())),
        mapping=ThreadMapping(count(parallel), single_block, block=None, steps=count(ordered)),
    )


def _atomic(nest: Nest, store: Store, group: ThreadGroup, single_block: bool) -> StageCode:
    """A scatter by atomics. No load is moved past one, so a thread with several points first loads for a batch."""
    points, kind, writer = count(nest.kept), type_name(store.value.dtype), nest.at()
    threads = BLOCK_THREADS if group is ONE_BLOCK else _THREADS_IN_A_GRID
    batch = _BATCH if magnitude(points) >= _BATCH * threads else 1
    held = {"*at": f"&{writer.element(store.access)}", "value": writer.value(store.value)}
    held |= {} if store.combine == "add" else {"seen": "*at[turn]"}
    names = [f"{name.lstrip('*')}[turn]" for name in held]

    def each(body: Lines) -> Lines:
        return turns_of_batch(batch, group, braced(f"if (point < {writer.dim(points)})", body))

    loads = [f"{name} = {value};" for name, value in zip(names, held.values(), strict=True)]
    body = [
        f"{kind} {', '.join(f'{name}[{batch}]' for name in held)};",
        *each([*positions(nest, "point", nest.kept), *writer.lines, *loads]),
        *each([f"{_ATOMICS[str(store.combine)]}({', '.join(names)});"]),
    ]
    return StageCode(
        braced(counting("first", writer.dim(points), group.thread, f"{batch}LL * {group.threads}"), body),
        mapping=ThreadMapping(dims.ceil_divide(points, batch), single_block, block=None, steps=1),
        headers=() if store.combine == "add" else ("cuda_extremes.h",),
    )
