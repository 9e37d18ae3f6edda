"""Changing an object, and with it those that may be the same or overlap it."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from cudaep._jit.control.flow import branch
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Array, Buffer, Object, Unknown
from cudaep._jit.objects.containers import Columns, Dict, List, LongTuple
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Raised, Refusal, Unsettled, current


def write(target: Object, contents: Any) -> None:
    trace = current()
    aliases = trace.state.aliases.get(target, {})
    same = [target, *(other for other, are_same in aliases.items() if are_same is not None)]
    if isinstance(target, List | Dict) and not all(x.born for x in same):
        raise Refusal("jit cannot change a list or a dict from outside the function; change a copy, and return that")
    if isinstance(target, LongTuple):
        raise Raised("TypeError: a tuple cannot be changed")
    if trace.listed in aliases and isinstance(target, List | Dict):
        raise Unsettled(
            "jit cannot change a list or a dict that is an item of a list that grows or has a computed index; "
            "append a .copy() of it, or use an array"
        )
    target.set(contents)
    for other, are_same in aliases.items():
        if are_same is not None:
            branch(are_same, functools.partial(_follow, other, contents), lambda: None)
        elif isinstance(target, Buffer):
            names = " and ".join(dict.fromkeys(f"`{x.name}`" if x.name else "another array" for x in (target, other)))
            problem = (
                f"{names} may share elements, which line {trace.place.line} changes; "
                "take a .copy() of the view that is kept, or of the array that is appended"
            )
            other.set(Unknown(problem))


def _follow(other: Object, contents: Any) -> None:
    old = other.get()
    other.set(replace(contents, shape=old.shape) if isinstance(old, Tensor) else contents)


def store(array: Array, contents: Tensor) -> None:
    """As `array[...] = contents`, which have its type and shape."""
    write(array.buffer, array.buffer_with(contents))


def hold(owner: List, item: Any) -> None:
    """Note that a list's columns have a copy of what Python's list would refer to."""
    for array in containers.arrays_in(item):
        owner.may_overlap(array.buffer)


def append(owner: List, item: Any) -> None:
    if isinstance(items := owner.contents(), Columns):
        write(owner, items.appended(item := containers.mapped(definite, containers.as_tree(item, is_kept=True))))
        hold(owner, item)
    else:
        write(owner, (*items, item))
