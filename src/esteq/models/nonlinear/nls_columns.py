"""New values of a curve's `x`, matched by name to the columns that it was fitted to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from esteq.compiler.plain.arguments import plain
from esteq.data.arrays import Table, as_data, library
from esteq.data.labelled import is_label
from esteq.errors import InputError, listing


def matched(new: Any, columns: Sequence[str] | None) -> Any:
    """`new` as the curve should receive it, given the names of the fitted frame's columns, if it had any."""
    if columns is not None:
        new = _as_frame(new, columns)
    data = as_data(new)
    if columns is None or not isinstance(data, Table):
        return plain(data)
    if missing := [name for name in columns if name not in data.columns]:
        return _ByNameOnly(plain(data), data.columns, missing)
    return plain(data.select(columns))


def _as_frame(new: Any, columns: Sequence[str]) -> Any:
    """A frame in place of a dict of columns, or of one row of a frame."""
    if isinstance(new, Mapping):
        import pandas as pd

        arrays = np.broadcast_arrays(*(np.atleast_1d(as_data(value)) for value in new.values()))
        return pd.DataFrame(dict(zip(new, arrays, strict=True)))
    is_row = library(new) == "pandas" and new.ndim == 1 and len(columns) > 1
    return new.to_frame().T.infer_objects() if is_row and set(columns) <= set(map(str, new.index)) else new


class _ByNameOnly(NDArrayOperatorsMixin):
    """A frame that lacks some of the fitted columns, so that the positions of the others mean nothing."""

    def __init__(self, frame: Any, present: Sequence[str], missing: Sequence[str]) -> None:
        self._frame, self._present, self._missing = frame, present, missing

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"The new data lack {listing(self._missing)}, which the curve was fitted to. Give the columns that "
            "it reads by name, or all of them if it uses the frame as a matrix."
        )

    __array__ = __array_ufunc__ = __iter__ = _refuse

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, key: Any) -> Any:
        if not is_label(key) or not {*([key] if isinstance(key, str) else key)} <= {*self._present}:
            self._refuse()
        return self._frame[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]
