import numpy as np
import pytest

from tests.session.support import assert_fails, assert_same, f32, parse, ramp, run


def running_sum(attributes=""):
    return parse(f"""(start, xs) => (total, sums) {{
      [add_up] total, sums = Scan(start, xs) <num_scan_inputs = 1 {attributes},
        body = g (v, x) => (w, w) {{ w = Add(v, x) }}>
    }}""")


@pytest.mark.parametrize(
    ("in_axis", "backwards", "out_axis", "prepend"), [(0, 0, 0, 0), (1, 1, 0, 0), (-1, 0, 1, 1), (0, 1, -1, 1)]
)
def test_axes_and_directions(load, in_axis, backwards, out_axis, prepend):
    model = running_sum(
        f", scan_input_axes = [{in_axis}], scan_input_directions = [{backwards}]"
        f", scan_output_axes = [{out_axis}], scan_output_directions = [{prepend}]"
    )
    xs = ramp(2, 3, 4)
    sums = np.cumsum(np.moveaxis(xs, in_axis, 0)[:: -1 if backwards else 1], axis=0)
    expected = [sums[-1], np.moveaxis(sums[:: -1 if prepend else 1], 0, out_axis)]
    assert_same(run(load(model), start=np.zeros_like(sums[0]), xs=xs), expected)


@pytest.mark.parametrize(("out_axis", "shape"), [(0, (0, 2)), (1, (2, 0))])
def test_no_rows(load, out_axis, shape):
    session = load(running_sum(f", scan_output_axes = [{out_axis}]"))
    assert_same(run(session, start=f32(1, 2), xs=ramp(0, 2)), [f32(1, 2), ramp(*shape)])


def test_state_may_not_change_shape(load):
    session = load(running_sum())
    assert_fails(lambda: run(session, start=f32(0), xs=ramp(3, 2)), "'add_up'", "trip 0", "'v'", "[1]", "[2]")


def test_several_inputs_go_their_own_ways_and_must_be_of_one_length(load):
    model = parse("""(float[A] left, float[B] right) => (products) {
      [pair] products = Scan(left, right) <num_scan_inputs = 2, scan_input_directions = [0, 1],
        body = g (a, b) => (ab) { ab = Mul(a, b) }>
    }""")
    session = load(model)
    assert_same(run(session, left=ramp(3), right=f32(10, 20, 30)), [f32(30, 40, 30)])
    assert_fails(lambda: run(session, left=ramp(3), right=ramp(4)), "'pair'", "one length", "3", "4")


@pytest.mark.parametrize(("lengths", "backwards"), [(None, 0), ([3, 1, 0], 0), ([2, 3, 1], 1)])
def test_opset_8_has_a_batch_axis_and_sequence_lengths(load, lengths, backwards):
    signature, operand = ("int64[3] lengths,", "lengths") if lengths else ("", '""')
    model = parse(
        f"""({signature} float[3, 2] start, float[3, 3, 2] xs) => (total, sums) {{
          total, sums = Scan({operand}, start, xs) <num_scan_inputs = 1, directions = [{backwards}],
            body = g (v, x) => (w, w) {{ w = Add(v, x) }}>
        }}""",
        opset=8,
    )
    start, xs = ramp(3, 2), ramp(3, 3, 2)
    total, sums = start.copy(), np.zeros_like(xs)
    for batch, length in enumerate(lengths or [3, 3, 3]):
        for trip, x in enumerate(xs[batch, :length][:: -1 if backwards else 1]):
            total[batch] += x
            sums[batch, trip] = total[batch]
    feeds = {"lengths": lengths} if lengths else {}
    assert_same(run(load(model), start=start, xs=xs, **feeds), [total, sums])
