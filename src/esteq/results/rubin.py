"""The covariance of estimates pooled over imputations, with Barnard and Rubin's (1999) degrees of freedom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Joint, Variance, quadratic


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Variance):
    """`matrix` is the mean covariance within the imputations, plus `between`."""

    imputations: int
    between: Array  # (1 + 1/imputations) times the covariance of the estimates across them
    complete_df: Array  # of each estimate, had nothing been missing
    lacking: Array  # marks the estimates that have no error in some imputation
    reason: str

    def plain(self) -> dict[str, Any]:
        names = "matrix label description imputations between complete_df lacking reason"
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
        missing = np.trace(np.linalg.pinv(total, hermitian=True) @ between) / len(contrasts)
        return Joint("F", float(self._df(missing, self._complete(contrasts).min())))
