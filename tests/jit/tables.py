"""Tables of NumPy's expressions, one on each line, and holding jit against them.

A line may have statements before its expression, with semicolons between. Its variables are the keys of a dict.
"""

import cmath
import copy
import itertools
import linecache
import math
import warnings

import numpy as np
import pytest

import cudaep
from tests.jit.support import assert_same

_serials = itertools.count()


def lines_of(table):
    return [line.strip() for line in table.strip().splitlines()] if isinstance(table, str) else list(table)


def function_of(lines, names, **modules):
    """A function of some variables that gives the result of each line."""
    listed, source = ", ".join(names), ""
    for k, line in enumerate(lines):
        *statements, result = line.split("; ")
        source += f"def line_{k}({listed}):\n" + "".join(f"    {x}\n" for x in (*statements, f"return {result}"))
    source += f"def table({listed}):\n    return ({''.join(f'line_{k}({listed}), ' for k in range(len(lines)))})\n"
    file, scope = f"<table {next(_serials)}>", {"np": np, "math": math, "cmath": cmath, "__name__": __name__, **modules}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["table"]


def in_numpy(function, variables):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(**copy.deepcopy(variables))


def _assert_same_classes(found, wanted):
    if isinstance(wanted, tuple | list):
        for ours, theirs in zip(found, wanted, strict=True):
            _assert_same_classes(ours, theirs)
    elif not (isinstance(wanted, np.ndarray) and not wanted.ndim):
        assert type(found) is type(wanted)


def hold(table, *calls, device="cpu", tier="eager", compare=assert_same, **modules):
    """The jitted table, which has given NumPy's results for each dict of variables."""
    lines = lines_of(table)
    jitted = cudaep.jit(function_of(lines, calls[0], **modules), device, tier)
    for variables in calls:
        wanted = in_numpy(jitted.__wrapped__, variables)
        for line, ours, theirs in zip(lines, jitted(**copy.deepcopy(variables)), wanted, strict=True):
            try:
                compare(ours, theirs)
                _assert_same_classes(ours, theirs)
            except AssertionError as error:
                error.add_note(f"in `{line}`")
                raise
    return jitted


def hold_with_any_lengths(table, **options):
    """Hold a table with fixed lengths, and then with lengths and numbers that one model takes at run time."""
    calls = [sample(0), sample(1), sample(2)]
    jitted = hold(table, *calls, **options)
    assert jitted.session(**calls[1]) is jitted.session(**calls[2])


def raises(table, variables, is_numpys):
    """Each line is an `Error` that matches the text after its `#`. `is_numpys` says whether NumPy raises too."""
    for line in lines_of(table):
        code, pattern = line.split("  # ")
        function = function_of([code], variables)
        if is_numpys:
            with pytest.raises((ArithmeticError, LookupError, TypeError, ValueError)):
                in_numpy(function, variables)
        with pytest.raises(cudaep.Error, match=f"line .*{pattern}"):
            cudaep.jit(function, "cpu", "eager")(**copy.deepcopy(variables))


def sample(case):
    """Vectors `v`, `w`, `i`, `b` and `z` of one length, a matrix `m`, a `t` of three axes, and Python's `k` and `s`."""
    random, n = np.random.default_rng(case), (6, 11, 4)[case]
    return {
        "v": random.normal(size=n),
        "w": random.uniform(0.5, 2, n),
        "i": random.integers(0, 4, n),
        "b": np.arange(n) % 3 == 1,
        "z": random.normal(size=n) + 1j * random.normal(size=n),
        "m": random.normal(size=((3, 4), (5, 3), (4, 6))[case]),
        "t": random.normal(size=((2, 3, 4), (3, 4, 2), (4, 2, 3))[case]),
        "k": (2, 3, 1)[case],
        "s": (0.3, 0.8, 0.55)[case],
    }
