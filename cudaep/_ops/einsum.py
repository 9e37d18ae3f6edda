"""Einsum, as products of two operands at a time, from left to right."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudaep import _primitives as p
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_one_type, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor

Labels = tuple[str, ...]
"""A letter for each axis. The axes under an ellipsis are numbered from its end: ".2", ".1"."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """An operand or a partial product, with a label for each axis."""

    tensor: Tensor
    labels: Labels

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """The axes in the order of `labels`, with a 1 for each label that this term lacks."""
        ordered = p.transpose(self.tensor, [self.labels.index(label) for label in labels if label in self.labels])
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return p.unsqueeze(ordered, missing) if missing else ordered


@operator("Einsum")
def einsum(node: Node, *inputs: Tensor) -> Tensor:
    dtype = expect_one_type(*inputs)
    labels, output = _parse(node.attributes["equation"], tuple(x.rank for x in inputs))
    terms = [_diagonals(_Term(widen(x), names)) for x, names in zip(inputs, labels, strict=True)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 1):
        needed = set(output).union(*labels[position + 1 :])
        result = _multiply(_summed(result, {*needed, *term.labels}), _summed(term, {*needed, *result.labels}), needed)
    return p.cast(_summed(result, output).arranged(output), dtype)


@functools.lru_cache(maxsize=1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise OperandError(f"the equation {equation!r} has {len(texts)} terms, but the node has {len(ranks)} inputs")
    inputs = []
    for text, rank in zip(texts, ranks, strict=True):
        labels = _labels(text, rank - len(text.replace("...", "")))
        if len(labels) != rank:
            raise OperandError(f"the term {text!r} does not fit an input of rank {rank}")
        inputs.append(labels)
    used = [label for labels in inputs for label in labels]
    hidden = len({label for label in used if label.startswith(".")})
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    output = _labels(right, hidden)
    if len(set(output)) != len(output) or not set(output) <= set(used):
        raise OperandError(f"expected each letter of the output {right!r} to occur once there, and in some input")
    return tuple(inputs), output


def _labels(text: str, hidden: int) -> Labels:
    match = _TERM.fullmatch(text)
    if match is None:
        raise OperandError(f"expected letters and at most one ellipsis in a term, found {text!r}")
    before, ellipsis, after = match.groups()
    return (*before, *(f".{k}" for k in range(hidden if ellipsis else 0, 0, -1)), *after)


def _diagonals(term: _Term) -> _Term:
    """The term with each label once."""
    for label in dict.fromkeys(term.labels):
        same = [axis for axis, name in enumerate(term.labels) if name == label]
        if len(same) > 1:
            rest = [axis for axis, name in enumerate(term.labels) if name != label]
            x = p.transpose(term.tensor, same + rest)
            x = p.conform(x, [*[x.shape[0]] * len(same), *x.shape[len(same) :]], f"the axes labelled {label!r}")
            term = _Term(p.gather(x, [p.iota(x.shape[0])] * len(same)), (label, *(term.labels[k] for k in rest)))
    return term


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    gone = [axis for axis, label in enumerate(term.labels) if label not in kept]
    if not gone:
        return term
    return _Term(p.reduce("add", term.tensor, gone), tuple(label for label in term.labels if label in kept))


def _multiply(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    contracted = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not contracted:
        labels = (*a.labels, *columns)
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    a, b = _stretched(a, b), _stretched(b, a)
    left, right = a.arranged(batch + rows + contracted), b.arranged(batch + contracted + columns)
    return _Term(p.dot(left, right, len(batch), len(contracted)), (*batch, *rows, *columns))


def _stretched(term: _Term, other: _Term) -> _Term:
    """The term, broadcast on the axes that it shares with `other`."""
    sizes = dict(zip(other.labels, other.tensor.shape, strict=True))
    shape = p.broadcast_shapes(term.tensor.shape, [sizes.get(label, 1) for label in term.labels])
    return _Term(p.broadcast_to(term.tensor, shape), term.labels)
