"""How far a job's result is from onnxruntime's."""

import numpy as np

FLOAT = 1e-3
"""The most by which float32 models may differ."""

QUANTISED = 0.1
"""Where activations are rounded to 8 bits, a last bit can change a whole step, and later layers amplify that."""


def difference(found, expected):
    """The root mean square of the difference over the standard deviation of `expected`, both lists of arrays."""
    if (shapes := [x.shape for x in found]) != (wanted := [x.shape for x in expected]):
        raise ValueError(f"expected results of shapes {wanted}, found {shapes}")
    ours, theirs = (np.concatenate([x.ravel() for x in arrays], dtype=np.float64) for arrays in (found, expected))
    return float(np.sqrt(np.mean((ours - theirs) ** 2)) / theirs.std())
