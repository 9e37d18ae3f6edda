"""Running one case on both tiers, and comparing them with each other and with onnxruntime."""

import os
from unittest import mock

import numpy as np

import cudaep
from cudaep._devices import sim
from tests.compiler.support import STOP_EVERYWHERE
from tests.properties.oracle import expected_outputs, widened


def _on_host(outputs):
    """Host copies of the outputs, so that a later change to an output shows."""
    return [_on_host(x) if isinstance(x, list) else np.array(cudaep.asnumpy(x)) for x in outputs]


def _assert_close(found, expected, tolerance, what, convert):
    if isinstance(expected, list):
        assert len(found) == len(expected), f"{what}: {len(found)} items, expected {len(expected)}"
        for k, pair in enumerate(zip(found, expected, strict=True)):
            _assert_close(*pair, tolerance, f"{what}, item {k}", convert)
        return
    kinds = [(convert(x).dtype, x.shape) for x in (found, expected)]
    assert kinds[0] == kinds[1], f"{what}: {kinds[0]}, expected {kinds[1]}"
    # Each side may be off by the tolerance. Generated values are far below 2**53.
    np.testing.assert_allclose(
        found.astype(np.float64), expected.astype(np.float64), rtol=0, atol=2 * tolerance, equal_nan=False, err_msg=what
    )


def _assert_same(case, found, expected, what, is_exact=False, convert=np.asarray):
    for output, a, b, tolerance in zip(case.model.graph.output, found, expected, case.tolerances, strict=True):
        _assert_close(a, b, 0 if is_exact else tolerance, f"{what}, output {output.name}", convert)


def _run_all(case, session, tier):
    kept = []
    for number, feeds in enumerate(case.feeds):
        given = {name: x.copy() for name, x in feeds.items()}
        if session.device == "sim" and number % 2:
            # A feed that is already on the device is used in place, so only such a feed could be overwritten.
            given = {name: sim.asarray(x) for name, x in given.items()}
        outputs = session.run(None, given)
        kept.append((given, outputs, _on_host(outputs)))
    for number, (given, outputs, at_first) in enumerate(kept):
        _assert_same(case, _on_host(outputs), at_first, f"{tier}, run {number} after the later runs", is_exact=True)
        for name, x in case.feeds[number].items():
            assert cudaep.asnumpy(given[name]).tobytes() == x.tobytes(), f"{tier}, run {number} changed the feed {name}"
    return [outputs for _, _, outputs in kept]


def _compare(case, device, stops_everywhere, launch):
    expected = expected_outputs(case)
    eager = _run_all(case, cudaep.InferenceSession(case.model, device=device, tier="eager"), "eager")
    for number, outputs in enumerate(expected or ()):
        _assert_same(case, eager[number], outputs, f"eager against onnxruntime, run {number}", convert=widened)
    # This tier raises for a loop that it cannot compile, so no seed passes by running eagerly twice.
    session = cudaep.InferenceSession(case.model, device=device, tier="compiled", launch=launch)
    if stops_everywhere:
        session._executor.programs.limits = STOP_EVERYWHERE
    for number, outputs in enumerate(_run_all(case, session, "compiled")):
        _assert_same(case, outputs, eager[number], f"compiled against eager, run {number}")


def check(case, device, stops_everywhere=False, launch="auto", sim_order="ascending"):
    """Assert that the tiers and onnxruntime agree. An error gets a note with a script that repeats this call."""
    try:
        with mock.patch.dict(os.environ, CUDAEP_SIM_ORDER=sim_order):
            _compare(case, device, stops_everywhere, launch)
    except Exception as error:
        error.add_note(
            "# This script repeats the failure, from the root of the repository.\n"
            "import numpy as np, onnx\n"
            "from tests.properties.cases import Case\n"
            "from tests.properties.checks import check\n"
            f"case = {case.as_python()}\n"
            f"check(case, {device!r}, {stops_everywhere=}, {launch=}, {sim_order=})"
        )
        raise
