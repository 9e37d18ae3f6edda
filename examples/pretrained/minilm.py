"""Embed sentences with Xenova/all-MiniLM-L6-v2, a model without a loop.

Its first run is eager, and the second compiles it, so the time that is printed is the compiled program's.

Needs huggingface_hub and tokenizers. The model is downloaded by name.

    python examples/pretrained/minilm.py "A cat sleeps." "A kitten naps." "Prices rose."
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from timing import beside_onnxruntime
from tokenizers import Tokenizer

import cudaep

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat is asleep on the sofa.", "A kitten takes a nap on the couch.", "Interest rates rose again."]


def model_path() -> Path:
    return Path(hf_hub_download(NAME, "onnx/model.onnx"))


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(x, field) for x in encoded], np.int64) for name, field in fields.items()}


def similarities(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    pooled = (hidden * mask[..., None]).sum(axis=1)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    return pooled @ pooled.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    path, feeds = model_path(), tokenize(arguments.sentences)
    session = cudaep.InferenceSession(path, device=arguments.device)
    (hidden,) = cudaep.asnumpy(session.run(None, feeds))
    print(similarities(hidden, feeds["attention_mask"]).round(2))
    for name, seconds in beside_onnxruntime(session, path, feeds).items():
        print(f"{name}: {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
