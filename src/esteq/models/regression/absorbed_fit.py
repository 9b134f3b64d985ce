"""What absorbed effects change in a regression's result: fitted values, predictions and their averages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.effects.averages import AverageInfluence, through_effects
from esteq.effects.result import Absorbed, effects_of
from esteq.errors import CovarianceError, InputError, listing
from esteq.linalg.matrices import times
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.models.inputs.absorb_keyword import ABSORB, to_absorb
from esteq.models.inputs.sample import Sample
from esteq.models.prediction.averaging import Averaging
from esteq.models.prediction.result import Regression
from esteq.models.prediction.scenarios import NewRows, grid, to_predict
from esteq.models.regression.absorbed import fitted_effect, slopes_of
from esteq.results.estimate import Estimate
from esteq.results.kinds.from_influence import InfluenceEstimate
from esteq.results.kinds.sampled import sampled_of
from esteq.results.selection import one_array

_ONE_ROW = (
    "A prediction includes the effects of its own levels, which rest on too few rows to have a valid error. "
    "Use average_prediction or marginal_effects; or, if each level has many rows, write C(name) as a regressor."
)


class AbsorbedFit(Regression):
    """A regression with absorbed effects. Singletons and separated rows keep their places, and fit exactly."""

    def __init__(
        self, root: Any, layout: Any, sample: Sample, psi: Any, data: Any, model: Any, **options: Any
    ) -> None:
        super().__init__(root, one_array((layout.size,)), sample, psi, data, model, **options)

    @property
    def _levels(self) -> Absorbed:
        found = effects_of(self._root)
        assert found is not None
        return found

    @cached_property
    def _counting(self) -> Sample:
        """The sample in which singletons and separated rows do not count."""
        sample = self._sample
        sample.require_all_rows("This statistic of a model with absorbed effects")
        if (kept := self._root.system.data.kept) is None:
            return sample
        freq = np.zeros(sample.rows.n)
        freq[kept] = 1 if sample.freq is None else sample.freq[kept]
        return replace(sample, freq=freq)

    @cached_property
    def _effect(self) -> Any:
        return fitted_effect(self._root, self._sample, lambda rows: self._link.link(self._outcome[rows]))

    @cached_property
    def fitted(self) -> Array:
        """The prediction for each row used, effects included, on the scale of the outcome."""
        self._sample.require_all_rows("A fitted value with absorbed effects")
        return super().fitted

    @cached_property
    def residuals(self) -> Array:
        """The outcome less `fitted`, for each row used."""
        return read_only(-self.fitted + self._outcome)

    def _predictor(self, X: Any, offset: Any) -> Array:
        """For the fit's own rows."""
        return super()._predictor(X, offset) + self._effect

    @checks_keywords
    def predict(
        self, new: Any = None, *, absorb: Any = None, offset: Any = None, linear: bool = False
    ) -> Estimate:
        """A prediction for each row, effects included. It has no error, as the effect of one level has none.

        Parameters
        ----------
        new : frame or matrix, optional
            A frame if the model has a formula, and otherwise rows of X. By default, the rows used.
        absorb : columns, optional
            The labels of the new rows, where the model's `absorb=` gave values and not names.
        offset : column or number, optional
            That of the new rows, where the model's was not taken from the frame.
        linear : bool
            Predict the sum of Xβ, the effects and the offset, not the outcome.

        Examples
        --------
        >>> import esteq
        >>> data = {"y": [1, 2, 4, 7, 3, 9], "x": [0, 1, 2, 3, 1, 4], "firm": list("aaabbb")}
        >>> esteq.ols("y ~ x | firm", data).predict({"x": [2], "firm": ["b"]}).params.round(4)
        array([5.1])
        """
        sample = self._sample
        sample.require_all_rows("predict with absorbed effects")
        if new is None and absorb is not None:
            raise InputError("absorb= gives the labels of new rows. Pass those rows too.")
        rows = to_predict(sample, new, offset)
        effect = self._effect if new is None else self._new_effect(rows, absorb)
        eta = super()._predictor(rows.X, rows.offset) + effect
        with np.errstate(all="ignore"):
            values = eta if linear else self._link.inverse(eta)
        flat = one_array(values.shape)
        return self._with(
            values, _contrast=np.zeros((len(values), 0)), _errors=_ONE_ROW, _layout=flat, _labels=rows.labels,
            _title="Predictions", _scale=None, _drift=None, _derived_from=None,
        )  # fmt: skip

    def _given_labels(self, absorb: Any) -> dict[str, Any]:
        """The new rows' labels for each factor that the model got as values: by name, or else in order."""
        keys = [key for key, factor in self._sample.absorbed.items() if factor.term is None]
        texts, given = to_absorb(absorb)
        if texts or len(given) != len(keys):
            needed = (
                f"the labels of {listing(keys)}, in that order" if keys else "nothing: the frame has them all"
            )
            raise InputError(f"For these new rows, absorb= must give {needed}.")
        named = {role.removeprefix(ABSORB): column for role, column in given.items()}
        return named if named.keys() == set(keys) else dict(zip(keys, given.values(), strict=True))

    def _new_levels(self, selection: Any, absorb: Any) -> tuple[list[Array], dict[str, Array]]:
        """For each factor, the numbers of the new rows' levels; and the columns that effects multiply."""
        given, codes, slopes = self._given_labels(absorb), [], {}
        for key, factor in self._sample.absorbed.items():
            if (term := factor.term) is None:
                labels: Any = [selection.align(given[key], f"the labels of {key!r}", labels=True)]
            else:
                evaluated = selection.evaluated(term.factors)
                evaluated.require_finite()
                labels = term.labels_in(evaluated)
                if term.slope is not None:
                    slopes[key] = evaluated.numbers(term.slope)
            codes.append(self._levels.codes(key, *labels))
        return codes, slopes

    def _new_effect(self, rows: NewRows, absorb: Any) -> Array:
        """The sum of each new row's effects; NaN if its prediction moves along a direction that the fit leaves open."""
        found, (codes, slopes) = self._levels, self._new_levels(rows.selection, absorb)
        total = found.total(codes, slopes)
        if (unknown := np.isnan(total) | ~(np.isinf(total) | found.is_determined(codes, slopes))).any():
            raise InputError(
                f"The data do not determine the sum of the effects in {unknown.sum():,} of the new rows, first "
                f"at position {unknown.argmax()}: no chain of rows in the fit links its levels, or their effects "
                "are infinite with opposite signs. Leave such rows out."
            )
        if self._drift is None:
            return total
        moves, parts = self._drift.moves[: rows.X.shape[1]], found.responses(self._drift.moves, codes, slopes)
        change = times(rows.X, moves) + parts.sum(axis=0).T
        size = times(abs(rows.X), abs(moves)) + abs(parts).sum(axis=0).T
        return np.where((abs(change) > NEGLIGIBLE_PART * size.max(axis=0)).any(axis=1), np.nan, total)

    # Averages over the fit's rows.

    def _require_apart(self, names: Iterable[str]) -> None:
        if shared := [name for name in names if name in self._in_effects]:
            raise InputError(
                f"The absorbed effects depend on {listing(shared)}, so it cannot be set to other values here. "
                "Use predict on a frame with those values."
            )

    @property
    def _in_effects(self) -> set[str]:
        return {
            name for f in self._sample.absorbed.values() if f.term is not None for name in f.term.variables
        }

    @checks_keywords
    def average_prediction(
        self, at: Mapping[str, Any] | None = None, *, by: Any = None, unconditional: bool | None = None
    ) -> Estimate:
        """As without effects. Each row keeps its own, and singletons and separated rows count."""
        self._sample.require_all_rows("average_prediction with absorbed effects")
        self._require_apart(grid(self._sample, at)[0][1])
        return super().average_prediction(at, by=by, unconditional=unconditional)

    @checks_keywords
    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        by: Any = None,
        unconditional: bool | None = None,
    ) -> Estimate:
        """As without effects, for the variables that no effect depends on. Each row keeps its own effects."""
        encoding = self._sample.designs["X"].encoding
        if variables is None and encoding is not None:
            variables = [name for name in encoding.regressors if name not in self._in_effects]
        names = [variables] if isinstance(variables, str) else list(variables or ())
        self._require_apart([*names, *grid(self._sample, at)[0][1]])
        effects = super().marginal_effects(variables, at=at, by=by, unconditional=unconditional)
        if encoding is None or not (fixed := [name for name in names if self._is_absorbed(name)]):
            return effects
        note = (
            f"The effects absorb the main effect of {listing(fixed)}, which the data then cannot tell. What is "
            "shown is only the part that acts through interactions."
        )
        return effects._replace(_notes=(*effects._notes, note))

    def _is_absorbed(self, name: str) -> bool:
        """Whether a variable of the formula is constant within the levels of some factor."""
        column: Any = self._sample.selection.align(name, name)
        values = np.asarray(getattr(column, "codes", column))[:, None]
        factors = (factor.effects.groups for factor in self._sample.absorbed.values() if factor.slope is None)
        return not all(groups.differs_within(values).any() for groups in factors)

    def _gradient(self, X: Any, slopes: Array, over: Averaging) -> Array:
        """That in β, followed by the derivative in each row's effect."""
        return np.hstack([super()._gradient(X, slopes, over), over.by_row(slopes)])

    def _averages(
        self, names: Sequence[str], table: Array, title: str, unconditional: bool | None
    ) -> Estimate:
        """The delta method, in which the effects move with the coefficients and have errors of their own."""
        table, by_row = np.hsplit(table, [1 + self._sample.X.shape[1]])
        if not by_row.any():
            return super()._averages(names, table, title, unconditional)
        gradients, own = through_effects(self._levels.state, by_row.T, slopes_of(self._sample))
        averages = super()._averages(
            names, np.hstack([table[:, :1], self._padded(table[:, 1:]) + gradients]), title, unconditional
        )
        return averages if isinstance(self._errors, str) else self._with_own_error(averages, own)

    def _with_own_error(self, averages: Estimate, own: Array) -> Estimate:
        """Averages whose errors are so far those of β alone, with the effects' `own` influence of each row."""
        influence = AverageInfluence(self._influence, own, self._levels.state.equations.factors)
        drift = averages._drift
        zeros = influence.params
        drift = drift and replace(drift, spread=np.sqrt(influence.plain.diagonal()))
        origin = InfluenceEstimate._of(
            params=zeros, _point=zeros, _contrast=influence.basis, _layout=one_array(zeros.shape), _labels=None,
            _drift=drift and drift.following(np.zeros((len(zeros), len(drift.causes)))), _influence=influence,
            _sampled=sampled_of(self), _covariance=self._covariance, _declared=self._declared,
            _stored_df=self._residual_df,
        )  # fmt: skip
        try:
            origin = origin._under(self._covariance, self._variance.withhold)
        except CovarianceError as error:
            origin = origin._replace(_errors=str(error))
        contrast = np.hstack([averages._contrast, np.eye(own.shape[1])]) @ influence.basis
        return averages._replace(
            _contrast=contrast, _drift=drift, _errors=origin._errors, _derived_from=origin
        )
