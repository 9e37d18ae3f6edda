"""`Union`, a value that is None, a string or unbound on some paths, and the placeholders that go with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cudaep._jit.objects.arrays import Unknown, buffer_of
from cudaep._jit.tensors.tensor import Tensor, equal, require
from cudaep._jit.trace import Place, Raised, Refusal, current


@dataclass(frozen=True)
class Missing:
    """The lack of a value."""

    kind: str


UNBOUND = Missing("unbound")
UNUSED = Missing("unused")
"""What no path reads, such as the result of a function that has not returned. Any value may take its place."""


@dataclass(frozen=True, eq=False)
class Union:
    """One of some `constants`, or the `other` value if `tag` is 0."""

    tag: Tensor
    constants: frozenset[Any]
    other: Any

    def holds(self, constant: Any) -> Tensor | bool:
        return constant in self.constants and equal(self.tag, tag_of(constant))


@dataclass(frozen=True)
class FirstTrip(Unknown):
    """What a variable holds before a `loop`, if the trips give it another type. Without one, before an `if` does."""

    loop: Place | None
    is_at_head: bool = False
    """Whether the next trip may meet it. If that reads it, the trip is peeled."""
    number: Any = None
    """The constant, if it is one that becomes an array, as the start of a sum does."""


def is_alternative(value: Any) -> bool:
    """Whether a union holds a value among its constants."""
    return value is None or value is UNBOUND or isinstance(value, str | FirstTrip)


def tag_of(constant: Any) -> int:
    tags = current().tags
    return tags.setdefault(constant, len(tags) + 1)


def bound(value: Any, name: str) -> Any:
    """A variable's value, checked to be there."""
    unbound = f"UnboundLocalError: `{name}` has no value yet"
    if value is UNBOUND:
        raise Raised(unbound)
    if isinstance(value, Unknown):
        raise value.refusal()
    if isinstance(value, Tensor) and (stand_in := buffer_of(value)):
        stand_in.contents()  # It refuses if the array has been changed.
    if not isinstance(value, Union):
        return value
    absent = [x for x in value.constants if isinstance(x, Missing | FirstTrip)]
    for each in sorted(absent, key=tag_of):
        require(~equal(value.tag, tag_of(each)), _why_absent(each) if isinstance(each, FirstTrip) else unbound)
    rest = value.constants.difference(absent)
    if len(rest) + (value.other is not UNUSED) > 1:
        return Union(value.tag, rest, value.other)
    return next(iter(rest)) if rest else bound(value.other, name)


def _why_absent(first: FirstTrip) -> str:
    """The error for a run that reads a variable before it has its type. It raises if any run is likely to."""
    trace = current()
    if (first.is_at_head and first.loop in trace.loops) or (first.loop is None and first not in trace.accumulated):
        raise first.refusal()
    return f"{'no trip has made it an array' if first.loop is None else 'the loop made no trip'}, and {first.problem}"


def definite(value: Any) -> Any:
    """An operand, checked to be no None or string."""
    if isinstance(value := bound(value, "an item"), Union):
        listed = " or ".join(sorted(map(repr, value.constants)))
        if value.other is UNUSED and any(value.constants):
            raise Refusal(f"jit cannot compute with a value that may be {listed}; test it with ==", value.tag.value)
        require(value.other is not UNUSED and equal(value.tag, 0), f"TypeError: an operand is {listed}")
        return bound(value.other, "an item") if isinstance(value.other, Tensor) else value.other
    return value
