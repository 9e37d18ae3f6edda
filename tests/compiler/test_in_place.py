"""Appends and scatters cost what they add, not the size of what they add to."""

import tracemalloc

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import statements
from cudaep._compiler.lower.expressions import magnitude
from tests.compiler.support import assert_agrees, count_translations, in_loops, noise, planned, without_rows
from tests.session.support import parse

_CASES = {
    "append on an inner axis": (
        """(int64 n, float[2,3,0,8] first, float[2,3,1,8] x) => (float[2,3,T,8] last) {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {
            step = Cast<to = 1>(i)  row = Mul(x, step)  new = Concat<axis = 2>(old, row)
          }>
        }""",
        {"first": noise(2, 3, 0, 8), "x": noise(2, 3, 1, 8)},
    ),
    "append what is computed from the last row": (
        """(int64 n, float[1,24] first) => (float[T,24] last) <int64[1] back = {-1}> {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {
            end = Gather(old, back)  row = Sin(end)  new = Concat<axis = 0>(old, row)
          }>
        }""",
        {"first": noise(1, 24)},
    ),
    "a sequence that is read after the append": (
        """(int64 n, float[24] x) => (float[T,24] all, float[T,24] firsts) <int64 front = {0}> {
          none = SequenceEmpty()
          start = SequenceInsert(none, x)
          list, firsts = Loop(n, , start) <body = g (int64 i, bool c, seq(float) old) => (c, seq(float) new, first) {
            last = SequenceAt(old, i)  item = Cos(last)  new = SequenceInsert(old, item)
            first = SequenceAt(old, front)
          }>
          all = ConcatFromSequence<axis = 0, new_axis = 1>(list)
        }""",
        {"x": noise(24)},
    ),
    "scatter between two transposes": (
        """(int64 n, float[3,500,8] first, float[1,3,8] x) => (float[3,500,8] last) <int64[2] at = {1, 1}> {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {
            turned = Transpose<perm = [1, 0, 2]>(old)  index = Reshape(i, at)
            written = ScatterND(turned, index, x)  new = Transpose<perm = [1, 0, 2]>(written)
          }>
        }""",
        {"first": noise(3, 500, 8), "x": noise(1, 3, 8)},
    ),
    "scatter while the old row is still wanted": (
        """(int64 n, float[500,24] first, float[1,24] x) => (float[500,24] last, float[T,24] replaced)
            <int64[2] at = {1, 1}> {
          last, replaced = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new, was) {
            row = Gather(old, i)  index = Reshape(i, at)  new = ScatterND(old, index, x)  was = Neg(row)
          }>
        }""",
        {"first": noise(500, 24), "x": noise(1, 24)},
    ),
    "unstack, extend and restack in a branch": (
        """(int64 n, float[2,3,0,8] first, float[3,1,8] x) => (float[2,3,T,8] last)
            <int64 k = {0}, int64 v = {1}, int64[1] front = {0}> {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) {
            idle = Equal(i, v)
            new = If(idle) <then_branch = same () => (kept) { kept = Identity(old) }, else_branch = grow () => (both) {
              keys = Gather(old, k)  values = Gather(old, v)  y = Neg(x)
              keys2 = Concat<axis = 1>(keys, x)  values2 = Concat<axis = 1>(values, y)
              a = Unsqueeze(keys2, front)  b = Unsqueeze(values2, front)  both = Concat<axis = 0>(a, b)
            }>
          }>
        }""",
        {"first": noise(2, 3, 0, 8), "x": noise(3, 1, 8)},
    ),
}


@pytest.mark.parametrize("name", _CASES)
def test_a_trip_touches_only_its_own_row(name):
    text, feeds = _CASES[name]
    with without_rows():
        program = planned(parse(text), {"n": 7, **feeds})
    assert in_loops(program, statements.Copy) == []
    stages = in_loops(program, statements.Stage)
    assert stages and all(isinstance(extent, int) for stage in stages for extent in stage.extents)
    assert max(np.prod(list(map(magnitude, stage.extents))) for stage in stages) <= 48


@pytest.mark.parametrize("name", _CASES)
def test_results_at_any_length_from_one_program(compiled, name, monkeypatch):
    text, feeds = _CASES[name]
    model, translations = parse(text), count_translations(monkeypatch)
    session = compiled(model)
    for trips in (1, 70, 3):
        assert_agrees(session, model, {"n": trips, **feeds})
    assert len(translations) == 1


def test_a_feed_that_changes_its_length_is_compiled_for_once_more(compiled, monkeypatch):
    model = parse(
        """(float[T,B,8] x, float[B,8] first) => (float[B,8] last, float[T,B,8] all) {
          last, all = Scan(first, x) <num_scan_inputs = 1, body = g (old, row) => (new, out) {
            sum = Add(old, row)  new = Tanh(sum)  out = Softmax(new)
          }>
        }"""
    )
    session, translations, counts = compiled(model), count_translations(monkeypatch), []
    for length, batch in [(5, 2), (5, 2), (9, 2), (1, 2), (5, 2), (4, 3), (7, 1), (30, 40)]:
        assert_agrees(session, model, {"x": noise(length, batch, 8), "first": noise(batch, 8)})
        counts.append(len(translations))
    assert counts == [1, 1, 2, 2, 2, 3, 3, 3]


def test_a_broadcast_that_was_assumed_not_to_stretch(compiled):
    model = parse(
        """(int64 n, float[A] first, float[B] x) => (float[C] last) {
          last = Loop(n, , first) <body = g (int64 i, bool c, old) => (c, new) { new = Add(old, x) }>
        }"""
    )
    session = compiled(model)
    for a, b in [(20, 20), (30, 30), (1, 30), (30, 1), (5, 5)]:
        assert_agrees(session, model, {"n": 3, "first": noise(a), "x": noise(b)})
        assert session.last_run.trips == 3
    with pytest.raises(cudaep.Error, match=r"trip 0 .*\[4\] and \[5\]"):
        session.run(None, {"n": 3, "first": noise(4), "x": noise(5)})


def test_a_million_trips_over_a_sliding_window_take_no_more_memory_than_a_thousand():
    model = parse(
        """(int64 n, int64[0] none) => (int64[W] window) <int64[1] back = {-20}, int64[1] end = {9999999999}> {
          window = Loop(n, , none) <body = g (int64 i, bool c, old) => (c, new) <int64[1] front = {0}> {
            item = Unsqueeze(i, front)  longer = Concat<axis = 0>(old, item)  new = Slice(longer, back, end)
          }>
        }"""
    )
    session, peaks = cudaep.InferenceSession(model, device="cpu", tier="compiled"), []
    for trips in (1000, 1000, 1_000_000):
        tracemalloc.start()
        (window,) = session.run(None, {"n": trips, "none": np.zeros(0, np.int64)})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert window.tolist() == list(range(trips - 20, trips))
    assert peaks[2] <= peaks[1] + 4096
