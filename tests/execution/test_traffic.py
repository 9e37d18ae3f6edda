"""Launches, waits and transfers, counted on the simulator."""

import numpy as np
import pytest

import cudaep
from cudaep._devices import sim
from tests.session.support import FOREVER, accumulator, assert_same, f32, parse, ramp

WIDTH = 100


def measure(model, tier, **feeds):
    """A session's first run. Its own counters are held to the simulator's log, which it has no hand in."""
    cudaep.InferenceSession(model, "sim", tier).explain(feeds)  # A strategy's self-test is no part of any run.
    session = cudaep.InferenceSession(model, "sim", tier)
    with sim.record() as log:
        outputs = session.run(None, feeds)
    counted = session.last_run
    assert (counted.launches, counted.host_syncs) == (len(log.launches), log.synchronizations)
    for direction, moved in (("to_device", counted.bytes_to_device), ("to_host", counted.bytes_to_host)):
        assert moved == sum(copy.nbytes for copy in log.copies if copy.direction == direction)
    return outputs, counted, log


def counted_loop():
    return parse("""(int64 n, float[N] x) => (y) {
      y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) { w = Add(v, x) }>
    }""")


def while_loop():
    """Adds x until the largest element reaches `bound`, and keeps every state."""
    return parse(
        """(int64 n, float bound, float[N] x) => (y, ys) {
          y, ys = Loop(n, go, x) <body = g (int64 i, bool c, v) => (small, w, w) {
            w = Add(v, x)
            largest = ReduceMax<keepdims = 0>(w)
            small = Less(largest, bound)
          }>
        }""",
        go=True,
    )


def test_an_eager_counted_loop_never_waits_and_moves_nothing():
    outputs, counted, log = measure(counted_loop(), "eager", n=30, x=sim.asarray(ramp(WIDTH)))
    assert_same(outputs, [31 * ramp(WIDTH)])
    assert (counted.trips, counted.host_syncs, log.copies) == (30, 0, [])


def test_a_host_feed_crosses_the_bus_once(tier):
    _, _, log = measure(counted_loop(), tier, n=30, x=ramp(WIDTH))
    assert log.copies == [sim.LoggedCopy("to_device", 4 * WIDTH, pinned=True)]


def test_indices_on_the_device_are_checked_with_one_wait_in_all():
    model = parse("""(int64 n, int64[5] successor, int64 start) => (last) {
      last = Loop(n, , start) <body = g (int64 i, bool c, k) => (c, following) { following = Gather(successor, k) }>
    }""")
    feeds = {"successor": sim.asarray(np.array([1, 2, 3, 4, 0])), "start": sim.asarray(np.array(0))}
    outputs, counted, log = measure(model, "eager", n=33, **feeds)
    assert_same(outputs, [np.array(3)])
    assert (counted.host_syncs, log.copies) == (1, [])


def test_conditions_and_shapes_that_follow_from_counters_cost_no_wait():
    model = parse(
        """(int64 n, float[N] x) => (count, y) {
          count, y = Loop(n, go, zero, x) <body = g (int64 i, bool c, k, v) => (more, k1, w) {
            k1 = Add(k, one)
            more = Less(k1, twenty)
            shape = Shape(v)
            same = Reshape(v, shape)
            early = Less(i, one)
            w = If(early) <then_branch = t () => (a) { a = Neg(same) }, else_branch = e () => (b) { b = Sub(same, x) }>
          }>
        }""",
        go=True,
        zero=0,
        one=1,
        twenty=20,
    )
    outputs, counted, _ = measure(model, "eager", n=FOREVER, x=ramp(WIDTH))
    assert_same(outputs, [np.array(20), -20 * ramp(WIDTH)])
    assert counted.host_syncs == 0


def test_an_eager_while_loop_waits_once_a_trip_for_one_byte():
    x = sim.asarray(np.ones(WIDTH, np.float32))
    _, counted, log = measure(while_loop(), "eager", n=FOREVER, bound=21, x=x)
    assert (counted.trips, counted.host_syncs) == (20, 20)
    assert log.copies == [sim.LoggedCopy("to_host", 1, pinned=True)] * 20


