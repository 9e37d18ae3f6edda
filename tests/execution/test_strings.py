"""Strings in loops, branches and sequences, held against onnxruntime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import cudaep
from tests.session.support import assert_fails, assert_same, parse, ramp

pytestmark = pytest.mark.filterwarnings("ignore:cudaep runs")


def words(*shape):
    return np.array([f"é{k}" for k in range(np.prod(shape, dtype=int))], object).reshape(shape)


def assert_as_onnxruntime(model, device, *runs, **options):
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    session = cudaep.InferenceSession(model, device, **options)
    for feeds in runs:
        assert_same(session.run(None, feeds), oracle.run(None, feeds))


def scan(attributes="", row="[A, B]", numbers="[A, B]"):
    return parse(
        f"""(string[] first, string[] text, float[] x) => (string[] last, string[] seen, float[] negated) {{
          last, seen, negated = Scan(first, text, x) <num_scan_inputs = 2, {attributes}
            body = g (previous, word, v) => (string{row} latest, string{row} shown, float{numbers} w) {{
              shown = StringConcat(previous, word)  latest = Identity(word)  w = Neg(v)
          }}>
        }}"""
    )


@pytest.mark.parametrize(
    ("attributes", "row"),
    [
        ("", (3, 4)),
        ("scan_input_directions = [1, 0], scan_output_directions = [1, 1],", (3, 4)),
        ("scan_input_axes = [1, -2], scan_output_axes = [2, 1],", (2, 4)),
        ("scan_input_axes = [-1, 2], scan_input_directions = [1, 1], scan_output_axes = [-2, 0],", (2, 3)),
    ],
)
def test_a_scan_carries_reads_and_gives_strings(device, attributes, row):
    feeds = {"first": words(*row), "text": words(2, 3, 4), "x": ramp(2, 3, 4)}
    assert_as_onnxruntime(scan(attributes), device, feeds)


def test_a_scan_over_a_vector_sees_scalars_and_can_be_followed():
    feeds = {"first": words(), "text": words(2), "x": ramp(2)}
    assert_as_onnxruntime(scan("", "", ""), "cpu", feeds)
    session = cudaep.InferenceSession(scan("", "", ""), "cpu")
    assert [step.values["previous"].item() for step in session.steps(feeds)] == ["é0", "é1"]
    assert session.run(["seen"], feeds, check_finite=True)[0].tolist() == ["é0é0", "é0é1"]


def test_a_scan_over_no_strings(device):
    feeds = {"first": words(3), "text": words(3, 0), "x": ramp(0, 2)}
    session = cudaep.InferenceSession(
        scan("scan_input_axes = [1, 0], scan_output_axes = [1, 0],", "[A]", "[B]"), device
    )
    assert_same(session.run(None, feeds), [words(3), words(3, 0), ramp(0, 2)])


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_the_scan_of_opset_8_reads_and_gives_strings(lengths):
    model = parse(
        f"""(string[2] first, string[2, 3] text) => (string[2] last, string[2, 3] all) {{
          last, all = Scan("{lengths}", first, text) <num_scan_inputs = 1, directions = [1],
            body = g (string old, string word) => (string new, string row) {{
              new = Identity(word)  row = Identity(old)
          }}>
        }}""",
        opset=8,
        lengths=[3, 2],
    )
    last, rows = cudaep.InferenceSession(model, "cpu").run(None, {"first": ["x", "y"], "text": words(2, 3)})
    assert last.tolist() == ["é0", "é3"]
    assert rows.tolist() == [["x", "é2", "é1"], ["y", "é4", ""] if lengths else ["y", "é5", "é4"]]


UNDECLARED = """(int64 n, bool flag, string[4, 2] table, float[3] x) => (a, b, d, e, f) {
  a, b, d, e, f = Loop(n, yes) <body = g (int64 i, bool c) => (bool more, row, number, same, wide, chosen) {
    more = Identity(c)
    row = Gather(table, i)
    number = Cast<to = 8>(x)
    mark = Constant<value_string = "é2">()
    same = Equal(row, mark)
    wide = Unsqueeze(x, front)
    chosen = If(flag) <then_branch = t () => (p) { p = Identity(mark) },
                       else_branch = e () => (q) { q = Cast<to = 8>(i) }>
  }>
}"""


def test_a_loop_gives_strings_after_any_number_of_trips_with_no_types_declared(device):
    rest = {"table": words(4, 2), "x": ramp(3)}
    runs = [{"n": np.array(n), "flag": np.array(n == 1), **rest} for n in (0, 1, 3)]
    assert_as_onnxruntime(parse(UNDECLARED, yes=True, front=[0]), device, *runs)


def test_nested_loops_give_strings(device):
    model = parse(
        """(int64 n, int64 m) => (string[N, M] y) {
          y = Loop(n, yes) <body = g (int64 i, bool c) => (bool d, row) {
            d = Identity(c)
            row = Loop(m, yes) <body = h (int64 j, bool e) => (bool f, word) {
              f = Identity(e)  k = Mul(i, j)  word = Cast<to = 8>(k)
            }>
          }>
        }""",
        yes=True,
    )
    assert_as_onnxruntime(model, device, *({"n": np.array(n), "m": np.array(m)} for n, m in ((2, 3), (2, 0), (0, 2))))


def test_a_string_that_changes_its_shape_is_named():
    grows = "{ w = Concat<axis = 0>(v, v) }"
    loop = parse(
        f"(string[1] x) => (y, z) {{ y, z = Loop(two, , x) <body = g (i, c, v) => (c, w, w) {grows}> }}", two=2
    )
    session = cudaep.InferenceSession(loop, "cpu")
    assert_fails(lambda: session.run(None, {"x": ["a"]}), "trip 1", "'w' was object[2]", "object[4]")
    model = parse(f"(string[1] x) => (y) {{ y = Scan(x, x) <num_scan_inputs = 1, body = g (v, u) => (w) {grows}> }}")
    session = cudaep.InferenceSession(model, "cpu")
    assert_fails(lambda: session.run(None, {"x": ["a"]}), "the state 'v' to have shape [1], found [2]")


def test_sequence_map_to_from_and_between_strings(device):
    model = parse(
        """(seq(string[N]) texts, seq(float[M]) xs, string mark) => (seq(string) a, seq(int64) b, seq(string) c) {
          a, b = SequenceMap(texts, mark) <body = g (string[N] w, string m) => (string[N] o, int64 size) {
            o = StringConcat(w, m)  size = Size(w)
          }>
          c = SequenceMap(xs) <body = h (float[M] v) => (string[M] t) { t = Cast<to = 8>(v) }>
        }"""
    )
    feeds = {"texts": [words(2), words(0), words(3)], "xs": [ramp(1), ramp(2)], "mark": words()}
    assert_as_onnxruntime(model, device, feeds)
    assert cudaep.InferenceSession(model, device).run(None, {**feeds, "texts": [], "xs": []}) == [[], [], []]


EDITING = """(seq(string[N]) texts, string[2] extra, int64 at) => (seq(string) edited, string[M] item, int64 count) {
  none = SequenceEmpty<dtype = 8>()
  one = SequenceInsert(none, extra)
  only = SequenceAt(one, zero)
  longer = SequenceInsert(texts, only, at)
  edited = SequenceErase(longer)
  item = SequenceAt(texts, at)
  count = SequenceLength(longer)
}"""


def test_sequences_of_strings_are_edited_without_the_fallback(device):
    runs = [{"texts": [words(1), words(3)], "extra": words(2), "at": np.array(at)} for at in (0, 1, -2)]
    assert_as_onnxruntime(parse(EDITING, zero=0), device, *runs, fallback=False)


def test_bad_edits_of_a_sequence_of_strings():
    session = cudaep.InferenceSession(parse(EDITING, zero=0), "cpu")
    assert_fails(lambda: session.run(None, {"texts": [words(1)], "extra": words(2), "at": 2}), "SequenceInsert", "2")
    session = cudaep.InferenceSession(parse("(seq(string) s, float x) => (y) { y = SequenceInsert(s, x) }"), "cpu")
    assert_fails(lambda: session.run(None, {"s": [], "x": 1}), "cannot put float32[] into seq(tensor(string))")


@pytest.mark.parametrize("trips", [0, 3])
def test_a_scan_reads_and_gives_a_narrow_type(device, trips):
    model = parse(
        """(float8e4m3fn[T, 2] x) => (float8e4m3fn[T, 2] y) {
          y = Scan(x) <num_scan_inputs = 1, body = g (v) => (w) {
            f = Cast<to = 1>(v)  n = Neg(f)  w = Cast<to = 17>(n)
          }>
        }"""
    )
    x = ramp(trips, 2).astype(ml_dtypes.float8_e4m3fn)
    assert_same(cudaep.InferenceSession(model, device).run(None, {"x": x}), [-x])
