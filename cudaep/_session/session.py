"""`InferenceSession`, the class that users run a model with."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from cudaep._devices import Counters, open_device
from cudaep._devices.forking import cached_property
from cudaep._errors import FeedError
from cudaep._execution import LAUNCHES, TIERS, Executor, Raw, Run, RunLock, Tier, for_caller
from cudaep._graph import Model, ModelLike, ModelMetadata, NodeArg, load, node_arg
from cudaep._primitives.randomness import Seeds
from cudaep._session import compatibility, pickling
from cudaep._session.arguments import as_names, as_seconds, as_seed, require_choice, whole_number
from cudaep._session.binding import bind_outputs
from cudaep._session.feeds import Feeds, quoted
from cudaep._session.mapping import MappedModel
from cudaep._watch.explain import Explanation, explain, is_settled
from cudaep._watch.finite import CheckedGraph
from cudaep._watch.names import changing
from cudaep._watch.plot import plot
from cudaep._watch.profile import Profile, profile
from cudaep._watch.progress import ProgressOption, showing_progress
from cudaep._watch.steps import Steps
from cudaep._watch.watches import WatchedGraph

_MOST_DERIVED_GRAPHS = 4
"""So many ways to watch, or to map, keep their programs in memory. The others' are read from the code cache again."""


