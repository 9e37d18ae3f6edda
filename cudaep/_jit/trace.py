"""`Trace`, one pass of the interpreter over a function, and the ways in which that can fail."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from cudaep._building import Builder, Region

_CURRENT: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")

current = _CURRENT.get


@dataclass(frozen=True)
class Place:
    """A line of the user's source, and the call that led there."""

    file: str
    line: int
    text: str
    caller: Place | None = None

    @property
    def depth(self) -> int:
        return len(list(self._callers()))

    def message(self, problem: str) -> str:
        callers = (f"; called from {x.file}, line {x.line}" for x in itertools.islice(self._callers(), 3))
        return f"{self.file}, line {self.line}, in `{self.text}`: {problem}{''.join(callers)}"

    def _callers(self) -> Iterator[Place]:
        if self.caller is not None:
            yield self.caller
            yield from self.caller._callers()


class Refusal(Exception):
    """The function does something that a model cannot. The message ends with what to write instead."""

    def __init__(self, problem: str, *causes: ir.Value) -> None:
        super().__init__(problem)
        self.problem, self.place, self.causes = problem, current().place, list(causes)
        """Values that are not constants, and but for which there might be no refusal."""


class Raised(Refusal):
    """Python would raise here. Under a condition that shows only at run time, that becomes a check."""

    @staticmethod
    def like(error: Exception) -> Raised:
        return Raised(f"{type(error).__name__}: {error}")


class Unsettled(Refusal):
    """A value is read whose type or contents depend on the path to here. A loop's later trips may agree."""


class Cell:
    """A variable or a mutable object. It holds `initial` until a state says otherwise."""

    def __init__(self, initial: Any, born: int | None = None) -> None:
        self.initial, self.serial = initial, current().tick()
        self.born = self.serial if born is None else born
        """When it came to exist. Both paths into a merge know the cells that were born before they parted."""

    def get(self) -> Any:
        return current().state.contents.get(self, self.initial)

    def set(self, contents: Any) -> None:
        current().state.contents[self] = contents


@dataclass
class State:
    """What the cells hold at one point of the function, and which objects may be one."""

    contents: dict[Cell, Any] = field(default_factory=dict)
    aliases: dict[Any, dict[Any, Any]] = field(default_factory=dict)
    """For two objects: a bool of the model that says whether they are the same, or None if they may overlap."""

    def copy(self) -> State:
        return State(dict(self.contents), dict(self.aliases))

    def relate(self, a: Cell, b: Cell, are_same: Any) -> None:
        self.aliases[a] = {**self.aliases.get(a, {}), b: are_same}
        self.aliases[b] = {**self.aliases.get(b, {}), a: are_same}


@dataclass
class Path:
    """One way through the function so far: its state, and the region that takes its nodes."""

    region: Region
    state: State


@dataclass(frozen=True)
class Shown:
    """A variable that a Loop carries in the inputs `parts`. It has a value if `tag` is None or 0."""

    name: str
    parts: tuple[ir.Value, ...]
    tag: ir.Value | None
    peeled: int

    @property
    def values(self) -> tuple[ir.Value, ...]:
        return self.parts if self.tag is None else (*self.parts, self.tag)


class Subscript(NamedTuple):
    """A `position` on an axis of some `size`. It is checked by the nodes of its `results`, if one of those runs."""

    region: Region
    place: Place
    position: Any
    size: Any
    results: list[ir.Value]


class Trace:
    """The model that is being built, and the state of the path that the interpreter is on."""

    def __init__(self, place: Place) -> None:
        self.builder, self.state = Builder(), State()
        self.tick = itertools.count(1).__next__
        self.places: dict[str, Place] = {}
        """By what the names of their nodes start with, such as `solver.py:12`."""
        self._stems: dict[str, str] = {}
        self.checks: dict[ir.Node, tuple[Place, str]] = {}
        """What it means when each of these nodes fails."""
        self.is_checked: Any = True
        """A bool, or one of the model, without which the checks that are made now do not count."""
        self.subscripts: dict[Any, Subscript] = {}
        self.tags: dict[Any, int] = {}
        """A number for each constant that a union can hold."""
        self.shown: list[Shown] = []
        self.loops: list[Place] = []
        """The loops whose bodies the interpreter is in."""
        self.listings: list[int] = []
        """An entry for each time that items went into columns: 1, or the constant trips of the loops around that."""
        self.unrollable: set[str] = set()
        """The short loops in which that happened. Unrolled, they would leave their lists' items as they are."""
        self.unrolled: set[str] = set()
        """Those that an earlier trace has found to need it."""
        self.accumulated: set[Any] = set()
        """The numbers that an `if` makes arrays of, and from which an assignment computes its variable's next value."""
        self.avoided: list[Raised] = []
        """The errors of the arms that have become checks."""
        self.listed: Any = None
        """An object that overlaps each list and dict that is an item in columns."""
        self.stand_ins: dict[Any, Any] = {}
        """For each number that is an array without axes on some paths, a buffer that overlaps those arrays."""
        self.outside: Any = None
        """The `Outside`, through which the function reads all that it does not make."""
        self.move_to(place)

    def move_to(self, place: Place) -> None:
        if place.file not in self._stems:
            # A slash would end a part of a node's path.
            stem = re.sub(r"[^\w.<>\[\]-]", "_", os.path.basename(place.file))
            self._stems[place.file] = f"{stem}-{len(self._stems)}" if stem in self._stems.values() else stem
        self.builder.label = f"{self._stems[place.file]}:{place.line}"
        self.place = self.places[self.builder.label] = place

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    @contextlib.contextmanager
    def checking_if(self, condition: Any) -> Iterator[None]:
        outer = self.is_checked
        self.is_checked = condition if outer is True else outer & condition
        try:
            yield
        finally:
            self.is_checked = outer

    @contextlib.contextmanager
    def on(self, path: Path) -> Iterator[None]:
        """Go on along another path for a while."""
        state, place, self.state = self.state, self.place, path.state
        try:
            with self.builder.inside(path.region):
                yield
        finally:
            path.state, self.state = self.state, state
            self.move_to(place)
