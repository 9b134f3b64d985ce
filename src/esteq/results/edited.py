"""The columns of a later covariance, where the user has edited the fit's frame in the meantime."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from esteq.cov.base import Covariance
from esteq.cov.columns import are_names
from esteq.data.edits import column_names, is_frame, is_same_column, share_a_column, were_all_moved
from esteq.data.rows import pandas_index
from esteq.errors import InputError

Frames = Sequence[tuple[Any, Any]]  # each as it is now, and as it was at the fit


def up_to_date(inputs: Frames, cov: Any, cluster: Any) -> tuple[Any, Any]:
    """The keywords of `with_cov`, with the values of any column that was added to the frame after the fit."""
    frames = [
        (now, then) for now, then in inputs if now is not then and (is_frame(now) or isinstance(now, Mapping))
    ]
    if not frames:
        return cov, cluster
    column = partial(_column, frames)
    if isinstance(cov, Covariance):
        changed = {role: new for role, old in cov.columns.items() if (new := column(old)) is not old}
        cov = cov.with_columns(changed) if changed else cov
    if not are_names(cluster):
        return cov, column(cluster)
    columns = [*map(column, cluster)]
    if all(isinstance(one, str) for one in columns):
        return cov, cluster
    return cov, [_as_fitted(frames, one) if isinstance(one, str) else one for one in columns]


def _is_still_its_column(frame: Any, column: Any) -> bool:
    return any(frame[name] is column or share_a_column(frame[name], column) for name in column_names(frame))


def _as_fitted(frames: Frames, name: str) -> Any:
    return next((then[name] for _, then in frames if name in column_names(then)), name)


def _column(frames: Frames, given: Any) -> Any:
    if not isinstance(given, str):
        if hasattr(given, "__len__"):
            _require_unmoved(frames, given)
        return given
    holding = [(now, then) for now, then in frames if given in column_names(now)]
    if any(given in column_names(then) for _, then in frames):
        _warn_if_edited(holding, given)
        return given
    added_to = {id(now): now for now, then in holding if not were_all_moved(then, now)}
    return added_to.popitem()[1][given] if len(added_to) == 1 else given


def _warn_if_edited(frames: Frames, name: str) -> None:
    for now, then in frames:
        has_changed = name in column_names(then) and not is_same_column(then[name], now[name])
        if has_changed and not were_all_moved(then, now):
            warnings.warn(
                f"The column {name!r} has changed since the fit, and its name means the values that it had then. "
                f"For the new ones, pass the column itself, as in df[{name!r}].",
                RuntimeWarning,
                stacklevel=2,
            )
            return


def _require_unmoved(frames: Frames, column: Any) -> None:
    """Refuse values that may be in the order of a frame that was sorted in place, unless their index would tell."""
    for now, then in frames:
        index = pandas_index(then)
        index_tells = pandas_index(column) is not None and index is not None and not index.equals(now.index)
        if not index_tells and were_all_moved(then, now) and not _is_still_its_column(then, column):
            raise InputError(
                "The frame's rows have been reordered or dropped since the fit, so these values could go with the "
                "wrong rows. Pass the column's name, or fit again."
            )
