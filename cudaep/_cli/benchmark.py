"""Warming sessions up and timing them, for the commands and the pytest fixture."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cudaep._devices import CudaDevice, Device, asnumpy
from cudaep._session import InferenceSession, lock_of, waiting_passes

Result = TypeVar("Result")

NOT_TIMED = "Nothing is timed: the simulator's speed says nothing about a GPU's."
_FEWEST_RUNS = 5

_WARM_UP_RUNS = 2
"""Of the tier that is timed. The first compiles, and the second finds buffers that have grown to their size."""


def warm_up(session: InferenceSession, run: Callable[[], Result]) -> Result:
    """Call `run` until the session has compiled all that it is going to, and give the last result."""
    return settle(lambda: waiting_passes(session), run)


def settle(count_waiting: Callable[[], int], run: Callable[[], Result]) -> Result:
    """Call `run` until it no longer adds to a count of the passes that wait to be compiled."""
    settled = 0
    while True:
        before, result = count_waiting(), run()
        settled = settled + 1 if count_waiting() == before else 0
        if settled == _WARM_UP_RUNS:
            return result


def median_seconds(session: Any, feeds: Mapping[str, Any], seconds: float, **options: Any) -> float:
    """The median time of a run of cudaep's or onnxruntime's session, which is run for about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        asnumpy(session.run(None, feeds, **options))  # On a GPU, this is what waits for the run.
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_table(seconds: Mapping[str, float]) -> None:
    best, width = min(seconds.values()), max(map(len, seconds))
    print("\nMedian time of a run, from NumPy feeds to NumPy outputs:")
    for name, taken in seconds.items():
        print(f"  {name:<{width}} {taken * 1e3:10.3f} ms" + f"  {taken / best:6.1f}x as long" * (taken > best))


def wait_for(device: Device) -> None:
    """Return once the device has finished its work. `last_run` does not count this wait."""
    if isinstance(device, CudaDevice):
        with device.failures():
            device.runtime.synchronize()


def run_and_wait(session: InferenceSession, feeds: Mapping[str, Any]) -> list[Any]:
    outputs = session.run(None, feeds)
    wait_for(lock_of(session).device)
    return outputs
