"""Loops in plain NumPy under `cudaep.jit`, beside NumPy itself, onnxruntime and, if installed, JAX and Numba."""

import numpy as np
import pytest

import cudaep
from bench.runners import onnxruntime_on_cpu
from bench.workloads import Workload

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

OURS, RIVALS = "`jit`", ("NumPy", "onnxruntime", "JAX", "Numba")


def wave(start, steps):
    before, u = start.copy(), start.copy()
    for _ in range(steps):
        bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        before[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * bend
        before, u = u, before
    return u


def lu(matrix):
    a = matrix.copy()
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def lorenz(y, steps):
    def slope(s):
        return np.array([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])

    path, h = np.zeros((steps, 3)), 0.002
    for k in range(steps):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
        path[k] = y
    return path


def neurons(drive, steps):
    voltage, spikes = np.zeros_like(drive), np.zeros(len(drive), np.int64)
    for _ in range(steps):
        voltage += 0.1 * (drive - voltage)
        fired = voltage > 1
        voltage[fired] -= drive[fired]
        spikes[fired] += 1
    return spikes


def forward(emissions, transitions):
    alpha = emissions.copy()
    for k in range(1, len(alpha)):
        alpha[k] *= alpha[k - 1] @ transitions
        alpha[k] /= alpha[k].sum()
    return alpha


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            best[room] = max(best[room], best[room - weights[i]] + values[i])
    return best


def gauss_seidel(start, sweeps):
    u = start.copy()
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


def mandelbrot(size, most):
    counts = np.zeros((size, size), np.int64)
    for i in range(size):
        for j in range(size):
            x, y, count = 0.0, 0.0, 0
            while count < most and x * x + y * y <= 4:
                x, y = x * x - y * y + 3 * j / size - 2, 2 * x * y + 3 * i / size - 1.5
                count += 1
            counts[i, j] = count
    return counts


_rng = np.random.default_rng(0)

ARGUMENTS = {
    wave: (_rng.random((128, 128)), 200),
    lu: (_rng.random((200, 200)) + 200 * np.eye(200),),
    lorenz: (np.ones(3), 5000),
    neurons: (2 * _rng.random(2000), 1000),
    forward: (_rng.random((5000, 16)), _rng.random((16, 16))),
    knapsack: (_rng.integers(1, 50, 200), _rng.random(200), 2000),
    gauss_seidel: (_rng.random((100, 100)), 30),
    mandelbrot: (160, 100),
}


JAX_TWINS = {function.__name__: function for function in ARGUMENTS} | {"mandelbrot_map": mandelbrot}
"""The function that each twin in jax_peers.py computes."""


@pytest.mark.parametrize("column", [OURS, "NumPy", "Numba"], ids=["jit", "numpy", "numba"])
@pytest.mark.parametrize("function", ARGUMENTS)
def test_loop(measure, device, function, column):
    """Each way starts from NumPy's arrays and ends with one."""
    arguments, run = ARGUMENTS[function], function
    if column == OURS:
        run = cudaep.jit(function, device, "compiled")
    elif column == "Numba":
        run = pytest.importorskip("numba").njit(function)
    measure(function.__name__, lambda: [run(*arguments)], [function(*arguments)], column)


@pytest.mark.parametrize("function", ARGUMENTS)
def test_onnxruntime_on_cpu(measure, function):
    arguments = ARGUMENTS[function]
    model = cudaep.jit(function, "cpu").onnx(*arguments)
    feeds = {value.name: np.asarray(x) for value, x in zip(model.graph.input, arguments, strict=True)}
    run = onnxruntime_on_cpu(Workload(model, feeds, {}))
    is_slow = function in (knapsack, gauss_seidel, mandelbrot)  # Each has a trip for every element.
    measure(function.__name__, run, [function(*arguments)], "onnxruntime", once=is_slow)


@pytest.mark.parametrize("variant", ["plain", "unrolled"])
@pytest.mark.parametrize("twin", JAX_TWINS)
def test_jax(measure, benchmark, device, twin, variant):
    jax = pytest.importorskip("jax", reason="JAX is not installed; it comes with the jax extra")
    from bench.jax_peers import UNROLL, compile_twin

    platform = "gpu" if device.startswith("cuda") and jax.default_backend() == "gpu" else "cpu"
    benchmark.extra_info["device"] = platform
    function = JAX_TWINS[twin]
    arguments = ARGUMENTS[function]
    run = compile_twin(twin, arguments, UNROLL if variant == "unrolled" else 1)
    with jax.enable_x64(True), jax.default_device(jax.devices(platform)[0]):
        measure(function.__name__, lambda: [run(*arguments)], [function(*arguments)], "JAX")


@pytest.mark.parametrize("way", ["jitted", "session"])
def test_call(measure, device, way):
    """What a call of a jitted function costs beyond one of its session, with feeds that need no conversion."""
    jitted, y = cudaep.jit(lorenz, device), np.ones(3)
    session, feeds = jitted.session(y, 1), {"y": y, "steps": np.array(1)}
    run = (lambda: [jitted(y, 1)]) if way == "jitted" else (lambda: session.run(None, feeds))
    measure("call", run, [lorenz(y, 1)], to_host=cudaep.asnumpy)
