"""The partialled rows at one β where the effects solve their own equations, and the sums of those rows."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.data.base import Data, Span
from esteq.effects.chunks import Chunk, Evaluation
from esteq.effects.columns import Scaled, times
from esteq.effects.newton import ARRIVED
from esteq.effects.partialled import Partialled
from esteq.effects.state import State
from esteq.linalg.cross_table import ByLevel
from esteq.linalg.matrices import gram, or_one, scale_rows
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART, ROUNDING
from esteq.system.passes import Sums
from esteq.system.route import Factors, Partial, Selection, Want

# The share of a regressor's squares that is left when the effects absorb it: the square of a solve's error.
_ABSORBED = 1e-19
_COLLINEAR = 1e-14  # and the share of the largest that is left of a combination, by the rounding of S
_MARGIN = 100  # by which those are raised for a cross-table that has an error of its own
_SAME_POINT = 3e-6  # standard errors; under the probe with which a root is verified


class Absorption(NamedTuple):
    """Where S is only what the solves have left over, because the effects absorb some regressors."""

    directions: Array  # of β, as columns
    # Projections of the equations and of β that make those parts exactly zero, like any collinear columns'.
    left: Array
    right: Array


def _projection(null: Array, size: Array) -> Array:
    basis = np.linalg.qr(null * size[:, None]).Q
    projection = np.eye(len(size)) - basis @ basis.T
    return np.where(abs(projection) > ROUNDING, projection, 0) / size[:, None] * size


class Solution:
    """Of a state in which the effects have been solved for."""

    def __init__(self, state: State) -> None:
        self.state = state

    @once
    def V(self) -> ByLevel:
        """The bread's, but for levels without a slope, as where Huber's ψ is flat in all their rows.

        Their equations are taken out of the scores by regression, so that errors do not depend on the origin
        of a regressor.
        """
        state, U, V = self.state, self.state.bread.U, self.state.bread.V
        for f, diagonal in enumerate(state.bread.table.diagonals):
            if diagonal.all() or not state.equations.route.may_kink:
                continue

            def sums(chunk: Chunk, f: int = f, V: ByLevel = V) -> tuple[Any, Any]:
                own = chunk.level_scores[f]
                return chunk.sums(f, own * own), chunk.sums(f, own, Partialled(chunk, U, V).scores)

            squares, products = state.reduce(sums)
            more = products / np.where((diagonal == 0) & (squares > 0), squares, np.inf)[:, None]
            V = [own + more if g == f else own for g, own in enumerate(V)]
        return V

    def reduce(self, f: Any, data: Data | None = None) -> Any:
        """The sum of `f` over `Partialled` chunks, of the state's own data or of some of those."""
        U, V, state = self.state.bread.U, self.V, self.state if data is None else self.state.on(data)
        return state.reduce(lambda chunk: f(Partialled(chunk, U, V)))

    @once
    def _raw_sums(self) -> tuple[Array, Array, Array]:
        def sums(rows: Partialled) -> tuple[Array, Array, Array]:
            chunk = rows.chunk
            jacobian = np.sum([left.cross(right, chunk.counts) for left, right in rows.terms], axis=0)
            weighted = Scaled(rows.scores.matrix, times(rows.scores.weight, chunk.weights))
            return rows.scores.total(chunk.counts), jacobian, gram(weighted.dense, chunk.freq)

        return self.reduce(sums)

    @once
    def absorption(self) -> Absorption | None:
        bread, jacobian = self.state.bread, self._raw_sums[1]
        if not (len(jacobian) and np.isfinite(jacobian).all()):
            return None
        error, (rows, columns) = bread.table.error, or_one(bread.sizes)
        floor = max(_ABSORBED, (_MARGIN * error) ** 2) * abs(bread.corner / rows[:, None] / columns).max()
        parts = SVD(jacobian, rows, columns, tolerance=max(_COLLINEAR, error / _MARGIN), floor=floor)
        if parts.rank == len(jacobian):
            return None
        left, right = (
            np.where(abs(null) * size[:, None] > NEGLIGIBLE_PART, null, 0)
            for null, size in ((parts.left_null_space.T, rows), (parts.null_space, columns))
        )
        return Absorption(right, _projection(left, rows), _projection(right, columns))

    @once
    def sums(self) -> Sums:
        """Over the rows that the effects were solved on."""
        total, jacobian, meat = self._raw_sums
        if self.absorption is None:
            return Sums(total, jacobian, meat, None)
        _, left, right = self.absorption
        return Sums(total @ left, left.T @ jacobian @ right, left.T @ meat @ left, None)

    @once
    def _reach(self) -> Array:
        """The standard errors of β, but no more than its size, since they are huge where ψ has faded."""
        inverse = SVD.equilibrated(self.sums.jacobian).inverse
        return np.minimum(
            np.sqrt(abs(np.vecdot(inverse @ self.sums.meat, inverse))), 1 + abs(self.state.beta)
        )

    def near(self, beta: Array) -> Solution | None:
        """The same rows for another β, if that is within the solver's tolerance of this one."""
        step, sums = beta - self.state.beta, self.sums
        allowed = min(_SAME_POINT, 3 * ARRIVED * self.state.data.nobs**0.5)
        if not (
            np.isfinite(sums.jacobian).all()
            and (abs(step) <= allowed * self._reach + 10 * EPS * abs(beta)).all()
        ):
            return None
        twin = copy.copy(self)
        twin.state = self.state.nudged(beta)
        twin.__dict__["sums"] = sums._replace(total=sums.total + sums.jacobian @ step)
        return twin

    def total_near(self, beta: Array) -> Array | None:
        """The total at another β, if the effects that the bread predicts there will do: it has their error squared."""
        totals = self.state.following(beta).totals
        if not self.state.imbalance(totals) <= ARRIVED:
            return None
        total = self.state.bread.partialled(totals)
        return total if self.absorption is None else total @ self.absorption.left


