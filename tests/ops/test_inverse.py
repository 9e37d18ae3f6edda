"""Inverse and Det, as straight-line code and as a loop."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from tests.compiler.support import by_onnxruntime, in_loops, noise, planned
from tests.session.support import WAYS, assert_fails, parse, run


def _model(text):
    model = parse(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def _run_on_each(way, op, arrays):
    feeds = {f"x{k}": x for k, x in enumerate(arrays)}
    nodes = "  ".join(f"y{k} = {op}(x{k})" for k in range(len(arrays)))
    model = _model(f"({', '.join(feeds)}) => ({', '.join(feeds).replace('x', 'y')}) {{ {nodes} }}")
    device, tier, launch = WAYS[way]
    return run(cudaep.InferenceSession(model, device=device, tier=tier, launch=launch, fallback=False), **feeds)


def _in_need_of_pivoting(shape, dtype):
    """Well-conditioned matrices with a 0 in the corner, whose large entries lie in a random order."""
    n, rng = shape[-1], np.random.default_rng(0)
    x = noise(*shape) / (2 * n) + np.eye(n)[rng.permuted(np.broadcast_to(np.arange(n), shape[:-1]), axis=-1)]
    x[..., 0, 0] *= abs(x[..., 0, 0]) > 0.5
    return x.astype(dtype)


_CASES = [((1, 1), "f"), ((3, 3), "d"), ((6, 6), "f"), ((2, 19, 4, 4), "f"), ((21, 6, 6), "d"), ((2, 17, 17), "f")]
_CASES += [((5, 2, 2), "e"), ((0, 3, 3), "f")]


@pytest.mark.parametrize("way", WAYS)
def test_inverse(way):
    arrays = [_in_need_of_pivoting(*case) for case in _CASES]
    for x, found in zip(arrays, _run_on_each(way, "com.microsoft.Inverse", arrays), strict=True):
        expected = np.linalg.inv(x.astype(np.float64)).astype(x.dtype)
        np.testing.assert_allclose(found, expected, rtol=0, atol=8 * np.finfo(x.dtype).eps, strict=True)


@pytest.mark.parametrize("way", ["c", "block"])
def test_small_determinants(way):
    arrays = [*(_in_need_of_pivoting(*case) for case in _CASES[:4]), np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]])]
    for x, found in zip(arrays, _run_on_each(way, "Det", arrays), strict=True):
        expected = np.linalg.det(x.astype(np.float64)).astype(x.dtype)
        np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(x.dtype).eps, strict=True)


@pytest.mark.parametrize("way", ["c", "eager on cpu", "block"])
@pytest.mark.parametrize("n", [3, 9])
def test_a_singular_matrix_gives_what_is_not_finite_and_spoils_no_other(way, n):
    x = np.stack([np.eye(n, dtype=np.float32)] * 4)
    x[0], x[1, 1], x[2, 1, 2] = 0, x[1, 0], np.nan
    (found,) = _run_on_each(way, "com.microsoft.Inverse", [x])
    (expected,) = by_onnxruntime(_model("(float[4,N,N] x) => (y) { y = com.microsoft.Inverse(x) }"), {"x": x})
    assert [np.isfinite(y).all((1, 2)).tolist() for y in (found, expected)] == [[False, False, False, True]] * 2
    np.testing.assert_array_equal(found[3], x[3])


def test_sizes_that_change_from_run_to_run(device):
    session = cudaep.InferenceSession(_model("(x) => (y) { y = com.microsoft.Inverse(x) }"), device, "compiled")
    for shape in [(2, 3, 3), (5, 3, 3), (3, 5, 5), (2, 0, 0), (1, 1, 1)]:
        x = _in_need_of_pivoting(shape, np.float64) if shape[-1] else np.ones(shape)
        np.testing.assert_allclose(run(session, x=x)[0], np.linalg.inv(x), rtol=0, atol=1e-14, strict=True)


def test_bad_operands_are_refused():
    for x, words in [(noise(2, 3), "square"), (noise(3), "rank 2"), (np.eye(2, dtype=np.int32), "floats")]:
        assert_fails(lambda x=x: _run_on_each("c", "com.microsoft.Inverse", [x]), "Inverse", words)


@pytest.mark.parametrize(("shape", "stages"), [((3, 3), 0), ((6, 6), 1), ((5, 4, 4), 1)])
def test_a_small_inverse_is_straight_line_code(shape, stages):
    body = "g (int64 i, bool c, v) => (c, w) { w = com.microsoft.Inverse(v) }"
    model = _model(f"(int64 n, x) => (y) {{ y = Loop(n, , x) <body = {body}> }}")
    program = planned(model, {"n": 3, "x": noise(*shape)})
    assert (len(in_loops(program, statements.Stage)), in_loops(program, statements.While)) == (stages, [])
