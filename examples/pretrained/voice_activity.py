"""Stream audio through silero-vad: a Python loop around its session, which `cudaep.jit` makes one program.

Needs the model's package, `pip install --no-deps silero-vad`, or its ONNX file as `--model`.

    python examples/pretrained/voice_activity.py speech.wav
"""

import argparse
import importlib.metadata
import wave
from pathlib import Path
from typing import Any

import numpy as np
from timing import fastest, open_onnxruntime

import cudaep

RATE, CHUNK, CONTEXT = 16_000, 512, 64
STATE_SHAPE = (2, 1, 128)


def model_path() -> Path:
    return Path(str(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")))


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path}: expected 16-bit samples, found {8 * file.getsampwidth()}-bit ones")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        at = np.arange(0, len(frames), file.getframerate() / RATE)
    return np.interp(at, np.arange(len(frames)), frames.mean(axis=1) / 32768).astype(np.float32)


def vowels() -> np.ndarray:
    """Two seconds of a made-up voice, between seconds of silence."""
    time = np.arange(2 * RATE) / RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.5 * time)
    phase, glide = 2 * np.pi * np.cumsum(pitch) / RATE, np.sin(2 * np.pi * 2 * time)
    formants = (550 + 200 * glide, 1500 - 450 * glide, 2600)
    voice = sum(
        np.sin(k * phase) * sum(1 / (1 + ((k * pitch - f) / 80) ** 2) for f in formants) / k for k in range(1, 30)
    )
    return np.pad(0.5 * voice * np.sin(2 * np.pi * 2 * time) ** 2, RATE).astype(np.float32)


def detect(session: Any, audio: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each whole chunk's probability of speech, and the state to go on from. `audio` starts with the context."""
    probabilities = []
    for start in range(0, len(audio) - CONTEXT - CHUNK + 1, CHUNK):
        feeds = {"input": audio[None, start : start + CONTEXT + CHUNK], "state": state, "sr": np.array(RATE)}
        probability, state = session.run(None, feeds)
        probabilities.append(cudaep.asnumpy(probability).item())
    return np.array(probabilities), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav", nargs="?", type=Path, help="by default, a made-up voice")
    parser.add_argument("--model", type=Path, help="by default, that of the silero-vad package")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    audio = np.pad(read(arguments.wav) if arguments.wav else vowels(), (CONTEXT, CHUNK - 1))
    path, state = arguments.model or model_path(), np.zeros(STATE_SHAPE, np.float32)
    session, peer = cudaep.InferenceSession(path, device=arguments.device), open_onnxruntime(path)
    jitted = cudaep.jit(detect, device=arguments.device)
    probabilities, _ = jitted(session, audio, state)
    print("".join(" .:#"[min(int(4 * probability), 3)] for probability in probabilities))
    calls = {
        f"jitted, on {session.device}": lambda: jitted(session, audio, state),
        f"in Python, around cudaep on {session.device}": lambda: detect(session, audio, state),
        "in Python, around onnxruntime on cpu": lambda: detect(peer, audio, state),
    }
    for name, seconds in fastest(calls).items():
        print(f"{name}: {1e6 * seconds / len(probabilities):.0f} us per chunk")


if __name__ == "__main__":
    main()
