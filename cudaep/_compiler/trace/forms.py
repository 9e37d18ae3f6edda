"""Values as lists of tensors, and the common form of two values that a loop or an If must join."""

from __future__ import annotations

from collections.abc import Sequence

from cudaep._compiler.trace import views
from cudaep._compiler.trace.builder import Builder
from cudaep._compiler.trace.ir import Op, traced
from cudaep._errors import UncompilableError
from cudaep._primitives import Datum, ListSequence, Shape, StackedSequence, TensorSequence


def leaves(datum: Datum) -> list[Op]:
    """The tensors that a value is made of."""
    if isinstance(datum, StackedSequence):
        return [traced(datum.rows)]
    if isinstance(datum, TensorSequence):
        return [traced(item) for item in datum.items()]
    return [] if datum is None else [traced(datum)]


def all_leaves(data: Sequence[Datum]) -> list[Op]:
    """The tensors of several values, in order."""
    return [leaf for datum in data for leaf in leaves(datum)]


def rebuild(like: Datum, tensors: Sequence[Op]) -> Datum:
    """A value of the same form as `like`, made of other tensors."""
    if isinstance(like, StackedSequence):
        return StackedSequence(tensors[0])
    if isinstance(like, TensorSequence):
        return ListSequence(like.dtype, tensors)
    return None if like is None else tensors[0]


def same(a: Datum, b: Datum) -> bool:
    return type(a) is type(b) and leaves(a) == leaves(b)


def match(builder: Builder, datum: Datum, other: Datum, what: str) -> Datum:
    """The value in a form that can hold `other` too: sequences of different lengths are stacked."""
    if isinstance(datum, TensorSequence) and isinstance(other, TensorSequence) and datum.dtype == other.dtype:
        if isinstance(datum, ListSequence) and not (isinstance(other, ListSequence) and other.length == datum.length):
            if datum.length:
                return datum.stacked()
            element = leaves(other)[0].shape[isinstance(other, StackedSequence) :]
            shape: Shape = (0, *(dim if builder.is_visible(dim) else 0 for dim in element))
            return StackedSequence(views.empty(builder, datum.dtype, shape))
    elif type(datum) is not type(other) or isinstance(datum, TensorSequence):
        raise _differs(what, datum, other)
    return datum


def paired(a: Datum, b: Datum, what: str) -> list[tuple[Op, Op]]:
    """The tensors of two matched values, side by side."""
    pairs = list(zip(leaves(a), leaves(b), strict=True))
    for x, y in pairs:
        if (x.dtype, x.rank) != (y.dtype, y.rank):
            raise _differs(what, x, y)
    return pairs


def _differs(what: str, a: Datum, b: Datum) -> UncompilableError:
    first, second = ("an empty optional" if datum is None else repr(datum) for datum in (a, b))
    return UncompilableError(f"{what} changes its type or rank, between {first} and {second}")
