"""The timings and then the test suite on a GPU, until a deadline, with no network and no install step.

It writes gpu_check.json and gpu_check.md, and rewrites both after every result. Its status is 1 if anything failed,
3 if nothing failed but the deadline cut something off, and 0 otherwise. A missed speed target is no failure.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The checkout need not be installed.

from bench.gpu import contenders, plan, report, rounds, suite
from bench.gpu.processes import ROOT


def parse():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument

    def add_choice(option, names, what):
        add(option, nargs="*", choices=names, default=names, metavar="NAME", help=f"only {what}: {' '.join(names)}")

    add("--device", default="cuda", help="cuda (the default), cuda:N, or sim: a rehearsal that times nothing")
    add("--out", type=Path, default=ROOT / "build" / "gpu_check", help="the folder for the results (build/gpu_check)")
    add("--seconds", type=float, default=540, help="the deadline for everything (540)")
    add("--resume", type=Path, metavar="FILE", help="an earlier gpu_check.json, whose results are kept and not redone")
    add("--tiny", action="store_true", help="a rehearsal at tiny sizes, which gives no verdicts")
    add("--jobs", type=int, default=min(cores, 16), help="test files run at once, each with a CUDA context")
    add_choice("--parts", plan.PARTS, "these parts")
    add_choice("--workloads", plan.WORKLOAD_ORDER, "these loops")
    add_choice("--contenders", contenders.NAMES, "these ways to run the loops")
    add("--tests", type=Path, nargs="*", metavar="FILE", help="only these test files, or none")
    arguments = parser.parse_args()
    if not re.fullmatch(r"sim|cuda(:[0-9]+)?", arguments.device):
        parser.error(f"expected --device to be cuda, cuda:N or sim, found {arguments.device!r}")
    if not (arguments.seconds > 0 and arguments.jobs > 0):
        parser.error("--seconds and --jobs must be positive")
    arguments.tiny |= arguments.device == "sim"
    try:
        arguments.earlier = earlier = arguments.resume and report.read(arguments.resume)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use --resume: {error}")
    if earlier and (earlier["device"], earlier["tiny"]) != (arguments.device.partition(":")[0], arguments.tiny):
        parser.error("cannot use --resume: that report was made with another --device or --tiny")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use --out: {error}")
    return arguments


def select(device):
    """Hides the other GPUs from the children, so that every library takes the same one by default."""
    kind, _, index = device.partition(":")
    if index:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [index] if visible is None else visible.split(",")[int(index) :][:1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
    return kind


def main():
    arguments = parse()
    deadline, device = time.monotonic() + arguments.seconds, select(arguments.device)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding ends the children.
    files = sorted(ROOT.glob("tests/**/test_*.py")) if arguments.tests is None else arguments.tests
    files = list(dict.fromkeys(map(suite.name_of, files))) if "tests" in arguments.parts else []
    subjects = plan.subjects(arguments.parts, arguments.workloads, arguments.contenders)
    results = report.Report(arguments.out, device, arguments.tiny, files, subjects, arguments.earlier)
    with tempfile.TemporaryDirectory(prefix="cudaep-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        with rounds.Workers(device, arguments.tiny, scratch, deadline) as workers:
            if problem := results.set_machine(workers.ask("auto", "describe")):
                sys.exit(f"gpu_check: nothing was run: {problem}")
            rounds.run(results.plan, workers, results.set_measurement)
        suite.run(results.files, device, arguments.jobs, scratch, deadline, results.set_tests)
    results.finish()
    return results.exit_status()


if __name__ == "__main__":
    sys.exit(main())
