"""Timing a session with pytest-benchmark. The fixture itself is in `_cudaep_pytest`, which pytest imports."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from cudaep._devices import CudaDevice
from cudaep._errors import FeedError
from cudaep._session import InferenceSession

_WARM_UP_RUNS = 2
"""The first compiles. The second finds buffers that have grown to their size."""


def run_and_wait(session: InferenceSession, feeds: Mapping[str, Any], **options: Any) -> list[Any]:
    """The outputs, once the device has finished them. `last_run` does not count this wait."""
    outputs = session.run(None, feeds, **options)
    if isinstance(device := session._device, CudaDevice):
        with device.failures():
            device.runtime.synchronize()
    return outputs


def measure(benchmark: Any, session: InferenceSession, feeds: Mapping[str, Any], **options: Any) -> list[Any]:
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
