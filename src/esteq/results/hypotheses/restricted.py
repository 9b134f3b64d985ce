"""A fit's estimates under linear restrictions Cβ = c, from which score, wild and likelihood tests start.

With q restrictions, Σψ can no longer be zero. It is allowed q directions, the slack: Σψ(β) = Sλ for some λ.

- Where each parameter has its own equation, S = Cᵀ. That is Lagrange's condition for a maximum, and for a
  named parameter it drops the equation that `fixed=` would.
- Otherwise the other parameters are estimated by GMM from all the equations, and S = ΩA⁻ᵀCᵀ for the weight
  matrix Ω⁻¹. Neither the equations' order nor their units then matter.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.effects.profile import Profiled
from esteq.errors import IdentificationError, InputError
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram, or_one
from esteq.linalg.rank import equilibrate, pivots
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.newton import newton
from esteq.solve.pairing import equations_for
from esteq.solve.root import Root
from esteq.solve.search import solve
from esteq.solve.verify import verify
from esteq.system.system import Block, System

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate
    from esteq.results.fit import Fit

STEPS_FROM_NEARBY = 20  # Newton's method needs fewer from a neighbouring solution, if it converges at all


def apart(system: System) -> System:
    """The same equations, for a visit to other parameters that must leave no trace.

    Absorbed effects are solved from their last solution, and a distant one is a poor start for the next.
    """
    return replace(system, route=copy.copy(system.route)) if isinstance(system.route, Profiled) else system


def point_at(system: System, beta: Array, root: Root) -> Root:
    """What a covariance needs, at a point that is no root."""
    system = apart(system)
    with np.errstate(all="ignore"):
        total, jacobian, meat, _ = system.sums(beta, jacobian=not root.smoothed, meat=True)
    if root.smoothed:  # its bread is as good under the null hypothesis
        return replace(root, params=beta, total=total, meat=meat, sealed=False)
    bread = Bread(-jacobian)
    if bread.is_singular or not np.isfinite(meat).all():
        raise IdentificationError(
            "Under the null hypothesis psi is not finite or its bread is singular, as on a boundary or where "
            "a parameter loses its meaning, so the test does not apply."
        )
    return Root(system, beta, root.names, total, bread.matrix, bread.inverse, meat)


def _instrument_products(root: Root) -> Array | None:
    """ZᵀZ, where the rows' Jacobians are −zxᵀ."""
    if root.system.route.name != "factored" or root.smoothed:
        return None

    def products(block: Block) -> tuple[Array, int]:
        left = block.factors.left
        counts = np.ones(left.shape[1]) if block.freq is None else block.freq
        return gram(left[0], counts if block.weights is None else counts / block.weights), len(left) - 1

    squares, other_terms = root.system.reduce(root.params, products)
    return None if other_terms or Bread(squares).is_singular else squares


def _slack(fit: Fit, named: list[int] | None) -> Array:
    """The (k, p) matrix that takes a restriction's row to its slack, in the root's equations."""
    root, free, paired = fit._root, ~fit._fixed, fit._paired()
    system, identity = apart(root.system), np.eye(len(free))
    left = np.eye(root.k) if system.left is None else system.left
    if paired is not None and not np.array_equal(paired, identity):
        rows, columns = equilibrate(paired[free])
        own = rows[:, None] * paired[free] * columns
        return (np.linalg.lstsq(own.T, (left * columns).T)[0].T * rows) @ identity[free]
    if paired is not None or isinstance(system.route.psi.function, Gradient):
        return left
    if named is not None:
        others = free.copy()
        others[named] = False
        with suppress(InputError):  # nothing tells the pairing
            of_all, kept = (
                equations_for(system, fit._point, some, fit.names).any(axis=0) for some in (free, others)
            )
            if len(dropped := np.flatnonzero(of_all & ~kept)) == len(named):
                return left[:, dropped] @ identity[named]
    products = _instrument_products(root)
    if products is not None and not isinstance(information := fit._influence.information(), str):
        return root.bread @ information @ root.basis.T
    return (root.meat if products is None else products) @ root.inverse.T @ root.basis.T


def _orthogonal(rows: Array, sizes: Array) -> Array:
    """Columns that span what is orthogonal to the rows. They are axes, as far as may be, so that zeros stay."""
    held = pivots(rows * sizes)
    rest = np.delete(np.arange(rows.shape[1]), held)
    columns = np.eye(rows.shape[1])[:, rest]
    columns[held] = -np.linalg.solve(rows[:, held], rows[:, rest])
    return columns


class Restriction(ABC):
    """Finds a result's estimates under restrictions on `rows @ beta`."""

    estimate: Estimate

    @abstractmethod
    def moves(self, rows: Array) -> Array:
        """A column for each restriction: how the estimates move, to first order, when it takes up slack."""

    @abstractmethod
    def from_nearby(self, rows: Array, start: Array) -> Array:
        """The estimates at which `rows @ beta` is as at the start. Raises `SolverFailure` if none is near."""

    def predicted(self, rows: Array, changes: Array, beta: Array) -> Array:
        """`beta`, moved so that `rows @ beta` changes by so much. For a linear ψ, only the slack of Σψ changes."""
        moves = self.moves(rows)
        return beta + moves @ Bread(rows @ moves).solve(changes)

    def holding(self, named: list[int], values: Array) -> Array:
        """The estimates with some free parameters held at these values."""
        point = self.estimate._point
        rows = np.eye(len(point))[named]
        start = self.predicted(rows, values - point[named], point)
        start[named] = values
        return self.from_nearby(rows, start)


class Restricted(Restriction):
    """That of a fit. `named` are the parameters, if each restriction is on one."""

    def __init__(self, fit: Fit, named: list[int] | None) -> None:
        self.estimate, self._root, self._slack = fit, fit._root, _slack(fit, named)
        self._errors = or_one(self._root.direction_errors())

    def moves(self, rows: Array) -> Array:
        return self._root.basis @ (self._root.inverse @ (self._slack @ rows.T))

    def holding(self, named: list[int], values: Array) -> Array:
        try:
            return super().holding(named, values)
        except SolverFailure:  # the prediction may have left the domain of ψ
            start = self._root.params.copy()
            start[named] = values
            return solve(self._system(np.eye(len(start))[named]), start, self._root.names).params

    def from_nearby(self, rows: Array, start: Array) -> Array:
        root = self._root
        if len(rows) == root.k:
            return start
        if not np.isfinite(start).all():
            raise SolverFailure("singular", start)
        if root.system.route.linear:  # the start was predicted exactly
            return start
        if root.smoothed:
            return solve(self._system(rows), start, root.names).params
        with np.errstate(all="ignore"):
            search = Search(root.names)
            return verify(
                newton(self._system(rows), start, search, max_steps=STEPS_FROM_NEARBY), search
            ).params

    def _system(self, rows: Array) -> System:
        root = self._root
        equations = _orthogonal(rows @ self._slack.T, 1 / (abs(root.bread) @ self._errors))
        return apart(root.system).restricted(equations.T, _orthogonal(rows @ root.basis, self._errors))
