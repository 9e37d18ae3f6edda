"""Models and checks for the tests that go through the public API."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import cudaep

ROOT = Path(__file__).resolve().parents[2]
FOREVER = np.iinfo(np.int64).max

WAYS = {
    "c": ("cpu", "compiled", "auto"),
    "eager on cpu": ("cpu", "eager", "auto"),
    "eager on sim": ("sim", "eager", "auto"),
    **{launch: ("sim", "compiled", launch) for launch in ("block", "grid", "staged")},
}
"""Every way to run a loop, as device, tier and launch."""


def parse(text, opset=21, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def f32(*values):
    return np.array(values, np.float32)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def accumulator():
    """total = x + n * step, with every partial sum in `history`. `step` is [1, 2, 3] unless it is fed."""
    return parse(
        """(int64 n, float[3] x, float[3] step) => (float[3] total, float[T, 3] history) {
          [add_up] total, history = Loop(n, , x) <body = g (int64 i, bool c, float[3] v) => (c, w, w) {
            w = Add(v, step)
          }>
        }""",
        step=f32(1, 2, 3),
    )


def lookup():
    """The sum of table[at[i]] for i < n."""
    return parse(
        """(int64 n, float[4, 2] table, int64[5] at) => (float[2] total) {
          [walk] total = Loop(n, , zeros) <body = g (int64 i, bool c, float[2] v) => (c, w) {
            [position] k = Gather(at, i)
            [fetch] row = Gather(table, k)
            w = Add(v, row)
          }>
        }""",
        zeros=f32(0, 0),
    )


def menagerie():
    """A carried value of every sort: a scalar, one updated in place, one swapped, one that grows and one that stays."""
    return parse(
        """(int64 n, float[40] x) => (float[40] y, float[L] whole_log) {
          [all] t, s, u, whole_log, k = Loop(n, , zero, x, x, none, x) <body = g (
            int64 i, bool c, total, scaled, turned, log, weights
          ) => (more, total1, scaled1, turned1, log1, weights) {
            [scale] product = Mul(scaled, weights)
            [bend] scaled1 = Tanh(product)
            [turn] turned1 = Gather(turned, order)
            [append] log1 = Concat<axis = 0>(log, turned1)
            [sum] part = ReduceSum<keepdims = 0>(scaled1)
            [count] total1 = Add(total, part)
            [test] more = Greater(total1, zero)
          }>
          [join] both = Add(s, u)
          [weigh] y = Mul(both, t)
        }""",
        zero=np.float32(0),
        none=f32(),
        order=np.arange(40) * 7 % 40,
    )


def rank_changer():
    """Its state gains an axis on each trip, which no compiled program can hold."""
    return parse(
        """(int64 n, float[2] x) => (y) {
          [deepen] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Unsqueeze(v, front) }>
        }""",
        front=[0],
    )


def run(session, **feeds):
    return cudaep.asnumpy(session.run(None, feeds))


def paired_tensors(found, expected):
    """The tensors of two values side by side. Their lists and empty optionals must agree."""
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert type(found) is list
        for item, wanted in zip(found, expected, strict=True):
            yield from paired_tensors(item, wanted)
    else:
        yield found, expected


def assert_same(found, expected):
    """Equal in structure, type, shape and value."""
    for ours, wanted in paired_tensors(found, expected):
        np.testing.assert_array_equal(cudaep.asnumpy(ours), wanted, strict=True)


def assert_fails(call, *words):
    with pytest.raises(cudaep.Error) as caught:
        call()
    assert [word for word in words if word not in str(caught.value)] == [], str(caught.value)


def python(*arguments, cwd=ROOT, **environment):
    """A fresh interpreter, run to its end. A `PYTHONPATH` goes in front of the inherited one."""
    command = [sys.executable, *map(str, arguments)]
    # A pytest that found these would take itself for one of pytest-xdist's workers.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST_")}
    if "PYTHONPATH" in environment and inherited.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    return subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, check=False)
