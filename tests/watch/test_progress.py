"""`progress`, as a bar and as a function."""

import numpy as np
import pytest

import cudaep
from tests.session.support import FOREVER, accumulator, assert_fails, assert_same, f32, parse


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


def test_a_function_is_called_in_place_of_the_bar(load, capsys):
    session, seen = load(counting("n")), []
    session.run(None, {"n": 12, "stop": 15}, progress=seen.append)
    assert seen[-1] == cudaep.Progress("count\x1b", 5, 12)
    assert seen == sorted(seen)
    session.map(None, {"n": FOREVER, "stop": [3, 6]}, "stop", progress=seen.append)
    assert seen[-1] == cudaep.Progress(None, 2, 2)
    assert capsys.readouterr().err == ""


def test_its_exception_ends_the_run_and_harms_no_other(load):
    def refuse(progress):
        assert progress.total is None
        raise KeyError("enough")

    session = load(counting("n"))
    with pytest.raises(KeyError, match="enough"):
        session.run(None, {"n": FOREVER, "stop": FOREVER}, progress=refuse)
    assert_same(session.run(None, {"n": 2, "stop": 9}), [np.int64(6)])
