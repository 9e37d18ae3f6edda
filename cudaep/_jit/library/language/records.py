"""The instances that a function makes: named tuples, dataclasses, namespaces and those of plain classes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from cudaep._jit.control.writes import write
from cudaep._jit.library.registry import FUNCTIONS, call, implements
from cudaep._jit.objects.containers import Record
from cudaep._jit.objects.conversion import Opaque, as_value
from cudaep._jit.objects.unions import UNUSED, definite
from cudaep._jit.trace import Raised, Refusal, current

_OWN_RULES = ("__new__", "__getattribute__", "__getattr__", "__bool__", "__len__", "__copy__", "__deepcopy__")
"""With any of these, an instance is more than its attributes."""


@functools.cache
def _record_class(kind: type) -> type[Record]:
    return type("Record", (Record,), {"python_class": kind})


def can_make(kind: Any) -> bool:
    """Whether something is a class whose instances `make` can make."""
    if not isinstance(kind, type) or kind in FUNCTIONS:
        return False
    if kind is types.SimpleNamespace or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    return (
        isinstance(inspect.getattr_static(kind, "__init__"), types.FunctionType)
        and kind.__module__.partition(".")[0] not in ("numpy", "scipy", "cupy", "cudaep")
        and type(kind).__call__ is type.__call__
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in _OWN_RULES)
    )


def make(kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """As `kind(*arguments, **keywords)`."""
    if issubclass(kind, tuple):
        try:
            return kind._make(map(as_value, kind(*arguments, **keywords)))
        except TypeError as error:
            raise Refusal(f"{kind.__name__}: {error}") from None
    if kind is types.SimpleNamespace and not arguments:
        return _record_class(kind)(dict(keywords))
    if kind is types.SimpleNamespace:
        raise Refusal("jit takes the attributes of a SimpleNamespace only by keyword")
    is_generated = (
        dataclasses.is_dataclass(kind) and inspect.getattr_static(kind, "__init__").__code__.co_filename == "<string>"
    )
    if not is_generated:
        call(current().outside.member(kind, "__init__", None), [made := _record_class(kind)({}), *arguments], keywords)
        return made
    made = _record_class(kind)(_fields(kind, arguments, keywords))
    if hasattr(kind, "__post_init__"):
        call(current().outside.member(kind, "__post_init__", None), [made], {})
    return made


def _fields(kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a dataclass's generated `__init__` assigns."""
    signature, fields = inspect.signature(kind), {x.name: x for x in dataclasses.fields(kind)}
    if not fields.keys() >= signature.parameters.keys() or not all(_is_plain(kind, x, True) for x in fields):
        raise Refusal(f"jit cannot make a {kind.__name__}, which has an InitVar or a descriptor; use plain fields")
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise Raised.like(error) from None

    def value(field: dataclasses.Field[Any]) -> Any:
        if field.name in given:
            return given[field.name]
        if field.default_factory is not dataclasses.MISSING:
            return call(current().outside.default_of(kind, field.name, "default_factory"), [], {})
        has_default = field.default is not dataclasses.MISSING
        return current().outside.default_of(kind, field.name, "default") if has_default else UNUSED

    return {name: x for name, field in fields.items() if (x := value(field)) is not UNUSED}


def _is_plain(kind: Any, name: str, may_be_frozen: bool = False) -> bool:
    """Whether to assign an attribute does no more than that."""
    found = inspect.getattr_static(kind, name, None)
    is_frozen = may_be_frozen and kind.__dataclass_params__.frozen
    has_setter = hasattr(found, "__set__") and not isinstance(found, types.MemberDescriptorType)
    return not has_setter and (is_frozen or not isinstance(kind.__setattr__, types.FunctionType))


def get_attribute(record: Record, name: str) -> Any:
    if name in (attributes := record.contents()):
        return attributes[name]
    if found := current().outside.of_class(record, record.python_class, name):
        return found[0]
    raise Raised(f"AttributeError: a {record.python_class.__name__} has no attribute `{name}`")


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner := definite(owner), Record):
        raise Refusal(
            "jit can assign an attribute only of an object that the function makes; "
            "keep the value in a variable, and return it"
        )
    if not _is_plain(owner.python_class, name):
        raise Refusal(f"jit cannot assign `{name}`, which is frozen or has a setter; make a new object")
    write(owner, owner.contents() | {name: value})


@implements(dataclasses.replace, folds=False)
def replace(instance: Any, /, **changes: Any) -> Any:
    if not dataclasses.is_dataclass(kind := getattr(instance := definite(instance), "python_class", None)):
        raise Raised("TypeError: replace() takes an instance of a dataclass")
    if not can_make(kind):
        raise Refusal("jit cannot make an instance of this class; replace its fields outside the function")
    kept = (x.name for x in dataclasses.fields(kind) if x.init and x.name not in changes)
    return make(kind, [], {name: call(getattr, [instance, name], {}) for name in kept} | changes)


@dataclasses.dataclass(frozen=True)
class Super(Opaque):
    """What `super()` gives in a method of the class `owner`."""

    owner: type
    receiver: Any
    description = "the result of super()"

    def attribute(self, name: str) -> Any:
        order = getattr(self.receiver, "python_class", object).__mro__
        later = order[order.index(self.owner) + 1 :] if self.owner in order else ()
        home = next((x for x in later if name in vars(x)), None)
        if home is object and name == "__init__":
            return _nothing
        if found := home and current().outside.of_class(self.receiver, home, name):
            return found[0]
        return super().attribute(name)


def _nothing() -> None:
    """What `object.__init__` does."""


implements(_nothing, folds=False)(_nothing)
