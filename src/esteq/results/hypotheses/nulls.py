"""The null hypotheses g(β) = t for every t, with the estimates under each.

They are numbered by z, which is about the distance of t from the estimate in standard errors. If g is linear, or a
ratio of linear functions, each null hypothesis is a hyperplane. Any other is solved on its tangent planes in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.delta import differentiate
from esteq.cov.variance import quadratic
from esteq.data.params import Layout, flatten
from esteq.errors import CovarianceError, EsteqError, IdentificationError, InputError
from esteq.linalg.bread import Bread
from esteq.linalg.tolerances import NEGLIGIBLE_PART, ROUNDING
from esteq.results.derived import delta
from esteq.results.derived.resampled import require_same_function, values_at
from esteq.results.hypotheses.equations import FitEquations, NullEquations
from esteq.results.hypotheses.inversion import Pieces, Untestable, joined
from esteq.results.hypotheses.restricted import Restriction
from esteq.results.hypotheses.restrictions import Restrictions
from esteq.results.hypotheses.stacked import StackEquations
from esteq.results.hypotheses.wald import null_in_words, null_values
from esteq.results.scales.scale import Scale
from esteq.results.selection import one_array
from esteq.solve.loop import SolverFailure

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

_PROBES = (1.0, -3.0, 10.0, -40.0)  # standard errors, at which a function that seems a ratio is checked
_SAME_VALUE = 1e-7  # relative; what a gradient by differences leaves
_APPROACH = (0.125, 0.25, 0.5, 0.75)  # shares of the way to a null value, at which to solve first
_TANGENT_PLANES = 60  # the most that are tried; the iteration converges linearly
_SETTLED = 1e-8  # standard errors
_RELAXATION = (0.02, 5.0)  # the bounds on Aitken's factor; a negative one would lead to the farthest point
_JUST_PAST = 1e-3  # standard errors beyond the last value that was solved, where a domain may have ended
_SINGULAR_SLOPE = 100  # a gradient that has grown or shrunk so many times marks the end of a function's range


def equations_in(fit: Estimate, what: Any) -> list[str]:
    """The texts given, unless they are all names."""
    texts = list(what) if isinstance(what, list | tuple) else [what]
    are_equations = all(isinstance(text, str) for text in texts) and not all(text in fit for text in texts)
    return texts if are_equations else []


class Function(NamedTuple):
    """What a user's key, text or function means. `named` are its positions, if it is just some parameters."""

    words: str
    f: Callable[[Any], Any]
    layout: Layout
    named: list[int] | None = None
    equated: Any = False  # whether each of its values is the gap between two sides
    scale: Scale | None = None  # its working scale, if that cannot be found from `f`

    @classmethod
    def of(cls, fit: Estimate, what: Any) -> Function:
        if callable(what):
            return cls("the function given", what, delta.argument_of(fit))
        if isinstance(what, Mapping):
            raise InputError("Give a name and value=, or an equation such as 'a = 2 * b', and not a dict.")
        if texts := equations_in(fit, what):
            gaps = Restrictions(texts, fit._layout, fit.names)
            return cls("; ".join(texts), gaps, fit._flat, equated=np.array(gaps.equated()))
        places = fit._places(what)
        return cls(
            ", ".join(fit.names[i] for i in places), lambda beta: beta[np.array(places)], fit._flat, places
        )

    def of_first(self, size: int) -> Function:
        """The same function, of `size` parameters that begin with the user's."""
        if (own := self.layout.size) == size:
            return self
        return self._replace(f=lambda beta: self.f(self.layout.unpack(beta[:own])), layout=one_array((size,)))


def under_null(result: Any, what: Any) -> tuple[NullEquations, Function]:
    """The equations of a fit or a stack, and the function of their parameters that the user means."""
    function, whole = Function.of(result, what), result._under_null()
    if not hasattr(type(whole), "_independent"):
        return FitEquations(whole), function.of_first(len(whole._point))
    tested = whole._with(whole._point, _layout=function.layout).transform(function.f)
    if tested._undetermined.any():
        raise CovarianceError(f"There is no test of {function.words}. {tested._why_unknown}")
    equations, own = StackEquations(whole), len(whole._point)
    if whole._scale is None and whole._recipe is None:
        return equations, function.of_first(len(equations.estimate._point))
    require_same_function(whole)

    def of_shift(beta: Array) -> Any:
        return function.f(function.layout.unpack(values_at(whole, beta[None, own:])[0]))

    return equations, function._replace(
        f=of_shift, layout=equations.estimate._flat, named=None, scale=tested._working
    )


