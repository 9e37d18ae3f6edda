"""Large models: weights that are read past protobuf, and external data that is mapped."""

import copy
import gc
import io
import os
import pickle
import tracemalloc
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import cudaep
from cudaep._errors import Error, ModelError
from cudaep._graph import external, load, loader, wire
from tests.compiler.support import assert_close, count_translations, noise
from tests.graph.models import FUNCTION, assert_refused, parse, with_initializer
from tests.session.support import assert_fails, assert_same, run

COUNT = 40_001
TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, np.bool_]
NARROW_TYPES = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn]


def _values(dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 2 if dtype is np.bool_ else 8, COUNT).astype(dtype)


def _with_weights_everywhere():
    """A model of over a MiB, and its outputs."""
    model = parse(
        """constant = Constant <value = float[1] {0}> ()
           called = local.f()
           by_default = local.g()
           chosen = If(c) <then_branch = t () => (inner) <float[1] inner = {0}> {}, else_branch = e () => (w0) {}>""",
        "(bool c) => (constant, called, by_default, chosen, sparse)",
        f"""{FUNCTION} f () => (b) {{ b = Constant <value = float[1] {{0}}> () }}
            {FUNCTION} g <v: tensor = float[1] {{0}}> () => (b) {{ b = Constant <value: tensor = @v> () }}""",
    )
    graph, (f, g) = model.graph, model.functions
    places = graph.node[0].attribute[0].t, f.node[0].attribute[0].t, g.attribute_proto[0].t
    expected = [_values(np.float32, seed) for seed in range(1, 6)]
    for tensor, values in zip([*places, graph.node[3].attribute[0].g.initializer[0]], expected, strict=False):
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    parts = numpy_helper.from_array(expected[4][::2], "sparse"), numpy_helper.from_array(np.arange(0, COUNT, 2))
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [COUNT]))
    expected[4][1::2] = 0
    for k, dtype in enumerate(TYPES + NARROW_TYPES):
        graph.initializer.append(numpy_helper.from_array(_values(dtype, k), f"w{k}"))
        graph.node.append(helper.make_node("Cast", [f"w{k}"], [f"y{k}"], to=onnx.TensorProto.FLOAT))
        graph.output.add(name=f"y{k}")
        expected.append(_values(dtype, k).astype(np.float32))
    return model, expected


@pytest.mark.parametrize("form", [str, Path.read_bytes])
def test_inline_weights_arrive_from_every_place_and_survive_pickling(form, tmp_path, monkeypatch):
    model, expected = _with_weights_everywhere()
    onnx.save(model, path := tmp_path / "model.onnx")
    monkeypatch.delattr(loader, "_parse")
    session = cudaep.InferenceSession(form(path), "cpu", "eager")
    for each in (session, pickle.loads(pickle.dumps(session)), copy.deepcopy(session)):
        assert_same(run(each, c=True), expected)
    assert list(map(bytes, load(form(path)).stored.fingerprint())) == list(map(bytes, load(model).stored.fingerprint()))


