"""Fewer compilations for tests whose cases differ only in what all launch strategies share."""

import pytest

from cudaep._execution import LAUNCHES
from tests.conftest import DEVICES


def launches_in_turn(name, cases):
    """Parametrize `name` and the fixture `compiled`: each case runs on each device, under one of its strategies."""
    assert len(cases) >= len(LAUNCHES)
    rows = [
        pytest.param((device, launch), case, id=f"{device}-{launch}-{case}")
        for k, case in enumerate(cases)
        for device in DEVICES
        for launch in ["auto" if device == "cpu" else LAUNCHES[k % len(LAUNCHES)]]
    ]
    return pytest.mark.parametrize(("compiled", name), rows, indirect=["compiled"])
