"""The typical values of the integer inputs that a model makes shapes of, as `numpy.zeros(n)` does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudaep._dtypes import INT64
from cudaep._graph import Graph

_SHAPE_OPERANDS = {"ConstantOfShape": slice(1), "Expand": slice(1, 2), "Range": slice(2), "Tile": slice(1, 2)}
_LEAST = 128
"""A smaller size is taken for the default, so that such runs all share one program in the code cache."""


def number_name(position: int) -> str:
    """What a request's `sizes` call the value of an input."""
    return f"number {position}"


def typical_numbers(graph: Graph, inputs: Sequence[object]) -> dict[str, int]:
    """More entries for a request's `sizes`. Without them, a GPU would give one block to an array of any size."""
    numbers = {k: x for k, x in enumerate(inputs) if isinstance(x, np.ndarray) and (x.dtype, x.shape) == (INT64, ())}
    if not (large := {k: int(x) for k, x in numbers.items() if _LEAST <= x < 2**31}):
        return {}
    sizing = {x for node in graph.walk() for x in node.inputs[_SHAPE_OPERANDS.get(node.op_type, slice(0))]}
    for node in reversed(list(graph.walk())):
        if node.op_type not in ("Shape", "Size") and not sizing.isdisjoint(node.outputs):
            sizing.update(node.inputs)
    return {number_name(k): 1 << (n - 1).bit_length() for k, n in large.items() if graph.inputs[k] in sizing}
