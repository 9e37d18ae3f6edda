"""`cudaep bench`: what it compares, what it excuses, and the inputs that it makes up."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

from cudaep._cli import agreement, common, draws, made_up, main
from cudaep._cli.agreement import Output, Tolerance
from cudaep._cli.peers import peers
from cudaep._graph import load
from tests.session.support import accumulator, f32, lookup, parse

pytest.importorskip("onnxruntime")

TOLERANCE = Tolerance(1e-3, 1e-4)


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """A function that benchmarks a model, with a fault in cudaep's outputs if any is given, and gives what it says."""
    monkeypatch.chdir(tmp_path)
    run = common.OpenedModel.run

    def bench(model, words="", status=0, file="model.onnx", **faults):
        def faulty(*arguments, **options):
            return {name: faults.get(name, lambda x: x)(x) for name, x in run(*arguments, **options).items()}

        monkeypatch.setattr(common.OpenedModel, "run", faulty)
        onnx.save(model, file)
        found = main(["bench", file, "--seconds", "0", "--device", "cpu", "--tier", "eager", *words.split()])
        output, errors = capsys.readouterr()
        assert found == status, errors
        assert ("x as fast as onnxruntime" in output) == (" ms" in output) == (status == 0 and "sim" not in words)
        return output + errors

    return bench


def walk():
    """A random walk beside a sum that draws nothing."""
    return parse(
        """(int64 n, float[2] x) => (float[T, 2] path, float[2] total) {
          end, total, path = Loop(n, , x, x) <body = g (int64 i, bool c, float[2] v, float[2] s)
              => (bool more, float[2] w, float[2] t, float[2] row) {
            [kick] noise = RandomNormal<shape = [2]>()
            more = Identity(c)  w = Add(v, noise)  t = Add(s, x)  row = Identity(v)
          }>
        }"""
    )


def logistic(inputs="int64 n, float x", **constants):
    """The logistic map, which is chaotic."""
    return parse(
        f"""({inputs}) => (float[T] path, int64 twice) {{
          end, path = Loop(n, , x) <body = g (int64 i, bool c, float v) => (bool more, float w, float row) {{
            more = Identity(c)  square = Mul(v, v)  rest = Sub(v, square)  w = Mul(r, rest)  row = Identity(w)
          }}>
          twice = Add(n, n)
        }}""",
        r=np.float32(3.9),
        **constants,
    )


def rounded_otherwise(path):
    """The same map with its products in another order."""
    rows = [path[0]]
    for _ in path[1:]:
        rows.append(np.float32(3.9) * rows[-1] * (1 - rows[-1]))
    return np.array(rows)


def test_it_checks_and_then_prints_the_ratio(bench, device):
    output = bench(accumulator(), f"n=2 x=[1,2,3] --tier auto --device {device}")
    assert output.startswith("The outputs agree with onnxruntime")
    assert "made up" not in output


def test_a_model_in_a_text_format(bench):
    assert bench(accumulator(), "n=2 x=[1,2,3]", file="model.json").startswith("The outputs agree with onnxruntime")


def test_a_wrong_result_is_timed_only_on_request(bench):
    said = bench(accumulator(), "n=2 x=[1,2,3]", 1, total=lambda x: x * np.float32(1.01))
    assert "'total' differs from onnxruntime's in 3 of 3" in said
    assert "--no-check" in said
    assert "not compared" in bench(accumulator(), "n=2 x=[1,2,3] --no-check", total=np.negative)


def test_a_sampler_is_timed(bench, device):
    output = bench(walk(), f"n=3 x=[1,2] --device {device} --seed 7")
    assert ", seed=7\n" in output
    assert "atol=0.0001): 'total'." in output
    assert "'path' were not compared one by one, because they depend on the random draws of" in output
    assert "kick' (RandomNormal)" in output


