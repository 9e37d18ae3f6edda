"""The option `timeout`, which covers a whole run of onnxruntime's session, with all its regions and kernels."""

from __future__ import annotations

import threading
import time

from cudaep._execution import Run, RunLock


class Timeout:
    """A session's timeout, and when each of its runs in progress began."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        # By thread. On a thread of onnxruntime's, Python's own thread-local values last only for one callback.
        self._starts: dict[int, float] = {}

    def begin(self) -> None:
        self._starts[threading.get_ident()] = time.monotonic()

    def end(self) -> None:
        self._starts.pop(threading.get_ident(), None)

    def run(self, lock: RunLock) -> Run:
        """One node's part in the run, unless the time is up."""
        run = Run(lock, None, self.seconds)
        if self.seconds is not None and (starts := self._starts.copy()):
            # A thread that runs nodes in parallel may serve any run, so it goes by the one that has most time left.
            run.extend_deadline(starts.get(threading.get_ident(), max(starts.values())) - time.monotonic())
            run.poll()
        return run
