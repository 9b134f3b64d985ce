"""The sums of a recorded ψ for many copies at once, each with its own parameters and weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import ROWS, ancestors
from esteq.compiler.lower.program import Program
from esteq.compiler.lower.reuse import Reuse
from esteq.compiler.lower.vectorise import vectorised
from esteq.compiler.passes import Selection, blocks
from esteq.compiler.plans.plan import Plan, PlanPoint

_BLOCK_ENTRIES = 2**16  # rows × copies; a few such arrays stay in the processor's cache
_MOST_ENTRIES = 2**21  # of the widest array in a block
_KEPT_BYTES = 2**26  # of what depends on the data alone, such as the products of pairs of columns

_SUMS = _TOTAL, _JACOBIAN, _PROBE = range(3)  # the first outputs of the program; the denominators follow
_PLACES = {  # those that are computed, by whether the Jacobian and the probe are asked for
    (False, False): (_TOTAL,),
    (True, False): (_TOTAL, _JACOBIAN),
    (False, True): (_TOTAL, _PROBE),
    (True, True): (_TOTAL, _JACOBIAN, _PROBE),
}


class BatchSums(NamedTuple):
    """Sums over the rows, with the copies along the first axis. What was not asked for is None."""

    total: Array
    jacobian: Any
    probe: Any  # Σuψ, with the same weights u for every copy
    crossed: Array  # whether a denominator has another sign than at the reference point


class Batch:
    """Up to `copies` copies of ψ on the `kept` rows. Raises `Unrecordable` if ψ cannot be computed so."""

    def __init__(self, plan: Plan, reference: Array, kept: Array | None, probe: Array, copies: int) -> None:
        with plan.lock:
            analysis = plan.analysis
            total, jacobian = analysis.outputs("sums", weighted=True, jacobian=True)
            outputs = [total, jacobian, analysis.total_with(probe), *analysis.denominators]
        twins = vectorised(outputs, plan.record.beta)
        whole = Program(twins)
        denominators = range(len(_SUMS), len(twins))
        self._programs = {asked: whole.only([*places, *denominators]) for asked, places in _PLACES.items()}
        widest = max(node.size // ROWS for node in ancestors(twins) if ROWS in node.shape)
        length = max(1, min(_BLOCK_ENTRIES // copies, _MOST_ENTRIES // (copies * widest)))
        self._spans = blocks(plan.arrangement.n if kept is None else len(kept), length)
        self._rows: list[Selection] = [span if kept is None else kept[span] for span in self._spans]
        self._reference = PlanPoint(plan, reference)
        self._reuse = Reuse(_KEPT_BYTES)

    def sums(self, beta: Array, weights: Array, *, jacobian: bool, probe: bool) -> BatchSums:
        """`beta` is (copies, p), or (1, p) for a point that they share. `weights` is (kept rows, copies)."""
        places, count = _PLACES[jacobian, probe], weights.shape[1]
        run = self._programs[jacobian, probe].at(np.ascontiguousarray(beta.T), self._reuse)
        sums, crossed = [0.0] * len(places), np.zeros(count, bool)
        for span, rows in zip(self._spans, self._rows, strict=True):
            found = run(rows, weights[span])
            sums = [so_far + part for so_far, part in zip(sums, found, strict=False)]
            if denominators := found[len(sums) :]:
                for before, now in zip(self._reference.denominators(rows), denominators, strict=True):
                    crossed |= (before[..., None] * now < 0).reshape(-1, now.shape[-1]).any(axis=0)
        by_place = {place: _by_copy(np.asarray(x), count) for place, x in zip(places, sums, strict=True)}
        return BatchSums(by_place[_TOTAL], by_place.get(_JACOBIAN), by_place.get(_PROBE), crossed)


def _by_copy(values: Array, count: int) -> Array:
    arranged = np.empty((count, *values.shape[:-1]))
    arranged[:] = values.transpose(-1, *range(values.ndim - 1))
    return arranged
