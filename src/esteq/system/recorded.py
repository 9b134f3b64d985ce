"""The two exact routes, factored and general, which both replay a record of ψ."""

from __future__ import annotations

from typing import Any, cast

from esteq._types import Array
from esteq.compiler.gradient import Gradient
from esteq.compiler.inspection import hidden_nan, labels
from esteq.compiler.lower import reuse
from esteq.compiler.lower.plan import GradientPlan, Plan, PlanPoint
from esteq.compiler.psi import Psi
from esteq.system.numeric import Numeric
from esteq.system.route import Point


class Recorded:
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