class InferenceSession:
    """An ONNX model, ready to run on one device.

    `model` is a path, bytes, a binary file, ONNX's text, a ModelProto, an onnx_ir.Model, PyTorch's ONNXProgram or an
    onnxscript function.

    `device` is "cuda", "cuda:N", "cpu", "sim", or "auto": a GPU if there is one, else "cpu". Or `providers` chooses
    it, as in onnxruntime.

    `tier` is "eager", "compiled" (a loop that cannot be compiled is an error), or "auto": compiled where possible,
    from the first run if the graph is mostly loops, and otherwise from the second.

    `launch` is how compiled code runs on CUDA: "block", "grid" or "staged", or "auto" to choose by the sizes.

    `stream` is the CUDA stream to run on: CuPy's, PyTorch's or a handle. By default the session has its own.

    `fallback` lets an operator that cudaep lacks run on onnxruntime's CPU provider, with a warning.

    `memory_limit` is the most bytes that a run may hold. By default that is the GPU's memory, or half of the host's.

    `seed` makes the random draws of the session's runs repeat: they differ from run to run, but every session with that
    seed has the same sequence.
    """

    __module__ = "cudaep"

    @compatibility.taking_onnxruntime_arguments
    def __init__(
        self,
        model: ModelLike,
        device: str = "auto",
        tier: Tier = "auto",
        *,
        launch: Literal["auto", "block", "grid", "staged"] = "auto",
        stream: Any = None,
        fallback: bool = True,
        memory_limit: int | None = None,
        seed: int | None = None,
        providers: compatibility.Providers | None = None,
    ) -> None:
        seed, providers = as_seed("seed", seed), compatibility.listed(providers) or None
        self._options = pickling.options_among(locals())
        require_choice("tier", tier, TIERS)
        require_choice("launch", launch, ("auto", *LAUNCHES))
        memory_limit = None if memory_limit is None else whole_number("memory_limit", memory_limit, 1)
        if providers and device != "auto":
            raise FeedError(f"expected either device or providers, found both, with device={device!r}")
        provider, device = compatibility.choose(providers) if providers else ("", device)
        self._device = open_device(device, stream)
        self._providers = compatibility.in_use(self.device, provider)
        self._model = load(model)
        seeds = Seeds(self._model.graph, seed)
        self._executor = Executor(self._model, self._device, tier, launch, fallback, memory_limit, seeds)
        self._feeds = Feeds(self._model.graph.inputs, self._executor.defaults, self._device)
        self._positions = {value.name: k for k, value in enumerate(self._model.graph.outputs)}
        watched = functools.partial(WatchedGraph, self._model.graph)
        self._watched = functools.lru_cache(_MOST_DERIVED_GRAPHS)(watched)
        mapped = functools.partial(MappedModel, self._model.graph, self._executor.defaults, self._device)
        self._mapped = functools.lru_cache(_MOST_DERIVED_GRAPHS)(mapped)

    @property
    def device(self) -> str:
        """The device that was chosen, such as "cuda:0" or "cpu"."""
        return self._device.name

    @property
    def last_run(self) -> Counters:
        """What the latest run cost, even if it failed, and the `seed` that repeats it."""
        return self._executor.lock.last_run

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer, each with a `name`, a `type` and a `shape`."""
        return [node_arg(value) for value in self._model.graph.inputs if value not in self._model.graph.constants]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that may be fed, and otherwise take their initializer."""
        return [node_arg(value) for value in self._model.graph.inputs if value in self._model.graph.constants]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return list(map(node_arg, self._model.graph.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, descriptions, version and `custom_metadata_map`."""
        return copy.deepcopy(self._model.metadata)

    def get_providers(self) -> list[str]:
        """onnxruntime's names for the device, the one in use first."""
        return list(self._providers)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
        *,
        out: Mapping[str, Any] | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: ProgressOption = False,
        check_finite: bool = False,
    ) -> list[Any]:
        """The named outputs, or all for None: CuPy arrays on a GPU, and NumPy arrays on "cpu".

        A sequence is a list of arrays, and an empty optional is None. The feeds are never changed, and no later run
        touches the outputs. Threads may share a session; their runs take turns.

        `out` binds outputs, by name, to C-contiguous arrays in the device's memory. One may be a feed as well.

        `seed` decides this run's random draws, and `last_run.seed` is the one that an unseeded run has used.

        The run ends with a `StoppedError` after `timeout` seconds, or rather than start more than `max_trips` trips.

        `progress` shows a bar, or is a function to call with each `Progress`. `check_finite` makes it a `RunError` for
        a NaN or an infinity to reach a loop's state or an output, and names the node that made it.
        """
        if run_options is not None:
            raise compatibility.refusal("the argument run_options")
        chosen = None if output_names is None else self._choose(output_names)
        executor, run = self._executor, self._new_run(seed, timeout, max_trips)
        if progress:
            with showing_progress(run, progress):
                outputs = executor.lock.hold(run, self._run, run, input_feed, out, check_finite)
        else:
            outputs = executor.lock.hold(run, self._run, run, input_feed, out, check_finite)
        outputs = (
            self._hand_out_unbound(for_caller(outputs), out) if out else self._device.hand_out(for_caller(outputs))
        )
        return [outputs[k] for k in chosen] if chosen else outputs

    def _new_run(self, seed: Any, timeout: Any, max_trips: Any) -> Run:
        return Run(
            self._executor.lock,
            None if max_trips is None else whole_number("max_trips", max_trips, 0),
            None if timeout is None else as_seconds("timeout", timeout),
            None if seed is None else as_seed("seed", seed),
        )

    def _run(self, run: Run, input_feed: Mapping[str, Any], out: Any, check_finite: bool) -> list[Raw]:
        inputs = self._feeds.bind(input_feed)
        bound = None if out is None else bind_outputs(out, self._model.graph.outputs, self._device)
        return self._executor.outputs(run, inputs, bound, self._checked.work if check_finite else None)

    def map(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        over: str | Iterable[str],
        *,
        seed: int | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: ProgressOption = False,
        check_finite: bool = False,
    ) -> list[Any]:
        """Run the model for many instances in one program, such as the parameters of a sweep.

        The feeds named in `over` have the instances on one more leading axis, and all instances share the others. Each
        output has that axis too, or is a list if its shape differs between instances. An instance gives what `run`
        would, and draws its own random numbers. The options are `run`'s, and are for all the instances together.
        Under `check_finite` the instances run one by one.
        """
        chosen = None if output_names is None else self._choose(output_names)
        if not (names := frozenset(as_names("over", over))):
            raise FeedError("expected over to name at least one input")
        executor, mapped, run = self._executor, self._mapped(names), self._new_run(seed, timeout, max_trips)
        work = self._checked.work if check_finite else None
        with showing_progress(run, progress) if progress else contextlib.nullcontext():
            outputs = executor.lock.hold(run, lambda: executor.map(run, mapped.graph, mapped.bind(input_feed), work))
        outputs = self._device.hand_out(outputs)
        return [outputs[k] for k in chosen] if chosen else outputs

    @cached_property
    def _checked(self) -> CheckedGraph:
        return CheckedGraph(self._model.graph)

    def _hand_out_unbound(self, outputs: list[Any], out: Mapping[str, Any]) -> list[Any]:
        names = [value.name for value in self._model.graph.outputs]
        bound = set(map(names.index, out))
        return [x if k in bound else self._device.hand_out([x])[0] for k, x in enumerate(outputs)]

    def steps(
        self,
        input_feed: Mapping[str, Any],
        every: int = 1,
        watch: str | Iterable[str] | None = None,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        check_finite: bool = False,
    ) -> Steps:
        """Run the model, and pause whenever some loop has made a multiple of `every` trips.

        Each step has the `loop`'s path, its `trip` count, and `values`: the carried values under the names of the
        body's inputs, and the body's values that are named in `watch`. At the end the iterator has `outputs`.
        The feeds are copied now, so the caller may change them.

        The options are `run`'s. `timeout` leaves out the time for which the run is paused.
        """
        names, every, executor = as_names("watch", watch), whole_number("every", every, 1), self._executor
        graph, run = self._watched(every, names), self._new_run(seed, timeout, max_trips)
        work = graph.checked.work if check_finite else graph.work
        return executor.lock.hold(run, lambda: Steps(executor, run, work, self._feeds.bind(input_feed), every))

    def cancel(self) -> None:
        """End, with a `StoppedError`, every run that has begun or is waiting for its turn. Any thread may call it."""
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

    def profile(
        self,
        input_feed: Mapping[str, Any],
        *,
        seed: int | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
    ) -> Profile:
        """Run the model once, and give the time and the calls of each node or fused stage, summed over the trips.

        The result prints as a table. It has `rows`, the run's `seconds`, and `save_trace(path)` for a Chrome trace.
        """
        executor, run = self._executor, self._new_run(seed, timeout, max_trips)
        return executor.lock.hold(run, lambda: profile(executor, self._title, self._feeds.bind(input_feed), run))

    def plot(
        self,
        input_feed: Mapping[str, Any],
        watch: str | Iterable[str] | None = None,
        every: int = 1,
        ax: Any = None,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
    ) -> Any:
        """Run the model, and plot values of its loops against the trips: those in `watch`, or the carried ones.

        `ax` is one Axes for all the values, or one for each. It gives a list of the Axes, or one if `watch` is a name.
        It needs matplotlib.
        """
        names = as_names("watch", watch)
        steps = self.steps(input_feed, every, names, seed=seed, timeout=timeout, max_trips=max_trips)
        axes = plot(steps, changing(self._model.graph) if watch is None else names, ax)
        return axes[0] if isinstance(watch, str) else axes

    @property
    def _title(self) -> str:
        return f"{self._model.source} on {self.device}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, self._model, self._options, int(protocol))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        pickling.restore(self, InferenceSession.__init__, state)

    if not TYPE_CHECKING:  # A type checker would take any misspelt name for valid.
        __getattr__ = compatibility.missing_attribute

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
    executor, graph = session._executor, session._watched(1, (), carried)
    run = Run(executor.lock)
    return executor.lock.hold(run, lambda: Steps(executor, run, graph.work, session._feeds.bind(input_feed), 1))


def waiting_passes(session: InferenceSession) -> int:
    """A count that grows with every run in which something is eager that later runs may compile."""
    return session._executor.partitions.waiting_passes


def expect_changes(session: InferenceSession, input_feed: Mapping[str, Any]) -> None:
    """Tell a session that the lengths which its model leaves open will differ from those of these feeds."""
    session._executor.programs.expect_changes(session._feeds.bind(input_feed))


def next_seed(session: InferenceSession) -> int | None:
    """The seed of a seeded session's next run, for a run that takes its place. None for an unseeded session."""
    return None if session._options["seed"] is None else session._executor.next_draws().seed
