"""What the commands share: their arguments, the model that those open, and what they print about its session."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from cudaep._cli import literals
from cudaep._cli.inputs import GivenInputs
from cudaep._devices import asnumpy
from cudaep._errors import Error, reworded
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
    parser.add_argument("--seed", type=_seed, metavar="N", help="draw the random numbers of the run that had this seed")


def _seed(word: str) -> int:
    with contextlib.suppress(ValueError, ArithmeticError):
        value = literals.parse(word, is_exact=True)
        # The check of a Decimal's size comes first, since 1e999999999 would take minutes to convert.
        if (type(value) is int or (type(value) is Decimal and value < 10**1000)) and value >= 0 and value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, found {word!r}")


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
        given = {"timeout": self.arguments.timeout, "max_trips": self.arguments.max_trips, "seed": self.arguments.seed}
        with self.naming_seed():
            outputs = self.session.run(names, self.feeds, **given | options)
        return dict(zip(names or [x.name for x in self.session.get_outputs()], asnumpy(outputs), strict=True))

    @contextlib.contextmanager
    def naming_seed(self) -> Iterator[None]:
        """Make the error of a run that has drawn random numbers say how to replay it."""
        try:
            yield
        except Error as error:
            if (seed := self.session.last_run.seed) in (None, self.arguments.seed):
                raise
            raise reworded(error, f"{error}; --seed {seed} replays this run") from None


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
    found = {name: getattr(session.last_run, name) for name in (*COUNTS, "seed")}
    return ", ".join(f"{name}={value}" for name, value in found.items() if value is not None)


def device_name(session: InferenceSession) -> str:
    return session.device + " (a simulator of CUDA that runs on the CPU)" * (session.device == "sim")
