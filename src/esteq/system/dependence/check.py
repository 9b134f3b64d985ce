"""Run the checks on the rows of ψ, cheapest first, and say why a fit is refused."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.compiler.passes import Change
from esteq.compiler.plain.agreement import nudged
from esteq.compiler.plain.arguments import held, is_by_unit
from esteq.compiler.plans.inspection import Constants, constants
from esteq.compiler.plans.provenance import data_of
from esteq.compiler.transforms.gradient import Gradient
from esteq.compiler.transforms.rowwise import Batched
from esteq.data.rows import is_nested
from esteq.errors import CovarianceError, PsiError
from esteq.linalg.matrices import dense
from esteq.system.changes import (
    Inputs,
    arguments_of,
    closed_over_values,
    is_continuous,
    is_grid,
    is_transposed,
)
from esteq.system.dependence import counts as size_checks
from esteq.system.dependence.closures import may_mix_columns, may_sum_with_the_parameters
from esteq.system.dependence.draws import require_own_draws
from esteq.system.dependence.lags import classify
from esteq.system.dependence.probe import Probe
from esteq.system.dependence.record import may_sum_a_subset, pairs_by_masks, proves_valid
from esteq.system.dependence.samples import require_one_sample
from esteq.system.dependence.subsets import ends_stand_alone, rows_stand_alone, units_stand_alone
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded
from esteq.system.route import Equations
from esteq.system.stacking import stacked_route, weights_refusal

if TYPE_CHECKING:
    from esteq.system.system import System

_DECLARE = "If each row already is all that its unit adds to the sum of psi, say so with influence_rows=True."

_EVERY_ROW = f"""\
Each row of psi depends on the other rows{{where}}, as it does with np.median(x), x.max() or a risk set. The \
sandwich would ignore that, and its errors would be wrong. esteq allows for sums and means by itself only where \
it can record psi, no array is closed over beside its arguments, and rows mix in no other way; \
float(x.mean()) and np.linalg.lstsq cannot be recorded.
If the statistic is an estimate, stack its equation:
    def psi(x, y, t):
        return {{{{"mean": x - t["mean"], "ratio": y / t["mean"] - t["ratio"]}}}}
If it is a known constant, compute it outside psi:
    centre = x.mean()
    def psi(x, y, ratio):
        return y / centre - ratio
An equation such as np.mean(y1 - y0) - t must be given by row: y1 - y0 - t.
{_DECLARE}"""

_IN_GROUPS = f"""\
Rows of psi depend on other rows{{where}}: changing row {{0}} changes row {{1}}{{clusters}}. The sandwich \
would ignore that, and its errors would be wrong.
If rows are combined inside groups, cluster on those, or have psi return one row for each group:
    esteq.fit(psi, ..., cluster=groups)
If psi takes a statistic of all rows, such as a median, stack its equation, or compute it outside psi if it is a \
known constant. {_DECLARE}"""

_CANNOT_TELL = f"""\
esteq cannot tell whether rows of psi depend on other rows, which would make the errors wrong: {{why}}. Pass the \
data as arguments, check them before the fit and not inside psi, and stack the equation of any statistic such as \
x.mean(). {_DECLARE}"""

_PAIRED = """\
psi picks parts of the data with masks, and puts their rows side by side. The sandwich would take the first row of \
each part for one unit, and so on. If they are pairs, pass each part as an argument of its own. If they are arms, \
keep every unit's row, as in a * (y - t[1]) and (1 - a) * (y - t[0])."""

_COPIES_IN_GROUPS = """\
psi combines rows inside clusters, and freq= says that each row stands for several. The sums in psi would count \
each row once. Pass the counts to psi as data too, and weight those sums by them; or repeat the rows."""

_ZERO_WEIGHTS = """\
A row of weight zero is in no cluster, although psi still sees it. If psi combines rows inside clusters, drop such \
rows from the data."""

_SPLIT_UNITS = """\
The rows of this fit are dependent within its clusters, which this covariance would treat as independent. Use \
'model', 'CR0' to 'CR3', or a covariance that is given these clusters or larger ones."""


