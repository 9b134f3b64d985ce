"""Standard errors side by side, and tests of whether their difference matters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import NAMED, estimate
from esteq.cov.model import Information
from esteq.data.arrays import read_only
from esteq.errors import CovarianceError, EsteqError, InputError, unknown
from esteq.influence.root import influence_of
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.cross_check.information_checks import information_checks
from esteq.results.cross_check.linear_checks import Checks, linear_checks
from esteq.results.cross_check.outside import outside_errors
from esteq.results.display import numbers, plots
from esteq.results.display.sheet import MOST_ROWS, Displayed, Sheet, shown_rows
from esteq.results.frozen import Frozen
from esteq.results.hypotheses.test import Test
from esteq.solve.root import Root

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from esteq.results.fit import Fit


class Comparison(Frozen, Displayed, kind="Comparison"):
    """What `Fit.compare` returns. `comparison[label]` is one column of errors.

    Attributes
    ----------
    names : tuple of str
        The parameters.
    labels : tuple of str
        The columns.
    params : ndarray of shape (p,)
    se : ndarray of shape (p, columns)
    """

    def __init__(
        self, fit: Fit, columns: Mapping[str, Array], tests: Callable[[], Checks] | str, notes: Sequence[str]
    ) -> None:
        self.names, self.params, self.labels = fit.names, fit.params, tuple(columns)
        self.se = read_only(np.column_stack(list(columns.values())))
        self._tests, self._notes = tests, tuple(notes)

    def _plain(self) -> dict[str, Any]:
        outcome = self._outcome if isinstance(self._outcome, str) else tuple(self._outcome)
        table = {name: getattr(self, name) for name in ("names", "params", "labels", "se")}
        return table | {"outcome": outcome, "notes": self._notes}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        outcome, notes = plain.pop("outcome"), plain.pop("notes")
        return cls._of(
            **plain, _outcome=outcome if isinstance(outcome, str) else Checks(*outcome), _notes=notes
        )

    def __getitem__(self, label: str) -> Array:
        if label not in self.labels:
            raise unknown("column", label, self.labels)
        return self.se[:, self.labels.index(label)]

    @cached_property
    def ratio(self) -> Array:
        """Each column of `se` over the first."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return read_only(self.se / self.se[:, :1])

    @cached_property
    def _outcome(self) -> Checks | str:
        try:
            return self._tests if isinstance(self._tests, str) else self._tests()
        except EsteqError as error:
            return str(error)

    @property
    def _checks(self) -> Checks:
        if isinstance(self._outcome, str):
            raise CovarianceError(self._outcome)
        return self._outcome

    @property
    def rav(self) -> Array:
        """The ratio of asymptotic variances of each estimate: the sandwich's over the model's."""
        return read_only(self._checks.rav)

    @property
    def rav_pvalues(self) -> Array:
        """Two-sided p-values of RAV = 1. NaN where the two variances cannot differ."""
        return read_only(self._checks.pvalues)

    @property
    def white(self) -> Test:
        """White's test that the model-based covariance is right as a whole."""
        if self._checks.white is None:
            raise CovarianceError(_NO_WHITE)
        return self._checks.white

    def to_frame(self) -> pd.DataFrame:
        """A pandas frame: the estimates, the errors, their ratios and, where they apply, the RAV tests."""
        import pandas as pd

        headings = ["estimate", *self.labels, *(f"{label} / {self.labels[0]}" for label in self.labels[1:])]
        columns = [self.params, self.se, self.ratio[:, 1:]]
        if not isinstance(self._outcome, str):
            headings, columns = [*headings, "rav", "rav_pvalue"], [*columns, self.rav, self.rav_pvalues]
        return pd.DataFrame(np.column_stack(columns), list(self.names), headings)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each column's errors over the first's, on `ax` or new axes, and return the axes."""
        return plots.comparison(self, ax)

    def summary(self) -> Sheet:
        """The display, with every row however many there are."""
        return self._sheet(most=None)

    def _row(self, i: int) -> list[str]:
        least = min(self.se[i][self.se[i] > 0], default=0)
        value, _, first, *others = numbers.measured(self.params[i], least, *self.se[i])
        row = [self.names[i], value, first]
        for se, ratio in zip(others, self.ratio[i, 1:], strict=True):
            row += [se, numbers.statistic(ratio)]
        if not isinstance(self._outcome, str):
            row += [numbers.statistic(self.rav[i]), numbers.probability(self.rav_pvalues[i])]
        return row

    def _sheet(self, most: int | None = MOST_ROWS) -> Sheet:
        header = ["", "Estimate", self.labels[0], *(h for label in self.labels[1:] for h in (label, "ratio"))]
        facts, notes = [], list(self._notes)
        if len(self.labels) > 1:
            facts.append(("ratio", f"the error to its left over the {self.labels[0]} error"))
        if isinstance(self._outcome, str):
            facts.append(("Not tested", self._outcome))
        else:
            white = self._outcome.white
            header += ["RAV", "p"]
            facts.append(("RAV", f"the HC0 variance over {self._outcome.against}; small p: they differ"))
            facts.append(("Not tested", _NO_WHITE) if white is None else (white.title, white._outcome()))
        places = shown_rows(len(self.names), most)
        if None in places:
            notes.append("Some rows are not shown; .summary() has them all.")
        rows = [["..."] if place is None else self._row(place) for place in places]
        return Sheet("Standard errors compared", header, rows, facts, notes)


_NO_WHITE = (
    "White's test needs a regressor, fewer products of regressors than rows, and not too many of them."
)


def _applicable(fit: Fit, *choices: str) -> list[Fit]:
    """The fit under the first of these covariances that applies to it, if one does."""
    for choice in choices:
        try:
            return [fit.with_cov(choice)]
        except EsteqError:
            continue
    return []


def _is_model_based(fit: Fit) -> bool:
    return fit._covariance.model_based or fit._covariance is fit._model


def _where_known(check: Callable[[Root], Checks], root: Root) -> Checks:
    """The checks, with no RAV for an estimate that has no HC0 error."""
    unknown = estimate(NAMED["HC0"], influence_of(root)).withheld(root.basis) | np.isnan(root.estimates)
    checks, known = check(root), np.where(unknown, np.nan, 1)
    return checks._replace(rav=known * checks.rav, pvalues=known * checks.pvalues)


def _tests(fit: Fit, columns: list[Fit]) -> Callable[[], Checks] | str:
    """How to test the first model-based column, or why not."""
    model = next(filter(_is_model_based, columns), None)
    if model is None:
        return "No column is model-based. If psi is a likelihood score, add 'information'."
    if not hasattr(fit, "_root"):
        return "The RAV test and White's test are for a fit that was given no earlier estimates."
    root, covariance = fit._root, model._covariance
    if any(column._dependent for column in (fit, *columns)) or root.system.influence_rows:
        return "The RAV test and White's test need independent rows that psi does not mix."
    try:
        root.system.data.require_all_rows(
            "Each of the RAV test and White's test", "it pairs rows with others"
        )
    except InputError as error:
        return str(error)
    linear = [] if isinstance(covariance, Information) else _applicable(fit, "homoskedastic")
    if linear and np.allclose(linear[0].se, model.se, NEGLIGIBLE_PART, 0, equal_nan=True):
        return partial(_where_known, linear_checks, root)
    is_gradient = not (root.smoothed or isinstance(fit._influence.information(), str))  # so B = φA can hold
    if isinstance(covariance, Information) or is_gradient:
        check = partial(information_checks, dispersion=not isinstance(covariance, Information))
        return partial(_where_known, check, root)
    return "The RAV test and White's test are for least squares, instruments and likelihoods."


def _is_covariance(column: Any) -> bool:
    return isinstance(column, str | Covariance)


def _usual(fit: Fit) -> list[Fit]:
    """The fit under the covariances that are compared unless others are given, with the model's first."""
    found = [*_applicable(fit, "model", "homoskedastic"), *_applicable(fit, "HC0")]
    if not fit._dependent:
        found += _applicable(fit, "HC3")
    if all(other._variance.label != fit._variance.label for other in found):
        found.append(fit)
    return sorted(found, key=lambda column: not _is_model_based(column))


