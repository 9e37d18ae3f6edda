"""A mistake raises cudaep.Error, which says where it is, what was expected and what was found."""

import pickle
import traceback

import numpy as np
import pytest

import cudaep
from cudaep._devices.meter import OutOfMemoryError
from cudaep._errors import DeviceError
from tests.session.support import accumulator, assert_fails, assert_same, f32, lookup, parse, ramp, rank_changer, run

GOOD = {"n": 5, "table": ramp(4, 2), "at": np.array([0, 1, 2, 3, 0])}
TOTAL = [f32(17, 22)]

BAD_FEEDS = {
    "type": (GOOD | {"table": np.ones((4, 2))}, ["'table'", "expected float32[4,2]", "found float64[4,2]"]),
    "shape": (GOOD | {"table": ramp(4, 3)}, ["'table'", "expected float32[4,2]", "found float32[4,3]"]),
    "rank": (GOOD | {"table": ramp(8)}, ["'table'", "expected float32[4,2]", "found float32[8]"]),
    "none": (GOOD | {"table": None}, ["'table'", "expected float32[4,2]", "NoneType"]),
    "text": (GOOD | {"n": "5"}, ["'n'", "expected int64", "str"]),
    "fraction": (GOOD | {"n": 2.5}, ["'n'", "expected int64", "float"]),
    "too large": (GOOD | {"n": 2**63}, ["'n'", "fit int64"]),
    "ragged": (GOOD | {"table": [[1, 2], [3]]}, ["'table'", "list"]),
    "misspelt": (GOOD | {"tabel": 1}, ["'tabel'", "'table'"]),
    "missing": ({"n": 5}, ["'table'", "'at'"]),
    "no names": (list(GOOD.values()), ["dict", "found list"]),
    "index": (GOOD | {"at": [0, 1, 7, 3, 9]}, ["walk/", "fetch' (Gather)", "trip 2 of 'walk'", "7", "[-4, 3]"]),
    "trips": (GOOD | {"n": 6}, ["position' (Gather)", "trip 5 of 'walk'", "[-5, 4]"]),
}


@pytest.mark.parametrize("case", BAD_FEEDS)
def test_a_bad_feed_is_named_and_the_session_works_afterwards(load, case):
    feeds, words = BAD_FEEDS[case]
    session = load(lookup())
    for _ in range(2):
        assert_fails(lambda: session.run(None, feeds), *words)
        assert_same(run(session, **GOOD), TOTAL)


def test_a_bad_sequence():
    session = cudaep.InferenceSession(parse("(seq(float[?]) s) => (int64 n) { n = SequenceLength(s) }"))
    assert_fails(lambda: run(session, s=f32(1)), "'s'", "expected a list", "found ndarray")
    assert_fails(lambda: run(session, s=[f32(1), np.ones(1)]), "item 1", "'s'", "float32", "found float64[1]")


def test_bad_output_names():
    session = cudaep.InferenceSession(lookup())
    assert_fails(lambda: session.run(["sum"], GOOD), "'sum'", "'total'")
    assert_fails(lambda: session.run(GOOD, None), "run(None, feeds)")


def test_bad_options():
    assert_fails(lambda: cudaep.InferenceSession(lookup(), tier="fast"), "'fast'", "'compiled'")
    assert_fails(lambda: cudaep.InferenceSession(lookup(), device="gpu"), "'gpu'", "'cuda'")


def damaged(change):
    model = lookup()
    change(model.graph.node[0].attribute[0].g)
    return model.SerializeToString()


