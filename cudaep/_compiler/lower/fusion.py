"""Fusion: merging stages that walk the same points, so that what one stores reaches the next in a register."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cudaep._compiler.lower.expressions import Access, Buffer, estimate
from cudaep._compiler.lower.places import order_of
from cudaep._compiler.lower.ranges import has_selects
from cudaep._compiler.lower.saturation import simplified
from cudaep._compiler.lower.statements import (
    Block,
    Call,
    Copy,
    Guard,
    Parallel,
    Reserve,
    Resource,
    Stage,
    Statement,
    While,
    edit,
    every,
    stage_of,
)
from cudaep._devices import cancellation
from cudaep._primitives import Dim, Shape, dims

_FARTHEST, _MOST_PARTS = 48, 8
_LARGEST = 300
"""Expressions in one stage, and stores. More would run out of registers, or of a kernel's parameters."""

_LEAST_ROTATED = 1 << 17
"""A third buffer of fewer bytes fits in a cache, or in shared memory, with the other two."""


def fuse(program: Block) -> None:
    """Merge the stages of each block where that is safe, and drop the stores that nothing then reads."""
    for block in [program, *(inner for statement in every(program) for inner in statement.blocks)]:
        merge_stages(block)
    _forward_results(program)
    _drop_dead_stores(program)
    for loop in every(program):
        if isinstance(loop, While):
            _overwrite_oldest(loop.body)


def merge_stages(block: Block) -> None:
    """Merge the stages of one block where that is safe."""
    done: Block = []
    for statement in block:
        cancellation.poll()
        done.append(statement)
        position: int | None = len(done) - 1
        while position is not None:
            position = _merge_upwards(done, position)
    block[:] = done


def _merge_upwards(block: Block, position: int) -> int | None:
    """Merge the stage at `position` with an earlier one, and say where the result stands."""
    late = stage_of(block[position])
    if late is None or not _is_plain(late):
        return None
    for start in reversed(range(max(position - _FARTHEST, 0), position)):
        if block[start].blocks:
            break
        if (early := stage_of(block[start])) is None or not _can_merge(early, late):
            continue
        # A call that is merged becomes a stage. To be rid of a mere copy is no reason to give up the library.
        if isinstance(block[position], Call) and all(store.value.op == "load" for store in early.stores):
            continue
        if (found := _join(block, start, position, _merged)) is not None:
            return found
    return None


def _join(block: Block, start: int, position: int, make: Callable[[Stage, Stage], Stage]) -> int | None:
    """Replace two stages by the one that `make` gives, if those between them can make way, and say where it stands."""
    early, late = stage_of(block[start]), stage_of(block[position])
    assert early is not None and late is not None
    free: Block = []
    bound = _Group()
    for statement in block[start + 1 : position]:
        (bound if _depends(statement, early) or _depends(statement, bound) else free).append(statement)
    if _depends(late, bound):
        return None
    block[start : position + 1] = [*free, make(early, late), *bound.statements]
    return start + len(free)


def _forward_results(program: Block) -> None:
    """Have a reduction deliver straight to where its result would only be copied, such as a scan output's row."""
    readers = Counter(resource for statement in every(program) for resource in statement.reads)
    for block in [program, *(inner for statement in every(program) for inner in statement.blocks)]:
        for position in reversed(range(len(block))):
            late = block[position]
            if not (type(late) is Stage and _is_copy(late) and readers[late.loads[0].buffer] == 1):
                continue
            for start in reversed(range(max(position - _FARTHEST, 0), position)):
                if (early := block[start]).blocks or late.loads[0].buffer in early.writes:
                    if type(early) is Stage and _can_forward(early, late):
                        _join(block, start, position, _forwarded)
                    break


def _is_copy(stage: Stage) -> bool:
    """Whether a stage only moves the elements of one buffer, and keeps their layout."""
    if stage.reduction or not _is_plain(stage) or len(stage.stores) != 1 or stage.stores[0].value.op != "load":
        return False
    source, target = stage.stores[0].value.access, stage.stores[0].access
    return not source.indirect and source.start == 0 and target.offset - target.start == source.offset


