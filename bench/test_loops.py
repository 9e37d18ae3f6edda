"""Each workload on cudaep's tiers, onnxruntime and JAX."""

import functools

import pytest

import cudaep
from bench.runners import Cudaep, onnxruntime_on_cpu
from bench.workloads import LARGE_BODIES, OVERHEADS, SMALL_BODIES, WORKLOADS

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

# JAX has no loop whose state grows.
OWN = SMALL_BODIES + OVERHEADS + LARGE_BODIES[:2]
FIXED_SHAPE = [name for name in OWN if name not in ("greedy_decoder", "list_append")]


@functools.cache
def prepared(name):
    workload = WORKLOADS[name]()
    return workload, onnxruntime_on_cpu(workload)()


@pytest.mark.parametrize("tier", ["compiled", "eager"])
@pytest.mark.parametrize("name", OWN)
def test_cudaep(measure, device, name, tier):
    workload, expected = prepared(name)
    measure(name, Cudaep(workload, device, tier), expected)


@pytest.mark.parametrize("name", OWN)
def test_onnxruntime_on_cpu(measure, name):
    workload, _ = prepared(name)
    # It is the others' reference, so its own comes from elsewhere.
    measure(name, onnxruntime_on_cpu(workload), Cudaep(workload, "cpu", "eager")())


@pytest.mark.parametrize("name", FIXED_SHAPE)
def test_jax(measure, benchmark, device, name):
    jax = pytest.importorskip("jax", reason="JAX is not installed; it comes with the jax extra")
    from bench.jax_peers import compile_peer

    platform = "gpu" if device.startswith("cuda") and jax.default_backend() == "gpu" else "cpu"
    benchmark.extra_info["device"] = platform
    workload, expected = prepared(name)
    measure(name, compile_peer(name, workload, platform), expected)


@pytest.mark.parametrize("name", SMALL_BODIES)
def test_steps_of_a_hundred_trips(measure, benchmark, device, name):
    workload, expected = prepared(name)
    runner = Cudaep(workload, device, "compiled")

    def follow():
        steps = runner.session.steps(runner.feeds, every=100)
        benchmark.extra_info["steps"] = sum(1 for _ in steps)
        return cudaep.asnumpy(steps.outputs)

    measure(name, follow, expected)
