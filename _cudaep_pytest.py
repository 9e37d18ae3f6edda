"""cudaep's pytest plugin. It lies outside the package so that pytest starts without importing NumPy and ONNX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pytest


def pytest_runtest_setup(item: pytest.Item) -> None:
    if "cudaep_benchmark" in getattr(item, "fixturenames", ()) and not hasattr(item.config.option, "benchmark_only"):
        pytest.skip("the cudaep_benchmark fixture needs pytest-benchmark")


@pytest.fixture
def cudaep_benchmark(benchmark: Any) -> Callable[..., list[Any]]:
    """`cudaep_benchmark(session, feeds, **run_options)` warms a session up, times its runs and returns the outputs.

    The time includes waiting for the device. `extra_info` gets the device and the counts of `session.last_run`.
    """
    from cudaep._cli.benchmark import measure

    return functools.partial(measure, benchmark)
