"""Small models whose values change their form at run time, and the check that one program gives their results."""

import re

import numpy as np
import pytest

import cudaep
from tests.compiler.support import assert_close, onnxruntime_session
from tests.session.support import paired_tensors, parse

_CONSTANTS = {
    "front": [0],
    "across": [1],
    "k0": 0,
    "k1": 1,
    "k2": 2,
    "last": -1,
    "yes": True,
    "zero": np.float32(0),
    "two": np.float32(2),
    "nothing": np.zeros((0, 0, 0), np.float32),
}


def model_of(text, opset=21):
    """A model with those of the usual constants that it names."""
    words = set(re.findall(r"\w+", text))
    return parse(text, opset, **{name: x for name, x in _CONSTANTS.items() if name in words})


def loop(first, inputs, outputs, body):
    """The text of a Loop of `n` trips, whose number is `i`."""
    return (
        f"Loop(n, yes, {first}) <body = g (int64 i, bool c, {inputs}) => (bool d, {outputs}) "
        f"{{ d = Identity(c)  {body} }}>"
    )


def branch(condition, then, otherwise, declared="float[]"):
    """The text of an If whose arms compute `yea` and `nay`."""
    return (
        f"If({condition}) <then_branch = t () => ({declared} yea) {{ {then} }}, "
        f"else_branch = e () => ({declared} nay) {{ {otherwise} }}>"
    )


def assert_alike(found, expected):
    """Close, for tensors, lists of them and empty optionals."""
    for ours, wanted in paired_tensors(found, expected):
        assert_close([ours], [wanted], 1e-5)


def is_one_program(session):
    executor = session._executor
    return not isinstance(executor.programs.decisions()[executor.graph], str)


def assert_compiles(session, model, runs, as_onnxruntime=True):
    """The whole graph is one program, which gives the eager tier's results, trips and errors."""
    eager = cudaep.InferenceSession(model, "cpu", "eager")
    oracle = onnxruntime_session(model)
    for given in runs:
        feeds = {name: x if isinstance(x, list) else np.asarray(x) for name, x in given.items()}
        try:
            expected = eager.run(None, feeds)
        except cudaep.Error as error:
            with pytest.raises(cudaep.Error, match=re.escape(str(error).partition(": ")[0])):
                session.run(None, feeds)
        else:
            assert_alike(session.run(None, feeds), expected)
            assert session.last_run.trips == eager.last_run.trips
            if as_onnxruntime:
                assert_alike(expected, oracle.run(None, feeds))
        assert is_one_program(session)


def assert_same_steps(session, model, feeds):
    found = list(session.steps(feeds))
    expected = list(cudaep.InferenceSession(model, "cpu", "eager").steps(feeds))
    assert [(x.loop, x.trip, list(x.values)) for x in found] == [(x.loop, x.trip, list(x.values)) for x in expected]
    assert found
    for step, wanted in zip(found, expected, strict=True):
        assert_alike(list(step.values.values()), list(wanted.values.values()))
