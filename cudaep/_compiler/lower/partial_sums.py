"""Splitting a product's depth, where its result alone has too few parts to occupy a GPU.

Each part of the depth gets a result of its own, and a second stage adds those in order. So no sum depends on timing.
"""

from __future__ import annotations

import functools
import math

from cudaep._compiler.lower import expressions as e
from cudaep._compiler.lower import libraries, matrix_vector
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.fusion import merge_stages
from cudaep._compiler.lower.places import dense, order_of, temporary
from cudaep._primitives import Dim, Shape, dims

_WORTH_SPLITTING, _LEAST_PART = 1 << 16, 1 << 14
"""In bytes that one block must read. The first takes about as long as the barrier that a split may cost."""

_TILE_SIDE = 32
_ALIGNED = 16
_MOST_UNROLLED = 8
"""So many parts are added by a map, which the result's reader can take in."""


def split_products(block: s.Block, strategy: str, multiprocessors: int) -> None:
    """Split the deep products of a block, at every depth of its loops and branches."""
    if strategy not in ("grid", "staged"):
        return
    edited: s.Block = []
    for statement in block:
        for inner in statement.blocks if isinstance(statement, s.While | s.If) else ():
            split_products(inner, strategy, multiprocessors)
        stage = s.stage_of(statement)
        is_called = strategy == "staged" and isinstance(statement, s.Call) and libraries.suits_cublas(statement)
        parts = 1 if stage is None or is_called else _parts(stage, multiprocessors)
        edited += _split(stage, parts) if stage is not None and parts > 1 else [statement]
    if len(edited) > len(block):
        block[:] = edited
        merge_stages(block)


def _parts(stage: s.Stage, multiprocessors: int) -> int:
    """Into how many parts a stage's depth should go."""
    reduction = stage.reduction
    if reduction is None or stage.stores or len(reduction.axes) != 1 or not isinstance(reduction.target, e.Access):
        return 1
    depth, found = stage.extents[reduction.axes[0]], matrix_vector.find(stage, multiprocessors)
    if not isinstance(depth, int) or not (found or reduction.is_product):
        return 1
    # The result has so many `pieces`, for each of which a block reads `width` bytes at every step of the depth.
    if found is None:
        outputs = math.prod(map(e.magnitude, stage.extents)) // max(depth, 1)
        pieces, width, together = -(-outputs // _TILE_SIDE**2), _TILE_SIDE * reduction.value.dtype.itemsize, 1
    else:
        itemsize = found.matrix.buffer.dtype.itemsize
        width, together = (itemsize, 1) if found.lies_along_depth else (matrix_vector.SECTOR_BYTES, 4)
        pieces = -(-found.size(*found.batch, found.columns) * itemsize // width)
    if not 0 < pieces * (1 if found else 2) < multiprocessors or depth * width < _WORTH_SPLITTING:
        return 1
    most = min(depth * width // _LEAST_PART, -(-together * multiprocessors // pieces), multiprocessors)

    def merit(parts: int) -> tuple[int, bool, int]:
        return -(multiprocessors % parts), depth % (parts * _ALIGNED) == 0, parts

    return max(range(max(most // 2, min(most, 2)), most + 1), key=merit)


def _split(stage: s.Stage, parts: int) -> s.Block:
    """The stages of equal parts, of what is left of the depth, and of their sum."""
    reduction = stage.reduction
    assert reduction is not None and isinstance(reduction.target, e.Access)
    (axis,), target, dtype = reduction.axes, reduction.target, reduction.value.dtype
    depth, kept = int(stage.extents[axis]), [k for k in range(len(stage.extents)) if k != axis]
    length = depth // (parts * _ALIGNED) * _ALIGNED
    shape, order = tuple(stage.extents[k] for k in kept), order_of([target.stride(k) for k in kept])
    statements: s.Block = []

    def multiply(start: Dim, extent: int, count: Shape) -> e.Access:
        """Add the product of `extent` terms from `start`. Its result is given as the stage of the sum reads it."""
        buffer, outer = temporary(dtype, (*shape, *count)), range(len(kept), len(kept) + len(count))
        place = dense(buffer, (*shape, *count), (*outer, *order))
        own = place.at([*(e.AXES[k] for k in kept), *(e.AXES[k + 1] for k in outer)])
        moved = stage.rewritten(functools.partial(e.moved, {e.ATOMS[axis]: e.AXES[axis] + start}), lambda _: own)
        extents = (*stage.extents[:axis], extent, *stage.extents[axis + 1 :], *count)
        part = s.Stage(extents, reduction=moved.reduction, origins=stage.origins)
        statements.extend([s.Reserve(buffer, (*shape, *count)), libraries.gemm(part) or part])
        return place.at(e.AXES[: len(kept) + len(count)])

    def add(a: e.Expr, b: e.Expr) -> e.Expr:
        return e.apply("add", dtype, a, b)

    each = multiply(e.AXES[len(stage.extents)] * length, length, (parts,))
    rest = [e.load(multiply(parts * length, depth - parts * length, ()))] if depth > parts * length else []
    renumbered = {e.ATOMS[old]: e.AXES[new] for new, old in enumerate(kept)}
    result = target._replace(offset=dims.substitute(target.offset, renumbered))
    if parts <= _MOST_UNROLLED:
        terms = [e.moved({e.ATOMS[len(kept)]: k}, e.load(each)) for k in range(parts)]
    else:
        total = dense(temporary(dtype, shape), shape, order).at(e.AXES[: len(kept)])
        adding = s.Reduction("add", (len(kept),), e.load(each), total)
        statements += [s.Reserve(total.buffer, shape), s.Stage((*shape, parts), (), adding, origins=stage.origins)]
        terms = [e.load(total)]
    value = e.apply("cast", result.buffer.dtype, functools.reduce(add, terms + rest))
    statements.append(s.Stage(shape, [s.Store(result, value)], origins=stage.origins))
    return statements
