"""Plotting watched values against the trips, at a scale that keeps both a value's start and its blow-up in view."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from cudaep._dtypes import HostArray
from cudaep._errors import Error, FeedError
from cudaep._graph import printable
from cudaep._watch.series import Series
from cudaep._watch.steps import Step, uncopied


class Stepping(Protocol):
    """The steps of a run that can be given up."""

    def __iter__(self) -> Iterator[Step]: ...
    def close(self) -> None: ...


def plot(steps: Stepping, names: Sequence[str], ax: Any) -> list[Any]:
    """An Axes for each name. A run that fails or is interrupted is drawn as far as it came."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise Error("plot needs matplotlib; run pip install matplotlib") from error
    if not names:
        raise FeedError("expected the name of a value to plot, or a loop with a carried value that changes, found none")
    axes = [ax] * len(names) if ax is None or isinstance(ax, Axes) else list(np.ravel(np.array(ax, object)))
    if ax is not None and not (len(axes) == len(names) and all(isinstance(x, Axes) for x in axes)):
        raise FeedError(f"expected ax as one Axes, or as many as the {len(names)} names, found {ax!r}")
    found: dict[str, dict[str, Series]] = {name: {} for name in names}

    def draw() -> list[Any]:
        chosen = axes if ax is not None else _new_axes(len(names))
        for axis in dict.fromkeys(chosen):
            own = list(dict.fromkeys(name for name, x in zip(names, chosen, strict=True) if x is axis))
            _draw(axis, own, [series for name in own for series in outermost(found[name])])
        return chosen

    try:
        with contextlib.closing(steps):
            for step in steps:
                for name in found.keys() & step.values.keys():
                    if step.loop not in found[name]:
                        found[name][step.loop] = Series(name, step.loop)
                    found[name][step.loop].add(step.trip, uncopied(step.values, name))
    except (Error, KeyboardInterrupt):
        if any(found.values()):
            draw()
        raise
    return draw()


def _new_axes(count: int) -> list[Any]:
    from matplotlib import pyplot

    _, axes = pyplot.subplots(count, squeeze=False, figsize=(8, 1 + 2.3 * count), layout="constrained")
    return list(axes.flat)


def outermost(by_loop: Mapping[str, Series]) -> list[Series]:
    """A loop also sees the values of the loops around it, which would only repeat theirs."""
    return [x for path, x in by_loop.items() if not any(path.startswith(f"{other}/") for other in by_loop)]


_COLOURS = {"NaN": "tab:red", "+inf": "tab:orange", "-inf": "tab:purple"}

_WIDEST_LINEAR_RATIO = 1e3
_MOST_DOTS = 60
_LARGEST, _EXTREME = 1e306, 1e100
"""Matplotlib's arithmetic overflows beyond the first, and from the second on its margins and ticks may."""


def _draw(ax: Any, names: Sequence[str], shown: Sequence[Series]) -> None:
    ax.set_ylabel(_plain(", ".join(names)))
    if not shown:
        ax.text(0.5, 0.5, "no watched trip had this value", ha="center", transform=ax.transAxes)
        return
    if ax.get_yscale() == "linear" and not ax.has_data() and any(map(_spans_orders_of_magnitude, shown)):
        _make_logarithmic(ax, np.concatenate([_curves(series, sizes=True) for series in shown], axis=None))
    handles = []
    for series in shown:
        label = _plain(series.name if len(shown) == len(names) else f"{series.name} in '{series.loop}'")
        handles += _draw_values(ax, series, label)
        handles += _draw_flaws(ax, series, f"{label}: " if len(shown) > 1 else "")
    loops = ", ".join(dict.fromkeys(f"'{series.loop}'" for series in shown))
    ax.set_xlabel(_plain(f"trips of {loops}{', end to end' * any(series.earlier_trips for series in shown)}"))
    if ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    if len(shown) == 1:
        types = " to ".join(dict.fromkeys([shown[0].first_type, shown[0].last_type]))
        ax.set_title(_plain(f"{shown[0].name}: {types}"), loc="left", fontsize="medium")
    # A legend leaves out a label that starts with an underscore.
    labels = [f" {handle.get_label()}" for handle in handles]
    ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    ax.grid(alpha=0.3)


def _plain(text: str) -> str:
    """Matplotlib would typeset what stands between dollar signs."""
    return printable(text).replace("$", r"\$")


