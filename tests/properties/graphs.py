"""A graph under construction, and what the generator knows of each value in it.

Most values are *exact*: whole numbers that their type holds, partial sums included, so every order of evaluation gives
the same result. Only those decide conditions and indices. The others carry a bound on their error, and that bound is
their tolerance.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

OPSET = 21
BOOL, INT32, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ["?", "i4", "i8", "f2", "f4", "f8"])
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [BFLOAT16, FLOAT16, FLOAT32, FLOAT64]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [BOOL, *INTEGERS, *FLOATS]

SMALL = 7
"""The magnitude of feeds, constants and carried values."""
MOST_ELEMENTS = 40_000


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def is_signed(dtype):
    return dtype.kind not in "ub"


def limit(dtype):
    """Every whole number up to this is exact in `dtype`."""
    if dtype in INTEGERS:
        return min(np.iinfo(dtype).max, 2**22)
    return {BOOL: 1, BFLOAT16: 256, FLOAT16: 2048}.get(dtype, 2**22)


@dataclass(eq=False)
class Dim:
    """A size known only at run time. `source` is the name and axis of the first value that has it."""

    low: int
    high: int
    source: tuple[str, int] | None = None
    scope: Scope | None = None


def low(dim):
    return dim if isinstance(dim, int) else dim.low


def high(dim):
    return dim if isinstance(dim, int) else dim.high


def between(least, most):
    return least if least == most else Dim(least, most)


def most_elements(shape):
    return math.prod(max(high(dim), 1) for dim in shape)


def least_elements(shape):
    return math.prod(map(low, shape))


def is_static(shape):
    return all(isinstance(dim, int) for dim in shape)


def with_dim(shape, axis, dim):
    return (*shape[:axis], dim, *shape[axis + 1 :])


@dataclass(frozen=True)
class Value:
    """A value of the graph, with bounds on its magnitude and its error. For a sequence, these describe its items."""

    name: str
    dtype: np.dtype
    shape: tuple[int | Dim, ...]
    bound: float = SMALL
    error: float = 0
    is_sequence: bool = False

    @property
    def rank(self):
        return len(self.shape)

    def declaration(self):
        make = helper.make_tensor_sequence_value_info if self.is_sequence else helper.make_tensor_value_info
        return make(self.name, code(self.dtype), [dim if isinstance(dim, int) else None for dim in self.shape])


def random_array(scope, dtype, shape):
    most = min(SMALL, limit(dtype))
    return np.asarray(scope.numbers().integers(-most * is_signed(dtype), most + 1, shape)).astype(dtype)


def nodes(graph, depth=0):
    """Each node of `graph` and of the graphs inside it, with its depth."""
    for node in graph.node:
        yield node, depth
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g, depth + 1)


class Scope:
    """One graph. `pool` is what operations may pick from; it starts with the values of the enclosing graphs.

    Each decision reads the next byte of the `choices` that hypothesis drew, or 0 past their end. Shrinking lowers the
    bytes, so the first option, the least integer, a false `chance` and a true `unless` must be the simplest.
    """

    def __init__(self, choices: bytes = b"", parent: Scope | None = None):
        self.depth = parent.depth + 1 if parent else 0
        self.pool = list(parent.pool) if parent else []
        self.unread = []
        self.sequences = []
        self.inputs, self.nodes, self.initializers = [], [], []
        self._names = parent._names if parent else itertools.count()
        self._choices = parent._choices if parent else [iter(choices)]

    def child(self):
        return Scope(parent=self)

    @contextlib.contextmanager
    def following(self, choices):
        """Decide by the choices of one part of the plan, in this graph and in those inside it."""
        self._choices.append(iter(choices))
        yield
        self._choices.pop()

    def _fraction(self):
        return next(self._choices[-1], 0) / 256

    def integer(self, least, most):
        return least + int(self._fraction() * (most - least + 1))

    def chance(self, probability):
        return self._fraction() >= 1 - probability

    def unless(self, probability):
        return not self.chance(probability)

    def one_of(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in items]

    def numbers(self):
        """A NumPy generator for the elements of a tensor, which are too many for hypothesis to draw one by one."""
        return np.random.default_rng(self.integer(0, 255))

    def fresh_name(self):
        return f"v{next(self._names)}"

    def emit(self, op, inputs, count, keep_types=False, **attributes):
        """Add a node and return its outputs' names. An input that is a number or a list becomes an int64 constant."""
        names = [x.name if isinstance(x, Value) else x if isinstance(x, str) else self.constant(x).name for x in inputs]
        outputs = [self.fresh_name() for _ in range(count)]
        label = f"keep_{outputs[0]}" if keep_types else None
        self.nodes.append(helper.make_node(op, names, outputs, label, **attributes))
        self.unread = [x for x in self.unread if x.name not in names or op == "Shape"]
        return outputs

    def node(self, op, *inputs, **attributes):
        return self.emit(op, inputs, 1, **attributes)[0]

    def named(self, name, like, **changes):
        value = replace(like, name=name, **changes)
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, Dim) and dim.source is None:
                dim.source, dim.scope = (name, axis), self
        return value

    def apply(self, op, x, *others, attributes=None, **changes):
        """Add a node whose result is like `x`, but for `changes`."""
        return self.named(self.node(op, x, *others, **(attributes or {})), x, **changes)

    def input(self, like, **changes):
        self.inputs.append(self.named(self.fresh_name(), like, **changes))
        return self.inputs[-1]

    def constant(self, data, dtype=INT64):
        array = np.asarray(data).astype(dtype)
        self.initializers.append(numpy_helper.from_array(array, self.fresh_name()))
        return Value(self.initializers[-1].name, dtype, array.shape, float(np.abs(array.astype("f8")).max(initial=1)))

    def offer(self, *values):
        for value in values:
            if value.is_sequence:
                self.sequences.append(value)
            elif most_elements(value.shape) <= MOST_ELEMENTS:
                self.pool.append(value)
                self.unread.append(value)

    def sizes(self, shape):
        """The name of a vector that holds `shape`, built as exporters build it."""
        if is_static(shape):
            return self.constant(list(shape)).name
        return self.node("Concat", *(self.node("Unsqueeze", self.size(dim), [0]) for dim in shape), axis=0)

    def size(self, dim):
        if isinstance(dim, int):
            return self.constant(dim).name
        name, axis = dim.source
        return self.node("Gather", self.node("Shape", name), axis)

    def is_outer(self, shape):
        """Whether `shape` was settled before this graph began."""
        return all(isinstance(dim, int) or dim.scope is not self for dim in shape)

    def graph(self, outputs):
        declared = [[x.declaration() for x in values] for values in (self.inputs, outputs)]
        return helper.make_graph(self.nodes, f"graph_{self.fresh_name()}", *declared, self.initializers)
