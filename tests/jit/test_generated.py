"""Generated functions give NumPy's result, unless jit says that two arrays may share elements.

CUDAEP_PROPERTY_SEEDS chooses the seeds: a count such as 500, or a range such as 137:138.
"""

import os

import pytest

import cudaep
from tests.jit.programs import Writer, arguments, define
from tests.jit.support import check, check_exported


def seeds(default):
    return range(*map(int, os.environ.get("CUDAEP_PROPERTY_SEEDS", default).split(":")))


def agreeing(seed, device, tier):
    """The jitted function once it has agreed on three calls, or None if it is refused."""
    writer = Writer(seed)
    print(source := writer.source())
    jitted = cudaep.jit(define(source), device, tier)
    try:
        jitted.session(*arguments(seed))
    except cudaep.Error as error:
        assert writer.has_aliases and "may share elements" in str(error)
        return None
    for k in range(3):
        check(jitted, *arguments(3 * seed + k))
    return jitted


@pytest.mark.parametrize("seed", seeds("30"))
def test_eager_and_onnxruntime_agree_with_numpy(seed):
    if (jitted := agreeing(seed, "cpu", "eager")) and seed % 3 == 0:
        check_exported(jitted, *arguments(seed))


@pytest.mark.parametrize("seed", seeds("30:33"))
def test_compiled_agrees_with_numpy(seed, device):
    agreeing(seed, device, "compiled")
