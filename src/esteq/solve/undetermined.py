"""Directions in which the equations have no unique, finite root.

There are two kinds. Where the bread is singular, its null space is *flat*: a redundant dummy, or a small group
whose residuals are all past Huber's threshold. Along a *diverging* direction ψ fades to zero without changing
sign, as under separation; far enough out, that direction is flat too. So both are handled alike: some
parameters are held, as many equations are dropped, the rest is solved, and the dropped equations must hold.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.linalg.bread import Bread, equilibrate
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART, ROUNDING
from esteq.solve.linearization import MAX_BREAD_ERROR, MAX_CONDITION, Linearization, moved, preconditioners
from esteq.solve.loop import TINY, Search, SolverFailure
from esteq.system.system import System

_FLOOR = 1e-10  # smaller singular values are not scaled up to one, which would make rounding as large
_NULL_BY_DIFFERENCES = 1e-8  # a singular value that finite differences cannot tell from zero
_SHORTEST_STRETCH = 1e-7  # of the largest parameter; a flat stretch that is shorter counts as none

_CANDIDATES = 24  # points of a failed search from which a ray is followed
_FADED = 0.01  # the share of Newton's step that is left where ψ counts as having faded
# Two of Newton's steps leave at least e⁻² of a tail that fades for ever, and next to nothing of a finite root.
_SLOWEST_APPROACH = 0.05
_MAX_STEPS_TO_FADE = 256  # enough for a tail like 1/β
_MAX_STEPS_TO_LIMIT = 2.0**20
_AT_LIMIT = 1e-10  # the share of its slope that ψ may keep at what is taken for its limit
_GONE = 1e-6  # the same, beside the other directions, where the bread is already singular


@dataclass(frozen=True, eq=False)
class NullSpace:
    """Directions that the bread does not see at `beta`, and the equations that no direction moves."""

    system: System
    beta: Array
    right: Array  # (k, d), with A @ right = 0
    left: Array  # (d, k), with left @ A = 0
    scales: tuple[Array, Array]  # that equilibrate the equations and the directions
    slack: Array  # how far from zero each equation's sum may be, and still count as solved
    infinite: bool = False

    @property
    def directions(self) -> Array:
        """The null space as a (d, p) array in the user's parameters, cleared of rounding."""
        basis = self.system.directions
        units = np.linalg.norm(basis * self.scales[1], axis=1)
        return _echelon((basis @ self.right).T / np.where(units > 0, units, 1)) * units

    @property
    def equations(self) -> Array:
        """`left`, cleared of rounding, which would otherwise be all there is of an equation that is zero."""
        return _echelon(self.left / self.scales[0]) * self.scales[0]

    def complement(self) -> System:
        """The system with a parameter held, and an equation dropped, for each of these directions."""
        rows, columns = self.scales
        held = _pivots(self.right.T / columns)
        # A parameter's own equation goes with it if that will do, which keeps a symmetric bread symmetric.
        scaled = np.linalg.qr((self.left / rows).T)[0].T
        own = np.linalg.svd(scaled[:, held], compute_uv=False)[-1] > NEGLIGIBLE_PART**0.5
        identity = np.eye(self.system.k)
        left = np.delete(identity, held if own else _pivots(scaled), axis=0)
        return self.system.restricted(left, np.delete(identity, held, axis=1))

    def is_structural(self) -> bool:
        """Whether the equations repeat one another, or ψ ignores even a long move, as opposed to a flat stretch."""
        system = self.system
        total, _, meat, _ = system.sums(self.beta, meat=True)
        spread = np.sqrt(meat.diagonal())
        if (np.vecdot(self.left @ meat, self.left) <= NEGLIGIBLE_PART * (abs(self.left) @ spread) ** 2).any():
            return True
        direction = self.right[:, 0] / abs(self.right[:, 0] / self.scales[1]).max()
        change = system.total(self.beta + moved(system, system.nobs * direction)) - total
        return bool((abs(change) <= _FADED * spread).all())

    def centre(self, beta: Array, directions: Array) -> Array:
        """A point inside the flat stretch along each direction. From its edge, any step could push a row over."""
        system = self.system
        if self.infinite or not system.route.may_kink:
            return beta
        total, size = system.total(beta), abs(beta).max() or 1.0
        distances = size * np.geomspace(_SHORTEST_STRETCH, 1, 16)

        def extent(direction: Array) -> float:
            def has_changed(distance: float) -> bool:
                return not (abs(system.total(beta + distance * direction) - total) <= self.slack).all()

            count = bisect(distances, False, key=has_changed)
            return distances[count - 1] if count else 0.0

        for direction in directions:
            unit = direction / abs(direction).max()
            beta = beta + (extent(unit) - extent(-unit)) / 2 * unit
        return beta

    def is_solved_at(self, beta: Array) -> bool:
        """Whether the equations that `complement` drops hold too."""
        return bool((abs(self.left @ self.system.total(beta)) <= abs(self.left) @ self.slack).all())


