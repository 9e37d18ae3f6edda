"""`Outside`: what a function reads and does not make, which is its arguments, its globals and all that they lead to.

Each read has a guard. A later call repeats the reads, and the model serves it only if every guard holds.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cudaep._building import Shape, new_value
from cudaep._dtypes import DType
from cudaep._jit.library.arrays.creation import copy_to_host
from cudaep._jit.library.language import lists
from cudaep._jit.library.registry import FUNCTIONS, call, implements
from cudaep._jit.objects import containers
from cudaep._jit.objects.arrays import Buffer, Unknown
from cudaep._jit.objects.containers import Dict, List
from cudaep._jit.objects.conversion import CONSTANTS, Opaque, Range, as_value
from cudaep._jit.python import packing, syntax
from cudaep._jit.python.guards import ITSELF, Inline, Read, Step, has_class, is_object_of, item
from cudaep._jit.python.statements import Function
from cudaep._jit.tensors import indexing
from cudaep._jit.tensors.tensor import INT64_RANGE, Tensor, check_type, complex_of, equal, part_type, require
from cudaep._jit.trace import Raised, Refusal, current

_LIBRARIES = (
    "numpy",
    "cupy",
    "scipy",
    "math",
    "cmath",
    "itertools",
    "functools",
    "operator",
    "copy",
    "dataclasses",
    "types",
)
"""The packages whose members are taken not to change, and whose functions are looked up rather than interpreted."""


class Input(NamedTuple):
    """An input of the model, and how its feed is made from the object of a read."""

    value: ir.Value
    name: str
    """That of its origin."""
    read: int
    feed: Step
    position: int
    """Where the function, or the argument that it is reached from, is in the root."""
    is_captured: bool
    """Whether it is no argument, nor an item of one."""
    is_drawn: bool = False
    """Whether to make its feed advances a random generator."""


@dataclass
class History:
    """What the earlier traces of a function have met, by the names of its inputs."""

    shapes: dict[Hashable, tuple[int | None, ...]] = field(default_factory=dict)
    """The lengths that have not changed."""
    integers: dict[str, int | None] = field(default_factory=dict)
    """The captured integers and bools, or None for one that has changed."""
    fixed: set[str] = field(default_factory=set)
    """The numbers and the arrays' shapes on which the model's structure depends, and the loops to be unrolled."""


@dataclass(frozen=True)
class Origin:
    """An object from outside, the position of its read, and the name that an input for it gets."""

    object: Any
    read: int
    name: str
    is_argument: bool = False
    position: int = 0


READERS: dict[type | str, Callable[[Outside, Origin], Any]] = {}
"""How to make a value of an object of another class. It may add guards and inputs.

