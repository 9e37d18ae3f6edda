"""Loops over grids, written with each of the idioms that exporters use for neighbours and borders."""

import itertools

import numpy as np
import onnx

from tests.compiler.support import noise
from tests.session.support import parse

_END = 2**62


class Body:
    """The nodes and the constants of a loop's body. Each method gives the name of its result."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.nodes, self.constants = shape, np.dtype(dtype), [], {}

    def node(self, op, *inputs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(f"t{len(self.nodes)} = {op}({', '.join(names)})")
        return f"t{len(self.nodes) - 1}"

    def constant(self, value):
        name = f"k{len(self.constants)}"
        self.constants[name] = np.asarray(value, self.dtype) if isinstance(value, float) else np.asarray(value)
        return name

    def slice(self, x, starts, ends, axes=None):
        return self.node("Slice", x, starts, [end or _END for end in ends], axes or list(range(len(starts))))

    def roll(self, x, by, axis):
        return self.node(f"Concat<axis = {axis}>", self.slice(x, [-by], [0], [axis]), self.slice(x, [0], [-by], [axis]))

    def mean(self, terms):
        total = terms[0]
        for term in terms[1:]:
            total = self.node("Add", total, term)
        return self.node("Mul", total, 1 / len(terms))

    def star(self, radius=1):
        """The offsets of a point and its neighbours along each axis."""
        steps = [step for step in range(-radius, radius + 1) if step]
        return [(0,) * len(self.shape)] + [
            tuple(step * row) for row in np.eye(len(self.shape), dtype=int) for step in steps
        ]

    def box(self):
        return list(itertools.product([-1, 0, 1], repeat=len(self.shape)))

    def inner(self, x, offsets, radius=1):
        return [self.slice(x, [radius + k for k in at], [k - radius for k in at]) for at in offsets]

    def padded(self, x, offsets, mode, radius=1):
        padded = self.node(f'Pad<mode = "{mode}">', x, [radius] * 2 * len(self.shape), 2.0)
        return self.inner(padded, offsets, radius)

    def rolled(self, x, offsets, roll=None):
        found = []
        for at in offsets:
            found.append(x)
            for axis in np.flatnonzero(at):
                found[-1] = (roll or self.roll)(found[-1], at[axis], axis)
        return found

    def gathered(self, x, by, axis):
        return self.node(f"Gather<axis = {axis}>", x, np.roll(np.arange(self.shape[axis]), by))

    def computed(self, x, by, axis):
        length = self.node("Gather", self.node("Shape", x), axis)
        moved = self.node("Sub", self.node("Range", 0, length, 1), by)
        return self.node(f"Gather<axis = {axis}>", x, self.node("Mod", moved, length))

    def set(self, x, starts, ends, updates):
        points = np.stack(np.meshgrid(*map(np.arange, starts, ends), indexing="ij"), -1)
        return self.node("ScatterND", x, points, updates)


def padded(mode, radius=1):
    return lambda b, u: [b.mean(b.padded(u, b.star(radius), mode, radius))]


def padded_box(mode):
    return lambda b, u: [b.mean(b.padded(u, b.box(), mode))]


def rolls(b, u):
    return [b.mean(b.rolled(u, b.star()))]


def gathers(b, u):
    return [b.mean(b.rolled(u, b.star(2), b.gathered))]


def computed_gathers(b, u):
    return [b.mean([*b.rolled(u, b.star(), b.computed), b.computed(u, "i", 0)])]


def moving_roll(b, u):
    cut = b.node("Reshape", b.node("Mul", "i", 7), [1])
    parts = b.node("Slice", u, cut, [_END], [-1]), b.node("Slice", u, [0], cut, [-1])
    return [b.mean([u, b.node("Concat<axis = -1>", *parts)])]


def leapfrog(b, u, before):
    return [b.node("Sub", b.node("Mul", *rolls(b, u), 2.0), before), u]


def two_fields(b, u, v):
    (a,), (c,) = padded("reflect")(b, u), rolls(b, v)
    both = b.node("Mul", u, v)
    return [b.node("Sub", a, both), b.node("Add", c, both)]


def stacked_fields(b, both):
    u, v = b.slice(both, [0], [1]), b.slice(both, [1], [2])
    return [b.node("Concat<axis = 0>", b.mean([v, b.roll(u, 1, 1)]), b.mean([u, b.roll(v, -1, 2)]))]


def life(b, u):
    total, *others = b.rolled(u, b.box())
    for other in others:
        total = b.node("Add", total, other)
    lives = b.node("Or", b.node("Equal", total, 3.0), b.node("Equal", b.node("Sub", total, u), 3.0))
    return [b.node(f"Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(b.dtype)}>", lives)]


def borders_by_concat(b, u):
    new, rank = b.mean(b.inner(u, b.star())), len(b.shape)
    for axis in reversed(range(rank)):
        old = b.slice(u, [1] * axis, [-1] * axis) if axis else u
        new = b.node(f"Concat<axis = {axis}>", b.slice(old, [0], [1], [axis]), new, b.slice(old, [-1], [0], [axis]))
    return [new]


def interior_by_scatter(b, u):
    return [b.set(u, [1] * len(b.shape), np.subtract(b.shape, 1), b.mean(b.inner(u, b.star())))]


def borders_by_scatter(b, u):
    (new,) = rolls(b, u)
    for axis, length in enumerate(b.shape):
        for at in (0, length - 1):
            starts, ends = np.zeros(len(b.shape), int), np.array(b.shape)
            starts[axis], ends[axis] = at, at + 1
            new = b.set(new, starts, ends, np.full(ends - starts, axis + 1, b.dtype))
    return [new]


def with_residual(b, u, _):
    (new,) = rolls(b, u)
    return [new, b.node("ReduceSum<keepdims = 0>", b.node("Abs", b.node("Sub", new, u)))]


def loop(step, shape, dtype=np.float32, named=False, trips=3):
    """A model that repeats `step`, and feeds for it. If `named`, the sizes are known only at run time."""
    body = Body(shape, dtype)
    count = step.__code__.co_argcount - 1
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(body.dtype)).lower()
    grid = f"{kind}[{', '.join(f'n{k}' if named else str(n) for k, n in enumerate(shape))}]"
    feeds = {
        f"first{k}": (noise(count, *shape)[k] * (0.2 if body.dtype.kind == "f" else 1)).astype(dtype)
        for k in range(count)
    }
    kinds = [grid] * count
    if step is with_residual:
        feeds["first1"], kinds[1] = np.zeros((), dtype), kind
    results = step(body, *(f"u{k}" for k in range(count)))

    def listed(name, typed=True):
        return ", ".join(f"{kinds[k] * typed} {name}{k}" for k in range(count))

    nodes = "\n".join([*body.nodes, *(f"new{k} = Identity({x})" for k, x in enumerate(results))])
    text = f"""(int64 n, {listed("first")}) => ({listed("last")}) {{
      {listed("last", False)} = Loop(n, , {listed("first", False)})
        <body = g (int64 i, bool c, {listed("u")}) => (bool more, {listed("new")}) {{ more = Identity(c) {nodes} }}>
    }}"""
    return parse(text, **body.constants), {"n": np.array(trips), **feeds}