def require_testable(fit: Estimate, rows: Array, words: str, *, wald: bool) -> Array:
    """The textbook standard errors of `rows @ beta`. They need be valid only for a test that uses them, as Wald's does.

    A row's leverage can be one by chance where instruments are weak, which is just where a score test is wanted.
    """
    tested = fit._derived(rows @ fit._point, rows)
    se = np.sqrt(abs(quadratic(tested._contrast, fit._variance.matrix)))
    is_unusable = (
        wald | tested._undetermined.any(axis=1) | (se <= NEGLIGIBLE_PART * abs(rows) @ abs(fit._point))
    )
    if (tested._unknown & is_unusable).any():
        raise CovarianceError(f"There is no test of {words}. {tested._why_unknown}")
    if tested._fixed.any():
        raise InputError(f"There is no test of {words}, which does not depend on any free parameter.")
    if not (se > 0).all():
        raise CovarianceError(f"There is no test of {words}, whose standard error is zero.")
    return se


class Nulls:
    """For a function that is linear on its working scale. The subclasses are for the rest."""

    unit = 1.0  # the change in z over which the test can change much
    is_linear = True

    def __init__(self, equations: NullEquations, scale: Scale, gradient: Array, se: float) -> None:
        self.equations, self.scale, self._se, self._row = equations, scale, se, gradient / se
        self._fit, self._estimates = equations.estimate, equations.estimate._point
        involved = np.flatnonzero(gradient).tolist()
        self._named = involved if len(involved) == 1 else None
        self._solved = {0.0: self._estimates}
        self._gradients: dict[float, Array] = {}

    @property
    def gradient(self) -> Array:
        """(1, p), at the estimates."""
        return self._row[None]

    @cached_property
    def _restricted(self) -> Restriction:
        return self.equations.restriction(self._named)

    def bounds(self) -> tuple[float, float]:
        """The range of z that the user's bounds allow, if the function has one parameter."""
        if self._named is None or not self.is_linear:
            return -np.inf, np.inf
        (place,) = self._named
        low, high = sorted(
            self._row[place] * (np.array(self.equations.bounds(place)) - self._estimates[place])
        )
        return low, high

    def position(self, value: float) -> float:
        """The z of a value of the function."""
        return float((self.scale.working(value) - self.scale.inner)[0] / self._se)

    def values(self, pieces: Pieces) -> Array:
        """Intervals of z, as intervals of the function's values."""
        ends = self.scale.inner[0] + self._se * np.array(pieces).ravel()
        ends = self.scale.natural(ends[:, None])
        return np.array(joined(list(map(tuple, np.sort(ends.reshape(-1, 2)))))).reshape(-1, 2)

    def ends_at(self, z: float) -> bool:
        """Whether the function itself goes no further than this value, which is the last that was solved."""
        beta, row = self.at(z)
        return not self.equations.is_possible(beta + np.sign(z) * _JUST_PAST * row[0] / (row[0] @ row[0]))

    def at(self, z: float) -> tuple[Array, Array]:
        """The estimates under one null hypothesis, and its (1, p) gradient there."""
        if z not in self._gradients:
            try:
                with np.errstate(all="ignore"):
                    beta, row = self._solve(z, self._start(z))
                if not self.equations.is_possible(beta):
                    raise Untestable(z)
            except (SolverFailure, EsteqError, ArithmeticError, ValueError) as error:
                raise Untestable(z) from error
            self._solved[z], self._gradients[z] = beta, row
        return self._solved[z], self._gradients[z]

    def distance(self, z: float) -> float:
        """That of a null hypothesis from the estimates, in standard errors."""
        return abs(z) / self._error(self._gradient(z)[None])

    def _error(self, row: Array) -> float:
        return float(np.sqrt(quadratic(row @ self._fit._contrast, self._fit._variance.matrix)[0]))

    def reached(self, z: float) -> tuple[Array, Array]:
        """`at`, by way of nearer values."""
        for share in _APPROACH:
            if not self.equations.is_linear and share * abs(z) > self.unit:
                with suppress(Untestable):
                    self.at(share * z)
        return self.at(z)

    def direction(self, z: float) -> Array:
        """The sign of the function's gap from its null value, where the step along the gradient is positive."""
        return self.scale.direction

    def _start(self, z: float) -> Array:
        """The line through the two nearest solutions."""
        # Where ψ jumps, the root depends a little on the start.
        if self.equations.is_linear or self.equations.jumps:
            return self._estimates
        near, *others = sorted(self._solved, key=lambda other: abs(other - z))
        if not others:
            return self._solved[near]
        slope = (self._solved[others[0]] - self._solved[near]) / (others[0] - near)
        return self._solved[near] + (z - near) * slope

    def _gradient(self, z: float) -> Array:
        return self._row

    def _solve(self, z: float, start: Array) -> tuple[Array, Array]:
        row = self._gradient(z)[None]
        start = self._restricted.predicted(row, z - row @ (start - self._estimates), start)
        return start if self.equations.is_linear else self._restricted.from_nearby(row, start), row


