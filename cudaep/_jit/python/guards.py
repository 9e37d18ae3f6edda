"""Reads and their guards as straight-line Python, since every call of a jitted function repeats them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Step = Callable[[Any], Any]


class Inline:
    """A function of `{x}`, as an expression that can be inlined. `{0}` and so on are objects, and never text."""

    def __init__(self, template: str, *constants: Any) -> None:
        self.template, self.constants = template, constants

    def __call__(self, x: Any) -> Any:
        source = _Source()
        return eval(source.applied(self, "x"), source.constants | {"x": x})


ITSELF = Inline("{x}")


def item(key: Any) -> Inline:
    return Inline("{x}[{0}]", key)


def has_class(kind: type, also: str = "", *constants: Any) -> Inline:
    """A guard for the class of an object, and for what `also` says of it."""
    return Inline(f"type({{x}}) is {{{len(constants)}}}{also and ' and '}{also}", *constants, kind)


def is_object_of(read: int) -> Inline:
    """A guard that a read finds the same object as an earlier one."""
    return Inline(f"{{x}} is o{read}")


class Read(NamedTuple):
    """How to get an object from that of an earlier read, and whether the model serves for it."""

    parent: int
    step: Step
    guard: Step


class _Source:
    """The objects that some generated code refers to."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}

    def name(self, constant: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = constant
        return name

    def applied(self, function: Step, operand: str) -> str:
        if not isinstance(function, Inline):
            return f"{self.name(function)}({operand})"
        return function.template.format(*map(self.name, function.constants), x=operand)


def matcher(reads: Sequence[Read]) -> Callable[[Any], list[Any] | None]:
    """A function from a first object to it and the object of each read, or to None if a guard fails."""
    source, lines = _Source(), []
    for k, (parent, step, guard) in enumerate(reads, 1):
        lines += [f"o{k} = {source.applied(step, f'o{parent}')}", f"if not ({source.applied(guard, f'o{k}')}): return"]
    lines.append(f"return [{', '.join(f'o{k}' for k in range(len(reads) + 1))}]")
    missing = source.name((LookupError, AttributeError, ValueError, TypeError))
    body = "".join(f"  {line}\n" for line in lines)
    # What a step fails to find has been deleted since.
    exec(f"def match(o0):\n try:\n{body} except {missing}: return", source.constants)
    return source.constants["match"]  # type: ignore[no-any-return]


def feeder(inputs: Iterable[tuple[str, int, Step]]) -> Callable[[Sequence[Any]], dict[str, Any]]:
    """A function from the objects to the feeds. An input has a name, a read, and what makes its feed of that."""
    source = _Source()
    entries = ", ".join(f"{source.name(name)}: {source.applied(feed, f'o[{read}]')}" for name, read, feed in inputs)
    return eval(f"lambda o: {{{entries}}}", source.constants)  # type: ignore[no-any-return]


def together(parts: Sequence[Step]) -> Step:
    """A function that gives the tuple of some functions' results."""
    source = _Source()
    return eval(f"lambda x: ({''.join(source.applied(part, 'x') + ', ' for part in parts)})", source.constants)  # type: ignore[no-any-return]
