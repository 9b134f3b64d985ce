"""Decide whether a ψ that mixes its rows does so through sums alone, and work with their parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, Node
from esteq.compiler.passes import blocks
from esteq.compiler.trace.recording import unless_unrecordable
from esteq.compiler.transforms.stacked import StackedPsi
from esteq.compiler.transforms.totals import summed_axis
from esteq.errors import PsiError
from esteq.linalg.matrices import dense
from esteq.system.recorded import Recorded
from esteq.system.route import Equations

MAX_HIDDEN = 1000  # parameters; the meat costs their square in each row. X.T @ X has so many at 44 columns
_FEW_GROUPS = 10  # with more columns, indicators are taken to mark clusters rather than the arms of a study

# Why a ψ may have had no record until its sums were taken out.
_CURABLE = ("rows mix", "the number of rows picked by a mask")


def _sums(route: Equations) -> list[Node]:
    """The sums over all rows, or over those of a mask, that a record has."""
    if not isinstance(route, Recorded):
        return []
    tape = route.plan.tape
    lengths = (route.arrangement.n, *tape.counts)
    return [node for node in tape.nodes.values() if node.deps and summed_axis(node, lengths) is not None]


def _is_by_group(node: Node) -> bool:
    """Whether a product with indicators gives the totals of many groups, none of which is over all rows."""
    return node.kind == "dot" and any(
        arg.ndim == 2
        and arg.deps < BETA
        and arg.shape[axis] > _FEW_GROUPS
        and (np.count_nonzero(arg.value(), axis) <= 1).all()
        for axis, arg in enumerate(node.args)
    )


def stacked_route(route: Equations, beta: Array) -> Recorded | None:
    """The factored route for ψ with its sums stacked; None if it has none, or mixes rows in other ways too.

    The route's `start` is `beta`, followed by the values of the sums there.
    """
    psi, n = route.psi, route.arrangement.n
    if not route.may_mix or psi.n_data not in (None, n) or route.arrangement.listed_rows:
        return None
    sums = _sums(route)
    if not (sums or str(route.reason).startswith(_CURABLE)) or any(map(_is_by_group, sums)):
        return None
    stacked, start = unless_unrecordable(StackedPsi.of, psi, beta, n) or (None, beta)
    if stacked is None or not stacked.sums:
        return None
    if (hidden := len(start) - len(beta)) > MAX_HIDDEN:
        largest = max(stacked.sums, key=lambda part: part.size)
        raise PsiError(
            f"The sums over rows in psi, such as {largest.name}, are {hidden:,} estimates, and the limit is "
            f"{MAX_HIDDEN:,}. Compute outside psi those that may be taken as known."
        )
    found = unless_unrecordable(Recorded, stacked, np.where(np.isfinite(start), start, 1.0))
    is_factored = found and not found.plan.mixes and found.arrangement.n == n
    return found if found and is_factored and not _has_total_in_one_row(found) else None


@np.errstate(all="ignore")
def _has_total_in_one_row(route: Recorded) -> bool:
    """Whether the sums reach one row alone of an equation, and outweigh all the others. That row is no unit."""
    shown, beta = len(route.start) - route.psi.hidden, route.start
    points = route.at(beta), route.at(np.r_[beta[:shown], 2 * beta[shown:]])
    reached = part = rest = np.zeros(route.arrangement.q - route.psi.hidden)
    for rows in blocks(route.arrangement.n, route.block_rows):
        here, doubled = (dense(point.scores(rows))[:, : len(reached)] for point in points)
        moves = here != doubled
        reached, part = reached + moves.sum(axis=0), part + ((doubled - here) ** 2).sum(axis=0)
        rest = rest + (here**2).sum(axis=0, where=~moves)
        if (reached > 1).all():
            break
    return bool(((reached == 1) & (part > rest)).any())


def weights_refusal(stacked: Equations) -> PsiError:
    psi: Any = stacked.psi
    return PsiError(
        f"psi holds {psi.sums[0].name}, so its rows depend on other rows. With weights= or freq= that is ambiguous: "
        "the sum may be meant with the weights or without. If it is an estimate, stack its equation, which is "
        'then weighted like the others, as in {"mean": x - t["mean"], "ratio": y / t["mean"] - t["ratio"]}. If it '
        "is a known constant, compute it outside psi."
    )


def settled(system: Any, beta: Array) -> Array:
    """The user's parameters in `beta`, followed by the sums' values there. It takes a pass for each depth.

    The equation of a sum is linear in its own parameter, so one Newton step solves it. A sum that is not finite
    stays as it is in `beta`, and the solver then finds the row at fault.
    """
    route, psi = system.route, system.route.psi
    if not psi.stacks_sums:
        return beta
    beta = np.r_[beta, route.start[len(beta) :]]
    whole, depths = type(system)(route, system.data), psi.depths
    for depth in range(1, depths.max() + 1):
        places = np.flatnonzero(depths == depth) - len(depths)
        with np.errstate(all="ignore"):
            total, jacobian, *_ = whole.sums(beta, jacobian=True)
            step = -total[places] / jacobian[places, places]
        if len(empty := places[jacobian[places, places] == 0]):
            raise PsiError(
                f"psi is not finite: {psi.hidden_names[empty[0]]} is divided by a sum of zero, as in the mean of "
                "a mask that picks no rows."
            )
        beta[places] += np.where(np.isfinite(step), step, 0)
    return beta
