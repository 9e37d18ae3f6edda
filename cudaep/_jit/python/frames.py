"""`Frame`, the variables of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from cudaep._building.naming import WISH
from cudaep._jit.control.merging import Variable
from cudaep._jit.objects.arrays import Object
from cudaep._jit.objects.unions import UNBOUND, bound
from cudaep._jit.python.syntax import Source
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Refusal


class Frame:
    """The local variables of a call or a comprehension. `parent` is the frame that encloses it in the source.

    `beyond` gives the value of a name that no frame has: one that the outermost function captures, or a global.
    """

    def __init__(
        self, names: Iterable[str], source: Source, parent: Frame | None, beyond: Callable[[str], Any]
    ) -> None:
        self.variables = {name: Variable(name, UNBOUND) for name in sorted(names)}
        self.source, self.parent, self.beyond = source, parent, beyond
        self.globals: set[str] = set()

    def _variable(self, name: str) -> Variable | None:
        if name in self.globals:
            return None
        return self.variables.get(name) or (self.parent._variable(name) if self.parent else None)

    def peek(self, name: str) -> Any:
        """What a local variable holds, which it may be an error to read."""
        return None if (variable := self._variable(name)) is None else variable.get()

    def get(self, name: str) -> Any:
        variable = self._variable(name)
        return self.beyond(name) if variable is None else bound(variable.get(), name)

    def set(self, name: str, value: Any) -> None:
        if (variable := self._variable(name)) is None:
            raise Refusal(f"jit cannot assign `{name}`, which lies outside the function; return the new value")
        variable.set(value)
        if isinstance(value, Object):
            value.name = value.name or name
        held = value.get() if isinstance(value, Object) else value
        if isinstance(held, Tensor) and held.constant is None:
            for part in held.parts:
                part.meta.setdefault(WISH, name)
