"""Random NumPy functions, as source. They mix control flow with views, aliases, changes in place and lists."""

import linecache
import random

import numpy as np

INTEGERS, FLOATS, VECTORS, MATRICES = ("i", "j", "n"), ("s", "t"), ("x", "y", "z"), ("a", "b")
SIZE = 4


class Writer:
    """The source of one function `f(n, s, x, a)`, all of whose variables keep their kinds."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_aliases = self.random.random() < 0.7
        self.counters = 0

    def pick(self, *choices):
        """One of some texts, in which {i}, {f}, {v} and the like stand for expressions."""
        return self.random.choice(choices).format_map(self)

    def __getitem__(self, kind):
        names = {"I": INTEGERS, "F": FLOATS, "V": VECTORS, "M": MATRICES}
        if kind in names:
            return self.random.choice(names[kind])
        self.depth += 1
        text = getattr(self, kind)(self.depth > 3 or self.random.random() < 0.35)
        self.depth -= 1
        return text

    def i(self, is_leaf):
        if is_leaf:
            return self.pick("{I}", "{I}", "0", "1", "2", "3", "(-2)", "len(kept)")
        return self.pick(
            "({i} + {i})", "({i} - {i})", "({i} * {i} % 11)", "({i} // 2)", "({i} % -3)", "({i} // (abs({i}) + 1))",
            "min({i}, {i})", "max({i}, {i}, 1)", "({i} if {c} else {i})", "int({c})", "({i} or {i})", "first({V}, {f})",
        )  # fmt: skip

    def k(self, is_leaf):
        return self.pick("0", "-1", "2", f"{{I}} % {SIZE}", f"{{i}} % {SIZE} - {SIZE}")

    def f(self, is_leaf):
        if is_leaf:
            return self.pick("{F}", "{F}", "{V}[{k}]", "{M}[{k}, {k}]", "{M}[{k}][{k}]")
        return self.pick(
            "({f} + {f})", "({f} * 0.5 - {i})", "np.floor({f} / 4)", "{v}.sum()", "{V}[{i}:{i}].sum()", "max({f}, {f})",
            "{V}[{i}:{i}:-1].sum()", "({f} if {c} else {f})", "({f} % 3)", "({f} // 2)", "{V}[{V} > {f}].sum()",
            "(kept[-1] if kept else {f})", "sum(({F} + w for w in {V} if w > {f}), 0.0)", "({V} @ {V} % 7)",
        )  # fmt: skip

    def v(self, is_leaf):
        if is_leaf:
            return self.pick("{V}", "{V}", "{M}[{k}]", "{M}[:, {k}]", "{V}[::-1]", "{M}.T[{k}]")
        return self.pick(
            "({v} + {v})", "({v} - {f})", "({v} * 0.5)", "np.where({v} > {f}, {v}, {f})", "({M} @ {v} % 5)",
            "{V}[[{k}, {k}, {k}, {k}]]", "np.array([{f}, {i}, {f}, {f}])", "{M}.sum(0)",
            "({v} if {c} else {v})" if self.has_aliases else "(({v} if {c} else {v}) + 0)",
        )  # fmt: skip

    def c(self, is_leaf):
        if is_leaf:
            return self.pick("({I} < {i})", "({f} > {f})", "({I} % 2 == 0)")
        return self.pick("({c} and {c})", "({c} or {c})", "(not {c})", "({v} > {f}).any()", "(0 <= {i} < {i})")

    def simple(self):
        aliasing = (
            "{V} = {V}", "x, y = y, x", "y, z, x = x, y, z", "a, b = b, a", "{V} = {v}", "{V} = bump({V}, {f})",
            "rows.append({V})",
        )  # fmt: skip
        return self.pick(
            "{I} = {i} % 7", "{I} += 1", "i, j = j, i", "{F} = {f}", "{F} += {f}", "{V} = {v} + 1", "{V} = {v}.copy()",
            "{V} += {v}", "{V} *= 0.5", "{V}[{k}] = {f}", "{V}[{k}] -= {f}", "{V}[1:] = {V}[:-1]", "{V}[{i}:{i}] = {f}",
            "{V}[{V} > {f}] = {f}", "{V}[{V} < {f}] += 1", "{V}[[{k}, {k}]] = {f}, {f}", "{M}[{k}] = {v}",
            "{M}[:, {k}] += {v}", "{M}[{k}][{k}] = {f}", "{M}[1:-1, ::2] = {f}", "bump({v}, {f})",
            "{M}.reshape(-1)[{k}] = {f}", "kept.append({f})", "rows.append({v} + 0)", "count()",
            "{M} = {M}.T + 1" if self.has_aliases else "{M} = {M}.T.copy()",
            *(aliasing if self.has_aliases else ()),
        )  # fmt: skip

    def block(self, level, is_in_loop):
        lines = [line for _ in range(self.random.randint(1, 4)) for line in self.statement(level, is_in_loop)]
        return [f"    {line}" for line in lines]

    def statement(self, level, is_in_loop):
        self.depth, chance = 0, self.random.random()
        if level > 2 or chance < 0.55:
            return [self.simple()]
        if chance < 0.67:
            jump = self.pick(*(["break", "continue"] * 2 if is_in_loop else []), f"return {self.result}")
            before = [f"    {self.simple()}"] * (self.random.random() < 0.4)
            return [self.pick("if {c}:"), *before, f"    {jump}"]
        otherwise = ["else:", *self.block(level + 1, is_in_loop)] if self.random.random() < 0.3 else []
        if chance < 0.8:
            return [self.pick("if {c}:"), *self.block(level + 1, is_in_loop), *otherwise]
        self.counters += 1
        counter = f"c{self.counters}"
        head = self.pick(
            "for {I} in range({i} % 4):", "for _ in range(3):", "for {I} in range({I} % 5, -1, -2):", "for {F} in {V}:",
            "for {I}, {F} in enumerate({V}[:{i}]):", "for s, t in zip({V}, {v}):", "for {I} in (2, 0):",
            "for {V} in {M}:" if self.has_aliases else "for {F} in reversed({V}):",
            f"{counter} = 0\nwhile {counter} < 3 and {{c}}:\n    {counter} += 1",
            f"{counter} = 0\nwhile True:\n    {counter} += 1\n    if {counter} > 2:\n        break",
        )  # fmt: skip
        return [*head.split("\n"), *self.block(level + 1, True), *otherwise]

    def source(self):
        names = [*INTEGERS, *FLOATS, *VECTORS, *MATRICES, "kept", "rows"]
        self.result = ", ".join(self.random.sample(names, self.random.randint(2, 6)))
        body = [line for _ in range(2) for line in self.block(0, False)]
        return "\n".join([_START, *body, f"    return {self.result}\n"])


_START = """\
def bump(v, by):
    v[0] += by
    return v

def first(v, least):
    for k, w in enumerate(v):
        if w > least:
            return k
    return -1

def f(n, s, x, a):
    i, j, t, y, z, b, kept, rows = 0, 1, x[1], x + 1, np.ones(4), a * 2, [], []
    def count():
        nonlocal j
        j += 1"""


def define(source, name="f"):
    """A function of some source, which is kept where a notebook keeps its cells."""
    file = f"<cell {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"np": np}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


def arguments(seed):
    """Small whole numbers, on which the programs' arithmetic is exact, so that every comparison has one answer."""
    rng = np.random.default_rng(seed)
    numbers = rng.integers(-4, 6, SIZE * SIZE + SIZE + 1).astype(float)
    return (
        int(rng.integers(0, 5)),
        numbers[0],
        numbers[1 : SIZE + 1].copy(),
        numbers[SIZE + 1 :].reshape(SIZE, -1).copy(),
    )
