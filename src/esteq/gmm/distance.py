"""One step of GMM: the least distance ‖L Σψ‖ of the moments from zero, under given weights W = LᵀL.

The steps are Gauss and Newton's, −(LJ)⁺ L Σψ with J = Σ∂ψ/∂β, so linear moments take just one. A step that
is too long is shortened as Levenberg and Marquardt do (Moré, 1978), and none squares the Jacobian.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, PsiError, listing
from esteq.gmm.moments import require_continuous
from esteq.linalg.tolerances import NEGLIGIBLE_PART, ROUNDING, SINGULAR_CONDITION
from esteq.solve.loop import TOLERANCE, Search, SolverFailure, Step, armijo, iterate
from esteq.system.nonfinite import not_finite
from esteq.system.system import Sums, System

# Where the moments cannot all be met, Gauss and Newton's steps converge only linearly.
MAX_STEPS = 2000
DAMPINGS = 200  # tried for each shortened step, which puts its length within about a fifth of that wanted


class Decomposition:
    """LJ = U diag(s) Vᵀ diag(scale), less any singular values that the Jacobian's error could explain."""

    def __init__(self, whitened: Array, error: float, scale: Array | None = None) -> None:
        scale = np.linalg.norm(whitened, axis=0) if scale is None else scale
        self.scale = np.where(scale > 0, scale, 1.0)
        U, s, Vt = np.linalg.svd(whitened / self.scale, full_matrices=False)
        self.rank = int(np.count_nonzero(s > max(error, 1 / SINGULAR_CONDITION) * s[0]))
        self.U, self.s, self.V = U[:, : self.rank], s[: self.rank], Vt[: self.rank].T
        self.undetermined = (abs(Vt[self.rank :]) > NEGLIGIBLE_PART).any(axis=0)

    @property
    def axes(self) -> Array:
        """The directions that LJ takes to the columns of U: one standard error long, if W is efficient."""
        return self.V / self.s / self.scale[:, None]

    def step(self, misfit: Array) -> Array:
        """The shortest step that would minimise the distance, were the moments linear."""
        return -self.axes @ (self.U.T @ misfit)

    def damped_step(self, misfit: Array, fraction: float) -> Array:
        """Levenberg and Marquardt's step, about this fraction of the length of `step`."""
        gradient = self.s * (self.U.T @ misfit)
        dampings = np.geomspace(self.s[-1] ** 2 / 2, self.s[0] ** 2 / fraction, DAMPINGS)
        steps = gradient / (self.s**2 + dampings[:, None])
        lengths = np.linalg.norm(steps, axis=1) / np.linalg.norm(gradient / self.s**2)
        return -self.V @ steps[abs(np.log(lengths / fraction)).argmin()] / self.scale


@dataclass(frozen=True, eq=False)
class Minimum:
    """Where ‖L Σψ‖ is least."""

    beta: Array
    whiten: Array  # L
    total: Array  # Σψ
    jacobian: Array  # J
    parts: Decomposition  # of LJ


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

    def decompose(self, whitened: Array, scale: Array | None = None) -> Decomposition:
        return Decomposition(whitened, self.system.route.jacobian_error, scale)

    def at(self, beta: Array, whiten: Array) -> Minimum:
        """A minimum that is known to be at `beta`."""
        system = self.system
        if not system.route.linear:
            total, jacobian = system.sums(beta, jacobian=True)[:2]
        else:
            total, jacobian = (
                self.origin.total if beta is self.start else system.total(beta),
                self.origin.jacobian,
            )
        return self._identified(Minimum(beta, whiten, total, jacobian, self.decompose(whiten @ jacobian)))

    def minimise(self, whiten: Array, beta: Array) -> Minimum:
        """The minimum that is reached from `beta`."""
        if not self.system.route.linear or self.bounds is not None:
            return self._descend(whiten, beta)
        here = self.at(beta, whiten)
        step = here.parts.step(whiten @ here.total)
        return replace(
            here, beta=beta + self.system.directions @ step, total=here.total + here.jacobian @ step
        )

    def _descend(self, whiten: Array, beta: Array) -> Minimum:
        system, search = self.system, self.search()
        scale = np.zeros(system.k)  # the largest so far, so that a column that fades does not run away

        def evaluate(beta: Array) -> _Point:
            sums = system.sums(beta, jacobian=True, meat=True)
            usable = np.isfinite(sums.jacobian).all() and np.isfinite(sums.meat).all()
            return _Point(beta, sums, -np.sum((whiten @ sums.total) ** 2) / 2 if usable else -np.inf)

        def propose(point: _Point) -> Step:
            misfit, whitened = whiten @ point.sums.total, whiten @ point.sums.jacobian
            np.maximum(scale / 2, np.linalg.norm(whitened, axis=0), out=scale)
            free = self._free(point.beta, -misfit @ whitened)
            parts = self.decompose(whitened * free, scale)
            equations, move = parts.U.T @ whiten, system.directions * free
            spread = np.sqrt(abs(np.vecdot(equations @ point.sums.meat, equations)))
            rounding = abs(equations) @ abs(point.sums.jacobian) @ system.magnitude(point.beta)
            unmet = parts.U.T @ misfit
            length = np.linalg.norm(unmet / (spread + ROUNDING / TOLERANCE * rounding + np.finfo(float).tiny))
            shortened = partial(parts.damped_step, misfit)
            return Step(
                move @ parts.step(misfit), float(length), unmet @ unmet, lambda f: move @ shortened(f)
            )

        try:
            point, _ = iterate(evaluate, propose, armijo, beta, search, max_steps=MAX_STEPS)
        except SolverFailure as failure:
            raise self._failed(search, failure) from None
        total, jacobian = point.sums[:2]
        return self._identified(
            Minimum(point.beta, whiten, total, jacobian, self.decompose(whiten @ jacobian))
        )

    def _free(self, beta: Array, descent: Array) -> Array:
        """Marks the directions in which no bound stops a descent."""
        if self.bounds is None:
            return np.ones(len(descent), bool)
        push = self.system.directions @ descent
        stopped = np.where(push < 0, beta <= self.bounds[0], beta >= self.bounds[1])
        return stopped @ abs(self.system.directions) == 0

    def undetermined(self, minimum: Minimum) -> Array:
        """Marks the parameters in which a minimum is not unique."""
        return abs(self.system.directions) @ minimum.parts.undetermined > 0

    def _identified(self, minimum: Minimum) -> Minimum:
        """Refuse a minimum that leaves any parameter undetermined, unless it is a nuisance."""
        loose = self.undetermined(minimum)
        if not (loose if self.nuisance is None else loose & ~self.nuisance).any():
            return minimum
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
