"""The self-test of a launch strategy: it runs a small loop on this GPU and driver before it runs a model."""

from __future__ import annotations

import functools

import numpy as np
import onnx

from cudaep import _graph
from cudaep._compiler import Request, TensorSpec, translate
from cudaep._devices import CudaDevice, asnumpy, cache, cancellation
from cudaep._devices.meter import GPU_LIMIT
from cudaep._dtypes import HostArray
from cudaep._errors import DeviceError, RunError, StoppedError
from cudaep._execution.compiled.loading import load, machine_of
from cudaep._execution.compiled.memory import LaunchLimits
from cudaep._execution.run import Run, RunLock
from cudaep._execution.values import finish
from cudaep._execution.weights import Weights

_SIDE, _TRIPS = 104, 3
"""The product is just large enough for cuBLAS."""

# A product, reads of other threads' results, reductions to a vector and to a scalar, a computed condition, and growth.
_MODEL = """<ir_version: 9, opset_import: ["" : 18]>
trial (float[n,n] first, float[n,n] weights, float limit) => (float[n,n] last, float[t,n] sums) <bool yes = {1}> {
  last, sums = Loop ("", yes, first) <body = step (int64 trip, bool going, float[n,n] old)
      => (bool proceed, float[n,n] new, float[n] sum) <int64[1] across = {1}, float one = {1}> {
    product = MatMul (old, weights)
    bent = Tanh (product)
    turned = Transpose (old)
    mixed = Add (bent, turned)
    new = Add (mixed, one)
    sum = ReduceSum <keepdims = 0> (new, across)
    mean = ReduceMean <keepdims = 0> (new)
    proceed = Less (mean, limit)
  }>
}"""

_passed: set[tuple[str, str]] = set()


def require_pass(device: CudaDevice, strategy: str, afresh: bool = False) -> None:
    """Raise `DeviceError` unless a strategy passes on this GPU and driver. A verdict is cached, an error is not."""
    tested = device.properties.identity, strategy
    if tested in _passed and not afresh:
        return
    judge = functools.partial(_complaint, device, strategy)
    if complaint := judge() if afresh else cache.fetch([*tested, cache.build_id()], ".verdict", judge).content:
        _passed.discard(tested)
        raise DeviceError(f"a trial loop failed on {device.properties.model}: {complaint.decode()}")
    _passed.add(tested)


def _complaint(device: CudaDevice, strategy: str) -> bytes:
    """What is wrong with the strategy's results, or nothing."""
    feeds, expected = _problem()
    specs = tuple(TensorSpec(x.dtype, x.shape) for x in feeds)
    request = Request(specs, machine_of(device, (strategy,))._replace(memory_limit=GPU_LIMIT))
    program = translate(_graph.load(onnx.parser.parse_model(_MODEL)).graph, request)
    run = Run(RunLock(device), max_trips=_TRIPS)
    with device.charging(run.counters, run.meter):
        constants = [Weights(device).laid_out(constant, ()) for constant in program.constants]
        # These limits make the program stop and resume.
        executable = load(program, device, constants, LaunchLimits(first_trips=2, growth=1, first_heap_bytes=0))
        try:
            results = asnumpy(finish(executable.instantiate().run(run, feeds, (), None)))
        except (RunError, StoppedError) as error:
            cancellation.poll()  # The run that waits for this verdict may be what was stopped.
            return str(error).encode()
        finally:
            run.allow_interrupts()
    pairs = zip(results, expected, strict=True)
    agree = all(a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs)
    return b"" if agree else b"its results differ from NumPy's"


def _problem() -> tuple[list[HostArray], list[HostArray]]:
    first, weights = np.random.default_rng(0).uniform(-0.2, 0.2, (2, _SIDE, _SIDE)).astype(np.float32)
    state, sums, means = first.astype(np.float64), [], []
    for _ in range(_TRIPS):
        state = np.tanh(state @ weights) + state.T + 1
        sums.append(state.sum(axis=1))
        means.append(state.mean())
    return [first, weights, np.array(np.mean(means[-2:]), np.float32)], [state, np.array(sums)]
