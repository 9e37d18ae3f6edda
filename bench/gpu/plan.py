"""What is measured: the subjects of each part, and the contenders that each subject has."""

import itertools

from bench import workloads
from bench.gpu import contenders, movers, probes

PARTS = ("constants", "loops", "sweep", "helper", "tests")
"""In the order in which they run."""

SWEEP = {
    f"gru_cell of {size}": ("gru_cell", {"trips": 200, "size": size}) for size in (32, 64, 96, 128, 256, 512, 1024)
}

LOOPS = {name: (name, {}) for name in workloads.TIMED_ON_A_GPU} | SWEEP | probes.LOOPS
"""The workload and its arguments, for each subject that is a model."""

_KINDS = (workloads.SMALL_BODIES, workloads.ENSEMBLES, workloads.MIDDLING_BODIES, workloads.LARGE_BODIES)
WORKLOAD_ORDER = tuple(filter(None, itertools.chain(*itertools.zip_longest(*_KINDS))))
"""The kinds take turns, so that a run that is cut off has seen some of each."""


def subjects(parts, names, wanted=contenders.NAMES):
    """The contenders of each subject. `names` and `wanted` narrow the part "loops"."""
    loops = {name: tuple(who for who in contenders.of(name) if who in wanted) for name in names}
    by_part = {
        "constants": probes.SUBJECTS,
        "loops": {name: field for name, field in loops.items() if field},
        "sweep": dict.fromkeys(SWEEP, ("auto", *contenders.FORCED)),
        "helper": dict.fromkeys(movers.CASES, movers.NAMES),
    }
    return {subject: field for part, some in by_part.items() if part in parts for subject, field in some.items()}
