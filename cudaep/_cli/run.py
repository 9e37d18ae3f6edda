"""Run a model once, and print or save its outputs."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from cudaep._cli import common, tensor_files
from cudaep._dtypes import describe
from cudaep._errors import FeedError
from cudaep._graph import printable

_MOST_ELEMENTS_SHOWN, _MOST_ITEMS_SHOWN = 64, 4


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_run_options(parser)
    parser.add_argument(
        "-o", "--save", type=common.destination, metavar="FILE.npz", help="write the outputs to this file"
    )
    parser.add_argument("--only", action="append", metavar="NAME", help="keep only this output; may be repeated")
    parser.add_argument("--progress", action="store_true", help="show a bar")
    parser.add_argument(
        "--check-finite",
        action="store_true",
        help="fail at the NaN or infinity that reaches a loop's state or an output, naming the node that made it",
    )


def run(arguments: argparse.Namespace) -> None:
    opened = common.open_model(arguments)
    if arguments.save:
        if arguments.save.suffix.lower() != ".npz":
            raise FeedError(f"{arguments.save}: expected the name of a .npz file for the outputs")
        tensor_files.check_destination(arguments.save, opened.files, "the outputs")
    outputs = opened.run(arguments.only, progress=arguments.progress, check_finite=arguments.check_finite)
    if arguments.save:  # First, since a closed pipe ends the printing.
        tensor_files.write_npz(arguments.save, outputs)
    for name, value in outputs.items():
        _show(printable(name), value)
    print(f"On {common.device_name(opened.session)}: {common.counts(opened.session)}")


def _show(name: str, value: Any) -> None:
    if isinstance(value, list):
        print(f"{name}: a sequence of {len(value)}")
        for index, item in enumerate(value[:_MOST_ITEMS_SHOWN]):
            _show(f"{name}/{index}", item)
    elif isinstance(value, np.ndarray):
        print(f"{name}: {describe(value.dtype, value.shape)}")
        print(" ", np.array2string(value, 118, threshold=_MOST_ELEMENTS_SHOWN, edgeitems=3, prefix="  "))
    else:
        print(f"{name}: {'an empty optional' if value is None else repr(value)}")
