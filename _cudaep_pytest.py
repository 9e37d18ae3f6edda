"""cudaep's pytest plugin. It lies outside the package so that pytest starts without importing NumPy and ONNX."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture


def pytest_runtest_setup(item: pytest.Item) -> None:
    if "cudaep_benchmark" in getattr(item, "fixturenames", ()) and not hasattr(item.config.option, "benchmark_only"):
        pytest.skip("the cudaep_benchmark fixture needs pytest-benchmark")


@pytest.fixture
def cudaep_benchmark(benchmark: BenchmarkFixture) -> BenchmarkFixture:
    """pytest-benchmark's fixture for `(session, feeds, **run_options)` or `(function, *args, **kwargs)`.

    It warms the target up, and the time includes waiting for the GPU. `extra_info` gets the device and the counts.
    """
    from cudaep._cli.fixture import CudaepBenchmark

    return CudaepBenchmark(benchmark)
