"""A ψ written for one observation or one cluster, as on paper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from esteq.api.keywords import entry_point
from esteq.compiler.transforms.rowwise import Batched
from esteq.data.arrays import as_vector
from esteq.errors import InputError


@entry_point
def rowwise(f: Callable[..., Any], *, by: Any = None) -> Callable[..., Any]:
    """Turn `f(*one_unit, beta)`, which returns one unit's equations, into a ψ for all rows.

    It is vectorised where it can be, and then runs as fast as a ψ written for all rows. If it branches
    on a unit's own values, with `if y > 0` rather than `np.where`, it is called in a loop.

    Parameters
    ----------
    f
        Gets one row of each data argument, or with `by` one cluster's rows in their order. It returns
        a number, a vector, or a tuple, list or dict of those.
    by
        A label for each row. ψ then has one row for each cluster, in the order of the sorted labels,
        which `weights`, `freq` and `cluster` must follow.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> psi = esteq.rowwise(lambda y, t: [y - t[0], (y - t[0]) ** 2 - t[1]])
    >>> esteq.fit(psi, np.array([1, 2, 4, 7]), init=[0, 1]).params
    array([3.5 , 5.25])
    """
    if by is None:
        return Batched(f, None)
    labels = as_vector(by, "by")
    if (missing := (labels != labels) | np.equal(labels.astype(object), None)).any():  # type: ignore[call-overload]
        raise InputError(f"by has a missing label in row {missing.argmax()}. Fill it in, or drop such rows.")
    keys, codes = np.unique(labels, return_inverse=True)
    psi = Batched(f, np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]), by)
    vars(psi)["row_keys"] = keys
    return psi
