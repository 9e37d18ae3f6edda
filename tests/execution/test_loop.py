"""Loop's semantics, above all where runtimes differ."""

import numpy as np
import pytest

import cudaep
from tests.session.support import FOREVER, assert_fails, assert_same, f32, lookup, parse, ramp, rank_changer, run


def doubler(operands, signature):
    """Doubles x. The body's condition holds while the result is under 10."""
    return parse(
        f"""({signature} float x) => (float y, float[?] ys) {{
          [double] y, ys = Loop({operands}, x) <body = g (int64 i, bool c, float v) => (small, w, w) {{
            w = Add(v, v)
            small = Less(w, ten)
          }}>
        }}""",
        ten=np.float32(10),
    )


def doubled(trips):
    return [np.array(2**trips, np.float32), f32(2, 4, 8, 16)[:trips]]


@pytest.mark.parametrize(
    ("n", "go", "trips"), [(2, True, 2), (FOREVER, True, 4), (9, False, 0), (0, True, 0), (-3, True, 0)]
)
def test_the_count_or_the_condition_stops_it(load, n, go, trips):
    session = load(doubler("n, go", "int64 n, bool go,"))
    assert_same(run(session, n=n, go=go, x=1), doubled(trips))
    assert session.last_run.trips == trips


def test_the_body_stops_it_even_without_a_condition_input(load):
    assert_same(run(load(doubler("n, ", "int64 n,")), n=9, x=1), doubled(4))


def test_it_needs_no_count(load):
    assert_same(run(load(doubler('"", go', "bool go,")), go=True, x=1), doubled(4))


def test_a_count_or_a_condition_has_one_element_in_any_shape(load):
    session = load(doubler("n, go", "int64[N] n, bool[G] go,"))
    assert_same(run(session, n=[3], go=[True], x=1), doubled(3))
    assert_fails(lambda: run(session, n=[3, 3], go=[True], x=1), "'double'", "trip count M", "one", "int64[2]")
    assert_fails(lambda: run(session, n=[3], go=[True, True], x=1), "'double'", "condition", "one", "bool[2]")


def test_so_has_the_bodys_condition(load):
    model = parse(
        """(int64 n, float[N] x) => (y) {
          [double] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (small, w) {
            w = Add(v, v)
            small = Less(w, ten)
          }>
        }""",
        ten=np.float32(10),
    )
    session = load(model)
    assert_same(run(session, n=9, x=f32(1)), [f32(16)])
    assert_fails(lambda: run(session, n=9, x=f32(1, 1)), "'double'", "trip 0", "condition", "bool[2]")


def test_after_no_trips_a_row_is_as_inferred_else_as_declared_else_empty(load):
    model = parse("""(int64 n, float[2, 3] x) => (y, inferred, declared, unknown) {
      y, inferred, declared, unknown = Loop(n, , x) <
        body = g (int64 i, bool c, v) => (c, v, float[9, 9] turned, int64[2, 5] found, int64[?, ?] found_too) {
          turned = Transpose(v)
          found = NonZero(v)
          found_too = NonZero(turned)
        }>
    }""")
    empty = [np.zeros((0, 3, 2), np.float32), np.zeros((0, 2, 5), np.int64), np.zeros((0, 2, 0), np.int64)]
    assert_same(run(load(model), n=0, x=ramp(2, 3)), [ramp(2, 3), *empty])


def test_state_may_grow_whatever_the_body_declares(load):
    model = parse("""(int64 n, float[1] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, float[1] v) => (c, float[7, 7] w) {
        negated = Neg(v)
        w = Concat<axis = 0>(v, negated)
      }>
    }""")
    assert_same(run(load(model), n=3, x=f32(1)), [f32(1, -1, -1, 1, -1, 1, 1, -1)])


def test_state_may_shrink_to_nothing(load):
    model = parse(
        """(int64 n, float[3] x) => (y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Slice(v, one, end) }>
        }""",
        one=[1],
        end=[FOREVER],
    )
    session = load(model)
    for n in range(5):
        assert_same(run(session, n=n, x=ramp(3)), [ramp(3)[n:]])


@pytest.mark.parametrize("tier", ["eager", "auto"])
def test_state_may_change_rank(device, tier):
    assert_same(run(cudaep.InferenceSession(rank_changer(), device, tier), n=3, x=f32(1, 2)), [f32([[[1, 2]]])])


def test_a_scan_output_may_not_change_shape_even_at_the_same_size(load):
    model = parse("""(int64 n, float[2, 3] x) => (y, ys) {
      [turn] y, ys = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, row) {
        w = Transpose(v)
        row = Identity(v)
      }>
    }""")
    session = load(model)
    assert_fails(lambda: run(session, n=2, x=ramp(2, 3)), "'turn'", "trip 1", "'row'", "float32[2,3]", "float32[3,2]")
    assert_same(run(session, n=1, x=ramp(2, 3)), [ramp(2, 3).T, ramp(1, 2, 3)])


def test_the_body_may_return_its_inputs_outer_values_and_one_value_twice(load):
    model = parse("""(int64 n, float[2] x, float[2] z) => (a, b, outer, twice, again, counts, olds, outers, sums) {
      a, b, outer, twice, again, counts, olds, outers, sums = Loop(n, , x, z, x, x, x) <
        body = g (int64 i, bool c, p, q, r, s, t) => (c, q, p, z, sum, sum, i, p, z, sum) { sum = Add(s, t) }>
    }""")
    x, z = f32(1, 2), f32(5, 6)
    rows = [np.arange(3), f32(x, z, x), f32(z, z, z), f32(2 * x, 4 * x, 8 * x)]
    assert_same(run(load(model), n=3, x=x, z=z), [z, x, z, 8 * x, 8 * x, *rows])


def test_an_inner_name_hides_an_outer_one(load):
    model = parse("""(int64 n, float[2] x) => (y) {
      t = Neg(x)
      last = Loop(n, , x) <body = g (int64 i, bool c, x) => (c, w) {
        t = Add(x, x)
        w = Add(t, x)
      }>
      y = Add(last, t)
    }""")
    assert_same(run(load(model), n=2, x=f32(1, 2)), [f32(8, 16)])


def test_an_unnamed_output_is_dropped(load):
    model = parse("""(int64 n, float[2] x) => (ys) {
      last, counts, ys = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w, i, w) { w = Add(v, v) }>
    }""")
    model.graph.node[0].output[:2] = ["", ""]
    assert_same(run(load(model), n=2, x=f32(1, 2)), [f32([2, 4], [4, 8])])


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_is_an_error_not_wrapped(load, index):
    session, feeds = load(lookup()), {"table": ramp(4, 2), "at": [0, -4, 3, index, 0]}
    assert_fails(lambda: run(session, n=5, **feeds), "fetch' (Gather)", "trip 3 of 'walk'", str(index))
    assert_same(run(session, n=3, **feeds), [f32(9, 12)])


def test_so_is_one_that_is_written_to(load):
    model = parse(
        """(int64 n, float[3] x) => (y) {
          [fill] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {
            at = Unsqueeze(i, front)
            [store] w = ScatterND(v, at, zero)
          }>
        }""",
        front=[0],
        zero=np.float32(0),
    )
    assert_fails(lambda: run(load(model), n=9, x=ramp(3)), "store' (ScatterND)", "trip 3 of 'fill'")
