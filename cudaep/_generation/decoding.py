"""The loop around a step decoder, in the NumPy that `jit` takes. It also runs as it is, around sessions on a CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cudaep._dtypes import HostArray
from cudaep._generation.last_position import LAST
from cudaep._generation.layout import ENCODER_MASK, HIDDEN, Layout
from cudaep._session import InferenceSession


@dataclass(frozen=True)
class Models:
    """What the loop calls. It is no tuple, whose numbers `jit` would take for inputs."""

    decoder: InferenceSession
    layout: Layout
    encoder: InferenceSession | None
    hidden: str
    """The encoder's output that the decoder attends to."""


class Sampling(NamedTuple):
    """How a token is chosen. A `temperature` of 0 takes the likeliest, and a `top_k` of 0 sets no limit."""

    temperature: float
    top_k: int
    top_p: float
    seed: np.uint64


def decode(
    models: Models,
    ids: HostArray,
    lengths: HostArray,
    source: dict[str, Any],
    count: int,
    eos: HostArray,
    sampling: Sampling,
) -> HostArray:
    """Up to `count` new tokens for each prompt, with the steps on the first axis.

    The prompts have these `lengths`, and are padded on the layout's side. `source` has the encoder's feeds.
    """
    batch, width = ids.shape
    context = {}
    if models.encoder is not None:
        wanted = [x.name for x in models.encoder.get_inputs()]
        hidden = models.encoder.run([models.hidden], {name: source[name] for name in wanted})[0]
        context = {HIDDEN: hidden, ENCODER_MASK: source.get("attention_mask", np.ones(hidden.shape[:2], np.int64))}
    places = np.arange(width)
    mask, positions, last = np.ones((batch, width), np.int64), places + np.zeros_like(ids), np.full(batch, -1)
    if batch == 1 or models.layout.padding is None:
        lengths = np.full(batch, width)
    elif models.layout.padding == "left":
        positions = places - (width - lengths)[:, None]
        mask, positions = (positions >= 0).astype(np.int64), np.maximum(positions, 0)
    else:
        mask, last = (places < lengths[:, None]).astype(np.int64), lengths - 1 - width
    cache = {x.past: np.zeros((batch, *x.row_shape), x.dtype) for x in models.layout.caches}
    if models.layout.takes_one_token:
        logits, cache = _step(models, ids[:, :1], mask[:, :1], positions[:, :1], places[:1], last, context, cache, True)
        for k in range(1, width):
            one = ids[:, k][:, None], mask[:, : k + 1], np.full((batch, 1), k), np.full(1, k)
            logits, cache = _step(models, *one, last, context, cache, False)
    else:
        logits, cache = _step(models, ids, mask, positions, places, last, context, cache, True)

    rng = np.random.default_rng(sampling.seed)
    token, is_done, tokens = np.zeros(batch, np.int64), np.zeros(batch, bool), np.zeros((0, batch), np.int64)
    for k in range(count):
        # A trip ends with its token, so that a stream has that without waiting for the next step.
        if k > 0:
            mask = np.concatenate([mask, np.ones((batch, 1), np.int64)], axis=1)
            positions, places, last = (lengths + k - 1)[:, None], np.full(1, width + k - 1), np.full(batch, -1)
            logits, cache = _step(models, token[:, None], mask, positions, places, last, context, cache, False)
        token = np.where(is_done, token, _choose(logits, sampling, rng))
        tokens, is_done = np.concatenate([tokens, token[None]]), (token[:, None] == eos).any(axis=1)
        if is_done.all():
            break
    return tokens


def _step(
    models: Models,
    ids: HostArray,
    mask: HostArray,
    positions: HostArray,
    places: HostArray,
    last: HostArray,
    context: dict[str, HostArray],
    cache: dict[str, HostArray],
    is_prompt: bool,
) -> tuple[HostArray, dict[str, HostArray]]:
    """The logits at the `last` position of each row, counted from its end, and the cache after these `ids`."""
    known = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": positions,
        "cache_position": places,
        "use_cache_branch": np.array([not is_prompt]),
        "num_logits_to_keep": np.array(1),
        "logits_to_keep": np.array(1),
        LAST: last[:, None, None],
        **context,
    }
    feeds = {name: known[name].astype(dtype) for name, dtype in models.layout.inputs}
    renewed = [x for x in models.layout.caches if is_prompt or x.grows]
    logits, *presents = models.decoder.run(["logits", *[x.present for x in renewed]], {**feeds, **cache})
    if logits.ndim == 3 and is_prompt and LAST not in feeds:
        logits = logits[np.arange(len(ids)), last]
    elif logits.ndim == 3:
        logits = logits[:, 0]
    return logits, {**cache, **{renewed[k].past: x for k, x in enumerate(presents)}}


def _choose(logits: HostArray, sampling: Sampling, rng: np.random.Generator) -> Any:
    if sampling.temperature == 0:
        return logits.argmax(axis=1)
    scores = logits.astype(np.float64)
    weights = np.exp((scores - scores.max(axis=1, keepdims=True)) / sampling.temperature)
    if sampling.top_k > 0 or sampling.top_p < 1:
        weights = np.where(weights >= _least_kept(weights, sampling), weights, 0.0)
    totals = np.cumsum(weights, axis=1)
    return ((totals >= (1 - rng.random((len(logits), 1))) * totals[:, -1:]) & (weights > 0)).argmax(axis=1)


def _least_kept(weights: HostArray, sampling: Sampling) -> Any:
    """For each row, the least weight that is among the `top_k`, and within `top_p` of those."""
    falling = -np.sort(-weights, axis=1)
    if sampling.top_k > 0:
        falling = np.where(np.arange(weights.shape[1]) < sampling.top_k, falling, 0.0)
    totals = np.cumsum(falling, axis=1)
    is_kept = (totals - falling < sampling.top_p * totals[:, -1:]) & (falling > 0)
    return np.where(is_kept, falling, 1.0).min(axis=1, keepdims=True)
