"""The plan of a model: everything that hypothesis draws, before any node is built.

A plan is a tree of inputs, operations, branches, loops and carried values. Each part has its own `choices`, one byte
for each decision that building it takes (see `Scope`). Every plan builds a valid model, and no part reads the bytes of
another, so hypothesis can drop or simplify one part and the others stay what they were.

Hypothesis mixes the literals of imported modules into its draws, but no integer below 100 and no more than 50 bytes.
Every draw here avoids them, so a seed's plan does not depend on what is imported.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hypothesis import strategies as st

from tests.properties import arithmetic as a
from tests.properties import movement as m
from tests.properties import states as s

DEEPEST = 3

# The simplest come first, and the frequent ones are repeated.
_OPERATIONS = [a.unary, *[a.binary] * 4, a.convert, a.compare, a.where, a.divide, a.squash, a.blend, m.shape_of]
_OPERATIONS += [*[m.reshape] * 2, *[m.transpose] * 2, *[m.slice_] * 2, m.expand, *[m.concat] * 2, a.outer_sum]
_OPERATIONS += [*[a.reduce] * 3, a.arg_extreme, a.cumulative_sum, a.softmax, a.overflow, m.pad, m.gather]
_OPERATIONS += [m.gather_elements, m.gather_nd, m.slice_at_run_time, m.non_zero, m.compress, *[m.scatter] * 2]
_OPERATIONS += [a.top_k, *[a.matmul] * 2, *[a.convolve] * 2]
_OF_FIXED_SHAPE = [s.overwritten, *[s.recomputed] * 2, s.smoothed, *[s.stencil] * 2, *[s.scattered] * 2, s.tallied]
_OF_ANY_SHAPE = [*_OF_FIXED_SHAPE, *[s.growing] * 3, s.shrinking, s.window, s.restacked, *[s.listed] * 2]


@dataclass
class Operation:
    build: Callable
    choices: bytes


@dataclass
class Branch:
    arms: list[list]
    """The steps of each."""
    choices: bytes


@dataclass
class Carried:
    """A carried value, with the choices for its initial value and for its update."""

    kind: Callable = s.overwritten
    start: bytes = b""
    update: bytes = b""


@dataclass
class Loop:
    """A Loop or a Scan, with the steps of its body before and after the carried values are updated."""

    is_scan: bool
    carried: list[Carried]
    before: list
    after: list
    choices: bytes


@dataclass
class Model:
    """The main graph. Its `choices` are for the outputs and the feeds."""

    choices: bytes
    inputs: list[bytes]
    before: list
    loops: list
    after: list


def _choices(count):
    return st.binary(min_size=count, max_size=count)


def _chance(probability):
    """It shrinks to False. Only the newest releases of hypothesis have a weighted boolean of their own."""
    return _choices(1).map(lambda drawn: drawn[0] >= 256 * (1 - probability))


@st.composite
def _optional(draw, part, probability):
    return [draw(part)] if draw(_chance(probability)) else []


@st.composite
def _some(draw, part, *probabilities):
    """A list with one optional part for each probability. `st.lists` is too often empty or long for a small sample."""
    return [x for probability in probabilities for x in draw(_optional(part, probability))]


@st.composite
def _carried(draw, kinds):
    return Carried(draw(st.sampled_from(kinds)), draw(_choices(64)), draw(_choices(128)))


@st.composite
def _step(draw, depth, nests):
    """An operation, or with probability `nests` a branch or a loop.

    The draws are the same at every depth, and only their odds differ, so a step can replace the one that encloses it.
    """
    if not draw(_chance(nests)):
        return Operation(draw(st.sampled_from(_OPERATIONS)), draw(_choices(64)))
    inner = _step(depth + 1, 0.12 / (depth + 1) if depth + 1 < DEEPEST else 0)
    if draw(_chance(0.5 if depth else 0.01)):
        return Branch([draw(_some(inner, 0.67, 0.4)) for _ in range(2)], draw(_choices(64)))
    is_scan = draw(_chance(0.5 if depth else 0.2))
    carried = _carried(_OF_FIXED_SHAPE if is_scan else _OF_ANY_SHAPE)
    return Loop(
        is_scan,
        draw(_some(carried, 0.99, *[0.12 if depth else 0.5] * 4)) or [Carried()],
        draw(_some(inner, 0.99, *[0.02 if depth else 0.65] * 5)),
        draw(_some(inner, *[0.18 if depth else 0.55] * 3)),
        draw(_choices(96)),
    )


@st.composite
def models(draw):
    operation = _step(0, 0)
    return Model(
        draw(_choices(64)),
        draw(_some(_choices(64), 0.99, 0.99, 0.67, 0.33)) or [b""],
        draw(_some(operation, 0.35)),
        draw(_some(_step(0, 0.99), 0.99, 0.2)),
        draw(_some(operation, 0.67, 0.4)),
    )
