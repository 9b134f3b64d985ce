"""Refuse rows that misstate how much the data tell, although none depends on another's values."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import AGREEMENT, agree, departure
from esteq.compiler.plain.arguments import held
from esteq.compiler.plain.psi import Psi
from esteq.data.base import Data
from esteq.data.groups import Groups
from esteq.data.rows import spread_rows
from esteq.errors import PsiError
from esteq.linalg.matrices import dense, scale_rows
from esteq.system.changes import Inputs, closed_over_values, shapes_of
from esteq.system.dependence.probe import Probe
from esteq.system.route import Equations
from esteq.system.system import System

_ROWS_TRIED = 8
_SHARED = 1 / 4  # an array of which one row reaches more of ψ's rows than this is a constant, and no sample
_FEWEST = 32  # rows, on which to see whether ψ reads their number
_DROPPED = 0.05  # the share of rows that is left out, for the slope in their number
_AT_THE_CUTS = 0.9  # the share of rows that lags may change when others are left out; len(y) changes them all
_WRONG_ERROR = 1.1  # the factor by which a standard error must be wrong to be refused
_WRONG_BY_SIZE = 1.05  # the same for the number of rows; an ordinary ridge penalty stays under it
_WRONG_ESTIMATE = 0.01  # standard errors, by which twice as many rows must move an estimate
_PROPORTIONAL = 0.9  # the squared correlation at which two sets of numbers differ by a factor alone

_ONE_ROW = (
    "The sandwich would take them for independent units. Add up each unit's terms in one row, or pass cluster= "
    "with the unit of each row of psi. Return the rows alone, without their total."
)


def require_no_extra_rows(route: Equations, beta: Array, units: Array | None, closed: list[Any]) -> None:
    """ψ cannot have more independent rows than its data: the others are copies, pairs, totals or penalties.

    `closed` are its `closed_over_values`.
    """
    psi, n = route.psi, route.arrangement.n
    if psi.n_data is not None and psi.n_data >= n:
        return
    given = [array.shape for value in psi.data for array in held(value)]
    shapes = given or shapes_of(closed)
    if any(max(shape, default=0) >= n or (units is not None and np.prod(shape) == n) for shape in shapes):
        return
    *shorter, longest = sorted([0, *(shape[0] for shape in shapes if shape)])
    if longest < _ROWS_TRIED:
        return
    inputs = Inputs(psi, longest, closure=not given)
    try:
        probe = Probe.of(inputs, route.arrangement, beta, units)
    except Exception:  # a copy of ψ does not run, which the checks for dependence go on to refuse
        return
    used = probe.actual.any(axis=1)

    def reached(probe: Probe) -> int:
        """How many rows respond when the columns are made constant, at either end of their range."""
        responses = (probe.response(partial(_flattened, end=end)) for end in (0, -1))
        return int(np.sum(used & np.any([np.zeros(n) if x is None else x for x in responses], axis=0)))

    singles = [(reached(single), single) for single in probe.by_column()]
    for count, alone in singles:
        is_flattened = inputs.closure and alone.columns[0].size == n  # ψ has a row for each of its entries
        if count <= longest or is_flattened:
            continue
        for row in spread_rows(longest, _ROWS_TRIED):
            rows = np.flatnonzero(alone.moved(np.array([row])) * used)
            if len(set(probe.units[rows])) > 1 and len(rows) <= _SHARED * n:
                raise PsiError(
                    f"psi returned {n} rows from {longest} rows of data, so rows depend on other rows: {rows[0]} and "
                    f"{rows[-1]} both come from row {row} of the data. {_ONE_ROW}"
                )
    # Another array, if it is no longer than the rows that are left, may be a second sample and their data.
    if used.sum() <= longest or any(0 < length <= n - longest for length in shorter):
        return
    if any(count == longest for count, _ in singles) and reached(probe) == longest:
        raise PsiError(
            f"psi returned {n} rows from {longest} rows of data, and the others have no data. The sandwich would take "
            "them for observations. Share a penalty among the rows, as in y - b - penalty * b / len(y)."
        )
    if given and units is None and all(max(shape, default=0) < _ROWS_TRIED for shape in shapes_of(closed)):
        raise PsiError(
            f"psi returned {n} rows from {longest} rows of data, so rows depend on other rows. {_ONE_ROW}"
        )


def _flattened(column: Array, end: int) -> Array:
    return column if column.dtype == object else np.sort(column, axis=0)[[end]].repeat(len(column), axis=0)


def _whole_clusters(units: Array, count: int) -> Array:
    """About `count` rows, which make up the first clusters and leave one out at least."""
    groups, n = units - units.min(), len(units)
    first = np.full(groups.max() + 1, n)
    np.minimum.at(first, groups, np.arange(n))
    starts = first[groups]
    return np.flatnonzero((starts <= np.partition(starts, count)[count]) & (starts < starts.max()))


def _on_first_rows(
    route: Equations, beta: Array, count: int, units: Array | None
) -> tuple[Any, Array] | None:
    """About so many rows, and ψ on those alone; None unless that shows their number to matter."""
    rows = _whole_clusters(units, count) if route.may_mix and units is not None else slice(0, count)
    try:
        alone = route.psi.on_rows(rows).rows_at(beta, route.arrangement.q)
    except Exception:  # it closes over the number of rows, which makes that a known constant
        return None
    if agree(among_all := dense(route.at(beta).scores(rows)), alone):
        return None
    if agree(route.psi.rows_at(beta, route.arrangement.q)[rows], alone):
        # It differs from its record because a value that it closes over has changed since the fit.
        return None
    at_the_cuts = route.may_mix and np.mean(departure(among_all, alone) > AGREEMENT) < _AT_THE_CUTS
    return None if at_the_cuts else (rows, alone)


def _reads_size(route: Equations, beta: Array, units: Array | None) -> bool:
    """Whether ψ uses the number of its rows, as a few of them show."""
    n, q = route.arrangement.n, route.arrangement.q
    cheapest = getattr(route, "values", None) or route  # a loss is cheaper than its ψ
    return route.psi.n_data == n and bool(_on_first_rows(cheapest, beta, min(_FEWEST + q, n - 1), units))


def _on_doubled_rows(route: Equations, beta: Array, n: int) -> Array:
    """The `n` rows of ψ, when it is given each of them twice."""
    return route.psi.on_rows(np.tile(np.arange(n), 2)).rows_at(beta, route.arrangement.q)[:n]


def require_unrepeated_size(route: Equations, beta: Array, units: Array | None, data: Data) -> None:
    """Refuse `len(y)` that moves the estimates, where `freq` says that there are more rows than it counts."""
    if data.freq is None or data.nobs == data.size or not _reads_size(route, beta, units):
        return
    rows = data.counted
    weights = None if data.weights is None else data.weights[rows]
    scores = scale_rows(dense(route.at(beta).scores(rows)), weights)
    doubled = _on_doubled_rows(route, beta, data.n)[rows]
    change = data.freq[rows] @ (scale_rows(doubled, weights) - scores)
    require_harmless_repeats(route, data, change, data.freq[rows] @ scores**2)


def may_miss_copies(route: Equations, beta: Array, units: Array, data: Data) -> bool:
    """Whether sums inside clusters, if ψ has any, would be wrong for counting each row once despite `freq`."""
    if (freq := data.freq) is None or freq.max() <= 1:
        return False
    if _reads_counts(route, beta, freq):
        return False
    if Groups(units, units.max() + 1).differs_within(freq[:, None]).any() or route.psi.n_data != data.n:
        return True
    try:  # a mean over a cluster is the same however often all its rows are repeated
        doubled = _on_doubled_rows(route, beta, data.n)
    except Exception:
        return True
    return not agree(doubled, dense(route.at(beta).scores(slice(0, data.n))))


def _reads_counts(route: Equations, beta: Array, freq: Array) -> bool:
    """Whether ψ changes with some column of its data that holds the counts."""

    def changed(array: Array) -> Array:
        if array.dtype.kind not in "iuf":
            return array
        marked = [_is_multiple(column, freq) for column in array.reshape(len(freq), -1).T]
        factors = 1 + np.outer(np.random.default_rng(0).integers(2, size=len(freq)), marked).reshape(
            array.shape
        )
        return (array * factors).astype(array.dtype)

    actual = dense(route.at(beta).scores(slice(0, len(freq))))
    for closure in (False, True):
        with suppress(Exception):  # a copy of ψ does not run
            if not agree(
                Inputs(route.psi, len(freq), closure).scores(route.arrangement, beta, changed), actual
            ):
                return True
    return False


def _is_multiple(column: Array, freq: Array) -> bool:
    """Whether a column holds the counts, or shares in proportion to counts that vary."""
    factor = column.max() / freq.max() if np.ptp(freq) else 1.0
    return bool(factor > 0 and np.allclose(column, factor * freq, rtol=AGREEMENT, atol=0))


def require_harmless_repeats(route: Equations, data: Data, change: Array, squares: Array) -> None:
    """The verdict of `require_unrepeated_size`, from Σψ² and the change in Σψ when ψ is told of twice as many rows."""
    if (wrong := (abs(change) > _WRONG_ESTIMATE * np.sqrt(squares)) & ~route.deterministic).any():
        name = route.arrangement.equation(int(wrong.argmax()))
        raise PsiError(
            f"psi uses the number of rows, as in penalty / len(y), in {name}. That is the {data.n:,} rows that are "
            f"stored, but with freq there are {data.nobs:,} observations. Compute the number that you mean outside psi."
        )


def require_fixed_size(route: Equations, beta: Array, units: Array, data: Data) -> None:
    """Refuse `len(y)` where clusters of unequal size make it a statistic whose error matters.

    The number of rows is a total over clusters. Stacking its equation would add (size - mean size) · Σ∂ψ/∂n to
    each cluster's score.
    """
    n = route.arrangement.n
    found = _reads_size(route, beta, units) and _on_first_rows(route, beta, int((1 - _DROPPED) * n), units)
    if not found:
        return
    (most, fewer), groups = found, np.unique(units, return_inverse=True)[1]
    weights = np.ones(n) if data.counts is None else data.counts
    scores = dense(route.at(beta).scores(slice(0, n)))
    slope = weights[most] @ np.nan_to_num(scores[most] - fewer) / (n - len(fewer))
    totals = np.stack([np.bincount(groups, weights * np.nan_to_num(column)) for column in scores.T], axis=1)
    require_harmless_size(System(route, data), beta, totals, np.bincount(groups), slope)


def require_harmless_size(system: System, beta: Array, totals: Array, sizes: Array, slope: Array) -> None:
    """The verdict of `require_fixed_size`, from each cluster's total of ψ and number of rows, and Σ∂ψ/∂n."""
    route, added = system.route, np.outer(sizes - sizes.mean(), slope)

    def is_wrong(totals: Array, added: Array) -> Array:
        ratio = np.sqrt((totals + added).var(axis=0) / totals.var(axis=0))
        return np.asarray(np.maximum(ratio, 1 / ratio) > _WRONG_BY_SIZE)

    wrong = is_wrong(totals, added) & ~route.deterministic
    # An equation without data, such as u.sum() - total, has no spread to compare with. The estimates have.
    if not wrong.any() and (unjudged := route.deterministic & (slope != 0)).any():
        inverse = np.linalg.pinv(system.sums(beta, jacobian=True).jacobian).T
        wrong = unjudged & is_wrong(totals @ inverse, added @ inverse).any()
    if wrong.any():
        name = route.arrangement.equation(int(wrong.argmax()))
        raise PsiError(
            f"psi uses the number of rows, as in T / len(y) or in a sum over rows, in {name}. With "
            "clusters of unequal size that number is itself a statistic, and the sandwich would ignore its error. "
            "Share such a term equally among the G clusters: T / (G * size), where size is a column with the number "
            "of rows in each row's cluster. For a plain total, use esteq.total(y, cov=...)."
        )


