"""What follows from regressing the outcome and the instrumented regressors on the instruments.

If β is right, the excluded instruments have no coefficient in the regression of y − Xβ, however weak they are.
Anderson and Rubin's (1949) test asks that of a given β, and Hansen's J of the β that fits best.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._revival import recalling
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.weighting import plain_meat
from esteq.errors import CovarianceError, IdentificationError, InputError
from esteq.influence.root import influence_of, require_unchanged
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import dense, gram, inverse_root
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import regression_on
from esteq.models.regression.absorbed import estimated, pose_linear, within
from esteq.results.fit import Fit
from esteq.results.hypotheses.confidence_sets import TOLERANCE
from esteq.results.hypotheses.equations import FitEquations, score_df
from esteq.results.hypotheses.inversion import quadratic_set, searched_set
from esteq.results.hypotheses.nulls import require_testable
from esteq.results.hypotheses.restricted import Restricted
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.models.regression.iv_fit import IVFit

Score = Callable[[Array], tuple[Array, Array]]


def _mixed(mix: Array, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    """The sample and the data for regressing [y, X] @ mix on the instruments."""
    outcome = sample.X @ mix[1:]
    return regression_on(sample, "Z"), (mix[0] * sample.y + outcome, sample.designs["Z"].X)


def _solved(sample: Sample, mix: Array) -> tuple[Root, Any]:
    """The regression of [y, X] @ mix on the instruments and any effects, and its layout."""
    on_instruments, data = regression_on(sample, "Z"), _mixed(mix, sample.pilot)[1]
    problem = pose_linear(on_instruments, partial(_mixed, mix), on_instruments.names, data)[0]
    with recalling((), problem.start):  # any stored estimates of these names are the model's, and not these
        return problem.solve(), problem.layout


def first_slopes(sample: Sample, endogenous: list[int]) -> Array:
    """The coefficients of these columns of X on Z; any one solution, if nuisances are redundant."""
    return np.column_stack(
        [_solved(sample, mix)[0].params for mix in np.eye(1 + sample.X.shape[1])[1:][endogenous]]
    )


def _testable(root: Root, excluded: Sequence[int]) -> Array:
    """Rows that span the combinations of the excluded instruments' coefficients which are determined."""
    rows = np.eye(len(root.params))[excluded]
    if not root.undetermined:
        return rows
    redundant = np.vstack([found.directions for found in root.undetermined])[:, excluded]
    return SVD(redundant).null_space.T @ rows


def _unscaled(root: Root, rows: Array) -> Array:
    """The inverse of ZᵀWZ for the excluded instruments, once the exogenous regressors are partialled out."""
    contrasts = rows @ root.basis
    return contrasts @ np.asarray(influence_of(root).information()) @ contrasts.T


def auxiliary(covariance: Covariance) -> Covariance:
    """A fit's covariance, for another regression on its rows."""
    return Homoskedastic() if covariance.model_based else covariance


class ReducedForm(Fit):
    """The regression of [y, X] @ mix on the instruments. `rows @ params` are the excluded ones' coefficients."""

    rows: Array

    @classmethod
    def of(cls, fit: IVFit, mix: Array, covariance: Covariance, withhold: bool = False) -> ReducedForm:
        require_unchanged(fit._root)
        root, layout = _solved(fit._sample, mix)
        result = cls(root, layout, auxiliary(covariance), withhold=withhold)
        result.rows = _testable(root, fit._excluded)
        return result

    def _paired(self) -> Array:
        return np.eye(len(self.params))

    def coefficients(self) -> tuple[Array, Array]:
        """Those of the excluded instruments, and their covariance."""
        contrasts = self.rows @ self._contrast
        return self.rows @ self._point, contrasts @ self._variance.matrix @ contrasts.T

    def score(self) -> tuple[Array, Array]:
        """The same, with the covariance that they have if they are zero. The classical test does without that."""
        if self._covariance.model_based:
            return self.coefficients()
        null = Restricted(self, None).predicted(self.rows, -self.rows @ self._point, self._point)
        return FitEquations(self).score(null, self.rows)

    def require_testable(self, variance: Array) -> None:
        if len(self.rows) > self._variance.rank or Bread(variance).is_singular:
            raise CovarianceError(
                f"The {len(self.rows)} excluded instruments cannot be tested together: their covariance "
                f"({self._variance.description}) is singular. Use fewer, or a finer clustering."
            )

    def critical(self, level: float, count: int) -> float:
        """That of a quadratic form in so many restrictions."""
        from scipy.special import chdtri, fdtri

        df = self._variance.df if self._covariance.model_based else score_df(self)
        return float(chdtri(count, 1 - level) if np.isinf(df) else count * fdtri(count, df, level))


