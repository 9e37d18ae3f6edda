"""Starting afresh in a forked child, which has none of its parent's other threads but all the locks that they held."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Register a function that each forked child calls first."""
    if os.name == "posix":
        os.register_at_fork(after_in_child=reset)
    return reset


class Lock:
    """A reentrant lock that a forked child finds free, unless the thread that forked is holding it."""

    def __init__(self) -> None:
        self.rlock = threading.RLock()
        self.holder: int | None = None
        """The thread that is doing something under the lock that it must not begin again, as from a signal handler."""
        _locks.add(self)

    # A `with` gets the lock's own methods. Ctrl-C could stop ones written in Python, and leave the lock held.
    @property
    def __enter__(self) -> Callable[[], bool]:
        return self.rlock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self.rlock.__exit__


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
is_child = False
"""Whether this process was forked from one that had imported cudaep."""


@after_fork
def _free_locks() -> None:
    global is_child
    is_child = True
    for lock in _locks:
        if lock.rlock.acquire(blocking=False):
            lock.rlock.release()
        else:
            lock.rlock, lock.holder = threading.RLock(), None


class cached_property(Generic[Value]):
    """A property that is computed once. Python 3.11's own does that under a lock, which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
