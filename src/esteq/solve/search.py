"""The methods, in the order in which they are tried: the quickest first, and every root verified alike.

    1. Newton's method; for least squares, after Gauss and Newton's steps.
    2. With many rows, all that follows is first tried on a pilot sample.
    3. With an objective (`_ascents`): Levenberg and Marquardt's steps uphill, under two scalings, and then from
       beyond a saddle.
       Without one (`_fallbacks`): a stack block by block; secants, if ψ may jump; a start nearby; a scan for one
       parameter, or continuation for several; a start at zero.

After each failure, `_without_undetermined` asks whether infinite or redundant nuisances were the cause.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from esteq._progress import progress
from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.errors import EsteqError, InputError, PsiError
from esteq.linalg.rank import triangular_root
from esteq.solve import diagnosis
from esteq.solve.crossing import paired_by_secants
from esteq.solve.fallbacks import PseudoTransient, likely_signs, sign_changes, triangular_blocks
from esteq.solve.gauss_newton import gauss_newton
from esteq.solve.linearization import Linearization, is_maximum
from esteq.solve.loop import MAX_STEPS, Search, SolverFailure
from esteq.solve.maximize import LevenbergMarquardt, Objective, past_stationary_point, top_of_kink
from esteq.solve.newton import newton, pilot_of
from esteq.solve.nuisance import Nuisances
from esteq.solve.rays import Ray, candidates, diverging_ray, diverging_rays
from esteq.solve.root import Root
from esteq.solve.secants import half_width, secant_steps
from esteq.solve.verify import require_near, root_by_secants, verify, verify_given
from esteq.system.nonfinite import not_finite
from esteq.system.system import System

# Newton's method first gets this many steps. If it needs more, the estimates are probably running off.
_FIRST_STEPS = 50

# From an early point, a ray may carry along parameters that have yet to settle, so a few are tried.
_MAX_RAYS = 4

_OFF_SYMMETRY = 1e-2  # a relative move that leaves a special start, such as all zeros, and stays near it

Method = tuple[str, Callable[[], Root]]


def solve(
    system: System,
    start: Array,
    names: tuple[str, ...],
    *,
    bounds: tuple[Array, Array] | None = None,
    max_iter: int | None = None,
    nuisance: Array | None = None,
    objective: Objective | None = None,
) -> Root:
    """A verified root, or an error that says why there is none.

    The parameters marked in `nuisance` may be left undetermined. With an `objective`, the root is a maximum of it.
    """
    with progress("Solving", None) as advance, np.errstate(all="ignore"), Reuse():
        search = Search(names, bounds, max_iter, nuisance, advance=advance)
        root = _Solver(system, start, search, objective).solve()
        if bounds is None:
            return root
        if error := diagnosis.on_bound(search, root.params, np.nan_to_num(root.standard_errors(), posinf=0)):
            raise error
        return replace(root, bounds=bounds)


def accept(system: System, at: Array, names: tuple[str, ...], nuisance: Array | None = None) -> Root:
    """The root at estimates from elsewhere, which must be within a tenth of a standard error of one."""
    search = Search(names, nuisance=nuisance, history=[at])
    with np.errstate(all="ignore"):
        try:
            return verify_given(system, at, search)
        except SolverFailure as failure:
            error = not_finite(system, at) or diagnosis.explain(system, at, search, [failure])
        except InputError as too_far:
            error = too_far
        if nuisance is None or not search.has_nuisances:
            raise error
        # Other programs stop anywhere along a direction that is undetermined, so only the rest is compared.
        start = np.where(nuisance & system.directions.any(axis=1), 0.0, at)
        if not np.isfinite(system.total(start)).all():  # zero is outside the domain, as for an inverse link
            start = at
        root = solve(system, start, names, nuisance=nuisance)
        if not root.undetermined:
            raise error
        require_near(root, np.where(np.isnan(root.estimates), root.params, at))
        return root


class _Solver:
    """The search for a root of one system. Some methods search a part of it with a solver of their own."""

    def __init__(self, system: System, start: Array, search: Search, objective: Objective | None = None):
        self.system, self.start, self.search, self.objective = system, start, search, objective
        self.tried: list[str] = []
        self.failures: list[SolverFailure] = []  # one for each method tried
        self.ray: Ray | None = None  # the first along which the estimates were shown to diverge

    def solve(self) -> Root:
        if (root := self._first_root(self._methods())) is not None:
            return root
        error = diagnosis.explain(
            self.system, self.start, self.search, self.failures, self.ray, self.objective
        )
        reasons = (
            f"{name} ({failure.reason})" for name, failure in zip(self.tried, self.failures, strict=True)
        )
        error.add_note(f"Methods tried: {'; '.join(reasons)}.")
        raise error

    def _first_root(self, methods: Iterator[Method]) -> Root | None:
        history = self.search.history
        for name, method in methods:
            first = len(history)
            try:
                return method()
            except SolverFailure as failure:
                self.tried.append(name)
                self.failures.append(failure)
                if failure.reason == "out of steps" and self.search.max_iter is not None:
                    raise diagnosis.out_of_steps(self.search) from None
                if root := self._without_undetermined(failure, candidates(history[first:])):
                    return root
        return None

    # The list of methods. Each is chosen only when the one before has failed, so the choice can read `failures`.

    def _methods(self) -> Iterator[Method]:
        yield "Newton", self._first_newton
        if (on_pilot := self._on_pilot()) is not None:
            yield "every method on a pilot sample", partial(self._from_pilot, on_pilot)
            # Both diverge, and on all the rows the other methods would be slow to say so.
            if self.ray and on_pilot.ray:
                return
        yield from self._fallbacks() if self.objective is None else self._ascents(self.objective)

    def _on_pilot(self) -> _Solver | None:
        """A solver for a sample of the rows, if there are enough for that to save time."""
        pilot = pilot_of(self.system)
        if pilot is None or pilot.size >= self.system.size / 2:
            return None
        objective = self.objective and self.objective.on_pilot(pilot.size)
        if self.objective and not objective:
            return None
        # A sample may lack a rare category, or its events, so any parameter may be undetermined there.
        search = Search(self.search.names, self.search.bounds, nuisance=np.ones(len(self.start), bool))
        return _Solver(pilot, self.start, search, objective)

    def _fallbacks(self) -> Iterator[Method]:
        """The methods after Newton's, where there is no objective."""
        system, start, search, first = self.system, self.start, self.search, self.failures[0]
        if system.route.linear and first.reason == "singular":
            return
        if len(blocks := triangular_blocks(system, start)) > 1:
            yield "block by block", partial(self._by_blocks, blocks)
            start = self.failures[-1].at
        elif error := not_finite(system, start):
            raise error
        if self._may_jump:
            yield "secants", partial(self._by_secants, start)
            if (paired := paired_by_secants(system, start, search)) is not None:
                yield "secants, in another order", partial(self._by_secants, start, system=paired)
        took_no_step = first.at is start
        if is_bad_start := took_no_step or first.reason == "degenerate":
            yield "Newton from nearby", partial(self._newton, self._nudged(start, 1.0))
            start = self._nudged(start, _OFF_SYMMETRY)
        if system.k == 1:
            yield "a scan for changes of sign", partial(self._by_scan, start)
        else:
            for signs in likely_signs(system.jacobian(start)):
                yield "pseudo-transient continuation", partial(self._by_continuation, start, signs)
        # The start may be far out in a tail of ψ.
        if is_bad_start or first.reason in ("singular", "out of steps"):
            origin = search.inside(np.where(system.directions.any(axis=1), 0.0, start))
            if self.start[origin != start].any():
                yield "Newton from zero", partial(self._newton, origin, _FIRST_STEPS)

    def _ascents(self, objective: Objective) -> Iterator[Method]:
        """The methods after Newton's, where there is an objective to maximise."""
        start, values = self.start, objective.values if isinstance(objective.values, System) else self.system
        if not np.isfinite(objective.at(start)) and (error := not_finite(values, start)):
            raise error
        if self._may_jump and self.failures[0].reason in ("singular", "inexact"):
            yield "secants", partial(self._by_secants, start)
        yield "Levenberg–Marquardt", partial(self._by_ascent, objective, start, relative=True)
        yield "Levenberg–Marquardt", partial(self._by_ascent, objective, start, relative=False)
        # Steps keep any symmetry of the start, such as equal components or a spread of zero, and end at a saddle.
        nearby = past_stationary_point(self.system, objective, self.search)
        nearby = self._nudged(start, _OFF_SYMMETRY) if nearby is None else nearby
        yield "Levenberg–Marquardt from nearby", partial(self._by_ascent, objective, nearby, relative=False)

    @property
    def _may_jump(self) -> bool:
        """Not once ψ has been seen to fade, since its rounding there would pass for jumps."""
        return self.system.route.may_jump and not self.ray

    def _nudged(self, beta: Array, by: float) -> Array:
        return self.search.inside(self.system.nudged(beta, by))

    # The methods. Each ends with Newton's, or with secants, and so with `verify`.

    def _first_newton(self) -> Root:
        """Newton's method from the start; for least squares, from where Gauss and Newton's steps lead."""
        system, search, objective = self.system, self.search, self.objective
        if objective and objective.squares and not (system.route.linear or search.max_iter):
            with suppress(SolverFailure):
                near = gauss_newton(system, objective.squares, self.start, Search(bounds=search.bounds))
                return self._newton(near, _FIRST_STEPS, definite=True)
        if search.has_nuisances:
            return self._newton_with_nuisances()
        return self._newton(self.start, _FIRST_STEPS, definite=objective is not None)

    def _newton_with_nuisances(self) -> Root:
        """Newton's method, paused whenever its steps drift outward, to see whether a nuisance is infinite.

        To follow one all the way takes many steps, with a bread that grows ever harder to invert.
        """
        start, uphill = self.start, self.objective is not None
        for _ in range(_MAX_RAYS):
            try:
                return self._newton(start, _FIRST_STEPS, definite=uphill, stop_drift=True)
            except SolverFailure as failure:
                if failure.reason != "drifting":
                    raise
                if root := self._without_undetermined(failure, [failure.at]):
                    return root
                start, self.ray = failure.at, None
        return self._newton(start, _FIRST_STEPS, definite=uphill)

    def _newton(self, start: Array, max_steps: int = MAX_STEPS, **rules: bool) -> Root:
        solution = newton(self.system, start, self.search, max_steps=max_steps, **rules)
        return self._if_maximum(verify(solution, self.search))

    def _by_secants(self, start: Array, steps: Array | None = None, system: System | None = None) -> Root:
        return self._if_maximum(root_by_secants(system or self.system, start, self.search, steps))

    def _if_maximum(self, root: Root) -> Root:
        if self.objective is None:
            return root
        if not (is_maximum(root.system, root.bread) and self.objective.rose(self.start, root.params)):
            raise SolverFailure("not a maximum", root.params)
        return replace(root, is_optimum=True)

    def _by_continuation(self, start: Array, signs: Array) -> Root:
        end = PseudoTransient(self.system, signs).run(start, self.search)
        if diagnosis.on_bound(self.search, end):
            raise SolverFailure("no progress", end)
        return self._newton(end, _FIRST_STEPS)

    def _by_ascent(self, objective: Objective, start: Array, *, relative: bool) -> Root:
        system, search, first = self.system, self.search, len(self.search.history)
        top = LevenbergMarquardt(system, objective, search, relative=relative).run(start)
        if error := diagnosis.on_bound(search, top):
            raise error
        try:
            return self._newton(top)
        except SolverFailure:
            if not system.route.may_jump or diverging_ray(system, search.history[first:], search):
                raise
        # The gradient jumps, so the maximum may be on a kink. One equation is bisected instead.
        if system.k > 1:
            with suppress(SolverFailure):
                here = Linearization(system, top_of_kink(system, objective, top, search))
                return self._by_secants(here.beta, secant_steps(here), here.system)
        return self._by_secants(top)

    def _by_scan(self, start: Array) -> Root:
        """The root of a single equation among its changes of sign. Several are an error."""
        roots, failure = [], SolverFailure("no progress", self.failures[0].at)
        for crossing in sign_changes(self.system, start, self.search):
            try:
                roots.append(self._newton(crossing, _FIRST_STEPS))
            except SolverFailure as error:
                if error.reason == "degenerate":
                    failure = error
                elif failure.reason != "degenerate":  # the sum is zero there, but ψ is flat or has a gap
                    failure = SolverFailure("singular", crossing)
        place = int(abs(self.system.directions[:, 0]).argmax())
        # Prefer roots with the start's sign, as for a scale, whose negative may solve the equation too.
        roots = [root for root in roots if root.params[place] * start[place] > 0] or roots
        if len(roots) > 1:
            raise diagnosis.several_roots(self.search, place, [root.params for root in roots])
        if not roots:
            raise failure
        return roots[0]

    def _from_pilot(self, on_pilot: _Solver) -> Root:
        """Search a sample by every method, and finish on all the rows from its root."""
        try:
            rough = on_pilot.solve()
        except EsteqError:  # a sample rules nothing out
            raise SolverFailure("no progress", self.failures[0].at) from None
        if not any(subspace.infinite for subspace in rough.undetermined):
            on_pilot.ray = None  # it was only a false start
        if rough.undetermined:
            return self._newton(np.where(np.isnan(rough.estimates), self.start, rough.params), _FIRST_STEPS)
        if not rough.smoothed:
            return self._newton(rough.params)
        axes = _error_axes(rough, self.system) * (on_pilot.system.size / self.system.size) ** 0.5
        return self._by_secants(rough.params, half_width(self.system) * axes)

    def _by_blocks(self, blocks: list[tuple[Array, Array]]) -> Root:
        """Solve a stack one block after another, so that none is evaluated before its inputs make sense."""
        system, beta, nuisance, smoothed = self.system, self.start, self.search.nuisance, False
        identity, axes = np.eye(system.k), np.zeros((system.k, system.k))
        for equations, parameters in blocks:
            block = system.restricted(identity[equations], identity[:, parameters])
            solver = _Solver(block, beta, self.search)
            try:
                root = solver.solve()
            except EsteqError as error:
                # Only the whole system can tell whether these roots are degenerate, or may stay undetermined.
                if degenerate := [
                    failure.at for failure in solver.failures if failure.reason == "degenerate"
                ]:
                    beta = degenerate[-1]
                elif nuisance is None or block.directions[~nuisance].any():
                    if isinstance(error, PsiError) and np.isfinite(block.total(self.start)).all():
                        raise diagnosis.not_finite_downstream(block, self.start, beta, self.search) from None
                    raise
                continue
            beta, smoothed = root.params, smoothed or root.smoothed
            axes[np.ix_(parameters, parameters[: root.k])] = _error_axes(root, block)
        return self._by_secants(beta, half_width(system) * axes) if smoothed else self._newton(beta)

    # After a failure.

    def _without_undetermined(self, failure: SolverFailure, points: list[Array]) -> Root | None:
        """The root of the rest, if nuisances that are not unique, or infinite beyond these points, were at fault."""
        rays = diverging_rays(self.system, points, self.search)
        # Downhill, ψ may fade too, as it does for the upper limit of a uniform.
        if self.objective is not None:
            rays = filter(partial(_leads_uphill, self.objective), rays)
        if not self.search.has_nuisances:
            self.ray = self.ray or next(rays, None)
            return None
        nuisances = Nuisances(self.system, self.search, self._solve_rest)
        for ray in islice(rays, _MAX_RAYS):
            self.ray = self.ray or ray
            if root := nuisances.root_without(ray.limit()):
                return root
        is_singular = failure.reason in ("singular", "inexact")
        return nuisances.root_where_singular(failure.at) if is_singular else None

    def _solve_rest(self, rest: System, start: Array, thorough: bool) -> Root | None:
        """A root of a part of the system, by Newton's method alone unless `thorough`."""
        solver = _Solver(rest, start, self.search, self.objective)
        try:
            root = solver._first_root(islice(solver._methods(), None if thorough else 1))
        except EsteqError:
            return None
        self.ray = solver.ray or self.ray
        return root


def _leads_uphill(objective: Objective, ray: Ray) -> bool:
    return objective.rose(ray.origin.beta, ray.origin.beta + ray.move)


def _error_axes(root: Root, system: System) -> Array:
    """A square root of the root's covariance, in the directions of `system`."""
    return np.linalg.lstsq(system.directions, root.basis)[0] @ triangular_root(root.sandwich(root.meat))
