"""What a covariance is: a rule from a root to a `Variance`."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column, are_names
from esteq.cov.scores import Scores, own_equations
from esteq.cov.variance import Blind, Joint, Variance, quadratic
from esteq.engine.system import EPS, System
from esteq.errors import CovarianceError
from esteq.inputs.lazy import by_partition_refusal
from esteq.solve.root import Root

__all__ = ["Covariance", "Joint", "Sandwich", "Variance"]

NEGLIGIBLE = 1e-11  # a variance this far below the plain sandwich's is rounding


class Covariance(ABC):
    """A way to estimate the covariance of any root."""

    _columns: Mapping[str, Column] = {}
    _needs_all_rows = ""  # why it cannot be computed by partition

    @abstractmethod
    def estimate(self, root: Root) -> Variance: ...

    def units(self, root: Root) -> Array | None:
        """Codes of the groups inside which rows of ψ may depend on one another, if there are any."""
        return None

    def meat(self, system: System, beta: Array, *, centred: bool = False) -> Array:
        """The variance of Σψ at any parameters, however many equations there are."""
        raise CovarianceError(
            f"{self!r} needs a fitted model, so it gives no covariance of the moments themselves. Use 'HC0', "
            "'HC1', Cluster of kind CR0, CR1 or CR1S, HAC, DriscollKraay, Conley or Survey."
        )

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that this covariance was given, by role. A string names a column of a frame."""
        return {what: column.values for what, column in self._columns.items()}

    def with_columns(self, columns: Mapping[str, Any], rows: Array | None = None) -> Self:
        """A copy with other values for `columns`, of which the fit has kept the positions `rows`."""
        other = copy.copy(self)
        other._columns = {
            what: Column(values, what, rows) for what, values in (self.columns | {**columns}).items()
        }
        return other

    def require_possible(self, *, partitioned: bool) -> None:
        if partitioned and self._needs_all_rows:
            instead = "Use HC0 to HC5, Cluster of kind CR0, CR1 or CR1S, or Survey."
            raise CovarianceError(by_partition_refusal(repr(self), self._needs_all_rows, instead))

    def _hold(self, columns: Mapping[str, Any]) -> None:
        self._columns = {what: Column(values, what) for what, values in columns.items() if values is not None}

    def _role(self, role: str, system: System) -> list[Column]:
        """The columns that `several` found for one role."""
        columns = [column for what, column in self._columns.items() if what.split()[0] == role]
        given = [column.values for column in columns]
        if len(given) == system.n and are_names(given):  # so few rows that their labels looked like names
            return [Column(given, role)]
        return columns

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class Sandwich(Covariance):
    """A covariance whose meat is made of the scores alone."""

    @abstractmethod
    def _spread(self, scores: Scores) -> Variance:
        """The variance of Σψ: its `matrix` is the meat."""

    def meat(self, system: System, beta: Array, *, centred: bool = False) -> Array:
        self.require_possible(partitioned=system.partitioned)
        return self._spread(Scores.at(system, beta, centred)).matrix

    def estimate(self, root: Root) -> Variance:
        spread = self._spread(Scores.of(root))
        matrix, blind = root.sandwich(spread.matrix), spread.blind
        if blind is not None:
            seen = matrix if blind.seen is spread.matrix else root.sandwich(blind.seen)
            blind = blind_spots(root, seen, blind.reason)
        return replace(spread, matrix=matrix, blind=blind)


def cancelling(meat: Array, reason: str) -> Blind:
    """For `_spread`: asks that the contrasts in which this meat cancels be withheld."""
    return Blind(meat, np.zeros_like(meat), reason)


def blind_spots(root: Root, matrix: Array, reason: str) -> Blind:
    """Marks the contrasts whose variance is no more than rounding and the root's inexactness explain."""
    plain, step = root.sandwich(root.meat), root.inverse @ root.total
    noise = EPS * abs(root.inverse) @ (abs(root.bread) @ root.system.magnitude(root.params))
    if (plain.diagonal() <= (10 * noise) ** 2).all():  # a perfect fit, whose errors are rightly zero
        return Blind(matrix, -abs(matrix).max() * np.eye(root.k), reason)
    slack = np.minimum(10 * (step**2 + noise**2), 1e-4 * abs(plain.diagonal()))
    return Blind(matrix, NEGLIGIBLE * plain + np.diag(slack), reason)


def relative_spectrum(meat: Array, plain: Array) -> tuple[Array, Array]:
    """λ and F with meat = F diag(λ) Fᵀ and plain = FFᵀ, so that λ is free of units and of the basis."""
    size = np.sqrt(np.diag(plain))
    size = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(plain / np.outer(size, size))
    used = values > 1e-13 * values[-1]
    vectors, lengths = vectors[:, used], np.sqrt(values[used])
    whiten = vectors / lengths / size[:, None]
    ratios, turn = np.linalg.eigh(whiten.T @ meat @ whiten)
    return ratios, (vectors * lengths * size[:, None]) @ turn


def _is_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True


def dummy_notes(scores: Scores, meat: Array, count: int, unit: str = "cluster") -> tuple[str, ...]:
    """A note where the meat of `count` units' totals has cancelled in some direction that it should span."""
    if scores.root is None or _is_definite(meat - NEGLIGIBLE * scores.root.meat):
        return ()
    plain, there = scores.root.meat, own_equations(scores.system, len(meat))
    if not (quadratic(there, meat) < NEGLIGIBLE * quadratic(there, plain)).any():
        ratios, _ = relative_spectrum(meat, plain)
        if (ratios > NEGLIGIBLE).sum() >= min(len(ratios), count - 1):
            return ()
    return (
        f"Some scores sum to zero within every {unit}, as those of {unit} dummies do. The errors of what one "
        f"{unit} alone determines, or an intercept beside such dummies, must not be used; the rest stand.",
    )


def clip_negative(scores: Scores, meat: Array) -> tuple[Array, tuple[str, ...]]:
    """A meat with its negative eigenvalues set to zero, and a note if it had any."""
    if _is_definite(meat):
        return meat, ()
    live = ~scores.idle(np.eye(len(meat)))
    ratios, factor = relative_spectrum(meat, scores.outer() * np.outer(live, live))
    negative = ratios < -1e-9
    if not negative.any():
        return meat, ()
    note = (
        f"The covariance had negative eigenvalues ({negative.sum()} of {len(meat)}), which were clipped at 0."
    )
    return (factor * np.maximum(ratios, 0)) @ factor.T, (note,)
