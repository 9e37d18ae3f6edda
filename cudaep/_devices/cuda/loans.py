"""Memory borrowed from the caller, whose allocator knows nothing of our stream."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from cudaep._devices.cuda.quarantine import Quarantine
from cudaep._devices.cuda.runtime import Event


class Loan:
    """The owner of the arrays over a lender's memory, which therefore dies with the last of them."""

    def __init__(self, loans: Loans, lender: object) -> None:
        self._loans = loans
        self._lender = lender

    def __del__(self) -> None:
        self._loans.end(self._lender)


class Loans:
    """The lenders of borrowed memory, each kept alive until the work queued before its loan ended has finished.

    PyTorch or JAX would otherwise hand the memory to new work on a stream of its own, while ours still reads it.
    """

    def __init__(self, is_idle: Callable[[], bool], quarantine: Quarantine) -> None:
        self._is_idle, self._quarantine = is_idle, quarantine
        self._watched: dict[int, weakref.ref[object]] = {}
        self._ended: deque[object] = deque()
        self._batches: deque[tuple[Event, list[object]]] = deque()

    def end(self, lender: object) -> None:
        with contextlib.suppress(RuntimeError):  # A failed context reads nothing more.
            if not self._is_idle():
                self._ended.append(lender)

    def watch(self, array: object, block: object, nbytes: int) -> None:
        """Keep `block` beyond the death of `array`, which is one of CuPy's own, if our stream is busy then.

        It returns to the pool of the stream that it was made on, and only the current one waits for a run.
        """
        if (key := id(array)) in self._watched:
            return

        def dropped(_: object) -> None:
            self._watched.pop(key, None)
            with contextlib.suppress(RuntimeError):
                if not self._is_idle():
                    self._quarantine.add(block, nbytes)
                    self._quarantine.attend()

        self._watched[key] = weakref.ref(array, dropped)

    def collect(self, record: Callable[[], Event]) -> None:
        """Let go of what is no longer in use, without waiting."""
        if self._ended:
            # One by one, because the garbage collector may end a loan at any moment.
            lenders = [self._ended.popleft() for _ in range(len(self._ended))]
            self._batches.append((record(), lenders))
        while self._batches and self._batches[0][0].done:
            self._batches.popleft()

    def release(self) -> None:
        """Let go of every lender whose loan has ended. The queue must be empty."""
        self._ended.clear()
        self._batches.clear()

    def close(self) -> None:
        """Let go of all lenders, for good. The queue stays empty from now on, and the stream may be gone."""
        self._is_idle = lambda: True
        self._watched.clear()
        self.release()
