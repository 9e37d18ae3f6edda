"""Stopping a compilation. It is far below the run that it serves, so it finds that run in a context variable."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar
from typing import Protocol, TypeVar

Result = TypeVar("Result")

SECONDS_PER_POLL = 0.02


class Stoppable(Protocol):
    """A run, as a compiler sees it."""

    def poll(self, *, is_compiling: bool) -> None:
        """Raise if the run is not to go on."""


current_run: ContextVar[Stoppable | None] = ContextVar("cudaep_run", default=None)


def poll() -> None:
    """Raise if the run that is being compiled for has been cancelled, or its time is up."""
    if (run := current_run.get()) is not None:
        run.poll(is_compiling=True)


def in_thread(job: Callable[[], Result]) -> Result:
    """The result of a library call that cannot be interrupted. A run that stops leaves it to finish on its own."""
    future: futures.Future[Result] = futures.Future()

    def work() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="cudaep compiler").start()
    while not futures.wait([future], SECONDS_PER_POLL).done:
        poll()
    return future.result()
