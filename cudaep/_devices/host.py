"""Bringing a value from any device to the host."""

from __future__ import annotations

import sys
from typing import Any, Protocol, overload

import numpy as np

from cudaep._devices import dlpack
from cudaep._dtypes import HostArray
from cudaep._errors import DeviceError


class _Array(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Any: ...


@overload
def asnumpy(value: _Array) -> HostArray: ...
@overload
def asnumpy(value: list[Any] | tuple[Any, ...]) -> list[Any]: ...
@overload
def asnumpy(value: float | dict[Any, Any] | None) -> Any: ...
def asnumpy(value: Any) -> Any:
    """A value on the host: any device's array as NumPy's, a sequence as a list of them, a map or None as it is.

    It waits for a GPU array's contents. An array that is on the host already is not copied.
    """
    if type(value) in (np.ndarray, dict) or value is None:
        return value
    if isinstance(value, list | tuple):
        return [asnumpy(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    value = plain(value)
    if (view := dlpack.host_view(value)) is not None:
        return view
    if hasattr(type(value), "get") and hasattr(type(value), "strides"):  # CuPy's arrays and the simulator's.
        return value.get()
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return _foreign_to_host(value)
    return np.asarray(value)


def plain(value: Any) -> Any:
    """A PyTorch tensor as one whose memory holds its values. DLPack refuses gradients, and drops a lazy negation."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.detach().resolve_conj().resolve_neg()
    return value


def _foreign_to_host(value: Any) -> Any:
    try:
        import cupy

        return (cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)).get()
    except (ImportError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DeviceError(f"cannot bring a {type(value).__name__} to the host through CuPy: {error}") from error