A class that is not to be imported is given by its full name.
"""


def is_device_array(x: Any) -> bool:
    return hasattr(type(x), "get") and hasattr(type(x), "strides")


def _package(x: Any) -> str:
    """The package of a module or a function."""
    if isinstance(x, types.ModuleType):
        return x.__name__.partition(".")[0]
    name = getattr(x, "__module__", type(x).__module__) if callable(x) else None
    return name.partition(".")[0] if isinstance(name, str) else ""


class Outside:
    """The reads of one trace. The first object is the tuple of the function and its arguments."""

    def __init__(self, root: tuple[Any, ...], history: History) -> None:
        self.root, self.history = Origin(root, 0, ""), history
        self.reads: list[Read] = []
        self.objects: list[Any] = [root]
        self.inputs: dict[str, Input] = {}
        self.arrays: dict[Buffer, Origin] = {}
        self.packed: dict[List, str] = {}
        """The lists whose items, which are no numbers, are read together. They cannot be changed or told apart."""
        self.uses_cupy = False
        self._values: dict[Hashable, Any] = {}
        self._captured: dict[tuple[int, int], tuple[int, Any]] = {}

    def origin(self, parent: Origin, key: Any, step: Step, name: str, is_argument: bool = False) -> Origin:
        """A new read, which holds for any object of the same class."""
        self.reads.append(Read(parent.read, step, has_class(type(found := step(parent.object)))))
        self.objects.append(found)
        return Origin(
            found,
            len(self.reads),
            name,
            is_argument,
            parent.position or (key if parent is self.root and is_argument else 0),
        )

    def guard(self, origin: Origin, guard: Step) -> None:
        """Replace the guard of a read."""
        self.reads[origin.read - 1] = self.reads[origin.read - 1]._replace(guard=guard)

    def read(self, parent: Origin, key: Hashable, step: Step, name: str, is_argument: bool = False) -> Any:
        """The value for what a step gives. `key` tells the step from the others of its parent."""
        if (parent.read, key) not in self._values:
            self._values[parent.read, key] = self._once(self.origin(parent, key, step, name, is_argument))
        return self._values[parent.read, key]

    def attribute(self, parent: Origin, attribute: str, name: str) -> Any:
        return self.read(parent, attribute, operator.attrgetter(attribute), name)

    def input(
        self,
        origin: Origin,
        dtype: DType,
        shape: Sequence[int | None],
        feed: Step,
        is_drawn: bool = False,
        part: str = "",
    ) -> Tensor:
        """A new input of the model, whose name ends with `part`. A complex one has one more axis, of length 2."""
        name = origin.name + part
        while name in self.inputs:
            name += "'"
        declared = [f"{name}.shape[{k}]" if n is None else n for k, n in enumerate(shape)] + [2] * (dtype.kind == "c")
        builder = current().builder
        value = builder.input(name, part_type(dtype), declared)
        own = (lambda x: _as_pairs(feed(x))) if dtype.kind == "c" else feed
        self.inputs[name] = Input(
            value, origin.name, origin.read, own, origin.position, not origin.is_argument, is_drawn
        )
        if dtype.kind != "c":
            return Tensor(dtype, tuple(shape), (value,))
        pairs = Tensor(part_type(dtype), (*shape, 2), (value,))
        with builder.inside(builder.main):
            return complex_of(indexing.take(pairs, 0, len(shape)), indexing.take(pairs, 1, len(shape)))

    def sequence(self, origin: Origin, dtype: DType, shape: Shape) -> ir.Value:
        """A new input of the model for a list of real arrays."""
        value = self.input(origin, dtype, shape, ITSELF).value
        value.type, value.shape = new_value(dtype, shape, is_sequence=True).type, ir.Shape(shape)
        return value

    def _once(self, origin: Origin) -> Any:
        """One value for a captured object, by however many ways the function reaches it."""
        x = origin.object
        # Equal numbers and strings are often one object by chance.
        if origin.is_argument or isinstance(x, (*CONSTANTS, np.generic, tuple)):
            return self._value(origin)
        if (known := self._captured.get((origin.position, id(x)))) is None:
            known = self._captured[origin.position, id(x)] = origin.read, self._value(origin)
        else:
            self.guard(origin, is_object_of(known[0]))
        return known[1]

    def _value(self, origin: Origin) -> Any:
        x = origin.object
        if isinstance(x, np.ndarray) or is_device_array(x):
            return self._array(origin)
        if isinstance(x, np.number | np.bool_) or type(x) in (bool, int, float, complex):
            return self._number(origin)
        keys = (key for kind in type(x).__mro__ for key in (kind, f"{kind.__module__}.{kind.__qualname__}"))
        if reader := next((READERS[key] for key in keys if key in READERS), None):
            return reader(self, origin)
        if isinstance(x, tuple | list | dict) and not hasattr(type(x), "__getattr__"):
            return self._container(origin)
        if isinstance(x, range):
            start, step = (self.attribute(origin, name, f"{origin.name}.{name}") for name in ("start", "step"))
            stop = self.read(origin, "stop", operator.attrgetter("stop"), f"{origin.name}.stop", origin.is_argument)
            return Range(start, stop, step)
        if isinstance(x, (*CONSTANTS, slice)) and not isinstance(x, type):
            self.guard(origin, has_class(type(x), "{x} == {0}", x))
            return str(x) if isinstance(x, np.str_) else x
        # What has no name is an instance, such as a numpy.poly1d, whose attributes may change.
        is_known = (_package(x) in _LIBRARIES and hasattr(x, "__name__")) or (
            isinstance(x, types.FunctionType) and x in FUNCTIONS
        )
        if is_known or isinstance(x, np.ufunc | types.BuiltinFunctionType | type):
            self.guard(origin, Inline("{x} is {0}", x))
            return self._of_library(x)
        if isinstance(x, types.FunctionType):
            return self._function(origin)
        return _Instance(self, origin)

    def _of_library(self, x: Any) -> Any:
        """A module or a function, or NumPy's that does the same as CuPy's."""
        if _package(x) != "cupy":
            return x
        self.uses_cupy = True
        if isinstance(x, types.ModuleType):
            return _CuPy(importlib.import_module(x.__name__.replace("cupy", "numpy", 1)))
        modules = {"linalg": np.linalg, "fft": np.fft, "random": np.random}
        home = next((module for name, module in modules.items() if name in (getattr(x, "__module__", "") or "")), np)
        return _CuPy(home).attribute(x.__name__.removeprefix("cupy_"))

    def member(self, owner: Any, name: str, found: Any) -> Any:
        """The value for an attribute of a module, a class or a constant."""
        if not isinstance(owner, type):
            return as_value(found)
        step = Inline("getattr({0}, {1})", owner, name)
        return self.read(self.root, (owner, name), step, f"{owner.__name__}.{name}")

    def fact(self, parent: Origin, step: Step) -> bool:
        """What a step says of an object. The model serves only as long as it says the same."""
        origin = self.origin(parent, None, step, "")
        self.guard(origin, Inline("{x} is {0}", origin.object))
        return bool(origin.object)

    def has(self, owner: type, name: str) -> bool:
        return self.fact(self.root, Inline("hasattr({0}, {1})", owner, name))

    def of_class(self, instance: Any, kind: type, name: str) -> list[Any]:
        """A list of the attribute that an instance which the function has made gets from its class, if it does."""
        found = inspect.getattr_static(kind, name, self)
        if isinstance(found, property):
            getter = self.read(self.root, (kind, name, property), Inline("getattr({0}, {1}).fget", kind, name), name)
            return [call(getter, [instance], {})]
        if isinstance(found, types.FunctionType):
            return [_Partial(self.member(kind, name, found), (instance,), {})]
        is_plain = isinstance(found, staticmethod | classmethod) or not hasattr(found, "__get__")
        return [self.member(kind, name, found)] if is_plain and found is not self else []

    def default_of(self, kind: type, name: str, which: str) -> Any:
        """The `default` or the `default_factory` of a dataclass's field."""
        step = Inline("getattr({0}.__dataclass_fields__[{1}], {2})", kind, name, which)
        return self.read(self.root, (kind, name, which), step, f"{kind.__name__}.{name}")

    def module(self, name: str) -> Any:
        if name.partition(".")[0] not in _LIBRARIES:
            raise Refusal(f"jit cannot import {name}; import it outside the function")
        return self._of_library(importlib.import_module(name))

    def _array(self, origin: Origin) -> Buffer:
        x, kind = origin.object, type(origin.object)
        if isinstance(x, np.ndarray) and kind not in (np.ndarray, np.memmap):
            raise Refusal(
                f"`{origin.name}` is a {kind.__name__}, whose rules are not an array's; convert it with np.asarray"
            )
        dtype, shape, is_c_ordered = x.dtype, self.shape(origin.name, x.shape), x.flags.c_contiguous
        tests = ["({x}.dtype is {0} or {x}.dtype == {0})", *["{x}.flags.c_contiguous"] * is_c_ordered]
        if None in shape:
            tests += [
                f"{{x}}.ndim == {len(shape)}",
                *(f"{{x}}.shape[{k}] == {n}" for k, n in enumerate(shape) if n is not None),
            ]
        else:
            tests.append("{x}.shape == {1}")
        self.guard(origin, has_class(kind, " and ".join(tests), dtype, shape))
        buffer = Buffer(self.input(origin, check_type(dtype), shape, ITSELF), is_c_ordered, born=0)
        buffer.name, buffer.is_contiguous, self.arrays[buffer] = origin.name, is_c_ordered, origin
        return buffer

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        """A shape with None for each length that has changed from one call to another."""
        earlier = self.history.shapes.get((name, len(shape)), shape)
        common = self.history.shapes[name, len(shape)] = containers.common_shape(earlier, shape)
        return shape if name in self.history.fixed else common

    def _number(self, origin: Origin) -> Any:
        x, kind, name, history = origin.object, type(origin.object), origin.name, self.history
        is_constant = (name in history.fixed and np.dtype(kind).kind in "biu") or (
            kind is int and not INT64_RANGE[0] <= x <= INT64_RANGE[1]
        )
        if kind in (int, bool) and not origin.is_argument:
            # It is likely to be a length, and a constant one makes better code.
            history.integers[name] = x if history.integers.get(name, x) == x else None
            is_constant = is_constant or history.integers[name] is not None
        if is_constant:
            self.guard(origin, has_class(kind, "{x} == {0}", x))
        elif kind is int:
            self.guard(origin, has_class(int, "{0} <= {x} <= {1}", *INT64_RANGE))
        if is_constant and not (origin.is_argument and np.asarray(x).dtype == np.dtype(kind)):
            return as_value(x)
        number = dataclasses.replace(
            self.input(origin, np.dtype(kind), (), np.asarray), is_python=kind in (bool, int, float, complex)
        )
        if not is_constant:
            return number
        with current().builder.inside(current().builder.main):
            require(equal(number, x), f"the model was made for {name} = {x!r}")
        return as_value(x)

    def _container(self, origin: Origin) -> Any:
        x, kind = origin.object, type(origin.object)
        if kind is list and (packed := packing.packed(self, origin)):
            return packed
        keys = list(x) if isinstance(x, dict) else range(len(x))
        self.guard(
            origin, has_class(kind, "list({x}) == {0}" if isinstance(x, dict) else "len({x}) == {1}", keys, len(keys))
        )
        names = [f"{origin.name}.{key}" for key in getattr(x, "_fields", ())] or [f"{origin.name}[{k!r}]" for k in keys]
        items = [self._item(origin, k, name) for k, name in zip(keys, names, strict=True)]
        if isinstance(x, tuple):
            return containers.rebuilt(x, items)
        return List(tuple(items), born=0) if isinstance(x, list) else Dict(dict(zip(keys, items, strict=True)), born=0)

    def _item(self, parent: Origin, key: Any, name: str) -> Any:
        try:
            return self.read(parent, key, item(key), name, parent.is_argument)
        except Refusal as refusal:
            if not isinstance(parent.object, dict):
                raise
            return Unknown(refusal.problem)  # A dict of settings has entries that are not for this function.

    def _function(self, origin: Origin) -> Function:
        function, code = origin.object, origin.object.__code__
        self.guard(
            origin,
            has_class(types.FunctionType, "{x}.__code__ is {0} and {x}.__globals__ is {1}", code, function.__globals__),
        )
        try:
            source = syntax.source_of(function)
        except syntax.SourceError as error:
            raise Refusal(str(error)) from None

        def beyond(name: str) -> Any:
            try:
                (step := _free_variable(function, name))(function)
            except (KeyError, ValueError):
                raise Raised(f"NameError: name '{name}' is not defined") from None
            return self.read(origin, name, step, name)

        def default(name: str) -> Any:
            position = code.co_varnames.index(name) - code.co_argcount
            step = (lambda f: f.__defaults__[position]) if position < 0 else (lambda f: f.__kwdefaults__[name])
            return self.read(origin, ("default", name), step, f"{code.co_name}.{name}")

        return Function(source, source.node, None, beyond, default)


