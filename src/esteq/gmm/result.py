"""The result of the generalised method of moments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.model import ModelBased
from esteq.cov.weighting import Weighting, all_moments, plain_meat
from esteq.data.arrays import read_only
from esteq.data.params import Layout
from esteq.errors import CovarianceError, EsteqError
from esteq.results.fit import Fit
from esteq.results.test import Test
from esteq.solve.root import Root


@dataclass(frozen=True, eq=False)
class Minimum:
    """Where ‖L Σψ‖² is least."""

    beta: Array
    whiten: Array  # L
    total: Array  # Σψ
    jacobian: Array  # Σ∂ψ/∂β
    steps: int = 1


class GMMFit(Fit):
    r"""What `gmm` returns: a `Fit` of the p equations $G^\top W \psi$.

    G is minus the mean Jacobian of the q moments, and W the weight matrix. `bread`, `meat` and `scores`
    are those of these p equations.
    """

    def __init__(
        self,
        root: Root,
        layout: Layout,
        covariance: Covariance,
        minimum: Minimum,
        weighting: Weighting,
        *,
        title: str,
        first: str | None,
        matched: bool,
    ) -> None:
        """`first` describes the first step; `matched` is whether the weights follow `covariance`."""
        efficient = ModelBased(weighting.efficient, "efficient GMM, the inverse of G'S⁻¹G")
        super().__init__(root, layout, covariance, efficient if minimum.steps > 1 else None, title=title)
        self._minimum, self._weighting, self._first = minimum, weighting, first
        self._matched = covariance if matched else None

    @cached_property
    def weight_matrix(self) -> Array:
        """W, (q, q), on the scale of the inverse variance of one row."""
        return read_only(self.nobs * self._minimum.whiten.T @ self._minimum.whiten)

    @cached_property
    def moments(self) -> Array:
        """The mean of each of the q moments at the estimates."""
        return read_only(self._minimum.total / self.nobs)

    @cached_property
    def _equations(self) -> Array:
        whiten, left = self._minimum.whiten, self._root.system.left
        assert left is not None
        back = np.zeros(self._contrast.shape)
        weighted = whiten @ self._minimum.jacobian
        back[~self._fixed] = -np.linalg.lstsq(np.linalg.solve(whiten.T, left.T), weighted)[0].T
        return back

    def _paired(self) -> Array:
        return -replace(all_moments(self._root), right=None).jacobian(self.params).T @ self.weight_matrix

    def j_test(self) -> Test:
        r"""Hansen's test of the over-identifying restrictions: $J = n \bar g^\top W \bar g$.

        Where W is not the efficient weight under this fit's covariance (one step, or after `with_cov`),
        the moments that the estimates leave unfitted are measured by that covariance instead.
        """
        whiten, total = self._minimum.whiten, self._minimum.total
        q, p = self._minimum.jacobian.shape
        if q == p:
            raise CovarianceError("There are as many moments as parameters, so there is nothing to test.")
        if self._minimum.steps == 1 or self._covariance not in (self._matched, self._model):
            rest = np.linalg.qr(whiten @ self._minimum.jacobian, "complete")[0][:, p:].T @ whiten
            weighting = replace(self._weighting, covariance=plain_meat(self._covariance), exact=None)
            whiten = weighting(all_moments(self._root).projected(rest, None), self.params) @ rest
        return Test("Hansen's J", float(((whiten @ total) ** 2).sum()), q - p)

    def _details(self) -> list[tuple[str, str]]:
        q, p = self._minimum.jacobian.shape
        details = [("Moments", f"{q}, for {p} parameter{'s' * (p > 1)}")]
        if q > p:
            details += [("First step", self._first)] if self._first else []
            try:
                details.append(("Hansen's J", self.j_test()._outcome()))
            except EsteqError as error:
                details.append(("Hansen's J", str(error)))
        return details
