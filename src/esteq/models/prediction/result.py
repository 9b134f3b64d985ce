"""What the results of regressions share: fitted values, predictions and marginal effects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.options import flag
from esteq.cov.replicates import Replicates
from esteq.cov.survey import Survey
from esteq.data.arrays import read_only
from esteq.errors import InputError
from esteq.influence.root import require_unchanged
from esteq.limits import require_memory
from esteq.linalg.matrices import across, dense, times
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART
from esteq.models.base import ModelFit
from esteq.models.inputs.over_rows import averaged, by_row, predicts
from esteq.models.prediction import scenarios
from esteq.models.prediction.averaging import Averaging, sizes_of, spans
from esteq.results.estimate import Estimate
from esteq.results.scales.scale import Scale

if TYPE_CHECKING:
    from esteq.equations.families import Link

# A name, and terms whose predictions are each divided by a span and added: a design, its offset, and the span.
Sum = tuple[str, list[tuple[Any, Any, Any]]]

_FIXED = (
    "The errors are the delta method's, with the regressors held at the values in the data. "
    "unconditional=True allows for their sampling too."
)
_SAMPLED = "The errors are unconditional: they allow for the sampling of the regressors too."

_BY_ROW = "average_prediction with by= or unconditional=True, which is the default for a survey,"


class Regression(ModelFit):
    """A model in which the outcome follows a function of Xβ plus any offset. β leads the parameters."""

    def __init__(self, *arguments: Any, link: Link | None = None, **options: Any) -> None:
        from esteq.equations.families import LINKS

        super().__init__(*arguments, **options)
        self._link = link or LINKS["identity"]

    @property
    def _beta(self) -> Array:
        return self._point[: self._sample.X.shape[1]]

    def _paired(self) -> Array:
        return np.eye(len(self.params))

    @property
    def _outcome(self) -> Array:
        return self._sample.y

    @cached_property
    @by_row
    def fitted(self) -> Array:
        """The prediction for each row used, on the scale of the outcome."""
        require_unchanged(self._root)
        return read_only(self._link.inverse(self._predictor(self._sample.X, self._sample.offset)))

    @cached_property
    @by_row
    def residuals(self) -> Array:
        """The outcome less `fitted`, for each row used."""
        return read_only(self._outcome - self.fitted)

    @checks_keywords
    @predicts
    def predict(self, new: Any = None, *, offset: Any = None, linear: bool = False) -> Estimate:
        """A prediction for each row, with the delta method's `.se`, and limits found on the scale of the link.

        Parameters
        ----------
        new : frame or matrix, optional
            A frame if the model has a formula, and otherwise rows of X. By default, the rows used.
        offset : column or number, optional
            That of the new rows, where the model's was not taken from the frame.
        linear : bool
            Predict Xβ plus the offset, not the outcome.
        """
        return self._predictions(scenarios.to_predict(self._sample, new, offset), linear=linear)

    @checks_keywords
    def average_prediction(
        self, at: Mapping[str, Any] | None = None, *, by: Any = None, unconditional: bool | None = None
    ) -> Estimate:
        """The mean prediction over the rows used, had every row the values in `at`.

        A row of binomial counts weighs as its trials do. The limits are found on the scale of the link.

        Parameters
        ----------
        at : dict, optional
            A list of values gives an estimate for each; several lists, one for each combination.
        by : column, or names of columns, optional
            Average within each of these groups of rows.
        unconditional : bool, optional
            Allow for the sampling of the regressors, so that the average is that of the population and not
            of these rows, as Stata's `vce(unconditional)` does. That is the default under a survey's design.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.ols("y ~ g", {"y": [1, 2, 4, 7], "g": ["a", "a", "b", "b"]})
        >>> fit.average_prediction({"g": ["a", "b"]}).params
        array([1.5, 5.5])
        """
        points, title = scenarios.grid(at), "Average predictions"
        if not (unconditional := self._is_unconditional(unconditional)) and by is None:
            table = self._average_at([point for _, point in points])
            means = self._averages(
                [name or "average" for name, _ in points], table[:, :-1] / table[:, -1:], title
            )
        else:
            self._sample.require_all_rows(_BY_ROW)
            sums = ((name, [(*scenarios.setting(self._sample, point), 1.0)]) for name, point in points)
            means = self._by_group(sums, by, unconditional, title)
        if self._link.name == "identity":
            return means
        # A probability that has been rounded to 1 is just short of it.
        scale = Scale.around(self._link.name, np.where(means._point == 1, 1 - EPS, means._point))
        return self._in_the_limit(means._on_scale(scale.where(np.isfinite(scale.inner), means._working)))

    def _is_unconditional(self, unconditional: bool | None) -> bool:
        """A survey estimates its population's average, as R's `svypredmeans` does. Absorbed effects have none."""
        if unconditional is None:
            return isinstance(self._covariance, Survey | Replicates) and not self._sample.absorbed
        return flag(unconditional, "unconditional")

    @averaged
    def _average_at(self, points: Sequence[Mapping[str, Any]]) -> Array:
        """For each setting, the `_average` of the predictions times their rows' sizes, and then the mean size."""
        sample, sizes = self._sample, sizes_of(self._sample)
        size = np.average(sizes, weights=sample.mass) if np.ndim(sizes) else sizes
        settings = (scenarios.setting(sample, point) for point in points)
        return np.array([np.append(self._average(*rows, spans(sizes)), size) for rows in settings])

    @checks_keywords
    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        by: Any = None,
        unconditional: bool | None = None,
    ) -> Estimate:
        """The average effect of each variable on the prediction, through every term that it enters.

        That is the mean derivative for a continuous variable, and the mean change from the first level
        for a category or a 0/1 column.

        Parameters
        ----------
        variables : str or list of str, optional
            By default, all of them.
        at : dict, optional
            Values to which some columns are set first. Lists give the effects at each combination.
        by : column, or names of columns, optional
            Average within each of these groups of rows.
        unconditional : bool, optional
            Allow for the sampling of the regressors, so that the average is that of the population and not
            of these rows, as Stata's `vce(unconditional)` does. That is the default under a survey's design.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.ols("y ~ x + I(x**2)", {"y": [1, 2, 4, 7, 12], "x": [0, 1, 2, 3, 4]})
        >>> fit.marginal_effects().params.round(4)
        array([2.7])
        """
        self._sample.require_all_rows("marginal_effects")
        points = scenarios.grid(at)
        differences = (
            (f"{name}, {where}" if len(points) > 1 else name, [(*high, span), (*low, -span)])
            for where, point in points
            for name, high, low, span in scenarios.contrasts(self._sample, variables, point)
        )
        return self._by_group(
            differences, by, self._is_unconditional(unconditional), "Average marginal effects"
        )

    def _by_group(self, sums: Iterable[Sum], by: Any, unconditional: bool, title: str) -> Estimate:
        """The mean of each sum of predictions, in each group."""
        groups = Averaging.of(self._sample, by)
        names, table = [], []
        by_row: list[Any] = []
        for name, terms in sums:
            for group, share in groups.shares():
                names.append(", ".join(filter(None, [name, group])) or "average")
                table.append(sum(self._average(X, offset, span * share) for X, offset, span in terms))
            if unconditional:
                by_row.append(
                    sum(self._mean(self._predictor(X, offset))[0] / span for X, offset, span in terms)
                )
        means = self._averages(names, table, title)
        if not unconditional:
            return means
        means = groups.with_sampling_error(self, means, by_row)
        return means._replace(_title=title, _notes=(_SAMPLED,))

    def _predictor(self, X: Any, offset: Any) -> Array:
        return times(X, self._beta) if offset is None else times(X, self._beta) + offset

    def _mean(self, eta: Array) -> tuple[Array, Array]:
        """The prediction and its derivative in η."""
        with np.errstate(all="ignore"):
            return self._link.inverse(eta), self._link.derivative(eta)

    def _padded(self, jacobian: Array) -> Array:
        others = len(self.params) - jacobian.shape[1]
        return np.pad(jacobian, ((0, 0), (0, others))) if others else jacobian

    def _predictions(self, rows: scenarios.NewRows, *, linear: bool = False, **options: Any) -> Estimate:
        X, offset, labels = rows.X, rows.offset, rows.labels
        require_memory(
            X.shape[0] * X.shape[1], "The errors of these predictions", "Use .fitted, or fewer rows."
        )
        eta = self._predictor(X, offset)
        predictors = self._derived(eta, self._padded(dense(X)), labels, title="Predictions", **options)
        if linear or self._link.name == "identity":
            return predictors
        return self._in_the_limit(predictors._with(self._mean(eta)[0], _scale=Scale.of(self._link.name, eta)))

    def _in_the_limit(self, predictions: Estimate) -> Estimate:
        """A prediction whose η runs off to infinity has no error, but it has a value: the bound that it nears."""
        if predictions._drift is None:
            return predictions
        scale = predictions._working
        settled = abs(scale.slope * scale.inner) < NEGLIGIBLE_PART  # doubling η would change it no more
        drift = replace(predictions._drift, settled=settled & (abs(scale.inner) > 1))
        return predictions._with(predictions._point, _drift=drift)

    def _average(self, X: Any, offset: Any, span: Any = 1.0) -> Array:
        """The mean of the predictions, each divided by its `span`, and then the gradient of that."""
        counts = self._sample.counts
        shares = (1 / X.shape[0] if counts is None else counts / counts.sum()) / np.broadcast_to(
            span, X.shape[0]
        )
        if not shares.all():
            counted = np.flatnonzero(shares)
            X, offset, shares = X[counted], offset[counted] if np.ndim(offset) else offset, shares[counted]
        value, slope = self._mean(self._predictor(X, offset))
        if not np.isfinite(value).all():
            raise InputError(f"The {self._link.name} link gives no prediction at some of these values.")
        return np.append(shares @ value, across(X, shares * slope))

    def _averages(self, names: Sequence[str], rows: Any, title: str) -> Estimate:
        table = np.array(list(rows))
        return self._derived(table[:, 0], self._padded(table[:, 1:]), names, title=title, notes=[_FIXED])

    def _statistics(self) -> list[tuple[str, str]]:
        """The model's lines in the display."""
        return []

    def _details(self) -> list[tuple[str, str]]:
        details = super()._details()
        with suppress(InputError):  # the estimates can be shown even if the data have since changed
            details += self._statistics()
        return details
