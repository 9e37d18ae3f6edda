"""`jit`, and the `JittedFunction` that it makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import onnx

from cudaep._errors import FeedError
from cudaep._jit import sweeps
from cudaep._jit.python import syntax
from cudaep._jit.python.outside import READERS, History
from cudaep._jit.specialization import Specialization
from cudaep._jit.watching import FunctionSteps
from cudaep._session import TIERS, InferenceSession, Tier
from cudaep._session.arguments import as_names, require_choice
from cudaep._watch.explain import Explanation
from cudaep._watch.plot import plot
from cudaep._watch.profile import Profile
from cudaep._watch.progress import ProgressOption

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_SPECIALIZATIONS = 32


@overload
def jit(function: Callable[_P, _R], device: str = "auto", tier: Tier = "auto") -> JittedFunction[_P, _R]: ...
@overload
def jit(*, device: str = "auto", tier: Tier = "auto") -> Callable[[Callable[_P, _R]], JittedFunction[_P, _R]]: ...
def jit(function: Any = None, device: str = "auto", tier: Tier = "auto") -> Any:
    """A function of NumPy or CuPy as an ONNX model, which a session with this `device` and `tier` runs.

    It gives NumPy's result, or raises an `Error` with the line that it cannot express. It is a decorator too.
    """
    require_choice("tier", tier, TIERS)
    return (
        functools.partial(jit, device=device, tier=tier) if function is None else JittedFunction(function, device, tier)
    )


class JittedFunction(Generic[_P, _R]):
    """What `jit` gives. Its methods take the function's arguments, and their own options by keyword."""

    __module__ = "cudaep"

    def __init__(self, function: Callable[_P, _R], device: str, tier: Tier) -> None:
        function = function.__wrapped__ if isinstance(function, JittedFunction) else function
        self._options, self._history = {"device": device, "tier": tier}, History()
        self._specializations: list[Specialization] = []
        self._function, self._given, self._named = _unwrapped(function)
        functools.update_wrapper(self, self._function, updated=())
        self.__wrapped__: Callable[_P, _R] = function
        self._learn_parameters()
        with contextlib.suppress(syntax.SourceError):  # Now, before anyone edits the file. A call reports the error.
            syntax.source_of(self._function)

    def _learn_parameters(self) -> None:
        function = self._function
        signature = inspect.signature(function, follow_wrapped=False)
        self._code, self._names = function.__code__, list(signature.parameters)
        self._defaults = function.__defaults__, function.__kwdefaults__
        bare = signature.replace(
            parameters=[x.replace(default=x.empty, annotation=x.empty) for x in signature.parameters.values()],
            return_annotation=signature.empty,
        )
        # Python binds arguments ten times as fast as `Signature.bind` does. A parameter's name is an identifier.
        own = max(self._names, key=len, default="") + "_"
        bind = eval(f"lambda {str(bare)[1:-1]}: ({', '.join([own, *self._names])},)", {own: function})
        bind.__qualname__, bind.__defaults__, bind.__kwdefaults__ = function.__qualname__, *self._defaults
        self._bind = functools.partial(bind, *self._given, **self._named) if self._given or self._named else bind

    def _root(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """The function, and a value for each of its parameters."""
        function, (defaults, named) = self._function, self._defaults
        if (
            function.__code__ is not self._code
            or function.__defaults__ is not defaults
            or function.__kwdefaults__ is not named
        ):
            self._learn_parameters()
        try:
            return self._bind(*arguments, **keywords)  # type: ignore[no-any-return]
        except TypeError as error:
            raise FeedError(str(error)) from None

    def _find(self, root: tuple[Any, ...], watch: frozenset[str] = frozenset()) -> tuple[Specialization, list[Any]]:
        """The model for a call, and the objects that it reads."""
        for each in self._specializations:
            if each.watch == watch and (objects := each.match(root)) is not None:
                return each, objects
        parameters = inspect.signature(self._function, follow_wrapped=False).parameters
        defaults = {name: x.default for name, x in parameters.items()}
        new = Specialization(root, defaults, self._history, self._options, watch)
        if (objects := new.match(root)) is None:
            raise FeedError(f"{self._function.__name__} reads something that differs each time; pass its value instead")
        # The older ones come first, as a fixed length makes better code.
        self._specializations = [*self._specializations[1 - _MOST_SPECIALIZATIONS :], new]
        return new, objects

    def __call__(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        found, objects = self._find(self._root(arguments, keywords))
        return found.call(objects)  # type: ignore[no-any-return]

    def run(
        self,
        /,
        *arguments: Any,
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: ProgressOption = False,
        **keywords: Any,
    ) -> _R:
        """A call with the limits and the `progress` of a session's `run`."""
        found, objects = self._find(self._root(arguments, keywords))
        return found.call(objects, {"timeout": timeout, "max_trips": max_trips, "progress": progress})  # type: ignore[no-any-return]

    def check_finite(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        """A call that fails if a NaN or an infinity reaches a loop's state or a result, and names its line."""
        found, objects = self._find(self._root(arguments, keywords))
        return found.call(objects, {"check_finite": True})  # type: ignore[no-any-return]

    def map(
        self,
        /,
        *arguments: Any,
        over: str | Iterable[str],
        timeout: float | None = None,
        max_trips: int | None = None,
        progress: ProgressOption = False,
        check_finite: bool = False,
        **keywords: Any,
    ) -> Any:
        """The results for many instances, from one program. The parameters in `over` get an array or a list of them.

        Each number and array of the result has the instances on one more leading axis, or is a list if its shape
        differs between them.
        """
        root, names = list(self._root(arguments, keywords)), as_names("over", over)
        if not names or not set(names) <= set(self._names):
            raise FeedError(f"expected over to name some of the parameters {', '.join(self._names)}, found {over!r}")
        swept = {k: sweeps.instances_of(name, root[k]) for k, name in enumerate(self._names, 1) if name in names}
        first = tuple(sweeps.first(swept[k]) if k in swept else x for k, x in enumerate(root))
        options = {"timeout": timeout, "max_trips": max_trips, "progress": progress, "check_finite": check_finite}
        return sweeps.sweep(self._find, first, swept, options)

    def steps(
        self,
        /,
        *arguments: Any,
        every: int = 1,
        watch: str | Iterable[str] | None = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        check_finite: bool = False,
        **keywords: Any,
    ) -> FunctionSteps:
        """Run the function, and pause whenever some loop has made a multiple of `every` trips.

        A step's `values` are the variables that the loop hands on to later trips or to the code after it, and those in
        `watch`. At the end the iterator has the `result`. No argument is changed. The other options are a session's.
        """
        found, objects = self._find(self._root(arguments, keywords), frozenset(as_names("watch", watch)))
        return FunctionSteps(found, objects, every, timeout=timeout, max_trips=max_trips, check_finite=check_finite)

    def plot(
        self,
        /,
        *arguments: Any,
        watch: str | Iterable[str] | None = None,
        every: int = 1,
        ax: Any = None,
        timeout: float | None = None,
        max_trips: int | None = None,
        **keywords: Any,
    ) -> Any:
        """Plot some variables against the trips, by default those that `steps` shows. It needs matplotlib.

        `ax` is one Axes for all of them, or one for each. It gives a list of the Axes, or one if `watch` is a name.
        """
        names = as_names("watch", watch)
        found, objects = self._find(self._root(arguments, keywords), frozenset(names))
        steps = FunctionSteps(found, objects, every, timeout=timeout, max_trips=max_trips)
        axes = plot(steps, names or found.variables.names, ax)
        return axes[0] if isinstance(watch, str) else axes

    def profile(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> Profile:
        """Run the function once, and give the time of each stage with the lines that went into it."""
        found, objects = self._find(self._root(arguments, keywords))
        with found.explaining():
            return found.session.profile(found.feeds(objects), seed=found.next_seed(objects))

    def explain(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> Explanation:
        """The tree of loops that a call with these arguments gets, and where their variables live."""
        found, objects = self._find(self._root(arguments, keywords))
        return found.session.explain(found.feeds_without_draws(objects))

    def _current(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Specialization:
        """The model for a call, whose defaults are the present values of what the function captures."""
        found, objects = self._find(self._root(arguments, keywords))
        if found.has_current_defaults(objects):
            return found
        self._specializations = [x for x in self._specializations if x is not found]
        return self._current(arguments, keywords)

    def session(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> InferenceSession:
        """The session that runs a call with these arguments. Its inputs have the names of the parameters."""
        return self._current(arguments, keywords).session

    def onnx(self, /, *arguments: _P.args, **keywords: _P.kwargs) -> onnx.ModelProto:
        """A standard model for calls like this one, with the present values of globals as constants."""
        return self._current(arguments, keywords).onnx()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundMethod(self, instance)

    def __reduce__(self) -> Any:
        # A decorated function cannot be found by its name, which is this object's now.
        name, found = self._function.__qualname__, sys.modules.get(self._function.__module__)
        named: Any = functools.reduce(lambda x, y: getattr(x, y, None), name.split("."), found)
        return name if named is self else (functools.partial(jit, **self._options), (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"<cudaep.jit of {self._function.__qualname__}>"


class _BoundMethod:
    """A jitted method of an instance."""

    def __init__(self, function: JittedFunction[..., Any], instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__func__(self.__self__, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__func__, name)
        return functools.partial(found, self.__self__) if isinstance(found, types.MethodType) else found


def _unwrapped(function: Any) -> tuple[types.FunctionType, tuple[Any, ...], dict[str, Any]]:
    """The Python function behind a callable, and the arguments that it has been given already."""
    if isinstance(function, types.FunctionType):
        return function, (), {}
    if isinstance(function, types.MethodType):
        function = functools.partial(function.__func__, function.__self__)
    elif isinstance(call := getattr(type(function), "__call__", None), types.FunctionType):  # noqa: B004
        function = functools.partial(call, function)
    if not isinstance(function, functools.partial):
        raise FeedError(f"expected a function written in Python, found {function!r}; wrap it in a def or a lambda")
    inner, given, named = _unwrapped(function.func)
    return inner, (*given, *function.args), named | function.keywords


READERS[JittedFunction] = lambda outside, origin: outside.attribute(origin, "__wrapped__", origin.name)
READERS[_BoundMethod] = READERS[types.MethodType]
