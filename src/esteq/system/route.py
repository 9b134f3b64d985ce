"""`Equations`: ψ on a block of rows, with its traits. A `System` is built on one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Change, Factors, Partial, Selection, Want
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.data.base import Data
from esteq.linalg.tolerances import EPS

__all__ = ["Change", "Equations", "Factors", "Partial", "Point", "Selection", "Want"]

_ERROR_OF_DIFFERENCES = 1e-8  # relative; what central differences reach at their best step


class Point(Protocol):
    """ψ at one value of the parameters. Its methods may be called from several threads at once."""

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial: ...

    def scores(self, rows: Selection) -> Any: ...

    def factors(self, rows: Selection) -> Factors: ...


class Equations(Protocol):
    """One way to evaluate and differentiate ψ. The defaults suit a smooth ψ with exact derivatives."""

    psi: Psi
    arrangement: Arrangement

    @property
    def name(self) -> str:
        """One of "factored", "general", "autograd" and "numeric"."""

    @property
    def reason(self) -> str | None:
        """Why the route is not the factored one, with the line of ψ at fault."""

    @property
    def linear(self) -> bool:
        """Whether ψ is known to be linear in the parameters."""

    @property
    def may_jump(self) -> bool:
        """False where ψ is known to be continuous in the parameters."""

    def may_jump_among(self, points: Sequence[Array]) -> bool:
        """False where ψ is known to be continuous in the convex hull of these points."""
        return self.may_jump

    @property
    def may_kink(self) -> bool:
        """False where ψ is known to be differentiable in the parameters."""
        return self.may_jump

    @property
    def has_factors(self) -> bool:
        """Whether the Jacobian is a sum of the rows' own, which `Point.factors` gives."""
        return True

    @property
    def may_mix(self) -> bool:
        """False where each row of ψ is known to depend on its own data alone."""

    @property
    def exact(self) -> bool:
        """Whether the Jacobian is right but for rounding."""
        return True

    @property
    def jacobian_error(self) -> float:
        """The relative error to expect in the Jacobian's terms."""
        return EPS if self.exact else _ERROR_OF_DIFFERENCES

    @property
    def deterministic(self) -> Array:
        """Which equations have no data: those that are the same in every row, whatever the parameters."""
        return np.zeros(self.arrangement.q, bool)

    @property
    def may_have_poles(self) -> bool:
        """False where ψ is known to have no denominator that can vanish."""
        return False

    def crosses_pole(
        self, beta0: Array, beta1: Array, data: Data | None = None, equations: Array | None = None
    ) -> bool:
        """Whether ψ has a pole on the segment between two points: in a row that counts, and a marked equation."""
        return False

    @property
    def block_rows(self) -> int:
        """How many rows to evaluate at a time."""

    def at(self, beta: Array) -> Point: ...

    def labels(self) -> dict[int, str]:
        """The label of the column that each parameter multiplies, where there is just one."""

    def with_effects_given(self, beta: Array) -> tuple[Equations, Array, list[int]] | None:
        """If effects are profiled out: ψ with them as its last arguments, its point, and β's equations in it."""
        return None

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        """One of `rows` in which a NaN in the data affects ψ without making it NaN."""

    def subsample(self, rows: Array) -> tuple[Equations, Array | None] | None:
        """A cheap stand-in for these rows, and the rows of it to use; None if there is none."""