@pytest.mark.parametrize(
    "fault",
    [
        {"total": np.negative},
        {"path": np.float64},
        {"path": lambda x: x[1:]},
        {"path": lambda x: x * np.float32("nan")},
        {"path": lambda x: x + f32([0], [0], [100])},
        {"path": lambda x: x + f32([0.1], [0], [0])},  # The first row is the start.
    ],
)
def test_a_wrong_sampler_is_refused(bench, fault):
    assert f"'{next(iter(fault))}' differs" in bench(walk(), "n=3 x=[1,2]", 1, **fault)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Bernoulli(x)",
        "y = Dropout<seed = 0>(x, ratio, yes)",
        "y = local.Noise(x)",
        "u = RandomUniformLike(x)  kept = Less(u, ratio)  y = Compress(u, kept)",
    ],
)
def test_draws_of_every_kind(bench, nodes):
    model = parse(f"(float[64] x) => (float[N] y) {{ {nodes} }}", ratio=np.float32(0.1), yes=True)
    function = '<domain: "local", opset_import: ["": 21]> Noise (a) => (b) { b = RandomUniformLike(a) }'
    model.functions.append(onnx.parser.parse_function(function))
    assert "'y' were not compared one by one, because they depend on the random draws" in bench(model)
    if "Compress" not in nodes:
        assert "it is float32[63] in cudaep" in bench(model, status=1, y=lambda x: x[1:])


def test_draws_that_have_no_effect_excuse_nothing(bench):
    model = parse("(float[9] x, float ratio) => (float[9] y) { y = Dropout(x, ratio, yes) }", yes=True)
    assert "The outputs agree" in bench(model, "ratio=0")
    assert "'y' differs" in bench(model, "ratio=0", 1, y=np.negative)


@pytest.mark.parametrize(
    ("nodes", "random"),
    [
        ("a = Dropout(x)  b = Dropout(x, , no)", ""),
        ("a = Dropout(x, , fed)  training = Not(fed)  b = Dropout(x, , training)", "b"),
        ("a, b = If(fed) <then_branch = t () => (x, x) {}, else_branch = e () => (x, u) {}>", "b"),
        ("a, b = If(coin) <then_branch = t () => (x, x) {}, else_branch = e () => (x, x) {}>", "ab"),
        ("a, b = Loop(, fed, x, x) <body = g (i, c, v, w) => (coin, v, w) {}>", "ab"),
        ("a, b, z = Loop(, fed, x, x, x) <body = g (i, c, v, w, k) => (c, v, k, u) {}>", "b"),
        ("a, b = Loop(, fed, u, x) <body = g (i, c, v, w) => (c, x, w) {}>", "a"),
        ("a, b = Scan(x, u) <num_scan_inputs = 1, body = g (v, row) => (w, v) { w = Add(v, row) }>", "ab"),
    ],
)
def test_which_outputs_draws_reach(nodes, random):
    text = f"(float[1] x, bool fed) => (a, b) {{ u = RandomUniformLike(x)  coin = Less(u, x)  {nodes} }}"
    graph = load(parse(text, no=False)).graph
    assert "".join(draws.random_outputs(graph, {"fed": np.array(False)})) == random


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (logistic(), "x=.3"),
        (logistic("int64 n", x=np.float32(0.3)), ""),
        (logistic(x=np.float32(0.3)), ""),
    ],
    ids=["fed", "constant", "default"],
)
def test_a_chaotic_model_is_timed(bench, model, words):
    output = bench(model, f"n=100 {words}", path=rounded_otherwise)
    assert "atol=0.0001): 'twice'." in output
    assert "'path' were not compared one by one, because the model amplifies rounding" in output


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: rounded_otherwise(x) + np.float32(0.01),
        lambda x: np.append(x[:-1], np.float32(50)),
        lambda x: np.append(x[:-1], np.float32("nan")),
        lambda x: x[:-1],
    ],
    ids=["from the start", "off the attractor", "NaN", "shape"],
)
def test_chaos_excuses_no_fault(bench, fault):
    assert "'path' differs" in bench(logistic(), "n=100 x=.3", 1, path=fault)


def test_a_nan_from_a_perturbed_exponent_excuses_nothing(bench):
    model = parse("(float[2] x, float power) => (float[2] y) { y = Pow(x, power) }")
    assert "'y' differs" in bench(model, "x=[-1,-2] power=2", 1, y=np.negative)


