"""Where a run is, for messages."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    """A node, and the trip of each loop around it, outermost first and counted from 0."""

    path: str = ""
    op_type: str = ""
    trips: tuple[tuple[str, int], ...] = ()

    def explain(self, problem: str) -> str:
        trips = "".join(f", trip {trip} of '{loop}'" for loop, trip in self.trips)
        return f"node '{self.path}' ({self.op_type}){trips}: {problem}"
