"""The checks of every row that are due at a root. They are made in the solver's own passes, to save one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.dask.first_pass import Part
from esteq.dask.route import Windowed, require_faithful
from esteq.data.checksum import NEGLIGIBLE_CHANGE, Checksum
from esteq.system.changes import closed_over_values
from esteq.system.dependence.counts import require_harmless_repeats
from esteq.system.dependence.draws import require_own_draws
from esteq.system.dependence.samples import require_one_sample
from esteq.system.nonfinite import check_rows, require_no_hidden_nan
from esteq.system.passes import Sums, sums_of
from esteq.system.route import Want
from esteq.system.system import System

PARAMETER_ROUNDING = 1e-13  # relative; what the sums of a few hundred products can lose


def _checksum(sums: Sums) -> Checksum:
    """An equation that is left out of the system, with a parameter that is held, may be NaN."""
    return Checksum(*(np.where(np.isfinite(x), x, 0) for x in (sums.total, sums.meat.diagonal())))


class _Checksums(NamedTuple):
    """What a pass at `beta` found in each partition, by its number."""

    route: Windowed
    beta: Array
    found: Mapping[int, Checksum]
    rounding: Array

    def require_same(self, part: Part) -> None:
        now = nothing = Checksum(*np.zeros((2, len(self.rounding))))
        if part.size:
            now = _checksum(System(part.bind(self.route), part).sums(self.beta, meat=True))
        self.found.get(part.number, nothing).require_same(*now, self.rounding)


def _checked_pass(route: Windowed, data: Any, beta: Array, want: Want, *, at_root: bool) -> Sums:
    """The sums, with a search for hidden NaNs wherever ψ is finite, and a checksum of each partition.

    The first such pass on each branch of ψ also compares the record with the plain ψ.
    """
    last = route.checksums.value
    is_first = last is None or not route.plan_at(last.beta).holds_at(beta)

    def of_part(part: Part) -> tuple[Any, ...]:
        local = System(part.bind(route), part)
        sums = Sums(*sums_of(local.route, part, beta, want))
        if at_root or np.isfinite(sums.total).all():
            require_no_hidden_nan(local, beta)
            if is_first and part.n > 2 * len(sums.total):  # with fewer rows, the axes of ψ are ambiguous
                require_faithful(local.route.psi, beta)
        return *sums, [(part.number, _checksum(sums))]

    *added, found = data.map_reduce(of_part)
    sums = Sums(*added)
    if data.reweight is None and (at_root or np.isfinite(sums.total).all()):
        rounding = NEGLIGIBLE_CHANGE * np.sqrt(abs(_checksum(sums).squares))
        if want.jacobian:
            magnitude = System(route, data, None, want.directions).magnitude(beta)
            rounding += PARAMETER_ROUNDING * abs(sums.jacobian) @ magnitude
        route.checksums.value = _Checksums(route, beta.copy(), dict(found), rounding)
    return sums


@sums_of.register
def _sums(route: Windowed, data: Any, beta: Array, want: Want) -> tuple[Any, ...]:
    """A pass that gives the meat may be a fit's last."""
    if want.scores:
        return _checked_pass(route, data, beta, want, at_root=False)
    return data.map_reduce(lambda part: sums_of(part.bind(route), part, beta, want))


@check_rows.register
def _check_rows(route: Windowed, data: Any, beta: Array) -> None:
    """The last pass has checked every row, as a rule, and its checksums become the fit's."""
    last = route.checksums.value
    if last is None or not route.plan_at(last.beta).holds_at(beta):
        _checked_pass(route, data, beta, Want(scores=True), at_root=True)
    data.seal.require_same = route.checksums.value and route.checksums.value.require_same
    few = route.on_few
    require_faithful(few.psi, beta)
    require_one_sample(few.psi, beta, few.arrangement)
    require_own_draws(few, beta, closed_over_values(few.psi.function), few.arrangement.n / data.nobs)
    if data.nobs > data.size and (longer := route.lengthened(data, beta, data.n)) is not None:
        total, _, meat, _ = System(route, data).sums(beta, meat=True)
        require_harmless_repeats(route, data, System(longer, data).total(beta) - total, meat.diagonal())
