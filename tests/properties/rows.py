"""Generated loops over rows: wide ones, some of whose rows mix, and maps with control flow and faults inside."""

import itertools

import numpy as np

from tests.session.support import parse


class Writer:
    """Nodes on tensors whose last axis has `width` elements, after the axes of the `rows`, if there are any."""

    def __init__(self, rng, rows, width):
        self.rng, self.rows, self.width = rng, rows, width
        self.constants, self._names = {}, itertools.count()

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def name(self):
        return f"t{next(self._names)}"

    def constant(self, value, dtype=np.float32):
        self.constants[name := self.name()] = np.asarray(value, dtype)
        return name

    def ints(self, value):
        return self.constant(value, np.int64)

    def node(self, lines, op, *inputs):
        lines.append(f"{(name := self.name())} = {op}({', '.join(inputs)})")
        return name

    def per_row(self, lines, x):
        how = self.pick(["ReduceMean", "ReduceMax", "ReduceMin"])
        return self.node(lines, how, x, self.ints([-1]))

    def whole(self, lines, x):
        return self.node(lines, "ReduceMean<keepdims = 0>", x)

    def value(self, lines, values, trip, depth):
        """One more tensor. Each is bounded, so that rounding errors do not grow."""
        a, b, rng, width = self.pick(values), self.pick(values), self.rng, self.width

        def node(op, *inputs):
            return self.node(lines, op, *inputs)

        kind = self.pick(["map", "map", "reduce", "product", "roll", "time", "cumulate", "index", "own", "control"])
        if self.rows and rng.random() < 0.04:
            kind = "mix"
        match kind:
            case "reduce":
                return node("Sub", a, self.per_row(lines, b))
            case "product":
                return node("Tanh", node("MatMul", a, self.constant(rng.normal(size=(width, width)) / width)))
            case "roll" if width > 1:
                parts = [node("Slice", x, *map(self.ints, ([lo], [hi], [-1]))) for x, lo, hi in [(a, 1, 99), (b, 0, 1)]]
                return node("Concat<axis = -1>", *parts)
            case "time":
                time = node("Mul", node("Cast<to = 1>", trip), self.constant(rng.normal(size=width)))
                return node("Mul", a, node("Cos", time))
            case "cumulate":
                return node("Mul", node("CumSum", a, self.ints(-1)), self.constant(1 / width))
            case "index":
                at = node("Add", self.constant(rng.integers(0, 5, (*self.rows, width)), np.int64), trip)
                return node("Mul", a, node("Gather", self.constant(rng.random(self.pick([12, 200]))), at))
            case "own":
                return node("Mul", a, self.constant(rng.uniform(-1, 1, (*self.rows, 1))))
            case "mix":
                other = self.pick(["ReduceMean", "Gather"])
                return node("Sub", a, node(other, b, self.ints([0] if other == "ReduceMean" else 1)))
            case "control" if depth < 2:
                return self.pick([self.branch, self.inner_loop])(lines, values, trip, depth + 1)
        return node("Sin", node(self.pick(["Add", "Sub", "Mul", "Max"]), a, b))

    def block(self, values, trip, depth, count):
        lines, values = [], list(values)
        for _ in range(count):
            values.append(self.value(lines, values, trip, depth))
        return lines, values

    def key(self, lines, trip):
        """A small integer for control flow to go by. In a map it differs among the rows."""
        return self.node(lines, "Mod", trip if self.rows else self.node(lines, "Add", "key", trip), self.ints(4))

    def branch(self, lines, values, trip, depth):
        condition = self.node(lines, "Less", self.key(lines, trip), self.ints(self.rng.integers(1, 4)))
        arms = []
        for _ in range(2):
            inner, made = self.block(values, trip, depth, self.rng.integers(1, 3))
            arms.append(f"{self.name()} () => ({made[-1]}) {{ {' '.join(inner)} }}")
        return self.node(lines, f"If<then_branch = {arms[0]}, else_branch = {arms[1]}>", condition)

    def inner_loop(self, lines, values, trip, depth):
        j, going, x, again = (self.name() for _ in range(4))
        inner, made = self.block([*values, x, x], j, depth, self.rng.integers(1, 3))
        following = self.node(inner, "Mul", self.node(inner, "Add", made[-1], x), self.constant(0.5))
        limit = self.pick([self.ints(3), self.ints(2), self.key(lines, trip)])
        ends = self.rng.random() < 0.3
        inner.append(f"{again} = Less({j}, {self.key(inner, trip)})" if ends else f"{again} = Identity({going})")
        body = f"{self.name()} (int64 {j}, bool {going}, {x}) => ({again}, {following}) {{ {' '.join(inner)} }}"
        return self.node(lines, f"Loop<body = {body}>", limit, self.constant(True, bool), self.pick(values))


