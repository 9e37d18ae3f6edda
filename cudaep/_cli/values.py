"""A value on the command line, or an array from a file, in its input's element type."""

from __future__ import annotations

import json
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cudaep._dtypes import OBJECT, DType, HostArray
from cudaep._errors import FeedError, printable
from cudaep._graph import NodeArg
from cudaep._session.numbers import WHOLE, converted, from_numbers, is_numeric

_AS_JSON = {"True": "true", "False": "false", "inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}


def is_sequence(wanted: NodeArg) -> bool:
    return "seq(" in wanted.type


def from_text(text: str, wanted: NodeArg) -> HostArray | list[HostArray]:
    # A float would round an integer that is written with a point or an exponent.
    parse_float = Decimal if _element_type(wanted) in WHOLE else float
    try:
        value = json.loads(_AS_JSON.get(text, text), parse_float=parse_float)
    except (ValueError, ArithmeticError, RecursionError):
        raise FeedError(
            f"the input '{wanted.name}': expected a file, or a value such as 3, true or [1,2.5], "
            f"but {text!r} is neither"
        ) from None
    if not is_sequence(wanted):
        return _from_json(value, wanted)
    if not isinstance(value, list):
        raise FeedError(f"the input '{wanted.name}': expected a list of items, such as [[1,2],[3]], found {text!r}")
    return [_from_json(item, wanted) for item in value]


def from_stored(array: HostArray, wanted: NodeArg, file: Path) -> HostArray:
    """A file's array, converted if it fits: NumPy saves float64 and int64 unless told otherwise."""
    where = f"{file}: the input '{wanted.name}'"
    result = _fitted(array, wanted, where)
    if is_numeric(array.dtype) and array.dtype.name != result.dtype.name:
        print(printable(f"cudaep: {where}: converted from {array.dtype.name} to {result.dtype}"), file=sys.stderr)
    return result


def _from_json(value: Any, wanted: NodeArg) -> HostArray:
    where, dtype = f"the input '{wanted.name}'", _element_type(wanted)
    try:
        array = np.array(value, OBJECT) if dtype is not None and dtype == OBJECT else from_numbers(value, dtype)
    except ValueError as error:
        raise FeedError(f"{where}: {error}") from None
    return _fitted(array, wanted, where)


def _fitted(array: HostArray, wanted: NodeArg, where: str) -> HostArray:
    dtype = _element_type(wanted)
    if wanted.shape == [1] and not array.ndim:
        array = array.reshape(1)
    if dtype is None or array.dtype == dtype:
        return array
    if array.dtype.kind == "U" and dtype == OBJECT:
        return array.astype(OBJECT)
    if array.dtype == f"V{dtype.itemsize}" and dtype.kind == "V":  # As NumPy saves bfloat16.
        return array.view(dtype)
    if not (is_numeric(array.dtype) and is_numeric(dtype)):
        raise FeedError(f"{where}: expected {'strings' if dtype == OBJECT else dtype}, found {array.dtype.name}")
    try:
        return converted(array, dtype)
    except ValueError as error:
        raise FeedError(f"{where}: {error}") from None


def _element_type(wanted: NodeArg) -> DType | None:
    match = re.search(r"tensor\((\w+)\)", wanted.type)
    code = onnx.TensorProto.DataType.Value(match[1].upper()) if match else 0
    return onnx.helper.tensor_dtype_to_np_dtype(code) if code else None
