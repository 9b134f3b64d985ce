"""The roots of many reweighted copies of a system, as for a bootstrap.

Where ψ is recorded and continuous, Newton's method steps a whole batch of copies at once, from the root that is
known. A copy does not go through `verify`. Its root is kept only if it passes these counterparts of those checks:

1. every step was much shorter than the one before and crossed no pole or bound, and the last is negligible;
2. the bread is well conditioned, and the last step barely changed it, so the root is isolated (Kantorovich);
3. no equation has come to vanish in every row;
4. it continues the known root, by the signs in `reweighted`.

Any other copy leaves the batch for the ordinary search. No copy's steps depend on those of another.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from esteq._progress import progress
from esteq._types import Array
from esteq._workers import run_all
from esteq.compiler.graph.nodes import Unrecordable
from esteq.compiler.plans.batch import Batch, BatchSums
from esteq.compiler.unrecorded.secants import mixture
from esteq.data.base import product
from esteq.errors import EsteqError
from esteq.linalg.bread import condition_number
from esteq.linalg.tolerances import TINY, is_deterministic
from esteq.solve.isolation import small_move
from esteq.solve.linearization import ILL_CONDITIONED
from esteq.solve.loop import NEAR, Step, approach
from esteq.solve.newton import to_zero_exactly
from esteq.solve.reweighted import has_strayed, has_turned, reweighted_root
from esteq.solve.root import Root
from esteq.system.pool import map_sum, single_threaded_blas
from esteq.system.recorded import Recorded

_COPIES = 256  # in a batch: enough that the time goes to NumPy and not to Python
_FEWEST_COPIES = 16  # with fewer, a batch is no quicker than its copies one by one
_WEIGHT_ENTRIES = 2**22  # rows × copies, which bounds the memory of a batch
_MAX_PARAMETERS = 64  # with more, a Jacobian at every step costs more than a batch saves
_MAX_THREADS = 4  # each holds a batch in memory

_MAX_STEPS = 12  # Newton's method needs about four from here. A copy that needs more may be diverging.
_MAX_RATE = 0.75  # the most that a step may leave of itself, as in the ordinary search
# Of the bread over the last step; the step that is then taken leaves about its fourth power.
_MAX_CHANGE = 0.01
_MAX_KINK_CHANGE = 0.5  # of the bread across a kink beside the root: Kantorovich's bound
_VANISHING = 10 * NEAR  # of an equation's standard error; a point this near such a root leaves no more
_LEAST_UNIT = 1e-7  # of a parameter's size, in place of a smaller error, so that rounding is negligible

Multipliers = Callable[[int], Array]


@dataclass(frozen=True, eq=False)
class Staged:
    """A `Root.refit` that begins by solving for another root, which batches may do ahead of it."""

    first: Root
    finish: Callable[[Array, Array | None], Array]  # of the multipliers, and that root's parameters if known

    def __call__(self, multipliers: Array) -> Array:
        return self.finish(multipliers, None)


def refits(
    root: Root, multipliers: Multipliers, count: int, workers: int | None, label: str
) -> tuple[Array, dict[int, str]]:
    """The estimates when the stored rows count `multipliers(number)` times, and why any copy has none."""
    staged = root.refit if isinstance(root.refit, Staged) else None
    batched = _in_batches(staged.first if staged else root, multipliers, count, workers, label)
    is_solved = np.all(~np.isnan(batched), axis=1)
    estimates, failures = np.full((count, len(root.params)), np.nan), {}
    if not staged:
        estimates = np.where(np.isnan(root.estimates), np.nan, batched)
    left = [number for number in range(count) if staged or not is_solved[number]]

    def alone(place: int) -> Array | str:
        number = left[place]
        return _alone(root, multipliers(number), batched[number] if is_solved[number] else None)

    for number, found in zip(left, run_all(alone, len(left), workers, label), strict=True):
        if isinstance(found, str):
            failures[number] = found
        else:
            estimates[number] = found
    return estimates, failures


def _alone(root: Root, multipliers: Array, first_stage: Array | None = None) -> Array | str:
    try:
        if isinstance(root.refit, Staged):
            return root.refit.finish(multipliers, first_stage)
        return (
            root.refit(multipliers) if callable(root.refit) else reweighted_root(root, multipliers).estimates
        )
    except (EsteqError, np.linalg.LinAlgError) as error:
        return str(error)


def _batch_size(root: Root) -> int:
    """How many copies to solve at once, or zero if they must be solved one by one."""
    system, route = root.system, root.system.route
    if type(route) is not Recorded or route.name != "factored" or route.may_jump:
        return 0
    if root.refit is not None or system.precise or len(root.params) > _MAX_PARAMETERS:
        return 0
    copies = min(_COPIES, _WEIGHT_ENTRIES // system.data.n)
    return copies if copies >= _FEWEST_COPIES else 0


def _in_batches(root: Root, multipliers: Multipliers, count: int, workers: int | None, label: str) -> Array:
    """The roots, with NaN for the copies that need more."""
    problem = None
    if size := min(_batch_size(root), count):
        with suppress(Unrecordable):
            problem = _Problem(root, size)
    if problem is None:
        return np.full((count, len(root.params)), np.nan)

    def solve(drawn: Array) -> list[Array]:
        return [_Newton(problem, problem.weights(drawn)).run()]

    found = []
    batches = [range(first, min(first + size, count)) for first in range(0, count, size)]
    with progress(label, count) as advance, single_threaded_blas() as threads:
        length = min(workers or threads, threads, _MAX_THREADS)
        for first in range(0, len(batches), length):
            # Drawing takes many small calls, which would keep the other threads waiting on Python's lock.
            drawn = [
                np.array([*map(multipliers, numbers)], float) for numbers in batches[first : first + length]
            ]
            found += map_sum(solve, drawn)
            advance(sum(map(len, drawn)))
    return np.concatenate(found)


class _Problem:
    """What the batches share. Steps are measured in the standard errors of the known root."""

    def __init__(self, root: Root, copies: int) -> None:
        self.root, self.system = root, root.system
        system, route = root.system, root.system.route
        assert isinstance(route, Recorded)
        probe = product(system.data.counts, mixture(system.data.n))
        assert probe is not None
        self.batch = Batch(route.plan, root.params, system.data.kept, probe, copies)
        se, spread = root.direction_errors(), np.sqrt(root.meat.diagonal())
        self.unit = se + _LEAST_UNIT * system.magnitude(root.params) + TINY
        self.errors = root.standard_errors()
        self.row_scale = abs(root.bread).max(axis=1) ** -0.5  # for pivoting
        # An equation that is zero in every row of the known root has been verified as such.
        self.least_probe = np.where(is_deterministic(spread, root.bread, self.unit), 0.0, _VANISHING * spread)

    def weights(self, multipliers: Array) -> Array:
        """(rows that count, copies), from multipliers of shape (copies, stored rows)."""
        counts, kept = self.system.data.counts, self.system.data.kept
        weights = multipliers if counts is None else multipliers * counts
        return np.ascontiguousarray((weights if kept is None else weights[:, kept]).T)

    def sums(self, beta: Array, weights: Array, *, jacobian: bool = True, probe: bool = False) -> BatchSums:
        """In the system's own equations and directions."""
        total, slopes, probed, crossed = self.batch.sums(beta, weights, jacobian=jacobian, probe=probe)
        left, right = self.system.left, self.system.right
        if left is not None:
            total, probed = total @ left.T, probed @ left.T if probe else None
            slopes = left @ slopes if jacobian else None
        return BatchSums(total, slopes @ right if jacobian and right is not None else slopes, probed, crossed)

    def inverses(self, breads: Array) -> Array:
        """NaN for those that are singular or ill-conditioned."""
        scaled = breads * self.row_scale[:, None]
        try:
            inverses = np.linalg.inv(scaled)
        except np.linalg.LinAlgError:
            is_regular = np.isfinite(np.linalg.slogdet(scaled)[1])
            inverses = np.full(scaled.shape, np.nan)
            inverses[is_regular] = np.linalg.inv(scaled[is_regular])
        inverses[~(condition_number(scaled, inverses) < ILL_CONDITIONED)] = np.nan
        return inverses * self.row_scale

    def is_inside(self, beta: Array) -> Array | bool:
        bounds = self.root.bounds
        return bounds is None or np.all((bounds[0] < beta) & (beta < bounds[1]), axis=1)

    def lengths(self, steps: Array) -> Array:
        return np.linalg.norm(steps / self.unit, axis=1)

    def change(self, inverses: Array, others: Array) -> Array:
        """The norm of A⁻¹B − I for each copy's two breads."""
        return (abs(inverses @ others - np.eye(len(self.unit))) @ self.unit / self.unit).max(axis=1)

    def moved(self, steps: Array) -> Array:
        return steps if self.system.right is None else steps @ self.system.right.T


