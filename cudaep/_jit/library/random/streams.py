"""Random generators: their state, their seeds, and the uniform bits that all draws are made of.

The stream is SplitMix64's: its k-th word is a hash of the state plus k steps. So an array's elements are drawn
independently of each other, in integer operators that give the same bits on every device and runtime.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from cudaep._dtypes import FLOAT64, INT32, INT64, UINT64, DType
from cudaep._jit.control.flow import repeat
from cudaep._jit.control.writes import write
from cudaep._jit.library.registry import implements, method
from cudaep._jit.objects.arrays import Object
from cudaep._jit.objects.containers import List
from cudaep._jit.objects.conversion import as_constant, as_operand, as_tensor
from cudaep._jit.objects.unions import definite
from cudaep._jit.tensors import shapes
from cudaep._jit.tensors.checks import require_all
from cudaep._jit.tensors.indexing import take
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor, cast
from cudaep._jit.trace import Raised, current

_F = TypeVar("_F", bound=Callable[..., Any])

_STEP = 0x9E3779B97F4A7C15


def _hashed(x: Tensor) -> Tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _fraction(x: Tensor, bits: int, dtype: DType) -> Tensor:
    """Integers of up to so many bits, over 2 to the power of that."""
    if bits < 32 or not x.ndim:
        return cast(cast(x, INT32 if bits < 32 else INT64), dtype) * 2.0**-bits
    # Before AVX-512, x86 converts vectors of int32 alone.
    return _fraction(x >> 31, bits - 31, dtype) + cast(cast(x & (2**31 - 1), INT32), dtype) * 2.0**-bits


class Stream(Object):
    """A random generator. It holds a uint64."""

    def words(self, sizes: Sequence[Length]) -> Tensor:
        """The next uint64, in a shape."""
        state, count = self.contents(), shapes.product(sizes)
        write(self, state + cast(cast(count, INT64), UINT64) * _STEP)
        if not sizes:
            return _hashed(state)
        return _hashed(state + cast(shapes.reshape(shapes.arange(0, count), sizes), UINT64) * _STEP)

    def uniform(self, sizes: Sequence[Length], dtype: DType = FLOAT64) -> Tensor:
        """Numbers from 0 up to, but without, 1."""
        bits = np.finfo(dtype).nmant + 1
        return _fraction(self.words(sizes) >> (64 - bits), bits, dtype)

    def inner_uniform(self, sizes: Sequence[Length]) -> Tensor:
        """Numbers between 0 and 1 that are neither, so that they and their complements have logarithms."""
        return _fraction((self.words(sizes) >> 11) | 1, 53, FLOAT64)


class Generator(Stream):
    """A `numpy.random.Generator`."""


class RandomState(Stream):
    """A `numpy.random.RandomState`, or the one behind the functions of `numpy.random`."""


class GlobalState:
    """What stands for NumPy's global state among the things that a function reads."""

    def random(self) -> float:
        return np.random.random()


class Entropy:
    """What seeds the generators that are given no seed."""

    def random(self) -> float:
        return int.from_bytes(os.urandom(7)) * 2.0**-56


def first_state(seed: Tensor, earlier: Tensor | int = 0) -> Tensor:
    """The state for a seed. It is hashed so that the streams of nearby seeds start far apart."""
    return _hashed(cast(cast(seed, seed.dtype), UINT64) + earlier + _STEP)


def _hidden(source: type, name: str) -> Stream:
    """The one stream of a function for a source that the function does not name."""
    outside, found = current().outside, source()
    stream: Stream = outside.read(outside.root, source, lambda _: found, name)
    return stream


def _state_for(seed: Any) -> Tensor:
    if seed is None:
        return _hidden(Entropy, "entropy").words(())
    if isinstance(seed := definite(seed), Stream):
        return seed.words(())
    if isinstance(number := as_operand(seed), int) and number >= 2**63:
        seed = tuple(cast(number >> k & (2**64 - 1), UINT64) for k in range(0, number.bit_length(), 64))
    x = as_tensor(seed)
    if x.dtype.kind not in "biu":
        raise Raised(f"TypeError: expected an integer or several as a seed, found {x}")
    require_all(x >= 0, "ValueError: a seed cannot be negative")
    if not x.ndim:
        return first_state(x)
    x = shapes.flatten(x)
    return repeat(shapes.length(x, 0), lambda k, state: (first_state(take(x, k, 0), state),), cast(0, UINT64))[0]


@implements(np.random.default_rng, np.random.Generator, folds=False)
@implements(np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64, np.random.MT19937, folds=False)
def default_rng(seed: Any = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(_state_for(seed))


implements(np.random.RandomState, folds=False)(lambda seed=None: RandomState(_state_for(seed)))


def draws(*names: str, owners: Sequence[type[Stream]] = (Generator, RandomState)) -> Callable[[_F], _F]:
    """Register a method for each of NumPy's generators that has it, and for the function of `numpy.random`."""

    def register(function: _F) -> _F:
        def with_global_state(*arguments: Any, **keywords: Any) -> Any:
            return function(_hidden(GlobalState, "numpy.random"), *arguments, **keywords)

        signature = inspect.signature(function)
        own = signature.replace(parameters=list(signature.parameters.values())[1:])
        with_global_state.__signature__ = own  # type: ignore[attr-defined]
        for name in names:
            for owner in owners:
                if unbound := getattr(getattr(np.random, owner.__name__), name, None):
                    method(owner, name)(function)
                    implements(unbound, folds=False)(function)
            if RandomState in owners and hasattr(np.random, name):
                implements(getattr(np.random, name), folds=False)(with_global_state)
        return function

    return register


@draws("seed")
def seed_(stream: Stream, seed: Any = None) -> None:
    write(stream, _state_for(seed))


@draws("spawn")
def spawn(stream: Stream, n_children: Any) -> List:
    return List(tuple(Generator(stream.words(())) for _ in range(as_constant(n_children, "the number of children"))))
