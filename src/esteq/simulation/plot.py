"""The coverage plot."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from esteq.errors import InputError
from esteq.results.display.plots import COLOURS, axes_by_name, axes_for, literal, with_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from esteq.simulation.summary import Simulation

_Z = 1.959964  # the normal quantile of a 95% interval


def coverage(simulation: Simulation, ax: Axes | None) -> Axes:
    shown = np.flatnonzero(np.isfinite(simulation.coverage).any(axis=1))
    if not len(shown):
        raise InputError("No method gave intervals, so there is no coverage to plot. Return a fit instead.")
    shares, counts = simulation.coverage[shown], np.maximum(simulation.reps - simulation.failed[shown], 1)
    methods, names = [simulation.methods[i] for i in shown], simulation.names
    if len(names) == 1 and len(methods) > 1:  # a row for each method needs no legend
        shares, counts, methods, names = shares.T, counts.T, [""], tuple(methods)
    height = 1.4 + min(len(names) * max(0.3, 0.16 * len(methods)), 10)
    ax, rows = axes_by_name(axes_for(ax, height), names), np.arange(len(names))
    ax.axvline(100 * simulation.level, color="grey", linewidth=0.8)
    marks = []
    for j, colour, marker in zip(range(len(methods)), cycle(COLOURS), cycle("os^Dv"), strict=False):
        # Wilson's interval, which stays inside 0 to 100% and has a width at both
        share, weight = shares[j], _Z**2 / counts[j]
        reach = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
        low, high = (100 * (share + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
        heights = rows + (j - (len(methods) - 1) / 2) * 0.7 / len(methods)
        ax.hlines(heights, low, high, color=colour, linewidth=1.2)
        marks += ax.plot(100 * share, heights, marker, color=colour)
    ax.set_xlabel(f"Coverage of {100 * simulation.level:g}% intervals (%), with its Monte Carlo interval")
    return with_legend(ax, handles=marks, labels=list(map(literal, methods))) if len(methods) > 1 else ax
