"""com.microsoft's Attention, QAttention, MultiHeadAttention and DecoderMaskedMultiHeadAttention."""

import re

import numpy as np
import onnx
import pytest

import cudaep
from tests.ops.microsoft import Samples, case, check, check_compiled
from tests.ops.one_node import Case, f32, i32

SAMPLES = Samples()
noise, codes = SAMPLES.noise, SAMPLES.codes

X, WEIGHTS, BIAS = noise(2, 3, 6), noise(6, 24) / 2, noise(24)
Q, K, V = noise(2, 3, 8), noise(2, 5, 8), noise(2, 5, 8)
KEPT = i32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])


def attention(*more, **attributes):
    return case("Attention", X, WEIGHTS, BIAS, *more, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return case("MultiHeadAttention", *inputs, num_heads=2, **attributes)


class WithScores(Case):
    """A case with a fourth output, whose type onnxruntime cannot infer."""

    def __init__(self, op_type, *inputs, **attributes):
        super().__init__(op_type, 1, *inputs, domain="com.microsoft", outputs=4, **attributes)

    @property
    def model(self):
        model = super().model
        model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model


def pasts(length, batch=2):
    return noise(batch, 2, length, 4), noise(batch, 2, length, 4)


def decoder(batch, mask, bias, *more):
    inputs = [*(noise(batch, 1, 8) for _ in "qkv"), mask, bias, *pasts(7, batch), i32([4]), *more]
    return case("DecoderMaskedMultiHeadAttention", *inputs, outputs=3, num_heads=2, past_present_share_buffer=1)


def quantized(scale, zero, *more, **attributes):
    operands = codes(2, 3, 6), codes(6, 24, dtype=zero.dtype, bits=7), BIAS, f32(0.01), scale, i32([3, 2])
    return case("QAttention", *operands, np.uint8(120), zero, *more, num_heads=2, **attributes)


CASES = {
    "plain": attention(scale=0.3),
    "ends": attention(i32([3, 1])),
    "ends and starts": attention(i32([3, 2, 1, 0]), mask_filter_value=-3.0),
    "mask of keys": attention(KEPT[:, 1:4], unidirectional=1, outputs=2),
    "mask of pairs": attention(codes(2, 3, 3, bits=1).astype(np.int32) | np.eye(3, dtype=np.int32)),
    "attention bias": attention(None, None, noise(1, 2, 3, 3)),
    "narrow values": attention(qkv_hidden_sizes=[10, 10, 4]),
    "past": attention(KEPT, noise(2, 2, 2, 2, 4), unidirectional=1, outputs=2),
    "quantised": quantized(f32(0.01), np.uint8(60)),
    "quantised columns": quantized(
        np.abs(noise(24)) / 99, codes(24, dtype=np.int8, bits=3), noise(2, 2, 2, 1, 4), unidirectional=1, outputs=2
    ),
    "cross": multi_head(Q, K, noise(2, 5, 12), noise(28), KEPT),
    "cross of lengths": multi_head(Q, K, V, None, i32([5, 2]), noise(2, 1, 3, 5), scale=0.2),
    "cross from heads": multi_head(Q, *pasts(5), BIAS),
    "causal": multi_head(K, K, V, unidirectional=1, outputs=3),
    "causal with more keys": multi_head(Q, K, V, unidirectional=1),
    "lone query": multi_head(Q[:, :1], K, V, unidirectional=1),
    "growing past": multi_head(
        Q, noise(2, 3, 8), noise(2, 3, 8), BIAS, KEPT, None, *pasts(2), unidirectional=1, outputs=3
    ),
    "scores": WithScores("MultiHeadAttention", Q, K, V, None, KEPT, noise(1, 2, 3, 5), num_heads=2),
    "decoder": decoder(2, KEPT, noise(1, 2, 1, 5), None, None, BIAS),
    "decoder's scores": WithScores(
        "DecoderMaskedMultiHeadAttention",
        Q[:, :1],
        Q[:, 1:2],
        Q[:, 2:],
        KEPT,
        None,
        *pasts(7),
        i32([4]),
        num_heads=2,
        past_present_share_buffer=1,
        output_qk=1,
    ),
    "decoder's cross": case("DecoderMaskedMultiHeadAttention", Q[:, :1], *pasts(5), KEPT, num_heads=2),
    "beams": decoder(4, None, None, i32([2]), codes(2, 2, 7, bits=1).astype(np.int32)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    check(CASES[name])


def test_packed_operands_give_what_separate_ones_do():
    parts = [noise(2, 5, 8) for _ in "qkv"]
    expected = multi_head(*parts).run_onnxruntime()
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in parts], 3)
    check(multi_head(packed), expected)
    check(multi_head(parts[0], packed[:, :, :, 1:]), expected)


def test_compiles(device):
    check_compiled([CASES[name] for name in ("quantised columns", "ends and starts", "growing past", "beams")], device)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (attention(i32([1, 2, 3])), "to have 1 or 2 elements for each of 2 sequences"),
        (attention(KEPT), "cannot broadcast the shape [2,1,5] to [2,1,3]"),
        (attention(qkv_hidden_sizes=[8, 8, 4]), "cannot split a length of 24 into [8,8,4]"),
        (multi_head(Q, K, noise(2, 4, 8)), "expected the values to have shape [2,2,5,4]"),
        (multi_head(Q, Q, Q, None, None, None, pasts(2)[0]), "expected past_key and past_value together"),
        (multi_head(Q, Q, Q, None, None, None, *pasts(4), i32([2])), "cannot add 3 rows to 2 in a past of"),
        (decoder(2, None, None, i32([2]), np.full((1, 2, 7), 2, np.int32)), "beam 2 of cache_indirection"),
        (decoder(2, None, None, i32([2])), "expected cache_indirection for 2 beams"),
    ],
    ids=str,
)
def test_bad_operand(subject, message):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        subject.run("cpu")