class PartialledRows:
    """A solution's rows on one part of the data. It is the `Point` of the profiled equations."""

    def __init__(self, solution: Solution, part: Data) -> None:
        self.solution, self._part, self._absorption = solution, part, solution.absorption

    @cached_property
    def _source(self) -> Evaluation:
        return self.solution.state.evaluator()(self._part)

    @cached_property
    def _is_left_out(self) -> Array | None:
        """Marks the rows that the effects were not solved on, if there are any."""
        if self._part.kept is None:
            return None
        marked = np.ones(self._part.n, bool)
        marked[self._part.kept] = False
        return marked

    def chunk(self, rows: Selection) -> Chunk:
        return Chunk(self._source, Span(rows, None, None, None))

    def partialled(self, rows: Selection) -> Partialled:
        return Partialled(self.chunk(rows), self.solution.state.bread.U, self.solution.V)

    def _cleaned(self, found: Scaled, rows: Selection, in_equations: bool) -> Array:
        values = found.dense
        if self._is_left_out is not None and (left_out := self._is_left_out[rows]).any():
            values = np.where(left_out[:, None], 0.0, values)
        if self._absorption is None:
            return values
        return values @ (self._absorption.left if in_equations else self._absorption.right)

    def scores(self, rows: Selection) -> Array:
        return self._cleaned(self.partialled(rows).scores, rows, True)

    def factors(self, rows: Selection) -> Factors:
        found = self.partialled(rows)
        lefts = [self._cleaned(left, rows, True) for left, _ in found.terms]
        rights = [self._cleaned(right, rows, False) for _, right in found.terms]
        sides = lefts, rights, [term.predictor for term in found.chunk.terms]
        return Factors(*(side[0][None] if len(side) == 1 else np.array(side) for side in sides))

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        scores, jacobian = self.scores(rows), None
        if want.jacobian:
            left, right, _ = self.factors(rows)
            jacobian = np.tensordot(scale_rows(left, weights), right, ((0, 1), (0, 1)))
            jacobian = jacobian if want.directions is None else jacobian @ want.directions
        return Partial(scale_rows(scores, weights).sum(axis=0), jacobian, scores)
