"""The tables of what jit knows of Python's and NumPy's functions, and the call of one of them."""

from __future__ import annotations

import functools
import inspect
import re
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from cudaep._jit.control.writes import store
from cudaep._jit.library.alternatives import call_by_dtypes
from cudaep._jit.library.rehearsal import rehearse
from cudaep._jit.objects.arrays import Array
from cudaep._jit.objects.containers import Columns, List, leaves, mapped
from cudaep._jit.objects.conversion import Opaque, as_constant, as_dtype, as_operand, as_tensor, as_value, describe
from cudaep._jit.objects.dtypes import alternatives_of
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.tensor import MOST_FOLDED, UFUNCS, Number, Tensor, apply, cast, results_of, tensor, where
from cudaep._jit.tensors.variants import dispatch
from cudaep._jit.trace import Raised, Refusal

_F = TypeVar("_F", bound=Callable[..., Any])

NUMERIC = "numeric"
"""The owner of the methods and the attributes that arrays and scalars have."""

_PURE_MODULES = re.compile(r"c?math|numpy(\.(linalg|fft|polynomial))?|scipy\.(linalg|special)")
_IMPURE = re.compile("load|save|from|gen|set(?!.*1d)|get|memmap|empty|ndarray|print|info|show|test|err|isfor|.*memory")
"""What the names of NumPy's functions start with whose results depend on more than their arguments."""

_ADVICE = {
    "tqdm": "leave it out, and call the function with .run(..., progress=True)",
    "Random": "draw from a numpy.random.Generator",
    "collections": "use a list, or a dict with constant keys",
    "time": "time the function from outside, or limit it with .run(..., timeout=seconds)",
}
"""What to write for the things that loops often use, by the first part of their names."""


@dataclass(frozen=True)
class Implementation:
    """A function of the interpreter's values. It gives such values, or tensors, which become new arrays."""

    function: Callable[..., Any]
    original: Callable[..., Any] | None
    """What gives the same for constant arguments, if that neither changes one of them nor gives a view of one."""


FUNCTIONS: dict[Any, Implementation] = {}
SCIPY_FUNCTIONS: dict[str, Implementation] = {}
METHODS: dict[tuple[Any, str], Implementation] = {}
ATTRIBUTES: dict[tuple[Any, str], Callable[[Any], Any]] = {}


def implements(*originals: Any, method: str | None = None, folds: bool = True) -> Callable[[_F], _F]:
    """Register a function for some of NumPy's or Python's, and for the arrays' `method` with the same parameters."""

    def register(function: _F) -> _F:
        for original in originals:
            FUNCTIONS[original] = Implementation(function, original if folds else None)
        if method is not None:
            METHODS[NUMERIC, method] = FUNCTIONS[originals[0]]
        return function

    return register


