"""A backend that shows operators what the tracer does, symbols for dimensions, and computes the values alongside.

It also checks what compiled code leaves unchecked: that every read and write lies inside its tensor.
"""

import numpy as np

from cudaep._devices import open_device
from cudaep._dtypes import FLOATS, INT64, UINT64
from cudaep._errors import OperandError, UncompilableError
from cudaep._graph import load
from cudaep._graph.schemas import find_schema
from cudaep._ops import find
from cudaep._primitives import Tensor, dims
from cudaep._primitives import eager_rules as rules
from cudaep._primitives.backend import Backend, using
from cudaep._primitives.reduction import identity

_ALWAYS_CONSTANT = {"axis", "axes", "scales"}


class Shadow(Tensor):
    """An array under a shape that may hold symbols."""

    def __init__(self, array, shape, is_constant=False):
        self.array, self.dtype, self.shape, self.is_constant = array, array.dtype, tuple(shape), is_constant


class SymbolicSession(Backend):
    """Runs a model of one node on tensors. Without `assumptions`, every `assume` is refused."""

    def __init__(self, model, assumptions, fallback=False):
        assert not fallback
        self._graph, self._assumptions = load(model).graph, assumptions
        self._xp = open_device("cpu").xp
        self._values = {}

    def run(self, feeds):
        (node,) = self._graph.nodes
        schema = find_schema(node.op_type, node.domain, node.opset)
        formals = schema.input_names if schema else [""]
        inputs = [
            value and self._feed(feeds[value.name], formals[min(k, len(formals) - 1)])
            for k, value in enumerate(node.inputs)
        ]
        with using(self), np.errstate(all="ignore"):
            results = find(node)(node, inputs)
        return [result.array for value, result in zip(node.outputs, results, strict=False) if value]

    def _feed(self, array, formal):
        if formal in _ALWAYS_CONSTANT:
            return self.constant(array)
        # The last axis of integers is the length of a shape or an index tuple, which fixes a rank.
        fixed = array.ndim if array.dtype in FLOATS else array.ndim - 1
        shape = [self._symbol(n, 0, dims.MAX_EXTENT) if k < fixed else n for k, n in enumerate(array.shape)]
        return Shadow(array, shape)

    def _symbol(self, value, low=dims.INT64_MIN, high=dims.INT64_MAX):
        symbol = dims.symbol(low, high)
        self._values[symbol.atom] = int(value)
        return symbol

    def _value(self, dim):
        return int(dims.substitute(dim, self._values))

    def _sizes(self, shape):
        return tuple(map(self._value, shape))

    def _result(self, array, shape):
        assert np.shape(array) == self._sizes(shape)
        return Shadow(np.asarray(array), shape)

    def constant(self, value):
        return Shadow(value, value.shape, is_constant=True)

    def from_dims(self, values):
        return Shadow(np.array(self._sizes(values), INT64), [len(values)], dims.is_static(values))

    def read_dims(self, tensors):
        return [[(int if x.is_constant else self._symbol)(x.array.flat[k]) for k in range(x.size)] for x in tensors]

    def known(self, x):
        return x.array if x.is_constant else None

    def to_numpy(self, x):
        if not x.is_constant:
            raise UncompilableError("it needs a constant")
        return x.array

    def iota(self, count):
        return self._result(np.arange(self._value(count)), [count])

    def draw(self, seed):
        return Shadow(np.array(0, UINT64), ())

    def require(self, condition, message, details):
        if not self._value(condition):
            raise OperandError(message)

    def assume(self, condition):
        return self._assumptions and bool(self._value(condition))

    def check_range(self, x, low, high, message):
        self.require(int(((x.array >= self._value(low)) & (x.array <= self._value(high))).all()), message, ())

    def apply(self, op, operands, dtype, shape):
        return self._result(rules.apply(self._xp, op, [x.array for x in operands], dtype), shape)

    def cast(self, x, dtype):
        return Shadow(rules.cast(self._xp, x.array, dtype), x.shape, x.is_constant)

    def bit_cast(self, x, dtype):
        return Shadow(x.array.view(dtype), x.shape)

    def reshape(self, x, shape):
        return Shadow(x.array.reshape(self._sizes(shape)), shape, x.is_constant)

    def transpose(self, x, permutation):
        return Shadow(x.array.transpose(permutation), [x.shape[axis] for axis in permutation])

    def broadcast_to(self, x, shape):
        return Shadow(np.broadcast_to(x.array, self._sizes(shape)), shape)

    def narrow(self, x, axis, start, count, step):
        positions = [self._value(start) + k * self._value(step) for k in range(self._value(count))]
        assert all(0 <= position < x.array.shape[axis] for position in positions)
        return self._result(x.array.take(positions, axis), [*x.shape[:axis], count, *x.shape[axis + 1 :]])

    def windows(self, x, shape, strides, dilations):
        return self._result(rules.windows(self._xp, x.array, self._sizes(shape), strides, dilations), shape)

    def concat(self, parts, axis, shape):
        return self._result(np.concatenate([x.array for x in parts], axis), shape)

    def gather(self, x, indices, axis, shape):
        return self._result(x.array[(*[slice(None)] * axis, *(index.array for index in indices))], shape)

    def scatter(self, x, indices, updates, reduction):
        result, where = x.array.copy(), tuple(index.array for index in indices)
        if reduction not in (None, "last"):
            getattr(np, reduction).at(result, where, updates.array)
        else:
            result[where] = updates.array
        return Shadow(result, x.shape)

    def nonzero(self, x):
        (found,) = x.array.nonzero()
        return Shadow(found, [self._symbol(found.size, 0, dims.bounds(x.shape[0])[1])])

    def reduce(self, op, x, axes, shape):
        return self._result(getattr(np, op).reduce(x.array, axes, x.dtype, initial=identity(op, x.dtype)), shape)

    def argreduce(self, op, x, axis, shape):
        return self._result(rules.argreduce(self._xp, op, x.array, axis), shape)

    def cumulative(self, op, x, axis):
        return self._result(rules.cumulative(self._xp, op, x.array, axis), x.shape)

    def argsort(self, x, count, descending):
        return self._result(rules.argsort(self._xp, x.array, self._value(count), descending), [*x.shape[:-1], count])

    def dot(self, a, b, batch, contracted, dtype, shape):
        if not (a.array.size and b.array.size):
            return Shadow(np.zeros(self._sizes(shape), dtype), shape)
        return self._result(rules.dot(self._xp, a.array, b.array, batch, contracted, self._sizes(shape), dtype), shape)

    def block_dot(self, operands, bits, shape):
        return self._result(rules.block_dot(self._xp, *(x.array for x in operands), bits=bits), shape)

    def repeat(self, count, step, state, keep, until):
        shapes = [x.shape for x in state]
        kept = [np.empty(self._sizes([count, *x.shape]), x.dtype) for x in state[:keep]]
        for index in range(self._value(count)):
            state = step(self._symbol(index, 0, dims.MAX_EXTENT), state)
            assert [x.shape for x in state] == shapes
            for rows, x in zip(kept, state, strict=False):
                rows[index] = x.array
        return state + [Shadow(rows, [count, *x.shape]) for rows, x in zip(kept, state, strict=False)]
