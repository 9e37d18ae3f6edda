"""Blocked summation of floats: short runs of terms in their own type, and the runs' totals in double.

One running total would round each term to its own, ever coarser spacing, and in the end stop noticing them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudaep._compiler.emit.nest import Axis, Lines, Nest, braced, counting
from cudaep._compiler.lower.matrix_vector import LONGEST_UNBLOCKED
from cudaep._primitives import dims

RUN = LONGEST_UNBLOCKED // 2
"""The terms that one total takes before it is set aside."""


def most_terms(axes: Sequence[Axis]) -> int:
    """The most points that some axes can have."""
    return math.prod(dims.bounds(axis.extent)[1] for axis in axes)


def is_blocked(nest: Nest, totals: int = 1) -> bool:
    """Whether the stage is a float sum that may be too long for so many running totals."""
    return nest.is_float_sum and most_terms(nest.reduced) > totals * LONGEST_UNBLOCKED


def in_runs(
    nest: Nest, axes: Sequence[Axis], body: Lines, run: Callable[[Lines], Lines], terms: int = 1, step: int = 1
) -> Lines:
    """The loops over `axes`, cut into runs. `run` puts the start and the end of a run around that run's loops.

    `body` adds `terms` to each total, and takes `step` points of the last axis.
    """
    *outer, axis = axes
    extent, passes = nest.extent(axis), -(-most_terms([axis]) // step)
    if outer and terms * passes <= RUN:
        return in_runs(nest, outer, braced(counting(axis.name, extent, step=step), body), run, terms * passes)
    span = max(RUN // max(terms, 1), 1) * step
    loop = braced(counting(axis.name, f"minimum({extent}, run + {span})", "run", step), body)
    return nest.within(outer, braced(counting("run", extent, step=span), run(loop)))
