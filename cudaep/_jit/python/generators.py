"""Reading the caller's random generators. Each becomes an input: a seed, which is drawn from it in each call."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import numpy as np

from cudaep._dtypes import INT64
from cudaep._jit.library.random.streams import Entropy, Generator, GlobalState, RandomState, Stream, first_state
from cudaep._jit.library.registry import title
from cudaep._jit.python.outside import READERS, Origin, Outside
from cudaep._jit.trace import Refusal, current


def _seed_from(source: Any) -> Any:
    return np.array(int(source.random() * 2**53), INT64)


def _refuse(_: Outside, origin: Origin) -> NoReturn:
    raise Refusal(f"jit does not know the generator {title(type(origin.object))}; use one of np.random.default_rng")


def _read(kind: type[Stream], outside: Outside, origin: Origin) -> Stream:
    if type(origin.object) not in READERS:
        _refuse(outside, origin)
    seed, builder = outside.input(origin, INT64, (), _seed_from, is_drawn=True), current().builder
    with builder.inside(builder.main):
        stream = kind(first_state(seed), born=0)
    stream.name = origin.name
    return stream


READERS.update(dict.fromkeys((np.random.Generator, Entropy), functools.partial(_read, Generator)))
READERS.update(dict.fromkeys((np.random.RandomState, GlobalState), functools.partial(_read, RandomState)))
READERS.update(dict.fromkeys(("cupy.random._generator_api.Generator", "cupy.random._generator.RandomState"), _refuse))
