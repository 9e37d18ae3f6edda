"""Plots of watched values against the trips."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._errors import Error, FeedError
from cudaep._watch.plot import drawing
from cudaep._watch.plot.series import Series, outermost
from cudaep._watch.steps import Steps


def plot(steps: Steps, names: Sequence[str], ax: Any) -> list[Any]:
    """An Axes for each name. A run that fails or is interrupted is drawn as far as it came."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise Error('plot needs matplotlib; run pip install ".[plot]" in a clone of cudaep') from error
    if not names:
        raise FeedError("expected the name of a value to plot, found none")
    axes = [ax] * len(names) if ax is None or isinstance(ax, Axes) else list(np.ravel(np.array(ax, object)))
    if ax is not None and not (len(axes) == len(names) and all(isinstance(x, Axes) for x in axes)):
        raise FeedError(f"expected ax as one Axes, or as many as the {len(names)} names, found {ax!r}")
    found: dict[str, dict[str, Series]] = {name: {} for name in names}

    def draw() -> list[Any]:
        chosen = axes if ax is not None else _new_axes(len(names))
        for axis in dict.fromkeys(chosen):
            own = list(dict.fromkeys(name for name, x in zip(names, chosen, strict=True) if x is axis))
            drawing.draw(axis, own, [series for name in own for series in outermost(found[name])])
        return chosen

    try:
        with contextlib.closing(steps):
            for step in steps:
                for name in found.keys() & step.values.keys():
                    if step.loop not in found[name]:
                        found[name][step.loop] = Series(name, step.loop)
                    found[name][step.loop].add(step.trip, step.values[name])
    except (Error, KeyboardInterrupt):
        if any(found.values()):
            draw()
        raise
    return draw()


def _new_axes(count: int) -> list[Any]:
    from matplotlib import pyplot

    _, axes = pyplot.subplots(count, squeeze=False, figsize=(8, 1 + 2.3 * count), layout="constrained")
    return list(axes.flat)
