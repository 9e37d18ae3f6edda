"""What the measuring process needs of a contender."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple


class Unavailable(Exception):
    """The machine lacks it, which is no failure."""


class Measurement(NamedTuple):
    """Making one tunes nothing, since others are made at the same time. The first `check` has the GPU to itself."""

    run: Callable
    """What is timed. It waits for its work, or queues it on the device's stream."""
    check: Callable
    """Does the same work, and raises if the result is wrong."""
    facts: Callable = dict
    repeats: int = 1
    """How many of the thing that is measured one `run` does."""
    context: Callable = contextlib.nullcontext
    """What `run` and `check` need around them."""
