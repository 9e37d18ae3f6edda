"""Values as lists of tensors, and the common form of two values that a loop or an If must join."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cudaep import _primitives as p
from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import PACK_LIMIT, Op, TaggedUnion, Traced, sources, traced
from cudaep._dtypes import INT64
from cudaep._errors import UncompilableError
from cudaep._primitives import Datum, Dim, ListSequence, RaggedSequence, StackedSequence, Tensor, TensorSequence, dims

_MOST_MEMBERS = 5
"""A value that can have more ranks than this is taken to gain one on every trip."""

_Kind = tuple[int, str, int]
"""What tells the members of a union apart, and orders them: nothing, a tensor or a sequence, the type, and the rank."""


def leaves(datum: Traced) -> list[Op]:
    """The tensors that a value is made of."""
    if isinstance(datum, TaggedUnion):
        return [datum.marker, *all_leaves(datum.members)]
    if isinstance(datum, StackedSequence):
        return [traced(datum.rows)]
    if isinstance(datum, RaggedSequence):
        return [traced(datum.elements), traced(datum.table)]
    if isinstance(datum, TensorSequence):
        return [traced(item) for item in datum.items()]
    return [] if datum is None else [traced(datum)]


def all_leaves(data: Sequence[Traced]) -> list[Op]:
    """The tensors of several values, in order."""
    return [leaf for datum in data for leaf in leaves(datum)]


def rebuild(like: Traced, tensors: Sequence[Op]) -> Traced:
    """A value of the same form as `like`, made of other tensors."""
    each = iter(tensors)
    if isinstance(like, TaggedUnion):
        return union(next(each).shape[0], [_rebuilt(x, each) for x in like.members])
    return _rebuilt(like, each)


def _rebuilt(like: Datum, tensors: Iterator[Op]) -> Datum:
    if isinstance(like, StackedSequence):
        return StackedSequence(next(tensors))
    if isinstance(like, RaggedSequence):
        return RaggedSequence(next(tensors), next(tensors), like.shapes)
    if isinstance(like, TensorSequence):
        return ListSequence(like.dtype, [next(tensors) for _ in like.items()])
    return None if like is None else next(tensors)


def structure(datum: Traced) -> tuple[object, ...]:
    """All of a value's form but its tensors' dimensions."""
    if isinstance(datum, TaggedUnion):
        return tuple(map(structure, datum.members))
    shapes = datum.shapes if isinstance(datum, RaggedSequence) else None
    return type(datum), _kind(datum), tuple(x.rank for x in leaves(datum)), shapes


def same(a: Traced, b: Traced) -> bool:
    return structure(a) == structure(b) and leaves(a) == leaves(b)


def union(tag: Dim, members: Sequence[Datum]) -> TaggedUnion:
    return TaggedUnion(traced(p.full((tag, 0), 0, INT64)), tuple(members))


def position(builder: Builder, value: TaggedUnion) -> int:
    """Which member a union is. It must be called under `trace_cases`."""
    last = len(value.members) - 1
    return next((k for k in range(last) if builder.decide(value.holds(k))), last)


def member(builder: Builder, value: Traced) -> Datum:
    """The value, or of a union the member that it is. It must be called under `trace_cases`."""
    return value.members[position(builder, value)] if isinstance(value, TaggedUnion) else value


def narrowed(builder: Builder, value: Traced) -> Traced:
    """The value, or of a union the member that the branches around show it to be."""
    if not isinstance(value, TaggedUnion):
        return value
    answers = [builder.answer(value.holds(k)) for k in range(len(value.members))]
    possible = [k for k, answer in enumerate(answers) if answer or (answer is None and True not in answers)]
    return value.members[possible[0]] if len(possible) == 1 else value


def match(builder: Builder, datum: Traced, other: Traced, what: str) -> Traced:
    """The value in a form that can hold `other` too. `other` gets the same form from the opposite call."""
    own, others = _by_kind(datum), _by_kind(other)
    kinds = sorted(own | others)
    if len(kinds) > _MOST_MEMBERS:
        first, last = (_spelled((others | own)[kind]) for kind in (kinds[0], kinds[-1]))
        raise UncompilableError(f"{what} changes its type or rank in too many ways, between {first} and {last}")
    members = [
        _widened(builder, own[x], others.get(x)) if x in own else _placeholder(builder, others[x]) for x in kinds
    ]
    if len(members) == 1:
        return members[0]
    if isinstance(datum, TaggedUnion) and len(own) == len(kinds):
        return TaggedUnion(datum.marker, tuple(members))
    return union(_tag(datum, kinds), members)


def tag_among(datum: Traced, wider: TaggedUnion) -> Dim:
    """The tag that a value has in the form of a union that can hold it."""
    return _tag(datum, list(_by_kind(wider)))


def paired(a: Traced, b: Traced) -> list[tuple[Op, Op]]:
    """The tensors of two matched values, side by side."""
    return list(zip(leaves(a), leaves(b), strict=True))


def _kind(datum: Datum) -> _Kind:
    if datum is None:
        return 0, "", 0
    return (1, datum.dtype.name, datum.rank) if isinstance(datum, Tensor) else (2, datum.dtype.name, 0)


def _by_kind(value: Traced) -> dict[_Kind, Datum]:
    return {_kind(x): x for x in (value.members if isinstance(value, TaggedUnion) else [value])}


def _tag(value: Traced, kinds: list[_Kind]) -> Dim:
    if not isinstance(value, TaggedUnion):
        return kinds.index(_kind(value))
    if len(kinds) == len(value.members):
        return value.tag
    first, *rest = (kinds.index(_kind(x)) for x in value.members)
    return first + sum(value.holds(k) * (tag - first) for k, tag in enumerate(rest, 1))


def _widened(builder: Builder, datum: Datum, other: Datum) -> Datum:
    """A sequence in the first form that can hold `other` too: a list, then stacked, then ragged."""
    if not (isinstance(datum, TensorSequence) and isinstance(other, TensorSequence)):
        return datum
    if isinstance(datum, ListSequence) and structure(datum) == structure(other):
        return datum
    own, others = datum.item_shapes(), other.item_shapes()
    is_ragged = isinstance(datum, RaggedSequence) or isinstance(other, RaggedSequence)
    if is_ragged or max(len(own), len(others)) > 1 or len(set(map(len, [*own, *others]))) > 1:
        return datum.ragged(others)
    if not isinstance(datum, ListSequence):
        return datum
    if datum.length:
        return datum.stacked()
    element: Any = others[0]
    return StackedSequence(
        views.empty(builder, datum.dtype, (0, *(x if builder.is_visible(x) else 0 for x in element)))
    )


def placeholder(builder: Builder, like: Traced) -> Traced:
    """A value of the form of `like` that nothing reads."""
    if isinstance(like, TaggedUnion):
        return union(0, [_placeholder(builder, x) for x in like.members])
    return _placeholder(builder, like)


def _placeholder(builder: Builder, like: Datum) -> Datum:
    """It keeps the dimensions that are constant or the inputs', so that they stay so. Others may have no value here."""
    if isinstance(like, TensorSequence) and not isinstance(like, ListSequence):
        return _widened(builder, ListSequence(like.dtype), like)

    def unread(x: Op) -> Op:
        if x.count <= PACK_LIMIT:
            return builder.constant(np.zeros(tuple(map(int, x.shape)), x.dtype))
        return views.empty(builder, x.dtype, tuple(dim if _is_given(dim) else 0 for dim in x.shape))

    return _rebuilt(like, map(unread, leaves(like)))


def _is_given(dim: Dim) -> bool:
    return dims.bounds(dim)[0] >= 0 and all(x.kind == "input_dim" for x in sources([dim]))


def _spelled(datum: Datum) -> str:
    return "an empty optional" if datum is None else repr(datum)
