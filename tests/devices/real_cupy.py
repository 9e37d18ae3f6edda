"""What the real CuPy can give without a GPU. A test module that imports this is skipped where CuPy is absent."""

import inspect
import re

import pytest

cupy = pytest.importorskip("cupy")


def signature(function):
    """Cython keeps a signature, with C types, only in the docstring's first line."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.search(r"\((.*?)\)(?: ->.*)?$", function.__doc__.splitlines()[0])[1]
    parameters = []
    for text in listed.split(", "):
        if text in ("", "*"):
            continue
        declaration, has_default, _ = text.partition("=")
        name = declaration.partition(":")[0].split()[-1]
        default = None if has_default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)


def unbacked(host):
    """A real CuPy array laid out like `host`. Its views need no GPU, and its memory does not exist."""
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, host.nbytes, None, 1), 0)
    return cupy.ndarray(host.shape, host.dtype, memory, host.strides)
