"""Checks that the eager tier makes at once and the compiled tier when they are reached, and their messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudaep._devices.meter import too_large
from cudaep._dtypes import MAX_RANK, DType, describe
from cudaep._errors import Error, OperandError, RunError
from cudaep._graph import MAP
from cudaep._primitives import dims
from cudaep._primitives.backend import Tensor, current
from cudaep._primitives.dims import Dim, Shape, Sym

_NO_SUCH_AXIS = "axis {} is out of range for rank {}"


class Location(NamedTuple):
    """A node, and the trip of each loop around it, outermost first and counted from 0."""

    path: str = ""
    op_type: str = ""
    trips: tuple[tuple[str, int], ...] = ()

    def error(self, problem: str, kind: type[Error] = RunError) -> Error:
        loops = [(loop, int(trip)) for loop, trip in self.trips if loop != MAP]
        trips = "".join(f", trip {trip} of '{loop}'" for loop, trip in loops)
        instance = "".join(f"instance {trip}: " for loop, trip in self.trips if loop == MAP)
        loop, trip = loops[-1] if loops else (None, None)
        message = f"{instance}node '{self.path}' ({self.op_type}){trips}: {problem}"
        return kind(message, node=self.path, loop=loop, trip=trip)


def require(condition: Dim, message: str, *details: Any) -> None:
    """Fail unless `condition` holds. Each `{}` takes a detail: a dimension, a shape, a tensor (its type) or text."""
    if isinstance(condition, Sym):
        current().require(condition, message, details)
    elif not condition:
        raise OperandError(format_message(message, details))


def format_message(message: str, details: Sequence[Any]) -> str:
    return message.format(*(f"[{','.join(map(str, d))}]" if isinstance(d, tuple | list) else d for d in details))


def assume(condition: Dim) -> bool:
    """Whether the caller may rely on a condition that nearly always holds. On False it must work either way.

    Compiled code checks the condition, and if it fails, is compiled again with False as the answer.
    """
    return current().assume(condition) if isinstance(condition, Sym) else bool(condition)


def decide(condition: Dim) -> bool:
    """Whether a condition holds, for a caller whose results have another rank or form if it does.

    Compiled code has the whole operator once for each answer, in the arms of an If.
    """
    return current().decide(condition) if isinstance(condition, Sym) else bool(condition)


def same_dim(a: Dim, b: Dim, message: str, *details: Any) -> Dim:
    """Require two dimensions to be equal, and give the better known."""
    if a == b:
        return a
    require(dims.equal(a, b), message, *details)
    return simpler(a, b)


def simpler(a: Dim, b: Dim) -> Dim:
    """The better known of two equal dimensions: the constant, else the earlier one, which varies less."""
    return min(a, b, key=dims.newest)


def conform(x: Tensor, shape: Sequence[Dim], what: str) -> Tensor:
    """Require `x` to have `shape`, and give it under exactly that shape."""
    wanted: Shape = tuple(shape)
    if x.shape == wanted:
        return x
    fits = x.rank == len(wanted) and dims.all_of(*map(dims.equal, x.shape, wanted))
    require(fits, "expected {} to have shape {}, found {}", what, wanted, x.shape)
    return refine(x, wanted)


def refine(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The tensor under a shape that a check has already shown to equal its own."""
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            x = current().narrow(x, axis, 0, new, 1)
    return x


def check_range(x: Tensor, low: Dim, high: Dim, message: str) -> None:
    """Fail unless every element of an integer tensor is in [low, high]. It never makes the host wait.

    `message` may use `{0}` for an offending value, `{1}` for `low` and `{2}` for `high`.
    """
    if x.size != 0:
        current().check_range(x, low, high, message)


def require_within(limit: float, dtype: DType, shape: Any) -> None:
    """Fail if a tensor of constant shape exceeds the memory limit. An empty one's other axes are still looped over."""
    if (size := math.prod(dim or 1 for dim in shape) * dtype.itemsize) > min(limit, 2**62):
        what = describe(dtype, shape) + (", with 0 counted as 1," if 0 in shape else "")
        raise OperandError(too_large(what, size, limit))


def require_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise OperandError(f"a tensor would have {rank} axes, and the limit is {MAX_RANK}")


def expect_items(count: int) -> None:
    """Fail if a Python list of so many tensors is too long for the tier. Call it before making one."""
    current().expect_items(count)


def normalize_axis(axis: Dim, rank: int) -> int:
    """An axis counted from the front. One that is computed at run time is decided among the few that it can be."""
    if isinstance(axis, Sym):
        require(dims.all_of(axis >= -rank, axis < rank), _NO_SUCH_AXIS, axis, rank)
        axis = next((k for k in range(rank - 1) if decide(dims.equal(axis % rank, k))), rank - 1)
    if not -rank <= axis < rank:
        raise OperandError(_NO_SUCH_AXIS.format(axis, rank))
    return int(axis) % rank


def normalize_axes(axes: Sequence[Dim], rank: int) -> tuple[int, ...]:
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise OperandError(f"the axes {list(result)} name an axis twice")
    return result
