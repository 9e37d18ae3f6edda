"""`Specialization`, the model that a function becomes for some types and shapes, and the running of it."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from cudaep._building import inlining
from cudaep._devices import asnumpy
from cudaep._errors import Error, FeedError, RunError, reworded
from cudaep._jit.converting import convert
from cudaep._jit.exporting import portable
from cudaep._jit.python import guards
from cudaep._jit.python.outside import History, Input, is_device_array
from cudaep._jit.results import Outcome
from cudaep._jit.variables import ShownVariables
from cudaep._session import InferenceSession
from cudaep._session.session import expect_changes, lock_of, next_seed

_NODE = re.compile(
    r"node '(?:[^']*/)?(?P<name>(?P<label>[^/' ]+:\d+) [^']*)' \(\w+\)(?P<trips>(?:, trip \d+ of '[^']*')*)"
)
_TRIP = re.compile(r"trip (\d+) of '([^']*)'")


class Specialization:
    """The model for a `root`, the tuple of a function and its arguments, and for all that pass the same guards.

    The variables in `watch` are carried by the loops that assign them, even if no later trip reads them.
    """

    def __init__(
        self,
        root: tuple[Any, ...],
        defaults: Mapping[str, Any],
        history: History,
        options: Mapping[str, Any],
        watch: frozenset[str] = frozenset(),
    ) -> None:
        trace, outside, results = convert(root, history)
        self.watch, self.inputs, self.decode, self.changed = watch, outside.inputs, results.decode, results.changed
        self.match = guards.matcher(outside.reads)
        """The object of each read from a root, or None unless the model serves them."""
        self._arrays = {x.read: x.name for x in outside.arrays.values()}
        self.feeds = guards.feeder((name, x.read, x.feed) for name, x in self.inputs.items())
        objects = outside.objects
        self._captured = self._captured_feeds(objects)
        same = {x: y for x, y in defaults.items() if x in self.inputs and type(y) is type(objects[self.inputs[x].read])}
        numbers = {x: np.array(self.inputs[x].feed(y)) for x, y in same.items() if np.isscalar(y)}
        for name, feed in (numbers | self._captured).items():
            self.inputs[name].value.const_value = ir.Tensor(feed)
            trace.builder.main.graph.register_initializer(self.inputs[name].value)
        trace.builder.kept += [x for shown in trace.shown if shown.name in watch for x in shown.values]
        self._model = trace.builder.model(root[0].__name__, results.outputs)
        self.variables = ShownVariables(trace.shown, self._model.graph)
        self._places = trace.places
        self._checks = {x.name: trace.checks[x] for x in self._model.graph.all_nodes() if x in trace.checks}
        self.session = InferenceSession(inlining.linked(self._model), **options)
        is_for_device = outside.uses_cupy or any(is_device_array(objects[k]) for k in self._arrays)
        self._goes_to_host = not is_for_device and self.session.device != "cpu"
        self._called = [k for k, x in enumerate(objects) if isinstance(x, InferenceSession)]
        expect_changes(self.session, self.feeds_without_draws(objects))

    def feeds_without_draws(self, objects: Sequence[Any]) -> dict[str, Any]:
        """Feeds of the right types that leave the caller's random generators as they are."""
        return {name: _without_drawing(x, objects) for name, x in self.inputs.items()}

    def _captured_feeds(self, objects: Sequence[Any]) -> dict[str, Any]:
        feeds = {name: asnumpy(_without_drawing(x, objects)) for name, x in self.inputs.items() if x.is_captured}
        return {name: np.array(x, self.inputs[name].value.dtype.numpy(), order="C") for name, x in feeds.items()}  # type: ignore[union-attr]

    def has_current_defaults(self, objects: Sequence[Any]) -> bool:
        """Whether the session's defaults for what the function captures are what a call would feed."""
        inputs = ((name, x) for name, x in self.inputs.items() if x.is_captured and not x.is_drawn)
        return all(np.array_equal(asnumpy(x.feed(objects[x.read])), self._captured[name], True) for name, x in inputs)

    def call(self, objects: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
        if self.changed:
            self.require_writable(objects)
        if self._called:
            options = {**(options or {}), "seed": self.next_seed(objects)}
        try:
            feeds = self.feeds(objects)
            outputs = self.session.run(None, feeds, **options) if options else self.session.run(None, feeds)
        except Error as error:
            raise self._explained(error) from None
        outcome = Outcome(asnumpy(outputs) if self._goes_to_host else outputs, objects)
        if self.changed:
            self.write_back(outcome, objects)
        return self.decode(outcome)

    def next_seed(self, objects: Sequence[Any]) -> int | None:
        """A call's seed, which follows from those of the seeded sessions whose models it runs."""
        seeds = [seed for k in self._called if (seed := next_seed(objects[k])) is not None]
        return sum(seeds) % 2**63 if seeds else None

    def for_caller(self, outputs: Any) -> Any:
        """Some outputs, in host memory unless the function or its arguments are CuPy's."""
        return asnumpy(outputs) if self._goes_to_host else outputs

    def require_writable(self, objects: Sequence[Any]) -> None:
        for read in self.changed:
            array, name = objects[read], self._arrays[read]
            if isinstance(array, np.ndarray) and not array.flags.writeable:
                raise FeedError(f"the function changes `{name}`, which is read-only; pass a copy")
            for other, other_name in self._arrays.items():
                if other != read and self._overlap(array, objects[other]):
                    raise FeedError(f"the function changes `{name}`, which overlaps `{other_name}`; pass a copy of one")

    def _overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
                return False
            return a is b if a.base is None and b.base is None else np.shares_memory(a, b)
        (a_start, a_end), (b_start, b_end) = self._extent(a), self._extent(b)
        return a.size and b.size and a_start < b_end and b_start < a_end

    def _extent(self, array: Any) -> tuple[int, int]:
        steps = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
        address = array.data.ptr if hasattr(array, "data") else lock_of(self.session).device.address(array)
        return address + sum(min(x, 0) for x in steps), address + sum(max(x, 0) for x in steps) + array.dtype.itemsize

    def write_back(self, outcome: Outcome, objects: Sequence[Any]) -> None:
        for read, decode in self.changed.items():
            array, contents = objects[read], decode(outcome)
            if isinstance(array, np.ndarray):
                array[...] = contents if type(contents) is np.ndarray else asnumpy(contents)
            elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
                with array.device:
                    array[...] = cupy.asarray(contents)
            else:
                lock_of(self.session).aside(array.__setitem__, ..., contents)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Give the session's errors the lines of the source that they come from."""
        try:
            yield
        except Error as error:
            raise self._explained(error) from None

    def _explained(self, error: Error) -> Error:
        if error.node is None and error.loop is None and not isinstance(error, RunError):
            return error

        def in_python(found: re.Match[str]) -> str:
            loop, trip = self.variables.trip(found[2], int(found[1]))
            return f"trip {trip} of '{loop}'"

        text = _TRIP.sub(in_python, Exception.__str__(error))
        if error.loop is not None and error.trip is not None:
            error.loop, error.trip = self.variables.trip(error.loop, error.trip)
        if error.node is None:
            return reworded(error, self.variables.renamed(text) if isinstance(error, RunError) else text)
        if (found := _NODE.search(text)) is None or found["label"] not in self._places:
            return reworded(error, text)
        place, problem = self._checks.get(found["name"], (self._places[found["label"]], None))
        rest = self.variables.renamed(text[found.end() :]) if problem is None else f": {problem}"
        if inner := found["name"].partition("/")[2]:
            rest = f": in the called model's node '{inner}'{rest}"
        where = f"{text[: found.start()]}{found['trips'][2:]}".removesuffix(": ")
        return reworded(error, place.message(f"{where}{rest}".removeprefix(": ")))

    def onnx(self) -> onnx.ModelProto:
        """The model, with constants for what the function captures."""
        model = self._model.clone()
        captured = [name for name, x in self.inputs.items() if x.is_captured and not x.is_drawn]
        model.graph.inputs[:] = [x for x in model.graph.inputs if x.name not in captured]
        return inlining.inlined(portable(model))


def _without_drawing(wanted: Input, objects: Sequence[Any]) -> Any:
    return np.zeros((), wanted.value.dtype.numpy()) if wanted.is_drawn else wanted.feed(objects[wanted.read])  # type: ignore[union-attr]