def regressor(fit: IVFit, place: int) -> Array:
    """The mix that is one column of X."""
    return np.eye(1 + len(fit.params))[1 + place]


def _residual(fit: IVFit) -> Array:
    return np.append(1, -fit._point)


def effective_f(fit: IVFit) -> float:
    first = ReducedForm.of(fit, regressor(fit, fit._endogenous[0]), fit._covariance)
    (slopes, variance), spread = first.coefficients(), Bread(_unscaled(first._root, first.rows))
    with np.errstate(divide="ignore"):
        return float(slopes @ spread.solve(slopes) / np.trace(spread.solve(variance)))


def _of_residuals(fit: IVFit, covariance: Covariance) -> tuple[ReducedForm, int]:
    """Their regression on the instruments, and the number of surplus instruments."""
    form = ReducedForm.of(fit, _residual(fit), covariance)
    if (surplus := len(form.rows) - len(fit._endogenous)) < 1:
        raise InputError("The model has no more instruments than it needs, so there is nothing to test.")
    return form, surplus


def sargan(fit: IVFit) -> tuple[float, int]:
    """n times the share of the residuals' squares that the instruments explain, and its degrees of freedom."""
    form, surplus = _of_residuals(fit, Homoskedastic())
    explained = _form(form.rows @ form._point, _unscaled(form._root, form.rows))
    return fit.nobs * explained / (fit.sigma2 * (fit.nobs - estimated(fit._root))), surplus


def hansens_j(fit: IVFit) -> tuple[float, int]:
    """The minimum of two-step GMM, whose weights are from this fit's residuals, and its degrees of freedom."""
    form, surplus = _of_residuals(fit, plain_meat(fit._covariance))
    gaps, variance = form.score()
    form.require_testable(variance)
    whiten = inverse_root(variance).T
    axes = np.linalg.qr(whiten @ form.rows @ fit._first.slopes, "complete")[0][:, len(fit._endogenous) :]
    return float(((whiten @ gaps @ axes) ** 2).sum()), surplus


def _form(gaps: Array, variance: Array) -> float:
    return float(abs(gaps @ Bread(variance).solve(gaps)))


def _polarised(score: Score, count: int) -> tuple[Array, Array]:
    """G and V such that `score(a)` is Ga and Σ aᵢaⱼV[i, j]."""
    axes = np.eye(count)
    gaps, own = map(np.array, zip(*map(score, axes), strict=True))
    variances = axes[:, :, None, None] * own
    for i, j in combinations(range(count), 2):
        variances[i, j] = variances[j, i] = (score(axes[i] + axes[j])[1] - own[i] - own[j]) / 2
    probe = np.cos(np.arange(count))
    misses = score(probe)[1] - np.einsum("i,j,ijkl", probe, probe, variances)
    size = np.sqrt(own.sum(axis=0).diagonal())
    if (abs(misses) > NEGLIGIBLE_PART * np.outer(size, size)).any():
        raise CovarianceError(
            "With several instrumented regressors, this set needs a covariance that does not adapt to the data. "
            "Give HAC its lags, or Cluster clip=False."
        )
    return gaps.T, variances


