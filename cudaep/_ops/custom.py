"""Operators that the user writes as Python functions on device arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from cudaep import _primitives as p
from cudaep._devices import BLOCK_THREADS, Array, CudaDevice, Device, Kernel
from cudaep._dtypes import SUPPORTED, DType, describe
from cudaep._errors import DeviceError, FeedError, OperandError
from cudaep._graph import Node
from cudaep._ops.registry import operator

Function = TypeVar("Function", bound=Callable[..., Any])

registered: dict[tuple[str, str], tuple[DType | None, ...]] = {}
"""The output types of each of the user's operators, by domain and name."""

_loaded: weakref.WeakKeyDictionary[Device, dict[tuple[str, str], Any]] = weakref.WeakKeyDictionary()


class KernelDevice:
    """The device as a user's kernel sees it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.name = device.name
        self.xp: Any = device.runtime.library if isinstance(device, CudaDevice) else np
        """CuPy, NumPy, or the simulator's part of CuPy."""

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return self._device.empty(shape, np.dtype(dtype))

    def launch(self, source: str, name: str, threads: int, *arguments: Any) -> None:
        """Run an `extern "C"` kernel of CUDA source on at least `threads` threads, in blocks of 256."""
        device = self._device
        if not isinstance(device, CudaDevice):
            raise DeviceError(f"'{device.name}' cannot launch the CUDA kernel {name}")
        # Not `Kernel`s, which would keep their device alive.
        functions = _loaded.setdefault(device, {})
        if (source, name) not in functions:
            (functions[source, name],) = device.runtime.load(source, [name])
        if threads > 0:
            Kernel(device, name, functions[source, name])(-(-int(threads) // BLOCK_THREADS), arguments)


def kernel(domain: str, op_type: str, *, outputs: Sequence[Any] = (None,)) -> Callable[[Function], Function]:
    """Register `function(device, *inputs, **attributes)` as an operator, for the sessions made from now on.

    The inputs are C-contiguous arrays of the session's device, which the function must not change, or None where the
    node omits one. It returns an array of that device for each of `outputs`: these are the element types, with None
    for the first input's. `device` has a `name`, the array library `xp`, `empty(shape, dtype)`, and
    `launch(source, name, threads, *arguments)` for a CUDA kernel.
    """
    for what, name in (("domain", domain), ("operator's name", op_type)):
        if not isinstance(name, str) or not name or "\0" in name:
            raise FeedError(f"expected the {what} as a string that is not empty, found {name!r}")
    if domain == "ai.onnx":
        raise FeedError("expected a domain of your own, found the standard one, whose operators cannot be replaced")
    types = _element_types(outputs)

    def register(function: Function) -> Function:
        if not callable(function):
            raise FeedError(f"expected a function for {domain}.{op_type}, found {function!r}")

        reason = f"{domain}.{op_type} is a Python function, which the compiler cannot see into"

        @operator(op_type, domain=domain)
        def run(node: Node, *inputs: p.Tensor | None) -> list[p.Tensor]:
            return p.foreign(reason, functools.partial(_call, function, types, node), inputs)

        registered[domain, op_type] = types
        return function

    return register


kernel.__module__ = "cudaep"


def _element_types(outputs: Sequence[Any]) -> tuple[DType | None, ...]:
    try:
        types = tuple(x if x is None else np.dtype(x) for x in outputs) if isinstance(outputs, list | tuple) else ()
    except TypeError:
        types = ()
    if not types or any(x is not None and x not in SUPPORTED for x in types):
        raise FeedError(f"expected outputs as a list of ONNX's numeric or bool types, or None, found {outputs!r}")
    return types


def _call(
    function: Callable[..., Any], types: Sequence[DType | None], node: Node, device: Device, inputs: list[Array | None]
) -> list[Array]:
    title = f"the kernel {getattr(function, '__name__', node.op_type)}"
    try:
        result = function(KernelDevice(device), *map(_read_only, inputs), **node.attributes)
    except Exception as error:
        raise OperandError(f"{title} raised {type(error).__name__}: {error}") from error
    results = result if isinstance(result, (tuple, list)) else [result]
    if len(results) != len(types):
        raise OperandError(f"expected {title} to return {len(types)} arrays, as registered, found {len(results)}")
    arrays = []
    for index, (value, dtype) in enumerate(zip(results, types, strict=True)):
        if dtype is None:
            if not inputs or inputs[0] is None:
                raise OperandError(f"output {index} of {title} takes the first input's type, but there is none")
            dtype = inputs[0].dtype
        array = device.adopt(np.asarray(value) if isinstance(value, np.generic) else value)
        if array is None or array.dtype != dtype:
            kind = type(value)
            found = f"{kind.__module__}.{kind.__name__}" if array is None else describe(array.dtype, array.shape)
            raise OperandError(f"expected {title} to return {dtype} on {device.name} as output {index}, found {found}")
        # The function may fill the same buffer again on the next trip.
        arrays.append(device.xp.copy(array, order="C"))
    return arrays


def _read_only(array: Array | None) -> Array | None:
    """An array that a kernel cannot write to, if it is NumPy's. No other library can enforce that."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.setflags(write=False)
    return array
