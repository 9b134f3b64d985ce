"""Newton's method, damped and free of units."""

from __future__ import annotations

from dataclasses import dataclass

from esteq._types import Array
from esteq.solve.course import Course, Stalled, stalling
from esteq.solve.local import Local, is_definite
from esteq.solve.strides import Strides
from esteq.system.system import EPS, Sums, System

_STEPS = 200
_WANDERING = 20  # steps, after which a search may have hit on a zero of rounding error
CHEAP = 40_000  # rows × parameters, below which a Jacobian costs little more than the call for it
FEW = 25  # parameters, up to which one Jacobian of all rows costs less than the three passes that it saves


@dataclass(eq=False)
class Newton:
    """With `definite`, it gives up wherever the bread is not that of a maximum."""

    course: Course
    definite: bool = False
    tolerance: float | None = None  # in standard errors
    patient: bool = True  # otherwise it gives up when it starts to crawl, as another method may be quicker

    def run(self, system: System, beta: Array, guide: Local | None = None) -> Local:
        """The linearisation at a root. `guide` is one at a subsample's root, which is then the start."""
        course, route, first = self.course, system.route, len(self.course.history)
        self._tolerance, self._damped = self.tolerance or 1e-9 * system.nobs**0.5, 0
        self._strides = Strides(course, self._tolerance, course.max_iter or (_STEPS if self.patient else 25))
        dear = route.name != "factored" or system.nobs * len(beta) > CHEAP
        free = not (route.linear or system.passes_are_dear)
        self._coasts, self._sprints = free and dear, free and not dear and course.bounds is None
        self._closing_in = True
        course.visit(beta := beta if guide is None else course.inside(guide.moved(guide.step)))
        try:
            with stalling(beta):
                return self._iterate(self._begin(system, beta, guide))
        except Stalled as stall:
            stall.path = course.history[first:]
            raise

    def _begin(self, system: System, beta: Array, guide: Local | None) -> Local:
        if system.route.linear and self.course.bounds is None:
            local = Local(system, beta, system.sums(beta, jacobian=True))
            self._strides.visit(beta := local.moved(local.step))
            return Local(local.system, beta, self._sums(local, beta))
        if guide is not None and not guide.system.precise:
            if system.partitioned or (system.route.name == "factored" and system.k <= FEW):
                local = self._strides.bend(system, guide)
                return self._strides.leap(local, guide) if self._coasts and local.rough else local
            if self._coasts:
                return self._strides.borrow(system, guide)
        return Local(system, beta, rough=True)

    def _sums(self, local: Local, beta: Array) -> Sums:
        if not local.system.route.linear:
            return local.system.sums(beta, jacobian=True, meat=True)
        return local.system.sums(beta, meat=True)._replace(
            jacobian=local.sums.jacobian, error=local.sums.error
        )

    def _iterate(self, local: Local) -> Local:
        """Step until the step is negligible, or has twice been too small to tell from rounding."""
        was_near = False
        while True:
            if self.definite and not is_definite(local.system, local.bread):
                raise Stalled("indefinite", local.beta)
            hurry = self._sprints and self._closing_in and local.distance > self._tolerance
            if hurry and (ahead := self._strides.sprint(local)):
                local = ahead
                continue
            arrived = local.within(self._tolerance, 8 * EPS * local.magnitude)
            near = arrived or local.within(max(1e-5, self._tolerance), 100 * local.rounding)
            if near and local.rough:
                local = Local(local.system, local.beta)
                continue
            following = None if arrived or (near and was_near) else self._step(local, near)
            if following is None:
                doubtful = not arrived or len(self.course.history) > _WANDERING
                if self.tolerance is None and (local.is_saturated() or (doubtful and local.is_noise())):
                    raise Stalled("singular", local.beta)
                return local
            local, was_near = following, near

    def _step(self, local: Local, near: bool) -> Local | None:
        """The next linearisation, or None if this is as close to the root as rounding allows."""
        system, fraction = local.system, 1.0
        while fraction > 1e-14:
            beta = self.course.inside(local.moved(fraction * local.step))
            sums = system.sums(beta) if self._coasts or fraction < 1 else self._sums(local, beta)
            step = local.inverse @ sums.total
            left = local.length(step) / local.distance if local.distance else 1.0
            if near and not left < 0.5:
                return None
            if left <= 1 - fraction / 4:
                self._strides.visit(beta)
                self._closing_in = left < 0.25 and not near
                self._damped += fraction < 0.3
                if self._damped > 5 and not self.patient and self.course.max_iter is None:
                    raise Stalled("no progress", beta)
                if sums.meat is not None:
                    return Local(system, beta, sums)
                if self._coasts and fraction == 1 and left < 0.5:
                    return self._strides.coast(local, beta, step, local.step)
                return Local(system, beta, rough=True)
            if (beta == local.beta).all():
                break
            fraction /= 2 if left < 1e3 or fraction > 0.1 else 4
        if local.rough:
            return Local(system, local.beta)
        raise Stalled("no progress", local.beta)
