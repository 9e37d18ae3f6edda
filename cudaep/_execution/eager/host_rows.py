"""Scan outputs of the eager tier in loops that work on values that no device holds, such as strings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cudaep import _ops
from cudaep import _primitives as p
from cudaep._dtypes import DType, HostArray
from cudaep._graph import Value, ValueType
from cudaep._graph.declared import tensor_name
from cudaep._graph.inference import output_types
from cudaep._ops.bodies import Iteration
from cudaep._ops.functions import type_of
from cudaep._primitives import Datum, HostValue, Tensor


def needs_host(model: Iteration, values: Mapping[Value, Datum]) -> bool:
    """Whether the loop reads or holds what cannot be traced."""
    reads = any(isinstance(values[value], HostValue) for value in model.node.reads)
    return reads or any(node.op_type == "Constant" for node in model.body.walk()) or bool(_ops.lacks(model.body))


def infer_rows(model: Iteration, values: Mapping[Value, Datum]) -> list[tuple[DType, tuple[int, ...]]]:
    """The rows that the first trip of such a loop would give, without running it."""
    body = model.body
    inputs = list(map(type_of, model.state if model.is_scan else model.body_inputs(0, model.state)))
    inputs += [ValueType(dtype=x.dtype, shape=tuple(map(int, x.shape[1:]))) for x in model.scanned]
    given = {**dict(zip(body.inputs, inputs, strict=True)), **{x: type_of(values[x]) for x in body.captures}}
    outer = {x: datum for x in body.captures if isinstance(datum := values[x], Tensor)}
    known = {x: array for x, datum in outer.items() if (array := p.known(datum)) is not None}
    rows = output_types(body, given, known)[len(body.outputs) - len(model.scan_outputs) :]
    return [model.row_after_no_trips(k, row) for k, row in enumerate(rows)]


def join(rows: Sequence[HostValue], axis: int) -> HostValue:
    return _arranged(np.stack([row.value for row in rows]), axis)


def no_rows(dtype: DType, shape: Sequence[int], axis: int) -> HostValue:
    return _arranged(np.empty((0, *shape), dtype), axis)


def _arranged(rows: HostArray, axis: int) -> HostValue:
    moved = np.moveaxis(rows, 0, p.normalize_axis(axis, rows.ndim))
    return HostValue(np.ascontiguousarray(moved), tensor_name(rows.dtype))