def compare(fit: Fit, unnamed: Sequence[Any], named: Mapping[str, Any]) -> Comparison:
    fit._require_errors()
    if len(unnamed) == 1 and isinstance(unnamed[0], list | tuple) and any(map(_is_covariance, unnamed[0])):
        unnamed = unnamed[0]
    given: list[tuple[str | None, Any]] = [*((None, column) for column in unnamed), *named.items()]
    fits = [] if any(_is_covariance(column) for _, column in given) else _usual(fit)
    columns, notes = {column._variance.label: column.se for column in fits}, []
    if not given and fit._foreign is not None and fit._foreign.se is not None:
        columns[fit._foreign.library] = fit._foreign.se
    for label, column in given:
        if _is_covariance(column):
            own = isinstance(column, str) and column == fit._variance.label
            fits.append(fit if own else fit.with_cov(column))
            label, se = label or fits[-1]._variance.label, fits[-1].se
        elif label in ("cov", "cluster"):
            raise InputError("A keyword heads a column of errors. To cluster, pass esteq.cov.Cluster(ids).")
        else:
            label, se, remarks = outside_errors(fit, column, label)
            notes += remarks
        repeats = sum(other == label or other.startswith(f"{label} (") for other in columns)
        columns[f"{label} ({repeats + 1})" if label in columns else label] = se
    notes += dict.fromkeys(f"{f._variance.label}: {note}" for f in fits for note in f._variance_notes())
    return Comparison(fit, columns, _tests(fit, fits), notes)