def wide_loop(rng):
    """A model, and feeds of two lengths and then with fewer rows."""
    rows = [(37,), (80,), (3, 24), (70,)][rng.integers(4)]
    writer = Writer(rng, rows, [1, 2, 3, 8, 20, 70][rng.integers(6)])
    shape, kind = (*rows, writer.width), writer.pick(["counted", "frozen", "timed", "joint"])
    node, ints = writer.node, writer.ints
    lines = ["u = Gather(inputs, i)"]
    body, values = writer.block(["x", "y", "u"], "i", 0, rng.integers(2, 7))
    lines += body
    new = [
        node(lines, "Mul", node(lines, "Add", old, values[-k]), writer.constant(0.5)) for k, old in [(1, "x"), (2, "y")]
    ]
    if rng.random() < 0.2:
        new = [new[1], "x"]
    clock = node(lines, "Add", "clock", writer.constant(0.25)) if kind != "frozen" else "clock"
    left, again = "left", node(lines, "Identity", "going")
    if kind == "timed":
        again = node(lines, "Less", clock, writer.constant(1.6))
    if kind == "joint":
        again = node(lines, "Less", node(lines, "Add", clock, writer.whole(lines, new[0])), writer.constant(1.6))
    if kind == "frozen":
        active = node(lines, "Greater", "left", ints(0))
        new = [node(lines, "Where", active, following, old) for following, old in zip(new, "xy", strict=True)]
        left = node(lines, "Where", active, node(lines, "Sub", "left", ints(1)), "left")
        counts = node(lines, "Cast<to = 7>", node(lines, "Greater", left, ints(0)))
        again = node(
            lines, "Greater", node(lines, writer.pick(["ReduceSum", "ReduceMax"]) + "<keepdims = 0>", counts), ints(0)
        )
    scanned = [writer.pick([values[-1], clock, writer.per_row(lines, new[0])])] if rng.random() < 0.5 else []
    outputs = ", ".join(["x1", "y1", "left1", "clock1", *["history"] * len(scanned)])
    results = ", ".join(node(lines, "Identity", x) for x in [again, *new, left, clock, *scanned])
    inner = ", ".join(map(str, shape[1:]))
    constants = {"yes": True, "zero": np.float32(0), "trips": rng.integers(0, 9, (*rows, 1)), **writer.constants}
    own = {name: constants.pop(name) for name, x in list(constants.items()) if np.shape(x)[:-1] == rows}
    declared = "".join(
        f", {'int64' if x.dtype == np.int64 else 'float'}[N, {', '.join(map(str, x.shape[1:]))}] {name}"
        for name, x in own.items()
    )
    text = f"""(int64 n, float[N, {inner}] x0, float[?, N, {inner}] inputs{declared}) => ({outputs}) {{
      y0 = Cos(x0)
      [outer] {outputs} = Loop(n, yes, x0, y0, trips, zero) <
        body = step (int64 i, bool going, x, y, left, clock) => ({results}) {{ {" ".join(lines)} }}>
    }}"""
    own["x0"] = rng.normal(size=shape).astype(np.float32)
    feeds = [
        {"n": n, "inputs": rng.normal(size=(n + 1, count, *shape[1:])).astype(np.float32)}
        | {name: x[:count] for name, x in own.items()}
        for n, count in [(9, rows[0]), (5, rows[0]), (6, rows[0] - 1)]
    ]
    return parse(text, **constants), feeds


def mapped_loop(rng):
    """A Scan without state, and feeds of two sizes."""
    writer = Writer(rng, (), [1, 2, 5, 20, 70][rng.integers(5)])
    lines, values = writer.block(["x"], "key", 0, rng.integers(1, 4))
    last = writer.inner_loop(lines, values, "key", 1)
    mean = writer.whole(lines, last)
    text = f"""(float[N, {writer.width}] xs, int64[N] keys) => (ys, sums) {{
      [outer] ys, sums = Scan(xs, keys) <num_scan_inputs = 2, body = row (x, key) => ({last}, {mean}) {{
        {" ".join(lines)} }}>
    }}"""
    most = writer.pick([7, 7, 9])
    feeds = [
        {"xs": rng.normal(size=(n, writer.width)).astype(np.float32), "keys": rng.integers(0, most, n)}
        for n in (70, 37)
    ]
    return parse(text, **writer.constants), feeds
