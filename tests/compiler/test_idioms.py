"""What exporters spell out at length costs little: guarded indices, searches and one-hot sums."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower.statements import Guard, Sort, Stage, every
from cudaep._primitives import dims
from tests.compiler.support import noise, planned
from tests.session.support import parse


def statements(model, feeds, kind):
    return [x for x in every(planned(model, feeds).lowered.block) if isinstance(x, kind)]


def most_points(model, feeds):
    return max(dims.product(stage.extents) for stage in statements(model, feeds, Stage))


def run(model, feeds, device="cpu", tier="compiled"):
    return cudaep.asnumpy(cudaep.InferenceSession(model, device=device, tier=tier).run(None, feeds))


def gathering(body):
    numbers = {name: np.int32(x) for name, x in {"zero": 0, "one": 1, "last": 49, "size": 50, "top": 2**31 - 1}.items()}
    model = parse(f"(float[50] x, int32[40] i) => (y) {{ {body}  y = Gather(x, at) }}", k=[20], **numbers)
    return model, {"x": noise(50), "i": np.arange(-100, 100, 5, dtype=np.int32)}


@pytest.mark.parametrize(
    "body",
    [
        "at = Clip(i, zero, last)",
        "at = Mod(i, size)",
        "at = Mod<fmod = 1>(i, size)",
        "at = BitwiseAnd(i, last)",
        "top_values, at = TopK(x, k)",
        "at = ArgMax(x)",
        "c = Clip(i, one, size)  at = Sub(c, one)",
    ],
)
def test_an_index_that_cannot_be_out_of_range_is_not_checked(body):
    model, feeds = gathering(body)
    assert not statements(model, feeds, Guard)
    np.testing.assert_array_equal(run(model, feeds), run(model, feeds, tier="eager"))


@pytest.mark.parametrize(
    "body",
    [
        "at = Clip(i, zero, size)",
        "c = Clip(i, zero, last)  at = Add(c, one)",
        "c = Clip(i, zero, last)  wrapped = Add(c, top)  at = Min(wrapped, last)",
        "lowest = Add(i, top)  size_of = Abs(lowest)  at = Min(size_of, last)",
    ],
)
def test_an_index_that_can_be_out_of_range_is_checked(body):
    model, feeds = gathering(body)
    feeds["i"][0] = 1
    with pytest.raises(cudaep.Error, match="is out of range"):
        run(model, feeds)


def test_a_mask_that_the_ranges_decide_is_not_compacted():
    model, feeds = gathering("c = Clip(i, zero, last)  fits = Less(c, size)  at = Compress(c, fits)")
    assert [stage.serial for stage in statements(model, feeds, Stage)] == [()]
    np.testing.assert_array_equal(run(model, feeds)[0], feeds["x"][feeds["i"].clip(0, 49)])


def dropping_scatter():
    """JAX's `h.at[k + trip].add(v)`, which leaves out the updates that are out of bounds."""
    text = """(int64 n, float[50] first, int64[40] k, float[40] v) => (last) {
      last = Loop(n, , first) <body = g (int64 i, bool c, h) => (c, more) {
        at = Add(k, i)  low = GreaterOrEqual(at, zero)  high = LessOrEqual(at, top)  fits = And(low, high)
        found = NonZero(fits)  kept = Squeeze(found, front)  places = Gather(at, kept)  updates = Gather(v, kept)
        more = ScatterElements<reduction = "add">(h, places, updates)
      }>
    }"""
    feeds = {"n": 3, "first": np.zeros(50, np.float32), "k": np.arange(40), "v": np.arange(40, dtype=np.float32)}
    return parse(text, zero=0, top=49, front=[0]), feeds


def test_indices_that_are_tested_for_their_bounds_are_not_compacted():
    in_order = [stage for stage in statements(*dropping_scatter(), Stage) if stage.serial]
    assert [stage.stores[0].combine for stage in in_order] == ["add"]


@pytest.mark.parametrize("change", [{}, {"n": 14}, {"k": np.arange(40) - 2}], ids=["none", "late", "negative"])
def test_updates_out_of_bounds_are_dropped(device, change):
    model, feeds = dropping_scatter()
    feeds |= change
    expected = feeds["first"].copy()
    for at in (feeds["k"] + trip for trip in range(feeds["n"])):
        fits = (at >= 0) & (at < 50)
        expected[at[fits]] += feeds["v"][fits]
    session = cudaep.InferenceSession(model, device=device, tier="compiled")
    steps = session.steps(feeds)
    assert [step.trip for step in steps] == list(range(1, feeds["n"] + 1))
    np.testing.assert_array_equal(cudaep.asnumpy(steps.outputs), [expected])
    np.testing.assert_array_equal(run(model, feeds, device), [expected])


