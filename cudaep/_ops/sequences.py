"""Sequences and optionals."""

from __future__ import annotations

from cudaep import _primitives as p
from cudaep._dtypes import FLOAT32, INT64, INTEGERS, OBJECT, ON_HOST
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._graph.declared import tensor_name
from cudaep._ops.movement import cut
from cudaep._ops.operands import flattened, read_single, replaced, type_attribute
from cudaep._ops.registry import operator
from cudaep._primitives import (
    Datum,
    Dim,
    HostSequence,
    HostValue,
    ListSequence,
    RaggedSequence,
    StackedSequence,
    Sym,
    Tensor,
    TensorSequence,
    dims,
)

_MOST_LISTED, _MOST_LISTED_CONSTANTS = 8, 64
"""Compiled code has a tensor for each part of a split into so few, by lengths that are computed or constant."""


def _sequence(datum: Datum) -> TensorSequence:
    if not isinstance(datum, TensorSequence):
        raise OperandError(f"expected a sequence, found {'an empty optional' if datum is None else datum}")
    return datum


def _any_sequence(datum: Datum) -> TensorSequence | HostSequence:
    return HostSequence(datum) if isinstance(datum, HostValue) and isinstance(datum.value, list) else _sequence(datum)


def _tensor(datum: Datum) -> Tensor:
    if not isinstance(datum, Tensor):
        raise OperandError(f"expected a tensor, found {'an empty optional' if datum is None else datum}")
    return datum


def _position(datum: Datum) -> Dim:
    return read_single(_tensor(datum), "the position")


@operator("SequenceEmpty", host_types={OBJECT})
def sequence_empty(node: Node) -> Datum:
    dtype = type_attribute(node, "dtype", FLOAT32, others={OBJECT})
    if dtype != OBJECT:
        return ListSequence(dtype)
    p.stay_eager(spelled := f"seq({tensor_name(dtype)})")
    return HostValue([], spelled)


@operator("SequenceConstruct")
def sequence_construct(node: Node, *items: Tensor) -> TensorSequence:
    return ListSequence(items[0].dtype, items)


@operator("SequenceLength", tensors_only=False, host_types={OBJECT})
def sequence_length(node: Node, sequence: Datum) -> Tensor:
    return p.scalar(_any_sequence(sequence).length, INT64)


@operator("SequenceAt", tensors_only=False, host_types={OBJECT})
def sequence_at(node: Node, sequence: Datum, position: Datum) -> Datum:
    return _any_sequence(sequence).at(_position(position))


@operator("SequenceInsert", tensors_only=False, host_types={OBJECT})
def sequence_insert(node: Node, sequence: Datum, item: Datum, position: Datum = None) -> Datum:
    items, index = _any_sequence(sequence), None if position is None else _position(position)
    return items.insert(item, index) if isinstance(items, HostSequence) else items.insert(_tensor(item), index)


@operator("SequenceErase", tensors_only=False, host_types={OBJECT})
def sequence_erase(node: Node, sequence: Datum, position: Datum = None) -> Datum:
    return _any_sequence(sequence).erase(-1 if position is None else _position(position))


@operator("ConcatFromSequence", tensors_only=False)
def concat_from_sequence(node: Node, sequence: Datum) -> Tensor:
    return _sequence(sequence).concat(node.attributes["axis"], bool(node.attributes["new_axis"]))


@operator("SplitToSequence")
def split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = p.normalize_axis(node.attributes["axis"], x.rank)
    if split is not None and split.rank:
        return _split_by_lengths(x, axis, split)
    length, size = x.shape[axis], 1 if split is None else read_single(split, "split")
    p.require(size > 0, "expected a positive split, found {}", size)
    # The specification ignores keepdims beside a split, but PyTorch writes `unbind` as a split of 1 without them.
    keepdims = node.attributes["keepdims"] or not (p.assume(dims.equal(size, 1)) or p.decide(dims.equal(size, 1)))
    size = size if keepdims else 1
    count, rest = length // size, length % size
    if isinstance(rest, Sym) or not _is_listed(count, _MOST_LISTED_CONSTANTS):
        if not p.assume(dims.equal(rest, 0)):
            starts = p.iota(dims.maximum(count + (rest > 0), 0)) * size
            return RaggedSequence.split(x, axis, p.minimum(length - starts, size))
        return _split_evenly(x, axis, count, size) if keepdims else StackedSequence(p.move_axis(x, axis, 0))
    p.expect_items(int(count))
    parts = cut(x, axis, [size] * int(count) + ([rest] if rest else []))
    return ListSequence(x.dtype, parts if keepdims else [p.squeeze(part, [axis]) for part in parts])


def _split_by_lengths(x: Tensor, axis: int, lengths: Tensor) -> TensorSequence:
    count, most = lengths.size, _MOST_LISTED if p.known(lengths) is None else _MOST_LISTED_CONSTANTS
    if lengths.dtype not in INTEGERS or _is_listed(count, most):
        return ListSequence(x.dtype, cut(x, axis, p.to_dims(lengths)))
    # PyTorch writes `repeat_interleave` with a split into ones.
    if (size := p.uniform(lengths)) is not None and size > 0:
        message = "cannot split a length of {} into parts that add up to {}"
        p.require(dims.equal(count * size, x.shape[axis]), message, x.shape[axis], count * size)
        return _split_evenly(x, axis, count, size)
    return RaggedSequence.split(x, axis, p.cast(flattened(lengths), INT64))


def _split_evenly(x: Tensor, axis: int, count: Dim, size: Dim) -> TensorSequence:
    return StackedSequence(p.move_axis(p.reshape(x, replaced(x.shape, axis, count, size)), axis, 0))


def _is_listed(count: Dim, most: int) -> bool:
    """Whether each of so many parts gets a tensor of its own."""
    return isinstance(count, int) and (count <= most or not p.is_tracing())


@operator("Optional", tensors_only=False, host_types=ON_HOST)
def optional(node: Node, value: Datum = None) -> Datum:
    return value


@operator("OptionalHasElement", tensors_only=False, host_types=ON_HOST)
def optional_has_element(node: Node, value: Datum = None) -> Tensor:
    return p.constant(value is not None)


@operator("OptionalGetElement", tensors_only=False, host_types=ON_HOST)
def optional_get_element(node: Node, value: Datum) -> Datum:
    if value is None:
        raise OperandError("expected an optional with an element, found an empty one")
    return value
