"""Arithmetic on estimates, and NumPy's elementwise functions, sums and means of them, are `transform`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_data
from esteq.errors import InputError
from esteq.results.derived.resampled import Recipe, with_recipe
from esteq.results.scales.scale import Scale
from esteq.results.selection import in_order, one_array

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

_BY_POSITION = re.compile(r"^(value|beta)\[\d")  # esteq's own stand-ins, which name nothing
_SIGNS = {np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.power: "**"}
_REDUCTIONS = (np.sum, np.mean, np.dot, np.matmul)  # each makes one value of several


def _operator(ufunc: np.ufunc) -> tuple[Callable[..., Estimate], Callable[..., Estimate]]:
    def forward(self: Any, other: Any) -> Estimate:
        return _applied(ufunc, [self, other])

    def reflected(self: Any, other: Any) -> Estimate:
        return _applied(ufunc, [other, self])

    return forward, reflected


class Arithmetic:
    """The operators of an `Estimate`."""

    params: Array
    __pandas_priority__ = 10_000  # so that a Series on the left leaves the work to the estimate

    __add__, __radd__ = _operator(np.add)
    __sub__, __rsub__ = _operator(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide)
    __pow__, __rpow__ = _operator(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul)

    def __neg__(self) -> Estimate:
        return _applied(np.negative, [self])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        elementwise = method == "__call__" and not options and not ufunc.signature and ufunc.nout == 1
        if elementwise and any(types.endswith("->d") for types in ufunc.types):  # no test, as isnan is
            return _applied(ufunc, operands)
        return self.__array_function__(ufunc, (), operands, options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Estimate:
        """Left to itself, NumPy would take the estimates for one object, and their mean for that object."""
        if function not in _REDUCTIONS or options or len(operands) != 1 + (function in (np.dot, np.matmul)):
            raise TypeError(
                f"numpy.{function.__name__} does not apply to an estimate in this way. Apply it to .params, or "
                "inside .transform(lambda b: ...) for a result with an error."
            )
        return _applied(function, operands)


def _joined(estimates: Sequence[Any]) -> Estimate:
    """Estimates of one fit, end to end."""
    first: Estimate = estimates[0]
    if len(estimates) == 1:
        return first._with(first._point, _layout=first._flat, _labels=first.names)
    if any(other._errors is not first._errors or other._noise is not None for other in estimates):
        raise InputError(
            "The covariance between these estimates is not known: they must be parts or functions of one "
            "fit, under one covariance, and no predictions of new observations. Join different fits first, with "
            'esteq.stack({"a": a, "b": b}).'
        )

    def stacked(field: Callable[[Any], Any]) -> Any:
        return np.concatenate([field(estimate) for estimate in estimates])

    point = stacked(lambda e: e._point)
    return first._with(
        point,
        _contrast=stacked(lambda e: e._contrast),
        _scale=Scale.joined(*(estimate._working for estimate in estimates)),
        _drift=first._drift and first._drift.following(stacked(lambda e: e._drift.moves)),
        _layout=one_array(point.shape),
        _labels=None,
        _notes=tuple(dict.fromkeys(note for estimate in estimates for note in estimate._caveats())),
    )


def _numbers(operand: Any, names: Sequence[str]) -> Any:
    numbers = np.asarray(as_data(in_order(operand, names, "The other operand")))
    if numbers.dtype.kind not in NUMERIC or numbers.ndim > 1:
        raise InputError(
            f"An estimate combines with a number, a vector or another estimate; got {operand!r}."
        )
    return numbers.astype(float)


def _names(ufunc: Any, operands: Sequence[Any], size: int) -> list[str] | None:
    """The calculation in words, for each value, unless two would have the same name."""
    if ufunc in _REDUCTIONS:
        return ["mean" if ufunc is np.mean else "sum"]
    words = [
        [f"{number:g}" for number in operand.flat] if isinstance(operand, np.ndarray) else operand.names
        for operand in operands
    ]
    rows = zip(*(texts * (size // len(texts)) for texts in words), strict=True)
    if ufunc in _SIGNS:
        names = [f" {_SIGNS[ufunc]} ".join(f"({w})" if " " in w else w for w in row) for row in rows]
    else:
        names = [f"{'-' if ufunc is np.negative else ufunc.__name__}({', '.join(row)})" for row in rows]
    return names if len(set(names)) == size else None


def _contrasts(left: Any, right: Any) -> Estimate:
    """`L @ estimate`, or `estimate @ L.T`."""
    estimate: Any
    matrix, estimate = (left, right) if isinstance(right, Arithmetic) else (right.T, left)
    if matrix.shape[1] != len(estimate.params):
        raise InputError(
            f"The matrix combines {matrix.shape[1]} values, but there are {len(estimate.params)}."
        )
    matrix = matrix.astype(float)  # a copy, which a later test can rely on
    flat = with_recipe(_joined([estimate]), Recipe.of_places(slice(None), estimate))
    return flat.transform(lambda values: matrix @ values)


def _by_name(first: Any, second: Any) -> Any:
    """The second in the order of the first, if they have the same names and are not the very same estimates."""
    if first.names == second.names or sorted(first.names) != sorted(second.names):
        return second
    if all(_BY_POSITION.search(name) for name in first.names):
        return second
    matched = second[[second.names.index(name) for name in first.names]]
    return second if np.array_equal(matched._contrast, first._contrast) else matched


def _applied(ufunc: Any, given: Sequence[Any]) -> Estimate:
    if ufunc in (np.dot, np.matmul) and any(type(x) is np.ndarray and x.ndim == 2 for x in given):
        return _contrasts(*given)
    if len(given) == 2 and all(isinstance(x, Arithmetic) for x in given):
        given = [given[0], _by_name(*given)]
    estimates: list[Any] = list(dict.fromkeys(x for x in given if isinstance(x, Arithmetic)))
    operands: list[Any] = [x if isinstance(x, Arithmetic) else _numbers(x, estimates[0].names) for x in given]
    sizes = [len(x.params) if isinstance(x, Arithmetic) else x.size for x in operands]
    if len({*sizes} - {1}) > 1 or not min(sizes):
        raise InputError(f"{min(sizes)} values cannot be combined with {max(sizes)}. Select some with [...].")
    ends = accumulate(len(estimate.params) for estimate in estimates)
    spans = {id(e): slice(end - len(e.params), end) for e, end in zip(estimates, ends, strict=True)}

    def function(joined: Any) -> Any:
        return ufunc(*(joined[spans[id(x)]] if id(x) in spans else x for x in operands))

    joined = with_recipe(_joined(estimates), Recipe.of_places(slice(None), *estimates))
    return joined.transform(function, names=_names(ufunc, operands, max(sizes)))
