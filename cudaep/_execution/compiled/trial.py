"""Trust on first contact: a strategy runs a small loop on this GPU and driver before it runs a model."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx

from cudaep._compiler import Machine, Program, TensorSpec, translate
from cudaep._devices import CudaDevice, asnumpy, cache
from cudaep._dtypes import HostArray
from cudaep._errors import DeviceError, RunError, StoppedError
from cudaep._execution.budget import Budget, Limits
from cudaep._execution.compiled.executable import Executable
from cudaep._execution.values import Run, finish
from cudaep._graph import load
from cudaep._primitives.randomness import Draws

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

_passed: set[tuple[str, ...]] = set()


def require_trust(
    device: CudaDevice, machine: Machine, start: Callable[[Program, Limits], Executable], afresh: bool = False
) -> None:
    """Raises `DeviceError` unless the machine's one strategy passes. The verdict is cached, but an error is not."""
    known = device.properties.identity, *machine.strategies
    if known in _passed and not afresh:
        return
    feeds, expected = _problem()
    graph = load(onnx.parser.parse_model(_MODEL)).graph
    roomy = Machine(machine.strategies, machine.multiprocessors)
    program = translate(graph, [TensorSpec(x.dtype, x.shape) for x in feeds], {}, roomy, lambda _: True)

    def judge() -> bytes:
        budget = Budget(max_trips=_TRIPS)
        counters, device.counters = device.counters, budget.counters
        meter, device.meter = device.meter, budget.meter
        # These make the program stop and resume.
        limits = Limits(first_trips=2, growth=1, first_heap_bytes=0)
        try:
            results = asnumpy(finish(start(program, limits).run(feeds, Run(budget, Draws()))))
        except (RunError, StoppedError) as error:
            return str(error).encode()
        finally:
            device.counters, device.meter = counters, meter
        pairs = zip(results, expected, strict=True)
        agree = all(a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs)
        return b"" if agree else b"its results differ from NumPy's"

    complaint = judge() if afresh else cache.fetch([*known, program.code.source], ".verdict", judge).content
    if complaint:
        _passed.discard(known)
        raise DeviceError(f"a trial loop failed on {device.properties.model}: {complaint.decode()}")
    _passed.add(known)


def _problem() -> tuple[list[HostArray], list[HostArray]]:
    first, weights = np.random.default_rng(0).uniform(-0.2, 0.2, (2, _SIDE, _SIDE)).astype(np.float32)
    state, sums, means = first.astype(np.float64), [], []
    for _ in range(_TRIPS):
        state = np.tanh(state @ weights) + state.T + 1
        sums.append(state.sum(axis=1))
        means.append(state.mean())
    return [first, weights, np.array(np.mean(means[-2:]), np.float32)], [state, np.array(sums)]
