"""A worker that loads and runs the models that it is sent. Anything but a result or a `cudaep.Error` is a finding."""

import contextlib
import faulthandler
import os
import pickle
import resource
import signal
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import cudaep
from cudaep._dtypes import FLOATS
from cudaep._errors import DeviceError, StoppedError, UncompilableError, UnsupportedError
from cudaep._execution import program_cache
from cudaep._primitives import eager_rules
from tests.safety import sanitizers

_RUN_SECONDS, _CPU_SECONDS, _WALL_SECONDS, _ADDRESS_SPACE = 2, 15, 300, 4 << 30
_LIMITS = ("memory_limit", "compiled code allows")


class Trial(NamedTuple):
    """Unless it `builds`, the compiled tier stops at the source, which is many times quicker."""

    model: bytes
    feeds: list
    device: str = "cpu"
    builds: bool = True
    launch: str = "auto"


class _NotBuilt(Exception):
    pass


def _outcomes(trial, tier):
    """For each set of feeds the outputs, a refusal, or None where a limit decided."""
    try:
        session = cudaep.InferenceSession(
            trial.model, trial.device, tier, launch=trial.launch, fallback=False, memory_limit=1 << 23
        )
    except cudaep.Error as error:
        return [error]
    outcomes = []
    for feeds in trial.feeds:
        try:
            outcomes.append(cudaep.asnumpy(session.run(None, feeds, max_trips=200, timeout=_RUN_SECONDS)))
        except (StoppedError, UncompilableError, UnsupportedError, _NotBuilt):
            outcomes.append(None)
        except cudaep.Error as error:
            is_limit = any(word in str(error) for word in _LIMITS)
            if isinstance(error, DeviceError) and not is_limit:
                raise  # Source that does not compile, or a kernel that the simulator has caught.
            outcomes.append(None if is_limit else error)
    return outcomes


@contextlib.contextmanager
def _noting_the_unspecified():
    """Gives a list that is filled if values may rightly differ by the order of rounding."""
    reasons, apply = [], eager_rules.apply

    def noting_apply(xp, op, operands, dtype):
        for x in (cudaep.asnumpy(x).astype(np.float64) for x in operands if x.dtype in FLOATS):
            reasons.extend(["cancellation"] * bool(np.any(np.isfinite(x) & (np.abs(x) > 1e8))))
        return apply(xp, op, operands, dtype)

    with mock.patch.object(eager_rules, "apply", noting_apply):
        yield reasons


def _difference(found, expected, by_value):
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return next(filter(None, (_difference(*pair, by_value) for pair in zip(found, expected, strict=True))), None)
    if not (isinstance(found, np.ndarray) and isinstance(expected, np.ndarray)):
        both_refuse = isinstance(found, cudaep.Error) and isinstance(expected, cudaep.Error)
        return None if both_refuse or found is expected else f"{found!r:.300}, but eager has {expected!r:.300}"
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{found.shape}, but eager has {expected.dtype}{expected.shape}"
    if found.tobytes() == expected.tobytes():
        return None
    agrees = found == expected
    if "float" in found.dtype.name:
        a, b, precision = found.astype(np.float64), expected.astype(np.float64), 0.05 if found.itemsize == 2 else 1e-3
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        agrees = np.isclose(a, b, rtol=0, atol=precision * scale, equal_nan=True)
    if by_value and not np.all(agrees):
        return f"the values {found[~agrees][:3]}, but eager has {expected[~agrees][:3]}"
    return None


def _is_random(model):
    return any(word in model for word in (b"Random", b"Bernoulli", b"Multinomial", b"Dropout"))


def judge(trial):
    """(how far the trial came, the finding or None)"""
    try:
        with _noting_the_unspecified() as reasons:
            eager = _outcomes(trial, "eager")
        with contextlib.nullcontext() if trial.builds else mock.patch.object(program_cache, "load", _not_built):
            compiled = _outcomes(trial, "compiled")
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if f"{os.sep}cudaep{os.sep}" in x.filename]
        where = " < ".join(f"{os.path.basename(x.filename)}:{x.lineno}" for x in frames[::-1][:5])
        return "failed", f"{type(error).__name__}: {error!s:.300} at {where}"
    pairs = [pair for pair in zip(compiled, eager, strict=True) if pair[0] is not None and pair[1] is not None]
    for found, expected in pairs:
        with np.errstate(all="ignore"):
            if difference := _difference(found, expected, not reasons and not _is_random(trial.model)):
                return "compared", f"compiled has {difference}"
    if any(isinstance(x, list) for x, _ in pairs):
        return "compared", None
    return "ran" if isinstance(eager[-1], list) else "refused", None


def _not_built(*arguments):
    raise _NotBuilt


def serve():
    """A hang ends the process as a crash does, with a traceback on the standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    faulthandler.register(signal.SIGPROF, chain=True)
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        sanitizers.switch_on()
    else:
        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_DATA, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    with contextlib.suppress(EOFError):
        while True:
            trial = Trial(*pickle.load(sys.stdin.buffer))
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS + 2 * _RUN_SECONDS * len(trial.feeds))
            faulthandler.dump_traceback_later(_WALL_SECONDS, exit=True)
            pickle.dump(judge(trial), answers)
            answers.flush()


if __name__ == "__main__":
    serve()
