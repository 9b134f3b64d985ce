"""What the record of ψ shows about dependence between rows.

Provenance gives the first and the last row of the data that each row of ψ can depend on. Those bounds can prove
that rows are valid. They cannot prove the opposite, since terms may cancel, as in a difference of running totals.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, DATA, ROWS, Node
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.plans.plan import Plan
from esteq.compiler.plans.provenance import span

LONGEST_LAG = 1 / 3  # as a share of the rows; beyond it, a window is a statistic of the sample
_FEWEST_IN_SUBSET = 5  # rows


def proves_valid(plan: Plan, inputs: Mapping[Node, range], rows: int, units: Array | None) -> bool:
    """Whether each row depends only on its own unit, on lags, or on rows or arrays that no other row uses."""
    reached = span(plan, inputs, units) if units is not None and rows == plan.arrangement.n else None
    if reached and (reached[0] >= units).all() and (reached[1] <= units).all():
        return True
    numbers = np.arange(rows)
    from_the_middle = partial(span, plan, inputs, np.roll(numbers, rows // 2))
    reached = span(plan, inputs, numbers)
    if reached and (_are_apart(*reached) or _slides(*reached, from_the_middle)):
        return True
    return (reached := span(plan, inputs, None)) is not None and _are_apart(*reached)


def _are_apart(first: Array, last: Array) -> bool:
    """Whether each row has a run of numbers to itself."""
    some = np.flatnonzero(first <= last)
    some = some[first[some].argsort(kind="stable")]
    return bool((last[some[:-1]] < first[some[1:]]).all())


def _slides(first: Array, last: Array, from_the_middle: Callable[[], tuple[Array, Array] | None]) -> bool:
    """Whether the rows have one short window, which moves along with them.

    A window that wraps round the ends, as with np.roll, is short when the rows are numbered from the middle.
    """
    n = len(first)
    width = int(last[n // 2]) - int(first[n // 2])
    inner = slice(width, n - width)  # at the ends, a lag wraps round or is filled in
    if not (0 <= width < LONGEST_LAG * n and all((np.diff(end[inner]) == 1).all() for end in (first, last))):
        return False
    if not (wide := last > first.astype(int) + width).any():
        return True
    return (ends := from_the_middle()) is not None and bool((ends[1][wide] - ends[0][wide] <= width).all())


def pairs_by_masks(plan: Plan, rows: int) -> bool:
    """Whether masks split the data into parts that each have ψ's rows, as two arms of equal size do."""
    n = plan.arrangement.n
    masks = [node for node in plan.tape.nodes.values() if node.kind == "nonzero" and node.deps == DATA]
    parts = {x.tobytes(): x for x in (node.value() for node in masks if node.shape == (n,))}
    return len(parts) > 1 and np.array_equal(np.sort(np.concatenate([*parts.values()])), np.arange(rows))


def may_sum_a_subset(analysis: Analysis) -> bool:
    """Whether ψ adds up, with the parameters, constants that could be some of the rows of closed-over data."""
    for node in analysis.nodes:
        if node.kind in ("reduce", "dot") and node.deps == BETA and ROWS not in node.shape:
            summed = [axis % node.args[0].ndim for axis in node.static[1]] if node.kind == "reduce" else [-1]
            if any(node.args[0].shape[axis] >= _FEWEST_IN_SUBSET for axis in summed):
                return True
    return False
