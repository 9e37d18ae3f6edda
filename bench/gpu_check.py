"""The test suite and the timings on a GPU, in under 8 minutes, with no network and no install step.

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

from bench.gpu import measurements, suite
from bench.gpu.processes import ROOT
from bench.gpu.report import Report
from bench.workloads import LARGE_BODIES, SMALL_BODIES

SHARE_FOR_TESTS = 0.4


def parse():
    names = (*SMALL_BODIES, *LARGE_BODIES[:2])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda (the default), cuda:N, or sim: a rehearsal that times nothing")
    add("--out", type=Path, default=ROOT / "build" / "gpu_check", help="the folder for the results (build/gpu_check)")
    add("--seconds", type=float, default=450, help="the deadline for everything (450)")
    add("--jobs", type=int, default=min(cores, 16), help="test files run at once, each with a CUDA context")
    add("--tests", type=Path, nargs="*", metavar="FILE", help="only these test files, or none")
    add("--workloads", nargs="*", choices=names, default=names, metavar="NAME", help="only these workloads, or none")
    arguments = parser.parse_args()
    if not re.fullmatch(r"sim|cuda(:[0-9]+)?", arguments.device):
        parser.error(f"expected --device to be cuda, cuda:N or sim, found {arguments.device!r}")
    if not (arguments.seconds > 0 and arguments.jobs > 0):
        parser.error("--seconds and --jobs must be positive")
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
    files = list(dict.fromkeys(suite.name_of(file) for file in files))
    plan = measurements.plan(dict.fromkeys(arguments.workloads))
    report = Report(arguments.out, device, files, plan)
    with tempfile.TemporaryDirectory(prefix="cudaep-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        machine = measurements.describe_machine(device, scratch, deadline)
        report.set_machine(machine)
        if machine["status"] != "ok":
            sys.exit(f"gpu_check: nothing was run: {machine['detail']}\n`python -m cudaep doctor` may say more.")
        tests_end = time.monotonic() + SHARE_FOR_TESTS * (deadline - time.monotonic())
        suite.run(files, device, arguments.jobs, scratch, tests_end, report.set_tests)
        measurements.run(plan, device, scratch, deadline, report.set_measurement)
    report.finish()
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())
