"""Which generated sources NVRTC checks, as that is the dearest part of a test on the simulator.

Tests that differ only in their launch strategy generate the same stages, so one of them is the others' deputy.
"""

import re
import zlib
from collections import defaultdict
from pathlib import Path

from cudaep._compiler import emit
from cudaep._execution import LAUNCHES

_LAUNCH_IN_NAME = re.compile(rf"(?<=[\[-])({'|'.join(LAUNCHES)})(?=[\]-])")
_LAUNCH_IN_SOURCE = re.compile(r"#define LAUNCH_(\w+)")
_WORD = re.compile(r"\b[A-Za-z_]+(?:16)?\b")  # Generated names have numbers.
_HEADERS = {line for path in Path(emit.__file__).parent.glob("include/*.h") for line in path.read_text().splitlines()}

_checked_words = defaultdict(set)


def with_deputies(items):
    """Each test that has a deputy, and its strategy. The choice goes by name, so other tests do not change it."""
    families = defaultdict(dict)
    for item in items:
        if len(launches := _LAUNCH_IN_NAME.findall(item.name)) == 1:
            families[_LAUNCH_IN_NAME.sub("", item.nodeid)][launches[0]] = item
    for name, family in families.items():
        deputy = sorted(family)[zlib.crc32(name.encode()) % len(family)]
        yield from ((item, launch) for launch, item in family.items() if launch != deputy)


def needs_check(source, excused):
    """Whether to check a source. One of the `excused` strategy must use a word that is new under that strategy."""
    launch = _LAUNCH_IN_SOURCE.search(source)[1].lower()
    words = set(_WORD.findall("\n".join(line for line in source.splitlines() if line not in _HEADERS)))
    is_new = not words <= _checked_words[launch]
    _checked_words[launch] |= words
    return is_new or launch != excused
