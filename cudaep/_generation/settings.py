"""The settings that exporters write beside a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from cudaep._errors import ModelError

_FILES = ("generation_config.json", "genai_config.json", "config.json")


def setting(model_file: str, *keys: str) -> Any:
    """The first of these keys that a file beside the model has, or None. onnxruntime-genai's are nested."""
    if not Path(model_file).is_file():
        return None
    folder = Path(model_file).absolute().parent
    # A repository on the Hugging Face Hub has its ONNX files in a folder of their own.
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    for path in (x / name for x in folders for name in _FILES):
        try:
            found = json.loads(path.read_bytes()) if path.is_file() else None
        except (OSError, ValueError) as error:
            raise ModelError(f"{path}: cannot read the model's settings: {error}") from None
        for section in ("model", "decoder", None):
            if not isinstance(found, dict):
                break
            if values := [found[key] for key in keys if found.get(key) is not None]:
                return values[0]
            found = found.get(section)
    return None
