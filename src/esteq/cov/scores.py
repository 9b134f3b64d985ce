"""The rows of ψ as a meat sees them: at a root, or at any parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.variance import quadratic
from esteq.data.groups import Groups, Totals
from esteq.errors import CovarianceError
from esteq.limits import require_memory
from esteq.linalg.matrices import gram, scale_rows
from esteq.solve.root import Root
from esteq.system.system import Block, System


def residual_df(nobs: int, k: int, label: str) -> int:
    if nobs <= k:
        raise CovarianceError(
            f"{label} needs more observations than parameters, but there are {nobs} and {k}. "
            "Use a smaller model."
        )
    return nobs - k


def require_unchanged(root: Root) -> None:
    """Refuse data that have changed since the fit, before they are read by way of the system itself."""
    if root.sealed:
        root.reduce(lambda block: None)


@dataclass(frozen=True, eq=False)
class Scores:
    """The weighted rows of ψ, less `centre` times each row's weight."""

    system: System
    reduce: Callable[..., Any]
    k: int  # the number of parameters, for small-sample factors
    beta: Array
    root: Root | None = None
    centre: Array | None = None

    @classmethod
    def of(cls, root: Root) -> Scores:
        return cls(root.system, root.reduce, root.k, root.params, root)

    @classmethod
    def at(cls, system: System, beta: Array, centred: bool) -> Scores:
        def sums(block: Block) -> tuple[Array, Any]:
            counts = np.ones(len(block.scores)) if block.freq is None else block.freq
            return counts @ block.scores, counts.sum() if block.weights is None else counts @ block.weights

        centre = np.divide(*system.reduce(beta, sums)) if centred else None
        k = len(beta) if system.right is None else system.right.shape[1]
        return cls(system, partial(system.reduce, beta), k, beta, None, centre)

    def _values(self, block: Block) -> Array:
        if self.centre is None:
            return block.scores
        return block.scores - scale_rows(self.centre[None], block.weights)

    def outer(self) -> Array:
        """Σψψᵀ."""
        if self.root is not None:
            return self.root.meat
        return self.reduce(lambda block: gram(self._values(block), block.freq))

    @cached_property
    def scale(self) -> Array:
        """The rough size of an error in each of the root's directions."""
        assert self.root is not None
        scale = np.sqrt(self.root.inverse**2 @ np.diag(self.root.meat))
        return np.where(scale > 0, scale, 1)

    def idle(self, there: Array) -> Array:
        """Which of the equations `there @ ψ` are mere rounding at the root, as one without data is."""
        if self.root is None:
            return np.zeros(len(there), bool)
        root = self.root
        size = np.sqrt(abs(quadratic(there, root.meat)))
        reach = abs(there @ root.bread) @ np.sqrt(abs(quadratic(root.inverse, root.meat)))
        return size <= 1e-8 * reach

    def totals(self, *groupings: Groups) -> list[Array]:
        """The sum of ψ in each group of each grouping, in one pass."""

        def sums(block: Block, *codes: Array) -> tuple[Totals, ...]:
            values = scale_rows(self._values(block), block.freq)
            return tuple(Totals(part, values, g.size) for part, g in zip(codes, groupings, strict=True))

        self._require_room(max(groups.size for groups in groupings))
        return [totals.result() for totals in self.reduce(sums, *(groups.codes for groups in groupings))]

    def jacobian(self, multipliers: Array) -> Array:
        """Σ∂ψ/∂β, with a multiplier for each row."""
        return self.system.reweighted(multipliers).jacobian(self.beta)

    def gather(self) -> Array:
        """One copy of each stored row, with zeros for the rows of weight zero."""
        self._require_room(self.system.n)
        values = np.concatenate(self.reduce(lambda block: [self._values(block)]))
        if self.system.kept is None:
            return values
        spread = np.zeros((self.system.n, values.shape[1]))
        spread[self.system.kept] = values
        return spread

    def _require_room(self, rows: int) -> None:
        require_memory(rows * self.k, "Holding the scores that this covariance combines")
