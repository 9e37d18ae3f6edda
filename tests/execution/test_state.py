"""Sequences and optionals as a loop's state."""

import numpy as np
import pytest

from tests.session.support import assert_fails, assert_same, f32, parse, ramp, run


@pytest.mark.parametrize("n", [0, 1, 40])
def test_a_sequence_collects_some_trips(load, n):
    model = parse(
        """(int64 n, float[2] x) => (items, count) {
          empty = SequenceEmpty<dtype = 1>()
          last, items = Loop(n, , x, empty) <body = g (int64 i, bool c, v, s) => (c, w, more) {
            w = Add(v, x)
            rest = Mod(i, two)
            odd = Cast<to = 9>(rest)
            more = If(odd) <then_branch = t () => (s) {}, else_branch = e () => (b) { b = SequenceInsert(s, v) }>
          }>
          count = SequenceLength(items)
        }""",
        two=2,
    )
    items = [f32(1, 2) * (i + 1) for i in range(0, n, 2)]
    assert_same(run(load(model), n=n, x=f32(1, 2)), [items, np.array(len(items))])


def test_a_fed_sequence_is_read_and_emptied(load):
    model = parse(
        """(int64 n, seq(float[2]) items) => (left, taken) {
          [drain] left, taken = Loop(n, , items) <body = g (int64 i, bool c, s) => (c, fewer, item) {
            [top] item = SequenceAt(s, last)
            fewer = SequenceErase(s)
          }>
        }""",
        last=-1,
    )
    session, items = load(model), list(ramp(3, 2))
    assert_fails(lambda: run(session, n=4, items=items), "top' (SequenceAt)", "trip 3 of 'drain'")
    assert_same(run(session, n=2, items=items), [items[:1], f32(items[2], items[1])])


@pytest.mark.parametrize("tier", ["eager", "auto"])
def test_a_sequence_of_items_that_grow(load):
    """The compiled tier declines this: its growing sequences hold items of one shape."""
    model = parse("""(int64 n, float[1] x) => (joined) {
      empty = SequenceEmpty<dtype = 1>()
      last, items = Loop(n, , x, empty) <body = g (int64 i, bool c, v, s) => (c, w, more) {
        more = SequenceInsert(s, v)
        twice = Add(v, v)
        w = Concat<axis = 0>(twice, x)
      }>
      joined = ConcatFromSequence<axis = 0>(items)
    }""")
    assert_same(run(load(model), n=3, x=f32(1)), [f32(1, 2, 1, 4, 2, 1)])


@pytest.mark.parametrize(
    ("tier", "start", "n", "expected"),
    [
        *((tier, f32(3, 3), 2, f32(12, 12)) for tier in ("eager", "compiled")),
        # The compiled tier declines state that is empty on some trips and not on others.
        *((tier, None, n, last) for tier in ("eager", "auto") for n, last in ((0, None), (3, f32(4, 8)))),
    ],
)
def test_an_optional_is_filled_on_the_first_trip(load, start, n, expected):
    model = parse("""(int64 n, optional(float[2]) start, float[2] x) => (optional(float[2]) last) {
      last = Loop(n, , start) <body = g (int64 i, bool c, optional(float[2]) o) => (c, filled) {
        has = OptionalHasElement(o)
        value = If(has) <then_branch = t () => (a) { old = OptionalGetElement(o)  a = Add(old, old) },
                         else_branch = e () => (x) {}>
        filled = Optional(value)
      }>
    }""")
    assert_same(run(load(model), n=n, start=start, x=f32(1, 2)), [expected])
