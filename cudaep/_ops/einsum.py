"""Einsum, as products of two operands at a time, in the cheapest order."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cudaep import _primitives as p
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.operands import expect_one_type, widen
from cudaep._ops.registry import operator
from cudaep._primitives import Tensor, dims

Labels = tuple[str, ...]
"""A letter for each axis. The axes under an ellipsis are numbered from its end: ".2", ".1"."""

Sizes = tuple[tuple[str, int], ...]
Pair = tuple[int, int]

_TYPICAL_LENGTH = 256
"""What a length that is known only at run time counts as."""

_MOST_SEARCHED, _MOST_CANDIDATES = 5, 16
"""Every order of so many terms is tried. Until so few are left, the cheapest product among the first ones goes next."""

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
    for first, second in _order(tuple(map(_sizes, terms)), output) if len(terms) > 2 else [(0, 1)] * (len(terms) - 1):
        b, a = terms.pop(second), terms.pop(first)
        needed = set(output).union(*(term.labels for term in terms))
        terms.insert(0, _multiply(_summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels}), needed))
    return p.cast(_summed(terms[0], output).arranged(output), dtype)


def _sizes(term: _Term) -> Sizes:
    lengths = (max(low, min(high, _TYPICAL_LENGTH)) for low, high in map(dims.bounds, term.tensor.shape))
    return tuple(zip(term.labels, lengths, strict=True))


@functools.lru_cache(maxsize=1024)
def _order(terms: tuple[Sizes, ...], output: Labels) -> list[Pair]:
    """The positions of the two terms of each product, whose result then goes first."""
    order: list[Pair] = []
    remaining = list(map(dict, terms))
    while len(remaining) > _MOST_SEARCHED:
        _, pair, remaining = min(_products(remaining, output), key=lambda product: product[0])
        order.append(pair)
    return order + _cheapest(remaining, output)[1]


def _cheapest(terms: list[dict[str, int]], output: Labels) -> tuple[int, list[Pair]]:
    """The least cost of all the products, and their order. A tie goes to the order of the equation."""
    plans = []
    for cost, pair, remaining in _products(terms, output):
        more, order = _cheapest(remaining, output)
        plans.append((cost + more, [pair, *order]))
    return min(plans, default=(0, []))


def _products(terms: list[dict[str, int]], output: Labels) -> Iterator[tuple[int, Pair, list[dict[str, int]]]]:
    """Each product that could come next: its multiplications and stores, its factors, and the terms after it."""
    uses = Counter(label for labels in (*terms, output) for label in labels)
    for first, second in itertools.combinations(range(min(len(terms), _MOST_CANDIDATES)), 2):
        a, b = terms[first], terms[second]
        # A label of one term alone is summed beforehand.
        axes = {label: max(a.get(label, 0), b.get(label, 0)) for label in a | b if uses[label] > 1}
        result = {label: size for label, size in axes.items() if uses[label] > (label in a) + (label in b)}
        others = [*terms[:first], *terms[first + 1 : second], *terms[second + 1 :]]
        yield _elements(axes) + _elements(result), (first, second), [result, *others]


def _elements(sizes: dict[str, int]) -> int:
    return math.prod(sizes.values())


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
