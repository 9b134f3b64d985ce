"""The bread of equations that jump, and which of its errors can be trusted.

The pointwise derivative of a jumping ψ misses a density term. The derivative of the smoothed mean has it,
and is estimated by secants that span a few standard errors. For one quantile, this makes the error a share
of the distance between two order statistics.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from esteq._types import Array
from esteq.linalg.matrices import gram
from esteq.solve.root import Root

_CRITICAL = 1.96  # of a two-sided test at 5%

# Relative changes of the errors in one round. The rounds stop at the first, or at the second after three rounds.
_STEADY, _STEADY_LATER = 0.02, 0.08
_SETTLED = 0.15  # an error that still changes by more is not reported

_MAX_ROUNDS = 8  # most errors are steady after three, and those that wander this long go on doing so
_NARROWINGS = 1, 2, 4  # of the secants, tried in turn until the errors settle

_ENOUGH_ROWS = 40  # effective rows behind an equation, with which a score test rejects on both sides
# Where a score test is tried, in standard errors: where an interval usually ends, well beyond, and past every row.
_NEAR, _FAR, _ENDLESS = (3, 6), 12, 1e6
_STRONG_TREND = 1.5  # by which a score that rises only far out must pass the critical value

_REMEDY = "Merge small groups, rein in extreme regressors, or use more data or a less extreme quantile."
_THIN = (
    "psi jumps in the parameters, and too few rows lie on one side of the estimate to bound it, as for the "
    f"median of three rows or the 0.9 quantile of thirty. {_REMEDY}"
)
_UNSETTLED = f"""\
psi jumps in the parameters, and too few rows lie near the estimate for the density there to be estimated. \
The estimate stands, but it has no reliable standard error. {_REMEDY} Or smooth the jump:
    def psi(y, q):
        return 0.5 - scipy.special.ndtr((q - y) / bandwidth)"""


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Refines a root whose bread is a first guess, in all but the equations that do not jump.

    The columns of A⁻¹L are the axes of the covariance: one standard error along each moves one
    orthogonalised equation by its own spread.
    """

    root: Root
    root_meat: Array  # L, a triangular square root of the meat
    jumping: Array  # marks equations
    varies: Array  # marks the equations that have data
    rows: Array  # the effective number of rows that carry each orthogonalised equation

    @cached_property
    def _whitening(self) -> Array:
        return np.linalg.inv(self.root_meat)

    def _total(self, step: Array) -> Array:
        return self.root.system.total(self.root.params + self.root.basis @ step)

    def refined(self) -> Root:
        """The root with a bread that agrees with its own covariance, by narrower secants if need be."""
        reason, apart = _UNSETTLED, self._thin(self.root.inverse)
        for narrowing in _NARROWINGS:
            try:
                root, settled, thin = self._iterate(narrowing, apart)
            except np.linalg.LinAlgError:
                continue
            axes, apart = root.inverse @ self.root_meat, apart | thin
            # A contrast is withheld if over a third of its variance lies along thin axes.
            seen, floor = gram(axes.T[~thin]), 2 * gram(axes.T[thin])
            shown = root.variances(seen) > root.variances(floor)
            if not shown.any():
                reason = f"The estimate stands, but it has no standard error. {_THIN}"
            elif settled[shown].all():
                return replace(root, not_estimable=(seen, floor, _THIN) if thin.any() else None)
        return replace(self.root, withheld=reason)

    def _iterate(self, narrowing: float, apart: Array) -> tuple[Root, Array, Array]:
        """The root with a new bread, which parameters' errors have settled, and which axes are thin.

        The breads of several rounds are averaged. The secants are centred where their ends balance, or the
        dense side of a tail would shrink the errors.
        """
        root, inverse, breads = self.root, self.root.inverse, []
        centre, se = np.zeros(root.k), np.full(len(root.params), np.inf)
        # Each round rotates the secants, which shortens one by about 1/√k along any axis. The term k makes up for it.
        widths = np.sqrt(np.minimum(root.nobs, 4 * self.rows) ** 0.6 / 4 + root.k + 1) / narrowing
        for turn in range(_MAX_ROUNDS):
            bread, total = self._smoothed(centre, inverse @ self.root_meat * widths, turn, apart)
            if not np.isfinite(bread).all():
                raise np.linalg.LinAlgError
            breads.append(bread)
            bread = np.where(self.jumping[:, None], np.mean(breads[len(breads) // 3 :], axis=0), root.bread)
            inverse = np.linalg.inv(bread)
            centre = centre + inverse @ (self.jumping * total)
            before, se = se, np.sqrt(abs(root.variances(inverse @ root.meat @ inverse.T)))
            if (abs(se - before) <= (_STEADY if turn < 3 else _STEADY_LATER) * se).all():
                break
        return (
            replace(root, bread=bread, inverse=inverse),
            abs(se - before) <= _SETTLED * se,
            self._thin(inverse),
        )

    def _smoothed(self, centre: Array, steps: Array, turn: int, apart: Array) -> tuple[Array, Array]:
        """The bread and Σψ, averaged over the ellipsoid with this centre and these half-axes.

        The secants are turned another way each time, but for those `apart`, which would swamp the others.
        """
        turned = ~apart | apart.all()
        steps[:, turned] = steps[:, turned] @ _rotation(int(turned.sum()), turn)
        low, high = (
            np.array([self._total(step + moves * centre) for step, moves in zip(side.T, turned, strict=True)])
            for side in (-steps, steps)
        )
        return np.linalg.solve(steps.T, (low - high) / 2).T, (low + high)[turned].mean(axis=0) / 2

    def _thin(self, inverse: Array) -> Array:
        """Marks the axes that are thin: too few rows lie on one side of the estimate to bound it."""
        return np.array([self._is_thin(*axis) for axis in enumerate((inverse @ self.root_meat).T)])

    def _is_thin(self, place: int, axis: Array) -> bool:
        """Whether a score test accepts points however far along an axis, so that no interval has an end."""
        equation = self._whitening[place]
        here = equation @ self.root.total
        if not (self.jumping[place] and self.varies[place]) or (
            self.rows[place] > _ENOUGH_ROWS and abs(here) < 1
        ):
            return False

        def is_bounded(side: int) -> bool:
            def score(far: float) -> float:
                return side * equation @ self._total(-side * far * axis)

            needed = max(_CRITICAL, side * here + 1)
            if any(score(far) >= needed for far in ((*_NEAR, _ENDLESS) if self.root.k == 1 else _NEAR)):
                return True
            # Further out, rows that the axis barely moves add a trend, which counts only if it is strong.
            near, far = score(_FAR), score(2 * _FAR)
            return min(near, 2 * near - far) >= needed or far >= needed + _STRONG_TREND

        return not (is_bounded(-1) and is_bounded(1))


@lru_cache(maxsize=64)
def _rotation(size: int, turn: int) -> Array:
    return np.linalg.qr(np.random.default_rng(turn).standard_normal((size, size)))[0]
