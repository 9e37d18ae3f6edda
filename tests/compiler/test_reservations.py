"""A program checks a buffer's room only where no earlier check vouches for it, and bounds the sizes that it checks."""

import numpy as np
import pytest

import cudaep
from cudaep._compiler.lower import reservations
from cudaep._compiler.lower import statements as s
from cudaep._compiler.lower.expressions import Buffer, Variable, index
from cudaep._compiler.lower.memory import Memory
from cudaep._dtypes import FLOAT32, FLOAT64, INT64
from cudaep._primitives import dims
from tests.compiler.support import STOP_EVERYWHERE, assert_agrees, noise, translated
from tests.session.support import assert_fails, parse


def _length(low=0):
    variable = Variable(INT64)
    variable.symbol = dims.symbol(low, 1 << 30, variable)
    return variable, variable.symbol


(LENGTH, N), (_, M), (_, SIGNED) = _length(), _length(), _length(-5)
A, B, WIDE, ELSEWHERE = (Buffer("temporary", dtype, None) for dtype in (FLOAT32, FLOAT32, FLOAT64, FLOAT32))
FIRST, CHANGE = s.Reserve(A, (N, 4)), s.Assign([LENGTH], [index(N + 1)])


def _requests(*block):
    """The bytes that each statement asks for."""
    found = reservations.requests(list(block), Memory(slots={A: 0, B: 0, WIDE: 0, ELSEWHERE: 1}))
    return {statement: dims.product(factors) for statement, factors in found.items()}


def _loop(*body):
    return s.While(index(1), list(body), None, Variable(INT64), None, 1, (), ())


@pytest.mark.parametrize(
    ("buffer", "shape", "has_room"),
    [
        (B, (4, N), True),
        (B, (N,), True),
        (WIDE, (N, 2), True),
        (WIDE, (N, 3), False),
        (B, (N + 1,), False),
        (B, (M,), False),
        (B, (N - SIGNED, 4), False),
        (ELSEWHERE, (N,), False),
    ],
)
def test_only_as_much_of_the_same_memory_is_sure_to_be_there(buffer, shape, has_room):
    later = s.Reserve(buffer, shape)
    asked = {} if has_room else {later: buffer.dtype.itemsize * dims.product(shape)}
    assert _requests(FIRST, _loop(later)) == {FIRST: 16 * N, **asked}


def test_the_first_asks_for_all_that_is_sure_to_follow():
    wider, longer, other = s.Reserve(WIDE, (N, 3)), s.Reserve(B, (N + 2,)), s.Reserve(B, (M,))
    assert _requests(FIRST, wider, longer, other) == {FIRST: 24 * N + 8, other: 4 * M}
    assert _requests(FIRST, CHANGE, wider) == {FIRST: 16 * N, wider: 24 * N}


def test_what_may_not_run_or_has_changed_vouches_for_nothing():
    later = s.Reserve(B, (N,))
    assert later not in _requests(FIRST, _loop(s.If(index(1), [[], [later]])))
    for block in (
        [s.If(index(1), [[FIRST], []]), later],
        [s.If(index(1), [[FIRST], [later]])],
        [_loop(FIRST), later],
        [FIRST, CHANGE, later],
        [FIRST, _loop(later, CHANGE)],
        [FIRST, s.If(index(1), [[CHANGE], []]), later],
        [FIRST, _loop(later, s.Swap(ELSEWHERE, A, (N,)))],
    ):
        assert _requests(*block)[later] == 4 * N


def _layers(count):
    """Layers on a tensor whose length is a fed value, around a loop that makes it longer."""
    layers = "  ".join(f"t{k} = MatMul(v{k}, w)  v{k + 1} = Softmax(t{k})" for k in range(count))
    return parse(
        f"""(int64 n, int64[1] rows, float[1, 24] x) => (y) {{
          shape = Concat<axis = 0>(rows, width)  v0 = Expand(x, shape)  {layers}
          z = Loop(n, , v{count}) <body = g (int64 i, bool c, old) => (c, new) {{
            turned = MatMul(old, w)  new = Concat<axis = 0>(turned, old)
          }}>
          y = MatMul(z, w)
        }}""",
        w=noise(24, 24) / 4,
        width=[24],
    )


def _feeds(n, rows):
    return {"n": n, "rows": np.array([rows]), "x": noise(1, 24)}


def test_more_layers_make_no_more_stops():
    few, many = (translated(_layers(count), _feeds(2, 3)).source.count("!grow(") for count in (4, 12))
    assert few == many > 0


def test_a_program_that_stops_for_all_its_memory_is_right_and_refuses_what_cannot_fit():
    session = cudaep.InferenceSession(model := _layers(4), "cpu", "compiled", memory_limit=1 << 24)
    session._executor.programs.limits = STOP_EVERYWHERE
    for n, rows in ((0, 1), (3, 50), (2, 0), (1, 900)):
        assert_agrees(session, model, _feeds(n, rows))
    for rows in (1 << 24, 1 << 62):
        assert_fails(lambda rows=rows: session.run(None, _feeds(1, rows)), "memory_limit")
    assert_fails(lambda: session.run(None, _feeds(1, -3)), "Expand")
