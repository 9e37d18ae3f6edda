"""Check the installation, say how to mend what is missing, and try each CUDA launch strategy."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from cudaep._cli.doctor import cuda, host
from cudaep._cli.doctor.findings import Finding, Status
from cudaep._cli.doctor.isolation import isolated
from cudaep._errors import Error
from cudaep._execution import LAUNCHES

_INDENT = " " * 26


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="the device that must work: cuda, cuda:N, cpu, sim, or auto (the default): a GPU if there is one",
    )


def run(arguments: argparse.Namespace) -> None:
    failed = []
    for subject, finding in _examine(arguments.device):
        text = finding.detail + f"\nTo mend: {finding.remedy}" * bool(finding.remedy)
        print(f"{finding.status:<8} {subject:<16} {text}".replace("\n", "\n" + _INDENT), flush=True)
        failed += [subject] * (finding.status is Status.FAILED)
    if failed:
        raise Error(f"these checks failed: {', '.join(failed)}")
    print("\nNo check failed.")


def _examine(device: str) -> Iterator[tuple[str, Finding]]:
    """What is absent is a failure only if the device needs it."""
    driver = isolated(cuda.driver_version)
    gpus = isolated(cuda.gpus) if driver.status is Status.OK else Finding(Status.SKIPPED, "there is no working driver")
    has_gpu = gpus.status is Status.OK
    if device == "auto":
        device = "cuda" if has_gpu else "cpu"
    on_gpu = device.startswith("cuda")
    yield "driver", driver.required(on_gpu)
    yield "GPUs", gpus.required(on_gpu)
    yield "CuPy", isolated(cuda.cupy).required(on_gpu)
    yield "NVRTC", isolated(cuda.compiler).required(on_gpu)
    yield "cuBLAS", isolated(cuda.cublas, device if on_gpu and has_gpu else "")
    yield "C compiler", isolated(host.c_compiler).required(device == "cpu")
    yield "onnxruntime", isolated(host.onnxruntime)
    yield "cache", isolated(host.code_cache)
    opened = isolated(cuda.open_named, device)
    yield "device", opened
    for strategy in LAUNCHES:
        if opened.status is not Status.OK:
            finding = Finding(Status.SKIPPED, "the device cannot be used")
        elif device == "cpu":
            finding = Finding(Status.SKIPPED, "it needs a GPU, or --device sim")
        else:
            finding = isolated(cuda.trial, device, strategy)
        yield f"launch={strategy}", finding
