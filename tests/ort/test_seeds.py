"""`onnxruntime.set_seed` acts on the plugin's draws as it does on the CPU provider's."""

import numpy as np
import onnxruntime
import pytest

from tests.ort.models import through_text
from tests.ort.support import plugin, reference
from tests.session.support import parse, python

FEEDS = {"x": np.full(64, 0.5, np.float32)}


def drawing(node):
    return parse(
        f"""(float[64] x) => (float[2, 64] y) {{
          y = Loop(two, yes) <body = g (int64 i, bool c) => (bool d, float[64] r) {{ d = Identity(c)  r = {node} }}>
        }}""",
        two=2,
        yes=True,
        half=np.float32(0.5),
    )


def repeats(open_session):
    """For each trip of a series of runs, the first trip that drew the same."""
    onnxruntime.set_seed(100)
    first, second = open_session(), open_session()
    runs = [session.run(None, FEEDS)[0] for session in (first, first, second)]
    for seed in (100, 200):
        onnxruntime.set_seed(seed)
        runs += [open_session().run(None, FEEDS)[0], first.run(None, FEEDS)[0]]
    trips = [row.tobytes() for run in runs for row in run]
    return [trips.index(row) for row in trips]


@pytest.mark.parametrize("node", ["RandomNormalLike(x)", "RandomUniformLike<seed = 3.0>(x)", "Dropout(x, half, yes)"])
def test_draws_repeat_where_the_cpu_provider_s_do(device, loop, node):
    model = drawing(node)
    assert repeats(lambda: plugin(model, device, loop, tier="eager")) == repeats(lambda: reference(model))


@pytest.mark.parametrize("node", ["Bernoulli(x)", "Dropout(x, half, yes)"])
def test_neighbouring_seeds_differ(node):
    drawn = set()
    for seed in (-1, 0, 1, 2):
        onnxruntime.set_seed(seed)
        drawn.add(plugin(drawing(node), "cpu", tier="eager").run(None, FEEDS)[0].tobytes())
    assert len(drawn) == 4


def test_compiled_code_draws_what_the_eager_tier_does():
    onnxruntime.set_seed(5)
    model = drawing("RandomUniformLike(x)")
    eager, compiled = (plugin(model, "cpu", tier=tier).run(None, FEEDS)[0] for tier in ("eager", "compiled"))
    np.testing.assert_array_equal(compiled, eager)


def test_regions_and_kernels_draw_apart(loop):
    model = parse(
        f"""(float[64] x) => (float[64] a, float[64] c) {{
          a = RandomUniformLike(x)  {through_text("a", "b")}  c = RandomUniformLike(b)
        }}"""
    )
    a, c = plugin(model, "cpu", loop, alone=False).run(None, FEEDS)
    assert not (a == c).any()


def test_processes_draw_alike_only_after_set_seed():
    code = """
import onnxruntime
from tests.ort.test_seeds import FEEDS, drawing, plugin
for _ in range(2):
    print(plugin(drawing("RandomUniformLike(x)"), "cpu", tier="eager").run(None, FEEDS)[0].tobytes().hex())
    onnxruntime.set_seed(7)
"""
    (unseeded, seeded), (other_unseeded, other_seeded) = (python("-c", code).stdout.split() for _ in range(2))
    assert (unseeded == other_unseeded, seeded == other_seeded) == (False, True)


@pytest.mark.parametrize("node", ["RandomNormalLike(x)", "RandomUniformLike<seed = 3.0>(x)", "Dropout(x, half, yes)"])
def test_the_option_takes_the_place_of_onnxruntime_s_seed(loop, node):
    def runs(seed):
        onnxruntime.set_seed(int(np.random.default_rng().integers(2**31)))
        # Left to itself, the provider would not claim so short a loop.
        session = plugin(drawing(node), "cpu", loop, alone=False, claim="faster", seed=seed)
        return [session.run(None, FEEDS)[0].tobytes() for _ in range(2)]

    assert runs(0) == runs(0)
    assert len({*runs(0), *runs(1)}) == 4
