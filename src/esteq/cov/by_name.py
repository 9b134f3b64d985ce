"""Columns that the options of a fit give by name, where the data of its ψ hold a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from esteq.cov.base import Covariance
from esteq.cov.columns import are_names
from esteq.data.arrays import library
from esteq.errors import InputError, unknown

_OPTIONS = ("weights", "freq", "cluster", "cov", "weighting")


def with_named_columns(arguments: Sequence[Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options of `esteq.fit(psi, *data)` or its like, with the column itself for each name of one."""
    found: dict[str, Any] = {key: value for key in _OPTIONS if _has_names(key, value := options.get(key))}
    if not (found and arguments and callable(arguments[0])):
        return options
    frames = [(value, labels) for value in arguments[1:] if (labels := _labels(value))]
    for key, value in found.items() if frames else ():
        if isinstance(value, Covariance):
            names = {role: name for role, name in value.columns.items() if isinstance(name, str)}
            found[key] = value.with_columns({role: _column(frames, name) for role, name in names.items()})
        elif isinstance(value, str):
            found[key] = _column(frames, value)
        elif any(name in labels for name in value for _, labels in frames):  # or they are a few rows' labels
            found[key] = [_column(frames, name) for name in value]
    return {**options, **found}


def _has_names(key: str, value: Any) -> bool:
    if key in ("cov", "weighting"):
        return isinstance(value, Covariance) and any(isinstance(x, str) for x in value.columns.values())
    return isinstance(value, str) or (key == "cluster" and are_names(value))


def _labels(value: Any) -> list[Any]:
    """Those of the columns of a frame or a dict; none for anything else."""
    if isinstance(value, Mapping):
        return list(value)
    attribute = "column_names" if library(value) == "pyarrow" else "columns"
    return list(getattr(value, attribute)) if hasattr(type(value), attribute) else []


def _column(frames: list[tuple[Any, list[Any]]], name: str) -> Any:
    holding = {id(frame): frame for frame, labels in frames if name in labels}
    if not holding:
        raise unknown("column", name, [str(label) for _, labels in frames for label in labels])
    if len(holding) > 1:
        raise InputError(
            f"More than one argument of psi has a column {name!r}. Pass the column itself, as in df[{name!r}]."
        )
    return holding.popitem()[1][name]
