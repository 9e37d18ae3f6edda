"""The memory that a run holds, and its limit."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

from cudaep._devices import host_memory
from cudaep._dtypes import DType, describe
from cudaep._errors import DeviceError

LEAST_METERED_BYTES = 4096
"""Following a smaller array would cost as much as computing it. Whoever collects such arrays asks for `item_bytes`."""

ITEM_BYTES = 256
"""About what the Python objects around an array take."""

GPU_LIMIT = 1 << 40
"""Beyond any GPU. Its allocator refuses what it lacks, and nothing gets killed."""

_BYTES_PER_LOOK = 1 << 25
"""The host's free memory is looked up each time that a run has grown by so much."""


class OutOfMemoryError(DeviceError):
    """An allocation failed or was refused. The device stays usable."""


def default_limit(is_on_host: bool) -> int:
    """The other half is for the model, the feeds, and the temporaries inside the array library."""
    return int(min(host_memory.total() / 2, GPU_LIMIT)) if is_on_host else GPU_LIMIT


def item_bytes(x: Any) -> int:
    """What keeping a tensor costs beyond what is metered: its Python objects, and its elements if they are few."""
    size: int = math.prod(x.shape) * x.dtype.itemsize
    return ITEM_BYTES + (size if size < LEAST_METERED_BYTES else 0)


def too_large(what: str, size: int, limit: float, held: int = 0) -> str:
    beside = f" beside the {held} that the run holds" if size <= limit else ""
    return f"{what} needs {size} bytes{beside}, which is beyond memory_limit={limit}"


class _Charge(weakref.ref[Any]):
    """A weak reference to an array, with the bytes that it was charged."""

    __slots__ = ("key", "size")
    key: int
    size: int


def _owner(array: Any) -> Any:
    """What all the views of an array keep alive. Its base may be None, or bytes, which have no weak references."""
    return array.base if type(array.base).__weakrefoffset__ else array


class Meter:
    """One run's arrays, each for as long as it or a view of it lives.

    With `minds_host`, an allocation is also refused if it would take more than half of what the host has free.
    """

    __slots__ = ("_charges", "_freed", "_held", "_unquestioned", "limit")

    def __init__(self, limit: float = math.inf, minds_host: bool = False) -> None:
        self.limit, self._held = limit, 0
        self._unquestioned = _BYTES_PER_LOOK if minds_host and limit > _BYTES_PER_LOOK else limit
        self._charges: dict[int, _Charge] = {}
        self._freed: list[_Charge] = []

    @property
    def left(self) -> float:
        self._collect()
        return self.limit - self._held

    def require(self, size: int, what: str | tuple[DType, Sequence[int]]) -> None:
        """Raise `OutOfMemoryError` unless `size` more bytes fit."""
        if self._held + size <= self._unquestioned:
            return
        name = what if isinstance(what, str) else describe(*what)
        if size > self.left:
            raise OutOfMemoryError(too_large(name, size, self.limit, self._held))
        if self._held + size > self._unquestioned:
            if 2 * (size + _BYTES_PER_LOOK) > (free := host_memory.available()):
                raise OutOfMemoryError(
                    f"{name} needs {size} bytes, and the machine has only {free} free; set memory_limit to try anyway"
                )
            self._unquestioned = min(self._held + size + _BYTES_PER_LOOK, self.limit)

    def charge(self, array: Any, source: Any = None) -> None:
        """Count an array's memory, unless it is counted already, or the array is a view of `source`."""
        owner = _owner(array)
        if self.limit == math.inf or (source is not None and owner is _owner(source)):
            return
        self._collect()
        if (key := id(owner)) not in self._charges:
            # A callback written in Python would swallow a Ctrl-C that came during it.
            self._charges[key] = charge = _Charge(owner, self._freed.append)
            charge.key, charge.size = key, array.nbytes
            self._held += charge.size

    def _collect(self) -> None:
        while self._freed:
            self._held -= self._charges.pop(self._freed.pop().key).size
