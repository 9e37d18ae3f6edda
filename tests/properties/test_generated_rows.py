"""Loops that run by rows give what the eager tier gives, on every worker and however often they are suspended."""

import os
import re

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower.rows import plans, slices
from tests.compiler.support import assert_close
from tests.properties import rows

SEEDS = range(*map(int, os.environ.get("CUDAEP_PROPERTY_SEEDS", "10").split(":")))


def outcome(session, feeds):
    try:
        return cudaep.asnumpy(session.run(None, feeds)), session.last_run.trips
    except cudaep.Error as error:
        # Of several indices that are out of range, a row reports its own.
        return re.sub(r"index -?\d+| \(in row .*", "", str(error)), None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [rows.wide_loop, rows.mapped_loop])
def test_rows_agree_with_the_eager_tier(make, seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    model, all_feeds = make(rng)
    choice, cycles = rng.integers(2), [300, 20_000, 1 << 22][rng.integers(3)]
    monkeypatch.setattr(plans, "_cheapest", lambda options, *_: options[choice % len(options)][1] if options else None)
    monkeypatch.setattr(slices, "_slice", lambda _: cycles)
    launch = "auto" if device == "cpu" else ["auto", "auto", "block", "grid", "staged"][rng.integers(5)]
    session = cudaep.InferenceSession(model, device, "compiled", launch=launch)
    eager = cudaep.InferenceSession(model, "cpu", "eager")
    for feeds in all_feeds:
        (found, trips), (expected, expected_trips) = outcome(session, feeds), outcome(eager, feeds)
        if isinstance(expected, str) or isinstance(found, str):
            assert found == expected
        else:
            assert_close(found, expected)
        assert trips == expected_trips
