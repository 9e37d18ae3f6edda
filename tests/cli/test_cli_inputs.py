"""Which input, and which item of a sequence, the command line gives each value to."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from cudaep._cli import main
from tests.session.support import f32, parse

TOP, ODD = 2**64 - 1, 2**53 + 1
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()


def echo(*inputs):
    """Save a model that returns its inputs, each given as a type and a name, as y0, y1 and so on."""
    nodes = " ".join(f"y{k} = Identity({x.split()[-1]})" for k, x in enumerate(inputs))
    outputs = ", ".join(f"y{k}" for k in range(len(inputs)))
    onnx.save(parse(f"({', '.join(inputs)}) => ({outputs}) {{ {nodes} }}"), "model.onnx")


def floats(names):
    echo(*(f"float {name}" for name in names))


def fed(*words):
    """What the model was given, in the order of its inputs and their items."""
    assert main(["run", "model.onnx", *words, "--device", "cpu", "-o", "out.npz"]) == 0
    with np.load("out.npz") as stored:
        return [array.tolist() for array in stored.values()]


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        assert main(["run", "model.onnx", *words, "--device", "cpu"]) == 1
        return capsys.readouterr().err

    return refusal


def save_proto(path, value, name=None):
    onnx.save_tensor(numpy_helper.from_array(np.array(value, np.float32), name), path)


def save_archive(arrays):
    np.savez("a.npz", **{key: np.float32(value) for key, value in arrays.items()})


@pytest.mark.parametrize(
    ("declared", "text", "expected"),
    [
        ("uint64", f"{TOP}", [TOP]),
        ("uint64[2, 1]", f"[[{TOP}],[{ODD}]]", [[[TOP], [ODD]]]),
        ("int64[3]", f"[{ODD},1.0,true]", [[ODD, 1, 1]]),
        ("int64[2]", f"[{ODD}.0,1.234567890123456789e18]", [[ODD, 1234567890123456789]]),
        ("seq(uint64[N])", f"[[{TOP},{ODD}],[]]", [[TOP, ODD], []]),
        ("double[2]", f"[{2**70},0.1]", [[2**70, 0.1]]),
        ("int4[2]", "[-8,7.0]", [[-8, 7]]),
        ("float", "-inf", [-np.inf]),
        ("string[2]", '["a","b"]', [["a", "b"]]),
        ("string[2]", r"""['a, b', "\"]\u00e9"]""", [["a, b", '"]\u00e9']]),
        ("string", "two words, 1", ["two words, 1"]),
        ("double", ".01", [0.01]),
        ("double[N]", "[5.,+1,1e-3,-.5,1_000,1.E+2,1/8,\N{MINUS SIGN}2]", [[5, 1, 1e-3, -0.5, 1000, 100, 0.125, -2]]),
        ("float[N]", "[inf,+Inf,-Infinity,True]", [[np.inf, np.inf, -np.inf, 1]]),
        ("int64[N]", "[+1, 1_000, 1e6, 5., 0x10, 007, 10/2]", [[1, 1000, 10**6, 5, 16, 7, 5]]),
        ("bool[N]", "[True,false,TRUE,0]", [[True, False, True, False]]),
        ("double[2, 2]", " [[1. 2.]\n [3.  .5]] ", [[[1, 2], [3, 0.5]]]),
        ("double[2, 1]", "((1,), (2,),)", [[[1], [2]]]),
        ("double[3]", "[1,0,0.5]", [[1, 0, 0.5]]),
    ],
)
def test_values_arrive_exactly(declared, text, expected):
    echo(f"{declared} x")
    assert fed(f"x={text}") == expected


@pytest.mark.parametrize("text", ["nan", "NaN", "[nan]", "-nan"])
def test_nan_in_any_spelling(text):
    echo("float[1] x")
    assert np.isnan(fed(f"x={text}")).all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, "a number without commas") for text in ("0,5", "1,000", "[1,000]", "[0,01]")),
        *((text, "is neither") for text in ("", "1 2", "1]", "[1)", "1.2.3", "1/0", "0x", "nan7", "__import__('os')")),
        ("[1,", "put a list that has spaces in quotes"),
        ("[1,,2]", "no value before it"),
        ("1e999", "too large"),
        ('["1.5"]', "expected float64, found strings"),
        ("[[1],2]", "inhomogeneous"),
        pytest.param("[" * 5000 + "]" * 5000, "'x'", id="deep"),
    ],
)
def test_what_is_no_number(refusal, text, expected):
    echo("double[N] x")
    assert expected in refusal(f"x={text}")


def test_only_an_array_file_can_take_the_name_of_a_number():
    floats(["a", "b", "c"])
    Path("0.5").mkdir()
    Path("1").write_text("a log")
    with open("2", "wb") as file:
        np.save(file, np.float32(7))
    assert fed("a=0.5", "b=1", "c=2") == [0.5, 1, 7]


def test_an_absent_file_is_no_string(refusal):
    echo("string x")
    assert "'words.npy' is neither" in refusal("x=words.npy")


@pytest.mark.parametrize("text", [f"{ODD}.5", f"{2**63}", f"{-(2**63) - 1}", "1e999999999", "1e-999999999", "NaN"])
def test_a_value_that_is_no_int64(refusal, text):
    echo("int64 x")
    assert "'x': expected values that fit int64" in refusal(f"x={text}")


@pytest.mark.parametrize("value", [np.float64(2**63), np.uint64(2**63), np.float16("inf"), np.float32(0.5)], ids=repr)
def test_a_file_that_holds_no_int64(refusal, value):
    echo("int64 x")
    np.save("x.npy", value)
    assert "x.npy: the input 'x': expected values that fit int64" in refusal("x.npy")


@pytest.mark.parametrize("key", ["s/{}", "s/{:03}", "arr_{}", "{}", "history/{}"])
def test_items_go_by_their_numbers(key):
    echo("seq(float) s")
    save_archive({key.format(k): k for k in sorted(range(12), key=str)})
    assert fed("s=a.npz") == list(range(12))


def test_a_sequence_takes_only_its_own_items():
    echo("seq(float) s")
    save_archive({"loss": 9, "s/1": 1, "ss/0": 9, "arr_0": 9, "s/0": 0, "s/0/0": 9})
    assert fed("s=a.npz") == [0, 1]


@pytest.mark.parametrize(
    ("keys", "word", "expected"),
    [
        ("s/0 s/2", "s=a.npz", "found 's/2' but no 's/1'"),
        ("s/0 s/2", "a.npz", "found 's/2' but no 's/1'"),
        ("s/1 s/2", "s=a.npz", "no 's/0'"),
        ("arr_0 arr_2", "s=a.npz", "no 'arr_1'"),
        ("s/0 s/1 s/01", "s=a.npz", "expected one item 1"),
        ("loss", "s=a.npz", "found 'loss'"),
        ("first second", "s=a.npz", "as 's/0', 's/1'"),
        ("arr_0 arr_1 loss", "s=a.npz", "as 's/0', 's/1'"),
        ("t/0 u/1", "s=a.npz", "as 's/0', 's/1'"),
        ("w w0", "s=a.npz", "as 's/0', 's/1'"),
        ("s/0 loss", "a.npz", "no input 'loss'"),
        ("s/0", "s=2", "expected a list of items"),
    ],
)
def test_no_item_is_guessed(refusal, keys, word, expected):
    echo("seq(float) s")
    save_archive(dict.fromkeys(keys.split(), 1))
    assert expected in refusal(word)


@pytest.mark.parametrize(
    "names",
    [["input_1"], ["input_1", "input_2"], ["input_1", "input_0"], [f"input_{k}" for k in range(12, 0, -1)]],
    ids=lambda names: f"{len(names)} up to {names[-1]}",
)
def test_nameless_test_data_goes_by_position(names):
    floats(names)
    for k in range(len(names)):
        save_proto(f"set/input_{k}.pb", k)
    assert fed("set") == fed(*map(str, sorted(Path("set").iterdir()))) == list(range(len(names)))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("input_1 input_2", "input_0 input_1"),
        ("input_1 input_2", "input_1 input_2"),
        ("input_1 input_0", "input_1 input_0"),
        ("a input_2 input_1", "input_0 input_1 input_2"),
        ("arr_1 arr_2", "arr_0 arr_1"),
        ("a input_1 b", "arr_0 input_1 b"),
    ],
)
def test_numbered_arrays_are_all_names_or_all_positions(names, labels):
    floats(names.split())
    arrays = {label: k for k, label in enumerate(labels.split())}
    save_archive(arrays)
    for label, k in arrays.items():
        np.save(f"set/{label}.npy", np.float32(k))
    assert fed("a.npz") == fed("set") == fed(*(f"set/{x}.npy" for x in sorted(arrays))) == list(arrays.values())


def test_names_and_positions_that_disagree(refusal):
    floats(["a", "b", "input_1"])
    save_archive({"input_1": 1, "input_2": 2})
    assert "names or positions" in refusal("a=0", "b=0", "a.npz")


def test_a_gap_in_test_data_moves_nothing_up(refusal):
    floats(["input_1", "input_2", "input_3"])
    save_proto("set/input_0.pb", 0)
    save_proto("set/input_2.pb", 2)
    assert "no feed for the input 'input_2'" in refusal("set")
    assert fed("set", "input_2=1") == [0, 1, 2]
    save_proto("set/input_3.pb", 3)
    assert "'input_3' counts from 0" in refusal("set")


def test_two_values_for_one_input(refusal):
    floats(["a", "b"])
    save_archive({"arr_0": 0, "a": 1, "b": 2})
    assert "one value for the input 'a', found 'arr_0' and 'a'" in refusal("a.npz")
    save_proto("set/input_0.pb", 0, "b")
    save_proto("set/input_1.pb", 1)
    assert "one value for the input 'b', found 'input_0.pb' and 'input_1.pb'" in refusal("set", "a=5")


def test_a_folder_may_hold_a_value_in_both_formats():
    floats(["a"])
    save_proto("set/input_0.pb", 4)
    np.save("set/input_0.npy", np.float32(4))
    assert fed("set") == [4]


def test_named_test_data_of_two_kinds_in_another_order(refusal):
    echo("seq(float[N]) s", "float x")
    save_proto("set/input_0.pb", 3, "x")
    Path("set/input_1.pb").write_bytes(numpy_helper.from_list([f32(1), f32(2)], "s").SerializeToString())
    assert fed("set") == [[1], [2], 3]
    assert "holds no SequenceProto" in refusal("set", "s=set/input_0.pb")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "input_0.pb"])
def test_a_pointer_in_place_of_a_feed(refusal, name):
    floats(["x"])
    Path(name).write_text(POINTER)
    assert "Git LFS pointer" in refusal(name)
    assert "Git LFS pointer" in refusal(f"x={name}")


@pytest.mark.parametrize("declared", ["float", "seq(float)"])
def test_external_data_of_test_data(refusal, declared):
    echo(f"{declared} x")
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="x.data")
    tensor.external_data.add(key="length", value="4")
    proto = tensor if declared == "float" else onnx.SequenceProto(elem_type=1, tensor_values=[tensor])
    Path("set/input_0.pb").write_bytes(proto.SerializeToString())
    f32(7).tofile("set/x.data")
    assert fed("set") == [7]
    Path("set/x.data").write_text(POINTER)
    assert "'x.data' is a Git LFS pointer" in refusal("set")


def test_the_notice_of_a_conversion_cannot_steer_the_terminal(capsys):
    floats(["x"])
    model = onnx.load("model.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2J"
    onnx.save(model, "model.onnx")
    np.save("x.npy", 1.0)
    assert fed("x.npy") == [1]
    assert capsys.readouterr().err == "cudaep: x.npy: the input '\\x1b[2J': converted from float64 to float32\n"
