"""Measuring the constants of the compiler's cost model: loops that do one thing, and what their times say."""

import functools
import statistics
from typing import NamedTuple

import numpy as np

import cudaep
from bench.gpu.measurement import Measurement, Unavailable
from bench.workloads import heat_stencil
from cudaep._compiler import WORKSPACE_SLOTS, Machine, Request, TensorSpec, translate
from cudaep._compiler.lower import costs
from cudaep._devices import BLOCK_THREADS
from cudaep._graph import load

_CHAINS = 8
_KERNEL = f'extern "C" __global__ void __launch_bounds__({BLOCK_THREADS}, 4)'
_PARAMETERS = "long long *workspace, unsigned long long *total, int trips, float one"
# Each block adds what it has done to `total`. `one` is 1, which the compiler must not know.
_SOURCE = f"""
{_KERNEL} probe_cycles({_PARAMETERS}) {{
  if (!IS_LEADER) return;
  for (const long long start = clock64(); clock64() - start < trips;) {{}}
  atomicAdd(total, (unsigned long long)trips);
}}

{_KERNEL} probe_steps({_PARAMETERS}) {{
  if (!IS_LEADER) return;
  __shared__ volatile float cell;
  cell = one;
  float sum = 0;
#pragma unroll 1
  for (int trip = 0; trip < trips; trip++) sum = fmaf(sum, one, cell);
  atomicAdd(total, (unsigned long long)sum);
}}

// A volatile load goes to the L2 cache, as any load does after a grid barrier. Each waits for the one before.
{_KERNEL} probe_loads({_PARAMETERS}) {{
  if (!IS_LEADER) return;
  long long at = 0;
#pragma unroll 1
  for (int trip = 0; trip < trips; trip++) at = ((volatile long long *)workspace)[at];
  atomicAdd(total, (unsigned long long)(trips + at));
}}

{_KERNEL} probe_operations({_PARAMETERS}) {{
  float sums[{_CHAINS}], sum = 0;
#pragma unroll
  for (int k = 0; k < {_CHAINS}; k++) sums[k] = k;
#pragma unroll 16
  for (int trip = 0; trip < trips; trip++)
#pragma unroll
    for (int k = 0; k < {_CHAINS}; k++) sums[k] = fmaf(sums[k], one, one);
#pragma unroll
  for (int k = 0; k < {_CHAINS}; k++) sum += sums[k] - k;
  atomicAdd(total, (unsigned long long)sum);
}}

{_KERNEL} probe_block_barriers({_PARAMETERS}) {{
  int trip = 0;
#pragma unroll 1
  for (; trip < trips; trip++) BARRIER;
  if (IS_LEADER) atomicAdd(total, (unsigned long long)trip);
}}

{_KERNEL} probe_grid_barriers({_PARAMETERS}) {{
  if (IS_LEADER) frame[WORKSPACE] = (long long)workspace;
  int trip = 0;
  for (; trip < trips; trip++) grid_barrier();
  if (IS_LEADER) atomicAdd(total, (unsigned long long)trip);
}}
"""

_GRIDS = {
    "a grid barrier of 1 block": 0,
    "a grid barrier of 1 block a multiprocessor": 1,
    "a grid barrier of 2 blocks a multiprocessor": 2,
    "a grid barrier of 4 blocks a multiprocessor": 4,
}


class Probe(NamedTuple):
    """Each runs for milliseconds, which hide the start of the first launch."""

    kernel: str
    trips: int
    per_trip: int = 1
    """How many of the subject a trip holds."""
    launches: int = 1


_QUEUED = "a cycle of queued kernels"
KERNELS = {
    "a cycle": Probe("probe_cycles", 10_000_000),
    # Each outlasts the host's work for the next, so what they take beyond their cycles is the device's own gap.
    _QUEUED: Probe("probe_cycles", 60_000, launches=200),
    "a step": Probe("probe_steps", 300_000),
    "a load": Probe("probe_loads", 40_000),
    "an operation": Probe("probe_operations", 500_000, _CHAINS * BLOCK_THREADS),
    "a block barrier": Probe("probe_block_barriers", 300_000),
    **dict.fromkeys(_GRIDS, Probe("probe_grid_barriers", 4_000)),
}