BAD_FILES = {
    "empty": (b"", ["empty"]),
    "truncated": (lookup().SerializeToString()[:-40], ["truncated"]),
    "undefined name": (damaged(lambda body: body.node[1].input.__setitem__(0, "tabel")), ["walk/", "fetch", "'tabel'"]),
    "unknown operator": (damaged(lambda body: setattr(body.node[1], "op_type", "Fetch")), ["walk/", "fetch", "Fetch"]),
    "body lacks an output": (damaged(lambda body: body.output.pop()), ["walk", "expected", "found"]),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_model_is_named(tmp_path, tier, case):
    content, words = BAD_FILES[case]
    path = tmp_path / "broken.onnx"
    path.write_bytes(content)
    assert_fails(lambda: cudaep.InferenceSession(path, tier=tier), str(path), *words)


def fields(call):
    """An error's class and fields, which must survive pickling."""
    with pytest.raises(cudaep.Error) as caught:
        call()
    copy = pickle.loads(pickle.dumps(error := caught.value))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    return type(error), error.node, error.loop, error.trip


def test_an_error_of_a_run_has_a_class_and_a_place(load):
    session, bad = load(lookup()), GOOD | {"at": [0, 1, 7, 3, 0]}
    failed = cudaep.RunError, "walk/body/fetch", "walk", 2
    assert fields(lambda: session.run(None, bad)) == failed
    assert fields(lambda: session.map(None, bad | {"n": [1, 5]}, "n")) == failed
    assert fields(lambda: list(session.steps(bad))) == failed
    assert fields(lambda: session.run(None, GOOD, max_trips=3)) == (cudaep.StoppedError, None, "walk", 3)
    assert fields(lambda: session.run(None, {})) == (cudaep.FeedError, None, None, None)


def test_so_has_one_of_a_model_or_a_device():
    def opening(case):
        return fields(lambda: cudaep.InferenceSession(BAD_FILES[case][0]))

    assert opening("empty") == (cudaep.ModelError, None, None, None)
    assert opening("undefined name") == (cudaep.ModelError, "walk/body/fetch", "walk", None)
    assert opening("unknown operator") == (cudaep.UnsupportedError, "walk/body/fetch", "walk", None)
    assert fields(lambda: cudaep.InferenceSession(lookup(), "gpu")) == (cudaep.DeviceError, None, None, None)
    session = cudaep.InferenceSession(rank_changer(), "cpu", "compiled")
    assert fields(lambda: run(session, n=9, x=[0, 0])) == (cudaep.UnsupportedError, "deepen", "deepen", None)


def test_outgrowing_the_memory_is_a_run_error_in_either_tier(tier):
    session = cudaep.InferenceSession(accumulator(), "cpu", tier, memory_limit=2**20)
    kind, _, loop, _ = fields(lambda: run(session, n=10**6, x=[0, 0, 0]))
    assert (kind, loop) == (cudaep.RunError, "add_up")


def test_so_is_a_feed_that_does_not_fit():
    model, feeds = parse("(float[?] x) => (y) { y = Identity(x) }"), {"x": ramp(10**5)}
    session = cudaep.InferenceSession(model, "sim", "eager", memory_limit=1000)
    assert fields(lambda: session.run(None, feeds))[0] is fields(lambda: session.steps(feeds))[0] is cudaep.RunError


CODES, SPELLED = "é\x1b[2J\r\n\x9b\u202e", r"é\x1b[2J\r\n\x9b\u202e"


def assert_names_are_text(call):
    with pytest.raises(cudaep.Error) as caught:
        call()
    assert SPELLED in str(caught.value)
    assert str(caught.value).isprintable()
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


def test_names_stay_text_when_a_run_fails(tier):
    model = lookup()
    model.graph.node[0].name = CODES
    session = cudaep.InferenceSession(model, "cpu", tier)
    assert_names_are_text(lambda: run(session, **GOOD | {"n": 6}))
    assert_names_are_text(lambda: session.run(None, GOOD, max_trips=2))
    assert_names_are_text(lambda: session.run(None, {CODES: 1}))
    assert_names_are_text(lambda: session.run([CODES], GOOD))


@pytest.mark.parametrize(
    "change",
    [lambda body: body.node[1].input.__setitem__(0, CODES), lambda body: setattr(body.node[1], "op_type", CODES)],
    ids=["value", "operator"],
)
def test_names_stay_text_when_a_model_is_refused(change):
    assert_names_are_text(lambda: cudaep.InferenceSession(damaged(change)))


def test_only_a_compilers_log_keeps_its_lines():
    assert str(DeviceError("failed:\n\x1b[1merror")) == "failed:\n\\x1b[1merror"
    assert str(OutOfMemoryError(f"trip 2 of '{CODES}'")) == f"trip 2 of '{SPELLED}'"


def test_a_missing_file_is_named(tmp_path):
    assert_fails(lambda: cudaep.InferenceSession(tmp_path / "absent.onnx"), "absent.onnx", "No such file")


def test_operands_that_do_not_fit_fail_only_in_the_trip_that_reaches_them(load):
    model = parse(
        """(int64 n, float[2] x, float[3] other) => (float[2] y) {
          [outer] y = Loop(n, , x) <body = g (int64 i, bool c, float[2] v) => (c, w) {
            late = Equal(i, two)
            [choose] w = If(late) <then_branch = t () => (a) { [clash] a = Add(v, other) },
                                   else_branch = e () => (b) { b = Add(v, v) }>
          }>
        }""",
        two=2,
    )
    session, feeds = load(model), {"x": f32(1, 2), "other": ramp(3)}
    assert_fails(lambda: run(session, n=4, **feeds), "outer/", "choose/", "clash' (Add)", "trip 2", "[2]", "[3]")
    assert_same(run(session, n=2, **feeds), [f32(4, 8)])


def test_a_failure_in_nested_loops_names_the_trip_of_each(load):
    model = parse("""(int64 n, float[4] x) => (float[?, ?] y) {
      [rows] y = Loop(n, "") <body = g (int64 i, bool c) => (c, row) {
        [columns] row = Loop(n, "") <body = h (int64 j, bool d) => (d, item) {
          k = Add(i, j)
          [fetch] item = Gather(x, k)
        }>
      }>
    }""")
    session = load(model)
    assert_fails(lambda: run(session, n=3, x=ramp(4)), "fetch' (Gather), trip 2 of 'rows', trip 2 of 'rows/", "4")
    assert_same(run(session, n=2, x=ramp(4)), [f32([1, 2], [2, 3])])
