"""The eager tier's own kernels on a real GPU. CuPy broadcasts, compiles and launches them."""

from __future__ import annotations

import functools
from typing import Any

import cupy
import numpy as np

from cudaep._devices.base import Array
from cudaep._devices.cuda.namespace import EagerKernels
from cudaep._devices.cuda.sources import kernel_source
from cudaep._dtypes import BOOL, FLOAT32, FLOAT64, UINT8, DType

_COMPARISONS = {"equal": "a == b", "less": "a < b", "less_equal": "a <= b"}
_EXTREMES = {"minimum": "a < b || a != a ? a : b", "maximum": "a > b || a != a ? a : b"}
_ARITHMETIC = {"add": "a + b", "subtract": "a - b", "multiply": "a * b", "divide": "a / b", "negative": "-a"}
_CALLS = {"absolute": "fabs(a)", "power": "pow(a, b)", "fmod": "fmod(a, b)"}
_LOGIC = {"invert": "!a", "bitwise_and": "a & b", "bitwise_or": "a | b", "bitwise_xor": "a ^ b"}
_FORMULAS = _COMPARISONS | _EXTREMES | _ARITHMETIC | _CALLS | _LOGIC
"""The C expression of each function. Every other takes one operand, and has C's name."""

_REDUCTIONS = {
    "sum": ("a + b", "0.0"),
    "prod": ("a * b", "1.0"),
    "min": (_EXTREMES["minimum"], "__longlong_as_double(0x7ff0000000000000LL)"),
    "max": (_EXTREMES["maximum"], "-__longlong_as_double(0x7ff0000000000000LL)"),
}
"""How two totals are joined, and the identity. CUB joins in any order, and fills a short tile with the identity."""


def _elementwise(name: str, inputs: str, output: str, body: str) -> Any:
    return cupy.ElementwiseKernel(inputs, f"{output} z", body, f"cudaep_{name}", preamble=kernel_source("eager.cuh"))


@functools.cache
def _function(name: str, dtype: DType, arity: int) -> Any:
    formula, second = _FORMULAS.get(name, f"{name.replace('arc', 'a')}(a)"), "y" if arity == 2 else "x"
    if dtype == BOOL:
        kind, body = "uint8", f"const bool a = x != 0, b = {second} != 0; z = {formula}"
    elif dtype != FLOAT32:
        kind, body = dtype.name, f"const {'double' if dtype == FLOAT64 else 'float'} a = x, b = y; z = {formula}"
    else:
        kind, body = "float32", f"keeping_denormals(z, [](auto a, auto b) {{ return {formula}; }}, x, {second})"
    inputs = ", ".join(f"{kind} {operand}" for operand in "xy"[:arity])
    return _elementwise(name, inputs, "bool" if name in _COMPARISONS else dtype.name, body)


@functools.cache
def _cast(source: DType, target: DType) -> Any:
    if source == BOOL:
        return _elementwise("astype", "uint8 x", target.name, "z = x != 0 ? 1.0f : 0.0f")
    body = "z = magnitude_bits(x) != 0" if target == BOOL else "store(z, widen(x))"
    return _elementwise("astype", f"{source.name} x", target.name, body)


@functools.cache
def _reduction(name: str, dtype: DType) -> Any:
    (join, identity), preamble = _REDUCTIONS[name], kernel_source("eager.cuh")
    total = "Compensated" if (name, dtype) == ("sum", FLOAT64) else "double"
    # CuPy's route through CUB renames these two by replacing text, and compiles only if it has had to.
    operand, result = f"{dtype.name} term", f"{dtype.name} result"
    steps = "widen(term)", join, "store(result, a)", identity
    return cupy.ReductionKernel(operand, result, *steps, f"cudaep_{name}", reduce_type=total, preamble=preamble)


@functools.cache
def _order_keys() -> Any:
    return _elementwise("order_keys", "T x, bool negated", "T", "z = order_key(x, negated)")


def _as_passed(x: Array) -> Array:
    """An array as a kernel takes it. A bool travels as its byte, since a kernel may assume that a bool is 0 or 1."""
    return x.view(UINT8) if x.dtype == BOOL else x


class CupyKernels(EagerKernels):
    """The eager tier's own kernels, each compiled on its first use."""

    def apply(self, name: str, *operands: Array) -> Array:
        return _function(name, operands[0].dtype, len(operands))(*map(_as_passed, operands))

    def astype(self, x: Array, dtype: DType) -> Array:
        return _cast(x.dtype, dtype)(_as_passed(x))

    def reduce(self, name: str, x: Array, axis: tuple[int, ...] | None) -> Array:
        return _reduction(name, x.dtype)(x, axis=axis)

    def order_keys(self, x: Array, negated: bool) -> Array:
        return _order_keys()(x.view(np.int32 if x.dtype == FLOAT32 else np.int64), np.bool_(negated))
