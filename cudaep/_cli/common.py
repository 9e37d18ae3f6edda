"""What the commands share: their arguments, the model that those open, and what they print about its session."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cudaep._cli.inputs import GivenInputs
from cudaep._devices import asnumpy
from cudaep._execution import LAUNCHES
from cudaep._session import InferenceSession

COUNTS = ("trips", "launches", "host_syncs", "bytes_to_device", "bytes_to_host")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="cuda, cuda:N, cpu, sim, or auto (the default): a GPU if there is one, else cpu",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file, or a folder that holds model.onnx")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="input",
        help="a .npy, .npz or .pb file, a folder of ONNX test data, NAME=FILE, or NAME=VALUE such as steps=100; "
        "by default the folder test_data_set_0 beside the model",
    )
    add_device(parser)
    parser.add_argument("--tier", default="auto", choices=("auto", "compiled", "eager"), help="how loops run")
    parser.add_argument("--launch", default="auto", choices=("auto", *LAUNCHES), help="how compiled code runs on CUDA")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="fail if a run takes longer")
    parser.add_argument("--max-trips", type=float, metavar="N", help="fail rather than start more trips")


def destination(word: str) -> Path:
    """The path of a file to write. A shell leaves the tilde of `--save=~/x.npz` alone."""
    return Path(os.path.expanduser(word))


@dataclass(frozen=True)
class OpenedModel:
    """The model that a command line names, with its session, its feeds, and all the `files` that were read."""

    model: Path
    session: InferenceSession
    feeds: dict[str, Any]
    files: list[Path]
    arguments: argparse.Namespace

    def run(self, names: list[str] | None = None, **options: Any) -> dict[str, Any]:
        """The outputs by name, on the host."""
        given = {"timeout": self.arguments.timeout, "max_trips": self.arguments.max_trips}
        outputs = self.session.run(names, self.feeds, **given | options)
        return dict(zip(names or [x.name for x in self.session.get_outputs()], asnumpy(outputs), strict=True))


def open_model(arguments: argparse.Namespace) -> OpenedModel:
    model = arguments.model / "model.onnx" if os.path.isfile(arguments.model / "model.onnx") else arguments.model
    session = open_session(model, arguments)
    words = arguments.inputs
    if not words and os.path.isdir(beside := model.parent / "test_data_set_0"):
        print(f"cudaep: reading the inputs from {beside}", file=sys.stderr)
        words = [str(beside)]
    given = GivenInputs(session, words)
    return OpenedModel(model, session, given.feeds, [model, *given.files], arguments)


def open_session(model: Path, arguments: argparse.Namespace) -> InferenceSession:
    return InferenceSession(model, arguments.device, arguments.tier, launch=arguments.launch)


def counts(session: InferenceSession) -> str:
    return ", ".join(f"{name}={getattr(session.last_run, name)}" for name in COUNTS)


def device_name(session: InferenceSession) -> str:
    return session.device + " (a simulator of CUDA that runs on the CPU)" * (session.device == "sim")