def _can_forward(early: Stage, copy: Stage) -> bool:
    if early.reduction is None or not isinstance(target := early.reduction.target, Access):
        return False
    kept = [k for k in range(len(early.extents)) if k not in early.reduction.axes]
    is_whole = [(early.extents[k], target.stride(k)) for k in kept] == [
        (extent, copy.loads[0].stride(k)) for k, extent in enumerate(copy.extents)
    ]
    is_own = target.buffer is copy.loads[0].buffer and target.start == 0
    return is_own and is_whole and copy.writes.isdisjoint(early.reads | early.writes)


def _forwarded(early: Stage, copy: Stage) -> Stage:
    assert early.reduction is not None and isinstance(early.reduction.target, Access)
    home = copy.targets[0]
    target = Access(home.buffer, home.start + early.reduction.target.offset)
    return replace(early, reduction=early.reduction._replace(target=target), origins=early.origins | copy.origins)


@dataclass
class _Group:
    """The statements that must stay after a stage, and all that they read and write."""

    statements: Block = field(default_factory=list)
    reads: set[Resource] = field(default_factory=set)
    writes: set[Resource] = field(default_factory=set)
    has_guard: bool = False

    def append(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.reads |= statement.reads
        self.writes |= statement.writes
        self.has_guard |= isinstance(statement, Guard)


def _depends(late: Statement, early: Stage | _Group) -> bool:
    """Whether `late` must stay after `early`."""
    if isinstance(early, _Group) and early.has_guard:
        return True
    if isinstance(late, Copy) and late.source in early.reads:
        return True  # Reading the source any later would keep it alive, and the copy with it.
    is_free = early.writes.isdisjoint(late.reads) and late.writes.isdisjoint(early.reads)
    return not (is_free and late.writes.isdisjoint(early.writes))


def _is_plain(stage: Stage) -> bool:
    return not stage.serial and not stage.scatters


def _can_merge(early: Stage, late: Stage) -> bool:
    if early.extents != late.extents or not _is_plain(early) or (early.reduction and late.reduction):
        return False
    if max(len(early.nodes) + len(late.nodes), len(early.stores) + len(late.stores)) > _LARGEST:
        return False
    reduction = early.reduction or late.reduction
    if reduction and isinstance(reduction.target, Access) and (has_selects(early) or has_selects(late)):
        return False  # Its loops are not split, so the selects would stay in them.
    if not late.writes.isdisjoint(early.reads):
        return False
    both = early.writes & late.writes
    if not all(_share_nothing(early, late, x) for x in both) or not early.kills.isdisjoint(late.reads):
        return False
    stored = {store.access for store in early.stores}
    if any(access.buffer in early.writes and access not in stored for access in late.loads):
        return False
    related = bool(both) or any(isinstance(x, Buffer) and (x in early.reads or x in early.writes) for x in late.reads)
    return related and len({_walk_order(stage) for stage in (early, late) if stage.stores}) == 1


def _share_nothing(early: Stage, late: Stage, written: Resource) -> bool:
    """Whether two stages store different elements of a buffer, as those of a concatenation's parts do."""
    first, second = ([x for x in stage.targets if x.buffer is written] for stage in (early, late))
    if early.reduction or late.reduction or len(first) + len(second) > _MOST_PARTS or written in late.reads:
        return False
    return all(_are_apart(a, b, early.extents) for a in first for b in second)


def _are_apart(a: Access, b: Access, extents: Shape) -> bool:
    """Whether no point's `a` is any point's `b`: they lie in different runs along some axis."""
    steps = [a.stride(axis) for axis in range(len(extents))]
    if steps != [b.stride(axis) for axis in range(len(extents))] or any(dims.bounds(x)[0] < 0 for x in steps):
        return False
    distance = max(a.offset - b.offset, b.offset - a.offset, key=estimate)
    reach: Dim = 0
    for done, axis in enumerate(inner_first := order_of(steps)[::-1]):
        if (reach < distance) is True and (distance + reach < steps[axis]) is True:
            # The outer axes may only move by whole steps of this one.
            return all(dims.exact_quotient(steps[k], steps[axis]) is not None for k in inner_first[done:])
        reach += (extents[axis] - 1) * steps[axis]
    return (reach < distance) is True


def _walk_order(stage: Stage) -> tuple[int, ...]:
    return order_of([stage.stores[0].access.stride(axis) for axis in range(len(stage.extents))])


def _merged(early: Stage, late: Stage) -> Stage:
    known = {store.access: store.value for store in early.stores}
    late = late.rewritten(lambda node: known.get(node.access, node) if node.op == "load" else simplified(node))
    stores = [*early.stores, *late.stores]
    return Stage(early.extents, stores, early.reduction or late.reduction, origins=early.origins | late.origins)


def _drop_dead_stores(program: Block) -> None:
    read = set().union(*(statement.reads for statement in every(program)))

    def is_dead(resource: Resource) -> bool:
        return isinstance(resource, Buffer) and resource not in read

    def trimmed(statement: Statement) -> Statement | None:
        # What writes a buffer must go with its reservation. That may be a sort or a product, as well as a store.
        if isinstance(statement, Reserve | Parallel | Call) and all(map(is_dead, statement.writes)):
            return None
        if isinstance(statement, Stage) and any(map(is_dead, statement.writes)):
            stores = [store for store in statement.stores if not is_dead(store.access.buffer)]
            reduction = statement.reduction
            is_unread = reduction and isinstance(reduction.target, Access) and is_dead(reduction.target.buffer)
            return replace(statement, stores=stores, reduction=None if is_unread else reduction)
        return statement

    edit(program, trimmed)


def _overwrite_oldest(body: Block) -> None:
    """Store a new value over the one that it makes obsolete, where carried values move down by one on each trip.

    Leapfrog, whose `(u, before)` become `(new, u)`, then passes through two buffers rather than three. Coalescing
    cannot find that, since no copy joins `new` and `before`.
    """
    uses: defaultdict[Resource, Block] = defaultdict(list)
    for statement in body:
        for resource in set().union(*(x.reads | x.writes for x in every([statement]))):
            uses[resource].append(statement)
    position = {statement: k for k, statement in enumerate(body)}
    homes: dict[Buffer, Buffer] = {}
    for resource, found in uses.items():
        match found:
            case [Reserve(), Stage() as stage, *readers, Copy() as handing] if resource is handing.source:
                new = handing.source
                if (new.size or _LEAST_ROTATED) < _LEAST_ROTATED or any(x.blocks or new in x.writes for x in readers):
                    continue
                for old in dict.fromkeys(access.buffer for access in stage.loads):
                    *_, last_reader, last = stage, *uses[old]
                    is_moved_into = last_reader is stage and type(last) is Copy and last.buffer is old
                    is_free = is_moved_into and position[handing] < position[last] and old not in homes.values()
                    if is_free and new not in homes and _replaces(stage, new, old):
                        homes[new] = old

    def moved(statement: Statement) -> Statement | None:
        if isinstance(statement, Reserve) and statement.buffer in homes:
            return Reserve(homes[statement.buffer], statement.shape, fresh=False)
        is_user = not homes.keys().isdisjoint(statement.reads | statement.writes)
        return statement.renamed(lambda buffer: homes.get(buffer, buffer)) if is_user else statement

    body[:] = filter(None, map(moved, body))


def _replaces(stage: Stage, new: Buffer, old: Buffer) -> bool:
    """Whether each point of a stage reads of `old` just the element that it stores in `new`."""
    stored = [store.access[1:] for store in stage.stores if store.access.buffer is new]
    read = [access[1:] for access in stage.loads if access.buffer is old]
    return _is_plain(stage) and (new.dtype, new.size) == (old.dtype, old.size) and len(stored) == 1 and read == stored