def require_independent(system: System, beta: Array, units: Callable[[], Array | None]) -> None:
    """Refuse rows of ψ that depend on one another, unless through lags or inside the groups that `units` gives."""
    data = system.data
    if data.units is not None:
        if (groups := units()) is None or not is_nested(data.units[data.counted], groups[data.counted]):
            raise CovarianceError(_SPLIT_UNITS)
        return
    route = getattr(system.route, "underlying", system.route)  # the user's own, if these wrap them
    counts, influence_rows = data.counts, system.influence_rows
    if not isinstance(route, Recorded | Numeric) or is_reviving():
        return  # esteq's own equations, and fits that were accepted when they were stored
    with np.errstate(all="ignore"):
        if influence_rows:
            if counts is None and route.may_mix:
                size_checks.require_whole_influence(route, beta)
            return
        require_one_sample(route.psi, beta, route.arrangement)
        closed = closed_over_values(route.psi.function)
        require_own_draws(route, beta, closed)
        if isinstance(route.psi.function, Batched):  # it sees one unit at a time
            return
        groups = units()
        size_checks.require_no_extra_rows(route, beta, groups, closed)
        check = _check_recorded if isinstance(route, Recorded) else _check_numeric
        try:
            if route.may_mix:
                check(route, beta, groups)  # type: ignore[arg-type]
            if isinstance(route, Recorded):
                _check_subsets_of_closure(route, beta, groups)
            _check_transposed(route, beta, groups)
        except PsiError as error:
            if counts is not None and not route.psi.stacks_sums and (stacked := stacked_route(route, beta)):
                raise weights_refusal(stacked) from None
            if groups is not None and data.kept is not None:
                error.add_note(_ZERO_WEIGHTS)
            raise
        if route.may_mix and groups is not None and size_checks.may_miss_copies(route, beta, groups, data):
            try:
                check(route, beta, None)  # type: ignore[arg-type]
            except PsiError:
                raise PsiError(_COPIES_IN_GROUPS) from None
        size_checks.require_unrepeated_size(route, beta, groups, data)
        if groups is not None:
            size_checks.require_fixed_size(route, beta, groups, data)


def _check_recorded(route: Recorded, beta: Array, units: Array | None) -> None:
    """Raise unless the rows are valid."""
    psi, n, plan = route.psi, route.arrangement.n, route.plan_at(beta)
    inputs = arguments_of(psi, n)
    if plan.mixes:
        _require_unsummed(route, beta)
    if plan.tape.escaped:  # some of what ψ does with the data is missing from the record
        inputs = inputs or Inputs(psi, n)
        if not _stands_alone(inputs, route, beta):
            listed = any(is_by_unit(value, n) for value in psi.data)
            _require_valid(route, beta, units, inputs, _calls(inputs, route, beta), optional=not listed)
    elif inputs is not None and not proves_valid(plan, data := data_of(plan), inputs.rows, units):
        if pairs_by_masks(plan, inputs.rows):
            raise PsiError(_PAIRED)
        # The record is replayed on changed data, which no check inside ψ can prevent.
        replay = Constants(plan, inputs.rows, [node for node in data if node.shape[0] == inputs.rows])
        sparse = any(node.sparse for node in data)
        scores = _calls(inputs, route, beta) if sparse else partial(replay.scores, beta)
        _require_valid(route, beta, units, inputs, scores)
    for found in constants(plan, closure=psi.n_data is None) if plan.mixes else ():
        if not proves_valid(plan, found.axes, found.rows, units):
            closure = Inputs(psi, found.rows, closure=True)
            _require_valid(route, beta, units, closure, partial(found.scores, beta))


def _check_subsets_of_closure(route: Recorded, beta: Array, units: Array | None) -> None:
    """To the record, `y[treated]` of a closed-over `y` is a known table, whose mean has no error."""
    if route.psi.stacks_sums or not route.plan.fact(may_sum_a_subset):
        return
    closure = Inputs(route.psi, route.arrangement.n, closure=True)
    if may_sum_with_the_parameters(closure, beta, only_data=False):
        _require_valid(route, beta, units, closure, _calls(closure, route, beta), optional=True)


def _check_transposed(route: Equations, beta: Array, units: Array | None) -> None:
    """To the other checks, an argument with ψ's rows along a later axis may be a known constant."""
    psi, n = route.psi, route.arrangement.n
    if any(is_transposed(array, n) for value in psi.data for array in held(value, n)):
        inputs = Inputs(psi, n)
        if not _stands_alone(inputs, route, beta):
            _require_valid(route, beta, units, inputs, _calls(inputs, route, beta))


