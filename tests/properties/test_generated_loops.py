"""Compiled against eager against onnxruntime, on generated models.

CUDAEP_PROPERTY_SEEDS chooses the seeds: a count such as 500, or a range such as 137:138.
"""

import os

import onnx
import pytest

from cudaep._execution import LAUNCHES
from tests.conftest import DEVICES
from tests.properties.cases import generate
from tests.properties.checks import check
from tests.properties.oracle import expected_outputs

_QUICK = {"cpu": 16, "sim": 6, "cuda": 16}
_SURVEYED = range(100)


def _seeds(device):
    start, _, stop = (os.environ.get("CUDAEP_PROPERTY_SEEDS") or str(_QUICK[device])).rpartition(":")
    return range(int(start or 0), int(stop))


@pytest.mark.parametrize(("device", "seed"), [(device, seed) for device in DEVICES for seed in _seeds(device)])
def test_tiers_agree(device, seed, monkeypatch):
    case = generate(seed)
    monkeypatch.setenv("CUDAEP_SIM_ORDER", "descending" if seed % 2 else "ascending")
    launch = "auto" if device == "cpu" else LAUNCHES[seed % 3]
    try:
        check(case, device, expected_outputs(case), stops_everywhere=seed % 5 < 2, launch=launch)
    except Exception as error:
        error.add_note(f"Repeat with CUDAEP_PROPERTY_SEEDS={seed}:{seed + 1}\n{onnx.printer.to_text(case.model)}")
        raise


def test_most_seeds_reach_onnxruntime():
    reached = [expected_outputs(generate(seed)) is not None for seed in _SURVEYED]
    assert sum(reached) >= 0.9 * len(reached)


def test_a_seed_always_gives_the_same_model():
    assert all(generate(seed).model == generate(seed).model for seed in range(10))
