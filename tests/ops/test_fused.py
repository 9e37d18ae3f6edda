"""The normalisations, activations and products that onnxruntime's optimiser fuses, against onnxruntime."""

import re

import numpy as np
import pytest

import cudaep
from tests.ops.microsoft import Samples, case, check, check_compiled
from tests.ops.one_node import Case, i32

noise = Samples().noise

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


def embeddings():
    ids, segments, mask = i32([[3, 0, 4], [1, 1, 2]]), i32([[0, 1, 1], [0, 0, 1]]), i32([[1, 1, 0], [1, 1, 1]])
    words, positions, affine = noise(5, 8), noise(4, 8), (noise(8), noise(8))
    yield case("EmbedLayerNormalization", ids, None, words, positions, None, *affine, outputs=2)
    yield case("EmbedLayerNormalization", ids, None, words, positions, None, *affine, None, i32([[3, 0, 2]]), outputs=3)
    yield case("EmbedLayerNormalization", ids, segments, words, positions, noise(2, 8), *affine, mask, outputs=3)


def activations():
    yield case("Gelu", X)
    yield case("BiasGelu", X, noise(8))
    yield case("FastGelu", X)
    yield case("FastGelu", X, noise(8))
    yield case("QuickGelu", X)
    yield case("QuickGelu", X, alpha=0.5)


def products():
    yield case("TransposeMatMul", noise(2, 8, 3), noise(8, 5), transA=1, alpha=0.5)
    yield case("FusedMatMul", noise(8), noise(5, 8), transA=1, transB=1)
    yield case("FusedMatMul", noise(4, 2, 3, 5), noise(6, 2, 3, 4), transA=1, transB=1, transBatchA=1, transBatchB=1)
    yield case("FusedMatMul", noise(3, 2, 4), noise(2, 5, 4), transB=1, transBatchA=1, alpha=0.25)
    a, b, c = noise(3, 8), noise(5, 8), noise(5)
    for name, parameters in {
        **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"], ()),
        **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
        **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
        "Selu": ("alpha", "gamma"),
    }.items():
        given = {f"activation_{key}": value for key, value in zip(parameters, (0.3, 0.7), strict=False)}
        yield case("FusedGemm", a, b, c, transB=1, alpha=0.5, beta=2.0, activation=name, **given)
    image, filters = noise(2, 4, 5, 5), noise(6, 2, 3, 3)
    for name, parameters in {"Relu": None, "Clip": [0.0, 1.5], "HardSigmoid": [0.1, 0.4], "LeakyRelu": [0.2]}.items():
        yield case("FusedConv", image, filters, group=2, activation=name, activation_params=parameters)
    geometry = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 1], "kernel_shape": [3, 3]}
    yield case("FusedConv", image, filters, noise(6), noise(2, 6, 3, 5), activation="Tanh", **geometry)


CASES = [*normalizations(), *embeddings(), *activations(), *products()]


@pytest.mark.parametrize("subject", CASES, ids=str)
def test_matches_onnxruntime(subject):
    check(subject)


def for_gpus_only():
    """Cases that onnxruntime's CPU provider lacks, and their results from ONNX's operators on that provider."""

    def standard(op_type, *inputs, **attributes):
        return Case(op_type, 21, *inputs, **attributes).run_onnxruntime()[0]

    def group_norm(x):
        return standard("GroupNormalization", x.transpose(0, 3, 1, 2), *affine, num_groups=2).transpose(0, 2, 3, 1)

    bias, image, skip, affine = noise(8), noise(2, 3, 4, 8), noise(2, 8), (noise(8), noise(8))
    yield case("BiasAdd", X, bias, X[::-1]), [X + bias + X[::-1]]
    yield case("BiasSplitGelu", X, bias), [(X + bias)[..., :4] * standard("Gelu", (X + bias)[..., 4:])]
    y = group_norm(image)
    yield case("GroupNorm", image, *affine, groups=2, activation=1), [y * standard("Sigmoid", y)]
    first = case("GroupNorm", image.transpose(0, 3, 1, 2), *affine, groups=2, activation=0, channels_last=0)
    yield first, [y.transpose(0, 3, 1, 2)]
    total = image + skip[:, None, None] + bias
    yield (
        case("SkipGroupNorm", image, *affine, skip, bias, groups=2, activation=0, outputs=2),
        [group_norm(total), total],
    )
    filters = noise(8, 2, 3, 8)
    y = standard("Conv", image.transpose(0, 3, 1, 2), filters.transpose(0, 3, 1, 2), bias, pads=[1, 0, 0, 1])
    yield case("NhwcConv", image, filters, bias, pads=[1, 0, 0, 1]), [y.transpose(0, 2, 3, 1)]


def test_what_only_its_gpu_providers_have():
    cases, results = zip(*for_gpus_only(), strict=True)
    for subject, expected in zip(cases, results, strict=True):
        check(subject, expected)
    check_compiled(cases, "cpu", [y for expected in results for y in expected])


def test_compiles(device):
    check_compiled(list({subject.op_type: subject for subject in CASES}.values()), device)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (case("SkipLayerNormalization", X, X, noise(3)), "expected gamma to have shape [8], found [3]"),
        (case("SkipSimplifiedLayerNormalization", X, noise(2, 8), noise(8)), "cannot broadcast the shape [2,8]"),
        (case("BiasGelu", X, noise(3)), "expected the bias to have shape [8], found [3]"),
        (case("FusedMatMul", noise(2, 2), noise(2, 2), transBatchA=1), "to have rank 3 or more"),
        (case("FusedConv", X, noise(1, 3, 2), pads=[0.5, 1.0]), "'pads' to be a list of integers, found (0.5, 1.0)"),
        (
            case("EmbedLayerNormalization", i32([[5]]), None, noise(5, 8), noise(4, 8), None, noise(8), noise(8)),
            "row 5 is outside word_embedding",
        ),
        (
            case("EmbedLayerNormalization", i32([[1, 2]]), i32([[0]]), *[noise(4, 8)] * 3, noise(8), noise(8)),
            "the indices into segment_embedding",
        ),
    ],
    ids=str,
)
def test_bad_operand(subject, message):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        subject.run("cpu")
