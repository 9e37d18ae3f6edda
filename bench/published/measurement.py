"""One model's times and memory on both runtimes, each in a fresh process."""

import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.published.agreement import difference
from bench.published.models import INPUTS
from bench.published.runtimes import cudaep_on, onnxruntime_on

WARM_UP_JOBS = 3
"""cudaep compiles a model without loops in its second run, and again if a dimension then changes."""

FEWEST_TIMED_JOBS = 5


class Trial(NamedTuple):
    """What one process found. `first` and `warm_up` are seconds from the file, and `warm` is a later job's."""

    first: float
    warm_up: float
    warm: float | None
    peak_bytes: int
    results: tuple[list, list]
    """Of the first job and of the last, which may come from different tiers."""


class Comparison(NamedTuple):
    ours: Trial
    theirs: Trial
    compiling: float
    difference: float


def in_fresh_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def trial(runtime, device, model, folder, code_cache, seconds):
    """Load a model, warm it up, and time its job for `seconds` unless that is None."""
    os.environ["CUDAEP_CACHE_DIR"] = code_cache
    load, inputs = runtime(device), dict(np.load(folder / INPUTS))
    start = time.perf_counter()
    sessions = [load(folder / name) for name in model.files]
    first_result = model.job(*sessions, inputs)
    first = time.perf_counter() - start
    for _ in range(WARM_UP_JOBS - 1):
        result = model.job(*sessions, inputs)
    warm_up, times = time.perf_counter() - start, []
    while seconds is not None and (len(times) < FEWEST_TIMED_JOBS or sum(times) < seconds):
        start = time.perf_counter()
        result = model.job(*sessions, inputs)
        times.append(time.perf_counter() - start)
    # getrusage would report the parent's peak, if that is higher.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return Trial(first, warm_up, statistics.median(times) if times else None, peak, (first_result, result))


def compare(model, folder, device, seconds):
    """Measure both runtimes. It is an error for cudaep's results to differ from onnxruntime's."""
    with tempfile.TemporaryDirectory() as code_cache:
        cold = in_fresh_process(trial, cudaep_on, device, model, folder, code_cache, None)
        ours = in_fresh_process(trial, cudaep_on, device, model, folder, code_cache, seconds)
        theirs = in_fresh_process(trial, onnxruntime_on, device, model, folder, code_cache, seconds)
    worst = np.max([difference(found, theirs.results[0]) for found in (*cold.results, *ours.results)])
    if not worst <= model.tolerance:
        raise ValueError(f"the results differ by {worst:.1e}, and {model.tolerance:.0e} is allowed")
    return Comparison(ours, theirs, max(cold.warm_up - ours.warm_up, 0), worst)
