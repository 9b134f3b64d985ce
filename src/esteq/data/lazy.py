"""Recognise Dask's collections without importing Dask."""

from __future__ import annotations

from typing import Any, NoReturn

from esteq.errors import InputError


def is_lazy(value: Any) -> bool:
    """Whether this is a Dask array, series or frame."""
    return type(value).__module__.startswith("dask") and hasattr(type(value), "ndim")


def is_lazy_array(value: Any) -> bool:
    return is_lazy(value) and hasattr(type(value), "chunks")


def is_lazy_frame(value: Any) -> bool:
    return is_lazy(value) and not is_lazy_array(value) and value.ndim == 2


def is_lazy_number(value: Any) -> bool:
    """Whether this is a statistic of a Dask frame, such as `frame["x"].mean()`."""
    return type(value).__module__.startswith("dask") and type(value).__name__ == "Scalar"


def holds_lazy(*values: Any) -> bool:
    """Whether any of these, or any item of a dict among them, is lazy."""
    return any(
        is_lazy(value) or (isinstance(value, dict) and holds_lazy(*value.values())) for value in values
    )


def by_partition_refusal(what: str, why: str, instead: str = "") -> str:
    return (
        f"{what} cannot be computed one Dask partition at a time: {why}. {instead}{' ' * bool(instead)}"
        "If the data fit in memory, call .compute() on them first."
    )


def refuse_all_rows(what: str, why: str, instead: str = "", error: type[Exception] = InputError) -> NoReturn:
    """`Data.require_all_rows`, for Dask data."""
    raise error(by_partition_refusal(what, why, instead))


def refuse_stray(value: Any) -> None:
    """Refuse a Dask collection in a place where NumPy would gather it."""
    if is_lazy(value):
        raise InputError(
            "A Dask collection was given where data in memory are needed, and esteq never gathers one. To "
            "fit by partition, pass the data themselves as Dask arguments of psi or of the model, not in a "
            "closure or as weights or labels alone. Otherwise call .compute() on it."
        )
