"""One step of GMM: the least distance ‖L Σψ‖ of the moments from zero, under given weights W = LᵀL.

The steps are Gauss and Newton's, −(LJ)⁺ L Σψ with J = Σ∂ψ/∂β, so linear moments take just one. A step that
is too long is shortened as Levenberg and Marquardt do (Moré, 1978), and none squares the Jacobian.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, PsiError, listing
from esteq.gmm.moments import require_continuous
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import ROUNDING, SINGULAR, TINY
from esteq.solve.loop import TOLERANCE, Search, SolverFailure, Step, armijo, iterate
from esteq.system.nonfinite import not_finite
from esteq.system.system import Sums, System

# Where the moments cannot all be met, Gauss and Newton's steps converge only linearly.
MAX_STEPS = 2000
DAMPINGS = 200  # tried for each shortened step, which puts its length within about a fifth of that wanted


def _damped_step(parts: SVD, misfit: Array, fraction: float) -> Array:
    """Levenberg and Marquardt's step, about this fraction of the length of Gauss and Newton's."""
    squares, gradient = parts.values**2, parts.values * (parts.U.T @ misfit)
    dampings = np.geomspace(squares[-1] / 2, squares[0] / fraction, DAMPINGS)
    steps = gradient / (squares + dampings[:, None])
    lengths = np.linalg.norm(steps, axis=1) / np.linalg.norm(gradient / squares)
    return -parts.V @ steps[abs(np.log(lengths / fraction)).argmin()] / parts.columns


@dataclass(frozen=True, eq=False)
class Minimum:
    """Where ‖L Σψ‖ is least."""

    beta: Array
    whiten: Array  # L
    total: Array  # Σψ
    jacobian: Array  # J
    parts: SVD  # of LJ


@dataclass(frozen=True, eq=False)
class _Point:
    beta: Array
    sums: Sums
    objective: float


@dataclass(frozen=True, eq=False)
class Distance:
    """‖L Σψ‖ as a function of the parameters, for any L."""

    system: System
    start: Array
    names: tuple[str, ...]
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None
    nuisance: Array | None = None

    @cached_property
    def origin(self) -> Sums:
        """The sums at the start, which must be finite."""
        sums = self.system.sums(self.start, jacobian=True)
        if not (np.isfinite(sums.total).all() and np.isfinite(sums.jacobian).all()):
            raise not_finite(self.system, self.start) or PsiError(
                "At init, the derivative of psi is NaN or infinite. Start elsewhere."
            )
        return sums

    def search(self) -> Search:
        return Search(self.names, self.bounds, self.max_iter)

    def decompose(self, whitened: Array, scale: Array | None = None) -> SVD:
        """That of LJ, less any singular values that the Jacobian's error could explain."""
        scale = np.linalg.norm(whitened, axis=0) if scale is None else scale
        return SVD(whitened, None, scale, tolerance=max(self.system.route.jacobian_error, SINGULAR))

    def at(self, beta: Array, whiten: Array, sums: Sums | None = None) -> Minimum:
        """A minimum that is known to be at `beta`."""
        system = self.system
        if sums is None and system.route.linear:
            sums = self.origin if beta is self.start else self.origin._replace(total=system.total(beta))
        total, jacobian, *_ = sums or system.sums(beta, jacobian=True)
        minimum = Minimum(beta, whiten, total, jacobian, self.decompose(whiten @ jacobian))
        self._require_identified(minimum)
        return minimum

    def minimise(self, whiten: Array, beta: Array) -> Minimum:
        """The minimum that is reached from `beta`."""
        if not self.system.route.linear or self.bounds is not None:
            return self._descend(whiten, beta)
        here = self.at(beta, whiten)
        step = -here.parts.inverse @ (whiten @ here.total)
        return replace(
            here, beta=beta + self.system.directions @ step, total=here.total + here.jacobian @ step
        )

    def _descend(self, whiten: Array, beta: Array) -> Minimum:
        system, search = self.system, self.search()
        scale = np.zeros(system.k)  # the largest so far, so that a column that fades does not run away
        lengths: list[float] = []  # of the steps so far

        def evaluate(beta: Array) -> _Point:
            sums = system.sums(beta, jacobian=True, meat=True)
            usable = np.isfinite(sums.jacobian).all() and np.isfinite(sums.meat).all()
            return _Point(beta, sums, -np.sum((whiten @ sums.total) ** 2) / 2 if usable else -np.inf)

        def propose(point: _Point) -> Step:
            misfit, whitened = whiten @ point.sums.total, whiten @ point.sums.jacobian
            np.maximum(scale / 2, np.linalg.norm(whitened, axis=0), out=scale)
            free = search.unblocked(system, point.beta, -misfit @ whitened)
            parts = self.decompose(whitened * free, scale)
            equations, move = parts.U.T @ whiten, system.directions * free
            spread = np.sqrt(abs(np.vecdot(equations @ point.sums.meat, equations)))
            rounding = abs(equations) @ abs(point.sums.jacobian) @ system.magnitude(point.beta)
            unmet = parts.U.T @ misfit
            length = float(np.linalg.norm(unmet / (spread + ROUNDING / TOLERANCE * rounding + TINY)))
            lengths.append(length)
            whole = -move @ parts.axes @ unmet
            return Step(whole, length, unmet @ unmet, lambda f: move @ _damped_step(parts, misfit, f))

        def accept(point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
            # Steps that overshoot may lose less than rounding can show, and do so for ever.
            if step.length > min(lengths) and not trial.objective > point.objective:
                return False
            return armijo(point, step, trial, fraction) and not system.crosses_pole(point.beta, trial.beta)

        try:
            point, _ = iterate(evaluate, propose, accept, beta, search, max_steps=MAX_STEPS)
        except SolverFailure as failure:
            raise self._failed(search, failure) from None
        return self.at(point.beta, whiten, point.sums)

    def undetermined(self, minimum: Minimum) -> Array:
        """Marks the parameters in which a minimum is not unique."""
        return abs(self.system.directions) @ minimum.parts.undetermined > 0

    def _require_identified(self, minimum: Minimum) -> None:
        """Refuse a minimum that leaves any parameter undetermined, unless it is a nuisance."""
        if minimum.parts.rank == self.system.k:
            return
        loose = self.undetermined(minimum)
        if not (loose if self.nuisance is None else loose & ~self.nuisance).any():
            return
        require_continuous(self.system, minimum.beta)
        raise IdentificationError(
            f"The moments do not determine {listing(np.array(self.names)[loose])}: their Jacobian is singular. "
            "Remove collinear regressors or parameters that psi ignores, name them in nuisance=, or add "
            "instruments that are related to them."
            + ("" if self.system.route.linear else " Or try another init.")
        )

    def _failed(self, search: Search, failure: SolverFailure) -> EsteqError:
        require_continuous(self.system, failure.at)
        if failure.reason == "out of steps":
            cause = f"did not reach a minimum in {len(search.history) - 1} steps. Give a larger max_iter or"
        else:
            cause = "stopped falling before it reached a smooth minimum. Give"
        return ConvergenceError(
            f"The GMM objective {cause} a better init, and check that the moments determine every parameter.",
            search.history,
        )
