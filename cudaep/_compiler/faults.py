"""The message for a check that failed in compiled code. It reads as the eager tier's does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cudaep._compiler.trace.ir import Check
from cudaep._dtypes import describe
from cudaep._primitives import Sym, Tensor
from cudaep._primitives.guards import format_message
from cudaep._primitives.location import Location


def describe_fault(check: Check, numbers: Iterator[int], around: tuple[tuple[str, int], ...]) -> str:
    """`numbers` are the values of `check.reported`."""

    def filled(detail: Any) -> Any:
        if isinstance(detail, Tensor):
            return describe(detail.dtype, filled(detail.shape))
        if isinstance(detail, tuple | list):
            return list(map(filled, detail))
        return next(numbers) if isinstance(detail, Sym) else detail

    trips = tuple((str(loop.path), next(numbers)) for loop in check.loops)
    problem = format_message(str(check.message), filled(check.details))
    return Location(check.path, check.op_type, around + trips).explain(problem)
