"""How much memory the machine, and the control groups that the process is in, allow it."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class _Group(NamedTuple):
    """A control group with a memory limit."""

    limit: int
    usage: Path
    reclaimable: tuple[str, ...]
    """The lines of `memory.stat` that count cached files, which the kernel drops before it kills."""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    rows = map(str.split, _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


@functools.cache
def _groups() -> list[_Group]:
    """Those with a limit, from the process's own up to the root, which in a container is all that is mounted."""
    found = []
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            root, limit, usage, prefix = _CGROUPS / "memory", "limit_in_bytes", "usage_in_bytes", "total_"
        elif not controllers:
            root, limit, usage, prefix = _CGROUPS, "max", "current", ""
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            if (text := _read(folder / f"memory.{limit}").strip()).isdigit() and int(text) < 2**62:
                files = f"{prefix}inactive_file", f"{prefix}active_file"
                found.append(_Group(int(text), folder / f"memory.{usage}", files))
    return found


def total() -> float:
    """Infinity if the system does not say."""
    try:
        physical: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        physical = math.inf
    return min([physical, *(group.limit for group in _groups())])


def available() -> float:
    """What can be had now without swapping. Infinity if the system does not say."""
    least = _fields(_PROC / "meminfo").get("MemAvailable:", math.inf) * 1024
    for group in _groups():
        statistics = _fields(group.usage.with_name("memory.stat"))
        used = int(_read(group.usage).strip() or 0) - sum(statistics.get(name, 0) for name in group.reclaimable)
        least = min(least, max(group.limit - used, 0))
    return least
