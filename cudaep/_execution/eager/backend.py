"""The backend that runs each primitive at once, and keeps track of which values the host knows."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._devices import Array, Device, host_namespace
from cudaep._devices.meter import ITEM_BYTES, LEAST_METERED_BYTES, item_bytes
from cudaep._dtypes import FLOAT32, FLOATS, INT64, UINT64, DType, HostArray
from cudaep._errors import OperandError, RunError
from cudaep._execution.weights import Weights
from cudaep._primitives import eager_rules as rules
from cudaep._primitives.backend import Backend, Foreign, Step, Tensor, Until
from cudaep._primitives.dims import Dim, Shape
from cudaep._primitives.guards import Location, require_within
from cudaep._primitives.movement import stack
from cudaep._primitives.randomness import Draws
from cudaep._primitives.sequences import Datum, TensorSequence

_HOST_INTEGERS, _HOST_FLOATS = 64, 8
"""The most elements that a value computed on the host has: enough for shapes, pads and scales."""

_MOST_COMPARED_INDICES = 1024

_MAX_PENDING_CHECKS = 1 << 16
_STEPS_PER_POLL = 64


class EagerTensor(Tensor):
    """A tensor of the eager tier: an `array` on the device, a `host` copy, or both.

    A `derived` value comes from constants, shapes and the trip number, and small results of such values are computed
    on the host. The copy of any other, such as a feed, only saves a wait.
    """

    __slots__ = ("array", "derived", "host", "is_fresh")
    shape: tuple[int, ...]

    def __init__(self, array: Array | None, host: HostArray | None = None, derived: bool = False) -> None:
        self.array: Any = array
        self.host: Any = host
        self.derived = derived
        self.is_fresh = False
        """Whether nothing else refers to its memory, so that it can become an output without a copy."""
        either: Any = array if host is None else host
        self.dtype, self.shape = either.dtype, either.shape


def tensors_of(datum: Datum) -> list[Any]:
    return datum.items() if isinstance(datum, TensorSequence) else [datum] if isinstance(datum, EagerTensor) else []


class EagerBackend(Backend):
    """The primitives for one run, each done at once. `poll` raises if that run is to stop."""

    def __init__(
        self,
        device: Device,
        draws: Draws | None = None,
        poll: Callable[[], object] = bool,
        weights: Weights | None = None,
    ) -> None:
        self.device, self.draws, self._poll, self._weights = device, draws or Draws(), poll, weights or Weights(device)
        self.place = Location()
        """The node that is running. Whoever runs the nodes keeps it current."""
        self._unified = not device.is_gpu
        self._host_xp = device.xp if self._unified else host_namespace()
        self._status: HostArray | None = None
        self._pending: list[tuple[Location, str, int, int]] = []

    def wrap(self, array: Array) -> EagerTensor:
        return EagerTensor(array, array, True) if self._unified else EagerTensor(array)

    def on_device(self, x: EagerTensor) -> Array:
        if x.array is None:
            if x.host.size == 1:  # A kernel's argument, which needs no transfer.
                x.array = rules.full(self.device.xp, x.shape, x.host.reshape(-1)[0], x.dtype)
            else:
                x.array = self._weights.on_device(x.host) if x.derived else self.device.upload(x.host)
        return x.array

    def contiguous(self, x: EagerTensor) -> Array:
        array = self.on_device(x)
        if array.flags.c_contiguous:
            return array
        self.device.meter.require(array.nbytes, (x.dtype, x.shape))
        self.device.meter.charge(copy := rules.contiguous(self.device.xp, array))
        return copy

    def fetch(self, tensors: Sequence[EagerTensor]) -> None:
        """Give each tensor a host copy, through pinned memory and with one wait."""
        missing = [x for x in tensors if x.host is None]
        copies = [self.device.pinned(x.shape, x.dtype) for x in missing]
        for x, copy in zip(missing, copies, strict=True):
            self.device.download(self.contiguous(x), copy)
        if missing:
            self.device.synchronize()
            self._raise_failed_check()
        for x, copy in zip(missing, copies, strict=True):
            x.host, x.derived = copy, _is_small(x.dtype, x.shape)

    def settle(self) -> None:
        """Raise the first failure among the checks that the host has not yet heard of."""
        if self._pending:
            self.device.synchronize()
            self._raise_failed_check()

    def forget_checks(self) -> None:
        """Drop what a run that ended early, as by Ctrl-C, has left unread."""
        with contextlib.suppress(RunError):
            self.settle()

    def _raise_failed_check(self) -> None:
        pending, self._pending = self._pending, []
        if self._status is not None and self._status[0]:
            ticket, value = self._status.tolist()
            self._status[0] = 0
            place, message, low, high = pending[ticket - 1]
            raise place.error(message.format(value, low, high))

    def _run(self, rule: Callable[..., Array], inputs: Sequence[EagerTensor], dtype: DType, shape: Any) -> EagerTensor:
        """The result of `rule(xp, *arrays)`, computed on the host if it is small and derived."""
        if self._unified or self._belongs_on_host(inputs, dtype, shape):
            return self.constant(np.asarray(rule(self._host_xp, *(x.host for x in inputs))))
        return EagerTensor(rule(self.device.xp, *map(self.on_device, inputs)))

    def _make(self, rule: Callable[..., Array], inputs: Sequence[EagerTensor], dtype: DType, shape: Any) -> EagerTensor:
        """The same for a result that is no view, and so counts against the memory limit."""
        is_metered = self._make_room(dtype, shape)
        result = self._run(rule, inputs, dtype, shape)
        return self._charged(result) if is_metered else result

    def _make_room(self, dtype: DType, shape: Any) -> bool:
        """Whether the result is large enough to be metered."""
        size = math.prod(shape) * dtype.itemsize
        if size >= LEAST_METERED_BYTES:
            self.device.meter.require(size, (dtype, shape))
        elif not size:
            require_within(self.device.meter.limit, dtype, shape)
        return size >= LEAST_METERED_BYTES

    def _charged(self, x: EagerTensor, source: Array = None) -> EagerTensor:
        if x.array is not None:
            self.device.meter.charge(x.array, source)
        return x

    @staticmethod
    def _belongs_on_host(inputs: Sequence[EagerTensor], dtype: DType, shape: Any) -> bool:
        if not (all(x.derived for x in inputs) and _is_small(dtype, shape)):
            return False
        # A row of a table of weights is wanted on the device, where the table is.
        return dtype not in FLOATS or math.prod(shape) == 1 or all(_is_small(x.dtype, x.shape) for x in inputs)

    def constant(self, value: HostArray) -> EagerTensor:
        return EagerTensor(value if self._unified else None, value, True)

    def from_dims(self, dims: Sequence[Dim]) -> Tensor:
        return self.constant(np.array(dims, INT64))

    def read_dims(self, tensors: Sequence[EagerTensor]) -> list[list[Dim]]:
        self.expect_items(sum(math.prod(x.shape) for x in tensors))
        self.fetch(tensors)
        return [[int(value) for value in x.host.flat] for x in tensors]

    def expect_items(self, count: int) -> None:
        self.device.meter.require(count * ITEM_BYTES, "the list of its parts or sizes")

    def known(self, x: EagerTensor) -> HostArray | None:
        return x.host if x.derived else None

    def are_distinct(self, indices: Sequence[EagerTensor], lengths: Any) -> bool:
        known = [x for x in map(self.known, indices) if x is not None and x.size <= _MOST_COMPARED_INDICES]
        if self._unified or len(known) < len(indices):
            return False
        flat = np.ravel_multi_index(known, list(map(int, lengths)), mode="wrap")
        return np.unique(flat).size == flat.size

    def to_numpy(self, x: EagerTensor) -> HostArray:
        if x.host is None:
            self.fetch([x])
        return np.asarray(x.host)

    def iota(self, count: Any) -> Tensor:
        return self._make(lambda xp: rules.iota(xp, count), [], INT64, (count,))

    def draw(self, seed: float | None) -> Tensor:
        value = self.draws.peek(self.place.path, seed)
        self.draws.advance(self.place.path, 1)
        return self.constant(np.array(value, UINT64))

    def require(self, condition: Dim, message: str, details: Sequence[Any]) -> None:
        raise AssertionError("an eager condition is always a bool")

    def assume(self, condition: Dim) -> bool:
        raise AssertionError("an eager condition is always a bool")

    def check_range(self, x: EagerTensor, low: Any, high: Any, message: str) -> None:
        if x.host is not None:
            outside = (x.host < low) | (x.host > high)
            if outside.any():
                raise OperandError(message.format(x.host[outside][0], low, high))
            return
        if len(self._pending) == _MAX_PENDING_CHECKS:
            self.settle()
        if self._status is None:
            self._status = self.device.pinned((2,), INT64)
        self._pending.append((self.place, message, low, high))
        self.device.check_range(self.contiguous(self.cast(x, INT64)), low, high, len(self._pending), self._status)

    def apply(self, op: str, operands: Sequence[EagerTensor], dtype: DType, shape: Shape) -> Tensor:
        is_metered = self._make_room(dtype, shape)
        if self._unified or self._belongs_on_host(operands, dtype, shape):
            result = self.constant(np.asarray(rules.apply(self._host_xp, op, [x.host for x in operands], dtype)))
        else:
            result = self._apply_on_device(op, operands, dtype)
        return self._charged(result) if is_metered else result

    def _apply_on_device(self, op: str, operands: Sequence[EagerTensor], dtype: DType) -> EagerTensor:
        by_value = [x.array is None and not x.shape and op not in rules.NEEDS_ARRAYS for x in operands]
        by_value[0] &= op != "where" and not all(by_value)
        arrays = [x.host[()] if small else self.on_device(x) for x, small in zip(operands, by_value, strict=True)]
        return EagerTensor(rules.apply(self.device.xp, op, arrays, dtype))

    def cast(self, x: EagerTensor, dtype: DType) -> EagerTensor:
        return self._make(lambda xp, a: rules.cast(xp, a, dtype), [x], dtype, x.shape)

    def bit_cast(self, x: EagerTensor, dtype: DType) -> Tensor:
        return self._run(lambda _, a: a.view(dtype), [x], dtype, x.shape)

    def reshape(self, x: EagerTensor, shape: Shape) -> Tensor:
        may_copy = not (x.host if x.array is None else x.array).flags.c_contiguous
        is_metered = (may_copy or 0 in shape) and self._make_room(x.dtype, shape)
        result = self._run(lambda xp, a: xp.reshape(a, shape), [x], x.dtype, shape)
        return self._charged(result, x.array) if is_metered else result

    def transpose(self, x: EagerTensor, permutation: tuple[int, ...]) -> Tensor:
        return self._run(lambda xp, a: xp.transpose(a, permutation), [x], x.dtype, x.shape)

    def broadcast_to(self, x: EagerTensor, shape: Shape) -> Tensor:
        require_within(self.device.meter.limit, x.dtype, shape)
        return self._run(lambda xp, a: xp.broadcast_to(a, shape), [x], x.dtype, shape)

    def narrow(self, x: EagerTensor, axis: int, start: Any, count: Any, step: Any) -> Tensor:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        if step == 0:
            return self.broadcast_to(x, shape)
        return self._run(lambda _, a: rules.narrow(a, axis, start, count, step), [x], x.dtype, shape)

    def windows(self, x: EagerTensor, shape: Any, strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
        return self._run(lambda xp, a: rules.windows(xp, a, shape, strides, dilations), [x], x.dtype, shape)

    def concat(self, parts: Sequence[EagerTensor], axis: int, shape: Shape) -> Tensor:
        return self._make(lambda xp, *arrays: xp.concatenate(list(arrays), axis=axis), parts, parts[0].dtype, shape)

    def gather(self, x: EagerTensor, indices: Sequence[EagerTensor], axis: int, shape: Shape) -> Tensor:
        if len(indices) == 1 and indices[0].host is not None and indices[0].host.size == 1:
            row: Any = self.narrow(x, axis, int(indices[0].host.flat[0]) % x.shape[axis], 1, 1)
            return self.reshape(row, shape)
        return self._make(lambda xp, a, *at: rules.gather(xp, a, at, axis), [x, *indices], x.dtype, shape)

    def scatter(self, x: EagerTensor, indices: Sequence[Any], updates: EagerTensor, reduction: str | None) -> Tensor:
        inputs = [x, updates, *indices]
        return self._make(lambda xp, a, new, *at: rules.scatter(xp, a, at, new, reduction), inputs, x.dtype, x.shape)

    def nonzero(self, x: EagerTensor) -> Tensor:
        return self._make(rules.nonzero, [x], INT64, x.shape)

    def reduce(self, op: str, x: EagerTensor, axes: tuple[int, ...], shape: Shape) -> Tensor:
        is_metered = self._make_room(x.dtype, shape)
        result = self._run(lambda xp, a: rules.reduce(xp, op, a, axes), [x], x.dtype, x.shape)
        return self._charged(result) if is_metered else result

    def argreduce(self, op: str, x: EagerTensor, axis: int, shape: Shape) -> Tensor:
        is_metered = self._make_room(INT64, shape)
        result = self._run(lambda xp, a: rules.argreduce(xp, op, a, axis), [x], INT64, x.shape)
        return self._charged(result) if is_metered else result

    def cumulative(self, op: str, x: EagerTensor, axis: int) -> Tensor:
        return self._make(lambda xp, a: rules.cumulative(xp, op, a, axis), [x], x.dtype, x.shape)

    def argsort(self, x: EagerTensor, count: Any, descending: bool) -> Tensor:
        return self._make(lambda xp, a: rules.argsort(xp, a, count, descending), [x], INT64, x.shape)

    def dot(self, a: EagerTensor, b: EagerTensor, batch: int, contracted: int, dtype: DType, shape: Any) -> Tensor:
        # Operands are copied to be widened, or if they are no matrices as they lie, like a convolution's windows.
        for x in (a, b):
            working = dtype if a.dtype == b.dtype else x.dtype
            if x.dtype != working or (x.array is not None and not x.array.flags.c_contiguous):
                is_in_parts = x is b and contracted > 1 and math.prod(x.shape) > rules.GATHERED_AT_ONCE
                self._make_room(working, (rules.GATHERED_AT_ONCE,) if is_in_parts else x.shape)
        return self._make(lambda xp, p, q: rules.dot(xp, p, q, batch, contracted, shape, dtype), [a, b], dtype, shape)

    def block_dot(self, operands: Sequence[EagerTensor], bits: int, shape: Shape) -> Tensor:
        return self._make(functools.partial(rules.block_dot, bits=bits), operands, FLOAT32, shape)

    def foreign(self, reason: str, function: Foreign, inputs: Sequence[EagerTensor | None]) -> list[Tensor]:
        arrays = [None if x is None else self.contiguous(x) for x in inputs]
        return [self.wrap(array) for array in function(self.device, arrays)]

    def repeat(self, count: Dim, step: Step, state: list[Any], keep: int, until: Until | None) -> list[Tensor]:
        kept = []
        self.device.meter.require(int(count) * sum(map(item_bytes, state[:keep])), "keeping a value of each step")
        for index in range(count):
            self._poll()
            state = step(index, state)
            kept.append(state[:keep])
            if until and (self._unified or (index + 1) % _STEPS_PER_POLL == 0):
                done: Any = until(state)
                if self.to_numpy(done):
                    break
        return state + [stack(column, 0) for column in zip(*kept, strict=True)]


def _is_small(dtype: DType, shape: Sequence[int]) -> bool:
    return math.prod(shape) <= (_HOST_FLOATS if dtype in FLOATS else _HOST_INTEGERS)
