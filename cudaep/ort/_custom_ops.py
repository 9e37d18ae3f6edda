"""Declaring the user's operators to onnxruntime, which refuses a model that holds one that it does not know.

These are placeholders. The provider fuses every such node, so onnxruntime never makes a kernel of one.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from typing import Any, ClassVar

from cudaep._dtypes import SUPPORTED, DType
from cudaep._errors import FeedError
from cudaep._ops import custom
from cudaep.ort._abi import CODES, STRUCTS, api
from cudaep.ort._options import PROVIDER
from cudaep.ort._shim import CallbackKind, Native, implements, shim

_MOST_INPUTS = 32
"""The optional inputs of each operator. With variadic inputs instead, a node could omit none."""

_ANY_TYPE, _OPTIONAL = 0, 1
_MARK = "cudaep.declared_operators"

Types = tuple[DType | None, ...]


class CustomOp(Native):
    """An OrtCustomOp for one type of its first input. onnxruntime infers the outputs' types from the one that fits."""

    layout = STRUCTS["OrtCustomOp"]
    identity_member = "GetName"
    constants: ClassVar = {
        "GetExecutionProviderType": PROVIDER.encode(),
        "GetInputTypeCount": _MOST_INPUTS,
        **dict.fromkeys(["GetInputCharacteristic", "GetOutputCharacteristic"], _OPTIONAL),
        **dict.fromkeys(["GetInputMemoryType", "KernelDestroy"], 0),
    }

    def __init__(self, op_type: str, first: DType, outputs: Types) -> None:
        self._name, self._first = ctypes.create_string_buffer(op_type.encode()), CODES[first]
        self._outputs = [self._first if dtype is None else CODES[dtype] for dtype in outputs]
        super().__init__(ctypes.addressof(self._name))

    @implements("GetInputType", CallbackKind.PLAIN)
    def input_type(self, index: int) -> int:
        return _ANY_TYPE if index else self._first

    @implements("GetOutputTypeCount", CallbackKind.PLAIN)
    def output_count(self) -> int:
        return len(self._outputs)

    @implements("GetOutputType", CallbackKind.PLAIN)
    def output_type(self, index: int) -> int:
        return self._outputs[index]


def declare(options: Any) -> None:
    """Declare the user's operators in SessionOptions. These take a domain only once, so they are marked."""
    mark = hashlib.sha256(repr(custom.registered).encode()).hexdigest()
    try:
        earlier = options.get_session_config_entry(_MARK)
    except RuntimeError:
        if custom.registered:
            options.register_custom_ops_library(shim().path)
            options.add_session_config_entry(_MARK, mark)
        return
    if earlier != mark:
        raise FeedError("kernels have been registered since these SessionOptions were last given; make new ones")


def add_domains(options: int) -> int:
    """The library's RegisterCustomOps."""
    grouped: dict[str, list[tuple[str, Types]]] = {}
    for (domain, op_type), types in custom.registered.items():
        grouped.setdefault(domain, []).append((op_type, types))
    for domain, operators in grouped.items():
        api.AddCustomOpDomain(options, _domain(domain, tuple(operators)))
    return 0


@functools.cache
def _domain(name: str, operators: tuple[tuple[str, Types], ...]) -> int:
    """An OrtCustomOpDomain, kept for good: nothing tells when the last session or options that use it have gone."""
    domain = api.CreateCustomOpDomain(name.encode())
    for op_type, types in operators:
        for first in SUPPORTED:
            api.CustomOpDomain_Add(domain, CustomOp(op_type, first, types).address)
    return domain
