"""The numeric route: ψ is called as it is, and differentiated by finite differences."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.compiler.lower.poles import is_pole
from esteq.compiler.plain.agreement import AGREEMENT
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.compiler.unrecorded.differences import LEAST_STEP, are_slight, find_step, slope_near
from esteq.data.arrays import Table
from esteq.data.base import Data
from esteq.data.gaps import Gaps
from esteq.errors import EsteqError
from esteq.limits import require_memory
from esteq.linalg.matrices import dense
from esteq.system.changes import Closure, Inputs, arguments_of, has_nan
from esteq.system.compared_text import require_no_compared_text, take_part
from esteq.system.route import Equations, Factors, Partial, Selection, Want

_SAME = 1e-12  # relative; BLAS may round the same sum differently in different rows
_FIRST_STEP = 1e-5  # relative; about the cube root of the rounding error, which suits a central difference
_LONGEST_STEP = 1e-2, 1e-3  # relative and absolute; a step kept from an earlier point is cut to the larger
_EXTRAPOLATED = 10  # times the plain step, from which extrapolation starts
_INSIDE = 0.25, 0.5, 0.75  # quantiles, one of which is likely to be in a band such as x.between(a, b)
_CONSISTENT = 3e-9  # relative; differences that add up as well as this need no extrapolation


def _filled(column: Array, quantile: float, past: float) -> Array:
    """With a quantile of its numbers, plus `past`, for each NaN. A column without any number stays as it is."""
    gaps = np.isnan(column)
    place = (quantile * (np.sum(~gaps, axis=0, keepdims=True) - 1)).astype(int)
    return np.where(gaps, np.take_along_axis(np.sort(column, axis=0), place, 0) + past, column)


@dataclass(eq=False)
class Numeric(Equations):
    """Any ψ that NumPy can run. All rows form one block."""

    psi: Psi
    arrangement: Arrangement
    reason: str | None = None
    closure: Closure | None = None
    refills: bool = True  # whether ψ may hand out one buffer, and fill it again
    steps: dict[int, Array] = field(default_factory=dict)  # the last good ones, by their directions

    name = "numeric"
    exact = False
    linear = False
    may_jump = True
    may_kink = True
    may_mix = True
    may_have_poles = True

    @property
    def block_rows(self) -> int:
        return self.arrangement.n

    @cached_property
    def ones(self) -> Array:
        return np.ones(self.arrangement.n)

    @cached_property
    def varied(self) -> Array:
        """Which equations have been seen to differ between rows. Each Jacobian adds to it."""
        return np.zeros(self.arrangement.q, bool)

    @property
    def deterministic(self) -> Array:
        return ~self.varied

    @np.errstate(all="ignore")
    def note_variation(self, scores: Array) -> None:
        self.varied[abs(scores[-1] - scores[0]) > _SAME * abs(scores[0])] = True  # two rows settle most
        if not self.varied.all():
            same = scores[:, ~self.varied]
            self.varied[~self.varied] = (abs(same - same[0]) > _SAME * abs(same[0])).any(axis=0)

    def crosses_pole(
        self, beta0: Array, beta1: Array, data: Data | None = None, equations: Array | None = None
    ) -> bool:
        """Without a record, the only denominators that can be named are the parameters themselves."""
        rows = slice(None) if data is None or data.kept is None else data.kept
        wanted = slice(None) if equations is None else equations

        def total(share: float) -> Array:
            point = self.at(beta0 + share * (beta1 - beta0))
            return point.sums(rows, None, Want()).total[wanted]

        changed = beta0 * beta1 < 0
        with np.errstate(all="ignore"):
            return any(is_pole(total, share) for share in beta0[changed] / (beta0 - beta1)[changed])

    def at(self, beta: Array) -> NumericPoint:
        return NumericPoint(self, beta)

    def labels(self) -> dict[int, str]:
        frames = [x for x in self.psi.data if isinstance(x, Table) and x.shape[1] == self.psi.layout.size]
        matrices = [x for x in self.psi.data if getattr(x, "ndim", 0) == 2]
        if len(frames) != 1 or len(matrices) != 1 or len(self.psi.layout.parts) != 1:
            return {}
        return dict(enumerate(frames[0].columns)) if self._multiplies(frames[0]) else {}

    def _multiplies(self, frame: Table) -> bool:
        """Whether ψ sees the parameters only as frame @ β, so that it ignores a change that leaves that alone."""
        if frame.text_columns or len(frame) != self.arrangement.n:
            return False
        row = int(np.argmax((frame.matrix != 0).sum(axis=1) * np.isfinite(frame.matrix).all(axis=1)))
        x = frame.matrix[row]
        unit = 0.1 / len(x) / np.where(x == 0, 1, x)
        beta, move = unit * np.cos(np.arange(len(x))), unit * np.arange(len(x))
        move -= unit * (x @ move) / (x @ unit or 1)
        before, after = (self.psi.matrix(at, self.arrangement)[row].copy() for at in (beta, beta + move))
        return bool(np.allclose(before, after, rtol=AGREEMENT, atol=0))

    def inputs(self) -> Inputs | None:
        """The rows of data that can be changed to see what ψ does, if there are any."""
        inputs = arguments_of(self.psi, self.arrangement.n)
        if inputs is None and self.closure is not None and self.closure.rows:
            return Inputs(self.psi, self.closure.rows, closure=True)
        return inputs

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        """A NaN is being compared if the numbers at and past one end of the range give its ψ, and not the other end.

        So it is if both ends give its ψ, and a number between them does not. A NaN that is filled with 0 in a column
        of counts matches the end alone.
        """
        require_no_compared_text(self.psi, lambda: self.psi.matrix(beta, self.arrangement), rows)
        gappy = self.closure.has_nan if self.closure else any(has_nan(x) for _, x in self.psi.columns())
        if not gappy or (inputs := self.inputs()) is None or inputs.rows != self.arrangement.n:
            return None
        gaps = Gaps()

        def scores(psi: Psi) -> Array:
            with gaps.run():
                return dense(psi.matrix(beta, self.arrangement))

        actual = scores(self.psi).copy()

        def is_same_with(quantile: float, past: float = 0.0) -> Array:
            psi = inputs.changed(lambda x: _filled(x, quantile, past) if has_nan(x) else x)
            return (scores(psi) == actual).all(axis=1)

        low, high, taking_part = is_same_with(0), is_same_with(1), take_part(actual)
        suspects = (low != high) & taking_part
        with suppress(Exception), np.errstate(all="ignore"):  # ψ may refuse such numbers
            if suspects.any():
                suspects &= np.where(low, is_same_with(0, -1.0), is_same_with(1, 1.0))
            for quantile in _INSIDE if (low & high).any() else ():
                suspects |= low & high & ~is_same_with(quantile) & taking_part
        compared = np.flatnonzero(suspects)
        compared = compared if rows is None else np.intersect1d(compared, rows)
        return int(compared[0]) if len(compared) else None

    def subsample(self, rows: Array) -> tuple[Numeric, None] | None:
        n, closure = self.arrangement.n, self.closure
        if (self.psi.n_data if closure is None else closure.rows) != n:
            return None
        try:
            psi = self.psi.on_rows(rows) if closure is None else Inputs(self.psi, n, closure=True).only(rows)
            arrangement = psi.arrange(psi.blocks(np.zeros(psi.layout.size)))
        except Exception:  # ψ needs all the rows, which costs time alone
            return None
        same = (arrangement.n, arrangement.q) == (len(rows), self.arrangement.q)
        closure = closure and closure._replace(rows=len(rows))
        return (replace(self, psi=psi, arrangement=arrangement, closure=closure), None) if same else None


class NumericPoint:
    def __init__(self, route: Numeric, beta: Array) -> None:
        self._route, self._beta = route, beta

    def _matrix(self, beta: Array, rows: Selection) -> Array:
        psi, arrangement = self._route.psi, self._route.arrangement
        try:
            return dense(psi.matrix(beta, arrangement)[rows])
        except (ValueError, ArithmeticError) as error:  # outside its domain, from which a solver backs off
            if isinstance(error, EsteqError):
                raise
            psi.raised[:] = [error]
            return np.full((arrangement.n, arrangement.q), np.nan)[rows]

    def scores(self, rows: Selection) -> Array:
        return self._kept(self._beta, rows)

    def _kept(self, beta: Array, rows: Selection) -> Array:
        """`_matrix`, in an array that outlasts the next call."""
        scores = self._matrix(beta, rows)
        return scores.copy() if self._route.refills else scores

    def _scale(self, scores: Array) -> Array:
        """The root mean square of each equation; NaN for one without data, which sets no scale."""
        size = np.sqrt(np.vecdot(scores.T, scores.T) / len(scores))
        if self._route.varied.all() and size.min() > 0:
            return size
        self._route.note_variation(scores)
        telling = self._route.varied & (size > 0)
        return np.where(telling, size, np.nan) if telling.any() else np.where(size > 0, size, 1.0)

    def _along(self, function: Callable[[Array], Array], direction: Array) -> Callable[[float], Array]:
        return lambda h: function(self._beta + h * direction)

    def _steps(
        self, function: Callable[[Array], Array], centre: Array, scale: Array, directions: Array
    ) -> tuple[Array, Array]:
        """A good step in each direction, and the function's values there. The last ones usually serve."""
        size = np.where(directions != 0, abs(self._beta / directions), np.inf).min(axis=1)
        key, known = hash(directions.tobytes()), self._route.steps
        steps = known[key] if key in known else _FIRST_STEP * (size + (size == 0))
        steps = np.where(
            size > 0, np.minimum(steps, np.maximum(_LONGEST_STEP[0] * size, _LONGEST_STEP[1])), steps
        )
        ahead = np.array([function(point) for point in self._beta + steps[:, None] * directions])
        for place in np.flatnonzero(~are_slight(ahead, centre, scale)):
            along = self._along(function, directions[place])
            steps[place], ahead[place] = find_step(
                along, centre, scale, steps[place], LEAST_STEP * size[place], ahead[place]
            )
        known[key] = steps
        return steps, ahead

    def _slopes(
        self,
        function: Callable[[Array], Array],
        centre: Array,
        scale: Array,
        directions: Array,
        rough: bool = False,
    ) -> tuple[Array, Array | None]:
        """The slopes along the rows of `directions`, and their errors, each with the directions first.

        Central differences are checked all at once, by a longer one in a mixed direction. If that
        disagrees, each is extrapolated from the step that suits it best.
        """
        steps, ahead = self._steps(function, centre, scale, directions)
        lengths = steps.reshape(-1, *[1] * centre.ndim)
        if rough:
            return (ahead - centre) / lengths, None
        moves, mixture = steps[:, None] * directions, 1.5 + np.cos(np.arange(len(steps)) ** 2) / 2
        changes = (ahead - np.array([function(point) for point in self._beta - moves])) / 2
        longer = mixture @ moves
        gap = (function(self._beta + longer) - function(self._beta - longer)) / 2 - (changes.T @ mixture).T
        if (abs(gap) <= _CONSISTENT * abs(changes).sum(axis=0)).all():
            return changes / lengths, gap / lengths / len(steps)
        slopes = [
            slope_near(self._along(function, direction), step, change, scale, _EXTRAPOLATED)
            for direction, step, change in zip(directions, steps, changes, strict=True)
        ]
        return np.array([slope.value for slope in slopes]), np.array([slope.error for slope in slopes])

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        scores = self.scores(rows) if want.jacobian else self._matrix(self._beta, rows)
        weights = self._route.ones[: len(scores)] if weights is None else weights
        total = weights @ scores
        if not want.jacobian:
            return Partial(total, scores=scores)
        scale = self._scale(scores) * weights.sum()
        directions = np.eye(len(self._beta)) if want.directions is None else want.directions.T
        slopes, errors = self._slopes(
            lambda b: weights @ self._matrix(b, rows), total, scale, directions, want.rough
        )
        return Partial(total, slopes.T, scores, None if errors is None else errors.T)

    def factors(self, rows: Selection) -> Factors:
        scores = self.scores(rows)
        (n, q), p = scores.shape, len(self._beta)
        require_memory(3 * n * q * p, "The Jacobian of every row, on the numeric route,")
        left, _ = self._slopes(lambda beta: self._kept(beta, rows), scores, self._scale(scores), np.eye(p))
        return self._by_parameter(left)

    def _by_parameter(self, left: Array) -> Factors:
        """The factors in which each parameter is a predictor, given the slopes of the rows in each."""
        p, n, _ = left.shape
        right = np.broadcast_to(np.eye(p)[:, None], (p, n, p))
        return Factors(left, right, np.broadcast_to(self._beta[:, None], (p, n)))
