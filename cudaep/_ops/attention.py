"""Attention and RotaryEmbedding, and the steps that every kind of attention shares."""

from __future__ import annotations

import functools
import math

from cudaep import _primitives as p
from cudaep._dtypes import BOOL, INT64, widened
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.activations import tanh
from cudaep._ops.operands import along, exact_division, expect_floats, expect_rank, on_floats, type_attribute, widen
from cudaep._ops.reductions import finite_maximum
from cudaep._ops.registry import operator
from cudaep._ops.sliding import pad_last
from cudaep._primitives import Dim, Tensor, dims


def split_heads(x: Tensor, heads: Dim, what: str) -> Tensor:
    """[batch, sequence, hidden size] as [batch, heads, sequence, head size]."""
    expect_rank(x, 3, what)
    head_size = exact_division(x.shape[2], heads, f"the hidden size of {what}")
    return p.transpose(p.reshape(x, [*x.shape[:2], heads, head_size]), [0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, head_size = x.shape
    return p.reshape(p.transpose(x, [0, 2, 1, 3]), [batch, length, heads * head_size])


def _heads(node: Node, x: Tensor, attribute: str, what: str) -> Tensor:
    """The operand as [batch, heads, sequence, head size], from that or from [batch, sequence, hidden size]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or attribute not in node.attributes:
        raise OperandError(f"expected {what} to have rank 4, or rank 3 and the attribute '{attribute}', found {x}")
    return split_heads(x, node.attributes[attribute], what)


def scores_of(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Each query's scaled product with each key. The default scale is the inverse root of the head size."""
    query = widen(query)
    factor = 1 / p.apply("sqrt", p.scalar(query.shape[3], query.dtype)) if scale is None else scale
    return _per_head(query * factor, p.transpose(widen(key), [0, 1, 3, 2]))


def capped(scores: Tensor, cap: float) -> Tensor:
    return tanh(scores / cap) * cap if cap > 0 else scores


def _exponentials(scores: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The attention weights before they are normalised, and the factor that does so.

    A query that may attend to no key gets weights of 0. `sink` is the score of one more key, whose value is 0.
    """
    shift = finite_maximum(scores, [3])
    shift = shift if sink is None else p.maximum(shift, sink)
    weights = p.apply("exp", scores - shift)
    total = p.reduce("add", weights, [3], keepdims=True)
    total = total if sink is None else total + p.apply("exp", sink - shift)
    return weights, 1 / p.where(p.equal(total, 0), 1, total)


def attend(scores: Tensor, value: Tensor, sink: Tensor | None = None) -> Tensor:
    """The values averaged under the softmax of the scores. Normalising the sums saves a pass over the weights."""
    weights, factor = _exponentials(scores, sink)
    return _per_head(weights, widen(value)) * factor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int) -> Tensor:
    """The heads with their first pairs of elements turned by angles of shape [batch, sequence, pairs]."""
    half, size = cos.shape[2], heads.shape[3]
    p.require(2 * half <= size, "cannot rotate {} elements of a head of {}", 2 * half, size)
    cos, sin = p.unsqueeze(cos, [1]), p.unsqueeze(sin, [1])
    second, step = (1, 2) if interleaved else (half, 1)
    real, imaginary = (p.narrow(heads, 3, start, half, step) for start in (0, second))
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        turned = [p.reshape(p.stack(turned, 4), [*heads.shape[:3], 2 * half])]
    return p.concat([*turned, p.narrow(heads, 3, 2 * half, size - 2 * half)], 3)


@operator("Attention")
def attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    valid_keys: Tensor | None = None,
) -> list[Tensor]:
    expect_floats(q)
    query = widen(_heads(node, q, "q_num_heads", "Q"))
    key, value = _heads(node, k, "kv_num_heads", "K"), _heads(node, v, "kv_num_heads", "V")
    offset: Dim | Tensor = 0
    if past_key is not None and past_value is not None and valid_keys is None:
        key, value = p.concat([past_key, key], 2), p.concat([past_value, value], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise OperandError("expected past_key and past_value together, and then no nonpad_kv_seqlen")
    elif valid_keys is not None:
        valid_keys = along(p.cast(p.conform(valid_keys, query.shape[:1], "nonpad_kv_seqlen"), INT64), 0, 4)
        offset = valid_keys - query.shape[2]

    scores = scores_of(query, key, node.attributes.get("scale"))
    limited = capped(scores, node.attributes["softcap"])
    masked = _masked(node, limited, mask, offset, valid_keys)
    weights = _softmax(node, masked)
    y = p.cast(_per_head(p.cast(weights, widened(value.dtype)), widen(value)), q.dtype)

    mode = node.attributes["qk_matmul_output_mode"]
    p.require(0 <= mode <= 3, "expected a qk_matmul_output_mode in [0, 3], found {}", mode)
    shown = (scores, limited, masked, weights)[mode]
    return [join_heads(y) if q.rank == 3 else y, key, value, p.cast(shown, q.dtype)]


def _per_head(a: Tensor, b: Tensor) -> Tensor:
    """A product in which each head of `b` serves a group of consecutive heads of `a`."""
    batch, heads, rows, depth = a.shape
    group = exact_division(heads, b.shape[1], "the number of query heads")
    # With a group's rows on one axis, it is a single batched GEMM.
    product = p.dot(p.reshape(a, [batch, b.shape[1], group * rows, depth]), b, 2, 1)
    return p.reshape(product, [batch, heads, rows, b.shape[3]])


def _masked(node: Node, scores: Tensor, mask: Tensor | None, offset: Dim | Tensor, valid_keys: Tensor | None) -> Tensor:
    """The scores with the mask, causality, the window and the key lengths applied.

    `offset` is the number of keys that come before the first query.
    """
    key, query = p.positions(scores.shape, 3), p.positions(scores.shape, 2) + offset
    allowed = [] if valid_keys is None else [key < valid_keys]
    left, right = node.attributes.get("left_window_size", -1), node.attributes.get("right_window_size", -1)
    p.require(min(left, right) >= -1, "expected window sizes of at least -1, found {} and {}", left, right)
    if left >= 0:
        allowed.append(query - key <= left)
    if node.attributes["is_causal"]:
        allowed.append(key <= query)
    elif right >= 0:
        allowed.append(key - query <= right)
    if mask is not None:
        expect_rank(mask, 1, "attn_mask", or_more=True)
        missing = dims.maximum(scores.shape[3] - mask.shape[-1], 0)
        if mask.dtype == BOOL:
            allowed.append(p.broadcast_to(pad_last(mask, [(0, missing)], False), scores.shape))
        else:
            bias = pad_last(p.cast(mask, scores.dtype), [(0, missing)], -math.inf)
            scores = scores + p.broadcast_to(bias, scores.shape)
    return p.where(functools.reduce(Tensor.__and__, allowed), scores, -math.inf) if allowed else scores


def _softmax(node: Node, scores: Tensor) -> Tensor:
    scores = p.cast(scores, widened(type_attribute(node, "softmax_precision", scores.dtype)))
    expect_floats(scores)
    weights, factor = _exponentials(scores)
    return weights * factor


@operator("RotaryEmbedding")
@on_floats
def rotary_embedding(node: Node, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None) -> Tensor:
    heads = _heads(node, x, "num_heads", "X")
    batch, _, length, head_size = heads.shape
    width = node.attributes["rotary_embedding_dim"] or head_size
    half = exact_division(width, 2, "the rotated size")
    if position_ids is not None:
        cos, sin = p.take(cos, position_ids, 0), p.take(sin, position_ids, 0)
    cos, sin = (p.broadcast_to(table, [batch, length, half]) for table in (cos, sin))
    y = rotate(heads, cos, sin, interleaved=node.attributes["interleaved"])
    return join_heads(y) if x.rank == 3 else y
