"""The two exact routes, factored and general, which both replay a record of ψ."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from esteq._types import Array
from esteq.compiler import poles
from esteq.compiler.gradient import Gradient
from esteq.compiler.inspection import hidden_nan, labels
from esteq.compiler.lower import reuse
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.lower.plan import GradientPlan, Plan, PlanPoint
from esteq.compiler.psi import Psi
from esteq.linalg.matrices import dense
from esteq.system.numeric import Numeric
from esteq.system.route import Equations, Point, Selection, Want

_ROWS_TRIED = 4  # of those in which a denominator changes sign, before its zero is taken to be removable


class Recorded(Equations):
    """A record holds only while ψ takes the same branches, so this keeps one for each that it meets."""

    def __init__(self, psi: Psi, beta: Array) -> None:
        self.psi, self.start = psi, beta
        self.values: Recorded | None = (
            None  # for a gradient, the record of its function, which vouches for it
        )
        if type(psi.function) is Gradient:
            self.values = Recorded(psi.with_function(psi.function.values, 1), beta)
        self.plan = self._record(beta)
        self.arrangement = self.plan.arrangement
        self._plans = [self.plan]
        self._removable: set[tuple[Plan, int]] = set()  # denominators whose zeros are no poles

    def _record(self, beta: Array) -> Plan:
        if self.values is None:
            return Plan(self.psi, beta)
        return GradientPlan(self.psi, self.values.plan_at(beta), cast(Gradient, self.psi.function).sign)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorded, (self.psi, self.start)

    @property
    def name(self) -> str:
        return "general" if self.plan.mixes else "factored"

    @property
    def reason(self) -> str | None:
        if not self.plan.mixes:
            return None
        return f"rows are combined with other rows at {self.plan.analysis.culprit().where()}"

    @property
    def linear(self) -> bool:
        return self.plan.linear

    @property
    def may_jump(self) -> bool:
        return self.plan.may_jump

    @property
    def may_mix(self) -> bool:
        return any(plan.mixes or plan.tape.escaped for plan in self._plans)

    @property
    def block_rows(self) -> int:
        return self.plan.block_rows

    @property
    def deterministic(self) -> Array:
        return self.plan.deterministic

    def crosses_pole(self, beta0: Array, beta1: Array, rows: Array | None = None) -> bool:
        plan = next((plan for plan in self._plans if plan.holds_at(beta0)), self.plan)
        by_row = plan.fact(Analysis.denominators_by_row)
        suspects = [place for place in range(len(by_row)) if (plan, place) not in self._removable]
        if not suspects:
            return False
        n, step = self.arrangement.n if rows is None else len(rows), plan.block_rows
        spans = [slice(start, min(start + step, n)) for start in range(0, n, step)]
        blocks: list[Any] = spans if rows is None else [rows[span] for span in spans]

        def point(share: float) -> PlanPoint:
            return PlanPoint(plan, beta0 + share * (beta1 - beta0))

        def is_pole(place: int, entry: int, among: list[Selection]) -> bool:
            def total(share: float) -> Array:
                at = point(share)
                return sum(at.sums(block, None, Want()).total for block in among)

            zero = poles.zero_of(lambda share: point(share).denominators(among[0])[place].flat[entry])
            return poles.is_pole(total, zero)

        with np.errstate(all="ignore"):
            ends = point(0.0), point(1.0)
            for block in blocks if any(by_row) else blocks[:1]:
                before, after = (end.denominators(block) for end in ends)
                for place in suspects:
                    changed = np.flatnonzero(before[place] * after[place] < 0)
                    if not len(changed) or (plan, place) in self._removable:
                        continue
                    if not by_row[place]:
                        if block is blocks[0] and any(is_pole(place, entry, blocks) for entry in changed):
                            return True
                        continue
                    numbers = np.arange(block.start, block.stop) if rows is None else block
                    row, entry = np.divmod(changed, before[place].size // len(numbers))
                    # A row that is masked, or whose numerator is zero, shows nothing.
                    telling = np.flatnonzero(dense(ends[0].scores(numbers[row])).any(axis=1))
                    if any(is_pole(place, entry[i], [numbers[row[[i]]]]) for i in telling[:_ROWS_TRIED]):
                        return True
                    if len(telling) >= _ROWS_TRIED:
                        self._removable.add((plan, place))
        return False

    def plan_at(self, beta: Array) -> Plan:
        for plan in self._plans:
            if plan.holds_at(beta):
                return plan
        plan = self._record(beta)
        self._plans = [plan, *self._plans[:7]]
        return plan

    def at(self, beta: Array) -> Point:
        try:
            plan = self.plan_at(beta)
        except Exception:  # this branch of ψ cannot be recorded
            return Numeric(self.psi, self.arrangement).at(beta)
        return PlanPoint(plan, beta, reuse.current.get())

    def labels(self) -> dict[int, str]:
        return self.plan.fact(labels)

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        return hidden_nan(self.plan_at(beta), beta, rows)

    def subsample(self, rows: Array) -> tuple[Recorded, Array] | None:
        return None if self.plan.mixes else (self, rows)
