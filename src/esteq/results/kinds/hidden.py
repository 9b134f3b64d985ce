"""A fit that shows the user's parameters alone, and not those of the sums in its ψ."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import read_only
from esteq.results.fit import Fit
from esteq.results.hypotheses.test import Test
from esteq.results.selection import one_array

_BY_PARAMETER = ("params", "_point", "_contrast", "_labels", "_drift")


class WithSums(Fit):
    """The root, and so every covariance, is that of the whole stack.

    With the sums' equations h second, the user's own have the scores ψ − A₁₂A₂₂⁻¹h and the bread A₁₁ − A₁₂A₂₂⁻¹A₂₁.
    """

    _kind: type[Fit]  # that of the whole stack's fit
    _of_whole: dict[str, Any]  # what that has in place of this one's state

    @cached_property
    def _whole(self) -> Any:
        return self._kind._of(**self._stored() | self._of_whole)

    @cached_property
    def _elimination(self) -> Array:
        """The matrix that takes the stack's equations to the user's."""
        bread, p = self._whole.bread, len(self.params)
        return np.hstack([np.eye(p), -np.linalg.solve(bread[p:, p:].T, bread[:p, p:].T).T])

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        return hiding_sums(self._whole.with_cov(cov, cluster=cluster, withhold=withhold), self._layout)

    with_cov.__doc__ = Fit.with_cov.__doc__

    def _under_null(self) -> Fit:
        return self._whole._under_null()

    @cached_property
    def bread(self) -> Array:
        """A, minus the mean Jacobian of ψ, in which the sums move with the parameters."""
        return read_only(self._elimination @ self._whole.bread[:, : len(self.params)])

    @cached_property
    def meat(self) -> Array:
        """B, the variance of the scores under this fit's covariance: cov = A⁻¹BA⁻ᵀ/n."""
        outer = self.bread @ self._contrast
        return read_only(self.nobs * outer @ self._variance.matrix @ outer.T)

    @cached_property
    def scores(self) -> Any:
        """What each row adds to Σψ, directly and through the sums: (rows, p)."""
        return _sealed(self._whole.scores @ self._elimination.T)

    @cached_property
    def influence(self) -> Any:
        """The influence function, (rows, p). A row moves the estimates by about 1/n of its own."""
        return self._whole.influence[:, : len(self.params)]

    def _details(self) -> list[tuple[str, str]]:
        psi: Any = self._root.system.route.psi
        lines = "; ".join(dict.fromkeys(part.line for part in psi.sums if part.line))
        count = psi.hidden
        counted = f"{count:,} estimate{'s' * (count > 1)}, whose error is included"
        return [*self._whole._details(), ("Sums over rows", f"{counted}: {lines}" if lines else counted)]


class _MomentsWithSums(WithSums):
    """The same for GMM."""

    @cached_property
    def weight_matrix(self) -> Array:
        """W for the user's moments, (q, q), on the scale of the inverse variance of one row."""
        return self._whole.weight_matrix[: len(self.moments), : len(self.moments)]

    @cached_property
    def moments(self) -> Array:
        """The mean of each of the q moments at the estimates."""
        return self._whole.moments[: len(self.params) - len(self._root.params)]

    def j_test(self) -> Test:
        """Hansen's test of the over-identifying restrictions."""
        return self._whole.j_test()


def _sealed(rows: Any) -> Any:
    return read_only(rows) if isinstance(rows, np.ndarray) else rows


@cache
def _hiding(kind: Any) -> type[Fit]:
    return WithSums if kind is Fit else type(kind.__name__, (_MomentsWithSums, kind), {})


def hiding_sums(fit: Any, layout: Any = None) -> Any:
    """What an entry point returns, without the parameters of any sums in its ψ."""
    if not isinstance(fit, Fit) or isinstance(fit, WithSums) or not fit._root.system.route.psi.stacks_sums:
        return fit
    layout = layout or fit._layout
    whole = {name: getattr(fit, name) for name in _BY_PARAMETER}
    shown = {name: None if value is None else value[: layout.size] for name, value in whole.items()}
    whole["_layout"] = one_array(fit.params.shape)
    own = {"_layout": layout, "_kind": type(fit), "_of_whole": whole}
    return _hiding(own["_kind"])._of(**fit._stored() | shown | own)
