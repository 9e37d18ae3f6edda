"""What the simulated runtime was asked to do. It is kept apart from `Counters`, so that each can check the other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class LoggedLaunch:
    kernel: str
    """A raw kernel's name, or `cupy.add` and the like for a call of the array library."""


@dataclass(frozen=True)
class LoggedCopy:
    direction: Literal["to_device", "to_host"]
    nbytes: int
    pinned: bool
    """Whether the host's side is page-locked."""


@dataclass(frozen=True)
class LoggedSynchronization:
    cause: str
    """The call that waited: `synchronize`, or one that hides the wait."""


@dataclass(frozen=True)
class LoggedCompilation:
    source: str


@dataclass(frozen=True)
class LoggedAllocation:
    nbytes: int
    pinned: bool


@dataclass(frozen=True)
class LoggedRange:
    label: str | None
    """The name of the NVTX range that opens, or None where one closes."""


Logged = LoggedLaunch | LoggedCopy | LoggedSynchronization | LoggedCompilation | LoggedAllocation | LoggedRange


@dataclass(eq=False)
class Log:
    """What was done while `record` was active, in order."""

    entries: list[Logged] = field(default_factory=list)

    @property
    def launches(self) -> list[str]:
        return [entry.kernel for entry in self.entries if isinstance(entry, LoggedLaunch)]

    @property
    def copies(self) -> list[LoggedCopy]:
        return [entry for entry in self.entries if isinstance(entry, LoggedCopy)]

    @property
    def allocations(self) -> list[LoggedAllocation]:
        """The allocations of device and pinned memory, the array library's results included. The pool hides none."""
        return [entry for entry in self.entries if isinstance(entry, LoggedAllocation)]

    @property
    def ranges(self) -> list[str | None]:
        return [entry.label for entry in self.entries if isinstance(entry, LoggedRange)]

    @property
    def synchronizations(self) -> int:
        return sum(isinstance(entry, LoggedSynchronization) for entry in self.entries)

    @property
    def sources(self) -> list[str]:
        """The CUDA source of each module that was loaded, whether or not the code cache had it."""
        return list(dict.fromkeys(entry.source for entry in self.entries if isinstance(entry, LoggedCompilation)))


_recording: list[Log] = []


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Log what every simulated device in the process does meanwhile. Outside this, nothing is kept."""
    log = Log()
    _recording.append(log)
    try:
        yield log
    finally:
        _recording.remove(log)


def note(entry: Logged) -> None:
    for log in _recording:
        log.entries.append(entry)
