"""A pass over the rows: the parts of the data, the blocks of each part, and the sums of ψ over them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, singledispatch
from typing import Any, NamedTuple

from esteq._types import Array
from esteq.data.base import Data, Span
from esteq.data.lazy import if_at_hand
from esteq.linalg.matrices import gram, scale_rows
from esteq.system.pool import map_sum, single_threaded_blas
from esteq.system.route import Equations, Point, Want


class Sums(NamedTuple):
    """Sums over all rows. What was not asked for is None."""

    total: Array  # Σψ
    jacobian: Any  # Σ∂ψ/∂β
    meat: Any  # Σψψᵀ
    error: Array | None  # a bound on the Jacobian's error, where that exceeds plain rounding


def add_blocks(
    route: Equations, data: Data, beta: Array, f: Callable[[Data, Point, Span], Any], length: int
) -> Any:
    """The sum of `f(part, point, span)` over blocks of about this length."""
    whole = route.at(beta)  # absorbed effects are solved for here, on all the rows, before any part is read

    def of_part(part: Data) -> Any:
        point = whole if part is data else part.bind(route).at(beta)
        return map_sum(partial(f, part, point), part.spans(length))

    return data.map_reduce(of_part)


def span_sums(want: Want, part: Data, point: Point, span: Span) -> tuple[Any, ...]:
    """The `Sums` of one block."""
    total, jacobian, scores, error = point.sums(span.rows, span.counts, want)
    return total, jacobian, gram(scale_rows(scores, span.weights), span.freq) if want.scores else None, error


@singledispatch
def sums_of(route: Any, data: Data, beta: Array, want: Want) -> tuple[Any, ...]:
    """The `Sums` of ψ's own equations. A kind of equations that has a better pass registers it."""
    return add_blocks(route, data, beta, partial(span_sums, want), route.block_rows)


def keeping_cores(route: Equations, data: Data) -> AbstractContextManager[Any]:
    """A context for work between passes, after which BLAS's own threads would spin on the pool's cores."""
    is_long = route.name == "factored" and data.size > route.block_rows
    is_threaded = is_long and if_at_hand(lambda: len(data.spans(route.block_rows)) > 1)
    return single_threaded_blas() if is_threaded else nullcontext()
