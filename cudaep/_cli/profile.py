"""Show where the time of a run goes, node by node or stage by stage."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from cudaep._cli import benchmark, common, made_up, tensor_files
from cudaep._errors import FeedError

_TRACE_START = b'{"traceEvents"'


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_run_options(parser)
    parser.add_argument("--trace", type=common.destination, metavar="FILE", help="write a Chrome trace, which is JSON")


def run(arguments: argparse.Namespace) -> None:
    opened = common.open_model(arguments)
    if trace := arguments.trace:
        _check_trace(trace, opened.files)
    opened = made_up.run_once(opened)
    benchmark.warm_up(opened.session, opened.run)
    with opened.naming_seed():
        profile = opened.session.profile(opened.feeds, seed=arguments.seed)
    if trace:  # First, since a closed pipe ends the printing.
        profile.save_trace(trace)
    print(profile)
    print(f"On {common.device_name(opened.session)}: {common.counts(opened.session)}")


def _check_trace(path: Path, sources: list[Path]) -> None:
    tensor_files.check_destination(path, sources, "the trace")
    # In `--trace x.npy`, the name of the trace has been forgotten.
    if os.path.isfile(path):
        with path.open("rb") as file:
            if file.read(len(_TRACE_START)) not in (_TRACE_START, b""):
                raise FeedError(f"{path}: the trace would overwrite a file that is no trace; choose another name")
