"""The option `timeout`, which covers a whole run of onnxruntime's session, with all its regions and kernels."""

from __future__ import annotations

import threading
import time

from cudaep._execution import Run, RunLock


class Timeout(threading.local):
    """A session's timeout, and when this thread's run began. On a thread of onnxruntime's, a node has it whole."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.start: float | None = None

    def run(self, lock: RunLock) -> Run:
        """One node's part in the run, unless the time is up."""
        run = Run(lock, None, self.seconds)
        if self.seconds is not None and self.start is not None:
            run.extend_deadline(self.start - time.monotonic())
            run.poll()
        return run