def _as_pairs(x: Any) -> Any:
    return x[..., None].view(x.real.dtype)


def _free_variable(function: Any, name: str) -> Step:
    if name in (free := function.__code__.co_freevars):
        return Inline("{x}.__closure__[{0}].cell_contents", free.index(name))
    if name in function.__globals__:
        return Inline("{0}[{1}]", function.__globals__, name)
    return Inline("{0}.get({1}, {2})", function.__globals__, name, function.__builtins__[name])


@dataclass(frozen=True)
class _Partial(Opaque):
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    description = "a function"

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return call(self.function, [*self.arguments, *arguments], self.keywords | keywords)


@dataclass(frozen=True)
class _CuPy(Opaque):
    """One of CuPy's modules, which stands for NumPy's `module`."""

    module: types.ModuleType
    description = "a module of CuPy"

    def attribute(self, name: str) -> Any:
        if name in ("asnumpy", "get_array_module"):
            return copy_to_host if name == "asnumpy" else _Partial(_first, (self,), {})
        return as_value(getattr(self.module, name)) if hasattr(self.module, name) else super().attribute(name)


def _has_attribute(x: Any, name: str) -> bool:
    try:
        return hasattr(x, name)
    except KeyError:  # From a dict whose keys are its attributes.
        return False


def _first(*values: Any) -> Any:
    return values[0]


