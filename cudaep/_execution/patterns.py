"""`Pattern`, a quick test of whether inputs fit a program with run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudaep._compiler import Spec, TensorSpec
from cudaep._primitives import dims


class Pattern:
    """The types of a program's inputs. Most of a step model's are alike, so only one of each kind is looked into."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._kinds: dict[Spec, int] = {}
        self._firsts = [self._kinds.setdefault(spec, k) for k, spec in enumerate(specs)]

    def matches(self, key: tuple[Any, ...]) -> bool:
        """Whether inputs with this key in the program cache certainly fit."""
        if tuple(map(key.__getitem__, self._firsts)) != key:
            return False
        sizes: dict[str, int] = {}
        for spec, position in self._kinds.items():
            given = key[position]
            if not isinstance(spec, TensorSpec):
                if given is not spec:
                    return False
            elif (
                type(given) not in (tuple, TensorSpec) or len(given) != 2 or not _fits(spec, given[0], given[1], sizes)
            ):
                return False
        return True


def _fits(spec: TensorSpec, dtype: Any, shape: Any, sizes: dict[str, int]) -> bool:
    if dtype != spec.dtype or type(shape) is not tuple or len(shape) != len(spec.shape):
        return False
    for dim, size in zip(spec.shape, shape, strict=True):
        if size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim) or size > dims.MAX_EXTENT:
            return False
    return True