def test_sparse_chaos_such_as_spikes():
    generator = np.random.default_rng(0)
    ours, theirs, *perturbed = (Output("y", generator.random(5000) < 0.02) for _ in range(agreement.TRIALS + 2))
    assert agreement.is_chaos(ours, theirs, perturbed, TOLERANCE)
    assert not agreement.is_chaos(Output("y", np.ones(5000, bool)), theirs, perturbed, TOLERANCE)


def test_a_run_of_the_peer_that_does_not_end_is_stopped(tmp_path):
    import onnxruntime

    onnx.save(logistic(), tmp_path / "model.onnx")
    peer, _ = peers(onnxruntime, tmp_path / "model.onnx", "cpu")
    with pytest.raises(Exception, match="terminate"):
        peer.run(peer.open(), {"n": np.array(10**7), "x": np.array(0.3, "f")}, timeout=0.01)


@pytest.mark.parametrize("wrong", [f32(1, 2.01), f32(1, np.nan), f32([1, 2]), np.array([1.0, 2]), [f32(1, 2)], None])
def test_what_counts_as_a_difference(wrong):
    assert not agreement.difference(Output("y", f32(1, 2.001, np.nan)), Output("y", f32(1, 2, np.nan)), TOLERANCE)
    assert "differs" in agreement.difference(Output("y", wrong), Output("y", f32(1, 2)), TOLERANCE).text


@pytest.mark.parametrize("n", [10_000, 2**60])
def test_integers_have_no_tolerance(bench, n):
    model = parse("(int64 n) => (int64 y) { y = Identity(n) }")
    assert f"{n + 1} in cudaep" in bench(model, f"n={n}", 1, y=lambda x: x + 1)


@pytest.mark.parametrize("loads", [True, False])
def test_the_cuda_provider_is_named_only_if_it_runs(loads):
    onnxruntime = mock.MagicMock()
    onnxruntime.get_available_providers.return_value = ["CUDAExecutionProvider"]
    onnxruntime.InferenceSession.return_value.get_providers.return_value = ["CUDAExecutionProvider"] * loads
    names = [peer.name for peer in peers(onnxruntime, Path("model.onnx"), "cuda:1") if peer.is_as_named(peer.open())]
    assert ("onnxruntime (CUDA)" in names) == loads
    asked = onnxruntime.InferenceSession.call_args.args[2][0]
    assert asked == ("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"})


def test_without_onnxruntime(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "bench needs onnxruntime" in bench(accumulator(), status=1)


def test_inputs_are_made_up_and_named(bench):
    said = bench(accumulator())
    assert "made up the inputs that were not given: 'n' = 100, 'x' = float32[3] between 0.1 and 0.9\n" in said
    assert "trips=100," in said


def test_a_made_up_count_stays_within_what_it_indexes(bench):
    assert "'n' = 1, 'table' = float32[4,2] between 0.1 and 0.9, 'at' = int64[5] of ones" in bench(lookup())
    assert "that was with made-up inputs" in bench(lookup(), "n=6", 1)


def test_free_dimensions_follow_the_given_inputs(bench):
    text = (
        "(float[N] a, float[N, M] b, seq(float[2]) s, bool go, optional(float) o) => (float[M] y) { y = MatMul(a, b) }"
    )
    said = bench(parse(text), "a=[1,2,3]")
    assert "'b' = float32[3,8] between 0.1 and 0.9, 's' = 8 items, each float32[2] " in said
    assert "'go' = True\n" in said


def test_a_made_up_condition_cannot_loop_for_ever(bench, monkeypatch):
    monkeypatch.setattr(made_up, "_MOST_TRIPS", 50)
    model = parse("(bool go, float x) => (float y) { y = Loop(, go, x) <body = g (i, c, v) => (c, v) {}> }")
    assert "max_trips=50 trips; raise that limit, or give the inputs that were made up: 'go'" in bench(model, status=1)


@pytest.mark.parametrize("declared", ["string[2]", "float[]"])
def test_what_cannot_be_made_up(bench, declared):
    assert "'x', and none can be made up" in bench(parse(f"({declared} x) => (y) {{ y = Identity(x) }}"), status=1)
