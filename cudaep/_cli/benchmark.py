"""Timing sessions: side by side for the commands, and with pytest-benchmark.

The fixture itself is in `_cudaep_pytest`, which pytest imports.
"""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Mapping
from typing import Any

from cudaep._devices import CudaDevice, asnumpy
from cudaep._errors import FeedError
from cudaep._session import InferenceSession, lock_of

NOT_TIMED = "Nothing is timed: the simulator's speed says nothing about a GPU's."
_FEWEST_RUNS = 5

_WARM_UP_RUNS = 3
"""Runs before the timing. The second compiles, if the first has not, and the third finds buffers that have grown."""


def median_seconds(session: Any, feeds: Mapping[str, Any], seconds: float) -> float:
    """The median time of a run of cudaep's or onnxruntime's session, which is run for about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        asnumpy(session.run(None, feeds))  # On a GPU, this is what waits for the run.
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_table(seconds: Mapping[str, float]) -> None:
    best, width = min(seconds.values()), max(map(len, seconds))
    print("\nMedian time of a run, from NumPy feeds to NumPy outputs:")
    for name, taken in seconds.items():
        print(f"  {name:<{width}} {taken * 1e3:10.3f} ms" + f"  {taken / best:6.1f}x as long" * (taken > best))


def run_and_wait(session: InferenceSession, feeds: Mapping[str, Any], **options: Any) -> list[Any]:
    """The outputs, once the device has finished them. `last_run` does not count this wait."""
    outputs = session.run(None, feeds, **options)
    if isinstance(device := lock_of(session).device, CudaDevice):
        with device.failures():
            device.runtime.synchronize()
    return outputs


def measure(benchmark: Any, session: InferenceSession, feeds: Mapping[str, Any], **options: Any) -> list[Any]:
    """Warm a session up, time it with the `benchmark` fixture, and give its outputs."""
    if not isinstance(session, InferenceSession):
        found = f"{type(session).__module__}.{type(session).__name__}"
        raise FeedError(f"expected a cudaep.InferenceSession, found {found}; time that with the benchmark fixture")
    if session.device == "sim":  # Its time would be taken for a GPU's.
        benchmark.disabled = True
    for _ in range(0 if benchmark.disabled else _WARM_UP_RUNS):
        run_and_wait(session, feeds, **options)
    outputs: list[Any] = benchmark(run_and_wait, session, feeds, **options)
    benchmark.extra_info.update(dataclasses.asdict(session.last_run), device=session.device)
    return outputs
