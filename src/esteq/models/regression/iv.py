"""Two-stage least squares."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from esteq._revival import recalling
from esteq._types import Array
from esteq.cov.options import one_of
from esteq.data.arrays import is_sparse
from esteq.data.formula.bars import with_instruments
from esteq.errors import IdentificationError, InputError, listing
from esteq.linalg.matrices import dense, gram, inverse_root, scale_rows
from esteq.models.columns import take_each
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import conditioned, regress, stable_inverse_root
from esteq.models.regression.absorbed import pose_linear
from esteq.models.regression.absorbed_fit import AbsorbedFit
from esteq.models.regression.iv_fit import FirstStage, IVFit
from esteq.models.regression.reduced_form import first_slopes

_SAME_SUM = 1e-9  # relative; cross-products that are this close mark two columns for comparison
_SAME_VALUE = 1e-14  # relative; the rounding in two ways of computing one column


class AbsorbedIVFit(AbsorbedFit, IVFit):
    """The result of `iv` with absorbed effects, which its auxiliary regressions absorb too."""


def _alike(sample: Sample) -> Array:
    """The pairs of a column of X and one of Z that may be equal, as they are in a weighted sum of the rows."""
    X, Z = take_each(sample.counted, sample.X, sample.designs["Z"].X)
    probe = np.sqrt(np.arange(1.0, X.shape[0] + 1))
    of_X, of_Z = probe @ X, probe @ Z
    return np.argwhere(abs(of_X[:, None] - of_Z) <= _SAME_SUM * abs(of_Z))


def _differ(pairs: Array, sample: Sample) -> Array:
    """For each of the pairs, 1 if its columns differ."""
    X, Z = take_each(sample.counted, sample.X, sample.designs["Z"].X)
    if is_sparse(X) and is_sparse(Z):  # of which each column alone would take a pass over all
        X, Z = X[:, pairs[:, 0]], Z[:, pairs[:, 1]]
        return ((abs(X - Z) > _SAME_VALUE * abs(Z)).sum(axis=0) > 0).astype(int)
    columns = ((dense(X[:, i : i + 1]), dense(Z[:, j : j + 1])) for i, j in pairs.tolist())
    return np.array([not ((x == z).all() or np.allclose(x, z, _SAME_VALUE, 0)) for x, z in columns], int)


def _products(back: Array | None, pairs: Array, sample: Sample) -> tuple[Array, Array, Array]:
    """ZᵀWZ and ZᵀWX with Z in the columns `back`, and which of the `pairs` differ."""
    sample.require_finite()
    X, Z, counts = take_each(sample.counted, sample.X, sample.designs["Z"].X, sample.counts)
    Z = Z if back is None else Z @ back
    return gram(Z, counts), dense(scale_rows(Z, counts).T @ X), _differ(pairs, sample)


def _first_stage(sample: Sample) -> FirstStage:
    with np.errstate(invalid="ignore"):  # gaps are refused below
        pairs = _alike(sample)
    squares, products, differ = sample.map_reduce(partial(_products, None, pairs))
    endogenous, excluded = _roles(sample, pairs[differ == 0])
    if sample.absorbed:  # the fitted values leave out the effects, as those of the second stage span them
        return FirstStage(endogenous, excluded, first_slopes(sample, endogenous), None)
    back = None
    if (half := stable_inverse_root(squares)) is None or sample.nobs <= len(squares):
        back = conditioned(sample, "Z").back
        squares, products, _ = sample.map_reduce(partial(_products, back, pairs[:0]))
        half = inverse_root(squares)
    whitened = half.T @ products
    slopes = half @ whitened[:, endogenous]
    return FirstStage(endogenous, excluded, slopes if back is None else back @ slopes, whitened.T @ whitened)


def _roles(sample: Sample, same: Array) -> tuple[list[int], list[int]]:
    """The columns of X that are not in Z, and the columns of Z that are not in X."""
    endogenous, excluded = (
        sorted(set(range(sample.designs[role].X.shape[1])).difference(shared))
        for role, shared in zip("XZ", same.T.tolist(), strict=True)
    )
    if len(excluded) < len(endogenous):
        raise IdentificationError(
            f"{listing(sample.names[place] for place in endogenous)} need at least {len(endogenous)} excluded "
            f"instruments, and there are {len(excluded)}. The instruments must also list every exogenous "
            "regressor, as in 'y ~ x + d | x + z'."
        )
    if not endogenous:
        raise InputError("Every regressor is among the instruments, so none is instrumented. Use esteq.ols.")
    return endogenous, excluded


def _both_stages(sample: Sample, first: FirstStage, times: Array) -> Array:
    """The estimates when each row counts so many `times` more."""
    sample = replace(sample, weights=times if sample.weights is None else times * sample.weights)
    if sample.absorbed or first.kappa is not None:
        first = first._replace(slopes=first_slopes(sample, first.endogenous))
        first = first if first.kappa is None else first.for_liml(sample)
        with recalling((), times):  # any stored estimates are those of all the rows
            return pose_linear(sample, first.arguments, sample.names)[0].solve().estimates
    rows = conditioned(sample, "Z")
    slopes = rows.back @ regress(rows.take(dense(sample.X[:, first.endogenous])), rows.X, rows.counts)
    _, (y, _, projected) = first._replace(slopes=slopes).arguments(sample)
    rows = conditioned(sample.with_design(X=projected))
    return rows.unique(rows.back @ regress(rows.take(y), rows.X, rows.counts))


@model_entry
def iv(
    y: Any,
    X: Any,
    Z: Any = None,
    *,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    absorb: Any = None,
    method: str = "2sls",
    **shared: Unpack[Shared],
) -> IVFit:
    r"""Two-stage least squares: $\psi = \hat x\,(y - x^\top\beta)$, with X̂ the projection of X on Z.

    Parameters
    ----------
    y, X, Z
        A formula and a frame, as in `"y ~ x + d | x + z"` or `"y ~ x + [d ~ z]"`, where z is an instrument
        for d; or the outcome, the regressors and the instruments, exogenous regressors included.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`, and with a formula they may name columns. `cov="model"` is σ̂²(X̂ᵀX̂)⁻¹.
    absorb : names or columns, optional
        Factors whose effects both stages absorb. They may also follow the bracket form, as in
        `"y ~ x + [d ~ z] | firm"`, or be written as in fixest: `"y ~ x | firm | d ~ z"`.
    method : {"2sls", "liml"}
        Limited-information maximum likelihood is less biased with many or weak instruments. It has
        (1 − κ)X + κX̂ in place of X̂.

    Examples
    --------
    >>> data = {"y": [1, 2, 4, 7, 3, 9], "d": [0, 1, 1, 3, 2, 4], "z": [0, 0, 0, 1, 1, 1]}
    >>> iv("y ~ d | z", data).params.round(4)
    array([1.1905, 1.7143])
    """
    sample = read(
        y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, designs={"Z": Z}, absorb=absorb,
        bars=with_instruments, **shared,
    )  # fmt: skip
    if "Z" not in sample.designs:
        raise InputError("iv needs instruments: write 'y ~ x + d | x + z', or pass the matrix Z after X.")
    first, title = _first_stage(sample), "Two-stage least squares"
    if one_of(method, "method", ("2sls", "liml")) == "liml":
        first, title = first.for_liml(sample), "Limited-information maximum likelihood"
    problem, psi, data = pose_linear(sample, first.arguments, sample.names)
    root = replace(problem.solve(), refit=partial(_both_stages, sample, first))
    result = AbsorbedIVFit if sample.absorbed else IVFit
    return result(
        root, problem.layout, sample, psi, data, first.classical(sample, root), title=title, first=first
    )
