"""Which tier each loop gets, and what the session says about it."""

import cudaep
from tests.session.support import accumulator, assert_fails, assert_same, f32, parse, rank_changer, run


def line_of(session, name):
    (line,) = (line for line in session.explain().splitlines() if f"{name}':" in line and "Loop '" in line[:16])
    return line


def test_auto_compiles(device):
    session = cudaep.InferenceSession(accumulator(), device)
    run(session, n=100, x=f32(0, 0, 0))
    assert "'add_up': compiled" in line_of(session, "add_up")
    assert session.last_run.launches <= 10


def test_eager_gives_the_option_as_its_reason(device):
    session = cudaep.InferenceSession(accumulator(), device, "eager")
    run(session, n=100, x=f32(0, 0, 0))
    assert "eager, because the session was made with tier='eager'" in line_of(session, "add_up")
    assert session.last_run.launches >= 100


def test_auto_runs_a_rank_changing_loop_eagerly_and_says_why(device):
    session = cudaep.InferenceSession(rank_changer(), device)
    assert_same(run(session, n=2, x=f32(1, 2)), [f32([[1, 2]])])
    assert "'deepen': eager, because" in line_of(session, "deepen")
    assert "rank" in line_of(session, "deepen")


def test_compiled_refuses_a_rank_changing_loop(device):
    session = cudaep.InferenceSession(rank_changer(), device, "compiled")
    assert_fails(lambda: run(session, n=2, x=f32(1, 2)), "'deepen'", "cannot be compiled", "rank")


def test_a_loop_inside_an_eager_loop_is_still_compiled(device):
    model = parse(
        """(int64 n, int64 m, float[2] x) => (deep, float[2] total) {
          [outer] deep, total = Loop(n, , x, x) <body = g (int64 i, bool c, v, float[2] sum) => (c, w, more) {
            w = Unsqueeze(v, front)
            [inner] more = Loop(m, , sum) <body = h (int64 j, bool d, float[2] a) => (d, b) { b = Add(a, x) }>
          }>
        }""",
        front=[0],
    )
    session = cudaep.InferenceSession(model, device)
    assert_same(run(session, n=3, m=200, x=f32(1, 2)), [f32([[[1, 2]]]), f32(601, 1202)])
    assert "'outer': eager, because" in line_of(session, "'outer")
    assert "inner': compiled" in line_of(session, "inner")
    assert session.last_run.trips == 603
    assert session.last_run.launches < 30
