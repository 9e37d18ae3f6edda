"""Drawing series on one Axes, at a scale that keeps both a value's start and its blow-up in view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep._dtypes import HostArray
from cudaep._graph import printable
from cudaep._watch.plot.series import Series

_FLAWS = {"NaN": ("x", 0.5, "tab:red"), "+inf": ("^", 0.97, "tab:orange"), "-inf": ("v", 0.03, "tab:purple")}
"""Each one's marker, height in the Axes, and colour."""

_WIDEST_LINEAR_RATIO = 1e3
_MOST_DOTS, _MOST_MARKS = 60, 25
_LARGEST, _EXTREME = 1e306, 1e100
"""Matplotlib's arithmetic overflows beyond the first, and from the second on its margins and ticks may."""


def draw(ax: Any, names: Sequence[str], shown: Sequence[Series]) -> None:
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
        curves = np.array(series.summaries)[:, 3:] if sizes else np.array(series.summaries)[:, :3]
    return np.where(np.isfinite(curves), curves.clip(-_LARGEST, _LARGEST), np.nan)


def _spans_orders_of_magnitude(series: Series) -> bool:
    """It goes by the envelope of the largest element, so that a wave's passing through zero does not count."""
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
    curves, bar = _curves(series, sizes), "|" * (sizes and any(summary[0] < 0 for summary in series.summaries))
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
    handles = []
    for flaw, (marker, height, colour) in _FLAWS.items():
        if (steps := np.flatnonzero(series.flaws[flaw])).size:
            # One mark in each stretch of the axis that has any.
            stretches = (steps - steps[0]) // math.ceil(len(series.trips) / _MOST_MARKS)
            trips = np.array(series.trips)[steps[np.unique(stretches, return_index=True)[1]]]
            style = {"color": colour, "label": f"{prefix}{flaw}, first seen at {trips[0]}"}
            handles += ax.plot(trips, [height] * len(trips), marker, transform=ax.get_xaxis_transform(), **style)
            ax.axvline(trips[0], color=colour, linestyle=":", linewidth=1)
    # The axis spans the whole run, even if nothing is finite at its end.
    ax.update_datalim([(series.trips[0], 0), (series.trips[-1], 0)], updatey=False)
    return handles
