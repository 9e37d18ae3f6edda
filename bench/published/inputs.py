"""What the models are given. Each function takes a model's name and gives arrays by name, the same every time."""

import json
from pathlib import Path

import numpy as np

from bench.published.files import from_hub

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000

# The opening of Aesop's fable, and its first clause in the signs of espeak-ng.
TEXT = (
    "The North Wind and the Sun were disputing which was the stronger, when a traveler came along wrapped in a warm "
    "cloak. They agreed that the one who first succeeded in making the traveler take his cloak off should be "
    "considered stronger than the other."
)
PHONEMES = "ðə nˈɔːɹθ wˈɪnd ænd ðə sˈʌn wɜː dɪspjˈuːɾɪŋ."  # noqa: RUF001


def _json(repository, name):
    return json.loads(Path(from_hub(repository, name)).read_text(encoding="utf-8"))


def text(repository):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(from_hub(repository, "tokenizer.json"))
    tokenizer.no_padding()
    return {"input_ids": np.int64([tokenizer.encode(TEXT).ids])}


def sentence(repository):
    ids = text(repository)["input_ids"]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image(_):
    return {"pixel_values": np.random.default_rng(0).uniform(-2, 2, (1, 3, 224, 224)).astype(np.float32)}


def piper_phonemes(repository):
    """Piper wants a blank after each sign. Its noise is turned off, since each runtime would draw its own."""
    numbers = _json(repository, f"{VOICE}.json")["phoneme_id_map"]
    ids = [number for sign in "_".join(f"^{PHONEMES}$") for number in numbers[sign]]
    return {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def speech(_):
    """Piper's reading of the phonemes, at 16 kHz, between seconds of silence."""
    import onnxruntime

    piper = onnxruntime.InferenceSession(from_hub(VOICES, VOICE), providers=["CPUExecutionProvider"])
    samples = piper.run(None, piper_phonemes(VOICES))[0].ravel()
    seconds = np.arange(samples.size) / _json(VOICES, f"{VOICE}.json")["audio"]["sample_rate"]
    return {"audio": np.pad(np.interp(np.arange(0, seconds[-1], 1 / RATE), seconds, samples), RATE).astype(np.float32)}


def spectrogram_and_text(repository):
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    features = extractor(speech(repository)["audio"], sampling_rate=RATE, return_tensors="np")["input_features"]
    return {"input_features": features, **text(repository)}