class _Ratio(Nulls):
    """For a function that a move d changes by Gd / (1 + bd).

    With G in standard errors, and b = cG + b⊥, that change is z / (1 + cz) on the hyperplane (G − z b⊥)d = z.
    Making b⊥ uncorrelated with G puts the hyperplane that is farthest from the estimates at z = ±∞.
    """

    is_linear = False

    def __init__(self, equations: NullEquations, scale: Scale, gradient: Array, se: float, b: Array) -> None:
        super().__init__(equations, scale, gradient, se)
        both = np.array([self._row, b]) @ self._fit._contrast
        (_, self._c), (_, spread) = both @ self._fit._variance.matrix @ both.T
        self._across = b - self._c * self._row
        self.unit = 1 / np.sqrt(max(1.0, spread - self._c**2))
        if np.count_nonzero((gradient != 0) | (b != 0)) > 1:
            self._named = None

    def _gradient(self, z: float) -> Array:
        return self._row - z * self._across

    def position(self, value: float) -> float:
        change = super().position(value)
        return change / ((1 - self._c * change) or ROUNDING)

    def direction(self, z: float) -> Array:
        return self.scale.direction * np.sign(1 + self._c * z)

    def values(self, pieces: Pieces) -> Array:
        if not (c := self._c):
            return super().values(pieces)
        changes: Pieces = []
        for piece in pieces:
            low, high = (1 / c if np.isinf(z) else z / (1 + c * z) for z in piece)
            changes += [(low, np.inf), (-np.inf, high)] if piece[0] < -1 / c < piece[1] else [(low, high)]
        return super().values(changes)


class _Curved(Nulls):
    """For any other function. The fixed-point iteration over tangent planes has Aitken's acceleration."""

    is_linear = False

    def __init__(
        self, equations: NullEquations, scale: Scale, gradient: Array, se: float, function: Function
    ) -> None:
        super().__init__(equations, scale, gradient, se)
        self._function, self._errors = function, np.nan_to_num(self._fit.se)
        self._weights = np.divide(1, self._errors, np.zeros(len(gradient)), where=self._errors > 0)

    def _tangent(self, beta: Array) -> tuple[float, Array]:
        """The z of the function's value at `beta`, and the gradient of that."""
        found = differentiate(self._function.f, self._function.layout, beta, self._errors)
        slope = self.scale.at(found.value).slope
        return self.position(found.value[0]), found.derivative / (slope * self._se)

    def distance(self, z: float) -> float:
        beta, row = self.at(z)
        return float(abs(row[0] @ (beta - self._estimates))) / self._error(row)

    def ends_at(self, z: float) -> bool:
        steepness = [
            np.linalg.norm(row * self._errors) for row in (self._tangent(self._solved[z])[1], self._row)
        ]
        return bool(max(steepness) > _SINGULAR_SLOPE * min(steepness)) or super().ends_at(z)

    def _solve(self, z: float, start: Array) -> tuple[Array, Array]:
        beta, factor, last = start, 1.0, None
        for _ in range(_TANGENT_PLANES):
            here, row = self._tangent(beta)
            if not (np.isfinite(here) and np.isfinite(row).all() and row.any()):
                break
            on_plane = self._restricted.predicted(row, np.array([z - here]), beta)
            step = self._restricted.from_nearby(row, on_plane) - beta
            scaled = step * self._weights
            if abs(scaled).max() <= _SETTLED * (1 + abs(z)):
                return beta + step, row
            if last is not None and (change := scaled - last).any():
                factor = float(np.clip(-factor * (last @ change) / (change @ change), *_RELAXATION))
            beta, last = beta + factor * step, scaled
        raise SolverFailure("no progress", beta)


