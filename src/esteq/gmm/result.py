"""The result of the generalised method of moments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.model import ModelBased
from esteq.cov.weighting import plain_meat
from esteq.data.arrays import read_only
from esteq.data.params import Layout
from esteq.errors import CovarianceError, EsteqError
from esteq.gmm.distance import Minimum
from esteq.gmm.steps import Steps
from esteq.gmm.weighting import Weighting
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import gram
from esteq.linalg.rank import complement
from esteq.results.fit import Fit
from esteq.results.hypotheses.test import Test
from esteq.solve.root import Root
from esteq.system.system import System


@dataclass(frozen=True, eq=False)
class Outcome:
    """What the steps of GMM came to."""

    root: Root  # of the equations GᵀWψ, with W taken as known; it is sealed
    run: Steps
    minimum: Minimum
    efficient: bool  # whether W is S⁻¹, as after any step but the first
    corrected: bool  # whether the fit's scores allow for the estimation of W
    first: str | None  # the first step's weights in words, where the estimates depend on them

    @property
    def system(self) -> System:
        """All the moments, on data that are checked to be those of the fit."""
        require_unchanged(self.root)
        return self.run.system

    def efficient_variance(self, root: Root) -> Array:
        """(GᵀS⁻¹G)⁻¹ in the root's directions, with S at the estimates."""
        system, weighting = replace(self.system, right=root.system.right), self.run.weighting
        axes, triangle = np.linalg.qr(weighting(system, root.params) @ system.jacobian(root.params))
        return gram(axes[: np.count_nonzero(weighting.random)] @ np.linalg.inv(triangle).T)


class GMMFit(Fit):
    r"""What `gmm` returns: a `Fit` of the p equations $G^\top W \psi$.

    G is minus the mean Jacobian of the q moments, and W the weight matrix. `bread`, `meat` and `scores`
    are those of these p equations; the last two include any correction for the estimation of W.
    """

    def __init__(
        self,
        root: Root,
        layout: Layout,
        covariance: Covariance,
        outcome: Outcome,
        *,
        matched: bool,
        **options: Any,
    ) -> None:
        """`matched` is whether the weights follow `covariance`."""
        model = ModelBased(
            outcome.efficient_variance, "efficient GMM, the inverse of G'S⁻¹G, with W taken as known"
        )
        super().__init__(root, layout, covariance, model if outcome.efficient else None, **options)
        self._outcome, self._matched = outcome, covariance if matched else None

    @cached_property
    def weight_matrix(self) -> Array:
        """W, (q, q), on the scale of the inverse variance of one row."""
        whiten = self._outcome.minimum.whiten
        return read_only(self.nobs * whiten.T @ whiten)

    @cached_property
    def moments(self) -> Array:
        """The mean of each of the q moments at the estimates."""
        return read_only(self._outcome.minimum.total / self.nobs)

    @cached_property
    def _equations(self) -> Array:
        minimum, root, directions = self._outcome.minimum, self._root, self._outcome.run.system.directions
        whitened = minimum.whiten @ minimum.jacobian @ directions.T
        return whitened.T @ (whitened @ root.basis @ root.inverse)

    def _paired(self) -> Array:
        return -replace(self._outcome.system, right=None).jacobian(self._root.params).T @ self.weight_matrix

    def _under_null(self) -> Fit:
        """The equations GᵀWψ, with G and W held as they are in this fit."""
        return self._replace(_root=self._outcome.root)

    @property
    def _overidentifying(self) -> int:
        return int(np.count_nonzero(self._outcome.run.weighting.used)) - self._root.k

    def _unfitted(self) -> Array:
        """The combinations of the moments that the estimates do not move."""
        if not self._overidentifying:
            raise CovarianceError("There are as many moments as parameters, so there is nothing to test.")
        minimum = self._outcome.minimum
        return complement(minimum.parts.U).T @ minimum.whiten

    def j_test(self) -> Test:
        r"""Hansen's test of the over-identifying restrictions: $J = n \bar g^\top W \bar g$.

        Where W is not the efficient weight under this fit's covariance (one step, or after `with_cov`),
        the moments that the estimates leave unfitted are measured by that covariance instead.
        """
        outcome, df = self._outcome, self._overidentifying
        whiten, unfitted = outcome.minimum.whiten, self._unfitted()
        if not outcome.efficient or self._covariance not in (self._matched, self._model):
            weighting = Weighting(
                plain_meat(self._covariance), outcome.run.centred, np.ones(df, bool), np.zeros(df)
            )
            whiten = weighting(outcome.system.restricted(unfitted, None), self._root.params) @ unfitted
        return Test("Hansen's J", float(((whiten @ outcome.minimum.total) ** 2).sum()), df)

    def _details(self) -> list[tuple[str, str]]:
        outcome, k = self._outcome, self._root.k
        count = f"{k + self._overidentifying}, for {k} parameter{'s' * (k > 1)}"
        if redundant := np.count_nonzero(~outcome.run.weighting.used):
            count += f"; {redundant} more left out as redundant"
        details = [("Moments", count)]
        if not self._overidentifying:
            return details
        if outcome.first:
            details.append(("First step", outcome.first))
        if outcome.efficient and getattr(self._errors, "replicates", None) is None:
            corrected = outcome.corrected and self._covariance is not self._model
            details.append(
                ("Weights", "estimated, with Windmeijer's correction" if corrected else "taken as known")
            )
        try:
            return [*details, ("Hansen's J", self.j_test()._outcome())]
        except EsteqError as error:
            return [*details, ("Hansen's J", str(error))]
