"""The steps of the generalised method of moments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.homoskedastic import Homoskedastic
from esteq.engine.agreement import nudged
from esteq.engine.blame import not_finite
from esteq.engine.system import Block, System
from esteq.errors import ConvergenceError, CovarianceError, IdentificationError, PsiError, listing
from esteq.inputs.arrays import NUMERIC, Table
from esteq.inputs.matrices import gram
from esteq.inputs.window import FrameWindow, Window
from esteq.results.gmm import Minimum, Weighting, whitener
from esteq.solve.course import Course
from esteq.solve.diagnosis import on_bound

_MOST_STEPS = 500
_SETTLED = 1e-8  # in standard errors


def _instruments(system: System, beta: Array) -> Array | None:
    """ZᵀWZ up to scale, where ψ is instruments Z times one residual."""

    def sums(block: Block, Z: Array) -> tuple[Array, Array]:
        Z, scores = Z.astype(float, copy=False), block.scores
        rows = slice(None, None, 1 + len(Z) // 200)  # any weight matrix is valid, so a sample will do
        crossed = scores[rows] * np.roll(Z[rows], 1, axis=1), np.roll(scores[rows], 1, axis=1) * Z[rows]
        counts = [column for column in (block.weights, block.freq) if column is not None]
        verdict = [not np.allclose(*crossed, rtol=1e-9, atol=0), crossed[0].any()]
        return gram(Z, np.prod(counts, axis=0) if counts else None), np.array(verdict, int)

    def matrix(place: int, rows: System) -> Any:
        Z = rows.route.psi.data[place]
        return Z.matrix if isinstance(Z, Table | FrameWindow) and not Z.text_columns else Z

    def summed(place: int, rows: System) -> Any:
        return rows.reduce(beta, sums, matrix(place, rows))

    for place in reversed(range(len(system.route.psi.data))):
        Z = matrix(place, system)
        if (
            isinstance(Z.values if isinstance(Z, Window) else Z, np.ndarray)
            and Z.dtype.kind in NUMERIC
            and Z.shape == (system.n, system.route.arrangement.q if system.left is None else len(system.left))
        ):
            products, (differ, told) = system.each(partial(summed, place))
            if told and not differ and np.isfinite(products).all():
                return products
    try:
        return Homoskedastic().meat(system, beta)
    except CovarianceError:
        return None


def _without_data(system: System, start: Array) -> Array:
    """Which equations are the same in every row."""

    def limits(block: Block) -> list[Array]:
        scores = block.scores if block.weights is None else block.scores / block.weights[:, None]
        return [scores.min(axis=0), scores.max(axis=0)]

    def constant(beta: Array) -> Array:
        ends = np.array(system.reduce(beta, limits))
        return np.ptp(ends, axis=0) <= 1e-14 * abs(ends).max(axis=0)

    found = constant(start)
    return found & constant(nudged(start, 0.1)) if found.any() else found


@dataclass(frozen=True, eq=False)
class Steps:
    """One run of GMM. `spread` is the system whose meat gives the weights; resampling sets it apart."""

    system: System
    spread: System
    start: Array
    names: tuple[str, ...]
    weighting: Weighting
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None

    @cached_property
    def _products(self) -> Array | None:
        self._total(self.start)  # a start that is not finite is refused before all else
        return _instruments(self.system, self.start)

    @cached_property
    def rule(self) -> Weighting:
        """The weighting, with the equations that have no data set apart.

        Each of those must define a parameter that the others do not use. It is then solved exactly under
        any weight, and gets one that suits its units.
        """
        if self._products is not None or not (exact := _without_data(self.system, self.start)).any():
            return self.weighting
        with np.errstate(all="ignore"):
            generic = self.system.nudged(self.start, 0.1)
        _, jacobian, meat, _ = self.system.sums(generic, jacobian=True, meat=True)
        spread = np.sqrt(np.diag(meat))[~exact, None]
        lengths = np.linalg.norm(jacobian[~exact] / np.where(spread > 0, spread, 1), axis=0)
        if exact.all() or np.count_nonzero(lengths == 0) < exact.sum():
            raise PsiError(
                f"Equation {listing(np.flatnonzero(exact).tolist())} of psi (counting from 0) is the same in "
                "every row, so it has no variance to weigh it by, and it defines no parameter of its own. To "
                "impose it, substitute it into the other equations; to test it, leave it out and use wald."
            )
        reach = abs(jacobian) @ (1 / np.where(lengths > 0, lengths, np.inf))
        return replace(self.weighting, exact=exact / np.where(reach > 0, reach, 1))

    def _inside(self, beta: Array) -> bool:
        return self.bounds is None or bool(((self.bounds[0] <= beta) & (beta <= self.bounds[1])).all())

    @cached_property
    def _origin(self) -> tuple[Array, Array]:
        total, jacobian, _, _ = self.system.sums(self.start, jacobian=True)
        if not (np.isfinite(total).all() and np.isfinite(jacobian).all()):
            raise not_finite(self.system, self.start) or PsiError(
                "At init, the derivative of psi is NaN or infinite. Start elsewhere."
            )
        return total, jacobian

    def _moved(self, beta: Array, step: Array) -> Array:
        return beta + (step if self.system.right is None else self.system.right @ step)

    def _total(self, beta: Array) -> Array:
        return self._origin[0] if beta is self.start else self.system.total(beta)

    def _jacobian(self, beta: Array) -> Array:
        return (
            self._origin[1] if beta is self.start or self.system.route.linear else self.system.jacobian(beta)
        )

    def _factored(self, whitened: Array) -> tuple[Array, Array]:
        """Q and R⁻¹ of the weighted Jacobian, which must have full rank."""
        lengths = np.linalg.norm(whitened, axis=0)
        axes, values, turn = np.linalg.svd(whitened / np.where(lengths > 0, lengths, 1), full_matrices=False)
        if not values[-1] > (1e-9 if self.system.route.name == "numeric" else 1e-13) * values[0]:
            loose = abs(self._moved(np.zeros(len(self.names)), turn[-1])) > 1e-3
            raise IdentificationError(
                f"The moments do not determine {listing(np.array(self.names)[loose])}: their "
                "Jacobian is singular. Remove collinear regressors or parameters that psi ignores, or add "
                "instruments that are related to them. A nonlinear psi may need another init, "
                "and must not jump."
            )
        return axes, turn.T / values / lengths[:, None]

    def minimise(self, whiten: Array, beta: Array) -> Minimum:
        """The least ‖whiten @ Σψ‖², from `beta`."""
        total, jacobian = self._total(beta), self._jacobian(beta)
        if search := self.bounds is not None or not self.system.route.linear:
            beta = self._descend(whiten, beta, total, jacobian)
            total, jacobian = self._total(beta), self._jacobian(beta)
        axes, inverse = self._factored(whiten @ jacobian)
        step = -inverse @ (axes.T @ (whiten @ total))
        if not self._inside(beyond := self._moved(beta, step)):
            assert self.bounds is not None
            edge = np.clip(beyond, *self.bounds)
            beta = np.where(abs(edge - beta) <= 1e-6 * abs(beyond - beta), edge, beta)
            return Minimum(beta, whiten, total, jacobian)
        if search and np.linalg.norm(whiten @ jacobian @ step) > 1e-5:
            return Minimum(beta, whiten, total, jacobian)  # too far for a step that is not checked
        return Minimum(beyond, whiten, total + jacobian @ step, jacobian)

    def _descend(self, whiten: Array, beta: Array, total: Array, jacobian: Array) -> Array:
        from scipy.optimize import least_squares

        # In units of the first misfit, so that the first step may be a whole one.
        size = np.linalg.norm(whiten @ total) or 1.0
        lengths = np.linalg.norm(whiten @ jacobian, axis=0)
        scale = np.divide(size, lengths, out=np.ones(len(lengths)), where=lengths > 0)

        def misfit(x: Array) -> Array:
            return whiten @ (self.system.total(self._moved(beta, scale * x)) if x.any() else total) / size

        def slope(x: Array) -> Array:
            return (
                whiten
                @ (self.system.jacobian(self._moved(beta, scale * x)) if x.any() else jacobian)
                * scale
                / size
            )

        free = self.system.directions.any(axis=1)
        room = [(limit - beta)[free] / scale for limit in self.bounds or (-np.inf, np.inf)]
        # From a bound, the first trust region would have no size.
        margin = np.minimum(1e-2, (room[1] - room[0]) / 4)
        with np.errstate(all="ignore"):
            found = least_squares(
                misfit,
                np.clip(0, room[0] + margin, room[1] - margin),
                slope,
                room,
                x_scale="jac",
                ftol=1e-15,
                xtol=1e-14,
                gtol=1e-13,
                max_nfev=2_000 if self.max_iter is None else self.max_iter + 1,
            )
        if not found.success:
            raise ConvergenceError(
                f"The GMM objective did not reach a minimum in {found.nfev - 1} steps. Give a better init "
                "or a larger max_iter, and check that the moments determine every parameter.",
                [beta, self._moved(beta, scale * found.x)],
            )
        return self._moved(beta, scale * found.x)

    def _iterate(self, weigh: Callable[[Array], Array], beta: Array, count: int | None) -> Minimum:
        """Weigh the moments and minimise, `count` times or until nothing moves."""
        history, most = [beta], self.max_iter or _MOST_STEPS
        for step in range(1, (count or most) + 1):
            found = self.minimise(weigh(history[-1]), history[-1])
            move = abs(found.beta - history[-1])
            se = self._moved(
                0 * beta, np.linalg.norm(self._factored(found.whiten @ found.jacobian)[1], axis=1)
            )
            if step == count or (move <= _SETTLED * se + 1e-14 * abs(found.beta)).all():
                return replace(found, steps=step + 1)
            history.append(found.beta)
        raise ConvergenceError(
            f"The GMM weights did not settle in {most} steps, which suggests wrong moments or weak "
            "instruments. Use steps=2, with a weight matrix of your own as first_weight=.",
            history,
        )

    def first(self, weight: Array | None) -> tuple[Minimum, str]:
        """The first step, and its weight matrix in words."""
        rule = self.rule
        if weight is not None:
            return self.minimise(weight, self.start), "the weight matrix given"
        products = self._products if rule.exact is None else _instruments(rule.noisy(self.system), self.start)
        if products is not None:
            return self.minimise(rule.padded(whitener(products)), self.start), "two-stage least squares"

        def by_spread(beta: Array) -> Array:
            squares = np.diag(rule.noisy(self.spread).sums(beta, meat=True).meat)
            squares = np.where(squares > 0, squares, 1) if beta is self.start else squares
            return rule.padded(whitener(np.diag(squares)))

        return replace(self._iterate(by_spread, self.start, None), steps=1), "each moment over its own spread"

    def later(self, first: Minimum, steps: int | str) -> Minimum:
        if steps == 1:
            return self._require_interior(first)
        count = steps - 1 if isinstance(steps, int) else 1 if steps == "cue" else None
        found = self._iterate(lambda beta: self.rule(self.spread, beta), first.beta, count)
        self._require_interior(found)
        return self._update_continuously(found) if steps == "cue" else found

    def _require_interior(self, found: Minimum) -> Minimum:
        if error := on_bound(Course(self.names, self.bounds, history=[self.start, found.beta]), found.beta):
            raise error
        return found

    def _update_continuously(self, two_step: Minimum) -> Minimum:
        """Minimise over β in S too, in units of the two-step errors."""
        from scipy.optimize import minimize

        axes = self._factored(two_step.whiten @ two_step.jacobian)[1]

        def objective(x: Array) -> float:
            if not self._inside(beta := self._moved(two_step.beta, axes @ x)):
                return np.inf
            try:
                return ((self.rule(self.spread, beta) @ self.system.total(beta)) ** 2).sum() / 2
            except CovarianceError:
                return np.inf

        def gradient(x: Array) -> Array:
            return np.array([objective(x + h) - objective(x - h) for h in 1e-4 * np.eye(len(x))]) / 2e-4

        with np.errstate(all="ignore"):
            found = minimize(
                objective,
                np.zeros(len(axes)),
                jac=gradient,
                method="BFGS",
                options={"gtol": 1e-8, "maxiter": self.max_iter},
            )
        beta = self._moved(two_step.beta, axes @ found.x)
        whiten, jacobian = self.rule(self.spread, beta), self._jacobian(beta)
        # The objective flattens far away, so its slope is judged by the errors where the search ended.
        slope = np.linalg.solve(axes, self._factored(whiten @ jacobian)[1]).T @ found.jac
        if not (abs(slope).max() < 1e-4 and abs(found.x).max() < 1e3):
            raise ConvergenceError(
                "The continuously updated objective has no minimum near the two-step estimates, as happens "
                "with weak instruments. Use steps=2 or 'iterated'.",
                [two_step.beta, beta],
            )
        return Minimum(beta, whiten, self.system.total(beta), jacobian, two_step.steps)

    def equations(self, minimum: Minimum) -> System:
        """The p equations that a minimum solves, in a form that does not square the Jacobian."""
        axes, _ = self._factored(minimum.whiten @ minimum.jacobian)
        return self.system.projected(axes.T @ minimum.whiten, None)

    def refit(self, weight: Array | None, steps: int | str, counts: Array) -> Array:
        """The estimates when each row counts so many times: once in ψ, and so once in ψψᵀ too."""
        run = replace(
            self, system=self.system.reweighted(counts), spread=self.system.reweighted(np.sqrt(counts))
        )
        return run.later(run.first(weight)[0], steps).beta
