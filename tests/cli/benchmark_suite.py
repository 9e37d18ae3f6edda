"""A user's benchmarks, which test_pytest_plugin.py runs in a pytest of their own."""

import functools

import numpy as np
import onnxruntime
import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import cudaep
from tests.session.support import accumulator, f32, parse

FEEDS = {"n": np.array(5), "x": f32(0, 0, 0)}
KINDS = ["session", "plugin", "kernels", "jitted", "method"]
CASES = [(kind, device) for kind in KINDS for device in ("cpu", "sim")] + [("onnxruntime", "cpu")]


def add_up(x, target):
    for _ in range(target):
        x = x + np.float32([1, 2, 3])
    return [x]


@functools.cache
def target_of(kind, device):
    """A target with its arguments. All are eager, since no compiler is being tested."""

    class Solver:
        @cudaep.jit(device=device, tier="eager")
        def solve(self, x, n):
            return add_up(x, n)

    if kind == "session":
        return cudaep.InferenceSession(accumulator(), device, "eager"), (FEEDS,), {"max_trips": 5}
    if kind == "jitted":
        return cudaep.jit(add_up, device, "eager"), (FEEDS["x"],), {"target": 5}
    if kind == "method":
        return Solver().solve, (FEEDS["x"], 5), {}
    cudaep.ort.register()
    options = {"device": device, "tier": "eager", "loop": "kernel" if kind == "kernels" else "fused"}
    providers = ["CPUExecutionProvider" if kind == "onnxruntime" else ("CuPyExecutionProvider", options)]
    session = onnxruntime.InferenceSession(accumulator().SerializeToString(), providers=providers)
    return session, (FEEDS,), {"output_names": ["total"]}


def check(fixture, outputs, kind, device):
    assert cudaep.asnumpy(outputs[0]).tolist() == [5, 10, 15]
    assert (fixture.stats is None) == (device == "sim")
    if kind not in ("onnxruntime", "kernels"):
        assert (fixture.extra_info["device"], fixture.extra_info["trips"]) == (device, 5)


@pytest.mark.parametrize(("kind", "device"), CASES)
def test_call(cudaep_benchmark: BenchmarkFixture, benchmark, kind, device):
    target, args, kwargs = target_of(kind, device)
    cudaep_benchmark.group = "loop"
    cudaep_benchmark.extra_info["mine"] = 1
    check(cudaep_benchmark, cudaep_benchmark(target, *args, **kwargs), kind, device)
    assert benchmark.stats is cudaep_benchmark.stats


@pytest.mark.benchmark(group="loop")
@pytest.mark.parametrize(("kind", "device"), CASES)
def test_pedantic(cudaep_benchmark, kind, device):
    (target, args, kwargs), calls = target_of(kind, device), []
    outputs = cudaep_benchmark.pedantic(
        target,
        setup=lambda: calls.append("setup") or (args, kwargs),
        teardown=lambda *given, **named: calls.append((given, named)),
        rounds=3,
        warmup_rounds=1,
    )
    check(cudaep_benchmark, outputs, kind, device)
    assert calls == ["setup", (args, kwargs)] * (1 if device == "sim" else 4)
    assert device == "sim" or cudaep_benchmark.stats["rounds"] == 3


def test_iterations(cudaep_benchmark):
    session, args, _ = target_of("session", "cpu")
    check(cudaep_benchmark, cudaep_benchmark.pedantic(session, args, rounds=2, iterations=3), "session", "cpu")
    assert cudaep_benchmark.stats["iterations"] == 3


def test_a_lambda_that_comes_to_the_simulator_late(cudaep_benchmark):
    devices = iter(["cpu"] * 3 + ["sim"])
    cudaep_benchmark.pedantic(lambda: target_of("session", next(devices))[0].run(None, FEEDS), rounds=9)
    assert cudaep_benchmark.stats is None


def test_the_counts_of_a_function_are_those_of_all_its_runs(cudaep_benchmark):
    session, *_ = target_of("session", "cpu")
    cudaep_benchmark(lambda: [session.run(None, FEEDS), session.map(None, FEEDS | {"n": [1, 2]}, "n")])
    assert cudaep_benchmark.extra_info["trips"] == 8


def test_a_function_that_opens_its_own_session_ends_its_warming_up(cudaep_benchmark):
    model = parse("(float[3] x) => (float[3] y) { y = Neg(x) }")
    (y,) = cudaep_benchmark(lambda: cudaep.InferenceSession(model, "cpu").run(None, {"x": [1, 2, 3]}))
    assert y.tolist() == [-1, -2, -3]
