"""The forms that a model comes in, and files that are not models."""

import io
import random

import numpy as np
import onnx
import onnx_ir
import pytest

from cudaep._errors import Error, ModelError
from cudaep._graph import load
from cudaep._graph.loader import serialized
from tests.graph.models import FUNCTION, assert_refused, parse, returned_constant, with_initializer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4\n"
TEXT_EXTENSIONS = ["onnxtxt", "onnxtext", "json", "onnxjson", "textproto", "txtpb", "prototxt", "pbtxt"]

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")


def varied_model():
    return parse(
        """[decode] y, all = Loop(n, , x) <body = g (int64 i, bool c, float[2] v) => (c, w, v) {
               u = local.f <slope = 0.5> (v)
               w = If(c) <then_branch = t () => (r) { r = Add(u, k) }, else_branch = e () => (x) {}>
           }>
           z = Scan(all) <num_scan_inputs = 1, scan_input_directions = [1], body = s (e) => (e) {}>""",
        "(int64 n, float[2] x) => (float[2] y, float[N, 2] z) <float[2] k = {1, 2}>",
        f"""{FUNCTION} f <slope> (a) => (b) {{
            h = Constant <value = float16[1] {{0}}> ()
            b = Elu <alpha: float = @slope> (a)
        }}""",
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda path: path,
        str,
        lambda path: path.read_bytes(),
        lambda path: bytearray(path.read_bytes()),
        lambda path: memoryview(path.read_bytes()),
        lambda path: io.BytesIO(path.read_bytes()),
        onnx.load,
        onnx_ir.load,
    ],
)
def test_every_form_gives_the_same_model(form, tmp_path):
    onnx.save(varied_model(), tmp_path / "model.onnx")
    graph = load(form(tmp_path / "model.onnx")).graph
    assert [node.op_type for node in graph.walk()] == ["Loop", "Elu", "If", "Add", "Scan"]
    assert [array.tolist() for array in graph.constants.values()] == [[1, 2]]


@pytest.mark.parametrize("extension", [*TEXT_EXTENSIONS, "pb", "anything"])
@pytest.mark.parametrize("is_external", [False, True])
def test_every_format_that_onnx_saves(extension, is_external, tmp_path):
    path, weights = tmp_path / f"model.{extension}", np.float32([1 / 3, 1e-42, -np.inf])
    model = with_initializer(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path, save_as_external_data=is_external, location="w.data", size_threshold=0)
    with path.open("rb") as file:
        assert returned_constant(path).tolist() == returned_constant(file).tolist() == weights.tolist()


@pytest.mark.parametrize("extension", ["onnxtxt", "json", "textproto"])
def test_a_text_format_keeps_bodies_and_functions_and_names_its_faults(extension, tmp_path):
    onnx.save(varied_model(), path := tmp_path / f"model.{extension}")
    assert [node.op_type for node in load(path).graph.walk()] == ["Loop", "Elu", "If", "Add", "Scan"]
    for contents in (path.read_bytes()[:203], b"\xff\xfe", b"? " * 10_000):
        path.write_bytes(contents)
        with pytest.raises(Error, match=f"in the format {extension}, as its extension says") as caught:
            load(path)
        assert len(str(caught.value)) < len(str(path)) + 500
    path.write_text(POINTER)
    assert_refused(path, "Git LFS pointer")


