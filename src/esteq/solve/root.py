"""A verified root, with the sums that every covariance starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC
from esteq.data.checksum import NEGLIGIBLE_CHANGE, Checksum
from esteq.data.edits import Glimpse
from esteq.errors import InputError
from esteq.linalg.subspace import Undetermined
from esteq.linalg.tolerances import EPS
from esteq.system.system import Block, System

_ROUNDING_OF_PARAMETERS = 1e-13  # relative; a few hundred roundings, as a solve may leave


@dataclass(frozen=True, eq=False)
class Root:
    """A solution of Σψ = 0.

    `bread`, `inverse`, `meat` and the blocks that `reduce` hands out are k × k sums and k-vectors in the
    system's own equations and directions, which are well conditioned. `basis` takes a direction back to
    the user's p parameters, so a meat M gives the covariance `basis @ sandwich(M) @ basis.T`.
    """

    system: System
    params: Array
    names: tuple[str, ...]
    total: Array  # Σψ, taken as exactly zero where Newton's method found the root
    bread: Array  # −Σ∂ψ/∂β
    inverse: Array  # of the bread
    meat: Array  # Σψψᵀ
    smoothed: bool = False  # ψ jumps, so the bread is a secant and rows have no Jacobians
    withheld: str | None = None  # why the estimate has no valid errors
    # The directions in which too few rows lie beside a jump for an error, as in `Influence.not_estimable`.
    not_estimable: tuple[Array, Array, str] | None = None
    # Rows on which alone some parameters rest, as an arm's mean does: `influence.base.Domain`s.
    domains: tuple[Any, ...] = ()
    sealed: bool = False  # the user has had a chance to change the data since the fit
    glimpses: tuple[Glimpse, ...] = ()  # of ψ's arrays, as they were until then
    # The estimates when each stored row counts so many times, for an estimator that is more than the
    # root of its system (GMM, an exact quantile, risk sets). It must be picklable.
    # A string says why there can be no refit.
    refit: Callable[[Array], Array] | str | None = None
    # Nuisance directions without an estimate. `params` is then any one solution, or a point where ψ has
    # reached its limit, and `system` is `unrestricted` without these directions.
    undetermined: tuple[Undetermined, ...] = ()
    unrestricted: System | None = None
    bounds: tuple[Array, Array] | None = None  # of the search, which hold for refits too
    is_optimum: bool = False  # it was shown to be the maximum of an objective, as its refits must be

    @property
    def estimates(self) -> Array:
        """`params`, with NaN for those that are undetermined."""
        estimates = self.params.copy()
        for subspace in self.undetermined:
            estimates[subspace.moved] = np.nan
        return estimates

    @property
    def k(self) -> int:
        """The number of free parameters."""
        return len(self.bread)

    @property
    def nobs(self) -> int:
        return self.system.nobs

    @cached_property
    def basis(self) -> Array:
        return self.system.directions

    def sandwich(self, meat: Array) -> Array:
        """A⁻¹ M A⁻ᵀ, in the system's directions."""
        product = self.inverse @ meat @ self.inverse.T
        return (product + product.T) / 2

    def direction_errors(self) -> Array:
        """The plain sandwich's standard error in each of the system's directions."""
        return np.sqrt(abs(self.sandwich(self.meat).diagonal()))

    def standard_errors(self) -> Array:
        """The plain sandwich's standard error of each of the user's parameters."""
        return np.sqrt(abs(self.variances(self.sandwich(self.meat))))

    def variances(self, matrix: Array) -> Array:
        """The variance of each of the user's parameters, given a covariance in the system's directions."""
        return (self.basis @ matrix * self.basis).sum(axis=1)

    def influence(self, scores: Array) -> Array:
        """The first-order effect of each row of `scores` on the user's parameters."""
        influence = scores @ self.inverse.T
        return influence if self.system.right is None else influence @ self.basis.T

    def seal(self) -> Root:
        """This root, as it is handed to the user."""
        arrays = [x for x in self.system.route.psi.data if type(x) is np.ndarray and x.ndim and x.size]
        arrays = [array for array in arrays if array.dtype.kind in NUMERIC]
        return replace(self, sealed=True, glimpses=tuple(map(Glimpse.of, arrays)))

    @property
    def is_reordered(self) -> bool:
        """Whether the rows of one of ψ's arrays have moved since the fit."""
        return any(glimpse.is_reordered() for glimpse in self.glimpses)

    def reduce(self, f: Callable[..., Any], *aligned: Any) -> Any:
        """`System.reduce` at the root, refusing data that have changed since the fit."""
        if not self.sealed:
            return self.system.reduce(self.params, f, *aligned)

        def checked(block: Block, *slices: Any) -> tuple[Any, Array, Array]:
            scores = block.scores
            counted = scores if block.freq is None else scores * block.freq[:, None]
            return f(block, *slices), np.ones(len(scores)) @ counted, np.einsum("ij,ij->j", counted, scores)

        result, total, squares = self.system.reduce(self.params, checked, *aligned)
        self.require_same(total, squares)
        return result

    def require_same(self, total: Array, squares: Array | None = None) -> None:
        """Refuse data whose Σψ, or Σψ², is no longer that of the fit."""
        Checksum(self.total, self.meat.diagonal()).require_same(total, squares, self._rounding())
        if self.is_reordered:
            raise InputError(
                "The data have changed since the fit: an array has been reordered in place. Fit again, and pass a "
                "copy of any array that you mean to change."
            )

    def _rounding(self) -> Array:
        """How far rounding in the parameters, and the last step to them, can move each equation's sum."""
        size = abs(self.bread)
        reach = size @ self.direction_errors()
        # An equation that is solved in every row has no spread of its own, but only that of the last step.
        is_exact = np.sqrt(self.meat.diagonal()) <= NEGLIGIBLE_CHANGE * reach
        terms = size @ self.system.magnitude(self.params) + reach
        terms = np.where(
            self.meat.diagonal() <= (EPS * terms.max(initial=0)) ** 2, size @ abs(self.inverse) @ terms, terms
        )
        return _ROUNDING_OF_PARAMETERS * terms + np.where(is_exact, 2 * NEGLIGIBLE_CHANGE * reach, 0)
