"""Imported memory, of which two mappings at different addresses may be the same bytes."""

from __future__ import annotations

from collections.abc import Hashable

from cudaep._devices.forking import Lock

HOST_POINTER = "host pointer"
"""The identity of memory that was given by its address. It may be that of any exported allocation, but of no other."""

_imports: dict[range, Hashable] = {}
"""Each import's addresses, and what tells its allocation from others. One that has ended can only cost a copy."""
_lock = Lock()


def note_import(addresses: range, identity: Hashable) -> None:
    global _imports
    with _lock:
        others = {x: y for x, y in _imports.items() if x.stop <= addresses.start or addresses.stop <= x.start}
        _imports = others | {addresses: identity}


def may_alias(first: int, second: int) -> bool:
    """Whether two addresses lie in two imports that may be of one allocation."""
    if not (imports := _imports):
        return False
    one, other = (next((x for x in imports if address in x), None) for address in (first, second))
    if one is None or other is None or one == other:
        return False
    return (imports[one] == imports[other]) != (HOST_POINTER in (imports[one], imports[other]))
