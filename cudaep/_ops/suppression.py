"""NonMaxSuppression."""

from __future__ import annotations

import math

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import INT64
from cudaep._graph import Node
from cudaep._ops.operands import expect_floats, expect_rank, flattened, read_single, single, widen
from cudaep._ops.registry import operator
from cudaep._ops.selection import unravel
from cudaep._primitives import Dim, Tensor, dims

_OUT = -math.inf
"""The score of a box that is selected, suppressed or below the threshold."""


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    max_output: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
) -> Tensor:
    expect_floats(boxes)
    expect_floats(scores)
    expect_rank(scores, 3, "the scores")
    batch, classes, candidates = scores.shape
    geometry = _geometry(widen(p.conform(boxes, [batch, candidates, 4], "the boxes")), node)
    limit = 0 if max_output is None else read_single(max_output, "max_output_boxes_per_class")
    rounds = dims.minimum(dims.maximum(limit, 0), candidates)
    overlap = 0.0 if iou_threshold is None else widen(single(iou_threshold, "iou_threshold"))
    if isinstance(overlap, Tensor):
        valid = (overlap >= 0) & (overlap <= 1)
        p.check_range(p.cast(valid, INT64), 1, 1, "expected an iou_threshold in [0, 1]")
    image, position = p.positions(scores.shape, 0), p.positions(scores.shape, 2)
    everyone = [p.unsqueeze(values, [1]) for values in geometry]

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        """Select the best remaining box of every image and class."""
        remaining, selected = state
        best = p.argreduce("maximum", remaining, 2)
        found = p.gather(remaining, [p.positions(best.shape, 0), p.positions(best.shape, 1), best]) > _OUT
        selected = p.scatter(selected, [p.scalar(index, INT64)], p.where(found, best, -1))
        best = p.unsqueeze(best, [2])
        winner = [p.gather(values, [image, best]) for values in geometry]
        gone = (_intersection_over_union(winner, everyone) > overlap) | p.equal(position, best)
        return [p.where(gone, _OUT, remaining), selected]

    def exhausted(state: list[Tensor]) -> Tensor:
        return p.reduce("maximum", state[0]) <= _OUT

    start = [_eligible(widen(scores), score_threshold), p.full([rounds, batch, classes], -1, INT64)]
    selected = flattened(p.move_axis(p.repeat(rounds, step, start, until=exhausted)[1], 0, 2))
    slots = p.nonzero(selected >= 0)
    return p.stack([*unravel(slots, [batch, classes, rounds])[:2], p.gather(selected, [slots])], 1)


def _eligible(scores: Tensor, threshold: Tensor | None) -> Tensor:
    if threshold is not None:
        return p.where(scores > widen(single(threshold, "score_threshold")), scores, _OUT)
    # Without a threshold, a score of minus infinity still competes.
    return p.where(p.is_nan(scores), _OUT, p.maximum(scores, float(np.finfo(scores.dtype).min)))


def _geometry(boxes: Tensor, node: Node) -> list[Tensor]:
    """Each box's two lower bounds, two upper bounds and area, all [batch, candidates]."""
    a, b, c, d = (p.pick(boxes, 2, k) for k in range(4))
    if node.attributes["center_point_box"]:
        top, left, bottom, right = b - d * 0.5, a - c * 0.5, b + d * 0.5, a + c * 0.5
    else:
        top, left, bottom, right = p.minimum(a, c), p.minimum(b, d), p.maximum(a, c), p.maximum(b, d)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _intersection_over_union(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """The overlap of boxes. Two without area give NaN, which exceeds no threshold."""
    height, width = (p.maximum(p.minimum(a[k + 2], b[k + 2]) - p.maximum(a[k], b[k]), 0) for k in (0, 1))
    shared = height * width
    return shared / (a[4] + b[4] - shared)
