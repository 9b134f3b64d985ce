"""The plot of probabilities that change in steps over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from esteq._types import Array
from esteq.results.display.plots import COLOURS, axes_for, literal, with_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLES = ("-", "--", ":", "-.")  # for each further round of the colours


class Line(NamedTuple):
    """A curve whose heights hold from each of its times to the next."""

    label: str
    times: Array
    heights: Array
    band: tuple[Array, Array, Array] | None  # its own times, and the lower and upper limits


def draw(lines: Sequence[Line], what: str, ax: Axes | None, level: float | None) -> Axes:
    ax = axes_for(ax)
    for label, times, heights, band in lines:
        turn, place = divmod(len(ax.lines), len(COLOURS))
        colour, style = COLOURS[place], _STYLES[turn % len(_STYLES)]
        ax.step(times, heights, where="post", color=colour, linestyle=style, label=literal(label))
        if band is not None:
            ax.fill_between(*band, step="post", color=colour, alpha=0.2, linewidth=0)
    bands = "" if level is None else f", with {100 * level:g}% pointwise bands"
    ax.set(xlabel=ax.get_xlabel() or "Time", ylabel=ax.get_ylabel() or what + bands)
    ax.set_ylim(bottom=0)
    return with_legend(ax) if ax.get_legend_handles_labels()[0] else ax
