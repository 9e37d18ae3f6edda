"""Ways to put a model's ONNX files into a folder: as published, or through the standard exporters and quantisers.

The packages of `requirements.txt` are imported where they are used, so models that are already there need none.
"""

import importlib.metadata
import shutil
import subprocess
import sys


def from_hub(repository, name):
    import huggingface_hub

    return huggingface_hub.hf_hub_download(repository, name)


def published(repository, folder, name="onnx/model.onnx"):
    shutil.copyfile(from_hub(repository, name), folder / "model.onnx")


def in_package(package, folder, name):
    shutil.copyfile(importlib.metadata.distribution(package).locate_file(name), folder / "model.onnx")


def exported(repository, folder, task="text-generation-with-past"):
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False)


def exported_as_int8(repository, folder):
    """Weights in int8, and activations that are quantised as the model runs."""
    from onnxruntime.quantization import quantize_dynamic

    exported(repository, floats := folder / "float")
    quantize_dynamic(floats / "model.onnx", folder / "model.onnx")
    shutil.rmtree(floats)


def built_as_int4(repository, folder):
    """A decoder of MatMulNBits and GroupQueryAttention nodes, from onnxruntime-genai's model builder."""
    import huggingface_hub

    weights = huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    options = {
        "input": weights,
        "output": folder,
        "cache_dir": folder / "scratch",
        "precision": "int4",
        "execution_provider": "cpu",
        "extra_options": "hf_token=false",
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments], stdout=sys.stderr, check=True
    )
