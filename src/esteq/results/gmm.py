"""The result of the generalised method of moments."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import Cluster
from esteq.cov.independent import HC0, HC1
from esteq.cov.model import ModelBased
from esteq.cov.scores import require_unchanged
from esteq.engine.system import System
from esteq.errors import CovarianceError, EsteqError, listing
from esteq.inputs.arrays import read_only
from esteq.inputs.matrices import gram
from esteq.inputs.params import Layout
from esteq.results.fit import Fit
from esteq.results.test import Test
from esteq.solve.root import Root


def plain_meat(covariance: Covariance) -> Covariance:
    """The covariance with the same dependence and no small-sample correction, which has a meat."""
    has_meat = type(covariance).meat is not Covariance.meat
    if isinstance(covariance, Cluster) or (covariance.columns and not has_meat):
        return Cluster(*covariance.columns.values(), kind="CR0")
    return covariance if has_meat and not isinstance(covariance, HC1) else HC0()


def whitener(meat: Array) -> Array:
    """L with LᵀL the inverse of the moments' covariance."""
    size = np.sqrt(abs(np.diag(meat)))
    if (bad := ~(np.isfinite(size) & (size > 0))).any():
        raise CovarianceError(
            f"Equation {listing(np.flatnonzero(bad).tolist())} of psi (counting from 0) is zero in every row "
            "or not finite, so it cannot be weighted. Remove it, or start elsewhere."
        )
    values, vectors = np.linalg.eigh(meat / size / size[:, None])
    if values[0] <= 1e-14 * len(size):
        involved = np.flatnonzero(abs(vectors[:, 0]) > 1e-3).tolist()
        raise CovarianceError(
            f"The covariance of the {len(size)} moments is singular, in equations {listing(involved)} "
            "(counting from 0), so it gives no weight matrix. Remove collinear instruments or redundant "
            "equations; there must also be more rows, or clusters, than moments."
        )
    return (vectors / np.sqrt(values)).T / size


def _moments(root: Root) -> System:
    """All the equations, along the root's directions."""
    require_unchanged(root)
    return replace(root.system, left=None, precise=False)


@dataclass(frozen=True)
class Weighting:
    """How the covariance S of the summed moments is estimated."""

    covariance: Covariance
    centred: bool
    exact: Array | None = field(
        default=None, compare=False
    )  # a weight for each equation without data; else 0

    def noisy(self, system: System) -> System:
        """The equations that have data."""
        return (
            system if self.exact is None else system.projected(np.eye(len(self.exact))[self.exact == 0], None)
        )

    def padded(self, whiten: Array) -> Array:
        """Weights for all the equations, from those for the ones that have data."""
        if self.exact is None:
            return whiten
        padded = np.diag(self.exact)
        padded[np.ix_(self.exact == 0, self.exact == 0)] = whiten
        return padded

    def __call__(self, system: System, beta: Array) -> Array:
        """L with LᵀL = S⁻¹."""
        system = self.noisy(system)
        meat = self.covariance.meat(system, beta, centred=self.centred)
        whiten = whitener(meat)
        if abs(whiten * np.sqrt(np.diag(meat))).max() < 1e2:
            return self.padded(whiten)
        # Nearly collinear moments lose digits when squared, so they are squared again once nearly white.
        whitened = system.projected(whiten, None)
        return self.padded(whitener(self.covariance.meat(whitened, beta, centred=self.centred)) @ whiten)

    def efficient(self, root: Root) -> Array:
        """(GᵀS⁻¹G)⁻¹, with S at the estimates."""
        system = _moments(root)
        axes, triangle = np.linalg.qr(self(system, root.params) @ system.jacobian(root.params))
        return gram(axes[slice(None) if self.exact is None else self.exact == 0] @ np.linalg.inv(triangle).T)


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
        return -replace(_moments(self._root), right=None).jacobian(self.params).T @ self.weight_matrix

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
            whiten = weighting(_moments(self._root).projected(rest, None), self.params) @ rest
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
