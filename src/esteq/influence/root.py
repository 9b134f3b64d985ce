"""The scores of a system, and the influence of its root."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, Table, is_sparse
from esteq.data.lazy import if_at_hand
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need, Sample
from esteq.influence.information import inverse_information
from esteq.influence.residuals import residual_sums, split
from esteq.influence.scores import Block, Reader, Scores
from esteq.linalg.tolerances import is_deterministic
from esteq.solve.refits import refits
from esteq.solve.root import Root
from esteq.system.dependence.check import require_independent
from esteq.system.recorded import Recorded
from esteq.system.system import Block as SystemBlock
from esteq.system.system import System

_SAMPLE_ROWS = 1000  # in the two samples together, unless there are many parameters
CHEAP_FACTORS = 100  # parameters; with more, a design is often sparse, and its factors are not
_CHEAP_RANK = 8  # linear predictors; the factors cost as much as a Jacobian for each
_FEW_ENTRIES = 2_000_000  # in all the rows' Jacobians, which then cost little whatever their rank
_JUMPS = "psi jumps, as it does for a quantile. Use a plain sandwich, such as 'HC0' or 'CR1', or a Bootstrap."
_NO_FACTORS = "these rows have no Jacobians of their own. Use a plain sandwich or a Jackknife."


class SystemScores(Scores):
    """The rows of a system at `beta`, which is the estimate if there is a `root`."""

    def __init__(
        self, system: System, beta: Array, root: Root | None = None, centre: Array | None = None
    ) -> None:
        super().__init__(system.data, root.reduce if root else partial(system.reduce, beta), system.k, centre)
        self.system, self.beta, self.root = system, beta, root

    def outer(self) -> Array:
        return super().outer() if self.root is None else self.root.meat

    def reader(self) -> Reader:
        system = self.system
        if type(system) is not System or self.centre is not None:
            return super().reader()
        point = system.route.at(self.beta)

        def block(rows: Any) -> SystemBlock:
            return SystemBlock(system, point, system.data._span(rows))

        # Off the factored route, any few rows cost as much as all of them.
        if system.route.name != "factored":
            return Reader(self.gather().__getitem__, lambda rows: block(rows).factors)
        return Reader(lambda rows: block(rows).scores, lambda rows: block(rows).factors)

    def require_same(self, total: Array, squares: Array) -> None:
        if self.root is not None:
            self.root.require_same(total, squares)

    def bread(self, multipliers: Array) -> Array | None:
        return -self.system.reweighted(multipliers).jacobian(self.beta)

    def moved(self, params: Array, multipliers: Array) -> Scores | None:
        if self.root is None or self.root.smoothed:
            return None
        # An estimator with a refit of its own has steps, such as a first stage, that ψ alone does not repeat.
        if self.root.refit is not None and (multipliers != 1).any():
            return None
        return SystemScores(self.system.reweighted(multipliers), params)

    def own_equations(self, count: int) -> Array:
        left = self.system.left
        if left is None or left.any(axis=0).sum() != count:
            return np.eye(count)
        return np.linalg.inv(left[:, left.any(axis=0)])

    def deterministic(self, combinations: Array) -> Array:
        if (root := self.root) is None:
            return super().deterministic(combinations)
        size = np.sqrt(abs(np.vecdot(combinations @ root.meat, combinations)))
        return is_deterministic(size, combinations @ root.bread, root.direction_errors())

    def residual_sums(self) -> tuple[tuple[float, float, Array], tuple[str, ...]]:
        if self.root is not None:
            require_unchanged(self.root)
        return split(self.system, self.beta, residual_sums)


def scores_at(system: System, beta: Array, *, centred: bool = False) -> Scores:
    """The rows of a system at any parameters, perhaps less their weighted mean."""

    def sums(block: Block) -> tuple[Array, Any]:
        counts = np.ones(len(block.scores)) if block.freq is None else block.freq
        return counts @ block.scores, counts.sum() if block.weights is None else counts @ block.weights

    kind = getattr(system.route, "scores_type", None) or SystemScores  # absorbed effects have their own
    return kind(system, beta, centre=np.divide(*system.reduce(beta, sums)) if centred else None)


class RootInfluence(Influence):
    """The influence of a root. Resampling centres on `estimate`, if that is not where the scores are taken."""

    def __init__(self, root: Root, estimate: Array | None = None) -> None:
        scores, params = SystemScores(root.system, root.params, root), root.params
        super().__init__(
            scores, params if estimate is None else estimate, root.basis, root.bread, root.inverse, root.total
        )
        self.source, self.system = root, root.system
        self.withheld, self.undetermined = root.withheld, root.undetermined
        self.not_estimable = () if root.not_estimable is None else (root.not_estimable,)
        self.domains, self.meat = root.domains, root.meat
        lacks = dict.fromkeys((Need.DERIVATIVES, Need.LEVERAGE), _JUMPS) if root.smoothed else {}
        if not getattr(self.system.route, "has_factors", True):
            lacks[Need.LEVERAGE] = f"{_NO_FACTORS} {self.system.route.reason}"
        if isinstance(root.refit, str):
            lacks[Need.REFITS] = root.refit
        self.lacks = lacks

    @cached_property
    def leverage_is_cheap(self) -> bool:  # type: ignore[override]
        system, route, k = self.system, self.system.route, self.source.k
        if route.name != "factored" or k > CHEAP_FACTORS:
            return False
        if not isinstance(route, Recorded) or system.data.size * k**2 <= _FEW_ENTRIES:
            return True
        with np.errstate(all="ignore"):
            return len(route.at(self.source.params).factors(slice(0, 2)).left) <= _CHEAP_RANK

    def magnitude(self) -> Array:
        return self.system.magnitude(self.source.params)

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        require_independent(self.system, self.source.params, units)

    def samples(self) -> tuple[Sample, ...]:
        return self._samples

    @cached_property
    def _samples(self) -> tuple[Sample, ...]:
        size = max(_SAMPLE_ROWS, 40 * self.k)
        if (pilot := self.system.pilot(size, above=10 * size)) is None:
            return if_at_hand(self._halves, tuple) if self.system.route.name == "factored" else ()
        if pilot.data.size < 2:
            return ()
        halves = (_every_other_row(pilot, first) for first in (0, 1))
        return tuple(self._sample(half, self.data.nobs / half.data.nobs) for half in halves)

    def _halves(self) -> tuple[Sample, ...]:
        """Those of all the rows. The second is what the first leaves."""
        first = self._sample(_every_other_row(self.system, 0), 2)
        return first, Sample(2 * self.bread - first.bread, 2 * self.meat - first.meat)

    def _sample(self, system: System, factor: float) -> Sample:
        sums = system.sums(self.source.params, jacobian=True, meat=True)
        return Sample(-factor * sums.jacobian, factor * sums.meat)

    def design(self) -> Any:
        """The first argument of ψ that has a column for each parameter."""
        system = self.system
        if hasattr(system.route, "design"):  # these equations know a better one, as Cox's do
            return system.route.design(self.source.params, self.basis)
        if not (Need.LEVERAGE in self.lacks or system.influence_rows):
            return None
        for X in system.route.psi.data:
            X = X.matrix if isinstance(X, Table) and not X.text_columns else X
            is_matrix = (isinstance(X, np.ndarray) or is_sparse(X)) and X.dtype.kind in NUMERIC
            if is_matrix and X.shape == (system.data.n, len(self.params)):
                X = (X if system.data.kept is None else X[system.data.kept]).astype(float, copy=False)
                lacks_intercept = not (self.source.smoothed or is_sparse(X)) and np.ptp(X, axis=0).all()
                X = X if system.right is None else X @ self.basis
                if lacks_intercept:  # a baseline hazard takes its place
                    X = np.column_stack([X - X.mean(axis=0), np.ones(len(X))])
                return X
        return None

    @property
    def deletion_is_linear(self) -> bool:
        return self.system.route.linear and self.source.refit is None

    def refits(
        self, multipliers: Callable[[int], Array], count: int, workers: int | None, label: str
    ) -> tuple[Array, dict[int, str]]:
        require_unchanged(self.source)
        root = replace(self.source, unrestricted=None)  # what the data do not determine, no resample does
        return refits(root, multipliers, count, workers, label)

    def bounds(self) -> Array:
        return super().bounds() if self.source.bounds is None else np.array(self.source.bounds)

    def information(self) -> Array | str:
        try:
            return inverse_information(self.source)
        except CovarianceError as error:
            return str(error)


def _every_other_row(system: System, first: int) -> System:
    kept = system.data.kept
    return system.only(np.arange(first, system.data.n, 2) if kept is None else kept[first::2])


def influence_of(root: Root, estimate: Array | None = None) -> Influence:
    return (getattr(root.system.route, "influence_type", None) or RootInfluence)(root, estimate)


def require_unchanged(root: Root) -> None:
    """Refuse data that have changed since the fit, before they are read by way of the system itself."""
    if root.sealed:
        root.reduce(lambda block: None)
