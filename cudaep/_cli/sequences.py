"""Which arrays of an archive are a sequence's items, and in what order. Only their names say so."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from cudaep._errors import FeedError
from cudaep._session.feeds import quoted


def own_items(name: str, keys: Collection[str], path: Path) -> list[str]:
    """The keys `name/0`, `name/1` and so on, in order. There may be none."""
    return _numbered(f"{name}/", keys, path)


def given_items(name: str, keys: Collection[str], path: Path) -> list[str]:
    """The keys of an archive that was given for a sequence: its own, or else all if they differ only in a number."""
    if items := own_items(name, keys, path):
        return items
    prefixes = {key.rstrip("0123456789") for key in keys}
    if len(prefixes) == 1:
        items = _numbered(prefixes.pop(), keys, path)
    if len(items) != len(keys):
        raise FeedError(
            f"{path}: expected the items of the sequence '{name}' as '{name}/0', '{name}/1' and so on, "
            f"or nothing but the arrays of numpy.savez(file, *items), found {quoted(list(keys))}"
        )
    return items


def _numbered(prefix: str, keys: Collection[str], path: Path) -> list[str]:
    pattern = re.compile(re.escape(prefix) + "([0-9]{1,100})")
    numbered = sorted((int(match[1]), key) for key in keys if (match := pattern.fullmatch(key)))
    for position, (number, key) in enumerate(numbered):
        if number > position:
            raise FeedError(f"{path}: expected items numbered from 0 on, found '{key}' but no '{prefix}{position}'")
        if number < position:
            raise FeedError(f"{path}: expected one item {number}, found '{numbered[number][1]}' and '{key}'")
    return [key for _, key in numbered]
