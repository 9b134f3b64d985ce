"""Population totals from a survey."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.survey import Survey
from esteq.data.arrays import NUMERIC, Table, as_data
from esteq.data.labels import is_categorical
from esteq.data.lazy import require_in_memory
from esteq.data.rows import pandas_index
from esteq.errors import InputError
from esteq.limits import require_memory
from esteq.models.inputs.arguments import read
from esteq.models.inputs.grouping import Grouping, indicators, levels_of
from esteq.models.inputs.keyword_columns import roles_for
from esteq.models.inputs.sample import Form
from esteq.results.estimate import Estimate
from esteq.results.kinds.total import Total, as_design

_LEAVE_OUT = "Fill it in or, for the total of the others, leave such rows out with subset=."


@checks_keywords
def total(
    values: Any,
    data: Any = None,
    *,
    weights: Any,
    by: Any = None,
    subset: Any = None,
    cov: Covariance | None = None,
    cluster: Any = None,
    names: Sequence[str] | None = None,
) -> Estimate:
    r"""The Horvitz–Thompson estimate of a population total, $\sum_i w_i y_i$, as R's `svytotal` gives it.

    Parameters
    ----------
    values : column, frame, matrix or dict of columns
        Numbers or flags. Each column has its own total. With `data`, a name or a list of names, where text or
        categories give the count of each; or 1, to count the population.
    data : frame, optional
        With it, any column here or in `cov` may be a name, and `subset` may be text such as ``"age >= 18"``.
    weights : column or number
        The sampling weights.
    by : column, name or list of names, optional
        Gives a total for each group, with the covariances between them.
    subset : column of flags, optional
        The domain. The other rows stay in the design, and their values may be missing.
    cov : Survey or Replicates, optional
        The design. By default the rows were drawn one by one, with replacement.
    cluster : column, optional
        Short for `cov=Survey(psu=cluster)`.
    names : sequence of str, optional
        One for each column of `values`.

    Examples
    --------
    >>> import esteq
    >>> shops = {"sales": [1, 2, 4, 7], "w": [5, 5, 10, 10], "size": list("aabb"), "town": list("xyxy")}
    >>> sales = esteq.total("sales", shops, weights="w", cov=esteq.cov.Survey(strata="size"))
    >>> sales.params, sales.se.round(2)
    (array([125.]), array([30.41]))
    >>> esteq.total("sales", shops, weights="w", by="town").names
    ('town = x', 'town = y')
    """
    require_in_memory((values, data), "A total", "it keeps each row's values")
    if weights is None:
        raise InputError("A total needs weights=: how many of the population each row stands for.")
    matrix, labels, index = _matrix(values if data is None else _named_columns(values, data))
    labels = list(labels if names is None else [names] if isinstance(names, str) else names)
    if len(labels) != matrix.shape[1]:
        raise InputError(f"There are {len(labels)} names for {matrix.shape[1]} totals.")
    y, X = _constant(len(matrix), index) if data is None else ("~ 1", data)
    sample = read(
        y,
        X,
        Form(outcomes=None),
        weights=weights,
        cov=Survey() if cov is None and cluster is None else as_design(choose(cov, cluster)),
        subset=subset,
        columns=roles_for("by", by, "group", formula=data is not None),
    )
    if missing := sample.missing():
        raise InputError(f"A total needs every row, but a value is missing ({missing}). {_LEAVE_OUT}")
    matrix = np.where(sample.mass[:, None] > 0, sample.selection.take(matrix), 0)
    for label, column in zip(labels, matrix.T, strict=True):
        if not (finite := np.isfinite(column)).all():
            row = sample.rows.label(int(finite.argmin()))
            raise InputError(f"{label!r} is missing or infinite in {row}. {_LEAVE_OUT}")
    members = None
    if by is not None:
        matrix, labels, members = _by_group(matrix, labels, Grouping.of(sample, sample.labels("by")))
    weighted = sample.mass[:, None] * matrix
    result = Total.of(
        weighted.sum(axis=0), matrix, labels,
        sample=sample, refit=partial(np.dot, weighted.T), members=members, title="Population totals",
    )  # fmt: skip
    given = values if data is None else data
    return result._replace(_inputs=((given, given),))


def _named_columns(names: Any, data: Any) -> dict[str, Any]:
    from esteq.data.formula.frame import Frame

    frame, listed = Frame(data), [names] if isinstance(names, str) else names
    if isinstance(names, Real):
        return {"total": np.full(frame.rows.n, names)}
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        return {str(getattr(names, "name", None) or "total"): frame.column(names, "values")}
    columns = {}
    for name in listed:
        if not is_categorical(column := frame.labels(name)):
            columns[name] = column
            continue
        codes, levels = levels_of(column, name)
        for code, level in enumerate(levels):
            columns[f"{name} = {level}"] = np.where(codes < 0, np.nan, codes == code)
    return columns


def _matrix(values: Any) -> tuple[Array, Sequence[str], Any]:
    """A matrix of floats, the names of its columns, and any pandas index."""
    if isinstance(values, Mapping):
        import pandas as pd

        values = pd.DataFrame(values)
    data = as_data(values)
    matrix = np.asarray(data)
    if matrix.dtype.kind not in NUMERIC or matrix.ndim not in (1, 2) or len(matrix) < 2 or not matrix.size:
        raise InputError(
            "total takes a column or a frame of numbers, with two rows or more; or their names and a frame. To count "
            "the members of categories, name their column in a frame."
        )
    if matrix.ndim == 1:
        labels: Sequence[str] = [str(getattr(values, "name", None) or "total")]
    else:
        labels = data.columns if isinstance(data, Table) else [f"total[{j}]" for j in range(matrix.shape[1])]
    return matrix.astype(float).reshape(len(matrix), -1), labels, pandas_index(values)


def _constant(n: int, index: Any) -> tuple[Any, Array]:
    """A `y` and `X` that stand for the rows, to line the other columns up with."""
    import pandas as pd

    ones = np.ones(n)
    return ones if index is None else pd.Series(ones, index), ones


def _by_group(matrix: Array, labels: Sequence[str], groups: Grouping) -> tuple[Array, list[str], Array]:
    """Each column once for each group, with zeros in the other groups' rows; its name; and its own rows."""
    require_memory(3 * matrix.size * groups.size, f"The totals of {groups.size:,} groups")
    members = np.tile(indicators(groups.codes, groups.size) > 0, len(labels))
    names = [f"{label}, {group}" for label in labels for group in groups.names]
    return matrix.repeat(groups.size, axis=1) * members, groups.names if len(labels) == 1 else names, members
