"""`numpy.einsum`."""

from __future__ import annotations

import re
import string
from typing import Any, NamedTuple

import numpy as np

from cudaep._jit.library.registry import implements
from cudaep._jit.objects.arrays import Array, Buffer, Transposed, overlapping
from cudaep._jit.objects.conversion import as_constant, as_dtype, as_tensor
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import matrices, shapes
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast, equal, op, part_type, require, result_type
from cudaep._jit.trace import Raised, Refusal

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    tensor: Tensor
    labels: str


def _equation_of_lists(lists: Any, has_output: bool) -> str:
    """The equation for the form in which a list of numbers follows each operand."""
    if not all(x is Ellipsis or 0 <= x < len(_LETTERS) for own in lists for x in own):
        raise Raised("ValueError: a subscript is not within the range from 0 to 51")
    texts = ["".join("..." if x is Ellipsis else _LETTERS[x] for x in own) for own in lists]
    return f"{','.join(texts[:-1])}->{texts[-1]}" if has_output else ",".join(texts)


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. The axes under an ellipsis get letters that are free."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts, problem = left.split(","), f"ValueError: {equation!r} is no equation for operands of the ranks {ranks}"
    if len(texts) != len(ranks) or not all(map(_TERM.fullmatch, [*texts, right])):
        raise Raised(problem)
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    if any(n < 0 or (n and "..." not in text) for text, n in zip(texts, hidden, strict=True)):
        raise Raised(problem)
    free = "".join(x for x in _LETTERS[::-1] if x not in equation)[: max(hidden)]
    if not arrow:
        right = "..." + "".join(x for x in _LETTERS if left.count(x) == 1)
    inputs = [text.replace("...", free[len(free) - n :]) for text, n in zip(texts, hidden, strict=True)]
    output = right.replace("...", free)
    if len(set(output)) < len(output) or not set(free) <= set(output) <= set("".join(inputs)):
        raise Raised(problem)
    return inputs, output


def _diagonals(term: _Term) -> _Term:
    """The term with each letter once."""
    x, labels = term
    repeated = next((label for label in labels if labels.count(label) > 1), None)
    if repeated is None:
        return term
    pair = labels.index(repeated), labels.rindex(repeated)
    problem = f"ValueError: the axes labelled {repeated!r} of {x} differ in length"
    shapes.require_equal(shapes.length(x, pair[0]), shapes.length(x, pair[1]), problem)
    rest = [k for k in range(x.ndim) if k not in pair]
    x = matrices.diagonal(shapes.transpose(x, [*rest, *pair]))
    return _diagonals(_Term(x, "".join(labels[k] for k in rest) + repeated))


def _sizes(terms: list[_Term]) -> dict[str, Length]:
    """The length for each letter. NumPy stretches an axis of 1."""
    sizes: dict[str, Length] = {}
    for x, labels in terms:
        for label, own in zip(labels, shapes.lengths(x), strict=True):
            if (other := sizes.setdefault(label, own)) is own:
                continue
            problem = f"ValueError: the operands' axes labelled {label!r} differ in length"
            require(equal(own, other) | equal(own, 1) | equal(other, 1), problem)
            sizes[label] = shapes.common_length(own, other)
    return sizes


def _contracted(terms: list[_Term], output: str, sizes: dict[str, Length]) -> Tensor:
    def real(*tensors: Tensor) -> Tensor:
        # ONNX wants small letters, and some runtimes take nothing else.
        small = str.maketrans(dict(zip(sizes, string.ascii_lowercase, strict=False)))
        equation = f"{','.join(x.labels for x in terms)}->{output}".translate(small)
        return op("Einsum", *tensors, shape=tuple(shapes.known(sizes[x]) for x in output), equation=equation)

    if len(terms) == 2:
        return matrices.bilinear(real, terms[0].tensor, terms[1].tensor)
    if (dtype := result_type(*(x.tensor for x in terms))).kind not in "bc":
        return cast(real(*(cast(x.tensor, matrices.summed_type(dtype)) for x in terms)), dtype)
    # All at once, complex operands would take an Einsum for each choice of their parts, and counts could wrap around.
    first, *rest = terms
    second = rest.pop(max(range(len(rest)), key=lambda k: len(set(rest[k].labels) & set(first.labels))))
    needed = output + "".join(x.labels for x in rest)
    kept = "".join(x for x in dict.fromkeys(first.labels + second.labels) if x in needed)
    return _contracted([_Term(_contracted([first, second], kept, sizes), kept), *rest], output, sizes)


def _of_one(operand: Any, labels: str, output: str) -> Any:
    """Without a sum, NumPy gives a view."""
    x, own = _diagonals(_Term(as_tensor(operand), labels))
    kept = [label for label in own if label in output]
    order = [kept.index(label) for label in output]
    result = shapes.transpose(matrices.total(x, [k for k, label in enumerate(own) if label not in output]), order)
    if not output:
        return result
    if len(kept) < len(own) or not isinstance(operand, Array):
        return Buffer(result, is_c_ordered=False)
    return Transposed(operand, order) if own == labels else overlapping(result, operand.buffer)


@implements(np.einsum, folds=False)
def einsum(subscripts: Any, /, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(equation := subscripts, str):
        given, has_output = (subscripts, *operands), len(operands) % 2 == 0
        lists = as_constant((*given[1::2], *given[-1:] * has_output), "einsum's subscripts")
        equation, operands = _equation_of_lists(lists, has_output), given[:-1:2]
    tensors = list(map(as_tensor, operands))
    inputs, output = _parse(equation, [x.ndim for x in tensors])
    if len(set("".join(inputs))) > len(string.ascii_lowercase):
        raise Refusal("jit takes up to 26 different axes in an einsum; split it")
    common = result_type(*tensors) if dtype is None else np.dtype(as_dtype(dtype))
    if not all(np.can_cast(x.dtype, common) for x in tensors):
        raise Raised(f"TypeError: einsum cannot safely cast its operands to {common}")
    if len(tensors) == 1 and (tensors[0].dtype == common or set(output) == set(inputs[0])):
        return _of_one(definite(operands[0]), inputs[0], output)
    if len(tensors) == 1:
        return _of_one(cast(tensors[0], common), inputs[0], output)
    # A real operand of a complex product stays real, which halves the work.
    tensors = [cast(x, common if x.dtype.kind == "c" else part_type(common)) for x in tensors]
    terms = [_diagonals(_Term(x, labels)) for x, labels in zip(tensors, inputs, strict=True)]
    sizes = _sizes(terms)
    terms = [_Term(shapes.broadcast_to(x, [sizes[k] for k in labels]), labels) for x, labels in terms]
    result = cast(_contracted(terms, output, sizes), common)
    return Buffer(result, is_c_ordered=False) if output else result
