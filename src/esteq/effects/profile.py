"""The equations for β alone, in which the effects solve their own equations at every β."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.data.base import Data, Span
from esteq.data.params import flatten
from esteq.effects.columns import Scaled, times
from esteq.effects.equations import Bordered, Chunk, Evaluation, Support
from esteq.effects.newton import ARRIVED, solved
from esteq.effects.state import Partialled, State
from esteq.linalg.cross_table import ByLevel
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART, ROUNDING
from esteq.solve.loop import SolverFailure
from esteq.system.passes import sums_of
from esteq.system.route import Equations, Factors, Partial, Point, Selection, Want
from esteq.system.system import Sums, System

# The share of a regressor's squares that is left when the effects absorb it: the square of a solve's error.
_ABSORBED = 1e-19
_COLLINEAR = 1e-14  # and the share of the largest that is left of a combination, by the rounding of S
_SAME_POINT = 3e-6  # standard errors; under the probe with which a root is verified


class Profile:
    """The partialled rows at one β, and their sums. It is the `Point` of the profiled equations."""

    def __init__(self, state: State) -> None:
        self.state, self.beta = state, state.beta
        self._lock = threading.Lock()

        self._rows: Evaluation | None = None

    @cached_property
    def V(self) -> ByLevel:
        """The bread's, but for levels without a slope, as where Huber's ψ is flat in all their rows.

        Their equations are taken out of the scores by regression, so that errors do not depend on the origin
        of a regressor.
        """
        state, bread = self.state, self.state.bread
        V = bread.V
        for f, diagonal in enumerate(bread.table.diagonals):
            if diagonal.all() or not state.equations.route.may_kink:
                continue

            def sums(chunk: Chunk, f: int = f, V: ByLevel = V) -> tuple[Any, Any]:
                own, scores = chunk.values[1][f], Partialled(chunk, bread.U, V).scores
                return chunk.sums(f, own * own), chunk.sums(f, own, Scaled(scores))

            squares, products = state.reduce(sums)
            more = products / np.where((diagonal == 0) & (squares > 0), squares, np.inf)[:, None]
            V = [own + more if g == f else own for g, own in enumerate(V)]
        return V

    @cached_property
    def _sums(self) -> tuple[Array, Array, Array]:
        U, V = self.state.bread.U, self.V

        def sums(chunk: Chunk) -> tuple[Array, Array, Array]:
            rows = Partialled(chunk, U, V)
            jacobian, scores = rows.jacobian, rows.scaled_scores
            weighted = Scaled(scores.matrix, times(scores.weight, chunk.weights))
            return scores.total(chunk.counts), jacobian, gram(weighted.dense, chunk.freq)

        return self.state.reduce(sums)

    @cached_property
    def absorbed(self) -> tuple[Array, Array] | None:
        """The equations and the directions, as columns, in which S is only what the solves have left over."""
        bread, (_, jacobian, _) = self.state.bread, self._sums
        rows, columns = (np.where(size > 0, size, 1) for size in bread.sizes)
        if not np.isfinite(jacobian).all():
            return None
        left, values, right = np.linalg.svd(jacobian / rows[:, None] / columns)
        error = bread.table.error
        whole = abs(bread.corner / rows[:, None] / columns).max()
        null = values <= max(_ABSORBED, (100 * error) ** 2) * whole + max(_COLLINEAR, error / 100) * values[0]
        if not null.any():
            return None
        left, right = (np.where(abs(x) > NEGLIGIBLE_PART, x, 0) for x in (left[:, null], right[null].T))
        return left / rows[:, None], right / columns[:, None]

    @cached_property
    def _cleaning(self) -> list[Array] | None:
        """Projections that make the absorbed parts exactly zero, so that they look like any collinear columns."""
        if self.absorbed is None:
            return None
        found = []
        for null, size in zip(self.absorbed, self.state.bread.sizes, strict=True):
            size = np.where(size > 0, size, 1)
            basis = np.linalg.qr(null * size[:, None]).Q
            projection = np.eye(len(size)) - basis @ basis.T
            found.append(np.where(abs(projection) > ROUNDING, projection, 0) / size[:, None] * size)
        return found

    @property
    def sums_of_all(self) -> Sums:
        """Over the rows that the effects were solved on."""
        total, jacobian, meat = self._sums
        if self._cleaning is not None:
            left, right = self._cleaning
            total, jacobian, meat = total @ left, left.T @ jacobian @ right, left.T @ meat @ left
        return Sums(total, jacobian, meat, None)

    def near(self, beta: Array) -> Profile | None:
        """The same rows for another β, if that is within the solver's tolerance of this one."""
        if "_sums" not in self.__dict__:
            return None
        _, jacobian, meat, _ = self.sums_of_all
        change, nobs = jacobian @ (beta - self.beta), self.state.support.data.nobs
        allowed = min(_SAME_POINT, 3 * ARRIVED * nobs**0.5)
        with np.errstate(all="ignore"):
            inverse = np.linalg.pinv(jacobian / (size := abs(jacobian).max(axis=0) + 1e-300)) / size[:, None]
        se = np.sqrt(abs(np.vecdot(inverse @ meat, inverse)))
        se = np.minimum(se, 1 + np.minimum(abs(beta), abs(self.beta)))  # where ψ has faded, errors are huge
        if not (abs(beta - self.beta) <= allowed * se + 10 * EPS * abs(beta)).all():
            return None
        twin = Profile(self.state.following(beta))
        twin.state.__dict__.update(bread=self.state.bread, totals=self.state.totals)
        total, *others = self._sums
        twin.__dict__.update(_sums=(total + change, *others), V=self.V, absorbed=self.absorbed)
        return twin

    def release(self) -> None:
        """Forget the record, which on some routes holds a column for each factor."""
        self._rows = None

    def on_part(self, part: Data) -> Profile:
        """The same effects and partialling, for the rows of one partition."""
        twin = Profile(self.state.on(replace(self.state.support, data=part)))
        twin.state.__dict__["bread"] = self.state.bread
        twin.__dict__.update(V=self.V, _cleaning=self._cleaning)
        return twin

    def partialled(self, rows: Selection) -> Partialled:
        state = self.state
        with self._lock:
            if self._rows is None:
                signs = state.support.signs if state.support.holds else ()
                self._rows = Evaluation(state.equations, state.support.data, state.beta, state.alphas, signs)
            chunk = self._rows.chunk(Span(rows, None, None, None))
        return Partialled(chunk, state.bread.U, self.V)

    @cached_property
    def _counts(self) -> Array | None:
        """Marks the rows that the effects were solved on, unless that is all of them."""
        data = self.state.support.data
        if data.kept is None:
            return None
        marked = np.zeros(data.rows.n, bool)
        marked[data.kept] = True
        return marked

    def _cleaned(self, values: Array, rows: Selection, side: int) -> Array:
        if self._counts is not None and not (counts := self._counts[rows]).all():
            values = np.where(counts[:, None], values, 0.0)
        return values if self._cleaning is None else values @ self._cleaning[side]

    def scores(self, rows: Selection) -> Array:
        return self._cleaned(self.partialled(rows).scores, rows, 0)

    def factors(self, rows: Selection) -> Factors:
        left, right, predictors = self.partialled(rows).factors
        return Factors(self._cleaned(left, rows, 0), self._cleaned(right, rows, 1), predictors)

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        scores, jacobian = self.scores(rows), None
        if want.jacobian:
            left, right, _ = self.factors(rows)
            jacobian = np.tensordot(scale_rows(left, weights), right, ((0, 1), (0, 1)))
            jacobian = jacobian if want.directions is None else jacobian @ want.directions
        return Partial(scale_rows(scores, weights).sum(axis=0), jacobian, scores)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None, "_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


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