def _echelon(rows: Array) -> Array:
    """The same span, in a basis where a row that involves few columns has exact zeros for the others."""
    rows = np.linalg.solve(rows[:, _pivots(rows)], rows)
    return np.where(abs(rows) > NEGLIGIBLE_PART, rows, 0)


def _pivots(matrix: Array) -> Array:
    """The columns of a wide matrix that are furthest from dependent; among equals, the last."""
    from scipy.linalg import qr

    preference = 1 + np.linspace(0, 0.01, matrix.shape[1])  # so that rounding never breaks a tie
    rows = np.linalg.qr(matrix.T)[0].T
    return np.sort(qr(rows * preference, mode="r", pivoting=True)[1][: len(matrix)])


def flat_directions(system: System, beta: Array) -> NullSpace | None:
    """The null space of the bread at a point, or None if it has none."""
    _, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    if not (np.isfinite(jacobian).all() and np.isfinite(meat).all()):
        return None
    slack = NEGLIGIBLE_PART * np.sqrt(meat.diagonal()) + ROUNDING * abs(jacobian) @ system.magnitude(beta)
    if system.route.may_jump and not jacobian.any() and meat.any():
        jacobian = meat  # a step function has no slope to go by, but collinear columns show in its meat
    elif system.route.exact:
        left, right = preconditioners(jacobian, _FLOOR)
        if (precise := system.restricted(left, right, precise=True)).precise:
            _, matrix, _, error = precise.sums(beta, jacobian=True)
            assert error is not None
            U, values, V = np.linalg.svd(matrix)
            noise = np.vecdot(abs(U.T) @ error, abs(V)) / MAX_BREAD_ERROR
            if (null := values <= np.maximum(noise, 1 / (MAX_CONDITION * _FLOOR))).any():
                return NullSpace(
                    system, beta, right @ V[null].T, U.T[null] @ left, equilibrate(jacobian), slack
                )
            return None
    rows, columns = equilibrate(jacobian)
    U, values, V = np.linalg.svd(jacobian * rows[:, None] * columns)
    is_exact = system.route.exact or jacobian is meat
    if not (null := values <= (ROUNDING / 100 if is_exact else _NULL_BY_DIFFERENCES) * values[0]).any():
        return None
    return NullSpace(system, beta, columns[:, None] * V[null].T, U.T[null] * rows, (rows, columns), slack)


def faded_directions(flat: NullSpace, origin: Array) -> NullSpace | None:
    """The directions in which ψ and its slope have both faded, on the way from a point where the bread is regular.

    Far out under separation the bread is singular to rounding in some of these alone. The rest would pass for
    determined, with the ratio of two vanishing sums as their error.
    """
    system = flat.system
    before, here = (system.sums(beta, jacobian=True, meat=True) for beta in (origin, flat.beta))
    equations, directions = preconditioners(before.jacobian)
    U, values, V = np.linalg.svd(equations @ here.jacobian @ directions)
    if not (null := values <= _GONE * values[0]).any():
        return None
    right, left = directions @ V[null].T, U.T[null] @ equations
    if not (np.vecdot(left @ here.meat, left) <= _GONE * np.vecdot(left @ before.meat, left)).all():
        return None
    slack = flat.slack + _GONE * np.sqrt(before.meat.diagonal())
    return NullSpace(system, flat.beta, right, left, equilibrate(before.jacobian), slack, infinite=True)


