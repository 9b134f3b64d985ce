"""The methods of pandas' and polars' columns and frames, in recorded form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from esteq.compiler.graph.nodes import BETA, Node, ancestors, any_nan, is_at_hand
from esteq.compiler.graph.traced import FRAME_METHODS, FUNCTIONS, Traced, as_node, as_traced
from esteq.compiler.trace import sums  # noqa: F401  (its reductions are wrapped below)


def _may_have_gaps(node: Node) -> bool:
    """Whether a value is made from data with a NaN in them, or from data that are not all here."""
    nodes = ancestors([node])
    return node.dtype.kind == "f" and (not is_at_hand(nodes) or any_nan(nodes))


def _as_in_frames(name: str, x: Any, axis: Any = 0, **options: Any) -> Any:
    """The method of a pandas or polars object: by column, without gaps, and with n − 1 in a variance."""
    if options.keys() - {"ddof", "skipna"}:  # it was written for an array
        return getattr(np, name)(Traced(as_node(x)), axis, **options)
    axis, skips = {"index": 0, "columns": 1}.get(axis, axis), options.pop("skipna", True)
    options = {"ddof": 1} | options if name in ("var", "std") else options
    node = as_node(x)
    # A NaN that ψ itself makes, out of the parameters or along a row, is rare. The plain call would show it.
    skips = skips and ((axis == 0 and node.dtype.kind == "f" and node.deps < BETA) or _may_have_gaps(node))
    result = getattr(np, f"nan{name}" if skips else name)(Traced(node), axis, **options)
    if result.ndim:
        result.from_frame, result.columns = x.from_frame, x.columns if axis == 0 else ()
    return result


def _delegating(name: str, on_arrays: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's function, which hands a pandas object to its own method of that name, and so skips gaps."""

    def reduce(x: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        is_pandas = isinstance(x, Traced) and x.from_frame == "pandas"
        if not is_pandas or args or options.keys() - {"ddof"}:
            return on_arrays(x, axis, *args, **options)
        if x.ndim == 1 and axis is None:
            axis = 0  # so that np.std(x) has the record of x.std(ddof=0), whatever the data
        elif not _may_have_gaps(as_node(x)):
            return on_arrays(x, axis, **options)
        return _as_in_frames(name, x, axis, **({"ddof": 0} | options if name in ("var", "std") else options))

    return reduce


for _name in ("sum", "prod", "mean", "var", "std", "min", "max"):
    FRAME_METHODS[_name] = partial(_as_in_frames, _name)
    FUNCTIONS[getattr(np, _name)] = _delegating(_name, FUNCTIONS[getattr(np, _name)])


def _like(x: Any, result: Any) -> Any:
    result.from_frame, result.columns = x.from_frame, x.columns
    return result


def _fillna(x: Any, value: Any) -> Any:
    if x.dtype.kind != "f" or isinstance(value, dict):
        raise NotImplementedError("fillna is recorded only for numbers, filled with numbers")
    return _like(x, np.where(np.isnan(x), value, x))


def _arithmetic(ufunc: np.ufunc, x: Any, other: Any, axis: Any = "columns") -> Any:
    is_by_row = axis in (0, "index") and x.ndim == 2 and np.ndim(other) == 1
    return _like(x, ufunc(x, as_traced(other)[:, None] if is_by_row else other))


_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
for _name, _ufunc in _OPERATORS.items():
    FRAME_METHODS[_name] = FRAME_METHODS[_ufunc.__name__] = partial(_arithmetic, _ufunc)

FRAME_METHODS.update(
    fillna=_fillna,
    isna=np.isnan,
    notna=lambda x: ~np.isnan(x),
    abs=abs,
    where=lambda x, cond, other=np.nan: _like(x, np.where(cond, x, other)),
    clip=lambda x, lower=None, upper=None: _like(x, np.clip(x, lower, upper)),
    cov=lambda x, y: np.cov(x, y)[0, 1],
    corr=lambda x, y: np.corrcoef(x, y)[0, 1],
)
