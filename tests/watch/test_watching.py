"""`check_finite` and `progress`."""

import numpy as np
import pytest

import cudaep
from tests.session.support import FOREVER, accumulator, assert_fails, assert_same, f32, parse


def squarer(dtype="float"):
    return parse(
        f"""(int64 n, {dtype}[40] x) => (y) {{
          [solve] y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{
            [square] "v{{0}}" = Mul(v, v)
            [root] unused = Sqrt(v)
            w = Identity("v{{0}}")
          }}>
        }}"""
    )


def one_among_ones(value, dtype=np.float32):
    return np.where(np.arange(40) == 33, value, 1).astype(dtype)


@pytest.mark.parametrize(("name", "dtype", "trip"), [("float", "f4", 6), ("float16", "f2", 3), ("double", "f8", 9)])
def test_the_first_infinity_is_named(load, name, dtype, trip):
    session, feeds = load(squarer(name)), {"n": 20, "x": one_among_ones(2, dtype)}
    assert_fails(
        lambda: session.run(None, feeds, check_finite=True), "square' (Mul)", f"trip {trip} of 'solve'", "'v{0}'", "inf"
    )
    assert_same(session.run(None, feeds), [one_among_ones(np.inf, dtype)])
    assert_same(session.run(None, feeds | {"n": 2}, check_finite=True), [one_among_ones(16, dtype)])


def test_a_nan_is_named_although_nothing_reads_it(load):
    feeds = {"n": 3, "x": one_among_ones(-1)}
    assert_fails(lambda: load(squarer()).run(None, feeds, check_finite=True), "root' (Sqrt)", "trip 0", "NaN")


def test_a_mask_of_minus_infinity_is_no_fault(load):
    model = parse(
        """(int64 n, float[3] x) => (y) {
          y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { masked = Add(v, mask)  w = Softmax(masked) }>
        }""",
        mask=f32(0, -np.inf, -np.inf),
    )
    assert_same(load(model).run(None, {"n": 2, "x": f32(1, 2, 3)}, check_finite=True), [f32(1, 0, 0)])


def counting(limit):
    return parse(
        f"""(int64 n, int64 stop) => (y) {{
          ["count\x1b"] y = Loop({limit}, yes, zero) <body = g (int64 i, bool c, v) => (more, w) {{
            w = Loop(three, , v) <body = h (int64 j, bool d, u) => (d, u2) {{ u2 = Add(u, one) }}>
            more = Less(w, stop)
          }}>
        }}""",
        yes=True,
        zero=0,
        one=1,
        three=3,
    )


@pytest.mark.parametrize(
    ("limit", "n", "stop", "last"),
    [("n", 12, 999, "12/12"), ("n", 12, 15, "5/5"), ("n", FOREVER, 21, ": 7 trips"), ('""', 0, 21, ": 7 trips")],
)
def test_the_bar_counts_the_outermost_trips(load, capsys, limit, n, stop, last):
    pytest.importorskip("tqdm")
    load(counting(limit)).run(None, {"n": n, "stop": stop}, progress=True)
    shown = capsys.readouterr().err.split("\r")[-1]
    assert last in shown and shown.startswith("count\\x1b")


@pytest.mark.parametrize("launch", ["block", "grid", "staged"])
def test_a_stopped_run_leaves_the_bar_where_it_was(capsys, launch):
    pytest.importorskip("tqdm")
    session = cudaep.InferenceSession(accumulator(), "sim", launch=launch)
    assert_fails(lambda: session.run(None, {"n": 50, "x": f32(0, 0, 0)}, progress=True, max_trips=20), "max_trips")
    assert "20/50" in capsys.readouterr().err.split("\r")[-1]
