"""Gathers and scatters."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import choice, expect_one_type, expect_rank, replaced
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims

# ONNX forbids repeated indices without a reduction, but exporters write them for `x[i] = v`, where the last wins.
_REDUCTIONS = {"none": "last", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _scatter(node: Node, x: Tensor, indices: list[Tensor], updates: Tensor, are_distinct: bool = False) -> Tensor:
    reduction = choice(node, "reduction", [*_REDUCTIONS, "mean"], "none")
    if reduction != "mean":
        return p.scatter(x, indices, updates, None if are_distinct and reduction == "none" else _REDUCTIONS[reduction])
    if expect_one_type(x, updates) == BOOL:
        raise OperandError(f"expected numbers to take the mean of, found {x}")
    # The sum may overflow the type where the mean does not.
    wide = FLOAT64 if x.dtype in FLOATS else UINT64 if x.dtype == UINT64 else INT64
    total = p.scatter(p.cast(x, wide), indices, p.cast(updates, wide), "add")
    count = p.scatter(p.full(x.shape, 1, wide), indices, p.full(updates.shape, 1, wide), "add")
    if wide != FLOAT64:
        total = total - p.apply("remainder", total, count)  # Integers round down, not towards zero.
    return p.cast(total / count, x.dtype)


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return p.take(x, indices, node.attributes["axis"])


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return p.gather(x, _element_indices(x, indices, node.attributes["axis"]))


@operator("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = node.attributes["axis"]
    return _scatter(node, x, _element_indices(x, indices, axis), updates, are_distinct=indices.shape[axis] == 1)


def _element_indices(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    axis = p.normalize_axis(axis, x.rank)
    expect_rank(indices, x.rank, "the indices")
    fits = dims.all_of(*(indices.shape[k] <= x.shape[k] for k in range(x.rank) if k != axis))
    p.require(fits, "indices of shape {} reach outside data of shape {}", indices.shape, x.shape)
    return coordinates(p.check_indices(indices, x.shape[axis]), axis)


def coordinates(indices: Tensor, axis: int) -> list[Tensor]:
    """One index for each axis: `indices` on `axis`, and each element's own position on the others."""
    return [indices if k == axis else p.positions(indices.shape, k) for k in range(indices.rank)]


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch = node.attributes.get("batch_dims", 0)
    if not 0 <= batch < min(x.rank, indices.rank):
        raise OperandError(f"expected batch_dims to be below the ranks of {x} and {indices}, found {batch}")
    # As in onnxruntime, one batch of data may serve every batch of indices.
    x = p.broadcast_to(x, [*indices.shape[:batch], *x.shape[batch:]])
    leading = [p.positions(indices.shape[:-1], axis) for axis in range(batch)]
    columns = _columns(x, indices, batch)
    if not columns:
        return p.gather(p.unsqueeze(x, [batch]), [*leading, p.full(indices.shape[:-1], 0, INT64)])
    return p.gather(x, leading + columns)


@operator("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    expect_rank(indices, 1, "the indices", or_more=True)
    columns = _columns(x, indices, 0)
    if not columns:
        whole = [p.full(indices.shape[:-1], 0, INT64)]
        return p.squeeze(_scatter(node, p.unsqueeze(x, [0]), whole, updates), [0])
    return _scatter(node, x, columns, updates)


def _columns(x: Tensor, indices: Tensor, first: int) -> list[Tensor]:
    """The tuples on the last axis of `indices`, as one checked index for each axis of `x` from `first` on."""
    width = int(indices.shape[-1])
    if first + width > x.rank:
        raise OperandError(f"expected tuples of at most {x.rank - first} indices into {x}, found {width}")
    return [p.check_indices(p.pick(indices, -1, k), x.shape[first + k]) for k in range(width)]


@operator("TensorScatter")
def tensor_scatter(node: Node, cache: Tensor, update: Tensor, write_indices: Tensor | None = None) -> Tensor:
    axis = p.normalize_axis(node.attributes["axis"], cache.rank)
    p.require(axis > 0, "expected a sequence axis other than 0, which is the batch")
    expect_rank(update, cache.rank, "the update")
    count, room = update.shape[axis], cache.shape[axis]
    update = p.conform(update, replaced(cache.shape, axis, count), "the update")
    p.require(count <= room, "an update of length {} does not fit a cache of length {}", count, room)
    leading = update.shape[: axis + 1]
    indices = [p.positions(leading, k) for k in range(axis + 1)]
    circular = choice(node, "mode", ("linear", "circular")) == "circular"
    if write_indices is not None:
        starts = p.cast(p.conform(write_indices, leading[:1], "write_indices"), INT64)
        target = indices[axis] + p.unsqueeze(starts, range(1, axis + 1))
        if not circular:
            p.check_range(starts, 0, room - count, "write index {0} is out of range: expected one in [{1}, {2}]")
        indices[axis] = p.apply("remainder", target, dims.maximum(room, 1))
    return p.scatter(cache, indices, update)