class Profiled(Equations):
    """The effects depend on the rows and their weights, so these equations hold their own `data`.

    Each solve for the effects begins from `anchor`, an earlier solution, or else from `start`.
    """

    name, may_jump, may_mix = "profiled", False, False

    def __init__(self, start: State, *, cold: bool = True) -> None:
        self.start, self.cold, self.bordered = start, cold, start.equations
        self.data: Data = start.support.data
        self.anchor: Profile | None = None
        self.latest: Profile | None = None
        self.failure: SolverFailure | None = None  # of the last solve for the effects
        # Once there is a root: the rows that add to any sum, what the fit shows, and what covariances see.
        self.reported: Data | None = None
        self.result: Any = None
        self.influence_type: Any = None
        self.scores_type: Any = None
        inner, p = self.bordered.route.arrangement, len(start.beta)
        kept = [place for place, key in enumerate(inner.keys) if key not in map(str, self.bordered.effects)]
        if len(kept) + len(start.alphas) == len(inner.keys):
            shapes, axes, keys = (tuple(x[i] for i in kept) for x in (inner.shapes, inner.axes, inner.keys))
            self.arrangement = Arrangement(inner.n, shapes, axes, keys)
        else:
            self.arrangement = Arrangement(inner.n, ((inner.n, p),), (0,), ("",))
        self.psi = Psi(self._all_rows, (), self.bordered.layout)

    def _all_rows(self, params: Any) -> list[Array]:
        scores = self.at(flatten(params)[0]).scores(slice(0, self.arrangement.n))
        columns = np.split(scores, np.cumsum(self.arrangement.widths)[:-1], axis=1)
        blocks = zip(columns, self.arrangement.shapes, self.arrangement.axes, strict=True)
        return [(x[0] if axis is None else x.T if axis else x).reshape(shape) for x, shape, axis in blocks]

    @property
    def underlying(self) -> Equations:
        return self.bordered.route

    reason = property(lambda self: self.underlying.reason)
    linear = property(lambda self: self.underlying.linear)
    may_kink = property(lambda self: self.underlying.may_kink)
    exact = property(lambda self: self.underlying.exact)
    block_rows = property(lambda self: self.underlying.block_rows)

    def labels(self) -> dict[int, str]:
        labels = self.underlying.labels()
        return {i: labels[place] for i, place in enumerate(self.bordered.others[1]) if place in labels}

    def with_effects_given(self, beta: Array) -> tuple[Equations, Array, list[int]] | None:
        if (profile := self.profile(beta)) is None:
            return None
        bordered = self.bordered
        return bordered.route_at(profile.state.alphas), bordered.theta(beta), bordered.others[0]

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        return None  # it is looked for in ψ itself

    def subsample(self, rows: Array) -> None:
        return None

    def crosses_pole(self, beta0: Array, beta1: Array, data: Any = None, equations: Any = None) -> bool:
        if self.linear or self.anchor is None or not self.underlying.may_have_poles:
            return False
        bordered, alphas = self.bordered, self.anchor.state.alphas
        ends = bordered.theta(beta0), bordered.theta(beta1)
        return bool(data.map_reduce(lambda part: bordered.route_at(alphas, part).crosses_pole(*ends, part)))

    def reweighted(self, weights: Array) -> Profiled:
        state = self.start if self.anchor is None else self.anchor.state
        data = state.support.data.reweighted(weights)
        twin = Profiled(state.on(replace(state.support, data=data)), cold=False)
        twin.reported = self.reported and self.reported.reweighted(weights)
        return twin

    def on_part(self, part: Data) -> Equations:
        return _OnPart(self, part)  # type: ignore[return-value]

    def settle(self, state: State) -> Profile:
        """Take a state in which the effects have been solved."""
        self.latest = Profile(state)
        # Rows that a trial point has separated may not be so at the root.
        if self.anchor is None or state.support is self.anchor.state.support:
            self.anchor = self.latest
        return self.latest

    def profile(self, beta: Array) -> Profile | None:
        """None if the effects have no root at this β."""
        for known in filter(None, (self.latest, self.anchor)):
            if (known.beta == beta).all():
                return known
        if self.latest is not None and (twin := self.latest.near(beta)) is not None:
            self.latest = twin
            return twin
        state = (
            self.start.moved(beta, self.start.alphas)
            if self.anchor is None
            else self.anchor.state.following(beta)
        )
        with np.errstate(all="ignore"):
            try:
                return self.settle(solved(state, cold=self.cold and self.anchor is None))
            except SolverFailure as failure:
                self.failure = failure
                return None

    def at(self, beta: Array) -> Point:
        if (profile := self.profile(beta)) is None:
            return _Nowhere(self.arrangement.n, len(beta))
        profile.sums_of_all  # noqa: B018 (rows are cleaned by what these show, and threads must not race for them)
        return profile

    def sums_of_all(self, data: Data, beta: Array, want: Want) -> Sums | None:
        """What `System.sums` asks for, if it is over the rows that the effects are solved on."""
        if not any(data.counts_like(own) for own in (self.data, self.reported) if own is not None):
            return None
        if (
            not (want.jacobian or want.scores)
            and (anchor := self.anchor) is not None
            and (anchor.beta != beta).any()
        ):
            # The partialled total is right to second order in the effects, so a short move needs no solve.
            state = anchor.state.following(beta)
            if anchor.state.imbalance(state.totals) <= ARRIVED:
                total = anchor.state.bread.partialled(state.totals)
                return Sums(
                    total if anchor._cleaning is None else total @ anchor._cleaning[0], None, None, None
                )
        if (profile := self.profile(beta)) is None:
            total, jacobian, meat = np.full(len(beta), np.nan), *np.full((2, len(beta), len(beta)), np.nan)
        else:
            total, jacobian, meat, _ = profile.sums_of_all
        if want.jacobian and want.directions is not None:
            jacobian = jacobian @ want.directions
        return Sums(total, jacobian if want.jacobian else None, meat if want.scores else None, None)

    def objective(self, beta: Array) -> float:
        """The sum of the function of which ψ is the gradient. A separated row counts with its limit."""
        if (profile := self.profile(beta)) is None:
            return np.nan
        state, bordered = profile.state, self.bordered
        theta = bordered.theta(beta)

        alphas = state.alphas

        def total(part: Data) -> Array:
            route: Any = bordered.route_at(alphas, part)
            values = route.psi.with_function(route.psi.function.values, 1)
            rows = values.matrix(theta, Arrangement(part.rows.n, ((part.rows.n,),), (0,), ("",)))
            kept = slice(None) if part.kept is None else part.kept
            return scale_rows(rows, part.counts)[kept].sum(axis=0)

        return float(state.support.data.map_reduce(total)[0])


