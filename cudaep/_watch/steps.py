"""`Steps`, a run that is followed trip by trip."""

from __future__ import annotations

import copy
import time
from collections import UserDict
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep._devices import Array, Device, open_device
from cudaep._devices.forking import cached_property
from cudaep._devices.meter import ITEM_BYTES
from cudaep._errors import Error
from cudaep._execution import Executor, Growing, Raw, RawSequence, Run, RunLock, Snapshot, Work, Worker, for_caller
from cudaep._primitives import HostValue


@dataclass(slots=True)
class Step:
    """The `values` of the loop at the path `loop`, as they stand after `trip` trips.

    They are the caller's to keep. Steps may share the array of a value that never changes.
    """

    loop: str
    trip: int
    values: MutableMapping[str, Any]


class Steps:
    """An iterator of `Step`s. The run advances only inside `next`, so it can be left, and taken up again."""

    def __init__(self, executor: Executor, run: Run, work: Worker, inputs: Sequence[Raw], every: int) -> None:
        """Copy the inputs, in the run's turn, for `work` on a graph that has watches."""
        run.instances = {}  # Its own, so that they go with it.
        copies = [_copy(executor.device, x) for x in inputs]
        self._walk: _Walk | None = _Walk(executor, run, work(executor, run, copies), every)
        self._outputs: list[Any] | None = None

    @property
    def outputs(self) -> list[Any]:
        """What `run(None, feeds)` gives, once the last step has been taken."""
        if self._outputs is None:
            raise Error("the run has not reached its end, so it has no outputs; take the remaining steps first")
        return self._outputs

    def __iter__(self) -> Steps:
        return self

    def __next__(self) -> Step:
        if (walk := self._walk) is None:
            raise StopIteration
        walk.run.extend_deadline(time.monotonic() - walk.paused_at)
        try:
            step = walk.executor.lock.hold(walk.run, self._advance)
        finally:
            walk.paused_at = time.monotonic()
        if step is None:
            raise StopIteration
        return step

    def _advance(self) -> Step | None:
        if (walk := self._walk) is None:  # Another thread has taken the last step.
            return None
        try:
            return walk.advance()
        except BaseException as end:
            self.close()
            if not isinstance(end, StopIteration):
                raise
            self._outputs = walk.executor.device.hand_out(for_caller(end.value))
            return None

    def close(self) -> None:
        """Give up the run and its memory now. Dropping the iterator does the same."""
        self._walk = None


class _Walk:
    """A run in progress, and what its watches have shown that later steps need."""

    def __init__(self, executor: Executor, run: Run, work: Work[list[Raw]], every: int) -> None:
        self.executor, self.run, self._work, self._every = executor, run, work, every
        self._shown, self.paused_at = 0, time.monotonic()
        self._steady: dict[str, dict[str, Any]] = {}
        self._from_branches: dict[str, dict[str, Any]] = {}
        self._histories: dict[str, dict[str, _History]] = {}

    @cached_property
    def _reader(self) -> RunLock:
        """A second handle on the device, so that reading a step's value need not wait for a run of the session."""
        return RunLock(open_device(self.executor.device.name))

    def advance(self) -> Step:
        """The next step, or `StopIteration` with the outputs."""
        self.executor.require_weights()
        while True:
            snapshot = watch, trips, _ = next(self._work)
            values = self._values(snapshot)
            if watch.among:
                self._steady[watch.path] = dict.fromkeys(watch.among) | values
            elif not watch.ends_trip:
                self._from_branches.setdefault(watch.path, {}).update(values)
            else:
                values = {**self._from_branches.pop(watch.path, {}), **self._steady.get(watch.path, {}), **values}
                # A program that starts again, after a broken assumption, passes the same watches again.
                self.run.snapshots += 1
                if self.run.snapshots > self._shown:
                    self._shown += 1
                    return Step(
                        watch.path, trips, _LazyValues(values) if Prefix in map(type, values.values()) else values
                    )

    def _values(self, snapshot: Snapshot) -> dict[str, Any]:
        watch, trips, shown = snapshot
        histories = self._histories.setdefault(watch.path, {})
        if watch.ends_trip and trips == self._every:  # The loop has started again.
            histories = self._histories[watch.path] = {name: x for name, x in histories.items() if watch.appended[name]}
        values = dict(zip(watch.names, self.executor.device.hand_out(for_caller(shown)), strict=True))
        for name in watch.appended:
            if isinstance(growing := values.get(name), Growing):
                history = histories.get(name) or histories.setdefault(name, _History(self._reader))
                values[name] = history.extend(growing, self.executor.device)
        return values


class _History:
    """All that a loop has appended to one value. A step's value is a prefix of it, so only the tail is copied."""

    def __init__(self, lock: RunLock) -> None:
        self._lock, self._length = lock, 0
        self._parts: list[Array] = []
        """A sequence's items, or runs of a tensor's rows."""
        self.is_sequence = False

    def extend(self, growing: Growing, device: Device) -> Prefix:
        start, known = self._length, len(self._parts)
        # A program that has started again shows what is here already.
        if growing.length > self._length or not self._length:
            tail, self._length = growing.tail(self._length), growing.length
            self.is_sequence = isinstance(tail, RawSequence)
            self._parts += device.hand_out(tail if isinstance(tail, RawSequence) else [tail])
            device.meter.require(len(self._parts) * ITEM_BYTES, "keeping what a watched value has appended")
        return Prefix(self, growing.length, start, self._parts[known:])

    def prefix(self, length: int) -> Any:
        """A copy of the first items or rows, which is the caller's."""
        return self._lock.device.hand_out([self._lock.aside(self._copy, length)])[0]

    def _copy(self, length: int) -> Any:
        device = self._lock.device
        if not self.is_sequence:
            if len(parts := self._parts[:]) > 1:  # The run may add to them meanwhile.
                self._parts[: len(parts)] = [device.xp.concatenate(parts, axis=0)]
            return _copy(device, self._parts[0][:length])
        items = self._parts[:length]
        if len({item.shape for item in items}) != 1:
            return [_copy(device, item) for item in items]
        device.helper.concat_output(items, rows := device.empty((length, *items[0].shape), items[0].dtype))
        return [rows[k, ...] for k in range(length)]


@dataclass(frozen=True)
class Prefix:
    """The first `length` items or rows of a history, not yet copied. Those from `start` on are the `new` arrays."""

    history: _History
    length: int
    start: int
    new: list[Array]


class _LazyValues(UserDict[str, Any]):
    """A step's values, of which those that grow are copied only when they are first read."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := self.data[name], Prefix):
            value = self.data[name] = value.history.prefix(value.length)
        return value

    def uncopied(self, name: str) -> Any:
        """A value, or the `Prefix` that stands for it."""
        return self.data[name]

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def uncopied(values: Mapping[str, Any], name: str) -> Any:
    """One of a step's values, or a `Prefix` if it grows. Reading all of it in every step would take quadratic time."""
    return getattr(values, "uncopied", values.__getitem__)(name)


def _copy(device: Device, raw: Any) -> Any:
    """A value in memory of its own, on the host or on the device as it was."""
    if isinstance(raw, RawSequence):
        return RawSequence(raw.dtype, (_copy(device, item) for item in raw))
    if isinstance(raw, HostValue):
        return copy.deepcopy(raw)
    if not hasattr(raw, "nbytes"):  # An empty optional, or an initializer that was not fed.
        return raw
    device.meter.require(raw.nbytes, (raw.dtype, raw.shape))
    device.meter.charge(made := raw.copy() if isinstance(raw, np.ndarray) else device.xp.copy(raw, order="C"))
    return made
