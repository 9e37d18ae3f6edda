"""The example, run as its users run it."""

import zlib

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from tests.devices.ptxas import ON_STAND_IN
from tests.session.support import ROOT, python

CELLS, STEPS, FRAMES = 12, 15, 3


def pixels_of(path):
    data = path.read_bytes()
    rows = np.frombuffer(zlib.decompress(data[data.index(b"IDAT") + 4 : -16]), np.uint8).reshape(4 * CELLS, -1)
    return rows[:, 1:].reshape(4 * CELLS, 4 * CELLS, 3)


def drawn(colours):
    """Four times as large by linear interpolation, and in sRGB."""
    at, cells = (np.arange(4 * CELLS) + 0.5) / 4 - 0.5, np.arange(CELLS)
    weights = np.stack([np.interp(at, cells, unit) for unit in np.eye(CELLS)], axis=1)
    linear = np.einsum("yi,xj,ijc->yxc", weights, weights, colours[..., :3]).clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.usefixtures("lavapipe")
def test_the_pictures_show_what_onnxruntime_computes(device, tmp_path, monkeypatch):
    if device.startswith("cuda") and ON_STAND_IN:
        pytest.skip("no Vulkan device shares this driver's memory")
    options = ["--device", device, "--cells", CELLS, "--steps", STEPS, "--frames", FRAMES]
    result = python("examples/vulkan_spirals.py", tmp_path / "frames", *options, PYTHONPATH=str(ROOT))
    assert result.returncode == 0, result.stderr

    monkeypatch.syspath_prepend(ROOT / "examples")
    import vulkan_spirals

    oracle = onnxruntime.InferenceSession(onnx.parser.parse_model(vulkan_spirals.MODEL).SerializeToString())
    grid, paths = vulkan_spirals.first_grid(CELLS), sorted((tmp_path / "frames").iterdir())
    assert len(paths) == FRAMES
    for path in paths:
        grid, colours = oracle.run(None, {"steps": np.array(STEPS), "grid": grid})
        # Rounding to 8 bits, and the precision that Vulkan allows a filter and the conversion to sRGB.
        np.testing.assert_allclose(pixels_of(path), drawn(colours), atol=1.5)
