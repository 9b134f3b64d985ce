"""The one place that tells Dask's collections from data in memory, which it does without importing Dask.

No other code asks where the rows are. It says what it needs, in one of four ways:

- a sum or a check over all the rows: `Data.map_reduce`, which works for both;
- all the rows at once: `Data.require_all_rows`, or `require_in_memory` before there is a `Data`;
- a shortcut or a line of a display, which is not worth a pass: `if_at_hand`;
- to read the user's arguments: a function that is `overridable`, and has its twin in `dask.overrides`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar, cast

from esteq.errors import InputError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_IS_OPTIONAL: ContextVar[bool] = ContextVar("the work is optional", default=False)


def is_lazy(value: Any) -> bool:
    """Whether this is a Dask array, series or frame."""
    return type(value).__module__.startswith("dask") and hasattr(type(value), "ndim")


def holds_lazy(*values: Any) -> bool:
    """Whether any of these, or any item of a dict among them, is lazy."""
    return any(holds_lazy(*x.values()) if isinstance(x, dict) else is_lazy(x) for x in values)


def overridable(name: str, relevant: Callable[..., Iterable[Any]]) -> Callable[[F], F]:
    """Have `dask.overrides.<name>` called in place of a function, if it is given Dask's collections.

    `relevant` takes the function's positional arguments to the values that may be such.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def dispatch(*arguments: Any, **options: Any) -> Any:
            if not holds_lazy(*relevant(*arguments)):
                return function(*arguments, **options)
            from esteq.dask import overrides

            return getattr(overrides, name)(*arguments, **options)

        return cast(F, dispatch)

    return decorate


# Work that needs all the rows at once.


class NeedsAllRows(InputError):
    """The rows are in partitions, and this cannot be done one at a time."""


def by_partition_refusal(what: str, why: str, instead: str = "") -> str:
    remedy = f"{instead} If the data fit in memory, call .compute() on them first."
    return f"{what} cannot be computed one Dask partition at a time: {why}. {remedy.strip()}"


def refuse_all_rows(what: str, why: str, instead: str = "", error: type[Exception] | None = None) -> NoReturn:
    """`Data.require_all_rows`, for Dask data."""
    kind = NeedsAllRows if error is None or _IS_OPTIONAL.get() else error
    raise kind(by_partition_refusal(what, why, instead))


def require_in_memory(values: Iterable[Any], what: str, why: str, instead: str = "") -> None:
    """`Data.require_all_rows`, for arguments as the user gave them."""
    if holds_lazy(*values):
        refuse_all_rows(what, why, instead)


def refuse_stray(value: Any) -> None:
    """Refuse a Dask collection in a place where NumPy would gather it."""
    if is_lazy(value):
        raise InputError(
            "A Dask collection was given where data in memory are needed, and esteq never gathers one. To "
            "fit by partition, pass the data themselves as Dask arguments of psi or of the model, not in a "
            "closure or as weights or labels alone. Otherwise call .compute() on it."
        )


# Work that is optional.


def if_at_hand(work: Callable[[], T], otherwise: Callable[[], Any] = lambda: None) -> T:
    """`work()`; or `otherwise()` if that needs rows that are not in memory, which are never read for it.

    This is for shortcuts and displays. A check is never optional.
    """
    token = _IS_OPTIONAL.set(True)
    try:
        return work()
    except NeedsAllRows:
        pass
    finally:
        _IS_OPTIONAL.reset(token)
    return otherwise()


def require_needed_pass() -> None:
    """Called before each pass over partitions, to end the work of `if_at_hand`."""
    if _IS_OPTIONAL.get():
        raise NeedsAllRows("The work is optional, and not worth a pass over the partitions.")
