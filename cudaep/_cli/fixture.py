"""What the `cudaep_benchmark` fixture gives a test. pytest finds the fixture itself in `_cudaep_pytest`."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pytest_benchmark.fixture import BenchmarkFixture

from cudaep._cli import benchmark, common
from cudaep._devices import Device
from cudaep._devices.cuda import driver
from cudaep._errors import DeviceError, FeedError
from cudaep._execution import Usage
from cudaep._session import InferenceSession

_NOTHING_PENDING = (0, 3, 34, 201)
"""CUDA's statuses for success, a driver that has not been started, a stub of one, and a thread without a context."""


class CudaepBenchmark(BenchmarkFixture):
    """pytest-benchmark's fixture, which also takes a session, waits for the GPU, and records no time of `sim`."""

    def __init__(self, plain: BenchmarkFixture) -> None:
        # pytest-benchmark reports on its own instance, so the two share `group`, `extra_info`, `stats` and the rest.
        self.__dict__ = plain.__dict__

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Warm the target up, time it, and give its result. A session takes its feeds, and `run`'s keywords."""
        timed = _Target(target, self.enabled)
        call = functools.partial(timed, *args, **kwargs)
        plain: Any = super().__call__
        try:
            with timed.usage.recording():
                result = timed.warm_up(call) if self.enabled else plain(call)
        except _Simulated as stop:
            result = self._without_time(stop)
            plain(lambda: None)  # pytest-benchmark warns if it is not used.
        if self.enabled:
            result = plain(timed.unobserved(args, kwargs))
        self._describe(timed)
        return result

    def pedantic(
        self,
        target: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., object] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        """Make exactly the calls that are asked for. Without `warmup_rounds`, the first round includes compiling."""
        timed = _Target(target, self.enabled)
        plain: Any = super().pedantic
        with timed.usage.recording():
            try:
                result = plain(timed, args, kwargs, setup, teardown, rounds, warmup_rounds, iterations)
            except _Simulated as stop:
                result = self._without_time(stop)
                if teardown is not None:
                    teardown(*stop.arguments, **stop.keywords)
        self._describe(timed)
        return result

    def _without_time(self, stop: _Simulated) -> Any:
        """End as under --benchmark-disable. pytest-benchmark saves nothing of a fixture that has had an error."""
        if self.stats is not None:
            self.stats.stats.data.clear()
        self.disabled, self.stats = True, None
        return stop.result

    def _describe(self, timed: _Target) -> None:
        for key, value in timed.description().items():
            self.extra_info.setdefault(key, value)


class _Simulated(Exception):
    """The end of a timing, at the first call that has used `sim`. Its time would be taken for a GPU's."""

    def __init__(self, result: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.result, self.arguments, self.keywords = result, arguments, keywords


class _Target:
    """A session or a callable, as a function that returns once the GPU has finished.

    Neither a lambda nor a session of onnxruntime can be asked what it runs on, so its calls are observed.
    """

    def __init__(self, target: Any, is_timed: bool) -> None:
        onnxruntime = sys.modules.get("onnxruntime")
        is_onnxruntime = onnxruntime is not None and isinstance(target, onnxruntime.InferenceSession)
        is_session = is_onnxruntime or isinstance(target, InferenceSession)
        if not (is_session or callable(target)):
            mend = "; pass its method generate" * hasattr(target, "generate")
            raise FeedError(f"expected a session or a function to time, found {type(target).__name__}{mend}")
        self._bind = functools.partial(_bound_run if is_session else functools.partial, target)
        self._providers = target.get_providers() if is_onnxruntime else None
        self._is_timed = is_timed
        self._synchronize_context = None if is_session else _context_synchronizer()
        self.usage = Usage()
        """That of the latest call. The plugin's kernels use a device without any run."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        self.usage.clear()
        result = self._bind(*arguments, **keywords)()
        self._wait(self.usage.devices)
        if self._is_timed and any(device.name == "sim" for device in self.usage.devices):
            raise _Simulated(result, arguments, keywords)
        return result

    def _wait(self, devices: Iterable[Device]) -> None:
        # This is for the work of other libraries, such as CuPy's in a plain function.
        if self._synchronize_context is not None and (status := self._synchronize_context()) not in _NOTHING_PENDING:
            raise DeviceError(f"waiting for the GPU failed (CUDA error {status})")
        for device in list(devices):
            benchmark.wait_for(device)

    def warm_up(self, call: Callable[[], object]) -> object:
        call()
        # A function that opens a session in every call would never settle if its later sessions counted.
        first = {partitions for _, partitions in self.usage.runs}
        return benchmark.settle(lambda: sum(x.waiting_passes for x in first), call)

    def unobserved(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        """A call that is taken to use the same devices as the latest. Observing it would add microseconds."""
        call: Callable[[], Any] = self._bind(*arguments, **keywords)
        gpus = [device for device in self.usage.devices if device.is_gpu]

        def waiting() -> Any:
            result = call()
            self._wait(gpus)
            return result

        return waiting if gpus or self._synchronize_context else call

    def description(self) -> dict[str, Any]:
        """Where the latest call ran and what it cost, as JSON holds it."""
        found: dict[str, Any] = {} if self._providers is None else {"providers": self._providers}
        if devices := {device.name for device in self.usage.devices}:
            found["device"] = ", ".join(sorted(devices))
        if runs := self.usage.runs:
            found |= {name: sum(getattr(counters, name) for counters, _ in runs) for name in common.COUNTS}
        return found


def _bound_run(session: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """A call of a session's `run`, whose output names may be left out."""
    if len(arguments) + ("input_feed" in options) < 2:
        arguments = (options.pop("output_names", None), *arguments)
    return functools.partial(session.run, *arguments, **options)


@functools.cache
def _context_synchronizer() -> Callable[[], int] | None:
    """The driver's function that waits for every stream of the thread's GPU, or None without a driver."""
    try:
        return ctypes.CDLL(driver.LIBRARY).cuCtxSynchronize
    except OSError:
        return None
