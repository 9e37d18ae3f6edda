"""Calling NumPy itself with small stand-ins for some arguments, so that jit rejects the types that NumPy rejects."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudaep._jit.control.iteration import Iterator
from cudaep._jit.objects.arrays import Array
from cudaep._jit.objects.containers import List
from cudaep._jit.objects.conversion import CONSTANTS
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.tensors.variants import Variant
from cudaep._jit.trace import Raised, Refusal, current

_LONGEST = 3
"""No length of a stand-in is greater, and no number, since that may be a length."""


def _stand_in(value: Any) -> Any:
    if isinstance(value, Array):
        return np.ones([1 if n is None else min(n, _LONGEST) for n in value.read().shape], value.read().dtype)
    if isinstance(value, Tensor) and not isinstance(value, Variant) and not value.ndim:
        return value.dtype.type(1).item() if value.is_python else value.dtype.type(1)
    if type(value) in (int, float, complex):
        return value if abs(value) <= _LONGEST else type(value)(_LONGEST)
    if type(value) is tuple:
        return tuple(map(_stand_in, value))
    if type(value) is List and isinstance(value.contents(), tuple):
        return list(map(_stand_in, value.contents()))
    if isinstance(value, Iterator):
        return iter(())
    if isinstance(value, CONSTANTS):
        return value
    raise LookupError("it has no stand-in")


def rehearse(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Raise NumPy's TypeError for a call. Its other errors may come from the stand-ins' lengths and values."""
    # CuPy takes more than NumPy does, and `average` raises a TypeError for lengths that differ.
    if current().outside.uses_cupy or function is np.average:
        return
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            function(*map(_stand_in, arguments), **{key: _stand_in(x) for key, x in keywords.items()})
    except TypeError as error:
        raise Raised.like(error) from None
    except (ArithmeticError, LookupError, ValueError, Refusal):
        pass