@sums_of.register
def _sums(route: Profiled, data: Data, beta: Array, want: Want) -> tuple[Any, ...]:
    """Solving for the effects has given the sums already, unless the rows count otherwise."""
    return route.sums_of_all(data, beta, want) or sums_of.dispatch(object)(route, data, beta, want)


class _OnPart:
    """Profiled equations on one partition, at the points where the effects have been solved for already."""

    name = "partialled"

    def __init__(self, whole: Profiled, part: Data) -> None:
        self._whole, self._part = whole, part
        self.arrangement = replace(whole.arrangement, n=part.rows.n)
        self.psi, self.block_rows, self.exact, self.linear = whole.psi, whole.block_rows, True, whole.linear
        self.has_factors = True

    def at(self, beta: Array) -> Point:
        for known in filter(None, (self._whole.latest, self._whole.anchor)):
            if (known.beta == beta).all():
                return known.on_part(self._part)
        return _Nowhere(self._part.rows.n, len(beta))


def profiled_system(bordered: Bordered, data: Data, beta: Array) -> System:
    pairs = zip(bordered.effects.values(), bordered.factors, strict=True)
    alphas = [np.full(groups.size, effects.start) for effects, groups in pairs]
    return System(Profiled(State(bordered, Support(data), beta, alphas)), data)
