"""`Steps` of a jitted function, which show its variables."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cudaep._errors import FeedError
from cudaep._jit.results import Outcome
from cudaep._jit.specialization import Specialization
from cudaep._watch.steps import Step, uncopied


class FunctionSteps:
    """An iterator of `Step`s, whose `values` are variables and whose `loop` is a line of the source."""

    def __init__(self, specialization: Specialization, objects: Sequence[Any], every: int, **options: Any) -> None:
        self._specialization, known = specialization, specialization.variables.assigned
        for name in sorted(specialization.watch.difference(known)):
            close = ", ".join(difflib.get_close_matches(name, known) or known) or "none"
            raise FeedError(
                f"cannot watch `{name}`, since no loop gives it a number or an array; the loops assign {close}"
            )
        with specialization.explaining():
            self._steps = specialization.session.steps(
                specialization.feeds(objects), every, seed=specialization.next_seed(objects), **options
            )

    def __iter__(self) -> FunctionSteps:
        return self

    def __next__(self) -> Step:
        with self._specialization.explaining():
            step = next(self._steps)
        loop, trip = self._specialization.variables.trip(step.loop, step.trip)
        return Step(loop, trip, _Variables(self._specialization, step.values))  # type: ignore[arg-type]

    @property
    def result(self) -> Any:
        """What the function returns, once the last step has been taken."""
        return self._specialization.decode(Outcome(self._specialization.for_caller(self._steps.outputs)))

    def close(self) -> None:
        """Give up the run and its memory now. Dropping the iterator does the same."""
        self._steps.close()


class _Variables(Mapping[str, Any]):
    """A step's values by the names of variables. One that grows is copied only when it is read."""

    def __init__(self, specialization: Specialization, values: Mapping[str, Any]) -> None:
        self._for_caller, self._values = specialization.for_caller, values
        self._parts = dict(specialization.variables.among(values))

    def __getitem__(self, name: str) -> Any:
        real, *imag = self._for_caller([self._values[part] for part in self._parts[name]])
        if imag and isinstance(real, list):
            return [x + 1j * y for x, y in zip(real, imag[0], strict=True)]
        return real + 1j * imag[0] if imag else real

    def uncopied(self, name: str) -> Any:
        first, *imag = self._parts[name]
        return self[name] if imag else uncopied(self._values, first)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return repr(dict(self))
