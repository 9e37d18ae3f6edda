"""A CuPy execution provider for ONNX models whose time goes into Loop, Scan and If."""

import importlib as _importlib
import typing as _typing

from cudaep._devices import asnumpy
from cudaep._errors import Error
from cudaep._ops.custom import kernel
from cudaep._session import InferenceSession

if _typing.TYPE_CHECKING:
    from cudaep._generation import Generator
    from cudaep._jit import JittedFunction, jit

__all__ = ["Error", "Generator", "InferenceSession", "JittedFunction", "asnumpy", "jit", "kernel"]
__version__ = "0.1.0"


def __getattr__(name: str) -> _typing.Any:
    """A public subpackage is imported by its first use, and so is what needs onnx-ir, which is slow to import."""
    if name in ("JittedFunction", "jit"):
        return getattr(_importlib.import_module("cudaep._jit"), name)
    if name == "Generator":
        return _importlib.import_module("cudaep._generation").Generator
    if name in ("backend", "interop", "ort"):
        return _importlib.import_module(f"cudaep.{name}")
    raise AttributeError(f"module 'cudaep' has no attribute {name!r}")
