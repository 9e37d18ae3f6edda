"""Which generated sources go beyond NVRTC's front end. The rest of it takes six times as long.

Tests that differ only in their launch strategy generate the same stages, so one of them is the others' deputy.
"""

import math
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
_DECLARATION = re.compile(r"(?:\b(?!return|else)\w+|\w>) \**\w+\[\w+\]")
_EXTENTS = re.compile(r"(?:\[\w+\])+")

# A program within both has too few values to fill the stack.
_SMALL_CHARACTERS, _SMALL_ELEMENTS = 16_000, 64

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


def _local_elements(lines):
    """At least the elements of all arrays outside shared memory."""
    declarations = [line for line in lines if "[" in line and "__shared__" not in line and _DECLARATION.search(line)]
    shapes = [re.findall(r"\w+", shape) for line in declarations for shape in _EXTENTS.findall(line)]
    return sum(math.prod(int(x) if x.isdecimal() else math.inf for x in shape) for shape in shapes)


def needs_back_end(source, excused=None):
    """Whether a source has a word that is new under its strategy, or might strain the stack and is not `excused`."""
    launch, lines = _LAUNCH_IN_SOURCE.search(source)[1].lower(), source.splitlines()
    generated = "\n".join(line for line in lines if line not in _HEADERS)
    words = set(_WORD.findall(generated))
    is_new = not words <= _checked_words[launch]
    _checked_words[launch] |= words
    is_small = len(generated) <= _SMALL_CHARACTERS and _local_elements(lines) <= _SMALL_ELEMENTS
    return is_new or not (is_small or launch == excused)
