"""Ctrl-C, held back until a trip ends.

A trip that the host drives frees memory all the time, and Python drops a KeyboardInterrupt that lands in a finalizer.
"""

from __future__ import annotations

import signal
import threading


class HeldInterrupts:
    """A second Ctrl-C is not held, and a handler that the program has set is left alone."""

    def __init__(self) -> None:
        self.is_pending = False
        self._is_holding = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_holding:
            signal.signal(signal.SIGINT, self._hold)

    def _hold(self, *_: object) -> None:
        self.is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def release(self) -> None:
        """Raises the KeyboardInterrupt, if there has been one."""
        if self._is_holding:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending:
            raise KeyboardInterrupt
