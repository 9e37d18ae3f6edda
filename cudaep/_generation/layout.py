"""`Layout`: what a decoder's inputs and outputs are for, told from their names."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from cudaep._dtypes import INT64, DType
from cudaep._errors import UnsupportedError
from cudaep._generation.last_position import LAST
from cudaep._generation.settings import setting
from cudaep._graph import Graph, Model, Value, ValueType
from cudaep._session.feeds import quoted

HIDDEN, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"

_KEPT = ("num_logits_to_keep", "logits_to_keep")
_KNOWN = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", *_KEPT)
_PAST = re.compile(r"past(_key_values)?(?=[._])")
_BIAS_OF_GROUPED_ATTENTION = 10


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
    caches = tuple(_cache(model, inputs[past], present) for past, present in presents.items())
    if not all(x.grows for x in caches) and not {HIDDEN, "use_cache_branch"} <= inputs.keys():
        raise UnsupportedError(
            f"{model.source}: expected a merged decoder, such as decoder_model_merged.onnx, but {found}"
        )
    others = tuple((name, _type(x).dtype or INT64) for name, x in inputs.items() if name not in presents)
    return Layout(others, caches, _padding(graph, set(inputs), outputs["logits"]))


def _type(value: Value) -> ValueType:
    return value.type or ValueType()


def _cache(model: Model, past: Value, present: str) -> Cache:
    dtype, shape = _type(past).dtype, list(_type(past).shape or ())
    if len(shape) == 4 and not isinstance(shape[3], int) and not isinstance(shape[2], int):
        # onnxruntime-genai leaves the size of a head open.
        size = setting(model.source, "head_size", "head_dim")
        shape[3] = size if isinstance(size, int) and size > 0 else shape[3]
    open_axes = [axis for axis, n in enumerate(shape) if axis and not isinstance(n, int)]
    if dtype is None or len(open_axes) != 1 or (isinstance(shape[0], int) and shape[0] != 1):
        raise UnsupportedError(
            f"{model.source}: expected the input '{past.name}' to have the batch first, one open length and fixed "
            f"others, found {shape}"
        )
    row_shape = tuple(n if isinstance(n, int) else 0 for n in shape[1:])
    return Cache(past.name, present, dtype, row_shape, ".encoder." not in past.name)


def _padding(graph: Graph, inputs: set[str], logits: Value) -> Literal["left", "right", None]:
    if "attention_mask" not in inputs:
        return None
    grouped = [node for node in graph.walk() if node.op_type == "GroupQueryAttention"]
    if not grouped:
        # Without position_ids, a model may count the padding among the positions.
        return "left" if "position_ids" in inputs else None
    # This operator takes only each row's length from the mask, and puts a new token right after that.
    has_bias = any(any(node.inputs[_BIAS_OF_GROUPED_ATTENTION:][:1]) for node in grouped)
    has_one_position = (_type(logits).shape or ())[1:2] == (1,) or not inputs.isdisjoint(_KEPT)
    return None if has_bias or has_one_position else "right"
