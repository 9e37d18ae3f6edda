"""Pretrained models, through the examples and the benchmark that download them by name. CUDAEP_PRETRAINED=1 opts in."""

import importlib
import importlib.metadata
import os

import numpy as np
import pytest

import cudaep
from bench.published.__main__ import main as benchmark_published
from tests.compiler.support import assert_close
from tests.session.support import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("CUDAEP_PRETRAINED"), reason="set CUDAEP_PRETRAINED=1 to download")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "pretrained")

    def load(name, *needs):
        for package in needs:
            try:
                importlib.metadata.version(package)
            except importlib.metadata.PackageNotFoundError:
                pytest.skip(f"{package} is not installed")
        return importlib.import_module(name)

    return load


def test_distilgpt2_gives_the_tokens_of_generate(example, tmp_path):
    distilgpt2 = example("distilgpt2", "torch", "transformers")
    model, tokenizer = distilgpt2.load()
    distilgpt2.export(model, path := tmp_path / "distilgpt2.onnx")
    session = cudaep.InferenceSession(path, tier="compiled")
    for text in ("The meaning of life is", "Hi", "One, two, three, four, five. " * 7):
        prompt = tokenizer(text, return_tensors="pt")
        expected = model.generate(**prompt, max_new_tokens=24, do_sample=False).numpy()
        assert_close(session.run(None, {"prompt": prompt["input_ids"], "count": 24}), [expected])


def test_silero_vad_streams_as_one_program(example, device):
    voice = example("voice_activity", "silero-vad")
    session, peer = cudaep.InferenceSession(voice.model_path(), device), voice.open_onnxruntime(voice.model_path())
    jitted, given = cudaep.jit(voice.detect, device), (voice.vowels(), np.zeros(voice.STATE_SHAPE, np.float32))
    (found, _), (wanted, _) = jitted(session, *given), voice.detect(peer, *given)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert found[10] < 0.1 and max(found) > 0.5
    assert jitted.session(session, *given).last_run.launches < len(found)
    np.testing.assert_allclose(voice.detect(session, *given)[0], wanted, atol=1e-4)
    chunk_bytes = 0 if device == "cpu" else 4 * (voice.CONTEXT + voice.CHUNK)
    assert (session.last_run.bytes_to_device, session.last_run.bytes_to_host) == (chunk_bytes, 0)


@pytest.mark.parametrize("tier", ["eager", "compiled", "auto"])
def test_minilm_agrees_with_onnxruntime(example, tier):
    minilm = example("minilm", "huggingface_hub", "tokenizers")
    session = cudaep.InferenceSession(minilm.model_path(), tier=tier)
    peer = example("timing").open_onnxruntime(minilm.model_path())
    for sentences in (minilm.SENTENCES, ["Short."]):
        feeds = minilm.tokenize(sentences)
        assert_close(session.run(None, feeds), peer.run(None, feeds))


def test_the_benchmark_downloads_and_checks_a_model(tmp_path, capsys):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    assert benchmark_published(["minilm-int8", "--folder", str(tmp_path), "--seconds", "0"]) == 0
    assert "| `minilm-int8` |" in capsys.readouterr().out