def require_whole_influence(route: Equations, beta: Array) -> None:
    """Refuse rows that are declared to be influence, if leaving one out changes Σψ by a multiple of that row."""
    psi, n, q = route.psi, route.arrangement.n, route.arrangement.q
    if psi.n_data not in (None, n) or n < _FEWEST:
        return
    scores, rows = dense(route.at(beta).scores(slice(0, n))), spread_rows(n, _ROWS_TRIED)
    try:
        inputs = Inputs(psi, n, closure=psi.n_data is None)
        totals = [inputs.only(np.delete(np.arange(n), row)).rows_at(beta, q).sum(axis=0) for row in rows]
    except Exception:  # the user's word stands
        return
    change, declared = scores.sum(axis=0) - np.array(totals), scores[rows]
    products, squares = (change * declared).sum(axis=0), (declared**2).sum(axis=0)
    factor, proportional = products / squares, products**2 > _PROPORTIONAL * squares * (change**2).sum(axis=0)
    off = np.maximum(factor, 1 / factor) > _WRONG_ERROR + 2 / np.sqrt(n)  # deleting a row has its own error
    if (wrong := proportional & off & ~route.deterministic & (np.ptp(declared, axis=0) > 0)).any():
        place = int(wrong.argmax())
        raise PsiError(
            f"influence_rows=True says that each row of psi is what its unit adds to the sum of psi. But leaving a "
            f"unit out changes the sum in {route.arrangement.equation(place)} by {factor[place]:.2g} times its row, so "
            "the errors would be wrong by that factor. If phi holds the influence values of an estimate, return "
            "phi + estimate - beta, where phi is centred and does not depend on beta."
        )


def shorter_inputs(psi: Psi) -> list[Inputs]:
    """The arrays among the arguments, or else in the closure, that are long enough to be samples, by length."""
    given = [array.shape for value in psi.data for array in held(value)]
    lengths = {shape[0] for shape in given or shapes_of(closed_over_values(psi.function)) if shape}
    return [Inputs(psi, rows, closure=not given) for rows in sorted(lengths) if rows >= _ROWS_TRIED]
