"""A covariance matrix, with what is needed to test and report it.

A contrast is a row of k numbers in the root's directions: `C @ root.basis` for the user's C.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.satterthwaite import Satterthwaite
from esteq.errors import CovarianceError

NEGLIGIBLE = 1e-11  # a variance this far below the plain sandwich's is rounding
TOLERATED = 0.1  # the most variance that may go unseen, as a share of that which is seen


def quadratic(contrasts: Array, matrix: Array) -> Array:
    """cᵀMc for each row c."""
    return np.vecdot(contrasts @ matrix, contrasts)


class Joint(NamedTuple):
    """The null distribution of a Wald statistic W on q restrictions.

    W is χ²(q) where `df` is infinite. Otherwise `scale` · W / q is F(q, `df`).
    """

    name: str  # "chi-squared", "F" or "HTZ"
    df: float
    scale: float = 1.0


class Blind(NamedTuple):
    """A contrast c has no valid error where cᵀ(seen)c < cᵀ(floor)c."""

    seen: Array
    floor: Array
    reason: str

    def hides(self, contrasts: Array) -> Array:
        return quadratic(contrasts, self.seen) < quadratic(contrasts, self.floor)

    def hides_a_mix(self, contrasts: Array) -> bool:
        """Whether any combination of the contrasts is hidden."""
        size = np.sqrt(abs(quadratic(contrasts, self.seen)) + abs(quadratic(contrasts, self.floor)))
        scaled = contrasts / np.where(size > 0, size, 1)[:, None]
        return bool(np.linalg.eigvalsh(scaled @ (self.seen - self.floor) @ scaled.T)[0] < -1e-14)


@dataclass(frozen=True, eq=False)
class Variance:
    """A covariance of the estimates, and what is needed to use and report it."""

    matrix: Array  # k × k in the root's directions; the user's is root.basis @ matrix @ root.basis.T
    label: str  # short, to head a column: "HC3"
    description: str  # the estimator and its factor, for the display
    df: float = np.inf  # of the reference t distribution; with `satterthwaite`, see `dfs`
    notes: tuple[str, ...] = ()  # whole sentences for the display
    rank: float = np.inf  # the most restrictions that can be tested together
    blind: tuple[Blind, ...] = ()
    satterthwaite: Satterthwaite | None = None
    replicates: Array | None = None  # a row of the user's parameters for each resample

    def plain(self) -> dict[str, Any]:
        """The fields in built-in types and arrays, as pickles hold them."""
        law = self.satterthwaite
        return vars(self) | {
            "blind": [tuple(spot) for spot in self.blind],
            "satterthwaite": law and (law.batches, law.scale, law.information),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Variance:
        blind, law = tuple(Blind(*spot) for spot in plain["blind"]), plain["satterthwaite"]
        return replace(cls(**plain), blind=blind, satterthwaite=law and Satterthwaite(*law))

    def withheld(self, contrasts: Array) -> Array:
        """For each contrast, whether it has no valid error."""
        hidden = np.zeros(len(contrasts), bool)
        for spot in self.blind:
            hidden |= spot.hides(contrasts)
        return hidden

    def why(self, contrasts: Array) -> str:
        """Why some of these contrasts have no valid error."""
        return " ".join(spot.reason for spot in self.blind if spot.hides(contrasts).any())

    def dfs(self, contrasts: Array) -> Array:
        """The degrees of freedom of each contrast's t distribution; infinite for the normal."""
        dfs = np.full(len(contrasts), float(self.df))
        if self.satterthwaite is not None:
            for row in np.flatnonzero(~self.withheld(contrasts) & (quadratic(contrasts, self.matrix) > 0)):
                dfs[row] = self.satterthwaite.df(contrasts[row : row + 1])
        return dfs

    def joint(self, contrasts: Array) -> Joint:
        """How to test independent contrasts together. Raises where they cannot be."""
        count = len(contrasts)
        if count > self.rank:
            raise CovarianceError(
                f"{count} restrictions cannot be tested together: the {self.label} covariance "
                f"({self.description}) has rank {self.rank:.0f} at most. Test fewer at a time."
            )
        for spot in self.blind:
            if spot.hides_a_mix(contrasts):
                raise CovarianceError(f"These restrictions cannot be tested. {spot.reason}")
        if self.satterthwaite is None:
            return Joint("chi-squared" if self.df == np.inf else "F", self.df)
        wishart = self.satterthwaite.df(contrasts)
        if wishart <= count - 1:
            raise CovarianceError(
                f"The clusters carry {wishart:.1f} degrees of freedom, too few for the HTZ test of {count} "
                "restrictions. Test fewer at a time."
            )
        return Joint("HTZ", wishart - count + 1, (wishart - count + 1) / wishart)
