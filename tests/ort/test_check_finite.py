"""The option `check_finite`."""

import numpy as np
import pytest

from tests.ort.support import plugin
from tests.watch.test_check_finite import MASKED, looping


def test_it_names_the_node_that_made_the_nan(device):
    model = looping(MASKED)
    model.graph.output[0].CopyFrom(model.graph.input[1])
    model.graph.output[0].name = "y"
    session = plugin(model, device, alone=False, claim="faster", check_finite=True)
    feeds = {"x": np.float32([9, 3.5]), "p": np.float32([-1, 1])}
    assert session.run(None, feeds | {"n": np.array(3)})[0].tolist() == [6, 0.5]
    with pytest.raises(Exception, match=r"root' \(Sqrt\), trip 3 .* holds NaN at \[1\], from 'less' = -0\.5"):
        session.run(None, feeds | {"n": np.array(9)})
    with pytest.raises(Exception, match="needs 'loop': 'fused'"):
        plugin(model, device, "kernel", check_finite=True)
