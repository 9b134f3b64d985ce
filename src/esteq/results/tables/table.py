"""Several fits side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq.cov.options import one_of
from esteq.data.labelled import respaced
from esteq.errors import InputError, listing, unknown
from esteq.results.display import numbers
from esteq.results.display.coefficients import status
from esteq.results.display.sheet import Sheet
from esteq.results.estimate import Estimate
from esteq.results.hypotheses.distributions import check_level
from esteq.results.scales.scale import IDENTITY, LOG
from esteq.results.selection import in_order
from esteq.results.tables import statistics
from esteq.results.tables.formats import Table

_STARS = (0.05, 0.01, 0.001)
_SHOWN = {"se": "Standard errors", "statistic": "Test statistics", "p": "P-values", "ci": ""}


@checks_keywords
def table(
    *fits: Estimate | Sequence[Estimate] | Mapping[str, Estimate],
    keep: Any = None,
    drop: Any = None,
    labels: Mapping[str, str] | None = None,
    exp: bool = False,
    show: str | Sequence[str] | None = None,
    level: float = 0.95,
    stars: bool | Sequence[float] = False,
    digits: int = 3,
    decimals: int | None = None,
    statistics: str | Sequence[str] = (),
    rows: Mapping[str, Sequence[Any]] | None = None,
    title: str = "",
    notes: str | Sequence[str] = (),
) -> Table:
    """Put estimates side by side, matched by name, each with its standard error under it.

    Parameters
    ----------
    *fits
        Results, a list of them, or a dict whose keys head the columns.
    keep, drop
        The parameters to show, in order, and those to leave out: names, keys of `init`, terms or patterns.
    labels : dict, optional
        Text to show in place of the name of a parameter or of an absorbed factor.
    exp : bool
        Show each result's `exp()`: odds, rate or hazard ratios, by default with their intervals alone.
    show : {"se", "ci", "statistic", "p"}, or several
        The lines under each estimate. By default its error, and also its interval if it has a working scale.
    level : float
        That of the intervals.
    stars : bool or sequence of float
        A star for each of these levels that the p-value is below. True means 0.05, 0.01 and 0.001.
    digits : int
        Significant digits in each standard error. Its estimate is rounded to the same place.
    decimals : int, optional
        The same number of decimal places for all, in place of `digits`.
    statistics : {"r2", "r2_adj", "r2_within", "loglik"}, or several
        Rows to add to those that appear wherever they apply: absorbed effects, observations, clusters,
        the first-stage F, Hansen's J and the covariance.
    rows : dict, optional
        Rows of your own, from each heading to a value for each column.
    title, notes : str
        Text above the table, and one or more lines under it.

    Returns
    -------
    Table
        With `to_text()`, `to_html()`, `to_markdown()` and `to_latex()`. Your text stays text in each.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, names=["mean"])
    >>> esteq.table({"All": fit})
                     All
    --------------------
    mean           3.50
                  (1.15)
    --------------------
    Observations       4
    Covariance       HC0
    --------------------
    Standard errors in parentheses.
    """
    columns, labels = _columns(fits), labels or {}
    ratios = [
        name for name, fit in columns.items() if fit._scale is not None and (fit._scale.link == LOG).all()
    ]
    if exp and ratios:
        raise InputError(
            f"exp=True would exponentiate {listing(ratios)} a second time. Leave it out, and call .exp() on "
            "any other results."
        )
    results = [fit.exp() if exp else fit for fit in columns.values()]
    style = _Style.of("ci" if exp and show is None else show, level, stars, digits, decimals)
    every = [name for fit in results for name in fit.names]
    labels = {respaced(name, every): label for name, label in labels.items()}
    names = _names(results, keep, drop, labels)
    cells, body = [style.cells(fit, names) for fit in results], []
    for name in names:
        values, *lines = zip(*(column.get(name, style.blank) for column in cells), strict=True)
        body.append([str(labels.get(name, name)), *values])
        body += [
            ["", *line] for kind, line in zip(style.lines, lines, strict=True) if any(line) or kind == "se"
        ]
    below = _own_rows(rows or {}, list(columns)) + _statistics(results, _several(statistics), labels)
    key = style.key(has_intervals=any(cell.startswith("[") for _, *row in body for cell in row))
    remarks = ["Exponentials of the estimates." if exp else "", *key, *map(str, _several(notes))]
    return Table(
        Sheet(str(title), ["", *columns], body + below, notes=list(filter(None, remarks)), rule=len(body))
    )


def _several(value: Any) -> list[Any]:
    return (
        [] if value is None else [value] if isinstance(value, str) or not np.iterable(value) else list(value)
    )


def _columns(fits: tuple[Any, ...]) -> dict[str, Estimate]:
    given = fits[0] if len(fits) == 1 and isinstance(fits[0], Mapping | list | tuple) else fits
    columns = given if isinstance(given, Mapping) else {f"({i})": fit for i, fit in enumerate(given, 1)}
    if not columns or not all(isinstance(fit, Estimate) for fit in columns.values()):
        raise InputError(
            "table takes one or more esteq results, or a dict of them keyed by their headings. "
            "esteq.sandwich makes one of another library's model."
        )
    return {str(heading): fit for heading, fit in columns.items()}


def _names(results: list[Estimate], keep: Any, drop: Any, labels: Mapping[str, str]) -> list[str]:
    """The parameters to show."""
    every = list(dict.fromkeys(name for fit in results for name in fit.names))

    def selected(keys: Any) -> list[str]:
        for key in _several(keys):
            if not any(key in fit for fit in results):
                raise unknown("parameter", key, every)
        found = (fit[key].names for key in _several(keys) for fit in results if key in fit)
        return list(dict.fromkeys(name for names in found for name in names))

    known = [*every, *(name for fit in results for name in statistics.absorbed(fit))]
    for name in labels:
        if name not in known:
            raise unknown("parameter", name, known)
    dropped = set(selected(drop))
    if not (names := [name for name in selected(keep) or every if name not in dropped]):
        raise InputError("drop= leaves no parameter to show.")
    return names


@dataclass(frozen=True)
class _Style:
    """How one estimate is written."""

    lines: Sequence[str]
    every_interval: bool  # or only those that the estimate and its error do not imply
    level: float
    stars: Sequence[float]
    digits: int
    decimals: int | None

    @classmethod
    def of(cls, show: Any, level: float, stars: Any, digits: int, decimals: int | None) -> _Style:
        if not (isinstance(digits, Integral) and 1 <= digits <= 12):
            raise InputError(f"digits must be a whole number from 1 to 12; got {digits!r}.")
        if not (decimals is None or (isinstance(decimals, Integral) and 0 <= decimals <= 12)):
            raise InputError(f"decimals must be a whole number from 0 to 12; got {decimals!r}.")
        levels = (_STARS if stars else ()) if isinstance(stars, bool) else _several(stars)
        if not all(isinstance(p, Real) and 0 < p < 1 for p in levels):
            raise InputError(f"stars is True, or levels such as (0.1, 0.05, 0.01); got {stars!r}.")
        lines = (
            ["se", "ci"]
            if show is None
            else [one_of(kind, "line to show", _SHOWN) for kind in _several(show)]
        )
        return cls(
            lines, show is not None, check_level(level), sorted(levels, reverse=True), digits, decimals
        )

    @property
    def blank(self) -> list[str]:
        return [""] * (1 + len(self.lines))

    def cells(self, fit: Estimate, names: Sequence[str]) -> dict[str, list[str]]:
        """The estimate and the lines under it, for each of these names that the fit has."""
        wanted, has_errors = set(names), not isinstance(fit._errors, str)
        limits, cells = fit.conf_int(self.level) if has_errors else None, {}
        for i, name in enumerate(fit.names):
            if name not in wanted:
                continue
            if limits is None or fit._fixed[i] or np.isnan(fit.se[i]):
                cells[name] = [self._bare(fit.params[i]), status(fit, i), *self.blank][: len(self.blank)]
                continue
            value, se, *ends = self._rounded(fit.params[i], fit.se[i], limits[i])
            implied = not self.every_interval and fit._working.link[i] == IDENTITY
            texts = {
                "se": f"({se})",
                "ci": "" if implied else f"[{', '.join(ends)}]",
                "statistic": f"({numbers.statistic(fit.statistic[i])})",
                "p": f"({numbers.probability(fit.pvalues[i])})",
            }
            stars = "*" * sum(fit.pvalues[i] < level for level in self.stars)
            cells[name] = [value + stars, *(texts[kind] for kind in self.lines)]
        return cells

    def _bare(self, value: float) -> str:
        if self.decimals is None or not np.isfinite(value):
            return numbers.plain(value, self.digits + 1)
        return f"{value:z.{self.decimals}f}"

    def _rounded(self, value: float, se: float, limits: Sequence[float]) -> list[str]:
        if self.decimals is None:
            return numbers.with_limits(value, se, limits, digits=self.digits, places=0)
        return [self._bare(number) for number in (value, se, *limits)]

    def key(self, *, has_intervals: bool) -> list[str]:
        """The notes that say what the parentheses, brackets and stars are."""
        enclosed = ", then ".join(_SHOWN[kind].lower() for kind in self.lines if kind != "ci").capitalize()
        parts = [f"{enclosed} in parentheses"] if enclosed else []
        if has_intervals:
            parts.append(f"{100 * self.level:g}% intervals in brackets")
        stars = ", ".join(f"{'*' * count} p < {level:g}" for count, level in enumerate(self.stars, 1))
        return [f"{sentence}." for sentence in ("; ".join(parts), stars) if sentence]


def _statistics(results: list[Estimate], asked: list[str], labels: Mapping[str, str]) -> list[list[str]]:
    asked = [one_of(name, "statistic", statistics.STATISTICS) for name in asked]
    rows = [
        [
            str(labels.get(factor, f"{factor} effects")),
            *(statistics.has_effects(fit, factor) for fit in results),
        ]
        for factor in dict.fromkeys(factor for fit in results for factor in statistics.absorbed(fit))
    ]
    for name, (heading, _, usual) in statistics.STATISTICS.items():
        if usual or name in asked:
            texts = [statistics.statistic(fit, name) for fit in results]
            if any(texts):
                rows.append([heading, *texts])
            elif name in asked:
                raise InputError(f"None of these results has the statistic {name!r}.")
    return rows


def _own_rows(rows: Mapping[str, Sequence[Any]], columns: list[str]) -> list[list[str]]:
    found = []
    for heading, values in rows.items():
        cells = in_order(values, columns, f"The row {heading!r}")
        if isinstance(cells, Mapping) or len(cells := _several(cells)) != len(columns):
            raise InputError(
                f"The row {heading!r} needs a value for each of the {len(columns)} columns; got {values!r}."
            )
        found.append([str(heading), *map(str, cells)])
    return found
