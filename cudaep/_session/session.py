"""`InferenceSession`, the class that users run a model with."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from cudaep._devices import Counters, open_device
from cudaep._devices.forking import cached_property
from cudaep._errors import FeedError
from cudaep._execution import LAUNCHES, TIERS, Executor, Raw, Run, RunLock, for_caller
from cudaep._graph import Graph, Model, ModelLike, NodeArg, load, node_arg
from cudaep._session import pickling
from cudaep._session.binding import bind_outputs
from cudaep._session.feeds import Feeds, quoted
from cudaep._session.mapping import MappedModel
from cudaep._watch import instruments
from cudaep._watch.explain import Explanation, explain, is_settled
from cudaep._watch.plot import plot
from cudaep._watch.profile import Profile, profile
from cudaep._watch.progress import progress_bar
from cudaep._watch.steps import Steps

_MOST_DERIVED_GRAPHS = 4
"""So many ways to watch, or to map, keep their programs in memory. The others' are read from the code cache again."""


class InferenceSession:
    """An ONNX model, ready to run on one device.

    `model` is a path, bytes, a binary file, a ModelProto or an onnx_ir.Model.

    `device` is "cuda", "cuda:N", "cpu", "sim", or "auto": a GPU if there is one, else "cpu".

    `tier` is "eager", "compiled" (a loop that cannot be compiled is an error), or "auto": compiled where possible,
    from the first run if the graph is mostly loops, and otherwise from the second.

    `launch` is how compiled code runs on CUDA: "block", "grid" or "staged", or "auto" to choose by the sizes.

    `stream` is the CUDA stream to run on: CuPy's, PyTorch's or a handle. By default the session has its own.

    `fallback` lets an operator that cudaep lacks run on onnxruntime's CPU provider, with a warning.

    `memory_limit` is the most bytes that a run may hold. By default that is the GPU's memory, or half of the host's.
    """

    __module__ = "cudaep"

    def __init__(
        self,
        model: ModelLike,
        device: str = "auto",
        tier: str = "auto",
        *,
        launch: str = "auto",
        stream: Any = None,
        fallback: bool = True,
        memory_limit: int | None = None,
    ) -> None:
        self._options = pickling.options_among(locals())
        require_tier(tier)
        _require_choice("launch", launch, ("auto", *LAUNCHES))
        memory_limit = None if memory_limit is None else whole_number("memory_limit", memory_limit, 1)
        self._device = open_device(device, stream)
        self._model = load(model)
        self._executor = Executor(self._model, self._device, tier, launch, fallback, memory_limit)
        self._feeds = Feeds(self._model.graph.inputs, self._executor.defaults, self._device)
        self._positions = {value.name: k for k, value in enumerate(self._model.graph.outputs)}
        with_watches = functools.partial(instruments.with_watches, self._model.graph)
        self._watched_graph = functools.lru_cache(_MOST_DERIVED_GRAPHS)(with_watches)
        mapped = functools.partial(MappedModel, self._model.graph, self._executor.defaults, self._device)
        self._mapped = functools.lru_cache(_MOST_DERIVED_GRAPHS)(mapped)

    @property
    def device(self) -> str:
        """The device that was chosen, such as "cuda:0" or "cpu"."""
        return self._device.name

    @property
    def last_run(self) -> Counters:
        """What the latest run cost: `trips`, `launches`, `host_syncs`, `bytes_to_device` and `bytes_to_host`."""
        return self._executor.lock.last_run

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer, each with a `name`, a `type` and a `shape`."""
        return [node_arg(value) for value in self._model.graph.inputs if value not in self._model.graph.constants]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that may be fed, and otherwise take their initializer."""
        return [node_arg(value) for value in self._model.graph.inputs if value in self._model.graph.constants]

    def get_outputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._model.graph.outputs))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: bool = False,
        check_finite: bool = False,
    ) -> list[Any]:
        """The named outputs, or all for None: CuPy arrays on a GPU, and NumPy arrays on "cpu".

        A sequence is a list of arrays, and an empty optional is None. The feeds are never changed, and no later run
        touches the outputs. Threads may share a session; their runs take turns.

        `out` binds outputs, by name, to C-contiguous arrays in the device's memory. One may be a feed as well.

        The run ends with an `Error` after `timeout` seconds, or rather than start more than `max_trips` trips.

        `progress` shows a bar. `check_finite` makes it an error for a node to produce NaN or an infinity.
        """
        chosen = None if output_names is None else self._choose(output_names)
        executor = self._executor
        run = Run(
            executor.lock,
            None if max_trips is None else whole_number("max_trips", max_trips, 0),
            None if timeout is None else _seconds(timeout),
        )
        if progress:
            with progress_bar(run):
                outputs = executor.lock.hold(run, self._run, run, input_feed, out, check_finite)
        else:
            outputs = executor.lock.hold(run, self._run, run, input_feed, out, check_finite)
        outputs = (
            self._hand_out_unbound(for_caller(outputs), out) if out else self._device.hand_out(for_caller(outputs))
        )
        return [outputs[k] for k in chosen] if chosen else outputs

    def _run(self, run: Run, input_feed: Mapping[str, Any], out: Any, check_finite: bool) -> list[Raw]:
        graph, inputs = self._checked_graph if check_finite else self._model.graph, self._feeds.bind(input_feed)
        bound = None if out is None else bind_outputs(out, graph.outputs, self._device)
        return self._executor.outputs(run, graph, inputs, bound)

    def map(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        over: str | Iterable[str],
        *,
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: bool = False,
    ) -> list[Any]:
        """Run the model for many instances in one program, such as the parameters of a sweep.

        The feeds named in `over` have the instances on one more leading axis, and all instances share the others. Each
        output has that axis too, or is a list if its shape differs between instances. An instance gives what `run`
        would, and draws its own random numbers. `timeout` and `max_trips` are for all the instances together.
        """
        chosen = None if output_names is None else self._choose(output_names)
        if not (names := frozenset(as_names("over", over))):
            raise FeedError("expected over to name at least one input")
        executor, mapped = self._executor, self._mapped(names)
        run = Run(
            executor.lock,
            None if max_trips is None else whole_number("max_trips", max_trips, 0),
            None if timeout is None else _seconds(timeout),
        )
        with progress_bar(run) if progress else contextlib.nullcontext():
            outputs = executor.lock.hold(run, lambda: executor.map(run, mapped.graph, mapped.bind(input_feed)))
        outputs = self._device.hand_out(outputs)
        return [outputs[k] for k in chosen] if chosen else outputs

    @cached_property
    def _checked_graph(self) -> Graph:
        return instruments.with_finite_checks(self._model.graph)

    def _hand_out_unbound(self, outputs: list[Any], out: Mapping[str, Any]) -> list[Any]:
        names = [value.name for value in self._model.graph.outputs]
        bound = set(map(names.index, out))
        return [x if k in bound else self._device.hand_out([x])[0] for k, x in enumerate(outputs)]

    def steps(self, input_feed: Mapping[str, Any], every: int = 1, watch: Iterable[str] | None = None) -> Steps:
        """Run the model, and pause whenever some loop has made a multiple of `every` trips.

        Each step has the `loop`'s path, its `trip` count, and `values`: the carried values under the names of the
        body's inputs, and the body's values that are named in `watch`. At the end the iterator has `outputs`.
        The feeds are copied now, so the caller may change them.
        """
        names, every, executor = as_names("watch", watch), whole_number("every", every, 1), self._executor
        graph, run = self._watched_graph(every, names), Run(executor.lock)
        return executor.lock.hold(run, lambda: Steps(executor, run, graph, self._feeds.bind(input_feed), every))

    def cancel(self) -> None:
        """End, with an `Error`, every run that has begun or is waiting for its turn. Any thread may call it."""
        self._executor.lock.cancel()

    def _choose(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, Mapping):
            raise FeedError("expected output names or None, found a dict; call run(None, feeds)")
        try:
            listed = [names] if isinstance(names, str) else list(names)
            unknown = [name for name in listed if name not in self._positions]
        except TypeError:
            raise FeedError(f"expected a list of output names or None, found {names!r}") from None
        if unknown:
            raise FeedError(
                f"the model has no output {quoted(unknown)}; its outputs are {quoted(list(self._positions))}"
            )
        return [self._positions[name] for name in listed]

    def explain(self, input_feed: Mapping[str, Any] | None = None, *, source: bool = False) -> Explanation:
        """The tree of loops: each one's tier and why, where its values live, and what a trip costs.

        It describes the latest run or, with feeds, what a run on them would get. Before any run it goes by the declared
        inputs. It may compile, but never runs the model. `source` adds the IRs and the generated code.

        The result is a `str`, which a notebook shows as HTML.
        """

        def look() -> Explanation:
            self._executor.require_weights()
            inputs = None if input_feed is None else self._feeds.bind(input_feed)
            return explain(self._executor, self._title, inputs, source)

        if input_feed is None and is_settled(self._executor):
            return look()  # It need not wait for a run in another thread.
        return self._executor.lock.aside(look)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Run the model once, and give the time and the calls of each node or fused stage, summed over the trips.

        The result prints as a table. It has `rows`, the run's `seconds`, and `save_trace(path)` for a Chrome trace.
        """
        executor, run = self._executor, Run(self._executor.lock)
        return executor.lock.hold(run, lambda: profile(executor, self._title, self._feeds.bind(input_feed), run))

    def plot(self, input_feed: Mapping[str, Any], watch: str | Iterable[str], every: int = 1, ax: Any = None) -> Any:
        """Run the model, and plot the named values of its loops' bodies against the trips. It needs matplotlib.

        `ax` is one Axes for all the values, or one for each. It gives the Axes, or a list of them for a list of names.
        """
        names = as_names("watch", watch)
        axes = plot(self.steps(input_feed, every, names), names, ax)
        return axes[0] if isinstance(watch, str) else axes

    @property
    def _title(self) -> str:
        return f"{self._model.source} on {self.device}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, self._model, self._options, int(protocol))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        pickling.restore(self, InferenceSession.__init__, state)

    def __repr__(self) -> str:
        return f"<cudaep.InferenceSession of {self._title}>"


def lock_of(session: InferenceSession) -> RunLock:
    """A session's device with its lock, for the parts of cudaep that work beside the session."""
    return session._executor.lock


