"""The root of a system whose nuisance parameters are redundant, not unique or infinite.

Given the `NullSpace` that is at fault, some parameters are held, as many equations are dropped, and the rest is
solved. The dropped equations must then hold too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from esteq._types import Array
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import NEGLIGIBLE_PART, TINY
from esteq.solve.diagnosis import explained
from esteq.solve.loop import Search
from esteq.solve.null_space import NullSpace, faded_directions, flat_directions
from esteq.solve.root import Root
from esteq.system.system import System


@dataclass(frozen=True, eq=False)
class Nuisances:
    """`solve(rest, start, thorough)` finds a root of part of the system: by Newton's method, or by every one."""

    system: System
    search: Search
    solve: Callable[[System, Array, bool], Root | None]

    def root_where_singular(self, beta: Array) -> Root | None:
        """The root beside a singular bread. What is regular with the nuisances at zero may have faded since."""
        system, origin = self.system, np.where(self.search.nuisance, 0.0, beta)  # type: ignore[arg-type]
        flat = flat_directions(system, beta)
        if flat is None or system.route.linear or not _is_finite(system, origin):
            return self.root_without(flat)
        if (always := flat_directions(system, origin)) is None:
            return self.root_without(faded_directions(flat, origin) or flat)
        if len(always.left) < len(flat.left) and (root := self.root_without(replace(always, beta=beta))):
            return root
        return self.root_without(flat)

    def root_without(self, null: NullSpace | None) -> Root | None:
        """The root with a null space left undetermined, if that moves nuisances alone and a root exists."""
        if null is None or not self._may_leave(null):
            return None
        # A singular bread may be an accident of this point, so it gets no more than Newton's method.
        is_certain = null.infinite or self.system.route.may_jump or null.is_structural()
        root = self.solve(null.complement(), null.centre(null.beta, null.directions), is_certain)
        if root is None or not null.is_solved_at(root.params):
            return None
        if null.infinite or root.smoothed or any(part.infinite for part in root.undetermined):
            return self._widened(root, null)
        return self._on_one_null_space(root, null)

    def _on_one_null_space(self, root: Root, null: NullSpace) -> Root | None:
        """What was found flat piece by piece on the way must be one null space at the root."""
        directions = np.vstack([null.directions, *(part.directions for part in root.undetermined)])
        beta = null.centre(root.params, directions)
        whole = flat_directions(self.system, beta)
        if whole is None or not self._may_leave(whole):
            return None
        again = self.solve(whole.complement(), beta, False)
        if again is None or again.undetermined or not whole.is_solved_at(again.params):
            return None
        return self._widened(_partialled_out(again, whole), whole)

    def _may_leave(self, null: NullSpace) -> bool:
        """Whether a null space moves nuisances alone, and leaves something to estimate."""
        others = np.logical_not(self.search.nuisance)  # type: ignore[arg-type]
        return len(null.left) < self.system.k and not null.directions[:, others].any()

    def _widened(self, root: Root, null: NullSpace) -> Root:
        """The root of the complement of a null space, as one of the whole system."""
        undetermined = (explained(null, self.search), *root.undetermined)
        return replace(root, undetermined=undetermined, unrestricted=self.system)


def _is_finite(system: System, beta: Array) -> bool:
    _, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    return bool(np.isfinite(jacobian).all() and np.isfinite(meat).all())


def _partialled_out(root: Root, null: NullSpace) -> Root:
    """The root with its equations less their regression on the dropped ones, unless those are all zero.

    Dropped equations have no slope, so adding them changes no estimate, but it changes the scores. This choice
    gives the same errors however the parameters are coded.
    """
    kept, beta, own = root.system, root.params, null.equations
    dropped = own if null.system.left is None else own @ null.system.left
    assert kept.left is not None
    both = System(kept.route, kept.data, np.vstack([dropped, kept.left]), kept.right)
    meat, d = both.sums(beta, meat=True).meat, len(dropped)
    sizes = abs(own) @ np.sqrt(null.system.sums(beta, meat=True).meat.diagonal()) + TINY
    regressors = SVD(meat[:d, :d], sizes, sizes, tolerance=0, floor=NEGLIGIBLE_PART**2)
    if not regressors.rank:
        return root
    system = replace(kept, left=kept.left - meat[d:, :d] @ regressors.inverse @ dropped)
    return replace(root, system=system, meat=system.sums(beta, meat=True).meat)