def _denominator(fit: Estimate, function: Function, scale: Scale, gradient: Array) -> Array | None:
    """The b for which a move d changes the function's working value by Gd / (1 + bd), if there is one."""
    rng, centre = np.random.default_rng(0), scale.inner[0]
    errors = np.sqrt(abs(fit._variance.matrix.diagonal()))
    moves = [fit._contrast @ (size * errors * rng.standard_normal(len(errors))) for size in _PROBES]

    def change(move: Array) -> float:
        return float(
            scale.working(flatten(function.f(function.layout.unpack(fit._point + move)))[0])[0] - centre
        )

    def holds(b: Array) -> bool:
        return all(
            abs(found * (1 + b @ d) - gradient @ d)
            <= _SAME_VALUE * abs(gradient @ d) + ROUNDING * (abs(found) + abs(centre)) * (1 + abs(b @ d))
            for d, found in zip(moves, changes, strict=True)
        )

    try:
        with np.errstate(all="ignore"):
            if not np.isfinite(changes := [change(move) for move in moves]).all():
                return None
            if holds(np.zeros(len(gradient))):
                return np.zeros(len(gradient))
            there = differentiate(function.f, function.layout, fit._point + moves[0], np.nan_to_num(fit.se))
            slope = scale.at(there.value).slope
            ratio = gradient @ moves[0] / np.float64(changes[0])  # 1 + bd
            b = (gradient * ratio - there.derivative[0] / slope * ratio**2) / (gradient @ moves[0])
            return b if holds(b) else None
    except (ArithmeticError, ValueError):  # a ratio is defined nearly everywhere
        return None


def nulls_of(equations: NullEquations, function: Function, *, wald: bool) -> Nulls:
    """The null hypotheses about a function that has one value."""
    fit = equations.estimate
    identity = np.eye(len(fit._point))
    if function.named is None:
        value, derivative, _, scale = delta.linearised(fit, function.f, function.layout, identity)
        scale = function.scale or scale
    else:
        value, derivative = fit._point[function.named], identity[function.named]
        scale = Scale.of("identity", value)
    if len(value) != 1:
        raise InputError(
            f"Name one parameter, or give a function with one value; {function.words} has {len(value)}."
        )
    gradient = np.where(fit._fixed, 0, derivative[0]) / scale.slope
    (se,) = require_testable(fit, gradient[None], function.words, wald=wald)
    denominator = np.zeros(len(gradient)) if function.named else _denominator(fit, function, scale, gradient)
    if denominator is None:
        return _Curved(equations, scale, gradient, se, function)
    if (denominator := np.where(fit._fixed, 0, denominator)).any():
        return _Ratio(equations, scale, gradient, se, denominator)
    return Nulls(equations, scale, gradient, se)


class Null(NamedTuple):
    """One null hypothesis, and the estimates under it."""

    words: str
    beta: Array
    rows: Array  # the restrictions' gradients there, signed so that a positive step is above the null value


def _jointly(equations: NullEquations, function: Function, null: Array) -> tuple[Array, Array]:
    """The estimates at which a function with several values equals `null`, by its tangent planes in turn."""
    fit, restricted = equations.estimate, equations.restriction(None)
    beta, errors, last = fit._point, np.nan_to_num(fit.se), np.zeros(1)
    for _ in range(_TANGENT_PLANES):
        found = differentiate(function.f, function.layout, beta, errors)
        rows, gaps = np.where(fit._fixed, 0, found.derivative), null - found.value
        if Bread(rows @ restricted.moves(rows)).is_singular:
            raise InputError(f"The restrictions {function.words} repeat or contradict one another.")
        if (abs(gaps) + abs(rows - last) @ errors <= _SAME_VALUE * abs(rows) @ errors).all():
            return beta, rows
        beta, last = restricted.from_nearby(rows, restricted.predicted(rows, gaps, beta)), rows
    raise SolverFailure("no progress", beta)


def null_of(equations: NullEquations, function: Function, value: Any, *, wald: bool) -> Null:
    """The hypothesis that a function equals `value`, which by default is that of no effect."""
    fit, named, identity = equations.estimate, function.named, np.eye(len(equations.estimate._point))
    if named is None:
        found = delta.linearised(fit, function.f, function.layout, identity)
        rows, no_effect = found.derivative, (function.scale or found.scale).null
    else:
        rows, no_effect = identity[named], np.zeros(len(named))
    value = np.where(function.equated, 0, no_effect) if value is None else value
    null = null_values(value, len(rows), [fit.names[place] for place in named or ()])
    words = null_in_words(function.words, null, function.equated)
    require_testable(fit, rows, function.words, wald=wald)
    try:
        if named is not None:
            return Null(words, equations.restriction(named).holding(named, null), rows)
        if len(null) > 1:
            return Null(words, *_jointly(equations, function, null))
        nulls = nulls_of(equations, function, wald=wald)
        if not np.isfinite(z := nulls.position(null[0])):
            raise InputError(
                f"The null hypothesis asks for {null[0]:g}, a value that {function.words} cannot take."
            )
        beta, rows = nulls.reached(z)
        return Null(words, beta, nulls.direction(z) * rows)
    except (SolverFailure, Untestable) as error:
        raise IdentificationError(
            f"No estimates were found at which {words}, so the test does not apply. Use wald."
        ) from error
