"""Check a model's outputs against onnxruntime's, and then compare their times."""

from __future__ import annotations

import argparse
import importlib
import math
import time

from cudaep._cli import benchmark, common, made_up
from cudaep._cli.agreement import Tolerance
from cudaep._cli.comparison import Comparison
from cudaep._cli.peers import peers
from cudaep._errors import Error, printable
from cudaep._session.feeds import quoted


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_run_options(parser)
    for flag, default, what in (
        ("--rtol", 1e-3, "the relative tolerance for floats"),
        ("--atol", 1e-4, "the absolute tolerance for floats"),
        ("--seconds", 1.0, "how long to time each session"),
    ):
        parser.add_argument(flag, type=_amount, default=default, help=f"{what} (default: {default})")
    parser.add_argument("--no-check", action="store_true", help="time the model without comparing its outputs")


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
        raise Error(f"bench needs onnxruntime ({error}); run pip install onnxruntime") from None
    opened = common.open_model(arguments)
    start = time.perf_counter()
    opened = made_up.run_once(opened)
    session, feeds = opened.session, opened.feeds
    outputs = benchmark.warm_up(session, opened.run)
    first, counts = time.perf_counter() - start, common.counts(session)

    tolerance = Tolerance(arguments.rtol, arguments.atol)
    comparison = Comparison(opened, outputs, tolerance)
    seconds: dict[str, float] = {}
    # One at a time, and before cudaep's turn is timed all are gone: an idle one's threads spin.
    for peer in peers(onnxruntime, opened.model, session.device):
        if peer.is_as_named(theirs := peer.open()):
            if arguments.no_check:
                peer.run(theirs, feeds)
            else:
                comparison.check(peer, theirs)
            if session.device != "sim":
                seconds[peer.name] = benchmark.median_seconds(theirs, feeds, arguments.seconds)
        del theirs
    if arguments.no_check:
        print("The outputs were not compared with onnxruntime's, because of --no-check.")
    else:
        _print_comparison(list(outputs), comparison.reasons, f"onnxruntime {onnxruntime.__version__}", tolerance)
    print(f"On {common.device_name(session)}: {counts}")
    if session.device == "sim":
        print(benchmark.NOT_TIMED)
        return
    with opened.naming_seed():
        ours = benchmark.median_seconds(session, feeds, arguments.seconds, seed=arguments.seed)
    benchmark.print_table({f"cudaep ({session.device})": ours, **seconds})
    rival = min(seconds, key=seconds.__getitem__)
    print(f"\ncudaep is {seconds[rival] / ours:.2f}x as fast as {rival}.")
    print(f"Warming it up, which compiles whatever is not in the cache, took {first * 1e3:.0f} ms.")


def _print_comparison(names: list[str], reasons: dict[str, str], peer: str, tolerance: Tolerance) -> None:
    within = f"{peer} (rtol={tolerance.rtol:g}, atol={tolerance.atol:g})"
    if not reasons:
        print(f"The outputs agree with {within}.")
    elif same := [name for name in names if name not in reasons]:
        print(printable(f"These outputs agree with {within}: {quoted(same)}."))
    for reason in dict.fromkeys(reasons.values()):
        listed = quoted([name for name in reasons if reasons[name] == reason])
        print(printable(f"The values of {listed} were not compared one by one, because {reason}."))
