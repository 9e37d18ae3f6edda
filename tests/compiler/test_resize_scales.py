"""Resize with scales that are known only at run time."""

import numpy as np
import pytest

import cudaep
from tests.compiler.support import count_translations, noise
from tests.compiler.untidy import assert_compiles, model_of
from tests.session.support import assert_same, f32

SCALES = [(2, 2), (0.7, 1.5), (1, 3), (0.3, 0.5), (0, 1), (np.nan, 1)]


def _model(node, opset=21):
    return model_of(f"(float[1,2,10,6] x, float[4] scales) => (float[] y) {{ y = {node} }}", opset)


@pytest.mark.parametrize(
    ("device", "node", "opset"),
    [
        ("cpu", 'Resize<mode = "nearest">(x, , scales)', 21),
        ("sim", 'Resize<mode = "linear">(x, , scales)', 21),
        ("cpu", 'Resize<mode = "cubic", antialias = 1>(x, , scales)', 21),
        ("cpu", 'Resize<mode = "nearest">(x, scales)', 10),
    ],
)
def test_one_program_serves_all_scales_of_an_image(device, node, opset, monkeypatch):
    model, made = _model(node, opset), count_translations(monkeypatch)
    runs = ({"x": noise(1, 2, 10, 6), "scales": f32(1, 1, *pair)} for pair in SCALES)
    assert_compiles(cudaep.InferenceSession(model, device, "compiled"), model, runs)
    assert len(made) == 1


def test_channels_may_be_resized_too():
    model = _model('Resize<mode = "nearest">(x, , scales)')
    runs = ({"x": noise(1, 2, 10, 6), "scales": f32(*scales)} for scales in [(1, 2, 1.5, 1), (3, 0.5, 1, 1)])
    assert_compiles(cudaep.InferenceSession(model, "cpu", "compiled"), model, runs)


def test_a_scale_of_one_spreads_no_infinity():
    session = cudaep.InferenceSession(_model('Resize<mode = "linear">(x, , scales)'), "cpu", "compiled")
    x = noise(1, 2, 10, 6)
    x[0, 1, 4, 3] = np.inf
    assert_same(session.run(None, {"x": x, "scales": f32(1, 1, 1, 1)}), [x])
