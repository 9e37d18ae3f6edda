"""A program can stop at any back edge and before any growth, and goes on as if it had not."""

import numpy as np
import pytest

import cudaep
from tests.compiler.support import SMALL_WORKLOADS, STOP_EVERYWHERE, assert_agrees
from tests.session.support import accumulator, assert_fails, assert_same, lookup, parse, ramp, run


@pytest.mark.parametrize("name", SMALL_WORKLOADS)
def test_stopping_everywhere_changes_no_bit(compiled, name, monkeypatch):
    workload = SMALL_WORKLOADS[name]()
    straight = compiled(workload.model)
    assert_agrees(straight, workload.model, workload.feeds)
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending")
    halting = compiled(workload.model)
    halting._executor.programs.limits = STOP_EVERYWHERE
    assert_same(run(halting, **workload.feeds), run(straight, **workload.feeds))
    assert halting.last_run.trips == straight.last_run.trips > 0
    # Independent rows stop after a time slice, which here has all the trips.
    is_by_rows = "Its rows are independent" in halting.explain()
    assert halting.last_run.launches >= (2 if is_by_rows else halting.last_run.trips)


def test_a_score_is_updated_once_although_the_append_after_it_stops(compiled):
    model = parse(
        """(int64 n, float[40] first, int64[0] none) => (float[40] score, int64[K] tokens) {
          score, tokens = Loop(n, , first, none) <body = outer (int64 i, bool c, s, t) => (c, s2, t2) {
            s2, t2 = Loop(three, , s, t) <body = inner (int64 j, bool d, u, v) => (d, u2, v2) {
              u2 = Add(u, one)
              odd = Equal(j, middle)
              v2 = If(odd) <then_branch = skip () => (v) {}, else_branch = emit () => (longer) {
                token = Expand(i, wide)
                longer = Concat<axis = 0>(v, token)
              }>
            }>
          }>
        }""",
        three=3,
        middle=1,
        wide=[9],
        one=np.float32(1),
    )
    session = compiled(model)
    session._executor.programs.limits = STOP_EVERYWHERE
    found = run(session, n=5, first=np.zeros(40, np.float32), none=np.zeros(0, np.int64))
    assert_same(found, [np.full(40, 15, np.float32), np.repeat(np.arange(5), 18)])
    assert session.last_run.trips == 5 + 15


def test_short_runs_and_long_ones_can_take_turns():
    session, x = cudaep.InferenceSession(accumulator(), device="cpu"), np.zeros(3, np.float32)
    results = []
    for n in (2, 3, 0, 5000, 4, 4, 1):
        results.append((n, run(session, n=n, x=x)))
        assert session.last_run.trips == n
    for n, (total, history) in results:
        assert_same(
            [total, history], [np.float32([1, 2, 3]) * n, np.outer(np.arange(1, n + 1), [1, 2, 3]).astype("f4")]
        )


def test_a_fault_after_short_runs_is_reported_in_full():
    session, feeds = cudaep.InferenceSession(lookup(), device="cpu"), {"table": ramp(4, 2), "at": [0, 1, 9, 0, 0]}
    for _ in range(2):
        assert_same(run(session, n=2, **feeds), [np.float32([4, 6])])
    assert_fails(lambda: run(session, n=3, **feeds), "fetch", "trip 2", "9")


def test_a_program_stops_for_room_only_until_it_has_enough():
    workload = SMALL_WORKLOADS["list_append"]()
    session = cudaep.InferenceSession(workload.model, device="cpu")
    session._executor.programs.limits = type(STOP_EVERYWHERE)(first_heap_bytes=0)
    session.run(None, workload.feeds)
    at_first = session.last_run.launches
    session.run(None, workload.feeds)
    assert at_first > session.last_run.launches == 2  # The program, and the copy of its output.
