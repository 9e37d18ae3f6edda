"""A fused node's inputs and outputs in host memory, by way of the functions for them in `_shim.c`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import SUPPORTED
from cudaep.ort._abi import CODES, Word, api, put
from cudaep.ort._shim import function_address, shim

_PYTHON = (
    *("PyList_New", "PyList_GetItem", "PyList_SetItem", "PyTuple_New", "PyTuple_SetItem"),
    *("PyLong_FromUnsignedLongLong", "PyMemoryView_FromMemory", "PyObject_GetAttr", "PyObject_RichCompareBool"),
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyErr_Clear"),
)
_ONNXRUNTIME = (
    *("KernelContext_GetInput", "KernelContext_GetOutput", "GetTensorElementTypeAndShapeDataReference"),
    *("GetTensorData", "GetTensorSizeInBytes", "ReleaseStatus"),
)
_ELEMENT_TYPES = 64
_DTYPE_NAME = "dtype"


class HostOperands:
    """The two C functions. Each may decline, and the caller then goes through the C API, which reports any error."""

    view_inputs: Callable[[int, int], list[Any]]
    """From an OrtKernelContext and a count: views of the inputs, or none."""
    copy_outputs: Callable[[int, list[Any], int, int], int]
    """From a context, arrays, their count and a limit in bytes on each: how many of the first ones it has copied."""

    def __init__(self) -> None:
        library, dtypes = shim().library, {CODES[dtype]: id(dtype) for dtype in SUPPORTED}
        table = [
            *(function_address(ctypes.pythonapi[name]) for name in _PYTHON),
            *map(api.address, _ONNXRUNTIME),
            *(id(np.ndarray), id(_DTYPE_NAME)),
            *(dtypes.get(code, 0) for code in range(_ELEMENT_TYPES)),
        ]
        put(ctypes.addressof(Word.in_dll(library, "cudaep_operands")), *table)
        address, array_list = ctypes.c_void_p, ctypes.py_object
        self.view_inputs = ctypes.PYFUNCTYPE(array_list, address, address)(("cudaep_view_inputs", library))
        self.copy_outputs = ctypes.PYFUNCTYPE(Word, address, array_list, address, address)(
            ("cudaep_copy_outputs", library)
        )


host_operands = functools.cache(HostOperands)