def _curves(series: Series, sizes: bool) -> HostArray:
    """A column for each element. For a large value: least, mean and greatest, or mean size and largest size."""
    if series.elements is not None:
        curves = np.abs(series.elements) if sizes else np.array(series.elements)
    else:
        curves = np.array(series.summaries)[:, 3:5] if sizes else np.array(series.summaries)[:, :3]
        curves[series.diverged()] = np.nan
    return np.where(np.isfinite(curves), curves.clip(-_LARGEST, _LARGEST), np.nan)


def _spans_orders_of_magnitude(series: Series) -> bool:
    """Whether a series needs a logarithmic axis. Going by an envelope, a wave's passing through zero does not count."""
    sizes = np.fmax.reduce(_curves(series, sizes=True), axis=1)
    if not (sizes := sizes[sizes > 0]).size:
        return False
    peaks = [part.max() for part in np.array_split(sizes, min(sizes.size // 2 + 1, 64))]
    return bool(max(peaks) / _WIDEST_LINEAR_RATIO > min(peaks))


def _make_logarithmic(ax: Any, sizes: HostArray) -> None:
    ax.set_yscale("log")
    low, high = sizes[sizes > 0].min(), sizes[sizes > 0].max()
    if high > _EXTREME or low < 1 / _EXTREME:
        bottom, top = math.floor(math.log10(max(low, 1 / _LARGEST))), math.ceil(math.log10(high))
        ax.set_ylim(10.0**bottom, 10.0**top)
        ax.set_yticks([10.0**power for power in range(bottom, top + 1, (top - bottom) // 6 + 1)])
        ax.set_yticks([], minor=True)


def _draw_values(ax: Any, series: Series, label: str) -> list[Any]:
    """A logarithmic axis gets absolute values."""
    sizes = ax.get_yscale() == "log"
    curves, bar = _curves(series, sizes), "|" * (sizes and any(summary.least < 0 for summary in series.summaries))
    # A point between two gaps has no line to show it.
    is_there = np.pad(~np.isnan(curves), [(1, 1), (0, 0)])
    dotted = is_there[1:-1] & ((len(curves) <= _MOST_DOTS) | ~(is_there[:-2] | is_there[2:]))

    def line(column: int, label: str, **style: Any) -> Any:
        dots = list(dotted[:, column])
        return ax.plot(series.trips, curves[:, column], marker=".", markevery=dots, label=label, **style)[0]

    if series.elements is not None:
        indices = [str(list(index)) for index in np.ndindex(series.shape)] if curves.shape[1] > 1 else [""]
        return [line(k, f"{bar}{label}{index}{bar}") for k, index in enumerate(indices)]
    if sizes:
        largest = line(1, f"largest {bar}{label}{bar}")
        return [largest, line(0, f"mean {bar}{label}{bar}", color=largest.get_color(), linestyle="--")]
    mean = line(1, f"mean {label}")
    band = {"color": mean.get_color(), "alpha": 0.25, "label": f"least to greatest {label}"}
    return [mean, ax.fill_between(series.trips, curves[:, 0], curves[:, 2], **band)]


def _draw_flaws(ax: Any, series: Series, prefix: str) -> list[Any]:
    """A band over the whole height, which has no value that it could be mistaken for."""
    from matplotlib.collections import PolyCollection

    handles, trips = [], np.array(series.trips)
    edges = np.concatenate([trips[:1], (trips[1:] + trips[:-1]) / 2, trips[-1:]])
    for flaw, counts in series.flaws().items():
        if (steps := np.flatnonzero(counts)).size:
            colour = _COLOURS[flaw]
            changes = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False))
            bands = [[(a, 0), (a, 1), (b, 1), (b, 0)] for a, b in edges[changes].reshape(-1, 2)]
            style: Any = {"color": colour, "alpha": 0.15, "label": f"{prefix}{flaw}, first seen at {trips[steps[0]]}"}
            handles.append(
                ax.add_collection(PolyCollection(bands, transform=ax.get_xaxis_transform(), **style), autolim=False)
            )
            ax.axvline(trips[steps[0]], color=colour, linestyle=":", linewidth=1)
    # The axis spans the whole run, even if nothing is finite at its end.
    ax.update_datalim([(series.trips[0], 0), (series.trips[-1], 0)], updatey=False)
    return handles
