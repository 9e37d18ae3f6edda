"""Packing a launch's arguments as CuPy does, and checking them against the kernel's signature, as CuPy does not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudaep._devices.sim.array import SimArray, address_of
from cudaep._devices.sim.engine import KernelEntry, Parameter
from cudaep._dtypes import DType, describe
from cudaep._errors import DeviceError


def pack(name: str, kernel: KernelEntry, arguments: Sequence[object]) -> list[bytes]:
    """Each argument's bytes. One that does not fit its parameter is an error."""
    if len(arguments) != kernel.parameter_count:
        raise DeviceError(f"sim: {name} takes {kernel.parameter_count} arguments, but was given {len(arguments)}")
    packed = []
    for index, argument in enumerate(arguments):
        parameter = kernel.parameters[index]
        content = _pointer(parameter, argument) if chr(parameter.kind) == "P" else _value(parameter, argument)
        if content is None:
            raise DeviceError(f"sim: argument {index} of {name} must be {_wanted(parameter)}, not {_found(argument)}")
        packed.append(content)
    return packed


def _dtype(kind: int, size: int) -> DType:
    return np.dtype(f"{chr(kind)}{size}")


def _pointer(parameter: Parameter, argument: object) -> bytes | None:
    if argument is None:
        return np.uintp(0).tobytes()
    if isinstance(argument, np.uintp):
        return argument.tobytes()
    # An array goes as a bare pointer, so its strides would be lost.
    if not isinstance(argument, SimArray) or not argument.flags.c_contiguous:
        return None
    if chr(parameter.target_kind) != "V" and argument.dtype != _dtype(parameter.target_kind, parameter.target_size):
        return None
    return np.uintp(address_of(argument)).tobytes()


def _value(parameter: Parameter, argument: object) -> bytes | None:
    if not isinstance(argument, np.ndarray | np.generic | int | float):
        return None
    value = np.asarray(argument)  # A Python int goes as int64 and a float as float64, whatever the kernel expects.
    fits = value.size == 1 and (value.dtype.kind, value.itemsize) == (chr(parameter.kind), parameter.size)
    return value.tobytes() if fits else None


def _wanted(parameter: Parameter) -> str:
    if chr(parameter.kind) == "V":
        return f"a struct of {parameter.size} bytes"
    if chr(parameter.kind) != "P":
        return str(_dtype(parameter.kind, parameter.size))
    typed = chr(parameter.target_kind) != "V"
    element = f" of {_dtype(parameter.target_kind, parameter.target_size)}" if typed else ""
    return f"a contiguous device array{element}, a numpy.uintp or None"


def _found(argument: object) -> str:
    if isinstance(argument, SimArray):
        layout = "" if argument.flags.c_contiguous else "strided "
        return f"a {layout}device array {describe(argument.dtype, argument.shape)}"
    if isinstance(argument, np.ndarray):
        return f"a host array {describe(argument.dtype, argument.shape)}"
    return str(argument.dtype) if isinstance(argument, np.generic) else f"a Python {type(argument).__name__}"
