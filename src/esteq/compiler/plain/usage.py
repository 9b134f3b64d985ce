"""Find the columns of a frame, and the items of a dict, that a function does without."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq.compiler.plain.agreement import nudged
from esteq.compiler.plain.psi import Psi
from esteq.data.arrays import Table, as_data
from esteq.data.params import flatten
from esteq.linalg.matrices import dense


def only_used(function: Callable[..., Any], data: Sequence[Any], params: Any) -> tuple[Any, ...]:
    """`data` without the columns and keys that make no difference to `function(*data, params)`.

    Runs of columns are dropped, and halved where that changes the result at `params` or near it. So this
    holds for any way of reading a frame, and takes about log(columns) calls for each column that is used.

    >>> only_used(lambda d, mean: d["y"] - mean, [{"y": [1, 2], "note": ["a", "b"]}], 1.5)
    ({'y': [1, 2]},)
    """
    beta, layout = flatten(params)

    def values(arguments: Sequence[Any]) -> Any:
        psi = Psi(function, arguments, layout)
        return np.concatenate([dense(x).ravel() for at in (beta, nudged(beta)) for _, x in psi.blocks(at)])

    def serves(arguments: Sequence[Any]) -> bool:
        try:
            return np.array_equal(values(arguments), expected, equal_nan=True)
        except Exception:  # it needs what was dropped
            return False

    kept = list(data)
    if not any(map(_names, kept)):
        return tuple(kept)
    expected = values(kept)
    for place in range(len(kept)):
        kept[place] = _pruned(kept[place], lambda part, i=place: serves([*kept[:i], part, *kept[i + 1 :]]))  # type: ignore[misc]
    return tuple(kept)


def _names(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value)
    return list(table.columns) if isinstance(table := as_data(value), Table) else []


def _select(value: Any, names: list[Any]) -> Any:
    return (
        {key: value[key] for key in names}
        if isinstance(value, Mapping)
        else as_data(value).select(names).native
    )


def _pruned(value: Any, serves: Callable[[Any], bool]) -> Any:
    names = _names(value)
    runs = [names] if names else []
    while runs:
        run = runs.pop()
        dropped = set(run)
        rest = [name for name in names if name not in dropped]
        if serves(smaller := _select(value, rest)):
            value, names = smaller, rest
        elif len(run) > 1:
            runs += run[: len(run) // 2], run[len(run) // 2 :]
    for key in names if isinstance(value, Mapping) else ():
        whole = dict(value)
        value = whole | {key: _pruned(whole[key], lambda part, k=key, d=whole: serves(d | {k: part}))}  # type: ignore[misc]
    return value