def test_inline_weights_are_held_once(tmp_path):
    onnx.save(with_initializer(numpy_helper.from_array(noise(1 << 21), "w")), path := tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        load(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * path.stat().st_size


def test_the_fallback_gets_a_large_attribute():
    keys, values = np.arange(100_000) * 3, noise(100_000)
    tensors = {"keys_tensor": numpy_helper.from_array(keys), "values_tensor": numpy_helper.from_array(values)}
    model = parse("", "(int64[3] x) => (float[3] y)")
    model.graph.node.append(helper.make_node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", **tensors))
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    with pytest.warns(RuntimeWarning, match="LabelEncoder on onnxruntime"):
        session = cudaep.InferenceSession(model.SerializeToString(), "cpu", "eager")
    assert_same(run(session, x=keys[[5, 0, -1]]), [values[[5, 0, -1]]])


def test_a_long_list_is_not_read_number_by_number():
    model = parse("y = Constant <value_ints = [0]> ()")
    model.graph.node[0].attribute[0].ints.extend(range(100_000))
    contents = model.SerializeToString()
    file = mock.Mock(wraps=io.BytesIO(contents))
    assert wire.without_weights(file, len(contents)) == (contents, {})
    assert file.read.call_count < 1000


def _outcome(contents):
    try:
        return list(map(bytes, load(contents).stored.fingerprint()))
    except Error as error:
        return type(error), str(error)


def test_a_damaged_file_fares_as_it_would_with_protobuf_alone(monkeypatch):
    model = with_initializer(numpy_helper.from_array(noise(5000), "w"))
    whole = model.SerializeToString()
    start = whole.index(model.graph.initializer[0].raw_data)
    places = [*range(start), *range(start + 20_000, len(whole))]
    damaged = [whole[:end] for end in (*places, start + 1)]
    damaged += [whole[:k] + bytes([whole[k] ^ bit]) + whole[k + 1 :] for k in places for bit in (1, 4, 128)]
    # A number, a tag and a length that take more bytes than they may.
    damaged += [whole + b"\x28" + b"\xff" * 10 + b"\x01", whole + b"\xa8" + b"\x80" * 5 + b"\0\0"]
    damaged += [whole + b"\x32" + b"\x80" * 8 + b"\0"]
    expected = list(map(_outcome, damaged))
    monkeypatch.setattr(loader, "_LEAST_LARGE_BYTES", 1)
    assert [k for k, contents in enumerate(damaged) if _outcome(contents) != expected[k]] == []
    assert {type(x) for x in expected} == {list, tuple}


@pytest.mark.parametrize("dims", [[4], [1 << 20]])
def test_weights_of_the_wrong_length_are_refused_with_their_own(dims):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=dims, raw_data=bytes(1 << 20))
    assert_refused(with_initializer(tensor).SerializeToString(), f"expected {4 * dims[0]} bytes", f"found {1 << 20}")


# External data that is mapped.

WEIGHTS, X = noise(64, 64) / 8, noise(2, 64)
FEEDS = {"n": 2, "x": X}


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a loop with its weights at some offset of a file that will be mapped, and give both paths."""
    monkeypatch.setattr(external, "_LEAST_MAPPED_BYTES", 1)

    def write(weights=WEIGHTS, offset=0):
        model = parse(
            """y = Loop(n, , x) <body = g (int64 i, bool c, v) => (c, u) { m = Neg(w)  u = MatMul(v, m) }>""",
            "(int64 n, float[2, 64] x) => (y)",
        )
        tensor = model.graph.initializer.add(name="w", data_type=1, dims=weights.shape, data_location=1)
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(offset))
        (tmp_path / "weights").write_bytes(bytes(offset) + weights.tobytes())
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "model.onnx", tmp_path / "weights"

    return write


def _uses_of(path):
    """How many descriptors and mappings this process has of a file."""
    descriptors = sum(os.path.realpath(x) == str(path) for x in Path("/proc/self/fd").iterdir())
    return descriptors, Path("/proc/self/maps").read_text().count(str(path))


@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_mapped_weights_may_lie_at_any_offset(save, device, tier, offset):
    session = cudaep.InferenceSession(save(offset=offset)[0], device, tier)
    assert_close(session.run(None, FEEDS), [X @ WEIGHTS @ WEIGHTS])


def test_a_mapped_file_that_is_too_short_is_refused(save):
    model, data = save(offset=8)
    os.truncate(data, WEIGHTS.nbytes)
    assert_refused(model, "too short", f"it has {WEIGHTS.nbytes}")


def test_a_mapped_file_may_be_removed_or_replaced_and_programs_follow_it(save, monkeypatch):
    translations, (model, data) = count_translations(monkeypatch), save()
    sessions = [cudaep.InferenceSession(model, "cpu", "compiled") for _ in range(2)]
    data.unlink()
    save(WEIGHTS.T)
    for session in sessions:
        assert_close(session.run(None, FEEDS), [X @ WEIGHTS @ WEIGHTS])
    assert len(translations) == 1
    assert_close(cudaep.InferenceSession(model, "cpu", "compiled").run(None, FEEDS), [X @ WEIGHTS.T @ WEIGHTS.T])
    assert_close(pickle.loads(pickle.dumps(sessions[0])).run(None, FEEDS), [X @ WEIGHTS @ WEIGHTS])


USES = {
    "run": lambda session: session.run(None, FEEDS),
    "map": lambda session: session.map(None, {"n": 2, "x": X[None]}, over="x"),
    "steps": lambda session: list(session.steps(FEEDS)),
    "profile": lambda session: session.profile(FEEDS),
    "explain": lambda session: session.explain(FEEDS),
    "explain without feeds": lambda session: session.explain(),
    "pickle": pickle.dumps,
    "copy": copy.copy,
}


def _overwrite(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(8))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**10))  # A file system's clock may be coarse.


@pytest.mark.parametrize("damage", [_overwrite, lambda path: os.truncate(path, 0)], ids=["overwritten", "truncated"])
@pytest.mark.parametrize("use", USES)
def test_a_mapped_file_that_has_been_written_to_is_not_read(save, use, damage):
    model, data = save()
    session = cudaep.InferenceSession(model, "cpu", "compiled")
    damage(data)
    with pytest.raises(ModelError, match="weights has been written to"):
        USES[use](session)


@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_nor_is_it_between_two_steps(save, tier):
    model, data = save()
    next(steps := cudaep.InferenceSession(model, "cpu", tier).steps(FEEDS))
    os.truncate(data, 0)
    assert_fails(lambda: next(steps), "has been written to")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize("tier", ["eager", "compiled"])
def test_the_mapping_goes_with_the_session_and_no_output_holds_it(save, tier):
    model, data = save()
    proto = onnx.load(model, load_external_data=False)
    proto.graph.output.add(name="w")
    model.write_bytes(proto.SerializeToString())
    session = cudaep.InferenceSession(model, "cpu", tier)
    _, weights = session.run(None, FEEDS)
    assert all(_uses_of(data))
    del session
    gc.collect()
    assert _uses_of(data) == (0, 0)
    assert_same(weights, WEIGHTS)
