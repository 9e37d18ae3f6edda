"""Generated subscripts read, write and update as NumPy's do, at fixed lengths and at run-time ones."""

import os
import random

import numpy as np
import pytest

import cudaep
from tests.jit.programs import define
from tests.jit.support import check, check_exported

SEEDS = range(*map(int, os.environ.get("CUDAEP_PROPERTY_SEEDS", "12").split(":")))
BOUNDS = ["", "", "1", "-1", "-9", "9", "i", "j", "-j"]
STEPS = ["", "", "", ":2", ":-1", ":-2", ":j"]
OTHERS = ["0", "-1", "i", "[1, 0, 1]", "k", "k[:, None]", "np.int8(1)", "[-1]"]


def subscript(draw):
    items = [
        f"{draw.choice(BOUNDS)}:{draw.choice(BOUNDS)}{draw.choice(STEPS)}"
        if draw.random() < 0.5
        else draw.choice(OTHERS)
        for _ in range(draw.randint(1, 3))
    ]
    if draw.random() < 0.2:
        return ", ".join(draw.choice([["a > 7"], ["a[..., 0] > 7", "1:"], ["i", "a[0] > 1"], [":", "a[0, :, 0] > 1"]]))
    for extra in draw.sample(["None", "None", "..."], draw.choice([0, 0, 1, 2])):
        items.insert(draw.randint(0, len(items)), extra)
    return ", ".join(items)


def function_of(seed, subscripts=3):
    draw, lines = random.Random(seed), ["def f(a, i, j, k):", "found = []"]
    for _ in range(subscripts):
        key = subscript(draw)
        lines += ["b, c, d, e = a * 1, a * 1, a * 1, a * 1", f"x = a[{key}]", f"b[{key}] = 2.5", f"c[{key}] += 100"]
        lines += [f"d[{key}] = -np.arange(x.size).reshape(x.shape)", f"view = e[{key}]", "view *= -1"]
        lines.append("found += [x, b, c, d, e]")
    print(source := "\n    ".join([*lines, "return found\n"]))
    return define(source)


def calls():
    for shape, i, j in [((3, 4, 2), 1, 2), ((3, 4, 2), -2, -1), ((4, 2, 5), 0, 3)]:
        yield np.arange(np.prod(shape)).reshape(shape), i, j, np.array([1, -1, 1], np.int32)


@pytest.mark.parametrize("seed", SEEDS)
def test_eager_and_onnxruntime(seed):
    jitted = cudaep.jit(function_of(seed), "cpu", "eager")
    for arguments in calls():
        check(jitted, *arguments)
    check_exported(jitted, *arguments)


@pytest.mark.parametrize("seed", SEEDS[::12])
def test_compiled(seed, device):
    jitted = cudaep.jit(function_of(seed + 1, 1), device, "compiled")
    for arguments in calls():
        check(jitted, *arguments)