@pytest.mark.parametrize(
    "body",
    [
        "top = ReduceMax<keepdims = 0>(v)  big = Greater(top, zero)"
        "  w = If(big) <then_branch = t () => (a) { a = Neg(v) }, else_branch = e () => (b) { b = Abs(v) }>",
        "found = NonZero(v)  flat = Squeeze(found, front)  kept = Gather(v, flat)  w = Neg(kept)",
    ],
    ids=["condition", "shape"],
)
def test_the_eager_tier_waits_once_for_each_thing_that_the_device_decides(body):
    model = parse(
        f"(int64 n, float[N] x) => (y) {{ y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, w) {{ {body} }}> }}",
        zero=np.float32(0),
        front=[0],
    )
    (_, few, _), (outputs, many, _) = (measure(model, "eager", n=n, x=ramp(WIDTH)) for n in (2, 12))
    assert_same(outputs, [ramp(WIDTH)])
    assert many.host_syncs - few.host_syncs == 10
    assert many.bytes_to_host - few.bytes_to_host <= 10 * 8
    assert many.bytes_to_device == few.bytes_to_device


def test_a_compiled_counted_loop_of_a_thousand_trips():
    outputs, counted, log = measure(counted_loop(), "compiled", n=1000, x=sim.asarray(ramp(WIDTH)))
    assert_same(outputs, [1001 * ramp(WIDTH)])
    assert (counted.trips, log.copies) == (1000, [])
    assert counted.launches <= 10
    assert counted.host_syncs <= 5


@pytest.mark.parametrize("width", [WIDTH, 4096])
def test_a_compiled_while_loop_of_a_thousand_trips_with_scan_outputs(width):
    """Nothing tells it how many rows there will be. The wider ones outgrow the memory that it starts with."""
    ones = np.ones(width, np.float32)
    outputs, counted, log = measure(while_loop(), "compiled", n=FOREVER, bound=1001, x=sim.asarray(ones))
    assert_same(outputs, [1001 * ones, (ramp(1000, 1) + 1) * ones])
    assert (counted.trips, log.copies) == (1000, [])
    assert counted.launches <= 10
    assert counted.host_syncs <= 5


@pytest.mark.parametrize("n", [1, 5, 200])
def test_an_eager_scan_output_is_joined_by_one_launch(n):
    outputs, _, log = measure(accumulator(), "eager", n=n, x=f32(0, 0, 0))
    assert_same(outputs[1], ramp(n, 1) * f32(1, 2, 3))
    assert log.launches.count("cudaep_concat") == 1
    assert set(log.launches) <= {"cupy.add", "cudaep_concat", "cudaep_copy"}


def test_all_carried_values_are_copied_by_one_launch_of_the_copy_kernel():
    model = parse("""(int64 n, float[N] x, float[N] y) => (a, b) {
      a, b = Loop(n, , x, y) <body = g (int64 i, bool c, p, q) => (c, q, p) {}>
    }""")
    outputs, _, log = measure(model, "eager", n=5, x=sim.asarray(ramp(WIDTH)), y=sim.asarray(-ramp(WIDTH)))
    assert_same(outputs, [-ramp(WIDTH), ramp(WIDTH)])
    assert (log.launches, log.copies) == (["cudaep_copy"], [])


def test_a_scans_axes_are_moved_by_the_transpose_kernel():
    model = parse("""(float[40, 50] xs) => (ys) {
      ys = Scan(xs) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = g (x) => (y) { y = Neg(x) }>
    }""")
    outputs, counted, log = measure(model, "eager", xs=sim.asarray(ramp(40, 50)))
    assert_same(outputs, [-ramp(40, 50)])
    ours = [name for name in log.launches if name != "cupy.negative"]
    assert ours == ["cudaep_transpose_tiled", "cudaep_concat", "cudaep_transpose_tiled"]
    assert counted.host_syncs == 0