@dataclass(frozen=True)
class _Instance(Opaque):
    """Any other object, such as `self`, a dataclass of settings or a module of the user's."""

    outside: Outside
    origin: Origin

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"`{self.origin.name}`, a {type(self.origin.object).__name__}"

    @property
    def python_class(self) -> type:
        return type(self.origin.object)

    def has(self, name: str) -> bool:
        return self.outside.fact(self.origin, Inline("hasattr({x}, {0})", name))

    def attribute(self, name: str) -> Any:
        origin = self.origin
        found = inspect.getattr_static(origin.object, name, None)
        if found is None and not _has_attribute(origin.object, name):
            raise Refusal(f"{self.description}, has no attribute `{name}`; pass numbers, arrays or lists")
        if isinstance(found, types.MethodDescriptorType | types.WrapperDescriptorType):
            return _BuiltMethod(self, name)
        if isinstance(found, property):
            return call(self.outside.read(origin, name, lambda x: getattr(type(x), name).fget, name), [self], {})
        if isinstance(found, types.FunctionType) and found is inspect.getattr_static(type(origin.object), name, None):
            # The receiver stays this value, so that its arrays are read once.
            step = Inline("(method := getattr({x}, {0})).__self__ is {x} and method.__func__", name)
            return _Partial(self.outside.read(origin, name, step, name), (self,), {})
        return self.outside.read(origin, name, operator.attrgetter(name), f"{origin.name}.{name}")

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not isinstance(inspect.getattr_static(type(self.origin.object), "__call__", None), types.FunctionType):
            raise Refusal(f"jit cannot call {self.description}; use a function written in Python")
        return call(self.attribute("__call__"), arguments, keywords)

    def truth(self) -> Tensor | bool:
        if any(hasattr(type(self.origin.object), name) for name in ("__bool__", "__len__")):
            raise Refusal(f"jit cannot tell the truth of {self.description}; write `is not None`")
        return True


