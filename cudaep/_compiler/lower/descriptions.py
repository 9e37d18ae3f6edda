"""Plain descriptions of traced values and checks, which are all that the later phases keep of them."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator
from typing import Any

from cudaep._compiler import program
from cudaep._compiler.program import RUN_TIME, SequenceSpec, Spec, TensorSpec, UnionSpec
from cudaep._compiler.trace import forms
from cudaep._compiler.trace.ir import Check, TaggedUnion, Traced
from cudaep._primitives import RaggedSequence, StackedSequence, Sym, Tensor, TensorSequence


def spec_of(datum: Traced) -> Spec:
    """The type of a traced value."""
    items = tuple(
        TensorSpec(x.dtype, tuple(d if isinstance(d, int) else RUN_TIME for d in x.shape)) for x in forms.leaves(datum)
    )
    if isinstance(datum, TaggedUnion):
        return UnionSpec(items[0], tuple(map(spec_of, datum.members)))
    if isinstance(datum, RaggedSequence):
        return SequenceSpec(datum.dtype, items, ragged=datum.shapes)
    if isinstance(datum, TensorSequence):
        return SequenceSpec(datum.dtype, items, isinstance(datum, StackedSequence))
    return items[0] if items else None


def describe_check(check: Check) -> program.Check:
    """What to say when a check fails."""
    return program.Check(check.path, check.op_type, tuple(str(loop.path) for loop in check.loops), _problem(check))


def _problem(check: Check) -> tuple[str | int, ...] | None:
    """A check's message, worded as the eager tier words it, with gaps for what only the run knows."""
    if check.message is None:
        return None
    numbers, unnumbered = itertools.count(), itertools.count()

    def pieces(detail: Any) -> Iterator[str | int]:
        if isinstance(detail, Tensor):
            yield str(detail.dtype)
            yield from pieces(detail.shape)
        elif isinstance(detail, tuple | list):
            yield "["
            for k, dim in enumerate(detail):
                yield from [","] if k else []
                yield from pieces(dim)
            yield "]"
        else:
            yield next(numbers) if isinstance(detail, Sym) else str(detail)

    details, problem = [list(pieces(detail)) for detail in check.details], list[str | int]()
    for text, field, _, _ in string.Formatter().parse(check.message):
        problem += [text] if field is None else [text, *details[int(field) if field else next(unnumbered)]]
    return tuple(problem)
