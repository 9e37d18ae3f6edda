"""Operators that cudaep lacks, on onnxruntime."""

import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import cudaep
from cudaep import _ops
from cudaep._graph import Graph, Node
from tests.ops.one_node import floats


def parse(graph):
    imports = '["": 21, "com.microsoft": 1, "ai.onnx.ml": 3, "nobody": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> main {graph}")


def opened(model, *words, **options):
    with pytest.warns(RuntimeWarning, match="onnxruntime's CPU provider") as caught:
        session = cudaep.InferenceSession(model, **options)
    (warning,) = caught
    assert warning.filename == __file__
    assert [word for word in words if word not in str(warning.message)] == []
    return session


def assert_as_onnxruntime(session, model, feeds):
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert [(x.name, x.type) for x in session.get_outputs()] == [(x.name, x.type) for x in oracle.get_outputs()]
    for found, expected in zip(cudaep.asnumpy(session.run(None, feeds)), oracle.run(None, feeds), strict=True):
        assert type(found) is type(expected)
        if isinstance(found, np.ndarray) and found.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_equal(found, expected)


CLASSIFIER = """(float[n, 2] x) => (string[n] label, seq(map(string, float)) odds) {
  doubled = Add(x, x)
  best, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.0, 0.5],
    classlabels_strings = ["cat", "hùnd"], post_transform = "SOFTMAX"> (doubled)
  odds = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "hùnd"]> (scores)
  label = Identity(best)
}"""

CONTRIB_IN_A_LOOP = """(int64 n, float[3, 4] x) => (float[3, 4] y, float[T, 3, 4] all, float[3, 4] z)
  <float[4, 4] points = {1, 0, -1, 2, 0, 0, 1, 1, 2, 0, 0, 0, -1, -1, 0, 1}> {
  [mixed] y, all = Loop(n, , x) <body = g (int64 i, bool c, float[3, 4] v) => (bool d, float[3, 4] w, float[3, 4] r) {
    d = Identity(c)  t = Tanh(v)  [apart] u = com.microsoft.CDist(t, points)  w = Add(u, v)  r = Neg(w)
  }>
  [pure] z = Loop(n, , y) <body = h (int64 j, bool e, float[3, 4] a) => (bool f, float[3, 4] b) {
    f = Identity(e)  b = Add(a, x)
  }>
}"""


@pytest.mark.parametrize("tier", ["auto", "compiled"])
def test_a_classifier_gives_strings_and_a_sequence_of_maps(device, tier):
    model = parse(CLASSIFIER)
    session = opened(model, "ai.onnx.ml.LinearClassifier, ai.onnx.ml.ZipMap", device=device, tier=tier)
    for rows in (5, 2):
        assert_as_onnxruntime(session, model, {"x": floats(rows, 2)})


def test_the_warning_and_the_counters_tell_the_copies():
    session = opened(parse(CLASSIFIER), "copies its inputs to the host and its outputs back", device="sim")
    session.run(None, {"x": floats(5, 2)})
    assert (session.last_run.host_syncs, session.last_run.bytes_to_host, session.last_run.bytes_to_device) == (
        1,
        40,
        40,
    )


def test_a_contrib_operator_makes_its_own_loop_eager_and_no_other(device):
    model = parse(CONTRIB_IN_A_LOOP)
    session = opened(model, "com.microsoft.CDist", device=device)
    assert_as_onnxruntime(session, model, {"n": np.array(3), "x": floats(3, 4)})
    assert (
        "'mixed': eager, because node 'mixed/body/apart' (CDist): cudaep lacks com.microsoft.CDist" in session.explain()
    )
    assert "'pure': compiled" in session.explain()
    assert session.run(["all"], {"n": 0, "x": floats(3, 4)})[0].shape == (0, 3, 4)
    with pytest.raises(cudaep.Error, match=r"'mixed' cannot be compiled.*CDist"):
        opened(model, device=device, tier="compiled").run(None, {"n": 3, "x": floats(3, 4)})


STRINGS = """(string[n] words, int64 times) => (string[m] y, float[n] hits, int64[1] size, seq(string) parts)
  <string[1] mark = {"!"}, string[1] wanted = {"b"}> {
  same = Equal(words, wanted)  hits = Cast<to = 1>(same)  size = Shape(words)
  y = Loop(times, , words) <body = g (int64 i, bool c, string[k] v) => (bool d, string[l] w) {
    d = Identity(c)  number = Cast<to = 8>(i)  longer = StringConcat(v, number)  w = Concat<axis = 0>(longer, mark)
  }>
  none = SequenceEmpty<dtype = 8>()  parts = SequenceInsert(none, y)
}"""


@pytest.mark.filterwarnings("ignore:cudaep runs")
@pytest.mark.parametrize("times", [0, 3])
def test_strings_pass_through_standard_operators_and_loops(device, times):
    model = parse(STRINGS)
    session = opened(model, "Cast, Concat, Equal, Shape, StringConcat", device=device)
    assert_as_onnxruntime(session, model, {"words": np.array(["a", "b", "é"], object), "times": np.array(times)})


@pytest.mark.filterwarnings("ignore:cudaep runs")
def test_strings_can_be_followed_step_by_step_and_pass_the_check_for_nan():
    session, feeds = cudaep.InferenceSession(parse(STRINGS)), {"words": ["a"], "times": 2}
    assert [step.values["v"].tolist() for step in session.steps(feeds)] == [["a0", "!"], ["a01", "!1", "!"]]
    assert session.run(["y"], feeds, check_finite=True)[0].tolist() == ["a01", "!1", "!"]


