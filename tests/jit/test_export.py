"""Whole functions on onnxruntime, with its optimiser on: what `jitted.onnx` gives there is what NumPy gives."""

import numpy as np
import onnx
import pytest

import cudaep
from tests.jit.support import assert_same

onnxruntime = pytest.importorskip("onnxruntime")

X = np.array([3.0, -1.0, 4.0])
A = np.arange(1.0, 10).reshape(3, 3)
BATCH = np.arange(27.0).reshape(3, 3, 3)
STEP, WEIGHTS = 1e-5, np.array([0.5, 0.25, 2.0])


def export(function, *calls, threads=1):
    """The model for the last of some calls, and a function that runs it with arguments by position."""
    jitted = cudaep.jit(function, "cpu", "eager")
    model = [jitted.onnx(*arguments) for arguments in calls][-1]
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = function.__code__.co_varnames
    return model, lambda *arguments: session.run(None, dict(zip(names, map(np.asarray, arguments), strict=False)))


def wanted_of(function, *arguments):
    with np.errstate(all="ignore"):
        result = function(*arguments)
    return [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]


def graphs(graph):
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from graphs(attribute.g)


OPTIMISED = {
    "a transpose times a vector": (lambda a, x: (a.T @ x, x @ a.T, (a.T + 1) @ x), A, X),
    "a scaled product": (lambda a, b: ((a @ b) * 0.1, (a.T * (STEP * 3)).T @ a, b @ (b / 7)), A, A.T.copy()),
    "a cast of a transposed batch": (lambda a, b: (a * a).transpose(1, 0, 2) @ b, BATCH.astype(np.float32), A),
    "a tiny term": (lambda x: (np.log(x * x + 1e-300), 1 / (abs(x) - STEP**12), 1 / (-x + 0.0)), np.zeros(2)),
    "a factor near one": (lambda x: (-x * (1 + 1e-10) + x, -x / (1 - STEP * STEP) + x), X),
    "rounding to float16": (lambda x: (x + x) - x, np.array([6e4, 0.1], np.float16)),
    "a range as an index": (lambda x, n: x[np.arange(n, 2)] + 1, X, -2),
    "a length of one stretched to none": (lambda x: -np.broadcast_to(-x[:, None], (3, 0)), X),
    "a sum of transposed integers": (lambda a: a.T.sum(0) + a[:0].T.sum(1), A.astype(np.int64) + 2**60),
}


@pytest.mark.parametrize("name", OPTIMISED)
def test_the_optimiser_changes_no_result(name):
    function, *arguments = OPTIMISED[name]
    assert_same(export(function, arguments)[1](*arguments), wanted_of(function, *arguments), 1e-14)


def test_products_take_empty_operands_at_open_lengths():
    def products(a, b):
        return a @ b, b @ a.transpose(0, 2, 1), a @ b[:, 0], np.einsum("nij,jk->ki", a, b)

    sizes = [(2, 3, 4), (3, 4, 5), (0, 2, 2), (2, 0, 2)]
    for dtype in (np.float64, np.int64):
        calls = [(np.full(size, 2**60 + 1, dtype), np.ones((size[2], size[2]), dtype)) for size in sizes]
        run = export(products, *calls[:2])[1]
        for arguments in calls:
            assert_same(run(*arguments), wanted_of(products, *arguments))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_convolutions(dtype):
    def smoothed(x, taps):
        return (
            np.convolve(x, taps),
            np.correlate(taps, x, "valid"),
            np.convolve(x, np.arange(20, dtype=x.dtype), "same"),
        )

    calls = [(np.arange(n, dtype=dtype) % 7, np.arange(m, dtype=dtype) % 3) for n, m in [(50, 20), (5, 30), (1, 1)]]
    run = export(smoothed, *calls[:2])[1]
    for arguments in calls:
        assert_same(run(*arguments), wanted_of(smoothed, *arguments))


