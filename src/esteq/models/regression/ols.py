"""Least squares: ordinary, weighted, generalised and ridge."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, Unpack

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.homoskedastic import PRECISIONS, Homoskedastic
from esteq.cov.model import ModelBased
from esteq.data.formula.bars import with_effects
from esteq.errors import InputError
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.sample import Form, Sample
from esteq.models.least_squares import constant_column
from esteq.models.regression import gls
from esteq.models.regression.absorbed import pose_linear
from esteq.models.regression.ols_fit import AbsorbedOLSFit, OLSFit, residual_squares
from esteq.solve.root import Root


def _arguments(sample: Sample) -> tuple[Sample, tuple[Any, Any]]:
    return sample, (sample.y if sample.offset is None else sample.y - sample.offset, sample.X)


def _classical(root: Root, sample: Sample, y: Array, X: Any) -> Covariance:
    if root.system.precise:  # the same matrix, at the cost of a pass that never squares the design
        return Homoskedastic()
    df = root.nobs - root.k
    notes = () if sample.weights is None else (PRECISIONS,)
    description = "constant error variance, σ̂²(XᵀX)⁻¹ with σ̂² = RSS/(n−k)"
    return ModelBased(lambda root: sample.sum_at(root, residual_squares, y, X) / df, description, df, notes)


def _ridge(sample: Sample, penalty: Any) -> Callable[..., Any]:
    """ψ for the penalty λ|β|², shared among the rows. A constant column goes free."""
    width = sample.X.shape[1]
    if not (isinstance(penalty, Real) or np.shape(penalty) == (width,)) or not np.all(
        np.isfinite(penalty) & (np.asarray(penalty) >= 0)
    ):
        raise InputError(f"ridge must be a number of zero or more, or {width} of them; got {penalty!r}.")
    share = np.full(width, penalty, float) / sample.total_mass
    if isinstance(penalty, Real) and (constant := constant_column(sample.X)):
        share[constant[0]] = 0

    def psi(y: Any, X: Any, beta: Any) -> Any:
        return X * (y - X @ beta)[:, None] - share * beta

    return psi


def _whitening(sample: Sample, sigma: Any, ar1: Any) -> tuple[gls.Whiten, float | None, str]:
    """The whitening, the autocorrelation, and a note."""
    if sample.counts is not None or (sigma is not None and ar1 is not None):
        raise InputError(
            "sigma and ar1 each give the errors' whole covariance. Use one, without weights or freq."
        )
    sample.require_finite()
    if sigma is not None:
        return gls.known(sample, sigma), None, "The rows were whitened by the given error covariance."
    series = gls.series_of(sample)
    estimated = isinstance(ar1, str) and ar1 == "estimate"
    rho = gls.autocorrelation(sample, series) if estimated else ar1
    whiten = gls.autoregressive(sample, series, rho)
    how = "estimated by iteration and then taken as known" if estimated else "as given"
    rows = "The rows of each cluster" if series.any() else "The rows"
    return whiten, float(rho), f"{rows} were whitened for AR(1) errors with correlation {rho:.4g}, {how}."


@model_entry
def ols(
    y: Any,
    X: Any,
    *,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    absorb: Any = None,
    offset: Any = None,
    sigma: Any = None,
    ar1: float | str | None = None,
    ridge: Any = None,
    **shared: Unpack[Shared],
) -> OLSFit:
    r"""Least squares: $\psi = x\,(y - x^\top\beta)$.

    Parameters
    ----------
    y, X
        A formula and a frame; or the outcome and a design matrix, which is used as given.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`, and with a formula they may name columns. `cov="model"` is σ̂²(XᵀWX)⁻¹.
    absorb : names or columns, optional
        Factors whose effects are absorbed, as are those after a bar: `"y ~ x | firm + region:year"`.
    offset : column, optional
        A term whose coefficient is 1.
    sigma : array, optional
        The errors' covariance up to a factor, (n, n) or its diagonal: generalised least squares.
    ar1 : float or "estimate", optional
        The correlation between the errors of successive rows, which must be in time order. Each cluster is a
        series of its own.
    ridge : float or array, optional
        λ in RSS + λ|β|². One number spares the intercept; an array has a value for each coefficient.

    Examples
    --------
    >>> fit = ols("y ~ x", {"y": [1, 2, 4, 7], "x": [0, 1, 2, 3]})
    >>> fit.params.round(4), fit.se.round(4), round(fit.r2, 4)
    (array([0.5, 2. ]), array([0.4183, 0.2236]), 0.9524)
    """
    from esteq.equations import linear

    row_wise = sigma is None and ar1 is None
    sample = read(
        y, X, Form(takes_offset=True), weights=weights, freq=freq, cluster=cluster, cov=cov, offset=offset,
        absorb=absorb, bars=with_effects, on_disk=row_wise,
        why_not_dask=None if row_wise else "sigma and ar1 mix each row with others", **shared,
    )  # fmt: skip
    penalised = ridge is not None and bool(np.any(ridge))
    if sample.absorbed:
        if penalised or not row_wise:
            raise InputError(
                "sigma, ar1 and ridge cannot be combined with absorbed effects. Write C(name) among the regressors."
            )
        problem, psi, data = pose_linear(sample, _arguments, sample.names)
        return AbsorbedOLSFit(
            problem.solve(), problem.layout, sample, psi, data, Homoskedastic(), title="Least squares"
        )
    _, (y, X) = _arguments(sample)
    psi, title, notes, ones, rho = linear.ols, "Least squares", [], None, None
    if not row_wise:
        whiten, rho, note = _whitening(sample, sigma, ar1)
        (y, ones), X = whiten(np.column_stack([y, np.ones(len(y))])).T.copy(), whiten(X)
        title, notes = "Generalised least squares", [note]
    if penalised:
        psi, title = _ridge(sample, ridge), "Ridge regression"
        notes.append("The intervals cover the penalised coefficients, which are shrunk towards zero.")
    problem = sample.pose_by_part(psi, _arguments, np.zeros(X.shape[1]), sample.names, made=(y, X))
    root = problem.solve()
    model = None if penalised else _classical(root, sample, y, X)
    return OLSFit(
        root, problem.layout, sample, psi, (y, X), model,
        title=title, notes=notes, ones=ones, rho=rho, ridge=penalised,
    )  # fmt: skip
