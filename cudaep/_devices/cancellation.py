"""Stopping a compilation. It is far below the run that it serves, so it finds that run in a context variable."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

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


def in_thread(job: Callable[[threading.Event], Result]) -> Result:
    """The result of a job that blocks. If the run stops first, the job's event is set and it is left to end alone.

    On a thread of its own, no Ctrl-C can come between its starting a process and its taking care of that.
    """
    outcome: list[Any] = []
    done, stop = threading.Event(), threading.Event()

    def work() -> None:
        try:
            outcome.append(job(stop))
        except BaseException as error:
            outcome.append(error)
        done.set()

    try:
        threading.Thread(target=work, name="cudaep compiler").start()
        while not done.wait(SECONDS_PER_POLL):
            poll()
    finally:
        stop.set()
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()  # Left in a variable, it would form a cycle with its own traceback.
    return outcome[0]  # type: ignore[no-any-return]
