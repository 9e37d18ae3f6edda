"""Generated C under ASan and UBSan, and proof that they would see a fault in it."""

import pytest

from tests.safety import sanitizers
from tests.session.support import python


@pytest.fixture(scope="module")
def variables():
    return sanitizers.environment() or pytest.skip("the C compiler has no libasan.so")


def test_the_projects_models_are_clean(variables):
    result = python("-m", "tests.safety.sanitizers", **variables)
    assert result.stdout.splitlines()[-1:] == ["4 ran to their end without a report"], result.stderr
    assert result.returncode == 0


PLANTED = """
import os, re, sys
import numpy as np
import cudaep
from cudaep._devices.cpu.device import CpuDevice
from tests.safety import sanitizers
from tests.session.support import parse

sanitizers.switch_on()
model = parse('''(int64 n, float[33] x, int32[33] d) => (y, rows, q) {
  y, rows = Loop(n, , x) <body = g (i, c, v) => (c, w, w) { s = CumSum(v, axis) w = Mul(s, x) }>
  q = Div(d, d)
}''', axis=0)
load = CpuDevice.load_program
for pattern, fault in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        CpuDevice.load_program = lambda device, source: load(device, re.sub(pattern, fault, source))
        feeds = {"n": 3, "x": np.ones(33, np.float32), "d": np.ones(33, np.int32)}
        cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds)
        os._exit(0)
    print(os.wait()[1] != 0, flush=True)
    os.write(2, bytes(1))
"""

# Each stage's last operand of some kind is moved on by one element.
FAULTS = {
    "arena": (r"(stage.*\(double \*\)\(arena \+ \d+\))", r"\1 + 1", "use-after-poison"),
    "buffer that grows": (r"(stage.*\(float \*\)frame\[\d+\])(\), v)", r"\1 + 1\2", "use-after-poison"),
    "output": (r"(stage.*\(int \*\)frame\[\d+\])(\)\);)", r"\1 + 1\2", "heap-buffer-overflow"),
    "division": ("budget--;", "budget -= 1 / (frame[STOP] > 99);", "division by zero"),
}


def test_planted_faults_are_reported(variables):
    changes = [text for pattern, fault, _ in FAULTS.values() for text in (pattern, fault)]
    result = python("-c", PLANTED, "^$", "", *changes, **variables)
    clean, *reports, _ = result.stderr.split("\0")
    assert (clean, result.stdout.split()) == ("", ["False"] + ["True"] * len(FAULTS))
    for report, (_, _, words) in zip(reports, FAULTS.values(), strict=True):
        assert words in report
