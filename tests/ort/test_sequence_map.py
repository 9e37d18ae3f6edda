"""SequenceMap is fused with the nodes that make and consume its sequences."""

import numpy as np

from cudaep.ort._regions import FusedNode
from tests.ort.models import through_text
from tests.ort.support import plugin, reference
from tests.session.support import assert_same, parse, ramp

FEEDS = {"x": ramp(6), "shift": np.float32([2])}


def mapping(nodes):
    return parse(
        f"""(float[6] x, float[1] shift) => (float[6] y) {{
          outer = Neg(shift)
          pieces = SplitToSequence(x, cuts)
          mapped = SequenceMap(pieces, shift) <body = g (float[N] piece, float[1] s) => (float[N] result) {{ {nodes} }}>
          y = ConcatFromSequence<axis = 0>(mapped)
        }}""",
        cuts=[1, 3, 2],
    )


def test_it_is_one_region_with_extra_inputs_and_outer_values(device, loop, made):
    model = mapping("top = ReduceMax(piece)  a = Sub(piece, top)  b = Add(a, s)  result = Mul(b, outer)")
    session = plugin(model, device, loop)
    assert_same(session.run(None, FEEDS), reference(model).run(None, FEEDS))
    assert len(made(FusedNode)) == 1


def test_one_whose_body_is_not_supported_still_runs(device, loop):
    model = mapping(f"a = Add(piece, outer)  {through_text('a', 'result')}")
    assert_same(plugin(model, device, loop, alone=False).run(None, FEEDS), reference(model).run(None, FEEDS))


def test_it_may_be_in_a_loop_and_in_another(device, loop):
    model = parse(
        """(float[6] x, float[1] shift) => (float[6] y) {
          y = Loop(two, yes, x) <body = g (int64 i, bool c, float[6] v) => (bool d, float[6] w) {
            d = Identity(c)
            halves = SplitToSequence(v, three)
            mapped = SequenceMap(halves) <body = h (float[3] half) => (float[3] joined) {
              items = SplitToSequence(half)
              moved = SequenceMap(items) <body = k (float[1] item) => (float[1] sum) { sum = Add(item, shift) }>
              joined = ConcatFromSequence<axis = 0>(moved)
            }>
            w = ConcatFromSequence<axis = 0>(mapped)
          }>
        }""",
        two=2,
        three=3,
        yes=True,
    )
    assert_same(plugin(model, device, loop, tier="eager").run(None, FEEDS), [ramp(6) + 4])


def test_one_that_gives_the_model_s_output_is_left_to_onnxruntime(device, loop):
    model = parse(
        """(float[6] x, float[1] shift) => (seq(float[1]) y) {
          items = SplitToSequence(x)
          y = SequenceMap(items) <body = g (float[1] item) => (float[1] sum) { sum = Add(item, shift) }>
        }"""
    )
    assert_same(plugin(model, device, loop, alone=False).run(None, FEEDS), reference(model).run(None, FEEDS))
