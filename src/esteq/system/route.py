"""What a route must supply for a `System` to be built on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from esteq._types import Array
from esteq.compiler.psi import Psi
from esteq.compiler.returns import Arrangement

Selection = slice | Array
Change = Callable[[Array], Array]


class Factors(NamedTuple):
    """The Jacobian of each row in low rank: ∂ψᵢ/∂β = Σₖ outer(left[k, i], right[k, i]).

    Term k is the effect through one linear predictor η: `left` is ∂ψ/∂η, `right` is ∂η/∂β, and
    `predictors` is η itself. Where the structure is unknown, the predictors are the parameters.
    The arrays may be broadcast views.
    """

    left: Array  # (rank, rows, equations)
    right: Array  # (rank, rows, parameters)
    predictors: Array  # (rank, rows)


class Want(NamedTuple):
    """What a pass is to compute besides Σψ."""

    jacobian: bool = False
    scores: bool = False
    rough: bool = False  # a cheaper Jacobian will do, if the route has one
    directions: Array | None = None  # differentiate along these columns, not along the axes


class Partial(NamedTuple):
    """The weighted sums over some rows, and those rows of ψ without weights."""

    total: Array
    jacobian: Array | None = None
    scores: Any = None  # dense or sparse
    error: Array | None = None  # an estimate of the error of an inexact Jacobian


class Point(Protocol):
    """ψ at one value of the parameters. Its methods may be called from several threads at once."""

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial: ...

    def scores(self, rows: Selection) -> Any: ...

    def factors(self, rows: Selection) -> Factors: ...


class Route(Protocol):
    """One way to evaluate and differentiate ψ."""

    psi: Psi
    arrangement: Arrangement

    @property
    def name(self) -> str:
        """One of "factored", "general" and "numeric"."""

    @property
    def reason(self) -> str | None:
        """Why the route is not the factored one, with the line of ψ at fault."""

    @property
    def linear(self) -> bool:
        """Whether ψ is known to be linear in the parameters."""

    @property
    def may_jump(self) -> bool:
        """False where ψ is known to be continuous in the parameters."""

    @property
    def may_mix(self) -> bool:
        """False where each row of ψ is known to depend on its own data alone."""

    @property
    def block_rows(self) -> int:
        """How many rows to evaluate at a time."""

    def at(self, beta: Array) -> Point: ...

    def labels(self) -> dict[int, str]:
        """The label of the column that each parameter multiplies, where there is just one."""

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        """One of `rows` in which a NaN in the data affects ψ without making it NaN."""

    def subsample(self, rows: Array) -> tuple[Route, Array | None] | None:
        """A cheap stand-in for these rows, and the rows of it to use; None if there is none."""
