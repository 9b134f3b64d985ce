"""Refuse rows of ψ that depend on other rows in a way that the sandwich would ignore.

B = mean ψψᵀ is right only if each row is its unit's whole influence. Lags keep that, and so does
any dependence inside the covariance's own clusters. A record can prove that rows are valid. It cannot
prove that they are not, since terms may cancel, so a refusal always rests on a probe.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import agree
from esteq.compiler.batching import Batched
from esteq.compiler.gradient import Gradient
from esteq.compiler.graph import Node
from esteq.compiler.inspection import constants
from esteq.compiler.lower.plan import Plan
from esteq.compiler.provenance import data_of, span
from esteq.errors import PsiError
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs, arguments_of, is_continuous
from esteq.system.dependence.lags import fault
from esteq.system.dependence.probe import Probe
from esteq.system.dependence.samples import require_one_sample
from esteq.system.dependence.watch import sums_with_the_parameters
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded
from esteq.system.route import Change, Route

_EVERY_ROW = """\
Each row of psi depends on the other rows{where}, as it does with x.mean(), w / w.sum(), a risk set, or an \
equation that sums over rows. The sandwich would ignore that, and its errors would be wrong.
If the statistic is an estimate, stack its equation:
    def psi(x, y, t):
        return {{"mean": x - t["mean"], "ratio": y / t["mean"] - t["ratio"]}}
If it is a known constant, compute it outside psi (or pass weights=):
    centre = x.mean()
    def psi(x, y, ratio):
        return y / centre - ratio
An equation such as np.mean(y1 - y0) - t must be given by row: y1 - y0 - t.
If each row already is its unit's whole influence, say so with influence_rows=True."""

_IN_GROUPS = """\
Rows of psi depend on other rows{where}: changing row {changed} changes row {other}{clusters}. The sandwich \
would ignore that, and its errors would be wrong.
Cluster on the groups inside which rows are combined:
    esteq.fit(psi, ..., cluster=groups)
or have psi return one row for each group. If each row already is its unit's whole influence, say so with \
influence_rows=True."""

_SCRAMBLE = 0x61C8864680B583EB  # 2⁶⁴ over the square of the golden ratio


def _are_apart(first: Array, last: Array) -> bool:
    """Whether each row has a run of numbers to itself."""
    some = np.flatnonzero(first <= last)
    some = some[first[some].argsort(kind="stable")]
    return bool((last[some[:-1]] < first[some[1:]]).all())


