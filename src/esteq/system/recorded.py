"""The two exact routes, factored and general, which both replay a record of ψ."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from esteq._types import Array
from esteq.compiler.lower import poles, reuse
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.passes import blocks
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plans.inspection import hidden_nan, labels
from esteq.compiler.plans.plan import GradientPlan, Plan, PlanPoint
from esteq.compiler.transforms.gradient import Gradient
from esteq.data.base import Data
from esteq.linalg.matrices import dense
from esteq.linalg.tolerances import ROUNDING, TINY
from esteq.system.compared_text import require_no_compared_text
from esteq.system.numeric import Numeric
from esteq.system.route import Equations, Point, Selection, Want

_PLANS_KEPT = 8  # a solver moves among few branches, and each plan holds its constants
_ROWS_TRIED = 3  # of those in which a denominator changes sign: the roughest along the step
_ROWS_CLEARED = 1000  # that have crossed a denominator's zero without a pole, before it is taken to have none
_GRID = np.linspace(0, 1, 7)  # shares of a step, at which a row's roughness is measured


class Recorded(Equations):
    """A record holds only while ψ takes the same branches, so this keeps one for each that it meets."""

    def __init__(self, psi: Psi, beta: Array) -> None:
        self.psi, self.start = psi, beta
        # For a gradient, the record of the loss itself, which is what is compared with the user's function.
        self.values: Recorded | None = None
        if type(psi.function) is Gradient and not psi.stacks_sums:
            self.values = Recorded(psi.with_function(psi.function.values, 1), beta)
        self.plan = self._record(beta)
        self.arrangement = self.plan.arrangement
        self._plans = [self.plan]
        self._cleared: dict[Any, Counter[int]] = {}  # see _Segment.has_pole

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

    def may_jump_among(self, points: Sequence[Array]) -> bool:
        plan = self._known_plan(points[0])
        return plan is None or plan.may_jump_among(points)

    @property
    def may_kink(self) -> bool:
        return self.may_jump or self.plan.fact(Analysis.may_kink)

    @property
    def may_mix(self) -> bool:
        return any(plan.mixes or plan.tape.escaped for plan in self._plans)

    @property
    def block_rows(self) -> int:
        return self.plan.block_rows

    @property
    def deterministic(self) -> Array:
        return functools.reduce(np.logical_and, [plan.deterministic for plan in self._plans])

    @property
    def may_have_poles(self) -> bool:
        return any(plan.fact(Analysis.denominators_by_row) for plan in self._plans)

    @property
    def may_have_poles_by_row(self) -> bool:
        """Whether a denominator that can vanish differs between rows."""
        return any(any(plan.fact(Analysis.denominators_by_row)) for plan in self._plans)

    def crosses_pole(
        self, beta0: Array, beta1: Array, data: Data | None = None, equations: Array | None = None
    ) -> bool:
        return self.has_pole_in(None if data is None else data.kept, beta0, beta1, equations)

    def has_pole_in(self, rows: Array | None, beta0: Array, beta1: Array, equations: Array | None) -> bool:
        plan = self._known_plan(beta0) or self.plan
        if not plan.fact(Analysis.denominators_by_row):
            return False
        key = plan, None if equations is None else equations.tobytes()
        cleared = self._cleared.setdefault(key, Counter())
        with np.errstate(all="ignore"):
            return _Segment(plan, beta0, beta1, rows, equations).has_pole(cleared)

    def _known_plan(self, beta: Array) -> Plan | None:
        for plan in self._plans:
            if plan.holds_at(beta):
                return plan
        return None

    def plan_at(self, beta: Array) -> Plan:
        if (plan := self._known_plan(beta)) is None:
            plan = self._record(beta)
            self._plans = [plan, *self._plans[: _PLANS_KEPT - 1]]
        return plan

    def recorded_at(self, beta: Array) -> Array:
        """The point at which the record that holds at `beta` was made."""
        plan = self._known_plan(beta) or self.plan
        return self.start if plan is self.plan else plan.record.beta.known

    def at(self, beta: Array) -> Point:
        try:
            plan = self.plan_at(beta)
        except Exception:  # this branch of ψ cannot be recorded
            return Numeric(self.psi, self.arrangement).at(beta)
        return PlanPoint(plan, beta, reuse.current.get())

    def labels(self) -> dict[int, str]:
        return self.plan.fact(labels)

    def hidden_nan(self, beta: Array, rows: Array | None) -> int | None:
        plan = self.plan_at(beta)
        found = hidden_nan(plan, beta, rows)
        if found is None and plan.tape.escaped:  # a comparison may be missing from the record
            return Numeric(self.psi, self.arrangement).hidden_nan(beta, rows)
        require_no_compared_text(self.psi, lambda: self.psi.matrix(beta, self.arrangement), rows)
        return found

    def subsample(self, rows: Array) -> tuple[Recorded, Array] | None:
        return None if self.plan.mixes else (self, rows)


class _Segment:
    """A plan between two values of the parameters. A place on it is the share of the way from the first."""

    def __init__(
        self, plan: Plan, beta0: Array, beta1: Array, rows: Array | None, equations: Array | None
    ) -> None:
        self._plan, self._start, self._step = plan, beta0, beta1 - beta0
        self._equations = slice(None) if equations is None else equations
        spans = blocks(plan.arrangement.n if rows is None else len(rows), plan.block_rows)
        self._blocks: list[Any] = spans if rows is None else [rows[span] for span in spans]

    def _at(self, share: float) -> PlanPoint:
        return PlanPoint(self._plan, self._start + share * self._step)

    def _is_pole(self, place: int, entry: int | np.integer, among: list[Selection]) -> bool:
        """Whether ψ, summed over some blocks, is infinite at the zero of one entry of a denominator."""

        def total(share: float) -> Array:
            point = self._at(share)
            return np.sum([point.sums(block, None, Want()).total for block in among], 0)[self._equations]

        zero = poles.zero_of(lambda share: self._at(share).denominators(among[0])[place].flat[entry])
        return poles.is_pole(total, zero)

    def _roughest(self, rows: Array) -> Array:
        """Which of these rows are most like a pole. A zero may cancel in some, as in y / mean where y is 0."""
        values = np.array([dense(self._at(share).scores(rows))[:, self._equations] for share in _GRID])
        bends = abs(np.diff(values, 4, axis=0)).max(axis=0) / (abs(values).max(axis=0) + TINY)
        roughness = np.where(np.isfinite(bends), bends, np.inf).max(axis=1)
        roughest = np.argsort(-roughness)[:_ROWS_TRIED]
        return roughest[roughness[roughest] > ROUNDING]

    def has_pole(self, cleared: Counter[int]) -> bool:
        """`cleared` counts, for each denominator, the rows that have crossed its zero without a pole."""
        by_row = self._plan.fact(Analysis.denominators_by_row)
        if all(cleared[place] >= _ROWS_CLEARED for place in range(len(by_row))):
            return False
        first, last = self._at(0.0), self._at(1.0)
        for block in self._blocks if any(by_row) else self._blocks[:1]:
            for place, (before, after) in enumerate(
                zip(first.denominators(block), last.denominators(block), strict=True)
            ):
                changed = np.flatnonzero(before * after < 0)
                if cleared[place] >= _ROWS_CLEARED or not len(changed):
                    continue
                if by_row[place]:
                    numbers = np.arange(block.start, block.stop) if isinstance(block, slice) else block
                    row, entry = np.divmod(changed, before.size // len(numbers))
                    tried = self._roughest(numbers[row])
                    if any(self._is_pole(place, entry[i], [numbers[row[[i]]]]) for i in tried):
                        return True
                    cleared[place] += len(row) if len(tried) else 0  # masked rows show nothing
                elif block is self._blocks[0] and any(self._is_pole(place, i, self._blocks) for i in changed):
                    return True
        return False
