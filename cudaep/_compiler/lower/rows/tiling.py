"""Tiling: a wide loop's body as it is for one group of rows, whose temporaries and state are that group's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import ATOMS, AXES, Access, Buffer, Variable
from cudaep._compiler.lower.places import dense, domain, row_major, stage_axes, temporary
from cudaep._compiler.lower.rows.dependence import Body, RowAxis, split
from cudaep._dtypes import INT64
from cudaep._primitives import Dim, Shape, dims

Substitution = Mapping[dims.Atom, Dim]


def counter(most: int, typical: int | None = None) -> Variable:
    """A variable whose values are from 0 to `most`."""
    scalar = Variable(INT64, typical)
    scalar.symbol = dims.symbol(0, most, scalar)
    return scalar


def copy_stage(buffer: Buffer, source: Buffer, count: Dim, origins: frozenset[str]) -> s.Stage:
    """A copy as a stage, since a group has no other way to share work among its threads."""
    extents, (at,) = domain((count,))
    return s.Stage(extents, [s.Store(Access(buffer, at), e.load(Access(source, at)))], origins=origins)


def shared_buffers(body: Body) -> list[Buffer]:
    """The carried buffers of which a trip writes only a part that moves, such as scan outputs. They stay in place."""
    moving = {x.buffer for stage in body.stages for x in stage.targets if not body.is_invariant([x.offset])}
    return [x for x in body.carried_buffers if x in moving]


def can_tile(body: Body, axes: Sequence[RowAxis]) -> bool:
    """Whether each written buffer can be shared among the groups, or else cut into a part for each."""
    shared = shared_buffers(body)
    for buffer in shared:
        is_sized = body.count(buffer) is not None or (body.loop.going is None and body.appended(buffer) is not None)
        is_common = any(axis.strides.get(buffer, 0) == 0 for axis in axes)
        if not is_sized or (is_common and buffer in body.loaded):
            return False
    counts = {x: body.count(x) for x in body.buffers if x not in shared}
    if any(count is None or _shape(x, count, axes) is None for x, count in counts.items()):
        return False
    return all(x.source in counts and counts.get(x.buffer) == counts[x.source] for x in body.copies)


def _digits(buffer: Buffer, axes: Sequence[RowAxis]) -> list[tuple[int, Dim, Dim]]:
    """The number, the stride and the extent of each row axis that a buffer has, from the outermost."""
    found = [(k, axis.strides.get(buffer, 0), axis.extent) for k, axis in enumerate(axes)]
    return sorted((x for x in found if x[1] != 0), key=lambda x: -e.magnitude(x[1]))


def _shape(buffer: Buffer, count: Dim, axes: Sequence[RowAxis]) -> Shape | None:
    """A buffer as a row-major tensor whose odd axes are its row axes."""
    shape: list[Dim] = []
    for _, stride, extent in _digits(buffer, axes):
        if (outer := dims.exact_quotient(count, stride * extent)) is None:
            return None
        shape, count = [*shape, outer, extent], stride
    return (*shape, count)


class Tile:
    """The statements of the group that has `size` rows along the last of some axes, and one along the others."""

    def __init__(self, body: Body, axes: Sequence[RowAxis], size: int) -> None:
        self._body, self._axes, self._size = body, axes, size
        self.positions = [counter(max(dims.bounds(axis.extent)[1] - 1, 0), typical=0) for axis in axes]
        rows = axes[-1].extent
        is_whole = size == 1 or (isinstance(rows, int) and rows % size == 0)
        self._rows = size if is_whole else dims.minimum(size, rows - self.positions[-1].as_dim())
        self._shared = shared_buffers(body)
        self.own: dict[Buffer, Buffer] = {}
        self.counts: dict[Buffer, Dim] = {}
        """The group's own buffers, each with its number of elements."""
        for buffer in (x for x in body.buffers if x not in self._shared):
            sizes = [self._tile_size(k) for k, _, _ in _digits(buffer, axes)]
            count = dims.product([*self._wide_shape(buffer)[::2], *sizes])
            self.own[buffer] = temporary(buffer.dtype, (count,))
            self.counts[self.own[buffer]] = count
        self.block = self._block(body.block)

    def _wide_shape(self, buffer: Buffer) -> Shape:
        shape = _shape(buffer, self._body.known_count(buffer), self._axes)
        assert shape is not None
        return shape

    def _tile_size(self, axis: int) -> int:
        return self._size if axis == len(self._axes) - 1 else 1

    def _block(self, block: s.Block) -> s.Block:
        tiled: s.Block = []
        for x in block:
            if isinstance(x, s.Stage):
                tiled += self._by_owners(self._stage(x))
            elif isinstance(x, s.Copy):
                own = self.own[x.buffer]
                tiled.append(copy_stage(own, self.own[x.source], self.counts[own], x.origins))
            else:
                tiled.append(s.with_blocks(x, self._block) if x.blocks else x.renamed(self._find) or x)
        return tiled

    def _find(self, buffer: Buffer) -> Buffer:
        return self.own.get(buffer, buffer)

    def _point(self, extents: Shape, rows: Mapping[int, int]) -> tuple[list[int], Shape, Substitution, Substitution]:
        """The axes that a stage keeps, their extents, and its old point within the group and within the whole.

        `rows` has the row axis that some of the stage's axes are.
        """
        kept = [k for k in range(len(extents)) if k not in rows or self._tile_size(rows[k]) > 1]
        within: dict[dims.Atom, Dim] = {ATOMS[k]: AXES[kept.index(k)] if k in kept else 0 for k in range(len(extents))}
        whole = within | {ATOMS[k]: within[ATOMS[k]] + self.positions[axis].as_dim() for k, axis in rows.items()}
        return kept, tuple(self._rows if k in rows else extents[k] for k in kept), within, whole

    def _own_access(self, access: Access, within: Substitution) -> Access:
        offset = access.offset
        for k, stride, extent in _digits(access.buffer, self._axes):
            outer, inner = split(offset, stride * extent)
            offset = inner + outer * stride * self._tile_size(k)
        return Access(self.own[access.buffer], dims.substitute(offset, within), access.indirect)

    def _stage(self, stage: s.Stage) -> s.Stage:
        rows = {axis.axes[stage]: k for k, axis in enumerate(self._axes) if stage in axis.axes}
        kept, extents, within, whole = self._point(stage.extents, rows)

        def move(access: Access) -> Access:
            if access.buffer in self.own:
                return self._own_access(access, within)
            return access._replace(offset=dims.substitute(access.offset, whole))

        def change(node: e.Expr) -> e.Expr:
            if node.op == "index":
                return e.index(dims.substitute(node.data, whole))
            return e.load(move(node.access)) if node.op == "load" else node

        tiled = replace(stage.rewritten(change, move), extents=extents, serial=tuple(map(kept.index, stage.serial)))
        if (reduction := tiled.reduction) is None:
            return tiled
        reduction = reduction._replace(axes=tuple(kept.index(k) for k in reduction.axes if k in kept))
        if isinstance(reduction.target, Access) and not reduction.axes:
            return replace(tiled, stores=[*tiled.stores, s.Store(reduction.target, reduction.value)], reduction=None)
        return replace(tiled, reduction=reduction)

    def _by_owners(self, stage: s.Stage) -> s.Block:
        """A stage whose stores of what is the same for every row are left to the first group."""
        block: s.Block = []
        for buffer in dict.fromkeys(x.buffer for x in stage.targets if x.buffer in self._shared):
            if self.is_common(buffer):
                block += self.if_first([_writing(stage, buffer, True)], buffer)
                stage = _writing(stage, buffer, False)
        return [*block, stage] if stage.stores or stage.reduction else block

    def _common_positions(self, buffer: Buffer | None) -> list[Variable]:
        pairs = zip(self.positions, self._axes, strict=True)
        return [x for x, axis in pairs if buffer is None or axis.strides.get(buffer, 0) == 0]

    def is_common(self, buffer: Buffer) -> bool:
        """Whether several groups have the same part of a buffer."""
        return bool(self._common_positions(buffer))

    def if_first(self, block: s.Block, buffer: Buffer | None = None) -> s.Block:
        """Statements for the first of all groups, or of those that have the same part of `buffer`."""
        is_first = dims.all_of(*(dims.equal(x.as_dim(), 0) for x in self._common_positions(buffer)))
        return block if is_first is True or not block else [s.If(e.index(is_first), [block, []])]

    @property
    def state(self) -> list[Buffer]:
        """The carried buffers that the group works on a copy of."""
        return [x for x in self._body.carried_buffers if x in self.own]

    def transfer(self, buffer: Buffer, wide: Buffer, is_fetch: bool) -> s.Stage:
        """The stage that copies the group's part of a buffer from `wide`, or to it."""
        shape = self._wide_shape(buffer)
        all_extents, index = domain(shape)
        numbers = [k for k, _, _ in _digits(buffer, self._axes)]
        rows = dict(zip(stage_axes(shape, range(1, len(shape), 2)), numbers, strict=True))
        _, extents, within, whole = self._point(all_extents, rows)
        access = dense(buffer, shape, row_major(len(shape))).at(index)
        own, outer = self._own_access(access, within), Access(wide, dims.substitute(access.offset, whole))
        return s.Stage(extents, [s.Store(own, e.load(outer)) if is_fetch else s.Store(outer, e.load(own))])


def _writing(stage: s.Stage, buffer: Buffer, wanted: bool) -> s.Stage:
    """The part of a stage that writes `buffer`, or the rest."""
    reduction = stage.reduction
    reduces_into = reduction is not None and isinstance(reduction.target, Access) and reduction.target.buffer is buffer
    stores = [x for x in stage.stores if (x.access.buffer is buffer) == wanted]
    return replace(stage, stores=stores, reduction=reduction if reduces_into == wanted else None)
