"""Cheap steps toward a root, taken for as long as they close in. They prove nothing: Newton's loop does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.solve.course import Course, Stalled
from esteq.solve.local import Local
from esteq.system.system import System


@dataclass(eq=False)
class Strides:
    """The steps of one run, which aims to come within `tolerance` standard errors of the root."""

    course: Course
    tolerance: float
    allowed: int  # the steps that are left

    def visit(self, beta: Array) -> None:
        if self.allowed <= 0:
            raise Stalled("out of steps", self.course.history[-1])
        self.allowed -= 1
        self.course.visit(beta)

    def sprint(self, local: Local) -> Local | None:
        """Full Newton steps, with no more checks than that each is under half the one before."""
        system, beta, step, length, reached = local.system, local.beta, local.step, local.distance, None
        pace = 0.5  # the share of its error that a step is expected to leave
        while length > self.tolerance and not system.precise:
            trial = local.moved(step, beta)
            sums = system.sums(trial, jacobian=True, meat=length * pace < 10 * self.tolerance)
            try:
                step = -np.linalg.solve(sums.jacobian, sums.total)
            except np.linalg.LinAlgError:
                break
            before, length = length, local.length(step)
            if not length < 0.5 * before:
                break
            if reached is None and not local.length(local.inverse.dot(sums.total)) < before:
                break
            self.visit(beta := trial)
            reached, pace = sums, (length / before) ** 2
        if reached is not None and reached.meat is None:
            reached = reached._replace(meat=system.sums(beta, meat=True).meat)
        return reached and Local(system, beta, reached)

    def coast(
        self, local: Local, beta: Array, step: Array, last: Array | None = None, pace: float = 0.5
    ) -> Local:
        """Broyden's steps, which need Σψ alone, from the inverse of `local`. `last` was the one to `beta`."""
        inverse, best = local.inverse, min(pace, 0.03)
        for _ in range(25):
            if last is not None:
                weighted = last / local.unit**2
                change = weighted @ (last - step)
                inverse = inverse + np.outer(step / change, weighted @ inverse)
                step = step * (weighted @ last / change)
            length = local.length(step)
            trial = self.course.inside(local.moved(step, beta))
            if not length * pace > self.tolerance:
                return Local(local.system, trial if length < np.inf else beta)
            following = inverse @ local.system.total(trial)
            if not (pace := local.length(following) / length) < 0.7:
                break
            pace = max(pace, best)
            self.allowed += self.course.max_iter is None  # these steps are cheap, so they are not counted
            self.visit(trial)
            beta, last, step = trial, step, following
        return Local(local.system, beta, rough=not local.length(step) < 1e-4)

    def borrow(self, system: System, guide: Local) -> Local:
        """Coast from the root of a subsample, with that subsample's Jacobian."""
        beta, share = self.course.inside(guide.moved(guide.step)), guide.system.size / system.size
        guide.system, guide.inverse, guide.unit = system, guide.inverse * share, guide.unit * share**0.5
        return self.coast(guide, beta, guide.inverse @ system.total(beta))

    def bend(self, system: System, guide: Local) -> Local:
        """Newton's step from the root of a subsample, plus the curvature that the subsample shows along it."""
        times = system.size / guide.system.size
        sums = system.sums(guide.beta, jacobian=True)._replace(meat=times * guide.sums.meat)
        local = Local(system, guide.beta, sums)
        if local.system.precise:
            return local
        local.rough = True  # its meat is the subsample's
        ahead = guide.system.total(self.course.inside(local.moved(local.step)))
        correction = local.inverse @ (ahead - guide.sums.total + guide.bread @ local.step) * times
        if local.length(correction) < 0.2 * local.distance:
            local.step = local.step + correction
        return local

    def leap(self, local: Local, guide: Local) -> Local:
        """Coast on from a `bend`, with its Jacobian changed as the subsample's changes over that step."""
        system, beta = local.system, self.course.inside(local.moved(local.step))
        change = (guide.system.jacobian(beta) + guide.bread) * (system.size / guide.system.size)
        inverse = local.inverse + local.inverse @ change @ local.inverse
        step = inverse @ system.total(beta)
        if not (pace := local.length(step) / local.distance) < 0.1:
            return local
        self.visit(beta)
        local.inverse = inverse
        return self.coast(local, beta, step, pace=max(3 * pace, 1e-3))
