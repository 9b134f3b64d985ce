"""What the results of regressions share: fitted values, predictions and marginal effects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._keywords import checks_keywords, flag
from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.errors import InputError
from esteq.influence.root import require_unchanged
from esteq.limits import require_memory
from esteq.linalg.matrices import dense, times
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART
from esteq.models.base import ModelFit
from esteq.models.inputs.over_rows import by_row, predicts, summed
from esteq.models.inputs.sample import Sample
from esteq.models.prediction import scenarios
from esteq.models.prediction.averaging import Averaging
from esteq.results.derived.linearised import HELD_BY_DEFAULT, HELD_REGRESSORS
from esteq.results.estimate import Estimate
from esteq.results.scales.scale import Scale

if TYPE_CHECKING:
    from esteq._links import Link

Term = tuple[Any, Any, Any]  # a design, its offset, and the span by which their predictions are divided
Sum = tuple[str, list[Term]]  # a name, and the terms to add

_SAMPLED = "The errors are unconditional: they allow for the sampling of the regressors too."

_BY_ROW = "average_prediction with by= or unconditional=True, which is the default for a survey,"


class Regression(ModelFit):
    """A model in which the outcome follows a function of Xβ plus any offset. β leads the parameters."""

    def __init__(self, *arguments: Any, link: Link | None = None, **options: Any) -> None:
        from esteq._links import LINKS

        super().__init__(*arguments, **options)
        self._link = link or LINKS["identity"]

    @property
    def _beta(self) -> Array:
        return self._point[: self._sample.X.shape[1]]

    def exp(self) -> Estimate:
        """As for any estimate. A parameter that is no coefficient has no ratio, so its name says what it now is."""
        count = self._sample.X.shape[1]
        names = (*self.names[:count], *(f"exp({name})" for name in self.names[count:]))
        return super().exp()._replace(_labels=names)

    def _paired(self) -> Array:
        return np.eye(len(self.params))

    @property
    def _outcome(self) -> Array:
        return self._sample.y

    @property
    def _counting(self) -> Sample:
        """The sample in which only the rows of `nobs` count."""
        return self._sample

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
            A Series with the rows of the data gives each row its own value.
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
        points, title = scenarios.grid(self._sample, at), "Average predictions"
        if not self._is_unconditional(unconditional) and by is None:
            table, size = self._totals_at([point for _, point in points])
            means = self._averages(
                [name or "average" for name, _ in points], table / size, title, unconditional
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
        """A survey estimates its population's average, as R's `svypredmeans` does."""
        if unconditional is None:
            return self._covariance.is_design
        return flag(unconditional, "unconditional")

    @summed
    def _totals_at(self, points: Sequence[Mapping[str, Any]]) -> tuple[Array, Array]:
        """The `_totals` over all the rows at each point, and the total weight."""
        over = Averaging.of(self._sample)
        terms = ([(*scenarios.setting(self._sample, point), 1.0)] for point in points)
        return np.vstack([self._totals(term, over)[0] for term in terms]), over.totals(1.0)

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
        points = scenarios.grid(self._sample, at)
        differences = (
            (f"{name}, {where}" if len(points) > 1 else name, [(*high, span), (*low, -span)])
            for where, point in points
            for name, high, low, span in scenarios.contrasts(self._sample, variables, point)
        )
        return self._by_group(differences, by, unconditional, "Average marginal effects")

    def _by_group(self, sums: Iterable[Sum], by: Any, asked: bool | None, title: str) -> Estimate:
        """The mean of each sum of predictions, in each group."""
        over, unconditional = Averaging.of(self._sample, by), self._is_unconditional(asked)
        names, tables, by_row = [], [], []
        for name, terms in sums:
            names += [", ".join(filter(None, [name, group])) or "average" for group in over.groups.names]
            table, values = self._totals(terms, over)
            tables.append(table / over.totals(1.0))
            by_row += [values] if unconditional else []
        means = self._averages(names, np.vstack(tables), title, unconditional or asked)
        if not unconditional:
            return means
        means = over.with_sampling_error(self, means, by_row)
        return means._replace(_title=title, _notes=(_SAMPLED,))

    def _predictor(self, X: Any, offset: Any) -> Array:
        return times(X, self._beta) if offset is None else times(X, self._beta) + offset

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
        with np.errstate(all="ignore"):
            means = self._link.inverse(eta)
        return self._in_the_limit(predictors._with(means, _scale=Scale.of(self._link.name, eta)))

    def _in_the_limit(self, predictions: Estimate) -> Estimate:
        """A prediction whose η runs off to infinity has no error, but it has a value: the bound that it nears."""
        if predictions._drift is None:
            return predictions
        scale = predictions._working
        settled = abs(scale.slope * scale.inner) < NEGLIGIBLE_PART  # doubling η would change it no more
        drift = replace(predictions._drift, settled=settled & (abs(scale.inner) > 1))
        return predictions._with(predictions._point, _drift=drift)

    def _totals(self, terms: Sequence[Term], over: Averaging) -> tuple[Array, Array]:
        """For each group, the weighted total of a sum of predictions and then its gradient; and each row's sum."""
        values: Any = 0.0
        gradient: Any = 0.0
        for X, offset, span in terms:
            eta = self._predictor(X, offset)
            with np.errstate(all="ignore"):
                values = values + self._link.inverse(eta) / span
                slopes = np.where(np.isinf(eta), 0, self._link.derivative(eta)) / span
            gradient = gradient + self._gradient(X, slopes, over)
        if not np.isfinite(totals := over.totals(values)).all():
            raise InputError(f"The {self._link.name} link gives no prediction at some of these values.")
        return np.hstack([totals, gradient]), values

    def _gradient(self, X: Any, slopes: Array, over: Averaging) -> Array:
        """That of each group's total, from each row's derivative in its η."""
        return over.totals_times(slopes, X)

    def _averages(
        self, names: Sequence[str], table: Array, title: str, unconditional: bool | None
    ) -> Estimate:
        """With the error of the coefficients alone."""
        note = HELD_BY_DEFAULT if unconditional is None else HELD_REGRESSORS
        return self._derived(table[:, 0], self._padded(table[:, 1:]), names, title=title, notes=[note])

    def _statistics(self) -> list[tuple[str, str]]:
        """The model's lines in the display."""
        return []

    def _details(self) -> list[tuple[str, str]]:
        details = super()._details()
        with suppress(InputError):  # the estimates can be shown even if the data have since changed
            details += self._statistics()
        return details
