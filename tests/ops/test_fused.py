"""The normalisations, activations and products that onnxruntime's optimiser fuses, against onnxruntime."""

import re

import numpy as np
import pytest

import cudaep
from tests.ops.microsoft import case, check, check_compiled, noise
from tests.ops.one_node import Case

X = noise(2, 3, 8)


def halves(*arrays):
    return [x.astype(np.float16) for x in arrays]


def only(subject, *kept):
    """The case without its other outputs."""
    for k in set(range(len(subject.node.output))) - set(kept):
        subject.node.output[k] = ""
    return subject


def normalizations():
    yield Case("SimplifiedLayerNormalization", 17, X, noise(8))
    yield Case("SimplifiedLayerNormalization", 17, X, noise(3, 8), axis=1, epsilon=0.1, outputs=2)
    yield Case("SimplifiedLayerNormalization", 17, *halves(X, noise(8)))
    yield Case("LayerNormalization", 11, X, noise(8), noise(8), epsilon=0.1)
    yield case("SkipLayerNormalization", X, noise(2, 3, 8), noise(8))
    yield case("SkipLayerNormalization", X, noise(3, 8), noise(8), noise(8), noise(8), epsilon=0.1, outputs=4)
    yield only(case("SkipLayerNormalization", *halves(X, noise(1, 3, 8), noise(8), noise(8)), outputs=4), 0, 3)
    yield case("SkipSimplifiedLayerNormalization", X, noise(2, 3, 8), noise(8), noise(8), epsilon=0.1, outputs=4)
    yield only(case("SkipSimplifiedLayerNormalization", noise(3, 8), noise(3, 8), noise(8), outputs=4), 0, 3)


CASES = [*normalizations()]


@pytest.mark.parametrize("subject", CASES, ids=str)
def test_matches_onnxruntime(subject):
    check(subject)


def test_compiles(device):
    check_compiled(list({subject.op_type: subject for subject in CASES}.values()), device)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (case("SkipLayerNormalization", X, X, noise(3)), "expected gamma to have shape [8], found [3]"),
        (case("SkipSimplifiedLayerNormalization", X, noise(2, 8), noise(8)), "cannot broadcast the shape [2,8]"),
    ],
    ids=str,
)
def test_bad_operand(subject, message):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        subject.run("cpu")
