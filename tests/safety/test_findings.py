"""The kinds of model that could crash, hang, raise something other than `cudaep.Error`, or part the tiers."""

import numpy as np
import pytest

import cudaep
from tests.session.support import FOREVER, assert_fails, assert_same, f32, parse, ramp, run

LOWEST = -FOREVER - 1


@pytest.fixture
def load(tier):
    return lambda model: cudaep.InferenceSession(model, "cpu", tier, memory_limit=1 << 24)


# The node, sizes whose sum or product wraps to something that would pass its check, and sizes that are right.
WRAPPING = {
    "Reshape": ("y = Reshape(x, s)", [2**62 + 1, 4], [1, 4]),
    "Split": ("a, b, y = Split(x, s)", [FOREVER, FOREVER, 6], [0, 0, 4]),
    "Pad": ("y = Pad(x, s)", [LOWEST, LOWEST], [0, 0]),
    "Tile": ("y = Tile(x, s)", [2**62 + 1], [1]),
}


@pytest.mark.parametrize("op", WRAPPING)
def test_sizes_that_wrap_at_run_time(load, op):
    node, wrong, right = WRAPPING[op]
    session = load(parse(f"(float[4] x, int64[{len(wrong)}] s) => (y) {{ [here] {node} }}"))
    assert_fails(lambda: run(session, x=ramp(4), s=wrong), f"node 'here' ({op})")
    assert run(session, x=ramp(4), s=right)[0].ravel().tolist() == [1, 2, 3, 4]


def test_a_range_whose_span_wraps_is_right_or_refused(load, tier):
    session, feeds = (
        load(parse("(int64 a, int64 b) => (y) { y = Range(a, b, c) }", c=2**62)),
        {"a": LOWEST, "b": FOREVER},
    )
    if tier == "eager":
        assert_same(run(session, **feeds), [np.arange(-2, 2) * 2**62])
    else:
        assert_fails(lambda: run(session, **feeds), "(Range)", "64 bits")


def test_an_endless_bound_of_a_slice_is_no_overflow(load):
    session = load(parse("(float[4] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b) }"))
    assert_same(run(session, x=ramp(4), a=[LOWEST], b=[FOREVER]), [ramp(4)])


ONES = np.ones(20, np.int64)
REFUSED = {
    "axes from Reshape": ("y = Reshape(x, a)", {"a": np.ones(70, np.int64)}, "70 axes"),
    "axes from Unsqueeze": ("y = Unsqueeze(x, a)", {"a": np.arange(9000)}, "9001 axes"),
    "axes from Expand": ("y = Expand(x, a)", {"a": np.ones(33, np.int64)}, "33 axes"),
    "axes from Gather": ("z = Expand(x, a) y = Gather(z, i)", {"a": ONES, "i": np.zeros(ONES, np.int64)}, "39 axes"),
    "axes from a scan output": (
        'z = Expand(x, a) y = Loop(n, "") <body = g (i, c) => (c, w) { w = Neg(z) }>',
        {"a": np.ones(32, np.int64), "n": 2},
        "33 axes",
    ),
    "axes of a constant": ("y = Neg(a)", {"a": np.ones([1] * 33)}, "at most 32 axes"),
    "a long list of sizes": ("s = Expand(one, n) y = Reshape(x, s)", {"one": [1], "n": [10**6]}, "memory_limit"),
    "a long list of parts": ("z = Expand(x, n) y = SplitToSequence(z)", {"n": [10**6]}, "memory_limit"),
    "empty but long": ("z = Expand(x, n) y = Softmax(z)", {"n": [2**40, 0]}, "0 counted as 1"),
}


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.filterwarnings("ignore:tier='compiled' runs")
def test_past_a_limit(load, kind):
    nodes, constants, words = REFUSED[kind]
    assert_fails(lambda: run(load(parse(f"(float[1] x) => (y) {{ {nodes} }}", **constants)), x=f32(1)), words)


def test_a_feed_with_too_many_axes(load):
    assert_fails(lambda: run(load(parse("(x) => (y) { y = Neg(x) }")), x=np.ones([1] * 33)), "'x'", "32 axes")


def test_an_operator_from_a_later_opset_gets_its_checks_and_defaults(load):
    model = parse("(float[2] x) => (y) { y = LayerNormalization(x, s) }", opset=11, s=f32(1, 1))
    np.testing.assert_allclose(run(load(model), x=f32(0, 200))[0], [-1, 1], rtol=1e-6)
    model.graph.node[0].input.pop()
    assert_fails(lambda: load(model), "2 to 3 inputs")


def test_the_steps_inside_an_operator_can_be_stopped(load):
    text = "(float[1,1,2,2] x, float[1,4] r) => (y) { y = RoiAlign <sampling_ratio = 30000> (x, r, b) }"
    session, feeds = load(parse(text, b=[0])), {"x": ramp(1, 1, 2, 2), "r": ramp(1, 4)}
    assert_fails(lambda: session.run(None, feeds, timeout=0.05), "timeout")


def test_the_rows_of_a_loop_that_would_fault_but_makes_no_trip(load):
    text = '(int64 n, float[2, 3] x, k) => (y) { y = Loop(n, "") <body = g (i, c) => (c, w) { w = Gather(x, k) }> }'
    assert_same(run(load(parse(text)), n=0, x=ramp(2, 3), k=np.array(99)), [np.zeros((0, 3), np.float32)])
