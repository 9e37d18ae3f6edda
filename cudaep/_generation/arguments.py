"""Checking the arguments of `generate`."""

from __future__ import annotations

import math
import numbers
import secrets
from collections.abc import Sized
from typing import Any

import numpy as np

from cudaep._devices import asnumpy
from cudaep._dtypes import INT64, HostArray
from cudaep._errors import FeedError
from cudaep._generation.decoding import Sampling
from cudaep._session.arguments import whole_number

_EOS_SLOTS = 8
"""The end tokens are filled up to a multiple of this, so that their number compiles nothing."""


def _integers(name: str, given: Any, kinds: str = "iu") -> HostArray:
    try:
        array = np.asarray(given if isinstance(given, list | tuple | range | int) else asnumpy(given))
    except (TypeError, ValueError) as error:
        raise FeedError(f"expected {name} as an array of integers: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        raise FeedError(f"expected {name} as integers, found {array.dtype}")
    return array


def _rows(name: str, given: Any, kinds: str = "iu") -> list[HostArray]:
    """The rows of an array, or of lists of any lengths. A flat list is one row."""
    if isinstance(given, list | tuple) and all(isinstance(x, Sized) for x in given):
        rows = [_integers(name, x, kinds) for x in given]
    else:
        rows = list(np.atleast_2d(_integers(name, given, kinds)))
    if not rows or any(x.ndim != 1 or not x.size for x in rows):
        raise FeedError(f"expected {name} as a row for each prompt, each with at least one token")
    return rows


def _masks(attention_mask: Any, rows: list[HostArray]) -> list[HostArray]:
    """For each row, whether each of its tokens counts."""
    if attention_mask is None:
        return [np.ones(len(x), bool) for x in rows]
    masks = _rows("attention_mask", attention_mask, "biuf")
    if list(map(len, masks)) != list(map(len, rows)) or not all(((x == 0) | (x == 1)).all() for x in masks):
        raise FeedError("expected attention_mask as a 0 or a 1 for each token of input_ids")
    if not all(x.any() for x in masks):
        raise FeedError("expected attention_mask to have at least one 1 in each row")
    return [x == 1 for x in masks]


def _tokens(row: HostArray) -> HostArray:
    if not 0 <= int(row.min()) <= int(row.max()) < 2**63:
        raise FeedError(f"expected input_ids to be 0 or more, found from {row.min()} to {row.max()}")
    return row.astype(INT64)


def prompts(input_ids: Any, attention_mask: Any) -> list[HostArray]:
    """Each prompt's tokens, without its padding."""
    rows = _rows("input_ids", input_ids)
    return [_tokens(row[kept]) for row, kept in zip(rows, _masks(attention_mask, rows), strict=True)]


def texts(input_ids: Any, attention_mask: Any) -> tuple[HostArray, HostArray]:
    """An encoder's tokens and their mask. Padding stays where it is, and short rows get more on the right."""
    rows = _rows("input_ids", input_ids)
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), INT64)
    for k, (row, kept) in enumerate(zip(rows, _masks(attention_mask, rows), strict=True)):
        ids[k, : len(row)], mask[k, : len(row)] = _tokens(np.where(kept, row, np.maximum(row, 0))), kept
    return ids, mask


def end_tokens(eos: Any) -> HostArray:
    listed = _integers("eos", list(eos) if isinstance(eos, set | frozenset) else eos).astype(INT64).ravel()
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
        np.uint64(secrets.randbits(63) if seed is None else int(seed)),
    )
