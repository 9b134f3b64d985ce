"""The methods, in the order in which they are tried: the quickest first, and every root verified alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from esteq._progress import progress
from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.errors import EsteqError, InputError, PsiError
from esteq.solve import diagnosis
from esteq.solve.fallbacks import PseudoTransient, sign_changes, sparsity, triangular_blocks
from esteq.solve.linearization import Linearization, is_maximum
from esteq.solve.loop import MAX_STEPS, Reason, Search, SolverFailure
from esteq.solve.maximize import LevenbergMarquardt, Objective, top_of_kink
from esteq.solve.newton import newton, pilot_of
from esteq.solve.root import Root
from esteq.solve.secants import half_width, secant_steps, square_root
from esteq.solve.undetermined import (
    NullSpace,
    Ray,
    diverging_ray,
    diverging_rays,
    faded_directions,
    flat_directions,
    partialled_out,
)
from esteq.solve.verify import require_near, root_by_secants, verify, verify_given
from esteq.system.nonfinite import not_finite
from esteq.system.system import System

# Newton's method first gets this many steps. If it needs more, the estimates are probably running off.
_FIRST_STEPS = 50

# From an early point, a ray may carry along parameters that have yet to settle, so a few are tried.
_MAX_RAYS = 4

_OFF_SYMMETRY = 1e-2  # a relative move that leaves a special start, such as all zeros, and stays near it
_RUNAWAY = 1e6  # an objective that has gained so many times its size at the start is taken to be unbounded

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
        if bounds is not None:
            se = np.sqrt(abs(root.variances(root.sandwich(root.meat))))
            if error := diagnosis.on_bound(search, root.params, np.nan_to_num(se, posinf=0)):
                raise error
        return root


def resolve(root: Root, multipliers: Array) -> Array:
    """The estimates when each row counts so many times, with NaN for those that are then undetermined."""
    return resolved(root, multipliers).estimates


def resolved(root: Root, multipliers: Array) -> Root:
    """The root, solved for again from `root`, when each row counts so many times. No bounds apply."""
    # Other weights may settle what was not unique. What was infinite stays so, since no row speaks against it.
    keeps_limit = any(subspace.infinite for subspace in root.undetermined)
    system = root.system if keeps_limit else root.unrestricted or root.system
    again = solve(
        system.reweighted(multipliers), root.params, root.names, nuisance=np.ones(len(root.names), bool)
    )
    return replace(again, undetermined=root.undetermined + again.undetermined)


def accept(system: System, at: Array, names: tuple[str, ...], nuisance: Array | None = None) -> Root:
    """The root at estimates from elsewhere, which must be within a tenth of a standard error of one."""
    search = Search(names, nuisance=nuisance, history=[at])
    with np.errstate(all="ignore"):
        try:
            return verify_given(system, at, search)
        except SolverFailure as failure:
            solver = _Solver(system, at, search)
            solver.attempts.append(Attempt("verification", failure))
            error = not_finite(system, at) or solver.error()
        except InputError as too_far:
            error = too_far
        if nuisance is None or not nuisance.any():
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


class Attempt(NamedTuple):
    """A method that was tried and failed."""

    method: str
    failure: SolverFailure


class _Solver:
    """The search for a root of one system."""

    def __init__(self, system: System, start: Array, search: Search, objective: Objective | None = None):
        self.system, self.start, self.search, self.objective = system, start, search, objective
        self.attempts: list[Attempt] = []
        self.ray: Ray | None = None  # the first along which the estimates were shown to diverge

    def solve(self) -> Root:
        if (root := self._first_root(self._methods())) is None:
            error = self.error()
            tried = "; ".join(f"{method} ({failure.reason})" for method, failure in self.attempts)
            error.add_note(f"Methods tried: {tried}.")
            raise error
        return root

    def _first_root(self, methods: Iterator[Method]) -> Root | None:
        history = self.search.history
        for name, method in methods:
            first = len(history)
            try:
                return method()
            except SolverFailure as failure:
                self.attempts.append(Attempt(name, failure))
                if failure.reason == "out of steps" and self.search.max_iter is not None:
                    raise diagnosis.out_of_steps(self.search) from None
                if root := self._without_undetermined(failure, history[first:]):
                    return root
        return None

    # The list of methods.

    def _methods(self) -> Iterator[Method]:
        """Each is chosen only when the one before has failed, so the choice can read `attempts` and `ray`."""
        system, start = self.system, self.start
        yield "Newton", partial(self._newton, start, _FIRST_STEPS, uphill=True)
        if (pilot := pilot_of(system)) and pilot.size < system.size / 2 and not system.route.linear:
            objective = self.objective and self.objective.on_pilot(pilot.size)
            if objective or not self.objective:
                # A sample may lack a rare category, or its events, so any parameter may be undetermined there.
                search = Search(self.search.names, self.search.bounds, nuisance=np.ones(len(start), bool))
                on_pilot = _Solver(pilot, start, search, objective)
                yield "every method on a pilot sample", partial(self._from_pilot, on_pilot)
                if self.ray and on_pilot.ray:  # on all the rows, the others would take long to follow it
                    return
        yield from self._fallbacks() if self.objective is None else self._ascents(self.objective)

    def _fallbacks(self) -> Iterator[Method]:
        """The methods after Newton's, where there is no objective."""
        system, start, search, first = self.system, self.start, self.search, self.attempts[0].failure
        if system.route.linear and first.reason == "singular":
            return
        if system.k > 1 and len(blocks := triangular_blocks(sparsity(system, start))) > 1:
            yield "block by block", partial(self._by_blocks, blocks)
            if system.route.may_jump and not self.ray:
                yield "secants", partial(self._by_secants_near, self.attempts[-1].failure.at)
            start = self.attempts[-1].failure.at
        elif error := not_finite(system, start):
            raise error
        if system.route.may_jump and not self.ray:  # where ψ has faded, its rounding would pass for jumps
            yield "secants", partial(root_by_secants, system, start, search)
        if bad_start := first.at is start or first.reason == "degenerate":
            yield "Newton from nearby", partial(self._newton, search.inside(system.nudged(start, 1.0)))
            start = search.inside(system.nudged(start, _OFF_SYMMETRY))
            yield "Newton from nearby", partial(self._newton, start)
        if system.k == 1:
            yield "a scan for changes of sign", partial(self._by_scan, start)
        else:
            own = np.where(system.jacobian(start).diagonal() > 0, -1.0, 1.0)
            for signs in dict.fromkeys([tuple(own), (1.0,) * system.k, (-1.0,) * system.k]):
                yield "pseudo-transient continuation", partial(self._by_continuation, start, np.array(signs))
        if first.reason == "out of steps":
            yield "Newton, for longer", partial(self._newton, first.at)
        if bad_start or first.reason == "singular":  # ψ may have rounded to its limit at the start
            origin = search.inside(np.where(system.directions.any(axis=1), 0.0, start))
            if self.start[origin != start].any():
                yield "Newton from zero", partial(self._newton, origin, _FIRST_STEPS)

    def _ascents(self, objective: Objective) -> Iterator[Method]:
        """The methods after Newton's, where there is an objective to maximise."""
        system, start, first = self.system, self.start, self.attempts[0].failure
        values = objective.values if isinstance(objective.values, System) else system
        if not np.isfinite(objective.at(start)) and (error := not_finite(values, start)):
            raise error
        if system.route.may_jump and first.reason in ("singular", "inexact") and not self.ray:
            yield "secants", lambda: self._if_maximum(root_by_secants(system, start, self.search))
        for relative in (True, False):
            yield "Levenberg–Marquardt", partial(self._by_ascent, objective, start, relative)
        if any(failure.reason == "degenerate" or failure.at is start for _, failure in self.attempts[1:]):
            nearby = self.search.inside(
                system.nudged(start, _OFF_SYMMETRY)
            )  # the gradient may vanish by symmetry
            yield "Levenberg–Marquardt from nearby", partial(self._by_ascent, objective, nearby, False)

    # The methods. Each ends with Newton's, or with secants, and so with `verify`.

    def _newton(self, start: Array, max_steps: int = MAX_STEPS, *, uphill: bool = False) -> Root:
        definite = uphill and self.objective is not None
        solution = newton(self.system, start, self.search, definite=definite, max_steps=max_steps)
        return self._if_maximum(verify(solution, self.search))

    def _if_maximum(self, root: Root) -> Root:
        objective = self.objective
        if objective and not (
            is_maximum(root.system, root.bread) and objective.rose(self.start, root.params)
        ):
            raise SolverFailure("not a maximum", root.params)
        return root

    def _by_continuation(self, start: Array, signs: Array) -> Root:
        end = PseudoTransient(self.system, signs).run(start, self.search)
        if diagnosis.on_bound(self.search, end):
            raise SolverFailure("no progress", end)
        return self._newton(end, _FIRST_STEPS)

    def _by_secants_near(self, beta: Array) -> Root:
        here = Linearization(self.system, beta)
        return self._if_maximum(root_by_secants(here.system, beta, self.search, secant_steps(here)))

    def _by_ascent(self, objective: Objective, start: Array, relative: bool) -> Root:
        first = len(self.search.history)
        top = LevenbergMarquardt(self.system, objective, self.search, relative=relative).run(start)
        if error := diagnosis.on_bound(self.search, top):
            raise error
        try:
            return self._newton(top)
        except SolverFailure:
            path = self.search.history[first:]
            if not self.system.route.may_jump or diverging_ray(self.system, path, self.search):
                raise
        with suppress(SolverFailure):
            if self.system.k > 1:  # one equation is bisected instead
                return self._by_secants_near(top_of_kink(self.system, objective, top, self.search))
        return self._if_maximum(root_by_secants(self.system, top, self.search))

    def _by_scan(self, start: Array) -> Root:
        """The root of a single equation among its changes of sign. Several are an error."""
        roots, failure = [], SolverFailure("no progress", self.attempts[0].failure.at)
        for crossing in sign_changes(self.system, start, self.search):
            try:
                roots.append(self._newton(crossing, _FIRST_STEPS))
            except SolverFailure as error:
                failure = error if error.reason == "degenerate" else failure
        place = int(abs(self.system.directions[:, 0]).argmax())
        # A scale keeps its sign.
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
            raise SolverFailure("no progress", self.attempts[0].failure.at) from None
        if not any(subspace.infinite for subspace in rough.undetermined):
            on_pilot.ray = None  # it was only a false start
        if rough.undetermined:
            return self._newton(np.where(np.isnan(rough.estimates), self.start, rough.params), _FIRST_STEPS)
        axes = _error_axes(rough, self.system) * (on_pilot.system.size / self.system.size) ** 0.5
        return self._finish(rough.params, axes if rough.smoothed else None)

    def _by_blocks(self, blocks: list[tuple[Array, Array]]) -> Root:
        """Solve a stack one block after another, so that none is evaluated before its inputs make sense."""
        system, beta, smoothed = self.system, self.start, False
        identity, axes = np.eye(system.k), np.zeros((system.k, system.k))
        for equations, parameters in blocks:
            block = system.restricted(identity[equations], identity[:, parameters])
            solver, nuisance = _Solver(block, beta, self.search), self.search.nuisance
            try:
                root = solver.solve()
            except EsteqError:
                # Only the whole system can tell whether these roots are degenerate, or may stay undetermined.
                if failure := solver._failed("degenerate"):
                    beta = failure.at
                elif nuisance is None or block.directions[~nuisance].any():
                    raise
                continue
            beta, smoothed = root.params, smoothed or root.smoothed
            axes[np.ix_(parameters, parameters[: root.k])] = _error_axes(root, block)
        return self._finish(beta, axes if smoothed else None)

    def _finish(self, beta: Array, axes: Array | None) -> Root:
        """The root from a point near it. If ψ jumps, `axes` are a square root of the covariance there."""
        if axes is None:
            return self._newton(beta)
        return self._if_maximum(
            root_by_secants(self.system, beta, self.search, half_width(self.system) * axes)
        )

    # After a failure.

    def _without_undetermined(self, failure: SolverFailure, path: list[Array]) -> Root | None:
        """The root of the rest, if the failure was due to nuisance parameters that are infinite or not unique."""
        nuisance = self.search.nuisance
        for ray in islice(diverging_rays(self.system, path, self.search), _MAX_RAYS):
            self.ray = self.ray or ray
            if nuisance is None or not nuisance.any():
                break
            if root := self._on_complement(ray.limit()):
                return root
        if nuisance is not None and nuisance.any() and failure.reason in ("singular", "inexact"):
            return self._where_singular(failure.at, nuisance)
        return None

    def _where_singular(self, beta: Array, nuisance: Array) -> Root | None:
        """The root beside a singular bread. What is regular with the nuisances at zero may have faded since."""
        system, origin = self.system, np.where(nuisance, 0.0, beta)
        flat = flat_directions(system, beta)
        if flat is None or system.route.linear or not np.isfinite(system.total(origin)).all():
            return self._on_complement(flat)
        if (always := flat_directions(system, origin)) is None:
            return self._on_complement(faded_directions(flat, origin) or flat)
        is_part = len(always.left) < len(flat.left)
        return (self._on_complement(replace(always, beta=beta)) if is_part else None) or self._on_complement(
            flat
        )

    def _on_complement(self, null: NullSpace | None) -> Root | None:
        """The root with a null space left undetermined, if that moves nuisances alone and a root exists."""
        if null is None or not self._moves_nuisances_only(null):
            return None
        rest = _Solver(
            null.complement(), null.centre(null.beta, null.directions), self.search, self.objective
        )
        # A singular bread may be an accident of this point, so it gets no more than Newton's method.
        is_certain = null.infinite or self.system.route.may_jump or null.is_structural()
        try:
            root = rest._first_root(islice(rest._methods(), None if is_certain else 1))
        except EsteqError:
            return None
        self.ray = rest.ray or self.ray
        return self._with_undetermined(root, null) if root and null.is_solved_at(root.params) else None

    def _with_undetermined(self, root: Root, null: NullSpace) -> Root | None:
        """The root of the complement of a null space, as one of the whole system."""
        found = root.undetermined
        if not (null.infinite or root.smoothed or any(part.infinite for part in found)):
            # What was found piece by piece on the way must be one null space at the root.
            beta = null.centre(
                root.params, np.vstack([null.directions, *(part.directions for part in found)])
            )
            whole = flat_directions(self.system, beta)
            if whole is None or not self._moves_nuisances_only(whole):
                return None
            try:
                root = _Solver(whole.complement(), beta, self.search, self.objective)._newton(beta)
            except SolverFailure:
                return None
            if not whole.is_solved_at(root.params):
                return None
            null, found = whole, ()
            if (left := partialled_out(root.system, null, root.params)) is not None:
                system = replace(root.system, left=left)
                root = replace(root, system=system, meat=system.sums(root.params, meat=True).meat)
        undetermined = (diagnosis.explained(null, self.search), *found)
        return replace(root, undetermined=undetermined, unrestricted=self.system)

    def _moves_nuisances_only(self, null: NullSpace) -> bool:
        """Whether a null space may be left undetermined, with something still to estimate."""
        nuisance, leaves_some = self.search.nuisance, len(null.left) < self.system.k
        return nuisance is not None and leaves_some and not null.directions[:, ~nuisance].any()

    def _failed(self, reason: Reason) -> SolverFailure | None:
        """The latest failure for this reason."""
        return next((failure for _, failure in self.attempts[::-1] if failure.reason == reason), None)

    def error(self) -> EsteqError:
        """What the attempts have shown, from the most specific cause to the least."""
        system, start, search, objective = self.system, self.start, self.search, self.objective
        failures = [failure for _, failure in self.attempts]
        for failure in failures:
            if error := diagnosis.on_bound(search, failure.at, abs(start)):
                return error
        if self.ray:
            return diagnosis.diverges(search, self.ray.moves, self.ray.origin.beta)
        if degenerate := self._failed("degenerate"):
            return diagnosis.degenerate(system, search, degenerate.at)
        if objective:
            ends = [objective.at(failure.at) for failure in failures if failure.reason == "not a maximum"]
            if np.isnan(ends).any():
                return PsiError(
                    "The function is NaN where its gradient is zero, as when a probability rounds to 0 or 1 and gives "
                    "0 * log(0). Write it with np.logaddexp, scipy.special.log_expit, log_ndtr or xlogy, or set bounds."
                )
            level, top = objective.at(start), objective.at(failures[-1].at)
            if ends or (failures[0].reason == "indefinite" and not top < level + _RUNAWAY * abs(level)):
                return diagnosis.wrong_extremum()
        last = next((failure for failure in failures[1:] if failure.reason == "singular"), failures[0])
        return diagnosis.unidentified(system, start, search) or diagnosis.no_root(system, search, last.at)


def _error_axes(root: Root, system: System) -> Array:
    """A square root of the root's covariance, in the directions of `system`."""
    return np.linalg.lstsq(system.directions, root.basis)[0] @ square_root(root.sandwich(root.meat))
