"""The benchmark of published models, on tiny stand-ins. Nothing here downloads."""

import dataclasses

import numpy as np
import onnx
import pytest

from bench.published import agreement, jobs, measurement, models, runtimes
from bench.published.__main__ import HEADER, cells, main
from tests.session.support import parse

RUNNING_SUM = """
    (int64[1, n] input_ids, float[1, 1, past, 1] "past_key_values.0.key")
        => (float[1, n, 1] logits, float[1, 1, total, 1] "present.0.key") {
        shape = Constant <value = int64[4] {1, 1, -1, 1}> ()
        rows = Constant <value = int64[3] {1, -1, 1}> ()
        tokens = Cast <to = 1> (input_ids)
        keys = Reshape(tokens, shape)
        "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", keys)
        sum = ReduceSum <keepdims = 0> ("present.0.key")
        column = Reshape(tokens, rows)
        logits = Mul(column, sum)
    }
"""
TOKENS = {"input_ids": np.arange(50)[None]}


def stand_in(text, inputs, name="minilm"):
    return dataclasses.replace(
        models.MODELS[name],
        fetch=lambda _, folder: onnx.save(parse(text), folder / "model.onnx"),
        inputs=lambda _: inputs,
    )


@pytest.mark.parametrize("runtime", [runtimes.cudaep_on, runtimes.onnxruntime_on])
def test_decoding_carries_the_cache(runtime, tmp_path):
    onnx.save(parse(RUNNING_SUM), path := tmp_path / "model.onnx")
    found = jobs.decode(runtime("cpu")(path), TOKENS)
    last_tokens = range(jobs.PROMPT - 1, jobs.PROMPT - 1 + jobs.STEPS)
    assert [x.item() for x in found] == [k * sum(range(k + 1)) for k in last_tokens]


def test_a_wrong_result_gets_no_time_and_the_next_model_gets_its_row(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("CUDAEP_PRETRAINED", raising=False)
    noise = "(float[64] x) => (float[64] y) { y = RandomUniformLike(x) }"
    models.prepare(stand_in(noise, {"x": np.zeros(64, np.float32)}), tmp_path / "minilm")
    models.prepare(stand_in(RUNNING_SUM, TOKENS), tmp_path / "distilgpt2")
    assert main(["minilm", "distilgpt2", "--folder", str(tmp_path), "--seconds", "0"]) == 1
    table, errors = capsys.readouterr()
    _, _, wrong, right = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert wrong == ["`minilm`", "failed", *[""] * (len(HEADER) - 2)]
    assert "minilm: ValueError: the results differ" in errors
    assert (right[0], len(right), float(right[-1])) == ("`distilgpt2`", len(HEADER), 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "set CUDAEP_PRETRAINED=1"), (["gpt9"], "no model gpt9"), (["--device", "sim"], "found sim")],
)
def test_refusals_come_before_any_download(arguments, words, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("CUDAEP_PRETRAINED", raising=False)
    with pytest.raises(SystemExit):
        main([*arguments, "--folder", str(tmp_path)])
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_model_that_was_left_half_made_is_made_again(tmp_path):
    model, folder = stand_in(RUNNING_SUM, TOKENS), tmp_path / "model"
    with pytest.raises(ZeroDivisionError):
        models.prepare(dataclasses.replace(model, inputs=lambda _: 1 / 0), folder)
    assert not folder.exists()
    models.prepare(model, folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inputs.npz", "model", "model.onnx"]


def test_a_loss_is_bold():
    slow, fast = measurement.Trial(2, 3, 0.04, 3e8, ()), measurement.Trial(1, 2, 0.01, 2e8, ())
    loss, win = (cells(measurement.Comparison(*pair, 5, 2e-6)) for pair in [(slow, fast), (fast, slow)])
    assert loss == ["40.0", "10.0", "**0.25**", "2.00 / 1.00", "5.0", "300 / 200", "2e-06"]
    assert win[2] == "4.00"


def test_an_offset_that_all_results_share_hides_no_difference():
    assert agreement.difference([np.float32([101.5, 99.5])], [np.float32([101, 99])]) == 0.5
    with pytest.raises(ValueError, match="shapes"):
        agreement.difference([np.ones((2, 1))], [np.ones(2)])
