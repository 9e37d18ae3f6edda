"""The operators of the nodes that `check_finite` adds to a graph. They are written in primitives, for both tiers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import numpy as np

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, FLOATS, INT32, INT64, ON_HOST
from cudaep._graph import Node, Value
from cudaep._ops.registry import Instrument, Operator
from cudaep._primitives import Datum, HostValue, Tensor, TensorSequence, dims

FLAWS = NAN, INFINITY = "NaN", "an infinity"


def add(
    nodes: list[Node], path: str, function: Callable[..., Any], inputs: Iterable[Value | None], **attributes: Any
) -> Value:
    """Append a node with one of these functions, and give its result."""
    result, operator = Value(path), _operator(function)
    nodes.append(Instrument("check_finite", "", 0, path, tuple(inputs), (result,), attributes, operator=operator))
    return result


@functools.cache
def _operator(function: Callable[..., Any]) -> Operator:
    return Operator(function, tensors_only=False, host_types=ON_HOST)


def zero(node: Node) -> Tensor:
    return p.scalar(0, INT64)


def successor(node: Node, trip: Tensor) -> Tensor:
    return trip + 1


def never(node: Node) -> Tensor:
    return p.constant(False)


def always(node: Node) -> Tensor:
    return p.constant(True)


def require_none(node: Node, x: Datum, before: Datum, result: Datum) -> Tensor:
    """A check that fails at the node's `flaw`."""
    if (found := _flawed(flaw := node.attributes["flaw"], x, result, before)) is not None:
        p.check_range(p.cast(found, INT32), 0, 0, flaw)
    return never(node)


def is_suspect(
    node: Node,
    flag: Tensor,
    shown: Tensor,
    trip: Tensor | None,
    before: Datum,
    result: Datum,
    x: Datum,
    *updates: Datum,
) -> Tensor:
    """Whether the host is to see a sink: for a new NaN, or for any flaw if it is flagged or the trip is the `shown`."""
    flaws = FLAWS[: 1 if node.attributes["takes_infinity"] else None]
    is_flawed = _either(_any(_flawed(flaw, part, result)) for part in updates or [x] for flaw in flaws)
    is_shown = always(node) if trip is None else p.equal(p.reshape(trip, ()), shown)
    return _any(_flawed(NAN, x, result, before)) | (is_flawed & (flag | is_shown))


def has_nan(node: Node, x: Datum) -> Tensor:
    return _any(_flawed(NAN, x))


def any_tainted(node: Node, *data: Any) -> Tensor:
    """Whether some values, which their flags follow, hold anything but given infinities."""
    results, flags = data[: len(data) // 2], data[len(data) // 2 :]
    return _either([*flags, *(has_nan(node, x) for x in results)])


def carried_flag(node: Node, x: Datum, flag_of_start: Tensor | None) -> Tensor:
    """The flag of a carried value at the start of a trip. What earlier trips have added to it has been checked."""
    return never(node) if flag_of_start is None else flag_of_start & _any(_flawed(INFINITY, x))


def flag(node: Node, result: Datum, *data: Any) -> Tensor:
    """The flag of a result, from the operands of its node and then their flags."""
    operands, flags, kind = data[: len(data) // 2], data[len(data) // 2 :], node.attributes["kind"]
    if not _is_float(result):
        return never(node)
    is_inherited = p.where(operands[0], _either(flags[1:2]), _either(flags[2:])) if kind == "where" else _either(flags)
    found = []
    for flaw in FLAWS:
        given = [_flawed(flaw, x) for x in operands]
        is_made = ~_either(map(_any, given) if kind == "any" else given)
        is_opaque = any(isinstance(x, TensorSequence | HostValue) for x in operands)
        if flaw == INFINITY and (is_opaque or not node.attributes["may_make_infinity"]):
            is_made = never(node)
        found.append(_elements(flaw, result) & (is_inherited | is_made))
    return _any(_either(found))


def _is_float(datum: Datum) -> TypeGuard[Tensor]:
    return isinstance(datum, Tensor) and datum.dtype in FLOATS


def _elements(flaw: str, x: Tensor) -> Tensor:
    return p.is_nan(x) if flaw == NAN else p.equal(p.apply("absolute", x), np.inf)


def _flawed(flaw: str, x: Datum, result: Datum = None, before: Datum = None) -> Tensor | None:
    """The elements that have a flaw and did not have it `before`. None if it cannot matter to a Cast's `result`."""
    if not _is_float(x) or _is_float(result) or (flaw == INFINITY and result is not None and result.dtype == BOOL):
        return None
    if not _is_float(before) or before.rank != x.rank:
        return _elements(flaw, x)
    old = _elements(flaw, before)
    for axis, (was, length) in enumerate(zip(before.shape, x.shape, strict=True)):
        if was != length:  # If only at run time they turn out equal, that must make no difference.
            missing = [(0, dims.maximum(length - was, 0) if k == axis else 0) for k in range(x.rank)]
            old = p.narrow(p.pad(old, missing, False), axis, 0, length)
    return _elements(flaw, x) & ~old


def _any(x: Tensor | None) -> Tensor:
    return _either(()) if x is None else p.reduce("maximum", p.cast(x, INT32)) > 0


def _either(conditions: Iterable[Tensor | None]) -> Tensor:
    return functools.reduce(Tensor.__or__, (x for x in conditions if x is not None), p.constant(False))