@pytest.mark.parametrize(
    "feed", [["a", "é"], np.array(["a", "é"]), np.array([b"a", "é".encode()]), ("a", np.str_("é"))]
)
def test_strings_are_fed_in_any_form_and_come_back_as_a_copy(feed):
    session = cudaep.InferenceSession(parse("(string[2] x) => (string[2] y) { y = Identity(x) }"), fallback=False)
    (y,) = session.run(None, {"x": feed})
    assert (y.dtype, y.tolist()) == (object, ["a", "é"])


@pytest.mark.parametrize(
    ("declared", "feed", "words"),
    [
        ("string[2]", [1, 2], "found an element of type int"),
        ("string[2]", ["a"], r"of shape \[2\], found \[1\]"),
        ("string[1]", [b"\xff"], "can't decode"),
        ("map(string, float)", [1.0], "no dict"),
        ("seq(string[1])", "a", "no list"),
        ("int4[1]", [1], r"astype\(ml_dtypes.int4\)"),
    ],
)
def test_bad_feeds_for_the_host(declared, feed, words):
    session = cudaep.InferenceSession(parse(f"({declared} x) => (y) {{ y = Identity(x) }}"))
    with pytest.raises(cudaep.Error, match=f"the input 'x': expected .*{words}"):
        session.run(None, {"x": feed})


def test_a_map_is_fed_as_a_dict(device):
    model = parse(
        """(map(string, float) x) => (float[1, 2] y) {
          row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)  y = Neg(row) }"""
    )
    assert_as_onnxruntime(opened(model, device=device), model, {"x": {"b": 2.0}})


def test_constant_operands_stay_with_onnxruntime_but_an_overridable_one_is_fed():
    model = parse(
        """(float[1, 4] x, float[1, 4] b) => (float[1, 1] y) <float[1, 4] b = {1, 2, 3, 4}> {
          y = com.microsoft.CDist(x, b) }"""
    )
    session = opened(model, device="sim")
    for feeds in ({"x": floats(1, 4)}, {"x": floats(1, 4), "b": -floats(1, 4)}):
        assert_as_onnxruntime(session, model, feeds)


def test_a_tensor_attribute_in_external_data_is_read_from_the_model_s_folder(tmp_path, monkeypatch):
    graph = """(int64[2] x) => (float[2] y) {
      y = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], default_tensor = float[1] {0}>(x) }"""
    for folder, values in (("model", [10, 20]), ("elsewhere", [-1, -1])):
        model = parse(graph)
        model.opset_import[2].version = 4
        tensor = onnx.numpy_helper.from_array(np.float32(values), "values")
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("values_tensor", tensor))
        (tmp_path / folder).mkdir()
        options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
        onnx.save(model, tmp_path / folder / "m.onnx", save_as_external_data=True, **options)
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cudaep.asnumpy(opened(tmp_path / "model" / "m.onnx").run(None, {"x": [2, 1]})[0]).tolist() == [20, 10]


LACKING = """(float[4] x, string[1] s) => (y) {
  [one] a = com.microsoft.Trilu(x)  [two] b = nobody.Knows(a)  [three] t = Size(s)
  y = If(b) <then_branch = t () => (p) { [four] p = nobody.Cares(a) }, else_branch = e () => (q) { q = Neg(a) }>
}"""
ALL_LACKING = "Size on tensor(string) (node 'three'), com.microsoft.Trilu at opset 1 (node 'one'), "
UNKNOWN = "nobody.Cares at opset 1 (node 'If#3/then_branch/four'), nobody.Knows at opset 1 (node 'two'); "


def refusal(**options):
    with pytest.raises(cudaep.Error) as caught:
        cudaep.InferenceSession(parse(LACKING), **options)
    return str(caught.value).partition("these operators are not supported: ")[2]


def test_the_refusal_lists_every_operator_at_once(monkeypatch):
    assert refusal() == UNKNOWN + "onnxruntime lacks them too"
    assert refusal(fallback=False).startswith(ALL_LACKING + UNKNOWN + "fallback=False forbids")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert refusal().startswith(ALL_LACKING + UNKNOWN + "with onnxruntime installed")


def test_forbidding_holds_for_what_shows_only_in_a_run():
    model = parse(
        """(int64 n, string[1] s) => (y) {
          t = Loop(n, , s) <body = g (i, c, v) => (c, v) {}>  [late] y = Shape(t) }"""
    )
    with pytest.raises(cudaep.Error, match=r"'late'.*tensor\(string\); fallback=False forbids"):
        cudaep.InferenceSession(model, fallback=False).run(None, {"n": 1, "s": ["a"]})
    with pytest.warns(RuntimeWarning, match="cudaep runs Shape on onnxruntime"):
        assert cudaep.asnumpy(cudaep.InferenceSession(model).run(None, {"n": 1, "s": ["a"]})[0]) == [1]


def test_a_failure_in_onnxruntime_names_the_node_and_the_trip(device):
    model = parse(CONTRIB_IN_A_LOOP.replace("float[4, 4] points", "float[2, 8] points"))
    with pytest.raises(cudaep.Error, match=r"'mixed/body/apart' \(CDist\), trip 0 of 'mixed': onnxruntime"):
        opened(model, device=device).run(None, {"n": 3, "x": floats(3, 4)})


@pytest.mark.parametrize(
    ("op_type", "domain", "opset", "expected"),
    [
        ("Add", "", 7, True),
        ("Add", "", 6, False),
        ("Loop", "", 21, True),
        ("SequenceMap", "", 17, True),
        ("SequenceMap", "", 16, False),
        ("Gelu", "com.microsoft", 1, True),
        ("CDist", "com.microsoft", 1, False),
        ("ZipMap", "ai.onnx.ml", 1, False),
    ],
)
def test_what_cudaep_runs_by_itself(op_type, domain, opset, expected):
    graph = Graph((), (), (Node(op_type, domain, opset, "", (), ()),))
    assert (not _ops.lacks(graph)) is expected