def model_of(session: InferenceSession) -> Model:
    return session._model


def bind_feeds(session: InferenceSession, input_feed: Mapping[str, Any]) -> dict[str, Any]:
    """Some feeds as arrays, checked as for a run."""
    bound = zip(session._model.graph.inputs, session._feeds.bind(input_feed), strict=True)
    return {value.name: x for value, x in bound if value.name in input_feed}


def steps_showing(session: InferenceSession, input_feed: Mapping[str, Any], carried: frozenset[str]) -> Steps:
    """As `steps`, but that only these carried values are shown, so the others are not copied."""
    executor, graph = session._executor, session._watched_graph(1, (), carried)
    run = Run(executor.lock)
    return executor.lock.hold(run, lambda: Steps(executor, run, graph, session._feeds.bind(input_feed), 1))


def waiting_passes(session: InferenceSession) -> int:
    """A count that grows with every run in which something is eager that later runs may compile."""
    return session._executor.partitions.waiting_passes


def expect_changes(session: InferenceSession, input_feed: Mapping[str, Any]) -> None:
    """Tell a session that the lengths which its model leaves open will differ from those of these feeds."""
    session._executor.programs.expect_changes(session._feeds.bind(input_feed))


def require_tier(tier: str) -> None:
    _require_choice("tier", tier, TIERS)


def _require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FeedError(f"expected {name} to be one of {quoted(list(choices))}, found {value!r}")


def whole_number(name: str, value: Any, least: int) -> int:
    """An argument as an `int`. 1e6 is as good as 1_000_000."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and value == int(value) and value >= least):
        raise FeedError(f"expected {name} to be a whole number, {least} or more, found {value!r}")
    return min(int(value), 2**62)


def as_names(argument: str, given: Any) -> tuple[str, ...]:
    is_listed = isinstance(given, Iterable) and not isinstance(given, str)
    names = () if given is None else tuple(given) if is_listed else (given,)
    if not all(isinstance(name, str) for name in names):
        raise FeedError(f"expected {argument} as a list of names, found {given!r}")
    return names


def _seconds(timeout: Any) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise FeedError(f"expected timeout to be a number of seconds, 0 or more, found {timeout!r}")
    return float(seconds)
