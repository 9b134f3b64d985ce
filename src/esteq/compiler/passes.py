"""What a pass over some rows of ψ is asked for, and what it gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from esteq._types import Array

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


def blocks(n: int, size: int) -> list[slice]:
    """`n` rows in consecutive blocks of at most `size`."""
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]
