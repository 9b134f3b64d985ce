"""Some rows of a system, in its own basis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.data.base import Span
from esteq.linalg.matrices import dense, gram, scale_rows
from esteq.linalg.tolerances import EPS
from esteq.system.passes import Sums, span_sums
from esteq.system.route import Factors, Point, Want

if TYPE_CHECKING:
    from esteq.system.system import System


def _combined(values: Any, by: Array | None) -> Any:
    """`values @ by.T`. An entry that `by` leaves out may be NaN."""
    if by is None:
        return values
    used = by.any(axis=0)
    return values @ by.T if used.all() else values[..., used] @ by[:, used].T


def projected(sums: tuple[Any, ...], left: Array | None) -> Sums:
    """The sums of the equations `left @ ψ`, from those of ψ."""
    total, jacobian, meat, error = sums
    if left is not None:
        used = np.flatnonzero(left.any(axis=0))  # the others may be NaN
        left = left.take(used, axis=1)
        total, jacobian, meat, error = (x if x is None else left @ x.take(used, axis=0) for x in sums)
        meat = None if meat is None else meat.take(used, axis=1) @ left.T
    return Sums(total, jacobian, meat, None if error is None else abs(error))


def _sizes(factor: Array) -> Array:
    """The length of each term's columns, over the rows."""
    return np.sqrt(np.einsum("kij,kij->kj", factor, factor))


class Block:
    """Some rows of a system at one value of the parameters, computed on request.

    Scores and factors are those of one copy of each row: multiplied by `weights`, not by `freq`,
    and in the system's own equations and directions. Rows of weight zero are never in a block.
    """

    def __init__(self, system: System, point: Point, span: Span, start: int = 0) -> None:
        self._system, self._point, self._span, self._start = system, point, span, start
        self._rows, self.weights, self.freq, _ = span

    @property
    def rows(self) -> Array:
        """The positions of these rows among the system's stored rows."""
        rows = np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows
        return rows + self._start if self._start else rows

    @once
    def scores(self) -> Array:
        """(rows, equations). Not to be written to."""
        return dense(self._weighted(self._point.scores(self._rows)))

    @once
    def factors(self) -> Factors:
        return self._in_basis(self._point.factors(self._rows))

    def _weighted(self, scores: Any) -> Any:
        return scale_rows(_combined(scores, self._system.left), self.weights)

    def _in_basis(self, factors: Factors) -> Factors:
        directions, (left, right, predictors) = self._system.right, factors
        right = right if directions is None else _combined(right, directions.T)
        return Factors(self._weighted(left), right, predictors)

    def precise_sums(self, want: Want) -> tuple[Any, ...]:
        """Change the basis in each row before summing, so that an ill-conditioned design is never squared."""
        system, total = self._system, scale_rows(self.scores, self.freq).sum(axis=0)
        meat = gram(self.scores, self.freq) if want.scores else None
        if not want.jacobian:
            return total, None, meat, None
        if not (system.route.exact and system.route.has_factors):
            sums = projected(span_sums(want, system.data, self._point, self._span), system.left)
            return total, sums.jacobian, meat, sums.error
        assert system.left is not None and system.right is not None
        raw = self._point.factors(self._rows)
        left, right, _ = self._in_basis(raw)
        left = scale_rows(left, self.freq)
        # Each factor is rounded in proportion to its size before the change of basis.
        error = _combined(_sizes(scale_rows(raw.left, self._span.counts)), abs(system.left)).T @ _sizes(right)
        error += _sizes(left).T @ _combined(_sizes(raw.right), abs(system.right.T))
        return total, np.tensordot(left, right, ((0, 1), (0, 1))), meat, EPS * error
