"""The simulated stream that is current."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Literal, TypeAlias

from cudaep._devices.sim import log
from cudaep._devices.sim.pool import current_stream
from cudaep._errors import DeviceError

Order: TypeAlias = Literal["ascending", "descending"]

current_order: ContextVar[Order | None] = ContextVar("current_order", default=None)
"""The thread order of the active device, and None outside `activate`."""


def require_active(what: str) -> Order:
    """Count a piece of work on the active device's stream."""
    order = current_order.get()
    if order is None:
        raise DeviceError(f"sim: {what} outside `activate`, where a GPU would use the caller's device and stream")
    current_stream.get().queued += 1
    return order


def launch(kernel: str) -> Order:
    order = require_active(kernel)
    log.note(log.Launch(kernel))
    return order
