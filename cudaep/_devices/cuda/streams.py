"""A caller's stream, whichever library it comes from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cudaep._errors import DeviceError

LEGACY, PER_THREAD = 1, 2
"""CUDA's handles for its two default streams. 0 is either, depending on how the code that uses it was built."""


class ForeignStream(NamedTuple):
    """A stream that the caller made, in CUDA's stream protocol."""

    handle: int
    owner: object
    """Kept so that the stream is not destroyed."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def foreign_stream(stream: Any) -> ForeignStream:
    handle = _handle(stream)
    if isinstance(handle, bool) or not isinstance(handle, int | np.integer) or not 0 <= handle < 2**63:
        raise DeviceError(
            f"{stream!r} is no CUDA stream; expected a CuPy or PyTorch stream, "
            "an object with __cuda_stream__, or an integer handle"
        )
    if handle == PER_THREAD:
        raise DeviceError("the per-thread default stream cannot be used, because a session may run on any thread")
    return ForeignStream(int(handle) or LEGACY, stream)


def _handle(stream: Any) -> object:
    if hasattr(stream, "__cuda_stream__") and not isinstance(stream, type):
        protocol = stream.__cuda_stream__
        match protocol() if callable(protocol) else protocol:  # The protocol's first draft made it a property.
            case (0, handle):
                return handle
            case other:
                raise DeviceError(f"__cuda_stream__ gave {other!r}; expected the version 0 and a handle")
    return getattr(stream, "cuda_stream", stream)
