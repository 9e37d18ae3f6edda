"""`Layout`: what a decoder's inputs and outputs are for, told from their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cudaep._dtypes import INT64, DType
from cudaep._errors import UnsupportedError
from cudaep._generation.last_position import LAST
from cudaep._generation.settings import setting
from cudaep._graph import Graph, Model, Value, ValueType
from cudaep._session.feeds import quoted
from cudaep._session.output_types import traced_types

HIDDEN, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"

_KEPT = ("num_logits_to_keep", "logits_to_keep")
_KNOWN = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", *_KEPT)
_PAST = re.compile(r"past(_key_values)?(?=[._])")
_BIAS_OF_GROUPED_ATTENTION = 10
_HEAD_SETTINGS = {1: ("num_key_value_heads",), 3: ("head_size", "head_dim")}
"""For two axes of a cache, the keys under which the settings have their lengths."""

_Shape = tuple[int | str | None, ...]


class Cache(NamedTuple):
    """One input of the KV cache, and the output that it is fed from."""

    past: str
    present: str
    dtype: DType
    row_shape: tuple[int, ...]
    """That of one row of the batch, before the first token."""
    grows: bool
    """False for the encoder's keys and values, which only the first call computes."""


class Layout(NamedTuple):
    inputs: tuple[tuple[str, DType], ...]
    """Those that are not caches."""
    caches: tuple[Cache, ...]
    padding: Literal["left", "right", None]
    """The side on which a short prompt can be padded without a change to its tokens."""
    takes_one_row: bool
    """Whether the size of the batch is fixed at 1."""
    takes_one_token: bool
    """Whether the length of `input_ids` is fixed at 1, so that a prompt is read token by token."""


def layout_of(model: Model) -> Layout:
    graph = model.graph
    inputs = {x.name: x for x in graph.inputs if x not in graph.constants}
    outputs = {x.name: x for x in graph.outputs}
    presents = {name: _PAST.sub("present", name, 1) for name in inputs if _PAST.match(name)}
    presents = {past: present for past, present in presents.items() if present in outputs}
    if unknown := [x for x in inputs if x not in (*_KNOWN, HIDDEN, ENCODER_MASK, LAST, *presents)]:
        raise UnsupportedError(
            f"{model.source}: Generator does not recognise the input {quoted(unknown)}; it feeds "
            f"{quoted([*_KNOWN, HIDDEN, ENCODER_MASK])}, and each 'past_key_values.*' that has an output 'present.*'; "
            "write the loop around a session, under cudaep.jit"
        )
    found = f"found the inputs {quoted([x for x in inputs if x != LAST])} and the outputs {quoted(list(outputs))}"
    if "input_ids" not in inputs or "logits" not in outputs or not presents:
        raise UnsupportedError(
            f"{model.source}: expected a decoder with 'input_ids', 'logits' and a cache of 'past_key_values.*', but "
            f"{found}; export it with its past"
        )
    is_open = any(len(_open_axes(_shape(inputs[past]))) > 1 for past in presents)
    traced = _traced_shapes(graph) if is_open else {}
    caches = tuple(_cache(model, inputs[past], x, traced.get(x, ())) for past, x in presents.items())
    if not all(x.grows for x in caches) and not {HIDDEN, "use_cache_branch"} <= inputs.keys():
        raise UnsupportedError(
            f"{model.source}: expected a merged decoder, such as decoder_model_merged.onnx, but {found}"
        )
    others = tuple((name, _type(x).dtype or INT64) for name, x in inputs.items() if name not in presents)
    batched = (x for name, x in inputs.items() if name in ("input_ids", "attention_mask", "position_ids", *presents))
    takes_one_row = any(_shape(x)[:1] == (1,) for x in batched)
    takes_one_token = _shape(inputs["input_ids"])[1:] == (1,)
    padding = None if takes_one_token else _padding(graph, inputs, outputs["logits"])
    return Layout(others, caches, padding, takes_one_row, takes_one_token)


def _type(value: Value) -> ValueType:
    return value.type or ValueType()


def _shape(value: Value) -> _Shape:
    return _type(value).shape or ()


def _open_axes(shape: Sequence[object]) -> list[int]:
    """Those after the batch's."""
    return [axis for axis, n in enumerate(shape) if axis and not isinstance(n, int)]


def _traced_shapes(graph: Graph) -> dict[str, _Shape]:
    """The shapes of the outputs, with the lengths that follow from the weights."""
    fed = {x: _type(x) for x in graph.inputs if x not in graph.constants}
    if any(x.dtype is None or x.shape is None for x in fed.values()):
        return {}
    found = traced_types(graph, [fed.get(x) for x in graph.inputs])
    return {value.name: x.shape or () for value, x in zip(graph.outputs, found, strict=True) if x}


def _cache(model: Model, past: Value, present: str, traced: _Shape) -> Cache:
    dtype, shape = _type(past).dtype, list(_shape(past))
    if len(shape) == 4 and not isinstance(shape[2], int):
        # Some exporters leave the size of a head open, or the number of heads.
        for axis, keys in _HEAD_SETTINGS.items():
            if not isinstance(shape[axis], int):
                size = (len(traced) == 4 and traced[axis]) or setting(model.source, *keys)
                shape[axis] = size if isinstance(size, int) and size > 0 else shape[axis]
    if dtype is None or len(_open_axes(shape)) != 1:
        raise UnsupportedError(
            f"{model.source}: expected the input '{past.name}' to have the batch first, one open length and fixed "
            f"others, found {shape}; declare those, or keep the exporter's config.json beside the model"
        )
    row_shape = tuple(n if isinstance(n, int) else 0 for n in shape[1:])
    return Cache(past.name, present, dtype, row_shape, ".encoder." not in past.name)


def _padding(graph: Graph, inputs: Mapping[str, Value], logits: Value) -> Literal["left", "right", None]:
    # An input that is only declared or measured does nothing about padding.
    read = {x for node in graph.walk() if node.op_type != "Shape" for x in node.inputs if x}
    if inputs.get("attention_mask") not in read:
        return None
    grouped = [node for node in graph.walk() if node.op_type == "GroupQueryAttention"]
    if not grouped:
        # Without position_ids, a model may count the padding among the positions.
        return "left" if inputs.get("position_ids") in read else None
    # This operator takes only each row's length from the mask, and puts a new token right after that.
    has_bias = any(any(node.inputs[_BIAS_OF_GROUPED_ATTENTION:][:1]) for node in grouped)
    has_all_positions = len(shape := _shape(logits)) == 3 and shape[1] != 1 and inputs.keys().isdisjoint(_KEPT)
    return "right" if has_all_positions and not has_bias else None
