"""Checks of the options that sessions, jitted functions and the plugin take."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from cudaep._errors import FeedError
from cudaep._session.feeds import quoted


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FeedError(f"expected {name} to be one of {quoted(list(choices))}, found {value!r}")


def whole_number(name: str, value: Any, least: int, most: float = 2**62) -> int:
    """An argument as an `int`, for which `most` is as good as any more. 1e6 is as good as 1_000_000."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) != math.inf
    if not (is_number and value >= least and value == int(value)):
        raise FeedError(f"expected {name} to be a whole number, {least} or more, found {value!r}")
    return int(min(int(value), most))


def as_seed(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 0, math.inf)


def as_seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise FeedError(f"expected {name} to be a number of seconds, 0 or more, found {value!r}")
    return float(seconds)


def as_names(argument: str, given: Any) -> tuple[str, ...]:
    is_listed = isinstance(given, Iterable) and not isinstance(given, str)
    names = () if given is None else tuple(given) if is_listed else (given,)
    if not all(isinstance(name, str) for name in names):
        raise FeedError(f"expected {argument} as a list of names, found {given!r}")
    return names
