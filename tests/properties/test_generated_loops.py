"""Compiled against eager against onnxruntime, on models that hypothesis draws and shrinks.

CUDAEP_PROPERTY_SEEDS chooses the seeds, each of which gives one model: a count such as 500, or a range such as 137:138.
"""

import os

import pytest

from cudaep._execution import LAUNCHES
from tests.conftest import DEVICES
from tests.properties.cases import try_seed
from tests.properties.checks import check

_QUICK = {"cpu": "241:257", "sim": "42:48", "cuda": "241:257"}
"""Short stretches of seeds that are rich in nested loops, branches, and kinds of carried value."""


def _seeds(device):
    start, _, stop = (os.environ.get("CUDAEP_PROPERTY_SEEDS") or _QUICK[device]).rpartition(":")
    return range(int(start or 0), int(stop))


@pytest.mark.parametrize(("device", "seed"), [(device, seed) for device in DEVICES for seed in _seeds(device)])
def test_tiers_agree(device, seed):
    # These go by the seed instead of being drawn, so that any six in a row meet each launch in each way.
    launch = "auto" if device == "cpu" else LAUNCHES[seed % 3]
    stops_everywhere, sim_order = seed % 6 < 3, "descending" if seed % 2 else "ascending"
    try_seed(seed, lambda case: check(case, device, stops_everywhere, launch, sim_order))