def method(owner: Any, *names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        METHODS.update({(owner, name): Implementation(function, None) for name in names})
        return function

    return register


def in_scipy(name: str) -> Callable[[_F], _F]:
    """Register a function of `scipy.special` that is no ufunc."""

    def register(function: _F) -> _F:
        SCIPY_FUNCTIONS[name] = Implementation(function, None)
        return function

    return register


def attribute(owner: Any, name: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        ATTRIBUTES[owner, name] = function
        return function

    return register


def ufunc(*ufuncs: np.ufunc) -> Callable[[_F], _F]:
    def register(rule: _F) -> _F:
        UFUNCS.update(dict.fromkeys(ufuncs, rule))
        return rule

    return register


@dataclass(frozen=True)
class Method(Opaque):
    """A method of the library, bound to its `receiver`."""

    name: str
    implementation: Implementation
    receiver: Any
    description = "a method"

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        compute, given = functools.partial(_call, f".{self.name}", self.implementation), [self.receiver, *arguments]
        is_numeric = isinstance(self.receiver, Array | Tensor)
        result = call_by_dtypes(self.name, compute, given, keywords) if is_numeric else compute(given, keywords)
        if isinstance(self.receiver, Array) and hasattr(np.ndarray, self.name):
            rehearse(getattr(np.ndarray, self.name), given, keywords)
        return result


def call(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The result of calling any value."""
    if isinstance(function := definite(function), Opaque):
        return function.call(arguments, keywords)
    if not callable(function):
        raise Raised(f"TypeError: {describe(function)} is not callable")
    compute = functools.partial(_call_known, name := title(function), function)
    is_numpys = function in FUNCTIONS and name.startswith("numpy.") and not name.startswith("numpy.random.")
    if is_ufunc := isinstance(function, np.ufunc):
        if keywords.keys() == {"out"} and isinstance(out := keywords["out"], Array) and alternatives_of(out):
            return into(out, as_tensor(call(function, arguments, {})))
    elif not is_numpys and not isinstance(getattr(function, "__self__", None), np.ufunc):
        return compute(arguments, keywords)
    # `dispatch` sees to a ufunc of numbers.
    is_scalar = is_ufunc and function.nout == 1 and all(isinstance(x, Tensor | Number) for x in arguments)
    result = (
        compute(arguments, keywords) if is_scalar else call_by_dtypes(function.__name__, compute, arguments, keywords)
    )
    if is_numpys or is_ufunc:
        rehearse(function, arguments, keywords)
    return result


def _call_known(name: str, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if function in FUNCTIONS:
        return _call(name, FUNCTIONS[function], arguments, keywords)
    if isinstance(function, np.ufunc):
        return call_ufunc(function, arguments, keywords)
    short, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc) and (np.ufunc, short) in METHODS:
        return _call(name, METHODS[np.ufunc, short], [owner, *arguments], keywords)
    if short in SCIPY_FUNCTIONS and name.startswith("scipy.special."):
        return _call(name, SCIPY_FUNCTIONS[short], arguments, keywords)
    if isinstance(function, type) and issubclass(function, np.number | np.bool_) and len(arguments) == 1:
        x = as_tensor(arguments[0], as_dtype(function))
        return call(np.asarray, [arguments[0], function], {}) if x.ndim else x
    advice = _ADVICE.get(name.partition(".")[0], "call it outside the function, or see docs/jit-functions.md")
    refusal = Refusal(f"jit does not know {name}; {advice}")
    if _is_pure(function):
        try:
            as_constant((*arguments, *keywords.values()), "")
        except Refusal as varying:
            refusal.causes = varying.causes
        if folded := _folded(function, arguments, keywords, np.inf):
            return folded[0]
    raise refusal


def title(function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", type(function).__name__)
    return name if module in (None, "builtins") else f"{module}.{name}"


def _is_pure(function: Any) -> bool:
    if isinstance(function, types.BuiltinMethodType) and isinstance(function.__self__, str | int | float | np.dtype):
        return True
    module = ".".join(part for part in (getattr(function, "__module__", None) or "").split(".")[:2] if part[:1] != "_")
    return bool(_PURE_MODULES.fullmatch(module)) and not _IMPURE.match(getattr(function, "__name__", "set"))


def _folded(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], most: float) -> list[Any]:
    """A list of the function's own result, if the arguments are constants and it has at most `most` elements."""
    try:
        given, named = as_constant(tuple(arguments), ""), {key: as_constant(x, "") for key, x in keywords.items()}
    except Refusal:
        return []
    arrays = [x for x in leaves((*given, *named.values())) if isinstance(x, np.ndarray)]
    for array in arrays:
        array.flags.writeable = False
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = function(*given, **named)
    except Exception as error:
        if "read-only" in str(error):
            return []
        raise Raised.like(error) from None
    results = [x for x in leaves(tuple(result) if isinstance(result, list) else result) if isinstance(x, np.ndarray)]
    is_view = any(np.may_share_memory(x, y) for k, x in enumerate(results) for y in (*arrays, *results[:k]))
    if is_view or any(x.size > most or type(x) is not np.ndarray or not x.flags.writeable for x in results):
        return []
    if not _are_c_ordered(arguments):
        # The constants were in C's order, and the arrays that they stand for are not.
        result = mapped(lambda x: np.array(x, order="F") if isinstance(x, np.ndarray) else x, result)
    return [as_value(result)]


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _call(name: str, implementation: Implementation, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    signature = _signature(implementation.function)
    if "out" in keywords and "out" not in signature.parameters:
        rest = {key: x for key, x in keywords.items() if key != "out"}
        result, out = _call(name, implementation, arguments, rest), keywords["out"]
        return result if out is None else _into_whole(out, as_tensor(result), "dtype" in signature.parameters)
    if implementation.original and (folded := _folded(implementation.original, arguments, keywords, MOST_FOLDED)):
        return folded[0]
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        listed = ", ".join(str(x.replace(annotation=x.empty)) for x in signature.parameters.values())
        raise Refusal(f"{name}: {error}; jit takes ({listed})") from None
    try:
        result = implementation.function(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        # Options such as `axes` are Python's own objects by now, and may be of any class.
        raise Refusal(f"{name} cannot take these arguments ({error}); check their types and shapes") from error
    return as_value(result, _are_c_ordered([*arguments, *keywords.values()]))


def _into_whole(out: Any, result: Tensor, chooses_type: bool) -> Array:
    """As `into`, for a function that is no ufunc. It does not broadcast its result."""
    old = as_tensor(out)
    if chooses_type and not np.can_cast(old.dtype, result.dtype):
        raise Refusal(f"NumPy may compute in the {old.dtype} of `out`; convert the operands, or assign to out[...]")
    shapes.require_shape(result, shapes.lengths(old), f"ValueError: cannot write {result} to {old}")
    return into(out, result)


def _are_c_ordered(arguments: Sequence[Any]) -> bool:
    """Whether the arrays among some values, and in the lists there, are known to be in C's order."""
    values = list(leaves(tuple(x.get() if isinstance(x, List) else x for x in arguments)))
    # A list that grows does not remember the order of its arrays.
    has_matrices = any(len(column.type.shape) > 1 for x in values if isinstance(x, Columns) for column in x)
    return not has_matrices and all(x.is_c_ordered for x in values if isinstance(x, Array))


def call_ufunc(function: np.ufunc, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if unknown := keywords.keys() - {"out", "dtype", "where"}:
        raise Refusal(f"jit does not know the keyword `{min(unknown)}` of a ufunc; it takes out, where and dtype")
    operands, outs = arguments[: function.nin], arguments[function.nin :] or leaves(keywords.get("out"))
    if len(operands) < function.nin:
        raise Raised(f"TypeError: {function.__name__} takes {function.nin} operands")
    (out, *more), numbers, chosen = outs, list(map(as_operand, operands)), as_operand(keywords.get("where", True))
    if more or (out is None and "where" in keywords) or (out is not None and function.nout > 1):
        raise Refusal("jit takes one `out`, and `where` only with it; use np.where")
    if "where" in keywords:
        # The elements that are left out must not fail a check, nor make a NaN.
        numbers = [where(chosen, x, cast(1, x.dtype)) if isinstance(x, Tensor) and x.ndim else x for x in numbers]
    dtype = as_dtype(keywords.get("dtype"))
    if function.nout > 1:
        return as_value(results_of(function, *numbers, dtype=dtype), _are_c_ordered(operands))
    result = tensor(dispatch(functools.partial(apply, function, dtype=dtype), *numbers, is_ufunc=True))
    return as_value(result, _are_c_ordered(operands)) if out is None else into(out, result, chosen)


def into(out: Any, result: Tensor, chosen: Any = True) -> Array:
    """An array, after a ufunc has written its result to the `chosen` elements."""
    if not isinstance(out := definite(out), Array):
        raise Raised(f"TypeError: expected an array to write to, found {describe(out)}")
    old = out.read()
    if not np.can_cast(result.dtype, old.dtype, "same_kind"):
        raise Raised(f"UFuncTypeError: cannot cast the result from {result.dtype} to {old.dtype} in place")
    result = cast(result, old.dtype)
    store(out, shapes.broadcast_to(result if chosen is True else where(chosen, result, old), shapes.lengths(old)))
    return out
