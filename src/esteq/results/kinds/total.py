"""Population totals from a survey."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.cluster import Cluster
from esteq.cov.replicates import Replicates
from esteq.cov.survey import Survey
from esteq.data.arrays import NUMERIC, Table, as_data
from esteq.data.base import Data
from esteq.data.rows import Rows, as_weights, pandas_index
from esteq.errors import CovarianceError, InputError
from esteq.results.estimate import Estimate
from esteq.results.kinds.from_influence import InfluenceEstimate


class Total(InfluenceEstimate, kind="Total"):
    """Its scores are the weighted values themselves. Only a design says about what they should be centred."""

    def _under(self, covariance: Covariance, withhold: bool) -> Self:
        if isinstance(covariance, Cluster) and covariance.kind == "CR1" and len(covariance.columns) == 1:
            covariance = Survey(psu=covariance.columns["cluster"])
        if not isinstance(covariance, Survey | Replicates):
            raise CovarianceError(
                f"The error of a total depends on the design, which {covariance!r} does not give. Use "
                "esteq.cov.Survey, esteq.cov.Replicates, or cluster= with one column of PSUs."
            )
        return super()._under(covariance, withhold)


@checks_keywords
def total(
    values: Any,
    *,
    weights: Any,
    cov: Covariance | None = None,
    cluster: Any = None,
    names: Sequence[str] | None = None,
) -> Estimate:
    r"""The Horvitz–Thompson estimate of a population total, $\sum_i w_i y_i$, as R's `svytotal` gives it.

    Parameters
    ----------
    values : column, frame, matrix or dict of columns
        Numbers or flags. Each column has its own total.
    weights : column or number
        The sampling weights. For a domain, give the other rows weight zero; their values may be missing.
    cov : Survey or Replicates, optional
        The design. By default the rows were drawn one by one, with replacement.
    cluster : column, optional
        Short for `cov=Survey(psu=cluster)`.
    names : sequence of str, optional

    Examples
    --------
    >>> import esteq
    >>> sales = esteq.total([1, 2, 4, 7], weights=[5, 5, 10, 10], cov=esteq.cov.Survey(strata=list("aabb")))
    >>> sales.params, sales.se.round(2)
    (array([125.]), array([30.41]))
    """
    matrix, labels, index = _columns(values)
    rows = Rows(len(matrix), index)
    if weights is None:
        raise InputError("A total needs weights=: how many of the population each row stands for.")
    given = as_weights(np.full(rows.n, weights) if np.isscalar(weights) else weights, rows)
    assert given is not None
    labels = list(labels if names is None else [names] if isinstance(names, str) else names)
    if len(labels) != matrix.shape[1]:
        raise InputError(f"There are {len(labels)} names for {matrix.shape[1]} totals.")
    matrix[given == 0] = 0
    if (gaps := ~np.isfinite(matrix)).any():
        row, column = np.argwhere(gaps)[0]
        raise InputError(
            f"{labels[column]!r} is missing or infinite in {rows.label(int(row))}. Fill it in, or give that row "
            "weight zero for the total of the others."
        )
    result = Total.of(
        given @ matrix,
        matrix,
        labels,
        data=Data(rows, given),
        covariance=Survey() if cov is None and cluster is None else choose(cov, cluster),
        refit=partial(np.dot, (given[:, None] * matrix).T),
        title="Population totals",
    )
    return result._replace(_inputs=((values, values),))


def _columns(values: Any) -> tuple[Array, Sequence[str], Any]:
    """A private matrix of floats, the names of its columns, and any pandas index."""
    if isinstance(values, Mapping):
        import pandas as pd

        values = pd.DataFrame(values)
    data = as_data(values)
    matrix = np.asarray(data)
    if matrix.dtype.kind not in NUMERIC or matrix.ndim not in (1, 2) or len(matrix) < 2 or not matrix.size:
        raise InputError(
            "total takes a column or a frame of numbers, with two rows or more. To count the members of "
            "categories, pass pandas.get_dummies(column)."
        )
    if matrix.ndim == 1:
        labels: Sequence[str] = [str(getattr(values, "name", None) or "total")]
    else:
        labels = data.columns if isinstance(data, Table) else [f"total[{j}]" for j in range(matrix.shape[1])]
    return matrix.astype(float).reshape(len(matrix), -1), labels, pandas_index(values)
