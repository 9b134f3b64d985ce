"""Several fits side by side."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq.errors import InputError, unknown
from esteq.results import numbers
from esteq.results.coefficients import status
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.results.frozen import Stored
from esteq.results.scale import IDENTITY
from esteq.results.sheet import Displayed, Sheet, printable

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # which would otherwise be options of the \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
_NUMBER = re.compile(r"(\(?)(-?[\d.]+)(?:e([-+]\d+))?(\)?)")


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))


def _latex_cell(text: str) -> str:
    if not (number := _NUMBER.fullmatch(text)):
        return _latex(text)
    power = rf" \times 10^{{{int(number[3])}}}" if number[3] else ""
    return f"${number[1]}{number[2]}{power}{number[4]}$"


def _markdown(text: str) -> str:
    entities = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", entities)


@dataclass(frozen=True, repr=False)
class Table(Stored, Displayed, kind="Table"):
    """What `table` returns. It displays as text, and as HTML in a notebook."""

    sheet: Sheet

    def _sheet(self) -> Sheet:
        return self.sheet

    def to_text(self) -> str:
        return repr(self.sheet)

    def to_html(self) -> str:
        return self.sheet._repr_html_()

    def _tabulated(self, header: list[str], rows: list[list[str]], style: str) -> str:
        from tabulate import tabulate

        sides = ["left"] + ["right"] * (len(header) - 1)
        return tabulate(rows, header, style, disable_numparse=True, colalign=sides)

    def to_markdown(self) -> str:
        """A pipe table."""
        header, *rows = ([_markdown(cell) for cell in row] for row in (self.sheet.header, *self.sheet.rows))
        return "\n\n".join([self._tabulated(header, rows, "pipe"), *self.sheet.notes])

    def to_latex(self) -> str:
        """A `tabular` environment, which needs the booktabs package."""
        rows = [[_latex(name), *map(_latex_cell, cells)] for name, *cells in self.sheet.rows]
        begin, _, head, _, *body, _, end = self._tabulated(
            [_latex(cell) for cell in self.sheet.header], rows, "latex_raw"
        ).splitlines()
        parts = body[: self.sheet.rule], body[self.sheet.rule :]
        notes = (
            rf"\multicolumn{{{len(rows[0])}}}{{l}}{{\footnotesize {note}}} \\" for note in self.sheet.notes
        )
        middle = [line for part in parts for line in (r"\midrule", *part)]
        return "\n".join([begin, r"\toprule", head, *middle, r"\bottomrule", *notes, end])


def _cells(fit: Estimate, digits: int) -> dict[str, Sequence[str]]:
    """Each estimate, its error and, if it has a working scale, the interval that those two do not imply."""
    cells: dict[str, Sequence[str]] = {}
    limits = None if fit._scale is None or isinstance(fit._errors, str) else fit.conf_int()
    for i, name in enumerate(fit.names):
        if fit._fixed[i] or isinstance(fit._errors, str) or np.isnan(fit.se[i]):
            cells[name] = numbers.plain(fit.params[i], digits + 1), status(fit, i), ""
            continue
        pair = () if limits is None or fit._working.link[i] == IDENTITY else limits[i]
        value, se, *ends = numbers.with_limits(fit.params[i], fit.se[i], pair, digits=digits, places=0)
        cells[name] = value, f"({se})", f"[{', '.join(ends)}]" if ends else ""
    return cells


def _covariance(fit: Estimate) -> str:
    if isinstance(fit._errors, str):
        return ""
    return fit._errors.label if fit._errors.withhold else f"{fit._errors.label}, withhold=False"


def _columns(fits: tuple[Any, ...]) -> dict[str, Estimate]:
    given = fits[0] if len(fits) == 1 and isinstance(fits[0], Mapping | list | tuple) else fits
    columns = given if isinstance(given, Mapping) else {f"({i})": fit for i, fit in enumerate(given, 1)}
    if not columns or not all(isinstance(fit, Estimate) for fit in columns.values()):
        raise InputError("table takes one or more esteq results, or a dict of them keyed by their headings.")
    return {str(heading): fit for heading, fit in columns.items()}


@checks_keywords
def table(
    *fits: Estimate | Sequence[Estimate] | Mapping[str, Estimate],
    keep: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    digits: int = 3,
) -> Table:
    """Put estimates side by side, matched by name, each with its standard error under it.

    Parameters
    ----------
    *fits
        Results, a list of them, or a dict whose keys head the columns.
    keep : sequence of str, optional
        The parameters, keys of `init` or terms to show, in order.
    labels : dict, optional
        Text to show in place of a parameter's name.
    digits : int
        Significant digits in each standard error. Its estimate is rounded to the same place.

    Returns
    -------
    Table
        With `to_text()`, `to_html()`, `to_markdown()` and `to_latex()`. Names stay text in each.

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
    if not (isinstance(digits, Integral) and 1 <= digits <= 12):
        raise InputError(f"digits must be a whole number from 1 to 12; got {digits!r}.")
    columns, labels = _columns(fits), labels or {}
    results = list(columns.values())
    names = list(dict.fromkeys(name for fit in results for name in fit.names))
    keep = [keep] if isinstance(keep, str) else keep
    strays = [key for key in keep or () if not any(key in fit for fit in results)]
    if strays := strays + [name for name in labels if name not in names]:
        raise unknown("parameter", strays[0], names)
    if keep:
        names = list(
            dict.fromkeys(n for key in keep for fit in results if key in fit for n in fit[key].names)
        )
    cells, rows = [_cells(fit, digits) for fit in results], []
    for name in names:
        values, errors, intervals = zip(*(column.get(name, ("", "", "")) for column in cells), strict=True)
        rows += [[str(labels.get(name, name)), *values], ["", *errors]]
        if any(intervals):
            rows.append(["", *intervals])
    rule = len(rows)
    note = "Standard errors in parentheses" + (
        "; 95% intervals in brackets." if rule > 2 * len(names) else "."
    )
    if any(isinstance(fit, Fit) for fit in results):
        rows.append(["Observations", *(f"{fit.nobs:,}" if isinstance(fit, Fit) else "" for fit in results)])
    rows.append(["Covariance", *(_covariance(f) for f in results)])
    return Table(Sheet("", ["", *columns], rows, notes=[note], rule=rule))
