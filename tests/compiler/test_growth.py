"""The work of lowering and emitting, counted in Python calls, grows in step with the model."""

import cProfile
import itertools

import numpy as np
import pytest

from cudaep._compiler import emit, lower
from cudaep._compiler.lower import memory
from cudaep._compiler.lower.expressions import ALIGNMENT, Buffer
from cudaep._compiler.lower.liveness import LiveRange
from cudaep._compiler.lower.statements import Stage
from tests.compiler.support import in_loops, noise, planned, translated
from tests.session.support import parse


def _loop(lines, count, **constants):
    """A loop over `count` vectors, whose body makes `new<k>` of `old<k>`."""
    firsts, lasts, olds, news = ([f"{name}{k}" for k in range(count)] for name in ("first", "last", "old", "new"))
    text = f"""(int64 n, bool flag, {", ".join(f"float[64] {x}" for x in firsts)}) => ({", ".join(lasts)}) {{
      {", ".join(lasts)} = Loop(n, , {", ".join(firsts)})
        <body = g (int64 i, bool c, {", ".join(olds)}) => (c, {", ".join(news)}) {{ {" ".join(lines)} }}>
    }}"""
    return parse(text, **constants), {"n": 3, "flag": True, **dict.fromkeys(firsts, noise(64))}


def _carried(count):
    return _loop((f"new{k} = Sin(old{k})" for k in range(count)), count)


def _branches(count):
    line = """new{0} = If(flag) <then_branch = a () => (p) {{ p = Sin(old{0}) }},
                                 else_branch = b () => (q) {{ q = Softmax(old{0}) }}>"""
    return _loop(map(line.format, range(count)), count)


def _caches(count):
    return _loop(
        (f"row{k} = ReduceMax(old{k})  new{k} = Concat<axis = 0>(old{k}, row{k})" for k in range(count)), count
    )


def _layers(count):
    names = ["old0", *(f"x{k}" for k in range(1, count)), "new0"]
    lines = (f"m{k} = MatMul({a}, w{k})  {b} = Softmax(m{k})" for k, (a, b) in enumerate(itertools.pairwise(names)))
    return _loop(lines, 1, **{f"w{k}": noise(64, 64) + k for k in range(count)})


def _joins(count):
    names = ["old0", *(f"x{k}" for k in range(count))]
    lines = [f"{b} = Concat<axis = 0>({a}, old0)" for a, b in itertools.pairwise(names)]
    return _loop([*lines, f"top = ReduceMax({names[-1]})  new0 = Add(old0, top)"], 1)


def test_a_long_chain_of_concatenations_needs_no_deep_recursion():
    assert in_loops(planned(*_joins(1100)), Stage)


def _calls(model, feeds, strategy):
    """The calls that are made from lower/ and emit/, and the turns of their generators."""
    with cProfile.Profile() as profile:
        translated(model, feeds, strategy)
    folders = tuple(package.__path__[0] for package in (lower, emit))
    # A built-in function has a name in place of code, and counts for its caller.
    ours = [x for x in profile.getstats() if getattr(x.code, "co_filename", "").startswith(folders)]
    built_in = [call for x in ours for call in x.calls or () if isinstance(call.code, str)]
    return sum(x.callcount for x in ours + built_in)


@pytest.mark.parametrize(
    ("build", "strategy"),
    [(_carried, "c"), (_carried, "block"), (_layers, "grid"), (_layers, "staged"), (_branches, "grid"), (_caches, "c")],
)
def test_five_times_the_model_takes_about_five_times_the_calls(build, strategy):
    small, large = (_calls(*build(count), strategy) for count in (30, 150))
    assert 4 * small < large < 5.5 * small


def test_buffers_get_the_lowest_offsets_that_are_free():
    random = np.random.default_rng(0)
    buffers = [Buffer("temporary", np.dtype("uint8"), int(size)) for size in random.integers(0, 900, 150)]
    starts, lengths = random.integers(0, 200, 150).tolist(), random.integers(1, 40, 150).tolist()
    ranges = {x: LiveRange(1 << a, (1 << n) - 1 << a) for x, a, n in zip(buffers, starts, lengths, strict=True)}
    offsets, size = memory.pack(buffers, ranges)
    for k, buffer in enumerate(buffers):
        rivals = [(offsets[x], offsets[x] + x.size) for x in buffers[:k] if ranges[x].interferes(ranges[buffer])]
        free = (at for at in itertools.count(0, ALIGNMENT) if all(at + buffer.size <= a or b <= at for a, b in rivals))
        assert offsets[buffer] == next(free)
    assert 0 <= size - max(offsets[x] + x.size for x in buffers) < ALIGNMENT
