"""Check a model's outputs against onnxruntime's, and then compare their times."""

from __future__ import annotations

import argparse
import importlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from cudaep._cli import benchmark, common, tensor_files
from cudaep._dtypes import FLOATS, describe
from cudaep._errors import Error
from cudaep._graph.loader import BINARY, format_of

_FATAL_ONLY = 4


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_limits(parser)
    for flag, default, what in (
        ("--rtol", 1e-3, "the relative tolerance for floats"),
        ("--atol", 1e-4, "the absolute tolerance for floats"),
        ("--seconds", 1.0, "how long to time each session"),
    ):
        parser.add_argument(flag, type=_amount, default=default, help=f"{what} (default: {default})")


def _amount(word: str) -> float:
    try:
        if 0 <= (value := float(word)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, found {word!r}")


def run(arguments: argparse.Namespace) -> None:
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise Error(f'bench needs onnxruntime ({error}); run pip install ".[ort]" in a clone of cudaep') from None
    opened = common.open_model(arguments)
    session, feeds = opened.session, opened.inputs.feeds
    start = time.perf_counter()
    opened.run()
    outputs = opened.run()  # Those of the tier that is timed, which a first run may not have.
    first = time.perf_counter() - start

    seconds: dict[str, float] = {}
    # One at a time, and before cudaep's turn is timed all are gone: an idle one's threads spin.
    for name, peer, expected in _peers(onnxruntime, opened):
        check(outputs, expected, arguments.rtol, arguments.atol)
        if session.device != "sim":
            seconds[name] = benchmark.median_seconds(peer, feeds, arguments.seconds)
        del peer
    print(f"The outputs agree with onnxruntime {onnxruntime.__version__} ", end="")
    print(f"(rtol={arguments.rtol:g}, atol={arguments.atol:g}).")
    print(f"On {common.device_name(session)}: {common.counts(session)}")
    if session.device == "sim":
        print(benchmark.NOT_TIMED)
        return
    ours = benchmark.median_seconds(session, feeds, arguments.seconds)
    benchmark.print_table({f"cudaep ({session.device})": ours, **seconds})
    rival = min(seconds, key=seconds.__getitem__)
    print(f"\ncudaep is {seconds[rival] / ours:.2f}x as fast as {rival}.")
    print(f"Its first two runs, which compile whatever is not in the cache, took {first * 1e3:.0f} ms.")


def _peers(onnxruntime: Any, opened: common.OpenedModel) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each onnxruntime session to compare with, and its outputs.

    Small loops are often fastest on one thread of the CPU, so that is always among them.
    """
    cpu, cuda = "CPUExecutionProvider", "CUDAExecutionProvider"
    setups: list[tuple[str, int, list[Any]]] = [("CPU, 1 thread", 1, [cpu]), ("CPU, default threads", 0, [cpu])]
    kind, _, index = opened.session.device.partition(":")
    if kind == "cuda" and cuda in onnxruntime.get_available_providers():
        setups.append(("CUDA", 0, [(cuda, {"device_id": index or "0", "use_tf32": "0"}), cpu]))
    # onnxruntime reads no text format.
    model = str(opened.model) if format_of(opened.model) == BINARY else onnx.load(opened.model).SerializeToString()
    for name, threads, providers in setups:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
        try:
            peer = onnxruntime.InferenceSession(model, options, providers)
            outputs = peer.run(None, opened.inputs.feeds)
        except Exception as error:  # Its exceptions have no common base.
            raise Error(f"cudaep runs the model, but onnxruntime ({name}) does not: {error}") from None
        # Without its CUDA libraries, it moves to the CPU by itself.
        if name != "CUDA" or cuda in peer.get_providers():
            yield f"onnxruntime ({name})", peer, dict(zip([x.name for x in peer.get_outputs()], outputs, strict=True))
        del peer


def check(outputs: Mapping[str, Any], expected: Mapping[str, Any], rtol: float, atol: float) -> None:
    """Raise unless the outputs agree with onnxruntime's."""
    ours, theirs = dict(tensor_files.flattened(outputs)), dict(tensor_files.flattened(expected))
    for name in {**ours, **theirs}:
        found, wanted = ours.get(name), theirs.get(name)
        differs = f"nothing is timed, because the output '{name}' differs from onnxruntime's"
        if found is None or wanted is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            one, other = ("absent" if x is None else describe(x.dtype, x.shape) for x in (found, wanted))
            raise Error(f"{differs}: it is {one} in cudaep and {other} there")
        is_float = found.dtype in FLOATS
        wrong = ~(np.isclose(found, wanted, rtol, atol, equal_nan=True) if is_float else np.asarray(found == wanted))
        if wrong.any():
            raise Error(
                f"{differs} in {wrong.sum()} of {wrong.size} elements; at {np.argwhere(wrong)[0].tolist()} it is "
                f"{found[wrong][0]!s} in cudaep and {wanted[wrong][0]!s} there"
                + "; if that is only rounding, raise --rtol or --atol"
                * is_float
            )
