"""Estimates that are known only by their covariance, as from a paper or another library."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_data, read_only
from esteq.data.params import flatten
from esteq.data.rows import pandas_index
from esteq.errors import InputError, listing
from esteq.linalg.bread import Bread
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.estimate import Estimate
from esteq.results.variances import Published


def check_df(df: float) -> float:
    if not (isinstance(df, Real) and df > 0):
        raise InputError(f"df must be a positive number, or np.inf for the normal distribution; got {df!r}.")
    return float(df)


def _order(cov: Any, *choices: Sequence[str]) -> list[int]:
    """Where each estimate is in a labelled matrix. One of the choices of names must be its labels."""
    labels = [str(label) for label in cov.index]
    if labels != [str(label) for label in cov.columns]:
        raise InputError("The rows and the columns of cov have different labels. Give both in one order.")
    for names in choices:
        if sorted(names) == sorted(labels):
            return [labels.index(name) for name in names]
    raise InputError(f"cov is labelled {listing(labels)}, but the estimates are {listing(choices[-1])}.")


def _matrix(cov: Any, size: int) -> Array:
    matrix = np.asarray(as_data(cov))
    if matrix.dtype.kind not in NUMERIC or (matrix.shape != (size, size) and not matrix.size == size == 1):
        raise InputError(
            f"cov must be a {size} × {size} matrix; got shape {matrix.shape}. For independent estimates with "
            "known standard errors, pass np.diag(se**2)."
        )
    matrix = matrix.astype(float).reshape(size, size)
    if not (np.isfinite(matrix).all() and Bread(matrix).is_symmetric):
        raise InputError("cov must be symmetric, with no missing or infinite values.")
    varies = matrix.any(axis=1)
    padded = matrix + NEGLIGIBLE_PART * np.diag(matrix.diagonal())  # so that a singular one passes
    if varies.any() and not Bread(padded[np.ix_(varies, varies)]).is_definite:
        raise InputError("cov gives a negative variance to an estimate, or to some combination of them.")
    return (matrix + matrix.T) / 2


def from_cov(params: Any, cov: Any, names: Sequence[str] | None, df: float | None) -> Estimate:
    point, layout = flatten(params, "params")
    own, matrix = layout.names(), _matrix(cov, len(point))
    names = own if names is None else layout.names(names)
    labelled, index = any(part.path or part.labels for part in layout.parts), pandas_index(cov)
    if index is not None and np.ndim(cov) == 2 and list(index) != list(range(len(point))):
        if names is own and not labelled:
            names = layout.names(list(index))
        order = _order(cov, *([own] if labelled else []), names)
        matrix = matrix[np.ix_(order, order)]
    point = read_only(point)
    return Estimate._of(
        params=point,
        _point=point,
        _contrast=np.diag(matrix.diagonal() > 0).astype(float),
        _errors=Published(matrix, "given", "given", np.inf if df is None else check_df(df)),
        _layout=layout,
        _labels=names,
    )


Estimate._from_cov = staticmethod(from_cov)
