"""A progress bar over the trips of the outermost loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cudaep._errors import Error
from cudaep._execution import Budget, Position
from cudaep._graph import printable

_STANDS_FOR_NO_LIMIT = 2**31 - 1
"""Exporters give a while loop the largest int32 or int64 as its trip count."""


@contextmanager
def progress_bar(budget: Budget) -> Iterator[None]:
    """One bar, which starts again for each outermost loop."""
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise Error("progress=True needs tqdm; install it with: pip install tqdm") from error
    bar: Any = None
    path = None

    def show(position: Position) -> None:
        nonlocal bar, path
        if position.path != path:
            if bar is not None:
                bar.close()
            path, total = position.path, max(position.limit, 0) if position.limit < _STANDS_FOR_NO_LIMIT else None
            # tqdm escapes a notebook's HTML itself, but not a terminal's control codes.
            bar = tqdm(desc=printable(path), total=total, unit=" trips", miniters=1)
        bar.update(position.trips - bar.n)

    budget.observer = show
    try:
        yield
        if bar is not None and bar.total is not None:
            bar.total = bar.n  # A loop that its condition has ended is complete.
    finally:
        if bar is not None:
            bar.close()
