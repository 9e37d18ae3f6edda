"""A progress bar over the trips of the outermost loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cudaep._execution import Position, Run
from cudaep._graph import MAP, printable

_STANDS_FOR_NO_LIMIT = 2**31 - 1
"""Exporters give a while loop the largest int32 or int64 as its trip count."""


@contextmanager
def progress_bar(run: Run) -> Iterator[None]:
    """One bar, which starts again for each outermost loop."""
    from tqdm.auto import tqdm  # It is slow to import.

    bar: Any = None
    path = None

    def show(position: Position) -> None:
        nonlocal bar, path
        if position.path != path:
            if bar is not None:
                bar.close()
            path, total = position.path, max(position.limit, 0) if position.limit < _STANDS_FOR_NO_LIMIT else None
            # tqdm escapes a notebook's HTML itself, but not a terminal's control codes.
            bar = tqdm(desc=printable(path), total=total, unit=" instances" if path == MAP else " trips", miniters=1)
        bar.update(position.trips - bar.n)

    run.on_progress = show
    try:
        yield
        if bar is not None and bar.total is not None:
            bar.total = bar.n  # A loop that its condition has ended is complete.
    finally:
        if bar is not None:
            bar.close()
