"""A CuPy execution provider for ONNX models whose time goes into Loop, Scan and If."""

import importlib as _importlib
import typing as _typing

from cudaep._devices import Counters, asnumpy
from cudaep._errors import DeviceError, Error, FeedError, ModelError, RunError, StoppedError, UnsupportedError
from cudaep._graph import ModelMetadata, NodeArg
from cudaep._ops.custom import KernelDevice, kernel
from cudaep._session import InferenceSession, Tier
from cudaep._version import __version__ as __version__
from cudaep._watch.explain import Explanation
from cudaep._watch.profile import Profile, ProfileRow
from cudaep._watch.progress import Progress
from cudaep._watch.steps import Step, Steps

__all__ = [
    "Counters",
    "DeviceError",
    "Error",
    "Explanation",
    "FeedError",
    "FunctionSteps",
    "Generator",
    "InferenceSession",
    "JittedFunction",
    "KernelDevice",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "Profile",
    "ProfileRow",
    "Progress",
    "RunError",
    "Step",
    "Steps",
    "StoppedError",
    "Tier",
    "UnsupportedError",
    "asnumpy",
    "jit",
    "kernel",
]

# Behind a `__getattr__`, a type checker would take any misspelt name for valid.
if _typing.TYPE_CHECKING:
    from cudaep import backend as backend
    from cudaep import interop as interop
    from cudaep import ort as ort
    from cudaep._generation import Generator
    from cudaep._jit import FunctionSteps, JittedFunction, jit
else:

    def __getattr__(name):
        """A public subpackage is imported by its first use, and so is what needs onnx-ir, which is slow to import."""
        if name in ("FunctionSteps", "JittedFunction", "jit"):
            return getattr(_importlib.import_module("cudaep._jit"), name)
        if name == "Generator":
            return _importlib.import_module("cudaep._generation").Generator
        if name in ("backend", "interop", "ort"):
            return _importlib.import_module(f"cudaep.{name}")
        raise AttributeError(f"module 'cudaep' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, "backend", "interop", "ort"})
