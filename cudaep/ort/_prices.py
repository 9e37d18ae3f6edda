"""An estimate of the time that a device saves on nodes, against onnxruntime's CPU provider.

The unit is what that provider spends on a node of tiny tensors, about 0.4 µs. The estimate goes by the shapes that
onnxruntime has inferred, and reads no weights.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from cudaep import _ops
from cudaep.ort._graphs import NodeView, ValueView

_TRIP = 5
"""What onnxruntime spends on a trip, besides the body's nodes."""

# What is taken for a number that is known only at run time.
_TYPICAL_TRIPS = 100
_TYPICAL_EXTENT = 4
_TYPICAL_IMAGE_EXTENT = 32

_MOST_TRIPS = 10**6
"""A larger trip count stands for none, and leaves the end to the condition."""

_SMALL_ELEMENTS = 1 << 14
_SMALL_MULTIPLY_ADDS = 1 << 15
_NARROW_FILTER_ELEMENTS = 1 << 14
_LARGEST_COPIED_CONSTANT = 1 << 18

_PRODUCTS = re.compile("MatMul|Gemm|Einsum|Attention|Conv|LSTM|GRU|RNN")
_FUSING_FAMILIES = ("activations", "casts", "creation", "elementwise", "indexing", "movement", "reductions", "shapes")


class Prices(NamedTuple):
    """What a device saves on an element and on a multiply-add, and what a fused node costs."""

    element: float
    multiply_add: float
    narrow_multiply_add: float
    """That of a convolution of few channels."""
    call: float
    operand: float
    copied_element: float

    def saving(self, node: NodeView) -> float:
        """The time saved on one run of a node. It is negative where the CPU provider is faster."""
        if node.provider:  # It is a fused node in a body, whose call would go.
            return self.call
        if not node.bodies:
            if is_product(node):
                is_narrow = node.op_type == "Conv" and 1 < _elements(node.reads[1]) <= _NARROW_FILTER_ELEMENTS
                return 1 + (self.narrow_multiply_add if is_narrow else self.multiply_add) * multiply_adds(node)
            return 1 + self.element * max(map(_elements, node.writes), default=0)
        once = max(sum(map(self.saving, body.nodes)) for body in node.bodies.values())
        return _trips(node) * (_TRIP + once) if is_loop(node) else once

    def cost(self, operands: Iterable[ValueView]) -> float:
        """The time that it takes to enter and leave a fused node."""
        return self.call + sum(self.operand + self.copied_element * _elements(value) for value in operands)


HOST = Prices(element=2**-13, multiply_add=-(2**-15), narrow_multiply_add=0, call=100, operand=3, copied_element=0)
"""Measured. Large products take from 1 to 1.5 times as long as onnxruntime's, and the latter is assumed."""

GPU = Prices(
    element=2**-11, multiply_add=2**-13, narrow_multiply_add=2**-13, call=250, operand=25, copied_element=2**-10
)
"""Not measured. The CPU provider's time is saved, and a launch, a wait and a copy of each operand are spent."""

EAGER_NODE = 100
"""What the eager tier spends on a node."""


def is_loop(node: NodeView) -> bool:
    return bool(node.bodies) and node.op_type != "If"


@functools.cache
def _names_a_product(op_type: str) -> bool:
    return _PRODUCTS.search(op_type) is not None


def is_product(node: NodeView) -> bool:
    return _names_a_product(node.op_type) and len(node.reads) > 1 and not node.provider


def is_small(node: NodeView) -> bool:
    """Whether a node is known to do so little that onnxruntime's time goes into calling its kernel."""
    if not all(_is_static(value) and _elements(value) <= _SMALL_ELEMENTS for value in (*node.writes, *node.reads)):
        return False
    return not is_product(node) or multiply_adds(node) <= _SMALL_MULTIPLY_ADDS


def fuses(node: NodeView) -> bool:
    """Whether a node is cheap at any size, since it becomes a view or a part of its reader's stage."""
    if (node.domain, node.op_type) not in _fusing_operators():
        return False
    return not any(value.is_constant and _elements(value) > _LARGEST_COPIED_CONSTANT for value in node.reads)


@functools.cache
def _fusing_operators() -> frozenset[tuple[str, str]]:
    return frozenset(key for key, module in _ops.registered().items() if module.endswith(_FUSING_FAMILIES))


def multiply_adds(node: NodeView) -> int:
    """Those of a product, a convolution or a recurrent operator: each weight meets each row of the first input."""
    first, *others = node.reads
    weights = max(others, key=_elements)
    if "Conv" in node.op_type:
        image = (first if "Transpose" in node.op_type else node.writes[0]).shape
        extents = [None] * (len(weights.shape or ()) - 2) if image is None else image[2:]
        return _elements(weights) * _count(extents, _TYPICAL_IMAGE_EXTENT) * _count((image or [None])[:1])
    rows = _count([None] if first.shape is None else first.shape[:-1])
    if node.op_type in ("MatMul", "FusedMatMul") and weights.shape:  # The leading axes are among the rows.
        return rows * _count(weights.shape[-2:])
    return rows * sum(map(_elements, others))


def executions(node: NodeView) -> int:
    """How many nodes one run of a node runs."""
    inner = max((sum(map(executions, body.nodes)) for body in node.bodies.values()), default=0)
    return 1 + inner * (_trips(node) if is_loop(node) else 1)


def _trips(loop: NodeView) -> int:
    count: int | str | None = None
    if loop.op_type == "Loop" and loop.inputs and loop.inputs[0]:
        count = loop.inputs[0].integer()
    elif loop.op_type == "Scan" and loop.inputs[-1] and (shape := loop.inputs[-1].shape):
        axes = next((x.ints for x in loop.proto().attribute if x.name == "scan_input_axes" and x.ints), [0])
        count = shape[axes[-1]] if -len(shape) <= axes[-1] < len(shape) else None
    return max(count, 0) if isinstance(count, int) and count <= _MOST_TRIPS else _TYPICAL_TRIPS


def _is_static(value: ValueView) -> bool:
    return value.shape is not None and all(isinstance(extent, int) for extent in value.shape)


def _elements(value: ValueView) -> int:
    return _count(value.shape or ())


def _count(extents: Iterable[int | str | None], typical: int = _TYPICAL_EXTENT) -> int:
    return math.prod(extent if isinstance(extent, int) else typical for extent in extents)
