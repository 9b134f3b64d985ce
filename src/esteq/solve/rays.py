"""Directions in which an estimate runs off to infinity: ψ fades to zero without changing sign, as under separation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from esteq._types import Array
from esteq.linalg.rank import SVD, equilibrate
from esteq.linalg.tolerances import NEGLIGIBLE_PART, ROUNDING, TINY
from esteq.solve.linearization import Linearization, moved, preconditioners
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.null_space import FADED, NullSpace
from esteq.system.system import System

_CANDIDATES = 24  # points of a failed search from which a ray is followed
# Two of Newton's steps leave at least e⁻² of a tail that fades for ever, and next to nothing of a finite root.
_SLOWEST_APPROACH = 0.05
_MAX_STEPS_TO_FADE = 256  # enough for a tail like 1/β
_MAX_STEPS_TO_LIMIT = 2.0**20
_AT_LIMIT = 1e-10  # the share of its slope that ψ may keep at what is taken for its limit
_CHANGE_OF_SIGN = 1e-9  # the share of itself by which Σψ may pass zero there, through rounding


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
            if in_all <= FADED:
                return abs(self.remaining(1.5 * steps)[0]) <= FADED
            steps, before = 2 * steps, along
        return False

    @property
    def moves(self) -> Array:
        """Marks the parameters that run off, as opposed to those that only settle."""
        origin, basis = self.origin, self.origin.system.directions
        se = np.sqrt(abs(np.vecdot(basis @ origin.bread.sandwich(origin.sums.meat), basis)))
        distances = abs(self.move) / (se + ROUNDING * abs(origin.beta) + TINY)
        return distances > FADED * distances.max()

    def limit(self) -> NullSpace | None:
        """The directions that are flat at a point so far out that ψ has reached its limit."""
        origin, bread = self.origin, self.origin.bread.matrix
        system, (equations, directions) = origin.system, preconditioners(bread)
        # In this basis the bread is the identity at the origin, so what has faded further out stands out.
        whitened = system.restricted(equations, directions, precise=not system.route.exact)
        step = equations @ origin.sums.total
        # The ray also moves parameters that only settle. The second round goes along the flat directions alone.
        for _ in range(2):
            beta, slope = self._furthest(whitened, step)
            if not np.isfinite(matrix := whitened.jacobian(beta)).all():
                return None
            if (parts := SVD(matrix, tolerance=0, floor=FADED)).rank == system.k:
                return None
            flat = parts.null_space
            step = flat @ flat.T @ step
        slack = FADED * (abs(origin.sums.total) + NEGLIGIBLE_PART * origin.spread) + origin.rounding[0]
        right, left = directions @ flat, parts.left_null_space @ equations
        first, last = left @ origin.sums.total, left @ system.total(beta)
        if first @ last < -max(slope, _CHANGE_OF_SIGN) * (first @ first):  # the root is far out, but finite
            return None
        return NullSpace(system, beta, right, left, equilibrate(bread), slack, infinite=True)

    def _furthest(self, whitened: System, step: Array) -> tuple[Array, float]:
        """Double a step until the slope along it has faded away, or rounding has taken over: the point and slope."""
        beta, slope, times = self.origin.beta, 1.0, 2.0
        while slope > _AT_LIMIT and times <= _MAX_STEPS_TO_LIMIT:
            further = self.origin.beta + times * moved(whitened, step)
            if not (left := abs(step @ whitened.jacobian(further) @ step) / (step @ step)) < slope / 2:
                break
            beta, slope, times = further, left, 2 * times
        return beta, slope


def candidates(path: list[Array]) -> list[Array]:
    """The points of a failed search from which to follow a ray.

    Early ones come first, since later ones may be so far out that ψ is rounding alone.
    """
    if len(path) < 3:
        return []
    return [path[place] for place in np.unique(np.geomspace(2, len(path) - 1, _CANDIDATES).astype(int))]


def diverging_rays(system: System, points: list[Array], search: Search) -> Iterator[Ray]:
    """Rays from these points along which ψ is shown to fade."""
    for beta in [] if system.route.linear else points:
        try:
            ray = Ray(Linearization(system, beta), search)
        except SolverFailure:
            continue
        if ray.diverges():
            yield ray


def diverging_ray(system: System, path: list[Array], search: Search) -> Ray | None:
    """The first such ray from the path of a failed search."""
    return next(diverging_rays(system, candidates(path), search), None)