class Ray:
    """The line along Newton's step from a point, in multiples of that step."""

    def __init__(self, origin: Linearization, search: Search) -> None:
        self.origin, self.search = origin, search
        self.move = moved(origin.system, origin.step)

    def remaining(self, steps: float) -> tuple[float, float]:
        """What is left of Newton's step so far out, as shares of it: along the ray, and in all."""
        origin, beta = self.origin, self.origin.beta + steps * self.move
        if (self.search.inside(beta) != beta).any():
            return np.nan, np.nan
        left, step = origin.bread.solve(origin.system.total(beta)) / origin.unit, origin.step / origin.unit
        return left @ step / (step @ step), float(np.linalg.norm(left) / np.linalg.norm(step))

    def diverges(self) -> bool:
        """Whether the ray leads outward, and Σψ fades to zero along it: gradually, and never changing sign."""
        if not (self.move * self.origin.beta)[self.moves].sum() > 0:
            return False
        steps, before = 1, 1.0
        while steps <= _MAX_STEPS_TO_FADE:
            along, in_all = self.remaining(steps)
            if not (_SLOWEST_APPROACH if steps <= 2 else -ROUNDING) < along < before:
                return False
            if in_all <= _FADED:
                return abs(self.remaining(1.5 * steps)[0]) <= _FADED
            steps, before = 2 * steps, along
        return False

    @property
    def moves(self) -> Array:
        """Marks the parameters that run off, as opposed to those that only settle."""
        origin, basis = self.origin, self.origin.system.directions
        se = np.sqrt(abs(np.vecdot(basis @ origin.bread.sandwich(origin.sums.meat), basis)))
        distances = abs(self.move) / (se + ROUNDING * abs(origin.beta) + TINY)
        return distances > _FADED * distances.max()

    def limit(self) -> NullSpace | None:
        """The directions that are flat at a point so far out that ψ has reached its limit."""
        origin, bread = self.origin, self.origin.bread.matrix
        system, (equations, directions) = origin.system, preconditioners(bread)
        # In this basis the bread is the identity at the origin, so what has faded further out stands out.
        # Row by row it is dense and dear, so it is changed there only if rounding in the sums would hide the limit.
        precise = not system.route.exact or EPS * origin.condition > _AT_LIMIT
        whitened = system.restricted(equations, directions, precise=precise)
        step = equations @ origin.sums.total
        # The ray also moves parameters that only settle. The second round goes along the flat directions alone.
        for _ in range(2):
            beta = self._furthest(whitened, step)
            if not np.isfinite(matrix := whitened.jacobian(beta)).all():
                return None
            U, values, V = np.linalg.svd(matrix)
            if not (null := values <= _FADED).any():
                return None
            step = V[null].T @ V[null] @ step
        slack = _FADED * (abs(origin.sums.total) + NEGLIGIBLE_PART * origin.spread) + origin.rounding[0]
        right, left = directions @ V[null].T, U.T[null] @ equations
        return NullSpace(system, beta, right, left, equilibrate(bread), slack, infinite=True)

    def _furthest(self, whitened: System, step: Array) -> Array:
        """Double a step until the slope along it has faded away, or rounding has taken over."""
        beta, slope, times = self.origin.beta, 1.0, 2.0
        while slope > _AT_LIMIT and times <= _MAX_STEPS_TO_LIMIT:
            further = self.origin.beta + times * moved(whitened, step)
            if not (left := abs(step @ whitened.jacobian(further) @ step) / (step @ step)) < slope / 2:
                break
            beta, slope, times = further, left, 2 * times
        return beta


def diverging_ray(system: System, path: list[Array], search: Search) -> Ray | None:
    return next(diverging_rays(system, path, search), None)


def diverging_rays(system: System, path: list[Array], search: Search) -> Iterator[Ray]:
    """Rays along which ψ is shown to fade. The path of a failed search only suggests where to look.

    Early points are tried first, since later ones may be so far out that ψ is rounding alone.
    """
    if system.route.linear or len(path) < 3:
        return
    for place in np.unique(np.geomspace(2, len(path) - 1, _CANDIDATES).astype(int)):
        try:
            ray = Ray(Linearization(system, path[place]), search)
        except SolverFailure:
            continue
        if ray.diverges():
            yield ray


def partialled_out(restricted: System, null: NullSpace, beta: Array) -> Array | None:
    """The equations of `restricted`, less their regression on the dropped ones; None if those are all zero.

    Dropped equations have no slope, so adding them changes no estimate, but it changes the scores. This choice
    gives the same errors however the parameters are coded.
    """
    route_left, own = null.system.left, null.equations
    dropped = own if route_left is None else own @ route_left
    assert restricted.left is not None
    both = System(restricted.route, restricted.data, np.vstack([dropped, restricted.left]), restricted.right)
    meat, d = both.sums(beta, meat=True).meat, len(dropped)
    sizes = abs(own) @ np.sqrt(null.system.sums(beta, meat=True).meat.diagonal()) + TINY
    values, vectors = np.linalg.eigh(meat[:d, :d] / np.outer(sizes, sizes))
    if not (varies := values > NEGLIGIBLE_PART**2).any():
        return None
    axes = vectors[:, varies] / sizes[:, None]
    return restricted.left - meat[d:, :d] @ axes @ Bread(np.diag(values[varies])).solve(axes.T @ dropped)
