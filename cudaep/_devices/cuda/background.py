"""Jobs that block, on threads of their own."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import sys
from collections.abc import Callable

from cudaep._devices.forking import after_fork

_SECONDS_AT_EXIT = 10

_running: set[_thread.LockType] = set()
after_fork(_running.clear)


def start(job: Callable[[], None], seconds: float) -> None:
    """Start `job`, and wait for it at most so long.

    Finalisers call this, at any point of any thread. `threading` would take locks that the thread may be holding.
    """
    jobs, busy = [job], _thread.allocate_lock()

    def run() -> None:
        try:
            with contextlib.suppress(RuntimeError):  # CUDA's error, which the next run or wait raises too.
                jobs.pop()()  # Nothing of the job is left alive when the wait ends.
        finally:
            _running.discard(busy)
            busy.release()

    if sys.is_finalizing():
        return
    busy.acquire()
    _running.add(busy)
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # The interpreter is exiting.
        _running.discard(busy)
    else:
        _wait(busy, seconds)


def _wait(busy: _thread.LockType, seconds: float) -> None:
    if busy.acquire(timeout=seconds):
        busy.release()


@atexit.register
def _wait_for_all() -> None:
    """CUDA must not be shut down under a thread that is inside it."""
    for busy in list(_running):
        _wait(busy, _SECONDS_AT_EXIT)