class _Points(NamedTuple):
    beta: Array  # a row for each copy
    sums: BatchSums  # of the copies that are still in the batch


class _Newton:
    """One batch: the functions that `iterate` takes. A step that fails is not shortened, but ends its copy."""

    def __init__(self, problem: _Problem, weights: Array) -> None:
        self.problem, self.weights, count = problem, weights, weights.shape[1]
        self.linear, self.passes = problem.system.route.linear, 0
        self.roots = np.full((count, len(problem.root.params)), np.nan)
        self.live = np.arange(count)  # the copies still in the batch; all else has an entry for each of these
        self.bread: Array  # at the point before, as are `inverse` and `length`
        self.inverse: Array
        self.length: Array
        self.predicted: Array  # each copy's move to first order, whether or not it is still in the batch

    def run(self) -> Array:
        start = np.broadcast_to(self.problem.root.params, self.roots.shape)
        approach(self.evaluate, self.propose, None, start, max_steps=_MAX_STEPS)
        return self.roots

    def evaluate(self, beta: Array) -> _Points:
        """The copies share their first point. Unless ψ is linear, none arrives before its third."""
        self.passes += 1
        is_first, probe = self.passes == 1, self.passes > 2 and not self.linear
        at = beta[:1] if is_first else beta[self.live]
        return _Points(
            beta, self.problem.sums(at, self.weights, jacobian=is_first or not self.linear, probe=probe)
        )

    def propose(self, points: _Points) -> Step:
        problem, beta, (total, jacobian, probe, crossed) = self.problem, points.beta[self.live], points.sums
        bread, inverse = (
            (self.bread, self.inverse) if jacobian is None else (-jacobian, problem.inverses(-jacobian))
        )
        step = np.vecdot(inverse, total[:, None])
        length, move = problem.lengths(step), to_zero_exactly(beta, problem.moved(step))
        stays = np.isfinite(length) & ~crossed & problem.is_inside(beta + move)
        if self.passes == 1:
            self.predicted = problem.moved(total @ problem.root.inverse.T)
        else:
            remainder = problem.lengths(np.vecdot(self.inverse, total[:, None]))
            stays &= remainder <= np.maximum(_MAX_RATE * self.length, NEAR)
            is_root = arrived = stays & (length <= NEAR) & (self.linear or probe is not None)
            if not self.linear and arrived.any():
                arrived &= problem.change(inverse, self.bread) <= _MAX_CHANGE
                has_data = (abs(probe) >= problem.least_probe).all(axis=1)
                root, predicted = problem.root, self.predicted[self.live]
                in_doubt = has_turned(root, bread) | has_strayed(
                    beta - root.params, predicted, problem.errors
                )
                is_root = self._without_flat_sides(arrived & has_data & ~in_doubt, beta + move, inverse)
            self.roots[self.live[is_root]] = (beta + move)[is_root]
            stays &= ~arrived
        if not stays.all():
            self.live, self.weights = self.live[stays], self.weights.compress(stays, axis=1)
        self.bread, self.inverse, self.length = bread[stays], inverse[stays], length[stays]
        whole = np.zeros(points.beta.shape)
        whole[self.live] = move[stays]
        return Step(whole, len(self.live))  # the loop ends when no copy is left

    def _without_flat_sides(self, marked: Array, beta: Array, inverse: Array) -> Array:
        """The marked copies, less those whose bread is quite another on one side of a kink at the root."""
        problem = self.problem
        if problem.system.route.may_kink and marked.any():
            beta, inverse, weights = beta[marked], inverse[marked], self.weights.compress(marked, axis=1)
            probe = problem.moved(small_move(problem.unit))
            changes = [
                problem.change(inverse, -problem.sums(beta + side * probe, weights).jacobian)
                for side in (1, -1)
            ]
            marked[marked] = np.maximum(*changes) <= _MAX_KINK_CHANGE
        return marked
