"""A run's progress through its outermost loops, as a bar or as calls of the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from cudaep._execution import Position, Run
from cudaep._graph import MAP, printable

_STANDS_FOR_NO_LIMIT = 2**31 - 1
"""Exporters give a while loop the largest int32 or int64 as its trip count."""


class Progress(NamedTuple):
    """How far a run has come: the outermost `loop` has made `trip` trips, of at most `total` if that is known.

    Under `map`, `loop` is None and the numbers count instances.
    """

    loop: str | None
    trip: int
    total: int | None


ProgressOption: TypeAlias = bool | Callable[[Progress], object]


@contextmanager
def showing_progress(run: Run, option: ProgressOption) -> Iterator[None]:
    with nullcontext(option) if callable(option) else _bar() as show:

        def report(position: Position) -> None:
            path, trips, limit = position
            total = int(max(limit, 0)) if limit < _STANDS_FOR_NO_LIMIT else None
            show(Progress(None if path == MAP else path, int(trips), total))

        run.on_progress = report
        yield


@contextmanager
def _bar() -> Iterator[Callable[[Progress], object]]:
    """One bar, which starts again for each outermost loop."""
    from tqdm.auto import tqdm  # It is slow to import.

    bar: Any = None
    loop = None

    def show(progress: Progress) -> None:
        nonlocal bar, loop
        if bar is None or progress.loop != loop:
            if bar is not None:
                bar.close()
            loop, unit = progress.loop, " instances" if progress.loop is None else " trips"
            # tqdm escapes a notebook's HTML itself, but not a terminal's control codes.
            bar = tqdm(desc=printable(loop or MAP), total=progress.total, unit=unit, miniters=1)
        bar.update(progress.trip - bar.n)

    try:
        yield show
        if bar is not None and bar.total is not None:
            bar.total = bar.n  # A loop that its condition has ended is complete.
    finally:
        if bar is not None:
            bar.close()
