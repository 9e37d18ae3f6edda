"""Warnings that a process needs to hear only once."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