def test_threads_lose_no_update():
    def counts(indices):
        np.add.at(totals := np.zeros(2), indices, 1.0)
        return totals

    indices = np.zeros(500_000, np.int64)
    assert_same(export(counts, [indices], threads=4)[1](indices), [counts(indices)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [7, 8, 300])
def test_fourier_transforms_keep_their_digits(n, dtype):
    def transforms(x):
        return np.fft.ifft(np.fft.fft(x) * 1j).imag, np.fft.ifft(x).imag, np.fft.irfft(np.fft.rfft(x) * (1 + 1j), n)

    x = np.random.default_rng(0).standard_normal((2, n)).astype(dtype)
    assert_same(export(transforms, [x])[1](x), wanted_of(transforms, x), 1e-11)


def nested(x, n):
    rows, total = [], np.int8(1)
    for k in range(n):
        if k % 2:
            while x.max() > 0.5:
                x, total = np.arctan(x), np.maximum(total * np.int8(7), total) ** np.int8(k)
        rows.append(x * k)
    return x, total, len(rows), rows[-1] if rows else x


def test_every_depth_is_rewritten_for_any_length_and_number_of_trips():
    model, run = export(nested, (X, 1), (X[:2], 1))
    ours = cudaep.InferenceSession(model, "cpu", tier="eager")
    assert_same(ours.run(None, {"x": X, "n": np.array(5)}), wanted_of(nested, X, 5))
    for arguments in [(X, 0), (X, 5), (np.arange(7.0), 2)]:
        assert_same(run(*arguments), wanted_of(nested, *arguments))


def test_a_list_of_arrays_is_a_sequence():
    def powers(x, n):
        return [np.sinh(x) ** k for k in range(n)]

    run = export(powers, (X, 2))[1]
    for n in (0, 3):
        assert_same(run(X, n), [powers(X, n)])


def test_a_failed_check_ends_the_run():
    def checked(x, n):
        for k in range(n):
            if x[k] < 0:
                raise ValueError("negative")
        assert n != 0
        return x

    run = export(checked, (X, 1))[1]
    assert_same(run(X, 1), [X])
    for n in (0, 2):
        with pytest.raises(Exception, match=r"test_export\.py:\d+ Gather"):
            run(X, n)


def test_defaults_are_optional_inputs_and_what_is_captured_is_constant():
    def scaled(x, count=2, factor=1.0):
        return (x * WEIGHTS * factor)[:count].astype(np.int64) ** count

    model, run = export(scaled, [X])
    assert [x.name for x in model.graph.input] == ["x", "count", "factor"]
    assert "WEIGHTS" in [x.name for x in model.graph.initializer]
    for arguments in [(X,), (X, 3), (X, 1, 5.0)]:
        assert_same(run(*arguments), [scaled(*arguments)])


def test_a_generator_is_an_input_that_takes_a_seed():
    def walk(rng, n):
        x = np.zeros(3)
        for _ in range(n):
            x += rng.normal(size=3) + rng.integers(0, 5, 3) + rng.permutation(3)
        return x

    rng = np.random.default_rng(0)
    model, run = export(walk, (rng, 4))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    session, seeds = cudaep.jit(walk, "cpu", "eager").session(rng, 4), np.array([1, 2], dtype)
    for seed in seeds:
        assert_same(run(seed, 4), session.run(None, {"rng": np.array(seed), "n": np.array(4)}))
    assert not np.array_equal(*(run(seed, 4) for seed in seeds))


def test_only_the_identities_that_onnx_needs_are_left():
    def swapped(x, y, n):
        for _ in range(n):
            x, y = y, x + y
        return x, y, y * 1.5, n

    model, run = export(swapped, (X, X, 2))
    assert_same(run(X, -X * 3, 3), wanted_of(swapped, X, -X * 3, 3))
    for graph in graphs(model.graph):
        computed = {x for node in graph.node for x in node.output} - {x.name for x in graph.output}
        assert not [x for x in graph.node if x.op_type == "Identity" and x.input[0] in computed]


def test_a_called_model_stays_as_it_is():
    text = '<ir_version: 10, opset_import: ["": 21]> main (double[3] x) => (double y) { y = ReduceMax<keepdims=0>(x) }'
    step = cudaep.InferenceSession(onnx.parser.parse_model(text), "cpu")

    def function(x):
        return np.tan(step.run(None, {"x": x})[0])

    model, run = export(function, [X])
    assert "IsNaN" not in [x.op_type for x in model.graph.node]
    assert_same(run(X), wanted_of(function, X))
