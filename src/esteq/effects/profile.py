"""The equations for β alone, in which the effects solve their own equations at every β."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.data.base import Data
from esteq.data.params import flatten
from esteq.effects.equations import Bordered
from esteq.effects.newton import solved
from esteq.effects.solution import PartialledRows, Solution
from esteq.effects.state import State
from esteq.linalg.matrices import scale_rows
from esteq.solve.loop import SolverFailure
from esteq.system.passes import Sums, add_blocks, span_sums, sums_of
from esteq.system.route import Equations, Factors, Partial, Point, Selection, Want
from esteq.system.system import System


class _Nowhere:
    """A point at which the effects have no root. A solver backs off from its NaN."""

    def __init__(self, n: int, p: int) -> None:
        self._values = np.broadcast_to(np.nan, (n, p))

    def scores(self, rows: Selection) -> Array:
        return self._values[rows]

    def factors(self, rows: Selection) -> Factors:
        values = self.scores(rows)[None]
        return Factors(values, values, values[:, :, 0])

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        p = self._values.shape[1]
        k = p if want.directions is None else want.directions.shape[1]
        return Partial(self._values[0], np.full((p, k), np.nan) if want.jacobian else None, self.scores(rows))


def _arrangement(bordered: Bordered) -> Arrangement:
    """ψ's own blocks without those of the effects; or one block, if it has no keys to tell them by."""
    whole, keys = bordered.route.arrangement, [*map(str, bordered.effects)]
    kept = [place for place, key in enumerate(whole.keys) if key not in keys]
    if not kept or len(kept) + len(keys) != len(whole.keys):
        return Arrangement(whole.n, ((whole.n, len(bordered.betas)),), (0,), ("",))
    parts: list[Any] = [tuple(x[i] for i in kept) for x in (whole.shapes, whole.axes, whole.keys)]
    return Arrangement(whole.n, *parts)


