"""Whether a closure without a record combines rows in more than known constants.

A statistic of closed-over data alone, such as `x.mean()`, counts as known. One that involves the parameters,
or several columns, does not.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.nodes import FLOAT
from esteq.compiler.plain.agreement import nudged
from esteq.system.changes import Inputs, glimpse, is_continuous, is_grid
from esteq.system.dependence.probe import HARMLESS, Probe
from esteq.system.dependence.subsets import halves

_STATISTICS = (np.median, np.quantile, np.percentile, np.dot)  # which no ufunc computes
_ELSEWHERE = 0.1  # a move of the parameters that changes a count or a median of residuals too


def _watch(inputs: Inputs, beta: Array) -> tuple[list[bytes], list[bytes]]:
    """The statistics and running totals that ψ takes of its columns, and a glimpse of all that it computes."""
    seen, results, beside_arguments = [], [], inputs.psi.n_data is not None

    def watched(result: Any, shape: Shape, running: bool) -> Any:
        rows = max(shape, default=1)
        if rows > 1 and getattr(result, "dtype", None) == FLOAT and (running or rows not in result.shape):
            seen.append(result.tobytes())
        if type(result) is not np.ndarray or not result.ndim:
            return result
        results.append(glimpse(result).tobytes())
        return result.view(Watched)

    class Watched(np.ndarray):
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
            if "out" in options:
                options["out"] = tuple(map(np.asarray, options["out"]))
            plain = [np.asarray(x) if type(x) is Watched else x for x in operands]
            return watched(getattr(ufunc, method)(*plain, **options), self.shape, method == "accumulate")

        def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
            result = super().__array_function__(function, types, args, options)
            return watched(result, self.shape if function in _STATISTICS else (), running=False)

    inputs.changed(
        lambda x: x if beside_arguments and x.ndim == 1 and is_grid(x) else x.view(Watched)
    ).blocks(beta)
    return seen, results


def may_sum_with_the_parameters(inputs: Inputs, beta: Array, *, only_data: bool) -> bool:
    """False only if ψ could be watched, and each of those statistics is the same at other parameters.

    Where the closure has ψ's `only_data`, the parameters must be seen to meet them: np.asarray ends the watch.
    """
    try:
        statistics, results = _watch(inputs, beta)
    except Exception:
        return True
    if not statistics and not only_data:
        return False
    elsewhere = []
    for point in (nudged(beta, _ELSEWHERE), beta + _ELSEWHERE, nudged(beta)):
        with suppress(Exception):  # the point is outside the domain
            elsewhere.append(_watch(inputs, point))
    blind = not elsewhere or (only_data and all(there == results for _, there in elsewhere))
    return blind or any(there != statistics for there, _ in elsewhere)


def may_mix_columns(probe: Probe) -> bool:
    """False only if rows mix in no more than statistics of single columns, which shuffling each leaves alone.

    An equation that is the same in every row must not see the data at all.
    """
    turns = itertools.count(1)

    def shuffled(column: Array, rows: Array, labels_too: bool) -> Array:
        changed = column.copy()
        if labels_too or is_continuous(column).any():
            changed[rows] = column[np.roll(rows, next(turns))]
        return changed

    for chosen in halves(probe.units):
        change = partial(shuffled, rows=np.flatnonzero(chosen))
        if (sizes := probe.response(partial(change, labels_too=True))) is None:
            sizes = probe.response(partial(change, labels_too=False))
        if sizes is None or (sizes[~chosen] > HARMLESS).any():
            return True
    if not (constant := np.ptp(probe.actual, axis=0) == 0).any():
        return False
    equations = Probe(lambda change: probe.scores(change)[:, constant], probe.inputs, None)
    return bool(equations.moved(np.arange(0, probe.inputs, 2)).any() or equations.unseen)
