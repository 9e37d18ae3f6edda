"""Every sequence operator on a sequence whose items differ in shape."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from cudaep._devices import sim
from tests.compiler.support import STOP_EVERYWHERE, count_translations, in_loops, noise, planned
from tests.compiler.untidy import assert_alike, assert_compiles, assert_same_steps, branch, loop, model_of
from tests.session.support import assert_fails

SEQ = "seq(float[])"


def _session(model, device="cpu"):
    return cudaep.InferenceSession(model, device, "compiled")


def _items(*shapes):
    return [np.asarray(noise(*shape) + k) for k, shape in enumerate(shapes)]


FED = [_items(*((k % 4, 3) for k in range(13))), _items((2, 3), (0, 3), (4, 3)), _items((5, 3)), []]
TURNED = "SequenceMap(q) <body = m (float[] a) => (float[] b) { b = Transpose(a) }>"
USES = {
    "at": ("float[]", "y = SequenceAt(q, at)"),
    "insert": (SEQ, "y = SequenceInsert(q, x, at)"),
    "erase": (SEQ, "y = SequenceErase(q, at)"),
    "pop": (SEQ, "y = SequenceErase(q)"),
    "concat": ("float[]", "y = ConcatFromSequence<axis = 0>(q)"),
    "stack": ("float[]", "y = ConcatFromSequence<axis = 1, new_axis = 1>(q)"),
    "map": ("float[]", f"r = {TURNED}  y = ConcatFromSequence<axis = -1>(r)"),
    "branch": (
        SEQ,
        "back = Less(at, k0)  y = " + branch("back", "yea = Identity(q)", "nay = SequenceConstruct(x, two)", SEQ),
    ),
    "replace": (
        SEQ,
        "n = SequenceLength(q)  y = "
        + loop(
            "q",
            f"{SEQ} a",
            f"{SEQ} b",
            "v = SequenceAt(a, i)  r = SequenceErase(a, i)  w = Concat<axis = 0>(v, x)  b = SequenceInsert(r, w, i)",
        ),
    ),
}


@pytest.mark.parametrize("use", USES)
def test_one_program_serves_every_length(use, monkeypatch):
    model = model_of("({} q, float[2,3] x, int64 at) => ({} y) {{ {} }}".format(SEQ, *USES[use]))
    made, session = count_translations(monkeypatch), _session(model)
    assert_compiles(session, model, ({"q": q, "x": noise(2, 3), "at": at} for q in FED for at in (0, -1, 2, 13)))
    assert len(made) == 1


def test_items_may_lie_on_the_device(compiled):
    model = model_of(f"({SEQ} q, float[2,3] x, int64 at) => ({SEQ} y) {{ {USES['replace'][1]} }}")
    session = compiled(model)
    feeds = {"q": FED[0], "x": noise(2, 3), "at": 0}
    (once,) = session.run(None, feeds)
    expected = [np.concatenate([x, feeds["x"], feeds["x"]]) for x in FED[0]]
    assert_alike(session.run(None, feeds | {"q": [cudaep.asnumpy(once[0]), *once[1:]]}), [expected])


def test_items_may_differ_in_rank():
    model = model_of(f"({SEQ} q) => ({SEQ} y) {{ y = {TURNED} }}")
    runs = [_items(*[(), (2, 3), (4,)] * 3), _items((1, 2), (0,)), _items(())]
    assert_compiles(_session(model), model, ({"q": q} for q in runs))


def test_concatenation_skips_empty_items_and_refuses_others():
    model = model_of(f"({SEQ} q) => (float[] y) {{ y = ConcatFromSequence<axis = 0>(q) }}")
    runs = [
        _items(*[(0, 0, 2), (2, 3), (0, 5)] * 3),
        _items((0, 2), (0, 3)),
        _items((1, 2), (1, 3)),
        _items((2, 0), (1, 3)),
        _items((1, 2), (1, 2, 1)),
    ]
    assert_compiles(_session(model), model, ({"q": q} for q in runs))


@pytest.mark.parametrize(("device", "axis"), [("cpu", 0), ("cpu", 1), ("sim", -1)])
def test_a_split_by_fed_lengths_is_undone_by_concatenation(device, axis):
    model = model_of(
        f"""(float[] x, int64[B] lengths) => ({SEQ} q, float[] y) {{
          q = SplitToSequence<axis = {axis}>(x, lengths)  y = ConcatFromSequence<axis = {axis}>(q)
        }}"""
    )
    shape = [2, 3, 2]
    shape[axis] = 12
    splits = [1, 0, 2, 3, 1, 1, 0, 4, 0], [12], [0, 0, 12], [5, 5], [13, -1]
    runs = ({"x": noise(*shape), "lengths": np.array(lengths)} for lengths in splits)
    assert_compiles(_session(model, device), model, runs)


def test_the_last_part_of_a_split_may_be_shorter():
    model = model_of(f"(float[2,7] x, int64 size) => ({SEQ} q) {{ q = SplitToSequence<axis = 1>(x, size) }}")
    assert_compiles(_session(model), model, ({"x": noise(2, 7), "size": size} for size in (3, 1, 9, 0)))


def test_a_split_into_ones_keeps_their_length_constant():
    model = model_of(
        """(float[20,2] x, int64[1] count, int64 at) => (float[] y) {
          ones = Expand(k1, count)  q = SplitToSequence(x, ones)  y = SequenceAt(q, at)
        }"""
    )
    session = _session(model)
    assert_compiles(session, model, ({"x": noise(20, 2), "count": np.array([n]), "at": 7} for n in (20, 19)))
    (spec,) = session._executor.programs.decisions()[session._executor.graph].deliveries[0].specs
    assert spec.shape == (1, 2)


PREFIX = "end = Unsqueeze(i, front)  part = Slice(x, front, end, across)  "
APPENDS = {
    "always": "b = SequenceInsert(a, part)",
    "twice": "r = SequenceInsert(a, part)  b = SequenceInsert(r, x)",
    "sometimes": "odd = Mod(i, k2)  keep = Equal(odd, k0)  b = "
    + branch("keep", "yea = SequenceInsert(a, part)", "nay = Identity(a)", SEQ),
    "nested": f"""b = Loop(k2, yes, a) <body = h (int64 j, bool c2, {SEQ} u) => (bool d2, {SEQ} v) {{
        d2 = Identity(c2)  v = SequenceInsert(u, part) }}>""",
}


def _appending(body):
    filled = loop("start", f"{SEQ} a", f"{SEQ} b", PREFIX + body)
    return model_of(f"(int64 n, float[3,10] x) => ({SEQ} y) {{ start = SequenceEmpty()  y = {filled} }}")


@pytest.mark.parametrize("how", APPENDS)
def test_appends_move_no_earlier_item(how):
    model, x = _appending(APPENDS[how]), noise(3, 10)
    assert_compiles(_session(model), model, ({"n": n, "x": x} for n in (5, 0, 1, 300)))
    program = planned(model, {"n": 5, "x": x})
    assert in_loops(program, statements.Copy) + in_loops(program, statements.Swap) == []
    assert [stage for stage in in_loops(program, statements.Stage) if stage.reads & stage.writes] == []


def test_an_item_is_made_from_the_one_before(compiled):
    longer = "back = Sub(i, k1)  item = SequenceAt(a, back)  yea = Concat<axis = 1>(item, part)"
    model = _appending(
        f"later = Greater(i, k0)  new = {branch('later', longer, 'nay = Identity(x)')}  b = SequenceInsert(a, new)"
    )
    session = compiled(model)
    session._executor.programs.limits = STOP_EVERYWHERE
    assert_compiles(session, model, ({"n": n, "x": noise(3, 10)} for n in (6, 0)))


def test_a_step_copies_only_the_new_items():
    model, feeds = _appending(APPENDS["sometimes"]), {"n": 7, "x": noise(3, 10)}
    session = _session(model, "sim")
    assert_same_steps(session, model, feeds)
    downloads = []
    for n in (20, 40):
        with sim.record() as log:
            assert len(list(session.steps(feeds | {"n": n}))) == n
        downloads.append(sum(copy.nbytes for copy in log.copies if copy.direction == "to_host"))
    assert downloads[1] <= 2 * downloads[0]


def test_endless_appends_meet_the_memory_limit():
    session = cudaep.InferenceSession(_appending(APPENDS["always"]), "cpu", "compiled", memory_limit=1 << 22)
    assert_fails(lambda: session.run(None, {"n": 2**62, "x": noise(3, 10)}), "memory_limit")
