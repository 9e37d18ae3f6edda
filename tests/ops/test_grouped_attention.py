"""GroupQueryAttention and com.microsoft's RotaryEmbedding, against onnxruntime."""

import re

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from cudaep._errors import UnsupportedError
from tests.compiler.support import by_onnxruntime, count_translations, in_loops, planned
from tests.ops.microsoft import Samples, assert_matches, case, check, check_compiled
from tests.ops.one_node import i32, i64
from tests.ops.test_fallback import parse

noise = Samples().noise

HEADS, KV_HEADS, SIZE = 4, 2, 16


def grouped(length, held, ends, *more, packed=False, rotary=0, size=SIZE, dtype=np.float32, brings=None, **attributes):
    """A step of `length` tokens on a cache of `held` rows, after which the sequences have the lengths `ends`."""
    batch, total = len(ends), max(*ends, length)
    qkv = [noise(batch, length, HEADS * size, dtype=dtype)]
    qkv += [noise(batch, length if brings is None else brings, KV_HEADS * size, dtype=dtype) for _ in "kv"]
    pasts = [None, None]
    if held is not None:
        pasts = [noise(batch, KV_HEADS, held, size, dtype=dtype) for _ in "kv"]
        for past in pasts:
            past[:, :, total:] = 0
    tables = [noise(12, rotary // 2, dtype=dtype) if rotary else None for _ in "cs"]
    inputs = [*([np.concatenate(qkv, 2), None, None] if packed else qkv), *pasts, i32(ends) - 1, i32(total), *tables]
    attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": int(rotary > 0)} | attributes
    return case("GroupQueryAttention", *inputs, *more, outputs=3, **attributes)


def rotary(x, positions, pairs, **attributes):
    return case("RotaryEmbedding", x, i64(positions), noise(9, pairs), noise(9, pairs), **attributes)


CASES = {
    "prompt without a past": grouped(5, None, [5]),
    "prompt on an empty past": grouped(5, 0, [5], packed=True, rotary=16),
    "padded prompts": grouped(5, 0, [5, 2, 1], rotary=16),
    # Without softcap, onnxruntime takes another kernel, which differs from this one in the rows of padding.
    "padded prompts in a window": grouped(6, 0, [6, 3], local_window_size=2, softcap=9.0),
    "prompt into a buffer": grouped(3, 8, [3, 2], packed=True),
    "first token": grouped(1, 0, [1]),
    "token": grouped(1, 4, [5], packed=True, rotary=16, scale=0.3),
    "tokens of padded sequences": grouped(1, 5, [3, 6, 2], rotary=16, rotary_interleaved=1),
    "token into a buffer": grouped(1, 9, [4], rotary=16, size=32),
    "padded tokens into a buffer": grouped(1, 9, [4, 9, 7], packed=True, rotary=16, size=32, rotary_interleaved=1),
    "second prompt": grouped(3, 4, [7], rotary=16, local_window_size=3, softcap=1.5),
    "positions of a prompt": grouped(3, 0, [3, 3], i64([[2, 0, 7], [5, 1, 1]]), rotary=16),
    "positions of tokens": grouped(1, 3, [4, 4], i64([[9], [2]]), rotary=16),
    "bias": grouped(3, 2, [5], None, noise(1, HEADS, 3, 5), softcap=2.0),
    "shared bias": grouped(1, 4, [5, 3], None, noise(1, 1, 1, 5)),
    "head sink": grouped(3, 0, [3], None, None, noise(HEADS) * 3),
    "smooth softmax": grouped(1, 3, [4], smooth_softmax=1),
    "not causal": grouped(4, 0, [4, 3], causal=0),
    "another layer's cache": grouped(1, 5, [5], brings=0, rotary=16),
    "half": grouped(2, 3, [5], dtype=np.float16),
    "rotary": rotary(noise(2, 3, 16), [[0, 1, 2], [8, 4, 4]], 4),
    "rotary from an offset": rotary(noise(2, 3, 4, 8), [5], 4, interleaved=1),
    "partial rotary": rotary(noise(2, 3, 16), [2], 2, num_heads=2, rotary_embedding_dim=4),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    if name == "another layer's cache":  # A key's length of 0 must be a constant.
        assert_matches(CASES[name].run("sim"), CASES[name].run_onnxruntime())
    else:
        check(CASES[name])


def test_compiles(device):
    names = ["padded tokens into a buffer", "head sink", "partial rotary"]
    check_compiled([CASES[name] for name in names], device)


def test_one_program_serves_every_step(monkeypatch):
    steps = [(5, 0, [5]), (1, 5, [6]), (1, 6, [7]), (3, 0, [3]), (2, 7, [9]), (1, 12, [4])]
    cases = [grouped(*step, packed=True, rotary=16) for step in steps]
    model = cases[0].model
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    session, translations = cudaep.InferenceSession(model, "cpu", "compiled"), count_translations(monkeypatch)
    for subject in cases:
        assert_matches(session.run(None, subject.feeds), by_onnxruntime(model, subject.feeds))
    assert len(translations) <= 2


DECODING = """(int64 n, float[1, 1, 64] x, float[1, 2, P, 16] k, float[1, 2, P, 16] v) => (y, keys, values)
  <int32 one = {1}, int64[1] front = {0}> {
  y, keys, values = Loop(n, , x, k, v) <body = g (
    int64 i, bool c, float[1, 1, 64] a, float[1, 2, A, 16] past_k, float[1, 2, A, 16] past_v
  ) => (bool d, float[1, 1, 64] b, float[1, 2, B, 16] new_k, float[1, 2, B, 16] new_v) {
    d = Identity(c)  last = Cast<to = 6>(i)  total = Add(last, one)  lasts = Unsqueeze(last, front)
    qkv = Concat<axis = 2>(a, a)
    b, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
      qkv, , , past_k, past_v, lasts, total)
  }>
}"""


@pytest.mark.parametrize("held", [0, 9])
def test_a_loop_updates_its_cache_in_place(held):
    model, past = parse(DECODING), np.zeros((1, KV_HEADS, held, SIZE), np.float32)
    feeds = {"n": np.array(6), "x": noise(1, 1, HEADS * SIZE), "k": past, "v": past}
    assert_matches(cudaep.InferenceSession(model, "cpu", "compiled").run(None, feeds), by_onnxruntime(model, feeds))
    program = planned(model, feeds)
    assert in_loops(program, statements.Stage)
    assert not in_loops(program, statements.Copy)


def test_unwritten_rows_of_a_buffer_are_not_read(device):
    subject = grouped(1, 9, [2, 6])
    expected = subject.run_onnxruntime()[:1]
    for name in ("in3", "in4"):
        subject.feeds[name][0, :, 1:] = subject.feeds[name][1, :, 5:] = np.nan
    assert_matches(subject.run(device)[:1], expected)


@pytest.mark.parametrize("held", [0, 6])
def test_padding_that_is_not_finite_does_not_reach_the_tokens(held, device):
    subject = grouped(4, held, [4, 2])
    expected = subject.run_onnxruntime()[0]
    for name in ("in0", "in1", "in2"):
        subject.feeds[name][1, 2:] = [[np.nan], [np.inf]]
    assert_matches([subject.run(device)[0][:, :2]], [expected[:, :2]])


def fed(subject, **feeds):
    subject.feeds |= feeds
    return subject


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (fed(grouped(1, 3, [4]), in5=i32([4])), "expected seqlens_k in [0, 3], found 4"),
        (fed(grouped(1, 3, [4, 4]), in5=i32([3, -1])), "expected seqlens_k in [0, 3], found -1"),
        (grouped(1, 2, [6]), "expected seqlens_k in [0, 2], found 5"),
        (fed(grouped(3, 0, [3]), in6=i32(2)), "expected a total_sequence_length of at least 3, found 2"),
        (grouped(1, 12, [13], rotary=16), "position 12 is outside cos_cache"),
        (grouped(1, 2, [3], rotary=32), "cannot rotate 32 elements of a head of 16"),
        (grouped(1, 2, [3], do_rotary=1), "expected cos_cache and sin_cache"),
        (grouped(1, 2, [3], None, noise(1, 1, 1, 2)), "expected attention_bias to cover 3 keys"),
        (grouped(1, 2, [3], num_heads=3), "expected the hidden size of query to be a multiple of 3"),
        (grouped(1, 2, [3], num_heads=None), "expected the attribute 'num_heads', but it is absent"),
        (grouped(1, 2, [3], scale="big"), "expected the attribute 'scale' to be one float, found 'big'"),
        (rotary(noise(1, 3, 8), [7], 4), "position 9 is outside cos_cache"),
        (rotary(noise(2, 3, 8), [[2], [1]], 4), "position_ids"),
        (case("RotaryEmbedding", noise(1, 3, 8)), "expected at least 4 inputs, found 1"),
    ],
    ids=str,
)
def test_bad_operand(subject, message):
    with pytest.raises(cudaep.Error, match=f"subject.*{re.escape(message)}"):
        subject.run("cpu")


@pytest.mark.parametrize(
    ("subject", "variant"),
    [
        (grouped(1, 2, [3], k_quant_type="PER_TENSOR"), "k_quant_type='PER_TENSOR'"),
        (grouped(1, 2, [3], novelty=1), "the attribute 'novelty'"),
        (grouped(1, 2, [3], *[None] * 5, noise(SIZE), noise(SIZE)), "input 14"),
    ],
    ids=str,
)
def test_a_variant_that_is_lacking_is_named_at_load(subject, variant):
    with pytest.raises(UnsupportedError, match=f"GroupQueryAttention with {variant}"):
        cudaep.InferenceSession(subject.model, "cpu", fallback=False)
