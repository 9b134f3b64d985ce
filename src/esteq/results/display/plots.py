"""Plots. Each draws on the axes given, or on new ones, and returns them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._extras import require
from esteq._types import Array
from esteq.data.arrays import as_vector
from esteq.errors import InputError
from esteq.results.display.sheet import shortened
from esteq.results.scales.scale import LOG
from esteq.results.selection import in_order, level_of, term_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from esteq.results.cross_check.compare import Comparison
    from esteq.results.estimate import Estimate
    from esteq.results.fit import Fit

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, RED, *_ = COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MOST_LABELS = 60
_NULL_IN_SIGHT = 2.5  # widths from the middle of the plot; a null further off would squeeze the intervals
_DODGE = 0.15  # of the gap between levels, by which each further series on the same axes is moved aside


def axes_for(ax: Axes | None, height: float = 4.0) -> Axes:
    if ax is None:
        ax = require("matplotlib.pyplot", "plot").subplots(figsize=(6.8, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: Any) -> str:
    return shortened(str(text), 36).replace("$", r"\$")


def axes_by_name(ax: Axes | None, names: Sequence[str]) -> Axes:
    """Axes with a row for each name, the first at the top."""
    ax = axes_for(ax, 1.4 + 0.3 * min(len(names), 20) + 0.14 * np.clip(len(names) - 20, 0, _MOST_LABELS))
    rows = range(0, len(names), -(-len(names) // _MOST_LABELS))
    ax.set_yticks(rows, [literal(names[row]) for row in rows])
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax


def with_legend(ax: Axes, **options: Any) -> Axes:
    """A legend above the axes, where it hides nothing."""
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0.2, **options)
    return ax


def _intervals(estimate: Estimate, level: float, simultaneous: bool) -> list[tuple[str, Array]]:
    """The pointwise intervals and, for several estimates, the simultaneous ones."""
    intervals = [(f"{100 * level:g}% pointwise", estimate.conf_int(level))]
    if simultaneous and len(estimate.params) > 1:
        intervals.append((f"{100 * level:g}% simultaneous", estimate.conf_int(level, simultaneous=True)))
    return intervals


def coefficients(estimate: Estimate, ax: Axes | None, level: float, simultaneous: bool) -> Axes:
    intervals, rows = _intervals(estimate, level, simultaneous), np.arange(len(estimate.params))
    ax, thin = axes_by_name(ax, estimate.names), min(1, (40 / len(rows)) ** 0.5)
    ax.plot(estimate.params, rows, "o", color=BLUE, markerfacecolor="white", markersize=6 * thin, zorder=3)
    for (label, limits), width in zip(intervals, (3.5, 1.2), strict=False):
        ax.hlines(rows, *limits.T, color=BLUE, linewidth=width * thin, label=label)
    nulls = np.unique(estimate.null)
    if ratios := _are_ratios(estimate):
        ax.set_xscale("log")
    low, high, *places = (np.log if ratios else np.array)([*ax.get_xlim(), *nulls])
    if len(nulls) > 1:
        ax.vlines(estimate.null, rows - 0.5, rows + 0.5, color="grey", linewidth=0.8, zorder=0)
    elif abs((low + high) / 2 - places[0]) < _NULL_IN_SIGHT * (high - low):
        ax.axvline(nulls[0], color="grey", linewidth=0.8, zorder=0)
    ax.set_xlabel(f"Estimate, with {literal(estimate._variance.label)} intervals")
    return with_legend(ax)


def draw(
    estimate: Estimate, x: Any, ax: Axes | None, level: float, simultaneous: bool, label: str | None
) -> Axes:
    """The plot that `Estimate.plot` describes."""
    if type(x).__module__.startswith("matplotlib"):
        x, ax = None, x
    if x is None:
        return coefficients(estimate, ax, level, simultaneous)
    if not isinstance(x, str | re.Pattern):
        return curve(estimate, x, ax, level, simultaneous, label)
    chosen = estimate[x]
    try:
        levels = np.array([float(level_of(name) or "") for name in chosen.names])
    except ValueError:
        return coefficients(chosen, ax, level, simultaneous)
    if len(set(map(term_of, chosen.names))) > 1:
        return coefficients(chosen, ax, level, simultaneous)
    return _by_level(chosen, levels, ax, level, simultaneous, label)


def _by_level(
    estimate: Estimate, levels: Array, ax: Axes | None, level: float, simultaneous: bool, name: str | None
) -> Axes:
    """The coefficients of one term against its numeric levels, as in an event study."""
    intervals, ax = _intervals(estimate, level, simultaneous), axes_for(ax)
    earlier = sum(line.get_gid() == "estimates" for line in ax.lines)
    colour, steps = COLOURS[earlier % len(COLOURS)], np.diff(np.sort(levels))
    x = levels + _DODGE * earlier * steps.min(initial=1)
    points: dict[str, Any] = {"color": colour, "markerfacecolor": "white", "zorder": 3, "gid": "estimates"}
    ax.plot(x, estimate.params, "o", label=name and literal(name), **points)
    for (label, limits), width in zip(intervals, (3.5, 1.2), strict=False):
        ax.vlines(x, *limits.T, color=colour, linewidth=width, label="_again" if earlier else label)
    if not earlier:
        ax.axhline(estimate.null[0], color="grey", linewidth=0.8, zorder=0)
    if _are_ratios(estimate):
        ax.set_yscale("log")
    if (levels == np.round(levels)).all():
        ax.locator_params(axis="x", integer=True)
    ax.set_xlabel(ax.get_xlabel() or literal(term_of(estimate.names[0])))
    ax.set_ylabel(ax.get_ylabel() or f"Estimate, with {literal(estimate._variance.label)} intervals")
    return with_legend(ax)


def _are_ratios(estimate: Estimate) -> bool:
    scale = estimate._working
    return bool(((scale.link == LOG) & (scale.low == 0) & (scale.high > 0)).all())


def curve(
    estimate: Estimate, x: Any, ax: Axes | None, level: float, simultaneous: bool, name: str | None
) -> Axes:
    values = as_vector(in_order(x, estimate.names, "x"), "x")
    if len(values) != len(estimate.params):
        raise InputError(f"x has {len(values)} values, but there are {len(estimate.params)} estimates.")
    intervals, ax = _intervals(estimate, level, simultaneous), axes_for(ax)
    order = np.argsort(values, kind="stable") if values.dtype.kind in "iufmM" else np.arange(len(values))
    colour = COLOURS[len(ax.lines) % len(COLOURS)]
    ax.plot(values[order], estimate.params[order], color=colour, label=name and literal(name))
    for (label, limits), alpha in zip(intervals, (0.3, 0.15), strict=False):
        label = label if len(ax.lines) == 1 else "_again"
        ax.fill_between(values[order], *limits[order].T, color=colour, alpha=alpha, linewidth=0, label=label)
    ax.set_xlabel(ax.get_xlabel() or literal(getattr(x, "name", None) or "x"))
    ax.set_ylabel(ax.get_ylabel() or "Estimate")
    return with_legend(ax)


def comparison(compared: Comparison, ax: Axes | None) -> Axes:
    first, *others = compared.labels
    if not others:
        raise InputError(f"There is only one column of errors, {first!r}. Give compare two or more.")
    ax, rows = axes_by_name(ax, compared.names), np.arange(len(compared.names))
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.grid(axis="y", color="grey", alpha=0.2)
    marks = []
    for j, colour, marker in zip(range(len(others)), cycle(COLOURS), cycle("os^Dv"), strict=False):
        shift = (j - (len(others) - 1) / 2) * 0.4 / len(others)
        marks += ax.plot(compared.ratio[:, j + 1], rows + shift, marker, color=colour)
    ax.set_xlabel(f"Standard error over the {literal(first)} one")
    return with_legend(ax, handles=marks, labels=[literal(label) for label in others])


def _scatter(ax: Axes, x: Array, y: Array) -> None:
    crowd = min(1, (300 / len(x)) ** 0.4)
    style: dict[str, Any] = {
        "markersize": max(5 * crowd, 1.5),
        "alpha": max(0.7 * crowd, 0.15),
        "markeredgewidth": 0,
    }
    ax.plot(x, y, "o", color=BLUE, rasterized=len(x) > 5_000, **style)
    ax.axhline(0, color="grey", linewidth=0.8, zorder=0)


def _counted(fit: Fit) -> Array:
    data = fit._root.system.data
    return np.arange(data.n) if data.kept is None else data.kept


def residuals(fit: Any, ax: Axes | None) -> Axes:
    if not (hasattr(fit, "fitted") and hasattr(fit, "residuals")):
        raise InputError("Only a regression model has residuals. plot_influence works for any psi.")
    rows, ax = _counted(fit), axes_for(ax)
    _scatter(ax, np.asarray(fit.fitted)[rows], np.asarray(fit.residuals)[rows])
    ax.set(xlabel="Fitted value", ylabel="Residual")
    return ax


def influence(fit: Fit, name: Any, ax: Axes | None) -> Axes:
    rows, varies = _counted(fit), fit.se > 0
    places = [place for place in fit._places(slice(None) if name is None else name) if varies[place]]
    if not places:
        raise InputError(f"{name!r} has no standard error, so no row has influence on it.")
    moves = fit.influence[rows[:, None], places] / (fit.nobs * fit.se[places])
    ax, moves = axes_for(ax), moves[:, 0] if len(places) == 1 else abs(moves).max(axis=1)
    _scatter(ax, rows, moves)
    index = fit._root.system.data.rows.index
    for i in np.argsort(-abs(moves))[:3]:
        label = rows[i] if index is None or len(index) != fit._root.system.data.n else index[rows[i]]
        side = 1 if i < 0.7 * len(rows) else -1
        ax.plot(rows[i], moves[i], "o", color=RED, markersize=5)
        place: dict[str, Any] = {
            "xytext": (5 * side, 0),
            "textcoords": "offset points",
            "ha": "left" if side > 0 else "right",
        }
        ax.annotate(literal(label), (rows[i], moves[i]), va="center", fontsize="small", **place)
    what = (
        f"Effect on {literal(fit.names[places[0]])}" if len(places) == 1 else "Largest effect on an estimate"
    )
    ax.set(xlabel="Row", ylabel=f"{what}\n(standard errors)")
    return ax
