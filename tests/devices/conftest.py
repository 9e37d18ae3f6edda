import os

import numpy as np
import pytest

from cudaep._devices import open_device
from tests.devices.support import open_sim

NAMES = os.environ.get("CUDAEP_TEST_DEVICES", "cpu,sim").split(",")
VARIANTS = [v for name in NAMES for v in (["sim-ascending", "sim-descending"] if name == "sim" else [name])]


def _activated(variant):
    kind, _, order = variant.partition("-")
    device = open_sim(order) if kind == "sim" else open_device(variant)
    with device.activate(), np.errstate(all="ignore"):  # As in the eager tier.
        yield device


@pytest.fixture(params=VARIANTS)
def active(request):
    """Each device under test, activated. The simulator comes in both thread orders."""
    yield from _activated(request.param)


@pytest.fixture(params=[variant for variant in VARIANTS if variant != "cpu"])
def cuda_like(request):
    """Each device under test that runs CUDA source, activated."""
    yield from _activated(request.param)


@pytest.fixture
def simulated():
    yield from _activated("sim-ascending")
