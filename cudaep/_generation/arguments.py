"""Checking the arguments of `generate`."""

from __future__ import annotations

import math
import numbers
import secrets
from typing import Any

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import INT64, HostArray
from cudaep._errors import FeedError
from cudaep._generation.decoding import Sampling
from cudaep._session.session import whole_number

_EOS_SLOTS = 8
"""The end tokens are filled up to a multiple of this, so that their number compiles nothing."""


def _integers(name: str, given: Any, kinds: str = "iu") -> HostArray:
    try:
        array = np.asarray(given if isinstance(given, list | tuple | range | int) else asnumpy(given))
    except (TypeError, ValueError) as error:
        raise FeedError(f"expected {name} as an array of integers: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        raise FeedError(f"expected {name} as integers, found {array.dtype}")
    if array.size and not 0 <= int(array.min()) <= int(array.max()) < 2**63:
        raise FeedError(f"expected {name} to be 0 or more, found from {array.min()} to {array.max()}")
    return array.astype(INT64)


def prompts(input_ids: Any, attention_mask: Any) -> list[HostArray]:
    """Each prompt's tokens, without its padding."""
    if attention_mask is None and isinstance(input_ids, list | tuple) and all(hasattr(x, "__len__") for x in input_ids):
        rows = [_integers("input_ids", x) for x in input_ids]
    else:
        rows = list(ids := np.atleast_2d(_integers("input_ids", input_ids)))
        if attention_mask is not None:
            mask = np.atleast_2d(_integers("attention_mask", attention_mask, "biu"))
            if mask.shape != ids.shape or (mask > 1).any():
                raise FeedError(f"expected attention_mask as 0s and 1s in the shape {ids.shape} of input_ids")
            rows = [row[kept == 1] for row, kept in zip(ids, mask, strict=True)] if ids.ndim == 2 else rows
    if not rows or any(x.ndim != 1 or not x.size for x in rows):
        raise FeedError("expected input_ids as a row for each prompt, each with at least one token")
    return rows


def end_tokens(eos: Any) -> HostArray:
    listed = _integers("eos", list(eos) if isinstance(eos, set | frozenset) else eos).ravel()
    return np.pad(listed, (0, -len(listed) % _EOS_SLOTS if len(listed) else _EOS_SLOTS), constant_values=-1)


def sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling:
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
        raise FeedError(f"expected temperature to be a number, 0 or more, found {temperature!r}")
    if not (top_p is None or (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1)):
        raise FeedError(f"expected top_p to be above 0 and at most 1, found {top_p!r}")
    if not (seed is None or (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64)):
        raise FeedError(f"expected seed to be an integer from 0 to 2**64 - 1, found {seed!r}")
    return Sampling(
        float(temperature),
        0 if top_k is None else whole_number("top_k", top_k, 0),
        1.0 if top_p is None else float(top_p),
        np.uint64(secrets.randbits(64) if seed is None else int(seed)),
    )