def test_a_mask_whose_count_shows_is_not_assumed_to_be_full(device):
    text = """(int64 n, int64[40] k) => (int64[T,1,C] found, int64[T] counts) {
      found, counts = Loop(n, "") <body = g (int64 i, bool c) => (c, at, count) {
        j = Sub(k, i)  low = GreaterOrEqual(j, zero)  high = LessOrEqual(j, top)  fits = And(low, high)
        at = NonZero(fits)  kept = Compress(k, fits)  count = Size(kept)
      }>
    }"""
    model, feeds = parse(text, zero=0, top=9), {"n": 0, "k": np.arange(40)}
    assert all(x.check.description.problem is not None for x in statements(model, feeds, Guard))
    for tier in ("eager", "compiled"):
        assert run(model, feeds, device, tier)[0].shape == (0, 1, 0)
    assert run(model, feeds | {"n": 2}, device)[1].tolist() == [10, 10]


def test_counting_over_all_pairs_is_a_search(device):
    spellings = {
        "less": "a = Less(keys, queries)  a1 = Cast<to = 6>(a)",
        "most": "b = LessOrEqual(keys, queries)  b1 = Cast<to = 1>(b)",
        "more": "c = Greater(keys, queries)  c1 = Where(c, one, zero)",
        "fails": "d = GreaterOrEqual(keys, queries)  n = Not(d)  d1 = Cast<to = 7>(n)",
        "fixed": "e = Less(edges, queries)  e1 = Cast<to = 7>(e)",
    }
    body = "  ".join(f"{text}  {name} = ReduceSum({text[0]}1, axis)" for name, text in spellings.items())
    keys, queries, edges = noise(2, 1, 400).round(1), noise(2, 500, 1).round(1), noise(300)
    keys[1].sort()
    keys[0, 0, :4] = queries[0, :4, 0] = edges[:4] = [np.nan, np.inf, -np.inf, -0.0]
    text = f"(float[2, 1, 400] keys, float[2, 500, 1] queries) => ({', '.join(spellings)}) {{ {body} }}"
    model, feeds = parse(text, axis=[2], one=1, zero=0, edges=edges), {"keys": keys, "queries": queries}
    assert most_points(model, feeds) == queries.size
    assert len(statements(model, feeds, Sort)) == 1
    pairs = [keys < queries, keys <= queries, keys > queries, ~(keys >= queries), edges < queries]
    np.testing.assert_array_equal(run(model, feeds, device), [x.sum(2, keepdims=True) for x in pairs])


@pytest.mark.parametrize("spoilt", [[], [np.inf], [np.nan, -np.inf]])
def test_a_one_hot_sum_is_a_scatter(device, spoilt):
    text = """(int64[300] labels, float[300, 1] weights) => (counts, products, chosen) {
        hot = OneHot(labels, depth, values)  counts = ReduceSum(hot, first)
        weighted = Mul(hot, weights)  products = ReduceSum(weighted, first)
        column = Unsqueeze(labels, second)  same = Equal(bins, column)
        picked = Where(same, weights, zero)  chosen = ReduceSum(picked, first) }"""
    bins, values = np.arange(-5, 75), np.float32([0, 1])
    model = parse(text, depth=80, values=values, first=[0], second=[1], bins=bins, zero=values[0])
    feeds = {"labels": np.random.default_rng(0).integers(-90, 90, 300), "weights": (noise(300, 1) * 8).round()}
    feeds["labels"][:2], feeds["weights"][: len(spoilt), 0] = [3, 9], spoilt
    assert most_points(model, feeds) == 300
    np.testing.assert_array_equal(run(model, feeds, device), run(model, feeds, tier="eager"))


@pytest.mark.parametrize("indices", ["top, at = TopK(x, all)", "at = ArgMax<axis = 1>(x)"])
def test_indices_that_nothing_reads_overwrite_nothing(device, indices):
    text = f"(float[24, 24] x, float z) => (kept, y) {{ kept = Neg(x)  {indices}  same = Expand(z, all)"
    model, x = parse(text + "  y = Gather(same, at) }", all=[24]), noise(24, 24)
    kept, y = run(model, {"x": x, "z": np.float32(3)}, device)
    np.testing.assert_array_equal(kept, -x)
    np.testing.assert_array_equal(y, 3)