@dataclass(frozen=True)
class _BuiltMethod(Opaque):
    """A method that is not written in Python, such as a deque's."""

    owner: _Instance
    name: str
    description = "a method"

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        outside, origin = self.owner.outside, self.owner.origin
        if self.name == "__len__":
            return outside.read(origin, len, len, f"len({origin.name})")
        if self.name != "__getitem__":
            raise Refusal(f"jit cannot call `{self.name}` of {self.owner.description}; use a list, a dict or an array")
        key = lists.key_of(*arguments)
        try:
            return outside.read(origin, (item, key), item(key), f"{origin.name}[{key!r}]")
        except LookupError as error:
            raise Raised.like(error) from None


implements(_first, folds=False)(_first)
implements(functools.partial, folds=False)(lambda function, /, *given, **named: _Partial(function, given, named))


def _method(outside: Outside, origin: Origin) -> Any:
    function, receiver = (outside.attribute(origin, name, origin.name) for name in ("__func__", "__self__"))
    return _Partial(function, (receiver,), {})


def _partial(outside: Outside, origin: Origin) -> Any:
    function, given, named = (outside.attribute(origin, name, origin.name) for name in ("func", "args", "keywords"))
    return _Partial(function, given, named.contents())


READERS.update({types.MethodType: _method, functools.partial: _partial})