def _check_numeric(route: Numeric, beta: Array, units: Array | None) -> None:
    """Raise unless the rows of a ψ without a record are valid."""
    if isinstance(route.psi.function, Gradient):
        # If the function's own rows are valid, so are their differences, which are dear and noisy to probe.
        psi = route.psi.with_function(route.psi.function.values, 1)
        with suppress(PsiError):
            return _check_numeric(Numeric(psi, psi.arranged(beta)[0], closure=route.closure), beta, units)
    if (inputs := route.inputs()) is None:
        return _check_unaligned(route, beta, units)
    if _stands_alone(inputs._replace(rows=route.arrangement.n), route, beta):
        return None
    closure = inputs._replace(closure=True)
    scores = _calls(closure, route, beta)
    if not inputs.closure:
        _require_valid(route, beta, units, inputs, _calls(inputs, route, beta))
    by_row = inputs.closure and inputs.rows == route.arrangement.n
    if may_sum_with_the_parameters(closure, beta, only_data=inputs.closure) or (
        by_row and may_mix_columns(Probe(scores, inputs.rows, units))
    ):
        _require_valid(route, beta, units, closure, scores, optional=not inputs.closure)


def _check_unaligned(route: Numeric, beta: Array, units: Array | None) -> None:
    """No array has as many rows as ψ: its data are lists of units, samples end to end, or out of reach."""
    psi, n = route.psi, route.arrangement.n
    for closure in (False, True):
        if _stands_alone(Inputs(psi, n, closure), route, beta):
            return None
    samples = size_checks.shorter_inputs(psi)
    if not samples:
        raise PsiError(_CANNOT_TELL.format(why="it has no record, and its data are out of reach"))
    for inputs in samples:
        _require_valid(route, beta, units, inputs, _calls(inputs, route, beta))


def _require_unsummed(route: Equations, beta: Array) -> None:
    """A total in one row, with zeros in the rest, is in form a sample of one."""
    n = route.arrangement.n
    if n > 2 and np.count_nonzero(_near(route, beta)[1].any(axis=1)) == 1:
        raise PsiError(
            _EVERY_ROW.format(where=f" (one of its {n} rows holds a total, and the rest are zero)")
        )


def _near(route: Equations, beta: Array) -> tuple[Array, Array]:
    """A point near the root, and ψ there. At the root itself, a total of the rows is zero and would not show."""
    near = nudged(beta)
    return near, dense(route.at(near).scores(slice(0, route.arrangement.n)))


def _calls(inputs: Inputs, route: Equations, beta: Array) -> Callable[[Change], Array]:
    return partial(inputs.scores, route.arrangement, beta)


def _stands_alone(inputs: Inputs, route: Equations, beta: Array) -> bool:
    return bool(rows_stand_alone(inputs, route.arrangement, *_near(route, beta)))


def _require_valid(
    route: Equations,
    beta: Array,
    units: Array | None,
    inputs: Inputs,
    scores: Callable[[Change], Array],
    *,
    optional: bool = False,
) -> None:
    """Decide by subsets of the data or by probes. With `optional`, ψ need not have any such `inputs`."""
    near, actual = _near(route, beta)
    if apart := units_stand_alone(inputs, near, actual, units):
        return
    try:
        probe = Probe(scores, inputs.rows, units)
    except Exception:
        raise PsiError(_CANNOT_TELL.format(why="it has no record, and a copy of it does not run")) from None
    if optional and not probe.columns:
        return
    finding = classify(probe)
    if not finding.valid and inputs.closure and all(map(_only_reorders, probe.by_column())):
        return  # some arrays were put in order beforehand, and some are inside ψ
    if not finding.valid:
        cause = route.reason if route.name == "general" else None
        where, clusters = (
            f" ({cause})" if cause else "",
            ", which is in another cluster" * (units is not None),
        )
        raise PsiError(
            (_IN_GROUPS if finding.pair else _EVERY_ROW).format(
                *finding.pair or (), where=where, clusters=clusters
            )
        )
    if probe.columns and not probe.unseen:
        return
    # The probes could not change every column, so the rows must be shown to be valid on parts of the data.
    ends = ends_stand_alone(inputs, near, actual) if finding.lags or not probe.aligned else apart
    if not ends:
        raise PsiError(
            _CANNOT_TELL.format(
                why="it fails on changed data, and on a part of the data it does not give the same rows"
            )
        )


def _only_reorders(probe: Probe) -> bool:
    return probe.only_reorders() and not (probe.unseen and _is_measured(probe.columns[0]))


def _is_measured(column: Array) -> bool:
    return bool(is_continuous(column).any()) and not (column.ndim == 1 and is_grid(column))
