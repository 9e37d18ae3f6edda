"""com.microsoft's GroupQueryAttention, which keeps a cache of keys and values, and its RotaryEmbedding."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudaep import _primitives as p
from cudaep._dtypes import INT64
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.attention import attend, capped, join_heads, rotate, scores_of, split_heads
from cudaep._ops.movement import cut
from cudaep._ops.operands import (
    along,
    as_integers,
    exact_division,
    expect_floats,
    expect_one_type,
    expect_rank,
    flattened,
    on_floats,
    read_single,
    single,
    widen,
)
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.signatures import Only
from cudaep._primitives import Dim, Tensor, dims


class _Step(NamedTuple):
    """Where the new tokens go: to the `places` of int64[batch, tokens], from a start between the least and the most.

    `ends` has the length of each sequence afterwards. A prompt is padded on the right, so it may end before its last
    token.
    """

    places: Tensor
    ends: Tensor
    least_start: Dim
    most_start: Dim
    is_prompt: Dim


def _step(seqlens_k: Tensor, batch: Dim, length: Dim, total: Dim, held: Dim) -> _Step:
    """The step that brings `length` tokens to a cache of `held`, for `total` in the longest sequence."""
    p.require(total >= length, "expected a total_sequence_length of at least {}, found {}", length, total)
    p.require(dims.all_of(batch > 0, length > 0), "expected at least one token, found {}", (batch, length))
    lasts = as_integers(p.conform(flattened(seqlens_k), [batch], "seqlens_k"), "seqlens_k")
    extremes = [seqlens_k] if batch == 1 else [p.reduce(op, lasts) for op in ("minimum", "maximum")]
    found = [last for (last,) in p.read_dims(*extremes)]
    is_prompt = dims.equal(total, length)
    low = dims.select(is_prompt, 0, length - 1)
    high = dims.minimum(dims.maximum(held, total), held + length) - 1
    for last in found:
        p.require(dims.all_of(last >= low, last <= high), "expected seqlens_k in [{}, {}], found {}", low, high, last)
    least, most = (dims.as_extent(dims.select(is_prompt, 0, last + 1 - length)) for last in (found[0], found[-1]))
    if least == most:
        # The compiler sees that a view of an iota is consecutive, and stores the rows in parallel.
        places = p.broadcast_to(p.narrow(p.iota(least + length), 0, least, length), [batch, length])
    else:
        places = along((lasts + 1 - length) * dims.select(is_prompt, 0, 1), 0, 2) + p.iota(length)
    return _Step(places, lasts + 1, least, most, is_prompt)


def _updated(past: Tensor, new: Tensor, step: _Step, capacity: Dim) -> Tensor:
    """The cache, lengthened to `capacity`, with the new rows at each sequence's start."""
    batch, heads, length, size = new.shape
    held = past.shape[2]
    if step.least_start == step.most_start == held and held + length == capacity:
        return p.concat([past, new], 2)
    cache = p.pad(past, [(0, 0), (0, 0), (0, capacity - held), (0, 0)])
    leading = [p.positions([batch, heads, 1], axis) for axis in (0, 1)]
    places = p.unsqueeze(step.places, [1])
    if (gap := dims.maximum(step.most_start - step.least_start, 0)) != 0:
        # A shorter sequence gives these rows a weight of 0, which would not silence a NaN in unwritten memory.
        stale = p.minimum(p.narrow(places, 2, length - 1, 1) + 1 + p.iota(gap), step.most_start + length - 1)
        cache = p.scatter(cache, [*leading, stale], p.full([batch, heads, gap, size], 0, new.dtype))
    return p.scatter(cache, [*leading, places], new)


def _angles(cos: Tensor, sin: Tensor, positions: Tensor) -> list[Tensor]:
    """The rows of both tables at int64 `positions`."""
    expect_rank(cos, 2, "cos_cache")
    p.require(dims.any_of(cos.shape[0] > 0, dims.equal(positions.size, 0)), "expected a cos_cache that is not empty")
    p.check_range(positions, 0, cos.shape[0] - 1, "position {0} is outside cos_cache: expected one in [{1}, {2}]")
    return [widen(p.gather(table, [positions])) for table in (cos, p.conform(sin, cos.shape, "sin_cache"))]


