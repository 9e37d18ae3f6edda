"""Primitives that read or write at computed positions."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._dtypes import BOOL, FLOAT64, FLOATS, INT64, INTEGERS
from cudaep._errors import OperandError
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim
from cudaep._primitives.elementwise import cast, equal, where
from cudaep._primitives.guards import check_range, conform, normalize_axis, require, require_rank
from cudaep._primitives.movement import broadcast_shapes, full

OUT_OF_RANGE = "index {0} is out of range: expected one in [{1}, {2}]"

_FEW_UPDATES, _FEW_ELEMENTS = 256, 4096


def check_indices(indices: Tensor, length: Dim) -> Tensor:
    """A model's indices as int64, checked to lie in [-length, length). They are then safe to gather or scatter with."""
    if indices.dtype not in INTEGERS:
        raise OperandError(f"expected integer indices, found {indices}")
    indices = cast(indices, INT64)
    # The eager tier runs on past a failed check, which is safe only if there is some element to read.
    require(dims.any_of(length > 0, dims.equal(indices.size, 0)), "an index is out of range: the axis is empty")
    check_range(indices, -length, length - 1, OUT_OF_RANGE)
    return indices


def from_front(indices: Tensor, length: Dim) -> Tensor:
    """Indices of which the negative ones count from the end, as ones that all count from the start."""
    return where(indices < 0, indices + length, indices)


def gather(x: Tensor, indices: Sequence[Tensor], axis: int = 0) -> Tensor:
    """NumPy's `x[:, ..., indices[0], indices[1], ...]`, with the first index on `axis`.

    The int64 indices broadcast against each other, and may be negative. They are not checked: see `check_indices`.
    """
    axis = normalize_axis(axis, x.rank)
    if axis + len(indices) > x.rank:
        raise OperandError(f"{len(indices)} indices from axis {axis} on are too many for {x}")
    shape = (*x.shape[:axis], *broadcast_shapes(*(i.shape for i in indices)), *x.shape[axis + len(indices) :])
    require_rank(len(shape))
    return full(shape, 0, x.dtype) if 0 in shape else current().gather(x, indices, axis, shape)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """ONNX's Gather, checked."""
    axis = normalize_axis(axis, x.rank)
    return gather(x, [check_indices(indices, x.shape[axis])], axis)


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, reduction: str | None = None) -> Tensor:
    """A copy of `x` with `updates` where `gather(x, indices)` reads.

    `reduction` is "add", "multiply", "minimum", "maximum", or "last" for the last update of each element. Without one,
    which duplicate wins is unspecified.
    """
    if len(indices) > x.rank or updates.dtype != x.dtype:
        raise OperandError(f"cannot scatter {updates} into {x} with {len(indices)} indices")
    shape = (*broadcast_shapes(*(i.shape for i in indices)), *x.shape[len(indices) :])
    updates = conform(updates, shape, "the updates")
    if x.dtype == BOOL and reduction not in (None, "last"):
        reduction = "maximum" if reduction in ("add", "maximum") else "minimum"
    if 0 in shape:
        return x
    if reduction == "last" and current().are_distinct(indices, x.shape[: len(indices)]):
        reduction = None
    if reduction == "add" and x.dtype in FLOATS and _are_crowded(updates, x):
        return cast(current().scatter(cast(x, FLOAT64), indices, cast(updates, FLOAT64), reduction), x.dtype)
    return current().scatter(x, indices, updates, reduction)


def _are_crowded(updates: Tensor, x: Tensor) -> bool:
    """Whether elements may take so many updates that they drift, and widening `x` costs little beside the updates."""
    (least, most), size = dims.bounds(updates.size), dims.bounds(x.size)[1]
    return most > _FEW_UPDATES and size <= max(least, _FEW_ELEMENTS)


def nonzero(x: Tensor) -> Tensor:
    """The ascending int64 positions of the elements of a 1-D tensor that are not zero. The eager tier waits."""
    return current().nonzero(x if x.dtype == BOOL else ~equal(x, 0))
