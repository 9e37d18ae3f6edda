"""Operators in compiled code: ONNX's node cases, and the heavier operators inside a body.

Each case is a compilation, so a sample runs by default. CUDAEP_ALL_NODE_CASES=1 runs them all.
"""

import os

import numpy as np
import pytest

import cudaep
from tests.compiler.support import assert_agrees, assert_close, noise
from tests.compiler.turns import launches_in_turn
from tests.conftest import DEVICES
from tests.ops import node_cases
from tests.session.support import parse, run

_EVERY = {"cpu": 13, "sim": 61, "cuda": 29}
_ALWAYS = {"test_affine_grid_3d", "test_bitcast_float32_to_int32", "test_linear_attention_gated_delta"}


def _sample(device):
    names = [case.values[0] for case in node_cases.parameters() if not case.marks]
    chosen = {*names[:: 1 if os.environ.get("CUDAEP_ALL_NODE_CASES") else _EVERY[device]], *_ALWAYS}
    return [(device, name) for name in sorted(chosen)]


@pytest.mark.parametrize(("device", "name"), [case for device in DEVICES for case in _sample(device)])
@pytest.mark.filterwarnings("ignore:tier='compiled' runs")
def test_node_case(device, name):
    node_cases.check(name, device=device, tier="compiled")


_BODIES = {
    "TopK by reductions": "v, at = TopK(old, k3)  i2 = Cast<to = 1>(at)  r = Add(v, i2)",
    "TopK by a heap": "v, at = TopK<largest = 0>(old, k12)  i2 = Cast<to = 1>(at)  r = Add(v, i2)",
    "Conv": "image = Reshape(old, nchw)  r = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(image, filters)",
    "LSTM": "steps = Reshape(old, tbi)  r, h, cell = LSTM<hidden_size = 5>(steps, w4, r4)",
    "GRU": 'steps = Reshape(old, tbi)  r, h = GRU<hidden_size = 5, direction = "reverse">(steps, w3, r3)',
    "Einsum": 'r = Einsum<equation = "ab,cb->ca">(old, first)',
    "Resize": 'image = Reshape(old, nchw)  r = Resize<mode = "linear">(image, , scales)',
    "NonZero": "big = Greater(old, half)  at = NonZero(big)  r = Cast<to = 1>(at)",
    "Compress": "row = Gather(old, zero)  big = Greater(row, half)  r = Compress<axis = 1>(old, big)",
    "NonMaxSuppression": """boxes = Reshape(old, bn4)  scores = Gather<axis = 2>(boxes, one)
        by_class = Transpose<perm = [0, 2, 1]>(scores)  at = NonMaxSuppression(boxes, by_class, k12, half)
        r = Cast<to = 1>(at)""",
    **{
        f"scatter {how}": f'r = ScatterElements<axis = 1, reduction = "{how}">(first, clashing, old)'
        for how in ("add", "mul", "max", "min")
    },
}

_CONSTANTS = {
    "k3": [3],
    "k12": [12],
    "zero": 0,
    "one": [1],
    "flat": [-1],
    "half": np.float32(0.5),
    "nchw": [1, 2, 6, 20],
    "tbi": [6, 2, 20],
    "bn4": [2, 30, 4],
    "scales": np.float32([1, 1, 2, 1.5]),
    "filters": noise(20, 2, 3, 3),
    "clashing": np.arange(240).reshape(6, 40) % 7,
    **{f"{name}{gates}": noise(1, 5 * gates, n) / 3 for name, n in (("w", 20), ("r", 5)) for gates in (3, 4)},
}


def _assert_right_in_a_body(compiled, name):
    model = parse(
        f"""(int64 n, float[6,40] first, float[0] none) => (float[6,40] last, float[K] results) {{
          last, results = Loop(n, , first, none) <body = g (int64 i, bool c, old, seen) => (c, new, more) {{
            {_BODIES[name]}
            line = Reshape(r, flat)  more = Concat<axis = 0>(seen, line)  new = Sub(half, old)
          }}>
        }}""",
        **_CONSTANTS,
    )
    assert_agrees(compiled(model), model, {"n": 3, "first": noise(6, 40), "none": noise(0)})


_COMPOSED = ["Conv", "LSTM", "GRU", "Einsum", "Resize", "TopK by reductions"]
"""These become products, reductions and gathers, which other tests run under every strategy."""


@launches_in_turn("name", _COMPOSED)
def test_composed_operator_in_a_body(compiled, name):
    _assert_right_in_a_body(compiled, name)


@pytest.mark.parametrize("name", [name for name in _BODIES if name not in _COMPOSED])
def test_operator_in_a_body(compiled, name):
    _assert_right_in_a_body(compiled, name)


def test_seeded_draws_are_the_eager_tier_s_and_differ_from_trip_to_trip_and_run_to_run(compiled):
    model = parse(
        """(int64 n) => (float[T,50] draws) {
          draws = Loop(n, "") <body = g (int64 i, bool c) => (c, r) { r = RandomNormal<shape = [50], seed = 3.0>() }>
        }"""
    )
    session, eager = compiled(model), cudaep.InferenceSession(model, device="cpu", tier="eager")
    first, second = run(session, n=4), run(session, n=4)
    assert_close(first + second, run(eager, n=4) + run(eager, n=4))
    assert len(np.unique(np.concatenate(first + second))) == 400