_PRODUCT = {"trips": 8, "size": 4096}
_PRODUCT_OPERATIONS = 4 * _PRODUCT["trips"] * _PRODUCT["size"] ** 3 // 4
"""As the cost model counts them, which is four for each term."""

LOOPS = {
    "a launch": ("heat_stencil", {"trips": 1000, "size": 32}),
    "a wait": ("while_solver", {}),
    "a product": ("half_product", _PRODUCT | {"dtype": np.float32}),
}
"""Whole programs, since a launch and a wait cost what the host's code around them costs."""

SUBJECTS = dict.fromkeys(KERNELS, ("probe",)) | dict.fromkeys(LOOPS, ("staged",))


@functools.cache
def source(multiprocessors):
    """The probes after a generated program, so that the barriers are the ones that programs have."""
    workload = heat_stencil(2, 8)
    specs = tuple(TensorSpec(x.dtype, x.shape) for x in workload.feeds.values())
    return translate(load(workload.model).graph, Request(specs, Machine(("grid",), multiprocessors))).source + _SOURCE


def prepare(device, subject, is_tiny):
    name, trips, per_trip, launches = KERNELS[subject]
    trips, multiprocessors = 5 if is_tiny else trips, device.properties.multiprocessors
    blocks, is_grid = max(1, _GRIDS.get(subject, 0) * multiprocessors), subject in _GRIDS
    repeats = launches * trips * per_trip
    with device.activate():
        (kernel,) = device.load_kernels(source(multiprocessors), [name])
        if is_grid and not (device.properties.supports_cooperative and blocks <= kernel.resident_blocks):
            raise Unavailable(f"the device cannot run {blocks} blocks together")
        workspace, total = (device.upload(x) for x in (np.zeros(WORKSPACE_SLOTS, np.int64), np.zeros(1, np.uint64)))

    def run():
        arguments = (*(np.uintp(device.address(x)) for x in (workspace, total)), np.int32(trips), np.float32(1))
        for _ in range(launches):
            kernel(blocks, arguments, cooperative=is_grid)

    def check():
        before = cudaep.asnumpy(total).item()
        run()
        if (done := cudaep.asnumpy(total).item() - before) != blocks * repeats:
            raise AssertionError(f"it did {done} of {blocks * repeats}")

    facts = {"blocks": blocks, "multiprocessors": multiprocessors}
    return Measurement(run, check, facts.copy, repeats, device.activate)


def constants(measurements):
    """For each field of `costs.GPU`, the value that is assumed and the one that was measured, or None."""

    def timed(subject, who="probe"):
        result = measurements.get(subject, {}).get(who, {})
        return result if result.get("seconds") else None

    found = {}
    if cycle := timed("a cycle"):

        def cycles(result):
            return result["seconds"] / cycle["seconds"]

        for name, subject in (("step", "a step"), ("load", "a load"), ("block_barrier", "a block barrier")):
            if result := timed(subject):
                found[name] = cycles(result)
        if result := timed(_QUEUED):
            found["kernel_gap"] = (cycles(result) - 1) * KERNELS[_QUEUED].trips
        if result := timed("an operation"):
            found["operations_per_cycle"] = rate = 1 / cycles(result)
            if product := timed("a product", "staged"):
                found["blas_gain"] = _PRODUCT_OPERATIONS / cycles(product) / (rate * result["multiprocessors"])
        points = {result["blocks"]: cycles(result) for result in map(timed, _GRIDS) if result}
        if len(points) > 1:
            line = statistics.linear_regression(list(points), list(points.values()))
            found["grid_barrier"], found["grid_barrier_per_block"] = line.intercept, line.slope
        if result := timed("a launch", "staged"):
            found["launch"] = cycles(result) / result["launches"]
            if result := timed("a wait", "staged"):
                found["wait"] = (cycles(result) - found["launch"] * result["launches"]) / result["host_syncs"]
    return {name: {"assumed": value, "measured": found.get(name)} for name, value in costs.GPU._asdict().items()}
