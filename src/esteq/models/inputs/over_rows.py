"""How a model reaches its rows. This is the case in memory; `esteq.dask` overrides each method.

A result's method that reads the rows says how the answers from several parts of the data combine, by one of
the decorators here. One that says nothing is refused where the rows are not all at hand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

from esteq._types import Array
from esteq.api.problem import Problem

F = TypeVar("F", bound=Callable[..., Any])


class RowAccess:
    """The part of a `Sample` that depends on where the rows are.

    While a model is being set up, a sample of data that are not in memory holds a few of their rows, for names
    and starting values. Anything that must be true of all the rows goes through these methods.
    """

    @property
    def pilot(self) -> Self:
        """Rows in memory that have every level of every category."""
        return self

    @property
    def total_mass(self) -> float:
        """The sum of weights times freq."""
        return float(cast(Any, self).mass.sum())

    @property
    def nobs(self) -> int:
        """The number of observations: rows of weight zero count for none, and `freq` for many."""
        sample = cast(Any, self)
        counted = sample.mass > 0
        return round(counted.sum() if sample.freq is None else sample.freq[counted].sum())

    def known_for_all(self, flags: Array) -> bool:
        """Whether what these flags say of the rows here is known to hold in every row."""
        return bool(flags.all())

    def raise_if_conclusive(self, error: Exception) -> None:
        """Raise what the rows here suggest, unless there are others that may show otherwise."""
        raise error

    def require_all_rows(self, what: str, why: str = "it works on all the rows together") -> None:
        """Refuse work that needs every row in memory at once, unless they are."""

    def for_result(self, data: Sequence[Any]) -> tuple[Self, tuple[Any, ...]]:
        """The sample and ψ's data as a result keeps them, so that a few rows never pass for all."""
        return self, tuple(data)

    def pose_by_part(
        self,
        psi: Callable[..., Any],
        arguments: Callable[[Any], tuple[Any, tuple[Any, ...]]],
        init: Any,
        names: Sequence[str] | None = None,
        *,
        made: Sequence[Any] | None = None,
        recount: bool = False,
    ) -> Problem:
        """`pose` on all the rows, where `arguments` takes a part to the same with ψ's weights, and ψ's data.

        `made` is ψ's data for this sample, if the caller has them. `recount` says that `arguments` may change
        which rows count.
        """
        sample, data = arguments(self) if made is None else (self, made)
        return cast(Any, sample).pose(psi, data, init, names)

    def map_reduce(self, f: Callable[[Any], Any]) -> Any:
        """The sum of `f(sample)` over the parts of the data, before there is a fit."""
        return f(self)

    def sum_at(self, root: Any, f: Callable[..., Any], *data: Any) -> Any:
        """The sum of `f(root, sample, *data)` over the parts, each with its own part of ψ's `data`."""
        return f(root, self, *data)

    def sum_of(self, fit: Any, f: Callable[[Any], Any]) -> Any:
        """The sum of `f(fit)` over the parts, where each `fit` has the estimates of all and the rows of one."""
        return f(fit)

    def rows_of(self, fit: Any, f: Callable[[Any], Array]) -> Any:
        """The same for an `f` that has a number for each row: these end to end."""
        return f(fit)

    def predictions_of(self, fit: Any, predict: Callable[..., Any], new: Any, options: dict[str, Any]) -> Any:
        """The same for an estimate for each row of `new`."""
        return predict(fit, new, **options)


def _through(name: str) -> Callable[[F], F]:
    def decorate(method: F) -> F:
        @functools.wraps(method)
        def combined(fit: Any, *arguments: Any, **options: Any) -> Any:
            return getattr(fit._sample, name)(fit, lambda part: method(part, *arguments, **options))

        return cast(F, combined)

    return decorate


summed, by_row = _through("sum_of"), _through("rows_of")


def predicts(method: F) -> F:
    """For `predict(new=None, **options)`."""

    @functools.wraps(method)
    def predict(fit: Any, new: Any = None, **options: Any) -> Any:
        return fit._sample.predictions_of(fit, method, new, options)

    return cast(F, predict)
