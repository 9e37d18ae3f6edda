"""Feeds for the inputs that a command line leaves out, where only the time of a run is wanted."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudaep._cli import common
from cudaep._dtypes import BOOL, FLOATS, SUPPORTED, HostArray, describe
from cudaep._errors import Error, FeedError, RunError, StoppedError, printable, reworded
from cudaep._graph import Value, ValueType
from cudaep._session.session import model_of

_LOW, _HIGH = 0.1, 0.9
"""A float between them is a probability, and has a logarithm, a root and a reciprocal."""

_MOST_TRIPS = 1_000_000
"""A loop that waits for a made-up tolerance may never end."""


class _Sizes(NamedTuple):
    """What a single integer gets, which is most often a trip count, and the length of a free dimension."""

    integer: int
    length: int


_ATTEMPTS = _Sizes(100, 8), _Sizes(7, 8), _Sizes(1, 1)
"""The later ones are for models in which the integer is an index or bounds one, or the lengths must broadcast."""


def run_once(opened: common.OpenedModel) -> common.OpenedModel:
    """The model after its first run, with a feed for every input. What has been made up is printed."""
    graph = model_of(opened.session).graph
    missing = [x for x in graph.inputs if x.name not in opened.feeds and x not in graph.constants]
    if not (missing := [x for x in missing if not (x.type and x.type.optional)]):
        opened.run()
        return opened
    lengths, failures = dict(_named_lengths(graph.inputs, opened.feeds)), list[Error]()
    limit = _MOST_TRIPS if opened.arguments.max_trips is None else opened.arguments.max_trips
    for sizes in _ATTEMPTS:
        generator = np.random.default_rng(0)
        feeds = {x.name: _feed(x, sizes, lengths, generator) for x in missing}
        listed = ", ".join(f"'{name}' {_in_words(feed)}" for name, feed in feeds.items())
        # A session that has seen other lengths compiles a more general program.
        session = common.open_session(opened.model, opened.arguments) if failures else opened.session
        attempt = dataclasses.replace(opened, session=session, feeds=opened.feeds | feeds)
        try:
            attempt.run(max_trips=limit)
        except RunError as error:
            failures.append(reworded(error, f"{error}; that was with made-up inputs, so give real ones: {listed}"))
        except StoppedError as error:
            raise reworded(
                error, f"{error}; raise that limit, or give the inputs that were made up: {listed}"
            ) from None
        else:
            print(printable(f"cudaep: made up the inputs that were not given: {listed}"), file=sys.stderr)
            return attempt
    raise failures[0]


def _named_lengths(inputs: Sequence[Value], feeds: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """The lengths that the given feeds settle for the dimensions that have names."""
    for x in inputs:
        if x.type and isinstance(feed := feeds.get(x.name), np.ndarray):
            pairs = zip(x.type.shape or (), feed.shape, strict=False)
            yield from ((name, length) for name, length in pairs if isinstance(name, str))


def _feed(wanted: Value, sizes: _Sizes, lengths: Mapping[str, int], generator: np.random.Generator) -> Any:
    declared = wanted.type or ValueType()
    if declared.dtype is None or declared.dtype not in SUPPORTED or declared.shape is None:
        why = "the model does not declare its type and rank" if declared.host is None else f"it is a {declared.host}"
        raise FeedError(f"no feed for the input '{wanted.name}', and none can be made up, because {why}")
    dtype, is_single = declared.dtype, declared.shape in ((), (1,))
    shape = [x if isinstance(x, int) else lengths.get(x or "", sizes.length) for x in declared.shape]

    def tensor() -> HostArray:
        if dtype in FLOATS:
            return generator.uniform(_LOW, _HIGH, shape).astype(dtype)
        # One is a valid index, token, length, divisor and mask.
        return np.full(shape, sizes.integer if is_single and dtype != BOOL else 1, dtype)

    return [tensor() for _ in range(sizes.length)] if declared.kind == "sequence" else tensor()


def _in_words(feed: HostArray | list[HostArray]) -> str:
    if isinstance(feed, list):
        return f"= {len(feed)} items, each {_in_words(feed[0]).removeprefix('= ')}"
    if feed.size == 1:
        return f"= {feed.ravel()[0]!s}"
    contents = f"between {_LOW} and {_HIGH}" if feed.dtype in FLOATS else "of ones"
    return f"= {describe(feed.dtype, feed.shape)} {contents}"