def _least(gaps: Array, variances: Array, z: float) -> float:
    """The least statistic over the other instrumented regressors' coefficients, infinite ones included."""
    from scipy.linalg import eigh
    from scipy.optimize import minimize

    mixes = np.delete(np.eye(len(variances)), 1, axis=1)
    mixes[1, 0] = z
    gaps, variances = gaps @ mixes, np.einsum("ia,jb,ijkl->abkl", mixes, mixes, variances)
    # With errors of constant variance the least is LIML's eigenvalue, whose vector is the start.
    typical = Bread(np.einsum("iikl", variances / np.einsum("iikk->i", variances)[:, None, None, None]))
    explained, unexplained = gaps.T @ typical.solve(gaps), np.einsum("lk,ijkl", typical.inverse, variances)
    axes = eigh(explained, explained + unexplained)[1]  # which exist even if some mix is fitted exactly

    def statistic(moves: Array) -> float:
        mix = axes @ np.append(1, moves)
        return _form(gaps @ mix, np.einsum("i,j,ijkl", mix, mix, variances))

    return float(minimize(statistic, np.zeros(len(axes) - 1)).fun)


def anderson_rubin_set(fit: IVFit, place: int, level: float) -> Array:
    """With several instrumented regressors it is the subset test of Guggenberger et al. (2012)."""
    places = [place, *(other for other in fit._endogenous if other != place)]
    se = require_testable(fit, np.eye(len(fit.params))[places], fit.names[place], wald=False)
    mixes = np.column_stack(
        [_residual(fit), *(-error * regressor(fit, at) for error, at in zip(se, places, strict=True))]
    )
    covariance = fit._covariance if fit._variance.replicates is None else plain_meat(fit._covariance)
    form = ReducedForm.of(fit, mixes[:, 0], covariance)
    form.require_testable(form.score()[1])
    critical = form.critical(level, len(form.rows) - len(places) + 1)

    def score(mix: Array) -> tuple[Array, Array]:
        return (ReducedForm.of(fit, mixes @ mix, covariance) if mix[1:].any() else form).score()

    def along(z: float) -> tuple[Array, Array]:
        return score(np.array([1, z]))

    if len(places) > 1:
        pieces = searched_set(
            partial(_least, *_polarised(score, 1 + len(places))), critical, TOLERANCE
        ).pieces
    elif (closed := quadratic_set(along, critical)) is None:
        pieces = searched_set(lambda z: _form(*along(z)), critical, TOLERANCE).pieces
    else:
        pieces = closed
    return fit._point[place] + se[0] * np.array(pieces).reshape(-1, 2)


def liml_kappa(sample: Sample, endogenous: Sequence[int], excluded: Sequence[int]) -> float:
    """The least ratio of a mix's squared residuals without the excluded instruments to those with them."""
    from scipy.linalg import eigvalsh

    sample.require_all_rows("LIML")
    mixes = np.eye(1 + sample.X.shape[1])[[0, *(1 + place for place in endogenous)]]
    roots = [_solved(sample, mix)[0] for mix in mixes]
    slopes, rows = np.column_stack([root.params for root in roots]), _testable(roots[0], excluded)
    if len(rows) == len(endogenous):
        return 1.0
    residuals = np.column_stack([sample.y, dense(sample.X[:, endogenous])]) - sample.designs["Z"].X @ slopes
    unexplained = gram(within(sample, np.where(sample.mass[:, None] > 0, residuals, 0)), sample.counts)
    explained = (rows @ slopes).T @ Bread(_unscaled(roots[0], rows)).solve(rows @ slopes)
    try:  # this ratio is finite even where the instruments fit some mix exactly
        return float(1 / eigvalsh(unexplained, unexplained + explained)[-1])
    except np.linalg.LinAlgError:
        raise IdentificationError(
            "The regressors fit the outcome exactly, so LIML is not defined. Use 2SLS."
        ) from None


def error_variance(sample: Sample, root: Root) -> float:
    """σ̂², by which `ModelBased` multiplies the inverse of the bread."""
    require_unchanged(root)
    residuals = within(sample, np.where(sample.mass > 0, sample.y - sample.X @ root.params, 0))
    return sample.total(residuals**2) / (root.nobs - estimated(root))
