"""The variances that come from no one set of scores: stated by the user, pooled, or summed over independent sources."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Joint, NotEstimable, Variance, quadratic
from esteq.errors import listing
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import ROUNDING


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Variance):
    """Rubin's rules: the mean covariance within the imputations, plus `between`.

    The degrees of freedom are Barnard and Rubin's (1999).
    """

    imputations: int
    between: Array  # (1 + 1/imputations) times the covariance of the estimates across them
    complete_df: Array  # of each estimate, had nothing been missing
    lacking: Array  # marks the estimates that have no error in some imputation
    reason: str

    def plain(self) -> dict[str, Any]:
        names = "matrix label description imputations between complete_df lacking reason rests_on"
        return {name: getattr(self, name) for name in names.split()}

    def doubtful(self, contrasts: Array) -> Array:
        return np.asarray(contrasts[:, self.lacking].any(axis=1))

    def why(self, contrasts: Array) -> str:
        return self.reason if self.withheld(contrasts).any() else ""

    def remarks(self, contrasts: Array, names: Sequence[str]) -> list[str]:
        return [f"Some errors are withheld. {why}"] if (why := self.why(contrasts)) else []

    def _df(self, missing: Any, complete: Any) -> Any:
        """From the share of the variance that is due to the missing data."""
        with np.errstate(divide="ignore"):
            observed = (1 - 2 / (complete + 3)) * complete * (1 - missing)
            return 1 / (missing**2 / (self.imputations - 1) + 1 / observed)

    def _complete(self, contrasts: Array) -> Array:
        return np.where(contrasts != 0, self.complete_df, np.inf).min(axis=1)

    def dfs(self, contrasts: Array) -> Array:
        total = quadratic(contrasts, self.matrix)
        missing = np.divide(quadratic(contrasts, self.between), total, np.zeros(len(total)), where=total > 0)
        return self._df(missing, self._complete(contrasts))

    def joint(self, contrasts: Array) -> Joint:
        """F, with the degrees of freedom of the contrasts' mean share of missing information."""
        total, between = (contrasts @ matrix @ contrasts.T for matrix in (self.matrix, self.between))
        missing = np.trace(square_root(total).inverse @ between) / len(contrasts)
        return Joint("F", float(self._df(missing, self._complete(contrasts).min())))


def _lacking(variance: Variance) -> tuple[NotEstimable, ...]:
    if isinstance(variance, Pooled) and variance.lacking.any():
        return (NotEstimable(0 * variance.matrix, np.diag(variance.lacking).astype(float), variance.reason),)
    return variance.not_estimable


@dataclass(frozen=True, eq=False, kw_only=True)
class Independent(Variance):
    """The sum of `loading @ source.matrix @ loading.T`, with Welch and Satterthwaite's degrees of freedom."""

    sources: Sequence[Variance]
    loadings: Sequence[Array]

    @classmethod
    def of(
        cls,
        sources: Sequence[Variance],
        loadings: Sequence[Array],
        names: Sequence[Sequence[str]],
        withhold: bool,
    ) -> Independent:
        pairs = list(zip(sources, loadings, strict=True))
        matrix = np.sum([loading @ source.matrix @ loading.T for source, loading in pairs], axis=0)
        label = " + ".join(dict.fromkeys(source.label for source in sources))
        each = "; ".join(
            f"{listing(own)} ({source.label})" for own, source in zip(names, sources, strict=True)
        )
        return cls(
            (matrix + matrix.T) / 2,
            label,
            f"independent sources: {each}",
            df=min(source.df for source in sources),
            notes=tuple(dict.fromkeys(note for source in sources for note in source.notes)),
            rank=sum(min(source.rank, len(source.matrix)) for source in sources),
            not_estimable=tuple(
                part.embedded(loading, source.matrix, matrix)
                for source, loading in pairs
                for part in _lacking(source)
            ),
            withhold=withhold,
            sources=sources,
            loadings=loadings,
        )

    def plain(self) -> dict[str, Any]:
        return super().plain() | {"sources": [source.plain() for source in self.sources]}

    def dfs(self, contrasts: Array) -> Array:
        total, spread = np.zeros((2, len(contrasts)))
        for source, loading in zip(self.sources, self.loadings, strict=True):
            variances = quadratic(own := contrasts @ loading, source.matrix)
            total, spread = total + variances, spread + variances**2 / source.dfs(own)
        return np.divide(total**2, spread, np.full(len(total), np.inf), where=spread > 0)

    def joint(self, contrasts: Array) -> Joint:
        """That of the one source involved, or else F with Welch's formula on the sources' mean shares."""
        super().joint(contrasts)  # for its refusals
        inverse = square_root(contrasts @ self.matrix @ contrasts.T).inverse
        spread = 0.0
        for source, loading in zip(self.sources, self.loadings, strict=True):
            own = contrasts @ loading
            share = np.vdot(inverse, own @ source.matrix @ own.T) / len(contrasts)
            if share > 1 - ROUNDING:
                return replace(source, not_estimable=()).joint(own)
            spread += share**2 / source.dfs(own).min() if share > ROUNDING else 0
        return Joint("F", 1 / spread) if spread else Joint("chi-squared", np.inf)


@dataclass(frozen=True, eq=False, kw_only=True)
class Published(Variance):
    """A covariance that the user stated. Its copies from pickles have its `identity`, so are not independent of it."""

    identity: bytes = field(default_factory=lambda: os.urandom(16))


def variance_from_plain(plain: dict[str, Any]) -> Variance:
    """Any kind of variance, from its `plain()`."""
    if "sources" in plain:
        return Independent.from_plain(plain | {"sources": [*map(variance_from_plain, plain["sources"])]})
    if "identity" in plain:
        return Published.from_plain(plain)
    return Pooled(**plain) if "imputations" in plain else Variance.from_plain(plain)