@pytest.mark.parametrize("count", [1, 1000], ids=["shorter than the pointer", "longer"])
@pytest.mark.parametrize("form", [str, onnx_ir.load])
def test_a_pointer_in_place_of_the_weights(count, form, tmp_path):
    model = with_initializer(onnx.numpy_helper.from_array(np.ones(count, np.float32), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    (tmp_path / "w.data").write_text(POINTER)
    assert_refused(form(tmp_path / "model.onnx"), "'w.data' is a Git LFS pointer", "git lfs pull")


def test_onnxruntimes_own_format_is_named(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options, path = onnxruntime.SessionOptions(), tmp_path / "model.ort"
    options.log_severity_level, options.optimized_model_filepath = 4, str(path)
    onnxruntime.InferenceSession(parse("y = Neg(x)").SerializeToString(), options, ["CPUExecutionProvider"])
    for form in (path, path.read_bytes()):
        assert_refused(form, "ORT format (.ort); pass the .onnx file")


def test_a_producers_name_is_not_taken_for_that_format():
    model = parse("y = Neg(x)")
    model.producer_name = "ORTModule"
    assert model.SerializeToString()[4:8] == b"ORTM"
    assert [node.op_type for node in load(model.SerializeToString()).graph.nodes] == ["Neg"]


def test_a_proto_is_left_as_it_was():
    model = varied_model()
    load(model)
    assert model == varied_model()


def test_an_ir_model_is_left_as_it_was_and_shares_no_memory():
    model, weights = onnx_ir.from_proto(varied_model()), np.array([3, 4], np.float32)
    tensor = model.graph.initializers["k"].const_value = onnx_ir.Tensor(weights, name="own_name")
    (constant,) = load(model).graph.constants.values()
    weights[:] = 0
    assert constant.tolist() == [3, 4]
    assert tensor.name == "own_name"
    assert len(model.functions) == 1


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (varied_model().SerializeToString()[:200], "truncated"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
        (b"<!DOCTYPE html><html>Not found</html>", "another format"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04", "zip archive"),
    ],
    ids=["empty", "truncated", "no graph", "html", "lfs", "zip"],
)
def test_files_that_are_not_models(contents, words, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(contents)
    assert_refused(path, f"{path}: expected an ONNX model", words)


def test_things_that_cannot_be_read(tmp_path):
    assert_refused(tmp_path, str(tmp_path), "found a directory")
    assert_refused(tmp_path / "absent.onnx", "absent.onnx: cannot read")
    assert_refused(io.StringIO("text"), "'rb'")
    assert_refused(io.TextIOWrapper(io.BytesIO(b"\xff"), encoding="utf-8"), "'rb'")
    assert_refused(varied_model().graph, "found GraphProto")
    assert_refused(None, "found NoneType")


def test_damaged_bytes_load_or_raise_our_error():
    data, chance = varied_model().SerializeToString(), random.Random(0)
    loaded = refused = 0
    for _ in range(3000):
        damaged = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(data))] = chance.choice([chance.randrange(256), chance.randrange(16)])
        try:
            load(damaged)
            loaded += 1
        except Error:
            refused += 1
    assert loaded and refused


TEXT = '<ir_version: 10, opset_import: ["": 21]>\nnegating (float x) => (float y) { y = Neg(x) }'


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", " "), "\ufeff\r\n" + TEXT.replace("\n", "\r\n")])
def test_a_string_may_be_onnx_s_text(text):
    model = load(text)
    assert (model.source, model.graph.nodes[0].op_type) == ("<text>", "Neg")


def test_faulty_text_is_not_echoed_and_a_file_may_have_an_arrow_in_its_name(tmp_path):
    with pytest.raises(ModelError, match=r"^<text>: expected an ONNX model in the format onnxtxt, but") as caught:
        load(TEXT.replace("Neg(x)", "Neg(x" + "\n" * 99 + " z" * 999))
    assert len(str(caught.value)) < 500
    (path := tmp_path / "a=>b.ONNXTXT").write_text(TEXT)
    assert load(str(path)).source == str(path)


def test_pytorch_s_program_is_a_model():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")
    linear = torch.nn.Linear(600, 500).eval()
    graph = load(torch.onnx.export(linear, (torch.ones(1, 600),), dynamo=True, verbose=False)).graph
    assert any(np.array_equal(x, linear.weight.detach()) for x in graph.constants.values())


def test_a_frameworks_large_tensor_stays_out_of_the_proto():
    class Parameter:
        shape = (512, 512)

        def __array__(self, dtype=None, copy=None):
            return weights.T

    model, weights = onnx_ir.from_onnx_text(TEXT), np.arange(2**18, dtype=np.float32).reshape(512, 512)
    tensor = onnx_ir.Tensor(Parameter(), onnx_ir.DataType.FLOAT)
    model.graph.register_initializer(onnx_ir.Value(name="k", const_value=tensor))
    proto, arrays = serialized(model)
    assert proto.ByteSize() < weights.nbytes
    np.testing.assert_array_equal(*arrays.values(), weights.T)


def test_what_stands_for_a_model_is_asked_for_it():
    proto = onnx.parser.parse_model(TEXT)

    class Program:
        model = onnx_ir.from_proto(proto)
        model_proto = property()

    class Function:
        def to_model_proto(self):
            return proto

    for given in (Program(), Function()):
        assert load(given).graph.nodes[0].op_type == "Neg"
    with pytest.raises(ModelError, match=r"found builtin_function_or_method; export .* cudaep\.jit"):
        load(abs)
