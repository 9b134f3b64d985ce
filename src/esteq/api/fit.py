"""Solve a user's estimating equations, or take the solution from elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq.api.keywords import entry_point
from esteq.api.options import Bounds, Fixed, Keys
from esteq.api.problem import Problem, pose
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.errors import InputError
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit


@entry_point
def fit(
    psi: Callable[..., Any],
    *data: Any,
    init: Any,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    influence_rows: bool = False,
    given: Mapping[str, Estimate] | None = None,
    units: Any = None,
) -> Fit:
    r"""Solve $\sum_i \psi_i(\beta) = 0$ and report the sandwich $A^{-1} B A^{-\top} / n$.

    Parameters
    ----------
    psi
        `psi(*data, beta)` in plain NumPy, with one row for each independent unit. It returns an (n, p) or
        (p, n) array, a vector for one parameter, or a tuple, list or dict of blocks.
    *data
        Arrays, or pandas, polars or pyarrow columns and frames. With none, `psi` is a function of `beta` alone.
    init
        The start: a number, a sequence, a Series, or a dict of those. `psi` gets floats in that structure.
    names
        One for each parameter. By default they come from `init` and from the labels of the columns.
    weights
        Sampling weights, which multiply each row of `psi`.
    freq
        Whole numbers: how many times each row stands for itself.
    cluster
        Labels of groups of dependent rows; short for `cov=esteq.cov.Cluster(cluster)`.
    cov
        The name of a covariance, or one from `esteq.cov`. The default is `"HC0"`.
    fixed
        Parameters to hold: names, which keep their `init`, or a dict from names to values. The equations that
        belong to them are left out: those under the same key of a dict, or those that the structure of `psi` implies.
    bounds
        `(low, high)` by name, with None for no limit. The search stays inside, and a solution on a bound
        is refused.
    max_iter
        The most steps that each of the solver's methods may take. It also turns off their shortcuts.
    nuisance
        Names, keys of `init` or positions of parameters that may be redundant, not unique or infinite. Such a
        parameter is NaN, with its cause, and whatever does not depend on it is reported as in the limit.
    withhold
        False gives the textbook standard error even where too few units stand behind it, marked in the display.
    influence_rows
        Your word that each row of `psi` is its unit's whole influence, although it depends on other rows.
    given
        Earlier estimates by name, which `psi` gets beside the keys of `init`. Their error is carried through.
    units
        Which of their rows are the same units as these, as for `stack`. A dict has one further key, for these rows.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> def moments(y, t):
    ...     return {"mean": y - t["mean"], "variance": (y - t["mean"]) ** 2 - t["variance"]}
    >>> result = esteq.fit(moments, np.array([1, 2, 4, 7]), init={"mean": 0, "variance": 1})
    >>> result.params, result.se.round(4)
    (array([3.5 , 5.25]), array([1.1456, 2.2913]))
    """
    # `entry_point` has dealt with `given` and `units`.
    covariance = choose(cov, cluster)
    problem = pose(
        psi, data, init, names=names, weights=weights, freq=freq, fixed=fixed, bounds=bounds, max_iter=max_iter,
        nuisance=nuisance, influence_rows=influence_rows, sums=True,
    )  # fmt: skip
    root = problem.solve()
    result = Fit(root, problem.layout, covariance, withhold=withhold)
    if root.nobs <= root.k and not root.withheld and np.isnan(result.se).all():
        raise InputError(
            f"There are {root.nobs} rows with weight and {root.k} parameters, and the fit is exact: with no more "
            "rows than parameters, no error can be estimated. Use more data or a smaller model."
        )
    return result


@entry_point
def sandwich(
    psi: Callable[..., Any],
    *data: Any,
    at: Any,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    fixed: Fixed | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    influence_rows: bool = False,
) -> Fit:
    """The result of `fit` at estimates from elsewhere.

    `at` has any form that `init` may have. It is refused unless each estimate is within a tenth of a standard
    error of the root. The other arguments are those of `fit`.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> esteq.sandwich(lambda y, mean: y - mean, np.array([1, 2, 4, 7]), at=3.5).se.round(4)
    array([1.1456])
    """
    covariance = choose(cov, cluster)
    problem = pose(
        psi, data, at, names=names, weights=weights, freq=freq, fixed=fixed, nuisance=nuisance,
        influence_rows=influence_rows, sums=True,
    )  # fmt: skip
    root = problem.solve(Problem.accept)
    return Fit(root, problem.layout, covariance, withhold=withhold)
