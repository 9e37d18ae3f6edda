import pytest

import cudaep
from cudaep._ops import custom, registry


@pytest.fixture(params=["eager", "compiled"])
def tier(request):
    return request.param


@pytest.fixture
def load(device, tier):
    """Make a session, on each device and in each tier."""
    return lambda model: cudaep.InferenceSession(model, device=device, tier=tier)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """The kernels that a test registers go with it."""
    monkeypatch.setattr(registry, "_versions", {key: dict(x) for key, x in registry._versions.items()})
    monkeypatch.setattr(custom, "registered", {})
