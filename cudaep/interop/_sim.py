"""Sharing with `sim`: the host's memory under a GPU's rules, and a check that no wait is missing."""

from __future__ import annotations

import gc
import threading
import weakref
from typing import TypeAlias

import numpy as np

from cudaep._devices import Array
from cudaep._devices.sim.array import SimArray, contents_of
from cudaep._devices.sim.memory import Allocation
from cudaep._dtypes import DType, HostArray
from cudaep._errors import FeedError
from cudaep.interop import _vulkan
from cudaep.interop._driver import HostDriver, Mapped
from cudaep.interop._fields import Refused

_imported: weakref.WeakSet[Allocation] = weakref.WeakSet()
_lock = threading.Lock()

_Span: TypeAlias = tuple[weakref.ref[Allocation], int, int]
"""An import and addresses in it. A later import may get the same addresses."""


class SimDriver(HostDriver):
    """The driver of the simulated GPU, which is the one that a software Vulkan driver draws with."""

    name = "sim"

    def mismatch(self, key: str, identity: bytes) -> str | None:
        """What this device is, unless `identity` is the UUID of a software Vulkan device."""
        if key == "device_luid":
            return "has no LUID"
        own = _vulkan.software_uuids()
        if identity in own:
            return None
        return f"is the software Vulkan device, {own[0].hex() if own else 'which is not installed'}"

    def map_host(self, memory: HostArray) -> Mapped:
        with _lock:
            if _is_imported(memory):
                gc.collect()
                if _is_imported(memory):  # As cuMemHostRegister.
                    raise Refused("handle", "the range is imported already; close that import, and drop its arrays")
            allocation, on_host = Allocation(memory), super().map_host(memory)
            _imported.add(allocation)

        def array(offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
            return SimArray(on_host.array(offset, shape, dtype), allocation)

        return Mapped(on_host.address, array)


def _is_imported(memory: HostArray) -> bool:
    return any(np.may_share_memory(memory, allocation.memory) for allocation in _imported)


class MissingWaitCheck:
    """A record of the imported bytes that a stream has used and then signalled away.

    A missing wait is a race, which a test may win a thousand times. This makes it an error on the second frame.
    """

    def __init__(self) -> None:
        self._used: set[_Span] = set()
        self._given: set[_Span] = set()
        self._known: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def __call__(self, array: SimArray) -> None:
        if array._allocation not in _imported:
            return
        low, high = np.lib.array_utils.byte_bounds(contents_of(array))
        if any(owner() is array._allocation and low < end and start < high for owner, start, end in self._given):
            raise FeedError(
                "sim: a semaphore wait is missing: the stream has signalled since it last used this memory, "
                "and has not waited for a later value, so the renderer may still be using it"
            )
        self._used.add((weakref.ref(array._allocation), low, high))

    def signalled(self, semaphore: object, value: int) -> None:
        self._known[semaphore] = value
        self._given |= self._used
        self._used.clear()

    def waited(self, semaphore: object, value: int) -> None:
        """Note a wait. One for a value that the stream has seen already says nothing new about the renderer."""
        if value > self._known.get(semaphore, 0):
            self._known[semaphore] = value
            self._given.clear()

    def synchronized(self) -> None:
        """Forget all uses, as the host may order the rest by means that are not seen here."""
        self._used.clear()
        self._given.clear()
