import pytest

import cudaep
from cudaep._execution import LAUNCHES
from tests.conftest import DEVICES

TARGETS = [(device, launch) for device in DEVICES for launch in (["auto"] if device == "cpu" else LAUNCHES)]


@pytest.fixture(params=TARGETS, ids="-".join)
def compiled(request):
    """Make a compiled session, on each device and under each of its launch strategies."""
    device, launch = request.param
    return lambda model: cudaep.InferenceSession(model, device=device, tier="compiled", launch=launch)
