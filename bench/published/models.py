"""The models of the benchmark, and the folder that keeps them."""

import dataclasses
import shutil
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.published import agreement, files, inputs, jobs


@dataclasses.dataclass(frozen=True)
class Model:
    source: str
    """Its name on the Hugging Face hub, or that of its package."""
    fetch: Callable
    inputs: Callable
    job: Callable = jobs.one_call
    files: tuple[str, ...] = ("model.onnx",)
    """The job takes a session of each."""
    tolerance: float = agreement.FLOAT


_DISTILGPT2, _SMOLLM2, _MINILM = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Xenova/all-MiniLM-L6-v2",
)

MODELS = {
    "distilgpt2": Model(_DISTILGPT2, files.exported, inputs.text, jobs.decode),
    "distilgpt2-int8": Model(
        _DISTILGPT2, files.exported_as_int8, inputs.text, jobs.decode, tolerance=agreement.QUANTISED
    ),
    "smollm2": Model(_SMOLLM2, files.exported, inputs.text, jobs.decode),
    "smollm2-int4": Model(_SMOLLM2, files.built_as_int4, inputs.text, jobs.decode, tolerance=agreement.QUANTISED),
    "whisper-tiny": Model(
        "openai/whisper-tiny",
        partial(files.exported, task="automatic-speech-recognition-with-past"),
        inputs.spectrogram_and_text,
        jobs.transcribe,
        files=("encoder_model.onnx", "decoder_model_merged.onnx"),
    ),
    "resnet-50": Model("microsoft/resnet-50", partial(files.exported, task="image-classification"), inputs.image),
    "minilm": Model(_MINILM, files.published, inputs.sentence),
    "minilm-int8": Model(
        _MINILM,
        partial(files.published, name="onnx/model_quantized.onnx"),
        inputs.sentence,
        tolerance=agreement.QUANTISED,
    ),
    "piper": Model(inputs.VOICES, partial(files.published, name=inputs.VOICE), inputs.piper_phonemes),
    "silero-vad": Model(
        "silero-vad",
        partial(files.in_package, name="silero_vad/data/silero_vad.onnx"),
        inputs.speech,
        jobs.detect_speech,
    ),
}

INPUTS = "inputs.npz"


def prepare(model, folder):
    """Make `folder`, with the model's files and inputs. It gets its name last, so one that exists is complete."""
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    model.fetch(model.source, draft)
    np.savez(draft / INPUTS, **model.inputs(model.source))
    draft.rename(folder)
