"""Mutated models in both tiers, in a worker process so that a crash or a hang is a finding too.

    python -m tests.safety.fuzz 0:20000 [--sanitize] [--no-builds] [--show]

A seed gives the same trial each time, for one version of onnx and of hypothesis.
"""

import argparse
import collections
import contextlib
import functools
import os
import pickle
import random
import subprocess
import sys
import tempfile

import onnx

from cudaep._execution import LAUNCHES
from tests.ops import node_cases
from tests.properties.cases import generate
from tests.safety import mutations, sanitizers
from tests.safety.verdicts import Trial
from tests.session.support import ROOT


@functools.cache
def _node_cases():
    """ONNX's node cases, grouped by operator so that those with hundreds of cases get no more than their share."""
    groups = collections.defaultdict(list)
    for _, case in sorted(node_cases.cases().items()):
        if len(case.model.graph.node) < 30:
            groups[" ".join(sorted({node.op_type for node in case.model.graph.node[:1]}))].append(case)
    return list(groups.values())


def _original(rng):
    if rng.random() < 0.15:
        case = generate(rng.randrange(10**6))
        return case.model, case.feeds[: rng.choice((1, 2))]
    case = rng.choice(rng.choice(_node_cases()))
    feeds = {x.name: node_cases.as_arrays(y) for x, y in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
    # After a first run, the shapes that differ in the second are run-time dimensions.
    return onnx.load_from_string(case.model.SerializeToString()), [dict(feeds) for _ in range(rng.choice((1, 1, 2)))]


def trial(seed):
    rng = random.Random(seed)
    model, feeds = _original(rng)
    for mutate in rng.choices(list(mutations.WEIGHTS), list(mutations.WEIGHTS.values()), k=rng.choice((1, 2, 2, 3, 5))):
        with contextlib.suppress(ValueError):  # A constant that an earlier change has made unreadable.
            mutate(rng, model, feeds)
    data = mutations.change_bytes(rng, model.SerializeToString()) if rng.random() < 0.12 else model.SerializeToString()
    if seed % 8 == 7:
        return Trial(data, feeds, "sim", seed % 64 == 7, rng.choice(LAUNCHES))
    return Trial(data, feeds, builds=seed % 4 == 0)


class Worker(contextlib.AbstractContextManager):
    """A child process that judges trials. It is started again after a crash."""

    def __init__(self, environment=None):
        self._environment, self._process = os.environ | {"OMP_NUM_THREADS": "2"} | (environment or {}), None

    def judge(self, trial):
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.safety.verdicts"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=ROOT,
                env=self._environment,
            )
        try:
            pickle.dump(tuple(trial), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._log.seek(0)
            finding = f"exit status {status}: {self._log.read(1500).decode(errors='replace')}"
            self.__exit__()
            return "crashed", finding

    def __exit__(self, *_):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._log.close()
            self._process = None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="+", help="a seed, or a range such as 0:1000")
    parser.add_argument("--sanitize", action="store_true", help="build every trial, with ASan and UBSan")
    parser.add_argument("--no-builds", action="store_true", help="stop the compiled tier at the source")
    parser.add_argument("--show", action="store_true", help="print each finding's model and feeds")
    arguments, tally = parser.parse_args(), collections.Counter()
    bounds = [list(map(int, text.split(":"))) for text in arguments.seeds]
    changes = {"device": "cpu", "builds": True, "launch": "auto"} if arguments.sanitize else {}
    changes |= {"builds": False} if arguments.no_builds else {}
    with Worker(sanitizers.environment() if arguments.sanitize else None) as worker:
        for seed in (seed for given in bounds for seed in (range(*given) if len(given) > 1 else given)):
            each = trial(seed)._replace(**changes)
            reach, finding = worker.judge(each)
            tally.update([reach, *["findings"] * bool(finding)])
            if finding:
                print(f"seed {seed} on {each.device}: {finding}", flush=True)
            if finding and arguments.show:
                print(onnx.printer.to_text(onnx.load_from_string(each.model)), each.feeds, flush=True)
    print(dict(tally))
    sys.exit(tally["findings"] > 0)


if __name__ == "__main__":
    main()
