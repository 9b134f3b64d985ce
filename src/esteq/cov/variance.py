"""A covariance matrix, with what is needed to test and report it.

A contrast is a row of k numbers in the working directions: `C @ influence.basis` for the user's C.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.degrees import Degrees
from esteq.cov.satterthwaite import Satterthwaite
from esteq.errors import CovarianceError, listing
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import EPS, ROUNDING

if TYPE_CHECKING:
    from esteq.cov.estimability import Units

NEGLIGIBLE = 1e-11  # a variance this far below the plain sandwich's is rounding
# The most variance that may go unseen, as a share of that which is seen. A 95% interval then covers 89%:
# at a quarter it would cover 92%, and at 0.85 it would cover 85%.
TOLERATED = 0.5
_EIGENVALUE_ERROR = 50 * EPS  # of a small matrix whose entries are about one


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


class NotEstimable(NamedTuple):
    """A contrast c has no valid error where cᵀ(seen)c < cᵀ(floor)c."""

    seen: Array
    floor: Array
    reason: str

    def hides(self, contrasts: Array) -> Array:
        return quadratic(contrasts, self.seen) < quadratic(contrasts, self.floor)

    @property
    def hides_all(self) -> bool:
        return Bread(self.floor - self.seen).is_definite

    def hides_a_mix(self, contrasts: Array) -> bool:
        """Whether any combination of the contrasts is hidden."""
        size = np.sqrt(abs(quadratic(contrasts, self.seen)) + abs(quadratic(contrasts, self.floor)))
        scaled = contrasts / or_one(size)[:, None]
        return bool(np.linalg.eigvalsh(scaled @ (self.seen - self.floor) @ scaled.T)[0] < -_EIGENVALUE_ERROR)

    def embedded(self, loading: Array, own: Array, whole: Array) -> NotEstimable:
        """The same among more directions, where a contrast c is `c @ loading` of those that it has now.

        `own` and `whole` are the two covariances. Rounding in a contrast that does not involve these directions
        must not count, so every other one is seen a little, on the scale of `seen`.
        """
        size, variances = abs(self.seen.diagonal()) + abs(self.floor.diagonal()), own.diagonal()
        scale = np.median(size[variances > 0] / variances[variances > 0]) if (variances > 0).any() else 1.0
        elsewhere = ROUNDING**2 * scale * abs(whole.diagonal()) * ~loading.any(axis=1)
        seen, floor = (loading @ form @ loading.T for form in (self.seen, self.floor))
        return NotEstimable(seen + np.diag(elsewhere), floor, self.reason)


@dataclass(frozen=True, eq=False)
class Variance:
    """A covariance of the estimates, and what is needed to use and report it."""

    matrix: Array  # k × k in the working directions; the user's is basis @ matrix @ basis.T
    label: str  # short, to head a column: "HC3"
    description: str  # the estimator and its factor, for the display
    df: float = np.inf  # of the reference t distribution; with `satterthwaite` or `degrees`, see `dfs`
    notes: tuple[str, ...] = ()  # whole sentences for the display
    rank: float = np.inf  # the most restrictions that can be tested together
    not_estimable: tuple[NotEstimable, ...] = ()
    satterthwaite: Satterthwaite | None = None
    replicates: Array | None = None  # a row of the user's parameters for each resample
    clusters: tuple[int, ...] = ()  # how many there are in each dimension
    withhold: bool = True  # or give the formula's number for what is not estimable
    degrees: Degrees | None = None
    shifts: Array | None = None  # of each bootstrap replicate, in the working directions; NaN if it failed
    units: tuple[Units, ...] = ()  # the groups that it takes together, until `estimability` has judged them
    rests_on: tuple[bytes, ...] = ()  # the marks of earlier estimates whose error is part of it

    def plain(self) -> dict[str, Any]:
        """The fields in built-in types and arrays, as pickles hold them."""
        law = self.satterthwaite
        plain: dict[str, Any] = vars(self) | {
            "satterthwaite": law and (law.batches, law.scale, law.information),
            "degrees": self.degrees and self.degrees.plain(),
        }
        del plain["units"]
        plain["blind"] = [tuple(part) for part in plain.pop("not_estimable")]
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Variance:
        fields, law = dict(plain), plain["satterthwaite"]
        fields["not_estimable"] = tuple(NotEstimable(*part) for part in fields.pop("blind"))
        fields["degrees"] = (effects := plain.get("degrees")) and Degrees(*effects)
        return replace(cls(**fields), satterthwaite=law and Satterthwaite(*law))

    def without(self, *parts: NotEstimable) -> Variance:
        """The same, with more contrasts that are not estimable."""
        return replace(self, not_estimable=(*self.not_estimable, *parts)) if parts else self

    def narrowed(self, directions: Array, parameters: Array) -> Variance:
        """For some of its directions and parameters alone. The others are those of absorbed effects."""
        block = np.ix_(directions, directions)
        parts = (NotEstimable(seen[block], floor[block], why) for seen, floor, why in self.not_estimable)
        return replace(
            self,
            matrix=self.matrix[block],
            not_estimable=tuple(parts),
            replicates=None if self.replicates is None else self.replicates[:, parameters],
            shifts=None if self.shifts is None else self.shifts[:, directions],
            degrees=self.degrees and self.degrees.narrowed(directions),
            satterthwaite=self.satterthwaite and self.satterthwaite.narrowed(directions),
        )

    def doubtful(self, contrasts: Array) -> Array:
        """For each contrast, whether it has no valid error."""
        hidden = np.zeros(len(contrasts), bool)
        for part in self.not_estimable:
            hidden |= part.hides(contrasts)
        return hidden

    def withheld(self, contrasts: Array) -> Array:
        """For each contrast, whether its error is NaN."""
        return self.doubtful(contrasts) if self.withhold else np.zeros(len(contrasts), bool)

    def why(self, contrasts: Array) -> str:
        """Why some of these contrasts have no valid error."""
        return " ".join(
            dict.fromkeys(part.reason for part in self.not_estimable if part.hides(contrasts).any())
        )

    def remarks(self, contrasts: Array, names: Sequence[str]) -> list[str]:
        """The notes for a display of these contrasts."""
        if not (doubtful := self.doubtful(contrasts)).any():
            return [*self.notes]
        if self.withhold:
            note = (
                f"Some errors are withheld. {self.why(contrasts)} withhold=False gives the textbook numbers."
            )
        else:
            which = listing(names[place] for place in np.flatnonzero(doubtful).tolist())
            note = f"The textbook errors of {which} are not valid (withhold=False). {self.why(contrasts)}"
        return [*self.notes, note]

    def dfs(self, contrasts: Array) -> Array:
        """The degrees of freedom of each contrast's t distribution; infinite for the normal."""
        dfs = np.full(len(contrasts), float(self.df))
        if self.satterthwaite is None and self.degrees is None:
            return dfs
        rows = np.flatnonzero(~self.withheld(contrasts) & (quadratic(contrasts, self.matrix) > 0))
        if self.satterthwaite is not None:
            dfs[rows] = [self.satterthwaite.df(contrasts[row : row + 1]) for row in rows]
        elif self.degrees is not None and len(rows):
            dfs[rows] = self.degrees.dfs(contrasts[rows])
        return dfs

    def joint(self, contrasts: Array) -> Joint:
        """How to test independent contrasts together. Raises where they cannot be."""
        count = len(contrasts)
        if count > self.rank:
            raise CovarianceError(
                f"{count} restrictions cannot be tested together: the {self.label} covariance "
                f"({self.description}) has rank {self.rank:.0f} at most. Test fewer at a time."
            )
        for part in self.not_estimable:
            if self.withhold and part.hides_a_mix(contrasts):
                raise CovarianceError(f"These restrictions cannot be tested. {part.reason}")
        if (law := self.satterthwaite or self.degrees) is None:
            return Joint("chi-squared" if self.df == np.inf else "F", self.df)
        wishart = law.df(contrasts)
        if wishart <= count - 1:
            raise CovarianceError(
                f"The clusters carry {wishart:.1f} degrees of freedom, too few for the HTZ test of {count} "
                "restrictions. Test fewer at a time."
            )
        return Joint(
            "HTZ" if self.satterthwaite else "F", wishart - count + 1, (wishart - count + 1) / wishart
        )
