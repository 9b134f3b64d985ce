"""Newton's method, damped, free of units, and with Broyden's cheap steps where Jacobians are dear."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.engine.system import EPS, Sums, System
from esteq.solve.course import Course, Stalled
from esteq.solve.local import Local, is_definite

_STEPS = 200
_CHEAP = 40_000  # rows × parameters, below which a Jacobian costs little more than the call for it


@dataclass(eq=False)
class Newton:
    """With `definite`, it gives up wherever the bread is not that of a maximum."""

    course: Course
    definite: bool = False
    tolerance: float | None = None  # in standard errors
    patient: bool = True  # otherwise it gives up when it starts to crawl, as another method may be quicker

    def run(self, system: System, beta: Array, guide: Local | None = None) -> Local:
        """The linearisation at a root. `guide` is one from a subsample, whose Jacobian serves at first."""
        first = len(self.course.history)
        self._last_step = first + (self.course.max_iter or (_STEPS if self.patient else 25))
        self._damped = 0
        self._tolerance = self.tolerance or 1e-9 * system.nobs**0.5
        route = system.route
        dear = route.name != "factored" or system.nobs * len(beta) > _CHEAP
        self._coasts = dear and not route.linear and not system.passes_are_dear
        self._sprints = not (dear or route.linear or system.passes_are_dear or self.course.bounds)
        self.course.visit(beta)
        try:
            return self._iterate(self._begin(system, beta, guide))
        except Stalled as stall:
            stall.path = self.course.history[first:]
            raise

    def _begin(self, system: System, beta: Array, guide: Local | None) -> Local:
        if system.route.linear and self.course.bounds is None:
            local = Local(system, beta, system.sums(beta, jacobian=True))
            self._visit(beta := local.moved(local.step))
            return Local(local.system, beta, self._sums(local, beta))
        if guide is not None and system.partitioned and not guide.system.precise:
            local = self._bent(system, guide)
            return self._leap(local, guide) if self._coasts and local.rough else local
        if guide is not None and self._coasts and not guide.system.precise:
            share = guide.system.size / system.size
            guide.system, guide.inverse, guide.unit = system, guide.inverse * share, guide.unit * share**0.5
            beta, arrived = self._coast(guide, beta, guide.inverse @ system.total(beta))
            return Local(system, beta, rough=not arrived)
        return Local(system, beta, rough=True)

    def _bent(self, system: System, guide: Local) -> Local:
        """Newton's step plus the curvature that the subsample shows along it, which saves a pass."""
        times = system.size / guide.system.size
        sums = system.sums(guide.beta, jacobian=True)._replace(meat=times * guide.sums.meat)
        local = Local(system, guide.beta, sums)
        if local.system.precise:
            return local
        local.rough = True  # its meat is the subsample's
        ahead = guide.system.total(self.course.inside(local.moved(local.step)))
        remainder = ahead - guide.sums.total + guide.bread @ local.step
        correction = local.inverse @ remainder * times
        if local.length(correction) < 0.2 * local.distance:
            local.step = local.step + correction
        return local

    def _leap(self, local: Local, guide: Local) -> Local:
        """More steps for one Jacobian, since the subsample shows how that changes over the first."""
        system, beta = local.system, self.course.inside(local.moved(local.step))
        change = (guide.system.jacobian(beta) + guide.bread) * (system.size / guide.system.size)
        inverse = local.inverse + local.inverse @ change @ local.inverse
        step = inverse @ system.total(beta)
        if not (rate := local.length(step) / local.distance) < 0.1:
            return local
        self._visit(beta)
        beta = self.course.inside(local.moved(step, beta))
        if 3 * rate * local.length(step) > self._tolerance:  # a cheap pass now spares a Jacobian later
            beta = self.course.inside(local.moved(inverse @ system.total(beta), beta))
        return Local(system, beta)

    def _visit(self, beta: Array) -> None:
        if len(self.course.history) > self._last_step:
            raise Stalled("out of steps", self.course.history[-1])
        self.course.visit(beta)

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
            near = local.within(max(1e-5, self._tolerance), 100 * local.rounding)
            if near and local.rough:
                local = Local(local.system, local.beta)
                continue
            arrived = near and (was_near or local.within(self._tolerance, 8 * EPS * local.magnitude))
            following = None if arrived else self._step(local, near)
            if following is None:
                if self.tolerance is None and local.is_saturated():
                    raise Stalled("singular", local.beta)
                return local
            local, was_near = following, near

    def _step(self, local: Local, near: bool) -> Local | None:
        """The next linearisation, or None if this is as close to the root as rounding allows."""
        system, fraction = local.system, 1.0
        if self._sprints and not near and not system.precise and (ahead := self._sprint(local)):
            return ahead
        while fraction > 1e-14:
            beta = self.course.inside(local.moved(fraction * local.step))
            sums = system.sums(beta) if self._coasts or fraction < 1 else self._sums(local, beta)
            step = local.inverse @ sums.total
            left = local.length(step) / local.distance if local.distance else 1.0
            if near and not left < 0.5:
                return None
            if left <= 1 - fraction / 4:
                self._visit(beta)
                self._damped += fraction < 0.3
                if self._damped > 5 and not self.patient and self.course.max_iter is None:
                    raise Stalled("no progress", beta)
                if sums.meat is not None:
                    return Local(system, beta, sums)
                arrived = False
                if self._coasts and fraction == 1 and left < 0.5:
                    beta, arrived = self._coast(local, beta, step, local.step)
                return Local(system, beta, rough=not arrived)
            if (beta == local.beta).all():
                break
            fraction /= 2 if left < 1e3 or fraction > 0.1 else 4
        if local.rough:
            return Local(system, local.beta)
        raise Stalled("no progress", local.beta)

    def _sprint(self, local: Local) -> Local | None:
        """Full Newton steps, with no more checks than that each is under half the one before."""
        system, beta, step, length, reached = local.system, local.beta, local.step, local.distance, None
        while length > self._tolerance:
            trial = local.moved(step, beta)
            sums = system.sums(trial, jacobian=True, meat=True)
            try:
                step = np.linalg.solve(-sums.jacobian, sums.total)
            except np.linalg.LinAlgError:
                break
            before, length = length, local.length(step)
            if not length < 0.5 * before or (
                reached is None and not local.length(local.inverse @ sums.total) < before
            ):
                break
            self._visit(beta := trial)
            reached = sums
        self._sprints = reached is not None
        return reached and Local(system, beta, reached)

    def _coast(self, local: Local, beta: Array, step: Array, last: Array | None = None) -> tuple[Array, bool]:
        """Broyden's steps from `beta` for as long as they close in, and whether they arrived."""
        inverse, pace = local.inverse, 0.5  # the share of its error that a step is expected to leave
        for _ in range(25):
            if last is not None:
                weighted = last / local.unit**2
                change = weighted @ (last - step)
                inverse = inverse + np.outer(step / change, weighted @ inverse)
                step = step * (weighted @ last / change)
            length = local.length(step)
            trial = self.course.inside(local.moved(step, beta))
            if not length * pace > self._tolerance:
                return trial if length < np.inf else beta, True
            following = inverse @ local.system.total(trial)
            if not (pace := local.length(following) / length) < 0.7:
                break
            pace = max(pace, 0.03)
            self._visit(trial)
            self._last_step += self.course.max_iter is None  # these steps are cheap, so they are not counted
            beta, last, step = trial, step, following
        return beta, local.length(step) < 1e-4
