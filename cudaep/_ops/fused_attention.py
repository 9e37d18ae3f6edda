"""com.microsoft's multi-head attention: with or without its projections, quantised, and for a decoder's one token."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudaep import _primitives as p
from cudaep._dtypes import widened
from cudaep._errors import OperandError, UnsupportedError
from cudaep._graph import Node
from cudaep._ops.attention import attend, join_heads, scores_of, split_heads
from cudaep._ops.dynamic_quantization import scaled_product
from cudaep._ops.movement import cut
from cudaep._ops.operands import (
    along,
    as_integers,
    exact_division,
    expect_count,
    expect_floats,
    expect_one_type,
    expect_rank,
    read_single,
    single,
    widen,
    with_bias,
)
from cudaep._ops.registry import MICROSOFT, operator
from cudaep._ops.signatures import Only
from cudaep._primitives import Dim, Tensor, dims

_COMMON = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0}
_PROJECTING = {**_COMMON, "unidirectional": 0, "do_rotary": Only(0), "past_present_share_buffer": Only(0)}


def _kept(mask: Tensor, batch: Dim, length: Dim, keys: Dim) -> Tensor:
    """The keys that a mask keeps, as bool[batch, 1, queries or 1, keys].

    A vector holds the end of each sequence, and at twice the batch's length their starts too.
    """
    expect_rank(mask, 1, "the mask", or_more=True)
    if mask.rank > 3:
        raise UnsupportedError("cudaep lacks it for a mask of rank 4")
    numbers = as_integers(mask, "the mask")
    if mask.rank > 1:
        rows = p.unsqueeze(numbers > 0, [1]) if mask.rank == 2 else numbers > 0
        return p.unsqueeze(p.broadcast_to(rows, [batch, 1 if mask.rank == 2 else length, keys]), [1])
    fits = dims.any_of(*(dims.equal(mask.shape[0], count) for count in (batch, 2 * batch, 3 * batch + 2)))
    p.require(fits, "expected a mask of rank 1 to have 1 or 2 elements for each of {} sequences, found {}", batch, mask)
    has_starts, key = dims.equal(mask.shape[0], 2 * batch), p.iota(keys)
    kept = key < along(p.narrow(numbers, 0, 0, batch), 0, 4)
    if has_starts == 0:
        return kept
    starts = p.narrow(numbers, 0, dims.select(has_starts, batch, 0), batch) * dims.select(has_starts, 1, 0)
    return kept & (key >= along(starts, 0, 4))


def _attended(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, earlier: Dim
) -> tuple[Tensor, Tensor]:
    """The joined heads of the result, and the scores. `earlier` keys come before the first query."""
    batch, heads, length, size = q.shape
    k = p.conform(k, [batch, heads, k.shape[2], size], "the keys")
    v = p.conform(v, [*k.shape[:3], v.shape[3]], "the values")
    scores = scores_of(q, k, node.attributes["scale"] or None)
    if bias is not None:
        scores = scores + p.broadcast_to(widen(bias), scores.shape)
    if mask is not None:
        penalty = p.scalar(node.attributes["mask_filter_value"], scores.dtype)
        scores = scores + p.where(_kept(mask, batch, length, k.shape[2]), 0, penalty)
    if node.attributes.get("unidirectional") and length != 1:
        # As in onnxruntime, the last query sees every key, even where there are more new keys than queries.
        query = p.positions([length, 1], 0)
        scores = p.where((p.iota(k.shape[2]) <= query + earlier) | p.equal(query, length - 1), scores, -math.inf)
    return join_heads(p.cast(attend(scores, v), q.dtype)), scores


def _self_attention(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    """Attention on Q, K and V side by side. The cache is one tensor, of the keys and then the values."""
    expect_rank(projected, 3, "the input")
    sizes: Sequence[Dim] = node.attributes.get("qkv_hidden_sizes", ())
    sizes = sizes or [exact_division(projected.shape[2], 3, "the number of the weights' columns")] * 3
    expect_count(sizes, 3, "qkv_hidden_sizes")
    parts = zip(cut(projected, 2, sizes), "QKV", strict=True)
    q, k, v = (split_heads(part, node.attributes["num_heads"], name) for part, name in parts)
    present = p.stack([k, v], 0) if past is not None or any(node.outputs[1:]) else None
    earlier: Dim = 0
    if past is not None and present is not None:
        expect_rank(past, 5, "past")
        present, earlier = p.concat([past, present], 3), past.shape[3]
        k, v = p.pick(present, 0, 0), p.pick(present, 0, 1)
    return [_attended(node, q, k, v, mask, bias, earlier)[0], present]


@operator(
    "Attention", domain=MICROSOFT, attributes={**_PROJECTING, "qkv_hidden_sizes": [int], "rotary_embedding_dim": 0}
)
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
) -> list[Tensor | None]:
    expect_floats(x)
    expect_rank(weights, 2, "the weights")
    projected = p.cast(with_bias(p.matmul(x, weights, widened(x.dtype)), bias), x.dtype)
    return _self_attention(node, projected, mask, past, attention_bias)


@operator("QAttention", domain=MICROSOFT, attributes=_PROJECTING)
def quantized_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor | None]:
    expect_rank(weights, 2, "the weights")
    projected = scaled_product(
        node, x, weights, single(x_scale, "input_scale"), weight_scale, x_zero, weight_zero, bias
    )
    return _self_attention(node, projected, mask, past, None)


def _heads(node: Node, query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """Q, K and V with their biases, as [batch, heads, sequence, head size], from any of the ways to pack them."""
    expect_floats(query)
    expect_one_type(query, key, value, bias)
    heads = node.attributes["num_heads"]

    def unpacked(x: Tensor, count: int, what: str) -> list[Tensor]:
        expect_rank(x, 5, what)
        x = p.conform(x, [*x.shape[:2], heads, count, x.shape[4]], what)
        return [p.transpose(p.pick(x, 3, k), [0, 2, 1, 3]) for k in range(count)]

    if key is None and value is not None:
        raise OperandError("expected a key with the value")
    if key is None and query.rank == 3:
        parts = cut(split_heads(query, 3 * heads, "the packed QKV"), 1, [heads] * 3)
    elif key is None:
        parts = unpacked(query, 3, "the packed QKV")
    elif value is None:
        parts = [split_heads(query, heads, "query"), *unpacked(key, 2, "the packed KV")]
    elif key.rank == 4:
        expect_rank(value, 4, "value, as key has,")
        parts = [split_heads(query, heads, "query"), key, value]
    else:
        parts = [split_heads(x, heads, what) for x, what in ((query, "query"), (key, "key"), (value, "value"))]
    if bias is None:
        return parts
    sizes = [x.shape[1] * x.shape[3] for x in parts]
    biases = cut(p.conform(bias, [dims.total(sizes)], "the bias"), 0, sizes)
    # Keys and values that come as heads are an encoder's, and hold their biases already.
    count = 1 if key is not None and key.rank == 4 else 3
    shifted = [x + p.reshape(b, [x.shape[1], 1, x.shape[3]]) for x, b in zip(parts[:count], biases, strict=False)]
    return shifted + parts[count:]


def _written(buffer: Tensor, new: Tensor, earlier: Dim) -> Tensor:
    """A cache of fixed size, with new rows after the earlier ones."""
    batch, heads, length, size = new.shape
    buffer = p.conform(buffer, [batch, heads, buffer.shape[2], size], "the past")
    fits = dims.all_of(earlier >= 0, earlier <= buffer.shape[2] - length)
    p.require(fits, "cannot add {} rows to {} in a past of {}", length, earlier, buffer)
    leading = [p.positions([batch, heads, 1], axis) for axis in (0, 1)]
    return p.scatter(buffer, [*leading, p.iota(length) + earlier], new)


def _along_beams(cache: Tensor, indirection: Tensor, earlier: Dim) -> Tensor:
    """The cache with each earlier row taken from the beam that made it."""
    expect_rank(indirection, 3, "cache_indirection")
    (batch, heads, keys, _), (groups, beams, held) = cache.shape, indirection.shape
    fits = dims.all_of(dims.equal(groups * beams, batch), held >= keys)
    p.require(fits, "expected cache_indirection to cover {} beams of {} rows, found {}", batch, keys, indirection)
    given = as_integers(p.narrow(indirection, 2, 0, keys), "cache_indirection")
    beam = p.where(p.iota(keys) < earlier, given, p.positions(given.shape, 1))
    p.check_range(beam, 0, beams - 1, "beam {0} of cache_indirection is out of range: expected one in [{1}, {2}]")
    source = p.reshape(beam + p.positions(given.shape, 0) * beams, [batch, 1, keys])
    return p.gather(cache, [source, p.positions([1, heads, 1], 1), p.positions([1, 1, keys], 2)])


@operator("MultiHeadAttention", domain=MICROSOFT, attributes={**_COMMON, "unidirectional": 0})
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    indirection: Tensor | None = None,
) -> list[Tensor]:
    """Attention on projected inputs. With `past_length` the cache has a fixed size, and otherwise it grows."""
    q, k, v = _heads(node, query, key, value, bias)
    present = [k, v]
    earlier: Dim = 0
    if past_key is not None and past_value is not None:
        expect_rank(past_key, 4, "past_key")
        expect_rank(past_value, 4, "past_value")
        if past_length is None:
            earlier = past_key.shape[2]
            k, v = present = [p.concat([past_key, k], 2), p.concat([past_value, v], 2)]
        else:
            earlier = read_single(past_length, "past_sequence_length")
            present = [_written(past_key, k, earlier), _written(past_value, v, earlier)]
            used = dims.as_extent(earlier) + k.shape[2]
            k, v = (p.narrow(cache, 2, 0, used) for cache in present)
        if indirection is not None:
            k, v = (_along_beams(cache, indirection, earlier) for cache in (k, v))
    elif past_key is not None or past_value is not None:
        raise OperandError("expected past_key and past_value together, or neither")
    y, scores = _attended(node, q, k, v, mask, attention_bias, earlier)
    return [y, *present, p.cast(scores, query.dtype)]


@operator(
    "DecoderMaskedMultiHeadAttention",
    domain=MICROSOFT,
    attributes={**_COMMON, "past_present_share_buffer": 0, "output_qk": 0},
)
def decoder_masked_multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    indirection: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """MultiHeadAttention for one token. The shape of `indirection` gives the number of beams."""
    expect_rank(query, 3, "query")
    query = p.conform(query, [query.shape[0], 1, query.shape[2]], "query")
    if past_key is not None and (past_length is None or not node.attributes["past_present_share_buffer"]):
        raise OperandError("expected past_present_share_buffer and past_sequence_length with a past")
    if past_key is not None and beam_width is not None and indirection is None:
        p.check_range(as_integers(beam_width, "beam_width"), 1, 1, "expected cache_indirection for {0} beams")
    return multi_head_attention(
        node, query, key, value, bias, mask, attention_bias, past_key, past_value, past_length, indirection
    )