class Profiled(Equations):
    """The effects depend on the rows and their weights, so these equations hold their own `data`.

    Each solve for the effects begins from `anchor`, an earlier solution, or else from `initial`.
    """

    name, may_jump, may_mix = "profiled", False, False

    def __init__(self, initial: State, *, cold: bool = True) -> None:
        self.initial, self.bordered, self.data, self._cold = initial, initial.equations, initial.data, cold
        self.anchor: Solution | None = None
        self._latest: Solution | None = None
        self.failure: SolverFailure | None = None  # of the last solve for the effects
        # Once there is a root: the rows that add to any sum, what the fit shows, and what covariances see.
        self.reported: Data | None = None
        self.result: Any = None
        self.influence_type: Any = None
        self.scores_type: Any = None
        self.arrangement = _arrangement(self.bordered)
        self.start, whole = initial.beta, self.bordered.route.psi
        self.psi = Psi(
            self._all_rows, (), flatten(self.start)[1] if whole.stacks_sums else self.bordered.layout
        )
        if whole.stacks_sums:  # their parameters end β, and have their values in `start` already
            traits = {
                name: getattr(whole, name) for name in ("stacks_sums", "sums", "hidden", "hidden_names")
            }
            vars(self.psi).update(traits, depths=0 * whole.depths)

    def _all_rows(self, params: Any) -> list[Array]:
        scores = self.at(flatten(params)[0]).scores(slice(0, self.arrangement.n))
        columns = np.split(scores, np.cumsum(self.arrangement.widths)[:-1], axis=1)
        blocks = zip(columns, self.arrangement.shapes, self.arrangement.axes, strict=True)
        return [(x[0] if axis is None else x.T if axis else x).reshape(shape) for x, shape, axis in blocks]

    # Traits, most of which are those of ψ itself.

    underlying = property(lambda self: self.bordered.route)
    reason = property(lambda self: self.underlying.reason)
    linear = property(lambda self: self.underlying.linear)
    may_kink = property(lambda self: self.underlying.may_kink)
    exact = property(lambda self: self.underlying.exact)
    block_rows = property(lambda self: self.underlying.block_rows)

    def labels(self) -> dict[int, str]:
        labels = self.underlying.labels()
        return {i: labels[place] for i, place in enumerate(self.bordered.betas) if place in labels}

    def with_effects_given(self, beta: Array) -> tuple[Equations, Array, list[int]] | None:
        if (solution := self.solution(beta)) is None:
            return None
        bordered = self.bordered
        return bordered.route_at(solution.state.offsets), bordered.theta(beta), bordered.beta_equations

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        return None  # it is looked for in ψ itself

    def subsample(self, rows: Array) -> None:
        return None  # a sample has too few rows of each level

    def crosses_pole(self, beta0: Array, beta1: Array, data: Any = None, equations: Any = None) -> bool:
        if self.linear or self.anchor is None or not self.underlying.may_have_poles:
            return False
        bordered, offsets = self.bordered, self.anchor.state.offsets
        ends = bordered.theta(beta0), bordered.theta(beta1)
        return bool(
            (data or self.data).map_reduce(
                lambda part: bordered.route_at(offsets, part).crosses_pole(*ends, part)
            )
        )

    # The same equations on other rows.

    def reweighted(self, weights: Array) -> Profiled:
        state = self.initial if self.anchor is None else self.anchor.state
        twin = Profiled(state.on(state.data.reweighted(weights)), cold=False)
        twin.reported = self.reported and self.reported.reweighted(weights)
        return twin

    def on_part(self, part: Data) -> Equations:
        return _OnPart(self, part)  # type: ignore[return-value]

    # Solutions for the effects.

    def settle(self, state: State) -> Solution:
        """Take a state in which the effects have been solved."""
        self._latest = Solution(state)
        # Rows that a trial point has separated may not be so at the root.
        if self.anchor is None or state.data is self.anchor.state.data:
            self.anchor = self._latest
        return self._latest

    def known(self, beta: Array) -> Solution | None:
        found = filter(None, (self._latest, self.anchor))
        return next((solution for solution in found if (solution.state.beta == beta).all()), None)

    def solution(self, beta: Array) -> Solution | None:
        """None if the effects have no root at this β."""
        if known := self.known(beta):
            return known
        with np.errstate(all="ignore"):
            if self._latest and (twin := self._latest.near(beta)):
                self._latest = twin
                return twin
            try:
                if self.anchor is None:
                    return self.settle(solved(self.initial.moved(beta, self.initial.alphas), cold=self._cold))
                return self.settle(solved(self.anchor.state.following(beta)))
            except SolverFailure as failure:
                self.failure = failure
                return None

    def at(self, beta: Array) -> Point:
        solution = self.solution(beta)
        return (
            _Nowhere(self.arrangement.n, len(beta))
            if solution is None
            else PartialledRows(solution, solution.state.data)
        )

    def objective(self, beta: Array) -> float:
        """The sum of the function of which ψ is the gradient. A separated row counts with its limit."""
        if (solution := self.solution(beta)) is None:
            return np.nan

        def total(system: System, theta: Array) -> Array:
            psi, part = system.route.psi, system.data
            values = psi.with_function(psi.function.values, 1)  # type: ignore[attr-defined]
            rows = values.matrix(theta, Arrangement(part.n, ((part.n,),), (0,), ("",)))
            return scale_rows(rows, part.counts)[part.counted].sum()

        return float(solution.state.over_systems(total))


@sums_of.register
def _(route: Profiled, data: Data, beta: Array, want: Want) -> tuple[Any, ...]:
    """A solution has the sums over its own rows. Any others take a pass."""
    if not any(data.counts_like(own) for own in (route.data, route.reported) if own is not None):
        return add_blocks(route, data, beta, partial(span_sums, want), route.block_rows)
    is_new_total = not (want.jacobian or want.scores or route.known(beta))
    if is_new_total and route.anchor and (total := route.anchor.total_near(beta)) is not None:
        return Sums(total, None, None, None)
    if (solution := route.solution(beta)) is None:
        total, jacobian, meat = np.full(len(beta), np.nan), *np.full((2, len(beta), len(beta)), np.nan)
    else:
        total, jacobian, meat, _ = solution.sums
    if want.directions is not None:
        jacobian = jacobian @ want.directions
    return Sums(total, jacobian if want.jacobian else None, meat if want.scores else None, None)


class _OnPart:
    """Profiled equations on one partition, at the points where the effects have been solved for already."""

    name, exact, has_factors = "partialled", True, True

    def __init__(self, whole: Profiled, part: Data) -> None:
        self._whole, self._part = whole, part
        self.arrangement = replace(whole.arrangement, n=part.n)
        self.psi, self.block_rows, self.linear = whole.psi, whole.block_rows, whole.linear

    def at(self, beta: Array) -> Point:
        solution = self._whole.known(beta)
        return _Nowhere(self._part.n, len(beta)) if solution is None else PartialledRows(solution, self._part)


def profiled_system(bordered: Bordered, data: Data, beta: Array) -> System:
    pairs = zip(bordered.effects.values(), bordered.factors, strict=True)
    alphas = [np.full(groups.size, effects.start) for effects, groups in pairs]
    return System(Profiled(State(bordered, data, beta, alphas)), data)
