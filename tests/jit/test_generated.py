"""Generated functions give NumPy's result, unless jit says that two arrays may share elements."""

import pytest

import cudaep
from tests.jit.programs import Writer, arguments, define
from tests.jit.support import check, check_exported
from tests.properties.support import seeds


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
