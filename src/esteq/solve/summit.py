"""Find a maximum, where ψ is the gradient of a known function."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from esteq._types import Array
from esteq.errors import IdentificationError, PsiError
from esteq.solve.course import Course, Stalled
from esteq.solve.descent import climb
from esteq.solve.diagnosis import diagnose, diverging, on_bound, ran_off
from esteq.solve.local import is_definite
from esteq.solve.methods import by_newton, by_secants, sample_size
from esteq.solve.root import Root
from esteq.system.nonfinite import not_finite
from esteq.system.system import System


@dataclass(frozen=True, eq=False)
class Height:
    """`sign` times the total of `values`: a sum over rows whose gradient is Σψ."""

    values: System
    sign: int
    slopes: Callable[[], System] | None = (
        None  # a system whose meat stands in for the bread, as Gauss–Newton's
    )
    _known: dict[bytes, float] = field(default_factory=dict)

    def at(self, beta: Array) -> float:
        if beta.tobytes() not in self._known:
            self._known[beta.tobytes()] = self.sign * float(self.values.total(beta)[0])
        return self._known[beta.tobytes()]

    def subsample(self, size: int) -> Height | None:
        few, slopes = self.values.subsample(size), self.slopes
        if few is None:
            return None
        return Height(
            few, self.sign, None if slopes is None else lambda: slopes().subsample(size) or slopes()
        )

    def climb(self, system: System, start: Array, course: Course, relative: bool) -> Array:
        slopes = None if self.slopes is None else self.slopes()
        curvature = None if slopes is None else lambda beta: slopes.sums(beta, meat=True).meat
        return climb(system, start, course, self.at, curvature=curvature, relative=relative)


def _rose(start: Array, root: Root, height: Height) -> bool:
    """Whether the root is no lower than the start. A clear rise on a sample of many rows settles that."""
    if not np.isfinite(top := height.at(root.params)):
        return False
    few = height.subsample(5000) if root.system.size > 50_000 else None
    return bool(few and few.at(root.params) > few.at(start)) or top >= height.at(start) - 1e-12 * abs(top)


def _is_summit(start: Array, root: Root, height: Height) -> bool:
    return is_definite(root.system, root.bread) and _rose(start, root, height)


def maximise(system: System, start: Array, course: Course, height: Height) -> Root:
    root = _summit(system, start, course, height)
    free = root.basis.any(axis=1)
    relative = root.variances(root.sandwich(root.meat))[free] / root.variances(root.inverse)[free]
    if not root.smoothed and not system.route.linear and relative.min() < 1e-14 * relative.max() > 1e-26:
        name = course.names[np.flatnonzero(free)[relative.argmin()]]
        raise IdentificationError(
            f"At the optimum, the gradient in {name!r} is zero in every "
            "row, as it is for a variance that enters as a square and is estimated at zero. Such an estimate has no "
            "normal limit. Hold it with fixed=, or leave it out."
        )
    return root


def _summit(system: System, start: Array, course: Course, height: Height) -> Root:
    try:
        root = by_newton(system, start, course, definite=True)
        if _rose(start, root, height):
            return root
        failure = Stalled("no progress", root.params)
    except Stalled as stall:
        failure = stall
    level, indefinite = height.at(start), failure.why == "indefinite"
    if not np.isfinite(level) and (error := not_finite(height.values, start)):
        raise error
    beta = failure.at
    if failure.why == "out of steps" and course.max_iter is not None:
        raise diagnose(system, start, course, failure, beta)
    if system.route.may_jump and failure.why in ("singular", "inexact"):
        with suppress(Stalled):
            root = by_secants(system, start, course)
            if _is_summit(start, root, height):
                return root
    if (
        (size := sample_size(system, course))
        and (few := system.subsample(size))
        and (low := height.subsample(size))
    ):
        with suppress(Stalled):
            root = by_newton(system, low.climb(few, start, course, relative=True), course, definite=True)
            if _rose(start, root, height):
                return root
        if diverging(system, failure.path) is not None:  # uphill all the way, and the sample did not help
            raise diagnose(system, start, course, failure, beta)
    wrong_kind = False
    for relative in (True, False):
        try:
            beta = height.climb(system, start, course, relative)
            if error := on_bound(course, beta):
                raise error
            root = _verified(system, beta, course)
        except Stalled as stall:
            failure, beta = stall if len(failure.path) < 6 else failure, stall.at
            continue
        if _is_summit(start, root, height):
            return root
        if np.isnan(height.at(root.params)):
            raise ran_off(system, course) or PsiError(
                "The function is NaN where its gradient is zero, as when a probability rounds to 0 or 1 and gives "
                "0 * log(0). Write it with np.logaddexp, scipy.special.log_expit, log_ndtr or xlogy, or set bounds."
            )
        wrong_kind = True
    unbounded = indefinite and not height.at(beta) < level + 1e6 * abs(level)
    if wrong_kind or unbounded:
        raise ran_off(system, course) or IdentificationError(
            "No optimum was found: the function improves without limit, or its gradient is zero only at a saddle "
            "or at the wrong kind of extremum (a minimum of a likelihood, or a maximum of a loss). Check the sign "
            "of the function, and try another init."
        )
    raise diagnose(system, start, course, failure, beta)


def _verified(system: System, beta: Array, course: Course) -> Root:
    try:
        return by_newton(system, beta, course, patient=True)
    except Stalled:
        if not system.route.may_jump:
            raise
    return by_secants(system, beta, course)
