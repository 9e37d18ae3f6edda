"""`cudaep run`, `explain` and `bench` on files."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from cudaep._cli import main
from tests.session.support import FOREVER, accumulator, assert_same, f32, parse, rank_changer

X = f32(10, 20, 30)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(accumulator(), "model.onnx")
    np.save("n.npy", 2)
    np.save("x.npy", X)
    np.save("double.npy", X.astype(">f8"))
    np.savez("named.npz", x=X, n=2)
    np.savez_compressed("ordered.npz", 2, X)
    np.savez("single.npz", anything=X)
    Path("set").mkdir()
    onnx.save_tensor(numpy_helper.from_array(np.array(2)), "set/input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(X), "set/input_1.pb")
    Path("case/test_data_set_0").mkdir(parents=True)
    onnx.save(accumulator(), "case/model.onnx")
    # Names count for more than positions.
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "case/test_data_set_0/input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(np.array(2), "n"), "case/test_data_set_0/input_1.pb")


def saved(*words):
    assert main(["run", *words, "--tier", "eager", "-o", "out.npz"]) == 0
    with np.load("out.npz") as stored:
        return dict(stored)


def failure(capsys, *words):
    assert main(list(words)) == 1
    output, errors = capsys.readouterr()
    (line,) = errors.splitlines()
    assert output == ""
    return line


@pytest.mark.parametrize(
    "words",
    [
        "model.onnx n.npy x.npy",
        "model.onnx named.npz",
        "model.onnx ordered.npz",
        "model.onnx set",
        "model.onnx set/input_1.pb n=set/input_0.pb",
        "model.onnx x=double.npy n=2.0",
        "model.onnx x=single.npz n=named.npz",
        "model.onnx n=7 --device cpu x=[10,20,30] n=2",
        "model.onnx case",
        "case/model.onnx",
        "case",
    ],
)
def test_inputs_in_every_form(words):
    outputs = saved(*words.split())
    assert list(outputs) == ["total", "history"]
    assert_same(outputs["history"], f32([11, 22, 33], [12, 24, 36]))


def test_run_prints_the_outputs_and_the_counts(capsys, device):
    assert main(["run", "model.onnx", "named.npz", "step=[1,1,1]", "--only", "total", "--device", device]) == 0
    name, values, counts = capsys.readouterr().out.splitlines()
    assert (name, values) == ("total: float32[3]", "  [12. 22. 32.]")
    assert counts.startswith(f"On {device}")
    assert "trips=2," in counts
    assert "seed" not in counts


def seed_in(text):
    return re.search(r"seed[= ]([0-9]+)", text)[1]


def test_the_seed_that_a_run_prints_replays_it(capsys, device):
    onnx.save(parse("() => (double[4] y) { y = RandomNormal<shape = [4], dtype = 11>() }"), "model.onnx")
    first = saved("model.onnx", "--device", device)["y"]
    assert_same(saved("model.onnx", "--device", device, "--seed", seed_in(capsys.readouterr().out))["y"], first)
    assert (saved("model.onnx", "--device", device)["y"] != first).all()


@pytest.mark.parametrize("command", ["run", "profile"])
def test_a_failure_gives_the_seed_that_replays_it(capsys, command):
    nodes = "u = RandomUniform<shape = [1], low = 9.0, high = 1e6>()  k = Cast<to = 7>(u)  y = Gather(x, k)"
    onnx.save(parse(f"(float[3] x) => (float[1] y) {{ {nodes} }}"), "model.onnx")
    line = failure(capsys, command, "model.onnx", "x.npy", "--tier", "eager")
    again = failure(capsys, command, "model.onnx", "x.npy", "--tier", "eager", "--seed", seed_in(line))
    assert line == f"{again}; --seed {seed_in(line)} replays this run"


def test_a_nan_that_was_drawn_comes_with_its_seed(capsys):
    onnx.save(parse("() => (float[99] y) { u = RandomNormal<shape = [99]>()  y = Log(u) }"), "model.onnx")
    line = failure(capsys, "run", "model.onnx", "--check-finite")
    assert line.startswith(failure(capsys, "run", "model.onnx", "--check-finite", "--seed", seed_in(line)))


@pytest.mark.parametrize(("word", "seed"), [("0", 0), ("1e3", 1000), (str(2**200 + 1), 2**200 + 1)])
def test_a_profile_takes_a_seed(capsys, word, seed):
    assert main(["profile", "model.onnx", "named.npz", "--tier", "eager", "--seed", word]) == 0
    assert capsys.readouterr().out.endswith(f"seed={seed}\n")


@pytest.mark.parametrize("word", ["-1", "1.5", "true", "nan", "inf", "[1]", "1e999999999", "x"])
def test_what_is_no_seed(capsys, word):
    with pytest.raises(SystemExit):
        main(["run", "model.onnx", f"--seed={word}"])
    assert "expected a whole number, 0 or more" in capsys.readouterr().err


def test_a_conversion_is_announced(capsys):
    saved("model.onnx", "n=1", "x=double.npy")
    assert capsys.readouterr().err == "cudaep: double.npy: the input 'x': converted from float64 to float32\n"


def test_floats_are_rounded_to_a_narrow_type():
    onnx.save(parse("(float8e4m3fn[2] v) => (float[2] y) { y = Cast<to = 1>(v) }"), "model.onnx")
    assert_same(saved("model.onnx", "v=[1,0.3]")["y"], f32(1, 0.3125))


@pytest.mark.filterwarnings("always:cudaep:RuntimeWarning")
def test_maps_are_saved_and_a_warning_is_one_line(capsys):
    pytest.importorskip("onnxruntime")
    model = parse("(float[1, 2] p) => (z) { z = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(p) }")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, "model.onnx")
    assert saved("model.onnx", "p=[[1,2]]") == {"z/0/4": 1, "z/0/5": 2}
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cudaep: warning:")


def test_sequences_and_optionals():
    text = (
        "(seq(float) s, optional(float) o) => (seq(float) t, bool has) { t = Identity(s) has = OptionalHasElement(o)}"
    )
    onnx.save(parse(text), "model.onnx")
    Path("set/input_0.pb").write_bytes(numpy_helper.from_list([X, X[:1]]).SerializeToString())
    Path("set/input_1.pb").write_bytes(onnx.OptionalProto(elem_type=1).SerializeToString())
    np.savez("items.npz", **{"s/1": X[:1], "s/0": X})
    for word in ("set", "items.npz", "s=[[10,20,30],[10]]"):
        outputs = saved("model.onnx", word)
        assert list(outputs) == ["t/0", "t/1", "has"]
        assert_same(list(outputs.values()), [X, X[:1], np.array(False)])


def test_bfloat16_is_read_as_numpy_saves_it_and_written_as_float32():
    onnx.save(parse("(bfloat16[3] v) => (bfloat16[3] file) { file = Neg(v) }"), "model.onnx")
    np.save("any.npy", X.astype(ml_dtypes.bfloat16))
    assert_same(saved("model.onnx", "any.npy")["file"], -X)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("n=2", "no feed for the input 'x'"),
        ("m=2", "no input 'm'; its inputs are 'n', 'x', 'step'"),
        ("n=2.5", "expected values that fit int64, found 2.5"),
        ("x=[1e300,0,0]", "expected values that fit float32, found 1e+300"),
        ("n=2 x=[1,2]", "expected float32[3], found float32[2]"),
        ("x=absent.npy", "'absent.npy' is neither"),
        ("x=null", "expected float32, found object"),
        ("absent.npy", "absent.npy: cannot read it: No such file"),
        ("double.npy", "which input is it?"),
        ("single.npz", "no input 'anything'"),
        ("x=ordered.npz", "expected one array, or one named 'x'"),
        ("model.onnx", "expected a file that numpy.save"),
        ("named.npz -o named.npz", "would overwrite an input"),
        ("named.npz -o absent/out.npz", "expected a folder absent"),
        ("named.npz -o model.onnx", "expected the name of a .npz file"),
        ("named.npz --only sum", "no output 'sum'"),
        ("named.npz --max-trips 1", "max_trips"),
        ("named.npz x=[NaN,0,0] --check-finite", "NaN"),
    ],
)
def test_a_bad_argument_is_one_line(capsys, words, expected):
    assert expected in failure(capsys, "run", "model.onnx", "--tier", "eager", *words.split())


@pytest.mark.parametrize("name", ["model.onnx", "x.npy", "named.npz", "ordered.npz", "set/input_1.pb"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.9])
def test_a_truncated_file_is_named(capsys, name, kept):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(kept * len(data))])
    assert failure(capsys, "run", "model.onnx", name).startswith(f"cudaep: error: {name}: ")


def test_pickled_objects_are_not_loaded(capsys):
    np.save("x.npy", {"x": X})
    assert "pickled objects" in failure(capsys, "run", "model.onnx", "x.npy")


@pytest.mark.parametrize("command", ["run", "explain"])
def test_names_cannot_steer_the_terminal(capsys, command):
    model = accumulator()
    model.graph.output[0].name = model.graph.node[0].output[0] = model.graph.node[0].name = "a\x1b[2Jb"
    onnx.save(model, "model.onnx")
    assert main([command, "model.onnx", "named.npz", "--tier", "eager"]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert r"a\x1b[2Jb" in output


def test_explain_with_and_without_inputs(capsys):
    onnx.save(rank_changer(), "model.onnx")
    assert main(["explain", "model.onnx"]) == 0
    output = capsys.readouterr().out
    assert "  x: tensor(float)[2]\n" in output
    assert "'deepen': eager, going by types and shapes alone" in output
    assert main(["explain", "model.onnx", "n=2", "x=[1,2]"]) == 0
    assert "'v' changes its type or rank" in capsys.readouterr().out


def test_explain_gives_the_source_and_runs_nothing(capsys):
    assert main(["explain", "model.onnx", "named.npz", f"n={FOREVER}", "--source"]) == 0
    output = capsys.readouterr().out
    assert "'add_up': compiled" in output
    assert "cudaep_program" in output


def test_profile_prints_a_table_and_writes_a_trace(capsys, device):
    for _ in range(2):  # The second time replaces the trace.
        assert main(["profile", "model.onnx", "named.npz", "--device", device, "--trace", "trace.json"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"model.onnx on {device}")
    assert "2 trips" in output
    assert "add_up" in output
    assert ("Share" in output) == (device != "sim")
    assert "first run" not in output
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "add_up" in [event.get("args", {}).get("loop") for event in events]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--trace x.npy", "would overwrite a file that is no trace"),
        ("--trace model.onnx", "would overwrite an input"),
        ("--trace set", "found a folder"),
        ("--trace absent/trace.json", "expected a folder absent"),
        (f"n={FOREVER} --max-trips 1e3", "max_trips=1000"),
    ],
)
def test_a_profile_that_is_refused(capsys, words, expected):
    assert expected in failure(capsys, "profile", "model.onnx", "named.npz", "--tier", "eager", *words.split())
    assert_same(np.load("x.npy"), X)
