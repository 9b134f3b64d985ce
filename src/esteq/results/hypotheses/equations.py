"""A result's equations away from its estimates: all that a test with the null imposed asks of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.cov.base import Covariance, Variance
from esteq.cov.choose import estimate
from esteq.cov.model import Information
from esteq.cov.survey import Survey
from esteq.errors import CovarianceError
from esteq.influence.base import Influence
from esteq.influence.root import influence_of, require_unchanged
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.hypotheses.restricted import Restricted, Restriction, apart, point_at
from esteq.solve.root import Root
from esteq.system.system import Block

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate
    from esteq.results.fit import Fit


class Source(NamedTuple):
    """Some rows that are independent of any others behind a result."""

    places: Any  # of their directions among the result's
    influence: Influence | None  # None if only a covariance is known
    covariance: Any
    declared: Covariance | None  # the last covariance that declared dependence among the rows


class NullEquations(ABC):
    """Each `beta` is a value of all the parameters of `estimate`, and each row a contrast of them."""

    estimate: Estimate
    sources: Sequence[Source]
    is_linear: bool
    jumps = False

    @abstractmethod
    def restriction(self, named: list[int] | None) -> Restriction:
        """What finds the estimates under restrictions. `named` are the parameters, if each is on one."""

    @abstractmethod
    def contrasts(self, rows: Array) -> Array:
        """The same rows, in the directions that the sources have."""

    @abstractmethod
    def score(self, beta: Array, rows: Array) -> tuple[Array, Array]:
        """The Newton step of `rows @ beta` from restricted estimates, and its variance there."""

    @abstractmethod
    def score_df(self, rows: Array) -> float:
        """The degrees of freedom of the reference distribution for a score test of these rows."""

    @abstractmethod
    def influences(self, beta: Array) -> Sequence[Influence | None]:
        """That of each source at `beta`; None for one without equations."""

    def is_possible(self, beta: Array) -> bool:
        """Whether these parameters are inside the domain of any likelihood or loss."""
        return True

    def bounds(self, place: int) -> tuple[float, float]:
        """The user's, for one parameter."""
        return -np.inf, np.inf


def score_df(fit: Fit) -> float:
    """The scores under test are in their own variance, which bounds the statistic: F would hardly reject."""
    return fit._variance.df if isinstance(fit._covariance, Survey) else np.inf


class FitEquations(NullEquations):
    """Those of one fit."""

    estimate: Fit

    def __init__(self, fit: Fit) -> None:
        require_unchanged(root := fit._root)
        self.estimate, self._root = fit, root
        self.sources = [Source(slice(None), fit._influence, fit._covariance, fit._declared)]
        self.is_linear, self.jumps = root.system.route.linear, root.smoothed

    def restriction(self, named: list[int] | None) -> Restricted:
        return Restricted(self.estimate, named)

    def contrasts(self, rows: Array) -> Array:
        return rows @ self._root.basis

    def at(self, beta: Array) -> Root:
        return point_at(self._root.system, beta, self._root)

    def score(self, beta: Array, rows: Array) -> tuple[Array, Array]:
        gaps, contrasts, variance = self.score_at(self.at(beta), rows, withhold=False)
        return gaps, contrasts @ variance.matrix @ contrasts.T

    def score_at(self, point: Root, rows: Array, withhold: bool) -> tuple[Array, Array, Variance]:
        """The Newton step of `rows @ beta` from a point, those rows in its directions, and their variance."""
        fit, influence, contrasts = self.estimate, influence_of(point), rows @ point.basis
        if isinstance(fit._covariance, Information) and not self.is_linear:
            _require_information(point, influence, contrasts)
        variance = estimate(fit._covariance, influence, withhold, fit._declared)
        return contrasts @ point.inverse @ point.total, contrasts, variance

    def score_df(self, rows: Array) -> float:
        if self.estimate._variance.replicates is not None:
            raise CovarianceError(
                "A score test needs a sandwich or a model-based covariance, not resampling. Change it by with_cov."
            )
        return score_df(self.estimate)

    def influences(self, beta: Array) -> list[Influence]:
        root = self._root
        if self.is_linear:  # so its bread is the same everywhere
            return [influence_of(replace(root, system=apart(root.system), params=beta, sealed=False))]
        return [influence_of(self.at(beta))]

    @cached_property
    def objective(self) -> Callable[[Array], float] | None:
        """The function that the estimates maximise, if the user wrote one."""
        system, psi = self._root.system, self._root.system.route.psi
        if not isinstance(gradient := psi.function, Gradient) or psi.stacks_sums:
            return None
        values = system.companion(gradient.values, self._root.params, 1)
        return lambda beta: gradient.sign * values.total(beta)[0]

    @np.errstate(all="ignore")
    def is_possible(self, beta: Array) -> bool:
        return self.objective is None or bool(np.isfinite(self.objective(beta)))

    def bounds(self, place: int) -> tuple[float, float]:
        return tuple(self.estimate._influence.bounds()[:, place])


def _require_information(point: Root, influence: Influence, contrasts: Array) -> None:
    """Refuse an observed information that is within its own standard error of zero.

    It is a sum of the rows' curvatures. Away from the maximum those may differ in sign, and as they cancel
    the statistic grows without limit, whatever the evidence (Freedman, 2007).
    """
    inverse = influence.information()
    is_usable = not isinstance(inverse, str)
    if is_usable and point.system.route.has_factors:
        equations, directions = (contrasts @ point.inverse).T, inverse @ contrasts.T

        def sums(block: Block) -> Array:
            left, right, _ = block.factors
            curvatures = ((left @ equations) * (right @ directions)).sum(axis=0)
            counts = np.ones(len(curvatures)) if block.freq is None else block.freq
            return np.array([counts @ curvatures, counts @ abs(curvatures), counts @ curvatures**2])

        total, size, squares = point.reduce(sums)
        cancels = size > abs(total) * (1 + NEGLIGIBLE_PART)
        is_usable = not (cancels & (total**2 < squares - total**2 / point.nobs)).any()
    if not is_usable:
        raise CovarianceError(
            "Under this null hypothesis the observed information cannot be told from zero, so it cannot measure the "
            "score. Use the likelihood ratio, or with_cov('HC0') for the robust score test."
        )
