"""One step of GMM: the least distance of the moments from zero, under given weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, IdentificationError, PsiError, listing
from esteq.gmm.result import Minimum
from esteq.system.nonfinite import not_finite
from esteq.system.system import System


@dataclass(frozen=True, eq=False)
class Distance:
    """‖L Σψ‖² as a function of the parameters, for any L."""

    system: System
    start: Array
    names: tuple[str, ...]
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None

    def inside(self, beta: Array) -> bool:
        return self.bounds is None or bool(((self.bounds[0] <= beta) & (beta <= self.bounds[1])).all())

    @cached_property
    def _origin(self) -> tuple[Array, Array]:
        total, jacobian, _, _ = self.system.sums(self.start, jacobian=True)
        if not (np.isfinite(total).all() and np.isfinite(jacobian).all()):
            raise not_finite(self.system, self.start) or PsiError(
                "At init, the derivative of psi is NaN or infinite. Start elsewhere."
            )
        return total, jacobian

    def moved(self, beta: Array, step: Array) -> Array:
        """`beta` after a step in the free directions."""
        return beta + (step if self.system.right is None else self.system.right @ step)

    def total(self, beta: Array) -> Array:
        return self._origin[0] if beta is self.start else self.system.total(beta)

    def jacobian(self, beta: Array) -> Array:
        unchanged = beta is self.start or self.system.route.linear
        return self._origin[1] if unchanged else self.system.jacobian(beta)

    def factorised(self, whitened: Array) -> tuple[Array, Array]:
        """Q and R⁻¹ of the weighted Jacobian, which must have full rank."""
        lengths = np.linalg.norm(whitened, axis=0)
        axes, values, turn = np.linalg.svd(whitened / np.where(lengths > 0, lengths, 1), full_matrices=False)
        if not values[-1] > (1e-9 if self.system.route.name == "numeric" else 1e-13) * values[0]:
            loose = abs(self.moved(np.zeros(len(self.names)), turn[-1])) > 1e-3
            raise IdentificationError(
                f"The moments do not determine {listing(np.array(self.names)[loose])}: their "
                "Jacobian is singular. Remove collinear regressors or parameters that psi ignores, or add "
                "instruments that are related to them. A nonlinear psi may need another init, "
                "and must not jump."
            )
        return axes, turn.T / values / lengths[:, None]

    def minimise(self, whiten: Array, beta: Array) -> Minimum:
        """The least ‖whiten @ Σψ‖², from `beta`."""
        total, jacobian = self.total(beta), self.jacobian(beta)
        if search := self.bounds is not None or not self.system.route.linear:
            beta = self._descend(whiten, beta, total, jacobian)
            total, jacobian = self.total(beta), self.jacobian(beta)
        axes, inverse = self.factorised(whiten @ jacobian)
        step = -inverse @ (axes.T @ (whiten @ total))
        if not self.inside(beyond := self.moved(beta, step)):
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
            return whiten @ (self.system.total(self.moved(beta, scale * x)) if x.any() else total) / size

        def slope(x: Array) -> Array:
            here = self.system.jacobian(self.moved(beta, scale * x)) if x.any() else jacobian
            return whiten @ here * scale / size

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
                [beta, self.moved(beta, scale * found.x)],
            )
        return self.moved(beta, scale * found.x)
