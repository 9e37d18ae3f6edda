"""If, and control flow inside control flow."""

import numpy as np

from tests.session.support import assert_fails, assert_same, f32, parse, ramp, run


def test_branches_may_differ_in_shape_and_the_condition_has_one_element(load):
    model = parse("""(bool[N] go, float[2] x) => (y) {
      [choose] y = If(go) <then_branch = t () => (x) {}, else_branch = e () => (b) { b = Concat<axis = 0>(x, x) }>
    }""")
    session = load(model)
    assert_same(run(session, go=[True], x=f32(1, 2)), [f32(1, 2)])
    assert_same(run(session, go=[False], x=f32(1, 2)), [f32(1, 2, 1, 2)])
    assert_fails(lambda: run(session, go=[True, True], x=f32(1, 2)), "'choose'", "one", "bool[2]")


def test_an_if_in_a_scan_in_a_loop_in_a_loop(load):
    model = parse(
        """(int64 n, int64[4] xs) => (total, totals) {
          total, totals = Loop(n, , one) <body = g (int64 i, bool c, a) => (c, a1, a1) {
            a1 = Loop(i, , a) <body = h (int64 j, bool d, b) => (d, b1) {
              b1 = Scan(b, xs) <num_scan_inputs = 1, body = s (v, x) => (w) {
                rest = Mod(v, two)
                odd = Equal(rest, one)
                w = If(odd) <then_branch = t () => (up) { step = Mul(x, i)  up = Add(v, step) },
                             else_branch = e () => (down) { half = Div(v, two)  down = Add(half, j) }>
              }>
            }>
          }>
        }""",
        one=1,
        two=2,
    )
    xs, v, totals = [3, 1, 4, 7], 1, []
    for i in range(5):
        for j in range(i):
            for x in xs:
                v = v + x * i if v % 2 else v // 2 + j
        totals.append(v)
    session = load(model)
    assert_same(run(session, n=5, xs=xs), [np.array(v), np.array(totals)])
    assert session.last_run.trips == 5 + 10 + 40


def test_eight_loops_deep_the_innermost_sees_the_outermost(load):
    body = "w8 = Add(v8, x)"
    for k in reversed(range(8)):
        body = (
            f"w{k} = Loop(n, , v{k}) <body = g{k} (int64 i{k}, bool c{k}, v{k + 1}) => (c{k}, w{k + 1}) {{ {body} }}>"
        )
    session = load(parse(f"(int64 n, float[2] v0, float[2] x) => (w0) {{ {body} }}"))
    assert_same(run(session, n=2, v0=f32(0, 0), x=f32(1, 2)), [f32(256, 512)])
    assert session.last_run.trips == 510


def test_a_loop_in_a_branch_runs_only_if_it_is_taken(load):
    model = parse("""(bool go, int64 n, float[3] x) => (y) {
      y = If(go) <else_branch = e () => (b) { b = Neg(x) }, then_branch = t () => (a) {
        a = Loop(n, "") <body = g (int64 i, bool c) => (c, item) { item = Gather(x, i) }>
      }>
    }""")
    session = load(model)
    assert_same(run(session, go=True, n=2, x=ramp(3)), [ramp(2)])
    assert_same(run(session, go=False, n=99, x=ramp(3)), [-ramp(3)])
    assert session.last_run.trips == 0
