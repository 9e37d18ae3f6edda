"""Each workload on cudaep's tiers, onnxruntime and JAX."""

import functools

import pytest

import cudaep
from bench.runners import Cudaep, from_jax, onnxruntime_on_cpu
from bench.workloads import SMALL_BODIES, WIDE, WORKLOADS

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

OURS, RIVALS = "Compiled", ("onnxruntime", "JAX")

SMALLER = {
    "ode_vmap": {"size": 2000},
    "ode_map": {"size": 2000},
    "huge_stencil": {"trips": 5},
    "convolution": {"trips": 2},
    "half_product": {"trips": 2, "size": 2048},
}
"""The other workloads have the sizes that are timed on a GPU."""


@functools.cache
def prepared(name):
    workload = WORKLOADS[name](**SMALLER.get(name, {}))
    # onnxruntime takes long over the map, whose outputs are those of its twin.
    return workload, prepared("ode_vmap")[1] if name == "ode_map" else onnxruntime_on_cpu(workload)()


@pytest.mark.parametrize("name", WORKLOADS)
def test_compiled(measure, device, name):
    workload, expected = prepared(name)
    measure(name, Cudaep(workload, device, "compiled"), expected, OURS)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in WIDE])
def test_eager(measure, device, name):
    workload, expected = prepared(name)
    measure(name, Cudaep(workload, device, "eager"), expected, "Eager")


@pytest.mark.parametrize("name", WORKLOADS)
def test_onnxruntime_on_cpu(measure, name):
    workload, expected = prepared(name)
    if name != "ode_map":  # It is the others' reference, so its own comes from elsewhere.
        expected = Cudaep(workload, "cpu", "eager")()
    measure(name, onnxruntime_on_cpu(workload), expected, "onnxruntime")


@pytest.mark.parametrize("variant", ["plain", "unrolled"])
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "list_append"])  # No state of JAX's can grow.
def test_jax(measure, benchmark, device, name, variant):
    jax = pytest.importorskip("jax", reason="JAX is not installed; it comes with the jax extra")
    from bench.jax_peers import UNROLL, compile_peer

    platform = "gpu" if device.startswith("cuda") and jax.default_backend() == "gpu" else "cpu"
    benchmark.extra_info["device"] = platform
    workload, expected = prepared(name)
    run = compile_peer(name, workload, platform, UNROLL if variant == "unrolled" else 1)
    measure(name, run, expected, "JAX", from_jax)


@pytest.mark.parametrize("name", SMALL_BODIES)
def test_steps_of_a_hundred_trips(measure, benchmark, device, name):
    workload, expected = prepared(name)
    runner = Cudaep(workload, device, "compiled")

    def follow():
        steps = runner.session.steps(runner.feeds, every=100)
        benchmark.extra_info["steps"] = sum(1 for _ in steps)
        return cudaep.asnumpy(steps.outputs)

    measure(name, follow, expected)