def _projections(node: Node, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    """Q, K and V as [batch, heads, sequence, head size]."""
    heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    if key is None and value is None:
        return cut(split_heads(query, heads + 2 * kv_heads, "the packed QKV"), 1, [heads, kv_heads, kv_heads])
    if key is None or value is None:
        raise OperandError("expected key and value together, or neither")
    q, k = split_heads(query, heads, "query"), split_heads(key, kv_heads, "key")
    batch, _, length, size = q.shape
    # A layer that shares an earlier layer's cache brings no keys.
    shape = [batch, kv_heads, 0 if k.shape[2] == 0 else length, size]
    return [
        q,
        p.conform(k, shape, "key's heads"),
        p.conform(split_heads(value, kv_heads, "value"), shape, "value's heads"),
    ]


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    attributes={
        "num_heads": int,
        "kv_num_heads": int,
        "scale": 0.0,
        "softcap": 0.0,
        "causal": 1,
        "local_window_size": -1,
        "smooth_softmax": -1,
        "do_rotary": 0,
        "rotary_interleaved": 0,
        "qk_output": Only(0),
        "sliding_window_cache": Only(0),
        "k_quant_type": Only("NONE"),
        "v_quant_type": Only("NONE"),
        "kv_cache_bit_width": Only(0),
        "qk_norm_epsilon": 1e-6,
    },
)
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: Tensor | None = None,
) -> list[Tensor]:
    """Attention over a cache that either grows, or has a fixed size and is filled.

    One form serves both, and the prompt too, so a model needs one program for all its steps.
    """
    expect_floats(query)
    expect_one_type(query, key, value, past_key, past_value)
    if seqlens_k is None or total_sequence_length is None:
        raise OperandError("expected seqlens_k and total_sequence_length")
    if (past_key is None) != (past_value is None):
        raise OperandError("expected past_key and past_value together, or neither")
    q, k, v = _projections(node, query, key, value)
    batch, heads, length, size = q.shape
    if past_key is None or past_value is None:
        past_key = past_value = p.narrow(k, 2, 0, 0)
    expect_rank(past_key, 4, "past_key")
    held = past_key.shape[2]
    past_key = p.conform(past_key, [batch, k.shape[1], held, size], "past_key")
    past_value = p.conform(past_value, past_key.shape, "past_value")
    total = read_single(total_sequence_length, "total_sequence_length")
    step = _step(seqlens_k, batch, length, total, held)

    q = widen(q)
    if node.attributes["do_rotary"]:
        if cos is None or sin is None:
            raise OperandError("expected cos_cache and sin_cache, since do_rotary is set")
        angles = _angles(cos, sin, step.places if position_ids is None else _given_positions(position_ids, step))
        interleaved = node.attributes["rotary_interleaved"]
        q = rotate(q, *angles, interleaved=interleaved)
        k = k if k.shape[2] == 0 else p.cast(rotate(widen(k), *angles, interleaved=interleaved), k.dtype)

    used = step.most_start + length
    if k.shape[2] == 0:
        p.require(dims.maximum(used, total) <= held, "expected a past of {} or more where key is empty", total)
        present = [past_key, past_value]
    else:
        capacity, is_token = dims.maximum(held, total), p.unsqueeze(step.places < along(step.ends, 0, 2), [1, 3])
        # A prompt's padding gets a weight of 0, which silences only finite values.
        v = v if length == 1 else p.where(is_token | (p.apply("absolute", widen(v)) < math.inf), v, 0)
        present = [_updated(past, new, step, capacity) for past, new in ((past_key, k), (past_value, v))]
    keys, values = (p.narrow(cache, 2, 0, used) for cache in present)

    scores = capped(scores_of(q, keys, node.attributes["scale"] or None), node.attributes["softcap"])
    if bias is not None:
        expect_rank(bias, 4, "attention_bias")
        p.require(bias.shape[3] >= used, "expected attention_bias to cover {} keys, found {}", used, bias)
        scores = scores + p.broadcast_to(widen(p.narrow(bias, 3, 0, used)), scores.shape)
    sink = p.scalar(0, scores.dtype) if node.attributes["smooth_softmax"] == 1 else None
    if head_sink is not None:
        sink = along(widen(p.conform(head_sink, [heads], "head_sink")), 1, 4)
    y = attend(p.where(_visible(node, step, used), scores, -math.inf), values, sink)
    return [join_heads(p.cast(y, query.dtype)), *present]


def _given_positions(position_ids: Tensor, step: _Step) -> Tensor:
    """The positions to rotate by. In a prompt, onnxruntime counts on from the first and ignores the others."""
    expect_rank(position_ids, 2, "position_ids")
    batch, length = step.places.shape
    p.require(position_ids.shape[1] >= length, "expected {} position_ids in a row, found {}", length, position_ids)
    given = as_integers(
        p.conform(p.narrow(position_ids, 1, 0, length), [batch, length], "position_ids"), "position_ids"
    )
    return p.where(p.scalar(step.is_prompt, INT64) > 0, p.pick(p.pick(given, 0, 0), 0, 0) + step.places, given)


def _visible(node: Node, step: _Step, keys: Dim) -> Tensor:
    """Which keys each query attends to, as bool[batch, 1, queries or 1, keys]."""
    end, key, window = along(step.ends, 0, 4), p.iota(keys), node.attributes["local_window_size"]
    if node.attributes["causal"]:
        end = p.minimum(p.unsqueeze(step.places, [1, 3]) + 1, end)
    elif window >= 0:
        raise OperandError("expected no local_window_size where causal is 0")
    return key < end if window < 0 else (key < end) & (key >= end - window)


@operator(
    "RotaryEmbedding",
    domain=MICROSOFT,
    attributes={
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "interleaved": 0,
        "scale": 1.0,
        "is_packed_batching": Only(0),
    },
)
@on_floats
def rotary_embedding(node: Node, x: Tensor, position_ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """ONNX's operator, but that a single position is that of the first token. As in onnxruntime, `scale` is unused."""
    expect_rank(x, 3, "the input", or_more=True)
    expect_rank(cos, 2, "cos_cache")
    width = node.attributes["rotary_embedding_dim"]
    if x.rank == 4:
        heads = x
    elif width and not node.attributes["num_heads"]:
        raise OperandError("expected num_heads with rotary_embedding_dim")
    else:
        count = node.attributes["num_heads"] or exact_division(x.shape[2], 2 * cos.shape[1], "the hidden size")
        heads = split_heads(x, count, "the input")
    batch, _, length, size = heads.shape
    cos = p.conform(cos, [cos.shape[0], exact_division(width or size, 2, "the rotated size")], "cos_cache")
    positions = as_integers(position_ids, "position_ids")
    if positions.rank < 2:
        positions = single(positions, "position_ids of rank 1") + p.iota(length)
    else:
        positions = p.conform(positions, [positions.shape[0], length], "position_ids")
    angles = _angles(cos, sin, p.broadcast_to(positions, [batch, length]))
    y = rotate(heads, *angles, interleaved=node.attributes["interleaved"])
    return y if x.rank == 4 else join_heads(y)
