"""Loops whose bodies are too wide for one multiprocessor."""

import numpy as np

from bench.workloads.building import build, weights
from bench.workloads.small import greedy_decoder, gru_cell, heat_stencil, selective_scan


def cross_entropy(trips=50, size=4096, unknowns=8):
    """The cross-entropy method on a least-squares problem. Each trip sorts `size` samples, and weighs them by rank."""
    rng = np.random.default_rng(8)
    row, draws = f"float[1, {unknowns}]", f"{size}, {unknowns}"
    text = f"""search ({row} mean0, {row} spread0, float[T, {draws}] noises) => ({row} found, {row} last_spread) {{
      found, last_spread = Scan(mean0, spread0, noises) <num_scan_inputs = 1,
        body = step ({row} mean, {row} spread, float[{draws}] noise) => ({row} mean1, {row} spread1) {{
          offsets = Mul(spread, noise)
          samples = Add(mean, offsets)
          images = MatMul(samples, mixing)
          misses = Sub(images, goal)
          losses = ReduceSumSquare<keepdims = 0>(misses, last_axis)
          ascending, order = TopK<largest = 0>(losses, population)
          ranked = Gather(offsets, order)
          shift = MatMul(shares, ranked)
          mean1 = Add(mean, shift)
          squares = Mul(ranked, ranked)
          variance = MatMul(shares, squares)
          deviation = Sqrt(variance)
          spread1 = Add(deviation, least_spread)
        }}>
    }}"""
    # Neighbouring ranks weigh nearly the same, so the result hardly depends on how rounding orders a near tie.
    shares = np.exp(-np.linspace(0, 5, size))[None]
    feeds = {
        "mean0": np.zeros((1, unknowns)),
        "spread0": np.ones((1, unknowns)),
        "noises": rng.standard_normal((trips, size, unknowns)),
    }
    return build(
        text,
        feeds,
        mixing=np.eye(unknowns) + weights(rng, unknowns, unknowns) / 2,
        goal=rng.uniform(-3, 3, unknowns),
        shares=shares / shares.sum(),
        least_spread=0.01,
        last_axis=[-1],
        population=[size],
    )


def top_p(trips=32, size=50_257, rank=8):
    """Nucleus sampling from a bigram model of low rank: a sort and a prefix sum over `size` tokens on each trip."""
    rng = np.random.default_rng(9)
    text = """sampler (int64[1] first, float[T] draws) => (int64[T, 1] tokens, float[T] chances) {
      last, tokens, chances = Scan(first, draws) <num_scan_inputs = 1,
        body = step (int64[1] token, float draw) => (int64[1] next, int64[1] row, float chance) {
          word = Gather(embedding, token)
          logits = MatMul(word, w_logits)
          flat = Squeeze(logits)
          probabilities = Softmax(flat)
          descending, order = TopK(probabilities, vocabulary)
          through = CumSum(descending, first_axis)
          before = Sub(through, descending)
          inside = Less(before, nucleus)
          kept = Where(inside, descending, nothing)
          mass = ReduceSum<keepdims = 0>(kept)
          mark = Mul(draw, mass)
          passed = Less(through, mark)
          ones = Cast<to = 7>(passed)
          place = ReduceSum(ones)
          next = Gather(order, place)
          row = Identity(next)
          picked = Gather(descending, place)
          chance = Squeeze(picked)
        }>
    }"""
    embedding, w_logits, nucleus = rng.standard_normal((size, rank)), 3 * weights(rng, rank, size), 0.9
    # Each draw lies in the middle of a likely token's share, so that rounding picks no other.
    token, draws = 1, []
    for _ in range(trips):
        odds = np.exp(embedding[token] @ w_logits)
        order = np.argsort(-odds)
        descending = odds[order] / odds.sum()
        before = np.cumsum(descending) - descending
        kept = descending[before < nucleus]
        place = rng.integers(min(len(kept), 20))
        draws.append((before[place] + kept[place] / 2) / kept.sum())
        token = order[place]
    constants = {"embedding": embedding, "w_logits": w_logits, "nucleus": nucleus}
    return build(text, {"first": [1], "draws": draws}, **constants, vocabulary=[size], first_axis=0, nothing=0.0)


def wide_selective_scan(trips=500, size=1536):
    """The state-space layer with as many channels as a small Mamba has."""
    return selective_scan(trips, size)


def batched_gru(trips=100, size=768):
    """The GRU on a batch of 16. Its weights fit the shared memory of a whole GPU, and not of one block."""
    return gru_cell(trips, size, batch=16)


def wide_decoder(trips=64, size=768):
    """The decoder at the width of GPT-2, where a trip is matrix-vector products."""
    return greedy_decoder(trips, size, heads=max(2, size // 64), vocabulary=32 * size // 3)


def wide_gru(trips=32, size=1024):
    """The GRU on a batch, so wide that its two products are most of a trip."""
    return gru_cell(trips, size, batch=max(2, size // 8))


def large_stencil(trips=50, size=2048):
    """Diffusion on a square of 16 MiB. With its successor, it fits the L2 cache of an H100."""
    return heat_stencil(trips, size)


def huge_stencil(trips=20, size=4096):
    """Diffusion on a square of 64 MiB, which is more than that cache holds, so a trip is bound by device memory."""
    return heat_stencil(trips, size)


def convolution(trips=8, size=128):
    """A 3 x 3 convolution of `size` channels and an activation, again and again, as in an equilibrium model."""
    rng = np.random.default_rng(10)
    shape = (max(2, size // 16), size, size // 2, size // 2)
    images = f"float{list(shape)}"
    text = f"""refine (int64 trips, {images} start) => ({images} last) {{
      last = Loop(trips, , start) <body = step (int64 i, bool c, {images} x) => (bool c1, {images} x1) {{
          c1 = Identity(c)
          filtered = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
          x1 = Tanh(filtered)
        }}>
    }}"""
    filters = weights(rng, 9 * size, size).reshape(size, size, 3, 3)
    feeds = {"trips": trips, "start": rng.standard_normal(shape)}
    return build(text, feeds, filters=filters, bias=0.1 * rng.standard_normal(size))


def half_product(trips=8, size=4096, dtype=np.float16):
    """A dense layer in float16 on `size / 4` rows, again and again: work for tensor cores."""
    rng = np.random.default_rng(11)
    rows = f"{'float16' if dtype == np.float16 else 'float'}[{size // 4}, {size}]"
    text = f"""dense (int64 trips, {rows} start) => ({rows} last) {{
      last = Loop(trips, , start) <body = step (int64 i, bool c, {rows} x) => (bool c1, {rows} x1) {{
          c1 = Identity(c)
          product = MatMul(x, w)
          x1 = Tanh(product)
        }}>
    }}"""
    feeds = {"trips": trips, "start": rng.standard_normal((size // 4, size)).astype(dtype)}
    return build(text, feeds, w=weights(rng, size, size).astype(dtype))
