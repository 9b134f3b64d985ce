"""Wald tests of any restrictions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Joint, Variance
from esteq.data.arrays import NUMERIC, Table, as_data
from esteq.data.rows import pandas_index
from esteq.errors import CovarianceError, InputError, listing
from esteq.results.restrictions import Restrictions
from esteq.results.test import Test

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate


def null_values(value: Any, count: int) -> Array:
    values = np.asarray(as_data(value))
    if values.dtype.kind not in NUMERIC or values.size not in (1, count) or not np.isfinite(values).all():
        raise InputError(
            f"value must be one number, or one for each of the {count} restrictions; got {value!r}. "
            "Give several restrictions in one list."
        )
    return np.broadcast_to(values.astype(float).ravel(), count)


def _matrix(given: Any, estimate: Estimate) -> Array:
    """Rows of weights on the parameters. Labelled weights are matched by name, and the rest are zero."""
    p, data, labels = len(estimate.params), as_data(given), None
    if isinstance(data, dict):
        labels, data = list(data), list(data.values())
    elif isinstance(data, Table):
        labels = list(data.columns)
    elif (index := pandas_index(given)) is not None and not all(isinstance(label, int) for label in index):
        labels = list(index)
    matrix = np.atleast_2d(np.asarray(data, object if isinstance(data, list) and not labels else None))
    numeric = matrix.ndim == 2 and matrix.dtype.kind in NUMERIC and np.isfinite(matrix).all()
    if numeric and labels and len(places := estimate._places(labels)) == len(labels):
        return matrix @ np.eye(p)[places]
    if not numeric or labels or matrix.shape[1] != p or not len(matrix):
        raise InputError(
            "Restrictions are names, equations such as 'a = b', a function of the parameters, or a matrix "
            f"of finite numbers with one column for each of the {p} parameters; got {repr(given)[:80]}."
        )
    return matrix.astype(float)


def _linearised(estimate: Estimate, restrictions: Any) -> tuple[Array, Array, str]:
    """The value of each restriction, its Jacobian, and words for them all."""
    if restrictions is None:
        free = ~estimate._fixed
        return estimate.params[free], np.eye(len(free))[free], "every estimate"
    if callable(restrictions):
        return *estimate._linearised(restrictions)[:2], "the function given"
    texts = [restrictions] if isinstance(restrictions, str) else restrictions
    listed = np.iterable(texts) and not isinstance(texts, dict) and not hasattr(texts, "columns")
    if listed and len(texts := list(texts)) and all(isinstance(text, str) for text in texts):
        f = Restrictions(texts, estimate._layout, estimate.names)
        return *estimate._linearised(f, estimate._flat)[:2], "; ".join(texts)
    matrix = _matrix(restrictions, estimate)
    return matrix @ estimate.params, matrix, "R @ params"


def _independent(gaps: Array, jacobian: Array, se: Array) -> Array:
    """The restrictions that the others follow from."""
    from scipy.linalg import qr

    rows = np.ones(len(gaps))
    for _ in range(3):  # equilibrate, so that neither parameters' nor restrictions' units decide
        columns = abs(jacobian / rows[:, None]).max(axis=0)
        columns[columns == 0] = 1
        rows = abs(jacobian / columns).max(axis=1)
        rows[rows == 0] = 1
    _, triangle, order = qr((jacobian / columns / rows[:, None]).T, mode="economic", pivoting=True)
    rank = np.count_nonzero(abs(np.diag(triangle)) > 1e-9)
    if not rank:
        raise InputError("The restrictions do not depend on any free parameter, so there is nothing to test.")
    kept, rest = order[:rank], order[rank:]
    mix = np.linalg.solve(triangle[:rank, :rank], triangle[:rank, rank:]).T * rows[rest, None] / rows[kept]
    if (abs(mix @ gaps[kept] - gaps[rest]) > 1e-6 * (abs(mix) @ abs(gaps[kept]) + se[rest])).any():
        raise InputError(
            "The restrictions contradict one another or a fixed parameter, or repeat one another in "
            "different nonlinear forms. Give each one once."
        )
    return np.sort(kept)


def quadratic_form(gaps: Array, contrasts: Array, variance: Variance) -> tuple[float, Joint]:
    """gapsᵀ (C V Cᵀ)⁻¹ gaps and its distribution. C is made orthonormal first, which keeps the digits."""
    size = np.sqrt(abs(np.diag(variance.matrix)))
    size[size == 0] = 1
    lengths = np.linalg.norm(contrasts * size, axis=1)
    axes, triangle = np.linalg.qr((contrasts * size / lengths[:, None]).T)
    if len(gaps) <= len(size) and abs(np.diag(triangle)).min() > 1e-14:
        joint = variance.joint(axes.T / size)
        values, vectors = np.linalg.eigh(axes.T @ (variance.matrix / size / size[:, None]) @ axes)
        if values[0] > 1e-14 * len(size):
            return float((vectors.T @ np.linalg.solve(triangle.T, gaps / lengths)) ** 2 @ (1 / values)), joint
    raise CovarianceError(
        f"The {variance.label} covariance of these restrictions is singular: some combination of them has "
        "no variance. Test fewer at a time."
    )


def referred(title: str, statistic: float, count: int, joint: Joint, facts: list[tuple[str, str]]) -> Test:
    """The test that refers a quadratic form to its distribution."""
    if np.isinf(joint.df):
        return Test(title, statistic, count, facts=facts)
    title += " (HTZ)" * (joint.name == "HTZ")
    return Test(title, joint.scale * statistic / count, count, float(joint.df), facts)


def wald(estimate: Estimate, restrictions: Any, value: Any) -> Test:
    values, jacobian, words = _linearised(estimate, restrictions)
    null = null_values(value, len(values))
    jacobian = np.where(estimate._fixed, 0, jacobian)
    tested = estimate._derived(values - null, jacobian)
    if tested._unknown.any():
        raise CovarianceError(f"These restrictions cannot be tested. {tested._why_unknown}")
    kept = _independent(tested.params, jacobian, tested.se)
    statistic, joint = quadratic_form(tested.params[kept], tested._contrast[kept], tested._variance)
    if null.any() or "=" not in words:
        words += f" = {null[0]:g}" if np.ptp(null) == 0 else f" = {listing(null.tolist())}"
    facts = [("Null", words), estimate._covariance_fact()]
    return referred("Wald test", statistic, len(kept), joint, facts)