def _slides(first: Array, last: Array, turned: Callable[[], tuple[Array, Array] | None]) -> bool:
    """Whether the rows have one short window, which moves along with them.

    `turned` gives the windows with the data numbered from the middle, where one that wraps round is short.
    """
    n = len(first)
    width = int(last[n // 2]) - int(first[n // 2])
    inner = slice(width, n - width)  # at the ends, a lag wraps round or is filled in
    if not (0 <= width < n // 3 and all((np.diff(end[inner]) == 1).all() for end in (first, last))):
        return False
    if not (wide := last > first.astype(int) + width).any():
        return True
    return (ends := turned()) is not None and bool((ends[1][wide] - ends[0][wide] <= width).all())


def _proves_valid(plan: Plan, inputs: Mapping[Node, range], rows: int, units: Array | None) -> bool:
    """Whether by the record each row depends on its own unit, on lags, or on rows or arrays of its own."""
    reached = span(plan, inputs, units) if units is not None and rows == plan.arrangement.n else None
    if reached and (reached[0] >= units).all() and (reached[1] <= units).all():
        return True
    turned = partial(span, plan, inputs, np.roll(numbers := np.arange(rows), rows // 2))
    if (reached := span(plan, inputs, numbers)) and (_are_apart(*reached) or _slides(*reached, turned)):
        return True
    return (reached := span(plan, inputs, None)) is not None and _are_apart(*reached)


def _stands_alone(inputs: Inputs, route: Route, beta: Array) -> bool:
    """Whether each half of the rows keeps its ψ when the other is gone, which settles the matter in two calls.

    The places left are filled with twins, which have a row's labels and the next one's measurements.
    """
    n = route.arrangement.n
    if inputs.rows != n or n < 8:
        return False
    actual = dense(route.at(beta).scores(slice(0, n)))
    turns = np.arange(n)
    chosen = turns * turns * _SCRAMBLE < 0  # the product wraps round

    def keeps(half: Array) -> bool:
        labels, measures = half.take((turns, turns + (turns >= len(half))), mode="wrap")
        psi = inputs.changed(
            lambda x: x.take(measures if is_continuous(x, None) else labels, 0), lambda sparse: sparse[labels]
        )
        return agree(actual.take(half, 0), dense(psi.matrix(beta, route.arrangement)[: len(half)]))

    try:
        return keeps(turns[chosen][::-1]) and keeps(turns[~chosen][::-1])
    except Exception:  # ψ needs all the rows
        return False


def _probe(scores: Callable[[Change], Array], rows: int, route: Route, units: Array | None) -> None:
    if (found := fault(Probe(scores, rows, units))) is not None:
        where = f" ({route.reason})" if route.name == "general" else ""
        clusters = ", which is in another cluster" * (units is not None)
        raise PsiError((_IN_GROUPS if found else _EVERY_ROW).format(where=where, clusters=clusters, **found))


def _scores(inputs: Inputs, route: Route, beta: Array) -> Callable[[Change], Array]:
    return lambda change: dense(inputs.changed(change).matrix(beta, route.arrangement))


def _check_record(route: Recorded, beta: Array, units: Array | None) -> None:
    plan, inputs = route.plan_at(beta), arguments_of(route.psi, route.arrangement.n)
    if inputs is not None:
        proved = not plan.tape.escaped and _proves_valid(plan, data_of(plan), inputs.rows, units)
        if not proved and (plan.mixes or not _stands_alone(inputs, route, beta)):
            _probe(_scores(inputs, route, beta), inputs.rows, route, units)
    for found in constants(plan, closure=route.psi.n_data is None) if plan.mixes else ():
        if not _proves_valid(plan, found.axes, found.rows, units):
            _probe(partial(found.scores, beta), found.rows, route, units)


def _check_numeric(route: Numeric, beta: Array, units: Array | None) -> None:
    if isinstance(route.psi.function, Gradient):
        # If the function's own rows are valid, so are their differences, which are dear and noisy to probe.
        psi = route.psi.with_function(route.psi.function.values, 1)
        with suppress(PsiError):
            return _check_numeric(Numeric(psi, psi.arranged(beta)[0], closure=route.closure), beta, units)
    if (inputs := route.inputs()) is None or _stands_alone(inputs, route, beta):
        return
    closure = inputs._replace(closure=True)
    scores = _scores(closure, route, beta)
    if not inputs.closure:
        _probe(_scores(inputs, route, beta), inputs.rows, route, units)
    # A statistic of closed-over data alone is a known constant.
    alone = inputs.closure and inputs.rows == route.arrangement.n
    if sums_with_the_parameters(closure, beta) or (
        alone and Probe(scores, inputs.rows, units).mixes_columns()
    ):
        _probe(scores, inputs.rows, route, units)


def require_independent(route: Route, beta: Array, units: Callable[[], Array | None]) -> None:
    """Refuse rows that depend on others, unless through lags or inside the groups that `units` gives."""
    if isinstance(route, Recorded | Numeric):
        require_one_sample(route.psi, beta, route.arrangement)
    if not route.may_mix or isinstance(route.psi.function, Batched):
        return
    with np.errstate(all="ignore"):
        if isinstance(route, Recorded):
            _check_record(route, beta, units())
        elif isinstance(route, Numeric):
            _check_numeric(route, beta, units())
