"""The option `timeout` ends a run, whoever drives its loop."""

import queue

import numpy as np
import onnxruntime
import pytest

from tests.ort.models import through_text
from tests.ort.support import plugin, session_options
from tests.session.support import FOREVER, f32, parse


def counting(step="w = Add(v, one)"):
    return parse(
        f"""(int64 n, float[1] x) => (float[1] y) {{
          y = Loop(n, , x) <body = g (int64 i, bool c, float[1] v) => (bool d, float[1] w) {{
            d = Identity(c)  {step}
          }}>
        }}""",
        one=f32(1),
    )


def assert_stops(session):
    with pytest.raises(Exception, match=r"the run was stopped.*longer than timeout=0\.2 s"):
        session.run(None, {"n": np.array(FOREVER), "x": f32(0)})


def test_an_endless_loop_is_stopped(device, loop):
    assert_stops(plugin(counting(), device, loop, timeout=0.2))


def test_so_is_one_that_onnxruntime_drives():
    model = counting(f"u = Add(v, one)  {through_text('u', 'w')}")
    assert_stops(plugin(model, "cpu", alone=False, claim="faster", timeout=0.2))


def test_so_is_one_on_the_threads_of_onnxruntime():
    options, ends = session_options(), queue.Queue()
    options.intra_op_num_threads = options.inter_op_num_threads = 2
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    session = plugin(counting(), "cpu", "kernel", options=options, timeout=0.05)
    session.run_async(None, {"n": np.array(10**6), "x": f32(0)}, lambda *end: ends.put(end[-1]), None)
    assert "longer than timeout=0.05 s" in ends.get()


def test_each_run_has_its_own_time(monkeypatch):
    session, now = plugin(counting(), "cpu", tier="eager", timeout=60), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for now[0] in (0, 100):
        assert session.run(None, {"n": np.array(3), "x": f32(0)})[0] == 3


@pytest.mark.parametrize(("key", "value"), [("timeout", -1), ("timeout", "soon"), ("seed", 0.5), ("seed", "")])
def test_a_bad_value(key, value):
    with pytest.raises(Exception, match=f"expected the option '{key}' to be"):
        plugin(counting(), "cpu", **{key: value})
